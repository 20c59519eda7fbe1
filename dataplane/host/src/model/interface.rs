//! The network interfaces of a port: its own, and the bonds and VLANs above them.

use std::{collections::BTreeSet, fs, path::PathBuf};

use weft_protocol::PortName;

use crate::sysfs::{GidEntry, Sysfs, hexadecimal, names_in, text};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface {
    pub name: String,
    pub kind: InterfaceKind,
    pub mtu: Option<u32>,
    /// It is enabled, and has a carrier.
    pub is_up: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum InterfaceKind {
    Ethernet,
    Bond {
        members: Vec<Member>,
    },
    Vlan {
        parent: Option<String>,
    },
    Ipoib {
        pkey: Option<u16>,
        is_connected_mode: bool,
    },
    /// A GID names it, and it is in another network namespace.
    Elsewhere,
}

/// One of a bond's interfaces.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Member {
    pub name: String,
    /// It has a link, and the bond uses it or would fail over to it.
    pub is_up: bool,
    /// It has a link all the same: LACP or the bond's own monitor has left it out.
    pub is_left_out: bool,
    pub rate_mbps: Option<u32>,
}

impl Sysfs {
    /// The port's own come first.
    pub(super) fn interfaces_of(&self, port: &PortName, gids: &[GidEntry]) -> Vec<Interface> {
        let net = self.device(&port.device).join("device/net");
        let index = port.number.saturating_sub(1).to_string();
        let is_own = |name: &String| {
            let file = |file| text(&net.join(name).join(file));
            // In switchdev mode, the functions' representors are here too, as `pf0vf1`.
            file("dev_port").as_ref() == Some(&index)
                && !file("phys_port_name").is_some_and(|it| it.contains("pf"))
        };
        let own: Vec<_> = names_in(&net).unwrap_or_default().into_iter().filter(is_own).collect();
        let bonds = own.iter().filter_map(|name| {
            let master = fs::read_link(self.net(name).join("master")).ok()?;
            let master = master.file_name()?.display().to_string();
            self.net(&master).join("bonding").is_dir().then_some(master)
        });
        let named = gids.iter().filter_map(|gid| gid.interface.clone());
        let mut seen = BTreeSet::new();
        let names = own.iter().cloned().chain(bonds).chain(named);
        names.filter(|name| seen.insert(name.clone())).map(|name| self.interface(name)).collect()
    }

    fn interface(&self, name: String) -> Interface {
        /// `ARPHRD_INFINIBAND`.
        const IPOIB: &str = "32";

        let folder = self.net(&name);
        let file = |file| text(&folder.join(file));
        let kind = if !folder.is_dir() {
            InterfaceKind::Elsewhere
        } else if let Some(members) = file("bonding/slaves") {
            let is_lacp = file("bonding/mode").is_some_and(|it| it.starts_with("802.3ad"));
            let members = members.split_whitespace().map(|name| self.member(name, is_lacp));
            InterfaceKind::Bond { members: members.collect() }
        } else if file("type").as_deref() == Some(IPOIB) {
            let pkey = file("pkey").as_deref().and_then(hexadecimal);
            let is_connected_mode = file("mode").as_deref() == Some("connected");
            InterfaceKind::Ipoib { pkey, is_connected_mode }
        } else if file("uevent").is_some_and(|it| it.lines().any(|line| line == "DEVTYPE=vlan")) {
            let links = names_in(&folder).unwrap_or_default();
            let parent = links.iter().find_map(|link| link.strip_prefix("lower_"));
            InterfaceKind::Vlan { parent: parent.map(Into::into) }
        } else {
            InterfaceKind::Ethernet
        };
        Interface { kind, mtu: self.interface_mtu(&name), is_up: self.has_carrier(&name), name }
    }

    fn member(&self, name: &str, is_lacp: bool) -> Member {
        let says = |file, word| {
            text(&self.net(name).join("bonding_slave").join(file)).as_deref() == Some(word)
        };
        // In other modes, a backup is a spare that works.
        let is_refused = says("mii_status", "down") || is_lacp && says("state", "backup");
        let has_carrier = self.has_carrier(name);
        Member {
            name: name.into(),
            is_up: has_carrier && !is_refused,
            is_left_out: has_carrier && is_refused,
            // It is -1 without a link.
            rate_mbps: text(&self.net(name).join("speed")).and_then(|it| it.parse().ok()),
        }
    }

    /// The file cannot be read while the interface is disabled.
    fn has_carrier(&self, name: &str) -> bool {
        text(&self.net(name).join("carrier")).as_deref() == Some("1")
    }

    fn net(&self, name: &str) -> PathBuf {
        self.0.join("class/net").join(name)
    }
}
