//! How connections, listeners and daemons end.

use super::*;

pub(super) async fn closing_delivers_everything_and_forcing_does_not_wait(transport: Transport) {
    let pair = Pair::start_with(transport, frugal()).await;
    let target = pair.listen(pair.listener(Policy::Accept)).await;
    let payload = noise(1, 1 << 20);
    let queued = async |id| pair.client.traffic(id, |it| it.messages_queued == 1).await;

    let (near, far) = pair.connect_to(target.clone()).await;
    pair.client.send(&near, 1, "unread").await.unwrap();
    let close = async {
        queued(&near).await;
        pair.client.close(&near, false).await.unwrap()
    };
    let receive = async {
        pair.client.until(&near, |connection| connection.state() == ConnectionState::Closing).await;
        pair.server.receive_with(matching(&far, 2, None)).await
    };
    let (sent, end, received) =
        tokio::join!(pair.client.send(&near, 2, payload.clone()), close, receive);
    assert!(sent.is_ok() && received.unwrap().1 == payload);
    assert_eq!(
        (end.cause(), pair.server.end(&far).await.cause()),
        (EndCause::Closed, EndCause::PeerClosed)
    );
    assert_eq!(pair.server.receive(&far).await.unwrap().1, "unread");
    for refused in [
        pair.server.receive(&far).await.unwrap_err(),
        pair.server.send(&far, 0, "late").await.unwrap_err(),
    ] {
        assert_fails(&refused, Code::FailedPrecondition, "PEER_CLOSED");
    }
    assert_eq!(pair.client.close(&near, true).await.unwrap(), end);

    let (near, far) = pair.connect_to(target).await;
    let force = async {
        queued(&near).await;
        pair.client.close(&near, true).await.unwrap()
    };
    let (sent, end) = tokio::join!(pair.client.send(&near, 2, payload.clone()), force);
    assert_eq!(
        (error_reason(&sent.unwrap_err()).as_str(), end.cause()),
        ("ABORTED", EndCause::Aborted)
    );
    assert_eq!(pair.server.end(&far).await.cause(), EndCause::PeerLost);
}

pub(super) async fn a_killed_peer_fails_what_waits_on_it(transport: Transport) {
    let mut pair = Pair::start(transport).await;
    let (_, far) = pair.connect().await;
    let process = pair.client_process.take();
    let (waiting, ()) = tokio::join!(pair.server.receive(&far), async { drop(process) });
    assert_eq!(error_reason(&waiting.unwrap_err()), "PEER_LOST");
    assert_eq!(pair.server.connection(&far).await.unwrap().state(), ConnectionState::Failed);
    pair.server.assert_explains(&far, "The peer went away", "open").await;
    assert_eq!(pair.daemon.event(|event| event.kind == "connection.failed").await.subject, far);
    pair.server.delete(NAME).await.unwrap();
    pair.server_holds_nothing().await;
}

pub(super) async fn listeners_are_back_on_their_ports_after_a_kill(transport: Transport) {
    let mut pair = Pair::start(transport).await;
    // On an address that no other test uses, so that none can take a port while the daemon is down.
    let named = |name: &str| {
        let listener = pair.listener(Policy::Accept);
        let address = listener.address.replace("127.0.0.1", "127.0.1.2");
        Listener { name: name.into(), address, ..listener }
    };
    let target = pair.listen(Listener { echo: true, ..named("echo") }).await;
    let (_, before) = pair.connect_to(target.clone()).await;
    let (protocol, transports) = (Protocol::Raw.into(), vec![transport.into()]);
    pair.listen(Listener { protocol, transports, backlog: 7, ..named("raw") }).await;
    pair.listen(named("deleted")).await;
    pair.server.delete("deleted").await.unwrap();
    let cordon = Listener {
        reject_reason: "later".into(),
        allowed_networks: vec!["10.1.2.3/8".into()],
        ..named("raw")
    };
    pair.server.update(Listener { policy: Policy::Reject.into(), ..cordon }, &[]).await.unwrap();
    let without_counters = |listeners: Vec<Listener>| {
        Vec::from_iter(
            listeners.into_iter().map(|listener| Listener { counters: None, ..listener }),
        )
    };
    let acknowledged = without_counters(pair.server.all_listeners().await);
    assert_eq!(
        (acknowledged.len(), acknowledged[1].backlog, acknowledged[1].allowed_networks[0].as_str()),
        (2, 7, "10.0.0.0/8")
    );

    pair.daemon.kill().await;
    pair.restart().await;
    assert_eq!(without_counters(pair.server.all_listeners().await), acknowledged);
    let (near, after) = pair.connect_to(target).await;
    assert_ne!(after, before);
    pair.client.assert_echo(&near, 3, "again").await;
}

pub(super) async fn sigterm_rejects_requests_and_closes_connections(transport: Transport) {
    let mut pair = Pair::start(transport).await;
    let (near, far) = pair.connect().await;
    pair.server.send(&far, 1, "last words").await.unwrap();
    let manual = Listener { name: "manual".into(), ..pair.listener(Policy::Manual) };
    let waiting = pair.client.begin(pair.listen(manual).await).await;
    pair.server.requests(1).await;

    assert_eq!(pair.daemon.terminate().await.code(), Some(0));
    assert_eq!(pair.client.end(&waiting).await.reject_cause(), RejectCause::ListenerClosed);
    assert_eq!(pair.client.end(&near).await.cause(), EndCause::PeerClosed);
    assert_eq!(pair.client.receive(&near).await.unwrap().1, "last words");

    pair.restart().await;
    let remembered = pair.server.connection(&far).await.unwrap();
    assert_eq!(
        (remembered.state(), remembered.counters.unwrap().bytes_sent),
        (ConnectionState::Closed, 10)
    );
    let stages = pair.server.explain(&far).await.unwrap().stages;
    assert!(stages.iter().all(|stage| stage.outcome() == StageOutcome::Done), "{stages:?}");
    assert_eq!(
        Vec::from_iter(stages.into_iter().map(|stage| stage.label)),
        ["wait for a decision", "wire-up", "open", "close"]
    );
}

pub(super) async fn a_connection_that_was_open_at_a_kill_is_in_the_history(transport: Transport) {
    let mut pair = Pair::start(transport).await;
    let target = pair.listen(pair.listener(Policy::Accept)).await;
    let (near, incoming) = pair.connect_to(target.clone()).await;
    let (_, closed) = pair.connect_to(target).await;
    let outgoing = pair.server.connect(pair.listen_on_client().await).await.unwrap().id;

    pair.until_stored(None, 3).await;
    pair.server.close(&closed, false).await.unwrap();
    pair.until_stored(None, 2).await;

    // The second start finds them in the history already.
    for _ in 0..2 {
        pair.daemon.kill().await;
        pair.daemon.restart().await;
        let server = pair.daemon.api();
        for id in [&incoming, &outgoing] {
            assert_eq!(server.end(id).await.cause(), EndCause::Crashed);
            assert_eq!(server.connection(id).await.unwrap().counters, None);
            server.assert_explains(id, "Ended by a crash", "open").await;
            assert_eq!(error_reason(&server.send(id, 0, "late").await.unwrap_err()), "CRASHED");
        }
        assert_eq!(server.end(&closed).await.cause(), EndCause::Closed);
        assert_eq!(server.settled().await.len(), 3);
    }
    pair.client.end(&near).await;
    let verdict = pair.client.assert_explains(&near, "The peer went away", "open").await;
    assert!(verdict.next_step.contains(&format!("explain {incoming}")), "{verdict:?}");
}
