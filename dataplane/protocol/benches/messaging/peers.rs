//! One node that echoes the messages of many peers.
//!
//! The peers' packets are recorded, and replayed to a replica of that node. The replica is timed
//! without thousands of other engines in its heap and caches, as on a host of its own.

use std::{
    net::SocketAddr,
    time::{Duration, Instant},
};

use bytes::Bytes;
use weft_protocol::ud::{Engine, RailAddress};

use super::{
    empty_inbox, join, queue,
    simulation::{Network, UDP, address, name},
};

/// How many peers have a message under way at once.
const BATCH: usize = 20;
/// Lets delayed acknowledgements go, so that the packets are the same for any number of peers.
const PAUSE: Duration = Duration::from_millis(1);
const ECHOES: usize = 100_000;

/// Datagrams on their way, each with its target and its end in `bytes`.
#[derive(Clone, Default)]
struct Wire {
    bytes: Vec<u8>,
    ends: Vec<(usize, usize)>,
}

impl Wire {
    fn fill(&mut self, now: Instant, engine: &mut Engine, buffer: &mut [u8]) {
        if engine.poll_timeout().is_some_and(|time| time <= now) {
            engine.handle_timeout(now);
        }
        while let Some(transmit) = engine.poll_transmit(now, UDP, buffer, 1) {
            let RailAddress::Udp(to) = transmit.destination else { continue };
            self.bytes.extend_from_slice(&buffer[..transmit.length]);
            self.ends.push((host_at(to), self.bytes.len()));
        }
        while engine.poll_event().is_some() {}
    }

    fn datagrams(&self) -> impl Iterator<Item = (usize, &[u8])> {
        let starts = [0].into_iter().chain(self.ends.iter().map(|&(_, end)| end));
        self.ends.iter().zip(starts).map(|(&(host, end), start)| (host, &self.bytes[start..end]))
    }

    fn drain(&mut self, mut deliver: impl FnMut(usize, &[u8])) {
        self.datagrams().for_each(|(host, bytes)| deliver(host, bytes));
        self.ends.clear();
        self.bytes.clear();
    }
}

fn host_at(socket: SocketAddr) -> usize {
    let number = |socket| match socket {
        SocketAddr::V4(socket) => socket.ip().to_bits() as usize,
        SocketAddr::V6(_) => unreachable!("the simulated network has IPv4 alone"),
    };
    number(socket) - number(address(0))
}

/// The node that is measured.
struct Echoer {
    engine: Engine,
    outward: Wire,
    buffer: Vec<u8>,
}

impl Echoer {
    fn serve(&mut self, now: Instant, inward: &mut Wire) {
        let engine = &mut self.engine;
        inward.datagrams().for_each(|(_, bytes)| engine.preload(bytes));
        inward.drain(|_, bytes| engine.handle_datagram(now, UDP, bytes));
        while let Some(message) = engine.receive(|| now, 0, None) {
            queue(engine, now, &message.origin, message.data);
        }
        self.outward.fill(now, engine, &mut self.buffer);
    }
}

struct Star {
    now: Instant,
    echoer: Echoer,
    /// Host `n` is at `n - 1`.
    peers: Vec<Engine>,
    /// What has reached the echoer, and when.
    recording: Vec<(Instant, Wire)>,
}

/// Has `peers` hosts make first contact, one after another, and hands each to `keep`. The same
/// arguments give the same sessions.
fn connect(start: Instant, peers: usize, mut keep: impl FnMut(Engine)) -> (Instant, Echoer) {
    let mut network = Network::new(start, 1, peers + 1, 0);
    join(&mut network, 0);
    for host in 1..=peers {
        join(&mut network, host);
        network.call(host, |engine, now| engine.contact(now, &name(0))).expect("a peer");
        network.run(Duration::from_micros(500));
        keep(network.kill(host).expect("it runs"));
    }
    let engine = network.kill(0).expect("it runs");
    (network.now, Echoer { engine, outward: Wire::default(), buffer: vec![0; 1472] })
}

impl Star {
    fn connected(start: Instant, count: usize) -> Self {
        let mut peers = Vec::new();
        let (now, echoer) = connect(start, count, |peer| peers.push(peer));
        Self { now, echoer, peers, recording: Vec::new() }
    }

    /// Has one message of each of these hosts echoed.
    fn echo(&mut self, hosts: &[usize]) {
        for &host in hosts {
            queue(&mut self.peers[host - 1], self.now, &name(0), Bytes::from_static(&[0; 64]));
        }
        // The message, the confirmation of its echo, and the acknowledgement of that.
        for pause in [Duration::ZERO, Duration::ZERO, PAUSE] {
            self.now += pause;
            let (now, mut inward) = (self.now, Wire::default());
            for &host in hosts {
                inward.fill(now, &mut self.peers[host - 1], &mut self.echoer.buffer);
            }
            self.recording.push((now, inward.clone()));
            self.echoer.serve(now, &mut inward);
            self.echoer.outward.drain(|host, bytes| {
                self.peers[host - 1].handle_datagram(now, UDP, bytes);
                empty_inbox(&mut self.peers[host - 1], now);
            });
        }
    }
}

/// The mean for 64 bytes, with every peer taking its turn in a random order.
pub(super) fn time_for_an_echo(peers: usize) -> Duration {
    let (start, mut order) = (Instant::now(), Vec::from_iter(1..=peers));
    fastrand::Rng::with_seed(1).shuffle(&mut order);
    let (_, mut replica) = connect(start, peers, drop);
    let mut star = Star::connected(start, peers);
    let mut record = |rounds| {
        (0..rounds).for_each(|_| order.chunks(BATCH).for_each(|batch| star.echo(batch)));
        std::mem::take(&mut star.recording)
    };
    // The first round allocates each session's queues.
    let rounds = ECHOES.div_ceil(peers);
    let [_, time] = [record(1), record(rounds)].map(|mut recording| {
        let began = Instant::now();
        for (now, inward) in &mut recording {
            replica.serve(*now, inward);
            replica.outward.drain(|_, _| ());
        }
        began.elapsed()
    });
    let delivered = replica.engine.status().counters.messages_delivered;
    assert_eq!(delivered as usize, (1 + rounds) * peers, "every echo is confirmed");
    time / (rounds * peers) as u32
}
