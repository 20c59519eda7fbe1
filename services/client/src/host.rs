//! Host lists whose hosts may have ports.

use std::{fmt, net::Ipv6Addr};

use super::hostlist;

/// A host, with its port if one was given.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Host {
    pub name: String,
    pub port: Option<u16>,
}

impl Host {
    pub fn parse(text: &str) -> Result<Self, String> {
        let is_ipv6 = |text: &str| text.parse::<Ipv6Addr>().is_ok();
        let (name, port) = match text.rsplit_once(':') {
            Some((name, port)) if !is_ipv6(text) => (name, Some(port)),
            _ => (text, None),
        };
        let bare = name.strip_prefix('[').and_then(|name| name.strip_suffix(']'));
        let name = bare.filter(|name| is_ipv6(name)).unwrap_or(name);
        match port.map(|port| port.parse().ok().filter(|&port: &u16| port != 0)) {
            Some(None) => Err(format!("{text:?} has no port from 1 to 65535")),
            port if is_ipv6(name) || is_name(name) => {
                Ok(Self { name: name.into(), port: port.flatten() })
            }
            _ => Err(format!("{text:?} is not a host, with or without a port")),
        }
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.name, self.port) {
            (name, None) => f.write_str(name),
            (name, Some(port)) if name.contains(':') => write!(f, "[{name}]:{port}"),
            (name, Some(port)) => write!(f, "{name}:{port}"),
        }
    }
}

/// True for a host name or an IPv4 address. A bare number is refused, as a misplaced count or port.
pub fn is_name(text: &str) -> bool {
    text.len() <= 253
        && text.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
        && !text.bytes().all(|byte| byte.is_ascii_digit())
}

/// Adds a host list, which may also have `[IPV6]:PORT`, whose brackets are not a host list's.
/// `hosts` never grows beyond `limit`.
pub fn add_hosts(list: &str, hosts: &mut Vec<Host>, limit: usize) -> Result<(), String> {
    hostlist::items(list).next().ok_or("expected a host")?;
    for item in hostlist::items(list) {
        let room = limit.saturating_sub(hosts.len());
        let names = match Host::parse(item) {
            Ok(_) if room > 0 => vec![item.to_owned()],
            _ => hostlist::expand(item, room).map_err(|error| match error {
                hostlist::Error::TooMany => format!("{item:?}: there are over {limit} hosts"),
                _ => format!("{item:?}: {error}"),
            })?,
        };
        names.iter().try_for_each(|name| Host::parse(name).map(|host| hosts.push(host)))?;
    }
    Ok(())
}
