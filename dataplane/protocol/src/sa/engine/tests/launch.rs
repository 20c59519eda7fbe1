//! A job launch: real engines, each behind the kernel's cap, that share one simulated SA on a
//! simulated clock.

use std::{cmp::Reverse, collections::BinaryHeap};

use super::*;
use crate::sa::SimulatedAgent;

/// A request takes up to this much longer than the model says. Without jitter, a port that has just
/// been answered would always win the free place in the SA's queue.
const JITTER: Duration = Duration::from_micros(100);
const FIXED_DEPTHS: [u32; 6] = [1, 2, 4, 8, 16, 64];
/// A launch that takes longer has collapsed, and is not followed to its end.
const LIMIT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug)]
struct Launch {
    nodes: u32,
    ports: u32,
    /// How many paths each port needs. It asks again for any that fails.
    paths: u32,
    /// A full SA says BUSY, where OpenSM says nothing.
    says_busy: bool,
    /// Nodes start at random times within this.
    skew: Duration,
    seed: u64,
}

const SMALL: Launch = Launch {
    nodes: 16,
    ports: 1,
    paths: 200,
    says_busy: false,
    skew: Duration::from_millis(5),
    seed: 1,
};
const LARGE: Launch = Launch { nodes: 4000, paths: 16, ..SMALL };
/// One request from each port is already four times what the SA's queue holds.
const DENSE: Launch = Launch { nodes: 2000, ports: 8, paths: 8, ..SMALL };

#[derive(Clone, Copy, Debug)]
struct Finish {
    took: Duration,
    /// Queries that ended in an error on the way.
    failed: u32,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    Start,
    Timer,
    Request(Box<Bytes>),
    Busy(Box<Bytes>),
}

struct Simulation {
    launch: Launch,
    /// Each engine, its agent, and the timer that is set for them.
    engines: Vec<(Engine<()>, SimulatedAgent, Option<Instant>)>,
    events: BinaryHeap<Reverse<(Instant, u32, Event)>>,
    subnet: SimulatedSubnet,
    rng: fastrand::Rng,
    request: Request,
    resolved: u32,
    failed: u32,
}

impl Launch {
    fn queries(&self) -> u32 {
        self.nodes * self.ports * self.paths
    }

    /// How long the SA needs for it, if it is never idle and does nothing twice.
    fn ideal(&self) -> Duration {
        SaModel::default().service_time * self.queries()
    }

    /// `None` as soon as it is clear that it takes longer than `limit`.
    fn run(self, depth: Depth, limit: Duration) -> Option<Finish> {
        let start = Instant::now();
        let mut simulation = Simulation {
            launch: self,
            engines: Vec::new(),
            events: BinaryHeap::new(),
            subnet: SimulatedSubnet::new(2, SaModel::default()),
            rng: fastrand::Rng::with_seed(self.seed),
            request: request(2),
            resolved: 0,
            failed: 0,
        };
        for node in 0..self.nodes {
            let begins = start + self.skew.mul_f64(simulation.rng.f64());
            for index in node * self.ports..(node + 1) * self.ports {
                let settings = Settings::default().with_depth(depth).unwrap();
                let mut engine = Engine::new(settings, 65_536);
                engine.seed(simulation.rng.u64(..));
                simulation.engines.push((engine, SimulatedAgent::default(), None));
                simulation.events.push(Reverse((begins, index, Event::Start)));
            }
        }
        let mut took = Duration::ZERO;
        while simulation.resolved < self.queries() {
            took = simulation.step() - start;
            // The SA has yet to serve these, except for those whose replies are on their way.
            let SaModel { service_time, round_trip, .. } = SaModel::default();
            let work = service_time * (self.queries() - simulation.resolved);
            if took + work.saturating_sub(round_trip + service_time) > limit {
                return None;
            }
        }
        Some(Finish { took, failed: simulation.failed })
    }

    /// Holds `auto` to 1.1 times the best fixed depth.
    fn compare(self) -> Finish {
        let auto = self.run(Depth::Auto, LIMIT).expect("auto has collapsed");
        for depth in FIXED_DEPTHS {
            let better = self.run(Depth::Fixed(depth), auto.took.div_f64(1.1));
            assert!(better.is_none(), "{self:?}: auto {auto:?}, depth {depth} {better:?}");
        }
        auto
    }
}

