//! Judges whether each device can be opened, and each port used. It does no I/O.

use weft_base::findings::Report;
use weft_client::hostlist;
use weft_host::{
    model::{Device, DeviceKind, Exclusion, InterfaceKind, Node, Port},
    sysfs::{GidEntry, LinkLayer, PortState},
};

use super::{
    expect::{Expected, NO_MANAGER, Standing, Standings},
    findings::Kind,
    inventory::{Inventory, Obstacle, RDMA_CM},
    links::{self, LinkFinding},
    rates::describe_rate,
};

/// The largest that InfiniBand and RoCE have.
const FULL_MTU: u32 = 4096;
const DOWN: &str = "the link is down";

pub(super) fn check(report: &mut Report, inventory: &Inventory, expected: &Expected) -> Standings {
    let mut standings = Standings::new();
    for device in &inventory.node.devices {
        let obstacle = inventory.obstacles.get(&device.name);
        let usable = check_device(report, device, obstacle);
        // An adapter whose firmware has crashed cannot be opened, and its ports are down.
        let is_own = !matches!(obstacle, Some(Obstacle::Spare | Obstacle::NoNode(_)));
        let mut unheard = Report::default();
        let report = if inventory.is_for_guests(device) { &mut unheard } else { &mut *report };
        for port in device.ports.iter().filter(|port| !port.is_representor()) {
            let judge = |()| check_port(report, inventory, expected, device, port);
            let has_worked = inventory.past.records.present.contains_key(&port.link.name);
            let is_lost = is_own && has_worked && !port.is_active();
            let usable = if is_lost { Ok(()) } else { usable };
            standings.insert(port.link.name.clone(), usable.map_or_else(Standing::Unusable, judge));
        }
    }
    links::check(report, inventory, expected);
    list_unjudged(report, inventory);
    if let Some(error) = &inventory.rdma_cm
        && inventory.open_devices().any(|device| device.kind != DeviceKind::Efa)
    {
        report.find(Kind::NoRdmaCm, RDMA_CM, format!("no connection can use verbs: {error}"));
    }
    standings
}

/// The error says why its ports cannot be used.
fn check_device(
    report: &mut Report,
    device: &Device,
    obstacle: Option<&Obstacle>,
) -> Result<(), &'static str> {
    let (kind, why) = match obstacle {
        None if device.kind == DeviceKind::Iwarp => {
            let why = "the device is neither InfiniBand nor RoCE";
            let message = format!("{why}, so messages and connections use sockets");
            report.find(Kind::NoDatagrams, &device.name, message);
            return Err(why);
        }
        None => return Ok(()),
        Some(Obstacle::Spare) if device.is_idle() => return Err(DOWN),
        Some(Obstacle::Spare) => return Err("its device cannot be opened"),
        Some(Obstacle::NoVerbs) => (Kind::NoVerbs, "the kernel offers no verbs for it".into()),
        Some(Obstacle::NoNode(node)) => (Kind::NoNode, format!("{} is missing", node.display())),
        Some(Obstacle::Refused(node, error)) => {
            (Kind::NoAccess, format!("{}: {error}", node.display()))
        }
        Some(Obstacle::NoProvider(error)) => {
            (Kind::NoProvider, error.clone().unwrap_or("libibverbs does not offer it".into()))
        }
    };
    report.find(kind, &device.name, format!("the device cannot be opened: {why}"));
    Err("its device cannot be opened")
}

