//! Reads the details of a failed call.

use tonic::{Code, Status};
use tonic_types::{ErrorInfo, StatusExt};

/// The field that an INVALID_ARGUMENT blames, which its plain message must name too.
#[track_caller]
pub(crate) fn bad_field(status: &Status) -> String {
    assert_eq!(status.code(), Code::InvalidArgument, "{status:?}");
    let Some(details) = status.get_details_bad_request() else {
        panic!("no BadRequest in {status:?}")
    };
    let field = details.field_violations[0].field.clone();
    assert!(status.message().contains(&field), "{status:?}");
    field
}

/// The stable reason of a failure, such as `ADDRESS_IN_USE`.
#[track_caller]
pub(crate) fn error_reason(status: &Status) -> String {
    error_info(status).reason
}

#[track_caller]
pub(crate) fn error_metadata(status: &Status, key: &str) -> Option<String> {
    error_info(status).metadata.remove(key)
}

#[track_caller]
fn error_info(status: &Status) -> ErrorInfo {
    let Some(info) = status.get_details_error_info() else { panic!("no ErrorInfo in {status:?}") };
    assert_eq!(info.domain, weft_proto::ERROR_DOMAIN);
    info
}
