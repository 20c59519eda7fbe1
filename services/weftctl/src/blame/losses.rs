//! Picks the scope whose paths lose most unlike the others, sets those paths aside, and repeats.

use std::collections::{BTreeSet, HashMap};

use weft_proto::v1::{self, MeshDirection, MeshSuspectKind};

use super::{
    Results,
    scope::{Path, Sample, Scope},
};

/// Fewer lost probes than this prove nothing, whatever their share.
const MIN_LOST: f64 = 8.0;
/// When no scope stands out, this many lost probes are needed, so that one would have by then.
const MIN_LOST_WITHOUT_CONTRAST: f64 = 24.0;
/// Added to the logarithm of the number of scopes, this keeps false positives to about one in a
/// thousand.
const SIGNIFICANCE: f64 = 6.0;
/// An operator reads no more, and each costs a pass over every path.
const MAX_SUSPECTS: usize = 64;

/// The sample of each scope that has lost anything.
struct Samples<'a> {
    whole: Sample,
    scopes: HashMap<Scope<'a>, Sample>,
}

impl<'a> Samples<'a> {
    fn new(paths: &[Path<'a>]) -> Self {
        let lossy = paths.iter().filter(|path| path.sample().lost > 0.0);
        let scopes = lossy.flat_map(Path::scopes).map(|scope| (scope, Sample::default())).collect();
        let mut samples = Self { whole: Sample::default(), scopes };
        samples.change(paths, Sample::plus);
        samples
    }

    fn change(&mut self, paths: &[Path<'a>], change: fn(Sample, Sample) -> Sample) {
        for path in paths {
            self.whole = change(self.whole, path.sample());
            for scope in path.scopes() {
                self.scopes
                    .entry(scope)
                    .and_modify(|sample| *sample = change(*sample, path.sample()));
            }
        }
    }

    /// The scope that stands out most, among those that lose at least twice as often as the rest.
    fn outlier(
        &self,
        threshold: f64,
        is_eligible: impl Fn(Scope<'a>) -> bool,
    ) -> Option<Scope<'a>> {
        let bar = SIGNIFICANCE + (self.scopes.len() as f64).ln();
        let scored = self.scopes.iter().filter_map(|(&scope, &sample)| {
            let least = threshold.max(2.0 * self.whole.minus(sample).rate());
            let is_lossy = sample.lost >= MIN_LOST && sample.rate() >= least;
            (is_lossy && is_eligible(scope)).then(|| (sample.contrast(self.whole), scope))
        });
        let best = scored.max_by(|a, b| a.0.total_cmp(&b.0).then(b.1.cmp(&a.1)));
        best.filter(|&(score, _)| score >= bar).map(|(_, scope)| scope)
    }
}

pub(super) fn explain(
    mut paths: Vec<Path<'_>>,
    nodes: &[Results],
    threshold: f64,
) -> Vec<v1::MeshSuspect> {
    let (mut samples, mut suspects) = (Samples::new(&paths), Vec::new());
    while suspects.len() < MAX_SUSPECTS
        && let Some(broad) = samples.outlier(threshold, |_| true)
    {
        // Two bad ports can look more like their node, or their rail, than like either of them.
        let within: Vec<_> = paths.iter().filter(|path| path.is_in(broad)).copied().collect();
        let part = Samples::new(&within).outlier(threshold, |scope| scope.refines(broad));
        let scope = part.unwrap_or(broad);
        let explained: Vec<_> = paths.extract_if(.., |path| path.is_in(scope)).collect();
        samples.change(&explained, Sample::minus);
        suspects.push(suspect(Some(scope), &explained, nodes));
    }
    if samples.whole.lost >= MIN_LOST_WITHOUT_CONTRAST && samples.whole.rate() >= threshold {
        let holds_all = |(_, sample): &(&Scope<'_>, &Sample)| sample.probes == samples.whole.probes;
        let common = samples.scopes.iter().filter(holds_all).map(|(&scope, _)| scope).min();
        suspects.push(suspect(common.filter(|scope| scope.node().is_some()), &paths, nodes));
    }
    suspects
}

fn suspect(scope: Option<Scope<'_>>, paths: &[Path<'_>], nodes: &[Results]) -> v1::MeshSuspect {
    let (kind, [node, rail, peer, peer_rail]) = match scope {
        Some(Scope::Pair(a, b)) => (MeshSuspectKind::Pair, [a, "", b, ""]),
        Some(Scope::Link(a, b)) => (MeshSuspectKind::Pair, [a.node, a.rail, b.node, b.rail]),
        Some(Scope::Node(node)) => (MeshSuspectKind::Node, [node, "", "", ""]),
        Some(Scope::Port(port)) => (MeshSuspectKind::Port, [port.node, port.rail, "", ""]),
        Some(Scope::Rails(a, b)) => (MeshSuspectKind::Rails, ["", a, "", b]),
        None => (MeshSuspectKind::Everywhere, [""; 4]),
    };
    let lossy = paths.iter().filter(|path| path.sample().lost > 0.0);
    let mut observers: BTreeSet<_> =
        lossy.flat_map(|path| [path.from.node, path.to.node]).collect();
    observers.remove(node);
    let sample = Sample::of(paths);
    let direction = match direction(node, paths) {
        _ if node.is_empty() => MeshDirection::Unspecified,
        MeshDirection::Unspecified if peer.is_empty() && only_receives(node, rail, nodes) => {
            MeshDirection::Transmit
        }
        direction => direction,
    };
    v1::MeshSuspect {
        kind: kind.into(),
        node: node.into(),
        rail: rail.into(),
        peer: peer.into(),
        peer_rail: peer_rail.into(),
        direction: direction.into(),
        probe_count: sample.probes as u64,
        lost_count: sample.lost as u64,
        problem: String::new(),
        witness_count: observers.len() as u32,
    }
}

/// A node sends its own probes, and its answers to those of others.
fn direction(node: &str, paths: &[Path<'_>]) -> MeshDirection {
    let (mut sent, mut received) = (0.0, 0.0);
    for Path { from, counts, .. } in paths {
        let (out, back) = (counts.lost_outbound_count as f64, counts.lost_returning_count as f64);
        let (own, others) = if from.node == node { (out, back) } else { (back, out) };
        (sent, received) = (sent + own, received + others);
    }
    match sent + received {
        known if known < MIN_LOST.max(Sample::of(paths).lost / 2.0) => MeshDirection::Unspecified,
        known if sent >= 0.9 * known => MeshDirection::Transmit,
        known if received >= 0.9 * known => MeshDirection::Receive,
        _ => MeshDirection::Both,
    }
}

/// With every probe lost, no answer gives the direction. A rail that still gets others' probes can
/// receive, so its fault is in sending.
fn only_receives(node: &str, rail: &str, nodes: &[Results]) -> bool {
    let rails = nodes.iter().filter(|own| own.node == node).flat_map(|own| &own.rails);
    let mut rails = rails.filter(|own| rail.is_empty() || own.name == rail).peekable();
    rails.peek().is_some() && rails.all(|own| own.hearing && !own.answered)
}
