//! What can be known of the devices without asking their firmware.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs, io,
    path::Path,
};

use super::{pci, roles};
use crate::{
    filter::Ignored,
    sysfs::{Sysfs, text},
};

#[derive(Default)]
pub(crate) struct Survey {
    /// Those that are ignored, bridges and `smi` devices.
    pub(crate) excluded: BTreeSet<String>,
    /// Each virtual function's physical function, if that is a device here.
    pub(crate) parents: BTreeMap<String, String>,
    pub(crate) physical_functions: BTreeMap<String, Function>,
}

pub(crate) struct Function {
    /// Its board and link layer.
    pub(crate) kind: [Option<String>; 2],
    /// Its PCI address without the function's number, or else its name.
    pub(crate) card: String,
}

impl Sysfs {
    pub(crate) fn survey(&self, ignored: &Ignored) -> io::Result<Survey> {
        let (adapters, excluded) = self.adapters(ignored)?;
        let function = |name: &str| self.device(name).join("device");
        let (virtuals, physicals): (Vec<_>, Vec<_>) =
            adapters.into_iter().partition(|name| function(name).join("physfn").exists());
        let by_function: BTreeMap<_, _> = physicals
            .iter()
            .filter_map(|name| Some((pci::folder(&function(name))?, name)))
            .collect();
        let parent = |name: String| {
            let parent =
                by_function.get(&fs::canonicalize(function(&name).join("physfn")).ok()?)?;
            Some((name, (*parent).clone()))
        };
        let describe = |name: &String| {
            let kind =
                ["board_id", "ports/1/link_layer"].map(|file| text(&self.device(name).join(file)));
            let card = pci::folder(&function(name)).and_then(|it| roles::slot(&it));
            (name.clone(), Function { kind, card: card.unwrap_or_else(|| name.clone()) })
        };
        Ok(Survey {
            excluded: excluded.into_iter().map(|(name, _)| name).collect(),
            parents: virtuals.into_iter().filter_map(parent).collect(),
            physical_functions: physicals.iter().map(describe).collect(),
        })
    }

    /// The devices that have verbs. One leaves this list as soon as its removal begins, and stays in
    /// [`Self::devices`] until it ends. An error, such as running out of descriptors, says nothing
    /// about the devices.
    pub fn verbs_devices(&self) -> io::Result<BTreeSet<String>> {
        devices_in(&self.0.join("class/infiniband_verbs"))
    }
}

fn devices_in(folder: &Path) -> io::Result<BTreeSet<String>> {
    fn unless_gone<T>(result: io::Result<T>) -> io::Result<Option<T>> {
        match result {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) if error.raw_os_error() == Some(nix::libc::ENODEV) => Ok(None),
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
