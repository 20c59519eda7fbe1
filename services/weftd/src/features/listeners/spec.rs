//! A listener's desired state, from the API, the file or the store.

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    ops::RangeInclusive,
    time::Duration,
};

use ipnet::{IpNet, Ipv4Net};
use weft::{Address, ListenerOptions, Protocol, Rules, Transport};
use weft_base::{
    error::{ApiError, invalid},
    time::duration_from_proto,
};
use weft_proto::v1;

use super::convert;
use crate::dataplane::{address::HostAddress, enums::ProtoEnum, errors::error_within, fields};

pub(super) const DECISION_TIMEOUT: RangeInclusive<Duration> =
    Duration::from_millis(1)..=Duration::from_millis(59_999);

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Spec {
    pub(super) name: String,
    pub(super) site: Site,
    pub(super) transports: Vec<Transport>,
    pub(super) protocol: Protocol,
    pub(super) echo: bool,
    pub(super) rules: Rules,
}

/// Where a listener listens. Port 0 is any port.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Site {
    Address(HostAddress),
    /// Whichever address of that IP version the interface has.
    Interface {
        name: String,
        port: u16,
        ipv6: bool,
    },
}

impl Spec {
    /// A field without a value takes its default. Beside an interface, the address is ignored.
    pub(super) fn from_proto(listener: &v1::Listener) -> Result<Self, ApiError> {
        let site = match listener.interface.clone() {
            None => Site::Address(HostAddress::from_field("listener.address", &listener.address)?),
            Some(v1::ListenerInterface { name, port, ipv6 }) => {
                let port = port
                    .try_into()
                    .map_err(|_| invalid("listener.interface.port", "must be from 0 to 65535"))?;
                Site::Interface { name, port, ipv6 }
            }
        };
        Ok(Self {
            name: listener.name.clone(),
            site,
            transports: fields::transports("listener.transports", &listener.transports)?,
            protocol: fields::choice("listener.protocol", listener.protocol)?.unwrap_or_default(),
            echo: listener.echo,
            rules: rules(listener)?,
        })
    }

    pub(crate) fn to_proto(&self) -> v1::Listener {
        let (address, interface) = match self.site.clone() {
            Site::Address(address) => (address.to_string(), None),
            Site::Interface { name, port, ipv6 } => {
                (String::new(), Some(v1::ListenerInterface { name, port: port.into(), ipv6 }))
            }
        };
        let listener = v1::Listener {
            name: self.name.clone(),
            address,
            interface,
            transports: self.transports.iter().map(|transport| transport.number()).collect(),
            protocol: self.protocol.number(),
            echo: self.echo,
            ..Default::default()
        };
        convert::with_rules(listener, &self.rules)
    }

    /// `address` is [`Site::address`], resolved.
    pub(super) fn options(&self, address: Address) -> ListenerOptions {
        let mut options = ListenerOptions::new(&self.name, address);
        if let Site::Interface { name, .. } = &self.site {
            options.interface = Some(name.clone());
        }
        (options.transports, options.rules) = (self.transports.clone(), self.rules.clone());
        (options.protocol, options.echo) = (self.protocol, self.echo);
        options
    }

    /// Whether two specs agree in everything that a running listener cannot change.
    pub(super) fn binds_like(&self, other: &Self) -> bool {
        Self { rules: other.rules.clone(), ..self.clone() } == *other
    }
}

impl Site {
    /// For an interface, a wildcard address that gives the library its IP version and port.
    pub(super) fn address(&self) -> HostAddress {
        match *self {
            Self::Address(ref address) => address.clone(),
            Self::Interface { port, ipv6, .. } => {
                let ip =
                    if ipv6 { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
                HostAddress::Ip(SocketAddr::new(ip, port).into())
            }
        }
    }
}

impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address(address) => address.fmt(f),
            Self::Interface { name, port, .. } => write!(f, "port {port} of {name}"),
        }
    }
}

pub(super) fn network(text: &str) -> Result<IpNet, String> {
    let text = text.trim();
    let parsed = text.parse::<IpNet>().or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
    let problem = |_| format!("{text:?} is not a network such as 192.0.2.0/24, or an IP address");
    parsed.map(|network| canonical(network.trunc())).map_err(problem)
}

pub(super) fn rules(listener: &v1::Listener) -> Result<Rules, ApiError> {
    let mut rules = Rules::default();
    rules.policy = fields::choice("listener.policy", listener.policy)?.unwrap_or_default();
    rules.reject_reason.clone_from(&listener.reject_reason);
    if listener.backlog != 0 {
        rules.backlog = listener.backlog;
    }
    rules.allowed_networks = listener
        .allowed_networks
        .iter()
        .map(|text| network(text))
        .collect::<Result<_, _>>()
        .map_err(|problem| invalid("listener.allowed_networks", problem))?;
    if let Some(timeout) = listener.decision_timeout {
        rules.decision_timeout =
            duration_from_proto("listener.decision_timeout", timeout, DECISION_TIMEOUT)?;
    }
    rules.validate().map_err(|error| error_within("listener", error.into()))?;
    Ok(rules)
}

/// Converts an IPv4-mapped network to IPv4, since IPv4 clients would never match it otherwise.
fn canonical(network: IpNet) -> IpNet {
    match (network.addr().to_canonical(), network.prefix_len().checked_sub(96)) {
        (IpAddr::V4(ip), Some(prefix)) => Ipv4Net::new(ip, prefix).map_or(network, IpNet::V4),
        _ => network,
    }
}
