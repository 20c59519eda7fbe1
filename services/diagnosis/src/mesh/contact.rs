//! Running nodes that cannot contact each other: wrong keys, splits, and nodes that are cut off.
//!
//! With wrong keys, the nodes outside the largest group that shares a key are named.

use weft_client::text::counted;
use weft_proto::v1::{Diagnosis, UnreachableCause as Cause};

use super::{
    Findings,
    graph::{Mesh, Report, State, distinct, sorted},
    partition::{Partition, crosses, partition},
    place::{MAX_SEPARATE, Place, word},
};
use crate::{Conclusion, Id};

const UNDECIDED: [Id; 3] = [Id::FabricSplit, Id::PeerUnreachable, Id::PathLoss];
const SHARE_THE_KEY: &str =
    "Give every node the same `messaging.key_file`, and run `weftctl reload`.";
/// A longer list of a split's sides is in its subject alone.
const MAX_SIDES_LISTED: usize = 8;

fn failing<'s, 'a>(mesh: &'s Mesh<'a>) -> impl Iterator<Item = &'s Report<'a>> + Clone {
    mesh.reports.iter().filter(|it| it.is_open && it.peer.current)
}

fn divide(mesh: &Mesh<'_>, failed: &[[usize; 2]]) -> Partition {
    let answered = mesh.paths.iter().filter(|it| it.state == State::Answered);
    partition(mesh.nodes.len(), answered.map(|it| it.nodes), failed, |node| node)
}

/// The nodes outside the largest group are named, since fewer files then have to change.
pub(super) fn wrong_keys(mesh: &mut Mesh<'_>, found: &mut Findings) {
    let refused = failing(mesh).filter(|it| it.cause() == Cause::WrongKey);
    let Partition { alone, splits, .. } = divide(mesh, &Vec::from_iter(refused.map(|it| it.nodes)));
    let minorities = splits.into_iter().flat_map(|sides| sides.into_iter().skip(1).flatten());
    let nodes = distinct(minorities.chain(alone));
    for &node in &nodes {
        let refused = mesh.reports_of(node).filter(|it| it.cause() == Cause::WrongKey);
        let peers = distinct(refused.flat_map(|it| it.nodes).filter(|&it| it != node));
        let (place, problem) =
            (Place::Node(node), "it has no cluster key in common with its peers");
        let summary = "Its weftd has another cluster key than most nodes.";
        let diagnosis =
            Conclusion::observed(Id::PeerWrongKey, mesh.blameless_subject(place), summary)
                .because("", format!("it has no key in common with {}", mesh.list(peers.clone())))
                .next(SHARE_THE_KEY);
        found.add(diagnosis, [mesh.suspect(place, problem, peers.len())]);
    }
    nodes.into_iter().for_each(|node| mesh.close_node(node));
}

pub(super) fn cut_off(mesh: &mut Mesh<'_>, found: &mut Findings) {
    if !mesh.nodes.iter().any(|it| it.is_answered) && failing(mesh).next().is_some() {
        // Nothing works, so nothing shows which end is at fault.
        remaining(mesh, found);
        return mesh.close_place(Place::Fabric);
    }
    let silent = mesh.open_paths().filter(|(_, it)| it.state == State::Silent);
    let failed = silent.map(|(_, it)| it.nodes).chain(failing(mesh).map(|it| it.nodes));
    let Partition { mut alone, splits, fragmented } = divide(mesh, &Vec::from_iter(failed));
    // A node whose host still answers has a fault in its ports, and a later rule names those.
    alone.retain(|&node| {
        let mut paths = mesh.paths_at(&mesh.nodes[node].paths);
        mesh.reports_of(node).any(|it| it.peer.current) && !paths.any(|it| it.counts.host_answers)
    });
    let fails_with_another = |&node: &usize| {
        let mut peers = mesh.reports_of(node).flat_map(|it| it.nodes);
        peers.any(|peer| peer != node && alone.contains(&peer))
    };
    if alone.len() == 1 || alone.len() <= MAX_SEPARATE && alone.iter().all(fails_with_another) {
        alone.iter().for_each(|&node| isolated(mesh, node, found));
    } else {
        let summary = "Several running nodes reach none of the peers that they have tried.";
        undecided(mesh, summary, &alone, found);
    }
    for nodes in &fragmented {
        undecided(mesh, "The nodes reach only a few of their peers.", nodes, found);
    }
    alone.into_iter().chain(fragmented.concat()).for_each(|node| mesh.close_node(node));
    for sides in splits {
        let (crosses, mut paths) = (crosses(&sides), 0);
        for &node in sides.iter().flatten() {
            for &path in &mesh.nodes[node].paths {
                let path = &mut mesh.paths[path];
                paths +=
                    usize::from(path.is_open && path.state == State::Silent && crosses(path.nodes));
                path.is_open &= !crosses(path.nodes);
            }
            for &report in &mesh.nodes[node].reports {
                let report = &mut mesh.reports[report];
                paths +=
                    usize::from(report.is_open && report.peer.current && crosses(report.nodes));
                report.is_open &= !crosses(report.nodes);
            }
        }
        split(mesh, &sides, "", paths, found);
    }
}

