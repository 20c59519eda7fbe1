//! Sends a round of probes at each interval, and collects the results.

mod contacts;
mod reporting;

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    time::{Duration, Instant},
};

use fastrand::Rng;

use super::{
    Answer, MeshConfig, ProbeTransport, RailName, Tally, Target,
    health::{Health, Observations},
    pairing::Pairing,
    path::ProbePath,
    problem::Departures,
    schedule::Schedule,
    stalls::{self, Stalls},
    turn::Turn,
    window::{PathKey, Window},
};
use crate::ud::rail::{MAX_RAILS, Rail, RailId, RailPair};

/// The rails' health is reviewed once in this many rounds: each second, at the default interval.
const ROUNDS_PER_REVIEW: u8 = 5;

#[derive(Clone, Copy, Default)]
struct Totals {
    sent: u64,
    tally: Tally,
    heard: u64,
    last_heard: Option<Instant>,
    last_answered: Option<Instant>,
}

pub(in crate::ud) struct Prober {
    /// Its `targets` are moved to `schedule`.
    config: MeshConfig,
    schedule: Schedule,
    turns: Vec<Turn>,
    window: Window,
    pairing: Pairing,
    health: Health,
    stalls: Stalls,
    departures: Departures,
    /// The names of peers' rails, by label.
    rail_names: BTreeMap<u32, RailName>,
    rounds_since_review: u8,
    /// By rail label, so that a port keeps its totals if it goes and comes back.
    totals: BTreeMap<u32, Totals>,
    started: Instant,
    next_round: Instant,
    rng: Rng,
}

impl Prober {
    pub(in crate::ud) fn new(now: Instant, config: MeshConfig, seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        // A random phase keeps nodes that start together from probing together.
        let next_round = now + config.interval.mul_f64(rng.f64());
        let (schedule, turns, window, pairing, health, totals) = Default::default();
        let mut prober = Self {
            config: MeshConfig::new(Vec::new()),
            schedule,
            turns,
            window,
            pairing,
            health,
            stalls: Stalls::default(),
            departures: Departures::default(),
            rail_names: BTreeMap::new(),
            rounds_since_review: 0,
            totals,
            started: now,
            next_round,
            rng,
        };
        prober.configure(now, config);
        prober
    }

    /// A node that is no longer listed is forgotten at once, so that it is not blamed for leaving.
    pub(in crate::ud) fn configure(&mut self, now: Instant, mut config: MeshConfig) {
        if self.schedule.set(mem::take(&mut config.targets), &mut self.rng) {
            let members = &self.schedule.members;
            let names: BTreeSet<&str> =
                members.values().filter_map(|it| it.name.as_deref()).collect();
            self.turns.retain(|turn| members.contains_key(&turn.target));
            self.window.retain(|target| members.contains_key(target), |name| names.contains(name));
        }
        self.next_round = self.next_round.min(now + config.interval);
        if config != self.config {
            self.turns.iter_mut().for_each(|turn| turn.ends = turn.ends.min(now));
            self.config = config;
        }
    }

    pub(in crate::ud) fn poll_timeout(&self) -> Instant {
        self.next_round
    }

    /// Sends one probe on every path. Missed rounds are skipped.
    pub(in crate::ud) fn handle_timeout(
        &mut self,
        now: Instant,
        transport: &mut impl ProbeTransport,
    ) {
        if now < self.next_round {
            return;
        }
        let pause = self.stalls.handle_round(now, self.next_round, self.stall_limit());
        let next = self.next_round + self.config.interval;
        self.next_round = if next > now { next } else { now + self.config.interval };
        self.window.advance(now, self.config.window, pause);
        self.rotate(now, transport);
        for index in 0..self.turns.len() {
            self.advance(now, index, transport);
            self.record_results(now, index);
        }
        let is_self =
            |turn: &Turn| self.schedule.members.get(&turn.target).is_none_or(|it| it.is_self);
        let is_over =
            |turn: &Turn| turn.ends <= now && turn.paths.iter().all(ProbePath::is_settled);
        self.turns.retain(|turn| !is_self(turn) && !is_over(turn));
        self.rounds_since_review = (self.rounds_since_review + 1) % ROUNDS_PER_REVIEW;
        if self.rounds_since_review == 0 && !self.is_stalled(now) {
            self.review(now, transport);
        }
    }

