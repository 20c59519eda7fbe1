//! The node's compute GPUs, and what an adapter needs to reach their memory directly.

use std::{
    fs,
    path::{Path, PathBuf},
};

use crate::sysfs::Sysfs;

/// The vendors and classes of NVIDIA's 3D controllers and of AMD's accelerators. A card that drives a
/// display has another class.
const NVIDIA: (&str, &[&str]) = ("0x10de", &["0x0302"]);
const AMD: (&str, &[&str]) = ("0x1002", &["0x0380", "0x1200"]);
/// The files that NCCL looks for.
const PEER_MEMORY: [&str; 3] = [
    "module/nvidia_peermem/version",
    "kernel/mm/memory_peers/nv_mem/version",
    "kernel/mm/memory_peers/nv_mem_nc/version",
];

const FIRST_EXTENDED_CAPABILITY: usize = 0x100;
const ACS_CAPABILITY: u16 = 0x000d;
const ACS_CONTROL_OFFSET: usize = 6;
/// P2P Request Redirect and P2P Completion Redirect.
const ACS_REDIRECTS: u16 = 0x4 | 0x8;

/// How adapters can register an NVIDIA GPU's memory.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PeerMemory {
    Module,
    /// NVIDIA's open kernel module exports DMA-BUFs, and so needs no other module.
    DmaBuf,
    Missing,
}

/// A PCIe switch's port on the way between a GPU and an adapter under that switch.
#[derive(Debug, PartialEq)]
pub struct SwitchPort {
    pub address: String,
    /// Whether ACS sends that traffic up to the CPU. `None` without the privilege to read that.
    pub redirects: Option<bool>,
}

pub struct Gpus {
    /// `None` without an NVIDIA GPU, or without its driver.
    pub peer_memory: Option<PeerMemory>,
    pub switch_ports: Vec<SwitchPort>,
}

impl Gpus {
    /// `adapters` are names of RDMA devices.
    pub fn read(Sysfs(root): &Sysfs, adapters: &[&str]) -> Self {
        if adapters.is_empty() {
            return Self { peer_memory: None, switch_ports: Vec::new() };
        }
        let functions = fs::read_dir(root.join("bus/pci/devices")).into_iter().flatten().flatten();
        let functions: Vec<_> = functions.filter_map(|it| it.path().canonicalize().ok()).collect();
        let of = |(vendor, classes): (&str, &[&str])| -> Vec<&PathBuf> {
            let has = |function: &Path, file, start| {
                fs::read_to_string(function.join(file)).is_ok_and(|text| text.starts_with(start))
            };
            let is_gpu = |it: &&PathBuf| {
                has(it, "vendor", vendor) && classes.iter().any(|class| has(it, "class", class))
            };
            functions.iter().filter(is_gpu).collect()
        };
        let (nvidia, amd) = (of(NVIDIA), of(AMD));

        let mut ports = Vec::new();
        for name in adapters {
            let adapter = root.join("class/infiniband").join(name).join("device");
            let Ok(adapter) = adapter.canonicalize() else { continue };
            ports.extend(nvidia.iter().chain(&amd).flat_map(|gpu| between(gpu, &adapter)));
        }
        ports.sort();
        ports.dedup();
        let read = |port: PathBuf| SwitchPort {
            address: port.file_name().unwrap_or_default().display().to_string(),
            redirects: fs::read(port.join("config")).ok().and_then(|config| redirects(&config)),
        };
        Self {
            peer_memory: peer_memory(root).filter(|_| !nvidia.is_empty()),
            switch_ports: ports.into_iter().map(read).collect(),
        }
    }
}

fn peer_memory(root: &Path) -> Option<PeerMemory> {
    // Only the proprietary module taints the kernel with a P.
    let is_proprietary = fs::read_to_string(root.join("module/nvidia/taint")).ok()?.contains('P');
    Some(match PEER_MEMORY.iter().any(|file| root.join(file).exists()) {
        true => PeerMemory::Module,
        false if is_proprietary => PeerMemory::Missing,
        false => PeerMemory::DmaBuf,
    })
}

/// The bridges between two functions, or none if their traffic passes the CPU anyway.
fn between(one: &Path, other: &Path) -> Vec<PathBuf> {
    // A host bridge's folder, such as `pci0000:17`, has no function number.
    let is_function =
        |path: &Path| path.file_name().is_some_and(|it| it.as_encoded_bytes().contains(&b'.'));
    let Some(shared) =
        one.ancestors().find(|it| other.starts_with(it)).filter(|it| is_function(it))
    else {
        return Vec::new();
    };
    let above = |end: &Path| {
        end.ancestors().skip(1).take_while(|it| *it != shared).map(Into::into).collect::<Vec<_>>()
    };
    [above(one), above(other)].concat()
}

/// Without CAP_SYS_ADMIN, the kernel gives only the first 64 bytes of the configuration space.
fn redirects(config: &[u8]) -> Option<bool> {
    let word = |at: usize| Some(u16::from_le_bytes(*config.get(at..)?.first_chunk()?));
    let mut at = FIRST_EXTENDED_CAPABILITY;
    // A faulty list can loop.
    for _ in 0..config.len() / 4 {
        if word(at)? == ACS_CAPABILITY {
            return Some(word(at + ACS_CONTROL_OFFSET)? & ACS_REDIRECTS != 0);
        }
        at = usize::from(word(at + 2)? >> 4);
        if at < FIRST_EXTENDED_CAPABILITY {
            return Some(false);
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn acs_is_found_along_the_list_of_capabilities() {
        let mut config = vec![0; 4096];
        assert_eq!((redirects(&config), redirects(&config[..64])), (Some(false), None));
        // Advanced error reporting leads to ACS at 0x148.
        config[0x100..0x104].copy_from_slice(&[0x01, 0, 0x81, 0x14]);
        config[0x148..0x150].copy_from_slice(&[0x0d, 0, 0x01, 0, 0x5f, 0, 0x1d, 0]);
        assert_eq!(redirects(&config), Some(true));
        config[0x14e] = 0x01;
        assert_eq!(redirects(&config), Some(false));
        config[0x103] = 0x10;
        config[0x102] = 0x01;
        assert_eq!(redirects(&config), None);
    }

    #[test]
    fn only_functions_under_one_switch_have_ports_between_them() {
        let path = |rest: &str| Path::new("/sys/devices/pci0000:17").join(rest);
        let gpu = path("17:01.0/18:00.0/19:00.0/1a:00.0");
        assert_eq!(
            between(&gpu, &path("17:01.0/18:00.0/19:01.0/1b:00.0")),
            [path("17:01.0/18:00.0/19:00.0"), path("17:01.0/18:00.0/19:01.0")]
        );
        assert!(between(&gpu, &path("17:03.0/2c:00.0")).is_empty());
    }
}
