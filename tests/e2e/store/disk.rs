//! A state folder on a small disk of its own, which fills up.

use std::{
    collections::HashSet,
    io::{self, Write},
    process::Stdio,
};

use tokio::{io::AsyncReadExt, process::Child};

use super::*;
use crate::{
    harness::{Builder, command, error_reason, millis, noise},
    messaging::{inbox, join, node, node_at},
    sa::client::Port,
};

const FULL: &str = "the disk of the state folder is full";

/// A tmpfs in a mount namespace, which outlasts the daemon's runs.
struct Disk {
    _holder: Child,
    /// The state folder, from outside the namespace.
    folder: PathBuf,
}

impl Disk {
    async fn under(builder: Builder) -> (Self, Builder) {
        let script = r#"mkdir "$0" && mount -t tmpfs -o size=16m tmpfs "$0" && echo && exec cat"#;
        let mut holder = command("unshare");
        holder.args(["--map-root-user", "--mount", "sh", "-c", script]).arg(builder.state_dir());
        let mut holder = holder.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let ready = in_time("a disk", holder.stdout.as_mut().unwrap().read_u8()).await;
        ready.expect("cannot mount a tmpfs");
        let pid = holder.id().unwrap();
        let folder = format!("/proc/{pid}/root{}", builder.state_dir().display()).into();
        let target = format!("--target={pid}");
        let entry = ["nsenter", &target, "--user", "--mount", "--preserve-credentials"];
        (Self { _holder: holder, folder }, builder.prefix(entry))
    }

    fn fill(&self) {
        let ballast =
            fs::File::options().create(true).append(true).open(self.folder.join("ballast"));
        let error = ballast.unwrap().write_all(&vec![0; 32 << 20]).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::StorageFull);
    }

    fn make_room(&self) {
        fs::remove_file(self.folder.join("ballast")).unwrap();
    }

    async fn assert_sound(&self) {
        let copy = tempfile::tempdir().unwrap();
        Files::read(&self.folder).write(copy.path());
        assert_sound(&copy.path().join("weft.db")).await;
    }
}

/// All that the API can change, as the daemon shows it.
async fn intent(daemon: &Daemon) -> impl PartialEq + std::fmt::Debug + use<> {
    let listeners = daemon.api().all_listeners().await.into_iter();
    let listeners: Vec<_> = listeners.map(|it| Listener { counters: None, ..it }).collect();
    let peers = json(daemon, "peer list").await["peers"].as_array().unwrap().clone();
    let peers: Vec<_> = peers.iter().map(|peer| peer["name"].clone()).collect();
    let running = (daemon.describe().await.listener_count, daemon.api().messaging_status().await);
    let sa = Port(daemon, "sim0:1").status().await.effective;
    (listeners, peers, running.0, running.1.peer_count, sa)
}

#[tokio::test]
#[ignore = "needs a mount namespace"]
async fn changes_fail_whole_and_all_else_goes_on_until_there_is_room() {
    let [own, other, address, spare] = [(); 4].map(|()| private_address());
    let (disk, builder) = Disk::under(node_at("a", &own).args(["--simulate-subnet", "8"])).await;
    let (mut daemon, peer) = tokio::join!(builder.start(), node_at("b", &other).start());
    table(&daemon, &format!("listener create echo {address} --echo")).await;
    table(&daemon, &format!("peer add b {other}")).await;
    table(&daemon, "path resolve [2-5] --port sim0:1").await;
    table(&daemon, "sa set --depth 3").await;
    let before = intent(&daemon).await;

    disk.fill();
    for change in [
        &format!("listener create spare {spare}"),
        "listener update echo --policy reject",
        "listener delete echo",
        &format!("peer add c {spare}"),
        "peer remove b",
        "sa set --depth 4 --retries 9",
        "sa reset",
        "path flush",
    ] {
        ctl(&daemon, change).await.failed(1, FULL);
        assert_eq!(intent(&daemon).await, before, "after `{change}`");
    }
    assert_eq!(Port(&daemon, "sim0:1").cache().await.0.path_count, 4);
    assert_eq!(error_reason(&daemon.api().delete("echo").await.unwrap_err()), "DISK_FULL");
    ctl(&daemon, "backup -").await.failed(1, "a backup needs 9 MiB free");

    let id = echo(&daemon.api(), &address).await.unwrap();
    daemon.api().send_message("b", 7, "still here").await.unwrap();
    assert_eq!(peer.api().receive_message().await.unwrap().tag, 7);
    table(&daemon, "path resolve 6 --port sim0:1").await;
    assert!(table(&daemon, "connection list").await.contains(&id));
    assert!(table(&daemon, "events").await.contains("listener.created"));
    assert!(table(&daemon, "audit").await.contains("CreatePeer"));

    health_says(&daemon, Some(FULL)).await;
    daemon.logged("store.full").await;
    let disk_findings = async |daemon: &Daemon| {
        let findings = diagnose(daemon).await.findings.into_iter().map(|finding| finding.id);
        findings.filter(|id| id.starts_with("state.")).collect::<Vec<_>>()
    };
    assert_eq!(disk_findings(&daemon).await, ["state.full", "state.volatile"]);
    ctl(&daemon, "doctor --timeout 60s").await.failed(1, "error");
    let failed =
        daemon.metrics().await.value("weft_store_writes_failed_total", &[("kind", "intent")]);
    assert_eq!(failed, Some(9.0));

    disk.make_room();
    table(&daemon, &format!("listener create spare {spare}")).await;
    daemon.event(|event| event.kind == "store.recovered").await;
    health_says(&daemon, None).await;
    assert_eq!(disk_findings(&daemon).await, ["state.low_space", "state.volatile"]);
    let after = intent(&daemon).await;
    daemon.kill().await;
    disk.assert_sound().await;
    daemon.restart().await;
    assert_eq!(intent(&daemon).await, after);
}

