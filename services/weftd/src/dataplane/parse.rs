//! The API's fields, as the library takes them. Each error names its field.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    ops::RangeInclusive,
    time::Duration,
};

use ipnet::{IpNet, Ipv4Net};
use tonic::Status;
use weft::{Address, Id, ListenerOptions, Rules, Transport};
use weft_proto::v1;

use super::{convert::Twin, status};
use crate::grpc::{error::invalid, time::duration_from_proto};

const MAX_REQUEST_ID: usize = 128;
/// For the API and the configuration file alike.
pub(crate) const DECISION_TIMEOUT: RangeInclusive<Duration> =
    Duration::from_millis(1)..=Duration::from_millis(59_999);

pub(crate) fn id(field: &str, text: &str) -> Result<Id, Status> {
    text.parse().map_err(|error| invalid(field, format_args!("{text:?} is not valid: {error}")))
}

pub(crate) fn request_id(text: String) -> Result<String, Status> {
    match text.len() {
        0..=MAX_REQUEST_ID => Ok(text),
        _ => Err(invalid("request_id", format_args!("may have at most {MAX_REQUEST_ID} bytes"))),
    }
}

/// `None` when the field is empty.
pub(crate) fn ip(field: &str, text: &str) -> Result<Option<IpAddr>, Status> {
    match text.trim() {
        "" => Ok(None),
        text => match text.parse::<IpAddr>() {
            Ok(ip) => Ok(Some(ip.to_canonical())),
            Err(_) => Err(invalid(field, format_args!("{text:?} is not an IP address"))),
        },
    }
}

/// `None` when the field is `UNSPECIFIED`.
pub(crate) fn choice<T: Twin>(field: &str, number: i32) -> Result<Option<T>, Status> {
    (number != 0).then(|| required(field, number)).transpose()
}

pub(crate) fn choices<T: Twin>(field: &str, numbers: &[i32]) -> Result<Vec<T>, Status> {
    numbers.iter().map(|&number| required(field, number)).collect()
}

fn required<T: Twin>(field: &str, number: i32) -> Result<T, Status> {
    T::from_number(number).ok_or_else(|| {
        invalid(field, format_args!("{number} is not a value that this weftd knows"))
    })
}

pub(crate) fn transports(field: &str, numbers: &[i32]) -> Result<Vec<Transport>, Status> {
    if numbers.is_empty() { Ok(Transport::ALL.to_vec()) } else { choices(field, numbers) }
}

/// The address by which the library knows an interface's IP version and port.
pub(crate) fn wildcard(interface: &v1::ListenerInterface) -> Result<Address, Status> {
    let port = u16::try_from(interface.port)
        .map_err(|_| invalid("listener.interface.port", "must be from 0 to 65535"))?;
    let ip =
        if interface.ipv6 { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
    Ok(SocketAddr::new(ip, port).into())
}

pub(crate) fn listener(
    listener: &v1::Listener,
    address: Address,
) -> Result<ListenerOptions, Status> {
    let mut options = ListenerOptions::new(&listener.name, address);
    options.transports = transports("listener.transports", &listener.transports)?;
    options.protocol = choice("listener.protocol", listener.protocol)?.unwrap_or_default();
    options.interface = listener.interface.as_ref().map(|interface| interface.name.clone());
    options.echo = listener.echo;
    options.rules = rules(listener)?;
    Ok(options)
}

/// A field without a value takes its default.
pub(crate) fn rules(listener: &v1::Listener) -> Result<Rules, Status> {
    let mut rules = Rules::default();
    rules.policy = choice("listener.policy", listener.policy)?.unwrap_or_default();
    rules.reject_reason.clone_from(&listener.reject_reason);
    if listener.backlog != 0 {
        rules.backlog = listener.backlog;
    }
    rules.allowed_networks =
        listener.allowed_networks.iter().map(|text| network(text)).collect::<Result<_, _>>()?;
    if let Some(timeout) = listener.decision_timeout {
        rules.decision_timeout =
            duration_from_proto("listener.decision_timeout", timeout, DECISION_TIMEOUT)?;
    }
    rules.validate().map_err(|error| status::of_listener_error(error.into()))?;
    Ok(rules)
}

fn network(text: &str) -> Result<IpNet, Status> {
    let text = text.trim();
    let parsed = text.parse::<IpNet>().or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
    parsed.map(|network| canonical(network.trunc())).map_err(|_| {
        invalid(
            "listener.allowed_networks",
            format_args!("{text:?} is not a network such as 192.0.2.0/24, or an IP address"),
        )
    })
}

/// Clients are known by their IPv4 addresses, which a network in `::ffff:0:0/96` would never match.
fn canonical(network: IpNet) -> IpNet {
    match (network.addr().to_canonical(), network.prefix_len().checked_sub(96)) {
        (IpAddr::V4(ip), Some(prefix)) => Ipv4Net::new(ip, prefix).map_or(network, IpNet::V4),
        _ => network,
    }
}
