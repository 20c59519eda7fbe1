//! Values as operators write them. Ranges are the daemon's to check, so that there is one rule.

use std::time::Duration;

use bytes::Bytes;
use clap::ValueEnum;
use weft_proto::v1;

/// Longer than any setting allows, and short enough for protobuf's form.
const MAX_DURATION: Duration = Duration::from_secs(100 * 365 * 86_400);

/// A decimal number, or a hexadecimal one after `0x`.
pub(crate) fn number<T: TryFrom<u64>>(text: &str) -> Result<T, String> {
    let number = match text.strip_prefix("0x").or_else(|| text.strip_prefix("0X")) {
        Some(digits) => u64::from_str_radix(digits, 16),
        None => text.parse(),
    };
    number.ok().and_then(|number| T::try_from(number).ok()).ok_or_else(|| {
        let bits = size_of::<T>() * 8;
        format!("expected a number of up to {bits} bits, such as 42 or 0x2a")
    })
}

/// A number of bytes, which may have a binary unit.
pub(crate) fn size(text: &str) -> Result<u64, &'static str> {
    let units = [("KiB", 10), ("MiB", 20), ("GiB", 30), ("TiB", 40)];
    let split = units.iter().find_map(|&(unit, shift)| Some((text.strip_suffix(unit)?, shift)));
    let (digits, shift) = split.unwrap_or((text, 0));
    let size = number::<u64>(digits).ok().and_then(|count| count.checked_mul(1 << shift));
    size.ok_or("expected a number of bytes, such as 4096, 0x1000, 4KiB or 1MiB")
}

pub(crate) fn duration(text: &str) -> Result<Duration, String> {
    match humantime::parse_duration(text) {
        Ok(duration) if duration <= MAX_DURATION => Ok(duration),
        Ok(_) => Err("that is over a hundred years".to_owned()),
        Err(_) => Err("expected a duration with its unit, such as 500ms, 30s or 2h".to_owned()),
    }
}

/// Text, or any bytes after `hex:`.
pub(crate) fn private_data(text: &str) -> Result<Bytes, &'static str> {
    let Some(digits) = text.strip_prefix("hex:") else {
        return Ok(Bytes::copy_from_slice(text.as_bytes()));
    };
    let digit = |byte: Option<&u8>| char::from(*byte?).to_digit(16);
    digits
        .as_bytes()
        .chunks(2)
        .map(|pair| Some((digit(pair.first())? << 4 | digit(pair.get(1))?) as u8))
        .collect::<Option<_>>()
        .ok_or("expected pairs of hexadecimal digits after hex:")
}

/// A destination for the daemon to read. A range of LIDs becomes a host list, whose brackets a
/// shell would want quoted.
pub(crate) fn destination(text: &str) -> Result<String, &'static str> {
    let is_number = |text| number::<u64>(text).is_ok();
    match text.split_once('-') {
        Some((first, last)) if is_number(first) && is_number(last) => {
            match (number::<u16>(first), number::<u16>(last)) {
                (Ok(first), Ok(last)) if first <= last => Ok(format!("[{first}-{last}]")),
                (Ok(_), Ok(_)) => Err("a range of LIDs goes from the lower to the higher"),
                _ => Err("a LID has 16 bits"),
            }
        }
        _ => Ok(text.to_owned()),
    }
}

pub(crate) fn depth(text: &str) -> Result<v1::SaDepth, &'static str> {
    let choice = match text {
        "auto" => v1::sa_depth::Choice::Auto(v1::AutoSaDepth {}),
        _ => v1::sa_depth::Choice::Fixed(text.parse().or(Err("expected a number, or auto"))?),
    };
    Ok(v1::SaDepth { choice: Some(choice) })
}

/// Declares the words for one of the API's enums, without its UNSPECIFIED.
macro_rules! choice {
    ($name:ident for $api:ident: $($variant:ident),+) => {
        #[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
        pub(crate) enum $name {
            $($variant),+
        }

        impl From<$name> for i32 {
            fn from(choice: $name) -> Self {
                match choice {
                    $($name::$variant => v1::$api::$variant.into()),+
                }
            }
        }
    };
}

choice!(Transport for Transport: Verbs, Sockets);
choice!(Protocol for Protocol: Weft, Raw);
choice!(Policy for Policy: Accept, Manual, Reject);
choice!(Benchmark for BenchmarkKind: Connect, Latency, Rate, Bandwidth);
choice!(Operation for AtomicOperation: Add, And, Or, Xor, Swap, CompareSwap);
choice!(Direction for Direction: Outgoing, Incoming);
choice!(State for ConnectionState: Connecting, Established, Closing, Closed, Failed);

/// The API's number for a choice, which is UNSPECIFIED when none was made.
pub(crate) fn code(choice: Option<impl Into<i32>>) -> i32 {
    choice.map_or(0, Into::into)
}

pub(crate) fn codes<T: Copy + Into<i32>>(choices: &[T]) -> Vec<i32> {
    choices.iter().map(|&choice| choice.into()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_decimal_or_hexadecimal_and_must_fit() {
        assert_eq!(number::<u16>("0xFFFF"), Ok(0xffff));
        assert_eq!(number::<u64>("010"), Ok(10));
        for text in ["", "0x", "-1", "256", "1.0", "ff"] {
            assert!(number::<u8>(text).unwrap_err().contains("8 bits"), "{text}");
        }
    }

    #[test]
    fn sizes_take_binary_units_and_never_wrap() {
        assert_eq!(["0", "0x10", "3MiB"].map(size), [Ok(0), Ok(16), Ok(3 << 20)]);
        for text in ["", "KiB", "1MB", "1.5KiB", "16777216TiB"] {
            assert!(size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn durations_need_a_unit() {
        assert_eq!(duration("1m30s"), Ok(Duration::from_secs(90)));
        assert_eq!(duration("1.5s"), Ok(Duration::from_millis(1500)));
        for text in ["30", "", "-1s", "999years"] {
            assert!(duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn private_data_is_text_or_hexadecimal() {
        assert_eq!(private_data("job-7").unwrap(), "job-7");
        assert_eq!(private_data("hex:00fF").unwrap(), [0, 255][..]);
        for text in ["hex:0", "hex:zz", "hex:+1", "hex:é"] {
            assert!(private_data(text).is_err(), "{text}");
        }
    }

    #[test]
    fn only_two_numbers_make_a_range() {
        assert_eq!(destination("2-0x400").unwrap(), "[2-1024]");
        for text in ["7", "fe80::1", "gpu-1", "2-", "gpu[1-2]"] {
            assert_eq!(destination(text).unwrap(), text);
        }
        assert!(destination("9-2").is_err());
        assert!(destination("1-65536").is_err());
    }
}
