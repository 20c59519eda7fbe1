//! The API's fields, as the library takes them. Each error names its field.

use std::{fmt::Display, net::IpAddr, str::FromStr, time::Duration};

use weft::{Id, Transport};
use weft_base::{
    error::{Result, invalid},
    time::duration_from_proto,
};

use super::enums::ProtoEnum;

/// Limit (gRPC calls): Length of a `request_id`.
/// Past it: `INVALID_ARGUMENT`
const MAX_REQUEST_ID: usize = 128;

pub(crate) fn id(field: &str, text: &str) -> Result<Id> {
    parse(field, text)
}

pub(crate) fn parse<T: FromStr<Err: Display>>(field: &str, text: &str) -> Result<T> {
    text.parse().map_err(|error| invalid(field, format_args!("{text:?} is not valid: {error}")))
}

/// From 1 ms to `most`, or `default` when the field is unset.
pub(crate) fn duration(
    field: &str,
    given: Option<pbjson_types::Duration>,
    default: Duration,
    most: Duration,
) -> Result<Duration> {
    let range = Duration::from_millis(1)..=most;
    given.map_or(Ok(default), |given| duration_from_proto(field, given, range))
}

pub(crate) fn request_id(text: String) -> Result<String> {
    match text.len() {
        0..=MAX_REQUEST_ID => Ok(text),
        _ => Err(invalid("request_id", format_args!("may have at most {MAX_REQUEST_ID} bytes"))),
    }
}

/// `None` when the field is empty.
pub(crate) fn ip(field: &str, text: &str) -> Result<Option<IpAddr>> {
    let text = text.trim();
    let ip = (!text.is_empty()).then(|| text.parse().map(|ip: IpAddr| ip.to_canonical()));
    ip.transpose().map_err(|_| invalid(field, format_args!("{text:?} is not an IP address")))
}

/// `None` when the field is `UNSPECIFIED`.
pub(crate) fn choice<T: ProtoEnum>(field: &str, number: i32) -> Result<Option<T>> {
    (number != 0).then(|| known(field, number)).transpose()
}

pub(crate) fn choices<T: ProtoEnum>(field: &str, numbers: &[i32]) -> Result<Vec<T>> {
    numbers.iter().map(|&number| known(field, number)).collect()
}

fn known<T: ProtoEnum>(field: &str, number: i32) -> Result<T> {
    T::from_number(number).ok_or_else(|| {
        invalid(field, format_args!("{number} is not a value that this weftd knows"))
    })
}

pub(crate) fn transports(field: &str, numbers: &[i32]) -> Result<Vec<Transport>> {
    if numbers.is_empty() { Ok(Transport::ALL.to_vec()) } else { choices(field, numbers) }
}

/// Empty when there is no value.
pub(crate) fn text(value: Option<impl ToString>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}
