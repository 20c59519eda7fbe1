//! Healthy devices for the tests of the doctor's judgements.

use weft_host::{
    model::{Device, Interface, InterfaceKind, Member, Node, Pci, PcieLink, Port},
    sysfs::{GidEntry, Link, LinkLayer, PortState},
};

pub(super) fn node(devices: impl IntoIterator<Item = Device>) -> Node {
    Node { devices: devices.into_iter().collect(), excluded: Vec::new() }
}

/// `mlx5_NUMBER`, on the PCI bus of that number, with one InfiniBand port at 400 Gb/s.
pub(super) fn adapter(number: u8) -> Device {
    let name = format!("mlx5_{number}");
    let link = Link {
        name: format!("{name}:1").parse().unwrap(),
        layer: LinkLayer::InfiniBand,
        state: PortState::Active,
        physical_state: None,
        rate_mbps: Some(400_000),
        lanes: None,
        speed: None,
        lid: None,
        sm_lid: Some(1),
    };
    let pcie = Some(PcieLink { lanes: 16, speed: 32_000 });
    let address = format!("0000:{number:02x}:00.0");
    Device {
        name,
        guid: Some(u64::from(number) + 1),
        board: Some("board".into()),
        pci: Some(Pci { address, link: pcie, device_limit: pcie, ..Pci::default() }),
        ports: vec![Port { link, gids: Vec::new(), pkeys: Vec::new(), interfaces: Vec::new() }],
        ..Device::default()
    }
}

pub(super) fn roce(number: u8) -> Device {
    let gid = |index, address: &str, is_roce_v2| GidEntry {
        index,
        address: address.parse().unwrap(),
        is_roce_v2,
        interface: Some("eth0".into()),
    };
    let mut device = adapter(number);
    device.ports[0].link.layer = LinkLayer::Ethernet;
    device.ports[0].gids = vec![
        gid(1, "fe80::1", true),
        gid(6, "::ffff:192.0.2.1", false),
        gid(41, "::ffff:192.0.2.1", true),
    ];
    device
}

/// One device for each rate, in Gb/s.
pub(super) fn at_rates(make: fn(u8) -> Device, rates: &[u32]) -> Vec<Device> {
    let rated = |(number, rate): (u8, &u32)| {
        let mut device = make(number);
        device.ports[0].link.rate_mbps = Some(rate * 1000);
        device
    };
    (0..).zip(rates).map(rated).collect()
}

/// With two members, which are up or not.
pub(super) fn bond(number: u8, are_up: [bool; 2]) -> Device {
    let member = |(at, is_up): (usize, bool)| Member {
        name: format!("eth{at}"),
        is_up,
        is_left_out: false,
        rate_mbps: is_up.then_some(200_000),
    };
    let kind =
        InterfaceKind::Bond { members: are_up.into_iter().enumerate().map(member).collect() };
    let mut device = roce(number);
    device.ports[0].interfaces.push(Interface {
        name: "bond0".into(),
        kind,
        mtu: None,
        is_up: true,
    });
    device
}
