//! When a node blames its own rail.

use weft_diagnosis::own::Symptom;
use weft_protocol::ud::{RailAddress, RailReport};

use super::*;

impl Cluster {
    /// The rails that have lost probes within the window.
    fn lossy_rails(&self, host: usize) -> Vec<u8> {
        let report = self.report(host);
        let is_lossy = |rail: &RailReport| {
            report.paths.iter().any(|path| path.rail == rail.name.label() && path.tally.lost() > 0)
        };
        (1..).zip(&report.rails).filter(|(_, rail)| is_lossy(rail)).map(|(it, _)| it).collect()
    }
}

/// Rails 1 and 2 are one fabric, rail 3 is another, and rail 4 leads nowhere.
fn are_apart(a: Port, b: Port) -> bool {
    !matches!((a.1, b.1), (1 | 2, 1 | 2) | (3, 3))
}

#[test]
fn a_port_that_dies_is_blamed_through_restarts_until_it_is_mended() {
    let mut network = Cluster::new(5, 4, |a, b| cut_if(are_apart(a, b)));
    network.run(20 * SECOND);
    network.cable(|a, b| cut_if(are_apart(a, b) || a == (2, 3) || b == (2, 3)));
    assert_eq!(network.watch(25), [(2, 3)]);
    assert_eq!([0, 2].map(|host| network.lossy_rails(host)), [[3], [3]]);

    network.restart(2);
    assert_eq!(network.watch(35), [(2, 3)]);
    // Now no node remembers that it ever worked.
    (0..5).for_each(|host| network.restart(host));
    assert_eq!(network.watch(70), [(2, 3)]);
    assert_eq!([0, 2].map(|host| network.lossy_rails(host)), [vec![], vec![3]]);

    network.cable(|a, b| cut_if(are_apart(a, b)));
    network.run(15 * SECOND);
    assert_eq!(network.verdicts(), []);
}

#[test]
fn a_port_that_loses_a_tenth_is_blamed_even_beside_a_dead_peer() {
    let mut network = Cluster::new(6, 1, |_, _| 0.0);
    network.run(20 * SECOND);
    network.kill(5);
    network.cable(|_, b| if b.0 == 1 { 0.1 } else { 0.0 });
    assert_eq!(network.watch(45), [(1, 1)]);
    assert_eq!(network.verdicts(), [((1, 1), Fault::ThisNode)]);
    assert!(!network.report(0).is_cut_off);
}

#[test]
fn no_node_is_blamed_for_a_switch_while_it_fails_or_recovers() {
    let faults: [fn(Port, Port) -> f64; 4] = [
        |_, _| 1.0,
        |_, _| 0.05,
        // A leaf switch with two nodes dies, or loses its uplinks.
        |a, b| cut_if(a.0 < 2 || b.0 < 2),
        |a, b| cut_if((a.0 < 2) != (b.0 < 2)),
    ];
    for (number, fault) in faults.into_iter().enumerate() {
        let mut network = Cluster::new(7, 1, |_, _| 0.0);
        network.run(20 * SECOND);
        network.cable(fault);
        assert_eq!(network.watch(45), [], "{number}");
        assert!(network.verdicts().iter().any(|&(port, _)| port == (0, 1)), "{number}");
        network.cable(|_, _| 0.0);
        assert_eq!((network.watch(20), network.verdicts()), (vec![], vec![]), "{number}");
    }
}

#[test]
fn nodes_that_never_met_a_failing_one_still_tell_others_of_it() {
    let mut network = Cluster::running(5, 1);
    let list = |hosts: &[usize]| {
        let target = |&host: &usize| Target::new(&address(host).ip().to_string(), 7461);
        Some(MeshConfig::new(hosts.iter().map(target).collect()))
    };
    for (host, peers) in [&[1, 2][..], &[0, 2], &[0, 1], &[4], &[3]].into_iter().enumerate() {
        network.call(host, |engine, now| engine.set_mesh(now, list(peers)));
    }
    network.run(20 * SECOND);
    // Hosts 0 and 3 are on one switch, and only then do 1 and 2 meet host 3.
    network.cable(|a, b| cut_if([a.0, b.0].iter().any(|host| [0, 3].contains(host))));
    network.run(2 * SECOND);
    for host in [1, 2] {
        network.call(host, |engine, now| engine.set_mesh(now, list(&[0, 1, 2, 3])));
    }
    assert_eq!(network.watch(40), []);
    assert!(network.verdicts().contains(&((0, 1), Fault::Shared)));
}

