//! The series of the probe mesh. There is a fixed number for each rail, and no label names a peer.

use weft::{
    Histogram,
    messaging::{MeshReport, RailName, RailReport},
};

use super::Mesh;
use crate::telemetry::metrics::Snapshot;

pub(super) async fn read(mesh: Mesh) -> Option<Snapshot> {
    let mut snapshot = Snapshot::default();
    let Some(status) = mesh.status().await.ok()? else { return Some(snapshot) };
    let report = &status.report;
    for (rail, round_trips) in report.rails.iter().zip(&status.round_trips) {
        add_rail(&mut snapshot, report, rail, round_trips);
    }
    for (state, count) in [
        ("listed", report.listed_peers),
        ("probed", report.probed_peers),
        ("unreachable", report.unreachable.len()),
    ] {
        let help = "Peers of the mesh: all, those being probed, and those that could not be.";
        snapshot.gauge("weft_probe_peers", help, &[("state", state)], count as f64);
    }
    let help = "Whether the last refresh of the mesh's list of peers succeeded.";
    snapshot.gauge("weft_probe_list_up", help, &[], mesh.list_problem.lock().is_none().into());
    Some(snapshot)
}

fn add_rail(snapshot: &mut Snapshot, report: &MeshReport, rail: &RailReport, times: &Histogram) {
    let route = if matches!(rail.name, RailName::Verbs(_)) { "verbs" } else { "udp" };
    let port = if rail.name == RailName::Udp { String::new() } else { rail.name.to_string() };
    let labels = [("route", route), ("port", &port)];
    let mut add = |name, help, value| snapshot.counter(name, help, &labels, value);
    add("weft_probe_sent_total", "Probes sent to peers.", rail.sent);
    add("weft_probe_answered_total", "Probes that were answered in time.", rail.tally.answered);
    add("weft_probe_heard_total", "Other nodes' probes that arrived.", rail.heard);
    for (direction, count) in [
        ("outbound", rail.tally.lost_outbound),
        ("returning", rail.tally.lost_returning),
        ("unknown", rail.tally.lost_unexplained),
    ] {
        let labels = [labels[0], labels[1], ("direction", direction)];
        snapshot.counter("weft_probe_lost_total", "Probes without an answer.", &labels, count);
    }
    let help = "Round trips of probes, less the responder's own delay.";
    snapshot.histogram("weft_probe_round_trip_seconds", help, &labels, times);
    let help = "Whether the rail can send probes.";
    snapshot.gauge("weft_probe_rail_up", help, &labels, rail.problem.is_none().into());

    let paths = report.paths.iter().filter(|path| path.rail == rail.name.label());
    let (lost, answered) = paths.fold((0, 0), |(lost, answered), path| {
        (lost + path.tally.lost(), answered + path.tally.answered)
    });
    let help = "The share of the rail's probes that were lost, within mesh.window.";
    let ratio = lost as f64 / (lost + answered).max(1) as f64;
    snapshot.gauge("weft_probe_loss_ratio", help, &labels, ratio);
}
