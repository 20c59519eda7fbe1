//! Who gets a connection, and what the others are told.

use std::time::Duration;

use super::*;
use crate::harness::{attempt_id, bad_field, error_metadata};

fn steps(connection: &Connection) -> Vec<SetupStepKind> {
    assert!(connection.setup_steps.iter().all(|step| step.duration.is_some()));
    connection.setup_steps.iter().map(SetupStep::kind).collect()
}

fn reject_cause(status: &Status) -> String {
    assert_fails(status, Code::PermissionDenied, "REJECTED");
    error_metadata(status, "reject_cause").unwrap()
}

pub(super) async fn both_ends_describe_a_connection_over_ipv4_and_ipv6(transport: Transport) {
    use SetupStepKind::*;
    let pair = Pair::start(transport).await;
    let hosts = if pair.is_verbs() { [peer::HERE, peer::HERE_V6] } else { ["127.0.0.1", "[::1]"] };
    for (index, (host, wildcard)) in hosts.into_iter().zip(["0.0.0.0", "[::]"]).enumerate() {
        for (name, bind) in [(format!("exact{index}"), host), (format!("any{index}"), wildcard)] {
            let listener =
                Listener { name: name.clone(), address: format!("{bind}:0"), ..Default::default() };
            let mut target = pair.listen(listener).await;
            target.address = target.address.replace(wildcard, host);
            (target.client_id, target.private_data, target.traffic_class) =
                (42, "job\0".into(), Some(32));
            let (near, far) = pair.connect_to(target.clone()).await;
            let (near, far) =
                (pair.client.established(&near).await, pair.server.established(&far).await);

            assert_eq!(
                (near.direction(), far.direction()),
                (Direction::Outgoing, Direction::Incoming)
            );
            assert_eq!(
                (near.transport(), far.transport(), &far.listener),
                (transport, transport, &name)
            );
            assert_eq!(
                (&near.peer_address, &far.local_address),
                (&target.address, &target.address)
            );
            assert_eq!(near.local_address, far.peer_address);
            assert_eq!((far.client_id, &far.private_data), (42, &target.private_data));
            assert_eq!(
                (near.local_qp_number, near.peer_qp_number),
                (far.peer_qp_number, far.local_qp_number)
            );
            assert_eq!(steps(&far), [Decision, WireUp]);
            if pair.is_verbs() {
                assert_eq!((near.port.as_str(), far.port.as_str()), ("rxe0:1", "rxe0:1"));
                assert!(near.local_qp_number != 0 && far.local_qp_number != 0);
                assert_eq!(steps(&near), [ResolveAddress, ResolveRoute, Request, WireUp]);
            } else {
                assert_eq!((near.port.as_str(), near.local_qp_number), ("", 0));
                assert_eq!(steps(&near), [TcpConnect, Request, WireUp]);
            }
        }
    }
    let port = [("port", if pair.is_verbs() { "rxe0:1" } else { "" })];
    let scrape = crate::metrics::whole_scrape(&pair.daemon).await;
    assert_eq!(scrape.value("weft_connections_by_port", &port), Some(4.0));
}

pub(super) async fn a_request_waits_for_its_decision_and_sends_wait_with_it(transport: Transport) {
    let pair = Pair::start(transport).await;
    let target =
        pair.listen(Listener { decision_timeout: None, ..pair.listener(Policy::Manual) }).await;
    let private_data = noise(1, 16);
    let target = CreateConnectionRequest { private_data: private_data.clone(), ..target };
    let near = pair.client.begin(CreateConnectionRequest { client_id: u64::MAX, ..target }).await;
    let request = pair.server.requests(1).await.remove(0);
    assert_eq!(
        (request.client_id, &request.private_data, request.transport()),
        (u64::MAX, &private_data, transport)
    );
    assert_eq!(request.client_address, pair.client.connection(&near).await.unwrap().local_address);
    assert_eq!(request.expire_time.unwrap().seconds - request.create_time.unwrap().seconds, 30);

    let waiting = pair.client.explain(&near).await.unwrap();
    let running = waiting.stages.last().unwrap();
    assert_eq!((running.label.as_str(), running.outcome()), (REQUEST, StageOutcome::Running));
    assert!(waiting.verdict.unwrap().next_step.contains("weftctl request list"));

    let mut sends = Vec::new();
    for tag in 1..=3 {
        let (client, id) = (pair.client.clone(), near.clone());
        sends.push(tokio::spawn(async move { client.send(&id, tag, "early").await }));
        pair.client.traffic(&near, |it| it.messages_queued == tag).await;
    }
    assert_eq!(pair.server.accept(&request.id).await.unwrap().id, request.id);
    for (tag, send) in (1..).zip(sends) {
        send.await.unwrap().unwrap();
        assert_eq!(pair.server.receive(&request.id).await.unwrap(), (tag, "early".into()));
    }
    pair.server.requests(0).await;

    // The client is told the listener's time, to the microsecond, just before the accept goes out.
    let micros = |time: Option<pbjson_types::Duration>| {
        Duration::try_from(time.unwrap()).unwrap().as_micros()
    };
    let told = micros(pair.client.connection(&near).await.unwrap().decision_duration);
    let measured = micros(pair.server.explain(&request.id).await.unwrap().stages[0].duration);
    assert!(measured > 0 && told >= measured, "{told} and {measured}");
}