#[test]
fn a_node_that_can_contact_no_peer_is_cut_off_and_not_blamed() {
    let mut network = Cluster::new(4, 1, |_, _| 0.0);
    network.run(20 * SECOND);
    network.drops_dials = true;
    network.cable(|a, b| cut_if(a.0 == 0 || b.0 == 0));
    assert_eq!(network.watch(40), []);
    assert_eq!([0, 1].map(|host| network.report(host).is_cut_off), [true, false]);
}

#[test]
fn a_port_that_loses_its_address_loses_its_probes() {
    let mut network = Cluster::new(4, 2, |a, b| cut_if(a.1 != b.1));
    network.run(20 * SECOND);
    let RailAddress::Roce { gid, .. } = &mut network.hosts[0].rails[1].address else { panic!() };
    *gid = "fe80::1".parse().unwrap();
    network.apply_rails(0);
    assert_eq!(network.watch(30), [(0, 2)]);
    let lost = |host| network.report(host).rails.iter().map(|it| it.has_lost_address).collect();
    assert_eq!([0, 1].map::<_, Vec<_>>(lost), [[false, true], [false, false]]);
}

#[test]
fn a_dead_port_is_not_forgotten_among_peers_that_it_has_never_met() {
    let mut network = Cluster::running(60, 1);
    network.join_mesh(0);
    network.run(10 * SECOND);
    network.cable(|_, _| 1.0);
    network.run(2 * MINUTE);
    assert_eq!(network.nodes[0].verdicts()[0].symptom, Symptom::Silence);
}

#[test]
fn a_node_with_one_peer_is_not_blamed() {
    let mut network = Cluster::new(2, 1, |_, _| 0.0);
    network.run(10 * SECOND);
    network.cable(|_, _| 1.0);
    assert_eq!(network.watch(40), []);
    assert_eq!(network.verdicts(), [((0, 1), Fault::Unknown), ((1, 1), Fault::Unknown)]);
}

#[test]
fn two_nodes_of_hundreds_behind_one_switch_are_not_blamed_and_one_alone_is() {
    let mut network = Cluster::new(300, 1, |_, _| 0.0);
    network.run(5 * SECOND);
    network.cable(|a, b| cut_if([a.0, b.0].contains(&177)));
    assert!((0..40).any(|_| network.watch(1) == [(177, 1)]));
    network.cable(|a, b| cut_if([a.0, b.0].iter().any(|host| [177, 263].contains(host))));
    assert!(!network.watch(26).contains(&(263, 1)));
    assert_eq!(network.verdicts(), [((177, 1), Fault::Shared), ((263, 1), Fault::Shared)]);
}

#[test]
fn a_black_hole_is_blamed_on_the_one_port_that_has_it_and_on_none_if_all_do() {
    let mut network = Cluster::new(12, 1, |_, _| 0.0);
    network.run(10 * SECOND);
    network.filter = Box::new(|it| it.to != 3 || it.bytes.len() <= 1448);
    assert_eq!(network.watch(60), [(3, 1)]);
    let [verdict] = network.nodes[3].verdicts() else { panic!("{:?}", network.verdicts()) };
    assert_eq!(verdict.symptom, Symptom::BlackHole { passing_size: 1448, full_size: 4096 });
    assert_eq!(network.verdicts(), [((3, 1), Fault::ThisNode)]);

    network.filter = Box::new(|_| true);
    network.run(10 * SECOND);
    assert_eq!(network.verdicts(), []);
    network.run(MINUTE);
    network.filter = Box::new(|it| it.bytes.len() <= 1448);
    assert_eq!((network.watch(40), network.verdicts().len()), (vec![], 12));
}
