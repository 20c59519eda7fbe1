//! Reads the model from sysfs.

use std::io;

use super::{Device, DeviceKind, Exclusion, Node, Pci, Port, Role};
use crate::{
    filter::Ignored,
    sysfs::{Link, LinkLayer, PortState, Sysfs, hexadecimal, names_in, text},
};

const AMAZON: &str = "0x1d0f";

impl Sysfs {
    /// The whole model. Each P_Key is a command to firmware, so it suits no hot path.
    pub fn node(&self, ignored: &Ignored) -> io::Result<Node> {
        let mut node = self.outlines(ignored)?;
        let ports = node.devices.iter_mut().flat_map(|device| &mut device.ports);
        for port in ports.filter(|port| port.is_active()) {
            port.pkeys = self.pkeys(&port.link);
        }
        Ok(node)
    }

    /// The model without its P_Keys.
    pub fn outlines(&self, ignored: &Ignored) -> io::Result<Node> {
        let (adapters, excluded) = self.adapters(ignored)?;
        let devices = adapters.into_iter().map(|name| self.outline(name, ignored)).collect();
        Ok(Node { devices, excluded })
    }

    /// The names of the devices that weft may read and open, and the others with the reason.
    #[expect(clippy::type_complexity, reason = "the two halves of a `Node`")]
    pub fn adapters(
        &self,
        ignored: &Ignored,
    ) -> io::Result<(Vec<String>, Vec<(String, Exclusion)>)> {
        let (left, names): (Vec<_>, Vec<_>) =
            self.devices()?.into_iter().partition(|name| self.is_ignored(name, ignored));
        let mut excluded: Vec<_> = left.into_iter().map(|it| (it, Exclusion::Ignored)).collect();
        let mut adapters = Vec::new();
        for (name, role) in self.roles(&names) {
            match role {
                Role::Adapter => adapters.push(name),
                Role::Bridge => excluded.push((name, Exclusion::Bridge)),
                Role::Smi => excluded.push((name, Exclusion::Smi)),
            }
        }
        Ok((adapters, excluded))
    }

    /// One device, without its P_Keys.
    pub fn outline(&self, name: String, ignored: &Ignored) -> Device {
        let folder = self.device(&name);
        let file = |file| text(&folder.join(file)).filter(|it| !it.is_empty());
        let pci = Pci::read(&folder.join("device"));
        let is_virtual = pci.as_ref().is_some_and(|pci| pci.physical_function.is_some());
        let port = |link: Link| {
            let (mut gids, mut interfaces) = (Vec::new(), Vec::new());
            if !is_virtual || link.state == PortState::Active {
                gids = self.gids(&link.name);
                interfaces = self.interfaces_of(&link.name, &gids);
            }
            Port { link, gids, pkeys: Vec::new(), interfaces }
        };
        let names = self.port_names(&name).into_iter().filter(|port| !ignored.has_port(port));
        let ports = names.map(|name| port(self.link(name))).collect();
        let kind = if self.is_iwarp(&name) {
            DeviceKind::Iwarp
        } else if file("device/vendor").as_deref() == Some(AMAZON) {
            DeviceKind::Efa
        } else {
            DeviceKind::Standard
        };
        let (model, board, firmware) = (file("hca_type"), file("board_id"), file("fw_ver"));
        let guid = self.node_guid(&name).filter(|&guid| guid != 0);
        Device { name, kind, guid, model, board, firmware, pci, ports }
    }

    /// Whether a device is a virtual function that nobody has brought up.
    pub fn is_idle(&self, device: &str) -> bool {
        self.device(device).join("device/physfn").exists()
            && self.links(device).iter().all(|link| link.state != PortState::Active)
    }

    /// By its own name, or because each of its ports is.
    fn is_ignored(&self, device: &str, ignored: &Ignored) -> bool {
        let has_each_port = || self.port_names(device).iter().all(|port| ignored.has_port(port));
        ignored.has_device(device)
            || ignored.ports.iter().any(|port| port.device == device) && has_each_port()
    }

    fn pkeys(&self, link: &Link) -> Vec<u16> {
        if link.layer != LinkLayer::InfiniBand {
            return Vec::new();
        }
        let folder = self.port(&link.name).join("pkeys");
        let slots = names_in(&folder).map_or(0, |names| names.len());
        let keys = (0..slots).filter_map(|at| hexadecimal(&text(&folder.join(at.to_string()))?));
        // An empty entry is zero apart from its membership bit.
        keys.filter(|key| key & 0x7fff != 0).collect()
    }
}
