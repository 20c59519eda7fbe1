//! Finds the nodes, ports, rails and pairs that lose probes unlike their like.
//!
//! It picks the node or port that differs most from the rest by a likelihood ratio, sets its paths
//! aside, and repeats. Rails and pairs come next.

use foldhash::HashMap;

use crate::mesh::{
    graph::{Mesh, Path, State, distinct, sorted},
    place::{MIN_LOST, Place},
    sample::Sample,
};

/// Added to the logarithm of the number of candidates, this keeps false positives to about one in a
/// thousand.
const SIGNIFICANCE: f64 = 6.0;
/// The same for a port among those of its node, where a mistake still names the right node.
const SIGNIFICANCE_IN_NODE: f64 = 3.0;
/// A large fault can hide a smaller one until it is set aside. This bounds the passes over all paths.
const MAX_ROUNDS: usize = 4;
const MAX_RAILS_PER_ROUND: usize = 8;

/// A place that loses probes, with its paths.
pub(super) type Lossy = (Place, Vec<usize>);

/// Closes the paths of what it finds.
pub(super) fn search(mesh: &mut Mesh<'_>, threshold: f64) -> Vec<Lossy> {
    let mut search = Search::new(mesh, threshold);
    for _ in 0..MAX_ROUNDS {
        let before = search.found.len();
        search.nodes_and_ports();
        search.rails();
        if search.found.len() == before {
            break;
        }
    }
    search.pairs();
    search.found
}

/// The samples are those of the open paths.
struct Search<'m, 'a> {
    mesh: &'m mut Mesh<'a>,
    threshold: f64,
    whole: Sample,
    by_node: Vec<Sample>,
    by_port: Vec<Sample>,
    /// Of the paths with either end on the rail.
    by_rail: Vec<Sample>,
    found: Vec<Lossy>,
}

impl<'m, 'a> Search<'m, 'a> {
    fn new(mesh: &'m mut Mesh<'a>, threshold: f64) -> Self {
        let counts = [mesh.nodes.len(), mesh.ports.len(), mesh.rails.len()];
        let [by_node, by_port, by_rail] = counts.map(|count| vec![Sample::default(); count]);
        let (whole, found) = Default::default();
        let mut search = Self { mesh, threshold, whole, by_node, by_port, by_rail, found };
        for path in 0..search.mesh.paths.len() {
            search.count(path, |sum, sample| sum + sample);
        }
        search
    }

    fn count(&mut self, path: usize, change: impl Fn(Sample, Sample) -> Sample) {
        let path = &self.mesh.paths[path];
        if !path.is_open {
            return;
        }
        let apply = |sum: &mut Sample| *sum = change(*sum, path.sample);
        apply(&mut self.whole);
        path.nodes.iter().for_each(|&node| apply(&mut self.by_node[node]));
        path.ports.iter().for_each(|&port| apply(&mut self.by_port[port]));
        let [a, b] = self.mesh.rails_of(path);
        apply(&mut self.by_rail[a]);
        if a != b {
            apply(&mut self.by_rail[b]);
        }
    }

    fn blame(&mut self, place: Place) {
        let paths = self.mesh.paths_in(place);
        paths.iter().for_each(|&path| self.count(path, |sum, sample| sum - sample));
        self.mesh.close_place(place);
        self.found.push((place, paths));
    }

    /// How far `part` stands out from the rest of `whole`, if it does among so many candidates.
    fn score(&self, part: Sample, whole: Sample, candidates: usize) -> Option<f64> {
        let is_lossy = part.lost >= MIN_LOST && part.rate() >= self.threshold;
        is_lossy.then(|| part.contrast(whole - part)).filter(|&score| score >= bar(candidates))
    }

    /// A port is compared with its rail, so that a lossy rail makes no suspects of its ports.
    fn port_score(&self, port: usize) -> Option<f64> {
        let like = self.by_rail[self.mesh.ports[port].rail];
        self.score(self.by_port[port], like, self.by_port.len())
    }

    fn node_score(&self, node: usize) -> Option<f64> {
        self.score(self.by_node[node], self.whole, self.by_port.len())
    }

    /// The clearest go first, since their losses also count against their peers.
    fn nodes_and_ports(&mut self) {
        let best = |node: usize| {
            let ports = self.mesh.nodes[node].ports.iter().filter_map(|&it| self.port_score(it));
            Some((ports.chain(self.node_score(node)).max_by(f64::total_cmp)?, node))
        };
        let mut candidates = Vec::from_iter((0..self.by_node.len()).filter_map(best));
        if candidates.is_empty() {
            return;
        }
        candidates.sort_by(|a, b| b.0.total_cmp(&a.0));
        let rates = Rates::new(self.mesh);
        for (_, node) in candidates {
            let (ports, own) = (self.mesh.nodes[node].ports.clone(), self.by_node[node]);
            let bar = SIGNIFICANCE_IN_NODE + (ports.len() as f64).ln();
            let stands_out = |&it: &usize| self.by_port[it].contrast(own - self.by_port[it]) >= bar;
            let used = ports.iter().filter(|&&it| self.by_port[it].probes > 0.0).count();
            let is_whole = ports.len() == 1 || used > 1 && !ports.iter().any(stands_out);
            let is_lossy = |search: &Self, place| rates.is_with_most_peers(search.mesh, place);
            if is_whole && self.node_score(node).is_some() && is_lossy(self, Place::Node(node)) {
                self.blame(Place::Node(node));
                continue;
            }
            for port in ports {
                if self.port_score(port).is_some() && is_lossy(self, Place::Port(port)) {
                    self.blame(Place::Port(port));
                }
            }
        }
    }

