//! Reads the node's ports, and says of each how it can be used or why it cannot.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
    net::IpAddr,
    sync::Arc,
};

use nix::{ifaddrs::getifaddrs, libc};
use weft_rdma::{
    Error,
    verbs::{AsyncEvent, Device, GidEntry, LinkLayer, device_node, present_devices, present_ports},
};

use super::addressing::{Network, Reach, Source, choose_roce_gid};
use crate::{PortName, messaging::Config, sa::PKey};

pub(super) const NO_DATAGRAMS: &str = "the device has no UD queue pairs";

/// All that a rail is made from. When any of it changes, the rail is made again.
#[derive(Clone)]
pub(super) struct Site {
    pub(super) device: Arc<Device>,
    pub(super) source: Source,
    pub(super) mtu: u16,
    pub(super) reach: Reach,
}

impl PartialEq for Site {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.device, &other.device)
            && (self.source, self.mtu, self.reach) == (other.source, other.mtu, other.reach)
    }
}

pub(super) type Survey = BTreeMap<PortName, Result<Site, String>>;

pub(super) struct Surveyor {
    /// `None` is every port.
    wanted: Option<Vec<PortName>>,
    listen: IpAddr,
    traffic_class: u8,
    service_level: u8,
    present: BTreeSet<String>,
    devices: BTreeMap<String, Arc<Device>>,
    last: Survey,
}

impl Surveyor {
    pub(super) fn new(config: &Config) -> Self {
        let (wanted, listen) = (config.ports.clone(), config.listen.ip());
        let (traffic_class, service_level) = (config.traffic_class, config.service_level);
        let (present, devices, last) = Default::default();
        Self { wanted, listen, traffic_class, service_level, present, devices, last }
    }

    pub(super) fn devices(&self) -> impl Iterator<Item = &Device> {
        self.devices.values().map(|device| &**device)
    }

    /// Reads the devices' events, and their list. True if a survey may find something new.
    pub(super) fn notice_changes(&mut self) -> bool {
        let mut changed = false;
        if let Some(present) = present_devices().ok().filter(|present| *present != self.present) {
            (self.present, changed) = (present, true);
        }
        self.devices.retain(|name, device| {
            let mut works = self.present.contains(name);
            while works && let Some(event) = device.poll_event() {
                changed |= matches!(event, AsyncEvent::Fatal | AsyncEvent::Port(..));
                works = event != AsyncEvent::Fatal;
            }
            works
        });
        changed
    }

    /// `None` if it is the same as the last. It can block for a while.
    pub(super) fn survey(&mut self) -> Option<Survey> {
        let absent = |name: &PortName| (name.clone(), Err("this node has no such port".to_owned()));
        let mut survey: Survey = self.wanted.iter().flatten().map(absent).collect();
        let mut own = None;
        for name in self.present.clone() {
            if self.wanted.as_ref().is_some_and(|ports| ports.iter().all(|it| it.device != name)) {
                continue;
            }
            let device = self.open(&name);
            let numbers = match &device {
                Ok(device) => (1..=device.port_count()).collect(),
                Err(_) => present_ports(&name),
            };
            for port in numbers.into_iter().map(|number| PortName { device: name.clone(), number })
            {
                if self.wanted.is_none() || survey.contains_key(&port) {
                    let site = device.clone().and_then(|device| self.read(device, &port, &mut own));
                    survey.insert(port, site);
                }
            }
        }
        (survey != self.last).then(|| {
            self.last = survey.clone();
            survey
        })
    }

    fn open(&mut self, name: &str) -> Result<Arc<Device>, String> {
        if let Some(device) = self.devices.get(name) {
            return Ok(device.clone());
        }
        let device = Arc::new(Device::open_named(name).map_err(|error| why_unopened(name, error))?);
        self.devices.insert(name.to_owned(), device.clone());
        Ok(device)
    }

    fn read(
        &self,
        device: Arc<Device>,
        name: &PortName,
        own: &mut Option<Vec<IpAddr>>,
    ) -> Result<Site, String> {
        let unreadable = |error| format!("the port cannot be read: {error}");
        let port = device.port(name.number).map_err(unreadable)?;
        let link_layer = port.link_layer.ok_or("the port is neither InfiniBand nor Ethernet")?;
        if !port.active {
            return Err(match link_layer {
                LinkLayer::Ethernet => "the port is down".into(),
                LinkLayer::InfiniBand => {
                    "the port is down, or no subnet manager has set it up".into()
                }
            });
        }
        let table = device.gids(name.number).map_err(unreadable)?;
        let (network, (gid, reach)) = match link_layer {
            LinkLayer::Ethernet => {
                let own = own.get_or_insert_with(own_addresses);
                let choice = choose_roce_gid(&table, self.listen, own, self.current_gid(name));
                let lack = "the port has no RoCE v2 GID: its interface needs an IP address, and iWARP and RoCE v1 are not used";
                (Network::Roce { service_level: self.service_level }, choice.ok_or(lack)?)
            }
            LinkLayer::InfiniBand => {
                let first = device.first_pkey(&port).map_err(unreadable)?;
                let first = first.ok_or("the port is in no partition")?;
                let network = Network::InfiniBand {
                    pkey: PKey(first.key),
                    pkey_index: first.index,
                    lmc: port.lmc,
                    needs_global_route: port.needs_global_route,
                };
                // The first is the port's own, by which the SA engine asks. The others are aliases.
                (network, (*table.first().ok_or("the port has no GID")?, Reach::InfiniBand))
            }
        };
        let source = Source { port: name.number, gid, network, traffic_class: self.traffic_class };
        let mtu = u16::try_from(port.mtu).ok().filter(|&mtu| mtu > 0);
        Ok(Site { device, source, mtu: mtu.ok_or("the port has an unknown MTU")?, reach })
    }

    fn current_gid(&self, name: &PortName) -> Option<GidEntry> {
        Some(self.last.get(name)?.as_ref().ok()?.source.gid)
    }
}

/// libibverbs hides why it could not open a device's node, so this tries it too.
fn why_unopened(name: &str, error: Error) -> String {
    let refusal = device_node(name).and_then(|node| {
        let error = File::options().read(true).write(true).open(&node).err()?;
        Some(format!("this process needs to read and write {}: {error}", node.display()))
    });
    let cause = refusal.unwrap_or_else(|| match error.code() {
        Some(libc::ENODEV) => "libibverbs has no provider installed for it".into(),
        _ => error.to_string(),
    });
    format!("the device cannot be opened: {cause}")
}

fn own_addresses() -> Vec<IpAddr> {
    let addresses = getifaddrs().into_iter().flatten().filter_map(|interface| interface.address);
    addresses
        .filter_map(|address| match address.as_sockaddr_in() {
            Some(v4) => Some(v4.ip().into()),
            None => Some(address.as_sockaddr_in6()?.ip().into()),
        })
        .collect()
}
