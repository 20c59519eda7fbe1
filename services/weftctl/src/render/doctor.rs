//! The doctor's findings.

use weft_proto::v1;

use super::{
    layout::{Table, line, sections},
    value::{count, word},
};

pub(crate) fn diagnosis(response: &v1::DiagnoseResponse) -> String {
    let passed = response.passed.iter().map(|it| [it.subject.clone(), it.message.clone()]);
    let tally = |severity, noun| {
        count(response.findings.iter().filter(|it| it.severity() == severity).count() as u64, noun)
    };
    let (errors, warnings) =
        (tally(v1::Severity::Error, "error"), tally(v1::Severity::Warning, "warning"));
    sections([
        Table::new(["PASSED", "DETAIL"], passed).text(),
        response.findings.iter().map(finding).collect(),
        line(format!("{errors}, {warnings}.")),
    ])
}

fn finding(finding: &v1::Finding) -> String {
    let v1::Finding { id, severity, subject, message, fix } = finding;
    let heading = format!("{:7}  {id}  {subject}", word::<v1::Severity>(*severity));
    line(heading.trim_end())
        + &line(format!("{:9}{message}", ""))
        + &line(format!("{:9}fix: {fix}", ""))
}
