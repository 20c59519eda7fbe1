//! The mesh's results, as the API gives them.

use std::{collections::BTreeSet, time::SystemTime};

use weft::messaging::{
    MeshReport, MeshStatus, NameConflict, PathReport, RailName, RailReport, Unreachable,
    UnreachableCause,
};
use weft_base::time::{duration_to_proto, timestamp};
use weft_diagnosis::own::Outage;
use weft_proto::v1;

use super::{host::Outages, routes::Routes};
use crate::features::{diagnose::hardware_address, messaging::convert::wall_time};

/// What the host says of the rails.
pub(super) struct HostFacts<F> {
    pub outages: Outages,
    pub with_arp_flux: BTreeSet<RailName>,
    pub routes: Routes,
    pub problem_time: F,
}

pub(super) fn results(
    MeshStatus { report, traffic_classes, .. }: &MeshStatus,
    host: &HostFacts<impl Fn(&RailName) -> Option<SystemTime>>,
) -> v1::GetProbeResultsResponse {
    let names = report.names.iter().map(|(target, name)| (target.to_string(), name.to_string()));
    let rails = report.rails.iter().zip(traffic_classes).map(|(own, &class)| {
        let outage = host.outages.get(&own.name);
        let problem = own.problem.as_deref().or(outage.map(|outage| match outage {
            Outage::NoLink => "it has no link",
            Outage::NoAddress => "it has lost its address",
        }));
        let interface = host.routes.interface(own);
        let addresses = interface.iter().flat_map(|it| &it.addresses);
        v1::ProbeRail {
            link_down: outage == Some(&Outage::NoLink),
            no_address: outage == Some(&Outage::NoAddress),
            problem: problem.unwrap_or_default().into(),
            problem_time: problem.and((host.problem_time)(&own.name)).map(timestamp),
            arp_flux: host.with_arp_flux.contains(&own.name),
            addresses: addresses.map(ToString::to_string).collect(),
            hardware_address: interface
                .map(|it| hardware_address(&it.hardware_address))
                .unwrap_or_default(),
            traffic_class: class.into(),
            ..rail(own, report)
        }
    });
    let paths = report.paths.iter().map(|found| v1::ProbePath {
        no_route: host.routes.is_missing(found, report),
        ..path(found, report)
    });
    v1::GetProbeResultsResponse {
        window: Some(duration_to_proto(report.window)),
        listed_peer_count: report.listed_peers as u32,
        probed_peer_count: report.probed_peers as u32,
        other_version_peer_count: report.other_version_peers as u32,
        rails: rails.collect(),
        paths: paths.collect(),
        unreachable_peers: report.unreachable.iter().map(unreachable).collect(),
        names_by_address: names.collect(),
        uptime: Some(duration_to_proto(report.uptime)),
        stall_time: Some(duration_to_proto(report.stall_time)),
        ..Default::default()
    }
}

/// Adds the ports whose adapters have gone. Only one that `messaging.ports` lists is still a rail.
pub(super) fn add_missing(rails: &mut Vec<v1::ProbeRail>, missing: Vec<String>) {
    rails.retain(|rail| !missing.contains(&rail.name));
    rails.extend(missing.into_iter().map(|name| v1::ProbeRail {
        name,
        kind: v1::RouteKind::Verbs.into(),
        problem: "its adapter has gone".into(),
        missing: true,
        ..Default::default()
    }));
}

pub(super) fn shared_name(conflict: &NameConflict) -> v1::SharedName {
    let addresses = conflict.addresses.map(|address| weft::Address::from(address).to_string());
    v1::SharedName { name: conflict.name.to_string(), addresses: addresses.into() }
}

fn rail(rail: &RailReport, report: &MeshReport) -> v1::ProbeRail {
    let is_verbs = matches!(rail.name, RailName::Verbs(_));
    v1::ProbeRail {
        name: rail.name.to_string(),
        kind: if is_verbs { v1::RouteKind::Verbs } else { v1::RouteKind::Udp }.into(),
        hearing: rail.is_hearing,
        answered: rail.is_answered,
        reached_rails: rail.reaches.iter().map(|&label| name(label, report)).collect(),
        no_path: rail.has_no_path,
        mtu: rail.mtu.into(),
        infiniband: rail.is_infiniband,
        ..Default::default()
    }
}

fn path(path: &PathReport, report: &MeshReport) -> v1::ProbePath {
    let (tally, times) = (path.tally, path.tally.round_trips);
    let mean = times.and_then(|it| it.total.checked_div(it.count.try_into().ok()?));
    let probing = path.probing.unwrap_or_default();
    v1::ProbePath {
        rail: name(path.rail, report),
        peer: path.peer.to_string(),
        peer_rail: name(path.peer_rail, report),
        answered_count: tally.answered,
        lost_outbound_count: tally.lost_outbound,
        lost_returning_count: tally.lost_returning,
        lost_unexplained_count: tally.lost_unexplained,
        min_round_trip: times.map(|times| duration_to_proto(times.least)),
        mean_round_trip: mean.map(duration_to_proto),
        max_round_trip: times.map(|times| duration_to_proto(times.most)),
        recent_round_trip: path.recent_round_trip.map(duration_to_proto),
        stalled_count: tally.stalled,
        full_size: path.full_size.into(),
        full_size_answered_count: tally.full_size_answered,
        full_size_lost_count: tally.full_size_lost,
        passing_size: path.passing_size.unwrap_or(0).into(),
        current: path.probing.is_some(),
        unanswered_count: probing.unanswered,
        host_answers: probing.host_answers,
        host_answers_on_rail: probing.host_answers_on_rail,
        ..Default::default()
    }
}

fn unreachable(peer: &Unreachable) -> v1::UnreachablePeer {
    let cause = match peer.cause {
        UnreachableCause::Silent => v1::UnreachableCause::Silent,
        UnreachableCause::NotListening => v1::UnreachableCause::NotListening,
        UnreachableCause::Stalled => v1::UnreachableCause::Stalled,
        UnreachableCause::Left => v1::UnreachableCause::Left,
        UnreachableCause::WrongKey => v1::UnreachableCause::WrongKey,
        UnreachableCause::Unresolved => v1::UnreachableCause::Unresolved,
        _ => v1::UnreachableCause::Unspecified,
    };
    v1::UnreachablePeer {
        address: peer.target.to_string(),
        name: peer.name.as_deref().unwrap_or_default().into(),
        problem: peer.problem.clone(),
        cause: cause.into(),
        current: peer.is_current,
        last_heard_time: peer.last_heard.map(wall_time).map(timestamp),
        epoch: peer.epoch.unwrap_or(0),
    }
}

/// Only a rail that has vanished, or one beyond the bound on names, is shown by its label.
fn name(label: u32, report: &MeshReport) -> String {
    report.rail_names.get(&label).map_or_else(|| format!("#{label:08x}"), RailName::to_string)
}
