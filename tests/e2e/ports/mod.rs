//! The doctor and `ports.ignore` on made-up trees of real nodes.

mod bonds;
mod defaults;
mod past;

use std::{collections::BTreeSet, fs};

use nix::{sys::stat::Mode, unistd::mkfifo};
use weft_proto::v1::Severity;

use crate::{
    doctor::diagnose,
    harness::{Adapter, Daemon, Sysfs, eventually},
};

/// The findings that depend on the machine that runs the test.
const OF_THE_MACHINE: [&str; 4] = ["files.", "memlock.", "state.", "acm."];

/// A daemon on a tree.
struct Node {
    daemon: Daemon,
    sysfs: Sysfs,
}

impl Node {
    async fn healthy(sysfs: Sysfs) -> Self {
        let daemon = sysfs.serve_with_verbs(Daemon::builder().config("")).await.start().await;
        let node = Self { daemon, sysfs };
        node.has(&[]).await;
        node
    }

    /// Requires exactly these errors and warnings, and gives their messages.
    async fn has(&self, wanted: &[&str]) -> String {
        let mut findings = diagnose(&self.daemon).await.findings;
        findings.retain(|it| {
            it.severity() != Severity::Info
                && !OF_THE_MACHINE.iter().any(|id| it.id.starts_with(id))
        });
        let found: Vec<_> = findings.iter().map(|it| format!("{} {}", it.id, it.subject)).collect();
        assert_eq!(found, wanted, "{findings:#?}");
        findings.into_iter().map(|it| it.message).collect()
    }

    /// The exit status of `weftctl doctor`.
    async fn verdict(&self) -> Option<i32> {
        self.daemon.weftctl(&["doctor", "--timeout", "60s"]).await.code
    }

    /// Changes one file, which must cause this finding alone, and changes it back.
    async fn fault(&self, file: &str, text: &str, finding: &str) -> String {
        let before = fs::read_to_string(self.sysfs.root().join(file)).unwrap();
        self.sysfs.put(file, text);
        let message = self.has(&[finding]).await;
        self.sysfs.put(file, before.trim());
        self.has(&[]).await;
        message
    }

    /// Has the daemon forget a device's past.
    async fn forget(&self, device: &str) {
        for settings in [&*format!("ports.ignore = '{device}'"), ""] {
            self.daemon.reload(settings).await;
            self.has(&[]).await;
        }
    }

    async fn passed(&self) -> String {
        let passed = diagnose(&self.daemon).await.passed;
        passed.iter().map(|it| format!("{}: {}\n", it.subject, it.message)).collect()
    }

    /// The faults that any adapter can have.
    async fn loses_link_and_pcie_lanes(&self, device: &str) {
        self.fault(&port(device, "state"), "1: DOWN", &format!("port.lost {device}:1")).await;
        let width = format!("class/infiniband/{device}/device/current_link_width");
        let message = self.fault(&width, "4", &format!("pcie.degraded {device}")).await;
        assert!(message.starts_with("its PCIe link is x4 at "), "{message}");
    }
}

fn port(device: &str, file: &str) -> String {
    format!("class/infiniband/{device}/ports/1/{file}")
}

fn devices(numbers: impl IntoIterator<Item = u8>) -> BTreeSet<String> {
    numbers.into_iter().map(|number| format!("mlx5_{number}")).collect()
}

/// Has whatever reads the port's state or a counter hang, so that the doctor cannot finish.
fn trap(sysfs: &Sysfs, device: &str) {
    for file in ["state", "counters/symbol_error"].map(|file| sysfs.path(device, file)) {
        fs::remove_file(&file).unwrap();
        mkfifo(&file, Mode::S_IRWXU).unwrap();
    }
}

#[tokio::test]
async fn on_an_h100_node_each_fault_is_named_alone() {
    let node = Node::healthy(Sysfs::h100()).await;
    node.loses_link_and_pcie_lanes("mlx5_3").await;
    for rate in ["200 Gb/sec (2X NDR)", "10 Gb/sec (4X SDR)"] {
        let message = node.fault(&port("mlx5_4", "rate"), rate, "port.degraded mlx5_4:1").await;
        assert_eq!(
            message,
            format!("it runs at {}, and has run at 400 Gb/s", rate.replace("sec", "s"))
        );
    }
    // The storage port has no twin.
    node.fault(&port("mlx5_1", "rate"), "100 Gb/sec (2X HDR)", "port.degraded mlx5_1:1").await;
    let speed = "class/infiniband/mlx5_5/device/current_link_speed";
    node.fault(speed, "2.5 GT/s PCIe", "pcie.degraded mlx5_5").await;
    node.fault(&port("mlx5_6", "state"), "2: INIT", "port.unconfigured mlx5_6:1").await;

    node.sysfs.write("mlx5_9", "counters/symbol_error", "120");
    node.sysfs.write("mlx5_9", "counters/port_xmit_discards", "65535");
    node.sysfs.write("mlx5_10", "counters/link_downed", "2");
    node.has(&[]).await;
    node.sysfs.write("mlx5_9", "counters/symbol_error", "121");
    assert!(
        node.has(&["port.errors_rising mlx5_9:1"]).await.contains("symbol_error has risen by 121")
    );
    node.forget("mlx5_9").await;
    node.sysfs.write("mlx5_10", "counters/link_downed", "3");
    assert!(node.has(&["port.flapping mlx5_10:1"]).await.contains("3 times"));
}

