//! Many requests at once.

use std::collections::{HashMap, HashSet};

use weft_proto::v1::watch_connection_requests_response::Change;

use super::*;
use crate::harness::in_time;

pub(super) async fn a_burst_of_twice_the_backlog_is_half_refused(transport: Transport) {
    let pair = Pair::start(transport).await;
    let target = pair.listen(Listener { backlog: 50, ..pair.listener(Policy::Manual) }).await;
    pair.flood(&target, 100).await;
    let counters = pair.server.counters(NAME, |counters| counters.received == 100).await;
    assert_eq!((counters.pending, counters.rejected, counters.backlog_full), (50, 50, 50));

    for request in pair.server.requests(50).await {
        pair.server.accept(&request.id).await.unwrap();
    }
    let connections = pair.client.settled().await;
    let established =
        connections.iter().filter(|connection| connection.state() == ConnectionState::Established);
    assert_eq!((established.count(), count(&connections, RejectCause::BacklogFull)), (50, 50));
    let refused = connections.iter().find(|connection| connection.end.is_some()).unwrap();
    pair.client.assert_explains(&refused.id, "The backlog is full", DECISION).await;
}

pub(super) async fn deleting_a_listener_in_a_flood_answers_each_request_once(transport: Transport) {
    let pair = Pair::start(transport).await;
    // Loopback is one network, and no other test uses this address in it, so none can take the port.
    let mut listener = pair.listener(Policy::Manual);
    listener.address = listener.address.replace("127.0.0.1", "127.0.1.1");
    let target = pair.listen(listener).await;
    pair.flood(&target, 20).await;
    for request in &pair.server.requests(20).await[..10] {
        pair.server.accept(&request.id).await.unwrap();
    }
    let delete = async {
        pair.server.counters(NAME, |counters| counters.received > 40).await;
        pair.server.delete(NAME).await.unwrap()
    };
    let ((), last) = tokio::join!(pair.flood(&target, 400), delete);
    assert_eq!(
        (last.accepted, last.pending, last.abandoned, last.rejected),
        (10, 0, 0, last.received - 10)
    );

    // A request that was still on its way is rejected too, after the listener's counters have gone.
    let connections = pair.client.settled().await;
    let closed = [("outcome", "rejected"), ("cause", "listener_closed")];
    let rejected =
        pair.daemon.metrics().await.value("weft_connection_requests_total", &closed).unwrap()
            as u64;
    assert!(rejected >= last.rejected && rejected > 30, "{rejected} {last:?}");
    assert_eq!(count(&connections, RejectCause::ListenerClosed), rejected);

    let (open, ended): (Vec<_>, Vec<_>) =
        connections.into_iter().partition(|connection| connection.end.is_none());
    assert_eq!((open.len(), ended.len()), (10, 410));
    for end in ended.into_iter().filter_map(|connection| connection.end) {
        assert!(
            matches!(
                end.cause(),
                EndCause::Rejected | EndCause::NobodyListening | EndCause::Refused
            ),
            "{end:?}"
        );
    }
    for connection in open {
        assert_eq!(
            pair.client.close(&connection.id, false).await.unwrap().cause(),
            EndCause::Closed
        );
    }
    pair.server_holds_nothing().await;
}

pub(super) async fn thousands_of_refusals_are_counted_exactly_and_logged_sparingly(
    transport: Transport,
) {
    let mut pair = Pair::start(transport).await;
    let target = pair.listen(pair.listener(Policy::Reject)).await;
    pair.flood(&target, 2000).await;
    assert_eq!(count(&pair.client.settled().await, RejectCause::Policy), 2000);
    assert_eq!(pair.server.listener(NAME).await.unwrap().counters.unwrap().rejected, 2000);
    eventually("every refusal to be counted", async || {
        let metrics = pair.daemon.metrics().await;
        assert_eq!(
            metrics.value("weft_connection_requests_total", &[("cause", "policy")]),
            Some(2000.0)
        );
        (metrics.value("weft_events_total", &[("kind", "request.rejected")]) == Some(2000.0))
            .then_some(())
    })
    .await;

    assert!(pair.daemon.terminate().await.success());
    let log = pair.daemon.log();
    assert!(
        log.lines().count() < 200
            && log.contains("request.rejected")
            && log.contains("events.skipped"),
        "{log}"
    );
}

pub(super) async fn a_watcher_sees_each_of_a_thousand_requests_once(transport: Transport) {
    let pair = Pair::start(transport).await;
    let target = pair.listen(pair.listener(Policy::Manual)).await;
    let other = Listener { name: "other".into(), ..pair.listener(Policy::Manual) };
    pair.flood(&pair.listen(other).await, 1).await;

    // The watch begins while the requests are arriving.
    let watch = async {
        pair.server.counters(NAME, |counters| counters.received > 0).await;
        let request = WatchConnectionRequestsRequest { listener: NAME.into() };
        let mut changes =
            pair.server.listeners().watch_connection_requests(request).await.unwrap().into_inner();
        let (mut clients, mut ended, mut markers) = (HashMap::new(), HashSet::new(), Vec::new());
        while ended.len() < 1000 {
            match in_time("a change", changes.message()).await.unwrap().unwrap().change.unwrap() {
                Change::Synced(_) => markers.push(clients.len()),
                Change::Pending(request) => {
                    assert_eq!(clients.insert(request.id, request.client_id), None);
                    if clients.len() == 1000 {
                        pair.server.delete(NAME).await.unwrap();
                    }
                }
                Change::Ended(end) => {
                    assert_eq!(end.outcome(), RequestOutcome::Rejected);
                    assert!(clients.contains_key(&end.id) && ended.insert(end.id));
                }
            }
        }
        assert!(markers.len() == 1 && markers[0] > 0, "{markers:?}");
        clients.into_values().collect::<HashSet<_>>()
    };
    let ((), clients) = tokio::join!(pair.flood(&target, 1000), watch);
    assert_eq!(clients, HashSet::from_iter(0..1000));
}

pub(super) async fn one_port_can_be_bound_again_and_again(transport: Transport) {
    let pair = Pair::start(transport).await;
    let mut listener = pair.listener(Policy::Accept);
    // Below the range that the kernel picks ports from, on an address that no other test uses.
    let host = if pair.is_verbs() {
        peer::HERE.into()
    } else {
        format!("127.1.{}.{}", pair.daemon.pid() >> 8 & 255, pair.daemon.pid() & 255)
    };
    listener.address = format!("{host}:7471");
    // A round takes a tenth of a second in the emulated guests, so only `make soak` does them all there.
    let is_short = pair.is_verbs() && std::env::var_os("WEFT_SOAK_SECONDS").is_none();
    for round in 0..if is_short { 200 } else { 1000 } {
        let bound = pair.server.listen(listener.clone()).await.unwrap();
        let binding =
            bound.bindings.iter().find(|binding| binding.transport() == transport).unwrap();
        assert_eq!(binding.state(), BindingState::Bound);
        // A connection that the server closes leaves the port in TIME_WAIT.
        if round % 100 == 0 {
            let target = CreateConnectionRequest {
                address: bound.address,
                transports: vec![transport.into()],
                ..Default::default()
            };
            pair.server.close(&pair.connect_to(target).await.1, true).await.unwrap();
        }
        pair.server.delete(NAME).await.unwrap();
    }
    pair.server_holds_nothing().await;
}
