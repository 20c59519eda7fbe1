//! Protobuf's durations and timestamps.

use std::{
    ops::RangeInclusive,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use humantime::format_duration;

use crate::error::{ApiError, invalid};

/// The longest duration that protobuf allows: 10,000 years.
const MAX_SECONDS: u64 = 315_576_000_000;

/// The duration in `field` of a request, which must lie in `range`.
pub fn duration_from_proto(
    field: &str,
    duration: pbjson_types::Duration,
    range: RangeInclusive<Duration>,
) -> Result<Duration, ApiError> {
    let duration = match (duration.seconds.try_into(), duration.nanos.try_into()) {
        (Ok(seconds), Ok(nanos @ ..1_000_000_000_u32)) => Some(Duration::new(seconds, nanos)),
        _ => None,
    };
    duration.filter(|duration| range.contains(duration)).ok_or_else(|| {
        let (least, most) = (format_duration(*range.start()), format_duration(*range.end()));
        invalid(field, format_args!("must be from {least} to {most}"))
    })
}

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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_duration_outside_its_range_or_malformed_names_its_field() {
        let convert = |seconds, nanos| {
            let range = Duration::from_millis(1)..=Duration::from_secs(60);
            duration_from_proto("timeout", pbjson_types::Duration { seconds, nanos }, range)
        };
        assert_eq!(convert(0, 1_000_000).unwrap(), Duration::from_millis(1));
        assert_eq!(convert(60, 0).unwrap(), Duration::from_secs(60));
        for (seconds, nanos) in [(0, 0), (60, 1), (-1, 0), (1, -1), (1, i32::MAX), (i64::MAX, 0)] {
            let status = convert(seconds, nanos).unwrap_err();
            assert_eq!(status.message(), "timeout: must be from 1ms to 1m");
        }
    }
}
