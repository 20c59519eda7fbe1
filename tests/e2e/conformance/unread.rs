//! The messages that a connection still holds when it has ended.

use super::*;
use crate::harness::{attempt_id, bad_field};

/// More than half of the server's budget.
const ROOMFUL: usize = 200 << 10;

/// Sends one message on a new connection and closes it. Gives the server's id, once it has ended.
async fn leave_unread(pair: &Pair, target: &CreateConnectionRequest, payload: Bytes) -> String {
    let (near, far) = pair.connect_to(target.clone()).await;
    pair.client.send(&near, 1, payload).await.unwrap();
    assert_eq!(pair.client.close(&near, false).await.unwrap().cause(), EndCause::Closed);
    pair.server.end(&far).await;
    far
}

pub(super) async fn a_listener_whose_closed_connections_fill_its_room_refuses_and_loses_nothing(
    transport: Transport,
) {
    let pair = Pair::start_with(transport, frugal()).await;
    let Pair { client, server, daemon, .. } = &pair;
    let target = pair.listen(pair.listener(Policy::Accept)).await;
    let fill = async |seed| {
        let far = leave_unread(&pair, &target, noise(seed, ROOMFUL)).await;
        let refused = attempt_id(&client.connect(target.clone()).await.unwrap_err());
        let end = client.end(&refused).await;
        assert_eq!(end.reject_cause(), RejectCause::NoResources);
        assert!(end.reject_reason.contains("unread messages; receive or discard"), "{end:?}");
        far
    };

    let far = fill(1).await;
    daemon.event(|it| it.kind == "request.rejected" && it.message.contains("unread")).await;
    let other = Listener { name: "other".into(), ..pair.listener(Policy::Accept) };
    let (_, live) = pair.connect_to(pair.listen(other).await).await;
    assert_eq!(bad_field(&server.discard(&live).await.unwrap_err()), "id");
    let holding = server.list(ListConnectionsRequest { has_unread: true, ..Default::default() });
    assert_eq!(Vec::from_iter(holding.await.into_iter().map(|it| it.id)), [&*far]);
    assert_eq!(daemon.metrics().await.value("weft_connections_ended_with_unread", &[]), Some(1.0));
    assert!(server.receive(&far).await.unwrap().1 == noise(1, ROOMFUL));

    let far = fill(2).await;
    let discard = async |name| daemon.weftctl(&["connection", "discard", "--listener", name]).await;
    assert!(discard("other").await.succeeded().starts_with("Discarded 0 "));
    assert_eq!(discard(NAME).await.succeeded(), "Discarded 1 unread message of 1 connection.\n");
    assert_eq!(daemon.event(|it| it.kind == "connection.messages_dropped").await.subject, far);
    assert_eq!(error_reason(&server.receive(&far).await.unwrap_err()), "PEER_CLOSED");
    pair.connect_to(target).await;
}

pub(super) async fn outgoing_connections_have_a_room_of_their_own(transport: Transport) {
    let pair = Pair::start_with(transport, frugal()).await;
    let Pair { client, server, daemon, .. } = &pair;
    let target = pair.listen_on_client().await;
    let made = server.connect(target.clone()).await.unwrap();
    client.send(&made.peer_connection_id, 1, noise(1, ROOMFUL)).await.unwrap();
    client.close(&made.peer_connection_id, false).await.unwrap();
    server.end(&made.id).await;

    let refused = server.connect(target.clone()).await.unwrap_err();
    assert_fails(&refused, Code::ResourceExhausted, "UNREAD_MESSAGES");
    pair.connect().await;
    let discarded = daemon.weftctl(&["connection", "discard", "--outgoing"]).await.succeeded();
    assert_eq!(discarded, "Discarded 1 unread message of 1 connection.\n");
    server.connect(target).await.unwrap();
}

pub(super) async fn ended_connections_leave_the_budget_to_other_listeners(transport: Transport) {
    /// The budget has room for one.
    const LARGE: usize = 1 << 20;
    let server = Daemon::builder().set("connections.receive_budget", "1MiB");
    let pair = Pair::start_with(transport, server).await;
    let Pair { client, server, .. } = &pair;
    let mut ended = Vec::new();
    for (seed, name) in [(1, "one"), (2, "two")] {
        let listener = Listener { name: name.into(), ..pair.listener(Policy::Accept) };
        let target = pair.listen(listener).await;
        ended.push((seed, leave_unread(&pair, &target, noise(seed, LARGE)).await));
    }

    let target = pair.listen(pair.listener(Policy::Accept)).await;
    let refused = attempt_id(&client.connect(target.clone()).await.unwrap_err());
    let end = client.end(&refused).await;
    assert!(end.reject_reason.contains("2 ended connections hold"), "{end:?}");
    for (seed, far) in ended {
        assert!(server.receive(&far).await.unwrap().1 == noise(seed, LARGE));
    }
    pair.connect_to(target).await;
}

pub(super) async fn a_kill_is_blamed_only_for_the_messages_that_were_still_unread(
    transport: Transport,
) {
    let mut pair = Pair::start(transport).await;
    let target = pair.listen(pair.listener(Policy::Accept)).await;
    let mut ended = Vec::new();
    for _ in 0..3 {
        ended.push(leave_unread(&pair, &target, "unread".into()).await);
    }
    let [received, discarded, lost] = &ended[..] else { unreachable!() };
    pair.server.receive(received).await.unwrap();
    assert_eq!(pair.server.discard(discarded).await.unwrap(), 1);

    pair.until_stored(Some(3), 1).await;
    pair.daemon.kill().await;
    pair.restart().await;

    let is_loss =
        |it: &Event| it.kind == "connection.messages_dropped" && it.message.contains("killed");
    pair.daemon.event(|it| is_loss(it) && it.subject == *lost).await;
    assert_eq!(pair.daemon.events().await.into_iter().filter(is_loss).count(), 1);
    for (id, unread) in [(received, 0), (discarded, 0), (lost, 1)] {
        let record = pair.server.connection(id).await.unwrap();
        assert_eq!(record.counters.unwrap().messages_unread, unread, "{id}");
        assert_eq!(record.end.unwrap().cause(), EndCause::PeerClosed);
    }
}
