//! Host lists whose hosts may have ports.

use std::net::Ipv6Addr;

use super::hostlist;

/// As many as `messaging.max_peers` allows by default.
pub(crate) const MAX_PEERS: usize = 65_536;

/// A host, which is taken to have this node's own peer port unless it has another.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Host {
    pub(crate) name: String,
    pub(crate) port: Option<u16>,
}

impl Host {
    fn parse(text: &str) -> Result<Self, String> {
        let is_ipv6 = |text: &str| text.parse::<Ipv6Addr>().is_ok();
        let (name, port) = match text.rsplit_once(':') {
            Some((name, port)) if !is_ipv6(text) => (name, Some(port)),
            _ => (text, None),
        };
        let bare = name.strip_prefix('[').and_then(|name| name.strip_suffix(']'));
        let name = bare.filter(|name| is_ipv6(name)).unwrap_or(name);
        let is_plain =
            name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
        match port.map(|port| port.parse().ok().filter(|&port: &u16| port != 0)) {
            Some(None) => Err(format!("{text:?} has no port from 1 to 65535")),
            port if is_ipv6(name) || (is_plain && !name.is_empty()) => {
                Ok(Self { name: name.into(), port: port.flatten() })
            }
            _ => Err(format!("{text:?} is not a host, with or without a port")),
        }
    }
}

/// Adds a host list, which may also have `[IPV6]:PORT`, whose brackets are not a host list's.
pub(super) fn add_hosts(list: &str, hosts: &mut Vec<Host>) -> Result<(), String> {
    for item in hostlist::items(list) {
        let room = MAX_PEERS - hosts.len();
        let names = match Host::parse(item) {
            Ok(_) if room > 0 => vec![item.to_owned()],
            _ => hostlist::expand(item, room).map_err(|error| format!("{item:?}: {error}"))?,
        };
        names.iter().try_for_each(|name| Host::parse(name).map(|host| hosts.push(host)))?;
    }
    Ok(())
}
