//! Which devices this process may open. Every part that lists or opens devices asks here, and asks
//! again every few seconds, so a change takes effect while the process runs.

use std::{
    cmp::Reverse,
    collections::BTreeSet,
    ffi::OsString,
    fs, io,
    net::IpAddr,
    os::unix::fs::DirEntryExt,
    sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError},
};

use weft_protocol::PortName;

use crate::{
    interfaces,
    model::{Device, DeviceKind, Port, Survey},
    sysfs::Sysfs,
};

/// The devices and ports that the operator has told weft to leave alone.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Ignored {
    pub all: bool,
    pub devices: BTreeSet<String>,
    pub ports: BTreeSet<PortName>,
}

impl Ignored {
    pub fn has_device(&self, device: &str) -> bool {
        self.all || self.devices.contains(device)
    }

    pub fn has_port(&self, port: &PortName) -> bool {
        self.has_device(&port.device) || self.ports.contains(port)
    }

    pub fn is_empty(&self) -> bool {
        !self.all && self.devices.is_empty() && self.ports.is_empty()
    }
}

/// The filter at one moment. It is cheap to clone.
#[derive(Clone, Default)]
pub struct Filter {
    sysfs: Arc<Sysfs>,
    ignored: Arc<Ignored>,
    survey: Arc<Survey>,
}

impl Filter {
    pub fn allows(&self, device: &str) -> bool {
        !(self.ignored.has_device(device) || self.survey.excluded.contains(device))
    }

    pub fn allows_port(&self, port: &PortName) -> bool {
        self.allows(&port.device) && !self.ignored.has_port(port)
    }

    /// Whether a device is a virtual function that nobody has brought up. It can wait for firmware.
    pub fn is_idle(&self, device: &str) -> bool {
        self.sysfs.is_idle(device)
    }

    /// The device of a virtual function's physical function.
    pub fn parent(&self, device: &str) -> Option<&str> {
        self.survey.parents.get(device).map(String::as_str)
    }

    /// Sorts the devices for a default. A node has more adapters for its compute fabric than for
    /// any other, so those of the commonest board come first, and virtual functions last.
    pub fn rank(&self, device: &str) -> Reverse<usize> {
        Reverse(self.survey.likes.get(device).copied().unwrap_or(0))
    }

    /// The one of `devices` by which connections most likely come: by rank, the first that is up
    /// and has an IP address, or else that is up. It can wait for firmware.
    pub fn default_for_connections(&self, devices: BTreeSet<String>) -> Option<String> {
        if devices.is_empty() {
            return None;
        }
        let mut names = Vec::from_iter(devices);
        names.sort_by_key(|name| self.rank(name));
        let addressed = interfaces::addresses().filter(|(_, network)| match network.addr() {
            IpAddr::V4(_) => true,
            IpAddr::V6(address) => !address.is_unicast_link_local(),
        });
        let addressed: BTreeSet<_> = addressed.map(|(interface, _)| interface).collect();
        let has_address =
            |port: &Port| port.interfaces.iter().any(|it| addressed.contains(&it.name));
        let mut others: Vec<Device> = Vec::new();
        for device in names.into_iter().map(|name| self.sysfs.outline(name, &self.ignored)) {
            if device.kind != DeviceKind::Standard {
                continue;
            }
            if device.ports.iter().any(|port| port.is_active() && has_address(port)) {
                return Some(device.name);
            }
            others.push(device);
        }
        let best = others.into_iter().min_by_key(|it| !it.ports.iter().any(Port::is_active));
        best.map(|device| device.name)
    }

    /// The IP addresses of the ports that are left alone. rdma_cm would open a device to use one.
    pub fn excluded_addresses(&self) -> Vec<IpAddr> {
        let ports = self.survey.excluded.iter().flat_map(|device| self.sysfs.port_names(device));
        let names = |port: PortName| self.sysfs.interfaces(&port).unwrap_or_default();
        // An `smi` device shows the interface of its parent.
        let ports = ports.filter(|port| self.sysfs.verbs_node(&port.device).is_some());
        let names: BTreeSet<_> =
            ports.chain(self.ignored.ports.iter().cloned()).flat_map(names).collect();
        if names.is_empty() {
            return Vec::new();
        }
        let addresses = interfaces::addresses().filter(|(name, _)| names.contains(name));
        addresses.map(|(_, network)| network.addr()).collect()
    }
}

