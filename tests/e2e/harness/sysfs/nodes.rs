//! Made-up trees of healthy nodes, laid out as the real ones are.

use super::{Adapter, Sysfs};

/// The PCI buses of the compute adapters.
const BUSES: [u8; 8] = [0x18, 0x30, 0x48, 0x60, 0x78, 0x90, 0xa8, 0xc0];

impl Sysfs {
    /// Eight compute ports (`mlx5_0`, `3` to `6` and `9` to `11`), and two cards of two ports each,
    /// whose second ports (`mlx5_2` and `8`) have no cable. `mlx5_1` is on a slower InfiniBand
    /// fabric for storage, and `mlx5_7` on Ethernet.
    pub(crate) fn h100() -> Self {
        let sysfs = Self::new();
        for (number, bus) in [0, 3, 4, 5, 6, 9, 10, 11].into_iter().zip(BUSES) {
            sysfs.install(&Adapter::infiniband(&format!("mlx5_{number}"), bus));
        }
        let card = |name: &str, bus, function: u8, layer| Adapter {
            pci: (bus, function),
            model: "MT4123",
            board: "MT_0000000225",
            firmware: "20.39.1002",
            pcie: (16, 16),
            layer,
            // A port without a link reports a rate too.
            rate: match (function, layer) {
                (0, _) => "200 Gb/sec (4X HDR)",
                (_, "Ethernet") => "40 Gb/sec (4X QDR)",
                _ => "10 Gb/sec (4X SDR)",
            },
            sm_lid: 7,
            interface: format!(
                "{}p{bus}s0f{function}",
                if layer == "Ethernet" { "en" } else { "ib" }
            ),
            is_up: function == 0,
            ..Adapter::infiniband(name, bus)
        };
        sysfs.install(&card("mlx5_1", 0x1b, 0, "InfiniBand"));
        sysfs.install(&card("mlx5_2", 0x1b, 1, "InfiniBand"));
        sysfs.install(&card("mlx5_7", 0x9d, 0, "Ethernet"));
        sysfs.install(&card("mlx5_8", 0x9d, 1, "Ethernet"));
        sysfs.add_address("mlx5_7", "enp157s0f0", "192.0.2.7");
        sysfs
    }

    /// Four functions of an NVSwitch bridge (`mlx5_0` to `3`), of which two have the mark in their
    /// VPD, and eight ConnectX-8 (`mlx5_4` to `11`), each with an `smi` device (`smi0` to `7`).
    pub(crate) fn b200() -> Self {
        let sysfs = Self::new();
        for function in 0..4 {
            let name = format!("mlx5_{function}");
            sysfs.install(&Adapter {
                pci: (5, function),
                board: "MT_0000001121",
                pcie: (2, 16),
                rate: "100 Gb/sec (2X HDR)",
                interface: format!("ibp5s0f{function}"),
                ..Adapter::infiniband(&name, 5)
            });
            let mark = if function < 2 { ":SMDL=SW_MNG" } else { "" };
            sysfs.write_pci(&name, "vpd", &format!("MLX:MN=MLNX:MODL=C7010Z{mark}"));
        }
        for (number, bus) in (0..8).zip(BUSES) {
            let adapter = Adapter {
                model: "MT4131",
                board: "MT_0000001167",
                firmware: "40.44.1036",
                ..Adapter::infiniband(&format!("mlx5_{}", number + 4), bus)
            };
            sysfs.install(&adapter);
            sysfs.write_pci(&adapter.name, "vpd", "MLX:MN=MLNX:MODL=C8180");
            let (name, interface) = (format!("smi{number}"), String::new());
            sysfs.install(&Adapter { name, interface, has_verbs: false, ..adapter });
        }
        sysfs
    }

    /// Four rails (`mlx5_2` to `5`, on `rail0` to `3`), and `mlx5_bond_0` on a bond of `eth0` and
    /// `eth1`, with the VLANs `bond0.100` and `bond0.200`.
    pub(crate) fn roce() -> Self {
        let sysfs = Self::new();
        for (rail, bus) in (0..4).zip(BUSES) {
            let (name, interface) = (format!("mlx5_{}", rail + 2), format!("rail{rail}"));
            sysfs.install(&Adapter::roce(&name, bus, &interface));
            sysfs.write_net(&interface, "speed", "400000");
            sysfs.add_address(&name, &interface, &format!("198.18.{rail}.1"));
        }
        // It reports the rate of one member.
        let bond = Adapter::roce("mlx5_bond_0", 0xa0, "eth0");
        sysfs.install(&Adapter { rate: "200 Gb/sec (4X HDR)", ..bond });
        sysfs.add_interface("eth1", 9000);
        sysfs.add_bond("bond0", &["eth0", "eth1"]);
        for index in 0..2 {
            sysfs.write("mlx5_bond_0", &format!("gid_attrs/ndevs/{index}"), "bond0");
        }
        sysfs.add_address("mlx5_bond_0", "bond0", "192.0.2.1");
        for (vlan, address) in [("bond0.100", "198.51.100.1"), ("bond0.200", "203.0.113.1")] {
            sysfs.add_vlan(vlan, "bond0");
            sysfs.add_address("mlx5_bond_0", vlan, address);
        }
        sysfs
    }

    /// Two RoCE adapters (`mlx5_0` and `1`), each with 63 virtual functions that are down
    /// (`mlx5_2` to `127`).
    pub(crate) fn sriov() -> Self {
        let sysfs = Self::new();
        for (card, bus) in [(0, 0x18), (1, 0x30)] {
            let (name, interface) = (format!("mlx5_{card}"), format!("ens{card}"));
            sysfs.install(&Adapter::roce(&name, bus, &interface));
            sysfs.add_address(&name, &interface, &format!("198.18.{card}.1"));
            for function in 1..=63 {
                let name = format!("mlx5_{}", 1 + card * 63 + function);
                sysfs.install(&Adapter {
                    pci: (bus, function),
                    model: "MT4126",
                    rate: "40 Gb/sec (4X QDR)",
                    is_up: false,
                    is_virtual: true,
                    ..Adapter::roce(&name, bus, &format!("{interface}v{function}"))
                });
            }
        }
        sysfs
    }

    /// Four EFA devices: `rdmap16s0`, `rdmap32s0`, `rdmap48s0` and `rdmap64s0`.
    pub(crate) fn efa() -> Self {
        let sysfs = Self::new();
        for bus in [16, 32, 48, 64] {
            sysfs.install(&Adapter::efa(bus));
        }
        sysfs
    }
}
