//! ListenerService, where the transport makes no difference.

mod changes;
mod storage;

use std::net::TcpListener;

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};
use tonic::{Code, Status};
use weft_proto::v1::*;

use crate::harness::{Daemon, bad_field, error_reason, eventually, in_time, millis};

fn listener(name: &str, address: &str) -> Listener {
    Listener { name: name.into(), address: address.into(), ..Default::default() }
}

#[track_caller]
fn assert_fails(status: Status, code: Code, reason: &str, words: &str) {
    assert_eq!((status.code(), error_reason(&status).as_str()), (code, reason), "{status:?}");
    assert!(status.message().contains(words), "{status:?}");
}

#[tokio::test]
async fn each_mistake_gets_its_code_and_changes_nothing() {
    let daemon = Daemon::start().await;
    let api = daemon.api();
    let first = api.listen(listener("first", "localhost:0")).await.unwrap();
    let (verbs, sockets) = (&first.bindings[0], &first.bindings[1]);
    assert!(first.address.starts_with("127.0.0.1:") && first.state() == ListenerState::Listening);
    assert_eq!(
        (verbs.state(), verbs.detail.is_empty(), sockets.state()),
        (BindingState::Skipped, false, BindingState::Bound)
    );
    daemon.event(|event| event.kind == "daemon.started").await;
    let events = daemon.events().await;

    let good = || listener("second", "127.0.0.1:0");
    let refused = async |listener| api.listen(listener).await.unwrap_err();
    for address in [
        "",
        "127.0.0.1",
        "127.0.0.1:65536",
        "127.0.0.256:1",
        "::1:7",
        "[fe80::1]:7",
        "a b:7",
        "localhost",
    ] {
        assert_eq!(
            bad_field(&refused(listener("second", address)).await),
            "listener.address",
            "{address}"
        );
    }
    for (field, listener) in [
        ("name", listener("", "127.0.0.1:0")),
        ("name", listener("a\"b", "127.0.0.1:0")),
        ("name", listener(&"x".repeat(64), "127.0.0.1:0")),
        ("transports", Listener { transports: vec![2, 2], ..good() }),
        ("transports", Listener { transports: vec![0], ..good() }),
        ("policy", Listener { policy: 9, ..good() }),
        ("backlog", Listener { backlog: 65_537, ..good() }),
        ("reject_reason", Listener { reject_reason: "x".repeat(129), ..good() }),
        ("allowed_networks", Listener { allowed_networks: vec!["10.0.0.0/33".into()], ..good() }),
        ("decision_timeout", Listener { decision_timeout: millis(60_000), ..good() }),
    ] {
        assert_eq!(bad_field(&refused(listener).await), format!("listener.{field}"));
    }
    assert_eq!(
        bad_field(&api.update(listener("first", "127.0.0.1:1"), &["address"]).await.unwrap_err()),
        "update_mask"
    );
    assert_eq!(bad_field(&api.accept("seventeen").await.unwrap_err()), "id");

    use Code::*;
    assert_fails(
        refused(listener("first", "127.0.0.1:0")).await,
        AlreadyExists,
        "NAME_TAKEN",
        "\"first\" already exists",
    );
    assert_fails(
        refused(listener("second", &first.address)).await,
        FailedPrecondition,
        "ADDRESS_IN_USE",
        "already in use",
    );
    assert_fails(
        refused(listener("second", "203.0.113.9:0")).await,
        FailedPrecondition,
        "ADDRESS_NOT_LOCAL",
        "does not have",
    );
    assert_fails(
        refused(listener("second", "[fe80::1%nowhere0]:0")).await,
        FailedPrecondition,
        "ADDRESS_NOT_LOCAL",
        "nowhere0",
    );
    let verbs_only = Listener { transports: vec![Transport::Verbs.into()], ..good() };
    assert_fails(refused(verbs_only).await, FailedPrecondition, "NO_DEVICE", "RDMA");
    assert_fails(
        api.listener("second").await.unwrap_err(),
        NotFound,
        "LISTENER_NOT_FOUND",
        "\"second\"",
    );
    assert_fails(
        api.update(good(), &["policy"]).await.unwrap_err(),
        NotFound,
        "LISTENER_NOT_FOUND",
        "\"second\"",
    );
    assert_fails(
        api.delete("second").await.unwrap_err(),
        NotFound,
        "LISTENER_NOT_FOUND",
        "\"second\"",
    );
    assert_fails(api.accept("1-99").await.unwrap_err(), NotFound, "REQUEST_NOT_FOUND", "1-99");
    assert_fails(api.reject("1-99", "").await.unwrap_err(), NotFound, "REQUEST_NOT_FOUND", "1-99");

    assert_eq!((api.all_listeners().await, daemon.events().await), (vec![first], events));
}