pub(super) async fn a_reason_is_refused_when_too_long_and_otherwise_read_back_exactly(
    transport: Transport,
) {
    let pair = Pair::start(transport).await;
    let target = pair.listen(pair.listener(Policy::Manual)).await;
    let longest = "é".repeat(64);
    let too_long =
        Listener { reject_reason: longest.clone() + "x", ..pair.listener(Policy::Manual) };
    let refused = pair.server.update(too_long, &["reject_reason"]).await.unwrap_err();
    assert_eq!(bad_field(&refused), "listener.reject_reason");

    for reason in [longest.as_str(), "padded \0\0", ""] {
        let near = pair.client.begin(target.clone()).await;
        let id = pair.server.requests(1).await.remove(0).id;
        let refused = pair.server.reject(&id, &(longest.clone() + "x")).await.unwrap_err();
        assert_eq!(bad_field(&refused), "reason");
        pair.server.reject(&id, reason).await.unwrap();
        let end = pair.client.end(&near).await;
        assert_eq!(
            (end.cause(), end.reject_cause(), end.reject_reason.as_str()),
            (EndCause::Rejected, RejectCause::Operator, reason)
        );
        let stage = if reason == longest { REQUEST } else { DECISION };
        let verdict = pair.client.assert_explains(&near, "Rejected by the operator", stage).await;
        assert!(verdict.detail.contains(reason), "{verdict:?}");
    }

    let transport = if pair.is_verbs() { "verbs" } else { "sockets" };
    let connect = ["connect", &target.address, "--transport", transport];
    let reject = async {
        let id = pair.server.requests(1).await.remove(0).id;
        pair.server.reject(&id, "rack 7 is draining").await.unwrap()
    };
    tokio::join!(pair.client_weftctl(&connect), reject).0.failed(1, "rack 7 is draining");
}

pub(super) async fn the_policy_and_the_allow_list_change_live(transport: Transport) {
    let pair = Pair::start(transport).await;
    let target = pair.listen(pair.listener(Policy::Manual)).await;
    let waiting = pair.client.begin(target.clone()).await;
    let far = pair.server.requests(1).await.remove(0).id;
    let backlog = |backlog| Listener { backlog, ..pair.listener(Policy::Manual) };
    pair.server.update(backlog(1), &["backlog"]).await.unwrap();
    let crowded = pair.client.connect(target.clone()).await.unwrap_err();
    assert_eq!(reject_cause(&crowded), "BACKLOG_FULL");
    pair.server.update(backlog(2), &["backlog"]).await.unwrap();
    pair.client.begin(target.clone()).await;
    pair.server.requests(2).await;
    pair.server.update(pair.listener(Policy::Accept), &["policy"]).await.unwrap();
    pair.client.established(&waiting).await;

    let cordon = Listener { reject_reason: "cordoned".into(), ..pair.listener(Policy::Reject) };
    pair.server.update(cordon, &["policy", "reject_reason"]).await.unwrap();
    let refused = pair.client.connect(target.clone()).await.unwrap_err();
    assert_eq!(reject_cause(&refused), "POLICY");
    assert_eq!(error_metadata(&refused, "reject_reason").unwrap(), "cordoned");
    pair.client.assert_explains(&attempt_id(&refused), "Rejected by policy", DECISION).await;

    let allow = |networks: &[&str]| Listener {
        allowed_networks: networks.iter().map(|&network| network.into()).collect(),
        ..pair.listener(Policy::Accept)
    };
    pair.server.update(allow(&["198.51.100.0/24"]), &["policy", "allowed_networks"]).await.unwrap();
    let barred = pair.client.connect(target.clone()).await.unwrap_err();
    assert_eq!(reject_cause(&barred), "NOT_ALLOWED");
    let barred = attempt_id(&barred);
    let verdict = pair.client.assert_explains(&barred, "Not on the allow-list", DECISION).await;
    let client = if pair.is_verbs() { peer::THERE } else { "127.0.0.1" };
    assert!(verdict.detail.contains(&format!("have {client} on")), "{verdict:?}");
    pair.server.update(allow(&["127.0.0.0/8", peer::THERE]), &["allowed_networks"]).await.unwrap();
    pair.client.connect(target).await.unwrap();

    let expected = ListenerCounters {
        received: 6,
        accepted: 3,
        rejected: 3,
        backlog_full: 1,
        not_allowed: 1,
        ..Default::default()
    };
    assert_eq!(pair.server.delete(NAME).await.unwrap(), expected);
    pair.client.send(&waiting, 0, "still here").await.unwrap();
    assert_eq!(pair.server.receive(&far).await.unwrap().1, "still here");
}

