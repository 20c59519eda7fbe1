//! Payloads that travel in chunks, on connections and between peers alike.

pub(crate) mod download;
pub(crate) mod lease;
pub(crate) mod upload;

use std::time::Duration;

use weft_base::{error::ApiError, time::duration_from_proto};

pub(crate) use upload::Uploads;

pub(crate) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_TIMEOUT: Duration = Duration::from_secs(3600);

pub(crate) fn time_limit(
    field: &str,
    limit: Option<pbjson_types::Duration>,
    default: Duration,
) -> Result<Duration, ApiError> {
    limit.map_or(Ok(default), |limit| {
        duration_from_proto(field, limit, Duration::from_millis(1)..=MAX_TIMEOUT)
    })
}
