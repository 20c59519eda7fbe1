//! Values as operators write them. Only the daemon checks ranges, so that there is one rule.

use std::{
    io::{self, Write},
    time::{SystemTime, UNIX_EPOCH},
};

use bytes::Bytes;
use clap::ValueEnum;
use pbjson_types::Timestamp;
pub(crate) use weft_client::spelling::{duration, size};
use weft_client::{hostlist, spelling, time::timestamp};
use weft_proto::v1;

/// A decimal number, or a hexadecimal one after `0x`.
pub(crate) fn number<T: TryFrom<u64>>(text: &str) -> Result<T, String> {
    spelling::number(text).ok_or_else(|| {
        let bits = size_of::<T>() * 8;
        format!("expected a number of up to {bits} bits, such as 42 or 0x2a")
    })
}

/// A number, or bare hexadecimal as in ibacm's files and in `ib0.800a`, if a letter shows that.
pub(crate) fn pkey(text: &str) -> Result<u16, &'static str> {
    let text = text.trim();
    let pkey = spelling::number(text).or_else(|| {
        u16::from_str_radix(text, 16).ok().filter(|_| text.contains(char::is_alphabetic))
    });
    let pkey = pkey.ok_or("expected a P_Key of 16 bits, such as 0x8001")?;
    // Decimal is what scripts get from `-o json`, so this can be no more than a warning.
    if looks_hexadecimal(text) {
        let _ = writeln!(
            io::stderr(),
            "weftctl: the P_Key {text} is read as decimal, which is {pkey:#06x}; did you mean 0x{text}?"
        );
    }
    Ok(pkey)
}

/// Four digits that begin as a partition's key does, and that mean another number in hexadecimal.
fn looks_hexadecimal(text: &str) -> bool {
    let is_decimal = text.len() == 4 && text.bytes().all(|byte| byte.is_ascii_digit());
    is_decimal && text.starts_with(['0', '8']) && !text.starts_with("000")
}

/// A duration before now, or a time in RFC 3339. Without its zone, a time could be local or UTC.
pub(crate) fn since(text: &str) -> Result<Timestamp, String> {
    match duration(text) {
        Ok(ago) => Ok(timestamp(SystemTime::now().checked_sub(ago).unwrap_or(UNIX_EPOCH))),
        Err(spelling::Error::Duration) => serde_json::from_value(text.trim().into()).map_err(|_| {
            "expected a duration such as 10m, or a time with its zone such as 2026-03-01T03:00:00Z".into()
        }),
        Err(error) => Err(error.to_string()),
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

/// Rewrites a list of destinations in the form that the daemon takes.
pub(crate) fn destination(list: &str) -> Result<String, &'static str> {
    let items = hostlist::items(list).map(with_brackets);
    Ok(items.collect::<Result<Vec<_>, _>>()?.join(","))
}

/// Turns a range of LIDs such as `2-9` into `[2-9]`, so that users need not quote brackets.
fn with_brackets(text: &str) -> Result<String, &'static str> {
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
    let choice = match text.trim().to_ascii_lowercase().as_str() {
        "auto" => v1::sa_depth::Choice::Auto(v1::AutoSaDepth {}),
        text => v1::sa_depth::Choice::Fixed(text.parse().or(Err("expected a number, or auto"))?),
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

/// Bits a second. The unit is required, and its `b` is in lower case, since `GB/s` means bytes.
pub(crate) fn bit_rate(text: &str) -> Result<f64, &'static str> {
    let number =
        ["b/s", "bps", "bit/s", "bit"].iter().find_map(|unit| text.trim().strip_suffix(unit));
    let scaled = [('M', 1e6), ('G', 1e9), ('T', 1e12)].into_iter().find_map(|(prefix, scale)| {
        let number = number?.strip_suffix([prefix, prefix.to_ascii_lowercase()])?;
        Some(number.trim().parse::<f64>().ok()? * scale)
    });
    scaled
        .filter(|it| it.is_finite() && *it > 0.0)
        .ok_or("expected bits a second, such as 90Gb/s or 500Mb/s")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_is_in_bits_and_says_so() {
        assert_eq!(["90Gb/s", "0.5 Gbps", "20mbit"].map(bit_rate), [Ok(90e9), Ok(5e8), Ok(2e7)]);
        for bad in ["90", "90G", "12GB/s", "Gb/s", "-1Gb/s", "infGb/s"] {
            assert!(bit_rate(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn a_pkey_is_decimal_unless_it_shows_that_it_is_hexadecimal() {
        for text in ["0x800a", "0X800A", "800a", "32778", " 0x800a\n"] {
            assert_eq!(pkey(text), Ok(0x800a), "{text}");
        }
        for text in ["", "0x", "65536", "1ffff", "default"] {
            assert!(pkey(text).is_err(), "{text}");
        }
        assert_eq!(["8001", "0123"].map(looks_hexadecimal), [true; 2]);
        assert_eq!(["0001", "291", "32769", "800a", "0x81"].map(looks_hexadecimal), [false; 5]);
    }

    #[test]
    fn a_start_is_a_duration_ago_or_a_time_with_its_zone() {
        for text in
            ["1970-01-02T00:00:00Z", "1970-01-02T02:00:00.000+02:00", "1970-01-02 00:00:00Z"]
        {
            assert_eq!(since(text).unwrap().seconds, 86_400, "{text}");
        }
        let (earlier, later) = (since("2h").unwrap(), since("1h").unwrap());
        assert!(later.seconds - earlier.seconds >= 3600);
        for text in ["", "10", "5M", "03:00", "2026-03-01T03:00:00", "2026-13-01T03:00:00Z"] {
            assert!(since(text).is_err(), "{text}");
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
        assert_eq!(destination("2-4, 7,n[1,3-4]").unwrap(), "[2-4],7,n[1,3-4]");
        assert!(destination("9-2").is_err());
        assert!(destination("1-65536").is_err());
    }
}
