//! What a port's past shows, across restarts and reboots.

use super::{Node, port};
use crate::{
    harness::{Adapter, Daemon, Sysfs, binary, command, run},
    store::{database, execute},
};

const COMPUTE: [u8; 8] = [0, 10, 11, 3, 4, 5, 6, 9];

#[tokio::test]
async fn what_has_worked_is_kept_across_a_restart_and_no_flap_is_made_up() {
    let mut node = Node::healthy(Sysfs::h100()).await;
    node.daemon.terminate().await;
    node.sysfs.set_link("mlx5_1", false);
    node.sysfs.remove("mlx5_11");
    node.sysfs.write("mlx5_0", "counters/link_downed", "9");
    let mut check = command(binary("weftd"));
    check.arg("--check").arg("--state-dir").arg(node.daemon.state_dir());
    check.arg("--set").arg(format!("sysfs={}", node.sysfs.root().display()));
    run(&mut check).await.failed(1, "port.missing: mlx5_11:1");

    node.daemon.restart().await;
    let messages = node.has(&["port.lost mlx5_1:1", "port.missing mlx5_11:1"]).await;
    assert!(messages.contains("PCI 0000:c0:00.0"), "{messages}");
    node.daemon.weftctl(&["doctor", "--timeout", "60s"]).await.failed(1, "error");
    node.sysfs.set_link("mlx5_1", true);
    node.has(&["port.missing mlx5_11:1"]).await;
    node.forget("mlx5_11").await;
}

async fn reboot(node: &mut Node) {
    node.daemon.terminate().await;
    for table in ["working_ports", "port_faults"] {
        execute(&database(&node.daemon), &format!("UPDATE {table} SET boot_id = 'earlier'")).await;
    }
}

#[tokio::test]
async fn flaps_and_errors_outlast_a_restart_and_not_a_reboot() {
    let mut node = Node::healthy(Sysfs::h100()).await;
    node.sysfs.write("mlx5_3", "counters/link_downed", "2");
    node.sysfs.write("mlx5_4", "counters/symbol_error", "500");
    let (flapping, errors) = ("port.flapping mlx5_3:1", "port.errors_rising mlx5_4:1");
    node.has(&[errors]).await;
    node.daemon.terminate().await;
    node.daemon.restart().await;
    node.has(&[errors]).await;
    node.sysfs.write("mlx5_3", "counters/link_downed", "3");
    node.has(&[flapping, errors]).await;

    reboot(&mut node).await;
    node.daemon.restart().await;
    node.has(&[]).await;
}

#[tokio::test]
#[ignore = "needs a mount namespace"]
async fn unshared_a_port_that_has_yet_to_come_up_after_a_reboot_drains_no_node() {
    let sysfs = Sysfs::h100();
    let uptime = sysfs.root().join("uptime");
    let script = r#"mount --bind "$0" /proc/uptime && exec "$@""#;
    let prefix =
        ["unshare", "--map-root-user", "--mount", "sh", "-c", script, uptime.to_str().unwrap()];
    sysfs.put("uptime", "10.00 0.00");
    let daemon = sysfs.serve_with_verbs(Daemon::builder().prefix(prefix)).await.start().await;
    let mut node = Node { daemon, sysfs };
    node.has(&[]).await;
    // It has worked in this boot.
    node.sysfs.set_link("mlx5_3", false);
    assert_eq!(node.verdict().await, Some(1));

    for (seconds, verdict) in [("10.00 0.00", 3), ("300.00 0.00", 1)] {
        reboot(&mut node).await;
        node.sysfs.put("uptime", seconds);
        node.daemon.restart().await;
        node.has(&["port.lost mlx5_3:1"]).await;
        assert_eq!(node.verdict().await, Some(verdict));
    }
}

#[tokio::test]
async fn a_change_that_may_be_the_fabrics_leaves_the_verdict_open() {
    let node = Node::healthy(Sysfs::h100()).await;
    for text in ["2: INIT", "0: NOP"] {
        node.sysfs.put(port("mlx5_3", "state"), text);
        assert_eq!(node.verdict().await, Some(3), "{text}");
    }
    node.sysfs.set_link("mlx5_3", true);

    for (rate, id, verdict) in
        [("200 Gb/sec (4X HDR)", "port.all_slower", 3), ("10 Gb/sec (4X SDR)", "port.degraded", 1)]
    {
        COMPUTE.iter().for_each(|n| node.sysfs.write(&format!("mlx5_{n}"), "rate", rate));
        let findings = COMPUTE.map(|n| format!("{id} mlx5_{n}:1"));
        node.has(&findings.each_ref().map(String::as_str)).await;
        assert_eq!(node.verdict().await, Some(verdict));
    }
    node.daemon.reload("expect.rate = '10Gb/s'").await;
    node.has(&[]).await;
}

#[tokio::test]
async fn a_storage_port_that_looks_like_a_slow_rail_is_no_error_even_when_a_rail_fails() {
    let sysfs = Sysfs::h100();
    sysfs.install(&Adapter { rate: "200 Gb/sec (2X NDR)", ..Adapter::infiniband("storage", 0xe0) });
    let daemon = sysfs.serve_with_verbs(Daemon::builder()).await.start().await;
    let node = Node { daemon, sysfs };
    let slower = "port.slower_than_twins storage:1";
    node.has(&[slower]).await;
    assert_eq!(node.verdict().await, Some(0));
    node.sysfs.set_link("mlx5_3", false);
    node.has(&["port.lost mlx5_3:1", slower]).await;
}
