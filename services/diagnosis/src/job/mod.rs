//! One verdict for a job, from the reports of one node or of many.
//!
//! The rules each give their findings with the time at which the trouble began, and the first wins:
//! what came later is its consequence.
//!
//! The nodes' clocks are corrected for. Events within 3 s of each other count as simultaneous, and
//! then a lost link or a killed process comes before what it can cause.

mod connections;
mod failures;
mod pairing;
mod paths;
#[cfg(test)]
mod tests;
mod view;
mod whole;

use weft_proto::v1::{Diagnosis, Evidence, JobReport, SubjectKind};

use self::view::{Member, View};
pub use self::{failures::describe, paths::is_path_fault};
use crate::Id;

/// Polling dates an event to within a second or two, so findings this close have no known order.
const SAME_TIME: f64 = 3.0;
/// How much earlier something unexplained must be to put a named cause in doubt.
const CLEARLY_EARLIER: f64 = 10.0;
const MAX_NAMED: usize = 8;

/// Which of two findings at the same time is the cause of the other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    /// A node saw it happen, and nothing else could have brought it about.
    Root,
    Path,
    /// A program's reaction can look the same.
    Peer,
    Unexplained,
    /// The job goes on.
    Degraded,
}

struct Finding {
    /// In seconds, on a clock that all nodes share.
    time: f64,
    rank: Rank,
    diagnosis: Diagnosis,
}

/// Whether a diagnosis names something that is wrong.
pub fn is_fault(diagnosis: &Diagnosis) -> bool {
    ![Id::Healthy, Id::Unknown, Id::JobNotVisible].iter().any(|id| id.is(diagnosis))
}

/// `silent` names the nodes that were asked, and gave no report.
pub fn explain(reports: &[JobReport], silent: &[String]) -> Diagnosis {
    let view = View::new(reports);
    let mut findings = failures::find(&view);
    findings.extend(connections::find(&view));
    findings.extend(paths::find(&view));
    let mut diagnosis = match first(findings) {
        Some(finding) => with_waiting(&view, finding),
        None => whole::without_findings(&view, silent),
    };
    if !is_fault(&diagnosis) {
        diagnosis.evidence.extend(whole::blind_spots(reports));
    }
    if !silent.is_empty() {
        diagnosis.evidence.push(fact("", format!("No report came from {}.", some_of(silent))));
    }
    if let Some(subject) = diagnosis.subject.as_mut().filter(|it| it.kind() != SubjectKind::Program)
    {
        subject.job = view.name().into();
    }
    diagnosis
}

fn first(mut findings: Vec<Finding>) -> Option<Finding> {
    let earliest = |wanted: fn(Rank) -> bool| {
        findings.iter().filter(|it| wanted(it.rank)).map(|it| it.time).min_by(f64::total_cmp)
    };
    let named = earliest(|rank| rank < Rank::Unexplained);
    let unexplained = earliest(|rank| rank == Rank::Unexplained);
    match (named, unexplained) {
        (Some(named), other) if other.is_none_or(|it| it > named - CLEARLY_EARLIER) => {
            findings.retain(|it| it.time <= named + SAME_TIME);
        }
        (_, Some(_)) => findings.retain(|it| it.rank == Rank::Unexplained),
        _ => {}
    }
    let order = |it: &Finding| (it.rank, !is_fault(&it.diagnosis));
    findings.into_iter().min_by(|a, b| order(a).cmp(&order(b)).then(a.time.total_cmp(&b.time)))
}

/// Adds the parts of the job that had no fault of their own.
fn with_waiting(view: &View, Finding { rank, mut diagnosis, .. }: Finding) -> Diagnosis {
    let Some(subject) = diagnosis.subject.as_ref().filter(|_| rank < Rank::Unexplained) else {
        return diagnosis;
    };
    let is_blamed = |it: &Member| match subject.kind() {
        SubjectKind::Program => it.node() == subject.node && it.job.name == subject.job,
        _ => it.node() == subject.node || it.node() == subject.peer,
    };
    let waiting = view.members.iter().filter(|it| !is_blamed(it) && !it.is_moving());
    let waiting: Vec<_> = waiting.map(Member::to_string).collect();
    if !waiting.is_empty() {
        diagnosis.evidence.push(fact("", format!("Only waiting: {}.", some_of(&waiting))));
    }
    diagnosis
}

fn fact(node: &str, fact: String) -> Evidence {
    Evidence { node: node.into(), time: None, fact }
}

fn some_of(names: &[String]) -> String {
    match names.split_at_checked(MAX_NAMED) {
        Some((named, rest @ [_, ..])) => format!("{} and {} more", named.join(", "), rest.len()),
        _ => names.join(", "),
    }
}
