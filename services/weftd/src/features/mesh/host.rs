//! What the host says of the mesh's rails: which have no link, since when, and how it answers ARP.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    time::SystemTime,
};

use weft::messaging::{RailName, RailReport};
use weft_host::{
    interfaces, ipv4,
    netlink::route::link_states,
    sysfs::{LinkLayer, PortState, Sysfs},
};

/// When each rail that has worked ceased to. `None` while it works.
#[derive(Default)]
pub(super) struct ProblemTimes(BTreeMap<RailName, Option<SystemTime>>);

impl ProblemTimes {
    pub(super) fn update(&mut self, rails: &[RailReport], down: &BTreeSet<RailName>) {
        self.0.retain(|name, _| rails.iter().any(|rail| rail.name == *name));
        for rail in rails {
            if rail.problem.is_none() && !down.contains(&rail.name) {
                self.0.insert(rail.name.clone(), None);
            } else if let Some(time) = self.0.get_mut(&rail.name) {
                time.get_or_insert_with(SystemTime::now);
            }
        }
    }

    pub(super) fn of(&self, rail: &RailName) -> Option<SystemTime> {
        *self.0.get(rail)?
    }
}

/// Those of `rails` that have no link. `listen` is the address of the UDP socket. It can block.
pub(super) fn without_link(mut rails: BTreeSet<RailName>, listen: IpAddr) -> BTreeSet<RailName> {
    let links = link_states().unwrap_or_default();
    let is_down = |name: &str| links.iter().any(|link| link.name == name && !link.has_link);
    rails.retain(|rail| match rail {
        RailName::Verbs(port) => Sysfs::default().link(port.clone()).state == PortState::Down,
        RailName::Interface(name) => is_down(name),
        _ => {
            let is_used =
                |ip: IpAddr| ip == listen || (listen.is_unspecified() && !ip.is_loopback());
            let mut used = interfaces::addresses().filter(|(_, it)| is_used(it.addr())).peekable();
            used.peek().is_some() && used.all(|(name, _)| is_down(&name))
        }
    });
    rails
}

/// Those of `rails` for whose address another interface answers ARP. It can block.
pub(super) fn with_arp_flux(mut rails: BTreeSet<RailName>) -> BTreeSet<RailName> {
    let (sysfs, links) = (Sysfs::default(), link_states().unwrap_or_default());
    let linked: BTreeSet<_> = links.iter().filter(|it| it.has_link).map(|it| &it.name).collect();
    let mut all = ipv4::addresses(&sysfs);
    all.retain(|it| linked.contains(&it.interface) && it.network.prefix_len() < 32);
    let has_flux = |own: &&ipv4::Address| {
        all.iter().any(|it| own.shares_subnet(it) && own.arp_flux(it).is_some())
    };
    let affected: BTreeSet<_> = all.iter().filter(has_flux).map(|it| &it.interface).collect();
    rails.retain(|rail| match rail {
        _ if affected.is_empty() => false,
        RailName::Verbs(port) => {
            sysfs.link(port.clone()).layer == LinkLayer::Ethernet
                && sysfs.interfaces(port).iter().flatten().any(|name| affected.contains(name))
        }
        RailName::Interface(name) => affected.contains(name),
        _ => false,
    });
    rails
}
