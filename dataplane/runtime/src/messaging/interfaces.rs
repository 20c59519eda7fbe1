//! A UDP socket on each of some network interfaces, so that the mesh can tell them apart.

use std::{
    net::{IpAddr, SocketAddr},
    time::Instant,
};

use mio::Registry;
use weft_protocol::ud::{Engine, MAX_RAILS, Rail, RailId, RailName};

use super::udp::{CALLS, UdpRail};

/// Interfaces take rail ids from the highest down, and RDMA ports from the lowest up.
pub(super) const MAX_INTERFACES: usize = 8;

struct Interface {
    name: String,
    id: RailId,
    ip: Option<IpAddr>,
    rail: Result<UdpRail, String>,
}

pub(super) struct Interfaces(Vec<Interface>);

impl Interfaces {
    pub(super) fn new(names: &[String]) -> Self {
        let interface = |(id, name): (u8, &String)| Interface {
            name: name.clone(),
            id: RailId(id),
            ip: None,
            rail: Err(String::new()),
        };
        Self((0..MAX_RAILS as u8).rev().zip(names).map(interface).collect())
    }

    /// Binds the interfaces that are new, or whose address of `listen`'s IP version has changed.
    pub(super) fn refresh(&mut self, registry: &Registry, listen: SocketAddr) {
        for interface in &mut self.0 {
            let ip = address_of(&interface.name, listen.is_ipv4(), interface.ip);
            if let Some(rail) = interface.rail.as_mut().ok().filter(|_| ip == interface.ip) {
                rail.follow_mtu();
                continue;
            }
            let device = Some((interface.id, interface.name.as_str()));
            let bind = |ip, port| UdpRail::open(registry, SocketAddr::new(ip, port), device, None);
            // A wildcard address has the peer port on every interface already.
            let bound = ip.map(|ip| bind(ip, listen.port()).or_else(|_| bind(ip, 0)));
            interface.ip = ip;
            interface.rail = match bound {
                Some(bound) => bound.map_err(|error| format!("it cannot be bound: {error}")),
                None if listen.is_ipv4() => Err("it is missing, or has no IPv4 address".into()),
                None => Err("it is missing, or has no global IPv6 address".into()),
            };
        }
    }

    pub(super) fn rails(&self) -> impl Iterator<Item = Rail> {
        self.0.iter().flat_map(|interface| &interface.rail).map(UdpRail::rail)
    }

    pub(super) fn problems(&self) -> impl Iterator<Item = (RailName, String)> {
        self.0.iter().filter_map(|Interface { name, rail, .. }| {
            Some((RailName::Interface(name.clone()), rail.as_ref().err()?.clone()))
        })
    }

    pub(super) fn set_probe_class(&mut self, class: u8) {
        self.open().for_each(|rail| rail.probe_class = class);
    }

    pub(super) fn handle_ready(&mut self, token: u64) {
        self.open().for_each(|rail| rail.handle_ready(token));
    }

    pub(super) fn prepare_to_sleep(&mut self, engine: &Engine) -> bool {
        self.open().all(|rail| rail.prepare_to_sleep(engine))
    }

    pub(super) fn receive(&mut self, now: Instant, engine: &mut Engine) -> bool {
        self.open().fold(false, |any, rail| rail.receive(now, engine, false) | any)
    }

    /// The rails take turns, so that a peer gets all of its probes together, and wakes once for them.
    pub(super) fn transmit(
        &mut self,
        now: Instant,
        registry: &Registry,
        engine: &mut Engine,
    ) -> bool {
        let mut one_each =
            || self.open().fold(false, |any, rail| rail.transmit(now, registry, engine, 1) | any);
        (0..CALLS).take_while(|_| one_each()).count() > 0
    }

    fn open(&mut self) -> impl Iterator<Item = &mut UdpRail> {
        self.0.iter_mut().flat_map(|interface| &mut interface.rail)
    }
}

/// It keeps `current`, so that an added address changes nothing. One without a subnet, such as a
/// service's, is a last resort.
fn address_of(interface: &str, is_ipv4: bool, current: Option<IpAddr>) -> Option<IpAddr> {
    let own = weft_host::interfaces::addresses().filter(|(name, _)| name == interface);
    let usable = own.map(|(_, it)| it).filter(|it| match it.addr() {
        IpAddr::V4(_) => is_ipv4,
        IpAddr::V6(ip) => !is_ipv4 && !ip.is_unicast_link_local(),
    });
    let best = usable.min_by_key(|it| {
        let is_link_local = matches!(it.addr(), IpAddr::V4(ip) if ip.is_link_local());
        (is_link_local, Some(it.addr()) != current, it.prefix_len() == it.max_prefix_len())
    });
    best.map(|it| it.addr())
}
