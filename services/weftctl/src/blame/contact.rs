//! Rails and nodes that cannot be probed at all.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use weft_proto::v1::{self, MeshSuspectKind};

use super::Results;

/// A port that is down on most nodes is taken to be uncabled, unless that leaves a node with none.
pub(super) fn unusable_rails(nodes: &[Results]) -> Vec<v1::MeshSuspect> {
    let mut up_minus_down = BTreeMap::<&str, isize>::new();
    for rail in nodes.iter().flat_map(|node| &node.rails) {
        *up_minus_down.entry(&rail.name).or_default() +=
            if rail.problem.is_empty() { 1 } else { -1 };
    }
    let mut suspects = Vec::new();
    for node in nodes {
        let has_none = has_lost_every_rail(node);
        let unusable = node.rails.iter().filter(|rail| !rail.problem.is_empty());
        suspects.extend(unusable.filter(|rail| has_none || up_minus_down[&*rail.name] >= 0).map(
            |rail| v1::MeshSuspect {
                kind: MeshSuspectKind::Port.into(),
                node: node.node.clone(),
                rail: rail.name.clone(),
                problem: rail.problem.clone(),
                ..Default::default()
            },
        ));
    }
    suspects
}

/// Whether it has unusable rails, and no others but those that lead nowhere.
fn has_lost_every_rail(node: &Results) -> bool {
    let is_unusable = |rail: &v1::ProbeRail| !rail.problem.is_empty();
    node.rails.iter().any(is_unusable) && node.rails.iter().all(|it| is_unusable(it) || it.no_path)
}

/// One node's report that it cannot reach another.
struct Report<'a> {
    from: &'a str,
    about: &'a str,
    problem: &'a str,
}

/// Nodes refuse each other over a name among `shared_names`, or over their versions. Neither is a
/// fault of the network.
pub(super) fn unreachable_nodes(
    nodes: &[Results],
    shared_names: &[v1::MeshSuspect],
) -> Vec<v1::MeshSuspect> {
    let shared: BTreeSet<_> = shared_names.iter().map(|it| &*it.node).collect();
    let versions: BTreeMap<_, _> =
        nodes.iter().map(|it| (&*it.node, it.protocol_version)).collect();
    let mut reports = reports(nodes);
    reports.retain(|Report { from, about, .. }| {
        let has_same_version = versions.get(about).is_none_or(|it| versions.get(from) == Some(it));
        has_same_version && !shared.contains(from) && !shared.contains(about)
    });
    let mut suspects = Vec::new();
    let mut blame = |reports: &mut Vec<Report<'_>>, node: &str, problem: Option<String>| {
        let about: Vec<_> =
            reports.extract_if(.., |it| it.about == node || it.from == node).collect();
        let observers: BTreeSet<_> = about.iter().flat_map(|it| [it.from, it.about]).collect();
        suspects.extend(problem.map(|problem| v1::MeshSuspect {
            kind: MeshSuspectKind::Node.into(),
            node: node.into(),
            problem,
            witness_count: observers.len().saturating_sub(1) as u32,
            ..Default::default()
        }));
    };
    for node in nodes {
        let own: Vec<_> = reports.iter().filter(|it| it.from == node.node).collect();
        let has_failed = |peer: &str| node.unreachable_peers.iter().any(|it| it.name == peer);
        let reaches_one =
            node.paths.iter().any(|it| it.answered_count > 0 && !has_failed(&it.peer));
        if has_lost_every_rail(node) {
            // Its ports are suspects already.
            blame(&mut reports, &node.node, None);
        } else if own.len() >= 2 && !reaches_one {
            let problem = format!("it can probe none of its peers: {}", own[0].problem);
            blame(&mut reports, &node.node, Some(problem));
        }
    }
    // The nodes that are reported most are blamed first, and their own reports are dropped.
    // Otherwise two nodes that are cut off together would make suspects of all the others.
    for node in most_reported_first(&reports) {
        let mut against = reports.iter().filter(|it| it.about == node);
        let Some(problem) = against.next().map(|first| first.problem) else { continue };
        // One report is enough against a node that gave no results of its own.
        if against.next().is_some() || nodes.iter().all(|other| other.node != node) {
            blame(&mut reports, node, Some(problem.into()));
        }
    }
    let mut seen = BTreeSet::new();
    reports.retain(|it| seen.insert((it.from.min(it.about), it.from.max(it.about))));
    suspects.extend(reports.iter().map(|report| v1::MeshSuspect {
        kind: MeshSuspectKind::Pair.into(),
        node: report.from.into(),
        peer: report.about.into(),
        problem: report.problem.into(),
        witness_count: 1,
        ..Default::default()
    }));
    suspects
}

fn most_reported_first<'a>(reports: &[Report<'a>]) -> Vec<&'a str> {
    let mut counts = BTreeMap::<&str, usize>::new();
    reports.iter().for_each(|it| *counts.entry(it.about).or_default() += 1);
    let mut reported: Vec<_> = counts.keys().copied().collect();
    reported.sort_by_key(|node| Reverse(counts[node]));
    reported
}

/// A peer goes by its name if any node knows it, and else by its address.
fn reports(nodes: &[Results]) -> Vec<Report<'_>> {
    let all =
        || nodes.iter().flat_map(|node| node.unreachable_peers.iter().map(move |it| (node, it)));
    let named = all().filter(|(_, peer)| !peer.name.is_empty());
    let named = named.map(|(_, peer)| (&peer.address, &peer.name));
    let reached = nodes.iter().flat_map(|node| &node.names_by_address);
    let shared = nodes.iter().flat_map(|node| &node.shared_names);
    let shared = shared.flat_map(|it| it.addresses.iter().map(|address| (address, &it.name)));
    let names: BTreeMap<_, _> = named
        .chain(reached)
        .chain(shared)
        .map(|(address, name)| (address.as_str(), name.as_str()))
        .collect();
    let known: BTreeSet<_> = nodes.iter().map(|node| &*node.node).collect();
    let reports = all().map(|(node, peer)| {
        let host = peer.address.rsplit_once(':').and_then(|(host, _)| known.get(host));
        let about = names.get(&*peer.address).or(host).copied().unwrap_or(&peer.address);
        Report { from: &node.node, about, problem: &peer.problem }
    });
    reports.collect()
}
