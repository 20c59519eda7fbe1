//! Judges the devices and their ports. It does no I/O.

use std::net::{IpAddr, Ipv6Addr};

use weft_base::findings::Report;
use weft_host::sysfs::{GidEntry, LinkLayer, PortState};

use super::{
    expect::{Standing, Standings, gigabits},
    findings::Kind,
    inventory::{Device, Inventory, Obstacle, Port, RDMA_CM},
};

/// The largest that InfiniBand and RoCE have.
const FULL_MTU: u32 = 4096;

pub(super) fn check(report: &mut Report, inventory: &Inventory) -> Standings {
    let mut standings = Standings::new();
    for device in &inventory.devices {
        let usable = check_device(report, device);
        for port in &device.ports {
            let standing = usable.map_or_else(Standing::Unusable, |()| check_port(report, port));
            standings.insert(port.link.name.clone(), standing);
        }
    }
    if let (Some(error), Some(_)) = (&inventory.rdma_cm, inventory.open_devices().next()) {
        report.find(Kind::NoRdmaCm, RDMA_CM, format!("no connection can use verbs: {error}"));
    }
    standings
}

/// The error says why its ports cannot be used.
fn check_device(report: &mut Report, device: &Device) -> Result<(), &'static str> {
    let Some(obstacle) = &device.obstacle else {
        let has_no_layer = |port: &Port| port.link.layer == LinkLayer::Other;
        if !device.is_iwarp && !device.ports.iter().any(has_no_layer) {
            return Ok(());
        }
        let why = "the device is neither InfiniBand nor RoCE";
        let message = format!("{why}, so messages and connections use sockets");
        report.find(Kind::NoDatagrams, &device.name, message);
        return Err(why);
    };
    let (kind, why) = match obstacle {
        Obstacle::NoVerbs => (Kind::NoVerbs, "the kernel offers no verbs for it".into()),
        Obstacle::NoNode(node) => (Kind::NoNode, format!("{} is missing", node.display())),
        Obstacle::Refused(node, error) => (Kind::NoAccess, format!("{}: {error}", node.display())),
        Obstacle::NoProvider(error) => {
            (Kind::NoProvider, error.clone().unwrap_or("libibverbs does not offer it".into()))
        }
    };
    report.find(kind, &device.name, format!("the device cannot be opened: {why}"));
    Err("its device cannot be opened")
}

fn check_port(report: &mut Report, port: &Port) -> Standing {
    let Port { link, mtu, gids } = port;
    let name = &link.name;
    match link.state {
        PortState::Active => {}
        PortState::Initializing | PortState::Armed if link.layer == LinkLayer::InfiniBand => {
            let why = "the link is up, and no subnet manager has configured it";
            report.find(Kind::NoSubnetManager, name, why);
            return Standing::Unusable(why);
        }
        _ => {
            let physical = link.physical_state.as_deref().unwrap_or("unknown");
            let message = format!("the link is down, and its physical state is {physical}");
            report.find(Kind::PortDown, name, message);
            return Standing::Unusable("the link is down");
        }
    }
    let mut facts = vec!["active".to_owned()];
    facts.extend(link.rate_mbps.map(gigabits));
    facts.extend(mtu.map(|mtu| format!("MTU {mtu}")));
    facts.extend(link.lid.map(|lid| format!("LID {lid}")));
    if link.layer == LinkLayer::Ethernet {
        let Some(gid) = best_roce_gid(gids) else {
            let why = "the port has no RoCE v2 GID";
            report.find(Kind::NoGid, name, why);
            return Standing::Unusable(why);
        };
        let address = gid.address.to_canonical();
        facts.push(format!("RoCE v2 GID {address} at index {}", gid.index));
        if is_link_local(gid.address) {
            report.find(
                Kind::LinkLocalGid,
                name,
                format!("its best GID, {address}, is link-local"),
            );
        }
        if let Some(mtu) = mtu.filter(|&mtu| mtu < FULL_MTU) {
            report.find(
                Kind::SmallMtu,
                name,
                format!("its MTU is {mtu}, and RoCE allows {FULL_MTU}"),
            );
        }
    }
    report.pass(name, facts.join(", "));
    Standing::Usable { rate_mbps: link.rate_mbps, mtu: *mtu }
}

