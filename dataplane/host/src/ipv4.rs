//! How the kernel answers ARP and routes for each IPv4 address, in this network namespace.

use std::{fs, net::IpAddr};

use ipnet::IpNet;
use nix::net::if_::if_indextoname;

use crate::{
    interfaces,
    netlink::route::route,
    sysfs::{Sysfs, text},
};

/// One address of one interface.
#[derive(Clone, Debug)]
pub struct Address {
    pub interface: String,
    pub network: IpNet,
    pub has_carrier: bool,
    /// Its master. Of interfaces that have addresses, only those in a VRF have one.
    pub vrf: Option<String>,
    /// The interface by which a packet from this address leaves for its own subnet.
    pub leaves_by: Option<String>,
    /// `None` if `/proc/sys` cannot be read.
    pub sysctls: Option<Sysctls>,
}

/// The values in force. For each, the kernel takes the greater of the interface's and that of `all`.
#[derive(Clone, Copy, Debug)]
pub struct Sysctls {
    pub arp_ignore: u8,
    pub arp_announce: u8,
    pub arp_filter: u8,
    pub rp_filter: u8,
}

impl Address {
    /// Whether `other` is on another interface in the same subnet. A wider subnet, such as Docker's,
    /// only overlaps by accident, and ARP does not cross between VRFs.
    pub fn shares_subnet(&self, other: &Self) -> bool {
        let is_same_subnet = self.network.trunc() == other.network.trunc();
        other.interface != self.interface && is_same_subnet && other.vrf == self.vrf
    }

    /// How the interface of `other`, which shares the subnet, draws this address's packets to itself.
    pub fn arp_flux(&self, other: &Self) -> Option<String> {
        let Sysctls { arp_ignore, arp_announce, arp_filter, .. } = other.sysctls?;
        let carries_own = self.leaves_by.as_ref() == Some(&other.interface);
        if !matches!(arp_ignore, 1 | 2 | 8) && (arp_filter == 0 || carries_own) {
            Some(format!("answers ARP for this address (arp_ignore={arp_ignore})"))
        } else if carries_own && arp_announce != 2 {
            Some(format!("sends ARP requests from this address (arp_announce={arp_announce})"))
        } else {
            None
        }
    }
}

/// Every address but the loopback and link-local ones.
pub fn addresses(Sysfs(root): &Sysfs) -> Vec<Address> {
    let is_routed = |ip| matches!(ip, IpAddr::V4(ip) if !ip.is_loopback() && !ip.is_link_local());
    let all: Vec<_> = interfaces::addresses().filter(|(_, it)| is_routed(it.addr())).collect();
    let read = |(label, network): &(String, IpNet)| {
        // An alias such as `eth0:1` is only a label on an address of `eth0`.
        let interface = label.split(':').next()?.to_owned();
        let folder = root.join("class/net").join(&interface);
        let neighbour = network.hosts().find(|host| all.iter().all(|it| it.1.addr() != *host));
        let route = neighbour.and_then(|to| route(to, Some(network.addr())).ok());
        let leaves_by = route.and_then(|it| if_indextoname(it.interface).ok()?.into_string().ok());
        Some(Address {
            sysctls: sysctls(&interface),
            interface,
            network: *network,
            leaves_by,
            has_carrier: text(&folder.join("carrier")).as_deref() == Some("1"),
            vrf: fs::read_link(folder.join("master"))
                .ok()
                .and_then(|it| Some(it.file_name()?.display().to_string())),
        })
    };
    all.iter().filter_map(read).collect()
}

fn sysctls(interface: &str) -> Option<Sysctls> {
    let one = |interface: &str, name: &str| {
        let file = format!("/proc/sys/net/ipv4/conf/{interface}/{name}");
        fs::read_to_string(file).ok()?.trim().parse::<u8>().ok()
    };
    let value = |name| Some(one("all", name)?.max(one(interface, name)?));
    Some(Sysctls {
        arp_ignore: value("arp_ignore")?,
        arp_announce: value("arp_announce")?,
        arp_filter: value("arp_filter")?,
        rp_filter: value("rp_filter")?,
    })
}
