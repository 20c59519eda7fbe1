//! What a node reports of a peer that is stopped, has left or was killed.

use weft_proto::v1::{PeerState, UnreachableCause};

use super::*;

async fn await_cause(daemon: &Daemon, cause: UnreachableCause) -> GetProbeResultsResponse {
    results_when(daemon, |it| it.unreachable_peers.iter().any(|peer| peer.cause() == cause)).await
}

async fn lost(daemon: &Daemon) -> Option<f64> {
    daemon.metrics().await.value("weft_probe_lost_total", &[])
}

#[tokio::test]
async fn a_peer_that_is_stopped_or_has_left_loses_no_probes_and_one_that_is_killed_is_lost() {
    let addresses = [(); 2].map(|()| private_address());
    let node = |name, index: usize| {
        prober(name, &addresses[index]).set("mesh.peers", &addresses.join(","))
    };
    let (a, mut b) = tokio::join!(node("a", 0).start(), node("b", 1).start());
    results_when(&a, |results| peers(results) == ["b"]).await;
    results_when(&b, |results| peers(results) == ["a"]).await;

    b.freeze().await;
    await_cause(&a, UnreachableCause::Stalled).await;
    results_when(&a, |results| results.paths[0].stalled_count > 0).await;
    b.signal(Signal::SIGCONT);
    results_when(&b, |results| results.stall_time.is_some_and(|time| time.seconds >= 4)).await;
    results_when(&a, |results| results.unreachable_peers.is_empty()).await;
    assert_eq!((lost(&a).await, lost(&b).await), (Some(0.0), Some(0.0)));

    let epoch = results_when(&b, |_| true).await.epoch;
    assert!(b.terminate().await.success());
    let results = await_cause(&a, UnreachableCause::Left).await;
    assert!(results.unreachable_peers[0].last_heard_time.is_some());
    assert_eq!(results.unreachable_peers[0].epoch, epoch);
    assert_eq!(lost(&a).await, Some(0.0));
    assert_eq!(a.api().peer("b").await.unwrap().state(), PeerState::Idle);

    let mut b = node("b", 1).start().await;
    results_when(&a, |results| results.unreachable_peers.is_empty()).await;
    a.api().peer_when("b", |peer| peer.state() == PeerState::Connected).await;
    b.kill().await;
    await_cause(&a, UnreachableCause::NotListening).await;
    a.api().peer_when("b", |peer| peer.state() == PeerState::Lost).await;
    let status = a.api().messaging_status().await;
    assert_eq!((status.connected_peer_count, status.lost_peer_count), (0, 1));
}
