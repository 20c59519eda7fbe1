//! Cluster keys on connections, on nodes whose messaging is off.

use std::fs;

use tempfile::NamedTempFile;
use tonic::{Code, Status};
use weft_proto::v1::*;

use crate::{
    conformance::on_loopback,
    harness::{Daemon, attempt_id, error_metadata, error_reason},
};

const OLD: &str = "1 old-secret-old-secret-old-secret-old";
const NEW: &str = "2 new-secret-new-secret-new-secret-new";
const FORGED: &str = "1 another-secret-under-the-same-id";

/// A daemon with an echo listener of each protocol.
struct Site {
    daemon: Daemon,
    file: NamedTempFile,
}

impl Site {
    async fn start(keys: &[&str]) -> Self {
        let file = NamedTempFile::new().unwrap();
        let daemon = Daemon::builder().config(&settings(&file, keys, false)).start().await;
        for protocol in [Protocol::Weft, Protocol::Raw] {
            let mut listener = Listener { echo: true, ..on_loopback(protocol.as_str_name()) };
            listener.set_protocol(protocol);
            daemon.api().listen(listener).await.unwrap();
        }
        Self { daemon, file }
    }

    /// Returns once the worker has them.
    async fn rekey(&self, keys: &[&str], allow_keyless: bool) {
        let before = self.daemon.events().await.last().map_or(0, |event| event.sequence);
        self.daemon.reload(&settings(&self.file, keys, allow_keyless)).await;
        let is_change =
            |event: &Event| event.kind == "connection.keys_changed" && event.sequence > before;
        self.daemon.event(is_change).await;
    }

    async fn connect(&self, to: &Self, protocol: Protocol) -> Result<Connection, Status> {
        let Listener { address, protocol, .. } =
            to.daemon.api().listener(protocol.as_str_name()).await?;
        let request = CreateConnectionRequest { address, protocol, ..Default::default() };
        let connection = self.daemon.api().connect(request).await?;
        self.daemon.api().assert_echo(&connection.id, 0, "x").await;
        Ok(connection)
    }

    /// The id of the key that a connection is made with, or why none is.
    async fn key_with(&self, to: &Self) -> Result<u32, String> {
        let made = self.connect(to, Protocol::Weft).await;
        made.map(|connection| connection.key_id).map_err(|refused| {
            assert_eq!(refused.code(), Code::PermissionDenied, "{refused:?}");
            error_metadata(&refused, "reject_cause").unwrap_or_else(|| error_reason(&refused))
        })
    }
}

fn settings(file: &NamedTempFile, keys: &[&str], allow_keyless: bool) -> String {
    fs::write(file, keys.join("\n")).unwrap();
    let path = if keys.is_empty() { "off" } else { file.path().to_str().unwrap() };
    format!("messaging.key_file = {path:?}\nconnections.allow_keyless = {allow_keyless}\n")
}

#[tokio::test]
async fn a_missing_or_wrong_key_is_refused_on_either_side_and_explained() {
    let (keyed, keyless, other, forged) = tokio::join!(
        Site::start(&[OLD]),
        Site::start(&[]),
        Site::start(&[NEW]),
        Site::start(&[FORGED])
    );
    assert_eq!(keyless.key_with(&keyed).await.unwrap_err(), "KEY_REQUIRED");
    for (from, to) in [(&keyed, &keyless), (&other, &keyed), (&forged, &keyed), (&keyed, &forged)] {
        assert_eq!(from.key_with(to).await.unwrap_err(), "WRONG_KEY");
    }
    let all = keyed.daemon.api().settled().await;
    assert!(all.iter().all(|connection| connection.establish_time.is_none()), "{all:#?}");

    for (site, title, stage) in [
        (&keyless, "A cluster key is required", "wait for a decision"),
        (&forged, "Wrong cluster key", "authentication"),
    ] {
        let id = attempt_id(&site.connect(&keyed, Protocol::Weft).await.unwrap_err());
        site.daemon.api().assert_explains(&id, title, stage).await;
    }
    // The manual says that raw listeners are not guarded.
    assert_eq!(keyless.connect(&keyed, Protocol::Raw).await.unwrap().key_id, 0);
}

#[tokio::test]
async fn keys_are_rolled_out_and_rotated_with_no_connection_refused_or_ended() {
    let (a, b) = tokio::join!(Site::start(&[]), Site::start(&[]));
    let oldest = a.connect(&b, Protocol::Weft).await.unwrap();
    for (keys, allow_keyless, ids) in [
        (&[OLD][..], true, [0, 1]),
        (&[OLD], false, [1, 1]),
        (&[OLD, NEW], false, [1, 2]),
        (&[NEW], false, [2, 2]),
    ] {
        for (site, id) in [&a, &b].into_iter().zip(ids) {
            site.rekey(keys, allow_keyless).await;
            assert_eq!((a.key_with(&b).await, b.key_with(&a).await), (Ok(id), Ok(id)), "{keys:?}");
        }
    }
    a.daemon.api().assert_echo(&oldest.id, 0, "x").await;
    let metrics = a.daemon.metrics().await;
    let has = |id| metrics.value("weft_cluster_key_info", &[("id", id)]);
    assert_eq!((has("1"), has("2")), (None, Some(1.0)));
    assert_eq!(Site::start(&[OLD]).await.key_with(&a).await.unwrap_err(), "WRONG_KEY");
}
