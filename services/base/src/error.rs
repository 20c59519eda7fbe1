//! Why a call failed. This is the one place that makes a gRPC status; common.proto says what one holds.

use std::{collections::HashMap, fmt::Display, fs::File};

use bytes::Bytes;
use nix::{
    libc::{EMFILE, ENFILE},
    sys::resource::Resource,
};
use tonic::Status;
use tonic_types::{ErrorDetails, StatusExt};
use weft_proto::ERROR_DOMAIN;

use crate::text::clip;

pub use tonic::Code;

pub type Result<T, E = ApiError> = std::result::Result<T, E>;

/// A status travels in headers, of which clients accept as little as 8 KiB, and its text may quote
/// the request. Encoding can triple it.
///
/// Limit (Events and logs): Length of an error's message.
/// Past it: The message is truncated.
const MAX_MESSAGE_BYTES: usize = 1024;
const MAX_METADATA_BYTES: usize = 256;

/// One value of an enum that [`reasons!`](crate::reasons) defines.
#[derive(Clone, Copy, Debug)]
pub struct Reason {
    pub name: &'static str,
    pub code: Code,
    /// For the manual.
    pub cause: &'static str,
}

/// Defines an enum of error reasons. Each row has its cause as a comment, its name and its code.
#[macro_export]
macro_rules! reasons {
    ($vis:vis enum $type:ident { $($(#[doc = $cause:literal])+ $variant:ident = $name:literal, $code:ident;)+ }) => {
        #[derive(Clone, Copy)]
        $vis enum $type { $($(#[doc = $cause])+ $variant,)+ }

        impl $type {
            $vis const ALL: &[$crate::error::Reason] = &[$($crate::error::Reason {
                name: $name,
                code: $crate::error::Code::$code,
                cause: concat!($($cause),+),
            }),+];
        }

        impl From<$type> for $crate::error::Reason {
            fn from(reason: $type) -> Self {
                $type::ALL[reason as usize]
            }
        }
    };
}

reasons! {
    pub enum CommonReason {
        /// Another listener, region or peer has the name.
        NameTaken = "NAME_TAKEN", AlreadyExists;
        /// The node has as many listeners, connections, regions or peers as it may.
        LimitReached = "LIMIT_REACHED", ResourceExhausted;
        /// weftd has no file descriptor to spare. The message gives its limit.
        OutOfDescriptors = "OUT_OF_DESCRIPTORS", ResourceExhausted;
        /// The node's or the caller's [memory budget](limits.md#grpc-calls) is
        /// spent. Nothing was sent.
        SendBudgetExhausted = "SEND_BUDGET_EXHAUSTED", ResourceExhausted;
        /// The client took too long to read a get, a region or a backup.
        NotRead = "NOT_READ", DeadlineExceeded;
        /// weftd is stopping.
        Stopping = "STOPPING", Unavailable;
        /// The disk is slow, or another program is writing to the database.
        DatabaseBusy = "DATABASE_BUSY", Unavailable;
        /// The state folder's disk is full, or lacks the room for a backup.
        DiskFull = "DISK_FULL", ResourceExhausted;
        /// Another backup did not end within 20 s.
        BackupUnderWay = "BACKUP_UNDER_WAY", Unavailable;
        /// [Restore a backup](../recovery.md#backups), or move the database away.
        DatabaseDamaged = "DATABASE_DAMAGED", DataLoss;
        /// The database failed, as the message says.
        DatabaseFailed = "DATABASE_FAILED", Internal;
        /// Something else on this node failed, as the message says.
        LocalError = "LOCAL_ERROR", Internal;
    }
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct ApiError {
    code: Code,
    message: String,
    detail: Detail,
}

#[derive(Clone, Debug)]
enum Detail {
    Field {
        field: String,
        problem: String,
    },
    Reason {
        name: &'static str,
        metadata: Vec<(&'static str, String)>,
    },
    /// The details of a status from gRPC itself, if any.
    Encoded(Bytes),
}

impl ApiError {
    /// Adds what caused it, from a diagnosis.
    pub fn caused_by(mut self, id: &str, summary: &str, next_step: &str) -> Self {
        self.message = clip(format!("{} ({id}): {summary}", self.message), MAX_MESSAGE_BYTES);
        if let Detail::Reason { metadata, .. } = &mut self.detail {
            let more = [("diagnosis", id), ("next_step", next_step)];
            metadata.extend(more.map(|(key, value)| (key, clip(value.into(), MAX_METADATA_BYTES))));
        }
        self
    }

    /// For a failure that the gRPC specification defines, which needs no weft reason.
    pub fn without_reason(code: Code, message: impl Display) -> Self {
        Self { code, message: message.to_string(), detail: Detail::Encoded(Bytes::new()) }
    }

    pub fn code(&self) -> Code {
        self.code
    }

    pub fn message(&self) -> &str {
        &self.message
    }

    pub fn reason(&self) -> Option<&'static str> {
        let Detail::Reason { name, .. } = self.detail else { return None };
        Some(name)
    }

    pub fn metadata(&self, key: &str) -> Option<&str> {
        let Detail::Reason { metadata, .. } = &self.detail else { return None };
        metadata.iter().find(|(known, _)| *known == key).map(|(_, value)| value.as_str())
    }

    /// Blames the descriptor limit if it is reached. Lookups and the database do not report that cause.
    pub fn or_out_of_descriptors(self) -> Self {
        // One library call may need this many descriptors.
        let opened = [(); 4].map(|()| File::open("/"));
        let mut errors = opened.iter().filter_map(|file| file.as_ref().err()?.raw_os_error());
        if !errors.any(|error| error == EMFILE || error == ENFILE) {
            return self;
        }
        let limit = weft_host::process::limit(Resource::RLIMIT_NOFILE).unwrap_or(u64::MAX);
        let message =
            format!("the node has run out of file descriptors: the process may have {limit}");
        failure(CommonReason::OutOfDescriptors, message, &[])
    }

    pub(crate) fn into_http<B: Default>(self) -> http::Response<B> {
        Status::from(self).into_http()
    }
}

/// INVALID_ARGUMENT for `field`, a path such as `listener.address`.
pub fn invalid(field: &str, problem: impl Display) -> ApiError {
    let problem = clip(problem.to_string(), MAX_MESSAGE_BYTES);
    let message = format!("{field}: {problem}");
    ApiError {
        code: Code::InvalidArgument,
        message,
        detail: Detail::Field { field: field.into(), problem },
    }
}

pub fn required(field: &str, value: String) -> Result<String> {
    if value.is_empty() { Err(invalid(field, "is required")) } else { Ok(value) }
}

/// A failure that no request field caused.
pub fn failure(
    reason: impl Into<Reason>,
    message: impl Display,
    metadata: &[(&'static str, &str)],
) -> ApiError {
    let Reason { name, code, .. } = reason.into();
    let metadata =
        metadata.iter().map(|&(key, value)| (key, clip(value.into(), MAX_METADATA_BYTES)));
    let detail = Detail::Reason { name, metadata: metadata.collect() };
    ApiError { code, message: clip(message.to_string(), MAX_MESSAGE_BYTES), detail }
}

/// The error for a call that the daemon's shutdown interrupts.
pub fn stopping() -> ApiError {
    failure(CommonReason::Stopping, "weftd is stopping", &[])
}

impl From<ApiError> for Status {
    fn from(ApiError { code, message, detail }: ApiError) -> Self {
        let details = match detail {
            Detail::Encoded(details) => return Self::with_details(code, message, details),
            Detail::Field { field, problem } => {
                ErrorDetails::with_bad_request_violation(field, problem)
            }
            Detail::Reason { name, metadata } => {
                let metadata = metadata.into_iter().map(|(key, value)| (key.to_owned(), value));
                ErrorDetails::with_error_info(name, ERROR_DOMAIN, HashMap::from_iter(metadata))
            }
        };
        Self::with_error_details(code, message, details)
    }
}

impl From<Status> for ApiError {
    fn from(status: Status) -> Self {
        let detail = Detail::Encoded(Bytes::copy_from_slice(status.details()));
        Self { code: status.code(), message: status.message().into(), detail }
    }
}

/// The names of the status codes, in the order of their numbers.
const CODE_NAMES: [&str; 17] = [
    "OK",
    "CANCELLED",
    "UNKNOWN",
    "INVALID_ARGUMENT",
    "DEADLINE_EXCEEDED",
    "NOT_FOUND",
    "ALREADY_EXISTS",
    "PERMISSION_DENIED",
    "RESOURCE_EXHAUSTED",
    "FAILED_PRECONDITION",
    "ABORTED",
    "OUT_OF_RANGE",
    "UNIMPLEMENTED",
    "INTERNAL",
    "UNAVAILABLE",
    "DATA_LOSS",
    "UNAUTHENTICATED",
];

pub fn code_name(code: Code) -> &'static str {
    CODE_NAMES.get(code as usize).copied().unwrap_or("UNKNOWN")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_status_that_quotes_a_huge_request_still_fits_in_headers() {
        let huge = "é".repeat(1 << 20);
        for status in
            [invalid("name", &huge), failure(CommonReason::NameTaken, &huge, &[("id", &huge)])]
        {
            let response = status.into_http::<()>();
            let bytes: usize = response.headers().values().map(|value| value.len()).sum();
            assert!(bytes < 7 << 10, "{bytes}");
        }
    }
}
