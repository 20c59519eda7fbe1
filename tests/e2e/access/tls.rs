//! Certificates: their names, their renewal, their end, and what weftctl says of them.

use std::{
    fs,
    os::unix::fs::symlink,
    path::Path,
    time::{Duration, SystemTime},
};

use tempfile::TempDir;
use tokio::{io::AsyncReadExt, net::TcpStream};
use tonic::{Code, Status, Streaming, transport::Channel};
use weft_proto::v1::{node_service_client::NodeServiceClient, *};

use super::{Secured, findings, get_node};
use crate::harness::{
    Authority, Daemon, Finished, Issued, YEAR, binary, command, error_reason, eventually, in_time,
    raise_file_limit, run,
};

async fn watch(channel: &Channel) -> Streaming<WatchEventsResponse> {
    let mut client = NodeServiceClient::new(channel.clone());
    client.watch_events(WatchEventsRequest::default()).await.unwrap().into_inner()
}

async fn end_of(mut watch: Streaming<WatchEventsResponse>) -> Status {
    loop {
        match in_time("the watch to end", watch.message()).await {
            Ok(item) => assert!(item.is_some()),
            Err(end) => return end,
        }
    }
}

async fn status(address: &str, flags: &[&str]) -> Finished {
    run(command(binary("weftctl")).args(["-s", address, "status"]).args(flags)).await
}

/// As the kubelet renews a Secret.
fn swap(link: &Path, to: &Issued) {
    symlink(to.cert.parent().unwrap(), link.with_extension("new")).unwrap();
    fs::rename(link.with_extension("new"), link).unwrap();
}

#[tokio::test]
async fn a_grant_matches_any_dns_name_or_uri_and_the_common_name_only_without_them() {
    let grants = "cert:Ops.Example,cert:spiffe://a/b,cert:common,cert:*.example";
    let site = Secured::start(Daemon::builder().set("access.view", grants)).await;
    for (names, is_granted) in [
        (&["other", "ops.example"][..], true),
        (&["spiffe://a/b"], true),
        (&[], true),
        (&["spiffe://a/B"], false),
        (&["other.example"], false),
    ] {
        let client = site.authority.issue_until(names, SystemTime::now() + YEAR);
        let outcome = get_node(&client.channel(&site.address)).await.map_err(|it| it.code());
        assert_eq!(outcome, is_granted.then_some(()).ok_or(Code::PermissionDenied), "{names:?}");
    }
}

#[tokio::test]
async fn a_stream_ends_with_its_grant_or_its_certificate() {
    let site = Secured::start(Daemon::builder().config("access.view = ['cert:a', 'cert:b']")).await;
    let (revoked, kept) = (watch(&site.client("a")).await, site.client("b"));
    let mut goes_on = watch(&kept).await;
    site.daemon.reload("access.view = ['cert:b']").await;
    assert_eq!(error_reason(&end_of(revoked).await), "NOT_PERMITTED");
    assert!(in_time("an event", goes_on.message()).await.unwrap().is_some());

    // On a busy machine, a certificate can expire before its call has begun.
    let brief = eventually("a watch", async || {
        let brief = site.authority.issue_until(&["b"], SystemTime::now() + Duration::from_secs(2));
        let mut client = NodeServiceClient::new(brief.channel(&site.address));
        client.watch_events(WatchEventsRequest::default()).await.ok()
    });
    let end = end_of(brief.await.into_inner()).await;
    assert_eq!((end.code(), &*error_reason(&end)), (Code::Unauthenticated, "NOT_AUTHENTICATED"));
}

#[tokio::test]
async fn swapped_files_are_taken_up_without_a_signal_and_bad_ones_are_not() {
    let (old, new, folder) = (Authority::new(), Authority::new(), TempDir::new().unwrap());
    let link = folder.path().join("data");
    let soon = SystemTime::now() + Duration::from_hours(24);
    swap(&link, &old.issue_until(&["127.0.0.1"], soon));
    let daemon = Daemon::builder().set("access.view", "cert:ops");
    let site = Secured::start_with(daemon, &Issued::within(link.clone()), old).await;
    let expiry = async || {
        let name = "weft_tls_certificate_expiry_timestamp_seconds";
        site.daemon.metrics().await.value(name, &[("certificate", "server")]).unwrap() as u64
    };
    let first_expiry = soon.duration_since(SystemTime::UNIX_EPOCH).unwrap().as_secs();
    assert_eq!(expiry().await, first_expiry);
    assert!(findings(&site.daemon).await.contains(&"tls.expiring".into()));
    let of_the_old = watch(&site.client("ops")).await;

    let mismatched = new.issue("127.0.0.1");
    fs::copy(new.issue("other").key, &mismatched.key).unwrap();
    swap(&link, &mismatched);
    let refusal = site.daemon.event(|event| event.kind == "credentials.reload_failed").await;
    assert!(refusal.message.contains("tls.key: it is not the key of"), "{refusal:?}");
    swap(&link, &new.issue_until(&["127.0.0.1"], SystemTime::now() - YEAR));
    assert!(site.daemon.reload("").await.message.contains("it expired at"));
    get_node(&site.client("ops")).await.unwrap();

    swap(&link, &new.issue("127.0.0.1"));
    site.daemon.event(|event| event.kind == "credentials.reloaded").await;
    get_node(&new.issue("ops").channel(&site.address)).await.unwrap();
    assert_eq!(end_of(of_the_old).await.code(), Code::Unauthenticated);
    assert!(expiry().await > first_expiry);
    assert!(!findings(&site.daemon).await.contains(&"tls.expiring".into()));

    swap(&link, &site.authority.issue("127.0.0.1"));
    assert_eq!(site.daemon.reload("").await.kind, "settings.reloaded");
    get_node(&site.client("ops")).await.unwrap();
}

