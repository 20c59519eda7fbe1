//! The kernel's files for RDMA devices, as `Documentation/ABI/stable/sysfs-class-infiniband` has them.
//!
//! Any read can wait for an adapter's firmware. One that fails leaves only its own value out.

use std::{
    fs::{self, File},
    io::{self, ErrorKind},
    net::{IpAddr, Ipv6Addr},
    path::{Path, PathBuf},
};

use nix::{
    fcntl::{OFlag, open},
    sys::stat::Mode,
};
use weft_protocol::PortName;

pub use crate::counters::{Counters, InterfaceCounters};

/// Where sysfs is mounted.
#[derive(Clone)]
pub struct Sysfs(pub PathBuf);

impl Default for Sysfs {
    fn default() -> Self {
        Self("/sys".into())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkLayer {
    InfiniBand,
    Ethernet,
    Other,
}

/// A port's logical state, with InfiniBand's numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PortState {
    Unknown = 0,
    Down = 1,
    Initializing = 2,
    Armed = 3,
    Active = 4,
}

/// What a port's own files say.
#[derive(Clone, Debug, PartialEq)]
pub struct Link {
    pub name: PortName,
    pub layer: LinkLayer,
    pub state: PortState,
    /// The kernel's word, such as `LinkUp` or `Polling`.
    pub physical_state: Option<String>,
    /// A RoCE port that is down reports a rate too, and a bond reports that of one member.
    pub rate_mbps: Option<u32>,
    /// The link's width, on InfiniBand. A RoCE driver makes one up.
    pub lanes: Option<u8>,
    /// The speed of each lane, such as `NDR`, on InfiniBand.
    pub speed: Option<String>,
    pub lid: Option<u16>,
    pub sm_lid: Option<u16>,
}

/// An entry of a port's GID table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GidEntry {
    pub index: u32,
    pub address: Ipv6Addr,
    pub is_roce_v2: bool,
    /// The network interface that has the address, on RoCE.
    pub interface: Option<String>,
}

impl GidEntry {
    pub fn is_link_local(&self) -> bool {
        match self.address.to_canonical() {
            IpAddr::V4(address) => address.is_link_local(),
            IpAddr::V6(address) => address.is_unicast_link_local(),
        }
    }
}

/// A port at one moment.
pub struct Reading {
    pub link: Link,
    pub counters: Counters,
}

impl Sysfs {
    /// A kernel without RDMA has none.
    pub fn devices(&self) -> io::Result<Vec<String>> {
        match names_in(&self.0.join("class/infiniband")) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
            listed => listed,
        }
    }

    pub fn links(&self, device: &str) -> Vec<Link> {
        self.port_names(device).into_iter().map(|name| self.link(name)).collect()
    }

    pub fn port_names(&self, device: &str) -> Vec<PortName> {
        let numbers = names_in(&self.device(device).join("ports")).unwrap_or_default();
        let numbers = numbers.iter().filter_map(|number| number.parse().ok());
        numbers.map(|number| PortName { device: device.into(), number }).collect()
    }

    /// Without the table's holes, which read as zeros or fail to read.
    pub fn gids(&self, port: &PortName) -> Vec<GidEntry> {
        let folder = self.port(port);
        let read = |index: String| {
            let address = text(&folder.join("gids").join(&index))?.parse().ok();
            let address = address.filter(|address| *address != Ipv6Addr::UNSPECIFIED)?;
            let is_roce_v2 = text(&folder.join("gid_attrs/types").join(&index))? == "RoCE v2";
            let interface = text(&folder.join("gid_attrs/ndevs").join(&index));
            Some(GidEntry { index: index.parse().ok()?, address, is_roce_v2, interface })
        };
        let indexes = names_in(&folder.join("gids")).unwrap_or_default();
        let mut table: Vec<_> = indexes.into_iter().filter_map(read).collect();
        table.sort_by_key(|entry| entry.index);
        table
    }

    /// The port's network interfaces, or `None` if there is no such port. RoCE names one beside each
    /// GID, and InfiniBand has IPoIB interfaces on the same device.
    pub fn interfaces(&self, port: &PortName) -> Option<Vec<String>> {
        // A caller may have written the device's name, so it is looked for before it is joined.
        self.devices().ok()?.contains(&port.device).then_some(())?;
        let gids = Some(self.port(port)).filter(|it| it.is_dir())?.join("gid_attrs/ndevs");
        let roce = names_in(&gids).unwrap_or_default().into_iter();
        let roce = roce.filter_map(|index| text(&gids.join(index)));
        let (net, index) =
            (self.device(&port.device).join("device/net"), port.number.saturating_sub(1));
        let is_on_port =
            |name: &String| text(&net.join(name).join("dev_port")) == Some(index.to_string());
        Some(
            roce.chain(names_in(&net).unwrap_or_default().into_iter().filter(is_on_port)).collect(),
        )
    }

    pub fn interface_mtu(&self, interface: &str) -> Option<u32> {
        text(&self.0.join("class/net").join(interface).join("mtu"))?.parse().ok()
    }

    /// The class that NVIDIA's OFED forces on every queue pair of the port.
    pub fn traffic_class(&self, port: &PortName) -> Option<u8> {
        let rules =
            text(&self.device(&port.device).join(format!("tc/{}/traffic_class", port.number)))?;
        rules.lines().find_map(|line| line.strip_prefix("Global tclass=")?.parse().ok())
    }

    /// The class that a job's packets get unless it chooses one: the forced one, or else rdma_cm's
    /// default. configfs shows that only while the device's folder exists there.
    pub fn default_traffic_class(&self, port: &PortName) -> Option<u8> {
        let PortName { device, number } = port;
        let file = format!("kernel/config/rdma_cm/{device}/ports/{number}/default_roce_tos");
        let of_rdma_cm = || text(&self.0.join(file))?.parse().ok().filter(|&class| class != 0);
        self.traffic_class(port).or_else(of_rdma_cm)
    }

    /// One file of [`Self::link`]. `None` if it cannot be read.
    pub fn is_active(&self, port: &PortName) -> Option<bool> {
        Some(word(&text(&self.port(port).join("state"))?)?.starts_with("ACTIVE"))
    }

    /// Whether programs can make a device's queue pairs through DEVX, as they can on mlx5.
    pub fn has_devx(&self, device: &str) -> bool {
        let driver = fs::read_link(self.device(device).join("device/driver")).unwrap_or_default();
        driver.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"mlx5"))
    }

    pub fn node_guid(&self, device: &str) -> Option<u64> {
        let guid = text(&self.device(device).join("node_guid"))?;
        u64::from_str_radix(&guid.replace(':', ""), 16).ok()
    }

    pub fn is_iwarp(&self, device: &str) -> bool {
        text(&self.device(device).join("node_type")).as_deref().and_then(word) == Some("RNIC")
    }

    /// The file through which libibverbs opens a device.
    pub fn verbs_node(&self, device: &str) -> Option<PathBuf> {
        let folder = self.0.join("class/infiniband_verbs");
        let is_its =
            |node: &String| text(&folder.join(node).join("ibdev")).is_some_and(|it| it == device);
        Some(Path::new("/dev/infiniband").join(names_in(&folder).ok()?.into_iter().find(is_its)?))
    }

    pub fn link(&self, name: PortName) -> Link {
        let folder = self.port(&name);
        let file = |name| text(&folder.join(name));
        let layer = match file("link_layer").as_deref() {
            // Without the file it is InfiniBand, as libibumad has it.
            Some("InfiniBand") | None => LinkLayer::InfiniBand,
            Some("Ethernet") => LinkLayer::Ethernet,
            _ => LinkLayer::Other,
        };
        let state = match file("state").as_deref().and_then(word) {
            Some("DOWN") => PortState::Down,
            Some("INIT") => PortState::Initializing,
            Some("ARMED") => PortState::Armed,
            Some("ACTIVE" | "ACTIVE_DEFER") => PortState::Active,
            _ => PortState::Unknown,
        };
        // Ethernet ports have these files too, with nothing behind them.
        let lid = |name| (layer == LinkLayer::InfiniBand).then(|| hexadecimal(&file(name)?))?;
        let rate = file("rate");
        let width = rate.as_deref().filter(|_| layer == LinkLayer::InfiniBand).and_then(width);
        Link {
            name,
            layer,
            state,
            physical_state: file("phys_state").as_deref().and_then(word).map(Into::into),
            rate_mbps: rate.as_deref().and_then(megabits),
            lanes: width.map(|(lanes, _)| lanes),
            speed: width.map(|(_, speed)| speed.into()),
            lid: lid("lid"),
            sm_lid: lid("sm_lid"),
        }
    }

    pub(crate) fn device(&self, name: &str) -> PathBuf {
        self.0.join("class/infiniband").join(name)
    }

    pub(crate) fn port(&self, name: &PortName) -> PathBuf {
        self.device(&name.device).join(format!("ports/{}", name.number))
    }
}

