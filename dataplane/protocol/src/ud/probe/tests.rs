//! Probers among thousands of mock nodes: every call succeeds, and every probe is answered.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::Ipv4Addr,
    time::Duration,
};

use super::*;
use crate::ud::simulation::Network;

struct Paper {
    name: String,
    rails: Vec<Rail>,
    remotes: Vec<RemoteRail>,
    lookups: Vec<Target>,
    dials: Vec<SocketAddr>,
    probes: Vec<(String, RailPair, u32)>,
}

impl ProbeTransport for Paper {
    fn rails(&self) -> Vec<Rail> {
        self.rails.clone()
    }

    fn look_up(&mut self, target: &Target) {
        self.lookups.push(target.clone());
    }

    fn identify(&mut self, _: Instant, address: SocketAddr) {
        self.dials.push(address);
    }

    fn contact(&mut self, _: Instant, peer: &Identity, _: SocketAddr) -> Contact {
        if *peer.name == self.name { Contact::Itself } else { Contact::Begun }
    }

    fn link(&self, _: &str) -> Link<'_> {
        Link::Up { session: 1, epoch: 1, rails: &self.remotes }
    }

    fn send(&mut self, _: Instant, peer: &str, rails: RailPair, token: u32, _: u16) {
        self.probes.push((peer.into(), rails, token));
    }

    fn report_unreachable(&mut self, _: Instant, _: &str, _: &Failure) {}

    fn report_cut_off(&mut self, _: Option<Instant>) {}

    fn report_silence(&mut self, _: RailId, _: RailAddress) {}
}

/// The host `nN` is found at port N, and calls itself `nN`.
struct Node {
    now: Instant,
    prober: Prober,
    paper: Paper,
    lookups: usize,
    has_name_server: bool,
}

fn targets(count: u16) -> Vec<Target> {
    (0..count).map(|index| Target::new(&format!("n{index}"), index)).collect()
}

impl Node {
    fn new(index: u16, config: MeshConfig, ports: u8) -> Self {
        let now = Instant::now();
        let mut rails = Network::new(now, 0, 1, ports).hosts.remove(0).rails;
        let remotes = rails.iter().map(Rail::announce).collect();
        rails.retain(|rail| rail.port.is_some());
        let (name, (lookups, dials, probes)) = (format!("n{index}"), Default::default());
        let paper = Paper { name, rails, remotes, lookups, dials, probes };
        let prober = Prober::new(now, config, index.into());
        Self { now, prober, paper, lookups: 0, has_name_server: true }
    }

    /// Gives the probes that it sent.
    fn round(&mut self) -> Vec<(String, RailPair, u32)> {
        self.now = self.prober.poll_timeout();
        self.prober.handle_timeout(self.now, &mut self.paper);
        for target in self.paper.lookups.drain(..) {
            let found = self.has_name_server.then_some((Ipv4Addr::LOCALHOST, target.port).into());
            self.prober.handle_lookup(&target, found.ok_or("no name server".into()));
            self.lookups += 1;
        }
        for address in self.paper.dials.drain(..) {
            let (name, asker) = (format!("n{}", address.port()).into(), address.ip());
            self.prober.handle_identity(
                address,
                Ok(Identity { name, epoch: 1, asker, is_stalled: false }),
            );
        }
        for (peer, rails, token) in &self.paper.probes {
            let answer =
                Answer { token: *token, delay: Duration::ZERO, heard: u64::MAX, is_stalled: false };
            self.prober.handle_answer(self.now, peer, rails.local, answer);
        }
        std::mem::take(&mut self.paper.probes)
    }

    fn report(&self) -> MeshReport {
        self.prober.report(self.now, &self.paper.rails, &[])
    }
}

