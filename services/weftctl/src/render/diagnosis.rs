//! A diagnosis, as every command shows it.

use weft_client::text::subject;
use weft_proto::v1::{Certainty, Diagnosis, Evidence};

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

fn evidence(evidence: &Evidence) -> String {
    let source = format!("{} {}", evidence.node, time(evidence.time));
    match source.trim() {
        "" => line(format!("  - {}", evidence.fact)),
        source => line(format!("  - {source}: {}", evidence.fact)),
    }
}
