#![allow(clippy::unwrap_used, reason = "a helper that panics fails its test, as it should")]

use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWriteExt},
    net::{TcpStream, UnixStream},
};

use super::*;
use crate::sa::{self, Depth, Lid, PathRecord, Settings};

const NOT_CONNECTED: u8 = 5;

fn resolve(sa: &Sa, lid: u16) -> Vec<u8> {
    let mut path = PathRecord::default();
    path.source_gid = sa.port(&"sim0:1".parse().unwrap()).unwrap().local().gid;
    path.destination_lid = Lid(lid);
    let header = [&[1, 1, 0, 0, 0, 0][..], &88u16.to_ne_bytes(), &[0; 8]].concat();
    [&header[..], &[0; 4], &0x10u16.to_ne_bytes(), &[0; 2], &path.to_bytes()].concat()
}

async fn status(client: &mut (impl AsyncRead + Unpin)) -> u8 {
    let mut header = [0; 16];
    let read = tokio::time::timeout(Duration::from_secs(120), client.read_exact(&mut header));
    read.await.unwrap().unwrap();
    let mut rest = vec![0; usize::from(u16::from_ne_bytes([header[6], header[7]])) - 16];
    client.read_exact(&mut rest).await.unwrap();
    header[2]
}

async fn assert_resolves(client: &mut UnixStream, requests: &[u8]) {
    client.write_all(requests).await.unwrap();
    assert_eq!(status(client).await, 0);
}

#[tokio::test]
async fn the_next_server_takes_over_the_connections_and_every_request_is_answered_once() {
    let settings = Settings::default().with_depth(Depth::Fixed(1)).unwrap();
    let config = sa::Config { simulated_hosts: Some(500), settings, ..sa::Config::default() };
    let (sa, folder) = (Sa::start(config).unwrap(), tempfile::tempdir().unwrap());
    let socket = folder.path().join("socket");
    let start = |inherited| {
        let config = Config { tcp_port: Some(0), inherited, ..Config::new(&socket) };
        Server::start(&sa, Names::default(), config, |_, _| {}).unwrap()
    };
    let first = start(Vec::new());
    let mut idle = TcpStream::connect(("127.0.0.1", first.tcp_port().unwrap())).await.unwrap();
    let mut busy = UnixStream::connect(&socket).await.unwrap();
    let mut stuck = UnixStream::connect(&socket).await.unwrap();
    assert_resolves(&mut stuck, &[resolve(&sa, 1), vec![1]].concat()).await;
    assert_resolves(&mut busy, &(1..=500).flat_map(|lid| resolve(&sa, lid)).collect::<Vec<_>>())
        .await;
    let read_replies = tokio::spawn(async move {
        for _ in 1..500 {
            assert!(matches!(status(&mut busy).await, 0 | NOT_CONNECTED));
        }
        busy
    });

    let connections = first.close().await;
    assert_eq!((connections.len(), socket.exists()), (2, false));
    assert_eq!(stuck.read(&mut [0]).await.unwrap(), 0);
    idle.write_all(&resolve(&sa, 2)).await.unwrap();
    let second = start(connections);
    assert_eq!(status(&mut idle).await, 0);
    let mut busy = read_replies.await.unwrap();
    assert_resolves(&mut busy, &resolve(&sa, 3)).await;
    assert_eq!(first.stats().resolves + second.stats().resolves, 503);
}

/// Sends enough requests to put the client on the fast path, unless the machine is very busy.
async fn enter_fast_path(client: &mut UnixStream, sa: &Sa) {
    for _ in 0..50 {
        assert_resolves(client, &resolve(sa, 1)).await;
    }
}

#[tokio::test]
async fn a_client_on_the_fast_path_can_still_miss_split_a_request_finish_and_be_handed_over() {
    let (sa, folder) = (simulated(9), tempfile::tempdir().unwrap());
    let socket = folder.path().join("socket");
    let server = Server::start(&sa, Names::default(), Config::new(&socket), |_, _| {}).unwrap();
    let mut client = UnixStream::connect(&socket).await.unwrap();

    enter_fast_path(&mut client, &sa).await;
    client.write_all(&[resolve(&sa, 2), resolve(&sa, 1)].concat()).await.unwrap();
    assert_eq!([status(&mut client).await, status(&mut client).await], [0, 0]);

    enter_fast_path(&mut client, &sa).await;
    let two = resolve(&sa, 1).repeat(2);
    for part in [&two[..100], &two[100..]] {
        assert_resolves(&mut client, part).await;
    }

    enter_fast_path(&mut client, &sa).await;
    client.shutdown().await.unwrap();
    assert_eq!(client.read(&mut [0]).await.unwrap(), 0);

    let mut client = UnixStream::connect(&socket).await.unwrap();
    enter_fast_path(&mut client, &sa).await;
    assert_eq!(server.close().await.len(), 1);
    assert_eq!((server.stats().resolves, server.stats().resolved), (204, 204));
}

