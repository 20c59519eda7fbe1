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

pub(crate) fn listener(name: &str, address: &str) -> Listener {
    Listener { name: name.into(), address: address.into(), ..Default::default() }
}

pub(crate) fn target(address: &str) -> CreateConnectionRequest {
    CreateConnectionRequest { address: address.into(), ..Default::default() }
}

pub(crate) async fn connect_many(address: &str, count: usize) -> Vec<TcpStream> {
    let mut sockets = Vec::new();
    for _ in 0..count {
        sockets.push(TcpStream::connect(address).await.unwrap());
    }
    sockets
}

fn raw() -> Listener {
    Listener { protocol: Protocol::Raw.into(), ..listener("raw", "127.0.0.1:0") }
}

async fn create(daemon: &Daemon, listener: Listener, request_id: &str) -> Result<Listener, Status> {
    let request = CreateListenerRequest { listener: Some(listener), request_id: request_id.into() };
    Ok(daemon.listeners().create_listener(request).await?.into_inner().listener.unwrap())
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
        let status = refused(listener("second", address)).await;
        assert_eq!(bad_field(&status), "listener.address", "{address}");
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
    let moved = api.update(listener("first", "127.0.0.1:1"), &["address"]).await;
    assert_eq!(bad_field(&moved.unwrap_err()), "update_mask");
    assert_eq!(bad_field(&api.accept("seventeen").await.unwrap_err()), "id");

    use Code::*;
    let taken = refused(listener("first", "127.0.0.1:0")).await;
    assert_fails(taken, AlreadyExists, "NAME_TAKEN", "\"first\" already exists");
    for (address, reason, words) in [
        (first.address.as_str(), "ADDRESS_IN_USE", "already in use"),
        ("203.0.113.9:0", "ADDRESS_NOT_LOCAL", "does not have"),
        ("[fe80::1%nowhere0]:0", "ADDRESS_NOT_LOCAL", "nowhere0"),
    ] {
        assert_fails(refused(listener("second", address)).await, FailedPrecondition, reason, words);
    }
    let verbs_only = Listener { transports: vec![Transport::Verbs.into()], ..good() };
    assert_fails(refused(verbs_only).await, FailedPrecondition, "NO_DEVICE", "RDMA");
    for status in [
        api.listener("second").await.unwrap_err(),
        api.update(good(), &["policy"]).await.unwrap_err(),
        api.delete("second").await.unwrap_err(),
    ] {
        assert_fails(status, NotFound, "LISTENER_NOT_FOUND", "\"second\"");
    }
    assert_fails(api.accept("1-99").await.unwrap_err(), NotFound, "REQUEST_NOT_FOUND", "1-99");
    assert_fails(api.reject("1-99", "").await.unwrap_err(), NotFound, "REQUEST_NOT_FOUND", "1-99");

    assert_eq!((api.all_listeners().await, daemon.events().await), (vec![first], events));
}

#[tokio::test]
async fn a_create_can_be_retried_even_across_a_restart() {
    let mut daemon = Daemon::start().await;
    let once = || listener("once", "127.0.1.3:0");
    let created = create(&daemon, once(), "a").await.unwrap();
    daemon.kill().await;
    daemon.restart().await;
    assert_eq!(create(&daemon, once(), "a").await.unwrap(), created);
    assert_eq!(create(&daemon, once(), "b").await.unwrap_err().code(), Code::AlreadyExists);

    for other in [listener("once", "127.0.0.1:0"), listener("twice", "127.0.1.3:0")] {
        assert_eq!(bad_field(&create(&daemon, other, "a").await.unwrap_err()), "request_id");
    }
    assert_eq!(daemon.api().all_listeners().await, [created]);
}

#[tokio::test]
async fn listeners_and_requests_come_in_pages() {
    let daemon = Daemon::start().await;
    let api = daemon.api();
    for name in ["c", "a", "b"] {
        let manual = Listener { policy: Policy::Manual.into(), ..listener(name, "127.0.0.1:0") };
        let address = api.listen(manual).await.unwrap().address;
        api.begin(target(&address)).await;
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
        let listeners: String = page.requests.into_iter().map(|request| request.listener).collect();
        (listeners, page.next_page_token)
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
    let metrics = daemon.metrics().await;
    assert_eq!(metrics.value("weft_listener_degraded", &[("listener", "mine")]), Some(1.0));
    daemon.event(|event| event.kind == "listener.degraded").await;

    drop(squatter);
    daemon.event(|event| event.kind == "listener.bound").await;
    api.connect(target(&address)).await.unwrap();
}

#[tokio::test]
async fn a_plain_tcp_client_gets_its_echo_even_after_closing_its_side() {
    let daemon = Daemon::start().await;
    let api = daemon.api();
    let manual = Listener { echo: true, policy: Policy::Manual.into(), ..raw() };
    let address = api.listen(manual).await.unwrap().address;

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
    let mut client = TcpStream::connect(api.listen(raw()).await.unwrap().address).await.unwrap();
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
    let open = Listener { backlog: 1, ..listener("open", "127.0.0.1:0") };
    let address = api.listen(open).await.unwrap().address;
    let mut silent = connect_many(&address, 50).await;
    silent[0].write_all(b"WF").await.unwrap();
    api.connect(target(&address)).await.unwrap();

    silent[0].write_all(&[b"TQ\x01\x02".as_slice(), &[0; 50]].concat()).await.unwrap();
    let mut reply = [0; 148];
    in_time("the reply", silent[0].read_exact(&mut reply)).await.unwrap();
    assert_eq!(reply[..8], *b"WFTR\x01\x0a\0\0");

    // An unknown frame ends that connection alone.
    silent[0].write_all(&[0xff; 16]).await.unwrap();
    let states = vec![ConnectionState::Failed.into()];
    let failed = ListConnectionsRequest { states, ..Default::default() };
    let broken = eventually("the failure", async || api.list(failed.clone()).await.pop()).await;
    assert_eq!(broken.end.unwrap().cause(), EndCause::ProtocolError);
    assert_eq!(daemon.describe().await.connection_count, 2);
}
