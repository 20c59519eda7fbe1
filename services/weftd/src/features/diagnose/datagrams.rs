//! Sends datagrams of several sizes, each once, and counts the answers.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    time::{Duration, Instant},
};

use futures_util::{StreamExt, stream::FuturesUnordered};
use tokio::{
    net::UdpSocket,
    time::{sleep, sleep_until, timeout_at},
};
use weft::messaging::{Messenger, PingOptions, Route};
use weft_base::time::duration_to_proto;
use weft_proto::v1::{DatagramTest, RailEnd, SizeCount};

/// Enough to lose three at 2%, but for one time in four hundred.
const MAX_DATAGRAMS: usize = 500;
/// Fewer than the pings that may wait on one rail.
const MAX_UNANSWERED: usize = 48;
/// The next datagram follows an answer by the first, and a silence by the second. So a test is light,
/// and cannot overflow a queue.
const PAUSE: Duration = Duration::from_millis(1);
const PATIENCE: Duration = Duration::from_millis(20);
/// How long before the deadline the last one is sent.
const LAST_WAIT: Duration = Duration::from_secs(1);
const SMALL: u16 = 64;
/// What to try below full size: InfiniBand's MTUs, and what Ethernet's usual frame holds.
const BETWEEN: [u16; 5] = [512, 1024, 1400, 2048, 4096];

/// One way to send a datagram, and to learn of answers.
trait Link {
    fn send(&mut self, number: usize, size: u16) -> impl Future<Output = ()>;
    /// The number of a datagram that has been answered, and its round trip.
    fn answer(&mut self) -> impl Future<Output = (usize, Duration)>;
}

async fn measure(mut link: impl Link, full: u16, deadline: Instant) -> DatagramTest {
    let between: Vec<_> = BETWEEN.into_iter().filter(|&size| size < full).collect();
    let size_of = |number: usize| match number % 8 {
        1 | 5 => full,
        3 if !between.is_empty() => between[number / 8 % between.len()],
        _ => SMALL,
    };
    let (mut answers, mut unanswered) = (Vec::<Option<Duration>>::new(), 0);
    let mut last_wait = deadline;
    loop {
        let now = Instant::now();
        let may_send = answers.len() < MAX_DATAGRAMS && unanswered < MAX_UNANSWERED;
        let is_sending = may_send && now + LAST_WAIT < deadline && last_wait == deadline;
        if is_sending {
            link.send(answers.len(), size_of(answers.len())).await;
            answers.push(None);
            unanswered += 1;
        } else {
            last_wait = last_wait.min(now + LAST_WAIT);
        }
        let until = if is_sending { now + PATIENCE } else { last_wait };
        while let Ok((number, round_trip)) = timeout_at(until.into(), link.answer()).await {
            if let Some(answer @ None) = answers.get_mut(number) {
                (*answer, unanswered) = (Some(round_trip), unanswered - 1);
            }
            if unanswered == 0 || is_sending && number + 1 == answers.len() {
                break;
            }
        }
        if !is_sending {
            break;
        }
        sleep(PAUSE).await;
    }
    // The first may wait for a neighbour to resolve, and the last for a peer that has stalled.
    let first = answers.iter().position(Option::is_some).unwrap_or(0);
    let last = answers.iter().rposition(Option::is_some).unwrap_or(answers.len());
    let count = |size: u16| {
        let own = || {
            answers
                .iter()
                .enumerate()
                .filter(|it| (first..=last).contains(&it.0) && size_of(it.0) == size)
        };
        let answered_count = own().filter(|(_, answer)| answer.is_some()).count() as u32;
        SizeCount { size: size.into(), sent_count: own().count() as u32, answered_count }
    };
    let sizes = [SMALL].into_iter().chain(between.iter().copied()).chain([full]).map(count);
    // What is left once the peer's own delay is taken off can be nothing, which is no measurement.
    let round_trip = answers
        .iter()
        .flatten()
        .filter(|it| !it.is_zero())
        .min()
        .map(|&time| duration_to_proto(time));
    DatagramTest { sizes: sizes.collect(), round_trip }
}

