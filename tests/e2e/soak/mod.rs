//! Daemons under steady work and repeated faults. Between periods of both they come to rest, where
//! they must hold no more than after a warm-up, and their counters must add up.
//!
//! `WEFT_SOAK_SECONDS` sets the length, and `WEFT_SOAK_SEED` the order of the faults and the choice of work.

mod calls;
mod connections;
mod fleet;
mod footprint;
mod heap;
mod invariants;
mod jobs;
mod messages;
mod node;
mod paths;
mod report;
mod roce;
mod sockets;
mod tally;
mod usage;

use std::{
    cell::{Cell, RefCell},
    env,
    rc::Rc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use fastrand::Rng;
use footprint::Footprint;
use futures_util::future::join_all;
use node::{Link, Node};
use tally::Tally;
use tokio::time::sleep;
use usage::Usage;
use weft_proto::v1::Transport;

use crate::harness::{Builder, Daemon, TIMEOUT, eventually, noise};

/// By the middle of a run this long, the daemon's bounded tables are full.
const LONG: Duration = Duration::from_secs(600);
const SHORTEST_PERIOD: Duration = Duration::from_secs(8);
/// In a long run, whose memory is judged, each rest begins with this long without a call.
const QUIET: Duration = Duration::from_secs(4);
const MAX_PERIODS: u32 = 10;

#[derive(Clone, Copy)]
struct Plan {
    /// A period runs over until it has had every fault.
    length: Duration,
    seed: u64,
    transport: Transport,
    /// The mean wait between one piece of work and the next of its kind.
    pause: Duration,
    largest_payload: usize,
}

impl Plan {
    fn or_from_environment(self) -> Self {
        let number = |name| env::var(name).ok().map(|text| text.parse::<u64>().expect(name));
        let length = number("WEFT_SOAK_SECONDS").map_or(self.length, Duration::from_secs);
        Self { length, seed: number("WEFT_SOAK_SEED").unwrap_or(self.seed), ..self }
    }

    /// The shortest run, for emulated hosts, leaves out operators' calls and the wait for silence.
    fn is_brief(&self) -> bool {
        self.length.is_zero()
    }

    fn periods(&self) -> u32 {
        (self.length.div_duration_f64(SHORTEST_PERIOD) as u32).clamp(1, MAX_PERIODS)
    }

    /// The rows of each history: few enough to fill early in the run.
    fn history(&self) -> u64 {
        let most = if self.transport == Transport::Verbs { 150 } else { 500 };
        (4 * self.length.as_secs()).clamp(4, most)
    }

    fn limit_history(&self, builder: Builder) -> Builder {
        let keys = ["history.max_connections", "history.max_events", "history.max_audit_records"];
        keys.iter().fold(builder, |builder, key| builder.set(key, &self.history().to_string()))
    }
}

/// A daemon that lasts the whole run on this host, and so can be judged.
#[derive(Clone, Copy)]
struct Watched<'a> {
    node: &'a Node,
    daemon: &'a Daemon,
}

/// Another of weft's programs that lasts the whole run, and the work that goes with it.
trait Companion {
    const NAME: &str;
    /// The warm-up lasts until the tally has each of these.
    const KINDS: &[&str];

    /// Goes on while [`Soak::pause`] says so.
    async fn work(&self, soak: &Soak);
    /// What it holds, and what is not yet as it must be at rest.
    async fn inspect(&self, soak: &Soak) -> (Footprint, Vec<String>);
    /// Whether there has been more than its history may keep.
    fn has_pruned(&self, soak: &Soak) -> bool;
}

/// One of each for each rest.
struct Readings {
    daemons: Vec<Vec<Usage>>,
    companion: Vec<Footprint>,
}

struct Soak {
    plan: Plan,
    nodes: Vec<Rc<Node>>,
    links: Vec<Link>,
    tally: Tally,
    rng: RefCell<Rng>,
    is_working: Cell<bool>,
    names: Cell<u64>,
}

impl Soak {
    /// The first node works with each of the others, both ways.
    async fn new(plan: Plan, nodes: &[&Rc<Node>]) -> Self {
        let both_ways = |other| [Link::new(nodes[0], other), Link::new(other, nodes[0])];
        let links: Vec<_> = nodes[1..].iter().copied().flat_map(both_ways).collect();
        join_all(nodes.iter().map(|node| node.listen(plan.transport))).await;
        join_all(links.iter().map(Link::introduce)).await;
        Self {
            plan,
            nodes: nodes.iter().copied().cloned().collect(),
            links,
            tally: Tally::default(),
            rng: RefCell::new(Rng::with_seed(plan.seed)),
            is_working: Cell::new(false),
            names: Cell::new(0),
        }
    }