fn check_port(
    report: &mut Report,
    inventory: &Inventory,
    expected: &Expected,
    device: &Device,
    port: &Port,
) -> Standing {
    let (link, name) = (&port.link, &port.link.name);
    let has_worked = inventory.past.records.present.contains_key(name);
    let is_required = has_worked && expected.covers(name);
    match link.state {
        PortState::Active => {}
        PortState::Initializing | PortState::Armed if link.layer == LinkLayer::InfiniBand => {
            match is_required {
                true => report.find(
                    LinkFinding::Unconfigured,
                    name,
                    format!("it worked earlier, but now {NO_MANAGER}"),
                ),
                false => report.find(Kind::NoSubnetManager, name, NO_MANAGER),
            }
            return Standing::Unusable(NO_MANAGER);
        }
        PortState::Unknown if is_required => {
            let why = "its state cannot be read";
            report.find(Kind::Unfinished, name, format!("it worked earlier, but now {why}"));
            return Standing::Unusable(why);
        }
        state => {
            let physical = link.physical_state.as_deref().unwrap_or("unknown");
            let message = format!("{DOWN}, and its physical state is {physical}");
            if is_required && state == PortState::Down {
                report.find(
                    LinkFinding::Lost,
                    name,
                    format!("it worked earlier, but now {message}"),
                );
            } else if has_worked
                || expected.covers(name) && seems_cabled(&inventory.node, device, port)
            {
                report.find(Kind::PortDown, name, message);
            } else {
                report.pass(name, "unused: it has not been seen to work");
            }
            return Standing::Unusable(DOWN);
        }
    }
    let mtu = inventory.mtus.get(name).copied();
    let mut facts = vec!["active".to_owned(), describe_rate(link)];
    facts.extend(mtu.map(|mtu| format!("MTU {mtu}")));
    facts.extend(link.lid.map(|lid| format!("LID {lid}")));
    if !port.pkeys.is_empty() {
        let keys: Vec<_> = port.pkeys.iter().map(|key| format!("{key:#06x}")).collect();
        facts.push(format!("P_Keys {}", keys.join(" ")));
    }
    if link.layer == LinkLayer::Other {
        facts.push("neither InfiniBand nor RoCE, so weft's own traffic uses sockets".into());
    }
    report.pass(name, facts.join(", "));
    if let Some(partner) = inventory.node.bond_partner(port) {
        report.pass(name, format!("it stands by for {}, in one bond", partner.link.name));
    } else if link.layer == LinkLayer::Ethernet {
        port.gids.iter().for_each(|gid| report.pass(name, describe_gid(port, gid)));
        let has_gid = port.gids.iter().any(|gid| gid.is_roce_v2);
        let why = "the port has no RoCE v2 GID";
        match (port.works(), is_required, has_gid) {
            (true, ..) => {}
            (_, true, _) => {
                let message =
                    "it worked earlier, but now it has no RoCE v2 GID that can be routed to";
                report.find(LinkFinding::AddressLost, name, message);
            }
            (.., true) => report.find(Kind::LinkLocalGid, name, "its GIDs are all link-local"),
            _ => report.find(Kind::NoGid, name, why),
        }
        if !has_gid {
            return Standing::Unusable(why);
        }
        if let Some(mtu) = mtu.filter(|&mtu| mtu < FULL_MTU) {
            let message = format!("its MTU is {mtu}, and RoCE allows {FULL_MTU}");
            report.find(Kind::SmallMtu, name, message);
        }
    }
    Standing::Usable { rate_mbps: link.rate_mbps, mtu }
}

/// Whether a port that has never been seen up is likely meant to be: the node has no other, or
/// three in four of the ports in its place on the same board are up.
fn seems_cabled(node: &Node, device: &Device, port: &Port) -> bool {
    let place = |device: &Device, port: &Port| {
        let function = device.address().and_then(|address| address.chars().last());
        (function, port.link.name.number, port.link.layer)
    };
    let others = node.twin_devices(device).flat_map(|it| it.ports.iter().map(move |its| (it, its)));
    let (up, down): (Vec<_>, Vec<_>) = others
        .filter(|(twin, its)| place(twin, its) == place(device, port))
        .partition(|(_, its)| its.is_active());
    let is_disabled = port.link.layer == LinkLayer::InfiniBand
        && port.link.physical_state.as_deref() == Some("Disabled");
    !node.ports().any(|(_, port)| port.is_active())
        || !is_disabled && !device.is_virtual_function() && up.len() >= 3 * (down.len() + 1)
}

fn describe_gid(port: &Port, gid: &GidEntry) -> String {
    let version = if gid.is_roce_v2 { 2 } else { 1 };
    let entry =
        format!("RoCE v{version} GID {} at index {}", gid.address.to_canonical(), gid.index);
    let Some(name) = &gid.interface else { return entry };
    let kind = match port.interfaces.iter().find(|it| it.name == *name).map(|it| &it.kind) {
        Some(InterfaceKind::Vlan { parent: Some(parent) }) => format!(", a VLAN of {parent}"),
        Some(InterfaceKind::Bond { members }) => {
            let members: Vec<_> = members.iter().map(|member| &*member.name).collect();
            format!(", a bond of {}", members.join(" and "))
        }
        Some(InterfaceKind::Elsewhere) => ", in another network namespace".into(),
        _ => String::new(),
    };
    format!("{entry}, on {name}{kind}")
}

