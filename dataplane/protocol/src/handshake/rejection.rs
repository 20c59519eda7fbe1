use std::fmt;

/// Why a listener refused a request. The numbers are its wire codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, thiserror::Error)]
#[non_exhaustive]
pub enum RejectCause {
    /// The listener's owner decided against it.
    #[error("rejected by the listener's operator")]
    Operator = 1,
    /// The listener's policy is to reject.
    #[error("rejected by the listener's policy")]
    Policy = 2,
    /// The client is outside the allow-list.
    #[error("rejected because the client's address is not on the listener's allow-list")]
    NotAllowed = 3,
    /// The backlog was full.
    #[error("rejected because the listener's backlog is full")]
    BacklogFull = 4,
    /// Nobody decided in time.
    #[error("rejected because nobody decided in time")]
    Expired = 5,
    /// The listener was closed.
    #[error("rejected because the listener was closed")]
    ListenerClosed = 6,
    /// The client speaks another protocol or version.
    #[error("rejected because the listener speaks another protocol")]
    Incompatible = 7,
    /// The listener's node could not set up another connection.
    #[error("rejected because the listener's node lacks the resources")]
    NoResources = 8,
    /// The listener's node has a cluster key, and the client has none.
    #[error("rejected because the listener requires a cluster key")]
    KeyRequired = 9,
    /// A newer peer gave a cause that this version does not know.
    #[error("rejected by the listener")]
    Unknown = 255,
}

impl RejectCause {
    pub(super) fn from_code(code: u8) -> Self {
        use RejectCause::*;
        [
            Operator,
            Policy,
            NotAllowed,
            BacklogFull,
            Expired,
            ListenerClosed,
            Incompatible,
            NoResources,
            KeyRequired,
        ]
        .into_iter()
        .find(|cause| *cause as u8 == code)
        .unwrap_or(Unknown)
    }
}

/// A listener's refusal.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Rejection {
    /// The kind of refusal.
    pub cause: RejectCause,
    /// The listener's reason. May be empty.
    pub reason: String,
}

impl Rejection {
    #[doc(hidden)]
    pub fn new(cause: RejectCause, reason: impl Into<String>) -> Self {
        Self { cause, reason: reason.into() }
    }
}

impl From<RejectCause> for Rejection {
    fn from(cause: RejectCause) -> Self {
        Self::new(cause, "")
    }
}

impl fmt::Display for Rejection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.reason.as_str() {
            "" => write!(f, "{}", self.cause),
            reason => write!(f, "{}: {reason}", self.cause),
        }
    }
}
