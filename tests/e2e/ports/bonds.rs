//! Bonds and VLANs that are odd and well, or look well and are not.

use super::Node;
use crate::{
    doctor::diagnose,
    harness::{Adapter, Daemon, Sysfs},
};

const DEGRADED: &str = "port.bond_degraded mlx5_bond_0:1";

#[tokio::test]
async fn a_member_that_has_a_link_and_carries_nothing_is_found_and_a_spare_is_not() {
    let sysfs = Sysfs::roce();
    sysfs.write_net("eth1", "bonding_slave/state", "active");
    sysfs.write_net("eth1", "bonding_slave/mii_status", "up");
    let node = Node::healthy(sysfs).await;
    for (file, word) in [("state", "backup"), ("mii_status", "down")] {
        let message =
            node.fault(&format!("class/net/eth1/bonding_slave/{file}"), word, DEGRADED).await;
        assert!(message.contains("1 of its 2 members: eth1 has a link, and LACP"), "{message}");
    }
    node.sysfs.write_net("bond0", "bonding/mode", "active-backup 1");
    node.sysfs.write_net("eth1", "bonding_slave/state", "backup");
    node.has(&[]).await;

    ["eth0", "eth1"].iter().for_each(|member| node.sysfs.write_net(member, "speed", "100000"));
    assert!(node.has(&[DEGRADED]).await.ends_with("every member has run at 200 Gb/s"));
}

#[tokio::test]
async fn a_spare_that_has_always_been_slower_is_no_error() {
    let sysfs = Sysfs::roce();
    sysfs.write_net("eth1", "carrier", "0");
    let daemon = sysfs.serve_with_verbs(Daemon::builder().config("")).await.start().await;
    let node = Node { daemon, sysfs };
    let incomplete = ["port.bond_incomplete mlx5_bond_0:1"];
    node.has(&incomplete).await;
    node.sysfs.write_net("eth1", "speed", "25000");
    node.sysfs.write_net("eth1", "carrier", "1");
    assert!(node.has(&incomplete).await.contains("eth1 runs at 25 Gb/s and eth0 at 200"));
    node.daemon.reload("expect.rate = '100Gb/s'").await;
    node.has(&[]).await;
}

/// The kernel gives the bond's GIDs to the active member's device alone.
#[tokio::test]
async fn two_adapters_that_the_kernel_bonds_may_fail_over_and_back() {
    let sysfs = Sysfs::new();
    for (device, bus, member) in [("a", 16, "eth0"), ("b", 32, "eth1")] {
        sysfs.install(&Adapter::roce(device, bus, member));
    }
    sysfs.add_bond("bond0", &["eth0", "eth1"]);
    sysfs.write_net("bond0", "bonding/mode", "active-backup 1");
    let clear = |sysfs: &Sysfs, device| {
        let slots = std::fs::read_dir(sysfs.path(device, "gids")).unwrap().count();
        (0..slots).for_each(|index| sysfs.write(device, &format!("gids/{index}"), "::"));
    };
    clear(&sysfs, "b");
    sysfs.add_address("a", "bond0", "192.0.2.1");
    let node = Node::healthy(sysfs).await;
    for (from, to) in [("a", "b"), ("b", "a")] {
        clear(&node.sysfs, from);
        node.sysfs.add_address(to, "bond0", "192.0.2.1");
        node.has(&[]).await;
    }
    assert!(node.passed().await.contains("b:1: it stands by for a:1"));
    clear(&node.sysfs, "a");
    node.has(&["gid.lost a:1", "gid.lost b:1", "expect.any_port "]).await;
}

#[tokio::test]
async fn nodes_are_compared_by_their_vlans_and_not_by_their_pods_functions() {
    let node = Node::healthy(Sysfs::roce()).await;
    let vlans = async || {
        let profiles = diagnose(&node.daemon).await.profiles;
        let bond = profiles.iter().find(|it| it.port == "mlx5_bond_0:1").unwrap();
        bond.values["list of MTUs of VLANs with an address"].clone()
    };
    node.sysfs.write_net("bond0.200", "mtu", "1500");
    assert_eq!(vlans().await, "[1500, 9000]");
    node.sysfs.write("mlx5_bond_0", "gids/5", "::");
    assert_eq!(vlans().await, "[1500]");

    let node = Node::healthy(Sysfs::sriov()).await;
    node.sysfs.add_address("mlx5_9", "pod0", "198.19.0.9");
    node.sysfs.set_link("mlx5_9", true);
    let profiles = diagnose(&node.daemon).await.profiles;
    assert_eq!(Vec::from_iter(profiles.iter().map(|it| &it.port)), ["mlx5_0:1", "mlx5_1:1"]);
}
