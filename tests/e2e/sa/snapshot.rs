//! The warm start.

use super::*;

const OFTEN: &str = "path_cache.snapshot_interval = '1s'";

/// Starts the daemon again, and gives the words of the event that this run's restore records.
async fn restart_warm(daemon: &mut Daemon) -> String {
    let before = daemon.log().matches("path_cache.restored").count();
    daemon.restart().await;
    eventually("the restore", async || {
        let events = daemon.events().await.into_iter();
        events.filter(|event| event.kind == "path_cache.restored").nth(before)
    })
    .await
    .message
}

/// Whatever is restored is there by the time of the first save, so nothing can come later.
async fn assert_starts_cold(daemon: &mut Daemon) {
    daemon.restart().await;
    let port = Port(daemon, SIM);
    port.resolve([1]).await;
    port.saved(1).await;
    assert_eq!(port.cached_lids().await, [1]);
}

#[tokio::test]
async fn paths_outlast_sigterm_and_are_checked_only_when_they_are_asked_for() {
    let mut daemon = simulating(5000).set("sa.depth", "64").start().await;
    let port = Port(&daemon, SIM);
    let classed = ResolvePathsRequest { traffic_class: 9, ..port.request(["fe80::200:0:0:7"]) };
    let before = port.resolve(["[1-5000]"]).await;
    port.call(classed.clone()).await;
    assert_eq!(daemon.terminate().await.code(), Some(0));

    assert_eq!(restart_warm(&mut daemon).await, "restored 5001 of the 5001 paths saved for sim0:1");
    let port = Port(&daemon, SIM);
    assert_eq!((port.cache().await.0.due_count, port.settled().await.queries), (5001, 0));
    assert_ne!(port.call(classed).await[0].answer(), PathAnswer::Cache);
    let after = port.resolve_checked(&["[1-100]".into()]).await;
    assert!(after.iter().map(outcome).eq(before[..100].iter().map(outcome)));
    assert_eq!((port.settled().await.queries, port.cache().await.1.refreshes), (101, 101));
}

#[tokio::test]
async fn saved_paths_outlast_kill_9_and_flushed_ones_do_not() {
    let mut daemon = simulating(8).config(OFTEN).start().await;
    Port(&daemon, SIM).resolve(["[1-8]"]).await;
    Port(&daemon, SIM).saved(8).await;
    daemon.reload("").await;
    daemon.kill().await;

    restart_warm(&mut daemon).await;
    let port = Port(&daemon, SIM);
    assert_eq!(port.flush(port.filter(&["[2-6]"])).await, 5);
    port.saved(3).await;
    daemon.kill().await;

    restart_warm(&mut daemon).await;
    let port = Port(&daemon, SIM);
    assert_eq!(port.cached_lids().await, [1, 7, 8]);
    daemon.reload(OFTEN).await;
    assert_eq!(port.flush(PathFilter::default()).await, 3);
    daemon.kill().await;
    assert_starts_cold(&mut daemon).await;
}

#[tokio::test]
async fn turning_snapshots_off_removes_them() {
    let mut daemon = simulating(8).config(OFTEN).start().await;
    let port = Port(&daemon, SIM);
    port.resolve(["[1-8]"]).await;
    port.saved(8).await;
    daemon.reload("path_cache.snapshot_interval = 'off'").await;
    port.saved(0).await;
    assert_eq!(port.cached_lids().await.len(), 8);
    daemon.terminate().await;

    std::fs::write(daemon.folder().join("weftd.toml"), OFTEN).unwrap();
    assert_starts_cold(&mut daemon).await;
}

#[tokio::test]
async fn a_snapshot_waits_for_its_port_and_verifying_drops_the_hosts_that_left() {
    let subnet = |hosts| format!("simulated_subnet.hosts = {hosts}");
    let mut daemon = Daemon::builder().config(&subnet(500)).set("sa.timeout", "60s").start().await;
    Port(&daemon, SIM).resolve(["[1-500]"]).await;
    daemon.reload(&subnet(0)).await;
    daemon.terminate().await;
    daemon.restart().await;
    daemon.reload(&subnet(250)).await;
    daemon.terminate().await;

    assert_eq!(restart_warm(&mut daemon).await, "restored 500 of the 500 paths saved for sim0:1");
    let port = Port(&daemon, SIM);
    let checks = port.verify(PathFilter::default()).await;
    let with = |verdict| {
        lids(checks.iter().filter(|check| check.verdict() == verdict).flat_map(|c| &c.cached))
    };
    assert!(with(PathVerdict::Confirmed).into_iter().eq(1..=250));
    assert!(with(PathVerdict::Gone).into_iter().eq(251..=500));
    assert!(port.cached_lids().await.into_iter().eq(1..=250));
}
