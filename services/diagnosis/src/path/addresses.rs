//! The rules for a rail's routes and neighbours.
//!
//! It is ARP flux if one node has resolved the other's address to another of that node's interfaces
//! in the same subnet. It is unresolved if there is no route, nothing answers, or another host or
//! port does.

use weft_proto::v1::{Diagnosis, LinkLayer, NeighbourFacts, TcpOutcome};

use super::{
    End,
    rail::{Rail, answered},
};
use crate::{Conclusion, Id};

impl Rail<'_> {
    pub(super) fn arp_flux(&self) -> Option<Diagnosis> {
        let theirs = self
            .remote
            .facts
            .neighbours
            .iter()
            .filter(|entry| self.remote.interface.is_some_and(|it| it.name == entry.interface));
        let own = self.test.neighbour.iter().map(|entry| (self.local, entry, self.remote));
        let mut entries = own.chain(theirs.map(|entry| (self.remote, entry, self.local)));
        entries.find_map(|(asker, entry, end)| {
            let right = end.interface.filter(|_| end.is_rail() && is_wrong(entry, end))?;
            let mut others = end.facts.interfaces.iter();
            let other = others.find(|it| it.hardware_address == entry.hardware_address)?;
            let mut its_ends = End::of_interface(end.facts, other);
            let (shares_subnet, other) =
                (its_ends.any(|it| end.address.is_some_and(|ip| it.is_near(ip))), &other.name);
            let (node, name, address) = (end.node(), &right.name, &entry.address);
            let summary = format!(
                "On {node}, {other} answers ARP for {address}, which belongs to {name}. Packets \
                 for {name} arrive at the wrong port."
            );
            let id = if shares_subnet { Id::HostArpFlux } else { Id::AddressUnresolved };
            let flux = Conclusion::observed(id, end.subject(), summary)
                .because(asker.node(), format!("{address} resolves to {}", entry.hardware_address))
                .because(
                    node,
                    format!("that is {other}, and {name} is {}", right.hardware_address),
                );
            if !shares_subnet {
                return Some(flux.next(format!(
                    "Check whether the two ports' cables are swapped. If they share a switch, set \
                     `net.ipv4.conf.all.arp_ignore=1` on {node}."
                )));
            }
            Some(flux.next(format!(
                "On {node}, run `sysctl net.ipv4.conf.all.arp_ignore=1 \
                 net.ipv4.conf.all.arp_announce=2`, and then `ip neighbour flush all` on its \
                 peers. Or give each port its own subnet."
            )))
        })
    }

    pub(super) fn unresolved(&self) -> Option<Diagnosis> {
        let (node, test) = (self.local.node(), self.test);
        let needs_address = |end: &End<'_>| end.layer() != Some(LinkLayer::Infiniband);
        let address = test.remote.as_ref().map_or("", |end| &end.address);
        let check = "Compare `ip address` and `ip route` on both nodes.";
        let (summary, next) = if !test.route_problem.is_empty() {
            (format!("{node} has no route to {address}: {}.", test.route_problem), check)
        } else if let Some(end) = [self.local, self.remote]
            .into_iter()
            .find(|end| end.is_rail() && end.address.is_none() && needs_address(end))
        {
            (format!("{} on {} has no IP address.", end.rail(), end.node()), check)
        } else {
            // Another host that has the address would refuse TCP.
            let has_reached_weftd =
                test.tcp() == TcpOutcome::Connected || answered(test.udp.as_ref()) > 0;
            let entry = test.neighbour.as_ref().filter(|_| !has_reached_weftd)?;
            let NeighbourFacts { interface, address: hop, hardware_address } = entry;
            if hardware_address.is_empty() && !self.has_ip() {
                let router = if hop == address { "" } else { "the router " };
                (
                    format!("Nothing answers {node}'s ARP for {router}{hop} on {interface}."),
                    "Check the address, the VLAN of both ports, and any filter on ARP.",
                )
            } else if is_wrong(entry, self.remote) && !self.has_verbs() {
                (
                    format!(
                        "{node} resolves {hop} to {hardware_address}, which is not the peer's."
                    ),
                    "Look for a second host with that address, or a fixed entry in `ip neighbour`.",
                )
            } else {
                return None;
            }
        };
        let mut found = Conclusion::observed(Id::AddressUnresolved, self.subject(), summary);
        if let Some(interface) = self.remote.interface.filter(|_| self.remote.network().is_some()) {
            let fact = format!("{} has a link and the address {address}", interface.name);
            found = found.because(self.remote.node(), fact);
        }
        Some(found.next(next))
    }
}

/// Whether the entry resolves the end's address to something else than its interface.
fn is_wrong(entry: &NeighbourFacts, end: End<'_>) -> bool {
    entry.address.parse().ok() == end.address
        && !entry.hardware_address.is_empty()
        && end.interface.is_some_and(|it| it.hardware_address != entry.hardware_address)
}
