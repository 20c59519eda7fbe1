//! Payloads that travel in chunks, on connections and between peers alike.

pub(crate) mod download;
pub(crate) mod lease;
pub(crate) mod upload;

use std::time::Duration;

use weft_base::error::Result;

pub(crate) use upload::Uploads;

/// Limit (gRPC calls): Time to send the first message of a request stream.
/// Past it: `DEADLINE_EXCEEDED`
pub(crate) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
/// Limit (gRPC calls): A transfer's timeout, linger time or time to acknowledge.
/// Past it: `INVALID_ARGUMENT`
const MAX_TIMEOUT: Duration = Duration::from_secs(3600);

pub(crate) fn time_limit(
    field: &str,
    limit: Option<pbjson_types::Duration>,
    default: Duration,
) -> Result<Duration> {
    super::fields::duration(field, limit, default, MAX_TIMEOUT)
}
