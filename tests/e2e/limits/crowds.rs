//! Clients that are silent, slow or many, and a daemon without descriptors.

use std::fs;

use futures_util::future::join;
use tokio::{
    io::{AsyncWriteExt, copy, sink},
    net::{TcpStream, UnixStream},
};
use tonic::transport::Endpoint;
use weft_proto::v1::*;

use super::{MAX_REQUEST_BYTES, MEMORY_CAP, Watchdog, capped};
use crate::{
    acm::Site,
    harness::{
        Api, Daemon, binary, command, error_reason, eventually, http, in_time, raise_file_limit,
        run,
    },
    listeners::{connect_many, listener, target},
    messaging::{node_at, private_address},
};

const MAX_HTTP_CLIENTS: usize = 128;
const MAX_UNREAD_CHANGES: usize = 16_384;
const CALLER_BUDGET: usize = 640 << 20;
const RESERVED_FOR_SMALL_CALLS: usize = 64 << 20;
/// The daemon's limit on open files.
const FILES: usize = 1000;

/// A daemon with few descriptors and every kind of socket, and another to call it.
struct Fixture {
    daemon: Daemon,
    caller: Daemon,
    site: Site,
    watchdog: Watchdog,
    listener: String,
    peers: String,
    grpc: String,
    http: String,
}

impl Fixture {
    async fn start() -> Self {
        raise_file_limit();
        let (site, watchdog, peers) = (Site::new(), Watchdog::new(), private_address());
        let daemon = watchdog.serve(site.daemon());
        let daemon = daemon.prefix(["prlimit", MEMORY_CAP, &format!("--nofile={FILES}")]);
        let daemon = daemon.args(["--name", "b", "--peer-listen", &peers, "--grpc", "127.0.0.1:0"]);
        let (daemon, caller) = join(daemon.start(), node_at("a", "127.0.0.1:0").start()).await;
        let listener = listen(&daemon, "weft", Protocol::Weft).await;
        let (grpc, http) = (daemon.tcp_address().await, daemon.describe().await.http_address);
        Self { daemon, caller, site, watchdog, listener, peers, grpc, http }
    }

    async fn connect(&self) -> tonic::Result<Connection> {
        self.caller.api().connect(target(&self.listener)).await
    }

    async fn serves_new_local_clients(&self) {
        let mut over_tcp = command(binary("weftctl"));
        let mut acm = self.site.connect();
        let (unix, tcp, (health, _), ()) = tokio::join!(
            self.daemon.weftctl(&["listener", "list"]),
            run(over_tcp.args(["-s", &self.grpc, "listener", "list"])),
            http::get(&self.http, "/healthz"),
            acm.assert_served(2),
        );
        // The two differ if a peer connects between them.
        for listing in [unix.succeeded(), tcp.succeeded()] {
            assert!(listing.contains("\nweft  127.0.0.1:"), "{listing}");
        }
        assert_eq!(health, 200);
    }

    async fn serves_new_peers(&self) {
        let api = self.caller.api();
        api.add_peer("b", &self.peers).await.unwrap();
        tokio::try_join!(self.connect(), api.send_message("b", 0, "hello")).unwrap();
    }

    fn open_files(&self) -> usize {
        fs::read_dir(format!("/proc/{}/fd", self.daemon.pid())).unwrap().count()
    }

    /// Waits until every thread sleeps, at several looks in a row. One that spins never does, however
    /// busy the machine is.
    async fn until_idle(&self) {
        let runs = |thread: fs::DirEntry| {
            let status = fs::read_to_string(thread.path().join("status"));
            status.is_ok_and(|status| status.contains("(running)"))
        };
        let threads = || fs::read_dir(format!("/proc/{}/task", self.daemon.pid())).unwrap();
        let is_idle = || (0..20).all(|_| !threads().flatten().any(runs));
        eventually("weftd to be idle", async || is_idle().then_some(())).await;
    }

