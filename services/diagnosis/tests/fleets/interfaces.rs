//! Faults of interfaces' addresses, routes and links, which can look like a bad cable or switch.

use crate::{
    cases::{assert_names, fleet},
    fleet::{Fleet, Gathered, Kind, Scope},
};

#[test]
fn a_port_with_a_wrong_netmask_or_subnet_is_named_although_its_probes_pass() {
    for is_other_subnet in [false, true] {
        let mut gathered = fleet(16, 2).gather();
        for (number, node) in gathered.nodes.iter_mut().enumerate() {
            node.rails[1].addresses = vec![format!("10.0.1.{number}/24")];
            for path in node.paths.iter_mut().filter(|it| it.current && it.rail == "mlx5_1:1") {
                path.no_route = node.node == "n3" || (is_other_subnet && path.peer == "n3");
            }
        }
        assert_names(&gathered, &["address.unresolved Port n3 mlx5_1:1"]);
        gathered.nodes[3].rails[1].addresses.push("10.0.2.1/24".into());
        assert_names(&gathered, &["healthy Fabric"]);
    }
}

#[test]
fn two_lossy_ports_of_four_nodes_are_not_put_down_to_the_switches() {
    let lossy = fleet(4, 2).with(Kind::Loss(0.2), Scope::Port((1, 0)), 60.0);
    let mut gathered = lossy.with(Kind::Loss(0.2), Scope::Port((2, 1)), 60.0).gather();
    assert_names(&gathered, &["unknown Fabric"]);
    for (node, rail) in [(1, 0), (2, 1)] {
        gathered.nodes[node].rails[rail].link_loss_time = Some(Default::default());
    }
    assert_names(&gathered, &["path.loss Port n1 mlx5_0:1", "path.loss Port n2 mlx5_1:1"]);
}

#[test]
fn a_link_that_both_of_two_nodes_lost_is_blamed_on_neither() {
    let mut gathered = fleet(2, 2).with(Kind::Loss(0.3), Scope::Port((1, 0)), 60.0).gather();
    gathered.nodes[1].rails[0].link_loss_time = Some(Default::default());
    assert_names(&gathered, &["path.loss Port n1 mlx5_0:1"]);
    gathered.nodes[0].rails[0].link_loss_time = Some(Default::default());
    assert_names(&gathered, &["path.loss Path n0 n1"]);
}

#[test]
fn a_second_address_is_a_duplicate_only_if_another_port_probes_from_it() {
    let mut lossy = fleet(4, 2).with(Kind::Loss(0.5), Scope::Port((3, 1)), 60.0).gather();
    lossy.nodes[2].rails[1].addresses = vec!["10.0.1.2/24".into(), "10.0.1.3/24".into()];
    lossy.nodes[3].rails[1].addresses = vec!["10.0.1.3/24".into()];
    assert_names(&lossy, &["address.unresolved Path n2 n3"]);

    let mut gathered = fleet(4, 2).gather();
    for node in [2, 3] {
        let own = format!("10.0.1.{node}/24");
        gathered.nodes[node].rails[1].addresses = vec![own, "10.0.1.100/24".into()];
    }
    assert_names(&gathered, &["healthy Fabric"]);
}

#[test]
fn two_ports_with_one_address_are_named_unless_their_fabrics_are_separate() {
    let mut gathered = fleet(4, 2).with(Kind::Loss(0.5), Scope::Port((2, 1)), 60.0).gather();
    for node in [2, 3] {
        gathered.nodes[node].rails[1].addresses = vec!["10.0.1.3/24".into()];
    }
    assert_names(&gathered, &["address.unresolved Path n2 n3"]);

    let mut gathered = fleet(4, 2).gather();
    for (node, rail) in [(2, 0), (3, 1)] {
        gathered.nodes[node].rails[rail].addresses = vec!["10.0.1.3/24".into()];
    }
    assert_names(&gathered, &["healthy Fabric"]);
}

#[test]
fn two_lossy_ports_of_one_rail_are_not_put_down_to_its_switches() {
    for nodes in [4, 5] {
        let lossy = fleet(nodes, 2).with(Kind::Loss(0.15), Scope::Port((0, 1)), 60.0);
        let findings = lossy.with(Kind::Loss(0.15), Scope::Port((1, 1)), 60.0).gather().diagnose();
        let [only] = &findings.diagnoses[..] else { panic!("{:#?}", findings.diagnoses) };
        let mut named = Vec::from_iter(only.evidence.iter().map(|it| &*it.node));
        named.sort_unstable();
        assert_eq!((&*only.id, named), ("unknown", vec!["n0", "n1"]));
    }
}

