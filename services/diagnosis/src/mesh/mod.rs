//! From many nodes' probe results to the fewest faults that explain them.
//!
//! The rules run from the most direct evidence to the least. Each closes the paths and reports that
//! it explains, so that no later rule blames something else for them.
//!
//! A scheduler may drain a node that is the subject of a diagnosis, or whose port is. So what may
//! have a shared cause has the fabric as its subject, and `unknown` never has a node or a port.

mod absent;
mod addressing;
mod apart;
mod contact;
mod flapping;
mod graph;
mod locate;
mod loss;
mod names;
mod partition;
mod place;
mod ports;
mod quality;
mod sample;
mod silence;
mod subnet;

use weft_client::text::counted;
use weft_proto::v1::{Diagnosis, Evidence, GetProbeResultsResponse, MeshSuspect, ProbePath};

use self::graph::Mesh;
pub use self::sample::share;
use crate::{Conclusion, Id, subject};

/// The default of [`Facts::threshold`].
pub const THRESHOLD: f64 = 0.005;

/// What was gathered from a cluster at about one time.
#[derive(Clone, Copy)]
pub struct Facts<'a> {
    /// Each daemon's results, once.
    pub nodes: &'a [GetProbeResultsResponse],
    /// The address at which each of `nodes` was asked, in the same order. It may be empty.
    pub addresses: &'a [String],
    /// The addresses at which no daemon answered, not even with an error.
    pub silent: &'a [String],
    /// A smaller share of lost probes is no fault.
    pub threshold: f64,
}

/// What follows from the facts.
#[derive(Debug, Default)]
pub struct Findings {
    /// One for each fault. Without any, there is one that is `healthy` or `unknown`.
    pub diagnoses: Vec<Diagnosis>,
    /// The same faults, as `MeshDiagnosis.suspects` gives them.
    pub suspects: Vec<MeshSuspect>,
    /// What is no fault, and may look like one. It is the evidence of `healthy`.
    notes: Vec<Evidence>,
}

impl Findings {
    fn add(&mut self, diagnosis: Diagnosis, suspects: impl IntoIterator<Item = MeshSuspect>) {
        self.diagnoses.push(diagnosis);
        self.suspects.extend(suspects);
    }

    fn note(&mut self, mesh: &Mesh<'_>, what: &str, nodes: &[usize]) {
        if !nodes.is_empty() {
            let fact = format!("{what}: {}", mesh.list(nodes.iter().copied()));
            self.notes.push(Evidence { fact, ..Evidence::default() });
        }
    }
}

/// Its time and memory grow in proportion to the number of paths.
pub fn diagnose(facts: Facts<'_>) -> Findings {
    let (mesh, mut found) = (&mut Mesh::new(facts), Findings::default());
    names::shared(mesh, facts, &mut found);
    let flapping = flapping::explain(mesh, &mut found);
    ports::unusable(mesh, &flapping, &mut found);
    absent::excuse_interruptions(mesh, &mut found);
    absent::explain(mesh, &mut found);
    contact::wrong_keys(mesh, &mut found);
    contact::cut_off(mesh, &mut found);
    subnet::silent_sa(mesh, &mut found);
    addressing::duplicates(mesh, &mut found);
    ports::arp_flux(mesh, &mut found);
    addressing::taken(mesh, &mut found);
    silence::explain(mesh, &mut found);
    apart::explain(mesh, &mut found);
    // A path can have any of these faults together.
    mesh.without_closing(|mesh| loss::explain(mesh, facts.threshold, &mut found));
    contact::remaining(mesh, &mut found);
    mesh.without_closing(|mesh| quality::unequal_mtus(mesh, &mut found));
    mesh.without_closing(|mesh| addressing::missing_routes(mesh, &mut found));
    // A full queue delays small packets and drops large ones, which is no black hole.
    quality::slow_paths(mesh, &mut found);
    quality::dropped_large_packets(mesh, &mut found);
    found.diagnoses.sort_by_key(|it| Id::Unknown.is(it));
    if found.diagnoses.is_empty() {
        let notes = std::mem::take(&mut found.notes);
        found.diagnoses.push(without_faults(mesh, facts.threshold, notes));
    }
    found
}

fn without_faults(mesh: &Mesh<'_>, threshold: f64, notes: Vec<Evidence>) -> Diagnosis {
    let whole = subject::fabric(Vec::new());
    let sample = sample::Sample::of(mesh.paths.iter());
    let is_unjudged = |node: &graph::Node<'_>| {
        let own = sample::Sample::of(mesh.paths_at(&node.paths));
        own.lost >= place::MIN_LOST && own.rate() >= threshold
    };
    let mut stalled = mesh.nodes.iter().filter(|it| it.has_stalled(absent::STALLED));
    if stalled.any(is_unjudged) {
        let summary =
            "Nodes that are short of CPU lose probes, and may have dropped them themselves.";
        let unknown = Conclusion::unknown(&[Id::Healthy, Id::PathLoss], whole, summary);
        return unknown.with(notes).next("Check the load there, and ask again.");
    }
    if let Some((node, rail)) = apart::still_searching(mesh).map(|port| mesh.names(port)) {
        let summary = format!("{node} has just started, and no peer has answered its {rail} yet.");
        let unknown = Conclusion::unknown(&[Id::Healthy, Id::PathLoss], whole, summary);
        return unknown.with(notes).next("Ask again in 30 s.");
    }
    let summary = match mesh.answering {
        0 => "No daemon gave results, so nothing can be said.",
        _ if sample.probes == 0.0 => "No probe has ended yet, so nothing can be said.",
        _ if sample.probes == sample.lost => "No probe has been answered yet.",
        nodes => {
            let (nodes, lost) = (counted(nodes as u64, "node"), sample.describe());
            let healthy = Conclusion::observed(Id::Healthy, whole, "No suspects.");
            return healthy.because("", format!("on {nodes}, {lost}")).with(notes).next("");
        }
    };
    Conclusion::unknown(&[Id::Healthy], whole, summary).with(notes).next("Ask again in 10 s.")
}

/// A path's lost probes, in any direction.
pub fn lost(path: &ProbePath) -> u64 {
    let counts = [path.lost_outbound_count, path.lost_returning_count, path.lost_unexplained_count];
    counts.into_iter().fold(0, u64::saturating_add)
}