    /// `more_work` goes on while [`Soak::pause`] says so. `faults` makes each of its faults once, in
    /// an order that it draws, and mends them.
    async fn run<C: Companion>(
        &self,
        watched: &[Watched<'_>],
        companion: &C,
        more_work: impl AsyncFn(),
        mut faults: impl AsyncFnMut(&mut Rng),
    ) {
        let work = async || {
            let on_links = self.links.iter().map(async |link| {
                tokio::join!(self.use_connections(link), self.send_messages(link));
            });
            let callers = watched.iter().filter(|_| !self.plan.is_brief());
            let calls = callers.map(|&watched| self.make_calls(watched));
            tokio::join!(join_all(on_links), join_all(calls), companion.work(self), more_work());
        };
        if self.plan.length >= LONG {
            join_all(watched.iter().map(|&watched| self.fill_with_connections(watched))).await;
        }
        let periods = async {
            self.is_working.set(true);
            tokio::join!(work(), async {
                self.until_all_kinds_of_work_are_done(C::KINDS).await;
                self.is_working.set(false);
            });
            let mut readings =
                Readings { daemons: vec![Vec::new(); watched.len()], companion: Vec::new() };
            self.rest(watched, companion, &mut readings).await;

            let (start, mut rng) = (Instant::now(), Rng::with_seed(self.plan.seed));
            for period in 1..=self.plan.periods() {
                let end = start + self.plan.length * period / self.plan.periods();
                self.is_working.set(true);
                tokio::join!(work(), async {
                    self.until_links_work().await;
                    while self.is_working.get() {
                        faults(&mut rng).await;
                        self.is_working.set(Instant::now() < end);
                    }
                });
                self.rest(watched, companion, &mut readings).await;
            }
            self.conclude::<C>(start.elapsed(), watched, readings);
            assert!(companion.has_pruned(self), "{}: no history had to be pruned", C::NAME);
        };
        let servers = self.nodes.iter().map(async |node| {
            tokio::join!(self.decide_requests(node), self.receive_messages(node));
        });
        tokio::select! {
            () = periods => {}
            _ = join_all(servers) => unreachable!("they serve for ever"),
        }
    }

    /// Waits until all is in order, and adds a reading of each process to its earlier ones.
    async fn rest<C: Companion>(
        &self,
        watched: &[Watched<'_>],
        companion: &C,
        readings: &mut Readings,
    ) {
        if self.plan.length >= LONG {
            sleep(QUIET).await;
        }
        let inspect = async || {
            let (footprint, mut problems) = companion.inspect(self).await;
            problems
                .extend(readings.companion.first().map_or(vec![], |it| footprint.excess(it, 0)));
            (footprint, problems)
        };
        let footprint = self.until_in_order(C::NAME, inspect).await;
        readings.companion.push(footprint);
        for (&watched, earlier) in watched.iter().zip(&mut readings.daemons) {
            let inspect = async || {
                let usage = Usage::read(watched.daemon, self.plan.transport).await;
                let mut problems =
                    invariants::problems(self, watched, &usage, earlier.last()).await;
                let peers = self.nodes.len() as u64 - 1;
                problems.extend(earlier.first().map_or(vec![], |it| usage.excess(it, peers)));
                problems.extend(self.links.iter().filter_map(|link| link.ledger.problem(link)));
                (usage, problems)
            };
            let usage = self.until_in_order(watched.node.name, inspect).await;
            earlier.push(usage);
        }
    }

    /// Gives the first reading that comes without problems.
    async fn until_in_order<T>(&self, name: &str, read: impl AsyncFn() -> (T, Vec<String>)) -> T {
        let start = Instant::now();
        loop {
            let (reading, problems) = read().await;
            if problems.is_empty() {
                return reading;
            }
            assert!(start.elapsed() < TIMEOUT / 2, "{name}: {problems:#?}");
            sleep(self.plan.pause * 4).await;
        }
    }

    /// Prints the figures, and checks what only a whole run can show.
    fn conclude<C: Companion>(&self, took: Duration, watched: &[Watched<'_>], readings: Readings) {
        let daemons = watched.iter().zip(readings.daemons).map(|(watched, readings)| {
            let last = readings.last().unwrap();
            let cpu = last.metrics.value("weft_process_cpu_seconds_total", &[]).unwrap();
            let (name, ended) = (watched.node.name, last.rows.connections_ever);
            assert!(ended > self.plan.history(), "{name}: no history had to be pruned");
            let heading = format!("{name}, with {ended} connections and {cpu:.0} s of CPU");
            (heading, readings.into_iter().map(|it| it.footprint).collect())
        });
        let processes = Vec::from_iter(daemons.chain([(C::NAME.into(), readings.companion)]));
        report::print(self, took, &processes);
        for (heading, readings) in processes.iter().filter(|_| self.plan.length >= LONG) {
            footprint::assert_flat_over_time(heading, readings);
        }
    }

    async fn until_all_kinds_of_work_are_done(&self, more_kinds: &[&str]) {
        self.until_links_work().await;
        let calls = calls::KINDS.iter().filter(|_| !self.plan.is_brief());
        for kind in connections::KINDS.iter().chain(calls).chain(more_kinds) {
            eventually(kind, async || (self.tally.get(kind) > 0).then_some(())).await;
        }
    }

    /// Waits until every link has carried an echo and a message that began after this call.
    async fn until_links_work(&self) {
        let now = Instant::now();
        for link in &self.links {
            let works = async || link.has_worked_since(now).then_some(());
            eventually(&format!("{link} to work"), works).await;
        }
    }

    /// Waits until silence has ended both a connection and a message.
    async fn until_silence_is_noticed(&self) {
        tokio::join!(
            self.tally.until_more(&["failed: PEER_LOST"]),
            self.tally.until_more(&["failed: PEER_SILENT", "failed: PEER_UNREACHABLE"]),
        );
    }

    /// Paces a loop of work, and says whether it goes on.
    async fn pause(&self, pauses: u32) -> bool {
        let share = self.rng.borrow_mut().f64() * 2.0;
        sleep((self.plan.pause * pauses).mul_f64(share)).await;
        self.is_working.get()
    }

    fn below(&self, bound: usize) -> usize {
        self.rng.borrow_mut().usize(..bound)
    }

    /// Most are small.
    fn payload(&self) -> Bytes {
        noise(self.below(if self.below(16) == 0 { self.plan.largest_payload } else { 2000 }))
    }

    /// One that was never used, so that whatever the daemon keeps by name would grow.
    fn new_name(&self) -> String {
        self.names.set(self.names.get() + 1);
        format!("soak-{}", self.names.get())
    }
}
