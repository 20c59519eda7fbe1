//! Scans the node's RDMA ports, and finds how each can be used or why it cannot.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
    net::IpAddr,
    sync::Arc,
};

use nix::{ifaddrs::getifaddrs, libc};
use weft_host::{filter, sysfs::Sysfs};
use weft_rdma::{
    Error,
    verbs::{AsyncEvent, Device, GidEntry, LinkLayer},
};

use super::{
    addressing::{Network, Reach, Source, choose_roce_gid},
    partitions::Partitions,
};
use crate::{PortName, messaging::Config};

pub(super) const NO_DATAGRAMS: &str = "the device has no UD queue pairs";
const UNOPENED: &str = "the device cannot be opened";
const OTHER_LINK_LAYER: &str = "the port is neither InfiniBand nor Ethernet";

/// Whether a port with this problem is of no use to this process, whatever the state of its link.
pub(super) fn is_unsupported(problem: &str) -> bool {
    [NO_DATAGRAMS, UNOPENED, OTHER_LINK_LAYER].iter().any(|start| problem.starts_with(start))
}

/// The port attributes that a rail is opened with. When any of them changes, the rail is opened
/// again.
#[derive(Clone)]
pub(super) struct PortInfo {
    pub(super) device: Arc<Device>,
    pub(super) source: Source,
    /// The traffic class of probes. `source` has that of messages.
    pub(super) probe_class: u8,
    pub(super) mtu: u16,
    pub(super) reach: Reach,
}

impl PartialEq for PortInfo {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.device, &other.device)
            && (self.source, self.mtu, self.reach) == (other.source, other.mtu, other.reach)
            && self.probe_class == other.probe_class
    }
}

pub(super) type PortScan = BTreeMap<PortName, Result<PortInfo, String>>;

pub(super) struct PortScanner {
    /// `None` is every port.
    wanted: Option<Vec<PortName>>,
    listen: IpAddr,
    traffic_class: u8,
    probe_class: Option<u8>,
    service_level: u8,
    partitions: Partitions,
    present: BTreeSet<String>,
    devices: BTreeMap<String, Arc<Device>>,
    last: PortScan,
}

impl PortScanner {
    pub(super) fn new(config: &Config) -> Self {
        let (wanted, listen) = (config.ports.clone(), config.listen.ip());
        let (traffic_class, service_level) = (config.traffic_class, config.service_level);
        let (present, devices, last) = Default::default();
        let partitions = Partitions::new(config.pkey);
        Self {
            wanted,
            listen,
            traffic_class,
            probe_class: config.probe_traffic_class,
            service_level,
            partitions,
            present,
            devices,
            last,
        }
    }

    pub(super) fn devices(&self) -> impl Iterator<Item = &Device> {
        self.devices.values().map(|device| &**device)
    }

    /// Reads the list of devices and their events. True if a scan may find something new.
    pub(super) fn notice_changes(&mut self) -> bool {
        let mut changed = false;
        if let Some(present) =
            filter::allowed_devices().ok().filter(|present| *present != self.present)
        {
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
        if changed {
            self.partitions.forget();
        }
        changed
    }

    /// Returns `None` if nothing has changed since the last scan. It can block for a while.
    pub(super) fn scan(&mut self) -> Option<PortScan> {
        let filter = filter::current();
        let absent = |name: &PortName| match !filter.allows_port(name) {
            true => {
                (name.clone(), Err("the port is ignored, or leads to no other node".to_owned()))
            }
            false => (name.clone(), Err("this node has no such port".to_owned())),
        };
        let mut scan: PortScan = self.wanted.iter().flatten().map(absent).collect();
        let mut own = None;
        for name in self.present.clone() {
            if self.wanted.as_ref().is_some_and(|ports| ports.iter().all(|it| it.device != name)) {
                continue;
            }
            let is_new = self.wanted.is_none() && !self.devices.contains_key(&name);
            if !filter.allows(&name) || is_new && filter.is_idle(&name) {
                continue;
            }
            let device = self.open(&name);
            let numbers: BTreeSet<_> = match &device {
                Ok(device) => (1..=device.port_count()).collect(),
                // Every device has the first.
                Err(_) => Sysfs::default()
                    .port_names(&name)
                    .iter()
                    .map(|it| it.number)
                    .chain([1])
                    .collect(),
            };
            for port in numbers.into_iter().map(|number| PortName { device: name.clone(), number })
            {
                if filter.allows_port(&port) && (self.wanted.is_none() || scan.contains_key(&port))
                {
                    let info = device.clone().and_then(|device| self.read(device, &port, &mut own));
                    scan.insert(port, info);
                }
            }
        }
        (scan != self.last).then(|| {
            self.last = scan.clone();
            scan
        })
    }

    fn open(&mut self, name: &str) -> Result<Arc<Device>, String> {
        if let Some(device) = self.devices.get(name) {
            return Ok(device.clone());
        }
        let device = Device::open_named(name).map_err(|error| why_unopened(name, error))?;
        let device = Arc::new(device.with_disposal_thread());
        self.devices.insert(name.to_owned(), device.clone());
        Ok(device)
    }

    fn read(
        &mut self,
        device: Arc<Device>,
        name: &PortName,
        own: &mut Option<Vec<IpAddr>>,
    ) -> Result<PortInfo, String> {
        let unreadable = |error| format!("the port cannot be read: {error}");
        let port = device.port(name.number).map_err(unreadable)?;
        let link_layer = port.link_layer.ok_or(OTHER_LINK_LAYER)?;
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
                let (pkey_index, pkey) = self.partitions.choose(name, device.pkeys(&port))?;
                let network = Network::InfiniBand {
                    pkey,
                    pkey_index,
                    lmc: port.lmc,
                    needs_global_route: port.needs_global_route,
                };
                // The first GID is the port's own, which the SA engine uses. The others are
                // aliases.
                (network, (*table.first().ok_or("the port has no GID")?, Reach::InfiniBand))
            }
        };
        let source = Source { port: name.number, gid, network, traffic_class: self.traffic_class };
        let mtu = u16::try_from(port.mtu).ok().filter(|&mtu| mtu > 0);
        let probe_class = self.probe_class.or_else(|| Sysfs::default().default_traffic_class(name));
        let probe_class = probe_class.unwrap_or(self.traffic_class);
        let mtu = mtu.ok_or("the port has an unknown MTU")?;
        Ok(PortInfo { device, source, probe_class, mtu, reach })
    }

    fn current_gid(&self, name: &PortName) -> Option<GidEntry> {
        Some(self.last.get(name)?.as_ref().ok()?.source.gid)
    }
}

/// libibverbs hides why it could not open a device's node, so this tries it too.
fn why_unopened(name: &str, error: Error) -> String {
    let refusal = Sysfs::default().verbs_node(name).and_then(|node| {
        let error = File::options().read(true).write(true).open(&node).err()?;
        Some(format!("this process needs to read and write {}: {error}", node.display()))
    });
    let cause = refusal.unwrap_or_else(|| match error.code() {
        Some(libc::ENODEV) => "libibverbs has no provider installed for it".into(),
        _ => error.to_string(),
    });
    format!("{UNOPENED}: {cause}")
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