impl Simulation {
    /// Handles the next reply or event, and returns its time.
    fn step(&mut self) -> Instant {
        let next_event = self.events.peek().map(|Reverse((time, ..))| *time);
        let now = self.subnet.poll_timeout().into_iter().chain(next_event).min().unwrap();
        if let Some(reply) = self.subnet.poll_reply(now) {
            let index = u32::from_be_bytes(reply[8..12].try_into().unwrap());
            self.deliver(now, index, &reply);
            self.drive(now, index);
            return now;
        }
        let Reverse((_, index, event)) = self.events.pop().unwrap();
        let (engine, agent, timer) = &mut self.engines[index as usize];
        match event {
            Event::Start => (0..self.launch.paths).for_each(|_| {
                engine.submit(now, self.request.clone(), Requester::Local, ());
            }),
            Event::Timer => {
                timer.take_if(|timer| *timer == now);
                while let Some(header) = agent.poll_unanswered(now) {
                    engine.handle_unanswered(now, &header);
                }
                engine.handle_timeout(now);
            }
            Event::Request(mad) => {
                if self.launch.says_busy && self.subnet.is_full(now) {
                    let (arrival, reply) = (now + SaModel::default().round_trip, busy(&mad));
                    self.events.push(Reverse((arrival, index, Event::Busy(reply.into()))));
                }
                self.subnet.handle_request(now, &*mad);
                return now;
            }
            Event::Busy(reply) => self.deliver(now, index, &reply),
        }
        self.drive(now, index);
        now
    }

    fn deliver(&mut self, now: Instant, index: u32, reply: &Bytes) {
        let (engine, agent, _) = &mut self.engines[index as usize];
        if agent.handle_reply(reply) {
            engine.handle_reply(now, reply);
        }
    }

    fn drive(&mut self, now: Instant, index: u32) {
        let (engine, agent, timer) = &mut self.engines[index as usize];
        loop {
            if let Some(transmit) = engine.poll_transmit(now) {
                engine.handle_sent(now, transmit.query, Ok(()));
                agent.send(&transmit);
            } else if let Some(mut mad) = agent.poll_transmit(now) {
                // As the kernel does, to route the reply.
                mad[8..12].copy_from_slice(&index.to_be_bytes());
                let arrival = now + JITTER.mul_f64(self.rng.f64());
                self.events.push(Reverse((arrival, index, Event::Request(mad.into()))));
            } else if let Some(end) = engine.poll_completion() {
                if end.outcome.into_path().is_ok() {
                    self.resolved += 1;
                } else {
                    self.failed += 1;
                    engine.submit(now, self.request.clone(), Requester::Local, ());
                }
            } else {
                break;
            }
        }
        let deadline = engine.poll_timeout().into_iter().chain(agent.poll_timeout()).min();
        if let Some(deadline) = deadline.map(|deadline| deadline.max(now))
            && timer.is_none_or(|timer| deadline < timer)
        {
            *timer = Some(deadline);
            self.events.push(Reverse((deadline, index, Event::Timer)));
        }
    }
}

#[test]
fn auto_keeps_the_sa_busy_with_16_ports() {
    for seed in 1..=10 {
        assert_eq!(Launch { seed, ..SMALL }.compare().failed, 0);
    }
    assert!(SMALL.run(Depth::Fixed(1), SMALL.ideal() * 2).is_none(), "depth 1 would do");
}

#[test]
fn auto_does_not_overflow_the_sa_with_4000_ports() {
    for says_busy in [false, true] {
        let auto = Launch { says_busy, ..LARGE }.compare();
        assert!(auto.failed == 0 && auto.took < LARGE.ideal().mul_f64(1.1), "{auto:?}");
    }
    assert!(LARGE.run(Depth::Fixed(16), LARGE.ideal() * 2).is_none(), "depth 16 would do");
}

/// The first ports find the SA idle, and reach the maximum depth before the rest arrive.
#[test]
fn auto_gives_way_when_a_launch_builds_up_slowly() {
    for (nodes, paths) in [(256, 100), (4000, 16)] {
        let launch = Launch { nodes, paths, skew: Duration::from_millis(500), seed: 2, ..LARGE };
        assert_eq!(launch.compare().failed, 0);
    }
}

#[test]
fn auto_recovers_from_the_overflow_of_2000_nodes_of_eight_ports() {
    for says_busy in [false, true] {
        let auto = Launch { says_busy, ..DENSE }.compare();
        // A request that the SA drops silently is noticed only at its timeout.
        let lost = if says_busy { Duration::ZERO } else { TIMEOUT * 2 };
        assert!(auto.failed == 0 && auto.took < DENSE.ideal().mul_f64(1.1) + lost, "{auto:?}");
    }
}

#[test]
#[ignore = "follows every depth to its end, which takes a minute"]
fn launch_figures() {
    let busy = [LARGE, DENSE].map(|launch| Launch { says_busy: true, ..launch });
    for launch in [SMALL, LARGE, DENSE].into_iter().chain(busy) {
        let auto = launch.run(Depth::Auto, LIMIT).expect("auto has collapsed");
        println!("{launch:?}\n  ideal: {:?}\n  auto: {auto:?}", launch.ideal());
        for depth in FIXED_DEPTHS {
            let fixed = launch.run(Depth::Fixed(depth), LIMIT);
            println!("  {depth}: {fixed:?}");
            assert!(fixed.is_none_or(|fixed| auto.took <= fixed.took.mul_f64(1.1)));
        }
    }
}
