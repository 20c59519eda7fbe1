//! One end of a rail, with what its node said of it.

use std::{
    net::IpAddr,
    ops::RangeInclusive,
    sync::LazyLock,
    time::{Duration, SystemTime},
};

use ipnet::IpNet;
use weft_client::{
    text::brief,
    time::{own_duration, own_time},
};
use weft_proto::v1::{
    Diagnosis, InterfaceFacts, LinkLayer, NetworkFacts, Outage, PortFacts, RailEnd, Subject,
};

use crate::{Conclusion, Id, subject};

/// Stands for a node that could not be asked.
static NOTHING: LazyLock<NetworkFacts> = LazyLock::new(NetworkFacts::default);

#[derive(Clone, Copy)]
pub(crate) struct End<'a> {
    pub(super) facts: &'a NetworkFacts,
    pub(super) port: Option<&'a PortFacts>,
    pub(super) interface: Option<&'a InterfaceFacts>,
    pub(super) address: Option<IpAddr>,
}

impl<'a> End<'a> {
    pub(super) fn new(facts: Option<&'a NetworkFacts>, end: Option<&RailEnd>) -> Self {
        let facts = facts.unwrap_or(&NOTHING);
        let (port, interface) = end.map_or(("", ""), |end| (&end.port, &end.interface));
        Self {
            facts,
            port: facts.ports.iter().find(|it| it.name == port),
            interface: facts.interfaces.iter().find(|it| it.name == interface),
            address: end.and_then(|end| end.address.parse().ok()),
        }
    }

    /// The end that has an address or a GID, or had that address until lately.
    pub(crate) fn at(facts: &'a NetworkFacts, ip: IpAddr) -> Option<Self> {
        let has = |interface: &&InterfaceFacts| networks(interface).any(|it| it.addr() == ip);
        let had = |interface: &&InterfaceFacts| {
            facts.outages.iter().any(|it| it.interface == interface.name && lost(it) == Some(ip))
        };
        let all = || facts.interfaces.iter();
        if let Some(interface) = all().find(has).or_else(|| all().find(had)) {
            return Some(Self::on(facts, interface, Some(ip)));
        }
        let is_gid = |gid: &String| gid.parse().is_ok_and(|it: IpAddr| it.to_canonical() == ip);
        let port = facts.ports.iter().find(|port| port.gids.iter().any(is_gid))?;
        Self::of_port(facts, port).next()
    }

    pub(super) fn on(
        facts: &'a NetworkFacts,
        interface: &'a InterfaceFacts,
        address: Option<IpAddr>,
    ) -> Self {
        let port = facts.ports.iter().find(|port| port.interfaces.contains(&interface.name));
        Self { facts, port, interface: Some(interface), address }
    }

    /// One for each of an interface's addresses, and then for each that it has lost.
    pub(super) fn of_interface(
        facts: &'a NetworkFacts,
        interface: &'a InterfaceFacts,
    ) -> impl Iterator<Item = Self> {
        let outages = facts.outages.iter().filter(|it| it.interface == interface.name);
        let gone = outages.filter(|it| it.duration.is_none()).filter_map(lost);
        let addresses = networks(interface).map(|it| it.addr()).chain(gone);
        addresses.map(move |address| Self::on(facts, interface, Some(address)))
    }

    /// One for each of the port's addresses, and a last one without any.
    pub(super) fn of_port(
        facts: &'a NetworkFacts,
        port: &'a PortFacts,
    ) -> impl Iterator<Item = Self> {
        let own = || facts.interfaces.iter().filter(|it| port.interfaces.contains(&it.name));
        let interface = own().next().filter(|_| port.link_layer() == LinkLayer::Ethernet);
        let bare = Self { facts, port: Some(port), interface, address: None };
        let addressed = own().flat_map(move |interface| Self::of_interface(facts, interface));
        addressed.map(move |end| Self { port: Some(port), ..end }).chain([bare])
    }

    pub(super) fn to_proto(self) -> RailEnd {
        RailEnd {
            port: self.port.map(|it| it.name.clone()).unwrap_or_default(),
            interface: self.interface.map(|it| it.name.clone()).unwrap_or_default(),
            address: self.address.map(|it| it.to_string()).unwrap_or_default(),
        }
    }

