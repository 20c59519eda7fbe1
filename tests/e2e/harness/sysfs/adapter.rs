//! Whole adapters for a made-up sysfs, with their PCI functions and network interfaces.

use std::{
    fs,
    net::{IpAddr, Ipv6Addr},
};

use super::Sysfs;

const STANDARD_COUNTERS: &str = "VL15_dropped excessive_buffer_overrun_errors link_downed \
    link_error_recovery local_link_integrity_errors port_rcv_constraint_errors port_rcv_data \
    port_rcv_errors port_rcv_packets port_rcv_remote_physical_errors port_rcv_switch_relay_errors \
    port_xmit_constraint_errors port_xmit_data port_xmit_discards port_xmit_packets port_xmit_wait \
    symbol_error";
const MLX5_COUNTERS: &str =
    "local_ack_timeout_err np_cnp_sent out_of_buffer out_of_sequence packet_seq_err";
const EFA_COUNTERS: &str = "tx_bytes rx_bytes tx_pkts rx_pkts rx_drops rdma_read_wr_err \
    rdma_write_wr_err retrans_timeout_events unresponsive_remote_events impaired_remote_conn_events";

/// A healthy device with one port. Change its fields, and give it to [`Sysfs::install`].
#[derive(Clone)]
pub(crate) struct Adapter {
    pub(crate) name: String,
    /// Its PCI bus, and the number of its function there.
    pub(crate) pci: (u8, u8),
    pub(crate) vendor: &'static str,
    /// Empty for none, like `board`, `firmware` and `interface`.
    pub(crate) model: &'static str,
    pub(crate) board: &'static str,
    pub(crate) firmware: &'static str,
    /// Lanes and GT/s.
    pub(crate) pcie: (u8, u8),
    pub(crate) layer: &'static str,
    pub(crate) rate: &'static str,
    pub(crate) sm_lid: u16,
    pub(crate) interface: String,
    pub(crate) is_up: bool,
    /// It is a virtual function of function 0 on its bus.
    pub(crate) is_virtual: bool,
    pub(crate) has_verbs: bool,
}

impl Adapter {
    /// A ConnectX-7 on an NDR fabric.
    pub(crate) fn infiniband(name: &str, bus: u8) -> Self {
        Self {
            name: name.into(),
            pci: (bus, 0),
            vendor: "0x15b3",
            model: "MT4129",
            board: "MT_0000000838",
            firmware: "28.39.1002",
            pcie: (16, 32),
            layer: "InfiniBand",
            rate: "400 Gb/sec (4X NDR)",
            sm_lid: 1,
            interface: format!("ibp{bus}s0"),
            is_up: true,
            is_virtual: false,
            has_verbs: true,
        }
    }

    /// A ConnectX-7 on Ethernet. It has only link-local GIDs until [`Sysfs::add_address`].
    pub(crate) fn roce(name: &str, bus: u8, interface: &str) -> Self {
        Self { layer: "Ethernet", interface: interface.into(), ..Self::infiniband(name, bus) }
    }

    pub(crate) fn efa(bus: u8) -> Self {
        Self {
            vendor: "0x1d0f",
            model: "",
            board: "",
            firmware: "0.0.0.0",
            pcie: (8, 16),
            layer: "Unknown",
            rate: "100 Gb/sec (4X EDR)",
            interface: String::new(),
            ..Self::infiniband(&format!("rdmap{bus}s0"), bus)
        }
    }

    /// Its function's folder, from the root, below a PCIe port of its own.
    pub(crate) fn function(&self) -> String {
        let (bus, number) = self.pci;
        format!("{}/0000:{bus:02x}:{:02x}.{}", self.slot(), number / 8, number % 8)
    }

    fn slot(&self) -> String {
        let above = self.pci.0 - 1;
        format!("devices/pci0000:{above:02x}/0000:{above:02x}:01.0")
    }
}

impl Sysfs {
    pub(crate) fn install(&self, adapter: &Adapter) {
        let Adapter { name, interface, layer, pci: (bus, number), .. } = adapter;
        let id = u16::from_be_bytes([*bus, *number]);
        self.install_function(adapter);
        let guid = format!("0200:0000:0000:{id:04x}");
        let node_type = if *layer == "Unknown" { "7: unspecified" } else { "1: CA" };
        for (file, text) in [
            ("node_type", node_type),
            ("node_guid", &guid),
            ("sys_image_guid", &guid),
            ("hca_type", adapter.model),
            ("board_id", adapter.board),
            ("fw_ver", adapter.firmware),
        ] {
            if !text.is_empty() {
                self.put(format!("class/infiniband/{name}/{file}"), text);
            }
        }
        self.link(format!("class/infiniband/{name}/device"), adapter.function());

        let is_infiniband = *layer == "InfiniBand";
        let lid = |lid: u16| format!("{:#x}", if is_infiniband { lid } else { 0 });
        for (file, text) in [
            ("link_layer", *layer),
            ("rate", adapter.rate),
            ("lid", &lid(u16::from(*bus) + 0x100)),
            ("sm_lid", &lid(adapter.sm_lid)),
            ("lid_mask_count", "0"),
            ("sm_sl", "0"),
            ("cap_mask", "0x0"),
            ("pkeys/0", "0xffff"),
        ] {
            self.write(name, file, text);
        }
        let (standard, driver) = match (*layer, adapter.is_virtual) {
            ("Unknown", _) => ("", EFA_COUNTERS),
            (_, true) => ("port_rcv_data port_xmit_data", "out_of_buffer"),
            _ => (STANDARD_COUNTERS, MLX5_COUNTERS),
        };
        for (folder, counters) in [("counters", standard), ("hw_counters", driver)] {
            for counter in counters.split_whitespace() {
                self.write(name, &format!("{folder}/{counter}"), "0");
            }
        }

        if !interface.is_empty() {
            self.add_interface(interface, if is_infiniband { 2044 } else { 9000 });
            self.link(
                format!("{}/net/{interface}", adapter.function()),
                format!("class/net/{interface}"),
            );
        }
        let link_local = Ipv6Addr::new(0xfe80, 0, 0, 0, 0x200, 0, 0, id);
        if *layer == "Ethernet" {
            self.add_address(name, interface, &link_local.to_string());
        } else {
            self.write(name, "gids/0", &gid(link_local));
            self.write(name, "gid_attrs/types/0", "IB/RoCE v1");
        }
        if is_infiniband && !interface.is_empty() {
            for (file, text) in [("type", "32"), ("mode", "datagram"), ("pkey", "0xffff")] {
                self.write_net(interface, file, text);
            }
        }
        self.set_link(name, adapter.is_up);
        if !adapter.is_up && !interface.is_empty() {
            self.write_net(interface, "carrier", "0");
        }
        if adapter.has_verbs {
            self.offer_verbs(name, &format!("uverbs{id}"));
        }
    }

