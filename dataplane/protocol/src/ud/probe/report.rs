//! The results of a node's probes.

use std::{
    collections::BTreeMap,
    net::IpAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{RailEvidence, RailName, Target};

/// How probes ended. Full-size probes are counted apart from the small ones.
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
    /// Probes that were unanswered while either node was stalled. They are not lost.
    pub stalled: u64,
    /// Full-size probes that were answered.
    pub full_size_answered: u64,
    /// Full-size probes that were lost.
    pub full_size_lost: u64,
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
    /// Their number. Answers are not timed during a stall.
    pub count: u64,
}

impl RoundTrips {
    pub(super) fn of(time: Duration) -> Self {
        Self { least: time, most: time, total: time, count: 1 }
    }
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
        self.stalled += other.stalled;
        self.full_size_answered += other.full_size_answered;
        self.full_size_lost += other.full_size_lost;
        self.round_trips = match (self.round_trips, other.round_trips) {
            (Some(a), Some(b)) => Some(RoundTrips {
                least: a.least.min(b.least),
                most: a.most.max(b.most),
                total: a.total.saturating_add(b.total),
                count: a.count + b.count,
            }),
            (a, b) => a.or(b),
        };
    }
}

/// A node's part in the mesh.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MeshReport {
    /// When it was made.
    pub time: Instant,
    /// The time between the probes on a path.
    pub interval: Duration,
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
    /// The names of this node's rails and of its peers', by their [labels](RailName::label).
    pub rail_names: BTreeMap<u32, RailName>,
    /// How long this node was kept from running within the window.
    pub stall_time: Duration,
    /// How long it has been probing.
    pub uptime: Duration,
}

/// One of this node's rails. Its counts are totals since probing began.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RailReport {
    /// The rail's name.
    pub name: RailName,
    /// Why it cannot be used.
    pub problem: Option<String>,
    /// The address, or the GID, that it sends from. `None` if it has a problem.
    pub address: Option<IpAddr>,
    /// Its longest datagram. 0 if it has a problem.
    pub mtu: u16,
    /// Whether it has fallen back to a link-local GID, from which it cannot send to its peers.
    pub has_lost_address: bool,
    /// Whether it is an open InfiniBand port.
    pub is_infiniband: bool,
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
    /// Whether none of its paths is being answered now.
    pub is_silent: bool,
    /// The [labels](RailName::label) of the peers' rails that have ever answered it.
    pub reaches: Vec<u32>,
    /// Whether it has looked for a path, has never found one, and is not expected to have one.
    pub has_no_path: bool,
    /// How it fares now, and how its peers do.
    pub evidence: RailEvidence,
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
    /// The shortest of its last eight round trips.
    pub recent_round_trip: Option<Duration>,
    /// The length of a full-size probe: the smaller of the two rails' MTUs.
    pub full_size: u16,
    /// While small probes pass and full-size ones do not, the longest that passes.
    pub passing_size: Option<u16>,
    /// Set while it is being probed. Otherwise the rest is from an earlier turn.
    pub probing: Option<Probing>,
}

/// How a path that is being probed stands.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Probing {
    /// The small probes since its last answer, with those in flight. 0 during a stall.
    pub unanswered: u32,
    /// Whether it is silent, and the peer has answered over TCP since.
    pub host_answers: bool,
    /// The same, for TCP between the addresses of the two rails.
    pub host_answers_on_rail: bool,
    /// The address, or the GID, of the peer's rail. `None` during a stall.
    pub peer_address: Option<IpAddr>,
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
    /// The kind of problem.
    pub cause: UnreachableCause,
    /// When its last packet came, if that is known.
    pub last_heard: Option<Instant>,
    /// Which of its runs sent that packet.
    pub epoch: Option<u64>,
    /// Whether it is still being tried. Otherwise the problem is from an earlier turn.
    pub is_current: bool,
}

/// Why a peer could not be probed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum UnreachableCause {
    /// None of the others.
    Other,
    /// Its host does not answer.
    Silent,
    /// Its host answers, and nothing listens on the port.
    NotListening,
    /// Its host takes the connection, and its daemon does not answer.
    Stalled,
    /// Its daemon stopped in order within the last 20 minutes.
    Left,
    /// The two nodes have no cluster key in common.
    WrongKey,
    /// Its name cannot be resolved.
    Unresolved,
}

impl UnreachableCause {
    /// False for a peer that is stalled or has left, which says nothing of the network.
    pub fn is_fault(self) -> bool {
        !matches!(self, Self::Stalled | Self::Left)
    }
}
