//! Tells the node's adapters from the devices that only manage something, without opening any.
//!
//! An NVSwitch bridge is known by its board id, or by a mark in the VPD of any function of its
//! card. An `smi` device has no verbs, and is named `smiN` or shares the PCI function of a device
//! that has them.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, File},
    io::{self, Read},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::{Mutex, PoisonError},
};

use super::pci;
use crate::sysfs::{Sysfs, names_in, text};

/// The boards of the NVSwitch bridges of HGX B200 and B300, for a process that may not read VPD.
const BRIDGE_BOARDS: [&str; 2] = ["MT_0000001121", "NVD0000000079"];
/// NVIDIA's mark in the Vital Product Data of a bridge. Only some of its functions may have it.
const BRIDGE_MARK: &[u8] = b"SMDL=SW_MNG";
/// PCI allows no more.
const MAX_VPD_BYTES: u64 = 32 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Adapter,
    /// It leads to the node's own NVSwitches, and to no other node.
    Bridge,
    /// It lets a subnet manager reach the planes of another device, and has no verbs.
    Smi,
}

impl Sysfs {
    /// The role of each of `devices`. No file that it reads is a command to firmware, but for each
    /// InfiniBand function's VPD, which it reads once.
    pub(crate) fn roles(&self, devices: &[String]) -> BTreeMap<String, Role> {
        let verbs = self.0.join("class/infiniband_verbs");
        let nodes = names_in(&verbs).unwrap_or_default();
        let with_verbs: BTreeSet<_> =
            nodes.iter().filter_map(|node| text(&verbs.join(node).join("ibdev"))).collect();
        let functions: BTreeMap<_, _> = devices
            .iter()
            .filter_map(|name| Some((name, pci::folder(&self.device(name).join("device"))?)))
            .collect();
        let has_verbs = |function: &PathBuf| {
            functions.iter().any(|(name, its)| its == function && with_verbs.contains(*name))
        };
        let marked = functions.iter().filter(|(name, function)| self.is_marked(name, function));
        let bridges: BTreeSet<_> = marked.filter_map(|(_, function)| slot(function)).collect();

        let role = |name: &String| {
            let (folder, function) = (self.device(name), functions.get(name));
            let is_infiniband = self.is_infiniband(name);
            // The driver names them so. One that `rdma dev add` made shares its parent's function.
            let is_smi = name.strip_prefix("smi").is_some_and(|it| it.parse::<u32>().is_ok())
                || is_infiniband && function.is_some_and(has_verbs);
            if is_smi && !with_verbs.contains(name) {
                Role::Smi
            } else if text(&folder.join("board_id")).is_some_and(|it| BRIDGE_BOARDS.contains(&&*it))
                || is_infiniband
                    && function.and_then(|it| slot(it)).is_some_and(|it| bridges.contains(&it))
            {
                Role::Bridge
            } else {
                Role::Adapter
            }
        };
        devices.iter().map(|name| (name.clone(), role(name))).collect()
    }

    fn is_infiniband(&self, device: &str) -> bool {
        text(&self.device(device).join("ports/1/link_layer")).as_deref() == Some("InfiniBand")
    }

    fn is_marked(&self, device: &str, function: &Path) -> bool {
        /// By file, with its inode, which changes when the function is removed and found again.
        static KNOWN: Mutex<BTreeMap<PathBuf, (u64, bool)>> = Mutex::new(BTreeMap::new());
        let known = || KNOWN.lock().unwrap_or_else(PoisonError::into_inner);

        if !self.is_infiniband(device) || function.join("physfn").exists() {
            return false;
        }
        let file = function.join("vpd");
        let Ok(inode) = fs::metadata(&file).map(|it| it.ino()) else { return false };
        if let Some(&(_, is_marked)) = known().get(&file).filter(|(read, _)| *read == inode) {
            return is_marked;
        }
        let mut data = Vec::new();
        match File::open(&file).and_then(|it| it.take(MAX_VPD_BYTES).read_to_end(&mut data)) {
            // Running out of descriptors says nothing about the device.
            Err(error) if is_out_of_files(&error) => return false,
            _ => {}
        }
        let is_marked = data.windows(BRIDGE_MARK.len()).any(|it| it == BRIDGE_MARK);
        known().insert(file, (inode, is_marked));
        is_marked
    }
}

fn is_out_of_files(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(nix::libc::EMFILE | nix::libc::ENFILE))
}

/// A function's address without its last number.
pub(super) fn slot(function: &Path) -> Option<String> {
    Some(function.file_name()?.to_str()?.rsplit_once('.')?.0.into())
}
