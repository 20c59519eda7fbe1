//! `weftctl doctor` and `weftd --check`, on a node without a device of its own.

use std::{fs, net::TcpListener};

use nix::{sys::stat::Mode, unistd::mkfifo};
use tonic::Code;
use weft_proto::v1::{DiagnoseRequest, DiagnoseResponse, Finding};

use crate::{
    acm::Site,
    harness::{Builder, Daemon, Sysfs, bad_field, binary, command, eventually, millis, run},
};

/// With time enough for a busy machine.
pub(crate) async fn diagnose(daemon: &Daemon) -> DiagnoseResponse {
    diagnose_within(daemon, 60_000).await
}

pub(crate) async fn diagnose_within(daemon: &Daemon, milliseconds: u64) -> DiagnoseResponse {
    let request = DiagnoseRequest { timeout: millis(milliseconds) };
    daemon.node().diagnose(request).await.unwrap().into_inner()
}

/// The findings whose ids start with one of `prefixes`, each as its id and its subject.
pub(crate) fn found(diagnosis: &DiagnoseResponse, prefixes: &[&str]) -> Vec<String> {
    let is_wanted = |it: &&Finding| prefixes.iter().any(|prefix| it.id.starts_with(prefix));
    let findings = diagnosis.findings.iter().filter(is_wanted);
    findings.map(|it| format!("{} {}", it.id, it.subject).trim().to_owned()).collect()
}

fn on(sysfs: &Sysfs) -> Builder {
    sysfs.serve(Daemon::builder())
}

#[tokio::test]
async fn warnings_exit_0_and_a_missing_port_that_is_expected_exits_1() {
    let sysfs = Sysfs::new();
    let daemon = on(&sysfs).prefix(["prlimit", "--nofile=900"]).config("").start().await;
    let doctor = async || daemon.weftctl(&["doctor", "--timeout", "60s"]).await;
    let text = doctor().await.succeeded();
    for part in ["warning  files.limited", "900 files", "fix: raise", "device.none", "0 errors"] {
        assert!(text.contains(part), "{part} in {text}");
    }

    daemon.reload("expect.ports = ['absent0:1']").await;
    let sick = doctor().await;
    assert!(sick.stdout.contains("error    expect.port  absent0:1"), "{sick:?}");
    sick.failed(1, "the node has 1 error");
}

#[tokio::test]
async fn a_daemon_that_has_nearly_all_of_its_files_open_is_sick() {
    // With this many, the last twentieth of the limit has room for the doctor's own.
    let inherit = r#"for _ in {1..570}; do exec {file}</dev/null; done; exec "$@""#;
    let crowded = ["prlimit", "--nofile=900", "bash", "-c", inherit, "bash"];
    let daemon = Daemon::builder().prefix(crowded).start().await;
    let files = async || found(&diagnose(&daemon).await, &["files."]);
    assert_eq!(files().await, ["files.limited"]);
    let open = fs::read_dir(format!("/proc/{}/fd", daemon.pid())).unwrap().count();
    let (pid, limit) = (format!("--pid={}", daemon.pid()), format!("--nofile={}", open + 20));
    run(command("prlimit").args([pid, limit])).await.succeeded();
    assert_eq!(files().await, ["files.exhausted"]);
}

#[tokio::test]
#[ignore = "needs a mount namespace"]
async fn unshared_a_port_without_a_umad_device_is_told_from_one_whose_file_is_missing() {
    let kernel = Sysfs::new();
    kernel.add("hca0");
    kernel.complete_for_libibumad("hca0");
    // Only libibumad sees the device: one that lacks verbs would get that finding alone.
    let empty = Sysfs::new();
    let problem = async || {
        let daemon = kernel.mount(on(&empty)).start().await;
        let diagnosis = diagnose(&daemon).await;
        assert_eq!(found(&diagnosis, &["sa."]), ["sa.unusable hca0:1"]);
        diagnosis.findings.into_iter().find(|it| it.id == "sa.unusable").unwrap().message
    };
    assert!(problem().await.contains("load the ib_umad module"));
    kernel.offer_umad("hca0", "umad63");
    assert!(problem().await.contains("missing from /dev/infiniband"));
}

#[tokio::test]
async fn a_pod_that_sees_its_hosts_devices_gets_one_message_for_each() {
    let sysfs = Sysfs::new();
    sysfs.add("hca0");
    sysfs.add("hca1");
    sysfs.offer_verbs("hca1", "uverbs9999");
    let daemon = on(&sysfs).config("").start().await;
    let diagnosis = diagnose(&daemon).await;
    assert_eq!(
        found(&diagnosis, &["device.", "port.", "gid.", "expect."]),
        ["expect.any_port", "device.no_verbs hca0", "device.no_node hca1"]
    );
    daemon.reload("expect.ports = 'none'").await;
    daemon.weftctl(&["doctor", "--timeout", "60s"]).await.succeeded();
}

