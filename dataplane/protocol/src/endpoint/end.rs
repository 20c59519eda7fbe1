use std::fmt;

use crate::handshake::Rejection;

/// The ways in which a connection ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum EndCause {
    /// This side closed it, after sending everything.
    Closed,
    /// The peer closed it.
    PeerClosed,
    /// This side closed it by force.
    Aborted,
    /// A weft listener decided against it.
    Rejected,
    /// The peer refused it without a reason.
    Refused,
    /// The host answered, and nothing listens on the port.
    NobodyListening,
    /// The host could not be reached.
    Unreachable,
    /// The peer was reached, and did not respond in time.
    TimedOut,
    /// No RDMA device leads to the address.
    NoDevice,
    /// The peer went away without closing.
    PeerLost,
    /// The local RDMA device was removed, or failed.
    DeviceRemoved,
    /// The peer broke the protocol.
    ProtocolError,
    /// This node failed, for instance for lack of locked memory.
    LocalError,
    /// The two sides could not prove to each other that they share a cluster key.
    WrongKey,
    /// This node had no file descriptor to spare.
    OutOfDescriptors,
}

impl EndCause {
    /// False when one side chose to close the connection.
    pub fn is_failure(self) -> bool {
        !matches!(self, Self::Closed | Self::PeerClosed | Self::Aborted)
    }

    /// Whether it is certain that no listener saw the request, so that another transport may be
    /// tried.
    pub(super) fn allows_fallback(self) -> bool {
        matches!(self, Self::NoDevice | Self::Unreachable | Self::NobodyListening)
    }

    fn summary(self) -> &'static str {
        match self {
            Self::Closed => "closed",
            Self::PeerClosed => "closed by the peer",
            Self::Aborted => "closed by force",
            Self::Rejected => "rejected",
            Self::Refused => "refused without a reason",
            Self::NobodyListening => "nobody is listening",
            Self::Unreachable => "unreachable",
            Self::TimedOut => "timed out",
            Self::NoDevice => "no RDMA device",
            Self::PeerLost => "the peer went away without closing",
            Self::DeviceRemoved => "the RDMA device was removed",
            Self::ProtocolError => "protocol error",
            Self::LocalError => "this node failed",
            Self::WrongKey => "wrong cluster key",
            Self::OutOfDescriptors => "the node has run out of file descriptors",
        }
    }
}

/// Why a connection ended. It displays as the cause with its details, which may quote the peer's
/// text.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct End {
    cause: EndCause,
    detail: String,
    rejection: Option<Rejection>,
    peer_silent: bool,
}

impl End {
    #[doc(hidden)]
    pub fn new(cause: EndCause, detail: impl fmt::Display) -> Self {
        Self { cause, detail: detail.to_string(), rejection: None, peer_silent: false }
    }

    #[doc(hidden)]
    pub fn silence(detail: impl fmt::Display) -> Self {
        Self { peer_silent: true, ..Self::new(EndCause::PeerLost, detail) }
    }

    pub(super) fn rejected(rejection: Rejection) -> Self {
        Self { rejection: Some(rejection), ..EndCause::Rejected.into() }
    }

    /// The kind of end.
    pub fn cause(&self) -> EndCause {
        self.cause
    }

    /// The listener's refusal, for [`EndCause::Rejected`].
    pub fn rejection(&self) -> Option<&Rejection> {
        self.rejection.as_ref()
    }

    /// For [`EndCause::PeerLost`], whether the cause was a keepalive timeout.
    pub fn is_peer_silent(&self) -> bool {
        self.peer_silent
    }
}

impl From<EndCause> for End {
    fn from(cause: EndCause) -> Self {
        Self::new(cause, "")
    }
}

impl fmt::Display for End {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.rejection, self.detail.as_str()) {
            (Some(rejection), _) => rejection.fmt(f),
            (None, "") => f.write_str(self.cause.summary()),
            (None, detail) if self.cause == EndCause::NoDevice => f.write_str(detail),
            (None, detail) => write!(f, "{}: {detail}", self.cause.summary()),
        }
    }
}

impl std::error::Error for End {}
