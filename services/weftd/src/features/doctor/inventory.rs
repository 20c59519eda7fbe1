//! What the node's devices are, and whether this process may use them. All of it can block.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, ErrorKind},
    path::{Path, PathBuf},
};

use weft::PortName;
use weft_host::{
    model::{Device, Node},
    sysfs::Sysfs,
};

use super::history::{History, Past};

pub(super) const RDMA_CM: &str = "/dev/infiniband/rdma_cm";

#[derive(Default)]
pub(super) struct Inventory {
    pub(super) node: Node,
    pub(super) past: Past,
    /// For each device that was not opened.
    pub(super) obstacles: BTreeMap<String, Obstacle>,
    /// The active MTU of each port of the others.
    pub(super) mtus: BTreeMap<PortName, u32>,
    /// Why librdmacm's file cannot be opened.
    pub(super) rdma_cm: Option<io::Error>,
}

/// Why a device was not opened.
pub(super) enum Obstacle {
    /// It is a virtual function that is idle, or that another container has.
    Spare,
    NoVerbs,
    NoNode(PathBuf),
    Refused(PathBuf, io::Error),
    /// What libibverbs said, if anything.
    NoProvider(Option<String>),
}

impl Inventory {
    pub(super) fn take(sysfs: &Sysfs, history: &History) -> io::Result<Self> {
        let (node, past) = history.look(Sysfs::node)?;
        let opened = weft::ports().map_err(|error| error.to_string());
        let mtus: BTreeMap<_, _> =
            opened.iter().flatten().map(|port| (port.name.clone(), port.mtu)).collect();
        let obstacle = |device: &Device| {
            if node.parent(device).is_some() {
                return Obstacle::Spare;
            }
            // libibverbs leaves a device out without saying why.
            let Some(file) = sysfs.verbs_node(&device.name) else { return Obstacle::NoVerbs };
            match open(&file) {
                Ok(()) => Obstacle::NoProvider(opened.as_ref().err().cloned()),
                Err(error) if error.kind() == ErrorKind::NotFound => Obstacle::NoNode(file),
                Err(error) => Obstacle::Refused(file, error),
            }
        };
        let unopened =
            node.devices.iter().filter(|it| mtus.keys().all(|port| port.device != it.name));
        let obstacles = unopened.map(|device| (device.name.clone(), obstacle(device))).collect();
        Ok(Self { node, past, obstacles, mtus, rdma_cm: open(RDMA_CM.as_ref()).err() })
    }

    pub(super) fn open_devices(&self) -> impl Iterator<Item = &Device> {
        self.node.devices.iter().filter(|device| !self.obstacles.contains_key(&device.name))
    }

    /// Whether it is a virtual function that this node hands out, which comes and goes with its
    /// user. The faults of its link are found at its physical function.
    pub(super) fn is_for_guests(&self, device: &Device) -> bool {
        self.node.parent(device).is_some_and(|parent| !self.obstacles.contains_key(&parent.name))
    }
}

fn open(node: &Path) -> io::Result<()> {
    File::options().read(true).write(true).open(node).map(drop)
}
