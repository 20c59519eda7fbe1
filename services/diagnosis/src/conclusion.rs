//! Builds a diagnosis.

use pbjson_types::Timestamp;
use weft_proto::v1::{Certainty, Diagnosis, Evidence, Subject};

use crate::Id;

/// A diagnosis that still lacks its next step.
#[must_use]
pub struct Conclusion(Diagnosis);

impl Conclusion {
    /// A node saw the cause itself, or a test showed it.
    pub fn observed(id: Id, subject: Subject, summary: impl Into<String>) -> Self {
        Self::new(id, Certainty::Observed, subject, summary.into())
    }

    /// No other known cause fits the evidence.
    pub fn inferred(id: Id, subject: Subject, summary: impl Into<String>) -> Self {
        Self::new(id, Certainty::Inferred, subject, summary.into())
    }

    pub fn unknown(possible: &[Id], subject: Subject, summary: impl Into<String>) -> Self {
        let mut unknown = Self::new(Id::Unknown, Certainty::Undecided, subject, summary.into());
        unknown.0.possible_causes = possible.iter().map(|id| id.name().into()).collect();
        unknown
    }

    fn new(id: Id, certainty: Certainty, subject: Subject, summary: String) -> Self {
        Self(Diagnosis {
            id: id.name().into(),
            subject: Some(subject),
            certainty: certainty.into(),
            summary,
            ..Diagnosis::default()
        })
    }

    /// Adds a fact that holds now. `node` is empty if several nodes saw it.
    pub fn because(self, node: &str, fact: impl Into<String>) -> Self {
        self.because_at(node, None, fact)
    }

    pub fn because_at(self, node: &str, time: Option<Timestamp>, fact: impl Into<String>) -> Self {
        self.with([Evidence { node: node.into(), time, fact: fact.into() }])
    }

    pub fn with(mut self, evidence: impl IntoIterator<Item = Evidence>) -> Self {
        self.0.evidence.extend(evidence);
        self
    }

    /// Completes it. `step` is empty when there is nothing to do.
    pub fn next(self, step: impl Into<String>) -> Diagnosis {
        Diagnosis { next_step: step.into(), ..self.0 }
    }
}

/// What a diagnosis can be about.
pub mod subject {
    use weft_proto::v1::{NodeGroup, Subject, SubjectKind};

    fn of(kind: SubjectKind, [node, port, peer, peer_port]: [&str; 4]) -> Subject {
        Subject {
            kind: kind.into(),
            node: node.into(),
            port: port.into(),
            peer: peer.into(),
            peer_port: peer_port.into(),
            ..Subject::default()
        }
    }

    pub fn node(node: &str) -> Subject {
        of(SubjectKind::Node, [node, "", "", ""])
    }

    pub fn port(node: &str, port: &str) -> Subject {
        of(SubjectKind::Port, [node, port, "", ""])
    }

    /// Each end is a node and its port, which may be empty.
    pub fn path((node, port): (&str, &str), (peer, peer_port): (&str, &str)) -> Subject {
        of(SubjectKind::Path, [node, port, peer, peer_port])
    }

    pub fn rails(rail: &str, other: &str) -> Subject {
        of(SubjectKind::Rail, ["", rail, "", other])
    }

    /// `groups` is empty unless the fabric has split.
    pub fn fabric(groups: Vec<NodeGroup>) -> Subject {
        Subject { groups, ..of(SubjectKind::Fabric, [""; 4]) }
    }

    /// `job` is empty for weftd itself, and for a program that is not known.
    pub fn program(node: &str, job: &str) -> Subject {
        Subject { job: job.into(), ..of(SubjectKind::Program, [node, "", "", ""]) }
    }
}
