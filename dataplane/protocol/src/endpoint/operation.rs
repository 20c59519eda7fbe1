//! The operations that can be posted to a connection, and their results.

use std::{fmt, sync::Arc};

use bytes::Bytes;

use super::{Atomic, Denial, End, Payload, RemoteRegionInfo, Width};

/// Names an operation on its connection. A later one has a greater id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct OperationId(pub(super) u64);

/// The number of ids from `earlier` to `later`. It is not a method, so that it stays out of the
/// public API of [`OperationId`].
#[inline]
pub fn id_distance(earlier: OperationId, later: OperationId) -> usize {
    later.0.wrapping_sub(earlier.0) as usize
}

/// An operation on its way to a lane. It owns its buffers.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Operation {
    /// A tagged message.
    Send {
        /// What receives match on.
        tag: u64,
        /// The message.
        payload: Payload,
    },
    /// An active message.
    SendActive {
        /// The peer's handler.
        handler: u16,
        /// The message.
        payload: Payload,
    },
    /// A write to the peer's memory.
    Put {
        /// The peer's region.
        region: Arc<str>,
        /// Where in it.
        offset: u64,
        /// What to write.
        payload: Payload,
    },
    /// A read of the peer's memory.
    Get {
        /// The peer's region.
        region: Arc<str>,
        /// Where in it.
        offset: u64,
        /// How many bytes.
        len: usize,
    },
    /// An atomic change to a word of the peer's memory.
    Atomic {
        /// The peer's region.
        region: Arc<str>,
        /// Where in it.
        offset: u64,
        /// The word's size.
        width: Width,
        /// The change.
        atomic: Atomic<u64>,
    },
    /// A query for a region's length and rights.
    Describe {
        /// The peer's region.
        region: Arc<str>,
    },
    /// Holds later operations back until the earlier ones have completed.
    Fence,
    /// Completes when every earlier operation has reached the peer.
    Flush,
    /// Completes when the peer answers a PING. It does not wait for earlier operations.
    Check,
}

/// An [`Operation`] without its arguments.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
#[expect(missing_docs, reason = "they are those of Operation")]
pub enum OperationKind {
    Send,
    SendActive,
    Put,
    Get,
    Atomic,
    Describe,
    Fence,
    Flush,
    Check,
}

impl fmt::Display for OperationKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Send => "send",
            Self::SendActive => "active message",
            Self::Put => "put",
            Self::Get => "get",
            Self::Atomic => "atomic",
            Self::Describe => "describe",
            Self::Fence => "fence",
            Self::Flush => "flush",
            Self::Check => "check",
        })
    }
}

impl Operation {
    /// Which operation it is.
    #[inline]
    pub fn kind(&self) -> OperationKind {
        match self {
            Self::Send { .. } => OperationKind::Send,
            Self::SendActive { .. } => OperationKind::SendActive,
            Self::Put { .. } => OperationKind::Put,
            Self::Get { .. } => OperationKind::Get,
            Self::Atomic { .. } => OperationKind::Atomic,
            Self::Describe { .. } => OperationKind::Describe,
            Self::Fence => OperationKind::Fence,
            Self::Flush => OperationKind::Flush,
            Self::Check => OperationKind::Check,
        }
    }

    /// How many bytes of user data it transfers.
    #[inline]
    pub fn size(&self) -> usize {
        match self {
            Self::Send { payload, .. }
            | Self::SendActive { payload, .. }
            | Self::Put { payload, .. } => payload.len(),
            Self::Get { len, .. } => *len,
            Self::Atomic { width, .. } => width.bytes(),
            Self::Describe { .. } | Self::Fence | Self::Flush | Self::Check => 0,
        }
    }

    pub(super) fn is_message(&self) -> bool {
        matches!(self, Self::Send { .. } | Self::SendActive { .. })
    }
}

/// The output of a successful operation.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Output {
    /// Every operation but those below.
    Nothing,
    /// A get.
    Bytes(Bytes),
    /// An atomic: what the word held before.
    Word(u64),
    /// A describe.
    Region(RemoteRegionInfo),
}

/// Why an operation failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum TransferError {
    /// The connection has ended, or is closing. A put or an atomic may have taken effect all the same.
    #[error("the connection has ended: {0}")]
    Ended(End),
    /// The message, put or get is longer than the connection can carry.
    #[error("the message has {len} bytes, and this connection carries at most {limit}")]
    TooLarge {
        /// Its length.
        len: usize,
        /// The longest that is allowed.
        limit: usize,
    },
    /// Too many operations wait on the connection.
    #[error("the connection's queue is full: the peer is not receiving as fast as this side sends")]
    QueueFull,
    /// The raw protocol has no tags.
    #[error("the raw protocol carries no tags")]
    Tagged,
    /// The connection echoes its messages, so they cannot be received.
    #[error("the connection echoes what it gets, so there is nothing to receive")]
    Echoing,
    /// The raw protocol does not carry this kind of operation.
    #[error("the peer takes no {0}: it speaks the raw protocol")]
    Unsupported(OperationKind),
    /// The peer refused an access to its memory. The connection goes on.
    #[error("the peer refused the access: {0}")]
    Denied(Denial),
    /// It was cancelled before it had any effect.
    #[error("the operation was cancelled")]
    Cancelled,
    /// A proxy overrode it.
    #[error("a proxy refused the operation: {0}")]
    Refused(String),
    /// The RDMA device could not start it, for instance for lack of locked memory. It had no effect,
    /// and the connection goes on.
    #[error("the operation could not start: {0}")]
    NotStarted(String),
}

/// A posted operation and its id.
#[derive(Debug)]
pub(super) struct Posted {
    pub(super) id: OperationId,
    pub(super) operation: Operation,
}
