//! Payloads that travel in chunks, on connections and between peers alike.

pub(super) mod download;
pub(super) mod loan;
pub(super) mod upload;

use std::time::Duration;

use tonic::Status;
pub(crate) use upload::{MAX_ITEM, Uploads};

use super::time::duration_from_proto;

pub(super) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_TIMEOUT: Duration = Duration::from_secs(3600);

pub(super) fn time_limit(
    field: &str,
    limit: Option<pbjson_types::Duration>,
    default: Duration,
) -> Result<Duration, Status> {
    limit.map_or(Ok(default), |limit| {
        duration_from_proto(field, limit, Duration::from_millis(1)..=MAX_TIMEOUT)
    })
}