#[derive(Default)]
struct State {
    filter: Filter,
    /// The listing from which the filter's survey was made.
    listing: Option<Vec<(OsString, u64)>>,
}

fn state() -> MutexGuard<'static, State> {
    static STATE: LazyLock<Mutex<State>> = LazyLock::new(Mutex::default);
    STATE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Sets what to ignore, and where to learn which devices are bridges.
pub fn configure(sysfs: Sysfs, ignored: Ignored) {
    let mut state = state();
    (state.filter.sysfs, state.filter.ignored) = (Arc::new(sysfs), Arc::new(ignored));
    state.listing = None;
}

pub fn ignored() -> Arc<Ignored> {
    state().filter.ignored.clone()
}

/// The filter as of the last [`current`], without I/O.
pub fn last() -> Filter {
    state().filter.clone()
}

/// The filter now. It lists two folders, and reads more only when a device has come or gone.
pub fn current() -> Filter {
    let (mut filter, known) = {
        let state = state();
        (state.filter.clone(), state.listing.clone())
    };
    // A failure, such as running out of descriptors, leaves the last answer standing.
    let Ok(listing) = listing(&filter.sysfs) else { return filter };
    if known.as_ref() != Some(&listing)
        && let Ok(survey) = filter.sysfs.survey(&filter.ignored)
    {
        filter.survey = Arc::new(survey);
        let mut state = state();
        if Arc::ptr_eq(&state.filter.ignored, &filter.ignored) {
            (state.filter.survey, state.listing) = (filter.survey.clone(), Some(listing));
        }
    }
    filter
}

/// The kernel's devices that have verbs and that the filter allows. An error, such as running out
/// of descriptors, says nothing about the devices.
pub fn allowed_devices() -> io::Result<BTreeSet<String>> {
    let mut devices = Sysfs::default().verbs_devices()?;
    // Only now, so that the filter knows each of them.
    let filter = current();
    devices.retain(|device| filter.allows(device));
    Ok(devices)
}

/// Names and inodes, which change when a device is renamed or made again. A device gets its verbs
/// last, when its other files are there.
fn listing(sysfs: &Sysfs) -> io::Result<Vec<(OsString, u64)>> {
    let mut listing = Vec::new();
    for class in ["class/infiniband", "class/infiniband_verbs"] {
        let entries = match fs::read_dir(sysfs.0.join(class)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            entries => entries?,
        };
        for entry in entries {
            listing.push(entry.map(|it| (it.file_name(), it.ino()))?);
        }
    }
    Ok(listing)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_is_of_the_commonest_adapter_that_is_up() {
        let root = tempfile::tempdir().unwrap();
        let write = |device: &str, file: &str, text: &str| {
            let file = root.path().join("class/infiniband").join(device).join(file);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, text).unwrap();
        };
        for (device, board) in [("a", "storage"), ("b", "compute"), ("c", "compute"), ("d", "")] {
            write(device, "board_id", board);
            write(device, "ports/1/state", "4: ACTIVE");
        }
        let sysfs = Arc::new(Sysfs(root.path().into()));
        let survey = Arc::new(sysfs.survey(&Ignored::default()).unwrap());
        let filter = Filter { sysfs, survey, ..Filter::default() };
        let default =
            || filter.default_for_connections(["a", "b", "c", "d"].map(Into::into).into());
        assert_eq!(default().unwrap(), "b");
        write("b", "ports/1/state", "1: DOWN");
        assert_eq!(default().unwrap(), "c");
        // Only a port with an IP address can carry a connection.
        write("d", "device/net/lo/dev_port", "0");
        assert_eq!(default().unwrap(), "d");
    }
}