    fn rails(&mut self) {
        if self.whole.lost < MIN_LOST || self.by_rail.len() < 2 {
            return;
        }
        let mut samples = HashMap::<_, Sample>::default();
        for (_, path) in self.mesh.open_paths() {
            *samples.entry(self.mesh.rails_of(path)).or_default() += path.sample;
        }
        let score = |search: &Self, rails: [usize; 2]| {
            search.score(samples[&rails], search.whole, samples.len())
        };
        let mut candidates =
            Vec::from_iter(samples.keys().filter_map(|&it| Some((score(self, it)?, it))));
        candidates.sort_by(|a, b| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1)));
        for (_, rails) in candidates.into_iter().take(MAX_RAILS_PER_ROUND) {
            // Most of the loss must be left without the nodes that lose most.
            let (paths, mut lost) = (self.mesh.paths_in(Place::Rails(rails)), HashMap::default());
            for path in self.mesh.paths_at(&paths).filter(|it| it.sample.lost > 0.0) {
                path.nodes
                    .iter()
                    .for_each(|&it| *lost.entry(it).or_insert(0.0) += path.sample.lost);
            }
            let most = lost.values().copied().fold(0.0, f64::max);
            let lossy = self.mesh.paths_at(&paths).filter(|it| it.sample.lost > 0.0).count();
            if most < 0.8 * samples[&rails].lost && 10 * lossy >= paths.len() {
                self.blame(Place::Rails(rails));
            }
        }
    }

    /// Each of the two nodes must do far better with its other peers.
    fn pairs(&mut self) {
        // Nothing milder than this can stand out.
        let least = self.threshold.max(self.whole.rate()).min(0.5);
        let lossy = self.mesh.open_paths().map(|(_, it)| it);
        let lossy = lossy.filter(|it| it.sample.lost >= 2.0 && it.sample.rate() >= least);
        for nodes in distinct(lossy.map(|it| sorted(it.nodes))) {
            let paths = self.mesh.paths_in(Place::Pair(nodes));
            let pair = Sample::of(self.mesh.paths_at(&paths));
            let is_worst = |path: &&usize| self.mesh.paths[**path].sample.lost > 0.0;
            let worst = paths
                .iter()
                .filter(is_worst)
                .max_by_key(|&&it| self.mesh.paths[it].sample.lost as u64);
            let Some(ports) = worst.map(|&it| sorted(self.mesh.paths[it].ports)) else { continue };
            let link =
                Sample::of(self.mesh.paths_at(&paths).filter(|it| sorted(it.ports) == ports));
            let (place, sample) = match link.lost >= 0.9 * pair.lost && link.probes < pair.probes {
                true => (Place::Link(ports), link),
                false => (Place::Pair(nodes), pair),
            };
            let does_better =
                |&node: &usize| 4.0 * (self.by_node[node] - sample).rate() <= sample.rate();
            let stands_out = self.score(sample, self.whole, self.mesh.paths.len()).is_some();
            if stands_out && nodes.iter().all(does_better) {
                self.blame(place);
            }
        }
    }
}

/// The probes of these paths of a node or a port, by the node at their other end.
pub(super) fn by_peer<'s, 'a: 's>(
    mesh: &Mesh<'_>,
    place: Place,
    paths: impl Iterator<Item = &'s Path<'a>>,
) -> HashMap<usize, Sample> {
    let (own, mut samples) = (mesh.nodes_in(place), HashMap::<usize, Sample>::default());
    for Path { nodes: [from, to], sample, .. } in paths {
        *samples.entry(if own.contains(from) { *to } else { *from }).or_default() += *sample;
    }
    samples
}

fn bar(candidates: usize) -> f64 {
    SIGNIFICANCE + (candidates as f64).ln()
}

/// The rates of loss of the open paths that have any, in order.
struct Rates {
    lossy: Vec<f64>,
    paths: usize,
}

impl Rates {
    fn new(mesh: &Mesh<'_>) -> Self {
        let rates = mesh.open_paths().map(|(_, it)| it.sample.rate());
        let mut lossy = Vec::from_iter(rates.filter(|&rate| rate > 0.0));
        lossy.sort_unstable_by(f64::total_cmp);
        Self { lossy, paths: mesh.open_paths().count() }
    }

    /// A bad link inside the fabric loses much on a few paths of every node, and by chance on more of
    /// some. A node's own fault loses on its paths to all peers.
    fn is_with_most_peers(&self, mesh: &Mesh<'_>, place: Place) -> bool {
        let indices = mesh.paths_in(place);
        let (paths, own) = (mesh.paths_at(&indices), Sample::of(mesh.paths_at(&indices)));
        let least = own.rate() / 2.0;
        let by_peer = by_peer(mesh, place, paths.clone());
        let lossy = by_peer.values().filter(|it| it.rate() >= least).count() as f64;
        let current = mesh.witnesses(place, paths.clone().filter(|it| it.state != State::Ended));
        let current = current.len().max(1) as f64;
        let expected = current * (1.0 - (1.0 - 1.0 / current).powf(own.lost));
        if lossy < (expected / 2.0).max(2.0) {
            return false;
        }
        // The same comparison as for probes, with peers as the trials and other paths as the rest.
        let here = Sample { lost: lossy, probes: by_peer.len() as f64 };
        let all = self.lossy.len() - self.lossy.partition_point(|&rate| rate < least);
        let own = paths.filter(|it| it.sample.rate() >= least).count();
        let rest = Sample {
            lost: all.saturating_sub(own) as f64,
            probes: (self.paths - indices.len()) as f64,
        };
        let surprise = here.log_likelihood(here.rate()) - here.log_likelihood(rest.rate());
        here.rate() > rest.rate() && surprise >= bar(mesh.nodes.len())
    }
}