    async fn allow_files(&self, count: usize) {
        let words = [format!("--pid={}", self.daemon.pid()), format!("--nofile={count}:")];
        run(command("prlimit").args(words)).await.succeeded();
    }
}

async fn listen(daemon: &Daemon, name: &str, protocol: Protocol) -> String {
    let listener = Listener { protocol: protocol.into(), ..listener(name, "127.0.0.1:0") };
    daemon.api().listen(listener).await.unwrap().address
}

#[tokio::test]
async fn silent_clients_on_every_socket_take_only_their_share_and_keep_nobody_out() {
    let fixture = Fixture::start().await;
    let before = fixture.open_files();
    let _silent = (
        connect_many(&fixture.http, 200).await,
        connect_many(&fixture.grpc, 20).await,
        Vec::from_iter((0..20).map(|_| fixture.site.connect())),
        connect_many(&fixture.listener, 400).await,
        connect_many(&fixture.peers, 400).await,
    );
    join(fixture.serves_new_local_clients(), fixture.serves_new_peers()).await;
    // The real clients came last, so every silent one has been accepted.
    let shares = MAX_HTTP_CLIENTS + 20 + 20 + 2 * (FILES / 4);
    assert!(fixture.open_files() < before + shares + 30, "{}", fixture.open_files());
}

#[tokio::test]
async fn peers_are_refused_the_last_descriptors_and_told_why() {
    let fixture = Fixture::start().await;
    let raw = listen(&fixture.daemon, "raw", Protocol::Raw).await;
    let mut peers = Vec::new();
    for _ in 0..FILES {
        // A reset can come before the connect returns.
        peers.extend(TcpStream::connect(&raw).await);
    }
    let api = fixture.daemon.api();
    let counters = api.counters("raw", |it| it.accepted + it.rejected == FILES as u64).await;
    assert!(counters.accepted > 800, "{counters:?}");
    let refused = eventually("a refusal", async || fixture.connect().await.err()).await;
    assert_eq!(error_reason(&refused), "REJECTED");
    assert!(refused.message().contains("run out of file descriptors"), "{refused:?}");
    fixture.serves_new_local_clients().await;
    assert!(fixture.daemon.log().lines().count() < 50);

    drop(peers);
    eventually("room", async || (fixture.open_files() < FILES / 2).then_some(())).await;
    fixture.serves_new_peers().await;
}

#[tokio::test]
async fn without_any_descriptor_it_idles_feeds_the_watchdog_and_then_serves_those_who_waited() {
    let fixture = Fixture::start().await;
    let mut served = fixture.site.connect();
    served.assert_served(2).await;
    fixture.allow_files(3).await;
    let shortage = async {
        // Meanwhile the new clients come, and wait.
        for _ in 0..10 {
            fixture.watchdog.next("WATCHDOG=1").await;
        }
        fixture.until_idle().await;
        assert!(fixture.daemon.log().lines().count() < 50, "it floods its log");
        served.assert_served(3).await;
        fixture.daemon.api().listener("weft").await.unwrap();
        fixture.allow_files(FILES).await;
    };
    tokio::join!(shortage, fixture.serves_new_local_clients(), fixture.serves_new_peers());
}