    /// Whether this node has lately been kept from running for so long that probes may be late.
    pub(in crate::ud) fn is_stalled(&self, now: Instant) -> bool {
        self.stalls.is_stalled(now, self.next_round, self.stall_limit())
    }

    /// Returns the label of `rail` and the round trip, if the answer was awaited and is timed.
    pub(in crate::ud) fn handle_answer(
        &mut self,
        now: Instant,
        peer: &str,
        rail: RailId,
        mut answer: Answer,
    ) -> Option<(u32, Duration)> {
        // A peer that sends no probes has no rounds by which to notice its stalls.
        answer.is_stalled |= answer.delay >= self.stall_limit();
        let is_stalled = self.is_stalled(now);
        let turn = self.turns.iter_mut().find(|it| it.peer().is_some_and(|own| **own == *peer))?;
        let member = self.schedule.members.get_mut(&turn.target)?;
        let (label, answered) =
            turn.handle_answer(now, (rail, answer), is_stalled, member, &mut self.pairing)?;
        let totals = self.totals(label);
        totals.sent += u64::from(answered.is_trial);
        totals.last_answered = Some(now);
        Some((label, answered.round_trip?))
    }

    pub(in crate::ud) fn handle_sent(
        &mut self,
        now: Instant,
        peer: &str,
        rail: RailId,
        token: u32,
    ) {
        let turn = self.turns.iter_mut().find(|it| it.peer().is_some_and(|own| **own == *peer));
        let paths = turn.into_iter().flat_map(|turn| &mut turn.paths);
        paths.filter(|path| path.local.id == rail).for_each(|path| path.handle_sent(now, token));
    }

    /// Another node's probe has come in on `rail`.
    pub(in crate::ud) fn handle_probe(&mut self, now: Instant, rail: &Rail) {
        let totals = self.totals(rail.label());
        (totals.heard, totals.last_heard) = (totals.heard + 1, Some(now));
    }

    /// Starts turns for further peers, up to the fan-out. Turns have random lengths, so that they
    /// end one by one. An arbiter does not wait for that.
    fn rotate(&mut self, now: Instant, transport: &impl ProbeTransport) {
        for target in mem::take(&mut self.health.wanted) {
            if !self.turns.iter().any(|turn| now < turn.ends && turn.target == target) {
                self.begin_turn(now, target, false);
            }
        }
        for _ in self.turns.iter().filter(|turn| now < turn.ends).count()..self.config.fan_out {
            let is_busy = |target: &Target| {
                self.turns.iter().any(|turn| now < turn.ends && turn.target == *target)
            };
            let recalled = self.recall(now, transport, is_busy);
            let is_recall = recalled.is_some();
            let Some(target) = recalled.or_else(|| self.schedule.next(is_busy)) else { return };
            self.begin_turn(now, target, is_recall);
        }
    }

    fn begin_turn(&mut self, now: Instant, target: Target, is_recall: bool) {
        let index = self.turns.iter().position(|turn| turn.target == target);
        let index = index.unwrap_or_else(|| {
            self.turns.push(Turn::new(now, target));
            self.turns.len() - 1
        });
        let length = self.config.window.mul_f64(0.25 + self.rng.f64() / 2.0);
        self.turns[index].begin(now + length, self.rng.u16(..).into());
        self.turns[index].is_recall = is_recall;
    }

    /// A peer that once answered a rail that none answers now. In a large cluster the next peers in
    /// the schedule are new, and their silence would not count. Recalls take at most half of the turns.
    fn recall(
        &self,
        now: Instant,
        transport: &impl ProbeTransport,
        is_busy: impl Fn(&Target) -> bool,
    ) -> Option<Target> {
        let current = || self.turns.iter().filter(|turn| now < turn.ends);
        if current().filter(|turn| turn.is_recall).count() >= self.config.fan_out / 2 {
            return None;
        }
        let is_answered = |rail: &Rail| {
            current().flat_map(|it| &it.paths).any(|it| it.local.id == rail.id && it.is_answered())
        };
        let rails = transport.rails();
        let silent = rails.iter().filter(|rail| rail.port.is_some() && !is_answered(rail));
        let reaches = silent.filter_map(|rail| self.pairing.reaches.get(&rail.label()));
        let mut peers = reaches.flat_map(|reach| &reach.recent_peers);
        peers.find(|peer| !is_busy(peer) && self.schedule.members.contains_key(peer)).cloned()
    }

