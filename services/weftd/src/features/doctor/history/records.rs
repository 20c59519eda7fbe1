//! Which ports have worked, and the best that each has done. It does no I/O.
//!
//! A port is known by its node GUID or its PCI address, so it may change its name. A different
//! board in its slot starts afresh. So does a node on which ports work and none of the known ones
//! is found, as after its disk was cloned.

use std::{collections::BTreeMap, mem};

use weft::PortName;
use weft_host::model::{Device, Node, PcieLink, Port};

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Record {
    pub(crate) port: PortName,
    pub(crate) guid: Option<u64>,
    /// Of a physical function. Only a port that has one is missed when it goes.
    pub(crate) address: Option<String>,
    /// The board and the link layer. With others, the port starts afresh.
    pub(crate) hardware: String,
    /// Of a bond, that of its slowest member while it had the most.
    pub(crate) rate_mbps: Option<u32>,
    pub(crate) pcie: Option<PcieLink>,
    /// Of a bond, the most members that have had a link at once.
    pub(crate) members: u32,
    /// The kernel's id of the last boot in which it worked, as a bond with all those members.
    pub(crate) boot: String,
}

#[derive(Clone, Default)]
pub(crate) struct Records {
    pub(crate) present: BTreeMap<PortName, Record>,
    /// Those whose device is not on the node.
    pub(crate) missing: Vec<Record>,
}

impl Records {
    pub(super) fn all(&self) -> Vec<Record> {
        self.present.values().chain(&self.missing).cloned().collect()
    }

    /// Whether a port has yet to work as it did before this boot.
    pub(super) fn has_some_from_before(&self, boot: &str) -> bool {
        self.present.values().chain(&self.missing).any(|record| record.boot != boot)
    }

    pub(super) fn forget(&mut self, is_ignored: impl Fn(&PortName) -> bool) {
        self.present.retain(|name, _| !is_ignored(name));
        self.missing.retain(|record| !is_ignored(&record.port));
    }

    pub(crate) fn observe(&mut self, node: &Node, boot: &str) {
        self.missing.extend(mem::take(&mut self.present).into_values());
        // Ports work here, and none of those recorded: the state folder is a copy of another node's.
        let is_here =
            |it: &Record| it.guid.is_none() || node.devices.iter().any(|own| own.guid == it.guid);
        if node.ports().any(|(_, port)| port.works()) && !self.missing.iter().any(is_here) {
            self.missing.clear();
        }
        // Names shift when a device is lost, and PCI addresses when a card is added. A card that
        // is replaced keeps only its address.
        let tests: [fn(&Record, &Record) -> bool; 3] = [
            |old, new| old.guid.is_some() && old.guid == new.guid,
            |old, new| old.address.is_some() && old.address == new.address,
            |old, new| (&old.port, old.guid, &old.address) == (&new.port, new.guid, &new.address),
        ];
        let now: Vec<_> =
            node.ports().map(|(device, port)| Record::of(device, port, boot)).collect();
        for is_same in tests {
            for new in &now {
                let is_its = |old: &Record| old.port.number == new.port.number && is_same(old, new);
                if !self.present.contains_key(&new.port)
                    && let Some(at) = self.missing.iter().position(is_its)
                {
                    let old = Record { port: new.port.clone(), ..self.missing.remove(at) };
                    if old.hardware == new.hardware {
                        self.present.insert(new.port.clone(), old);
                    }
                }
            }
        }
        for ((_, port), new) in node.ports().zip(now).filter(|((_, port), _)| port.works()) {
            let best = match self.present.remove(&new.port) {
                Some(old) => new.improved_by(old, port.bond().is_some()),
                None => new,
            };
            self.present.insert(best.port.clone(), best);
        }
        self.missing
            .retain(|record| record.address.as_deref().is_some_and(|it| !is_in_bond(node, it)));
    }
}

