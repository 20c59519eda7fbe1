//! The facts from which a node's own rails can be judged.

use std::{ops::Add, sync::Arc, time::Instant};

/// The results that a path keeps. They span 23 s at the default interval.
const MAX_RESULTS: u32 = 100;
/// Peers are well if they have this many sound paths for each that is not.
const SOUND_FOR_EACH_LOSSY: u32 = 200;

/// The latest results of one path's small probes, up to 100.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Results {
    /// Bit 0 is the newest, and is set for a loss.
    bits: u128,
    count: u32,
}

impl Results {
    /// Adds the newest.
    pub fn push(&mut self, is_lost: bool) {
        self.bits = self.bits << 1 | u128::from(is_lost);
        self.count = (self.count + 1).min(MAX_RESULTS);
    }

    /// How many there are.
    pub fn count(self) -> u32 {
        self.count
    }

    /// How many are losses.
    pub fn lost(self) -> u32 {
        self.lost_of_last(self.count)
    }

    /// How many of the newest `count` are losses.
    pub fn lost_of_last(self, count: u32) -> u32 {
        (self.bits & ((1 << count.min(self.count)) - 1)).count_ones()
    }

    pub(super) fn is_lossy(self) -> bool {
        is_lossy(self.lost().into(), self.count.into())
    }
}

/// Whether a path loses more than stray probes.
pub(super) fn is_lossy(lost: u64, probes: u64) -> bool {
    lost >= 3 && 40 * lost >= probes
}

/// How a rail fares, in numbers of peers. Peers that cannot be contacted at all are left out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Standing {
    /// The peers with which it loses no more than stray probes.
    pub sound: u32,
    /// Those with which it loses more, or all full-size ones, and those that say that they are failing.
    pub lossy: u32,
    /// The peers that have a rail of its name, and to which it has found no path.
    pub unreached: u32,
    /// Whether it loses probes with most of the peers that it is probing.
    pub is_failing: bool,
}

impl Standing {
    /// Whether at most one peer in 200 is lossy.
    pub fn has_no_loss(self) -> bool {
        self.lossy * SOUND_FOR_EACH_LOSSY <= self.sound
    }

    /// Whether it reaches every peer, which shows that the nodes are not on separate fabrics.
    pub fn is_whole(self) -> bool {
        self.sound > 0 && (self.lossy + self.unreached) * SOUND_FOR_EACH_LOSSY <= self.sound
    }
}

impl Add for Standing {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            sound: self.sound + other.sound,
            lossy: self.lossy + other.lossy,
            unreached: self.unreached + other.unreached,
            is_failing: self.is_failing || other.is_failing,
        }
    }
}

/// What a peer has said of one of its rails, with this node left out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PeerStanding {
    /// The peer counted after this time.
    pub time: Instant,
    /// What it counted.
    pub standing: Standing,
}

/// What is known of one of this node's rails now.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct RailEvidence {
    /// Its paths that are being probed, less those to peers that are stalled or cannot be contacted.
    pub paths: Vec<PathEvidence>,
    /// The standings of the peers' rails that have its name.
    pub namesakes: Vec<PeerStanding>,
    /// Those of the nodes that every failing rail of this name reports to. `None` until one is heard.
    pub arbiters: Vec<Option<PeerStanding>>,
}

/// A path that is being probed.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PathEvidence {
    /// The peer's name.
    pub peer: Arc<str>,
    /// Its latest results.
    pub results: Results,
    /// Whether its last four small probes are unanswered.
    pub is_silent: bool,
    /// The length of a full-size probe.
    pub full_size: u16,
    /// The longest probe that passes, once that is known. It may be `full_size`.
    pub passing_size: Option<u16>,
    /// The standing of the peer's rail.
    pub standing: Option<PeerStanding>,
}
