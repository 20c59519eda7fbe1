//! The doctor on the host's set-up around made-up adapters, and on what differs between nodes.

use std::fs;

use crate::{
    doctor::{diagnose, found},
    fleet::Fleet,
    harness::{Adapter, Daemon, Namespace, Sysfs},
};

const DOCTOR: &str = "doctor --timeout 60s";

/// The kernel's ARP settings and routes are real, and the adapters are made up.
#[tokio::test]
#[ignore = "needs a network namespace"]
async fn unshared_each_fault_of_two_ports_in_one_subnet_is_named_alone() {
    for (adapter, faults) in [
        (Adapter::roce("", 0, ""), ["host.arp_flux", "host.no_source_route", "host.rp_filter"]),
        (Adapter::infiniband("", 0), ["ipoib.shared_subnet", "", "ipoib.shared_subnet"]),
    ] {
        let (sysfs, namespace) = (Sysfs::new(), Namespace::new("ip link set lo up").await);
        let shell = async |script: &str| drop(namespace.run(&["sh", "-ec", script]).await);
        let set = async |name: &str, value: u8| {
            shell(&format!(
                "for it in /proc/sys/net/ipv4/conf/*/{name}; do echo {value} >$it; done"
            ))
            .await;
        };
        for n in 1..=2 {
            let (name, interface) = (format!("mlx5_{n}"), format!("rail{n}"));
            sysfs.install(&Adapter { name, interface, pci: (n * 16, 0), ..adapter.clone() });
            shell(&format!(
                "ip link add rail{n} up type veth peer far{n}; ip link set far{n} up
                 ip address add 192.0.2.{n}/24 dev rail{n}
                 ip route add 192.0.2.0/24 dev rail{n} table {n}; ip rule add from 192.0.2.{n} table {n}"
            ))
            .await;
        }
        // A subnet that only overlaps theirs is no fault.
        sysfs.add_interface("docker0", 1500);
        shell("ip link add docker0 up type veth; ip address add 192.0.0.1/16 dev docker0").await;
        let daemon =
            namespace.inside(sysfs.serve_with_verbs(Daemon::builder()).await).start().await;
        let expect = async |id: &str, rails: &[u8]| {
            let rails = rails.iter().filter(|_| !id.is_empty());
            let expected: Vec<_> = rails.map(|n| format!("{id} rail{n} (192.0.2.{n})")).collect();
            assert_eq!(found(&diagnose(&daemon).await, &["host.", "ipoib."]), expected);
        };
        let [flux, unrouted, filtered] = faults;

        for (name, value) in
            [("arp_ignore", 0), ("arp_filter", 0), ("arp_announce", 0), ("rp_filter", 1)]
        {
            set(name, value).await;
        }
        expect(flux, &[1, 2]).await;
        set("arp_filter", 1).await;
        expect("", &[]).await;
        set("arp_filter", 0).await;
        set("arp_ignore", 1).await;
        expect("", &[]).await;

        shell("ip rule del from 192.0.2.2").await;
        expect(flux, &[2]).await;
        set("arp_announce", 2).await;
        expect(filtered, &[2]).await;
        set("rp_filter", 2).await;
        expect(unrouted, &[2]).await;
    }
}

#[tokio::test]
#[ignore = "needs a network namespace"]
async fn unshared_ipoib_without_an_address_is_a_note_and_without_a_carrier_a_warning() {
    let sysfs = Sysfs::new();
    sysfs.install(&Adapter::infiniband("mlx5_0", 16));
    let namespace = Namespace::new("ip link add ibp16s0 up type veth").await;
    let daemon = namespace.inside(sysfs.serve_with_verbs(Daemon::builder()).await).start().await;
    let findings = async || found(&diagnose(&daemon).await, &["ipoib."]);
    assert_eq!(findings().await, ["ipoib.no_address"]);
    namespace.run(&["ip", "address", "add", "192.0.2.1/24", "dev", "ibp16s0"]).await;
    assert!(findings().await.is_empty());
    sysfs.write_net("ibp16s0", "carrier", "0");
    assert_eq!(findings().await, ["ipoib.no_carrier ibp16s0"]);
}

