use std::{fmt, io};

use weft_protocol::listener::BindFailure;

use crate::{
    Address, End, EndCause, Id, InvalidAddress, InvalidRules, OutOfDescriptors, Outcome,
    TransferError, Transport,
};

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. A failed call changes nothing.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An option is out of range.
    #[error("{field} {problem}")]
    Invalid {
        /// The option's name.
        field: &'static str,
        /// What is wrong with it.
        problem: String,
    },
    /// A listener has this name already.
    #[error("a listener named {0:?} already exists")]
    NameTaken(String),
    /// A listener could not bind its address.
    #[error(transparent)]
    Bind(#[from] BindError),
    /// A connection was to come from an address that is not one of this node's.
    #[error("this node does not have the source address {0}")]
    SourceNotLocal(std::net::IpAddr),
    /// No listener has this name.
    #[error("there is no listener named {0:?}")]
    UnknownListener(String),
    /// A region has this name already.
    #[error("a region named {0:?} already exists")]
    RegionExists(String),
    /// No region has this name.
    #[error("there is no region named {0:?}")]
    UnknownRegion(String),
    /// The region would take the worker past [`WorkerConfig::region_memory`](crate::WorkerConfig::region_memory).
    #[error("this node's regions may have {limit} bytes in all, of which {free} are free")]
    RegionMemory {
        /// The bytes that no region has.
        free: u64,
        /// The most that all together may have.
        limit: u64,
    },
    /// A region was to be granted to the listener with this name, on a worker that has no cluster key.
    #[error(
        "this node has no cluster key, so anyone who can reach listener {0:?} could use the region; \
         give the node a key, or say that the grant is public"
    )]
    GrantNeedsKey(String),
    /// The worker has a handler with this id already.
    #[error("handler {0} is already taken")]
    HandlerTaken(u16),
    /// No connection has this id, or it ended long ago.
    #[error("there is no connection {0}")]
    UnknownConnection(Id),
    /// No request has this id, or it ended long ago.
    #[error("there is no waiting request {0}")]
    UnknownRequest(Id),
    /// The request has stopped waiting.
    #[error("request {0} is no longer waiting: it was {1}")]
    RequestEnded(Id, Outcome),
    /// The worker has as many of something as it may.
    #[error("this node already has {limit} {what}, which is its limit")]
    Limit {
        /// What there are too many of.
        what: &'static str,
        /// The most that are allowed.
        limit: usize,
    },
    /// Ended connections hold as many unread messages as they may: those of a listener, the outgoing
    /// ones, or all of the node's.
    #[error(
        "{connections} ended connections hold {bytes} bytes of unread messages; receive or discard them"
    )]
    UnreadMessages {
        /// How many such connections there are.
        connections: usize,
        /// The bytes of their messages.
        bytes: u64,
    },
    /// The process has no file descriptor to spare.
    #[error(transparent)]
    OutOfDescriptors(#[from] OutOfDescriptors),
    /// The connection has ended.
    #[error(transparent)]
    Ended(#[from] End),
    /// An operation on a connection failed.
    #[error(transparent)]
    Transfer(#[from] TransferError),
    /// The worker is draining, or its thread has stopped.
    #[error("the worker is stopping")]
    Stopped,
    /// A job panicked. The worker goes on.
    #[error("the job panicked on the worker")]
    Panicked,
    /// The system refused a resource.
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl Error {
    pub(crate) fn invalid(field: &'static str, problem: impl Into<String>) -> Self {
        Self::Invalid { field, problem: problem.into() }
    }
}

impl From<InvalidRules> for Error {
    fn from(error: InvalidRules) -> Self {
        Self::invalid(error.field, error.problem)
    }
}

impl From<InvalidAddress> for Error {
    fn from(error: InvalidAddress) -> Self {
        Self::invalid("address", format!("is not valid: {error}"))
    }
}

/// The ways in which binding fails.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum BindErrorKind {
    /// Something else has the port.
    AddressInUse,
    /// The address is not one of this node's.
    AddressNotLocal,
    /// No RDMA device has the address.
    NoDevice,
    /// The port is privileged, or the device cannot be opened.
    PermissionDenied,
    /// The process has no file descriptor to spare.
    OutOfDescriptors,
    /// Anything else.
    Other,
}

/// A listener could not bind its address.
#[derive(Clone, Debug, thiserror::Error)]
#[error("cannot listen on {address} with {transport}: {detail}")]
#[non_exhaustive]
pub struct BindError {
    /// The kind of failure.
    pub kind: BindErrorKind,
    /// The transport that failed.
    pub transport: Transport,
    /// The address.
    pub address: Address,
    /// The cause, as text for people.
    pub detail: String,
}

/// The part of a [`BindError`] that a transport knows.
#[derive(Clone, Debug)]
pub(crate) struct BindProblem {
    pub(crate) kind: BindErrorKind,
    pub(crate) detail: String,
}

impl BindProblem {
    pub(crate) fn new(kind: BindErrorKind, detail: impl fmt::Display) -> Self {
        Self { kind, detail: detail.to_string() }
    }

    pub(crate) fn port_in_use() -> Self {
        Self::new(BindErrorKind::AddressInUse, "the port is already in use")
    }
}

impl From<io::Error> for BindProblem {
    fn from(error: io::Error) -> Self {
        if let Some(shortage) = OutOfDescriptors::behind(&error) {
            return Self::new(BindErrorKind::OutOfDescriptors, shortage);
        }
        match error.kind() {
            io::ErrorKind::AddrInUse => Self::port_in_use(),
            io::ErrorKind::AddrNotAvailable => Self::new(BindErrorKind::AddressNotLocal, error),
            io::ErrorKind::PermissionDenied => Self::new(BindErrorKind::PermissionDenied, error),
            _ => Self::new(BindErrorKind::Other, error),
        }
    }
}

impl From<End> for BindProblem {
    fn from(end: End) -> Self {
        let kind = match end.cause() {
            EndCause::NoDevice => BindErrorKind::NoDevice,
            EndCause::OutOfDescriptors => BindErrorKind::OutOfDescriptors,
            _ => BindErrorKind::Other,
        };
        Self::new(kind, end)
    }
}

impl BindFailure for BindError {
    fn is_no_device(&self) -> bool {
        self.kind == BindErrorKind::NoDevice
    }

    fn is_port_in_use(&self) -> bool {
        self.kind == BindErrorKind::AddressInUse
    }
}
