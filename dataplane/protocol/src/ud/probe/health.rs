//! Collects the evidence on this node's rails: how each fares with its peers, and how the peers
//! say that theirs do. Nodes exchange those standings at each contact, over the stream.
//!
//! In a large cluster, a few nodes behind one bad switch would seldom hear of each other. So a node
//! with a failing rail also calls the *arbiters*, the first nodes of the list, which hear from them all.
//!
//! The arbiters are the first two that answer and have a rail of that name, so every node needs the
//! same list. A rail is at fault only if they report no other failing node.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    MeshConfig, PathEvidence, PeerStanding, RailEvidence, Standing, Target,
    evidence::is_lossy,
    pairing::{Pairing, Presumption},
    path::ProbePath,
    schedule::Schedule,
    turn::Turn,
    window::Window,
};

/// Several times the peers that a node meets in a window, at the largest fan-out.
///
/// Limit (The mesh): Peers whose reports are kept.
/// Past it: Further reports are dropped.
const MAX_REPORTS: usize = 1024;
/// A report outlives a short window by this much, since a peer is contacted only every few seconds.
const MIN_REPORT_LIFETIME: Duration = Duration::from_secs(15);
/// This many peers must have a working rail of the same name, before one without a path is suspect.
const MIN_WORKING_NAMESAKES: usize = 2;
/// A rail is failing from one lost probe in this many, spread over most of its peers.
const FAILING_ONE_IN: u32 = 50;
/// The arbiters are the first `ARBITERS` usable nodes among the first `CANDIDATES`.
const ARBITERS: usize = 2;
const CANDIDATES: usize = 8;
/// They are called once a rail has failed for this many rounds, when the peers' reports are fresh.
const ROUNDS_BEFORE_ARBITERS: u32 = 20;
/// They are spared a fault of one path in this many, which the peers' reports show by themselves.
const WIDESPREAD_ONE_IN: u32 = 50;

/// The standing of each rail that a node probes from, by its label.
pub(in crate::ud) type Standings = Vec<(u32, Standing)>;

/// How one rail fares with one peer. Of several paths, the last variant prevails.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum State {
    Unreached,
    Sound,
    Lossy,
}

/// What a peer said at its last contact.
struct PeerReport {
    time: Instant,
    standings: Standings,
}

impl PeerReport {
    fn of(&self, rail: u32) -> Option<Standing> {
        self.standings.iter().find(|(label, _)| *label == rail).map(|&(_, standing)| standing)
    }
}

/// The prober's state, as a review needs it.
pub(super) struct Observations<'a> {
    pub config: &'a MeshConfig,
    /// The labels of the usable rails.
    pub rails: Vec<u32>,
    /// The current turns with peers that can be contacted.
    pub turns: Vec<&'a Turn>,
    pub window: &'a Window,
    /// The peers that cannot. They are dead or cut off as a whole, which says nothing of one rail.
    pub unreachable: BTreeSet<&'a str>,
    pub schedule: &'a Schedule,
}

#[derive(Default)]
pub(super) struct Health {
    /// For each usable rail, by peer.
    states: BTreeMap<u32, BTreeMap<Arc<str>, State>>,
    reports: BTreeMap<Arc<str>, PeerReport>,
    /// The rails that are failing, and since when.
    failing: BTreeMap<u32, Instant>,
    /// The arbiters that must be given turns.
    pub wanted: Vec<Target>,
}

impl Health {
    /// Whether a verdict depends on fresh reports.
    pub(super) fn needs_reports(&self) -> bool {
        !self.failing.is_empty()
    }

    /// What `asker` is told. Its own paths are left out, since it wants to know of the others.
    pub(super) fn standings(&self, asker: &str) -> Standings {
        let standing = |rail: u32, states: &BTreeMap<Arc<str>, State>| {
            let others = || states.iter().filter(|(peer, _)| &***peer != asker);
            let count = |wanted| others().filter(|(_, state)| **state == wanted).count() as u32;
            let [sound, lossy, unreached] =
                [State::Sound, State::Lossy, State::Unreached].map(count);
            Standing { sound, lossy, unreached, is_failing: self.failing.contains_key(&rail) }
        };
        self.states.iter().map(|(&rail, states)| (rail, standing(rail, states))).collect()
    }

    /// The peer counted its standings after `time`.
    pub(super) fn handle_report(&mut self, time: Instant, peer: Arc<str>, standings: Standings) {
        if self.reports.len() < MAX_REPORTS || self.reports.contains_key(&peer) {
            self.reports.insert(peer, PeerReport { time, standings });
        }
    }

