//! Protobuf's durations and timestamps.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

/// The longest duration that protobuf allows: 10,000 years.
const MAX_SECONDS: u64 = 315_576_000_000;

pub fn duration_to_proto(duration: Duration) -> pbjson_types::Duration {
    pbjson_types::Duration {
        seconds: duration.as_secs().min(MAX_SECONDS).cast_signed(),
        nanos: duration.subsec_nanos().cast_signed(),
    }
}

/// Converts a trusted duration. An unset or negative one is zero.
pub fn own_duration(duration: Option<pbjson_types::Duration>) -> Duration {
    duration.and_then(|duration| duration.try_into().ok()).unwrap_or_default()
}

/// Converts a trusted timestamp.
pub fn own_time(time: Option<pbjson_types::Timestamp>) -> Option<SystemTime> {
    let pbjson_types::Timestamp { seconds, nanos } = time?;
    UNIX_EPOCH.checked_add(own_duration(Some(pbjson_types::Duration { seconds, nanos })))
}

pub fn timestamp(time: SystemTime) -> pbjson_types::Timestamp {
    let since_epoch = duration_to_proto(time.duration_since(UNIX_EPOCH).unwrap_or_default());
    pbjson_types::Timestamp { seconds: since_epoch.seconds, nanos: since_epoch.nanos }
}