#[tokio::test]
async fn watchers_that_never_read_hold_nobody_up() {
    let daemon = capped().start().await;
    let (api, address) = (daemon.api(), listen(&daemon, "a", Protocol::Weft).await);
    let manual = Listener { name: "a".into(), policy: Policy::Manual.into(), ..Default::default() };
    api.update(manual, &["policy"]).await.unwrap();
    // With this window, the first item already waits for its reader.
    let stalled = Endpoint::from_shared(daemon.address()).unwrap().initial_stream_window_size(1);
    let stalled = Api(stalled.connect().await.unwrap());
    let watch = async |api: &Api| {
        let request = WatchConnectionRequestsRequest::default();
        api.listeners().watch_connection_requests(request).await.unwrap().into_inner()
    };
    let mut node = node_service_client::NodeServiceClient::new(stalled.0.clone());
    let every_event = WatchEventsRequest { after_sequence: Some(0), ..Default::default() };
    let (mut unread, _events) =
        (watch(&stalled).await, node.watch_events(every_event).await.unwrap());

    let mut heard = watch(&api).await;
    for _ in 0..50 {
        api.begin(target(&address)).await;
        let request = loop {
            let change = in_time("a request", heard.message()).await.unwrap().unwrap().change;
            if let Some(watch_connection_requests_response::Change::Pending(request)) = change {
                break request;
            }
        };
        api.reject(&request.id, "no").await.unwrap();
    }

    // Each of these is more than four changes, which the watches' queue cannot hold.
    let count = format!("--count={}", MAX_UNREAD_CHANGES / 4);
    let echo = daemon.weftctl(&["listener", "create", "echo", &private_address(), "--echo"]).await;
    echo.succeeded();
    let address = api.listener("echo").await.unwrap().address;
    let bench = ["bench", "connect", &address, "--transport=sockets", "--duration=100s", &count];
    daemon.weftctl(&bench).await.succeeded();
    api.delete("a").await.unwrap();
    daemon.event(|event| event.kind == "listener.deleted").await;
    let ending = loop {
        if let Err(status) = in_time("the watch's end", unread.message()).await.map(Option::unwrap)
        {
            break status;
        }
    };
    assert_eq!(error_reason(&ending), "WATCH_FELL_BEHIND");
}

/// A call that announces a request of `length` bytes, and sends none of them.
fn unfinished_call(stream: u32, length: usize) -> Vec<u8> {
    let frame = |kind, flags, payload: &[u8]| {
        let length = (payload.len() as u32).to_be_bytes();
        [&length[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
    };
    let literal = |(name, value): (&str, &str)| {
        [&[0, name.len() as u8], name.as_bytes(), &[value.len() as u8], value.as_bytes()].concat()
    };
    let path = "/weft.v1.ListenerService/GetListener";
    let headers = [(":method", "POST"), (":scheme", "http"), (":authority", "a"), (":path", path)];
    let item_header = [&[0][..], &(length as u32).to_be_bytes()].concat();
    [frame(1, 4, &headers.map(literal).concat()), frame(0, 0, &item_header)].concat()
}

#[tokio::test]
async fn unfinished_requests_spend_only_their_callers_budget() {
    let daemon = capped().start().await;
    let (api, largest) = (daemon.api(), MAX_REQUEST_BYTES);
    let socket = UnixStream::connect(daemon.folder().join("weftd.sock")).await.unwrap();
    let (mut answers, mut calls) = socket.into_split();
    let reader = tokio::spawn(async move { copy(&mut answers, &mut sink()).await });
    calls.write_all(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0").await.unwrap();
    // Twice the cap on the daemon's memory.
    for number in 0..512 {
        calls.write_all(&unfinished_call(2 * number + 1, largest)).await.unwrap();
    }
    let refused = 512 - (CALLER_BUDGET - RESERVED_FOR_SMALL_CALLS) / largest;
    eventually("the refusals", async || {
        let code = [("code", "RESOURCE_EXHAUSTED")];
        let count = daemon.metrics().await.value("weft_grpc_requests_total", &code);
        count.filter(|&count| count as usize >= refused)
    })
    .await;

    let large = "x".repeat(largest - 100);
    for refusal in [api.listener(&large).await.map(drop), api.delete(&large).await.map(drop)] {
        assert_eq!(error_reason(&refusal.unwrap_err()), "SEND_BUDGET_EXHAUSTED");
    }
    api.create_region("r", largest as u64, "cpu").await.unwrap();
    let file = daemon.folder().join("payload");
    fs::write(&file, &large).unwrap();
    daemon.weftctl(&["region", "write", "r", "--file", file.to_str().unwrap()]).await.succeeded();

    reader.abort();
    drop(calls);
    eventually("room", async || {
        (error_reason(&api.listener(&large).await.unwrap_err()) == "LISTENER_NOT_FOUND")
            .then_some(())
    })
    .await;
}