#[tokio::test]
async fn gpus_need_peer_memory_and_no_acs_and_a_check_without_the_privilege_is_skipped() {
    let (sysfs, adapter) = (Sysfs::new(), Adapter::infiniband("mlx5_0", 16));
    sysfs.install(&adapter);
    // The adapter's own PCIe port stands for the switch that it shares with the GPU.
    let port = format!("{}/../0000:11:00.0", adapter.function());
    let gpu = format!("{port}/0000:12:00.0");
    sysfs.put(format!("{gpu}/vendor"), "0x10de");
    sysfs.put(format!("{gpu}/class"), "0x030200");
    sysfs.link("bus/pci/devices/0000:12:00.0", gpu);
    let set_acs = |control: u8, readable: usize| {
        let mut config = vec![0; 4096];
        (config[0x100], config[0x106]) = (0x0d, control);
        fs::write(sysfs.root().join(&port).join("config"), &config[..readable]).unwrap();
    };
    let daemon = sysfs.serve_with_verbs(Daemon::builder()).await.start().await;
    let findings = async || found(&diagnose(&daemon).await, &["gpu."]);

    set_acs(0, 4096);
    sysfs.put("module/nvidia/taint", "OE");
    assert!(findings().await.is_empty());
    sysfs.put("module/nvidia/taint", "POE");
    assert_eq!(findings().await, ["gpu.no_peer_memory"]);
    sysfs.put("module/nvidia_peermem/version", "550");
    set_acs(0x1d, 4096);
    assert_eq!(findings().await, ["gpu.acs"]);

    set_acs(0x1d, 64);
    assert!(findings().await.is_empty());
    let text = daemon.weftctl(&["doctor", "--timeout", "60s"]).await.stdout;
    assert!(text.contains("skipped  ACS: reading it needs CAP_SYS_ADMIN"), "{text}");
}

#[tokio::test]
async fn the_node_whose_firmware_or_rate_differs_from_its_like_is_named() {
    let usual = Adapter::infiniband("mlx5_0", 16);
    let (mut trees, mut daemons) = (Vec::new(), Vec::new());
    for adapter in [
        usual.clone(),
        Adapter { firmware: "28.36.1010", ..usual.clone() },
        Adapter { rate: "200 Gb/sec (4X HDR)", ..usual.clone() },
        Adapter { board: "another", firmware: "20.39.1002", ..usual.clone() },
    ] {
        let sysfs = Sysfs::new();
        sysfs.install(&adapter);
        daemons.push(sysfs.serve_with_verbs(Daemon::builder()).await.start().await);
        trees.push(sysfs);
    }
    let output = Fleet::new(daemons).weftctl(&format!("-o json {DOCTOR}")).await.stdout;
    let differences = |line: &str| {
        let node: serde_json::Value = serde_json::from_str(line).unwrap();
        let findings = node["response"]["findings"].as_array().unwrap().iter();
        let differing = findings.filter(|it| it["id"] == "fleet.differs");
        differing.map(|it| it["message"].as_str().unwrap()).collect::<String>()
    };
    assert_eq!(
        Vec::from_iter(output.lines().map(differences)),
        [
            "",
            "its firmware is 28.36.1010, and 2 of 3 such nodes have 28.39.1002",
            "its rate is 200 Gb/s, and 2 of 3 such nodes have 400 Gb/s",
            ""
        ]
    );
}

#[tokio::test]
async fn a_dead_daemon_exits_3_unless_another_node_is_at_fault() {
    let (a, b) = tokio::join!(Daemon::builder().config("").start(), Daemon::start());
    let mut fleet = Fleet::new(vec![a, b]);
    fleet.weftctl(DOCTOR).await.succeeded();
    fleet.daemons[1].kill().await;
    fleet.daemons[1].weftctl(&["doctor"]).await.failed(3, "hint:");
    fleet.weftctl(DOCTOR).await.failed(3, "it failed on 1 of 2 nodes");
    fleet.daemons[0].reload("expect.ports = ['absent0:1']").await;
    fleet.weftctl(DOCTOR).await.failed(1, "it failed on 2 of 2 nodes");
}
