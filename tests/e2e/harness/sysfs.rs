//! A made-up sysfs, for the files of adapters that no lab has.

use std::{fs, path::PathBuf};

use tempfile::TempDir;

use super::Builder;

pub(crate) struct Sysfs(TempDir);

impl Sysfs {
    pub(crate) fn new() -> Self {
        Self(tempfile::Builder::new().prefix("weft-sysfs-").tempdir().unwrap())
    }

    /// Has a daemon read this one.
    pub(crate) fn serve(&self, builder: Builder) -> Builder {
        builder.set("sysfs", self.0.path().to_str().unwrap())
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

    /// Replaces a file of the device's port, in one step.
    pub(crate) fn write(&self, device: &str, file: &str, text: &str) {
        let (path, draft) = (self.path(device, file), self.0.path().join("draft"));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&draft, format!("{text}\n")).unwrap();
        fs::rename(draft, path).unwrap();
    }

    pub(crate) fn path(&self, device: &str, file: &str) -> PathBuf {
        self.0.path().join(format!("class/infiniband/{device}/ports/1/{file}"))
    }
}
