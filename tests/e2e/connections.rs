//! ConnectionService, where the transport makes no difference.

use tonic::Code;
use weft_proto::v1::*;

use crate::{
    conformance::{Pair, assert_fails, noise, on_loopback},
    harness::{Daemon, attempt_id, bad_field, error_metadata, error_reason, eventually, millis},
};

#[tokio::test]
async fn each_mistake_gets_its_code_and_makes_no_connection() {
    let pair = Pair::start(Transport::Sockets).await;
    let good = pair.listen(pair.listener(Policy::Accept)).await;
    let api = &pair.client;
    let mistake = async |change: fn(&mut CreateConnectionRequest)| {
        let mut request = good.clone();
        change(&mut request);
        bad_field(&api.connect(request).await.unwrap_err())
    };
    assert_eq!(mistake(|it| it.address = "127.0.0.1".into()).await, "address");
    assert_eq!(mistake(|it| it.address = "127.0.0.1:0".into()).await, "address");
    assert_eq!(mistake(|it| it.address = "[fe80::1]:7".into()).await, "address");
    assert_eq!(mistake(|it| it.address = "[fe80::1%nowhere0]:7".into()).await, "address");
    assert_eq!(mistake(|it| it.transports = vec![1, 1]).await, "transports");
    assert_eq!(mistake(|it| it.timeout = millis(0)).await, "timeout");
    assert_eq!(mistake(|it| it.private_data = noise(0, 17)).await, "private_data");
    let raw = mistake(|it| (it.private_data, it.protocol) = (noise(0, 1), Protocol::Raw.into()));
    assert_eq!(raw.await, "private_data");
    assert_eq!(mistake(|it| it.source_ip = "::1".into()).await, "source_ip");
    assert_eq!(mistake(|it| it.traffic_class = Some(256)).await, "traffic_class");
    assert_eq!(mistake(|it| it.request_id = "x".repeat(129)).await, "request_id");
    for unknown in [
        api.connection("1-9").await.unwrap_err(),
        api.close("1-9", false).await.unwrap_err(),
        api.send("1-9", 0, "x").await.unwrap_err(),
        api.receive("1-18446744073709551615").await.unwrap_err(),
    ] {
        assert_fails(&unknown, Code::NotFound, "CONNECTION_NOT_FOUND");
    }
    assert_eq!(bad_field(&api.receive("").await.unwrap_err()), "connection_id");
    let foreign = CreateConnectionRequest { source_ip: "203.0.113.9".into(), ..good.clone() };
    let foreign = api.connect(foreign).await.unwrap_err();
    assert_fails(&foreign, Code::FailedPrecondition, "ADDRESS_NOT_LOCAL");
    assert_eq!(api.settled().await, []);

    let verbs =
        CreateConnectionRequest { transports: vec![Transport::Verbs.into()], ..good.clone() };
    let no_device = api.connect(verbs).await.unwrap_err();
    assert_fails(&no_device, Code::FailedPrecondition, "NO_DEVICE");
}

#[tokio::test]
async fn a_fallback_shows_why_and_a_retry_makes_no_second_connection() {
    let pair = Pair::start(Transport::Sockets).await;
    let mut target = pair.listen(pair.listener(Policy::Accept)).await;
    (target.transports, target.request_id, target.source_ip) =
        (Vec::new(), "once".into(), "127.0.0.9".into());
    let (first, retry) =
        tokio::join!(pair.client.connect(target.clone()), pair.client.connect(target.clone()));
    let connection = first.unwrap();
    assert_eq!(pair.client.begin(target.clone()).await, connection.id);
    let reused = pair.client.connect(CreateConnectionRequest { client_id: 2, ..target }).await;
    assert_eq!(bad_field(&reused.unwrap_err()), "request_id");
    assert_eq!((&retry.unwrap().id, pair.client.settled().await.len()), (&connection.id, 1));
    assert!(connection.local_address.starts_with("127.0.0.9:"));
    let [fallback] = &connection.fallbacks[..] else { panic!("{connection:#?}") };
    assert_eq!(
        (fallback.transport(), fallback.cause(), connection.transport()),
        (Transport::Verbs, EndCause::NoDevice, Transport::Sockets)
    );
}

#[tokio::test]
async fn an_unreachable_host_is_explained_the_same_after_a_restart() {
    // Linux drops what comes to a full backlog, so this is a host that does not answer.
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let deaf = socket.listen(0).unwrap();
    let address = deaf.local_addr().unwrap();
    let _queued = tokio::net::TcpStream::connect(address).await.unwrap();
    let mut daemon = Daemon::start().await;
    let target = CreateConnectionRequest {
        address: address.to_string(),
        transports: vec![Transport::Sockets.into()],
        timeout: millis(50),
        ..Default::default()
    };
    let id = attempt_id(&daemon.api().connect(target).await.unwrap_err());
    daemon.api().assert_explains(&id, "Unreachable", "TCP connect").await;
    let tested = async || daemon.api().explain(&id).await.ok().filter(|it| !it.path_test_pending);
    let before = eventually("the test of its path", tested).await;

    daemon.terminate().await;
    daemon.restart().await;
    assert_eq!(daemon.api().explain(&id).await.unwrap(), before);
    let unknown = daemon.api().explain("1-99").await.unwrap_err();
    assert_eq!(unknown.code(), Code::NotFound, "{unknown:?}");
    assert!(unknown.message().contains("killed"), "{unknown:?}");
}

