//! Recent results, which age out a slice at a time.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

use super::{PathReport, Tally, Target};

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
}

#[derive(Default)]
pub(super) struct Window {
    slices: VecDeque<Slice>,
    /// Why a peer could not be probed, and when that was last seen.
    problems: BTreeMap<Target, (String, Instant)>,
}

impl Window {
    /// Call it before recording.
    pub(super) fn advance(&mut self, now: Instant, length: Duration) {
        self.slices.retain(|slice| now < slice.start + length);
        self.problems.retain(|_, (_, time)| now < *time + length);
        if self.slices.back().is_none_or(|slice| slice.start + length / SLICES <= now) {
            self.slices.push_back(Slice { start: now, paths: BTreeMap::new() });
        }
    }

    pub(super) fn record(&mut self, path: PathKey, tally: &Tally) {
        if let Some(slice) = self.slices.back_mut() {
            slice.paths.entry(path).or_default().add(tally);
        }
    }

    pub(super) fn set_problem(&mut self, now: Instant, target: &Target, problem: String) {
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

    pub(super) fn problems(&self) -> impl Iterator<Item = (&Target, &String)> {
        self.problems.iter().map(|(target, (problem, _))| (target, problem))
    }

    pub(super) fn paths(&self) -> Vec<PathReport> {
        let mut sums = BTreeMap::<&PathKey, Tally>::new();
        for (key, tally) in self.slices.iter().flat_map(|slice| &slice.paths) {
            sums.entry(key).or_default().add(tally);
        }
        let report = |(key, tally): (&PathKey, Tally)| {
            let PathKey { peer, rail, peer_rail } = key.clone();
            PathReport { rail, peer, peer_rail, tally }
        };
        sums.into_iter().map(report).collect()
    }
}