#[test]
fn a_port_that_two_of_three_peers_cannot_reach_is_not_blamed() {
    let mut gathered = fleet(4, 2).with(Kind::Blackhole, Scope::Port((2, 1)), 60.0).gather();
    assert_names(&gathered, &["path.loss Port n2 mlx5_1:1"]);
    for (node, sound) in gathered.nodes.iter_mut().zip(fleet(4, 2).gather().nodes) {
        let name = node.node.clone();
        node.paths.retain(|it| name != "n3" && it.peer != "n3");
        node.paths.extend(sound.paths.into_iter().filter(|it| name == "n3" || it.peer == "n3"));
    }
    assert_names(&gathered, &["unknown Program n2"]);
    assert_eq!(gathered.diagnose().suspects.len(), 1, "`weftctl mesh` must still fail");
}

#[test]
fn one_mac_address_on_two_ports_is_named_if_they_share_a_subnet_and_lose_probes() {
    let lossy = || fleet(4, 2).with(Kind::Loss(0.5), Scope::Port((2, 1)), 60.0);
    for (mut fleet, subnet, expected) in [
        (lossy(), 1, "address.unresolved Path n2 n3"),
        (lossy(), 2, "path.loss Port n2 mlx5_1:1"),
        (fleet(4, 2), 1, "healthy Fabric"),
    ] {
        let mut gathered = fleet.gather();
        for (node, subnet) in [(2, 1), (3, subnet)] {
            let rail = &mut gathered.nodes[node].rails[1];
            rail.addresses = vec![format!("10.0.{subnet}.{node}/24")];
            rail.hardware_address = "02:00:00:00:00:01".into();
        }
        assert_names(&gathered, &[expected]);
    }
}

#[test]
fn links_that_keep_dropping_are_named_although_no_probe_is_lost() {
    for (drops, expected) in [
        (&[2, 2, 2, 2][..], "healthy Fabric"),
        (&[0, 3, 2, 0], "link.down Port n1 mlx5_1:1"),
        (&[3, 2, 2, 2], "link.down Rail mlx5_1:1 mlx5_1:1"),
        (&[3, 3], "link.down Rail mlx5_1:1 mlx5_1:1"),
    ] {
        let mut gathered = fleet(drops.len(), 2).gather();
        for (node, &count) in gathered.nodes.iter_mut().zip(drops) {
            node.rails[1].link_loss_count = count;
        }
        assert_names(&gathered, &[expected]);
        if let Some(node) = drops.iter().position(|&count| count == 3) {
            let rail = &mut gathered.nodes[node].rails[1];
            (rail.problem, rail.link_down) = ("it has no link".into(), true);
            rail.problem_time = Some(Default::default());
            assert_names(&gathered, &[expected]);
        }
    }
}

/// Port `R` of node `N` gets the address that `address(N, R)` gives, and the MAC address `N:R`.
fn addressed(mut fleet: Fleet, address: impl Fn(usize, usize) -> String) -> Gathered {
    let mut gathered = fleet.gather();
    for (number, node) in gathered.nodes.iter_mut().enumerate() {
        for (index, rail) in node.rails.iter_mut().enumerate() {
            rail.addresses = vec![address(number, index)];
            (rail.hardware_address, rail.answered) = (format!("{number}:{index}"), true);
        }
    }
    gathered
}

fn subnet_per_rail(node: usize, rail: usize) -> String {
    format!("10.{rail}.{}.{}/16", node / 256, node % 256)
}

#[test]
fn an_address_that_another_host_has_taken_is_no_loss() {
    let at_port = ["address.unresolved Port n2 mlx5_1:1"];
    for (kind, age, mac, expected) in [
        (Kind::Blackhole, 20.0, "9:9", at_port),
        (Kind::Loss(0.3), 60.0, "9:9", at_port),
        (Kind::Blackhole, 600.0, "9:9", ["unknown Program n2"]),
        (Kind::Blackhole, 20.0, "2:1", ["path.loss Port n2 mlx5_1:1"]),
    ] {
        let mut gathered =
            addressed(fleet(6, 2).with(kind, Scope::Port((2, 1)), age), subnet_per_rail);
        gathered.nodes[2].rails[1].answered = false;
        let paths = gathered.nodes.iter_mut().flat_map(|it| &mut it.paths);
        for path in paths.filter(|it| it.peer == "n2" && it.peer_rail == "mlx5_1:1") {
            path.silent_hardware_addresses = vec![mac.into()];
        }
        assert_names(&gathered, &expected);
    }
}