    fn review(&mut self, now: Instant, transport: &mut impl ProbeTransport) {
        transport.report_cut_off(self.cut_off_since(now));
        let rails = transport.rails().iter().map(Rail::label).collect();
        let (mut health, mut pairing) = (mem::take(&mut self.health), mem::take(&mut self.pairing));
        health.review(now, &self.observations(now, rails), &mut pairing);
        (self.health, self.pairing) = (health, pairing);
    }

    fn observations(&self, now: Instant, rails: Vec<u32>) -> Observations<'_> {
        let name = |target| self.schedule.members.get(target)?.name.as_deref();
        let unreachable: BTreeSet<_> =
            self.window.problems().filter_map(|(target, _)| name(target)).collect();
        let is_current = |turn: &&Turn| {
            let is_reached = turn.peer().is_some_and(|peer| !unreachable.contains(&**peer));
            now < turn.ends && is_reached && !turn.is_stalled(now)
        };
        let turns = self.turns.iter().filter(is_current).collect();
        let Self { config, window, schedule, .. } = self;
        Observations { config, rails, turns, window, unreachable, schedule }
    }

    fn advance(&mut self, now: Instant, index: usize, transport: &mut impl ProbeTransport) {
        let (is_stalled, limit) = (self.is_stalled(now), self.stall_limit());
        let Some((turn, earlier)) = self.turns[..=index].split_last_mut() else { return };
        let Some(member) = self.schedule.members.get_mut(&turn.target) else { return };
        let (is_current, is_overdue) = (now < turn.ends, turn.is_overdue(now, limit));
        turn.note_stalls(now, self.config.timeout, is_stalled);
        if is_current || is_overdue {
            turn.discover(now, member, transport, is_overdue || self.health.needs_reports());
        }
        // A node that is listed twice is probed once.
        let is_taken = |name| earlier.iter().any(|other| other.peer() == Some(name));
        let peer = member.name.as_ref().filter(|&name| !member.is_self && !is_taken(name));
        turn.update_paths(peer, transport, &mut self.rng);
        if !is_current {
            return;
        }
        turn.pair(now, &self.config, member, &mut self.pairing);
        for path in &mut turn.paths {
            let Some((peer, (token, size))) = peer.zip(path.next_probe(now)) else { continue };
            // A port that has lost its address or its partition loses probes that cannot be sent.
            if path.local.address.affinity(&path.remote.address).is_some() {
                let rails = RailPair { local: path.local.id, remote: path.remote.id };
                transport.send(now, peer, rails, token, size);
            }
            self.totals.entry(path.local.label()).or_default().sent += u64::from(path.is_counted());
            if path.is_counted() {
                self.window.note_condition(now, peer, path);
            }
        }
        if !is_stalled {
            self.note_reachability(now, index, transport);
        }
    }

    fn record_results(&mut self, now: Instant, index: usize) {
        let turn = &mut self.turns[index];
        let Some(peer) = turn.peer().cloned() else { return };
        let lost_before = now.checked_sub(self.config.timeout).filter(|_| !turn.holds_results());
        let stalled_until = turn.stalled_until.max(self.stalls.latest);
        for path in &mut turn.paths {
            let rail = path.local.label();
            while let Some(result) = path.poll_result(lost_before, stalled_until) {
                let key = PathKey { peer: peer.clone(), rail, peer_rail: result.peer_rail };
                self.window.record(key, &result.tally);
                self.totals.entry(rail).or_default().tally.add(&result.tally);
            }
        }
    }

    fn stall_limit(&self) -> Duration {
        stalls::limit(self.config.timeout)
    }

    fn totals(&mut self, label: u32) -> &mut Totals {
        // Bounds the map. It grows this far only if ports keep coming back under new names.
        if self.totals.len() > 4 * MAX_RAILS {
            self.totals.clear();
        }
        self.totals.entry(label).or_default()
    }
}
