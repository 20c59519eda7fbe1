//! The mesh finds which rails belong together, and judges its own node's.

use std::{cell::Cell, rc::Rc};

use super::{mesh::mesh, *};

/// A host's index, and the number of its rail.
type Port = (usize, u8);

impl Network {
    /// `loss` gives the chance that a datagram from one RDMA port to another is lost.
    fn cable(&mut self, loss: impl Fn(Port, Port) -> f64 + 'static) {
        let mut rng = self.rng.fork();
        self.filter = Box::new(move |it| {
            it.rail == UDP || rng.f64() >= loss((it.from, it.bytes[2]), (it.to, it.rail.0))
        });
    }

    pub(super) fn restart(&mut self, host: usize) {
        self.start(host);
        self.join_mesh(host);
    }

    /// The rails that have lost probes within the window.
    fn lossy_rails(&self, host: usize) -> Vec<u8> {
        let report = self.report(host);
        let is_lossy = |rail: &RailReport| {
            report.paths.iter().any(|path| path.rail == rail.name.label() && path.tally.lost() > 0)
        };
        (1..).zip(&report.rails).filter(|(_, rail)| is_lossy(rail)).map(|(it, _)| it).collect()
    }

    fn verdicts(&self) -> Vec<(Port, LossCause)> {
        let of = |host| {
            let rails = (1..).zip(self.report(host).rails);
            rails.filter_map(move |(number, rail)| Some(((host, number), rail.loss?.cause)))
        };
        (0..self.hosts.len()).filter(|&host| self.is_running(host)).flat_map(of).collect()
    }

    /// Returns the ports that were blamed on their own nodes at any time.
    fn watch(&mut self, seconds: u32) -> Vec<Port> {
        let mut blamed = Vec::new();
        for _ in 0..seconds {
            self.run(SECOND);
            let own = self.verdicts().into_iter().filter(|it| it.1 == LossCause::ThisNode);
            blamed.extend(own.map(|(port, _)| port));
        }
        blamed.sort_unstable();
        blamed.dedup();
        blamed
    }

    pub(super) fn assert_nothing_was_ever_lost(&self) {
        for report in (0..self.hosts.len()).map(|host| self.report(host)) {
            let is_well = |rail: &RailReport| rail.tally.lost() == 0 && rail.loss.is_none();
            assert!(
                report.rails.iter().all(is_well) && report.unreachable.is_empty(),
                "{report:?}"
            );
        }
    }
}

fn cut_if(is_cut: bool) -> f64 {
    f64::from(u8::from(is_cut))
}

/// Rails 1 and 2 are one fabric, rail 3 is another, and rail 4 leads nowhere.
fn are_apart(a: Port, b: Port) -> bool {
    !matches!((a.1, b.1), (1 | 2, 1 | 2) | (3, 3))
}

fn cluster(hosts: usize, ports: u8, loss: impl Fn(Port, Port) -> f64 + 'static) -> Network {
    let mut network = stopped(hosts, ports);
    network.cable(loss);
    mesh(network)
}

#[test]
fn ports_that_are_apart_lose_nothing_and_are_tried_ever_more_rarely() {
    let probes = Rc::new(Cell::new(0));
    let counter = probes.clone();
    let mut network = cluster(3, 4, move |a, b| {
        counter.set(counter.get() + u32::from(a.0 == 0 && are_apart(a, b)));
        cut_if(are_apart(a, b))
    });
    network.run(5 * MINUTE);
    probes.set(0);
    network.run(5 * MINUTE);
    // Eleven pairs of rails are apart. Without the back-off, they would get some 400 probes.
    assert!((1..=2 * 11 * 3).contains(&probes.get()), "{probes:?}");
    network.assert_nothing_was_ever_lost();
    let rails = network.report(0).rails;
    let found: Vec<_> = rails.iter().map(|rail| (rail.reaches.len(), rail.has_no_path)).collect();
    assert_eq!((found, rails[3].sent), (vec![(2, false), (2, false), (1, false), (0, true)], 0));
    assert!(!network.hosts[0].events.iter().any(|event| matches!(event, Event::Silent { .. })));
}