/// On one of messaging's ports. It runs on the worker.
pub(super) async fn over_verbs(
    messenger: &Messenger,
    (peer, route): (&str, Route),
    full: u16,
    deadline: Instant,
) -> DatagramTest {
    let ping = |number, size| {
        let mut options = PingOptions::default();
        (options.route, options.probe, options.size) = (Some(route.clone()), true, size);
        // All wait until the end, so that a peer that stalls for a while loses none.
        options.timeout = deadline.saturating_duration_since(Instant::now());
        let ping = messenger.ping(peer, options);
        async move { Some((number, ping.ok()?.await.ok()?.round_trip)) }
    };
    measure(Pings { ping, waiting: FuturesUnordered::new() }, full, deadline).await
}

struct Pings<P, F> {
    ping: P,
    waiting: FuturesUnordered<F>,
}

impl<P: Fn(usize, u16) -> F, F: Future<Output = Option<(usize, Duration)>>> Link for Pings<P, F> {
    async fn send(&mut self, number: usize, size: u16) {
        self.waiting.push((self.ping)(number, size));
    }

    async fn answer(&mut self) -> (usize, Duration) {
        while let Some(ended) = self.waiting.next().await {
            if let Some(answer) = ended {
                return answer;
            }
        }
        std::future::pending().await
    }
}

/// A rail's socket keeps to its interface, as its RDMA port does, whatever the routes prefer.
pub(super) async fn bind(end: &RailEnd) -> io::Result<UdpSocket> {
    let ip: IpAddr = end.address.parse().map_err(io::Error::other)?;
    let socket = UdpSocket::bind((ip, 0)).await?;
    if !end.interface.is_empty() {
        socket.bind_device(Some(end.interface.as_bytes()))?;
    }
    Ok(socket)
}

/// Sends back the datagrams of one test. Only the testing node knows its number.
pub(super) async fn echo(socket: UdpSocket, test: u64) {
    let mut buffer = vec![0; MAX_UDP.into()];
    while let Ok((length, from)) = socket.recv_from(&mut buffer).await {
        if buffer[..length].starts_with(&test.to_be_bytes()) {
            // An error is a loss like any other.
            let _ = socket.send_to(&buffer[..length], from).await;
        }
    }
}

/// What a jumbo frame holds over IPv4.
const MAX_UDP: u16 = 9000 - 28;

/// `mtu` is the smaller of the two interfaces'.
pub(super) async fn over_udp(
    (socket, to): (UdpSocket, SocketAddr),
    test: u64,
    mtu: u32,
    deadline: Instant,
) -> DatagramTest {
    let headers = if to.is_ipv4() { 20 + 8 } else { 40 + 8 };
    let full = mtu.min(9000).saturating_sub(headers).max(2 * u32::from(SMALL)) as u16;
    let buffer = vec![0; MAX_UDP.into()];
    measure(Udp { socket, to, test, sent: Vec::new(), buffer }, full, deadline).await
}

struct Udp {
    socket: UdpSocket,
    to: SocketAddr,
    test: u64,
    sent: Vec<Instant>,
    buffer: Vec<u8>,
}

impl Link for Udp {
    async fn send(&mut self, number: usize, size: u16) {
        self.buffer[..8].copy_from_slice(&self.test.to_be_bytes());
        self.buffer[8..16].copy_from_slice(&(number as u64).to_be_bytes());
        self.sent.push(Instant::now());
        // An error is a loss like any other, and so is a buffer that a dead neighbour has filled.
        let send = self.socket.send_to(&self.buffer[..size.into()], self.to);
        tokio::select! {
            _ = send => {}
            () = sleep_until((Instant::now() + PATIENCE).into()) => {}
        }
    }

    async fn answer(&mut self) -> (usize, Duration) {
        loop {
            let Ok((length, _)) = self.socket.recv_from(&mut self.buffer).await else {
                return std::future::pending().await;
            };
            let own = self.buffer[..length].strip_prefix(&self.test.to_be_bytes());
            let number =
                own.and_then(<[u8]>::first_chunk).map(|&it| u64::from_be_bytes(it) as usize);
            if let Some((number, sent)) = number.and_then(|it| Some((it, self.sent.get(it)?))) {
                return (number, sent.elapsed());
            }
        }
    }
}
