//! weftd on libibumad, against a real OpenSM.

mod cache;
mod doctor;
mod failover;
mod ibacm;
pub(crate) mod lab;
mod partitions;

use std::collections::HashSet;

use lab::{Fabric, gid};
use weft_proto::v1::{PathFailureCause, ResolvePathsRequest, SaSettings};

use crate::{
    harness::{eventually, in_time},
    sa::{
        client::{Port, depth, outcome, timeout},
        storm::change_the_depth_during_a_storm,
    },
};

pub(crate) const PORT: &str = "ibsim0:1";

/// Asks for one path until it gives this outcome, since a fault takes a moment to bite or to heal.
async fn until_outcome(port: Port<'_>, to: &str, wanted: Result<(), PathFailureCause>) {
    eventually(&format!("{wanted:?} for {to}"), async || {
        (outcome(&port.ask_sa([to]).await[0]).map(drop) == wanted).then_some(())
    })
    .await;
}

#[tokio::test]
#[ignore = "needs the InfiniBand fabric lab"]
async fn every_path_of_1024_hosts_resolves_and_a_sample_equals_saquery() {
    let fabric = Fabric::up(16, 32, 32).await;
    let daemon = fabric.daemon().await;
    let port = Port(&daemon, PORT);
    let status = port.status().await;
    assert_eq!((status.simulated, &*status.problem, &status.gid), (false, "", &gid(5)));
    port.set(depth(16)).await;

    let by_default_port = Port(&daemon, "").request((0..1024).map(gid));
    let by_gid = port.call(by_default_port).await;
    let paths: Vec<_> = by_gid.iter().map(|result| outcome(result).unwrap()).collect();
    assert!(paths.iter().map(|path| path.destination_gid.clone()).eq((0..1024).map(gid)));
    let lids: Vec<_> = paths.iter().map(|path| path.destination_lid).collect();
    assert_eq!(lids.iter().collect::<HashSet<_>>().len(), 1024);
    assert_eq!((status.lid, status.sm_lid), (lids[5], lids[0]));
    let by_lid = port.ask_sa(&lids).await;
    assert!(by_lid.iter().map(|result| outcome(result).unwrap()).eq(paths.iter().copied()));

    for host in [0, 5, 6, 31, 32, 500, 777, 1023] {
        assert_eq!(*paths[host], fabric.saquery(status.lid, lids[host], Some(0xffff)).await);
        let pkey = Some(0x8123);
        let results = port.call(ResolvePathsRequest { pkey, ..port.uncached([lids[host]]) }).await;
        let path = outcome(&results[0]).unwrap();
        assert_eq!(
            (path.pkey, path),
            (0x8123, &fabric.saquery(status.lid, lids[host], pkey).await)
        );
    }
    let counters = port.settled().await;
    assert_eq!((counters.answered, counters.mads_sent, counters.stray_replies), (2056, 2056, 0));
}

#[tokio::test]
#[ignore = "needs the InfiniBand fabric lab"]
async fn the_depth_changes_during_a_storm_and_no_caller_is_lost() {
    let fabric = Fabric::up(16, 32, 32).await;
    let daemon = fabric.daemon().await;
    let gids: Vec<_> = (0..1024).map(gid).collect();
    change_the_depth_during_a_storm(Port(&daemon, PORT), &gids).await;
}