    pub(super) fn review(&mut self, now: Instant, seen: &Observations<'_>, pairing: &mut Pairing) {
        let lifetime = seen.config.window.max(MIN_REPORT_LIFETIME);
        self.reports.retain(|_, report| now < report.time + lifetime);
        self.states = states(seen);
        self.add_failing_peers(seen);
        self.presume(now, seen, pairing);
        let failing = seen.rails.iter().filter(|&&rail| is_failing(seen, rail));
        self.failing =
            failing.map(|rail| (*rail, *self.failing.get(rail).unwrap_or(&now))).collect();
        self.wanted = self.wanted_arbiters(now, seen);
    }

    pub(super) fn evidence(&self, seen: &Observations<'_>, rail: u32) -> RailEvidence {
        let said = |report: &PeerReport, rail| {
            Some(PeerStanding { time: report.time, standing: report.of(rail)? })
        };
        let paths = counted_paths(seen, rail).map(|(peer, path)| PathEvidence {
            peer: peer.clone(),
            results: path.results,
            is_silent: path.is_silent(),
            full_size: path.sizes.full,
            passing_size: path.passing_size(),
            standing: self.reports.get(peer).and_then(|it| said(it, path.remote.label)),
        });
        RailEvidence {
            paths: paths.collect(),
            namesakes: self.reports.values().filter_map(|it| said(it, rail)).collect(),
            arbiters: self.arbiters(seen, rail).map(|(_, report)| said(report?, rail)).collect(),
        }
    }

    /// Passes over the nodes that cannot be contacted, or are known to have no rail of this name.
    fn arbiters<'a>(
        &'a self,
        seen: &'a Observations<'_>,
        rail: u32,
    ) -> impl Iterator<Item = (&'a Target, Option<&'a PeerReport>)> {
        let candidates = seen.schedule.members.iter().take(CANDIDATES);
        let usable = candidates.filter(|(target, member)| {
            !member.is_self && !member.has_other_version && !seen.window.has_problem(target)
        });
        let reports = usable.map(|(target, member)| {
            (target, member.name.as_ref().and_then(|it| self.reports.get(it)))
        });
        reports
            .filter(move |(_, report)| report.is_none_or(|it| it.of(rail).is_some()))
            .take(ARBITERS)
    }

    fn wanted_arbiters(&self, now: Instant, seen: &Observations<'_>) -> Vec<Target> {
        let wait = seen.config.interval * ROUNDS_BEFORE_ARBITERS;
        let is_confined = |rail: u32| {
            let standings = || self.reports.values().filter_map(|it| it.of(rail));
            // Two reports of loss may be the arbiters' own.
            let witnesses = standings().filter(|it| it.lossy > 0).count();
            let sum = standings().fold(Standing::default(), |sum, it| sum + it);
            witnesses <= ARBITERS || sum.lossy * WIDESPREAD_ONE_IN < sum.sound
        };
        let due =
            self.failing.iter().filter(|&(&rail, &since)| since + wait <= now && is_confined(rail));
        due.flat_map(|(&rail, _)| self.arbiters(seen, rail)).map(|(it, _)| it.clone()).collect()
    }

    /// A peer whose rail failed before the two met has lost no probe that counts, so its own word is
    /// taken. Counts never outweigh an answer, or nodes would go on repeating each other's reports.
    fn add_failing_peers(&mut self, seen: &Observations<'_>) {
        let reports = self.reports.iter().filter(|(peer, _)| !seen.unreachable.contains(&***peer));
        for (peer, report) in reports {
            for (rail, standing) in &report.standings {
                let Some(peers) = self.states.get_mut(rail) else { continue };
                let is_sound = peers.get(peer) == Some(&State::Sound);
                if standing.is_failing || (standing.lossy > standing.sound && !is_sound) {
                    peers.insert(peer.clone(), State::Lossy);
                }
            }
        }
    }

    /// Decides which of the rails that have never been answered ought to have been.
    fn presume(&self, now: Instant, seen: &Observations<'_>, pairing: &mut Pairing) {
        let working = seen.rails.iter().filter(|&&rail| pairing.has_worked(rail)).count();
        let is_overdue = |since: Instant| since + seen.config.timeout <= now;
        let has_searched = pairing.reaches.values().any(|reach| is_overdue(reach.since));
        pairing.is_isolated = working == 0 && has_searched && seen.schedule.has_tried_enough();
        let none_has_worked = pairing.reaches.values().all(|reach| reach.rails.is_empty());
        for (&rail, reach) in &mut pairing.reaches {
            reach.presumption = if !reach.rails.is_empty() || !is_overdue(reach.since) {
                Presumption::Nothing
            } else if pairing.is_isolated && none_has_worked {
                Presumption::Any
            } else if self.works_elsewhere(seen, rail, working) {
                Presumption::Namesake
            } else {
                Presumption::Nothing
            };
        }
    }

    /// Whether most nodes like this one have a rail of this name that works, and more working rails
    /// in all. A node with a port that this one lacks is of another kind, and may name its ports
    /// otherwise.
    fn works_elsewhere(&self, seen: &Observations<'_>, rail: u32, working: usize) -> bool {
        let (mut alike, mut better, mut sum) = (0, 0, Standing::default());
        for report in self.reports.values() {
            let rails = || report.standings.iter();
            let is_alike = rails().all(|(label, _)| seen.rails.contains(label));
            let has_begun = rails().any(|(_, standing)| *standing != Standing::default());
            let Some(namesake) = report.of(rail).filter(|_| is_alike && has_begun) else {
                continue;
            };
            let has_more = rails().filter(|(_, standing)| standing.sound > 0).count() > working;
            (alike, sum) = (alike + 1, sum + namesake);
            better += usize::from(namesake.sound > 0 && has_more);
        }
        // Where there are several fabrics, this rail may have yet to meet a peer on its own.
        let would_have_met_one = sum.is_whole() || seen.schedule.has_tried_enough();
        better >= MIN_WORKING_NAMESAKES && 2 * better > alike && would_have_met_one
    }
}