/// By address and type, wherever it is in the table.
fn best_roce_gid(table: &[GidEntry]) -> Option<&GidEntry> {
    let rank = |gid: &&GidEntry| {
        (is_link_local(gid.address), gid.address.to_canonical().is_ipv6(), gid.index)
    };
    table.iter().filter(|gid| gid.is_roce_v2).min_by_key(rank)
}

fn is_link_local(gid: Ipv6Addr) -> bool {
    match gid.to_canonical() {
        IpAddr::V4(address) => address.is_link_local(),
        IpAddr::V6(address) => address.is_unicast_link_local(),
    }
}

#[cfg(test)]
mod tests {
    use std::io::ErrorKind;

    use super::*;
    use weft_host::sysfs::Link;

    fn gid(index: u32, address: &str, is_roce_v2: bool) -> GidEntry {
        GidEntry { index, address: address.parse().unwrap(), is_roce_v2, interface: None }
    }

    /// A healthy RoCE device, until `change` has its way.
    fn device(name: &str, change: impl FnOnce(&mut Device)) -> Device {
        let link = Link {
            name: format!("{name}:1").parse().unwrap(),
            layer: LinkLayer::Ethernet,
            state: PortState::Active,
            physical_state: None,
            rate_mbps: Some(100_000),
            lanes: None,
            speed: None,
            lid: None,
            sm_lid: None,
        };
        let gids = vec![
            gid(1, "fe80::1", true),
            gid(6, "::ffff:192.0.2.1", false),
            gid(41, "::ffff:192.0.2.1", true),
        ];
        let ports = vec![Port { link, mtu: Some(4096), gids }];
        let mut device = Device { name: name.into(), obstacle: None, is_iwarp: false, ports };
        change(&mut device);
        device
    }

    fn judge(devices: Vec<Device>) -> (Report, Vec<String>) {
        let mut report = Report::default();
        let standings = check(&mut report, &Inventory { devices, rdma_cm: None });
        let usable = standings.iter().filter(|(_, it)| matches!(it, Standing::Usable { .. }));
        let usable = usable.map(|(name, _)| name.device.clone()).collect();
        (report, usable)
    }

    #[test]
    fn each_device_that_falls_short_gets_one_finding_and_the_rest_work() {
        let denied = Obstacle::Refused("uverbs2".into(), ErrorKind::PermissionDenied.into());
        let (report, usable) = judge(vec![
            device("good", |_| {}),
            device("hosts", |it| it.obstacle = Some(Obstacle::NoNode("uverbs1".into()))),
            device("roots", |it| it.obstacle = Some(denied)),
            device("odd", |it| it.obstacle = Some(Obstacle::NoProvider(None))),
            device("iwarp", |it| (it.is_iwarp, it.ports[0].gids) = (true, Vec::new())),
            device("efa", |it| it.ports[0].link.layer = LinkLayer::Other),
        ]);
        assert_eq!(
            report.summary(),
            [
                "device.no_node hosts",
                "device.no_access roots",
                "device.no_provider odd",
                "device.no_datagrams iwarp",
                "device.no_datagrams efa"
            ]
        );
        assert_eq!(usable, ["good"]);
    }

    #[test]
    fn a_gid_is_found_by_address_and_type_among_holes() {
        let (report, usable) = judge(vec![
            device("holes", |_| {}),
            device("local", |it| it.ports[0].gids.truncate(2)),
            device("v1", |it| it.ports[0].gids.retain(|gid| !gid.is_roce_v2)),
        ]);
        assert!(report.0.passed[0].message.ends_with("GID 192.0.2.1 at index 41"));
        assert_eq!(report.summary(), ["gid.link_local_only local:1", "gid.missing v1:1"]);
        assert_eq!(usable, ["holes", "local"]);
    }

    #[test]
    fn a_link_without_a_subnet_manager_is_told_from_one_that_is_down() {
        let (report, usable) = judge(vec![
            device("down", |it| it.ports[0].link.state = PortState::Down),
            device("init", |it| {
                let link = &mut it.ports[0].link;
                (link.layer, link.state) = (LinkLayer::InfiniBand, PortState::Initializing);
            }),
        ]);
        assert_eq!(report.summary(), ["port.down down:1", "port.no_sm init:1"]);
        assert!(usable.is_empty());
    }
}
