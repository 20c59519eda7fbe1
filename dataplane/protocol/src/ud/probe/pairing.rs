//! Finds which rails reach each other, and chooses the peer's rail that each path probes.
//!
//! A pair of ports is *known* once a probe between them has been answered, and its lost probes count
//! from then on. Any other pair gets only a *trial* of a few probes, whose loss does not count.
//! Nodes with the same ports are usually cabled alike, so the result of a trial is also kept for its
//! *class*, and a class that never works is tried ever more rarely.
//!
//! A trial has three probes, happens at most once in a peer's turn, and costs one path query on
//! InfiniBand. A rail that nobody answers returns to peers that once did, in up to half of the
//! turns.
//!
//! Two exceptions find a port that was dead from the start. Its probes count if the port of its
//! name works on most like nodes, and on at least two. They also count if no rail of this node has
//! been answered after 32 peers, or all of them, have had a turn.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::{Duration, Instant},
};

use super::{
    MeshConfig, RailGroups, Target,
    path::{Mode, ProbePath},
};
use crate::ud::rail::{MAX_RAILS, Rail, RailAddress, RailId, RemoteRail};

/// A class gets this many trials at once, in case the first peers' ports are dead.
const IMMEDIATE_TRIALS: u32 = 3;
/// The wait between later trials starts at an eighth of the window, and doubles up to 16 windows.
const MAX_DOUBLINGS: u32 = 7;
/// The trials that one rail makes in one turn, of classes that work with other peers.
const MAX_LIKELY_TRIALS: u8 = 2;
/// A full table is emptied. That costs new trials, and no known pair.
///
/// Limit (The mesh): Pairs of rail names whose trials are remembered.
/// Past it: The trials are forgotten, and made again.
const MAX_CLASSES: usize = 4096;
/// The peers that a rail remembers, to return to when no other answers it.
const RECENT_PEERS: usize = 16;

/// One of a peer's rails, and the local rails that it has answered.
struct KnownRail {
    label: u32,
    /// The peer's epoch at those answers.
    epoch: u64,
    locals: u32,
}

/// The pairs of ports that have worked with one peer.
#[derive(Default)]
pub(super) struct KnownPairs(Vec<KnownRail>);

impl KnownPairs {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn contains(&self, local: RailId, label: u32) -> bool {
        self.0.iter().any(|rail| rail.label == label && rail.locals & local.bit() != 0)
    }

    pub(super) fn insert(&mut self, local: RailId, label: u32, epoch: u64) {
        self.forget_moved(epoch, |other| other == label);
        if let Some(rail) = self.0.iter_mut().find(|rail| rail.label == label) {
            rail.locals |= local.bit();
            return;
        }
        if self.0.len() == MAX_RAILS {
            self.0.remove(0);
        }
        self.0.push(KnownRail { label, epoch, locals: local.bit() });
    }

    /// A port that works after its daemon has restarted may have been recabled, so its pairs are
    /// found again. One that does not work stays known, so that a restart hides no fault.
    pub(super) fn forget_moved(&mut self, epoch: u64, works: impl Fn(u32) -> bool) {
        self.0.retain(|rail| rail.epoch == epoch || !works(rail.label));
    }
}

/// A local rail, and a rail of any peer that has one particular set of rails.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Class {
    local: u32,
    remote: u32,
    layout: u32,
}

impl Class {
    fn new(local: &Rail, remote: u32, remotes: &[RemoteRail]) -> Self {
        let layout = remotes.iter().fold(0, |sum: u32, rail| sum.wrapping_add(rail.label));
        Self { local: local.label(), remote, layout }
    }
}

#[derive(Clone, Copy, Default)]
struct Trials {
    has_worked: bool,
    count: u32,
    not_before: Option<Instant>,
}

/// Which of a peer's rails a rail is taken to reach, although none has ever answered it.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Presumption {
    #[default]
    Nothing,
    /// The one of the same name, since that works on the nodes like this one.
    Namesake,
    /// Any, since no rail of this node has ever been answered.
    Any,
}

/// What one local rail has reached.
pub(super) struct Reach {
    address: RailAddress,
    /// When it first had a peer to try.
    pub since: Instant,
    /// The labels of the rails that have answered it.
    pub rails: BTreeSet<u32>,
    pub recent_peers: VecDeque<Target>,
    pub presumption: Presumption,
}

/// What the choice of a peer's rails depends on.
pub(super) struct Candidates<'a> {
    pub remotes: &'a [RemoteRail],
    pub known: &'a KnownPairs,
    /// Whether the peer has answered on its stream. Trials wait for that.
    pub is_alive: bool,
}

#[derive(Default)]
pub(super) struct Pairing {
    classes: BTreeMap<Class, Trials>,
    /// By the local rail's label.
    pub reaches: BTreeMap<u32, Reach>,
    /// Whether none of the usable rails has been answered, after trials with enough peers.
    pub is_isolated: bool,
}

impl Pairing {
    pub(super) fn has_worked(&self, rail: u32) -> bool {
        self.reaches.get(&rail).is_some_and(|reach| !reach.rails.is_empty())
    }