/// `scope` is empty if it is on every rail.
pub(super) fn split(
    mesh: &Mesh<'_>,
    sides: &[Vec<usize>],
    scope: &str,
    failures: usize,
    found: &mut Findings,
) {
    let problem = format!("into {} groups that cannot reach each other{scope}", sides.len());
    let summary = format!("The fabric has split {problem}.");
    let mut conclusion = Conclusion::inferred(Id::FabricSplit, mesh.groups(sides), summary);
    for side in sides.iter().take(MAX_SIDES_LISTED) {
        let fact = format!("{}: {}", counted(side.len() as u64, "node"), mesh.list(side.clone()));
        conclusion = conclusion.because("", fact);
    }
    let fact = format!("{failures} paths and contacts between the groups fail, and none works");
    let diagnosis = conclusion
        .because("", fact)
        .next("Check the switches and links that join the groups. Drain no node for this.");
    let (problem, nodes) = (format!("it has split {problem}"), sides.iter().map(Vec::len).sum());
    found.add(diagnosis, [mesh.suspect(Place::Fabric, &problem, nodes)]);
}

fn isolated(mesh: &Mesh<'_>, node: usize, found: &mut Findings) {
    let (place, reports) = (Place::Node(node), mesh.reports_of(node).filter(|it| it.peer.current));
    let peers = distinct(reports.clone().flat_map(|it| it.nodes).filter(|&it| it != node));
    let silent = reports.clone().find(|it| it.cause() == Cause::Silent);
    let Some(report) = silent.or(reports.clone().next()) else { return };
    // A node that has just come back has not tried yet, and its peers' reports are old.
    let own_paths = mesh.paths_at(&mesh.nodes[node].paths).filter(|it| it.nodes[0] == node);
    let agrees = reports.clone().any(|it| it.nodes[0] == node)
        || own_paths.clone().any(|it| it.state == State::Silent);
    let summary = "It is running, and no packet passes between it and its peers.";
    let conclusion = match silent.is_some() && agrees {
        true => Conclusion::inferred(Id::PeerUnreachable, mesh.subject(place), summary),
        false => Conclusion::unknown(&UNDECIDED[1..], mesh.blameless_subject(place), summary),
    };
    let (list, problem) = (mesh.list(peers.clone()), &report.peer.problem);
    let diagnosis = conclusion
        .because("", format!("there is no contact with {list}: {problem}"))
        .because("", "those nodes reach others, and it reports no lost link")
        .next(
            "Run `weftctl doctor` there, and check its switch port, its routes and its firewall.",
        );
    found.add(diagnosis, [mesh.suspect(place, problem, peers.len())]);
}

fn undecided(mesh: &Mesh<'_>, summary: &str, nodes: &[usize], found: &mut Findings) {
    if nodes.is_empty() {
        return;
    }
    let fact = format!("{}: {}", counted(nodes.len() as u64, "node"), mesh.list(nodes.to_vec()));
    let diagnosis = Conclusion::unknown(&UNDECIDED, mesh.subject(Place::Fabric), summary)
        .because("", &fact)
        .next(
            "Check the switches that they share, and run `weftctl diagnose PEER` on one of them.",
        );
    found.add(
        diagnosis,
        [mesh.suspect(Place::Fabric, &format!("no contact with {fact}"), nodes.len())],
    );
}