#[tokio::test]
#[ignore = "needs the InfiniBand fabric lab"]
async fn a_host_that_is_absent_has_no_path_until_it_returns() {
    let fabric = Fabric::up(2, 4, 4).await;
    let daemon = fabric.daemon().await;
    let port = Port(&daemon, PORT);
    let no_path = Err(PathFailureCause::NoPath);
    let other_partition = ResolvePathsRequest { pkey: Some(0x8456), ..port.request([gid(15)]) };
    for request in [port.request(["40000"]), port.request([gid(999)]), other_partition] {
        assert_eq!(outcome(&port.call(request).await[0]).map(drop), no_path);
    }

    let lid = outcome(&port.ask_sa([gid(15)]).await[0]).unwrap().destination_lid.to_string();
    for (command, wanted) in [(r#"Unlink "h15""#, no_path), (r#"ReLink "h15""#, Ok(()))] {
        fabric.console(command).await;
        until_outcome(port, &lid, wanted).await;
        until_outcome(port, &gid(15), wanted).await;
    }
}

/// Loses some, then all, then none of the MADs that arrive at `host`.
async fn lose_mads_at(host: &str, timeout_ms: u64) {
    let fabric = Fabric::up(2, 4, 4).await;
    let daemon = fabric.daemon().await;
    let port = Port(&daemon, PORT);
    let lose =
        async |percent: u32| fabric.console(&format!(r#"Error "{host}"[1] {percent}"#)).await;
    let gids = || (0..16).map(gid);
    port.set(SaSettings { depth: depth(8).depth, ..timeout(timeout_ms) }).await;

    lose(30).await;
    eventually("a retry to bring an answer", async || {
        let before = port.settled().await;
        port.ask_sa(gids()).await;
        let after = port.settled().await;
        (after.answered - before.answered == 16 && after.retries > before.retries).then_some(())
    })
    .await;

    lose(100).await;
    let (before, after) = eventually("every query to time out", async || {
        let before = port.settled().await;
        let results = port.ask_sa(gids()).await;
        let lost = results.iter().all(|result| outcome(result) == Err(PathFailureCause::TimedOut));
        lost.then_some((before, port.settled().await))
    })
    .await;
    assert_eq!(after.timed_out - before.timed_out, 16);
    assert_eq!((after.mads_sent - before.mads_sent, after.retries - before.retries), (48, 32));

    lose(0).await;
    until_outcome(port, &gid(9), Ok(())).await;
    assert_eq!(port.settled().await.send_failed, 0);
}

/// ibsim hands a lost request back at once, as the kernel does at its timeout. With weftd's own
/// timeout at a minute, only heeding that gets through the test in time.
#[tokio::test]
#[ignore = "needs the InfiniBand fabric lab"]
async fn lost_requests_are_retried_then_time_out_and_every_credit_returns() {
    in_time("the lost requests to end", lose_mads_at("h0", 60_000)).await;
}

#[tokio::test]
#[ignore = "needs the InfiniBand fabric lab"]
async fn lost_replies_are_retried_then_time_out_and_every_credit_returns() {
    lose_mads_at("h5", 100).await;
}

#[tokio::test]
#[ignore = "needs the InfiniBand fabric lab"]
async fn a_stalled_sa_gets_only_the_depth_and_its_late_replies_are_dropped() {
    let fabric = Fabric::up(2, 4, 4).await;
    let daemon = fabric.daemon().await;
    let port = Port(&daemon, PORT);
    port.set(depth(1)).await;
    fabric.stall_subnet_manager().await;
    let operator = async {
        port.until("one flight", |port| (port.in_flight, port.queue_length) == (1, 5)).await;
        port.set(depth(4)).await;
        port.until("four flights", |port| (port.in_flight, port.queue_length) == (4, 2)).await;
        port.set(SaSettings { retries: Some(0), ..timeout(50) }).await;
    };
    let (results, ()) = tokio::join!(port.ask_sa((0..6).map(gid)), operator);
    assert!(results.iter().all(|result| outcome(result) == Err(PathFailureCause::TimedOut)));

    port.set(timeout(60_000)).await;
    fabric.resume_subnet_manager();
    assert_eq!(outcome(&port.ask_sa([gid(9)]).await[0]).unwrap().destination_gid, gid(9));
    port.until("the late replies", |port| port.counters.unwrap().stray_replies == 6).await;
}

#[tokio::test]
#[ignore = "needs the InfiniBand fabric lab"]
async fn sigterm_during_a_storm_closes_the_port_and_exits_0() {
    let fabric = Fabric::up(2, 4, 4).await;
    let mut daemon = fabric.daemon().await;
    let port = Port(&daemon, PORT);
    port.set(depth(16)).await;
    let mut stream = port.begin(vec![gid(9); 100_000]).await;
    in_time("paths", stream.message()).await.unwrap();
    let read = async { while let Ok(Some(_)) = stream.message().await {} };
    assert_eq!(tokio::join!(daemon.terminate(), read).0.code(), Some(0));
}
