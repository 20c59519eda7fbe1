//! The status of the engine and of its peers.

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::{Duration, Instant},
};

use super::{Failure, Route};
use crate::{PortName, stream::PoolStatus};

/// Whether there is a session with a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PeerState {
    /// There is no session, and nothing needs one.
    Idle,
    /// First contact is being made.
    Connecting,
    /// There is a session. An idle peer is tested only by the mesh, so it may have gone.
    Connected,
    /// It did not answer a message or the mesh, or refused. The next message tries again.
    Lost,
}

/// What is known of a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PathState {
    /// The path has not been used yet.
    Untested,
    /// It was answered when it was last used.
    Working,
    /// It has not answered since the peer's route fell silent.
    Silent,
}

/// From one of this node's rails to one of a peer's.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PathStatus {
    /// This node's end.
    pub route: Route,
    /// The peer's end, as text.
    pub address: String,
    /// Whether it works.
    pub state: PathState,
    /// The smaller of the two ends' MTUs.
    pub negotiated_mtu: u16,
    /// The size in use: the largest that is known to pass.
    pub mtu: u16,
    /// Whether larger packets keep vanishing while smaller ones pass.
    pub black_hole: bool,
}

/// A peer.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct PeerStatus {
    /// Its name, which is the one that it gives itself.
    pub name: Arc<str>,
    /// Where its streams are dialled.
    pub address: SocketAddr,
    /// The port of this node that is tried first.
    pub port: Option<PortName>,
    /// Whether it made contact itself, and was never added.
    pub learned: bool,
    /// Whether there is a session.
    pub state: PeerState,
    /// The session.
    pub session: Option<SessionStatus>,
    /// Messages for it that have yet to end.
    pub unsent_messages: usize,
    /// Messages that it has confirmed.
    pub messages_delivered: u64,
    /// Messages from it that have reached the inbox.
    pub messages_received: u64,
    /// Packets that were sent to it again.
    pub retransmits: u64,
    /// The last failed dial or ended session, and its time.
    pub last_error: Option<(Instant, Failure)>,
}

/// The session with a peer.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct SessionStatus {
    /// The peer's epoch, which is different at each of its starts.
    pub epoch: u64,
    /// The route in use.
    pub route: Route,
    /// Whether a better route has failed, or the two nodes have no kind of rail in common.
    pub is_fallback: bool,
    /// Its paths, the best first.
    pub paths: Vec<PathStatus>,
    /// The IP address or GID of each of the peer's rails.
    pub addresses: Vec<IpAddr>,
    /// The smoothed round trip.
    pub round_trip: Duration,
    /// The cluster key that packets are sent with.
    pub key_id: Option<u8>,
    /// Whether the direct stream has a socket.
    pub stream_is_open: bool,
    /// When its last packet came.
    pub last_heard: Instant,
}

/// A channel that holds messages, or has senders waiting.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ChannelStatus {
    /// Its number.
    pub channel: u32,
    /// Its messages, with those that are arriving or being read.
    pub messages: usize,
    /// The room that they take.
    pub bytes: u64,
    /// Peers whose next message on it waits for room.
    pub waiting_senders: usize,
    /// Whether a receiver waits on it.
    pub is_awaited: bool,
}

/// Totals since the start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Sent messages that ended as delivered.
    pub messages_delivered: u64,
    /// Sent messages that timed out.
    pub messages_timed_out: u64,
    /// Sent messages that were cancelled.
    pub messages_cancelled: u64,
    /// Sent messages that failed in any other way.
    pub messages_failed: u64,
    /// The data of delivered messages.
    pub bytes_delivered: u64,
    /// Messages that reached the inbox.
    pub messages_received: u64,
    /// Their data.
    pub bytes_received: u64,
    /// Messages that were removed from the inbox unread: cancelled, evicted or purged.
    pub messages_discarded: u64,
    /// Their data.
    pub bytes_discarded: u64,
    /// Incoming messages that had to wait for room.
    pub pushbacks: u64,
    /// Packets that were sent again.
    pub retransmits: u64,
    /// Retransmission timeouts.
    pub timeouts: u64,
    /// Packets that were dropped as unreadable.
    pub packets_malformed: u64,
    /// Packets of a session that has ended, or has yet to begin.
    pub packets_stale: u64,
    /// Packets without a valid authentication tag.
    pub packets_unauthenticated: u64,
    /// Times that a peer moved to another route.
    pub route_changes: u64,
    /// Times that a peer was given up.
    pub peers_lost: u64,
    /// Streams that this node dialled.
    pub dials: u64,
    /// Dials that failed.
    pub dials_failed: u64,
    /// Callers that were turned away at first contact.
    pub callers_refused: u64,
    /// Streams that were closed for invalid bytes, or for taking too long.
    pub streams_dropped: u64,
}

/// One rail's packets, or those of all direct streams.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// Packets sent, of every kind.
    pub packets_sent: u64,
    /// Their bytes, weft's headers included.
    pub bytes_sent: u64,
    /// Packets received, dropped ones included.
    pub packets_received: u64,
    /// Their bytes.
    pub bytes_received: u64,
}

/// A node's messaging as a whole.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Status {
    /// Its totals.
    pub counters: Counters,
    /// The traffic of each rail that it has now, and then of the streams.
    pub traffic: Vec<(Route, Traffic)>,
    /// How many peers are in each state.
    pub peers: Vec<(PeerState, usize)>,
    /// How many sessions are on a fallback route.
    pub peers_on_fallback: usize,
    /// Messages that wait to be received.
    pub inbox_messages: usize,
    /// The room that is taken, by messages on their way too.
    pub inbox_bytes: u64,
    /// Peers whose next message waits for room, once for each channel on which one does.
    pub peers_awaiting_room: usize,
    /// Outgoing messages that have yet to end.
    pub unsent_messages: usize,
    /// What they count for in the outbox.
    pub unsent_bytes: u64,
    /// The I/O engines for first contact.
    pub bootstrap_pool: PoolStatus,
    /// The I/O engines for direct streams that are not attached to a peer yet.
    pub direct_pool: PoolStatus,
    /// Streams that have a deadline.
    pub temporary_streams: usize,
    /// Streams that belong to a peer.
    pub persistent_streams: usize,
}
