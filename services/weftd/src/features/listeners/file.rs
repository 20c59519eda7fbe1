//! The keys of `[listeners.NAME]`, which are named as weftctl's flags are.

use std::{
    collections::BTreeMap,
    net::{Ipv4Addr, SocketAddr},
};

use ipnet::IpNet;
use weft::{ListenerOptions, Policy, Protocol, Rules, Transport};
use weft_base::settings::{ConfigError, Declaration, Input, Placed, Table, parse, unknown_key};

use super::{
    Spec,
    spec::{DECISION_TIMEOUT, Site, network},
};
use crate::dataplane::address::HostAddress;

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

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Draft {
    address: Option<HostAddress>,
    interface: Option<String>,
    port: Option<u16>,
    ipv6: Option<bool>,
    transports: Option<Vec<Transport>>,
    protocol: Protocol,
    echo: bool,
    rules: Rules,
}

impl Declaration for Spec {
    const TABLE: Table =
        Table { name: "listeners", max_items: 1024, needs: Some("an address at least") };
    type Draft = Draft;

    fn split(rest: &str) -> Result<(&str, &str), String> {
        rest.rsplit_once('.').ok_or("it belongs in a table such as [listeners.NAME]".into())
    }

    /// Checks the listener after each key, so that an error is on the line that caused it.
    fn set(draft: &mut Draft, name: &str, key: &str, input: &Input) -> Result<(), String> {
        let rules = &mut draft.rules;
        match key {
            "address" => draft.address = Some(HostAddress::from_setting(input)?),
            "interface" => draft.interface = Some(parse::interface(input.text()?)?),
            "port" => draft.port = Some(parse::integer(0..=u16::MAX)(input)?),
            "ipv6" => draft.ipv6 = Some(parse::boolean(input)?),
            "transport" => draft.transports = Some(transports(input)?),
            "protocol" => draft.protocol = parse::one_of(PROTOCOLS)(input)?,
            "echo" => draft.echo = parse::boolean(input)?,
            "policy" => rules.policy = parse::one_of(POLICIES)(input)?,
            "reason" => rules.reject_reason = input.text()?.into(),
            "backlog" => rules.backlog = parse::integer(1..=65_536)(input)?,
            "allow" => rules.allowed_networks = networks(input)?,
            "decision_timeout" => {
                rules.decision_timeout = parse::duration(DECISION_TIMEOUT)(input)?
            }
            _ => return Err(unknown_key(key, KEYS)),
        }
        let mut options =
            ListenerOptions::new(name, SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0)).into());
        options.transports = draft.transports.clone().unwrap_or(options.transports);
        options.rules = draft.rules.clone();
        options.validate().map_err(|error| error.to_string())
    }

    fn complete(draft: Draft, name: &str) -> Result<Self, String> {
        let Draft { address, interface, port, ipv6, transports, protocol, echo, rules } = draft;
        let site = match (address, interface, port, ipv6) {
            (Some(address), None, None, None) => Site::Address(address),
            (None, Some(name), Some(port), _) => {
                Site::Interface { name, port, ipv6: ipv6 == Some(true) }
            }
            _ => {
                return Err(
                    r#"it needs either address = "HOST:PORT", or interface and port"#.into()
                );
            }
        };
        // Use a fixed order, so that two spellings of one listener are equal.
        let is_wanted =
            |it: &Transport| transports.as_ref().is_none_or(|wanted| wanted.contains(it));
        let transports = Transport::ALL.into_iter().filter(is_wanted).collect();
        Ok(Self { name: name.into(), site, transports, protocol, echo, rules })
    }

    /// Refuses two listeners of which only one could ever bind.
    fn check(all: &BTreeMap<String, Placed<Self>>) -> Result<(), ConfigError> {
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
}

fn clash(a: &Spec, b: &Spec) -> bool {
    let overlap = match (&a.site, &b.site) {
        (Site::Address(HostAddress::Ip(a)), Site::Address(HostAddress::Ip(b))) => {
            (a.port(), a.ip().is_ipv4()) == (b.port(), b.ip().is_ipv4())
                && (a.ip().is_unspecified() || b.ip().is_unspecified())
        }
        _ => false,
    };
    (overlap || a.site == b.site)
        && a.site.address().port() != 0
        && a.transports.iter().any(|transport| b.transports.contains(transport))
}

fn transports(input: &Input) -> Result<Vec<Transport>, String> {
    match input.list() {
        names if names.is_empty() => Err(input.expected("verbs, sockets or both")),
        names => names.into_iter().map(|name| parse::one_of(TRANSPORTS)(&name.into())).collect(),
    }
}

/// Refuses an empty list, which would admit everyone but reads as admitting nobody.
fn networks(input: &Input) -> Result<Vec<IpNet>, String> {
    match input.list().as_slice() {
        [] => Err(input.expected(r#"at least one network, or "any""#)),
        [word] if word.eq_ignore_ascii_case("any") => Ok(Vec::new()),
        networks => networks.iter().copied().map(network).collect(),
    }
}
