//! Particular faults, and what is said of them.

use std::time::Duration;

use weft_proto::v1::{
    MeshDirection, MeshSuspectKind, ProbePath, ProbeRail, UnreachableCause, UnreachablePeer,
};

use crate::{
    fleet::{Fault, Fleet, Gathered, Kind, PASSING_SIZE, Scope},
    named,
};

pub(crate) fn fleet(nodes: usize, rails: usize) -> Fleet {
    Fleet::new(nodes, rails, false, 1)
}

#[track_caller]
pub(crate) fn assert_names(gathered: &Gathered, expected: &[&str]) {
    let findings = gathered.diagnose();
    assert_eq!(named(&findings), expected, "{:#?}", findings.diagnoses);
}

#[test]
fn a_split_is_one_diagnosis_with_its_groups() {
    for (seed, (nodes, small)) in
        (0..12).zip([(64, 24), (1000, 400), (1000, 40)].into_iter().cycle())
    {
        let mut fleet =
            Fleet::new(nodes, 1, false, seed).with(Kind::Cut, Scope::Below(small), 15.0);
        let findings = fleet.gather().diagnose();
        assert_eq!(named(&findings), ["fabric.split Fabric"], "{seed}");
        let groups = &findings.diagnoses[0].subject.as_ref().unwrap().groups;
        let names =
            |nodes: std::ops::Range<usize>| Vec::from_iter(nodes.map(|it| format!("n{it}")));
        let groups = Vec::from_iter(groups.iter().map(|it| it.nodes.clone()));
        assert_eq!(groups, [names(small..nodes), names(0..small)], "{seed}");
        assert_eq!(
            findings.diagnoses[0].evidence[1].fact,
            format!("{small} nodes: n[0-{}]", small - 1)
        );
        assert!(findings.suspects.iter().map(|it| it.kind()).eq([MeshSuspectKind::Everywhere]));
    }
}

#[test]
fn a_split_of_one_rail_names_the_rail() {
    let gathered = fleet(64, 2).with(Kind::Blackhole, Scope::BelowOn(24, 1), 15.0).gather();
    assert_names(&gathered, &["fabric.split Fabric"]);
    assert!(gathered.diagnose().diagnoses[0].summary.ends_with("on mlx5_1:1."));
}

#[test]
fn of_58_dead_nodes_among_64_each_is_named_and_no_survivor() {
    for seed in 0..20 {
        let mut fleet = Fleet::new(64, 1, false, seed);
        for node in 6..64 {
            fleet = fleet.with(Kind::Dead, Scope::Node(node), 15.0 + 5.0 * seed as f64);
        }
        let mut dead = Vec::from_iter((6..64).map(|it| format!("peer.unreachable Node n{it}")));
        dead.sort();
        assert_eq!(named(&fleet.gather().diagnose()), dead, "{seed}");
    }
}

#[test]
fn a_node_that_is_cut_off_with_whoever_asks_blames_none_of_the_others() {
    let mut gathered = fleet(16, 1).with(Kind::Cut, Scope::Node(0), 30.0).gather();
    gathered.nodes.truncate(1);
    gathered.silent = gathered.addresses.split_off(1);
    assert!(named(&gathered.diagnose()).iter().all(|it| it.starts_with("unknown")));
}

#[test]
fn one_nodes_view_blames_no_node() {
    for (kind, node, expected) in [
        (Kind::Loss(0.2), 0, "unknown Program n0"),
        (Kind::Loss(0.2), 4, "path.loss Path n0 n4"),
        (Kind::Dead, 4, "peer.unreachable Path n0 n4"),
        (Kind::Killed, 4, "peer.not_listening Program n4"),
        (Kind::Slow, 4, "unknown Path n0 n4"),
    ] {
        let mut nodes = fleet(9, 1).with(kind, Scope::Node(node), 90.0).gather().nodes;
        nodes.truncate(1);
        assert_names(&Gathered { nodes, ..Gathered::default() }, &[expected]);
    }
}

