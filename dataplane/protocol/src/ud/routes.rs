//! Chooses a session's route, and finds out by PINGs which paths work and for what sizes.
//!
//! A session starts on its best path, untested. When that falls silent, every path is probed in
//! rounds. The best path that answers takes over, or else the direct stream. Better paths are still
//! probed.
//!
//! Peers agree on an MTU for each pair of rails, and not for each message, so that a message can
//! change rails on its way.

use std::time::{Duration, Instant};

use super::{
    PathState, PathStatus,
    rail::{MIN_MTU, Rail, RailAddress, RailId, RailPair, RemoteRail},
    shared::Shared,
};
use crate::PortName;

/// Larger packets are used only once a PING of their size has been answered.
const ASSUMED_MTU: u16 = 1024;
/// The sizes to try when the negotiated one fails: InfiniBand's, and Ethernet's less IPv6 and UDP.
const SMALLER_SIZES: [u16; 5] = [4096, 2048, 1452, 1024, 512];
/// A path is a black hole after this many rounds in which only smaller PINGs are answered. Random
/// loss of 5% each way does this about once in a million times.
const BLACK_HOLE_EVIDENCE: u8 = 6;
const MIN_INTERVAL: Duration = Duration::from_millis(25);
/// So a path that works again is back in use within about this time.
const MAX_INTERVAL: Duration = Duration::from_secs(2);
/// Set in the token of a route probe, and not in that of a caller's ping.
pub(super) const PROBE_TOKEN: u32 = 1 << 31;

struct Path {
    route: RailPair,
    /// The smaller of the two rails' MTUs.
    negotiated: u16,
    mtu: u16,
    state: PathState,
    evidence: u8,
}

impl Path {
    fn sizes_to_probe(&self) -> impl Iterator<Item = u16> {
        let least = match self.state {
            PathState::Untested => self.negotiated,
            PathState::Working => self.mtu,
            PathState::Silent => MIN_MTU,
        };
        let between = move |size: &u16| {
            self.state == PathState::Working && (least + 1..self.negotiated).contains(size)
        };
        // The largest goes first, so that its answer also comes first.
        let smallest = (least < self.negotiated).then_some(least);
        let smaller = SMALLER_SIZES.into_iter().filter(between);
        [self.negotiated].into_iter().chain(smaller).chain(smallest)
    }
}

#[derive(Default)]
pub(super) struct Routes {
    remotes: Box<[RemoteRail]>,
    /// One for each local rail that has a partner, the best first.
    paths: Box<[Path]>,
    /// An index into `paths`. Its length stands for the direct stream.
    current: usize,
    next_round: Option<Instant>,
    interval: Duration,
    round: u32,
    /// Answers to rounds up to this one are from before the last silence.
    stale_round: u32,
    /// The last round that counted as evidence, because the network may duplicate an answer.
    counted_round: u32,
    needs_stream: bool,
}

impl Routes {
    pub(super) fn new(
        now: Instant,
        rails: &[Rail],
        preferred: Option<&PortName>,
        remotes: Box<[RemoteRail]>,
    ) -> Self {
        let mut rails: Vec<_> = rails.iter().filter(|rail| !rail.is_for_probes()).collect();
        rails.sort_by_key(|rail| (rail.port.is_none(), rail.port.as_ref() != preferred));
        let path = |rail: &Rail| {
            let remote = rail.partner(&remotes)?;
            let route = RailPair { local: rail.id, remote: remote.id };
            let negotiated = rail.mtu.min(remote.mtu);
            let (mtu, state) = (negotiated.min(ASSUMED_MTU), PathState::Untested);
            Some(Path { route, negotiated, mtu, state, evidence: 0 })
        };
        let paths: Box<[_]> = rails.into_iter().filter_map(path).collect();
        let (needs_stream, next_round) = (paths.is_empty(), Some(now));
        Self { remotes, paths, next_round, interval: MIN_INTERVAL, needs_stream, ..Self::default() }
    }

    pub(super) fn remotes(&self) -> &[RemoteRail] {
        &self.remotes
    }

    pub(super) fn current(&self) -> RailPair {
        self.paths.get(self.current).map_or(RailPair::STREAM, |path| path.route)
    }

    /// `None` on the stream.
    pub(super) fn mtu(&self) -> Option<u16> {
        self.paths.get(self.current).map(|path| path.mtu)
    }

    /// Whether a better path than the current one has failed, or there is none.
    pub(super) fn is_fallback(&self) -> bool {
        self.current > 0 || self.paths.is_empty()
    }

    pub(super) fn needs_stream(&self) -> bool {
        self.needs_stream
    }

