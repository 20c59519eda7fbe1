//! Protobuf's durations and timestamps.

use std::{
    ops::RangeInclusive,
    time::{Duration, SystemTime},
};

use humantime::format_duration;
pub use weft_client::time::{duration_to_proto, own_duration, own_time, timestamp};

use crate::error::{ApiError, invalid};

/// The range that protobuf allows.
const TIMESTAMP_SECONDS: RangeInclusive<i64> = -62_135_596_800..=253_402_300_799;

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

/// The time in `field` of a request. One before 1970 counts as the start of that year.
pub fn time_from_proto(field: &str, time: pbjson_types::Timestamp) -> Result<SystemTime, ApiError> {
    let is_valid =
        TIMESTAMP_SECONDS.contains(&time.seconds) && (0..1_000_000_000).contains(&time.nanos);
    let time = own_time(Some(time)).filter(|_| is_valid);
    time.ok_or_else(|| invalid(field, "must be a time in the years 1 to 9999"))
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
