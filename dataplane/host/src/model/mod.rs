//! One model of the node's RDMA devices and ports. This file does no I/O: [`Sysfs::node`] reads it.
//!
//! [`Sysfs::node`]: crate::sysfs::Sysfs::node

mod interface;
mod pci;
mod read;
mod roles;
mod survey;

use weft_protocol::PortName;

use crate::sysfs::{GidEntry, Link, LinkLayer, PortState};

pub(crate) use self::survey::{Function, Survey};
pub use self::{
    interface::{Interface, InterfaceKind, Member},
    pci::{Pci, PcieLink},
    roles::Role,
};

/// The node at one moment.
#[derive(Clone, Debug, Default)]
pub struct Node {
    /// The adapters that are not ignored, by name.
    pub devices: Vec<Device>,
    /// The devices that weft leaves alone, of which it reads nothing more.
    pub excluded: Vec<(String, Exclusion)>,
}

/// Why weft leaves a device alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exclusion {
    Ignored,
    Bridge,
    Smi,
}

#[derive(Clone, Debug, Default)]
pub struct Device {
    pub name: String,
    pub kind: DeviceKind,
    /// `None` if it is zero, as on a virtual function that has been given none.
    pub guid: Option<u64>,
    /// The device's model, such as `MT4129`.
    pub model: Option<String>,
    /// The board's id, which NVIDIA calls its PSID.
    pub board: Option<String>,
    pub firmware: Option<String>,
    /// `None` for a software device, such as Soft-RoCE.
    pub pci: Option<Pci>,
    /// Without those that are ignored.
    pub ports: Vec<Port>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum DeviceKind {
    /// InfiniBand or RoCE, as each port's link layer says.
    #[default]
    Standard,
    Iwarp,
    /// Amazon's Elastic Fabric Adapter.
    Efa,
}

#[derive(Clone, Debug)]
pub struct Port {
    pub link: Link,
    /// The whole table, by index. It is not read for a virtual function that is down.
    pub gids: Vec<GidEntry>,
    /// The P_Keys of an active InfiniBand port, in the table's order, with their membership bits.
    pub pkeys: Vec<u16>,
    /// Its own interfaces, their bond, and every interface that has one of its GIDs.
    pub interfaces: Vec<Interface>,
}

/// The network that a port is on, as far as the node can tell.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fabric {
    /// Two subnets look alike if they have the same prefix and their managers the same LID.
    InfiniBand {
        prefix: Option<u64>,
        sm_lid: Option<u16>,
    },
    Ethernet,
    Other,
}

impl Node {
    pub fn ports(&self) -> impl Iterator<Item = (&Device, &Port)> {
        self.devices.iter().flat_map(|device| device.ports.iter().map(move |port| (device, port)))
    }

    pub fn port(&self, name: &PortName) -> Option<(&Device, &Port)> {
        self.ports().find(|(_, port)| port.link.name == *name)
    }

    /// The device of a virtual function's physical function. A virtual machine does not see it.
    pub fn parent(&self, device: &Device) -> Option<&Device> {
        let parent = device.pci.as_ref()?.physical_function.as_ref()?;
        self.devices.iter().find(|it| it.pci.as_ref().is_some_and(|pci| pci.address == *parent))
    }

    /// The port that has the addresses of this port's bond, if that is another. Where the kernel alone
    /// bonds two adapters, it takes the GIDs from the one that stands by.
    pub fn bond_partner(&self, port: &Port) -> Option<&Port> {
        let bond = |port: &Port| port.bond().map(|(bond, _)| bond.name.clone());
        let own = bond(port).filter(|_| !port.works())?;
        self.ports().map(|it| it.1).find(|it| it.works() && bond(it).as_ref() == Some(&own))
    }

    /// The other devices of the same board, with the same kind of function.
    pub fn twin_devices<'a>(&'a self, device: &'a Device) -> impl Iterator<Item = &'a Device> {
        self.devices.iter().filter(|it| it.name != device.name && it.is_like(device))
    }

    /// The other active ports that should run as `port` does: of the same board, on the same
    /// fabric, and bonded or not as it is.
    pub fn twins<'a>(
        &'a self,
        device: &'a Device,
        port: &'a Port,
    ) -> impl Iterator<Item = (&'a Device, &'a Port)> {
        self.ports().filter(|(its, other)| {
            other.link.name != port.link.name
                && other.is_active()
                && its.is_like(device)
                && other.fabric() == port.fabric()
                && other.bond().is_some() == port.bond().is_some()
        })
    }
}

impl Device {
    pub fn is_virtual_function(&self) -> bool {
        self.pci.as_ref().is_some_and(|pci| pci.physical_function.is_some())
    }

    /// A virtual function that nobody has brought up.
    pub fn is_idle(&self) -> bool {
        self.is_virtual_function() && !self.ports.iter().any(Port::is_active)
    }

    /// Its PCI address.
    pub fn address(&self) -> Option<&str> {
        self.pci.as_ref().map(|pci| &*pci.address).filter(|address| !address.is_empty())
    }

    /// Its PCI address without the function's number.
    pub fn card(&self) -> Option<&str> {
        Some(self.address()?.rsplit_once('.')?.0)
    }

    pub fn shares_card_with(&self, other: &Self) -> bool {
        self.card().is_some() && self.card() == other.card()
    }

    /// A device that names no board is like no other.
    fn is_like(&self, other: &Self) -> bool {
        self.board.is_some()
            && (&self.board, &self.model) == (&other.board, &other.model)
            && self.is_virtual_function() == other.is_virtual_function()
    }
}

impl Port {
    pub fn is_active(&self) -> bool {
        self.link.state == PortState::Active
    }

    /// Whether other nodes can reach it: it is active, and on RoCE has an address to route to.
    pub fn works(&self) -> bool {
        let is_routable = |gid: &GidEntry| gid.is_roce_v2 && !gid.is_link_local();
        self.is_active()
            && (self.link.layer != LinkLayer::Ethernet || self.gids.iter().any(is_routable))
    }

    /// In switchdev mode, mlx5 adds a port for each of its functions, which carries no RDMA.
    pub fn is_representor(&self) -> bool {
        self.link.layer == LinkLayer::Ethernet
            && self.link.name.number > 1
            && self.gids.is_empty()
            && self.interfaces.is_empty()
    }

    pub fn fabric(&self) -> Fabric {
        match self.link.layer {
            LinkLayer::InfiniBand => Fabric::InfiniBand {
                prefix: self.gids.first().map(|gid| (gid.address.to_bits() >> 64) as u64),
                sm_lid: self.link.sm_lid,
            },
            LinkLayer::Ethernet => Fabric::Ethernet,
            LinkLayer::Other => Fabric::Other,
        }
    }

    /// The bond that the port stands for, with its members.
    pub fn bond(&self) -> Option<(&Interface, &[Member])> {
        self.interfaces.iter().find_map(|interface| match &interface.kind {
            InterfaceKind::Bond { members } if self.link.layer == LinkLayer::Ethernet => {
                Some((interface, &members[..]))
            }
            _ => None,
        })
    }
}