#[tokio::test]
async fn a_create_can_be_retried_even_across_a_restart() {
    let mut daemon = Daemon::start().await;
    let create = async |daemon: &Daemon, request_id: &str| {
        let request = CreateListenerRequest {
            listener: Some(listener("once", "127.0.1.3:0")),
            request_id: request_id.into(),
        };
        daemon
            .listeners()
            .create_listener(request)
            .await
            .map(|created| created.into_inner().listener)
    };
    let created = create(&daemon, "a").await.unwrap();
    daemon.kill().await;
    daemon.restart().await;
    assert_eq!(create(&daemon, "a").await.unwrap(), created);
    assert_eq!(create(&daemon, "b").await.unwrap_err().code(), Code::AlreadyExists);

    for other in [listener("once", "127.0.0.1:0"), listener("twice", "127.0.1.3:0")] {
        let request = CreateListenerRequest { listener: Some(other), request_id: "a".into() };
        let reused = daemon.listeners().create_listener(request).await.unwrap_err();
        assert_eq!(bad_field(&reused), "request_id");
    }
    assert_eq!(daemon.api().all_listeners().await, [created.unwrap()]);
}

#[tokio::test]
async fn listeners_and_requests_come_in_pages() {
    let daemon = Daemon::start().await;
    let api = daemon.api();
    for name in ["c", "a", "b"] {
        let manual = Listener { policy: Policy::Manual.into(), ..listener(name, "127.0.0.1:0") };
        let address = api.listen(manual).await.unwrap().address;
        api.begin(CreateConnectionRequest { address, ..Default::default() }).await;
        api.counters(name, |counters| counters.pending == 1).await;
    }
    let node = daemon.describe().await;
    assert_eq!((node.listener_count, node.pending_request_count, node.connection_count), (3, 3, 3));

    let (mut names, mut request) =
        (Vec::new(), ListListenersRequest { page_size: 2, ..Default::default() });
    for _ in 0..2 {
        let page = api.listeners().list_listeners(request.clone()).await.unwrap().into_inner();
        names.push(page.listeners.into_iter().map(|listener| listener.name).collect::<String>());
        request.page_token = page.next_page_token;
    }
    assert_eq!((names, request.page_token), (vec!["ab".into(), "c".into()], String::new()));

    let requests = async |listener: &str, page_token| {
        let request =
            ListConnectionRequestsRequest { listener: listener.into(), page_size: 2, page_token };
        let page = api.listeners().list_connection_requests(request).await.unwrap().into_inner();
        (
            page.requests.into_iter().map(|request| request.listener).collect::<String>(),
            page.next_page_token,
        )
    };
    let (oldest, token) = requests("", String::new()).await;
    assert_eq!((oldest.as_str(), requests("", token).await), ("ca", ("b".into(), String::new())));
    assert_eq!(requests("a", String::new()).await.0, "a");
}

