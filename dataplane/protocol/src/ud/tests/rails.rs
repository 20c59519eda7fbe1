//! The mesh finds which rails belong together.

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

    pub(super) fn assert_nothing_was_ever_lost(&self) {
        for report in (0..self.hosts.len()).map(|host| self.report(host)) {
            let is_well = |rail: &RailReport| rail.tally.lost() == 0;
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