#[test]
fn of_two_nodes_neither_is_blamed() {
    for (kind, id) in [
        (Kind::Loss(0.2), "path.loss"),
        (Kind::Cut, "peer.unreachable"),
        (Kind::Firewall, "path.roce_blocked"),
        (Kind::DropsLarge, "path.mtu"),
        (Kind::WrongKey, "peer.wrong_key"),
    ] {
        let gathered = fleet(2, 1).with(kind, Scope::Node(1), 90.0).gather();
        assert_names(&gathered, &[&format!("{id} Path n0 n1")]);
    }
}

#[test]
fn a_fault_of_a_whole_rail_or_of_every_path_is_one_diagnosis() {
    for (kind, id) in [
        (Kind::Loss(0.05), "path.loss"),
        (Kind::Blackhole, "path.loss"),
        (Kind::Firewall, "path.roce_blocked"),
        (Kind::DropsLarge, "path.mtu"),
        (Kind::Slow, "path.slow"),
        (Kind::LinkDown, "link.down"),
    ] {
        let gathered = fleet(32, 2).with(kind, Scope::Rail(1), 20.0).gather();
        assert_names(&gathered, &[&format!("{id} Rail mlx5_1:1 mlx5_1:1")]);
    }
    let mut joined = Fleet::new(32, 2, true, 1).with(Kind::Blackhole, Scope::AcrossRails, 20.0);
    assert_names(&joined.gather(), &["path.loss Rail mlx5_0:1 mlx5_1:1"]);
    assert_names(
        &fleet(32, 2).with(Kind::Loss(0.02), Scope::OneIn(1), 90.0).gather(),
        &["path.loss Fabric"],
    );
}

#[test]
fn the_nodes_behind_a_bad_uplink_are_not_blamed() {
    for (kind, id) in
        [(Kind::Loss(0.1), "path.loss"), (Kind::Slow, "path.slow"), (Kind::DropsLarge, "path.mtu")]
    {
        assert_names(
            &fleet(32, 1).with(kind, Scope::Below(5), 40.0).gather(),
            &[&format!("{id} Fabric")],
        );
    }
}

#[test]
fn ten_nodes_that_also_lose_with_each_other_are_each_named() {
    let lossy = |fleet: Fleet, node| fleet.with(Kind::Loss(0.05), Scope::Node(node), 90.0);
    let expected = Vec::from_iter((0..10).map(|node| format!("path.loss Node n{node}")));
    let gathered = (0..10).fold(fleet(32, 1), lossy).gather();
    assert_names(&gathered, &Vec::from_iter(expected.iter().map(String::as_str)));
}

#[test]
fn links_that_are_lost_together_are_one_fault_of_the_fabric() {
    let cut = |fleet: Fleet, node| fleet.with(Kind::LinkDown, Scope::Port((node, 1)), 40.0);
    let mut gathered = (0..5).fold(fleet(32, 2), cut).gather();
    gathered.nodes[4].rails[1].problem_time.as_mut().unwrap().seconds += 600;
    assert_names(&gathered, &["link.down Fabric", "link.down Port n4 mlx5_1:1"]);

    for (node, seconds) in gathered.nodes.iter_mut().zip([0, 3, 6, 9, 12]) {
        node.rails[1].problem_time.as_mut().unwrap().seconds = seconds;
    }
    assert_eq!(gathered.diagnose().diagnoses.len(), 5, "links that fail in turn are not together");
}

#[test]
fn large_packets_that_a_full_queue_drops_are_no_black_hole() {
    let dropping = || fleet(16, 1).with(Kind::DropsLarge, Scope::Node(3), 20.0);
    assert_names(
        &dropping().with(Kind::Slow, Scope::Node(3), 20.0).gather(),
        &["path.slow Node n3"],
    );

    let mut gathered = dropping().gather();
    let paths = gathered.nodes.iter_mut().flat_map(|it| &mut it.paths);
    paths.filter(|it| it.passing_size > 0).zip(0..).for_each(|(it, more)| it.passing_size += more);
    assert_names(&gathered, &["unknown Program n3"]);
}