#[tokio::test]
async fn a_hung_device_and_a_frozen_daemon_both_fail_by_the_deadline() {
    let sysfs = Sysfs::new();
    sysfs.add("hca0");
    let daemon = on(&sysfs).start().await;
    let file = sysfs.path("hca0", "state");
    fs::remove_file(&file).unwrap();
    mkfifo(&file, Mode::S_IRWXU).unwrap();
    let diagnosis = diagnose_within(&daemon, 100).await;
    assert!(found(&diagnosis, &["check."]).contains(&"check.unfinished devices".into()));

    let refused = daemon.node().diagnose(DiagnoseRequest { timeout: millis(0) }).await.unwrap_err();
    assert_eq!((refused.code(), &*bad_field(&refused)), (Code::InvalidArgument, "timeout"));
    daemon.freeze().await;
    daemon.weftctl(&["doctor", "--timeout", "100ms"]).await.failed(3, "did not answer within 2.1s");
}

#[tokio::test]
async fn a_port_file_is_stale_once_nothing_listens_on_its_port() {
    let site = Site::new();
    let daemon = site.daemon().start().await;
    let ibacm = TcpListener::bind("127.0.0.1:0").unwrap();
    let file = site.write("ibacm.port", &format!("{}\n", ibacm.local_addr().unwrap().port()));
    assert!(found(&diagnose(&daemon).await, &["acm."]).is_empty());
    drop(ibacm);
    let stale = [format!("acm.stale_port_file {file}")];
    // Another test may have the port for a while.
    let is_stale = async || (found(&diagnose(&daemon).await, &["acm."]) == stale).then_some(());
    eventually("the file to be stale", is_stale).await;
}

#[tokio::test]
async fn overrides_are_found_by_the_daemon_and_by_a_check_that_changes_nothing() {
    let mut daemon = Daemon::builder().args(["--simulate-subnet", "4"]).start().await;
    daemon.weftctl(&["sa", "set", "--depth", "2"]).await.succeeded();
    daemon
        .weftctl(&["sa", "set", "--port", "sim0:1", "--retries", "0", "--for", "1h"])
        .await
        .succeeded();
    let diagnosis = diagnose(&daemon).await;
    assert_eq!(found(&diagnosis, &["override."]), ["override.permanent", "override.timed sim0:1"]);
    assert!(diagnosis.passed.iter().any(|it| it.subject == "sim0:1 (simulated)"), "{diagnosis:?}");

    let folder = daemon.state_dir();
    let files = || fs::read_dir(&folder).unwrap().map(|it| it.unwrap().path()).collect::<Vec<_>>();
    let check =
        async || run(command(binary("weftd")).arg("--check").arg("--state-dir").arg(&folder)).await;
    let warning = "# warning: override.permanent: the SA setting depth is overridden to 2";
    assert!(check().await.succeeded().contains(warning));
    daemon.terminate().await;
    let before = files();
    assert!(check().await.succeeded().contains(warning));
    assert_eq!(files(), before);

    fs::write(folder.join("weft.db"), [7; 4096]).unwrap();
    check().await.failed(1, "the database is damaged");
}

#[tokio::test]
async fn check_prints_a_valid_file_with_its_findings_and_makes_no_folder() {
    let site = Site::new();
    let check =
        async |flags: &[&str]| run(command(binary("weftd")).arg("--check").args(flags)).await;
    let folder = site.path("new/state").display().to_string();
    let printed = check(&["--state-dir", &folder, "--set", "expect.ports=none"]).await.succeeded();
    assert!(printed.contains(&format!("{folder}: ")) && !site.path("new").exists(), "{printed}");

    let file = site.write("weftd.toml", &printed);
    check(&["--config", &file]).await.succeeded();
    check(&["--config", &file, "--set", "expect.rate=fast"]).await.failed(2, "such as 200Gb/s");
    let peers = format!("mesh.peers_file={}", site.path("peers").display());
    let with_peers = ["--config", &file, "--peer-listen", "127.0.0.1:0", "--set", &peers];
    check(&with_peers).await.succeeded();
    site.write("peers", "gpu1\ngpu[2\n");
    check(&with_peers).await.failed(2, "peers:2: ");
    let blocked = check(&["--config", &file, "--state-dir", &format!("{file}/state")]).await;
    blocked.failed(1, "weftd.toml is not a folder");
}
