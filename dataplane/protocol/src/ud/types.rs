//! What goes into the engine, and what comes out.

use std::{
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;

use super::{
    Failure, Refusal, SendFailure,
    rail::{RailAddress, RailId},
};
use crate::{PortName, stream::PoolStatus};

/// The longest message.
pub const MAX_MESSAGE: usize = 64 << 20;
/// What a message counts for in the inbox and the outbox, beyond its length.
pub const MESSAGE_OVERHEAD: u64 = 256;

#[derive(Clone, Debug)]
pub struct Config {
    /// This node's, which must pass [`is_valid_name`].
    pub name: Arc<str>,
    /// Different at each start.
    pub epoch: u64,
    /// Where its streams are accepted.
    pub listen: SocketAddr,
    /// Bytes of messages that have arrived or are arriving: at least 1 MiB.
    pub inbox: u64,
    /// Bytes of messages that have yet to end.
    pub outbox: u64,
    pub max_peers: usize,
    /// How long a peer may go without answering before it is lost.
    pub peer_timeout: Duration,
    /// How many bytes all senders together may have in flight: what a rail's receive queue holds.
    pub receive_window: u32,
}

impl Config {
    pub fn new(name: Arc<str>, epoch: u64, listen: SocketAddr) -> Self {
        Self {
            name,
            epoch,
            listen,
            inbox: 256 << 20,
            outbox: 256 << 20,
            max_peers: 65_536,
            peer_timeout: Duration::from_secs(15),
            receive_window: 1 << 20,
        }
    }
}

/// Whether a node may have this name: up to 253 letters, digits, `-`, `_` and `.`.
pub fn is_valid_name(name: &str) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    (1..=253).contains(&name.len()) && name.bytes().all(is_allowed)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct PeerId {
    pub slot: u32,
    pub generation: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SendId {
    pub(super) serial: u64,
    pub(super) peer: PeerId,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PingId(pub(super) u64);

/// A message in the inbox.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Message {
    /// The name of the peer that sent it.
    pub origin: Arc<str>,
    /// Its channel.
    pub channel: u32,
    /// Its tag.
    pub tag: u64,
    /// Its place among that peer's messages on all channels, from 0 in each session. It wraps.
    pub sequence: u32,
    /// Its data, whole.
    pub data: Bytes,
}

/// What carries a peer's packets from this node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Via {
    Rail(RailId),
    Stream,
}

impl From<RailId> for Via {
    fn from(rail: RailId) -> Self {
        if rail == RailId::STREAM { Self::Stream } else { Self::Rail(rail) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Delivery {
    /// The route in use when the peer confirmed it.
    pub via: Via,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PingOptions {
    /// Only over this rail, whatever the peer's route.
    pub rail: Option<RailId>,
    /// A probe is never sent again.
    pub probe: bool,
    pub timeout: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pong {
    pub via: Via,
    /// Less the time that the answer waited in the peer's engine.
    pub round_trip: Duration,
    pub attempts: u32,
}

/// Datagrams at the start of the caller's buffer, all `segment` bytes long but the last.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Transmit {
    pub destination: RailAddress,
    pub length: usize,
    pub segment: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// A message has ended. Each does so once.
    Sent {
        id: SendId,
        result: Result<Delivery, SendFailure>,
    },
    Pinged {
        id: PingId,
        result: Result<Pong, Failure>,
    },
    /// A message is in the inbox.
    Arrived {
        channel: u32,
        tag: u64,
    },
    Peer {
        name: Arc<str>,
        change: PeerChange,
    },
    /// This node has turned a caller away.
    Refused {
        caller: SocketAddr,
        refusal: Refusal,
    },
    /// Whatever the caller keeps in order to reach this address may be stale.
    Silent {
        rail: RailId,
        address: RailAddress,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub enum PeerChange {
    /// A session has begun. `dialled` is when this node began to dial, if it did.
    Met {
        epoch: u64,
        via: Via,
        dialled: Option<Instant>,
    },
    /// The session has ended, or none could be had.
    Ended(Failure),
    Moved {
        from: Via,
        to: Via,
    },
    /// Packets over `mtu` bytes vanish on this path.
    BlackHole(PathStatus),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PeerState {
    /// There is no session, and nothing needs one.
    Idle,
    Connecting,
    Connected,
    /// It did not answer, or refused. The next message tries again.
    Lost,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PathState {
    Untested,
    Working,
    Silent,
}

/// From one of this node's rails to one of a peer's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PathStatus {
    pub rail: RailId,
    pub address: RailAddress,
    pub state: PathState,
    /// The smaller of the two rails' MTUs.
    pub negotiated_mtu: u16,
    /// The size in use.
    pub mtu: u16,
    pub black_hole: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct PeerStatus {
    pub name: Arc<str>,
    pub address: SocketAddr,
    /// The port that is tried first.
    pub port: Option<PortName>,
    /// It made contact itself, and was never added.
    pub learned: bool,
    pub state: PeerState,
    pub session: Option<SessionStatus>,
    pub unsent_messages: usize,
    pub messages_delivered: u64,
    pub messages_received: u64,
    pub retransmits: u64,
    pub last_error: Option<(Instant, Failure)>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct SessionStatus {
    pub epoch: u64,
    pub via: Via,
    /// A better route has failed, or the two nodes have no kind of rail in common.
    pub is_fallback: bool,
    /// The best first.
    pub paths: Vec<PathStatus>,
    pub round_trip: Duration,
    pub key_id: Option<u8>,
    pub stream_is_open: bool,
    pub last_heard: Instant,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    pub messages_delivered: u64,
    pub messages_timed_out: u64,
    pub messages_failed: u64,
    pub messages_cancelled: u64,
    pub bytes_delivered: u64,
    pub messages_received: u64,
    pub bytes_received: u64,
    /// Incoming messages that had to wait for room.
    pub pushbacks: u64,
    pub retransmits: u64,
    /// Waits for an acknowledgement that ran out.
    pub timeouts: u64,
    pub packets_malformed: u64,
    /// Packets of a session that has ended, or has yet to begin.
    pub packets_stale: u64,
    pub packets_unauthenticated: u64,
    pub route_changes: u64,
    pub peers_lost: u64,
    pub dials: u64,
    pub dials_failed: u64,
    pub callers_refused: u64,
    /// Streams that were closed for their bytes, or for taking too long.
    pub streams_dropped: u64,
}

/// One rail's packets, or those of all direct streams.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    pub packets_sent: u64,
    pub bytes_sent: u64,
    pub packets_received: u64,
    pub bytes_received: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Status {
    pub counters: Counters,
    pub traffic: Vec<(Via, Traffic)>,
    /// How many peers are in each [`PeerState`], in its order.
    pub peers: [usize; 4],
    pub peers_on_fallback: usize,
    pub inbox_messages: usize,
    pub inbox_bytes: u64,
    pub peers_awaiting_room: usize,
    pub unsent_messages: usize,
    pub unsent_bytes: u64,
    /// Bootstrap, then direct.
    pub pools: [PoolStatus; 2],
    pub temporary_streams: usize,
    pub persistent_streams: usize,
}
