//! Reliable, ordered, tagged messages between nodes, over datagrams or else a direct stream.
//!
//! ```text
//! outbox ─▶ frames ─▶ sender ─▶ routes ─▶ a rail, or the direct stream
//!                                               │ packets
//!  inbox ◀─ intake ◀─ frames ◀─ receiver ◀──────┘
//! ```
//!
//! `sender` and `receiver` turn packets into a reliable byte stream, over any route. `outbox` and
//! `intake` run the eager and rendezvous protocols inside that stream, and never see a loss.

mod auth;
mod bootstrap;
mod engine;
mod failure;
mod frame;
mod inbox;
mod intake;
mod outbox;
mod pacing;
mod packet;
mod peer;
mod pings;
mod probe;
mod queue_pool;
mod rail;
mod receiver;
mod routes;
mod send_buffer;
mod sender;
mod session;
mod shared;
#[cfg(test)]
mod simulation;
mod status;
mod tail_loss;
mod types;

use self::types::{Identity, MESSAGE_OVERHEAD, PeerId};
pub use self::{
    bootstrap::VERSION,
    engine::Engine,
    failure::{CallError, Failure, NameConflict, Refusal, SendFailure, Stall, StoreFault},
    probe::{
        MeshConfig, MeshReport, PathEvidence, PathReport, PeerStanding, Probing, RailEvidence,
        RailGroups, RailName, RailReport, Results, RoundTrips, Standing, Tally, Target,
        Unreachable, UnreachableCause,
    },
    rail::{MAX_RAILS, MIN_MTU, Rail, RailAddress, RailId},
    status::{
        ChannelStatus, Counters, PathState, PathStatus, PeerState, PeerStatus, SessionStatus,
        Status, Traffic,
    },
    types::{
        Config, Delivery, Event, INQUIRY, MAX_MESSAGE, Message, MessageHeader, MessageId,
        PeerChange, PingId, PingOptions, Pong, Purged, Route, SendId, Transmit, Write,
        is_valid_name,
    },
};
pub use crate::key::{InvalidKeyring, Keyring};

#[cfg(test)]
mod tests;
