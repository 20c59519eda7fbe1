//! Single values, written the same way in every table. One that is absent is the empty string.

use std::{
    fmt::Debug,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use pbjson_types::Timestamp;
use weft_client::text::three_figures;
pub(crate) use weft_client::text::{brief as duration, counted as count};

use crate::escape;

/// The first second of the year 10000, which RFC 3339 cannot write.
const END_OF_TIME: u64 = 253_402_300_800;

tokio::task_local! {
    static WITHOUT_TIMES: ();
}

/// Renders with every moment and age blanked, so that `--nodes` can compare the rest. Durations that
/// are settings or measurements stay.
pub(crate) fn without_times(render: impl FnOnce() -> String) -> String {
    WITHOUT_TIMES.sync_scope((), render)
}

/// Marks `text` as a moment or an age.
pub(super) fn clock_reading(text: String) -> String {
    if WITHOUT_TIMES.try_with(|()| ()).is_ok() && !text.is_empty() { "*".to_owned() } else { text }
}

/// A value of the API's enum `E` in plain words, such as `nobody listening`.
pub(crate) fn word<E: TryFrom<i32> + Debug>(code: i32) -> String {
    if code == 0 {
        return String::new();
    }
    let Ok(variant) = E::try_from(code) else { return format!("unknown({code})") };
    let mut words = String::new();
    for c in format!("{variant:?}").chars() {
        if c.is_ascii_uppercase() && !words.is_empty() {
            words.push(' ');
        }
        words.push(c.to_ascii_lowercase());
    }
    words
}

pub(super) fn span(span: Option<pbjson_types::Duration>) -> String {
    span.and_then(to_duration).map(duration).unwrap_or_default()
}

pub(super) fn to_duration(span: pbjson_types::Duration) -> Option<Duration> {
    let nanos = Duration::from_nanos(span.nanos.try_into().ok()?);
    Duration::from_secs(span.seconds.try_into().ok()?).checked_add(nanos)
}

fn to_time(time: Option<Timestamp>) -> Option<SystemTime> {
    let Timestamp { seconds, nanos } = time?;
    let since = to_duration(pbjson_types::Duration { seconds, nanos })?;
    (since.as_secs() < END_OF_TIME).then(|| UNIX_EPOCH + since)
}

/// A moment in UTC, to the millisecond.
pub(super) fn time(time: Option<Timestamp>) -> String {
    let text = to_time(time).map(|time| humantime::format_rfc3339_millis(time).to_string());
    clock_reading(text.unwrap_or_default())
}

/// How long ago a moment was, in whole seconds.
pub(crate) fn age(time: Option<Timestamp>) -> String {
    to_time(time).map(|time| between(time, SystemTime::now())).unwrap_or_default()
}

/// How long it is until a moment, in whole seconds.
pub(super) fn remaining(time: Option<Timestamp>) -> String {
    to_time(time).map(|time| between(SystemTime::now(), time)).unwrap_or_default()
}

fn between(earlier: SystemTime, later: SystemTime) -> String {
    // The daemon may be on a machine whose clock is ahead of this one's, or behind.
    let seconds = later.duration_since(earlier).unwrap_or_default().as_secs();
    clock_reading(duration(Duration::from_secs(seconds)))
}

pub(crate) fn bytes(count: u64) -> String {
    let (mut size, mut unit) = (count as f64, "B");
    for larger in ["KiB", "MiB", "GiB", "TiB", "PiB"] {
        if size >= 1024.0 {
            (size, unit) = (size / 1024.0, larger);
        }
    }
    three_figures(size) + unit
}

/// A number for which 0 means that there is none.
pub(super) fn nonzero(number: impl Into<u64>) -> String {
    Some(number.into()).filter(|&number| number != 0).map(|n| n.to_string()).unwrap_or_default()
}

/// A port's name, marked if there is no hardware behind it.
pub(crate) fn port(name: &str, simulated: bool) -> String {
    if simulated { format!("{name} (simulated)") } else { name.to_owned() }
}

/// Private data in the form that `--private-data` takes.
pub(super) fn private_data(data: &[u8]) -> String {
    match str::from_utf8(data) {
        Ok(text) if escape::line(text) == text && !text.starts_with("hex:") => text.to_owned(),
        _ => data.iter().fold("hex:".to_owned(), |text, byte| text + &format!("{byte:02x}")),
    }
}

#[cfg(test)]
mod tests {
    use weft_proto::v1::EndCause;

    use super::*;

    #[test]
    fn enums_read_as_words_even_from_a_newer_daemon() {
        assert_eq!(word::<EndCause>(EndCause::NobodyListening.into()), "nobody listening");
        assert_eq!(word::<EndCause>(0), "");
        assert_eq!(word::<EndCause>(999), "unknown(999)");
    }

    #[test]
    fn durations_and_sizes_take_the_unit_that_fits() {
        for (micros, text) in [
            (0, "0s"),
            (100, "100µs"),
            (1_234, "1.23ms"),
            (999_900, "1s"),
            (10_000_000, "10s"),
            (90_000_000, "1m30s"),
            (7_200_000_000, "2h"),
            (90_000_000_000, "1d1h"),
        ] {
            assert_eq!(duration(Duration::from_micros(micros)), text);
        }
        for (count, text) in [(0, "0B"), (1023, "1023B"), (1536, "1.5KiB"), (16 << 20, "16MiB")] {
            assert_eq!(bytes(count), text);
        }
    }

    #[test]
    fn impossible_times_are_left_out() {
        assert_eq!(time(Some(Timestamp { seconds: 1, nanos: 0 })), "1970-01-01T00:00:01.000Z");
        for (seconds, nanos) in [(-1, 0), (0, -1), (i64::MAX, i32::MAX), (END_OF_TIME as i64, 0)] {
            assert_eq!(time(Some(Timestamp { seconds, nanos })), "");
        }
    }

    #[test]
    fn only_moments_and_ages_are_blanked() {
        let (moment, timeout) = (Some(Timestamp::default()), Some(Duration::from_secs(5).into()));
        let all = || [time(moment), age(moment), remaining(moment), time(None), span(timeout)];
        assert_eq!(without_times(|| all().join(",")), "*,*,*,,5s");
    }

    #[test]
    fn private_data_reads_back_as_the_same_bytes() {
        for data in [&b"job-7"[..], b"", b"a\0", b"\xff", b"hex:00"] {
            assert_eq!(crate::parse::private_data(&private_data(data)).unwrap(), data);
        }
        assert_eq!(private_data(b"job-7"), "job-7");
        assert_eq!(private_data(b"\x1b["), "hex:1b5b");
    }
}
