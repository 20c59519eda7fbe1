//! An engine behind the kernel's cap, during a storm, on a simulated clock.

use super::*;
use crate::sa::{KERNEL_CAP, SimulatedAgent};

const MS: Duration = Duration::from_millis(1);
/// A port has healed once it has resolved this many paths. At depth 1 they take 0.18 s.
const HEALED: u64 = 200;
const FAILOVERS: usize = 50;

struct Storm {
    bench: Bench,
    agent: SimulatedAgent,
    subnet: SimulatedSubnet,
    /// The SA gets no request with a lower transaction id, which went to another LID.
    first_transaction: u32,
    is_answering: bool,
    peak_backlog: usize,
}

impl Storm {
    /// Returns once an automatic depth has reached its ceiling.
    fn new(depth: Depth, timeout: Duration) -> Self {
        let mut bench = Bench::new(1, 2048);
        bench.change(|settings| settings.with_depth(depth)?.with_timeout(timeout));
        let mut storm = Self {
            bench,
            agent: SimulatedAgent::default(),
            subnet: SimulatedSubnet::new(2, SaModel::default()),
            first_transaction: 0,
            is_answering: true,
            peak_backlog: 0,
        };
        storm.run_for(MS * 10);
        storm
    }

    /// Does all that is due, and moves the clock to the next event or to `limit`.
    fn step(&mut self, limit: Instant) {
        let Bench { engine, now } = &mut self.bench;
        while let Some(reply) = self.subnet.poll_reply(*now) {
            if self.agent.handle_reply(&reply) {
                engine.handle_reply(*now, &reply);
            }
        }
        while let Some(header) = self.agent.poll_unanswered(*now) {
            engine.handle_unanswered(*now, &header);
        }
        engine.handle_timeout(*now);
        loop {
            if engine.queue_length() < KERNEL_CAP {
                engine.submit(*now, request(2), Requester::Local, 2);
            } else if let Some(transmit) = engine.poll_transmit(*now) {
                engine.handle_sent(*now, transmit.query, Ok(()));
                self.agent.send(&transmit);
            } else if engine.poll_completion().is_none() {
                break;
            }
        }
        while let Some(mad) = self.agent.poll_transmit(*now) {
            let transaction = Mad::parse(&mad).unwrap().transaction.get();
            if self.is_answering && transaction >= self.first_transaction {
                self.subnet.handle_request(*now, &mad);
            }
        }
        self.peak_backlog = self.peak_backlog.max(self.agent.backlog());
        let events = [engine.poll_timeout(), self.agent.poll_timeout(), self.subnet.poll_timeout()];
        *now = events.into_iter().flatten().fold(limit, Instant::min).max(*now);
    }

    fn run_for(&mut self, duration: Duration) {
        let end = self.bench.now + duration;
        while self.bench.now < end {
            self.step(end);
        }
    }

    fn silence(&mut self, duration: Duration) {
        self.is_answering = false;
        self.run_for(duration);
        self.is_answering = true;
    }

    /// Gives up after 10 minutes.
    fn time_to_heal(&mut self) -> Duration {
        let (start, answered) = (self.bench.now, self.bench.engine.counters().answered);
        let limit = start + Duration::from_secs(600);
        while self.bench.engine.counters().answered < answered + HEALED && self.bench.now < limit {
            self.step(limit);
        }
        self.bench.now - start
    }
}

/// The longest time from the new SA's being ready until the port has healed. The old SA has been
/// silent for up to 13 s, and the new one ignores requests during a first sweep of up to 7 s.
fn slowest_failover(depth: Depth, timeout: Duration, has_moved: bool) -> Duration {
    let failover = |(outage, sweep)| {
        let mut storm = Storm::new(depth, timeout);
        storm.silence(MS * outage);
        storm.bench.engine.handle_sm_restart();
        if has_moved {
            storm.first_transaction = storm.bench.engine.flights.next_transaction;
            storm.bench.engine.handle_sm_change(storm.bench.now);
        }
        storm.silence(MS * sweep);
        storm.time_to_heal()
    };
    let mut rng = fastrand::Rng::with_seed(1);
    let drawn = iter::repeat_with(|| (rng.u32(..13_000), rng.u32(..7000))).take(FAILOVERS - 1);
    drawn.chain([(300, 0)]).map(failover).max().unwrap()
}

/// With `--nocapture`, this prints the times.
#[test]
fn a_failover_under_a_storm_heals_within_3_s() {
    let depths =
        [Depth::Auto, Depth::Fixed(1), Depth::Fixed(5), Depth::Fixed(16), Depth::Fixed(64)];
    let cases =
        depths.map(|depth| (depth, TIMEOUT)).into_iter().chain([(Depth::Auto, TIMEOUT * 30)]);
    let slowest = cases.flat_map(|(depth, timeout)| {
        let took = [true, false].map(|has_moved| slowest_failover(depth, timeout, has_moved));
        println!("depth {depth}, timeout {timeout:?}: {took:.2?} at [a new LID, the same LID]");
        took
    });
    assert!(slowest.max().unwrap() < Duration::from_secs(3));
}

#[test]
fn a_new_sa_that_is_ready_answers_without_waiting_for_any_request_to_the_old_one() {
    let mut storm = Storm::new(Depth::Fixed(16), TIMEOUT * 30);
    storm.silence(MS * 100);
    storm.first_transaction = storm.bench.engine.flights.next_transaction;
    storm.bench.engine.handle_sm_change(storm.bench.now);
    assert!(storm.time_to_heal() < MS * 15);
}

#[test]
fn the_retries_of_a_dropped_burst_do_not_wait_behind_it() {
    for depth in [Depth::Auto, Depth::Fixed(8), Depth::Fixed(16)] {
        let mut storm = Storm::new(depth, TIMEOUT);
        storm.silence(MS * 100);
        assert!(storm.time_to_heal() < TIMEOUT * 5 / 4, "{depth}");
        assert_eq!(storm.bench.engine.counters().timed_out, 0, "{depth}");
    }
}

#[test]
fn a_silent_sa_queues_nothing_in_the_kernel_up_to_the_cap_and_a_bounded_number_above_it() {
    let backlog = |depth| {
        let mut storm = Storm::new(depth, TIMEOUT);
        storm.silence(Duration::from_secs(120));
        storm.peak_backlog
    };
    for depth in (1..=16).map(Depth::Fixed).chain([Depth::Auto]) {
        assert_eq!(backlog(depth), 0, "{depth}");
    }
    let above = backlog(Depth::Fixed(64));
    assert!((64..=64 * 4).contains(&above), "{above}");
}

#[test]
fn a_depth_above_the_cap_is_no_faster() {
    let took = [1, 16, 64].map(|depth| Storm::new(Depth::Fixed(depth), TIMEOUT).time_to_heal());
    assert!(took[0] > took[1] * 10 && took[1] == took[2], "{took:?}");
}

#[test]
fn a_late_reply_is_awaited_for_as_long_as_the_depth_leaves_slots_for_it() {
    let window = |depth| {
        let mut bench = Bench::new(depth, 1);
        bench.submit([1]);
        bench.engine.poll_transmit(bench.now).unwrap().reply_window.as_secs()
    };
    assert_eq!([1, 5, 6, 8, 9, 1024].map(window), [6, 6, 4, 4, 2, 2]);
}
