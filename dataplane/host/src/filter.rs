//! Which devices this process may open. Every part that lists or opens devices asks here, and asks
//! again every few seconds, so a change takes effect while the process runs.

use std::{
    collections::BTreeSet,
    ffi::OsString,
    fs, io,
    os::unix::fs::DirEntryExt,
    sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError},
};

use weft_protocol::PortName;

use crate::sysfs::Sysfs;

/// The devices and ports that the operator has told weft to leave alone.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Ignored {
    pub devices: BTreeSet<String>,
    pub ports: BTreeSet<PortName>,
}

impl Ignored {
    pub fn has_port(&self, port: &PortName) -> bool {
        self.devices.contains(&port.device) || self.ports.contains(port)
    }
}

/// The filter at one moment.
#[derive(Clone, Default)]
pub struct Filter {
    is_released: bool,
    ignored: Arc<Ignored>,
    /// Those that are ignored, bridges and `smi` devices.
    excluded: Arc<BTreeSet<String>>,
}

impl Filter {
    pub fn allows(&self, device: &str) -> bool {
        !(self.is_released || self.excludes(device))
    }

    pub fn allows_port(&self, port: &PortName) -> bool {
        self.allows(&port.device) && !self.ignored.has_port(port)
    }

    /// Whether the device is left alone for good, and not only while all are released.
    pub fn excludes(&self, device: &str) -> bool {
        self.ignored.devices.contains(device) || self.excluded.contains(device)
    }
}

#[derive(Default)]
struct State {
    sysfs: Sysfs,
    filter: Filter,
    /// The listing from which `filter.excluded` was made.
    listing: Option<Vec<(OsString, u64)>>,
}

fn state() -> MutexGuard<'static, State> {
    static STATE: LazyLock<Mutex<State>> = LazyLock::new(Mutex::default);
    STATE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Sets what to ignore, and where to learn which devices are bridges.
pub fn configure(sysfs: Sysfs, ignored: Ignored) {
    let mut state = state();
    (state.sysfs, state.filter.ignored, state.listing) = (sysfs, Arc::new(ignored), None);
}

pub fn ignored() -> Arc<Ignored> {
    state().filter.ignored.clone()
}

/// While this is set, the filter allows no device.
pub fn set_released(is_released: bool) {
    state().filter.is_released = is_released;
}

pub fn is_released() -> bool {
    state().filter.is_released
}

/// The filter now. It lists two folders, and reads more only when a device has come or gone.
pub fn current() -> Filter {
    let (sysfs, mut filter, known) = {
        let state = state();
        (state.sysfs.clone(), state.filter.clone(), state.listing.clone())
    };
    // A failure, such as running out of descriptors, leaves the last answer standing.
    let Ok(listing) = listing(&sysfs) else { return filter };
    if known.as_ref() != Some(&listing)
        && let Ok((_, excluded)) = sysfs.adapters(&filter.ignored)
    {
        filter.excluded = Arc::new(excluded.into_iter().map(|(name, _)| name).collect());
        let mut state = state();
        if Arc::ptr_eq(&state.filter.ignored, &filter.ignored) {
            (state.filter.excluded, state.listing) = (filter.excluded.clone(), Some(listing));
        }
    }
    filter
}

/// Whether a device is a virtual function that nobody has brought up. It can wait for firmware.
pub fn is_idle(device: &str) -> bool {
    let sysfs = state().sysfs.clone();
    sysfs.is_idle(device)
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
