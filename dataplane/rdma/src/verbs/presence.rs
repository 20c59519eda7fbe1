//! The devices and ports in sysfs, whether or not this process can open them.

use std::{
    collections::BTreeSet,
    fs, io,
    path::{Path, PathBuf},
};

/// A device's entry here goes as soon as its removal begins, unlike the one in `/sys/class/infiniband`.
const VERBS_DEVICES: &str = "/sys/class/infiniband_verbs";

/// An error, such as running out of descriptors, says nothing about the devices.
pub fn present_devices() -> io::Result<BTreeSet<String>> {
    devices_in(VERBS_DEVICES.as_ref())
}

/// The file through which libibverbs opens a device.
pub fn device_node(device: &str) -> Option<PathBuf> {
    let is_its = |entry: &fs::DirEntry| {
        fs::read_to_string(entry.path().join("ibdev")).is_ok_and(|name| name.trim() == device)
    };
    let entry = fs::read_dir(VERBS_DEVICES).ok()?.flatten().find(is_its)?;
    Some(Path::new("/dev/infiniband").join(entry.file_name()))
}

/// The numbers of a device's ports. Every device has the first.
pub fn present_ports(device: &str) -> BTreeSet<u8> {
    let entries = fs::read_dir(format!("/sys/class/infiniband/{device}/ports"));
    let names = entries.into_iter().flatten().flatten().map(|entry| entry.file_name());
    names.filter_map(|name| name.to_str()?.parse().ok()).chain([1]).collect()
}

fn devices_in(folder: &Path) -> io::Result<BTreeSet<String>> {
    fn unless_gone<T>(result: io::Result<T>) -> io::Result<Option<T>> {
        match result {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) if error.raw_os_error() == Some(libc::ENODEV) => Ok(None),
            Err(error) if error.kind() == io::ErrorKind::NotADirectory => Ok(None),
            result => result.map(Some),
        }
    }
    let mut present = BTreeSet::new();
    for entry in unless_gone(fs::read_dir(folder))?.into_iter().flatten() {
        let name = unless_gone(fs::read_to_string(entry?.path().join("ibdev")))?;
        present.extend(name.map(|name| name.trim().to_owned()));
    }
    Ok(present)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_device_that_cannot_be_read_is_not_taken_for_gone() {
        let folder = tempfile::tempdir().unwrap();
        let path = |name| folder.path().join(name);
        assert_eq!(devices_in(&path("absent")).unwrap(), BTreeSet::new());

        fs::write(path("abi_version"), "6\n").unwrap();
        fs::create_dir(path("uverbs0")).unwrap();
        fs::write(path("uverbs0/ibdev"), "mlx5_0\n").unwrap();
        fs::create_dir(path("uverbs1")).unwrap();
        assert_eq!(devices_in(folder.path()).unwrap(), ["mlx5_0".to_owned()].into());

        fs::create_dir(path("uverbs1/ibdev")).unwrap();
        assert!(devices_in(folder.path()).is_err());
    }
}