    /// Call it for each local rail, before `choose`.
    pub(super) fn note_rail(&mut self, now: Instant, local: &Rail) {
        // Bounds the map. It grows this far only if ports keep coming back under new names.
        if self.reaches.len() > 4 * MAX_RAILS {
            self.reaches.clear();
        }
        let (label, address) = (local.label(), local.address);
        let reach = self.reaches.entry(label).or_insert_with(|| {
            let (rails, recent_peers, presumption) = Default::default();
            Reach { address, since: now, rails, recent_peers, presumption }
        });
        // A port has a new address after its link has been down, and may be cabled elsewhere.
        if std::mem::replace(&mut reach.address, address) != address {
            self.classes.retain(|class, trials| class.local != label || trials.has_worked);
        }
    }

    /// The rail `remote` of the peer at `target`, which has `remotes`, has answered `local`.
    pub(super) fn handle_answer(
        &mut self,
        local: &Rail,
        (remote, remotes): (u32, &[RemoteRail]),
        target: &Target,
    ) {
        self.trials(Class::new(local, remote, remotes)).has_worked = true;
        let Some(reach) = self.reaches.get_mut(&local.label()) else { return };
        reach.presumption = Presumption::Nothing;
        if reach.rails.len() < MAX_RAILS {
            reach.rails.insert(remote);
        }
        if !reach.recent_peers.contains(target) {
            reach.recent_peers.truncate(RECENT_PEERS - 1);
            reach.recent_peers.push_front(target.clone());
        }
    }

    /// Sets a path's remote rail and its mode for this round. `position` picks among equal rails.
    pub(super) fn choose(
        &mut self,
        now: Instant,
        config: &MeshConfig,
        (path, position): (&mut ProbePath, usize),
        Candidates { remotes, known, is_alive }: &Candidates<'_>,
    ) {
        let local = path.local.clone();
        // The UDP socket has the address of the streams, which are known to work.
        let is_found = config.groups == RailGroups::Auto && local.port.is_some();
        let joined = || remotes.iter().filter(|remote| config.groups.joins(&local, remote));
        let affinity = |remote: &RemoteRail| local.address.affinity(&remote.address);
        let is_expected = |remote: &RemoteRail| {
            known.contains(local.id, remote.label) || (!is_found && affinity(remote).is_some())
        };
        if matches!(path.mode, Mode::Trial { left: 1.. }) && !is_expected(&path.remote) {
            return;
        }

        let class = |remote: &RemoteRail| Class::new(&local, remote.label, remotes);
        let trials = |remote: &RemoteRail| self.classes.get(&class(remote)).copied();
        let is_likely = |remote: &RemoteRail| trials(remote).is_some_and(|it| it.has_worked);
        let tried = path.search.tried;
        let can_try = |remote: &RemoteRail| {
            let is_new = tried & remote.id.bit() == 0 && !is_expected(remote);
            is_found && *is_alive && is_new && affinity(remote).is_some()
        };

        // A rail that has somewhere to go tries one new class in a turn. Any other tries them all.
        let has_choice = joined().any(|remote| is_expected(remote) || is_likely(remote));
        if *is_alive && !(std::mem::replace(&mut path.search.has_explored, true) && has_choice) {
            let due = joined().filter(|it| can_try(it) && !is_likely(it)).filter_map(|remote| {
                let Trials { count, not_before, .. } = trials(remote).unwrap_or_default();
                let rank = (count, remote.label != local.label(), Reverse(affinity(remote)));
                not_before.is_none_or(|time| time <= now).then_some((rank, *remote))
            });
            if let Some((_, remote)) = due.min_by_key(|&(rank, _)| rank) {
                self.trials(class(&remote)).back_off(now, config.window);
                return path.begin_trial(remote);
            }
        }

        if path.search.has_chosen && path.mode != Mode::Idle && is_expected(&path.remote) {
            return path.set_mode(Mode::Expected, path.remote);
        }
        let may_guess = path.search.likely_trials < MAX_LIKELY_TRIALS;
        let is_option =
            |it: &&RemoteRail| is_expected(it) || (may_guess && can_try(it) && is_likely(it));
        match pick(joined().filter(is_option), position) {
            Some(remote) if is_expected(&remote) => path.set_mode(Mode::Expected, remote),
            Some(remote) => {
                path.search.likely_trials += 1;
                path.begin_trial(remote);
            }
            None => {
                let namesake = joined().find(|remote| remote.label == local.label()).copied();
                let presumed = match self.reaches.get(&local.label()).map(|it| it.presumption) {
                    Some(Presumption::Namesake) => namesake,
                    Some(Presumption::Any) => namesake.or_else(|| pick(joined(), position)),
                    Some(Presumption::Nothing) | None => None,
                };
                let mode = if presumed.is_some() { Mode::Presumed } else { Mode::Idle };
                path.set_mode(mode, presumed.unwrap_or(path.remote));
            }
        }
    }

    fn trials(&mut self, class: Class) -> &mut Trials {
        if self.classes.len() >= MAX_CLASSES && !self.classes.contains_key(&class) {
            self.classes.clear();
        }
        self.classes.entry(class).or_default()
    }
}

impl Trials {
    fn back_off(&mut self, now: Instant, window: Duration) {
        self.count = self.count.saturating_add(1);
        let doublings = self.count.checked_sub(IMMEDIATE_TRIALS);
        self.not_before = doublings.map(|it| now + window / 8 * (1 << it.min(MAX_DOUBLINGS)));
    }
}

fn pick<'a>(
    mut rails: impl Iterator<Item = &'a RemoteRail> + Clone,
    position: usize,
) -> Option<RemoteRail> {
    let count = rails.clone().count();
    rails.nth(position.checked_rem(count)?).copied()
}
