//! Recent results, which age out a slice at a time.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

use super::{PathReport, Tally, Target, path::ProbePath, problem::Problem, sizes::Passage};

/// Results age out a slice at a time, so the window is at most a twelfth shorter than configured.
const SLICES: u32 = 12;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct PathKey {
    pub peer: Arc<str>,
    pub rail: u32,
    pub peer_rail: u32,
}

struct Slice {
    start: Instant,
    paths: BTreeMap<PathKey, Tally>,
    stall_time: Duration,
}

/// What a path was like when it was last probed.
#[derive(Clone, Copy, Default)]
struct Condition {
    round_trip: Option<Duration>,
    full_size: u16,
    passing_size: Option<u16>,
}

#[derive(Default)]
pub(super) struct Window {
    slices: VecDeque<Slice>,
    conditions: BTreeMap<PathKey, (Condition, Instant)>,
    /// Why a peer could not be probed, and when that was last seen.
    problems: BTreeMap<Target, (Problem, Instant)>,
}

impl Window {
    /// Call it before recording.
    pub(super) fn advance(&mut self, now: Instant, length: Duration, pause: Duration) {
        self.slices.retain(|slice| now < slice.start + length);
        self.problems.retain(|_, (_, time)| now < *time + length);
        if self.slices.back().is_none_or(|slice| slice.start + length / SLICES <= now) {
            let (paths, stall_time) = Default::default();
            self.slices.push_back(Slice { start: now, paths, stall_time });
            // A path's last results come after its last probe.
            self.conditions.retain(|_, (_, time)| now < *time + 2 * length);
        }
        self.slices.back_mut().into_iter().for_each(|slice| slice.stall_time += pause);
    }

    pub(super) fn stall_time(&self) -> Duration {
        self.slices.iter().map(|slice| slice.stall_time).sum()
    }

    /// What a new turn has yet to find out stays as the last one left it.
    pub(super) fn note_condition(&mut self, now: Instant, peer: &Arc<str>, path: &ProbePath) {
        let (rail, peer_rail) = (path.local.label(), path.remote.label);
        let entry = self.conditions.entry(PathKey { peer: peer.clone(), rail, peer_rail });
        let (condition, time) = entry.or_insert((Condition::default(), now));
        (*time, condition.full_size) = (now, path.sizes.full);
        condition.round_trip = path.recent_round_trip().or(condition.round_trip);
        condition.passing_size = match path.sizes.passage {
            _ if path.is_silent() => None,
            Passage::Unknown => condition.passing_size.filter(|&size| size < path.sizes.full),
            Passage::Full => None,
            Passage::UpTo(size) => Some(size),
        };
    }

    pub(super) fn record(&mut self, path: PathKey, tally: &Tally) {
        if let Some(slice) = self.slices.back_mut() {
            slice.paths.entry(path).or_default().add(tally);
        }
    }

    pub(super) fn set_problem(&mut self, now: Instant, target: &Target, problem: Problem) {
        self.problems.insert(target.clone(), (problem, now));
    }

    pub(super) fn clear_problem(&mut self, target: &Target) {
        self.problems.remove(target);
    }

    /// Drops the results of peers that are no longer listed.
    pub(super) fn retain(
        &mut self,
        is_listed: impl Fn(&Target) -> bool,
        has_name: impl Fn(&str) -> bool,
    ) {
        self.problems.retain(|target, _| is_listed(target));
        self.slices.iter_mut().for_each(|slice| slice.paths.retain(|key, _| has_name(&key.peer)));
    }

    pub(super) fn has_problem(&self, target: &Target) -> bool {
        self.problems.contains_key(target)
    }

    pub(super) fn problems(&self) -> impl Iterator<Item = (&Target, &Problem)> {
        self.problems.iter().map(|(target, (problem, _))| (target, problem))
    }

    pub(super) fn paths(&self) -> Vec<PathReport> {
        let mut sums = BTreeMap::<&PathKey, Tally>::new();
        for (key, tally) in self.slices.iter().flat_map(|slice| &slice.paths) {
            sums.entry(key).or_default().add(tally);
        }
        let report = |(key, tally): (&PathKey, Tally)| {
            let PathKey { peer, rail, peer_rail } = key.clone();
            let Condition { round_trip: recent_round_trip, full_size, passing_size } =
                self.conditions.get(key).map(|&(condition, _)| condition).unwrap_or_default();
            PathReport {
                rail,
                peer,
                peer_rail,
                tally,
                recent_round_trip,
                full_size,
                passing_size,
                probing: None,
            }
        };
        sums.into_iter().map(report).collect()
    }
}