#[tokio::test]
async fn a_stored_listener_whose_port_is_taken_is_degraded_until_it_is_free() {
    let mut daemon = Daemon::start().await;
    let address = daemon.api().listen(listener("mine", "127.0.1.4:0")).await.unwrap().address;
    daemon.kill().await;
    let squatter = TcpListener::bind(&address).unwrap();
    daemon.restart().await;

    let api = daemon.api();
    let degraded = api.listener("mine").await.unwrap();
    assert_eq!(
        (degraded.state(), degraded.bindings[1].state()),
        (ListenerState::Degraded, BindingState::Lost)
    );
    assert_eq!(degraded.bindings[1].detail, "the port is already in use");
    assert_eq!(
        daemon.metrics().await.value("weft_listener_degraded", &[("listener", "mine")]),
        Some(1.0)
    );
    daemon.event(|event| event.kind == "listener.degraded").await;

    drop(squatter);
    daemon.event(|event| event.kind == "listener.bound").await;
    api.connect(CreateConnectionRequest { address, ..Default::default() }).await.unwrap();
}

#[tokio::test]
async fn a_plain_tcp_client_gets_its_echo_even_after_closing_its_side() {
    let daemon = Daemon::start().await;
    let api = daemon.api();
    let raw = Listener {
        protocol: Protocol::Raw.into(),
        echo: true,
        policy: Policy::Manual.into(),
        ..listener("raw", "127.0.0.1:0")
    };
    let address = api.listen(raw).await.unwrap().address;

    let mut client = TcpStream::connect(&address).await.unwrap();
    client.write_all(b"hello").await.unwrap();
    client.shutdown().await.unwrap();
    api.accept(&api.requests(1).await[0].id).await.unwrap();
    let mut echo = String::new();
    in_time("the echo", client.read_to_string(&mut echo)).await.unwrap();
    assert_eq!(echo, "hello");

    let mut client = TcpStream::connect(&address).await.unwrap();
    api.reject(&api.requests(1).await[0].id, "no").await.unwrap();
    assert_eq!(client.read_u8().await.unwrap_err().kind(), std::io::ErrorKind::ConnectionReset);
}

#[tokio::test]
async fn without_an_echo_a_half_close_ends_the_connection_and_keeps_what_came() {
    let daemon = Daemon::start().await;
    let api = daemon.api();
    let raw = Listener { protocol: Protocol::Raw.into(), ..listener("raw", "127.0.0.1:0") };
    let mut client = TcpStream::connect(api.listen(raw).await.unwrap().address).await.unwrap();
    client.write_all(b"?").await.unwrap();
    client.shutdown().await.unwrap();
    let id = eventually("the connection", async || api.settled().await.pop()).await.id;
    assert_eq!(api.end(&id).await.cause(), EndCause::PeerClosed);
    assert_eq!(api.receive(&id).await.unwrap().1, "?");
    assert_eq!(error_reason(&api.send(&id, 0, "!").await.unwrap_err()), "PEER_CLOSED");
}

#[tokio::test]
async fn silent_and_dribbling_clients_hold_nobody_up() {
    let daemon = Daemon::start().await;
    let api = daemon.api();
    let address = api
        .listen(Listener { backlog: 1, ..listener("open", "127.0.0.1:0") })
        .await
        .unwrap()
        .address;
    let mut silent = Vec::new();
    for _ in 0..50 {
        silent.push(TcpStream::connect(&address).await.unwrap());
    }
    silent[0].write_all(b"WF").await.unwrap();
    api.connect(CreateConnectionRequest { address, ..Default::default() }).await.unwrap();

    silent[0].write_all(&[b"TQ\x01\x02".as_slice(), &[0; 50]].concat()).await.unwrap();
    let mut reply = [0; 148];
    in_time("the reply", silent[0].read_exact(&mut reply)).await.unwrap();
    assert_eq!(reply[..8], *b"WFTR\x01\x0a\0\0");

    // An unknown frame ends that connection alone.
    silent[0].write_all(&[0xff; 16]).await.unwrap();
    let failed = ListConnectionsRequest {
        states: vec![ConnectionState::Failed.into()],
        ..Default::default()
    };
    let broken = eventually("the failure", async || api.list(failed.clone()).await.pop()).await;
    assert_eq!(broken.end.unwrap().cause(), EndCause::ProtocolError);
    assert_eq!(daemon.describe().await.connection_count, 2);
}
