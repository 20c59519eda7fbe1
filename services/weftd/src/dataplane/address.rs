//! Addresses in requests and in the file, which may name their host.

use std::{
    fmt, io,
    net::{SocketAddr, ToSocketAddrs},
    str::FromStr,
    sync::LazyLock,
};

use weft::{Address, InvalidAddress};
use weft_base::{
    error::{ApiError, Result, failure, invalid},
    lookups::Lookups,
    settings::Input,
};

use super::{errors::WorkerReason, fields};

/// The most threads that an unresponsive name server can block.
///
/// Limit (Threads and lookups): Concurrent lookups of host names.
/// Past it: Further lookups wait.
const MAX_LOOKUPS: usize = 16;

static RESOLVER: LazyLock<Lookups> = LazyLock::new(|| Lookups::new(MAX_LOOKUPS));

/// An address before any lookup.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum HostAddress {
    Ip(Address),
    Host { name: String, port: u16 },
}

impl FromStr for HostAddress {
    type Err = InvalidAddress;

    fn from_str(text: &str) -> Result<Self, InvalidAddress> {
        text.parse().map(Self::Ip).or_else(|error| {
            let (name, port) = text.rsplit_once(':').unwrap_or((text, ""));
            if !is_host_name(name) {
                return Err(error);
            }
            let port = port.parse().map_err(|_| InvalidAddress::Port)?;
            Ok(Self::Host { name: name.into(), port })
        })
    }
}

impl fmt::Display for HostAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ip(address) => address.fmt(f),
            Self::Host { name, port } => write!(f, "{name}:{port}"),
        }
    }
}

impl HostAddress {
    pub(crate) fn from_field(field: &str, text: &str) -> Result<Self> {
        fields::parse(field, text.trim())
    }

    /// A host's name is looked up later, so that a name server cannot keep weftd from starting.
    pub(crate) fn from_setting(input: &Input) -> Result<Self, String> {
        input.text()?.parse().map_err(|error| format!("{input} is not valid: {error}"))
    }

    pub(crate) fn port(&self) -> u16 {
        match self {
            Self::Ip(address) => address.port(),
            Self::Host { port, .. } => *port,
        }
    }

    /// Prefers a name's IPv4 address, so that a listener and its clients agree.
    pub(crate) async fn resolve(&self, field: &str) -> Result<Address> {
        let (host, question) = match self {
            Self::Ip(address) => return Ok(address.clone()),
            Self::Host { name, port } => (name, (name.clone(), *port)),
        };
        let found = RESOLVER.run(move || question.to_socket_addrs()).await;
        let found = found.unwrap_or_else(|| Err(io::ErrorKind::TimedOut.into()));
        let failed = |error| lookup_failure(field, host, &error).or_out_of_descriptors();
        let best = found.map_err(failed)?.min_by_key(SocketAddr::is_ipv6);
        best.map(Address::from).ok_or_else(|| failed(io::Error::other("it has no address")))
    }
}

/// Reads and looks up the address in a request's `field`.
pub(crate) async fn resolve(field: &str, text: &str) -> Result<Address> {
    HostAddress::from_field(field, text)?.resolve(field).await
}

/// The name is at fault only if the resolver got an answer.
fn lookup_failure(field: &str, host: &str, error: &io::Error) -> ApiError {
    /// `EAI_AGAIN` in glibc and in musl. The standard library keeps only its text.
    const NO_ANSWER: [&str; 2] = ["Temporary failure in name resolution", "Try again"];

    let why = error.to_string();
    if error.kind() == io::ErrorKind::TimedOut
        || error.raw_os_error().is_some()
        || NO_ANSWER.iter().any(|text| why.ends_with(text))
    {
        let message = format!("the name server gave no answer about {host:?}: {why}");
        return failure(WorkerReason::NameLookupFailed, message, &[]);
    }
    invalid(field, format_args!("the host {host:?} was not found: {why}"))
}

/// A mistyped IPv4 address is not a name, whatever the resolver would make of it.
fn is_host_name(host: &str) -> bool {
    host.len() <= 253
        && host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte))
        && host.bytes().any(|byte| byte.is_ascii_alphabetic())
}

#[cfg(test)]
mod tests {
    use weft_base::error::Code;

    use super::*;

    #[test]
    fn a_silent_name_server_is_not_the_callers_mistake() {
        let said = |text| io::Error::other(format!("failed to lookup address information: {text}"));
        for (error, code) in [
            (io::ErrorKind::TimedOut.into(), Code::Unavailable),
            (said("Temporary failure in name resolution"), Code::Unavailable),
            (said("Name or service not known"), Code::InvalidArgument),
        ] {
            assert_eq!(lookup_failure("address", "gpu001", &error).code(), code, "{error}");
        }
    }
}
