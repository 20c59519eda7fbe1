//! A simulated fleet: what each of its daemons would answer, with the default settings.
//!
//! As in weftd, a node probes eight peers at a time, each for 15 to 45 s, and counts the last minute.
//! Times are in seconds, and negative: 0 is now.

use std::{
    collections::BTreeMap,
    hash::{DefaultHasher, Hash, Hasher},
    ops::Range,
    time::Duration,
};

use fastrand::Rng;
use weft_diagnosis::mesh::{self, Facts, Findings};
use weft_proto::v1::{
    GetProbeResultsResponse as Results, ProbePath, ProbeRail, RouteKind, UnreachableCause as Cause,
    UnreachablePeer,
};

const FAN_OUT: usize = 8;
const WINDOW: f64 = 60.0;
const PROBES_PER_SECOND: f64 = 5.0;
const TIMEOUT: f64 = 5.0;
/// How long a node takes to find that a host is silent, or that large packets are dropped.
const SILENCE_FOUND: f64 = 7.0;
const MTU_FOUND: f64 = 9.0;
pub(crate) const PASSING_SIZE: u32 = 1024;

/// A node's number, and its rail's.
pub(crate) type Port = (usize, usize);

/// The paths that a fault is on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Scope {
    Node(usize),
    Port(Port),
    Pair(usize, usize),
    Rail(usize),
    /// Between two rails.
    AcrossRails,
    /// Between the nodes below this number and the others.
    Below(usize),
    /// The same, on one rail.
    BelowOn(usize, usize),
    /// One path in so many, as through one link of a spine switch.
    OneIn(usize),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    /// This share of round trips.
    Loss(f64),
    Slow,
    DropsLarge,
    /// Every probe is lost, and TCP passes on another network.
    Blackhole,
    /// Every probe is lost, and TCP passes on the same interface.
    Firewall,
    /// The SA answers nobody, and the paths in the scope are in no cache.
    DeadSa,
    /// Nothing passes.
    Cut,
    LinkDown,
    Dead,
    Killed,
    WrongKey,
    Left,
    Frozen,
    Starved,
}

#[derive(Clone, Debug)]
pub(crate) struct Fault {
    pub kind: Kind,
    pub scope: Scope,
    pub time: Range<f64>,
}

pub(crate) struct Turn {
    pub peer: usize,
    pub time: Range<f64>,
    /// Rail `r` probes the peer's rail `r + shift`.
    shift: usize,
}

pub(crate) struct Fleet {
    pub rails: usize,
    /// Each node's, the current ones first.
    pub turns: Vec<Vec<Turn>>,
    /// The share of all round trips that is lost.
    pub noise: f64,
    pub faults: Vec<Fault>,
    pub rng: Rng,
}

#[derive(Default)]
pub(crate) struct Gathered {
    pub nodes: Vec<Results>,
    pub addresses: Vec<String>,
    pub silent: Vec<String>,
}

impl Gathered {
    pub(crate) fn diagnose(&self) -> Findings {
        let Self { nodes, addresses, silent } = self;
        mesh::diagnose(Facts { nodes, addresses, silent, threshold: mesh::THRESHOLD })
    }
}

impl Scope {
    fn holds(self, a: Port, b: Port) -> bool {
        let (low, high) = (a.0.min(b.0), a.0.max(b.0));
        match self {
            Self::Node(node) => a.0 == node || b.0 == node,
            Self::Port(port) => a == port || b == port,
            Self::Pair(one, other) => (low, high) == (one.min(other), one.max(other)),
            Self::Rail(rail) => a.1 == rail && b.1 == rail,
            Self::AcrossRails => a.1 != b.1,
            Self::Below(first) => low < first && high >= first,
            Self::BelowOn(first, rail) => a.1 == rail && Self::Below(first).holds(a, b),
            Self::OneIn(count) => {
                let mut hasher = DefaultHasher::new();
                (low, high).hash(&mut hasher);
                hasher.finish().is_multiple_of(count as u64)
            }
        }
    }
}

impl Fault {
    fn is_on(&self) -> bool {
        self.time.end >= 0.0
    }