    fn install_function(&self, adapter: &Adapter) {
        let (function, (lanes, speed)) = (adapter.function(), adapter.pcie);
        self.put(format!("{function}/vendor"), adapter.vendor);
        let (lanes, speed) = (lanes.to_string(), format!("{speed}.0 GT/s PCIe"));
        for folder in [&function, &adapter.slot()] {
            for which in ["current", "max"] {
                self.put(format!("{folder}/{which}_link_width"), &lanes);
                self.put(format!("{folder}/{which}_link_speed"), &speed);
            }
        }
        if adapter.is_virtual {
            let parent = Adapter { pci: (adapter.pci.0, 0), ..adapter.clone() };
            self.link(format!("{function}/physfn"), parent.function());
            self.put(format!("{function}/current_link_width"), "0");
            self.put(format!("{function}/current_link_speed"), "Unknown");
        }
    }

    /// Takes a device away, as when it falls off the bus.
    pub(crate) fn remove(&self, device: &str) {
        for node in fs::read_dir(self.root().join("class/infiniband_verbs")).unwrap() {
            let node = node.unwrap().path();
            if fs::read_to_string(node.join("ibdev")).unwrap().trim() == device {
                fs::remove_dir_all(node).unwrap();
            }
        }
        let gone = tempfile::tempdir_in(self.root()).unwrap();
        fs::rename(self.root().join("class/infiniband").join(device), gone.path().join(device))
            .unwrap();
    }

    /// Sets the state of a device's port.
    pub(crate) fn set_link(&self, device: &str, is_up: bool) {
        self.write(device, "phys_state", if is_up { "5: LinkUp" } else { "2: Polling" });
        self.write(device, "state", if is_up { "4: ACTIVE" } else { "1: DOWN" });
    }

    /// Adds an Ethernet interface that is up.
    pub(crate) fn add_interface(&self, name: &str, mtu: u32) {
        for (file, text) in [
            ("type", "1"),
            ("dev_port", "0"),
            ("mtu", &mtu.to_string()),
            ("operstate", "up"),
            ("carrier", "1"),
            ("carrier_down_count", "1"),
            ("speed", "200000"),
        ] {
            self.write_net(name, file, text);
        }
    }

    pub(crate) fn add_bond(&self, name: &str, members: &[&str]) {
        self.add_interface(name, 9000);
        self.write_net(name, "uevent", &format!("DEVTYPE=bond\nINTERFACE={name}"));
        self.write_net(name, "bonding/mode", "802.3ad 4");
        self.write_net(name, "bonding/slaves", &members.join(" "));
        for member in members {
            self.link(format!("class/net/{member}/master"), format!("class/net/{name}"));
        }
    }

    pub(crate) fn add_vlan(&self, name: &str, parent: &str) {
        self.add_interface(name, 9000);
        self.write_net(name, "uevent", &format!("DEVTYPE=vlan\nINTERFACE={name}"));
        self.link(format!("class/net/{name}/lower_{parent}"), format!("class/net/{parent}"));
    }

    /// Adds the two GIDs, of RoCE v1 and v2, that the kernel makes of an interface's address.
    pub(crate) fn add_address(&self, device: &str, interface: &str, address: &str) {
        let address = match address.parse().unwrap() {
            IpAddr::V4(address) => address.to_ipv6_mapped(),
            IpAddr::V6(address) => address,
        };
        let first = fs::read_dir(self.path(device, "gids")).map_or(0, Iterator::count);
        for (index, kind) in (first..).zip(["IB/RoCE v1", "RoCE v2"]) {
            self.write(device, &format!("gid_attrs/types/{index}"), kind);
            self.write(device, &format!("gid_attrs/ndevs/{index}"), interface);
            self.write(device, &format!("gids/{index}"), &gid(address));
        }
    }
}

/// With every zero, as the kernel writes it.
fn gid(address: Ipv6Addr) -> String {
    address.segments().map(|segment| format!("{segment:04x}")).join(":")
}