/// In order.
pub(crate) fn names_in(folder: &Path) -> io::Result<Vec<String>> {
    let names = fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name().display().to_string()));
    let mut names = names.collect::<io::Result<Vec<_>>>()?;
    names.sort();
    Ok(names)
}

pub(crate) fn text(file: &Path) -> Option<String> {
    // ibsim's preload redirects `open`, and not the `open64` that the standard library calls.
    let file = open(file, OFlag::O_RDONLY | OFlag::O_CLOEXEC, Mode::empty()).ok()?;
    Some(io::read_to_string(File::from(file)).ok()?.trim().into())
}

/// From `4: ACTIVE`.
pub(crate) fn word(text: &str) -> Option<&str> {
    Some(text.split_once(':')?.1.trim())
}

pub(crate) fn hexadecimal(text: &str) -> Option<u16> {
    u16::from_str_radix(text.strip_prefix("0x")?, 16).ok()
}

/// From `2.5 Gb/sec (1X SDR)`.
fn megabits(text: &str) -> Option<u32> {
    let gigabits: f64 = text.split_once(" Gb/sec")?.0.parse().ok()?;
    Some((gigabits * 1000.0).round() as u32)
}

/// From `400 Gb/sec (4X NDR)`. Old kernels leave `SDR` out.
fn width(text: &str) -> Option<(u8, &str)> {
    let (lanes, speed) = text.split_once('(')?.1.strip_suffix(')')?.split_once('X')?;
    Some((lanes.parse().ok()?, if speed.is_empty() { "SDR" } else { speed.trim() }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_port_of_an_infiniband_device_has_its_own_interface() {
        let root = tempfile::tempdir().unwrap();
        let devices = root.path().join("class/infiniband");
        for index in 0..2 {
            let interface = devices.join(format!("mlx4_0/device/net/ib{index}"));
            fs::create_dir_all(&interface).unwrap();
            fs::write(interface.join("dev_port"), format!("{index}\n")).unwrap();
            fs::create_dir_all(devices.join(format!("mlx4_0/ports/{}", index + 1))).unwrap();
        }
        let of = |port: &str| Sysfs(root.path().into()).interfaces(&port.parse().unwrap());
        assert_eq!(of("mlx4_0:2").unwrap(), ["ib1"]);
        assert_eq!((of("mlx4_0:3"), of("mlx4_1:1")), (None, None));
    }
}
