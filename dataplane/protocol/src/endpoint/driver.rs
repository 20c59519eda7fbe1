//! The signals and commands between an endpoint and its driver.

use std::time::Duration;

use super::{Credentials, Domain, End, MAX_EAGER, ReceiveBudget};
use crate::Transport;

/// The settings and shared resources of one connection.
#[derive(Clone)]
pub struct Config {
    pub budget: ReceiveBudget,
    /// The regions that the peer may reach.
    pub domain: Domain,
    /// A peer that is silent for this long is lost.
    pub keepalive: Option<Duration>,
    /// On a listener's side, set only if the reply carries their challenge.
    pub credentials: Option<Credentials>,
    /// On verbs, this side sends a longer message by rendezvous.
    pub max_eager: usize,
    /// Whether an echoing listener drops the messages instead of sending them back.
    pub one_way: bool,
}

impl From<ReceiveBudget> for Config {
    fn from(budget: ReceiveBudget) -> Self {
        Self {
            budget,
            domain: Domain::default(),
            keepalive: None,
            credentials: None,
            max_eager: MAX_EAGER,
            one_way: false,
        }
    }
}

/// What a transport reports. Any signal may come in any state.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Signal<'a> {
    AddressResolved,
    /// The path is not cached, so the route waits for the SA.
    AskingSa,
    /// The SA query has ended, with or without a path.
    AskedSa {
        queued: Duration,
        flight: Duration,
    },
    /// A request can be sent: the route is resolved, or the socket is open.
    Reached,
    /// The listener's reply on TCP, or the private data of its accept on verbs.
    Answered(&'a [u8]),
    /// The private data of a reject on verbs.
    Refused(&'a [u8]),
    Established,
    /// The peer has answered [`Command::Inquire`]: it has no RDMA device.
    PeerLacksVerbs,
    /// Every frame that the transport took has left this node.
    Drained,
    /// The peer will send no more, and may still read.
    Eof,
    Disconnected,
    Failed(End),
}

/// What the driver must do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command {
    /// Drop any earlier attempt, and start to reach the peer.
    Dial {
        transport: Transport,
        timeout: Duration,
    },
    ResolveRoute {
        timeout: Duration,
    },
    SendRequest,
    /// Ask the listener's node over TCP whether it has an RDMA device. The request stays pending.
    Inquire,
    /// Finish the transport's side of an accepted request, then signal `Established`.
    Confirm,
    /// Tell the owner that the connection is established.
    Announce,
    /// The peer is idle and raw, so it cannot answer a PING. Have the transport check within
    /// `timeout` that it is alive.
    Probe {
        timeout: Duration,
    },
    Disconnect,
    /// Free the transport, and tell the owner. Always the last command, and given exactly once.
    Release,
}
