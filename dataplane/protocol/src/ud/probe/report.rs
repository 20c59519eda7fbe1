//! The results of a node's probes.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use super::{RailLoss, RailName, Target};

/// How probes ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Tally {
    /// Probes that were answered in time.
    pub answered: u64,
    /// Probes that never reached the peer.
    pub lost_outbound: u64,
    /// Probes that reached the peer, and whose replies were lost or late.
    pub lost_returning: u64,
    /// Lost probes whose direction is unknown, because no later reply reported on them.
    pub lost_unexplained: u64,
    /// The round trips of the answered probes, less the time that the peer took to answer.
    pub round_trips: Option<RoundTrips>,
}

/// The round trips of some probes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RoundTrips {
    /// The shortest.
    pub least: Duration,
    /// The longest.
    pub most: Duration,
    /// Their sum.
    pub total: Duration,
}

impl Tally {
    /// Probes that were lost, in either direction.
    pub fn lost(&self) -> u64 {
        self.lost_outbound + self.lost_returning + self.lost_unexplained
    }

    pub(super) fn add(&mut self, other: &Self) {
        self.answered += other.answered;
        self.lost_outbound += other.lost_outbound;
        self.lost_returning += other.lost_returning;
        self.lost_unexplained += other.lost_unexplained;
        self.round_trips = match (self.round_trips, other.round_trips) {
            (Some(a), Some(b)) => Some(RoundTrips {
                least: a.least.min(b.least),
                most: a.most.max(b.most),
                total: a.total.saturating_add(b.total),
            }),
            (a, b) => a.or(b),
        };
    }
}

/// A node's part in the mesh.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MeshReport {
    /// How far back `paths` and `unreachable` go.
    pub window: Duration,
    /// How many peers are listed, without this node once it has found itself among them.
    pub listed_peers: usize,
    /// How many are being probed now.
    pub probed_peers: usize,
    /// How many are not probed, since they speak another version of the protocol.
    pub other_version_peers: usize,
    /// The rails that probes take, and those that they would take if they could be used.
    pub rails: Vec<RailReport>,
    /// Each path on which a probe has ended within the window.
    pub paths: Vec<PathReport>,
    /// The peers that could not be probed when they were last tried.
    pub unreachable: Vec<Unreachable>,
    /// Whether no probe is being answered, and most of the peers that were tried are unreachable.
    pub is_cut_off: bool,
    /// The names of this node and of the peers in `paths`, by how they are listed.
    pub names: BTreeMap<Target, Arc<str>>,
}

/// One of this node's rails. Its counts are totals since probing began.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RailReport {
    /// The rail's name.
    pub name: RailName,
    /// Why it cannot be used.
    pub problem: Option<String>,
    /// The probes that it has sent, less those that looked for a path and found none.
    pub sent: u64,
    /// The results of those probes. A probe is not counted if its session or rails changed while it
    /// was in flight.
    pub tally: Tally,
    /// The probes of other nodes that have reached it.
    pub heard: u64,
    /// Whether another node's probe has reached it within the timeout.
    pub is_hearing: bool,
    /// Whether one of its own probes has been answered within the timeout.
    pub is_answered: bool,
    /// The [labels](RailName::label) of the peers' rails that have ever answered it.
    pub reaches: Vec<u32>,
    /// Whether it has looked for a path, has never found one, and is not expected to have one.
    pub has_no_path: bool,
    /// Set while it loses probes with most of its peers.
    pub loss: Option<RailLoss>,
}

/// From one of this node's rails to one of a peer's.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PathReport {
    /// The [label](RailName::label) of this node's rail.
    pub rail: u32,
    /// The peer's name.
    pub peer: Arc<str>,
    /// The label of the peer's rail.
    pub peer_rail: u32,
    /// Its probes within the window.
    pub tally: Tally,
}

/// A peer that could not be probed.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Unreachable {
    /// How it is listed.
    pub target: Target,
    /// The name that it last gave.
    pub name: Option<Arc<str>>,
    /// What went wrong.
    pub problem: String,
}