fn is_failing(seen: &Observations<'_>, rail: u32) -> bool {
    let paths = || counted_paths(seen, rail).map(|(_, path)| path);
    let (lost, results) = paths()
        .fold((0, 0), |(lost, all), it| (lost + it.results.lost(), all + it.results.count()));
    let has_loss = lost * FAILING_ONE_IN >= results;
    let is_bad = |it: &&ProbePath| {
        it.is_silent() || it.has_black_hole() || (has_loss && it.results.lost() > 0)
    };
    2 * paths().filter(is_bad).count() > paths().count()
}

fn counted_paths<'a>(
    seen: &'a Observations<'_>,
    rail: u32,
) -> impl Iterator<Item = (&'a Arc<str>, &'a ProbePath)> {
    let all = paths(seen).map(|(_, peer, path)| (peer, path));
    all.filter(move |(_, path)| path.local.label() == rail && path.is_counted())
}

fn paths<'a>(
    seen: &'a Observations<'_>,
) -> impl Iterator<Item = (&'a Turn, &'a Arc<str>, &'a ProbePath)> {
    let turns = seen.turns.iter().filter_map(|&turn| Some((turn, turn.peer()?)));
    turns.flat_map(|(turn, peer)| turn.paths.iter().map(move |path| (turn, peer, path)))
}

fn states(seen: &Observations<'_>) -> BTreeMap<u32, BTreeMap<Arc<str>, State>> {
    let mut states: BTreeMap<_, _> = seen.rails.iter().map(|&it| (it, BTreeMap::new())).collect();
    let mut note = |peer: &Arc<str>, rail: u32, peer_rail: u32, state: State| {
        // A loss also counts under the name of the peer's rail. Rails of one name usually share
        // switches, and the node that asks wants to know of those like its own.
        for label in [rail].into_iter().chain((state == State::Lossy).then_some(peer_rail)) {
            if let Some(peers) = states.get_mut(&label) {
                let worst = peers.entry(peer.clone()).or_insert(state);
                *worst = state.max(*worst);
            }
        }
    };
    for path in seen.window.paths().iter().filter(|it| !seen.unreachable.contains(&*it.peer)) {
        let (lost, answered) = (path.tally.lost(), path.tally.answered);
        if is_lossy(lost, lost + answered) || path.passing_size.is_some() {
            note(&path.peer, path.rail, path.peer_rail, State::Lossy);
        } else if answered > 0 {
            note(&path.peer, path.rail, path.peer_rail, State::Sound);
        }
    }
    for (turn, peer, path) in paths(seen) {
        let state = match path.is_answered() {
            _ if path.is_silent() || path.results.is_lossy() => State::Lossy,
            true => State::Sound,
            false if turn.peer_has_rail(path.local.label()) => State::Unreached,
            false => continue,
        };
        note(peer, path.local.label(), path.remote.label, state);
    }
    states
}