#[tokio::test]
async fn faults_that_are_older_than_weftd_are_found_by_the_twins() {
    let sysfs = Sysfs::h100();
    sysfs.write("mlx5_3", "rate", "200 Gb/sec (2X NDR)");
    sysfs.write_pci("mlx5_4", "current_link_width", "8");
    sysfs.write("mlx5_5", "counters/link_downed", "255");
    sysfs.set_link("mlx5_6", false);
    sysfs.write("mlx5_9", "counters/symbol_error", "50000");
    let daemon = sysfs.serve_with_verbs(Daemon::builder().config("")).await.start().await;
    let node = Node { daemon, sysfs };
    let (slow, narrow) = ("port.degraded mlx5_3:1", "pcie.degraded mlx5_4");
    let warnings = ["port.down mlx5_6:1", "port.counter_saturated mlx5_5:1"];
    let messages = node.has(&[slow, narrow, warnings[0], warnings[1]]).await;
    assert!(messages.contains("and 6 matching ports at 400 Gb/s (4X NDR)"), "{messages}");

    node.daemon.reload("expect.rate = '200Gb/s'").await;
    node.has(&[narrow, warnings[0], warnings[1]]).await;
    node.daemon.reload("expect.ports = ['mlx5_0:1', 'mlx5_3:1']").await;
    node.has(&[slow]).await;
}

#[tokio::test]
async fn on_a_b200_node_bridges_and_smi_devices_are_left_alone() {
    let sysfs = Sysfs::b200();
    for device in ["mlx5_0", "mlx5_3", "smi0"] {
        trap(&sysfs, device);
    }
    let node = Node::healthy(sysfs).await;
    let passed = node.passed().await;
    assert!(passed.contains("mlx5_[0-3]: left alone: an NVSwitch bridge"), "{passed}");
    let active = "mlx5_4:1: active, 400 Gb/s (4X NDR), MTU 4096, LID 280, P_Keys 0xffff\n";
    assert!(passed.contains(active), "{passed}");
    assert!(passed.contains("smi[0-7]: left alone"), "{passed}");
    node.loses_link_and_pcie_lanes("mlx5_4").await;
    let described = node.daemon.describe().await;
    assert_eq!((described.ports.len(), described.unopened_ports.len()), (8, 0));
    assert_eq!(node.sysfs.opened(), devices(4..12));
}

#[tokio::test]
async fn a_bridge_is_known_by_either_its_board_or_the_vpd_of_one_function() {
    let [unprivileged, newer] = [Sysfs::b200(), Sysfs::b200()];
    for device in devices(0..4) {
        fs::remove_file(unprivileged.path(&device, "../../device/vpd")).unwrap();
        newer.put(format!("class/infiniband/{device}/board_id"), "NVD0000009999");
    }
    for sysfs in [unprivileged, newer] {
        assert_eq!(Node::healthy(sysfs).await.sysfs.opened(), devices(4..12));
    }
}

#[tokio::test]
async fn on_a_roce_node_the_gid_table_is_shown_and_each_fault_is_named_alone() {
    let node = Node::healthy(Sysfs::roce()).await;
    let passed = node.passed().await;
    for line in [
        "RoCE v2 GID 192.0.2.1 at index 3, on bond0, a bond of eth0 and eth1",
        "RoCE v1 GID 198.51.100.1 at index 4, on bond0.100, a VLAN of bond0",
        "RoCE v2 GID 203.0.113.1 at index 7, on bond0.200, a VLAN of bond0",
    ] {
        assert!(passed.contains(&format!("mlx5_bond_0:1: {line}")), "{passed}");
    }
    node.loses_link_and_pcie_lanes("mlx5_2").await;
    let bond = "port.bond_degraded mlx5_bond_0:1";
    assert!(node.fault("class/net/eth1/carrier", "0", bond).await.ends_with("eth1 has no link"));
    assert!(node.fault("class/net/eth1/speed", "100000", bond).await.contains("eth1 runs at 100"));
    node.fault(&port("mlx5_3", "rate"), "100 Gb/sec (4X EDR)", "port.degraded mlx5_3:1").await;
    node.fault(&port("mlx5_4", "gids/3"), "::", "gid.lost mlx5_4:1").await;

    node.sysfs.write_net("eth1", "statistics/rx_crc_errors", "0");
    node.has(&[]).await;
    node.sysfs.write_net("eth1", "statistics/rx_crc_errors", "5000");
    assert!(node.has(&["port.errors_rising mlx5_bond_0:1"]).await.contains("errors on eth1"));
}

