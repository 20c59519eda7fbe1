//! The errors of calls, messages, pings and sessions.

use std::{fmt, net::SocketAddr, sync::Arc, time::Duration};

use super::{VERSION, intake::MAX_OPEN};

/// In [`Failure::Unreachable`], for a dial that was never connected.
pub(super) const NO_ANSWER: &str = "no answer in time";
/// The same for one that the peer's kernel accepted.
pub(super) const NOT_READING: &str = "its host took the connection, and it gave no answer in time";

/// Why a call was refused. It had no effect.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum CallError {
    #[error("there is no such peer")]
    UnknownPeer,
    #[error("a peer's name is up to 253 letters, digits, `-`, `_` and `.`")]
    InvalidName,
    #[error("that is this node's own name")]
    OwnName,
    #[error("a peer's address needs a host and a port, and any interface that it names must exist")]
    InvalidAddress,
    #[error("without a cluster key, peers must be on loopback")]
    NeedsKey,
    #[error("this node has as many peers as it may")]
    TooManyPeers,
    #[error("this node has no such rail")]
    UnknownRail,
    #[error("a message may have at most 64 MiB")]
    TooLarge,
    #[error("too much is waiting to be sent already")]
    QueueFull,
    #[error("this node is stopping")]
    Stopping,
}

/// Why a message, a ping or a session failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Failure {
    #[error("timed out: {0}")]
    TimedOut(Stall),
    #[error("cancelled")]
    Cancelled,
    #[error("the message is larger than the peer's inbox could ever hold")]
    TooLargeForPeer,
    #[error("the peer's inbox is full, and the receiver that waited for the message has left")]
    ReceiverLeft,
    #[error(
        "the peer cannot take the message yet, and {MAX_OPEN} are waiting there, so it gave way to \
         another channel"
    )]
    TooManyWaiting,
    #[error("the peer has no rail that this port could reach")]
    NoPath,
    #[error("the peer's streams cannot be reached: {0}")]
    Unreachable(Arc<str>),
    #[error("the peer refused contact: {0}")]
    Refused(Refusal),
    #[error("the peer did not prove that it has the cluster key")]
    Impostor,
    #[error("the peer refused contact: {0}")]
    NameInUse(Arc<NameConflict>),
    #[error(
        "the peer speaks version {0} of the messaging protocol, and this node version {VERSION}"
    )]
    OtherVersion(u8),
    #[error("the peer cannot be dialled: {0}")]
    OutOfDescriptors(Arc<str>),
    #[error("the peer was given another address")]
    Readdressed,
    #[error("the peer acknowledged nothing for {0:?}")]
    Silent(Duration),
    #[error("the peer restarted")]
    Restarted,
    #[error("the peer had given this node up, and began a new session")]
    Reset,
    #[error("the peer said goodbye")]
    Left,
    #[error("the peer broke the protocol: {0}")]
    Violation(&'static str),
    #[error("the peer was removed")]
    Removed,
    #[error("this node began or ceased to require a cluster key")]
    Rekeyed,
    #[error("this node is stopping")]
    Stopped,
}

/// What a message or a ping was waiting for when its time ran out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Stall {
    #[error("first contact with the peer has not succeeded")]
    NoContact,
    #[error("the peer is not answering")]
    NoAnswer,
    #[error("the peer's inbox has no room for this channel")]
    InboxFull,
    #[error("data was still on its way")]
    InTransit,
    #[error("the peer has neither stored the message nor had it acknowledged")]
    NotStored,
    #[error("other channels have as many messages waiting at the peer as it takes")]
    WindowFull,
    #[error("no receiver took the message, and {0}")]
    CannotStore(StoreFault),
}

/// Why a node cannot store messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum StoreFault {
    #[error("the peer's disk is full")]
    DiskFull,
    #[error("the peer cannot write to its disk")]
    Other,
}

/// Two addresses that claim one name.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct NameConflict {
    /// The name.
    pub name: Arc<str>,
    /// Where the name was known to be, and the address that claimed it too.
    pub addresses: [SocketAddr; 2],
    /// Whether two running nodes have the name. If not, it was added as a peer at the first address,
    /// where no node of that name answers.
    pub both_answer: bool,
}

impl fmt::Display for NameConflict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, addresses: [first, second], both_answer } = self;
        match both_answer {
            true => write!(f, "two nodes are named {name}, at {first} and at {second}"),
            false => write!(
                f,
                "the node at {second} is named {name}, but {name} was added as a peer at {first}, \
                 where no such node answers"
            ),
        }
    }
}

/// Why a message was not delivered.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{cause}{}", if *.may_arrive { "; the message may have arrived all the same" } else { "" })]
#[non_exhaustive]
pub struct SendFailure {
    /// What went wrong.
    pub cause: Failure,
    /// False if it is certain that no receiver ever gets the message.
    pub may_arrive: bool,
}

/// Why a node turns a caller away at first contact. The numbers are those on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Refusal {
    #[error("for a reason that this version does not know")]
    Other = 0,
    #[error("the two nodes have no cluster key id in common")]
    NoCommonKey = 1,
    #[error("the two nodes have different secrets under one key id")]
    WrongKey = 2,
    #[error("the node at that address has another name")]
    WrongName = 3,
    #[error("the node that was called has as many peers as it may")]
    TooManyPeers = 4,
    /// It is sent as a stream's header, which every version can read.
    #[error("the two nodes speak different versions of the messaging protocol")]
    OtherVersion = 255,
}

impl Refusal {
    pub(super) fn from_wire(code: u8) -> Self {
        let known = [Self::NoCommonKey, Self::WrongKey, Self::WrongName, Self::TooManyPeers];
        known.into_iter().find(|&refusal| refusal as u8 == code).unwrap_or(Self::Other)
    }
}
