//! Meshes on paper, in which a seeded generator loses probes.

use std::time::Duration;

use fastrand::Rng;

use super::*;
use crate::render::mesh::describe;

/// A node's number, and its rail's.
type Port = (usize, usize);

struct Mesh {
    nodes: usize,
    rails: usize,
    /// On each path.
    probes: u64,
    seed: u64,
}

const SMALL: Mesh = Mesh { nodes: 16, rails: 1, probes: 100, seed: 1 };
const RAILED: Mesh = Mesh { nodes: 16, rails: 8, probes: 100, seed: 1 };

impl Mesh {
    /// Each node probes eight others. `loss` gives the chance that a packet from one port to another is lost.
    fn run(&self, loss: impl Fn(Port, Port) -> f64) -> Vec<Results> {
        let mut rng = Rng::with_seed(self.seed);
        let rail = |rail| v1::ProbeRail { name: format!("r{rail}"), ..Default::default() };
        let node = |from| {
            let mut paths = Vec::new();
            for step in rng.choose_multiple(1..self.nodes, 8) {
                let shift = rng.usize(..self.rails);
                for rail in 0..self.rails {
                    let (a, b) =
                        ((from, rail), ((from + step) % self.nodes, (rail + shift) % self.rails));
                    paths.push(self.path(a, b, [loss(a, b), loss(b, a)], &mut rng));
                }
            }
            let rails = (0..self.rails).map(rail).collect();
            Results { node: format!("n{from}"), rails, paths, ..Default::default() }
        };
        (0..self.nodes).map(node).collect()
    }

    fn path(&self, from: Port, to: Port, [out, back]: [f64; 2], rng: &mut Rng) -> v1::ProbePath {
        let mut lose = |count, chance| match chance {
            0.0 => 0,
            _ => (0..count).filter(|_| rng.f64() < chance).count() as u64,
        };
        let outbound = lose(self.probes, out);
        let returning = lose(self.probes - outbound, back);
        let answered_count = self.probes - outbound - returning;
        let is_told = u64::from(answered_count > 0);
        v1::ProbePath {
            rail: format!("r{}", from.1),
            peer: format!("n{}", to.0),
            peer_rail: format!("r{}", to.1),
            answered_count,
            lost_outbound_count: outbound * is_told,
            lost_returning_count: returning * is_told,
            lost_unexplained_count: (outbound + returning) * (1 - is_told),
            min_round_trip: Some(Duration::from_micros(9).into()),
            ..Default::default()
        }
    }

    fn blame(&self, loss: impl Fn(Port, Port) -> f64) -> Vec<String> {
        blame(&self.run(loss))
    }
}

fn blame(nodes: &[Results]) -> Vec<String> {
    let line =
        |suspect: &v1::MeshSuspect| format!("{} {:?}", describe(suspect), suspect.direction());
    let mut lines: Vec<_> = suspects(nodes, &[], 0.005).iter().map(line).collect();
    lines.sort();
    lines
}

fn when(is_lossy: bool, loss: f64) -> f64 {
    if is_lossy { loss } else { 0.0 }
}

#[test]
fn whatever_the_seed_a_lossy_node_is_blamed_alone_and_stray_losses_on_nobody() {
    for seed in 0..100 {
        let mesh = Mesh { seed, ..SMALL };
        assert_eq!(mesh.blame(|_, _| 0.0005), [""; 0], "{seed}");
        let blamed = mesh.blame(|a, b| 0.0001 + when(a.0 == 5 || b.0 == 5, 0.05));
        assert_eq!(blamed, ["node n5 Both"], "{seed}");
    }
}

#[test]
fn too_few_probes_blame_nobody_rather_than_the_wrong_thing() {
    for (seed, probes) in (0..200).zip((1..20).cycle()) {
        let blamed = Mesh { seed, probes, ..SMALL }.blame(|a, b| when(a.0 == 5 || b.0 == 5, 0.05));
        assert!(blamed.iter().all(|line| line.starts_with("node n5 ")), "{seed}: {blamed:?}");
    }
}

#[test]
fn a_port_is_named_with_the_direction_in_which_it_loses() {
    for mesh in [Mesh { rails: 2, ..SMALL }, RAILED] {
        assert_eq!(mesh.blame(|a, _| when(a == (3, 1), 0.05)), ["port r1 of n3 Transmit"]);
        assert_eq!(mesh.blame(|_, b| when(b == (3, 1), 0.05)), ["port r1 of n3 Receive"]);
        assert_eq!(mesh.blame(|a, _| when(a.0 == 3, 0.05)), ["node n3 Transmit"]);
    }
}

#[test]
fn a_pair_is_named_and_neither_of_its_nodes() {
    let mesh = Mesh { nodes: 9, probes: 300, ..SMALL };
    assert_eq!(mesh.blame(|a, b| when((a.0, b.0) == (2, 7), 0.05)), ["pair n2 and n7 Transmit"]);
    assert_eq!(mesh.blame(|a, b| when((a.0, b.0) == (7, 2), 0.05)), ["pair n2 and n7 Receive"]);
}

#[test]
fn several_faults_are_told_apart() {
    let bad = |port: Port| [(1, 0), (1, 4), (9, 4)].contains(&port) || port.0 == 12;
    let blamed = RAILED.blame(|a, b| when(bad(a) || bad(b), 0.05));
    let ports = ["port r0 of n1 Both", "port r4 of n1 Both", "port r4 of n9 Both"];
    assert_eq!(blamed, [&["node n12 Both"], &ports[..]].concat());
}