#[tokio::test]
async fn idle_virtual_functions_are_not_opened_and_those_that_come_and_go_are_no_fault() {
    let node = Node::healthy(Sysfs::sriov()).await;
    assert_eq!(node.sysfs.opened(), devices(0..2));
    assert!(node.passed().await.contains("mlx5_[2-127]: not judged"));
    assert!(node.daemon.describe().await.unopened_ports.is_empty());

    node.sysfs.add_address("mlx5_9", "pod0", "198.19.0.9");
    node.sysfs.set_link("mlx5_9", true);
    node.has(&[]).await;
    node.sysfs.set_link("mlx5_9", false);
    node.has(&[]).await;
    node.sysfs.remove("mlx5_9");
    node.loses_link_and_pcie_lanes("mlx5_1").await;
}

#[tokio::test]
async fn a_pods_own_virtual_function_is_judged() {
    let sysfs = Sysfs::new();
    sysfs.install(&Adapter::infiniband("mlx5_0", 1));
    for number in [1, 2] {
        let function = Adapter::infiniband(&format!("mlx5_{number}"), 1);
        sysfs.install(&Adapter {
            pci: (1, number),
            is_virtual: true,
            interface: String::new(),
            ..function
        });
    }
    for others in ["uverbs256", "uverbs258"] {
        sysfs.put(format!("class/infiniband_verbs/{others}/hidden"), "");
    }
    let daemon = sysfs.serve_with_verbs(Daemon::builder()).await.start().await;
    let node = Node { daemon, sysfs };
    node.has(&["device.no_node mlx5_0"]).await;
    node.sysfs.set_link("mlx5_1", false);
    node.has(&["port.lost mlx5_1:1", "expect.any_port ", "device.no_node mlx5_0"]).await;
}

#[tokio::test]
async fn a_healthy_efa_node_passes_and_each_fault_is_named_alone() {
    let node = Node::healthy(Sysfs::efa()).await;
    node.loses_link_and_pcie_lanes("rdmap32s0").await;
    node.sysfs.remove("rdmap48s0");
    node.has(&["port.missing rdmap48s0:1"]).await;
}

#[tokio::test]
#[ignore = "needs a mount namespace"]
async fn unshared_no_part_opens_or_reads_a_device_that_is_ignored() {
    let sysfs = Sysfs::b200();
    for device in ["mlx5_0", "mlx5_4", "mlx5_5", "mlx5_6", "smi0"] {
        trap(&sysfs, device);
    }
    let ignoring = |list: &str| format!("ports.ignore = ['mlx5_[4-5]', {list}]");
    let builder = Daemon::builder().config(&ignoring("'mlx5_6:1'"));
    let builder = builder.args(["--peer-listen", "0.0.0.0:0"]);
    let builder = builder.set("messaging.allow_unauthenticated", "true");
    let daemon = sysfs.mount_offline(sysfs.serve_with_verbs(builder).await).start().await;
    let rails = async |wanted: BTreeSet<String>| {
        let rails = daemon.api().messaging_status().await.rails;
        let devices = rails
            .iter()
            .filter_map(|rail| Some(rail.route.as_ref()?.port.split_once(':')?.0.to_owned()));
        (devices.collect::<BTreeSet<_>>() == wanted).then_some(())
    };
    eventually("messaging's ports", async || rails(devices(7..12)).await).await;
    let subjects = async || {
        let findings = diagnose(&daemon).await.findings;
        assert!(findings.iter().all(|it| it.id != "check.unfinished"), "{findings:?}");
        // Each port that the SA has found lacks a umad device here.
        let of_sa = findings.iter().filter(|it| it.id == "sa.unusable");
        of_sa.map(|it| it.subject.replace(":1", "")).collect::<BTreeSet<_>>()
    };
    assert_eq!(subjects().await, devices(7..12));
    assert_eq!(daemon.describe().await.ports.len(), 5);
    assert_eq!(sysfs.opened(), devices(7..12));

    daemon.reload(&ignoring("'mlx5_[6-7]'")).await;
    eventually("messaging to let go", async || rails(devices(8..12)).await).await;
    assert_eq!(subjects().await, devices(8..12));
}
