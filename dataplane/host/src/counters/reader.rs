//! Reads ports' counters from sysfs and netlink, and remembers which cannot be read.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, ErrorKind},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, PoisonError},
    time::Instant,
};

use nix::{
    fcntl::{OFlag, open},
    sys::stat::Mode,
};
use weft_protocol::PortName;

use super::{Counters, InterfaceCounters, Values, retries::Retries, split};
use crate::{
    model::{Device, InterfaceKind, Port},
    netlink::{ethtool::Group, rdma},
    sysfs::{LinkLayer, Reading, Sysfs, names_in, text},
};

/// An interface's files that count faults of its link. Its traffic is left to the port's counters.
const INTERFACE_FILES: [&str; 5] = [
    "carrier_down_count",
    "statistics/rx_crc_errors",
    "statistics/rx_frame_errors",
    "statistics/rx_length_errors",
    "statistics/tx_errors",
];

impl Sysfs {
    /// Each port of a device, with its counters. A bond has the rate of all that carries its traffic.
    pub fn readings(&self, device: &Device) -> Vec<Reading> {
        let read = |port: &Port| {
            let (mut link, counters) = (port.link.clone(), self.counters(device, port));
            if let Some((bond, _)) = port.bond().filter(|_| counters.interfaces.len() > 1) {
                let speed = text(&self.0.join("class/net").join(&bond.name).join("speed"));
                link.rate_mbps = speed.and_then(|it| it.parse().ok());
            }
            Reading { link, counters }
        };
        device.ports.iter().map(read).collect()
    }

    /// Empty for an idle virtual function and for a representor, whose counters are not read.
    pub fn counters(&self, device: &Device, port: &Port) -> Counters {
        if device.is_idle() || self.is_representor(port) {
            return Counters::default();
        }
        let folder = self.port(&port.link.name);
        let Some(history) = History::of(&folder) else { return Counters::default() };
        let mut history = history.lock().unwrap_or_else(PoisonError::into_inner);
        let mut pass = history.begin(port.is_active());
        let [standard, extended, driver] =
            ["counters", "counters_ext", "hw_counters"].map(|name| pass.folder(&folder.join(name)));
        // Outside the device's own network namespace, as in a pod, sysfs has none of the folders.
        let driver = match (&standard, driver) {
            (None, None) => pass.netlink(&port.link.name),
            (_, driver) => driver.unwrap_or_default(),
        };
        let interfaces = self.link_interfaces(device, port).into_iter();
        Counters {
            interfaces: interfaces.map(|name| pass.interface(self, name)).collect(),
            unreadable: pass.unreadable,
            ..Counters::new(standard.unwrap_or_default(), extended.unwrap_or_default(), driver)
        }
    }

    /// In switchdev mode, mlx5 adds a port without a GID table for each of its functions. Each
    /// repeats the first port's traffic counters.
    fn is_representor(&self, Port { link, .. }: &Port) -> bool {
        link.layer == LinkLayer::Ethernet
            && link.name.number > 1
            && names_in(&self.port(&link.name).join("gids")).unwrap_or_default().is_empty()
    }

    /// The interfaces that count the faults of an Ethernet port's cables.
    fn link_interfaces<'a>(&self, device: &Device, port: &'a Port) -> Vec<&'a str> {
        // A virtual function has no cable, and loses its carrier each time that a pod lets it go.
        if port.link.layer != LinkLayer::Ethernet || device.is_virtual_function() {
            return Vec::new();
        }
        if let Some((_, members)) = port.bond() {
            // Unless the adapter itself bonds them, each member keeps its own RDMA device.
            let is_this_ports = |name: &&str| {
                let devices = self.0.join("class/net").join(name).join("device/infiniband");
                names_in(&devices).map_or(true, |it| it.is_empty() || it.contains(&device.name))
            };
            return members.iter().map(|it| it.name.as_str()).filter(is_this_ports).collect();
        }
        // In a pod, a GID names an interface of the host, and the pod's may have the same name.
        let own = self.device(&device.name).join("device/net");
        let first = port.interfaces.first().filter(|it| it.kind != InterfaceKind::Elsewhere);
        let first = first.filter(|it| device.pci.is_none() || own.join(&it.name).exists());
        first.map(|it| it.name.as_str()).into_iter().collect()
    }
}

