//! The mesh's diagnosis, on simulated fleets.

mod cases;
mod fleet;
mod interfaces;
mod properties;

use weft_diagnosis::mesh::Findings;
use weft_proto::v1::{Diagnosis, SubjectKind};

/// A diagnosis in a few words, such as `path.loss Port n3 mlx5_1:1`.
fn brief(diagnosis: &Diagnosis) -> String {
    let subject = diagnosis.subject.clone().unwrap_or_default();
    let mut words = vec![subject.node.clone(), subject.port.clone()];
    match subject.kind() {
        SubjectKind::Path => words = vec![subject.node.clone(), subject.peer.clone()],
        SubjectKind::Rail => words.push(subject.peer_port.clone()),
        _ => {}
    }
    if matches!(subject.kind(), SubjectKind::Path | SubjectKind::Rail) {
        words.sort();
    }
    words.retain(|word| !word.is_empty());
    format!("{} {:?} {}", diagnosis.id, subject.kind(), words.join(" ")).trim_end().into()
}

/// All of them, sorted.
fn named(findings: &Findings) -> Vec<String> {
    let mut named = Vec::from_iter(findings.diagnoses.iter().map(brief));
    named.sort();
    named
}
