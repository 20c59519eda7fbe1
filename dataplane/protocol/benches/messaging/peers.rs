//! One node that echoes the messages of many peers. Only its own engine is timed.

use std::{
    net::SocketAddr,
    time::{Duration, Instant},
};

use bytes::Bytes;
use weft_protocol::ud::{
    Engine, Heading, RailAddress,
    simulation::{UDP, address, name},
};

use super::{MINUTE, empty_inbox, star};

/// How many peers have a message under way at once.
const BATCH: usize = 20;
/// Lets delayed acknowledgements go, so that the packets are the same for any number of peers.
const PAUSE: Duration = Duration::from_millis(1);
const ECHOES: usize = 100_000;

/// Datagrams on their way, each with its target and its end in `bytes`.
#[derive(Default)]
struct Wire {
    bytes: Vec<u8>,
    datagrams: Vec<(usize, usize)>,
}

impl Wire {
    fn fill(&mut self, now: Instant, engine: &mut Engine, buffer: &mut [u8]) {
        if engine.poll_timeout().is_some_and(|time| time <= now) {
            engine.handle_timeout(now);
        }
        while let Some(transmit) = engine.poll_transmit(now, UDP, buffer, 1) {
            let RailAddress::Udp(to) = transmit.destination else { continue };
            self.bytes.extend_from_slice(&buffer[..transmit.length]);
            self.datagrams.push((host_at(to), self.bytes.len()));
        }
        while engine.poll_event().is_some() {}
    }

    fn drain(&mut self, mut deliver: impl FnMut(usize, &[u8])) {
        let mut start = 0;
        for (host, end) in self.datagrams.drain(..) {
            deliver(host, &self.bytes[std::mem::replace(&mut start, end)..end]);
        }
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

struct Star {
    now: Instant,
    /// The first is the one that echoes.
    engines: Vec<Engine>,
    inward: Wire,
    outward: Wire,
    buffer: Vec<u8>,
}

impl Star {
    fn connected(peers: usize) -> Self {
        let mut network = star(peers, 0);
        for host in 1..=peers {
            network.call(host, |engine, now| engine.contact(now, &name(0))).expect("a peer");
            network.run(Duration::from_micros(200));
        }
        network.run(Duration::from_secs(1));
        let engines = (0..=peers).map(|host| network.kill(host).expect("it runs")).collect();
        let (inward, outward) = Default::default();
        Self { now: network.now, engines, inward, outward, buffer: vec![0; 1472] }
    }

    /// Has one message of each of these peers echoed, and returns the time that the first node took.
    fn echo(&mut self, peers: &[usize]) -> Duration {
        for &host in peers {
            let parts = vec![Bytes::from_static(&[0; 64])];
            let sent =
                self.engines[host].send(self.now, &name(0), Heading::new(0, 0), parts, MINUTE);
            sent.expect("room in the outbox");
        }
        let (mut spent, mut echoes) = (Duration::ZERO, 0);
        // The message, the confirmation of its echo, and the acknowledgement of that.
        for pause in [Duration::ZERO, Duration::ZERO, PAUSE] {
            self.now += pause;
            let now = self.now;
            for &host in peers {
                self.inward.fill(now, &mut self.engines[host], &mut self.buffer);
            }
            spent += self.serve();
            self.outward.drain(|host, bytes| {
                self.engines[host].handle_datagram(now, UDP, bytes);
                echoes += empty_inbox(&mut self.engines[host], now);
            });
        }
        assert_eq!(echoes, peers.len());
        spent
    }

    fn serve(&mut self) -> Duration {
        let (start, now, engine) = (Instant::now(), self.now, &mut self.engines[0]);
        self.inward.drain(|_, bytes| engine.handle_datagram(now, UDP, bytes));
        while let Some(loan) = engine.borrow_message(0, None) {
            let message = engine.consume(now, loan);
            let sent =
                engine.send(now, &message.origin, Heading::new(0, 0), vec![message.data], MINUTE);
            sent.expect("room in the outbox");
        }
        self.outward.fill(now, engine, &mut self.buffer);
        start.elapsed()
    }
}

/// The mean for 64 bytes, with every peer taking its turn in a random order.
pub(super) fn time_for_an_echo(peers: usize) -> Duration {
    let (mut star, mut order) = (Star::connected(peers), Vec::from_iter(1..=peers));
    fastrand::Rng::with_seed(1).shuffle(&mut order);
    let mut round = || order.chunks(BATCH).map(|batch| star.echo(batch)).sum::<Duration>();
    // The first allocates each session's queues.
    round();
    let rounds = ECHOES.div_ceil(peers);
    (0..rounds).map(|_| round()).sum::<Duration>() / (rounds * peers) as u32
}