pub(super) async fn a_client_can_tell_why_it_got_no_connection(transport: Transport) {
    let pair = Pair::start(transport).await;
    let mut target = pair
        .listen(Listener { decision_timeout: millis(1), ..pair.listener(Policy::Manual) })
        .await;
    let expired = pair.client.connect(target.clone()).await.unwrap_err();
    assert_eq!(reject_cause(&expired), "EXPIRED");
    pair.client.assert_explains(&attempt_id(&expired), "The decision expired", DECISION).await;

    // With a decision pending, the other transport must not be tried.
    pair.server.update(pair.listener(Policy::Manual), &["decision_timeout"]).await.unwrap();
    target.transports.clear();
    let hasty = CreateConnectionRequest { timeout: millis(4_000), ..target.clone() };
    let late = pair.client.connect(hasty).await.unwrap_err();
    assert_fails(&late, Code::DeadlineExceeded, "TIMED_OUT");
    let attempt = pair.client.connection(&attempt_id(&late)).await.unwrap();
    assert_eq!(
        (attempt.transport(), steps(&attempt).pop()),
        (transport, Some(SetupStepKind::Request))
    );
    pair.client.assert_explains(&attempt.id, "No answer in time", REQUEST).await;
    let counters = pair.server.counters(NAME, |counters| counters.abandoned == 1).await;
    assert_eq!((counters.received, counters.expired), (2, 1));

    // Something else may take a port that is free, so this one stays bound, without listening.
    pair.server.delete(NAME).await.unwrap();
    let deaf = tokio::net::TcpSocket::new_v4().unwrap();
    deaf.bind(pair.listener(Policy::Accept).address.parse().unwrap()).unwrap();
    (target.address, target.transports) =
        (deaf.local_addr().unwrap().to_string(), vec![transport.into()]);
    let absent = pair.client.connect(target).await.unwrap_err();
    assert_fails(&absent, Code::Unavailable, "NOBODY_LISTENING");
    let stage = if pair.is_verbs() { REQUEST } else { "TCP connect" };
    pair.client.assert_explains(&attempt_id(&absent), "Nobody is listening", stage).await;
}

