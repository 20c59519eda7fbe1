//! What goes into the engine, and what comes out.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;

use super::{
    Failure, NameConflict, PathStatus, Refusal, SendFailure, Target,
    rail::{RailAddress, RailId},
};
use crate::{PortName, TraceContext};

/// Limit (Messaging): Size of a message.
/// Past it: `INVALID_ARGUMENT`
pub const MAX_MESSAGE: usize = 64 << 20;
/// What a message counts for in the inbox and the outbox, beyond its length.
pub(super) const MESSAGE_OVERHEAD: u64 = 256;

#[derive(Clone, Debug)]
pub struct Config {
    /// This node's name, which must pass [`is_valid_name`].
    pub name: Arc<str>,
    /// A number that is different at each start.
    pub epoch: u64,
    /// Where its streams are accepted.
    pub listen: SocketAddr,
    /// Bytes of messages that have arrived or are arriving: at least 1 MiB.
    pub inbox: u64,
    /// Confirms a message only once it is consumed or stored. The caller must then carry out each
    /// `poll_write`.
    pub stores_messages: bool,
    /// The `sequence` of each peer's first message.
    pub first_sequence: u32,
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
            stores_messages: false,
            first_sequence: 0,
            outbox: 256 << 20,
            max_peers: 65_536,
            peer_timeout: Duration::from_secs(15),
            receive_window: 1 << 20,
        }
    }
}

/// The channel and the tag of the questions and answers with which daemons test a path. No count of
/// messages includes them, nor does [`Message::sequence`].
pub const INQUIRY: (u32, u64) = (u32::MAX - 2, u64::from_be_bytes(*b"weftdiag"));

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
    pub(super) channel: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PingId(pub(super) u64);

/// A message's metadata.
#[derive(Clone, Copy, Debug)]
pub struct MessageHeader {
    pub channel: u32,
    pub tag: u64,
    pub trace: Option<TraceContext>,
}

impl MessageHeader {
    pub fn new(channel: u32, tag: u64) -> Self {
        Self { channel, tag, trace: None }
    }
}

/// The identity that a node gives in its greeting.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Identity {
    pub name: Arc<str>,
    pub epoch: u64,
    /// The IP address of the stream's other end, as that node sees it.
    pub asker: IpAddr,
    /// Whether it has lately been kept from running.
    pub is_stalled: bool,
}

/// Identifies a message, even across restarts of either node. It is shown as 32 hexadecimal digits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct MessageId {
    /// Random, and new at each start of the node that received the message.
    pub epoch: u64,
    /// Its place in that node's inbox. Of two messages that are there, the older has the lower one.
    pub position: u64,
}

impl fmt::Display for MessageId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}{:016x}", self.epoch, self.position)
    }
}

/// A message in the inbox.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Message {
    /// Its identity. Only a repeat has that of another message.
    pub id: MessageId,
    /// The name of the peer that sent it.
    pub origin: Arc<str>,
    /// Its channel.
    pub channel: u32,
    /// Its tag.
    pub tag: u64,
    /// Counts that peer's messages on all channels, as they reach the inbox. It wraps.
    pub sequence: u32,
    /// The span that sent it.
    pub trace: Option<TraceContext>,
    /// Its data, whole.
    pub data: Bytes,
}

impl Message {
    /// An empty message on channel 0, for filling in with one that was stored.
    pub fn new(id: MessageId, origin: Arc<str>) -> Self {
        let (channel, tag, sequence, trace, data) = Default::default();
        Self { id, origin, channel, tag, sequence, trace, data }
    }
}

/// A change to the stored messages, which must be atomic.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Write {
    /// These must survive a power cut before the write is finished, since that confirms them.
    Store(Vec<Message>),
    /// The messages at these positions have left the inbox. If a power cut undoes this, they are
    /// only repeated.
    Remove(Vec<u64>),
}

/// What a purge removed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Purged {
    /// How many messages.
    pub messages: usize,
    /// Their data.
    pub bytes: u64,
    /// Whether the disk has yet to take their removal, so that a restart could bring them back.
    pub may_return: bool,
}

/// What carries packets from this node to a peer.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Route {
    /// This port's UD queue pair.
    Verbs(Arc<PortName>),
    /// The UDP socket.
    Udp,
    /// The peer's direct TCP stream.
    #[default]
    Stream,
    /// The UDP socket on this network interface, which carries only probes and pings.
    Interface(Arc<str>),
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Verbs(port) => write!(f, "verbs {port}"),
            Self::Udp => f.write_str("udp"),
            Self::Stream => f.write_str("stream"),
            Self::Interface(name) => write!(f, "udp {name}"),
        }
    }
}

/// A message's target has confirmed it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Delivery {
    /// The route in use when the peer confirmed it.
    pub route: Route,
}

/// How to ping a peer.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PingOptions {
    /// Sends it only over this rail, whatever the peer's own route is.
    pub route: Option<Route>,
    /// Makes it a probe, which is never sent again.
    pub probe: bool,
    /// How long to wait, first contact included: 5 s by default.
    pub timeout: Duration,
    /// Pads its datagram to this many bytes, or to the smaller of the two rails' MTUs.
    pub size: u16,
}

impl Default for PingOptions {
    fn default() -> Self {
        Self { route: None, probe: false, timeout: Duration::from_secs(5), size: 0 }
    }
}

/// The answer to a ping.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Pong {
    /// The route that the ping and its answer took.
    pub route: Route,
    /// The last attempt's round trip, less the time that the answer waited in the peer's engine.
    pub round_trip: Duration,
    /// How often it was sent.
    pub attempts: u32,
}

/// Datagrams at the start of the caller's buffer, all `segment` bytes long but the last.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Transmit {
    pub destination: RailAddress,
    pub length: usize,
    pub segment: usize,
    /// A probe of the mesh or its reply, which go in the jobs' traffic class.
    pub is_probe: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// A sent message has ended. This comes once for each.
    Sent {
        id: SendId,
        result: Result<Delivery, SendFailure>,
    },
    /// The name of the node at an address that was given to `meet`.
    Identified {
        address: SocketAddr,
        result: Result<Arc<str>, Failure>,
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
    /// A sender has given up a message for which the inbox had no room.
    NoRoom {
        origin: Arc<str>,
        channel: u32,
    },
    /// Two addresses claim one name. Each conflict is reported once while it lasts.
    NameConflict(Arc<NameConflict>),
    Peer {
        name: Arc<str>,
        change: PeerChange,
    },
    /// This node has turned a caller away.
    Refused {
        caller: SocketAddr,
        refusal: Refusal,
    },
    /// This address has stopped answering, so its address handle or path may be stale.
    Silent {
        rail: RailId,
        address: RailAddress,
    },
    /// The prober needs a host's address, which the caller gives to `handle_lookup`.
    LookUp(Target),
    /// A probe from the rail with this label has been answered.
    Probed {
        rail: u32,
        round_trip: Duration,
    },
}

/// Something that has happened to a peer.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum PeerChange {
    /// A session has begun.
    #[non_exhaustive]
    Met {
        /// The peer's epoch, which is different at each of its starts.
        epoch: u64,
        /// The route that is tried first.
        route: Route,
        /// When this node began to dial, if it did.
        dialled: Option<Instant>,
    },
    /// The session has ended, or first contact has failed.
    Ended(Failure),
    /// Its packets take another route.
    #[non_exhaustive]
    Moved {
        /// The old one.
        from: Route,
        /// The new one.
        to: Route,
    },
    /// Packets longer than this path's `mtu` vanish on it.
    BlackHole(PathStatus),
}
