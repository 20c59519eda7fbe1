//! What the node's devices are, and whether this process may use them. All of it can block.

use std::{
    fs::File,
    io::{self, ErrorKind},
    path::{Path, PathBuf},
};

use weft_host::sysfs::{GidEntry, Link, Sysfs};

pub(super) const RDMA_CM: &str = "/dev/infiniband/rdma_cm";

pub(super) struct Inventory {
    pub(super) devices: Vec<Device>,
    /// Why librdmacm's file cannot be opened.
    pub(super) rdma_cm: Option<io::Error>,
}

pub(super) struct Device {
    pub(super) name: String,
    pub(super) obstacle: Option<Obstacle>,
    pub(super) is_iwarp: bool,
    pub(super) ports: Vec<Port>,
}

/// Why a device cannot be opened.
pub(super) enum Obstacle {
    NoVerbs,
    NoNode(PathBuf),
    Refused(PathBuf, io::Error),
    /// What libibverbs said, if anything.
    NoProvider(Option<String>),
}

pub(super) struct Port {
    pub(super) link: Link,
    pub(super) mtu: Option<u32>,
    pub(super) gids: Vec<GidEntry>,
}

impl Inventory {
    pub(super) fn take(sysfs: &Sysfs) -> io::Result<Self> {
        let opened = weft::ports().map_err(|error| error.to_string());
        let devices = sysfs.devices()?.into_iter().map(|name| Device::read(sysfs, name, &opened));
        Ok(Self { devices: devices.collect(), rdma_cm: open(RDMA_CM.as_ref()).err() })
    }

    pub(super) fn open_devices(&self) -> impl Iterator<Item = &Device> {
        self.devices.iter().filter(|device| device.obstacle.is_none())
    }
}

impl Device {
    fn read(sysfs: &Sysfs, name: String, opened: &Result<Vec<weft::Port>, String>) -> Self {
        let own = || opened.iter().flatten().filter(|port| port.name.device == name);
        let obstacle = own().next().is_none().then(|| {
            // libibverbs leaves a device out without saying why.
            let Some(node) = sysfs.verbs_node(&name) else { return Obstacle::NoVerbs };
            match open(&node) {
                Ok(()) => Obstacle::NoProvider(opened.as_ref().err().cloned()),
                Err(error) if error.kind() == ErrorKind::NotFound => Obstacle::NoNode(node),
                Err(error) => Obstacle::Refused(node, error),
            }
        });
        let read_port = |link: Link| Port {
            mtu: own().find(|port| port.name == link.name).map(|port| port.mtu),
            gids: if obstacle.is_none() { sysfs.gids(&link.name) } else { Vec::new() },
            link,
        };
        let ports = sysfs.links(&name).into_iter().map(read_port).collect();
        Self { is_iwarp: sysfs.is_iwarp(&name), name, obstacle, ports }
    }
}

fn open(node: &Path) -> io::Result<()> {
    File::options().read(true).write(true).open(node).map(drop)
}