#[test]
fn a_node_that_has_lost_only_its_management_network_is_not_lossy() {
    let mut gathered = fleet(16, 2).gather();
    gathered.nodes.remove(3);
    gathered.silent.push(gathered.addresses.remove(3));
    gathered.nodes[1].unreachable_peers.push(UnreachablePeer {
        name: "n3".into(),
        cause: UnreachableCause::Silent.into(),
        current: true,
        ..UnreachablePeer::default()
    });
    assert_names(&gathered, &["unknown Path n1 n3"]);
}

#[test]
fn silence_has_no_cause_while_its_node_cannot_read_its_own_links() {
    let mut gathered = fleet(16, 2).with(Kind::Firewall, Scope::Port((3, 1)), 40.0).gather();
    gathered.nodes[3].host_unread = true;
    assert_names(&gathered, &["unknown Program n3"]);
}

#[test]
fn a_port_that_loses_just_over_one_percent_is_found_and_its_direction_given() {
    let mut gathered =
        fleet(2000, 2).with(Kind::Loss(0.012), Scope::Port((1234, 1)), 90.0).gather();
    for results in &mut gathered.nodes {
        for path in &mut results.paths {
            let lost = path.lost_outbound_count + path.lost_returning_count;
            let outbound = if results.node == "n1234" { lost } else { 0 };
            (path.lost_outbound_count, path.lost_returning_count) = (outbound, lost - outbound);
        }
    }
    assert_names(&gathered, &["path.loss Port n1234 mlx5_1:1"]);
    assert_eq!(gathered.diagnose().suspects[0].direction(), MeshDirection::Transmit);
}

#[test]
fn a_port_that_hears_and_is_never_answered_cannot_send() {
    let mut gathered = fleet(16, 2).with(Kind::Blackhole, Scope::Port((3, 1)), 90.0).gather();
    assert_eq!(gathered.diagnose().suspects[0].direction(), MeshDirection::Unspecified);
    gathered.nodes[3].rails[1].hearing = true;
    let findings = gathered.diagnose();
    assert_eq!(findings.suspects[0].direction(), MeshDirection::Transmit);
    assert!(findings.diagnoses[0].next_step.contains(" --port mlx5_1:1`"), "{findings:?}");
}

#[test]
fn the_size_that_passes_is_given() {
    let findings = fleet(16, 1).with(Kind::DropsLarge, Scope::Node(3), 20.0).gather().diagnose();
    assert!(findings.diagnoses[0].summary.contains(&format!("{PASSING_SIZE} bytes pass")));
}

#[test]
fn a_port_with_another_mtu_is_named_unless_it_is_on_infiniband() {
    let mut gathered = fleet(16, 2).gather();
    gathered.nodes[3].rails[1].mtu = 1024;
    assert_names(&gathered, &["path.mtu Port n3 mlx5_1:1"]);
    gathered.nodes.iter_mut().for_each(|node| node.rails[1].infiniband = true);
    assert_names(&gathered, &["healthy Fabric"]);
}

#[test]
fn arp_flux_is_named_only_where_it_does_harm() {
    for (kind, named) in
        [(Kind::Firewall, "host.arp_flux Node n3"), (Kind::Blackhole, "unknown Program n3")]
    {
        let mut gathered = fleet(16, 2).with(kind, Scope::Port((3, 1)), 20.0).gather();
        gathered
            .nodes
            .iter_mut()
            .flat_map(|it| &mut it.rails)
            .for_each(|rail| rail.arp_flux = true);
        assert_names(&gathered, &[named]);
    }
}

