//! The library's errors, as the API gives them.

use std::fmt::Display;

use weft::{BindErrorKind, Error, Id};
use weft_base::{
    error::{ApiError, Code, CommonReason, Reason, failure, invalid, stopping},
    reasons,
};
use weft_proto::v1;

use super::enums::ProtoEnum;

reasons! {
    pub(crate) enum WorkerReason {
        /// The worker thread did not start the call in time.
        WorkerStuck = "WORKER_STUCK", Unavailable;
        /// The name server gave no answer about an address's host.
        NameLookupFailed = "NAME_LOOKUP_FAILED", Unavailable;
        /// Only the [configuration file](../configuration.md#declared-state) can remove this
        /// listener or peer. `place` in the metadata gives the line.
        DeclaredInFile = "DECLARED_IN_FILE", FailedPrecondition;
        /// No listener has that name, or a watched listener was deleted.
        ListenerNotFound = "LISTENER_NOT_FOUND", NotFound;
        /// No request has that id.
        RequestNotFound = "REQUEST_NOT_FOUND", NotFound;
        /// The request has stopped waiting, and the message says how.
        RequestEnded = "REQUEST_ENDED", FailedPrecondition;
        /// The port is taken.
        AddressInUse = "ADDRESS_IN_USE", FailedPrecondition;
        /// The node does not have the listener's address, or a connection's `source_ip`.
        AddressNotLocal = "ADDRESS_NOT_LOCAL", FailedPrecondition;
        /// The port needs privileges.
        BindNotPermitted = "BIND_NOT_PERMITTED", FailedPrecondition;
        /// Binding failed in another way.
        BindFailed = "BIND_FAILED", Internal;
        /// No transport has a device for the address, a connection's `port` is missing or has no IP
        /// address, or the node has no InfiniBand port to look up paths from.
        NoDevice = "NO_DEVICE", FailedPrecondition;
        /// Neither the worker nor the history has that id.
        ConnectionNotFound = "CONNECTION_NOT_FOUND", NotFound;
        /// [Ended connections](../connections.md#unread-messages-of-ended-connections) hold too
        /// many unread messages for a connect or an accept. Receive or discard them.
        UnreadMessages = "UNREAD_MESSAGES", ResourceExhausted;
        /// This node has no region with that name.
        RegionNotFound = "REGION_NOT_FOUND", NotFound;
        /// This node's regions would exceed `connections.region_memory`.
        RegionMemoryExhausted = "REGION_MEMORY_EXHAUSTED", ResourceExhausted;
        /// The node has no cluster key, and the grant to a listener is not `public`.
        GrantNeedsKey = "GRANT_NEEDS_KEY", FailedPrecondition;
        /// Too many operations or receives wait on this connection, messages on this channel, or
        /// pings for this peer, or the outbox is full. Nothing was sent.
        QueueFull = "QUEUE_FULL", ResourceExhausted;
        /// The operation had no effect, so it is safe to repeat.
        OperationTimedOut = "OPERATION_TIMED_OUT", DeadlineExceeded;
        /// No message came in time.
        ReceiveTimedOut = "RECEIVE_TIMED_OUT", DeadlineExceeded;
        /// The client did not acknowledge the message, which can be received again.
        NotAcknowledged = "NOT_ACKNOWLEDGED", Aborted;
    }
}

pub(crate) fn library_error(error: Error) -> ApiError {
    let reason: Reason = match &error {
        Error::Invalid { field, problem } => return invalid(field, problem),
        Error::Stopped => return stopping(),
        Error::UnknownConnection(id) => return unknown_connection(*id),
        Error::Ended(end) => {
            let message = format!("the connection has ended: {end}");
            return failure(end_reason(Code::FailedPrecondition, end.cause().api()), message, &[]);
        }
        Error::UnknownRegion(_) => WorkerReason::RegionNotFound.into(),
        Error::RegionMemory { .. } => WorkerReason::RegionMemoryExhausted.into(),
        Error::NameTaken(_) | Error::RegionExists(_) => CommonReason::NameTaken.into(),
        Error::Bind(error) => match error.kind {
            BindErrorKind::AddressInUse => WorkerReason::AddressInUse.into(),
            BindErrorKind::AddressNotLocal => WorkerReason::AddressNotLocal.into(),
            BindErrorKind::NoDevice => WorkerReason::NoDevice.into(),
            BindErrorKind::PermissionDenied => WorkerReason::BindNotPermitted.into(),
            BindErrorKind::OutOfDescriptors => CommonReason::OutOfDescriptors.into(),
            _ => WorkerReason::BindFailed.into(),
        },
        Error::SourceNotLocal(_) => WorkerReason::AddressNotLocal.into(),
        Error::UnknownListener(_) => WorkerReason::ListenerNotFound.into(),
        Error::UnknownRequest(_) => WorkerReason::RequestNotFound.into(),
        Error::RequestEnded(..) => WorkerReason::RequestEnded.into(),
        Error::Limit { .. } => CommonReason::LimitReached.into(),
        Error::UnreadMessages { .. } => WorkerReason::UnreadMessages.into(),
        Error::OutOfDescriptors(_) => CommonReason::OutOfDescriptors.into(),
        Error::GrantNeedsKey(_) => WorkerReason::GrantNeedsKey.into(),
        _ => CommonReason::LocalError.into(),
    };
    failure(reason, error, &[])
}

pub(crate) fn unknown_connection(id: Id) -> ApiError {
    failure(WorkerReason::ConnectionNotFound, format_args!("there is no connection {id}"), &[])
}

pub(crate) fn reused_request_id(made: impl Display) -> ApiError {
    invalid("request_id", format_args!("was already used, with other arguments, for {made}"))
}

/// Converts an error about options nested in the request's field `parent`.
pub(crate) fn error_within(parent: &str, error: Error) -> ApiError {
    match error {
        Error::Invalid { field, problem } => invalid(&format!("{parent}.{field}"), problem),
        error => library_error(error),
    }
}

/// Makes an error reason from a connection's end cause. The code depends on the call.
pub(crate) fn end_reason(code: Code, cause: v1::EndCause) -> Reason {
    Reason { name: cause.as_str_name().trim_start_matches("END_CAUSE_"), code, cause: "" }
}
