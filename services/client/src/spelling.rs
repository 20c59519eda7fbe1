//! Numbers, sizes and durations as people and other programs write them. weftd and weftctl both
//! read them here, so that a value can move between a flag and the file.

use std::time::Duration;

/// Longer than any setting allows, and short enough for protobuf's form.
const MAX_DURATION: Duration = Duration::from_secs(100 * 365 * 86_400);
/// Above this, an `f64` skips whole numbers.
const MAX_EXACT: f64 = (1_u64 << f64::MANTISSA_DIGITS) as f64;

/// Why a text is not a size or a duration.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("expected a whole number of bytes, such as 4096, 0x1000, 4KiB or 1.5MiB")]
    Size,
    #[error("kB, MB and GB may count in 1000s or in 1024s: write KiB, MiB or GiB")]
    DecimalUnit,
    #[error("expected a duration with its unit, such as 500ms, 30s or 2h")]
    Duration,
    #[error("M may mean minutes or months: write m or months")]
    CapitalM,
    #[error("that is over a hundred years")]
    TooLong,
}

/// Decimal, or hexadecimal after `0x`.
pub fn number<T: TryFrom<u64>>(text: &str) -> Option<T> {
    let text = text.trim();
    let number = match text.strip_prefix("0x").or_else(|| text.strip_prefix("0X")) {
        Some(digits) => u64::from_str_radix(digits, 16),
        None => text.parse(),
    };
    T::try_from(number.ok()?).ok()
}

/// Bytes. `4KiB`, Kubernetes's `4Ki`, and the `4K` of Slurm and systemd are all 4096.
pub fn size(text: &str) -> Result<u64, Error> {
    if let Some(bytes) = number(text) {
        return Ok(bytes);
    }
    let text = text.trim().to_ascii_lowercase();
    let without_b = text.strip_suffix('b').unwrap_or(&text);
    let without_i = without_b.strip_suffix('i').unwrap_or(without_b);
    let prefixed = [('k', 10), ('m', 20), ('g', 30), ('t', 40)]
        .into_iter()
        .find_map(|(prefix, shift)| Some((without_i.strip_suffix(prefix)?, 1_u64 << shift)));
    let (count, scale) = prefixed.unwrap_or((without_b, 1));
    if prefixed.is_some() && text.ends_with('b') && !text.ends_with("ib") {
        return Err(Error::DecimalUnit);
    }
    let whole = number::<u64>(count).and_then(|count| count.checked_mul(scale));
    whole.or_else(|| scaled_fraction(count.trim(), scale)).ok_or(Error::Size)
}

/// `1.5`, or `6.7108864e+07` as Prometheus and Helm print it. `1e3` could be hexadecimal.
fn scaled_fraction(count: &str, scale: u64) -> Option<u64> {
    let bytes = count.parse::<f64>().ok()? * scale as f64;
    let is_exact = bytes.fract() == 0.0 && (1.0..MAX_EXACT).contains(&bytes);
    (is_exact && count.contains(['.', '+'])).then_some(bytes as u64)
}

/// A duration with its units, as Go, Prometheus, systemd and protobuf's JSON print it.
pub fn duration(text: &str) -> Result<Duration, Error> {
    if text.split(|c: char| !c.is_alphabetic()).any(|unit| unit == "M") {
        return Err(Error::CapitalM);
    }
    // The Greek letter looks the same as the micro sign.
    let text = text.trim().to_ascii_lowercase().replace('\u{3bc}', "u");
    match humantime::parse_duration(&text) {
        Ok(duration) if duration <= MAX_DURATION => Ok(duration),
        Ok(_) => Err(Error::TooLong),
        Err(_) => Err(Error::Duration),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_decimal_or_hexadecimal_and_must_fit() {
        assert_eq!(["0xFF", "010", " 7\r"].map(number::<u8>), [255, 10, 7].map(Some));
        for text in ["", "0x", "-1", "256", "1.0", "ff", "1e1"] {
            assert_eq!(number::<u8>(text), None, "{text}");
        }
    }

    #[test]
    fn a_size_is_exact_in_each_usual_spelling() {
        for (texts, expected) in [
            (&["0", "0B", "0KiB"][..], Ok(0)),
            (&["27", "27B", "27 b", "0x1B"], Ok(27)),
            (&["26KiB", "0x1aKiB", "26k"], Ok(26 << 10)),
            (&["64MiB", " 64 mib ", "64Mi", "64M", "64.0MiB", "6.7108864e+07"], Ok(64 << 20)),
            (&["1.5GiB", "1.50G", "1536M"], Ok(3 << 29)),
            (&["64MB", "1kB", "2 gb"], Err(Error::DecimalUnit)),
            (&["", "KiB", "4i", "-1", "-1.0", "1.5", "1.1KiB", "1,5G", "1e3"], Err(Error::Size)),
            (&["+inf", "16777216TiB", "1e+30", "1.0e-999"], Err(Error::Size)),
        ] {
            for text in texts {
                assert_eq!(size(text), expected, "{text}");
            }
        }
    }

    #[test]
    fn a_duration_is_exact_in_each_usual_spelling() {
        let micros = |micros| Ok(Duration::from_micros(micros));
        for (texts, expected) in [
            (&["0", "0s"][..], micros(0)),
            (&["250us", "250\u{b5}s", "250\u{3bc}s", "0.25ms", "0.000250s"], micros(250)),
            (&["1.5s", "1s500ms", "1s 500ms", " 1500 ms\r", "1.500s", "1500MS"], micros(1_500_000)),
            (&["1h30m", "1h30m0s", "1.5h", "1h 30min", "90 minutes"], micros(5_400_000_000)),
            (&["1w", "7d", "168h0m0s"], micros(604_800_000_000)),
            (&["5M", "1H30M", "5 M"], Err(Error::CapitalM)),
            (&["", "30", "1.5", "-1s", "1,5s", "00:30", "PT30S"], Err(Error::Duration)),
            (&["999years"], Err(Error::TooLong)),
        ] {
            for text in texts {
                assert_eq!(duration(text), expected, "{text}");
            }
        }
    }
}
