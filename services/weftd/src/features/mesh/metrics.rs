//! The series of the probe mesh. There is a fixed number for each rail, and no label names a peer.

use weft::{
    Histogram,
    messaging::{MeshReport, RailName, RailReport},
};
use weft_base::{metrics, telemetry::metrics::Snapshot};

use super::Mesh;

metrics! {
    /// Probes sent to peers, less those that looked for a path and found none.
    PROBE_SENT: counter "weft_probe_sent_total" [route, port];
    /// Probes that were answered in time.
    PROBE_ANSWERED: counter "weft_probe_answered_total" [route, port];
    /// Lost probes: `outbound`, `returning` or `unknown`.
    PROBE_LOST: counter "weft_probe_lost_total" [route, port, direction];
    /// The share of probes that were lost within `mesh.window`.
    PROBE_LOSS_RATIO: gauge "weft_probe_loss_ratio" [route, port];
    /// Round trips, less the responder's own delay.
    PROBE_ROUND_TRIP_SECONDS: histogram "weft_probe_round_trip_seconds" [route, port];
    /// Other nodes' probes that arrived.
    PROBE_HEARD: counter "weft_probe_heard_total" [route, port];
    /// 1 when a rail can send probes.
    PROBE_RAIL_UP: gauge "weft_probe_rail_up" [route, port];
    /// 1 when a rail [has no path](../mesh.md#rails) to any peer, and is not expected to have one.
    PROBE_RAIL_NO_PATH: gauge "weft_probe_rail_no_path" [route, port];
    /// Peers that are `listed`, being `probed`, or `unreachable`.
    PROBE_PEERS: gauge "weft_probe_peers" [state];
    /// 1 when the last refresh of the list succeeded.
    PROBE_LIST_UP: gauge "weft_probe_list_up" [];
}

pub(super) async fn read(mesh: Mesh) -> Option<Snapshot> {
    let mut snapshot = Snapshot::default();
    let Some(status) = mesh.status().await.ok()? else { return Some(snapshot) };
    let report = &status.report;
    for (rail, round_trips) in report.rails.iter().zip(&status.round_trips) {
        add_rail(&mut snapshot, report, rail, round_trips);
    }
    snapshot.add(PROBE_PEERS, ["listed"], report.listed_peers);
    snapshot.add(PROBE_PEERS, ["probed"], report.probed_peers);
    snapshot.add(PROBE_PEERS, ["unreachable"], report.unreachable.len());
    snapshot.add(PROBE_LIST_UP, [], mesh.list_problem.lock().is_none());
    Some(snapshot)
}

fn add_rail(snapshot: &mut Snapshot, report: &MeshReport, rail: &RailReport, times: &Histogram) {
    let route = if matches!(rail.name, RailName::Verbs(_)) { "verbs" } else { "udp" };
    let port = if rail.name == RailName::Udp { "" } else { &rail.name.to_string() };
    snapshot.add(PROBE_SENT, [route, port], rail.sent);
    snapshot.add(PROBE_ANSWERED, [route, port], rail.tally.answered);
    snapshot.add(PROBE_HEARD, [route, port], rail.heard);
    snapshot.add(PROBE_LOST, [route, port, "outbound"], rail.tally.lost_outbound);
    snapshot.add(PROBE_LOST, [route, port, "returning"], rail.tally.lost_returning);
    snapshot.add(PROBE_LOST, [route, port, "unknown"], rail.tally.lost_unexplained);
    snapshot.add_histogram(PROBE_ROUND_TRIP_SECONDS, [route, port], times);
    snapshot.add(PROBE_RAIL_UP, [route, port], rail.problem.is_none());
    snapshot.add(PROBE_RAIL_NO_PATH, [route, port], rail.has_no_path);

    let paths = report.paths.iter().filter(|path| path.rail == rail.name.label());
    let (lost, answered) = paths.fold((0, 0), |(lost, answered), path| {
        (lost + path.tally.lost(), answered + path.tally.answered)
    });
    snapshot.add(PROBE_LOSS_RATIO, [route, port], lost as f64 / (lost + answered).max(1) as f64);
}
