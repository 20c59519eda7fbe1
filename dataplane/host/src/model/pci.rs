//! A device's place on the PCI bus.

use std::{
    fmt, fs,
    path::{Path, PathBuf},
};

use crate::sysfs::{Sysfs, text};

#[derive(Clone, Debug, Default)]
pub struct Pci {
    /// Such as `0000:1a:00.0`. Empty if its folder is not named so.
    pub address: String,
    /// Its folder under `/sys/devices`, which names the bridges above it.
    pub path: PathBuf,
    /// The address of a virtual function's physical function.
    pub physical_function: Option<String>,
    /// As it has trained. A virtual function has no link of its own.
    pub link: Option<PcieLink>,
    /// The most that the device can do.
    pub device_limit: Option<PcieLink>,
    /// The most that the port above it can do.
    pub slot_limit: Option<PcieLink>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PcieLink {
    pub lanes: u8,
    /// Megatransfers a second on each lane: 32000 for PCIe 5.
    pub speed: u32,
}

impl Pci {
    /// `link` is a device's `device` link. `None` if that leads to no PCI function.
    pub(super) fn read(link: &Path) -> Option<Self> {
        let path = folder(link)?;
        let physical_function = fs::read_link(path.join("physfn")).ok().and_then(|it| name(&it));
        let read = |folder: &Path, which| {
            physical_function.is_none().then(|| PcieLink::read(folder, which)).flatten()
        };
        Some(Self {
            address: name(&path).filter(|name| name.contains(':')).unwrap_or_default(),
            link: read(&path, "current"),
            device_limit: read(&path, "max"),
            slot_limit: path.parent().and_then(|port| read(port, "max")),
            physical_function,
            path,
        })
    }

    /// The most that the device can do in its slot.
    pub fn limit(&self) -> Option<PcieLink> {
        let device = self.device_limit?;
        let slot = self.slot_limit.unwrap_or(device);
        Some(PcieLink { lanes: device.lanes.min(slot.lanes), speed: device.speed.min(slot.speed) })
    }
}

impl Sysfs {
    /// Whether a PCI function that is not in the model is there all the same: a virtual machine has
    /// it, or its device is left alone or in another network namespace.
    pub fn is_lent(&self, address: &str) -> bool {
        let function = self.0.join("bus/pci/devices").join(address);
        let driver = fs::read_link(function.join("driver")).ok().and_then(|it| name(&it));
        driver.is_some_and(|driver| driver.contains("vfio")) || function.join("infiniband").is_dir()
    }
}

impl PcieLink {
    /// From files such as `16` and `32.0 GT/s PCIe`. A link that is not known has `0` and `Unknown`.
    fn read(folder: &Path, which: &str) -> Option<Self> {
        let file = |what| text(&folder.join(format!("{which}_link_{what}")));
        let lanes = file("width")?.parse().ok().filter(|lanes| (1..=32).contains(lanes))?;
        let speed: f64 = file("speed")?.split_once(" GT/s")?.0.parse().ok()?;
        Some(Self { lanes, speed: (speed * 1000.0).round() as u32 })
    }

    /// What it carries each way, after its line code and before its packets' headers.
    pub fn megabits(self) -> u64 {
        let raw = u64::from(self.lanes) * u64::from(self.speed);
        if self.speed <= 5000 { raw * 8 / 10 } else { raw * 128 / 130 }
    }
}

impl fmt::Display for PcieLink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "x{} at {} GT/s", self.lanes, f64::from(self.speed) / 1000.0)
    }
}

/// The folder of the PCI function behind a device's `device` link.
pub(super) fn folder(link: &Path) -> Option<PathBuf> {
    let is_function =
        |it: &PathBuf| ["vendor", "max_link_width"].iter().any(|f| it.join(f).exists());
    fs::canonicalize(link).ok().filter(is_function)
}

fn name(path: &Path) -> Option<String> {
    Some(path.file_name()?.display().to_string())
}
