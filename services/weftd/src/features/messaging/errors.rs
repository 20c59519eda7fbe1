//! The messenger's errors, as the API gives them.

use weft::messaging::{CallError, Failure, Refusal, SendFailure, Stall, StoreFault};
use weft_base::{
    error::{ApiError, CommonReason, Reason, failure, invalid, stopping},
    reasons,
};

use crate::dataplane::errors::WorkerReason;

reasons! {
    pub(super) enum PeerReason {
        /// weftd was started without `--peer-listen`.
        MessagingOff = "MESSAGING_OFF", FailedPrecondition;
        /// No peer has that name.
        PeerNotFound = "PEER_NOT_FOUND", NotFound;
        /// The peer is beyond loopback, and this node has no cluster key.
        KeyRequired = "KEY_REQUIRED", FailedPrecondition;
        /// A message's timeout passed. The error says what it was waiting for.
        MessageTimedOut = "MESSAGE_TIMED_OUT", DeadlineExceeded;
        /// A ping's timeout passed.
        PingTimedOut = "PING_TIMED_OUT", DeadlineExceeded;
        /// The timeout passed while no receiver took the message, and the peer's disk was full.
        PeerDiskFull = "PEER_DISK_FULL", ResourceExhausted;
        /// The same, for any other failure to write. The peer's event `messaging.store_failed` says
        /// which.
        PeerDiskFailed = "PEER_DISK_FAILED", Unavailable;
        /// The client cancelled a `cancellable` message.
        MessageCancelled = "MESSAGE_CANCELLED", Cancelled;
        /// The peer's inbox could never hold the message.
        TooLargeForPeer = "TOO_LARGE_FOR_PEER", FailedPrecondition;
        /// A ping asked for a rail that this node lacks, or that has no partner on the peer.
        NoPath = "NO_PATH", FailedPrecondition;
        /// No stream could be opened to the peer within `messaging.peer_timeout`.
        PeerUnreachable = "PEER_UNREACHABLE", Unavailable;
        /// The peer answered nothing for `messaging.peer_timeout`.
        PeerSilent = "PEER_SILENT", Unavailable;
        /// The peer restarted.
        PeerRestarted = "PEER_RESTARTED", Unavailable;
        /// The peer had given this node up.
        PeerReset = "PEER_RESET", Unavailable;
        /// The peer said goodbye.
        PeerLeft = "PEER_LEFT", Unavailable;
        /// The nodes have no key id in common, or different secrets under one.
        KeyMismatch = "KEY_MISMATCH", PermissionDenied;
        /// The node at that address has another name.
        NameMismatch = "NAME_MISMATCH", FailedPrecondition;
        /// The peer knows this node's name [at another
        /// address](../messaging.md#two-nodes-with-one-name).
        NameInUse = "NAME_IN_USE", FailedPrecondition;
        /// The peer speaks another version of the messaging protocol.
        PeerOtherVersion = "PEER_OTHER_VERSION", FailedPrecondition;
        /// The other node has as many peers as it may.
        PeerFull = "PEER_FULL", ResourceExhausted;
        /// A newer weftd refused, for a reason that this one does not know.
        PeerRefused = "PEER_REFUSED", PermissionDenied;
        /// The peer broke the protocol.
        ProtocolError = "PROTOCOL_ERROR", FailedPrecondition;
        /// The peer was deleted.
        PeerDeleted = "PEER_DELETED", Aborted;
        /// The peer was given another address.
        PeerReaddressed = "PEER_READDRESSED", Aborted;
        /// This node began or ceased to have a cluster key.
        KeysChanged = "KEYS_CHANGED", Aborted;
        /// Only in a peer's `last_error`: its host is being looked up, or the event `peer.unusable`
        /// says why it cannot be added.
        PeerUnusable = "PEER_UNUSABLE", Unavailable;
    }
}

pub(crate) fn messaging_off() -> ApiError {
    let message = "messaging is off, since weftd was started without --peer-listen";
    failure(PeerReason::MessagingOff, message, &[])
}

