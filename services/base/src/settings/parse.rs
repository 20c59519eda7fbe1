//! Turns what an operator wrote into typed values. An error says what would have been right.

use std::{
    fmt::Display,
    net::{SocketAddr, ToSocketAddrs},
    ops::RangeInclusive,
    path::{self, PathBuf},
    time::Duration,
};

use humantime::format_duration;
use weft_client::spelling;
use weft_protocol::PortName;

use super::Input;

pub const KIB: u64 = 1 << 10;
pub const TIB: u64 = 1 << 40;
const SIZE_UNITS: [(&str, u64); 5] =
    [("TiB", TIB), ("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", KIB), ("B", 1)];

/// The longest name in the DNS.
///
/// Limit (Messaging): Length of a node's name.
/// Past it: `INVALID_ARGUMENT`
const MAX_NAME_BYTES: usize = 253;

pub type Parsed<T> = Result<T, String>;

pub fn name(input: &Input) -> Parsed<String> {
    let name = input.text()?;
    let plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
    if plain && (1..=MAX_NAME_BYTES).contains(&name.len()) {
        Ok(name.into())
    } else {
        Err(input.expected(format_args!("1 to {MAX_NAME_BYTES} letters, digits, '-', '_' or '.'")))
    }
}

pub fn path(input: &Input) -> Parsed<PathBuf> {
    path::absolute(input.text()?).map_err(|_| input.expected("a path"))
}

pub fn boolean(input: &Input) -> Parsed<bool> {
    one_of(&[("true", true), ("false", false)])(input)
}

pub fn one_of<T: Copy>(choices: &[(&str, T)]) -> impl Fn(&Input) -> Parsed<T> {
    move |input| {
        let text = input.text()?;
        let choice = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text));
        choice.map(|&(_, value)| value).ok_or_else(|| {
            let names: Vec<&str> = choices.iter().map(|&(name, _)| name).collect();
            input.expected(format_args!("one of {}", names.join(", ")))
        })
    }
}

pub fn or_off<T>(parse: impl Fn(&Input) -> Parsed<T>) -> impl Fn(&Input) -> Parsed<Option<T>> {
    or_none("off", parse)
}

pub fn or_never<T>(parse: impl Fn(&Input) -> Parsed<T>) -> impl Fn(&Input) -> Parsed<Option<T>> {
    or_none("never", parse)
}

pub fn or_auto<T>(parse: impl Fn(&Input) -> Parsed<T>) -> impl Fn(&Input) -> Parsed<Option<T>> {
    or_none("auto", parse)
}

fn or_none<T>(
    word: &'static str,
    parse: impl Fn(&Input) -> Parsed<T>,
) -> impl Fn(&Input) -> Parsed<Option<T>> {
    move |input| {
        if input.text()?.eq_ignore_ascii_case(word) {
            return Ok(None);
        }
        parse(input).map(Some).map_err(|problem| format!("{problem} ({word} is allowed too)"))
    }
}

pub fn integer<T>(range: RangeInclusive<T>) -> impl Fn(&Input) -> Parsed<T>
where
    T: TryFrom<u64> + PartialOrd + Display,
{
    move |input| {
        spelling::number(input.text()?).filter(|number| range.contains(number)).ok_or_else(|| {
            input.expected(format_args!("a whole number from {} to {}", range.start(), range.end()))
        })
    }
}

pub fn ratio(input: &Input) -> Parsed<f64> {
    let ratio = input.text()?.parse().ok().filter(|ratio| (0.0..=1.0).contains(ratio));
    ratio.ok_or_else(|| input.expected("a number from 0 to 1"))
}

pub fn duration(range: RangeInclusive<Duration>) -> impl Fn(&Input) -> Parsed<Duration> {
    move |input| match spelling::duration(input.text()?) {
        Ok(duration) if range.contains(&duration) => Ok(duration),
        Err(doubt @ spelling::Error::CapitalM) => Err(doubt.to_string()),
        _ => {
            let (least, most) = (format_duration(*range.start()), format_duration(*range.end()));
            Err(input.expected(format_args!("a duration with its unit, from {least} to {most}")))
        }
    }
}

pub fn size(range: RangeInclusive<u64>) -> impl Fn(&Input) -> Parsed<u64> {
    move |input| match spelling::size(input.text()?) {
        Ok(bytes) if range.contains(&bytes) => Ok(bytes),
        Err(doubt @ spelling::Error::DecimalUnit) => Err(doubt.to_string()),
        _ => {
            let (least, most) = (format_size(*range.start()), format_size(*range.end()));
            Err(input
                .expected(format_args!("a size from {least} to {most}, in B, KiB, MiB or GiB")))
        }
    }
}

