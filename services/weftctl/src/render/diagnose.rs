//! The test of a path.

use weft_proto::v1::{DiagnosePathResponse, PathStep};

use super::{
    diagnosis::diagnosis,
    layout::{Table, sections},
    value::word,
};

pub(crate) fn response(response: &DiagnosePathResponse) -> String {
    sections([steps(&response.steps)].into_iter().chain(response.diagnosis.iter().map(diagnosis)))
}

pub(super) fn steps(steps: &[PathStep]) -> String {
    let row = |step: &PathStep| {
        let outcome = word::<weft_proto::v1::StepOutcome>(step.outcome);
        [step.rail.clone(), step.name.clone(), outcome, step.detail.clone()]
    };
    Table::new(["RAIL", "STEP", "RESULT", "DETAIL"], steps.iter().map(row)).text()
}
