//! The host's set-up around the active ports: addresses, QoS, IPoIB and GPUs.

use std::collections::BTreeMap;

use weft::PortName;
use weft_base::findings::Report;
use weft_host::{
    gpus::Gpus,
    ipv4::{self, Address},
    model::{Device, DeviceKind, InterfaceKind, Node, Port},
    netlink::dcb::Dcb,
    sysfs::{LinkLayer, Sysfs},
};
use weft_proto::v1::PortProfile;

use super::{addresses, expect::gigabits, gpus, qos::Qos};

weft_base::findings! {
    pub(super) enum IpoibFinding {
        /// An InfiniBand port has no IPoIB address, so rdma_cm cannot use it. NCCL and most MPIs do without.
        NoAddress = "ipoib.no_address", Info, "for NVMe-oF, Lustre or weft's connections, load ib_ipoib and give its interface an address";
        /// An IPoIB interface has an address and no carrier, although its port is active.
        NoCarrier = "ipoib.no_carrier", Warning, "bring the interface up, and check that the subnet manager's partition has the `ipoib` flag and this port";
    }
}

pub(super) struct Host {
    addresses: Vec<Address>,
    /// For each active RoCE port. `None` if its driver does not tell.
    qos: BTreeMap<PortName, Option<Qos>>,
    gpus: Gpus,
}

fn active(node: &Node, layer: LinkLayer) -> impl Iterator<Item = (&Device, &Port)> {
    node.ports().filter(move |(device, port)| {
        device.kind == DeviceKind::Standard && port.is_active() && port.link.layer == layer
    })
}

impl Host {
    /// It can block.
    pub(super) fn read(sysfs: &Sysfs, node: &Node) -> Self {
        let qos = |port: &Port| {
            Some(Qos {
                dcb: port.interfaces.iter().find_map(|it| Dcb::read(&it.name).ok())?,
                traffic_class: sysfs.traffic_class(&port.link.name),
                has_vlan: port
                    .interfaces
                    .iter()
                    .any(|it| matches!(it.kind, InterfaceKind::Vlan { .. })),
            })
        };
        let roce = || active(node, LinkLayer::Ethernet);
        let adapters = roce().chain(active(node, LinkLayer::InfiniBand));
        let adapters: Vec<_> = adapters.map(|(device, _)| device.name.as_str()).collect();
        // Soft-RoCE has no adapter to do PFC.
        let hardware = roce().filter(|(device, _)| device.pci.is_some());
        Self {
            addresses: if adapters.is_empty() { Vec::new() } else { ipv4::addresses(sysfs) },
            qos: hardware.map(|(_, port)| (port.link.name.clone(), qos(port))).collect(),
            gpus: Gpus::read(sysfs, &adapters),
        }
    }

    pub(super) fn check(&self, report: &mut Report, node: &Node) {
        let interfaces = |layer| -> Vec<_> {
            let all = active(node, layer).flat_map(|(_, port)| &port.interfaces);
            all.filter(|it| it.kind != InterfaceKind::Elsewhere)
                .map(|it| it.name.as_str())
                .collect()
        };
        let (roce, ipoib) = (interfaces(LinkLayer::Ethernet), interfaces(LinkLayer::InfiniBand));
        addresses::check(report, &self.addresses, &roce, &ipoib);
        self.check_ipoib(report, node);
        let mut unread = Vec::new();
        for (port, qos) in &self.qos {
            match qos {
                Some(qos) => qos.check(report, port),
                None => unread.push(port.to_string()),
            }
        }
        if !unread.is_empty() {
            report.skip("PFC and DSCP", format!("DCB gives nothing for {}", unread.join(", ")));
        }
        gpus::check(report, &self.gpus);
    }

    fn check_ipoib(&self, report: &mut Report, node: &Node) {
        let mut without = Vec::new();
        for (_, port) in active(node, LinkLayer::InfiniBand) {
            let has_address = |name: &str| self.addresses.iter().any(|it| it.interface == name);
            let addressed: Vec<_> =
                port.interfaces.iter().filter(|it| has_address(&it.name)).collect();
            if addressed.is_empty() {
                without.push(port.link.name.to_string());
            }
            for interface in addressed.iter().filter(|it| !it.is_up) {
                let message = format!("it has no carrier, although {} is active", port.link.name);
                report.find(IpoibFinding::NoCarrier, &interface.name, message);
            }
        }
        if !without.is_empty() {
            let is_all = without.len() == active(node, LinkLayer::InfiniBand).count();
            let ports = if is_all { "any InfiniBand port".into() } else { without.join(", ") };
            let message = format!("there is no IPv4 address on {ports}");
            report.find(IpoibFinding::NoAddress, "", message);
        }
    }

    /// What the same port of a like node should have too. `mtu` is what verbs reports.
    pub(super) fn profile(&self, device: &Device, port: &Port, mtu: Option<u32>) -> PortProfile {
        let mut values = vec![
            ("firmware", device.firmware.clone()),
            ("rate", port.link.rate_mbps.map(gigabits)),
            ("MTU", mtu.map(|mtu| mtu.to_string())),
        ];
        if port.link.layer == LinkLayer::Ethernet {
            // Jobs name a GID by its index, and use the same index on every node.
            let routed = port.gids.iter().filter(|gid| gid.is_roce_v2 && !gid.is_link_local());
            let index = routed
                .clone()
                .filter(|gid| gid.address.to_ipv4_mapped().is_some())
                .map(|gid| gid.index)
                .min();
            values.push(("first RoCE v2 GID index for IPv4", index.map(|it| it.to_string())));
            // Their names may differ from rack to rack.
            let vlans = port.interfaces.iter().filter(|it| {
                matches!(it.kind, InterfaceKind::Vlan { .. })
                    && routed.clone().any(|gid| gid.interface.as_ref() == Some(&it.name))
            });
            let mut mtus: Vec<_> = vlans.filter_map(|it| it.mtu).collect();
            mtus.sort_unstable();
            values.push((
                "list of MTUs of VLANs with an address",
                port.works().then(|| format!("{mtus:?}")),
            ));
        }
        let qos = self.qos.get(&port.link.name).into_iter().flatten().flat_map(Qos::profile);
        let known = values.into_iter().filter_map(|(name, value)| Some((name, value?)));
        PortProfile {
            port: port.link.name.to_string(),
            model: format!("{} {:?}", device.board.as_deref().unwrap_or_default(), port.link.layer),
            values: known.chain(qos).map(|(name, value)| (name.into(), value)).collect(),
        }
    }
}
