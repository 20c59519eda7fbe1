//! Judges how the host answers ARP and routes, where a port's interface shares its subnet. It does no I/O.
//!
//! A RoCE port accepts only packets for its own addresses, so an answer from another interface cuts it off.

use weft_base::findings::Report;
use weft_host::ipv4::{Address, Sysctls};

weft_base::findings! {
    pub(super) enum AddressFinding {
        /// Another interface in a RoCE port's subnet answers ARP for the port's address, so peers send
        /// to the wrong one.
        ArpFlux = "host.arp_flux", Error, "set net.ipv4.conf.all.arp_ignore=1 and arp_announce=2, or give each interface its own subnet";
        /// A RoCE port shares its subnet and has no source route, so `rp_filter` or `arp_filter` drops
        /// the ARP requests for it.
        Filtered = "host.rp_filter", Error, "give it a source route with `ip rule add from ADDRESS table N`, or set rp_filter=2 and arp_filter=0";
        /// A RoCE port shares its subnet, and IP packets from its address leave by another interface.
        NoSourceRoute = "host.no_source_route", Warning, "add `ip rule add from ADDRESS table N`, and a route to the subnet by its interface in that table";
        /// IPoIB interfaces share a subnet, and are set up so that rdma_cm can reach the wrong port or none.
        IpoibSubnet = "ipoib.shared_subnet", Warning, "set net.ipv4.conf.all.arp_ignore=1, arp_announce=2 and rp_filter=2, or give each interface its own subnet";
    }
}

/// `roce` and `ipoib` are the interfaces of the active ports.
pub(super) fn check(report: &mut Report, all: &[Address], roce: &[&str], ipoib: &[&str]) {
    let is_in = |names: &[&str], address: &Address| names.contains(&address.interface.as_str());
    // An address with no subnet, such as a Kubernetes service's, is in no conflict.
    let linked = || {
        all.iter()
            .filter(|it| it.has_carrier && it.interface != "lo" && it.network.prefix_len() < 32)
    };
    for own in linked().filter(|it| is_in(roce, it) || is_in(ipoib, it)) {
        let is_roce = is_in(roce, own);
        let shares_subnet = |other: &&Address| {
            // ARP does not cross between Ethernet and IPoIB.
            own.shares_subnet(other) && is_in(ipoib, other) != is_roce
        };
        let others: Vec<_> = linked().filter(shares_subnet).collect();
        if others.is_empty() {
            continue;
        }
        let subject = format!("{} ({})", own.interface, own.network.addr());
        let Some(sysctls) = own.sysctls else {
            report.skip(subject, "it shares its subnet, and its ARP settings cannot be read");
            continue;
        };
        match fault(own, sysctls, &others) {
            Some((kind, message)) if is_roce => report.find(kind, subject, message),
            // On IPoIB, only the choice of port matters to RDMA.
            None | Some((AddressFinding::NoSourceRoute, _)) => {
                report.pass(subject, "it shares its subnet, and only it answers for its address");
            }
            Some((_, message)) => report.find(AddressFinding::IpoibSubnet, subject, message),
        }
    }
}

fn fault(own: &Address, sysctls: Sysctls, others: &[&Address]) -> Option<(AddressFinding, String)> {
    let elsewhere = own.leaves_by.as_deref().filter(|it| *it != own.interface);
    for other in others {
        let Some(how) = own.arp_flux(other) else { continue };
        let message = format!("{} is in the same subnet, and {how}", other.interface);
        return Some((AddressFinding::ArpFlux, message));
    }
    let route = format!("the route from this address goes by {}", elsewhere?);
    Some(match sysctls {
        Sysctls { rp_filter: 1, .. } => {
            (AddressFinding::Filtered, format!("{route}, so rp_filter=1 drops what arrives here"))
        }
        Sysctls { arp_filter: 1.., .. } => {
            (AddressFinding::Filtered, format!("{route}, so arp_filter=1 leaves ARP unanswered"))
        }
        _ => (AddressFinding::NoSourceRoute, route),
    })
}
