//! The mesh's results, as the API gives them.

use weft::messaging::{MeshReport, NameConflict, PathReport, RailName, RailReport};
use weft_base::time::duration_to_proto;
use weft_proto::v1;

pub(super) fn results(report: MeshReport) -> v1::GetProbeResultsResponse {
    let unreachable = report.unreachable.iter().map(|peer| v1::UnreachablePeer {
        address: peer.target.to_string(),
        name: peer.name.as_deref().unwrap_or_default().into(),
        problem: peer.problem.clone(),
        ..Default::default()
    });
    let names = report.names.iter().map(|(target, name)| (target.to_string(), name.to_string()));
    v1::GetProbeResultsResponse {
        window: Some(duration_to_proto(report.window)),
        listed_peer_count: report.listed_peers as u32,
        probed_peer_count: report.probed_peers as u32,
        other_version_peer_count: report.other_version_peers as u32,
        rails: report.rails.iter().map(|own| rail(own, &report.rails)).collect(),
        paths: report.paths.iter().map(|found| path(found, &report.rails)).collect(),
        unreachable_peers: unreachable.collect(),
        names_by_address: names.collect(),
        ..Default::default()
    }
}

pub(super) fn shared_name(conflict: &NameConflict) -> v1::SharedName {
    let addresses = conflict.addresses.map(|address| weft::Address::from(address).to_string());
    v1::SharedName { name: conflict.name.to_string(), addresses: addresses.into() }
}

fn rail(rail: &RailReport, rails: &[RailReport]) -> v1::ProbeRail {
    let is_verbs = matches!(rail.name, RailName::Verbs(_));
    v1::ProbeRail {
        name: rail.name.to_string(),
        alias: alias(rail.name.label()),
        kind: if is_verbs { v1::RouteKind::Verbs } else { v1::RouteKind::Udp }.into(),
        problem: rail.problem.clone().unwrap_or_default(),
        hearing: rail.is_hearing,
        answered: rail.is_answered,
        reached_rails: rail.reaches.iter().map(|&label| name(label, rails)).collect(),
        no_path: rail.has_no_path,
        ..Default::default()
    }
}

fn path(path: &PathReport, rails: &[RailReport]) -> v1::ProbePath {
    let (tally, times) = (path.tally, path.tally.round_trips);
    let answered = u32::try_from(tally.answered).unwrap_or(u32::MAX);
    v1::ProbePath {
        rail: name(path.rail, rails),
        peer: path.peer.to_string(),
        peer_rail: name(path.peer_rail, rails),
        answered_count: tally.answered,
        lost_outbound_count: tally.lost_outbound,
        lost_returning_count: tally.lost_returning,
        lost_unexplained_count: tally.lost_unexplained,
        min_round_trip: times.map(|times| duration_to_proto(times.least)),
        mean_round_trip: times.and_then(|it| it.total.checked_div(answered)).map(duration_to_proto),
        max_round_trip: times.map(|times| duration_to_proto(times.most)),
        ..Default::default()
    }
}

/// A peer's rail has a name here only if this node has one of the same name.
fn name(label: u32, rails: &[RailReport]) -> String {
    let own = rails.iter().find(|rail| rail.name.label() == label);
    own.map_or_else(|| alias(label), |rail| rail.name.to_string())
}

fn alias(label: u32) -> String {
    format!("#{label:08x}")
}