#[tokio::test]
#[ignore = "needs a mount namespace"]
async fn weftd_starts_on_a_full_disk_with_what_it_had_and_with_new_ids() {
    let [own, created, kept, added] = [(); 4].map(|()| private_address());
    let declare = |name, at| format!("listeners.{name} = {{ address = '{at}', echo = true }}\n");
    let (disk, builder) = Disk::under(node_at("a", &own).config(&declare("kept", &kept))).await;
    let mut daemon = builder.start().await;
    table(&daemon, &format!("listener create created {created} --echo")).await;
    let file = declare("kept", &kept) + &declare("added", &added);
    fs::write(daemon.folder().join("weftd.toml"), file).unwrap();

    let mut ids = HashSet::new();
    let mut serves_on_a_full_disk = async |daemon: &mut Daemon| {
        disk.fill();
        daemon.restart().await;
        for address in [&created, &kept] {
            assert!(ids.insert(echo(&daemon.api(), address).await.unwrap()), "an id came again");
        }
        health_says(daemon, Some(FULL)).await;
        ctl(daemon, "listener delete created").await.failed(1, FULL);
    };
    daemon.kill().await;
    serves_on_a_full_disk(&mut daemon).await;
    // With no room to fold the log in.
    assert!(daemon.terminate().await.success());
    serves_on_a_full_disk(&mut daemon).await;
    assert_eq!(names(&daemon).await, ["created", "kept"]);

    disk.make_room();
    eventually("the added listener", async || echo(&daemon.api(), &added).await.ok()).await;
    health_says(&daemon, None).await;
    assert!(!daemon.weftctl(&["backup", "-"]).await.succeeded().is_empty());
    daemon.terminate().await;
    assert!(!disk.folder.join("weft.db-wal").exists());
    serves_on_a_full_disk(&mut daemon).await;
    daemon.kill().await;
    disk.make_room();
    disk.assert_sound().await;

    fs::remove_file(disk.folder.join("weft.db")).unwrap();
    fs::remove_file(disk.folder.join("weft.db-wal")).unwrap();
    disk.fill();
    daemon.run_again().await.failed(1, FULL);
    disk.make_room();
    daemon.restart().await;
    assert_eq!(names(&daemon).await, ["added", "kept"]);
}

#[tokio::test]
#[ignore = "needs a mount namespace"]
async fn on_a_full_disk_senders_wait_and_are_told_why_and_receivers_go_on() {
    let (disk, b) = Disk::under(node("b")).await;
    let (a, mut b) = join(node("a"), b).await;
    let sender = a.api();
    sender.send_message("b", 1, "stored before").await.unwrap();
    disk.fill();
    b.kill().await;
    b.restart().await;
    sender.ping("b").await.unwrap();

    let hasty = SendMessageRequest { peer: "b".into(), timeout: millis(500), ..Default::default() };
    let refused = eventually("the reason", async || {
        let status = sender.send_message_with(hasty.clone(), "x".into()).await.unwrap_err();
        (error_reason(&status) == "PEER_DISK_FULL").then_some(status)
    });
    assert!(refused.await.message().contains("disk is full"));
    b.logged("messaging.store_failed").await;

    let receiver = b.api();
    let tagged = |tag| ReceiveMessagesRequest { tag: Some(tag), ..Default::default() };
    assert_eq!(receiver.receive_message_with(tagged(1)).await.unwrap().data, "stored before");
    let (sent, received) = tokio::join!(
        sender.send_message("b", 2, "direct"),
        receiver.receive_message_with(tagged(2))
    );
    assert!(sent.is_ok() && received.unwrap().data == "direct");

    let make_room = async {
        let has_arrived = async || (inbox(&b).await.message_count == 1).then_some(());
        eventually("the message to arrive", has_arrived).await;
        disk.make_room();
    };
    tokio::join!(sender.send_message("b", 3, "patient"), make_room).0.unwrap();
    b.kill().await;
    b.restart().await;
    assert_eq!(b.api().receive_message_with(tagged(3)).await.unwrap().data, "patient");
}

#[tokio::test]
#[ignore = "needs a mount namespace"]
async fn a_purge_gives_back_the_disk_that_messages_have_filled_and_lasts() {
    let (_disk, b) = Disk::under(node("b")).await;
    let (a, mut b) = join(node("a"), b).await;
    let send = async |channel, timeout| {
        let first = SendMessageRequest { peer: "b".into(), channel, timeout, ..Default::default() };
        a.api().send_message_with(first, noise(400_000)).await
    };
    for _ in 0..6 {
        send(1, None).await.unwrap();
    }
    let is_full = |status: tonic::Status| error_reason(&status) == "PEER_DISK_FULL";
    while !send(2, millis(500)).await.is_err_and(is_full) {}

    assert_eq!(table(&b, "message purge --channel 1").await.lines().count(), 1);
    send(3, None).await.unwrap();
    table(&b, "sa set --depth 2").await;
    b.kill().await;
    b.restart().await;
    let listed = b.api().messaging().list_channels(ListChannelsRequest::default()).await.unwrap();
    let channels: Vec<_> = listed.into_inner().channels.iter().map(|it| it.channel).collect();
    assert_eq!(channels, [2, 3]);
}