impl Record {
    fn of(device: &Device, port: &Port, boot: &str) -> Self {
        let members = port.bond().map(|(_, members)| members.iter().filter(|it| it.is_up));
        Self {
            port: port.link.name.clone(),
            guid: device.guid,
            address: device.address().filter(|_| !device.is_virtual_function()).map(Into::into),
            hardware: format!("{} {:?}", device.board.as_deref().unwrap_or(""), port.link.layer),
            rate_mbps: match members.clone() {
                Some(members) => members.filter_map(|it| it.rate_mbps).min(),
                None => port.link.rate_mbps,
            },
            pcie: device.pci.as_ref().and_then(|pci| pci.link),
            members: members.map_or(0, Iterator::count) as u32,
            boot: boot.into(),
        }
    }

    fn improved_by(mut self, old: Self, is_bond: bool) -> Self {
        if is_bond && self.members < old.members {
            (self.members, self.rate_mbps, self.boot) = (old.members, old.rate_mbps, old.boot);
        } else if self.members == old.members {
            self.rate_mbps = self.rate_mbps.max(old.rate_mbps);
        }
        // Another slot may be narrower.
        if self.address == old.address {
            self.pcie = self.pcie.into_iter().chain(old.pcie).max_by_key(|link| link.megabits());
        }
        self
    }
}

/// An adapter that bonds its ports shows one device for all of its functions.
fn is_in_bond(node: &Node, address: &str) -> bool {
    let card = address.rsplit_once('.').map(|(card, _)| card);
    node.ports().any(|(device, port)| port.bond().is_some() && device.card() == card)
}

#[cfg(test)]
mod tests {
    use weft_host::sysfs::PortState;

    use super::*;
    use crate::features::doctor::samples::{adapter, bond, node};

    fn after(nodes: &[Node]) -> Records {
        let mut records = Records::default();
        nodes.iter().for_each(|node| records.observe(node, ""));
        records
    }

    fn missing(records: &Records) -> Vec<&str> {
        records.missing.iter().filter_map(|record| record.address.as_deref()).collect()
    }

    fn rated(number: u8, gigabits: u32) -> Device {
        let mut device = adapter(number);
        device.ports[0].link.rate_mbps = Some(gigabits * 1000);
        device
    }

    #[test]
    fn a_lost_adapter_is_known_by_its_address_though_the_next_has_taken_its_name() {
        let mut renamed = rated(2, 200);
        (renamed.name, renamed.ports[0].link.name.device) = ("mlx5_1".into(), "mlx5_1".into());
        let whole = node([adapter(0), adapter(1), rated(2, 200)]);
        let mut records = after(&[whole.clone(), node([adapter(0), renamed])]);
        assert_eq!(missing(&records), ["0000:01:00.0"]);
        assert_eq!(records.present[&"mlx5_1:1".parse().unwrap()].rate_mbps, Some(200_000));
        records.observe(&whole, "");
        assert!(records.missing.is_empty());
    }

    #[test]
    fn a_card_that_is_replaced_moved_or_bonded_is_not_missing() {
        let (mut replaced, mut moved) = (adapter(0), adapter(1));
        replaced.guid = Some(99);
        moved.pci = adapter(7).pci;
        let before = node([adapter(0), adapter(1)]);
        assert!(after(&[before, node([replaced, moved])]).missing.is_empty());

        let mut second = adapter(1);
        second.pci.as_mut().unwrap().address = "0000:00:00.1".into();
        let records = after(&[node([adapter(0), second]), node([bond(0, [true, true])])]);
        assert!(records.missing.is_empty());
    }

    #[test]
    fn another_nodes_past_and_another_boards_are_forgotten() {
        let mut other = adapter(7);
        other.guid = Some(99);
        let cloned = after(&[node([adapter(0), adapter(1)]), node([other])]);
        assert_eq!((cloned.present.len(), cloned.missing.len()), (1, 0));

        let mut uncabled = adapter(1);
        (uncabled.board, uncabled.ports[0].link.state) = (Some("other".into()), PortState::Down);
        let replaced = after(&[node([adapter(0), adapter(1)]), node([adapter(0), uncabled])]);
        assert_eq!((replaced.present.len(), replaced.missing.len()), (1, 0));
    }

    #[test]
    fn only_a_port_that_works_is_recorded() {
        let mut down = adapter(0);
        down.ports[0].link.state = PortState::Down;
        assert!(after(&[node([down.clone()])]).present.is_empty());
        assert_eq!(after(&[node([adapter(0)]), node([down])]).present.len(), 1);
    }
}