    /// What a peer finds when it tries to make contact.
    fn cause(&self) -> Option<Cause> {
        match self.kind {
            Kind::Cut | Kind::Dead => Some(Cause::Silent),
            Kind::LinkDown if !matches!(self.scope, Scope::Port((_, 1..))) => Some(Cause::Silent),
            Kind::Killed => Some(Cause::NotListening),
            Kind::WrongKey => Some(Cause::WrongKey),
            Kind::Left => Some(Cause::Left),
            Kind::Frozen => Some(Cause::Stalled),
            _ => None,
        }
    }
}

fn overlap(a: &Range<f64>, b: &Range<f64>) -> f64 {
    (a.end.min(b.end) - a.start.max(b.start)).max(0.0)
}

fn seconds(seconds: f64) -> Option<pbjson_types::Duration> {
    Some(Duration::from_secs_f64(seconds).into())
}

/// How many of `count` trials come out, in time that grows only with that number.
fn binomial(rng: &mut Rng, count: f64, chance: f64) -> f64 {
    let mut gap = || ((1.0 - rng.f64()).ln() / (1.0 - chance).ln()).floor() + 1.0;
    let (mut hits, mut at) = (0.0, if chance > 0.0 { gap() } else { f64::INFINITY });
    while at <= count {
        (hits, at) = (hits + 1.0, at + gap());
    }
    hits
}

impl Fleet {
    /// With `are_joined`, the rails reach each other.
    pub(crate) fn new(nodes: usize, rails: usize, are_joined: bool, seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let turns = |node| {
            let mut times = Vec::new();
            for _ in 0..FAN_OUT.min(nodes - 1) {
                let mut start = -30.0 * rng.f64();
                times.push(start..0.0);
                while start > -WINDOW {
                    let end = start;
                    start -= 15.0 + 30.0 * rng.f64();
                    times.push(start..end);
                }
            }
            times.sort_by(|a, b| b.end.total_cmp(&a.end));
            let mut peers = Vec::new();
            while peers.len() < times.len().min(nodes - 1) {
                let peer = rng.usize(..nodes);
                peers.extend((peer != node && !peers.contains(&peer)).then_some(peer));
            }
            let shifts = if are_joined { rails } else { 1 };
            let turn = |(time, &peer)| Turn { peer, time, shift: rng.usize(..shifts) };
            times.into_iter().zip(peers.iter().cycle()).map(turn).collect()
        };
        Self {
            rails,
            turns: (0..nodes).map(turns).collect(),
            noise: 0.0002,
            faults: Vec::new(),
            rng,
        }
    }

    /// The nodes of a small fleet have all met, and list each other by IP address.
    fn is_small(&self) -> bool {
        self.turns.len() <= 128
    }

    /// Adds a fault that began `age` seconds ago.
    pub(crate) fn with(mut self, kind: Kind, scope: Scope, age: f64) -> Self {
        self.faults.push(Fault { kind, scope, time: -age..0.0 });
        self
    }

    pub(crate) fn gather(&mut self) -> Gathered {
        let mut gathered = Gathered::default();
        for node in 0..self.turns.len() {
            let address = format!("n{node}-mgmt");
            let is_away = |it: &Fault| {
                let is_fatal =
                    matches!(it.kind, Kind::Dead | Kind::Killed | Kind::Left | Kind::Frozen);
                is_fatal && it.is_on() && it.scope == Scope::Node(node)
            };
            if self.faults.iter().any(is_away) {
                gathered.silent.push(address);
            } else {
                gathered.nodes.push(self.results(node));
                gathered.addresses.push(address);
            }
        }
        gathered
    }