#[test]
fn what_has_no_narrower_cause_is_put_down_to_rails_or_the_whole_mesh() {
    let mesh = Mesh { rails: 2, ..SMALL };
    assert_eq!(mesh.blame(|a, b| when(a.1 != b.1, 1.0)), ["rails r0 and r1 Unspecified"]);
    assert_eq!(mesh.blame(|a, b| when((a.1, b.1) == (1, 1), 0.05)), ["rail r1 Unspecified"]);
    assert_eq!(mesh.blame(|_, _| 0.02), ["the whole mesh Unspecified"]);
}

#[test]
fn two_nodes_or_one_nodes_view_claim_no_more_than_they_can_know() {
    let two = Mesh { nodes: 2, probes: 300, ..SMALL };
    assert_eq!(two.blame(|_, _| 0.05), ["pair n0 and n1 Both"]);
    let nine = Mesh { nodes: 9, probes: 300, ..SMALL }.run(|a, _| when(a.0 == 4, 0.05));
    assert_eq!(blame(&nine[..1]), ["pair n0 and n4 Receive"]);
    assert_eq!(blame(&nine[4..5]), ["node n4 Transmit"]);
}

#[test]
fn a_port_that_hears_and_is_never_answered_cannot_send() {
    let mut nodes = RAILED.run(|a, _| when(a == (3, 1), 1.0));
    assert_eq!(blame(&nodes), ["port r1 of n3 Unspecified"]);
    nodes[3].rails[1].hearing = true;
    assert_eq!(blame(&nodes), ["port r1 of n3 Transmit"]);
}

#[test]
fn one_port_is_found_among_two_thousand_nodes() {
    let mesh = Mesh { nodes: 2000, rails: 2, ..SMALL };
    assert_eq!(mesh.blame(|a, _| when(a == (1234, 1), 0.05)), ["port r1 of n1234 Transmit"]);
}

#[test]
fn a_port_that_is_down_is_a_suspect_unless_it_is_down_on_most_nodes() {
    let mut nodes = RAILED.run(|_, _| 0.0);
    nodes[1..].iter_mut().for_each(|node| node.rails[7].problem = "down".into());
    nodes[2].rails[0].problem = "down".into();
    assert_eq!(blame(&nodes), ["port r0 of n2 Unspecified"]);
}

#[test]
fn a_node_that_is_left_with_only_a_port_that_leads_nowhere_is_blamed_once() {
    let mut nodes = Mesh { rails: 2, ..SMALL }.run(|_, _| 0.0);
    nodes.iter_mut().for_each(|node| node.rails[1].no_path = true);
    nodes[2].rails[0].problem = "down".into();
    (0..2).for_each(|number| complain(&mut nodes[number], "n2:7461", "n2"));
    assert_eq!(blame(&nodes), ["port r0 of n2 Unspecified"]);
}

fn complain(node: &mut Results, address: &str, name: &str) {
    let (address, name, problem) = (address.into(), name.into(), "refused".into());
    node.unreachable_peers.push(v1::UnreachablePeer {
        address,
        name,
        problem,
        ..Default::default()
    });
}

#[test]
fn nodes_that_are_cut_off_together_are_blamed_and_not_those_that_they_cannot_reach() {
    let mut nodes = Mesh { nodes: 9, ..SMALL }.run(|_, _| 0.0);
    let address = |number| format!("192.0.2.{number}:7461");
    for (number, node) in (0..).zip(&mut nodes) {
        node.names_by_address.insert(address(number), node.node.clone());
        for other in (0..9).filter(|&other| (other < 7) != (number < 7)) {
            node.paths.retain(|path| path.peer != format!("n{other}"));
            complain(node, &address(other), "");
        }
    }
    assert_eq!(blame(&nodes), ["node n7 Unspecified", "node n8 Unspecified"]);
}

#[test]
fn a_node_that_cannot_be_contacted_is_blamed_once_and_by_name() {
    let mut nodes = SMALL.run(|a, b| when(a.0 == 15 || b.0 == 15, 1.0));
    nodes.pop();
    complain(&mut nodes[0], "10.0.0.15:7461", "");
    complain(&mut nodes[1], "10.0.0.15:7461", "n15");
    complain(&mut nodes[2], "n3:7461", "");
    nodes[9].paths.clear();
    ["n0:7461", "n1:7461"].into_iter().for_each(|address| complain(&mut nodes[9], address, ""));
    let expected = ["node n15 Unspecified", "node n9 Unspecified", "pair n2 and n3 Unspecified"];
    assert_eq!(blame(&nodes), expected);
}

#[test]
fn nodes_of_different_versions_do_not_blame_each_other() {
    let mut nodes = SMALL.run(|_, _| 0.0);
    nodes[0].protocol_version = 2;
    nodes[1..].iter_mut().for_each(|node| complain(node, "n0:7461", ""));
    assert_eq!(blame(&nodes), [""; 0]);
}

#[test]
fn two_nodes_of_one_name_are_found_before_either_has_met_the_other() {
    let found = suspects(&[], &[("a", "gpu1"), ("b", "gpu2"), ("a", "gpu3")], 0.005);
    let found: Vec<_> = found.iter().map(|it| (describe(it), &*it.problem)).collect();
    assert_eq!(found, [("the name a".into(), "the nodes at gpu1 and gpu3 have this name")]);
}