#[test]
fn a_port_that_has_never_worked_is_no_fault_if_it_is_down_on_most_nodes() {
    let mut gathered = fleet(16, 2).with(Kind::LinkDown, Scope::Rail(1), 1000.0).gather();
    gathered.nodes.iter_mut().for_each(|node| node.rails[1].problem_time = None);
    gathered.nodes.iter_mut().for_each(|node| node.paths.retain(|it| it.rail == "mlx5_0:1"));
    assert_names(&gathered, &["healthy Fabric"]);
}

#[test]
fn a_port_that_is_unusable_is_blamed_only_for_a_known_cause() {
    let mut gathered = fleet(16, 2).with(Kind::LinkDown, Scope::Port((3, 1)), 20.0).gather();
    gathered.nodes[3].rails[1].link_down = false;
    assert_names(&gathered, &["unknown Program n3"]);
    gathered.nodes[3].rails[1].no_address = true;
    assert_names(&gathered, &["address.changed Port n3 mlx5_1:1"]);
}

#[test]
fn an_adapter_that_has_gone_is_blamed_though_no_other_node_has_its_name() {
    let mut gathered = fleet(16, 2).gather();
    let (name, problem) = ("port at 0000:c0:00.0".into(), "its adapter has gone".into());
    gathered.nodes[3].rails.push(ProbeRail { name, problem, missing: true, ..Default::default() });
    assert_names(&gathered, &["device.removed Port n3 port at 0000:c0:00.0"]);
    let gone = gathered.nodes[3].rails.pop().unwrap();
    gathered.nodes.iter_mut().for_each(|it| it.rails.push(gone.clone()));
    assert_names(&gathered, &["device.removed Rail port at 0000:c0:00.0 port at 0000:c0:00.0"]);
}

#[test]
fn loss_at_a_port_that_has_lost_an_address_is_not_put_down_to_its_cable() {
    let lossy = || fleet(16, 2).with(Kind::Loss(0.2), Scope::Port((3, 1)), 30.0).gather();
    for (mut gathered, rail, expected) in [
        (lossy(), 1, "unknown Program n3"),
        (lossy(), 0, "path.loss Port n3 mlx5_1:1"),
        (fleet(16, 2).gather(), 1, "healthy Fabric"),
    ] {
        gathered.nodes[3].rails[rail].address_loss_time = Some(Default::default());
        assert_names(&gathered, &[expected]);
    }
}

#[test]
fn a_port_may_take_a_minute_to_come_up_after_a_boot() {
    let mut gathered = fleet(16, 2).with(Kind::LinkDown, Scope::Port((3, 1)), 90.0).gather();
    gathered.nodes[3].rails[1].problem_time = None;
    assert_names(&gathered, &["link.down Port n3 mlx5_1:1"]);
    gathered.nodes[3].uptime = Some(Duration::from_secs(30).into());
    assert_names(&gathered, &["healthy Fabric"]);
}

#[test]
fn a_dead_node_is_not_lossy_because_a_stalled_peer_has_not_noticed() {
    for stalled_count in [0, 5] {
        let mut gathered = fleet(9, 1).with(Kind::Dead, Scope::Node(8), 20.0).gather();
        let mut paths = gathered.nodes.iter_mut().flat_map(|it| &mut it.paths);
        let path = paths.find(|it| it.peer == "n8" && it.current).unwrap();
        (path.answered_count, path.unanswered_count, path.stalled_count) = (9, 0, stalled_count);
        assert_names(&gathered, &["peer.unreachable Node n8"]);
    }
}

#[test]
fn short_stalls_hide_no_loss_and_long_ones_leave_it_open() {
    let mut gathered = fleet(16, 1).with(Kind::Loss(0.1), Scope::Node(3), 30.0).gather();
    for (seconds, expected) in [(5, "path.loss Node n3"), (50, "unknown Fabric")] {
        gathered.nodes[3].stall_time = Some(Duration::from_secs(seconds).into());
        assert_names(&gathered, &[expected]);
    }
}

