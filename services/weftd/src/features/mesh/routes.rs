//! Finds the peers that a rail has no route to, or only one that a narrower route hides.
//! Its probes are bound to its interface, and the kernel then sends them all the same. A program that
//! only dials the address fails.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use weft::messaging::{MeshReport, PathReport, RailName, RailReport};
use weft_host::netlink::interfaces::{self, Interface, has_narrower_route, has_route, next_hop};

use crate::features::diagnose::routable;

/// This node's address and the peer's.
pub(super) type Ends = [IpAddr; 2];

#[derive(Default)]
pub(super) struct Routes {
    /// The interface of each rail's address. While it has a link, it keeps the addresses of that IP
    /// version, the rail's first.
    interfaces: BTreeMap<IpAddr, Interface>,
    missing: BTreeSet<Ends>,
}

impl Routes {
    /// Asks the kernel when it is called, which can block.
    pub(super) fn reader(report: &MeshReport) -> impl FnOnce(&[Interface]) -> Self + use<> {
        let all: BTreeSet<_> = report.paths.iter().filter_map(|it| judged(it, report)).collect();
        let own: Vec<_> = report.rails.iter().filter_map(bound_address).collect();
        move |links| match Self::read(all, &own, links) {
            // Routes vanish with a link or an address, which the first look may still have seen.
            first if !first.missing.is_empty() => {
                Self::read(first.missing, &own, &interfaces::all().unwrap_or_default())
            }
            first => first,
        }
    }

    fn read(mut missing: BTreeSet<Ends>, own: &[IpAddr], links: &[Interface]) -> Self {
        let link_of = |&ip: &IpAddr| {
            let has_it = |link: &&Interface| link.addresses.iter().any(|it| it.addr() == ip);
            Some((ip, links.iter().filter(has_it).min_by_key(|it| !it.has_link)?))
        };
        let rails: BTreeMap<_, _> = own.iter().filter_map(link_of).collect();
        missing.retain(|&[from, to]| {
            let is_rail = |index| rails.values().any(|it| it.index == index);
            let lacks = |it: &&Interface| {
                matches!(has_route(to, Some(from), it.index), Ok(false))
                    || has_narrower_route(to, Some(from), it.index)
            };
            !next_hop(to, Some(from), None).is_ok_and(|it| is_rail(it.interface))
                && rails.get(&from).is_some_and(|it| it.has_link && lacks(it))
        });
        let alike = |(ip, link): (IpAddr, &Interface)| {
            let mut addresses = Vec::from_iter(routable(link));
            addresses.retain(|it| link.has_link && it.addr().is_ipv4() == ip.is_ipv4());
            addresses.sort_by_key(|it| it.addr() != ip);
            (ip, Interface { addresses, ..link.clone() })
        };
        Self { interfaces: rails.into_iter().map(alike).collect(), missing }
    }

    pub(super) fn interface(&self, rail: &RailReport) -> Option<&Interface> {
        self.interfaces.get(&bound_address(rail)?)
    }

    /// It is also true during a stall, when no peer's address is known.
    pub(super) fn are_all_missing(&self, rail: &RailReport, report: &MeshReport) -> bool {
        let own = report.paths.iter().filter(|it| it.rail == rail.name.label());
        own.filter(|it| it.probing.is_some_and(|it| it.peer_address.is_some()))
            .all(|it| self.is_missing(it, report))
    }

    pub(super) fn is_missing(&self, path: &PathReport, report: &MeshReport) -> bool {
        judged(path, report).is_some_and(|it| self.missing.contains(&it))
    }
}

fn bound_address(rail: &RailReport) -> Option<IpAddr> {
    rail.address.filter(|_| rail.name != RailName::Udp)
}

/// A path between rails of different names may cross subnets by design.
fn judged(path: &PathReport, report: &MeshReport) -> Option<Ends> {
    ends(path, report).filter(|_| path.rail == path.peer_rail)
}

/// Only for a path that is being probed.
pub(super) fn ends(path: &PathReport, report: &MeshReport) -> Option<Ends> {
    let peer = path.probing?.peer_address?;
    Some([bound_address(report.rails.iter().find(|it| it.name.label() == path.rail)?)?, peer])
}

#[cfg(test)]
mod tests {
    use ipnet::IpNet;

    use super::*;

    #[test]
    fn the_address_that_a_rail_probes_from_comes_first() {
        let [other, own, v6]: [IpNet; 3] =
            ["10.0.0.1/24", "10.0.1.1/24", "fd00::1/64"].map(|it| it.parse().unwrap());
        let link = Interface {
            index: 2,
            name: "eth1".into(),
            is_enabled: true,
            has_link: true,
            mtu: 1500,
            hardware_address: Vec::new(),
            addresses: vec![other, own, v6],
        };
        let routes = Routes::read(BTreeSet::new(), &[own.addr()], &[link]);
        assert_eq!(routes.interfaces[&own.addr()].addresses, [own, other]);
    }
}
