//! Two engines under seeded faults: every message arrives once, whole and in order, or its sender is told.

use std::collections::HashMap;

use super::{simulation::Link, *};

/// What one host has sent, by tag, and what has become of it.
#[derive(Default)]
struct Ledger {
    lengths: Vec<usize>,
    open: HashMap<SendId, u64>,
    outcomes: HashMap<u64, Result<Delivery, SendFailure>>,
    arrived: Vec<u64>,
}

struct Trial {
    network: Network,
    ledgers: [Ledger; 2],
}

impl Trial {
    fn new(seed: u64) -> Self {
        let mut network = Network::new(Instant::now(), seed, 2, (seed % 3) as u8);
        let rng = &mut network.rng;
        network.link = Link {
            loss: [0.0, 0.01, 0.1, 0.3][rng.usize(..4)],
            duplication: [0.0, 0.2][rng.usize(..2)],
            delay: [MILLI / 50, 5 * MILLI][rng.usize(..2)],
            jitter: [Duration::ZERO, MILLI / 10, 20 * MILLI][rng.usize(..3)],
            ..Link::default()
        };
        for host in &mut network.hosts {
            host.config.inbox = 1 << 20;
            host.keys = if seed.is_multiple_of(4) { keyring(&[1]) } else { Keyring::default() };
        }
        Self { network: network.started(), ledgers: Default::default() }
    }

    fn send(&mut self, host: usize, timeout: Duration) -> SendId {
        let (rng, ledger) = (&mut self.network.rng, &mut self.ledgers[host]);
        let most = [0, 100, 100, 5000, 5000, 90_000][rng.usize(..6)];
        let (tag, length) = (ledger.lengths.len() as u64, rng.usize(..=most));
        let id = self.network.send_within(host, 1 - host, tag, length, timeout);
        ledger.lengths.push(length);
        ledger.open.insert(id, tag);
        id
    }

    fn collect(&mut self, host: usize) {
        while let Some(message) = self.network.take(host) {
            let ledger = &mut self.ledgers[1 - host];
            assert!(message.data == data(message.tag, ledger.lengths[message.tag as usize]));
            ledger.arrived.push(message.tag);
        }
        for event in self.network.hosts[host].events.drain(..) {
            if let Event::Sent { id, result } = event {
                let tag = self.ledgers[host].open.remove(&id).expect("a message ends once");
                self.ledgers[host].outcomes.insert(tag, result);
            }
        }
    }

    fn restart(&mut self, host: usize, gracefully: bool) {
        if gracefully {
            self.network.call(host, Engine::stop);
        }
        self.collect(host);
        self.ledgers[host].open.clear();
        self.network.start(host);
    }

    fn pause(&mut self) {
        let rng = &mut self.network.rng;
        let pause =
            [Duration::ZERO, MILLI / 5, 20 * MILLI, 700 * MILLI][rng.usize(..4)].mul_f64(rng.f64());
        self.network.run(pause);
    }

    /// Each step is shorter than a handshake, and both nodes have something to send.
    fn interrupt_first_contact(&mut self) {
        for _ in 0..6 {
            let host = self.network.rng.usize(..2);
            match self.network.rng.u8(..4) {
                0 => self.restart(host, false),
                1 => self.network.cut_streams(),
                _ => _ = self.network.call(host, |it, now| it.remove_peer(now, &name(1 - host))),
            }
            (0..2).for_each(|host| _ = self.send(host, 10 * MINUTE));
            let step = self.network.link.delay.mul_f64(6.0 * self.network.rng.f64());
            self.network.run(step);
        }
    }

