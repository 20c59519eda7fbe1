//! What the host says of the mesh's rails: which have no link or address, since when, and how it answers ARP.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    time::{Instant, SystemTime},
};

use weft::messaging::{MeshReport, RailName, RailReport};
use weft_diagnosis::own::Outage;
use weft_host::{
    interfaces, ipv4,
    netlink::{self, interfaces::Interface},
    sysfs::{LinkLayer, PortState, Sysfs},
};

pub(super) type Outages = BTreeMap<RailName, Outage>;

/// When each rail that has worked ceased to. `None` while it works.
#[derive(Default)]
pub(super) struct ProblemTimes(BTreeMap<RailName, Option<SystemTime>>);

impl ProblemTimes {
    pub(super) fn update(&mut self, rails: &[RailReport], down: &Outages) {
        self.0.retain(|name, _| rails.iter().any(|rail| rail.name == *name));
        for rail in rails {
            if rail.problem.is_none() && !down.contains_key(&rail.name) {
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

/// When each rail last had each address. Its interface's other addresses do not affect its probes.
#[derive(Default)]
pub(super) struct Addresses(BTreeMap<(RailName, IpAddr), Instant>);

impl Addresses {
    pub(super) fn update(&mut self, report: &MeshReport) {
        // The loss of an address comes after it was last seen, so it is kept beyond the window.
        self.0.retain(|_, seen| report.time - *seen < 2 * report.window);
        let current = report.rails.iter().filter_map(|it| Some((it.name.clone(), it.address?)));
        self.0.extend(current.map(|key| (key, report.time)));
    }

    pub(super) fn last_loss(
        &self,
        rail: &RailName,
        losses: &BTreeMap<IpAddr, SystemTime>,
    ) -> Option<SystemTime> {
        let own = self.0.keys().filter(|(name, _)| name == rail);
        own.filter_map(|(_, address)| losses.get(address)).max().copied()
    }
}

/// `listen` is the address of the UDP socket. It can block.
pub(super) fn outages(rails: &[RailReport], listen: IpAddr) -> Outages {
    let Ok(links) = netlink::interfaces::all() else { return Outages::new() };
    let has_link = |name: &str| links.iter().find(|link| link.name == name).map(|it| it.has_link);
    let is_usable = |ip: IpAddr| match ip {
        IpAddr::V4(_) => listen.is_ipv4(),
        IpAddr::V6(ip) => listen.is_ipv6() && !ip.is_unicast_link_local(),
    };
    let addresses: Vec<_> = interfaces::addresses().map(|(name, it)| (name, it.addr())).collect();
    let outage = |rail: &RailReport| {
        let (is_down, lacks_address) = match &rail.name {
            RailName::Verbs(port) => {
                let link = Sysfs::default().link(port.clone());
                let is_roce = (link.state, link.layer) == (PortState::Active, LinkLayer::Ethernet);
                let lacks_gid = || !Sysfs::default().gids(port).iter().any(|gid| gid.is_roce_v2);
                let is_closed = rail.problem.is_some() && is_roce;
                (link.state == PortState::Down, rail.has_lost_address || (is_closed && lacks_gid()))
            }
            RailName::Interface(name) => {
                (!has_link(name)?, !addresses.iter().any(|(own, ip)| own == name && is_usable(*ip)))
            }
            _ if listen.is_loopback() => return None,
            _ => {
                let is_used = |ip: IpAddr| {
                    ip == listen || (listen.is_unspecified() && is_usable(ip) && !ip.is_loopback())
                };
                let used: Vec<_> = addresses.iter().filter(|(_, ip)| is_used(*ip)).collect();
                let is_down = used.iter().all(|(name, _)| has_link(name) == Some(false));
                (is_down && !used.is_empty(), used.is_empty() && !listen.is_unspecified())
            }
        };
        is_down.then_some(Outage::NoLink).or(lacks_address.then_some(Outage::NoAddress))
    };
    rails.iter().filter_map(|rail| Some((rail.name.clone(), outage(rail)?))).collect()
}

/// Those of `rails` for whose address another interface answers ARP. It can block.
pub(super) fn with_arp_flux(
    mut rails: BTreeSet<RailName>,
    links: &[Interface],
) -> BTreeSet<RailName> {
    let sysfs = Sysfs::default();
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