/// A keeper that holds its copies in this process, which then acts as the successor after a crash.
#[derive(Clone, Debug, Default)]
struct Copies(Arc<Mutex<Vec<OwnedFd>>>);

impl Keeper for Copies {
    fn keep(&self, connection: BorrowedFd<'_>) {
        lock(&self.0).push(connection.try_clone_to_owned().unwrap());
    }
}

impl Copies {
    fn start(&self, sa: &Sa, socket: &std::path::Path) -> Server {
        let inherited = lock(&self.0).iter().map(|copy| copy.try_clone().unwrap()).collect();
        let config =
            Config { inherited, keeper: Some(Box::new(self.clone())), ..Config::new(socket) };
        Server::start(sa, Names::default(), config, |_, _| {}).unwrap()
    }
}

fn simulated(hosts: u16) -> Sa {
    Sa::start(sa::Config { simulated_hosts: Some(hosts), ..sa::Config::default() }).unwrap()
}

/// Checks that the client reads the end of input, and can send more than the socket could hold
/// unread.
async fn assert_may_send_and_gets_no_reply(client: &mut UnixStream, sa: &Sa) {
    client.write_all(&resolve(sa, 1).repeat(10_000)).await.unwrap();
    assert_eq!(client.read(&mut [0]).await.unwrap(), 0);
}

#[tokio::test]
async fn a_kept_client_may_use_the_fast_path_split_pipeline_and_finish() {
    let (sa, folder) = (simulated(500), tempfile::tempdir().unwrap());
    let socket = folder.path().join("socket");
    let server = Copies::default().start(&sa, &socket);
    let mut client = UnixStream::connect(&socket).await.unwrap();
    enter_fast_path(&mut client, &sa).await;
    let two = resolve(&sa, 1).repeat(2);
    for part in [&two[..100], &two[100..]] {
        assert_resolves(&mut client, part).await;
    }
    client
        .write_all(&(1..=500).flat_map(|lid| resolve(&sa, lid)).collect::<Vec<_>>())
        .await
        .unwrap();
    client.shutdown().await.unwrap();
    for _ in 1..=500 {
        assert_eq!(status(&mut client).await, 0);
    }
    assert_eq!((client.read(&mut [0]).await.unwrap(), server.stats().resolves), (0, 552));
}

#[tokio::test]
async fn a_crash_between_a_reply_and_the_end_of_its_request_never_repeats_the_reply() {
    let (sa, folder, copies) = (simulated(9), tempfile::tempdir().unwrap(), Copies::default());
    let (mut client, served) = UnixStream::pair().unwrap();
    copies.keep(std::os::fd::AsFd::as_fd(&served));
    client.write_all(&resolve(&sa, 2)).await.unwrap();
    let served = Arc::new(served.into_std().unwrap().into());
    let mut crashing = connection::Connection::new(served, true);
    assert_eq!(crashing.read(&mut [0; connection::READ_BYTES]).unwrap().length, 88);
    crashing.write(b"!").unwrap();
    drop(crashing);

    let server = copies.start(&sa, &folder.path().join("socket"));
    assert_eq!(client.read_u8().await.unwrap(), b'!');
    assert_may_send_and_gets_no_reply(&mut client, &sa).await;
    assert_eq!((server.stats().clients_interrupted, server.stats().resolves), (1, 0));
}

#[tokio::test]
async fn a_panic_over_a_request_neither_hangs_its_client_nor_closes_it() {
    let (sa, folder) = (simulated(9), tempfile::tempdir().unwrap());
    let config = Config::new(folder.path().join("socket"));
    let (sockets, _files) = sockets::bind(None, &config).unwrap();
    let service = Service::new(|| panic!("on purpose"), Names::default(), Limits::default());
    let listeners = stream::Listeners::register(sockets).unwrap();
    tokio::spawn(accept::run(listeners, Vec::new(), None, Arc::new(service), |_, _| {}));
    let mut client = UnixStream::connect(&config.socket).await.unwrap();
    assert_may_send_and_gets_no_reply(&mut client, &sa).await;
}
