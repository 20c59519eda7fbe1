//! Reliable, ordered, tagged messages between nodes, without a connection for each.
//!
//! Messages travel over one UD queue pair for each port, or else UDP, or else a TCP stream. Each
//! reaches its target's inbox once, in order within its channel, or its sender is told why not. The
//! inbox is the target program's memory, unless that sets [`Config::stores_messages`] as weftd does.
//!
//! ```
//! use weft::{Worker, WorkerConfig, messaging::{Config, SendOptions}};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
//! let start = async |name: &str| {
//!     let worker = Worker::start(WorkerConfig::default())?;
//!     let config = Config::new(name, "127.0.0.1:0".parse()?);
//!     let address = worker.run(async |node| node.start_messaging(config).map(|it| it.address()));
//!     Ok::<_, weft::Error>((address.await??, worker))
//! };
//! let ((_, alpha), (address, beta)) = (start("alpha").await?, start("beta").await?);
//!
//! let sent = alpha.run(async |node| {
//!     let messenger = node.messenger().ok_or("not started")?;
//!     messenger.add_peer("beta", address, None)?;
//!     let delivery = messenger.send("beta", SendOptions::default(), ["hello".into()])?.await?;
//!     Ok::<_, Box<dyn std::error::Error + Send + Sync>>(delivery)
//! });
//! sent.await??;
//! let message = beta.run(async |node| node.messenger()?.receive(0, None).await).await?;
//! assert_eq!(message.ok_or("stopped")?.data, "hello");
//! # Ok(())
//! # }
//! ```

mod config;
mod driver;
mod interfaces;
mod mesh;
mod messenger;
mod operations;
mod readiness;
mod storage;
mod streams;
mod udp;
#[cfg(feature = "rdma")]
mod verbs;
#[cfg(not(feature = "rdma"))]
#[path = "without_verbs.rs"]
mod verbs;

use std::sync::Arc;

pub use weft_protocol::{
    stream::PoolStatus,
    ud::{
        CallError, ChannelStatus, Counters, Delivery, Failure, INQUIRY, InvalidKeyring, Keyring,
        MAX_MESSAGE, MeshConfig, MeshReport, Message, MessageId, NameConflict, PathEvidence,
        PathReport, PathState, PathStatus, PeerChange, PeerStanding, PeerState, PeerStatus,
        PingOptions, Pong, Probing, Purged, RailEvidence, RailGroups, RailName, RailReport,
        Refusal, Results, RoundTrips, Route, SendFailure, SessionStatus, Stall, Standing, Status,
        StoreFault, Tally, Target, Traffic, Unreachable, UnreachableCause, VERSION, Write,
    },
};

pub use self::{
    config::{Config, SendOptions},
    mesh::MeshStatus,
    messenger::Messenger,
    operations::{Claim, Sending},
};
use crate::Address;

/// The numbers in `Token::Messaging`. Streams have those from `FIRST_STREAM_TOKEN`, by slot.
const VERBS_TOKEN: u64 = 0;
const LISTENER_TOKEN: u64 = 1;
/// UDP sockets have these, by rail.
const FIRST_UDP_TOKEN: u64 = 2;
const FIRST_STREAM_TOKEN: u64 = FIRST_UDP_TOKEN + weft_protocol::ud::MAX_RAILS as u64;

/// Something that happened to a [`Messenger`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Event {
    /// A peer has changed.
    #[non_exhaustive]
    Peer {
        /// Its name.
        name: Arc<str>,
        /// What happened.
        change: PeerChange,
    },
    /// A caller was turned away at first contact.
    #[non_exhaustive]
    Refused {
        /// Where it called from.
        caller: Address,
        /// Why.
        refusal: Refusal,
    },
    /// A sender has given up a message for which the inbox had no room.
    #[non_exhaustive]
    NoRoom {
        /// The sender's name.
        origin: Arc<str>,
        /// The message's channel.
        channel: u32,
    },
    /// Two addresses claim one name. Each conflict is reported once while it lasts.
    NameConflict(Arc<NameConflict>),
    /// A port has become usable or unusable, or has another address. These are all of the rails now.
    RailsChanged(Arc<[RailStatus]>),
}

/// A port's UD queue pair, or the UDP socket.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RailStatus {
    /// The port, or UDP.
    pub route: Route,
    /// Its address, as text. Empty if it has a problem.
    pub address: String,
    /// The longest datagram that it takes. 0 if it has a problem.
    pub mtu: u16,
    /// Why it cannot be used.
    pub problem: Option<String>,
}

#[cfg(test)]
mod tests;