/// What earlier readings of a port have found.
#[derive(Default)]
struct History {
    was_active: bool,
    retries: Retries,
}

impl History {
    /// All callers in the process share it, so that together they try an unreadable file once.
    /// `None` if the port has gone.
    fn of(folder: &Path) -> Option<Arc<Mutex<Self>>> {
        /// A port's folder and its inode, which is new each time that a driver binds to the device.
        type Key = (PathBuf, u64);
        static PORTS: Mutex<BTreeMap<Key, Arc<Mutex<History>>>> = Mutex::new(BTreeMap::new());

        let inode = |folder: &Path| fs::metadata(folder).ok().map(|it| it.ino());
        let key = (folder.to_owned(), inode(folder)?);
        let mut ports = PORTS.lock().unwrap_or_else(PoisonError::into_inner);
        if !ports.contains_key(&key) {
            ports.retain(|(folder, known), _| inode(folder) == Some(*known));
        }
        Some(ports.entry(key).or_default().clone())
    }

    fn begin(&mut self, is_active: bool) -> Pass<'_> {
        let now = Instant::now();
        // A firmware that was still starting may answer once the port is up.
        if is_active && !self.was_active {
            self.retries.forget_failures(now);
        }
        self.was_active = is_active;
        Pass { retries: &mut self.retries, now, unreadable: 0 }
    }
}

/// One reading of one port.
struct Pass<'a> {
    retries: &'a mut Retries,
    now: Instant,
    unreadable: usize,
}

impl Pass<'_> {
    /// `None` if there is no such folder.
    fn folder(&mut self, folder: &Path) -> Option<Values> {
        let entries = match fs::read_dir(folder) {
            Err(error) if error.kind() == ErrorKind::NotFound => return None,
            listed => listed.into_iter().flatten().flatten(),
        };
        Some(entries.filter_map(|entry| self.file(&entry.path())).collect())
    }

    /// Its name and value. `None` if it has never been read.
    fn file(&mut self, path: &Path) -> Option<(String, Option<u64>)> {
        let (name, source) = (path.file_name()?.display().to_string(), path.to_string_lossy());
        let value = self.attempt(&source, || number(path));
        self.retries.has_worked(&source).then_some((name, value))
    }

    fn netlink(&mut self, port: &PortName) -> Values {
        let values = self.attempt("RDMA netlink", || rdma::counters(port)).into_iter().flatten();
        values.map(|(name, value)| (name, Some(value))).collect()
    }

    fn interface(&mut self, sysfs: &Sysfs, name: &str) -> InterfaceCounters {
        let folder = sysfs.0.join("class/net").join(name);
        let files = INTERFACE_FILES.iter().map(|file| folder.join(file)).filter(|it| it.exists());
        let mut values: Values = files.filter_map(|file| self.file(&file)).collect();
        if let Some(index) = number(&folder.join("ifindex")).ok().and_then(|it| it.try_into().ok())
        {
            for group in Group::ALL {
                let read = self.attempt(&format!("{name} {group:?}"), || group.read(index, name));
                values.extend(read.into_iter().flatten().map(|(name, it)| (name.into(), Some(it))));
            }
        }
        let has_carrier = match number(&folder.join("carrier")) {
            Ok(carrier) => Some(carrier == 1),
            // The kernel's answer for an interface that is set down.
            Err(error) => (error.kind() == ErrorKind::InvalidInput).then_some(false),
        };
        let (errors, others) = split(values);
        InterfaceCounters { name: name.into(), has_carrier, errors, others }
    }

    fn attempt<T>(&mut self, source: &str, read: impl FnOnce() -> io::Result<T>) -> Option<T> {
        let value = self.retries.attempt(source, self.now, read);
        self.unreadable += usize::from(value.is_none());
        value
    }
}

/// Older kernels report a failure as the text `N/A (no PMA)`.
fn number(file: &Path) -> io::Result<u64> {
    // ibsim's preload redirects `open`, and not the `open64` that the standard library calls.
    let file = open(file, OFlag::O_RDONLY | OFlag::O_CLOEXEC, Mode::empty())?;
    io::read_to_string(File::from(file))?.trim().parse().map_err(io::Error::other)
}
