//! A survey's figures, and its faults.

use std::collections::{BTreeSet, HashMap};

use serde_json::{Value, json};
use weft_client::text::bit_rate;
use weft_diagnosis::survey::{Port, Report};

use super::{
    diagnosis::diagnosis,
    layout::{self, line, sections},
    value::duration,
};

pub(crate) fn report(report: &Report) -> String {
    let rate = |port: &Port| Some(port.sends.min(port.receives)).filter(|it| *it > 0.0);
    let matrices = [
        matrix("BANDWIDTH", &report.ports, |port| rate(port).map(bit_rate)),
        matrix("ROUND-TRIP", &report.ports, |port| port.round_trip.map(duration)),
    ];
    let clean = report.diagnoses.is_empty().then(|| line("No port stands out."));
    sections(matrices.into_iter().chain(report.diagnoses.iter().map(diagnosis)).chain(clean))
}

/// A row for each node, and a column for each rail.
fn matrix(title: &str, ports: &[Port], figure: impl Fn(&Port) -> Option<String>) -> String {
    let rails = BTreeSet::from_iter(ports.iter().map(|it| &it.rail));
    let row = |own: &[Port]| {
        let mut cells = HashMap::<_, _>::from_iter(own.iter().map(|it| (&it.rail, figure(it))));
        let cells = rails.iter().map(|rail| cells.remove(rail).flatten().unwrap_or_default());
        Vec::from_iter([own[0].node.clone()].into_iter().chain(cells))
    };
    let headings = [title].into_iter().chain(rails.iter().map(|it| it.as_str()));
    let rows = ports.chunk_by(|a, b| a.node == b.node).map(row);
    layout::matrix([headings.map(String::from).collect()].into_iter().chain(rows), rails.len())
}

pub(crate) fn json(report: &Report) -> Value {
    let port = |it: &Port| {
        json!({
            "node": it.node, "port": it.rail, "roundTripSeconds": it.round_trip.map(|it| it.as_secs_f64()),
            "sendBitsPerSecond": it.sends, "receiveBitsPerSecond": it.receives,
        })
    };
    json!({"ports": Vec::from_iter(report.ports.iter().map(port)), "diagnoses": report.diagnoses})
}
