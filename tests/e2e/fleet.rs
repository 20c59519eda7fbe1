//! `weftctl --nodes` against real daemons.

use std::os::unix::fs::symlink;

use serde_json::Value;
use tempfile::{NamedTempFile, TempDir};

use crate::harness::{Daemon, Finished, binary, command, run};

/// Daemons under the names `n1`, `n2` and so on, which are links to their sockets.
pub(crate) struct Fleet {
    pub(crate) daemons: Vec<Daemon>,
    links: TempDir,
}

impl Fleet {
    pub(crate) fn new(daemons: Vec<Daemon>) -> Self {
        let links = tempfile::tempdir().unwrap();
        for (number, daemon) in (1..).zip(&daemons) {
            let socket = daemon.address().replacen("unix:", "", 1);
            symlink(socket, links.path().join(format!("n{number}"))).unwrap();
        }
        Self { daemons, links }
    }

    /// Runs weftctl on all of them.
    pub(crate) async fn weftctl(&self, line: &str) -> Finished {
        let mut weftctl = command(binary("weftctl"));
        let nodes = format!("unix:n[1-{}]", self.daemons.len());
        // A default daemon gives way to the list.
        weftctl.current_dir(self.links.path()).env("WEFT_SERVER", "unix:elsewhere");
        run(weftctl.args(["--nodes", &nodes]).args(line.split(' '))).await
    }
}

async fn three() -> Fleet {
    let (a, b, c) = tokio::join!(Daemon::start(), Daemon::start(), Daemon::start());
    Fleet::new(vec![a, b, c])
}

#[tokio::test]
async fn equal_answers_fold_and_json_has_a_line_for_each_node() {
    let fleet = three().await;
    fleet.daemons[1].weftctl(&["listener", "create", "odd", "127.0.0.1:0"]).await.succeeded();
    let table = fleet.weftctl("listener list").await.succeeded();
    let start = "== unix:n[1,3] (2 nodes) ==\nNo listeners.\n\n== unix:n2 (1 node) ==\nNAME";
    assert!(table.starts_with(start), "{table}");

    let got = fleet.weftctl("-o json listener get odd").await;
    let lines: Vec<Value> = got.stdout.lines().map(|line| line.parse().unwrap()).collect();
    assert_eq!(
        lines.iter().map(|line| &line["node"]).collect::<Vec<_>>(),
        ["unix:n1", "unix:n2", "unix:n3"]
    );
    assert_eq!(lines[1]["response"]["listener"]["name"], "odd");
    assert!(lines[0]["error"].as_str().unwrap().contains("odd") && lines[1]["error"].is_null());
    got.failed(1, "it failed on 2 of 3 nodes\n  unix:n[1,3]: ");
}

#[tokio::test]
async fn answers_that_differ_only_in_their_times_fold() {
    let fleet = three().await;
    for (daemon, size) in fleet.daemons.iter().zip(["1KiB", "2KiB", "1KiB"]) {
        daemon.weftctl(&["region", "create", "pool", size]).await.succeeded();
    }
    let table = fleet.weftctl("region get pool").await.succeeded();
    let first = fleet.daemons[0].weftctl(&["region", "get", "pool"]).await.succeeded();
    let start = format!(
        "== unix:n[1,3] (2 nodes, with the times of unix:n1) ==\n{first}\n== unix:n2 (1 node) ==\n"
    );
    assert!(table.starts_with(&start), "{table}");
}

#[tokio::test]
async fn a_dead_daemon_fails_the_run_and_stops_no_other() {
    let mut fleet = three().await;
    fleet.daemons[0].kill().await;
    let finished = fleet.weftctl("listener list").await;
    assert_eq!(finished.stdout, "== unix:n[2-3] (2 nodes) ==\nNo listeners.\n");
    finished.failed(1, "unix:n1: cannot reach weftd: ");
    fleet.weftctl("events --follow").await.failed(2, "cannot be run with --nodes");
}

#[tokio::test]
async fn a_frozen_daemon_fails_the_run_at_its_deadline() {
    let fleet = Fleet::new(vec![Daemon::start().await]);
    fleet.daemons[0].freeze().await;
    let finished = fleet.weftctl("--node-timeout 200ms listener list").await;
    finished.failed(1, "unix:n1: weftd did not answer within 200ms");
}

#[tokio::test]
async fn nodes_come_from_a_launchers_file_or_from_a_list_however_it_is_split() {
    let tcp = || Daemon::builder().args(["--grpc", "127.0.0.1:0"]).start();
    let (a, b) = tokio::join!(tcp(), tcp());
    let (a, b) = (a.tcp_address().await, b.tcp_address().await);
    let (file, text) =
        (NamedTempFile::new().unwrap(), format!("# ours\n{a} slots=8\n{b} 4\n{a}\n"));
    std::fs::write(&file, &text).unwrap();
    let list = async |nodes: &str| {
        run(command(binary("weftctl")).args(["--nodes", nodes, "listener", "list"])).await
    };
    let path = file.path().to_str().unwrap();
    for nodes in [path, &text, &format!("{a} {b}"), &format!("{a}\n{b}"), &format!("{a},{b},")] {
        let table = list(nodes).await.succeeded();
        assert!(table.ends_with("(2 nodes) ==\nNo listeners.\n"), "{nodes}: {table}");
    }
    list(&format!("{a} slots=8")).await.failed(2, "\"slots=8\": expected");
    list(&format!("{a}\nlocalhost compute")).await.failed(2, "line 2: \"compute\" may be");
    list("n[1-65537]").await.failed(2, "the limit is 65536");
}

#[tokio::test]
async fn each_daemon_reloads_its_own_file_and_shows_the_settings_in_use() {
    let start = || Daemon::builder().config("sa.depth = 2").start();
    let fleet = Fleet::new(vec![start().await, start().await]);
    for (daemon, text) in fleet.daemons.iter().zip(["sa.depth = 3\nsysfs = '/x'", "sa.depht = 3"]) {
        std::fs::write(daemon.folder().join("weftd.toml"), text).unwrap();
    }
    let reloaded = fleet.weftctl("reload").await;
    assert!(
        reloaded.stdout.contains("changed sa.depth; restart weftd to change sysfs"),
        "{reloaded:?}"
    );
    reloaded.failed(1, "n2: the running settings stay as they are: ");
    for (daemon, row) in fleet.daemons.iter().zip(["sa.depth file 3", "sa.depth file 2"]) {
        let shown = daemon.weftctl(&["settings"]).await.succeeded();
        crate::cli::assert_row(&shown, row);
        assert!(!shown.contains("sysfs"), "{shown}");
        let shown = daemon.weftctl(&["settings", "sysfs"]).await.succeeded();
        crate::cli::assert_row(&shown, "sysfs default \"/sys\"");
    }
}
