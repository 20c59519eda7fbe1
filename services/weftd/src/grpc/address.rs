//! Addresses in requests, which may name their host.

use std::time::Duration;

use tokio::{net::lookup_host, time::timeout};
use tonic::Status;
use weft::{Address, InvalidAddress};

use super::error::invalid;

/// The resolver's default, for one try.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(5);

/// A name with addresses of both kinds gives its IPv4 one, so that a listener and its clients agree.
pub(super) async fn resolve(field: &str, text: &str) -> Result<Address, Status> {
    let text = text.trim();
    let not_valid =
        |error: InvalidAddress| invalid(field, format_args!("{text:?} is not valid: {error}"));
    let error = match text.parse() {
        Ok(address) => return Ok(address),
        Err(error) => error,
    };
    let (host, port) = text.rsplit_once(':').unwrap_or((text, ""));
    if !is_host_name(host) {
        return Err(not_valid(error));
    }
    let port: u16 = port.parse().map_err(|_| not_valid(InvalidAddress::Port))?;
    let found = match timeout(LOOKUP_TIMEOUT, lookup_host((host, port))).await {
        Ok(Ok(found)) => found
            .min_by_key(|address| address.is_ipv6())
            .ok_or_else(|| "it has no address".to_owned()),
        Ok(Err(error)) => Err(error.to_string()),
        Err(_) => Err("the name server did not answer".to_owned()),
    };
    found
        .map(Address::from)
        .map_err(|why| invalid(field, format_args!("the host {host:?} was not found: {why}")))
}

/// A mistyped IPv4 address is not a name, whatever the resolver would make of it.
fn is_host_name(host: &str) -> bool {
    host.len() <= 253
        && host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte))
        && host.bytes().any(|byte| byte.is_ascii_alphabetic())
}
