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
    /// Small probes that were answered in time.
    PROBE_ANSWERED: counter "weft_probe_answered_total" [route, port];
    /// Lost small probes: `outbound`, `returning` or `unknown`.
    PROBE_LOST: counter "weft_probe_lost_total" [route, port, direction];
    /// The share of small probes that were lost within `mesh.window`, with peers that can be contacted. If none can, all count.
    PROBE_LOSS_RATIO: gauge "weft_probe_loss_ratio" [route, port];
    /// Full-size probes that were `answered` or `lost`.
    PROBE_FULL_SIZE: counter "weft_probe_full_size_total" [route, port, result];
    /// The share of paths within `mesh.window` that pass small probes and lose full-size ones.
    PROBE_BLACK_HOLE_RATIO: gauge "weft_probe_black_hole_ratio" [route, port];
    /// Probes that went unanswered while either node was [stalled](../mesh.md#stalls-and-restarts).
    PROBE_STALLED: counter "weft_probe_stalled_total" [route, port];
    /// How long this node was kept from running within `mesh.window`.
    PROBE_STALL_SECONDS: gauge "weft_probe_stall_seconds" [];
    /// The median of the recent round trips of the paths that are being probed, or 0.
    PROBE_RECENT_ROUND_TRIP_SECONDS: gauge "weft_probe_recent_round_trip_seconds" [route, port];
    /// Round trips, less the responder's own delay.
    PROBE_ROUND_TRIP_SECONDS: histogram "weft_probe_round_trip_seconds" [route, port];
    /// Other nodes' probes that arrived.
    PROBE_HEARD: counter "weft_probe_heard_total" [route, port];
    /// 1 when a rail can send probes.
    PROBE_RAIL_UP: gauge "weft_probe_rail_up" [route, port];
    /// 1 when a rail [has no path](../mesh.md#rails) to any peer, and is not expected to have one.
    PROBE_RAIL_NO_PATH: gauge "weft_probe_rail_no_path" [route, port];
    /// Peers that are `listed`, being `probed`, `unreachable`, or `away`: stalled, or stopped cleanly.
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
    let unreachable = report.unreachable.iter().filter(|peer| peer.cause.is_fault()).count();
    snapshot.add(PROBE_PEERS, ["unreachable"], unreachable);
    snapshot.add(PROBE_PEERS, ["away"], report.unreachable.len() - unreachable);
    snapshot.add(PROBE_STALL_SECONDS, [], report.stall_time.as_secs_f64());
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
    snapshot.add(PROBE_FULL_SIZE, [route, port, "answered"], rail.tally.full_size_answered);
    snapshot.add(PROBE_FULL_SIZE, [route, port, "lost"], rail.tally.full_size_lost);
    snapshot.add(PROBE_STALLED, [route, port], rail.tally.stalled);
    let recent = weft_diagnosis::own::round_trip(report, rail).unwrap_or_default().as_secs_f64();
    snapshot.add(PROBE_RECENT_ROUND_TRIP_SECONDS, [route, port], recent);
    snapshot.add_histogram(PROBE_ROUND_TRIP_SECONDS, [route, port], times);
    snapshot.add(PROBE_RAIL_UP, [route, port], rail.problem.is_none());
    snapshot.add(PROBE_RAIL_NO_PATH, [route, port], rail.has_no_path);

    let paths = report.paths.iter().filter(|path| path.rail == rail.name.label());
    let is_reached = |peer| {
        report.is_cut_off || report.unreachable.iter().all(|it| it.name.as_ref() != Some(peer))
    };
    let paths: Vec<_> = paths.filter(|path| is_reached(&path.peer)).collect();
    let holes = paths.iter().filter(|path| path.passing_size.is_some()).count();
    snapshot.add(PROBE_BLACK_HOLE_RATIO, [route, port], holes as f64 / paths.len().max(1) as f64);
    let (lost, answered) = paths.iter().fold((0, 0), |(lost, answered), path| {
        (lost + path.tally.lost(), answered + path.tally.answered)
    });
    snapshot.add(PROBE_LOSS_RATIO, [route, port], lost as f64 / (lost + answered).max(1) as f64);
}