    /// A rail for probes has no path here, and pairs with one of the peer's interfaces.
    pub(super) fn over(&self, local: &Rail) -> Option<RailPair> {
        if local.is_for_probes() {
            let remote = local.interface_partner(&self.remotes)?;
            return Some(RailPair { local: local.id, remote: remote.id });
        }
        self.paths.iter().map(|path| path.route).find(|route| route.local == local.id)
    }

    /// The last path, which is UDP's if the two nodes share that.
    pub(super) fn last(&self) -> Option<RailPair> {
        self.paths.last().map(|path| path.route)
    }

    /// 0 on the stream.
    pub(super) fn negotiated_mtu(&self, route: RailPair) -> u16 {
        self.paths.iter().find(|path| path.route == route).map_or(0, |path| path.negotiated)
    }

    pub(super) fn address(&self, remote: RailId) -> Option<RailAddress> {
        self.remotes.iter().find(|rail| rail.id == remote).map(|rail| rail.address)
    }

    pub(super) fn poll_timeout(&self) -> Option<Instant> {
        self.next_round
    }

    /// Data has been acknowledged.
    pub(super) fn handle_progress(&mut self) {
        if let Some(path) = self.paths.get_mut(self.current) {
            (path.state, self.needs_stream) = (PathState::Working, false);
        }
    }

    /// Returns whether the current path was not already known to be silent.
    pub(super) fn handle_silence(&mut self, now: Instant) -> bool {
        if self.paths.get(self.current).is_none_or(|path| path.state == PathState::Silent) {
            return false;
        }
        self.paths.iter_mut().for_each(|path| path.state = PathState::Silent);
        (self.stale_round, self.next_round, self.interval) = (self.round, Some(now), MIN_INTERVAL);
        true
    }

    pub(super) fn handle_stream_open(&mut self) {
        if self.needs_stream {
            self.current = self.paths.len();
        }
    }

    /// Returns the path if this shows it to be a black hole for larger packets.
    pub(super) fn handle_pong(
        &mut self,
        shared: &Shared,
        route: RailPair,
        token: u32,
        size: u16,
    ) -> Option<PathStatus> {
        let index = self.paths.iter().position(|path| path.route == route)?;
        let path = &mut self.paths[index];
        let round = token & !PROBE_TOKEN;
        let fresh = (self.stale_round + 1..=self.round).contains(&round);
        if !fresh || !(MIN_MTU..=path.negotiated).contains(&size) {
            return None;
        }
        if path.state == PathState::Silent || size > path.mtu {
            (path.mtu, path.evidence) = (size, 0);
        }
        path.state = PathState::Working;
        // A worse path waits for the round's end, in case the current one answers too.
        if index <= self.current {
            (self.current, self.needs_stream) = (index, false);
        }
        if size != path.mtu || size == path.negotiated || round <= self.counted_round {
            return None;
        }
        self.counted_round = round;
        path.evidence = path.evidence.saturating_add(1);
        (path.evidence == BLACK_HOLE_EVIDENCE).then(|| self.status(shared, index))?
    }

    /// Ends a round and starts the next, by calling `probe` with each route, token and size.
    pub(super) fn handle_timeout(
        &mut self,
        now: Instant,
        (timeout, stream_is_open): (Duration, bool),
        mut probe: impl FnMut(RailPair, u32, u16),
    ) {
        if self.next_round.take_if(|round| *round <= now).is_none() {
            return;
        }
        let is_silent = |path: &Path| path.state == PathState::Silent;
        if self.round > self.stale_round && self.paths.get(self.current).is_some_and(is_silent) {
            match self.paths.iter().position(|path| !is_silent(path)) {
                Some(best) => (self.current, self.needs_stream) = (best, false),
                None => self.needs_stream = true,
            }
            if stream_is_open {
                self.handle_stream_open();
            }
        }
        self.round += 1;
        let searching = self.paths.get(self.current).is_none_or(is_silent);
        for (index, path) in self.paths.iter().enumerate() {
            let better = searching || index < self.current;
            if (better && is_silent(path)) || (index == self.current && path.mtu < path.negotiated)
            {
                path.sizes_to_probe()
                    .for_each(|size| probe(path.route, PROBE_TOKEN | self.round, size));
                self.next_round = Some(now + self.interval.max(timeout));
            }
        }
        self.interval = (2 * self.interval).min(MAX_INTERVAL);
    }

    pub(super) fn statuses(&self, shared: &Shared) -> Vec<PathStatus> {
        (0..self.paths.len()).filter_map(|index| self.status(shared, index)).collect()
    }

    fn status(&self, shared: &Shared, index: usize) -> Option<PathStatus> {
        let Path { route, negotiated, mtu, state, evidence } = self.paths[index];
        Some(PathStatus {
            route: shared.route(route.local),
            address: self.address(route.remote)?.to_string(),
            state,
            negotiated_mtu: negotiated,
            mtu,
            black_hole: evidence >= BLACK_HOLE_EVIDENCE,
        })
    }
}
