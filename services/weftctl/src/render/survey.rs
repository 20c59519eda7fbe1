//! A survey's figures, and its faults.

use weft_client::text::bit_rate;

use super::{
    diagnosis::diagnosis,
    layout::{Table, line, sections},
    value::duration,
};
use crate::survey::{Port, Report};

pub(crate) fn report(report: &Report) -> String {
    let rate = |rate: f64| if rate > 0.0 { bit_rate(rate) } else { String::new() };
    let row = |port: &Port| {
        [
            ("NODE", port.node.clone()),
            ("PORT", port.rail.clone()),
            (">SENDS", rate(port.sends)),
            (">RECEIVES", rate(port.receives)),
            (">ROUND TRIP", port.round_trip.map(duration).unwrap_or_default()),
        ]
    };
    let table = Table::from_iter(report.ports.iter().map(row)).text();
    let clean = report.diagnoses.is_empty().then(|| line("No port stands out."));
    sections([table].into_iter().chain(report.diagnoses.iter().map(diagnosis)).chain(clean))
}