#[test]
fn nodes_on_separate_fabrics_lose_nothing_although_their_ports_have_the_same_names() {
    let mut network = cluster(12, 1, |a, b| cut_if((a.0 < 9) != (b.0 < 9)));
    network.run(2 * MINUTE);
    network.assert_nothing_was_ever_lost();
    assert!((0..12).all(|host| network.report(host).rails[0].is_answered));
}

#[test]
fn configured_groups_count_what_has_never_worked() {
    let mut network = cluster(2, 2, |a, b| cut_if(a.1 != 1 || b.1 != 1));
    let mut config = MeshConfig::new(vec![Target::new(&address(1).ip().to_string(), 7461)]);
    config.groups = RailGroups::Listed(Vec::new());
    network.call(0, |engine, now| engine.set_mesh(now, Some(config)));
    network.run(15 * SECOND);
    assert_eq!([0, 1].map(|host| network.lossy_rails(host)), [vec![2], vec![]]);
}

#[test]
fn a_port_that_dies_is_blamed_through_restarts_until_it_is_mended() {
    let mut network = cluster(5, 4, |a, b| cut_if(are_apart(a, b)));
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
    let mut network = cluster(6, 1, |_, _| 0.0);
    network.run(20 * SECOND);
    network.kill(5);
    network.cable(|_, b| if b.0 == 1 { 0.1 } else { 0.0 });
    assert_eq!(network.watch(45), [(1, 1)]);
    assert_eq!(network.verdicts(), [((1, 1), LossCause::ThisNode)]);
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
        let mut network = cluster(7, 1, |_, _| 0.0);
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
    let mut network = running(5, 1);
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
    assert!(network.verdicts().contains(&((0, 1), LossCause::Shared)));
}

#[test]
fn a_node_that_can_contact_no_peer_is_cut_off_and_not_blamed() {
    let mut network = cluster(4, 1, |_, _| 0.0);
    network.run(20 * SECOND);
    network.drops_dials = true;
    network.cable(|a, b| cut_if(a.0 == 0 || b.0 == 0));
    assert_eq!(network.watch(40), []);
    assert_eq!([0, 1].map(|host| network.report(host).is_cut_off), [true, false]);
}

#[test]
fn a_port_that_loses_its_address_loses_its_probes() {
    let mut network = cluster(4, 2, |a, b| cut_if(a.1 != b.1));
    network.run(20 * SECOND);
    let RailAddress::Roce { gid, .. } = &mut network.hosts[0].rails[1].address else { panic!() };
    *gid = "fe80::1".parse().unwrap();
    network.apply_rails(0);
    assert_eq!(network.watch(30), [(0, 2)]);
}

#[test]
fn a_port_that_is_recabled_is_found_again_after_a_restart_of_its_node_alone() {
    let mut network = cluster(4, 2, |a, b| cut_if(a.1 != b.1));
    network.run(20 * SECOND);
    network.cable(|a, b| cut_if((a.1 != b.1) != (a.0 == 0 || b.0 == 0)));
    network.restart(0);
    network.run(3 * MINUTE);
    for host in 0..4 {
        assert_eq!(network.lossy_rails(host), [], "{host}");
    }
    assert!(network.report(0).rails.iter().all(|rail| rail.is_answered));
}

#[test]
fn a_dead_port_is_not_forgotten_among_peers_that_it_has_never_met() {
    let mut network = running(60, 1);
    network.join_mesh(0);
    network.run(10 * SECOND);
    network.cable(|_, _| 1.0);
    network.run(2 * MINUTE);
    assert!(network.report(0).rails[0].loss.is_some_and(|loss| loss.is_total));
}
