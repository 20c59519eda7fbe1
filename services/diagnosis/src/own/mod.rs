//! What one node can conclude from its own probes: whether its rails are at fault, for the doctor,
//! and when its paths go bad and recover, for its events.

mod episodes;
mod troubles;
mod verdict;

use std::time::Duration;

use weft_protocol::ud::{MeshReport, RailReport};

pub use self::{
    episodes::{Change, Episodes, Outage},
    verdict::{Fault, Judge, Symptom, Verdict},
};

/// The median of the recent round trips of the paths that a rail is probing.
pub fn round_trip(report: &MeshReport, rail: &RailReport) -> Option<Duration> {
    let paths =
        report.paths.iter().filter(|it| it.rail == rail.name.label() && it.probing.is_some());
    let mut times: Vec<_> = paths.filter_map(|path| path.recent_round_trip).collect();
    times.sort_unstable();
    times.get(times.len().checked_sub(1)? / 2).copied()
}