/// One line for each sort of device that the doctor passes over.
fn list_unjudged(report: &mut Report, inventory: &Inventory) {
    let Inventory { node, .. } = inventory;
    let excluded = |wanted| {
        node.excluded.iter().filter(|it| it.1 == wanted).map(|it| &*it.0).collect::<Vec<_>>()
    };
    let is_spare = |it: &&Device| {
        inventory.is_for_guests(it)
            || matches!(inventory.obstacles.get(&it.name), Some(Obstacle::Spare))
    };
    let spare = node.devices.iter().filter(is_spare).map(|device| &*device.name).collect();
    for (names, what) in [
        (excluded(Exclusion::Ignored), "left alone: in ports.ignore"),
        (excluded(Exclusion::Bridge), "left alone: an NVSwitch bridge"),
        (excluded(Exclusion::Smi), "left alone: for subnet management"),
        (spare, "not judged: virtual functions for containers or guests"),
    ] {
        if !names.is_empty() {
            report.pass(hostlist::fold(names), what);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::ErrorKind;

    use super::*;
    use crate::features::doctor::samples::{adapter, node, roce};

    fn changed(mut device: Device, change: impl FnOnce(&mut Port)) -> Device {
        change(&mut device.ports[0]);
        device
    }

    fn down(number: u8) -> Device {
        changed(adapter(number), |port| port.link.state = PortState::Down)
    }

    /// The findings, and the devices whose ports can be used.
    fn judge(inventory: Inventory) -> (Vec<String>, Vec<String>) {
        let mut report = Report::default();
        let standings = check(&mut report, &inventory, &Expected::default());
        let usable = standings.iter().filter(|(_, it)| matches!(it, Standing::Usable { .. }));
        (report.summary(), usable.map(|(name, _)| name.device.clone()).collect())
    }

    fn of(devices: impl IntoIterator<Item = Device>) -> Inventory {
        Inventory { node: node(devices), ..Inventory::default() }
    }

    #[test]
    fn each_device_that_falls_short_gets_one_finding_and_the_rest_work() {
        let mut inventory = of((0..5).map(roce));
        inventory.node.devices[4].kind = DeviceKind::Iwarp;
        inventory.obstacles.extend([
            ("mlx5_1".into(), Obstacle::NoNode("uverbs1".into())),
            (
                "mlx5_2".into(),
                Obstacle::Refused("uverbs2".into(), ErrorKind::PermissionDenied.into()),
            ),
            ("mlx5_3".into(), Obstacle::NoProvider(None)),
        ]);
        let (findings, usable) = judge(inventory);
        assert_eq!(
            findings,
            [
                "device.no_node mlx5_1",
                "device.no_access mlx5_2",
                "device.no_provider mlx5_3",
                "device.no_datagrams mlx5_4",
            ]
        );
        assert_eq!(usable, ["mlx5_0"]);
    }

    #[test]
    fn a_port_that_has_worked_is_lost_even_if_its_device_no_longer_opens() {
        let with = |obstacle| {
            let mut inventory = of([down(0), adapter(1)]);
            inventory.past.records.observe(&node([adapter(0), adapter(1)]), "");
            inventory.obstacles.insert("mlx5_0".into(), obstacle);
            judge(inventory).0
        };
        assert_eq!(
            with(Obstacle::NoProvider(None)),
            ["device.no_provider mlx5_0", "port.lost mlx5_0:1"]
        );
        // A pod sees the devices that it was not given.
        assert_eq!(with(Obstacle::NoNode("uverbs0".into())), ["device.no_node mlx5_0"]);
    }

    #[test]
    fn a_gid_is_found_by_address_and_type_among_holes() {
        let (findings, usable) = judge(of([
            roce(0),
            changed(roce(1), |port| port.gids.truncate(2)),
            changed(roce(2), |port| port.gids.retain(|gid| !gid.is_roce_v2)),
        ]));
        assert_eq!(findings, ["gid.link_local_only mlx5_1:1", "gid.missing mlx5_2:1"]);
        assert_eq!(usable, ["mlx5_0", "mlx5_1"]);
    }

    #[test]
    fn a_link_without_a_subnet_manager_is_told_from_one_that_is_down() {
        let waiting = changed(adapter(1), |port| port.link.state = PortState::Initializing);
        let (findings, usable) = judge(of([down(0), waiting]));
        assert_eq!(findings, ["port.down mlx5_0:1", "port.no_sm mlx5_1:1"]);
        assert!(usable.is_empty());
    }

    #[test]
    fn a_port_that_was_never_up_is_named_only_if_nearly_all_of_its_like_are() {
        let among = |up: u8| judge(of((1..=up).map(adapter).chain([down(0)]))).0;
        assert!(among(2).is_empty());
        assert_eq!(among(3), ["port.down mlx5_0:1"]);
    }
}
