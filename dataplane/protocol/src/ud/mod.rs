//! Reliable, ordered, tagged messages between nodes, over datagrams or else a direct stream.
//!
//! ```text
//! outbox ─▶ frames ─▶ sender ─▶ routes ─▶ a rail, or the direct stream
//!                                               │ packets
//!  inbox ◀─ intake ◀─ frames ◀─ receiver ◀──────┘
//! ```
//!
//! `sender` and `receiver` make a reliable run of bytes out of packets, whatever carries them. `outbox`
//! and `intake` speak eager and rendezvous inside those bytes, and never see a loss.

mod auth;
mod backlog;
mod bootstrap;
mod engine;
mod failure;
mod frame;
mod inbox;
mod intake;
mod node;
mod nudge;
mod outbox;
mod pacing;
mod packet;
mod peer;
mod pings;
mod probe;
mod rail;
mod receiver;
mod routes;
mod sender;
mod session;
#[cfg(test)]
mod simulation;
mod spares;
mod status;
mod types;

use self::types::{Identity, MESSAGE_OVERHEAD, PeerId};
pub use self::{
    bootstrap::VERSION,
    engine::Engine,
    failure::{CallError, Failure, NameConflict, Refusal, SendFailure, Stall, StoreFault},
    probe::{
        MeshConfig, MeshReport, PathReport, RailGroups, RailName, RailReport, RoundTrips, Tally,
        Target, Unreachable,
    },
    rail::{MAX_RAILS, MIN_MTU, Rail, RailAddress, RailId},
    status::{
        ChannelStatus, Counters, PathState, PathStatus, PeerState, PeerStatus, SessionStatus,
        Status, Traffic,
    },
    types::{
        Config, Delivery, Event, Heading, MAX_MESSAGE, Message, MessageId, PeerChange, PingId,
        PingOptions, Pong, Purged, Route, SendId, Transmit, Write, is_valid_name,
    },
};
pub use crate::key::{InvalidKeyring, Keyring};

#[cfg(test)]
mod tests;