#[tokio::test]
async fn lists_filter_and_page_through_live_and_ended_connections() {
    use ConnectionState::*;
    let mut pair = Pair::start(Transport::Sockets).await;
    let named = |name: &str| Listener { address: "127.0.1.5:0".into(), ..on_loopback(name) };
    let (a, b) = (pair.listen(named("a")).await, pair.listen(named("b")).await);
    let from_nine = CreateConnectionRequest { source_ip: "127.0.0.9".into(), ..a.clone() };
    let mut ids = vec![pair.connect_to(from_nine).await.1, pair.connect_to(b.clone()).await.1];
    assert!(pair.daemon.terminate().await.success());
    pair.restart().await;
    let (near, lost) = pair.connect_to(a.clone()).await;
    pair.client.close(&near, true).await.unwrap();
    pair.server.end(&lost).await;
    ids.extend([lost, pair.connect_to(b).await.1]);
    let refused = CreateConnectionRequest { transports: vec![Transport::Verbs.into()], ..a };
    ids.push(attempt_id(&pair.server.connect(refused).await.unwrap_err()));

    let all = ListConnectionsRequest { page_size: 2, ..Default::default() };
    let states = |states: &[ConnectionState]| ListConnectionsRequest {
        states: states.iter().map(|&state| state.into()).collect(),
        ..all.clone()
    };
    for (request, expected) in [
        (all.clone(), &[4, 3, 2, 1, 0][..]),
        (states(&[Established]), &[3]),
        (states(&[Closed]), &[1, 0]),
        (states(&[Failed, Established]), &[4, 3, 2]),
        (ListConnectionsRequest { listener: "a".into(), ..all.clone() }, &[2, 0]),
        (ListConnectionsRequest { transport: Transport::Verbs.into(), ..all.clone() }, &[4]),
        (
            ListConnectionsRequest { direction: Direction::Incoming.into(), ..all.clone() },
            &[3, 2, 1, 0],
        ),
        (ListConnectionsRequest { peer_ip: "127.0.0.9".into(), ..all.clone() }, &[0]),
    ] {
        let listed = pair.server.list(request.clone()).await;
        let listed = Vec::from_iter(listed.iter().map(|connection| &connection.id));
        let expected = Vec::from_iter(expected.iter().map(|&index| &ids[index]));
        assert_eq!(listed, expected, "{request:?}");
    }
    assert_eq!(error_reason(&pair.server.send(&ids[0], 0, "late").await.unwrap_err()), "CLOSED");
}

#[tokio::test]
async fn the_history_is_pruned_and_live_connections_have_a_limit() {
    let server =
        Daemon::builder().set("history.max_connections", "100").set("connections.max", "1");
    let mut pair = Pair::start_with(Transport::Sockets, server).await;
    let target = pair.listen(pair.listener(Policy::Accept)).await;
    let doomed =
        CreateConnectionRequest { transports: vec![Transport::Verbs.into()], ..target.clone() };
    for _ in 0..120 {
        pair.server.connect(doomed.clone()).await.unwrap_err();
    }
    pair.connect_to(target.clone()).await;
    assert_eq!(pair.server.connect(doomed).await.unwrap_err().code(), Code::ResourceExhausted);
    let refused = pair.client.connect(target).await.unwrap_err();
    assert_eq!(error_metadata(&refused, "reject_cause").unwrap(), "NO_RESOURCES");

    assert!(pair.daemon.terminate().await.success());
    pair.daemon.restart().await;
    let kept = pair.daemon.api().settled().await;
    assert_eq!((kept.len(), kept[0].id.as_str()), (100, "1-121"));
}

#[tokio::test]
async fn an_accept_at_the_limit_leaves_its_request_waiting() {
    let server = Daemon::builder().set("connections.max", "1");
    let pair = Pair::start_with(Transport::Sockets, server).await;
    let target = pair.listen(pair.listener(Policy::Manual)).await;
    tokio::join!(pair.client.begin(target.clone()), pair.client.begin(target));
    let [first, second] = &pair.server.requests(2).await[..] else { unreachable!() };
    pair.server.accept(&first.id).await.unwrap();
    let full = pair.server.accept(&second.id).await.unwrap_err();
    assert_fails(&full, Code::ResourceExhausted, "LIMIT_REACHED");

    pair.server.close(&first.id, true).await.unwrap();
    pair.server.accept(&second.id).await.unwrap();
    pair.server.established(&second.id).await;
}

#[tokio::test]
async fn a_worker_that_sleeps_or_spins_carries_data_and_stops() {
    for mode in ["sleep", "spin"] {
        let server = Daemon::builder().set("worker.poll", mode);
        let mut pair = Pair::start_with(Transport::Sockets, server).await;
        let target = pair.listen(Listener { echo: true, ..pair.listener(Policy::Accept) }).await;
        let (id, _) = pair.connect_to(target).await;
        let payload = noise(1, 1 << 20);
        pair.client.send(&id, 7, payload.clone()).await.unwrap();
        assert!(pair.client.receive(&id).await.unwrap() == (7, payload), "{mode}");
        assert_eq!(pair.daemon.terminate().await.code(), Some(0), "{mode}");
    }
}

#[tokio::test]
async fn connections_that_have_ended_do_not_keep_the_memory_of_their_busiest_moment() {
    let daemon = Daemon::start().await;
    let echo = Listener { echo: true, ..on_loopback("echo") };
    let address = daemon.api().listen(echo).await.unwrap().address;
    let memory_after = async |bursts| {
        for _ in 0..bursts {
            let burst = ["bench", "rate", &address, "--window", "1024", "--count", "1024"];
            daemon.weftctl(&[&burst[..], &["--transport", "sockets"]].concat()).await.succeeded();
        }
        daemon.anonymous_memory()
    };
    // The queues of each burst take over 300 KiB.
    let (before, after) = (memory_after(5).await, memory_after(30).await);
    assert!(after < before + (4 << 20), "{before} bytes became {after}");
}