fn format_size(bytes: u64) -> String {
    let unit = SIZE_UNITS.into_iter().find(|&(_, scale)| bytes.is_multiple_of(scale));
    let (name, scale) = unit.unwrap_or(("B", 1));
    format!("{}{name}", bytes / scale)
}

pub fn http_url(input: &Input) -> Parsed<String> {
    if input.to_string().contains(['@', '?']) {
        return Err("a URL must not hold a user, password or token; \
                    give those in OTEL_EXPORTER_OTLP_HEADERS"
            .into());
    }
    let text = input.text()?;
    match text.parse::<http::Uri>() {
        Ok(url)
            if matches!(url.scheme_str(), Some("http" | "https"))
                && url.host().is_some_and(|h| !h.is_empty()) =>
        {
            Ok(text.into())
        }
        // It is not repeated, since it may be a token.
        _ => Err("expected a URL such as http://127.0.0.1:4317 or https://HOST:4317".into()),
    }
}

/// `None` leaves the choice to the library.
pub fn ports(input: &Input) -> Parsed<Option<Vec<PortName>>> {
    match input.list().as_slice() {
        [word] if word.eq_ignore_ascii_case("auto") => Ok(None),
        [word] if word.eq_ignore_ascii_case("none") => Ok(Some(Vec::new())),
        names => names
            .iter()
            .map(|name| name.parse())
            .collect::<Result<_, _>>()
            .map(Some)
            .map_err(|_| input.expected("auto, none, or a list of RDMA ports such as mlx5_0:1")),
    }
}

pub fn address(input: &Input) -> Parsed<SocketAddr> {
    let text = input.text()?;
    if let Ok(address) = text.parse() {
        return Ok(address);
    }
    let (host, port) = host_and_port(text)
        .ok_or_else(|| input.expected("an address such as 127.0.0.1:7460 or [::1]:7460"))?;
    // The resolver also knows the names of interfaces, as in `fe80::1%eth0`.
    let found = (host, port).to_socket_addrs().map_err(|error| format!("{input}: {error}"))?;
    found.min_by_key(SocketAddr::is_ipv6).ok_or_else(|| format!("{input} has no address"))
}

fn host_and_port(text: &str) -> Option<(&str, u16)> {
    let (host, port) = text.rsplit_once(':')?;
    let host = match host.strip_prefix('[') {
        Some(bracketed) => bracketed.strip_suffix(']')?,
        None if host.is_empty() || host.contains([':', '/']) => return None,
        None => host,
    };
    Some((host, port.parse().ok()?))
}

/// The items of a list, or none for the word `none`. Text is one item, since it may have commas of its own.
pub fn words<'a>(input: &'a Input, none: &str) -> Vec<&'a str> {
    match input {
        Input::Text(text) if text.trim().eq_ignore_ascii_case(none) => Vec::new(),
        Input::Text(text) => vec![text.trim()],
        Input::List(items) => items.iter().map(|item| item.trim()).collect(),
    }
}

/// The kernel's `IFNAMSIZ`, less the terminator.
const MAX_INTERFACE_NAME: usize = 15;

pub fn interface(name: &str) -> Result<String, String> {
    let is_plain = name.bytes().all(|byte| byte.is_ascii_graphic() && !b":/".contains(&byte));
    match is_plain && (1..=MAX_INTERFACE_NAME).contains(&name.len()) {
        true => Ok(name.into()),
        false => Err(format!("{name:?} is not the name of a network interface")),
    }
}

pub fn port(text: &str) -> Parsed<PortName> {
    text.parse().map_err(|_| format!("expected an RDMA port such as mlx5_0:1, not {text:?}"))
}
#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_take_binary_units_and_never_wrap() {
        let parse = |text: &str| size(256 * KIB..=TIB)(&text.into());
        assert_eq!(parse("262144"), Ok(256 * KIB));
        assert_eq!(parse("64 mib"), Ok(64 << 20));
        for bad in ["255KiB", "MiB", "-1", "", "16777217TiB"] {
            assert!(parse(bad).unwrap_err().contains("from 256KiB to 1TiB"), "{bad}");
        }
    }

    #[test]
    fn a_duration_needs_its_unit() {
        let parse = |text: &str| duration(Duration::ZERO..=Duration::from_secs(60))(&text.into());
        assert_eq!(parse("1s 500ms"), Ok(Duration::from_millis(1500)));
        assert_eq!(
            parse("20").unwrap_err(),
            "expected a duration with its unit, from 0s to 1m, not 20"
        );
        assert!(parse("61s").is_err());
    }
}
