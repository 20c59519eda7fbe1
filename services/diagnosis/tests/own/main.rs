//! A node's conclusions from its own probes, among real engines on the simulated network.

mod episodes;
#[expect(dead_code, reason = "the protocol's tests use the rest")]
#[path = "../../../../dataplane/protocol/src/ud/simulation.rs"]
mod simulation;
mod verdicts;

use std::{
    collections::BTreeSet,
    ops::{Deref, DerefMut},
    time::{Duration, Instant},
};

use weft_diagnosis::own::{Change, Episodes, Fault, Judge};
use weft_protocol::{
    PortName, QpNumber, sa, stream,
    ud::{self, MeshConfig, MeshReport, Target},
};

use self::simulation::{Network, UDP, address};

const SECOND: Duration = Duration::from_secs(1);
const MINUTE: Duration = Duration::from_secs(60);

/// A host's index, and the number of its rail.
type Port = (usize, u8);

/// The network, with what each daemon keeps beside its engine.
struct Cluster {
    network: Network,
    nodes: Vec<Judge>,
    episodes: Vec<(Episodes, Vec<Change>)>,
    /// The ports that have been blamed on their own nodes.
    blamed: BTreeSet<Port>,
}

impl Cluster {
    /// No host probes yet.
    fn running(hosts: usize, ports: u8) -> Self {
        let mut network = Network::new(Instant::now(), 1, hosts, ports);
        (0..hosts).for_each(|host| network.start(host));
        let (nodes, episodes) = (0..hosts).map(|_| Default::default()).collect();
        Self { network, nodes, episodes, blamed: BTreeSet::new() }
    }

    fn new(hosts: usize, ports: u8, loss: impl Fn(Port, Port) -> f64 + 'static) -> Self {
        let mut cluster = Self::running(hosts, ports);
        cluster.cable(loss);
        (0..hosts).for_each(|host| cluster.join_mesh(host));
        cluster
    }

    /// `loss` gives the chance that a datagram from one RDMA port to another is lost.
    fn cable(&mut self, loss: impl Fn(Port, Port) -> f64 + 'static) {
        let mut rng = self.rng.fork();
        self.filter = Box::new(move |it| {
            it.rail == UDP || rng.f64() >= loss((it.from, it.bytes[2]), (it.to, it.rail.0))
        });
    }

    fn join_mesh(&mut self, host: usize) {
        let target = |index| Target::new(&address(index).ip().to_string(), address(index).port());
        let config = MeshConfig::new((0..self.hosts.len()).map(target).collect());
        self.call(host, |engine, now| engine.set_mesh(now, Some(config)));
    }

    fn restart(&mut self, host: usize) {
        self.start(host);
        (self.nodes[host], self.episodes[host].0) = Default::default();
        self.join_mesh(host);
    }

    fn report(&self, host: usize) -> MeshReport {
        self.engine(host).mesh(self.now).expect("the host probes")
    }

    /// Every host reviews its results each second.
    fn run(&mut self, time: Duration) {
        for _ in 0..time.as_secs() {
            self.network.run(SECOND);
            for host in 0..self.hosts.len() {
                let report = self.is_running(host).then(|| self.engine(host).mesh(self.now));
                let Some(report) = report.flatten() else { continue };
                self.nodes[host].review(&report);
                let (episodes, changes) = &mut self.episodes[host];
                changes.extend(episodes.review(&report, &Default::default()));
            }
            let own = self.verdicts().into_iter().filter(|it| it.1 == Fault::ThisNode);
            self.blamed.extend(own.map(|(port, _)| port));
        }
    }

    /// Returns the ports that were blamed on their own nodes at any time.
    fn watch(&mut self, seconds: u32) -> Vec<Port> {
        self.blamed.clear();
        self.run(seconds * SECOND);
        self.blamed.iter().copied().collect()
    }

    fn verdicts(&self) -> Vec<(Port, Fault)> {
        let of = |host: usize| {
            self.nodes[host].verdicts().iter().map(move |verdict| {
                ((host, verdict.rail.to_string().as_bytes()[3] - b'0'), verdict.fault)
            })
        };
        (0..self.hosts.len()).filter(|&host| self.is_running(host)).flat_map(of).collect()
    }
}

impl Deref for Cluster {
    type Target = Network;

    fn deref(&self) -> &Network {
        &self.network
    }
}

impl DerefMut for Cluster {
    fn deref_mut(&mut self) -> &mut Network {
        &mut self.network
    }
}

fn cut_if(is_cut: bool) -> f64 {
    f64::from(u8::from(is_cut))
}
