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
    model::{DeviceKind, Fabric, Function, Port, Survey},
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

    /// How likely a port is to lead to the cluster, among the node's `working` ports: higher is
    /// better. It does no I/O.
    ///
    /// A node has more working cards on its compute fabric than on any other. Where each rail is a
    /// subnet of its own, those cards are still of one board. Virtual functions come last.
    pub fn rank(&self, (device, fabric): (&str, Fabric), working: &[(&str, Fabric)]) -> u32 {
        let functions = &self.survey.physical_functions;
        let Some(own) = functions.get(device) else { return 0 };
        let cards = |counts: &dyn Fn(&Function, Fabric) -> bool| {
            let known = working.iter().filter_map(|&(name, its)| Some((functions.get(name)?, its)));
            let counted = known.filter(|&(function, its)| counts(function, its));
            counted.map(|(function, _)| &function.card).collect::<BTreeSet<_>>().len()
        };
        let (on_fabric, alike) =
            (cards(&|_, its| its == fabric), cards(&|it, _| it.kind == own.kind));
        let installed = functions.values().filter(|it| it.kind == own.kind).count();
        let counts = [on_fabric.max(alike), on_fabric, alike, installed];
        u32::from_be_bytes(counts.map(|count| count.try_into().unwrap_or(u8::MAX)))
    }

    /// The one of `devices` by which connections most likely come: the best by rank of those that are
    /// up and have an IP address, or else that are up. It can wait for firmware.
    pub fn default_for_connections(&self, devices: BTreeSet<String>) -> Option<String> {
        // A host can have hundreds of virtual functions, which are for its guests.
        let is_own = |name: &&String| self.parent(name).is_none_or(|it| !devices.contains(it));
        let outline = |name: &String| self.sysfs.outline(name.clone(), &self.ignored);
        let own = devices.iter().filter(is_own).map(outline);
        let own: Vec<_> = own.filter(|device| device.kind == DeviceKind::Standard).collect();
        if own.is_empty() {
            return None;
        }
        let addressed = interfaces::addresses().filter(|(_, network)| match network.addr() {
            IpAddr::V4(_) => true,
            IpAddr::V6(address) => !address.is_unicast_link_local(),
        });
        let addressed: BTreeSet<_> = addressed.map(|(interface, _)| interface).collect();
        let has_address = |port: &Port| {
            port.is_active() && port.interfaces.iter().any(|it| addressed.contains(&it.name))
        };
        let tests: [&dyn Fn(&Port) -> bool; 3] = [&has_address, &Port::is_active, &|_| true];
        let best = tests.into_iter().find_map(|test| {
            let ports = own.iter().flat_map(|device| &device.ports).filter(|port| test(port));
            let ports: Vec<_> = ports.map(|it| (&*it.link.name.device, it.fabric())).collect();
            ports.iter().copied().min_by_key(|&port| Reverse(self.rank(port, &ports)))
        });
        Some(best.map_or(&*own[0].name, |(device, _)| device).to_owned())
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
