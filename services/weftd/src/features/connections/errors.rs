//! The failures of connections and of their operations, as the API gives them.

use weft::{Denial, Id, TransferError};
use weft_base::{
    error::{ApiError, Code, CommonReason, Reason, failure, invalid},
    reasons,
};
use weft_proto::v1;

use super::convert::{self, transport_name};
use crate::dataplane::{
    enums::ProtoEnum,
    errors::{WorkerReason, end_reason},
};

reasons! {
    pub(super) enum ConnectionReason {
        /// The connection sends its messages back, so there are none to receive.
        Echoing = "ECHOING", FailedPrecondition;
        /// The connection is raw.
        NotSupported = "NOT_SUPPORTED", FailedPrecondition;
        /// A purge cancelled the operation before it began.
        Purged = "PURGED", Aborted;
        /// The device could not start the operation, for instance for lack of locked memory. The
        /// connection goes on.
        NotStarted = "NOT_STARTED", ResourceExhausted;
        /// The peer has no such region, or has not granted it to this connection.
        RegionNotGranted = "REGION_NOT_GRANTED", NotFound;
        /// The grant lacks that right.
        NoRight = "NO_RIGHT", PermissionDenied;
        /// The access passes the region's end.
        OutOfBounds = "OUT_OF_BOUNDS", OutOfRange;
        /// An atomic's offset is not a multiple of its size.
        Misaligned = "MISALIGNED", OutOfRange;
        /// Another device, or the CPU, serves the region's atomics.
        AtomicsElsewhere = "ATOMICS_ELSEWHERE", FailedPrecondition;
        /// The peer or its device refused the access for another reason.
        AccessRefused = "ACCESS_REFUSED", FailedPrecondition;
    }
}

/// The not-found error of ExplainConnection, which lists the cases that leave no record.
pub(crate) fn unrecorded_connection(id: Id) -> ApiError {
    let message = format_args!(
        "there is no record of a connection {id}. There is none of a request that was refused \
         before weftd restarted or long ago (see the events), of a connection made just before \
         weftd was killed, or of one beyond history.max_connections"
    );
    failure(WorkerReason::ConnectionNotFound, message, &[])
}

/// The error for a connection that was never established.
pub(crate) fn connect_error(connection: &v1::Connection, end: &v1::ConnectionEnd) -> ApiError {
    let mut message = format!(
        "cannot connect to {} over {}: {}",
        connection.peer_address,
        transport_name(connection.transport),
        end.message
    );
    // A rejection omits the fallbacks, so that the listener's reason comes last.
    for fallback in connection.fallbacks.iter().filter(|_| end.cause() != v1::EndCause::Rejected) {
        message +=
            &format!(" (and over {}: {})", transport_name(fallback.transport), fallback.message);
    }
    let code = match end.cause() {
        v1::EndCause::Rejected | v1::EndCause::WrongKey => Code::PermissionDenied,
        v1::EndCause::TimedOut => Code::DeadlineExceeded,
        v1::EndCause::NoDevice | v1::EndCause::ProtocolError => Code::FailedPrecondition,
        v1::EndCause::Closed | v1::EndCause::Aborted => Code::Aborted,
        v1::EndCause::LocalError => Code::Internal,
        v1::EndCause::OutOfDescriptors => Code::ResourceExhausted,
        _ => Code::Unavailable,
    };
    with_end(code, message, &connection.id, end)
}

pub(super) fn already_ended(id: &str, end: &v1::ConnectionEnd) -> ApiError {
    let message = format!("connection {id} has ended: {}", end.message);
    with_end(Code::FailedPrecondition, message, id, end)
}

pub(crate) fn transfer_error(id: Id, error: TransferError) -> ApiError {
    let reason: Reason = match &error {
        TransferError::Ended(end) => return already_ended(&id.to_string(), &convert::end(end)),
        TransferError::TooLarge { .. } => return invalid("data", error),
        TransferError::Tagged => return invalid("tag", error),
        TransferError::QueueFull => WorkerReason::QueueFull.into(),
        TransferError::Echoing => ConnectionReason::Echoing.into(),
        TransferError::Unsupported(_) => ConnectionReason::NotSupported.into(),
        TransferError::Cancelled => ConnectionReason::Purged.into(),
        TransferError::NotStarted(_) => ConnectionReason::NotStarted.into(),
        TransferError::Denied(denial) => match denial {
            Denial::NoSuchRegion => ConnectionReason::RegionNotGranted.into(),
            Denial::NoRight => ConnectionReason::NoRight.into(),
            Denial::OutOfBounds { .. } => ConnectionReason::OutOfBounds.into(),
            Denial::Misaligned => ConnectionReason::Misaligned.into(),
            Denial::AtomicsElsewhere => ConnectionReason::AtomicsElsewhere.into(),
            _ => ConnectionReason::AccessRefused.into(),
        },
        _ => CommonReason::LocalError.into(),
    };
    failure(reason, error, &[])
}

fn with_end(code: Code, message: String, id: &str, end: &v1::ConnectionEnd) -> ApiError {
    let mut metadata = vec![("connection_id", id)];
    if end.cause() == v1::EndCause::Rejected {
        let cause =
            weft::RejectCause::from_number(end.reject_cause).map_or("UNSPECIFIED", ProtoEnum::name);
        metadata.extend([("reject_cause", cause), ("reject_reason", &end.reject_reason)]);
    }
    failure(end_reason(code, end.cause()), message, &metadata)
}