#[test]
fn one_peers_wrong_arp_entry_is_not_the_ports_fault() {
    let mut gathered =
        addressed(fleet(6, 1).with(Kind::Blackhole, Scope::Pair(0, 2), 60.0), subnet_per_rail);
    for path in gathered.nodes[0].paths.iter_mut().filter(|it| it.peer == "n2") {
        path.silent_hardware_addresses = vec!["9:9".into()];
    }
    assert_names(&gathered, &["address.unresolved Path n0 n2"]);
    gathered.nodes[0].rails[0].answered = false;
    assert_names(&gathered, &["path.loss Path n0 n2"]);
}

#[test]
fn cables_that_were_swapped_from_the_start_are_named() {
    for (nodes, swapped, expected) in [
        (3, &[1][..], &["address.unresolved Node n1"][..]),
        (2, &[1], &["address.unresolved Fabric"]),
        (4, &[2, 3], &["address.unresolved Fabric"]),
        (16, &[1, 5], &["address.unresolved Node n1", "address.unresolved Node n5"]),
        (500, &[1, 2, 3, 4], &["address.unresolved Fabric"]),
    ] {
        let address =
            |node, rail| subnet_per_rail(node, rail ^ usize::from(swapped.contains(&node)));
        assert_names(&addressed(fleet(nodes, 2), address), expected);
    }
    let one = |node, rail| {
        if (node, rail) == (3, 1) { "10.0.9.9/16".into() } else { subnet_per_rail(node, rail) }
    };
    let mut gathered = addressed(fleet(8, 2), one);
    assert_names(&gathered, &["address.unresolved Port n3 mlx5_1:1"]);
    gathered.nodes[3].rails[1].addresses.push(subnet_per_rail(3, 1));
    assert_names(&gathered, &["healthy Fabric"]);
}

#[test]
fn subnets_that_share_a_switch_are_not_miscabled_whichever_nodes_are_asked() {
    for (seed, (nodes, asked)) in
        (0..200).zip([(4, 4), (5, 3), (40, 10), (40, 25)].into_iter().cycle())
    {
        let mut gathered = addressed(Fleet::new(nodes, 2, true, seed), subnet_per_rail);
        gathered.nodes.truncate(asked);
        gathered.addresses.truncate(asked);
        assert_names(&gathered, &["healthy Fabric"]);
    }
}

#[test]
fn a_netmask_that_covers_routed_peers_is_named_unless_they_are_reached() {
    let address = |node, rail| {
        format!("10.{rail}.{}.{node}/{}", node / 3, if (node, rail) == (1, 0) { 16 } else { 24 })
    };
    let mut gathered = addressed(fleet(9, 2), address);
    assert_names(&gathered, &["healthy Fabric"]);
    for node in &mut gathered.nodes {
        node.paths.retain(|path| {
            let ends = [&*node.node, &*path.peer];
            path.rail != "mlx5_0:1" || !ends.contains(&"n1") || ends.iter().all(|&it| it < "n3")
        });
    }
    assert_names(&gathered, &["address.unresolved Port n1 mlx5_0:1"]);
}

#[test]
fn a_new_nodes_port_that_nobody_has_answered_is_not_healthy_where_its_rail_works() {
    for (working, uptime, expected) in
        [(3, 10, "unknown Fabric"), (1, 10, "healthy Fabric"), (3, 600, "healthy Fabric")]
    {
        let mut gathered = fleet(4, 2).gather();
        for (number, node) in gathered.nodes.iter_mut().enumerate() {
            for (index, rail) in node.rails.iter_mut().enumerate() {
                rail.answered = index == 0 || number < working;
                rail.reached_rails.extend(rail.answered.then(|| rail.name.clone()));
            }
            node.uptime = Some(std::time::Duration::from_secs(uptime).into());
        }
        assert_names(&gathered, &[expected]);
    }
}

#[test]
fn a_port_that_was_never_answered_is_not_blamed_if_its_subnet_differs() {
    let (blamed, unknown) = ("path.loss Port n3 mlx5_1:1", "unknown Program n3");
    for (own, no_route, expected) in [
        ("10.1.0.3/16", false, blamed),
        ("10.9.0.3/16", false, blamed),
        ("10.9.0.3/16", true, unknown),
        ("10.9.0.3/8", false, unknown),
    ] {
        let address = |node, rail| {
            if (node, rail) == (3, 1) { own.into() } else { subnet_per_rail(node, rail) }
        };
        let mut gathered =
            addressed(fleet(4, 2).with(Kind::Blackhole, Scope::Port((3, 1)), 60.0), address);
        for node in &mut gathered.nodes {
            node.paths.retain(|it| it.peer != "n3" || it.rail != "mlx5_1:1");
            node.paths.iter_mut().for_each(|it| it.no_route = no_route && it.answered_count == 0);
        }
        assert_names(&gathered, &[expected]);
        gathered.nodes[3].rails[1].reached_rails = vec!["mlx5_1:1".into()];
        assert_names(&gathered, &[blamed]);
    }
}
