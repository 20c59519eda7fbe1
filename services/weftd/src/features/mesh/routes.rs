//! Finds the peers that a rail has no route to. Its probes are bound to its interface, and the
//! kernel then sends them all the same. A program that only dials the address fails.

use std::{collections::BTreeSet, net::IpAddr};

use weft::messaging::{MeshReport, PathReport, RailName};
use weft_host::netlink::interfaces::{self, has_route, next_hop};

/// This node's address and the peer's.
pub(super) type Ends = [IpAddr; 2];

/// Only for a path that is being probed between rails of one name. Others may cross subnets by design.
pub(super) fn ends(path: &PathReport, report: &MeshReport) -> Option<Ends> {
    let own = report.rails.iter().find(|it| it.name.label() == path.rail)?;
    let is_meant = own.name != RailName::Udp && path.rail == path.peer_rail;
    is_meant.then_some([own.address?, path.probing?.peer_address?])
}

/// Asks the kernel about the paths of `report` when it is called, which can block.
pub(super) fn unrouted(report: &MeshReport) -> impl FnOnce() -> BTreeSet<Ends> + use<> {
    let all: BTreeSet<_> = report.paths.iter().filter_map(|it| ends(it, report)).collect();
    let rails = report.rails.iter().filter(|it| it.name != RailName::Udp);
    let own: Vec<_> = rails.filter_map(|it| it.address).collect();
    // Routes vanish with a link or an address, which the first look may have seen before it went.
    move || keep_unrouted(keep_unrouted(all, &own), &own)
}

fn keep_unrouted(mut all: BTreeSet<Ends>, own: &[IpAddr]) -> BTreeSet<Ends> {
    if all.is_empty() {
        return all;
    }
    let links = interfaces::all().unwrap_or_default();
    let index_of = |ip: IpAddr| {
        let mut linked = links.iter().filter(|it| it.has_link);
        linked.find(|it| it.addresses.iter().any(|it| it.addr() == ip)).map(|it| it.index)
    };
    let rails: Vec<_> = own.iter().copied().filter_map(index_of).collect();
    all.retain(|&[from, to]| {
        index_of(from).is_some_and(|index| matches!(has_route(to, from, index), Ok(false)))
            && !next_hop(to, Some(from), None).is_ok_and(|it| rails.contains(&it.interface))
    });
    all
}