#[tokio::test]
async fn a_changed_cluster_key_is_taken_up_without_a_signal() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, format!("1 {}", "a".repeat(32))).unwrap();
    let daemon = Daemon::builder().set("messaging.key_file", file.path().to_str().unwrap());
    let daemon = daemon.start().await;
    fs::write(&file, format!("2 {}", "b".repeat(32))).unwrap();
    let change = daemon.event(|event| event.kind == "connection.keys_changed").await;
    assert!(change.message.ends_with("cluster key 2"), "{change:?}");
}

#[tokio::test]
async fn silent_clients_are_bounded_and_keep_nobody_out() {
    let site = Secured::start(Daemon::builder().set("access.view", "cert:ops")).await;
    raise_file_limit();
    let mut silent = Vec::new();
    for _ in 0..520 {
        silent.push(TcpStream::connect(&site.address).await.unwrap());
    }
    get_node(&site.client("ops")).await.unwrap();
    assert_eq!(in_time("the oldest to be closed", silent[0].read(&mut [0])).await.unwrap(), 0);
    let failed = |cause| [("cause", cause)];
    let metrics = site.daemon.metrics().await;
    let ended = ["displaced", "timed_out"]
        .map(|cause| metrics.value("weft_tls_handshakes_failed_total", &failed(cause)).unwrap());
    assert!(ended[0] + ended[1] >= 9.0, "{ended:?}");
}

#[tokio::test]
async fn weftctl_speaks_tls_and_says_what_is_wrong_with_it() {
    let site = Secured::start(Daemon::builder().set("access.view", "cert:ops")).await;
    let plain = Daemon::builder().args(["--grpc", "127.0.0.1:0"]).start().await;
    let (good, stranger) = (site.authority.issue("ops"), Authority::new());
    status(&site.address, &good.flags()).await.succeeded();
    let mut fleet = command(binary("weftctl"));
    fleet.env("WEFT_CA", &good.ca).env("WEFT_CERT", &good.cert).env("WEFT_KEY", &good.key);
    run(fleet.args(["--nodes", &site.address, "status"])).await.succeeded();

    let foreign = stranger.issue("ops");
    let expired = site.authority.issue_until(&["ops"], SystemTime::now() - YEAR);
    for (client, code, text) in [
        (site.authority.issue("guest"), 1, "hint: add \"cert:guest\" to access.view"),
        (expired, 1, "your certificate has expired"),
        (Issued { ca: good.ca.clone(), ..foreign.clone() }, 1, "does not trust the signer"),
        (Issued { ca: foreign.ca.clone(), ..good.clone() }, 1, "not signed by a trusted authority"),
        (Issued { key: foreign.key.clone(), ..good.clone() }, 2, "it is not the key of"),
        (Issued { cert: good.key.clone(), ..good.clone() }, 2, "no whole certificates"),
    ] {
        status(&site.address, &client.flags()).await.failed(code, text);
    }
    let misnamed = [&good.flags()[..], &["--server-name", "other"]].concat();
    status(&site.address, &misnamed).await.failed(1, "for another name");
    status(&site.address, &good.flags()[..2]).await.failed(2, "all of --ca, --cert and --key");
    status(&plain.tcp_address().await, &good.flags()).await.failed(1, "does not answer in TLS");
    status(&site.address, &[]).await.failed(1, "give --ca, --cert and --key");
}

#[tokio::test]
async fn certificates_and_keys_are_read_from_any_editor() {
    let authority = Authority::new();
    let (own, client) = (authority.issue("127.0.0.1"), authority.issue("ops"));
    for file in [&own, &client].into_iter().flat_map(|it| [&it.cert, &it.key, &it.ca]) {
        let indented = fs::read_to_string(file).unwrap().replace('\n', " \r\n    ");
        fs::write(file, format!("\u{feff}{indented}")).unwrap();
    }
    let daemon = Daemon::builder().set("access.view", "cert:ops");
    let site = Secured::start_with(daemon, &own, authority).await;
    status(&site.address, &client.flags()).await.succeeded();
    fs::write(&client.ca, b"caf\xe9").unwrap();
    status(&site.address, &client.flags()).await.failed(2, "line 1 is not UTF-8");
}