#[test]
fn the_few_milliseconds_that_a_busy_host_adds_are_no_fault() {
    let mut gathered = fleet(16, 1).gather();
    let busy = Some(Duration::from_millis(12).into());
    for path in &mut gathered.nodes[3].paths {
        (path.recent_round_trip, path.mean_round_trip) = (busy, busy);
    }
    gathered.nodes.iter_mut().for_each(|node| node.paths.retain(|it| it.peer != "n3"));
    assert_names(&gathered, &["healthy Fabric"]);
}

#[test]
fn swapped_cables_are_no_split() {
    let mut gathered = fleet(9, 2).with(Kind::Blackhole, Scope::Node(3), 20.0).gather();
    let crossed = gathered.nodes[3].paths.iter().map(|it| ProbePath {
        rail: it.rail.clone(),
        peer: it.peer.clone(),
        peer_rail: if it.rail == "mlx5_0:1" { "mlx5_1:1" } else { "mlx5_0:1" }.into(),
        answered_count: 20,
        current: true,
        ..ProbePath::default()
    });
    let crossed = Vec::from_iter(crossed);
    gathered.nodes[3].paths.extend(crossed);
    assert_names(&gathered, &["path.loss Node n3"]);
}

#[test]
fn a_path_is_not_slow_if_the_peers_probes_cross_it_quickly() {
    for (slow_probers, expected) in [(1, "healthy Fabric"), (2, "path.slow Path n0 n1")] {
        let mut gathered = fleet(3, 1).gather();
        let paths = gathered.nodes[..slow_probers].iter_mut().flat_map(|it| &mut it.paths);
        for path in paths.filter(|it| it.peer != "n2") {
            let slow = Some(Duration::from_millis(25).into());
            (path.recent_round_trip, path.mean_round_trip) = (slow, slow);
        }
        assert_names(&gathered, &[expected]);
    }
}

#[test]
fn a_congested_port_is_named_although_its_queue_is_sometimes_short() {
    let mut gathered = fleet(16, 2).with(Kind::Slow, Scope::Port((3, 1)), 60.0).gather();
    let paths = gathered.nodes[3].paths.iter_mut().filter(|it| it.current && it.rail == "mlx5_1:1");
    paths.take(2).for_each(|it| it.recent_round_trip = Some(Duration::from_millis(1).into()));
    assert_names(&gathered, &["path.slow Port n3 mlx5_1:1"]);
}

#[test]
fn a_frozen_daemon_is_no_suspect() {
    let gathered = fleet(16, 1).with(Kind::Frozen, Scope::Node(3), 20.0).gather();
    assert_names(&gathered, &["unknown Program n3"]);
    assert_eq!(gathered.diagnose().suspects, []);
}

#[test]
fn a_rolling_restart_blames_nobody() {
    let mut fleet = fleet(16, 2);
    for node in 0..16 {
        let end = -3.0 * node as f64;
        fleet.faults.push(Fault {
            kind: Kind::Left,
            scope: Scope::Node(node),
            time: end - 2.0..end,
        });
    }
    assert_names(&fleet.gather(), &["healthy Fabric"]);
}

#[test]
fn a_node_that_left_once_and_has_died_since_is_not_excused() {
    let (dead, excused) = ("peer.unreachable Node n15", "healthy Fabric");
    // The first run said goodbye at 100 s. This is what the other peers heard last.
    for (seconds, epoch, expected) in
        [(200, 0, dead), (102, 2, dead), (102, 1, excused), (102, 0, excused), (98, 2, excused)]
    {
        let mut gathered = fleet(16, 1).with(Kind::Dead, Scope::Node(15), 20.0).gather();
        let reports = gathered.nodes.iter_mut().flat_map(|it| &mut it.unreachable_peers);
        for (index, report) in reports.enumerate() {
            let (cause, seconds, epoch) = match index {
                0 => (UnreachableCause::Left, 100, 1),
                _ => (UnreachableCause::Silent, seconds, epoch),
            };
            report.set_cause(cause);
            report.last_heard_time = Some(pbjson_types::Timestamp { seconds, nanos: 0 });
            report.epoch = epoch;
        }
        assert_names(&gathered, &[expected]);
    }
}