pub(crate) fn call_error(peer: &str, error: CallError) -> ApiError {
    let reason: Reason = match error {
        CallError::UnknownPeer => {
            let message = format!("there is no peer named {peer:?}");
            return failure(PeerReason::PeerNotFound, message, &[]);
        }
        CallError::InvalidName | CallError::OwnName => return invalid("peer.name", error),
        CallError::InvalidAddress => return invalid("peer.address", error),
        CallError::TooLarge => return invalid("length", error),
        CallError::Stopping => return stopping(),
        CallError::NeedsKey => PeerReason::KeyRequired.into(),
        CallError::UnknownRail => PeerReason::NoPath.into(),
        CallError::TooManyPeers => CommonReason::LimitReached.into(),
        CallError::QueueFull => WorkerReason::QueueFull.into(),
        _ => CommonReason::LocalError.into(),
    };
    failure(reason, error, &[])
}

pub(crate) fn send_error(peer: &str, channel: u32, error: &SendFailure) -> ApiError {
    let reason: Reason = classify(&error.cause);
    let (may_arrive, verdict) = match error.may_arrive {
        true => ("true", "it may arrive all the same"),
        false => ("false", "it will never arrive"),
    };
    let message = format!(
        "the message to {peer} on channel {channel} was not confirmed: {}; {verdict}",
        error.cause
    );
    failure(reason, message, &[("peer", peer), ("may_arrive", may_arrive)])
}

pub(crate) fn ping_error(peer: &str, error: &Failure) -> ApiError {
    let reason: Reason = match error {
        Failure::TimedOut(_) => PeerReason::PingTimedOut.into(),
        _ => classify(error),
    };
    failure(reason, format!("cannot ping {peer}: {error}"), &[("peer", peer)])
}

pub(super) fn classify(failure: &Failure) -> Reason {
    match failure {
        Failure::TimedOut(Stall::CannotStore(StoreFault::DiskFull)) => {
            PeerReason::PeerDiskFull.into()
        }
        Failure::TimedOut(Stall::CannotStore(_)) => PeerReason::PeerDiskFailed.into(),
        Failure::NameInUse(_) => PeerReason::NameInUse.into(),
        Failure::OtherVersion(_) => PeerReason::PeerOtherVersion.into(),
        Failure::OutOfDescriptors(_) => CommonReason::OutOfDescriptors.into(),
        Failure::Readdressed => PeerReason::PeerReaddressed.into(),
        Failure::TimedOut(_) => PeerReason::MessageTimedOut.into(),
        Failure::Cancelled => PeerReason::MessageCancelled.into(),
        Failure::TooLargeForPeer => PeerReason::TooLargeForPeer.into(),
        Failure::NoPath => PeerReason::NoPath.into(),
        Failure::Unreachable(_) => PeerReason::PeerUnreachable.into(),
        Failure::Refused(Refusal::NoCommonKey | Refusal::WrongKey) | Failure::Impostor => {
            PeerReason::KeyMismatch.into()
        }
        Failure::Refused(Refusal::WrongName) => PeerReason::NameMismatch.into(),
        Failure::Refused(Refusal::TooManyPeers) => PeerReason::PeerFull.into(),
        Failure::Refused(_) => PeerReason::PeerRefused.into(),
        Failure::Silent(_) => PeerReason::PeerSilent.into(),
        Failure::Restarted => PeerReason::PeerRestarted.into(),
        Failure::Reset => PeerReason::PeerReset.into(),
        Failure::Left => PeerReason::PeerLeft.into(),
        Failure::Violation(_) => PeerReason::ProtocolError.into(),
        Failure::Removed => PeerReason::PeerDeleted.into(),
        Failure::Rekeyed => PeerReason::KeysChanged.into(),
        Failure::Stopped => CommonReason::Stopping.into(),
        _ => CommonReason::LocalError.into(),
    }
}
