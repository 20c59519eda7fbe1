//! A diagnosis, as every command shows it.

use weft_proto::v1::{Certainty, Diagnosis, Evidence, Subject, SubjectKind};

use super::{
    layout::{line, paragraph},
    value::time,
};

pub(crate) fn diagnosis(diagnosis: &Diagnosis) -> String {
    let inferred = if diagnosis.certainty() == Certainty::Inferred { " (inferred)" } else { "" };
    let mut text = line(match diagnosis.subject.as_ref().map(subject).unwrap_or_default() {
        subject if subject.is_empty() => format!("{}{inferred}", diagnosis.id),
        subject => format!("{}: {subject}{inferred}", diagnosis.id),
    });
    text += &paragraph(&diagnosis.summary);
    text.extend(diagnosis.evidence.iter().map(evidence));
    if !diagnosis.possible_causes.is_empty() {
        text += &paragraph(&format!("Possible causes: {}.", diagnosis.possible_causes.join(", ")));
    }
    if !diagnosis.next_step.is_empty() {
        text += &paragraph(&format!("Next: {}", diagnosis.next_step));
    }
    text
}

fn subject(subject: &Subject) -> String {
    let end = |node: &str, port: &str| format!("{node} {port}").trim().to_owned();
    let (near, far) = (end(&subject.node, &subject.port), end(&subject.peer, &subject.peer_port));
    match subject.kind() {
        SubjectKind::Path => format!("{near} to {far}"),
        SubjectKind::Rail if near == far || far.is_empty() => format!("rail {near}"),
        SubjectKind::Rail => format!("rails {near} and {far}"),
        SubjectKind::Program if !subject.job.is_empty() => format!("{} on {near}", subject.job),
        _ => near,
    }
}

fn evidence(evidence: &Evidence) -> String {
    let source = format!("{} {}", evidence.node, time(evidence.time));
    match source.trim() {
        "" => line(format!("  - {}", evidence.fact)),
        source => line(format!("  - {source}: {}", evidence.fact)),
    }
}