#[test]
fn nodes_of_different_versions_do_not_blame_each_other() {
    let mut gathered = fleet(16, 1).gather();
    let report = UnreachablePeer { address: "n0:7461".into(), current: true, ..Default::default() };
    gathered.nodes[1..].iter_mut().for_each(|node| node.unreachable_peers.push(report.clone()));
    assert_names(&gathered, &["unknown Program n0"]);
    gathered.nodes[0].protocol_version = 2;
    assert_names(&gathered, &["healthy Fabric"]);
}

#[test]
fn two_nodes_of_one_name_are_found_before_either_has_met_the_other() {
    let mut gathered = fleet(16, 1).gather();
    gathered.nodes[5].node = "n2".into();
    assert_names(&gathered, &["peer.name_shared Program n2"]);
    let suspects = gathered.diagnose().suspects;
    assert_eq!(suspects[0].problem, "the nodes at n2-mgmt and n5-mgmt have this name");
}

#[test]
fn with_too_little_to_go_on_the_answer_is_unknown() {
    assert_names(&Gathered::default(), &["unknown Fabric"]);
    let mut gathered = fleet(16, 1).gather();
    gathered.nodes.iter_mut().for_each(|node| node.paths.clear());
    assert_names(&gathered, &["unknown Fabric"]);
}

#[test]
fn results_that_make_no_sense_cause_no_panic() {
    for seed in 0..300 {
        let mut fleet =
            Fleet::new(2 + seed as usize % 7, 2, true, seed).with(Kind::Cut, Scope::Node(1), 20.0);
        let (mut gathered, rng) = (fleet.gather(), &mut fleet.rng);
        let mut number = || [0, 0, 1, 9, 1000, u64::MAX][rng.usize(..6)];
        for node in &mut gathered.nodes {
            node.uptime = Some(pbjson_types::Duration { seconds: number() as i64, nanos: -1 });
            node.unreachable_peers.iter_mut().for_each(|it| it.cause = (number() % 8) as i32);
            for path in &mut node.paths {
                path.peer = format!("n{}", number() % 7);
                (path.answered_count, path.lost_unexplained_count) = (number(), number());
                (path.unanswered_count, path.passing_size) = (number() as u32, number() as u32);
                path.recent_round_trip = Some(Duration::from_secs(number() / 2).into());
            }
        }
        assert!(!gathered.diagnose().diagnoses.is_empty());
    }
}

#[test]
fn a_closed_port_is_no_fault_while_the_node_may_have_said_goodbye() {
    let mut gathered = fleet(16, 2).with(Kind::Left, Scope::Node(15), 2.0).gather();
    let reports = gathered.nodes.iter_mut().flat_map(|it| &mut it.unreachable_peers);
    let count = reports.map(|report| report.set_cause(UnreachableCause::NotListening)).count();
    let found = gathered.diagnose().diagnoses;
    assert!(count > 0 && found.iter().all(|it| it.id == "unknown"), "{found:#?}");
}

#[test]
fn paths_that_a_dead_sa_cannot_give_are_no_nodes_fault() {
    for scope in [Scope::Node(5), Scope::Port((5, 1)), Scope::OneIn(2)] {
        let mut gathered = fleet(64, 2).with(Kind::DeadSa, scope, 40.0).gather();
        assert_names(&gathered, &["sa.unreachable Fabric"]);
        if scope == Scope::Node(5) {
            let others = gathered.nodes.iter_mut().filter(|it| it.node != "n5");
            others.flat_map(|it| &mut it.rails).for_each(|rail| rail.sa_answers = None);
            assert_names(&gathered, &["unknown Fabric"]);
        }
    }
}