    fn disturb(&mut self, host: usize) {
        match self.network.rng.u8(..17) {
            0 => self.restart(host, false),
            1 => self.restart(host, true),
            2 => self.network.cut_streams(),
            3 => self.network.filter = Box::new(move |datagram| datagram.from == host),
            4 => self.network.filter = Box::new(|datagram| datagram.bytes.len() < 600),
            5 => self.network.filter = Box::new(|datagram| datagram.rail == UDP),
            6 => self.network.filter = Box::new(|_| true),
            7 => {
                _ = self.network.call(host, |engine, now| engine.remove_peer(now, &name(1 - host)))
            }
            8 => {
                self.network.filter = Box::new(|_| false);
                self.network.blocks_streams = true;
                self.network.cut_streams();
                let outage = self.network.rng.u32(..20) * SECOND;
                self.network.run(outage);
                self.network.blocks_streams = false;
            }
            9 => _ = self.send(host, 10 * MILLI),
            10 => self.network.strand_streams(),
            11 => {
                let rail = &mut self.network.hosts[host].rails[0];
                rail.mtu = [256, 1024, 4096][self.network.rng.usize(..3)];
                if let RailAddress::Roce { qp, .. } = &mut rail.address {
                    qp.0 += 1;
                }
                self.network.apply_rails(host);
            }
            12 if !self.network.hosts[host].keys.is_empty() => {
                let keys = keyring([&[1][..], &[1, 2], &[2, 1]][self.network.rng.usize(..3)]);
                self.network.call(host, |engine, now| engine.set_keys(now, keys));
            }
            13 | 14 => self.interrupt_first_contact(),
            _ => {
                let id = self.send(host, MINUTE);
                self.pause();
                self.network.call(host, |engine, now| engine.cancel(now, id));
            }
        }
    }

    /// Returns how many messages failed.
    fn run(&mut self, disturbed: bool) -> usize {
        for _ in 0..150 {
            let host = self.network.rng.usize(..2);
            match self.network.rng.u8(..10) {
                0 if disturbed => self.disturb(host),
                1 => self.collect(host),
                2 | 3 => self.pause(),
                _ => _ = self.send(host, 10 * MINUTE),
            }
        }
        for _ in 0..700 {
            (0..2).for_each(|host| self.collect(host));
            if self.ledgers.iter().any(|ledger| !ledger.open.is_empty()) {
                self.network.run(SECOND);
            }
        }
        self.network.run(MINUTE);
        (0..2).for_each(|host| self.collect(host));
        self.network.assert_comes_to_rest();
        self.ledgers.iter().map(Ledger::audit).sum()
    }
}

impl Ledger {
    fn audit(&self) -> usize {
        assert!(self.open.is_empty(), "{} messages never ended", self.open.len());
        assert!(
            self.arrived.is_sorted_by(|a, b| a < b),
            "twice, or out of order: {:?}",
            self.arrived
        );
        for (tag, outcome) in &self.outcomes {
            let has_arrived = self.arrived.binary_search(tag).is_ok();
            match outcome {
                Ok(_) => assert!(has_arrived, "{tag} was lost"),
                Err(failure) => {
                    assert!(failure.may_arrive || !has_arrived, "{tag} arrived: {failure:?}")
                }
            }
        }
        self.outcomes.values().filter(|outcome| outcome.is_err()).count()
    }
}

/// `WEFT_SEEDS` asks for more than the quick number.
fn seeds(quick: u64) -> impl Iterator<Item = u64> {
    let count = std::env::var("WEFT_SEEDS").map_or(quick, |count| count.parse().unwrap());
    (0..count).inspect(|seed| println!("seed {seed}"))
}

#[test]
fn on_a_link_that_drops_duplicates_and_reorders_every_message_arrives() {
    for seed in seeds(60) {
        let mut trial = Trial::new(seed);
        assert_eq!(trial.run(false), 0);
        let past_the_wrap = |ledger: &Ledger| {
            packet::FIRST_NUMBER.checked_add(ledger.arrived.len() as u32).is_none()
        };
        assert!(trial.ledgers.iter().all(past_the_wrap));
    }
}

#[test]
fn with_restarts_outages_and_cancels_every_message_arrives_once_or_its_sender_is_told() {
    let failed: usize = seeds(200).map(|seed| Trial::new(seed).run(true)).sum();
    assert!(failed > 0, "no fault had any effect");
}