/// The failed contacts that no fault accounts for.
pub(super) fn remaining(mesh: &mut Mesh<'_>, found: &mut Findings) {
    let mut reports = Vec::from_iter(failing(mesh));
    reports.sort_by_key(|it| sorted(it.nodes));
    reports.dedup_by_key(|it| sorted(it.nodes));
    let nodes = distinct(reports.iter().flat_map(|it| it.nodes));
    let is_on_all = |node: &&usize| reports.iter().all(|it| it.nodes.contains(node));
    if reports.len() <= MAX_SEPARATE && nodes.len() == 2 * reports.len() {
        for report in &reports {
            let suspect = mesh.suspect(Place::Pair(report.nodes), &report.peer.problem, 1);
            found.add(pair(mesh, report), [suspect]);
        }
    } else if reports.iter().all(|it| it.cause() == Cause::WrongKey) {
        let (summary, count) = ("The nodes have several cluster keys.", nodes.len());
        let diagnosis =
            Conclusion::observed(Id::PeerWrongKey, mesh.subject(Place::Fabric), summary)
                .because("", format!("keys are refused among {}", mesh.list(nodes)))
                .next(SHARE_THE_KEY);
        found.add(diagnosis, [mesh.suspect(Place::Fabric, &reports[0].peer.problem, count)]);
    } else if let Some(&node) = reports[0].nodes.iter().find(is_on_all) {
        let (place, problem) = (Place::Node(node), &reports[0].peer.problem);
        let peers = mesh.list(nodes.into_iter().filter(|&it| it != node));
        let summary = "It and several of its peers cannot make contact.";
        let diagnosis = Conclusion::unknown(&UNDECIDED, mesh.blameless_subject(place), summary)
            .because("", format!("there is no contact with {peers}: {problem}"))
            .next(test(mesh, reports[0]));
        found.add(diagnosis, [mesh.suspect(place, problem, reports.len())]);
    } else {
        undecided(mesh, "Many pairs of nodes cannot make contact.", &nodes, found);
    }
    mesh.reports.iter_mut().for_each(|it| it.is_open = false);
}

fn pair(mesh: &Mesh<'_>, report: &Report<'_>) -> Diagnosis {
    let (subject, [from, to]) =
        (mesh.subject(Place::Pair(report.nodes)), report.nodes.map(|it| &mesh.nodes[it]));
    let conclusion = match (report.cause(), from.is_answered, to.is_answered) {
        // Soon the other peers of the node that reaches nobody will show that the key is its own.
        (Cause::WrongKey, near, far) if near != far && to.results.is_some() => Conclusion::unknown(
            &[Id::PeerWrongKey],
            subject,
            "One of them has the wrong cluster key.",
        ),
        (Cause::WrongKey, ..) => {
            Conclusion::observed(Id::PeerWrongKey, subject, "They have no cluster key in common.")
        }
        (Cause::Unresolved, ..) => Conclusion::observed(
            Id::AddressUnresolved,
            subject,
            "The peer's name cannot be resolved.",
        ),
        // Contact takes the listed address, which need not be on a rail.
        (Cause::Silent, true, true) if to.results.is_none() => {
            let summary = "The peer answers probes, and not at its listed address. Its management \
                           network may be down.";
            Conclusion::unknown(&[Id::LinkDown, Id::PathLoss], subject, summary)
        }
        (Cause::Silent, true, true) => {
            let summary = "They cannot make contact, and each reaches other nodes.";
            Conclusion::inferred(Id::PathLoss, subject, summary)
        }
        (Cause::Silent, false, false) => {
            let summary =
                "The peer's host does not answer. Either end, or the network, may be at fault.";
            Conclusion::inferred(Id::PeerUnreachable, subject, summary)
        }
        _ => Conclusion::unknown(&UNDECIDED[1..], subject, "They cannot make contact."),
    };
    let next =
        if report.cause() == Cause::WrongKey { SHARE_THE_KEY.into() } else { test(mesh, report) };
    conclusion.because(from.name, &report.peer.problem).next(next)
}

fn test(mesh: &Mesh<'_>, report: &Report<'_>) -> String {
    let [from, to] = report.nodes.map(|node| mesh.nodes[node].name);
    format!("Run `weftctl diagnose {}` on {from}.", word(to))
}
