//! A made-up sysfs, for the files of adapters that no lab has.

mod adapter;
mod nodes;

use std::{
    collections::BTreeSet,
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use tempfile::TempDir;

use super::{Builder, compile};

pub(crate) use adapter::Adapter;

pub(crate) struct Sysfs(TempDir);

impl Sysfs {
    pub(crate) fn new() -> Self {
        Self(tempfile::Builder::new().prefix("weft-sysfs-").tempdir().unwrap())
    }

    /// Has a daemon read this one.
    pub(crate) fn serve(&self, builder: Builder) -> Builder {
        builder.set("sysfs", self.0.path().to_str().unwrap())
    }

    /// Has a daemon read this one, with a libibverbs that opens its devices and can only describe
    /// them.
    pub(crate) async fn serve_with_verbs(&self, builder: Builder) -> Builder {
        let preload = self.root().join("made_up_verbs.so");
        if !preload.exists() {
            compile("made_up_verbs.c", &preload, &[]).await;
        }
        self.serve(builder).env("LD_PRELOAD", preload).env("MADE_UP_SYSFS", self.root())
    }

    /// The devices that daemons have opened through that libibverbs.
    pub(crate) fn opened(&self) -> BTreeSet<String> {
        let log = fs::read_to_string(self.root().join("opened")).unwrap_or_default();
        log.lines().map(Into::into).collect()
    }

    pub(crate) fn root(&self) -> &Path {
        self.0.path()
    }

    /// Puts it in the kernel's place for a daemon, where libraries look.
    pub(crate) fn mount(&self, builder: Builder) -> Builder {
        let script = r#"mount --bind "$0/class" /sys/class && exec "$@""#;
        let root = self.0.path().to_str().unwrap();
        builder.prefix(["unshare", "--map-root-user", "--mount", "sh", "-c", script, root])
    }

    /// Adds a device with one active InfiniBand port.
    pub(crate) fn add(&self, device: &str) {
        for (file, text) in [
            ("link_layer", "InfiniBand"),
            ("state", "4: ACTIVE"),
            ("phys_state", "5: LinkUp"),
            ("rate", "200 Gb/sec (4X HDR)"),
            ("lid", "0x11"),
            ("sm_lid", "0x1"),
            ("counters/port_xmit_data", "1000"),
            ("counters/port_rcv_data", "2000"),
            ("counters/port_xmit_packets", "10"),
            ("counters/port_rcv_packets", "20"),
            ("counters/port_xmit_wait", "5"),
            ("counters/symbol_error", "3"),
            ("counters/link_downed", "0"),
            ("hw_counters/lifespan", "12"),
            ("hw_counters/np_cnp_sent", "6"),
            ("hw_counters/out_of_sequence", "7"),
        ] {
            self.write(device, file, text);
        }
    }

    /// Names the device's file in `/dev/infiniband`.
    pub(crate) fn offer_verbs(&self, device: &str, node: &str) {
        let folder = self.0.path().join("class/infiniband_verbs").join(node);
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join("ibdev"), format!("{device}\n")).unwrap();
    }

    /// Adds the files without which libibumad leaves a device out.
    pub(crate) fn complete_for_libibumad(&self, device: &str) {
        for (file, text) in [
            ("../../node_type", "1: CA"),
            ("../../node_guid", "0000:0000:0000:0001"),
            ("../../sys_image_guid", "0000:0000:0000:0001"),
            ("lid_mask_count", "0"),
            ("sm_sl", "0"),
            ("cap_mask", "0x0"),
            ("gids/0", "fe80:0000:0000:0000:0000:0000:0000:0001"),
            ("pkeys/0", "0xffff"),
        ] {
            self.write(device, file, text);
        }
    }

    /// Names the file in `/dev/infiniband` by which the device's port reaches its SA.
    pub(crate) fn offer_umad(&self, device: &str, node: &str) {
        let class = self.0.path().join("class/infiniband_mad");
        fs::create_dir_all(class.join(node)).unwrap();
        fs::write(class.join("abi_version"), "5\n").unwrap();
        fs::write(class.join(node).join("ibdev"), format!("{device}\n")).unwrap();
        fs::write(class.join(node).join("port"), "1\n").unwrap();
    }

    /// Replaces a file of the device's port, in one step.
    pub(crate) fn write(&self, device: &str, file: &str, text: &str) {
        self.put(self.path(device, file), text);
    }

    /// Replaces a file of the device's PCI function.
    pub(crate) fn write_pci(&self, device: &str, file: &str, text: &str) {
        self.put(format!("class/infiniband/{device}/device/{file}"), text);
    }

    /// Replaces a file of a network interface.
    pub(crate) fn write_net(&self, interface: &str, file: &str, text: &str) {
        self.put(format!("class/net/{interface}/{file}"), text);
    }

    /// Makes a link. Both paths are from the root.
    pub(crate) fn link(&self, from: impl AsRef<Path>, to: impl AsRef<Path>) {
        let from = self.root().join(from);
        fs::create_dir_all(from.parent().unwrap()).unwrap();
        symlink(self.root().join(to), from).unwrap();
    }

    /// Replaces any file, by its path from the root, in one step.
    pub(crate) fn put(&self, file: impl AsRef<Path>, text: &str) {
        let (path, draft) = (self.root().join(file), self.root().join("draft"));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&draft, format!("{text}\n")).unwrap();
        fs::rename(draft, path).unwrap();
    }

    pub(crate) fn path(&self, device: &str, file: &str) -> PathBuf {
        self.0.path().join(format!("class/infiniband/{device}/ports/1/{file}"))
    }
}