    pub(super) fn node(self) -> &'a str {
        &self.facts.node
    }

    /// The name by which commands take it.
    pub(super) fn rail(self) -> &'a str {
        self.port.map(|it| &*it.name).or(self.interface.map(|it| &*it.name)).unwrap_or_default()
    }

    /// Whether jobs use it, as opposed to an interface that only leads to the peer's weftd.
    pub(super) fn is_rail(self) -> bool {
        self.port.is_some() || self.interface.is_some_and(|it| it.probed)
    }

    pub(super) fn layer(self) -> Option<LinkLayer> {
        self.port.map(PortFacts::link_layer)
    }

    pub(super) fn subject(self) -> Subject {
        subject::port(self.node(), self.rail())
    }

    /// Its subnet, unless it has lost its address.
    pub(super) fn network(self) -> Option<IpNet> {
        networks(self.interface?).find(|it| Some(it.addr()) == self.address)
    }

    /// Whether `ip` is in its subnet, or in the one that it had.
    pub(super) fn is_near(self, ip: IpAddr) -> bool {
        let had = || {
            let mut outages = self.facts.outages.iter();
            outages.find(|it| lost(it) == self.address)?.address.parse().ok()
        };
        self.network().or_else(had).is_some_and(|network| network.contains(&ip))
    }

    pub(super) fn has_link(self) -> bool {
        // An IPoIB interface also loses its carrier with the subnet manager.
        match (self.port, self.interface) {
            (Some(port), _) if port.link_layer() == LinkLayer::Infiniband => port.has_link,
            (port, interface) => {
                port.is_none_or(|it| it.has_link) && interface.is_none_or(|it| it.has_link)
            }
        }
    }

    pub(super) fn is_missing(self) -> bool {
        self.port.is_some_and(|it| it.missing) || self.interface.is_some_and(|it| it.missing)
    }

    pub(crate) fn is_disabled(self) -> bool {
        self.interface.is_some_and(|it| !it.enabled)
    }

    /// Whether it is meant to work, as opposed to a port that has never had a cable.
    pub(super) fn is_in_use(self) -> bool {
        self.port.is_none_or(|it| it.has_worked || it.active) || self.outages().next().is_some()
    }

    /// The latest first.
    fn outages(self) -> impl Iterator<Item = &'a Outage> {
        self.facts.outages.iter().rev().filter(move |outage| {
            self.interface.is_some_and(|it| it.name == outage.interface)
                && (outage.address.is_empty() || lost(outage) == self.address)
        })
    }

    /// The loss of its link at some time in `period`, or else of its address. The period is by the
    /// testing node's clock.
    pub(crate) fn outage_in(self, period: &RangeInclusive<SystemTime>) -> Option<Diagnosis> {
        let seen = own_time(self.facts.time)?;
        let overlaps = |outage: &&Outage| {
            let Some(start) = seen.checked_sub(own_duration(outage.age)) else { return false };
            let end = outage.duration.and_then(|it| start.checked_add(own_duration(Some(it))));
            start <= *period.end() && end.is_none_or(|end| end >= *period.start())
        };
        // Disabling an interface removes its IPv6 addresses too.
        let outage = self.outages().filter(overlaps).min_by_key(|it| !it.address.is_empty())?;
        Some(match lost(outage) {
            None => self.link_down(Some(outage)),
            Some(address) => self.address_changed(address, outage),
        })
    }

    /// Why it cannot work now.
    pub(super) fn present_outage(self) -> Option<Diagnosis> {
        let lasting = || self.outages().filter(|outage| outage.duration.is_none());
        if self.is_missing() {
            return Some(self.missing());
        } else if !self.has_link() {
            return Some(self.link_down(lasting().find(|outage| outage.address.is_empty())));
        }
        lasting().find_map(|outage| Some(self.address_changed(lost(outage)?, outage)))
    }

    fn missing(self) -> Diagnosis {
        let (node, rail) = (self.node(), self.rail());
        let (id, fact, next) = match self.port {
            Some(_) => (Id::DeviceRemoved, "has worked before", "`lspci` and in `dmesg`"),
            None => (Id::DeviceMissing, "is in `mesh.interfaces`", "`ip link`"),
        };
        Conclusion::observed(id, self.subject(), format!("{node} has no {rail}."))
            .because(node, format!("{rail} {fact}"))
            .next(format!("Look for it on {node} with {next}."))
    }

    fn link_down(self, outage: Option<&Outage>) -> Diagnosis {
        let (node, rail) = (self.node(), self.rail());
        let interface = self.interface.map_or(rail, |it| &it.name);
        let (summary, next) = match outage.and_then(|it| it.duration) {
            Some(duration) => (
                format!("{rail} on {node} had no link for {}.", lasted(duration)),
                format!("It is back. `weftctl doctor` on {node} shows whether it flaps."),
            ),
            None if self.is_disabled() => (
                format!("{rail} on {node} has no link, since {interface} is disabled."),
                format!("Enable it there with `ip link set {interface} up`."),
            ),
            None => (
                format!("{rail} on {node} has no link."),
                "Check its cable, its transceiver and its switch port.".into(),
            ),
        };
        let fact = if outage.is_some() { "lost its link" } else { "has no link" };
        Conclusion::observed(Id::LinkDown, self.subject(), summary)
            .because_at(node, outage.and_then(|it| it.start_time), format!("{interface} {fact}"))
            .next(next)
    }

    fn address_changed(self, address: IpAddr, outage: &Outage) -> Diagnosis {
        let (node, interface) = (self.node(), &outage.interface);
        let summary = match outage.duration {
            Some(time) => format!("{node} lacked its address {address} for {}.", lasted(time)),
            None => format!("{node} no longer has the address {address}."),
        };
        let present = self.interface.map(|it| it.addresses.join(", ")).unwrap_or_default();
        let present = if present.is_empty() { "no address" } else { &present };
        Conclusion::observed(Id::AddressChanged, self.subject(), summary)
            .because_at(node, outage.start_time, format!("{address} was removed from {interface}"))
            .because(node, format!("{interface} now has {present}"))
            .next(format!(
                "Find what changes addresses on {node}, such as DHCP or a network manager. A queue \
                 pair keeps its GID, so jobs must connect again."
            ))
    }
}

fn lasted(duration: pbjson_types::Duration) -> String {
    brief(own_duration(Some(duration)).max(Duration::from_millis(1)))
}

fn networks(interface: &InterfaceFacts) -> impl Iterator<Item = IpNet> {
    interface.addresses.iter().filter_map(|text| text.parse().ok())
}

fn lost(outage: &Outage) -> Option<IpAddr> {
    outage.address.parse().ok().map(|network: IpNet| network.addr())
}
