//! Cluster keys.

use std::{fs, os::unix::fs::PermissionsExt};

use nix::sys::signal::Signal;
use tempfile::NamedTempFile;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, copy},
    net::{TcpListener, TcpStream, UdpSocket},
};

use super::*;

pub(crate) const OLD: &str = "1 old-secret-old-secret-old-secret-old";
pub(crate) const NEW: &str = "2 new-secret-new-secret-new-secret-new";

pub(crate) fn key_file(text: &str) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, text).unwrap();
    file
}

fn keyed(name: &str, file: &NamedTempFile) -> Builder {
    node(name).args(["--cluster-key-file", file.path().to_str().unwrap()])
}

async fn rotate(daemon: &Daemon, file: &NamedTempFile, keys: &[&str], ids: &[u32]) {
    fs::write(file, keys.join("\n")).unwrap();
    daemon.signal(Signal::SIGHUP);
    let has_them = async || (daemon.api().messaging_status().await.key_ids == ids).then_some(());
    eventually("the new keys", has_them).await;
}

#[tokio::test]
async fn a_node_without_the_key_is_refused() {
    let files = [OLD, NEW, "1 another-secret-under-the-same-id"].map(key_file);
    let b = keyed("b", &files[0]).start().await;
    for stranger in [node("a"), keyed("a", &files[1]), keyed("a", &files[2])] {
        let a = stranger.start().await;
        a.api().add_peer("b", &address(&b).await).await.unwrap();
        let refused = a.api().send_message("b", 0, "x").await.unwrap_err();
        assert_never_arrives(&refused, Code::PermissionDenied, "KEY_MISMATCH");
    }
    metric(&b, "weft_stream_callers_refused_total", &[], 3).await;
    b.event(|event| event.kind == "peer.refused" && event.message.contains("secrets")).await;
    assert_eq!((b.api().messaging_status().await.peer_count, inbox(&b).await.used_bytes), (0, 0));
}

#[tokio::test]
async fn keys_rotate_by_sighup_within_one_session() {
    let files = [OLD, OLD].map(key_file);
    let (a, b) = join(keyed("a", &files[0]), keyed("b", &files[1])).await;
    a.api().ping("b").await.unwrap();
    let mut sequence = 0;
    for (keys, ids) in [(&[OLD, NEW][..], &[2, 1][..]), (&[NEW], &[2])] {
        for (daemon, file) in [(&a, &files[0]), (&b, &files[1])] {
            rotate(daemon, file, keys, ids).await;
            for (from, to, name) in [(&a, &b, "b"), (&b, &a, "a")] {
                from.api().send_message(name, 0, noise(50_000)).await.unwrap();
                assert_eq!(to.api().receive_message().await.unwrap().sequence, sequence);
            }
            sequence += 1;
        }
    }
    let peer = a.api().peer("b").await.unwrap();
    assert_eq!((peer.session.unwrap().key_id, peer.last_error), (2, None));
    a.event(|event| event.kind == "messaging.keys_changed").await;
}

#[tokio::test]
async fn a_bad_file_changes_nothing_and_no_secret_is_ever_shown() {
    let files = [OLD, OLD].map(key_file);
    fs::set_permissions(&files[0], fs::Permissions::from_mode(0o644)).unwrap();
    let (a, _b) =
        join(keyed("a", &files[0]).set("log.level", "debug"), keyed("b", &files[1])).await;
    a.event(|event| event.kind == "messaging.key_exposed").await;
    let check = keyed("a", &files[0]).args(["--check"]).run().await.succeeded();

    fs::write(&files[0], format!("{NEW}\n{}", &OLD[2..])).unwrap();
    a.signal(Signal::SIGHUP);
    a.event(|event| event.kind == "settings.reload_failed" && event.message.contains("line 2"))
        .await;
    assert_eq!(a.api().messaging_status().await.key_ids, [1]);
    a.api().send_message("b", 0, "x").await.unwrap();

    let refused = keyed("a", &files[0]).run().await;
    let shown = format!("{check} {refused:?} {:?} {:?}", a.describe().await, a.events().await);
    let shown = shown + &a.metrics().await.0 + &a.logged("line 2").await;
    assert!(shown.contains("messaging.key_file") && !shown.contains("-secret"), "{shown}");
    refused.failed(2, "line 2: expected a key's id");
}

#[tokio::test]
async fn without_a_key_everything_stays_on_loopback() {
    let exposed = || node_at("a", "0.0.0.0:0").args(["--check"]);
    exposed().run().await.failed(2, "messaging.allow_unauthenticated");
    exposed().set("messaging.allow_unauthenticated", "true").run().await.succeeded();
    let on_a_port = node("a").set("messaging.ports", "mlx5_0:1").args(["--check"]);
    on_a_port.run().await.failed(2, "anyone who can reach mlx5_0:1");
}

#[tokio::test]
async fn a_taken_address_stops_the_start() {
    let first = node("a").start().await;
    node_at("b", &address(&first).await).run().await.failed(1, "--peer-listen");
}

#[tokio::test]
async fn forged_packets_are_counted_and_change_nothing() {
    let file = key_file(OLD);
    let (a, b) = tokio::join!(keyed("a", &file).start(), keyed("b", &file).start());
    let (relay, there) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), address(&b).await);
    a.api().add_peer("b", &relay.local_addr().unwrap().to_string()).await.unwrap();

    // First contact shows an onlooker everything that a packet needs but its tag.
    let mut caller = in_time("a caller", relay.accept()).await.unwrap().0;
    let mut callee = TcpStream::connect(&there).await.unwrap();
    let ((mut from_a, mut to_a), (mut from_b, mut to_b)) = (caller.split(), callee.split());
    let (mut overheard, mut buffer) = (Vec::new(), [0; 4096]);
    let listen = async {
        while let Ok(length @ 1..) = from_b.read(&mut buffer).await {
            overheard.extend_from_slice(&buffer[..length]);
            to_a.write_all(&buffer[..length]).await.unwrap();
        }
    };
    let forward = async {
        copy(&mut from_a, &mut to_b).await.unwrap();
        to_b.shutdown().await.unwrap();
    };
    in_time("first contact", async { tokio::join!(listen, forward) }).await;
    a.api().send_message("b", 0, "before").await.unwrap();

    let forger = UdpSocket::bind("127.0.0.1:0").await.unwrap();
    // The fence is made of the two nonces, which lie side by side in one of these windows.
    for nonces in overheard.windows(32) {
        let fence: [u8; 4] = std::array::from_fn(|index| nonces[index] ^ nonces[16 + index]);
        // A goodbye under key 1, for the peer in slot 0, with a made-up tag.
        let packet = [&[1, 6, 0, 1, 0, 0, 0, 0][..], &fence, &[0; 4], &[0xaa; 16]].concat();
        forger.send_to(&packet, &there).await.unwrap();
    }
    metric(&b, "weft_ud_packets_dropped_total", &[("cause", "unauthenticated")], 1).await;
    metric(&b, "weft_ud_packets_dropped_total", &[("cause", "stale")], 1).await;
    a.api().send_message("b", 1, "after").await.unwrap();
    let peer = b.api().peer("a").await.unwrap();
    assert_eq!((peer.counters.unwrap().messages_received, peer.last_error), (2, None));
}