pub(super) async fn a_reject_that_loses_a_race_is_told_who_won(transport: Transport) {
    let pair = Pair::start(transport).await;
    let target = pair.listen(pair.listener(Policy::Manual)).await;
    let lost_to = |status: Status, winner: &str| {
        assert_fails(&status, Code::FailedPrecondition, "REQUEST_ENDED");
        assert!(status.message().contains(winner), "{status:?}");
    };

    let near = pair.client.begin(target.clone()).await;
    let id = pair.server.requests(1).await.remove(0).id;
    let (winner, lost) =
        match tokio::join!(pair.server.reject(&id, "one"), pair.server.reject(&id, "two")) {
            (Ok(()), Err(lost)) => ("one", lost),
            (Err(lost), Ok(())) => ("two", lost),
            both => panic!("{both:?}"),
        };
    lost_to(lost, winner);
    lost_to(pair.server.accept(&id).await.unwrap_err(), winner);
    assert_eq!(pair.client.end(&near).await.reject_reason, winner);

    // The first round lets the client leave for certain, and the others race with it.
    let mut abandoned = 0;
    for round in 0..10 {
        let near = pair.client.begin(target.clone()).await;
        let id = pair.server.requests(1).await.remove(0).id;
        let reject = async {
            if round == 0 {
                pair.server.requests(0).await;
            }
            pair.server.reject(&id, "no").await
        };
        if let (_, Err(lost)) = tokio::join!(pair.client.close(&near, true), reject) {
            lost_to(lost, "abandoned by its client");
            abandoned += 1;
        }
    }

    let hasty = Listener { decision_timeout: millis(1), ..pair.listener(Policy::Manual) };
    pair.server.update(hasty, &["decision_timeout"]).await.unwrap();
    let near = pair.client.begin(target).await;
    let id =
        pair.client.until(&near, |connection| connection.end.is_some()).await.peer_connection_id;
    lost_to(pair.server.reject(&id, "no").await.unwrap_err(), "nobody decided in time");

    let expected = ListenerCounters {
        received: 12,
        rejected: 12 - abandoned,
        abandoned,
        expired: 1,
        ..Default::default()
    };
    assert_eq!((pair.server.delete(NAME).await.unwrap(), abandoned > 0), (expected, true));
    pair.server_holds_nothing().await;
}

pub(super) async fn mismatched_protocols_fail_at_once(transport: Transport) {
    let pair = Pair::start(transport).await;
    let raw = Listener { name: "raw".into(), ..raw_echo(&pair) };
    let to_raw =
        CreateConnectionRequest { protocol: Protocol::Weft.into(), ..pair.listen(raw).await };
    let failed = pair.client.connect(to_raw).await.unwrap_err();
    assert!(
        error_reason(&failed) == "PROTOCOL_ERROR" && failed.message().contains("raw protocol"),
        "{failed:?}"
    );

    let mut to_weft = pair.listen(pair.listener(Policy::Accept)).await;
    to_weft.set_protocol(Protocol::Raw);
    match pair.client.connect(to_weft).await {
        Err(refused) => assert_eq!(
            (reject_cause(&refused).as_str(), transport),
            ("INCOMPATIBLE", Transport::Verbs)
        ),
        // On TCP, a raw client is connected before the listener has heard anything.
        Ok(connection) => {
            pair.client.send(&connection.id, 0, "GET / HTTP/1.0\r\n\r\n").await.unwrap()
        }
    }
    assert_eq!(pair.server.counters(NAME, |counters| counters.received == 1).await.rejected, 1);
}

pub(super) async fn a_call_that_finds_no_descriptor_names_the_limit(transport: Transport) {
    let pair = Pair::start(transport).await;
    let (server, target) = (&pair.server, pair.listen_on_client().await);
    let allow = async |count: u32| {
        let words = [format!("--pid={}", pair.daemon.pid()), format!("--nofile={count}:")];
        run(command("prlimit").args(words)).await.succeeded();
    };
    let names_the_limit = |status: Status| {
        assert_fails(&status, Code::ResourceExhausted, "OUT_OF_DESCRIPTORS");
        assert!(status.message().ends_with("the process may have 3"), "{status:?}");
    };

    // With a listener, rdma_cm is open and the device is not.
    for name in ["first", "second"] {
        let listener = Listener { name: name.into(), ..pair.listener(Policy::Accept) };
        allow(3).await;
        let failed = server.connect(target.clone()).await.unwrap_err();
        names_the_limit(failed.clone());
        let verdict = server.explain(&attempt_id(&failed)).await.unwrap().verdict.unwrap();
        assert_eq!(verdict.title, "Out of file descriptors");
        names_the_limit(server.listen(listener.clone()).await.unwrap_err());
        let by_name = CreateConnectionRequest { address: "localhost:1".into(), ..target.clone() };
        names_the_limit(server.connect(by_name).await.unwrap_err());
        let by_port = CreateConnectionRequest { port: "rxe0:1".into(), ..target.clone() };
        names_the_limit(server.connect(by_port).await.unwrap_err());
        if pair.is_verbs() {
            names_the_limit(server.create_region("r", 8, "").await.unwrap_err());
        }
        allow(1000).await;
        server.listen(listener).await.unwrap();
    }
    server.connect(target).await.unwrap();
}