    fn results(&mut self, node: usize) -> Results {
        let own = |kinds: &[Kind]| {
            let mut own = self.faults.iter().filter(|it| it.scope == Scope::Node(node));
            own.find(|it| kinds.contains(&it.kind))
        };
        let uptime = own(&[Kind::Dead, Kind::Killed, Kind::Left]).map_or(1e4, |it| -it.time.end);
        let stall =
            own(&[Kind::Starved, Kind::Frozen]).map(|it| overlap(&it.time, &(-WINDOW..0.0)));
        let mut results = Results {
            node: format!("n{node}"),
            window: seconds(WINDOW),
            uptime: seconds(uptime),
            stall_time: seconds(stall.unwrap_or(0.0)),
            listed_peer_count: self.turns.len() as u32 - 1,
            rails: (0..self.rails).map(|rail| self.rail((node, rail))).collect(),
            ..Results::default()
        };
        let is_small = self.is_small();
        let address = |node: usize| {
            if is_small { format!("10.0.0.{node}:7461") } else { format!("n{node}:7461") }
        };
        let (mut paths, mut tried) = (BTreeMap::new(), Vec::new());
        for turn in 0..self.turns[node].len() {
            let Turn { peer, ref time, shift } = self.turns[node][turn];
            let time = time.start.max(-WINDOW).max(-uptime)..time.end;
            if time.is_empty() {
                continue;
            }
            if !tried.contains(&peer) {
                tried.push(peer);
                let report = self.report(node, peer, &time);
                results
                    .unreachable_peers
                    .extend(report.map(|it| UnreachablePeer { address: address(peer), ..it }));
            }
            for rail in 0..self.rails {
                let (a, b) = ((node, rail), (peer, (rail + shift) % self.rails));
                let Some(path) = self.path(a, b, time.clone()) else { continue };
                results.names_by_address.insert(address(peer), path.peer.clone());
                paths.entry((a, b)).and_modify(|later| add(later, &path)).or_insert(path);
            }
        }
        results.names_by_address.insert(address(node), results.node.clone());
        Results { paths: paths.into_values().collect(), ..results }
    }

    fn rail(&self, port: Port) -> ProbeRail {
        let is_own = |it: &&Fault| [Scope::Port(port), Scope::Rail(port.1)].contains(&it.scope);
        let link_down =
            self.faults.iter().filter(is_own).any(|it| it.kind == Kind::LinkDown && it.is_on());
        let hides_sa = |it: &Fault| {
            it.kind == Kind::DeadSa || (it.kind == Kind::Blackhole && it.scope == Scope::Port(port))
        };
        ProbeRail {
            name: format!("mlx5_{}:1", port.1),
            kind: RouteKind::Verbs.into(),
            problem: if link_down { "it is down".into() } else { String::new() },
            problem_time: link_down.then(Default::default),
            link_down,
            mtu: 4096,
            sa_answers: Some(!self.faults.iter().any(hides_sa)),
            ..ProbeRail::default()
        }
    }

    /// Streams take the first rail.
    fn report(&self, node: usize, peer: usize, turn: &Range<f64>) -> Option<UnreachablePeer> {
        let found = |fault: &&Fault| {
            let delay = if fault.cause() == Some(Cause::Silent) { SILENCE_FOUND } else { 1.0 };
            let is_own = fault.scope == Scope::Node(node)
                && !matches!(fault.kind, Kind::Cut | Kind::WrongKey);
            fault.scope.holds((node, 0), (peer, 0))
                && !is_own
                && overlap(&fault.time, turn) > delay
                && fault.time.end + 2.0 >= turn.end
        };
        let causes = self.faults.iter().filter(found).filter_map(|it| Some((it.cause()?, it)));
        let (cause, fault) = causes.min_by_key(|(cause, _)| *cause != Cause::Silent)?;
        let had_session = turn.start < fault.time.start;
        Some(UnreachablePeer {
            name: if had_session || self.is_small() { format!("n{peer}") } else { String::new() },
            problem: format!("{cause:?}"),
            // Most of the peers that were not probing it when it left had no session.
            cause: if cause == Cause::Left && !had_session && node.is_multiple_of(2) {
                Cause::Silent
            } else {
                cause
            }
            .into(),
            current: turn.end == 0.0,
            ..UnreachablePeer::default()
        })
    }

