//! The doctor's findings.

use weft_proto::v1;

use super::{
    layout::{Table, line, sections},
    value::{count, word},
};

pub(crate) fn in_full(response: &v1::DiagnoseResponse) -> String {
    let passed = response.passed.iter().map(|it| [it.subject.clone(), it.message.clone()]);
    sections([Table::new(["PASSED", "DETAIL"], passed).text(), findings(response)])
}

/// Healthy nodes give the same text, so that `--nodes` groups them.
pub(crate) fn findings(response: &v1::DiagnoseResponse) -> String {
    let tally = |severity, noun| {
        count(response.findings.iter().filter(|it| it.severity() == severity).count() as u64, noun)
    };
    let (errors, warnings) =
        (tally(v1::Severity::Error, "error"), tally(v1::Severity::Warning, "warning"));
    sections([
        response.findings.iter().map(finding).collect(),
        response
            .skipped
            .iter()
            .map(|it| line(format!("skipped  {}: {}", it.subject, it.reason)))
            .collect(),
        line(format!(
            "{} passed, {errors}, {warnings}.",
            count(response.passed.len() as u64, "check")
        )),
    ])
}

fn finding(finding: &v1::Finding) -> String {
    let v1::Finding { id, severity, subject, message, fix, .. } = finding;
    let heading = format!("{:7}  {id}  {subject}", word::<v1::Severity>(*severity));
    line(heading.trim_end())
        + &line(format!("{:9}{message}", ""))
        + &line(format!("{:9}fix: {fix}", ""))
}
