//! The keys of `[listeners.NAME]`, which are named as weftctl's flags are.

use std::{
    collections::BTreeMap,
    net::{Ipv4Addr, SocketAddr},
};

use tonic::Status;
use weft::{ListenerOptions, Policy, Protocol, Transport};
use weft_proto::v1;

use super::{Placed, address, unknown_key};
use crate::{
    config::{ConfigError, Input, mesh, parse},
    dataplane::{
        self,
        convert::{Twin, with_rules},
    },
    grpc::time::duration_to_proto,
};

const KEYS: &[&str] = &[
    "address",
    "interface",
    "ipv6",
    "transport",
    "port",
    "protocol",
    "echo",
    "policy",
    "reason",
    "backlog",
    "allow",
    "decision_timeout",
];
const POLICIES: &[(&str, Policy)] =
    &[("accept", Policy::Accept), ("manual", Policy::Manual), ("reject", Policy::Reject)];
const PROTOCOLS: &[(&str, Protocol)] = &[("weft", Protocol::Weft), ("raw", Protocol::Raw)];
const TRANSPORTS: &[(&str, Transport)] =
    &[("verbs", Transport::Verbs), ("sockets", Transport::Sockets)];

/// Checks the listener after each key, so that an error is on the line that caused it.
pub(super) fn set(listener: &mut v1::Listener, key: &str, input: &Input) -> Result<(), String> {
    match key {
        "address" => listener.address = address(input)?,
        "interface" => {
            listener.interface.get_or_insert_default().name = mesh::interface(input.text()?)?;
        }
        "port" => {
            listener.interface.get_or_insert_default().port = parse::integer(0..=65_535)(input)?;
        }
        "ipv6" => listener.interface.get_or_insert_default().ipv6 = parse::boolean(input)?,
        "transport" => listener.transports = transports(input)?,
        "protocol" => listener.protocol = parse::one_of(PROTOCOLS)(input)?.number(),
        "echo" => listener.echo = parse::boolean(input)?,
        "policy" => listener.policy = parse::one_of(POLICIES)(input)?.number(),
        "reason" => listener.reject_reason = input.text()?.into(),
        "backlog" => listener.backlog = parse::integer(1..=65_536)(input)?,
        "allow" => listener.allowed_networks = networks(input)?,
        "decision_timeout" => {
            let timeout = parse::duration(dataplane::parse::DECISION_TIMEOUT)(input)?;
            listener.decision_timeout = Some(duration_to_proto(timeout));
        }
        _ => return Err(unknown_key(key, KEYS)),
    }
    options(listener).map(drop)
}

/// Fills in the defaults, so that two spellings of one listener are equal.
pub(super) fn complete(listener: &v1::Listener, has_port: bool) -> Result<v1::Listener, String> {
    let is_placed = match &listener.interface {
        None => !listener.address.is_empty(),
        Some(interface) => listener.address.is_empty() && !interface.name.is_empty() && has_port,
    };
    if !is_placed {
        return Err(r#"it needs either address = "HOST:PORT", or interface and port"#.into());
    }
    let options = options(listener)?;
    let transports = Transport::ALL.into_iter().filter(|it| options.transports.contains(it));
    let listener = v1::Listener {
        transports: transports.map(Twin::number).collect(),
        protocol: options.protocol.number(),
        ..listener.clone()
    };
    Ok(with_rules(listener, &options.rules))
}

/// Refuses two listeners of which only one could ever bind.
pub(super) fn refuse_clashes(
    all: &BTreeMap<String, Placed<v1::Listener>>,
) -> Result<(), ConfigError> {
    for (index, (name, Placed { value, place })) in all.iter().enumerate() {
        if let Some(other) = all.values().take(index).find(|other| clash(value, &other.value)) {
            let problem = format!(
                "listeners.{name}: its address and port are taken by listeners.{} ({})",
                other.value.name, other.place
            );
            return Err(ConfigError::new(place, problem));
        }
    }
    Ok(())
}

fn clash(a: &v1::Listener, b: &v1::Listener) -> bool {
    let overlap = |a: SocketAddr, b: SocketAddr| {
        (a.port(), a.is_ipv4()) == (b.port(), b.is_ipv4())
            && (a.ip().is_unspecified() || b.ip().is_unspecified())
    };
    let is_one_site = match (&a.interface, a.address.parse(), b.address.parse()) {
        (Some(interface), ..) => interface.port != 0 && a.interface == b.interface,
        _ if a.address.ends_with(":0") => false,
        (None, Ok(first), Ok(second)) if overlap(first, second) => true,
        _ => a.address == b.address,
    };
    is_one_site && a.transports.iter().any(|transport| b.transports.contains(transport))
}

/// All but where it listens, by the API's own rules.
fn options(listener: &v1::Listener) -> Result<ListenerOptions, String> {
    let problem = |status: Status| {
        let message = status.message();
        message.split_once(": ").map_or(message, |(_field, problem)| problem).to_owned()
    };
    let anywhere = SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0)).into();
    let unplaced = v1::Listener { interface: None, ..listener.clone() };
    let options = dataplane::parse::listener(&unplaced, anywhere).map_err(problem)?;
    options.validate().map_err(|error| error.to_string())?;
    Ok(options)
}

fn transports(input: &Input) -> Result<Vec<i32>, String> {
    let number = |name: &str| parse::one_of(TRANSPORTS)(&name.into()).map(Twin::number);
    match input.list() {
        names if names.is_empty() => Err(input.expected("verbs, sockets or both")),
        names => names.into_iter().map(number).collect(),
    }
}

/// An empty list would admit everyone, and reads as if it admitted nobody.
fn networks(input: &Input) -> Result<Vec<String>, String> {
    match input.list().as_slice() {
        [] => Err(input.expected(r#"at least one network, or "any""#)),
        [word] if word.eq_ignore_ascii_case("any") => Ok(Vec::new()),
        networks => Ok(networks.iter().map(|&network| network.into()).collect()),
    }
}