#[test]
fn among_ten_thousand_nodes_one_sends_keeps_and_looks_up_a_bounded_amount() {
    let mut node = Node::new(0, MeshConfig::new(targets(10_000)), 8);
    // Three minutes.
    for round in 0..900 {
        assert!(node.round().len() <= 8 * 8);
        if round % 50 == 49 {
            let report = node.report();
            assert!(report.paths.len() <= 5 * 8 * 8 && report.rails.len() == 8, "{round}");
        }
    }
    let report = node.report();
    assert!((8 * 4..=8 * 13).contains(&node.lookups), "{}", node.lookups);
    assert!(report.rails.iter().all(|rail| rail.sent > 8 * 850 && rail.tally.lost() == 0));
    let rail_pairs: BTreeSet<_> = report.paths.iter().map(|it| (it.rail, it.peer_rail)).collect();
    assert!(rail_pairs.len() >= 48, "{}", rail_pairs.len());
}

#[test]
fn no_node_of_a_thousand_gets_much_more_than_its_share_of_probes() {
    let (config, mut load) = (MeshConfig::new(targets(1000)), BTreeMap::<String, u32>::new());
    for index in 0..1000 {
        let mut node = Node::new(index, config.clone(), 1);
        let probes = (0..4).map(|_| node.round()).last().unwrap();
        probes.into_iter().for_each(|(peer, ..)| *load.entry(peer).or_default() += 1);
    }
    assert!(load.len() >= 995, "{}", load.len());
    assert!(load.values().all(|&probers| probers <= 3 * 8), "{:?}", load.values().max());
}

#[test]
fn every_peer_has_a_turn_before_any_has_a_second_and_the_node_itself_has_none() {
    let window = Duration::from_secs(8);
    let mut node =
        Node::new(7, MeshConfig { fan_out: 1, window, ..MeshConfig::new(targets(20)) }, 1);
    let mut turns: Vec<_> = (0..1400).flat_map(|_| node.round()).map(|(peer, ..)| peer).collect();
    turns.dedup();
    assert_eq!(turns[..19], turns[19..38]);
    let peers: BTreeSet<_> = turns.iter().collect();
    assert!(peers.len() == 19 && !peers.contains(&"n7".to_owned()));
    assert_eq!(node.report().listed_peers, 19);
}

#[test]
fn a_node_that_leaves_the_list_leaves_the_results_and_one_listed_twice_is_probed_once() {
    let mut node = Node::new(0, MeshConfig::new(targets(3)), 1);
    (0..10).for_each(|_| drop(node.round()));
    assert_eq!(node.report().paths.len(), 2);
    let listed = [targets(2), vec![Target::new("alias", 1)]].concat();
    node.prober.configure(node.now, MeshConfig::new(listed));
    assert!(node.report().paths.iter().map(|path| &*path.peer).eq(["n1"]));
    (0..400).for_each(|_| assert!(node.round().len() <= 1));
    assert!(node.report().paths[0].tally.answered > 220);
}

#[test]
fn a_name_server_that_fails_costs_only_the_peers_that_were_never_found() {
    let mut node = Node::new(0, MeshConfig::new(targets(2)), 1);
    (0..10).for_each(|_| drop(node.round()));
    node.has_name_server = false;
    node.prober.configure(node.now, MeshConfig::new(targets(3)));
    (0..400).for_each(|_| assert_eq!(node.round().len(), 1));
    let [unreachable] = &node.report().unreachable[..] else { panic!("{:?}", node.report()) };
    assert_eq!((&*unreachable.target.host, &*unreachable.problem), ("n2", "no name server"));
}

#[test]
fn a_rail_probes_only_its_group_and_a_rail_in_none_only_its_namesake() {
    let rail = |number| RailName::Verbs(format!("sim{number}:1").parse().unwrap());
    let groups = RailGroups::Listed(vec![vec![rail(1), rail(2)]]);
    let mut node = Node::new(0, MeshConfig { groups, ..MeshConfig::new(targets(30)) }, 4);
    let probes = (0..200).flat_map(|_| node.round());
    let ways: BTreeSet<_> = probes.map(|(_, rails, _)| (rails.local.0, rails.remote.0)).collect();
    assert_eq!(Vec::from_iter(ways), [(1, 1), (1, 2), (2, 1), (2, 2), (3, 3), (4, 4)]);
}
