//! What one look at the cluster has shown.

use std::collections::HashSet;

use weft_client::facts;
use weft_diagnosis::{
    Conclusion, Id,
    mesh::{self, Facts},
    subject,
};
use weft_proto::v1::{Diagnosis, Subject};

#[derive(Default)]
pub(crate) struct Round {
    pub(crate) listed: usize,
    /// The names of the nodes that gave results.
    pub(crate) seen: HashSet<String>,
    pub(crate) missed: Missed,
    /// Most nodes gave no results, so the fault may be in weft-fleet's own network.
    pub(crate) is_blind: bool,
    pub(crate) sightings: Vec<Sighting>,
}

/// The listed nodes that gave no results.
#[derive(Default)]
pub(crate) struct Missed {
    /// The name that each last gave, or else its address.
    pub(crate) names: HashSet<String>,
    /// One has not answered since the start, so it may have any name.
    pub(crate) has_nameless: bool,
}

/// A fault that is there now.
#[derive(Clone)]
pub(crate) struct Sighting {
    pub(crate) diagnosis: Diagnosis,
    /// Otherwise it is a job's verdict.
    pub(crate) is_from_mesh: bool,
    pub(crate) jobs: Vec<String>,
}

pub(crate) fn subject_of(diagnosis: &Diagnosis) -> Subject {
    Subject { groups: Vec::new(), ..diagnosis.subject.clone().unwrap_or_default() }
}

/// Whether something is wrong, even if its cause is not known.
pub(crate) fn is_trouble(diagnosis: &Diagnosis) -> bool {
    let may_be_healthy = diagnosis.possible_causes.iter().any(|id| id == Id::Healthy.name());
    !(may_be_healthy || Id::Healthy.is(diagnosis) || Id::JobNotVisible.is(diagnosis))
}

impl Round {
    pub(crate) fn of(gathered: &facts::Mesh, missed: Missed) -> Self {
        let facts::Mesh { nodes, addresses, silent, failed } = gathered;
        let listed = nodes.len() + failed.len();
        let seen = HashSet::from_iter(nodes.iter().map(|it| it.node.clone()));
        let is_blind = 2 * nodes.len() < listed || listed == 0;
        let facts = Facts { nodes, addresses, silent, threshold: mesh::THRESHOLD };
        let mut diagnoses = mesh::diagnose(facts).diagnoses;
        diagnoses.retain(is_trouble);
        if let Some(first) = failed.first().filter(|_| is_blind) {
            // One incident stands for all of the nodes that cannot be asked.
            diagnoses.retain(|it| {
                let Subject { node, peer, .. } = subject_of(it);
                [node, peer].iter().all(|end| end.is_empty() || seen.contains(end))
            });
            let summary = "Most nodes give weft-fleet no results, so it may miss their faults.";
            let possible = [Id::PeerUnreachable, Id::PeerNotListening, Id::FabricSplit];
            let unknown = Conclusion::unknown(&possible, subject::fabric(Vec::new()), summary)
                .because("", format!("{} of {listed} nodes gave none", failed.len()))
                .because("", format!("{}: {}", first.address, first.problem));
            let next = "Check weft-fleet's own network, its certificate and its list of nodes.";
            diagnoses.insert(0, unknown.next(next));
        }
        let sighting = |diagnosis| Sighting { diagnosis, is_from_mesh: true, jobs: Vec::new() };
        Self {
            listed,
            seen,
            missed,
            is_blind,
            sightings: diagnoses.into_iter().map(sighting).collect(),
        }
    }

    /// Whether a fault of this node, or of no one node, would have shown.
    pub(crate) fn covers(&self, node: &str) -> bool {
        !self.is_blind && !self.missed.names.contains(node) || self.seen.contains(node)
    }

    /// Whether no listed node has this name any more.
    pub(crate) fn lacks(&self, node: &str) -> bool {
        self.covers(node) && !self.seen.contains(node) && !self.missed.has_nameless
    }
}