    fn path(&mut self, a: Port, b: Port, mut time: Range<f64>) -> Option<ProbePath> {
        let rng = &mut self.rng;
        let faults = self.faults.iter().filter(|it| it.scope.holds(a, b));
        let mut current = time.end == 0.0;
        // Without a session there are no probes, and none counts while its peer is known to be away.
        for fault in faults.clone().filter(|it| it.cause().is_some()) {
            if fault.time.contains(&time.start) {
                time.start = fault.time.end;
            } else if matches!(fault.kind, Kind::Left | Kind::Frozen | Kind::WrongKey)
                && fault.is_on()
            {
                (time.end, current) = (time.end.min(fault.time.start), false);
            }
        }
        let (mut dead, mut silence, mut lost, mut large_dropped) = (0.0_f64, 0.0_f64, 0.0, 0.0);
        let (mut unexplained, mut explained) = (0.0_f64, 0.0_f64);
        let (mut passing_size, mut slow_share, mut delay) = (0, 0.0, 0.0);
        let (mut host_answers, mut host_answers_on_rail) = (true, true);
        for fault in faults {
            let (length, is_on) = (overlap(&fault.time, &time), fault.is_on() && current);
            match fault.kind {
                Kind::Loss(rate) => lost += binomial(rng, length * PROBES_PER_SECOND, rate),
                Kind::Slow => {
                    slow_share = length / (time.end - time.start);
                    delay += if is_on && length > 1.6 { 0.05 } else { 0.0 };
                }
                // weftd times no answer during a stall, but it may not notice every stall.
                Kind::Starved if is_on => (slow_share, delay) = (0.5, 0.1 * rng.f64()),
                Kind::DropsLarge => {
                    large_dropped = length;
                    let is_found = length > MTU_FOUND + rng.f64() && fault.time.end >= time.end;
                    passing_size = if is_found { PASSING_SIZE } else { 0 };
                }
                Kind::WrongKey | Kind::Left | Kind::Frozen | Kind::Starved => {}
                kind => {
                    dead = dead.max(length);
                    // The latest probes are still in flight, and an answer reports on those just before it.
                    let reported =
                        if fault.time.end < time.end { length.min(TIMEOUT) } else { 0.0 };
                    let timed_out = overlap(&fault.time, &(time.start..time.end.min(-TIMEOUT)));
                    unexplained = unexplained.max(timed_out.min(length - reported));
                    explained = explained.max(reported);
                    silence = silence.max(if is_on { length } else { 0.0 });
                    host_answers &= fault.cause().is_none();
                    host_answers_on_rail &= kind == Kind::Firewall;
                }
            }
        }
        let probes = |seconds: f64| (seconds.max(0.0) * PROBES_PER_SECOND).floor();
        let sent = probes(time.end - time.start - dead);
        let lost = (lost + binomial(rng, sent, self.noise)).min(sent);
        let (unexplained, explained) = (probes(unexplained), lost + probes(explained));
        let (outbound, answered) = (binomial(rng, explained, 0.5), sent - lost);
        let large = ((sent - probes(large_dropped)) / 8.0).max(0.0).floor();
        let (large_lost, usual) =
            ((probes(large_dropped - TIMEOUT) / 8.0).floor(), 20e-6 + 200e-6 * rng.f64());
        let large_lost_by_chance = binomial(rng, large, (lost / sent.max(1.0)).min(0.99));
        (sent + unexplained + explained > 0.0).then(|| ProbePath {
            rail: format!("mlx5_{}:1", a.1),
            peer: format!("n{}", b.0),
            peer_rail: format!("mlx5_{}:1", b.1),
            answered_count: answered as u64,
            lost_outbound_count: outbound as u64,
            lost_returning_count: (explained - outbound) as u64,
            lost_unexplained_count: unexplained as u64,
            mean_round_trip: seconds(2.0 * usual + 0.05 * slow_share),
            recent_round_trip: seconds(usual + delay).filter(|_| answered >= 8.0),
            full_size: 4096,
            full_size_answered_count: (large - large_lost_by_chance) as u64,
            full_size_lost_count: (large_lost + large_lost_by_chance + unexplained / 8.0) as u64,
            passing_size,
            current,
            unanswered_count: probes(silence) as u32,
            host_answers: host_answers && silence > 1.0,
            host_answers_on_rail: host_answers_on_rail && silence > 1.0,
            ..ProbePath::default()
        })
    }
}

/// Adds the counts of an earlier turn.
fn add(later: &mut ProbePath, earlier: &ProbePath) {
    let total = |it: &ProbePath| {
        weft_client::time::own_duration(it.mean_round_trip).as_secs_f64() * it.answered_count as f64
    };
    let answered = later.answered_count + earlier.answered_count;
    later.mean_round_trip = seconds((total(later) + total(earlier)) / answered.max(1) as f64);
    later.answered_count = answered;
    later.lost_outbound_count += earlier.lost_outbound_count;
    later.lost_returning_count += earlier.lost_returning_count;
    later.lost_unexplained_count += earlier.lost_unexplained_count;
    later.full_size_answered_count += earlier.full_size_answered_count;
    later.full_size_lost_count += earlier.full_size_lost_count;
}
