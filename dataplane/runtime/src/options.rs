//! The options for listeners and connections, and their validation.

use std::{net::IpAddr, time::Duration};

use weft_protocol::handshake::{MAX_PRIVATE_DATA, REQUEST_LEN};

use crate::{
    Address, Direction, Error, Protocol, Rules, State, TraceContext, Transport,
    address::MAX_INTERFACE_NAME,
};

/// Names go into metric labels and Kubernetes objects, which allow this many.
///
/// Limit (Listeners and connections): Length of a listener's name.
/// Past it: `INVALID_ARGUMENT`
const MAX_NAME: usize = 63;
const MAX_CONNECT_TIMEOUT: Duration = Duration::from_secs(600);

/// A listener to create.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ListenerOptions {
    /// 1 to 63 letters, digits, `.`, `_` and `-`, starting with a letter or a digit.
    pub name: String,
    /// Port 0 picks one that is free on every transport.
    pub address: Address,
    /// A network interface whose address to bind, and to follow when it comes, changes or goes.
    /// `address` is then a wildcard, which gives the IP version and the port. Unless that port is 0,
    /// an interface that has no address yet makes the listener degraded, and is no error.
    pub interface: Option<String>,
    /// Whatever cannot be bound at once makes it degraded and is tried again, instead of being an error.
    pub may_start_degraded: bool,
    /// All by default. One that has no device for the address is skipped.
    pub transports: Vec<Transport>,
    /// What its connections speak.
    pub protocol: Protocol,
    /// Its connections send every message back.
    pub echo: bool,
    /// How it admits requests.
    pub rules: Rules,
    /// Holds requests until [`Node::resume_listener`](crate::Node::resume_listener), so that its
    /// owner can first record the bound port.
    pub paused: bool,
}

impl ListenerOptions {
    /// A listener that accepts every weft client, on every transport.
    pub fn new(name: impl Into<String>, address: Address) -> Self {
        Self {
            name: name.into(),
            address,
            interface: None,
            may_start_degraded: false,
            transports: Transport::ALL.to_vec(),
            protocol: Protocol::Weft,
            echo: false,
            rules: Rules::default(),
            paused: false,
        }
    }

    /// Checks each field, without binding anything.
    pub fn validate(&self) -> Result<(), Error> {
        validate_name(&self.name)?;
        validate_address(&self.address)?;
        if let Some(interface) = &self.interface {
            let is_plain = |byte: u8| byte.is_ascii_graphic() && !b":/".contains(&byte);
            if !(1..=MAX_INTERFACE_NAME).contains(&interface.len())
                || !interface.bytes().all(is_plain)
            {
                return Err(Error::invalid("interface", "is not the name of a network interface"));
            }
            if !self.address.ip().is_unspecified() {
                return Err(Error::invalid("address", "must be a wildcard, beside an interface"));
            }
        }
        split_transports(&self.transports)?;
        Ok(self.rules.validate()?)
    }
}

/// A connection to make.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ConnectOptions {
    /// The listener's address.
    pub address: Address,
    /// Tried in order: verbs and then sockets by default.
    pub transports: Vec<Transport>,
    /// What to speak.
    pub protocol: Protocol,
    /// For all of set-up: at most 10 minutes, and by default 40 s, which outlasts a request's default expiry.
    pub timeout: Duration,
    /// A number for the listener's owner to know this client by.
    pub client_id: u64,
    /// For the listener's owner: at most 16 bytes. The raw protocol carries 56, on verbs alone.
    pub private_data: Vec<u8>,
    /// The local address to connect from, which picks the RDMA port.
    pub source_ip: Option<IpAddr>,
    /// The type of service, which the fabric maps to a service level or a priority.
    pub traffic_class: Option<u8>,
    /// The span that asks for it. It travels to the listener in the request.
    pub trace: Option<TraceContext>,
    /// Asks a listener that echoes to drop the messages instead, for a one-way benchmark.
    pub one_way: bool,
}

impl ConnectOptions {
    /// A weft connection, on verbs if it can be.
    pub fn new(address: Address) -> Self {
        Self {
            address,
            transports: Transport::ALL.to_vec(),
            protocol: Protocol::Weft,
            timeout: Duration::from_secs(40),
            client_id: 0,
            private_data: Vec::new(),
            source_ip: None,
            traffic_class: None,
            trace: None,
            one_way: false,
        }
    }

    pub(crate) fn validate(&self) -> Result<(), Error> {
        validate_address(&self.address)?;
        if self.address.port() == 0 || self.address.ip().is_unspecified() {
            return Err(Error::invalid("address", "must name one host and a port other than 0"));
        }
        if self.timeout.is_zero() || self.timeout > MAX_CONNECT_TIMEOUT {
            return Err(Error::invalid("timeout", "must be above 0 and at most 10 minutes"));
        }
        if self.source_ip.is_some_and(|source| source.is_ipv4() != self.address.ip().is_ipv4()) {
            return Err(Error::invalid(
                "source_ip",
                "must be of the same IP version as the address",
            ));
        }
        let (room, carrier) = match self.protocol {
            Protocol::Weft => (MAX_PRIVATE_DATA, "a request"),
            Protocol::Raw if self.transports == [Transport::Verbs] => {
                (REQUEST_LEN, "a raw request")
            }
            Protocol::Raw => (0, "a raw request that may use sockets"),
        };
        match self.private_data.len() {
            len if len > room => Err(Error::invalid(
                "private_data",
                format!("has {len} bytes, and {carrier} carries {room}"),
            )),
            _ => Ok(()),
        }
    }
}

pub(crate) fn validate_name(name: &str) -> Result<(), Error> {
    let plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
    if !plain
        || name.len() > MAX_NAME
        || !name.starts_with(|first: char| first.is_ascii_alphanumeric())
    {
        let problem = format!(
            "must be 1 to {MAX_NAME} letters, digits, '.', '_' and '-', starting with a letter or a digit"
        );
        return Err(Error::invalid("name", problem));
    }
    Ok(())
}

fn validate_address(address: &Address) -> Result<(), Error> {
    address.validate().map_err(|why| Error::invalid("address", format!("cannot be used: {why}")))
}

/// Splits off the first transport. Fails if the list is empty or names one twice.
pub(crate) fn split_transports(
    transports: &[Transport],
) -> Result<(Transport, &[Transport]), Error> {
    let repeats = |kind| transports.iter().filter(|&&transport| transport == kind).count() > 1;
    match transports.split_first() {
        Some((&first, others)) if !Transport::ALL.into_iter().any(repeats) => Ok((first, others)),
        _ => Err(Error::invalid("transports", "must name at least one transport, and none twice")),
    }
}

/// Which connections to list. A connection must pass every test that is set.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ConnectionFilter {
    /// In one of these states; in any when empty.
    pub states: Vec<State>,
    /// Admitted by the listener with this name.
    pub listener: Option<String>,
    /// On this transport.
    pub transport: Option<Transport>,
    /// In this direction.
    pub direction: Option<Direction>,
    /// With a peer at this address.
    pub peer_ip: Option<IpAddr>,
    /// With messages that have yet to be received.
    pub has_unread: bool,
}
