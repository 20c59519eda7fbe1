//! The API's fields, as the library takes them. Each error names its field.

use std::net::IpAddr;

use weft::{Id, Transport};
use weft_base::error::{ApiError, invalid};

use super::enums::ProtoEnum;

const MAX_REQUEST_ID: usize = 128;

pub(crate) fn id(field: &str, text: &str) -> Result<Id, ApiError> {
    text.parse().map_err(|error| invalid(field, format_args!("{text:?} is not valid: {error}")))
}

pub(crate) fn request_id(text: String) -> Result<String, ApiError> {
    match text.len() {
        0..=MAX_REQUEST_ID => Ok(text),
        _ => Err(invalid("request_id", format_args!("may have at most {MAX_REQUEST_ID} bytes"))),
    }
}

/// `None` when the field is empty.
pub(crate) fn ip(field: &str, text: &str) -> Result<Option<IpAddr>, ApiError> {
    match text.trim() {
        "" => Ok(None),
        text => match text.parse::<IpAddr>() {
            Ok(ip) => Ok(Some(ip.to_canonical())),
            Err(_) => Err(invalid(field, format_args!("{text:?} is not an IP address"))),
        },
    }
}

/// `None` when the field is `UNSPECIFIED`.
pub(crate) fn choice<T: ProtoEnum>(field: &str, number: i32) -> Result<Option<T>, ApiError> {
    (number != 0).then(|| known(field, number)).transpose()
}

pub(crate) fn choices<T: ProtoEnum>(field: &str, numbers: &[i32]) -> Result<Vec<T>, ApiError> {
    numbers.iter().map(|&number| known(field, number)).collect()
}

fn known<T: ProtoEnum>(field: &str, number: i32) -> Result<T, ApiError> {
    T::from_number(number).ok_or_else(|| {
        invalid(field, format_args!("{number} is not a value that this weftd knows"))
    })
}

pub(crate) fn transports(field: &str, numbers: &[i32]) -> Result<Vec<Transport>, ApiError> {
    if numbers.is_empty() { Ok(Transport::ALL.to_vec()) } else { choices(field, numbers) }
}

/// Empty when there is no value.
pub(crate) fn text(value: Option<impl ToString>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}
