//! What listeners ask of the node's addresses, and which of an interface's they bind.

use std::{
    cell::{OnceCell, RefCell},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
};

use foldhash::HashMap;
use nix::ifaddrs::{InterfaceAddress, getifaddrs};

use super::bindings::is_local;
use crate::{Address, Transport, error::BindProblem};

/// Each answer is found when first needed, so that a thousand listeners share one.
#[derive(Default)]
pub(super) struct Interfaces {
    all: OnceCell<Option<Vec<InterfaceAddress>>>,
    is_local: RefCell<HashMap<SocketAddr, bool>>,
    /// Why a transport has no device for an address, whose port is 0.
    pub(super) without_device: RefCell<HashMap<(Transport, SocketAddr), BindProblem>>,
}

impl Interfaces {
    pub(super) fn is_local(&self, mut address: SocketAddr) -> bool {
        address.set_port(0);
        *self.is_local.borrow_mut().entry(address).or_insert_with(|| is_local(address))
    }

    /// The address that a listener now at `current` should bind: a wildcard if the interface has
    /// none.
    pub(super) fn place(&self, interface: &str, current: &Address) -> Address {
        let Some(all) = self.all.get_or_init(|| getifaddrs().ok().map(Iterator::collect)) else {
            return current.clone();
        };
        let own = all.iter().filter(|own| own.interface_name == interface);
        let own = own.filter_map(|own| {
            let address = own.address?;
            let v4 = address.as_sockaddr_in().map(|&v4| SocketAddr::V4(v4.into()));
            v4.or_else(|| Some(SocketAddr::V6((*address.as_sockaddr_in6()?).into())))
        });
        // An IPv6 address is listed during duplicate address detection, and cannot be bound until
        // that ends.
        let usable = own.filter(|&address| self.is_local(address));
        Address::from(choose(usable, current.ip())).with_port(current.port())
    }
}

/// Picks an address of `current`'s IP version. It prefers one that is not link-local, then
/// `current`, then the first.
fn choose(own: impl Iterator<Item = SocketAddr>, current: IpAddr) -> SocketAddr {
    let is_link_local = |ip| match ip {
        IpAddr::V4(ip) => ip.is_link_local(),
        IpAddr::V6(ip) => ip.is_unicast_link_local(),
    };
    let alike = own.filter(|address| address.is_ipv4() == current.is_ipv4());
    let best = alike.min_by_key(|address| (is_link_local(address.ip()), address.ip() != current));
    best.unwrap_or(match current {
        IpAddr::V4(_) => (Ipv4Addr::UNSPECIFIED, 0).into(),
        IpAddr::V6(_) => (Ipv6Addr::UNSPECIFIED, 0).into(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_listener_keeps_its_address_unless_that_goes_or_is_link_local() {
        for (own, current, chosen) in [
            ("fd00::1 10.0.0.1 10.0.0.2", "0.0.0.0", "10.0.0.1"),
            ("10.0.0.1 10.0.0.2", "10.0.0.2", "10.0.0.2"),
            ("fd00::1", "10.0.0.2", "0.0.0.0"),
            ("10.0.0.1 fe80::1", "::", "fe80::1"),
            ("fe80::1 fd00::1", "fe80::1", "fd00::1"),
        ] {
            let own = own.split(' ').map(|ip| SocketAddr::new(ip.parse().unwrap(), 0));
            assert_eq!(choose(own, current.parse().unwrap()).ip().to_string(), chosen);
        }
    }
}
