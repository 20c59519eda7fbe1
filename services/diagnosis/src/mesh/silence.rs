//! Paths on which no probe is answered, and why.
//!
//! ARP flux needs settings that let a node's ports answer for each other, and one port that gets no
//! answers while another does, although TCP reaches its address.

use std::cmp::Reverse;

use foldhash::HashSet;
use weft_client::text::counted;
use weft_proto::v1::{Diagnosis, RouteKind};

use super::{
    Findings, apart, contact,
    graph::{Mesh, Path, State, distinct},
    locate::{self, Site},
    place::Place,
};
use crate::{Conclusion, Id};

/// Silent pairs and rails are left to the count of losses, which tells them from heavy loss.
pub(super) fn explain(mesh: &mut Mesh<'_>, found: &mut Findings) {
    let is_silent = |_: &Mesh<'_>, path: &Path<'_>| match path.state {
        State::Silent => Some(true),
        State::Answered => Some(false),
        State::Waiting | State::Ended => None,
    };
    for Site { place, paths, sides, nodes, .. } in locate::at_ports(mesh, &is_silent) {
        // A node with ports on several sides counts for the smallest of them.
        let (mut seen, mut groups) = (HashSet::default(), Vec::new());
        for side in sides.iter().rev() {
            let nodes = side.iter().map(|&port| mesh.ports[port].node);
            groups.push(distinct(nodes.filter(|&node| seen.insert(node))));
        }
        groups.retain(|nodes| !nodes.is_empty());
        groups.sort_by_key(|nodes| Reverse(nodes.len()));
        if groups.len() < 2 {
            let diagnosis = diagnose(mesh, place, &paths, &nodes);
            found.add(diagnosis, [mesh.lossy_suspect(place, &paths)]);
            continue;
        }
        let rails = distinct(sides.iter().flatten().map(|&port| mesh.names(port).1)).join(", ");
        contact::split(mesh, &groups, &format!(" on {rails}"), paths.len(), found);
    }
}

/// Whether some of these paths are silent, and none is being answered.
pub(super) fn is_total(mesh: &Mesh<'_>, paths: &[usize]) -> bool {
    let has = |state| mesh.paths_at(paths).any(|it| it.state == state);
    has(State::Silent) && !has(State::Answered)
}

/// For a node or a port that is silent with some peers while it works with another. Its link is then
/// sound, and the fault may be those peers'.
pub(super) fn with_some_peers(mesh: &Mesh<'_>, place: Place, paths: &[usize]) -> Option<Diagnosis> {
    let [node] = mesh.nodes_in(place)[..] else { return None };
    let in_state = |state| mesh.paths_at(paths).filter(move |it| it.state == state);
    let own_port = |path: &Path<'_>| path.ports[usize::from(path.nodes[1] == node)];
    let (silent, ports) = (in_state(State::Silent), in_state(State::Answered).map(own_port));
    let working = HashSet::from_iter(ports);
    if !silent.clone().all(|it| working.contains(&own_port(it))) {
        return None;
    }
    let peers = |state| mesh.list(mesh.witnesses(place, in_state(state)));
    let (possible, summary) = (
        [Id::AddressUnresolved, Id::PathLoss],
        "Every probe is lost with some peers, while the same port works with others.",
    );
    let diagnosis = Conclusion::unknown(&possible, mesh.blameless_subject(place), summary)
        .because("", format!("paths with {} are silent", peers(State::Silent)))
        .because("", format!("paths with {} are answered", peers(State::Answered)));
    let inbound = silent.clone().filter(|it| it.nodes[1] == node);
    let test = mesh.test_of(inbound.chain(silent));
    Some(diagnosis.next(format!("Run {test}, which finds a wrong ARP entry or route.")))
}

/// For a place where nothing is answered. `nodes` narrows down the fabric, if it is not empty.
pub(super) fn diagnose(
    mesh: &Mesh<'_>,
    place: Place,
    paths: &[usize],
    nodes: &[usize],
) -> Diagnosis {
    let silent = mesh.paths_at(paths).filter(|it| it.state == State::Silent);
    if let Some(diagnosis) = apart::never_joined(mesh, place, silent.clone()) {
        return diagnosis;
    }
    let count = silent.clone().count();
    // One answer shows that a node's host is up, even if some of its peers are not.
    let needed = if mesh.nodes_in(place).len() == 1 { 1 } else { count / 2 + 1 };
    let enough =
        |test: &dyn Fn(&Path<'_>) -> bool| silent.clone().filter(|it| test(it)).count() >= needed;
    let is_roce = |path: &Path<'_>| {
        let state = mesh.ports[path.ports[0]].state;
        state.is_some_and(|it| it.kind() == RouteKind::Verbs && !it.infiniband)
    };
    let hosts_answer = |path: &Path<'_>| {
        path.counts.host_answers || path.nodes.iter().all(|&node| mesh.nodes[node].is_answered)
    };
    let (subject, test) = (mesh.subject(place), mesh.test_of(silent.clone()));
    let is_unread = |&node: &usize| mesh.nodes[node].results.is_some_and(|it| it.host_unread);
    let (conclusion, next) = if mesh.nodes_in(place).iter().any(is_unread) {
        let possible = [Id::LinkDown, Id::HostArpFlux, Id::PathRoceBlocked, Id::PathLoss];
        let summary = "Every probe is lost, and a node could not read its own links in time.";
        (
            Conclusion::unknown(&possible, mesh.blameless_subject(place), summary),
            format!("Ask again, or run {test}."),
        )
    } else if enough(&|it| is_roce(it) && it.counts.host_answers_on_rail) {
        let summary = "TCP passes on this interface, and RoCE does not.";
        (
            Conclusion::inferred(Id::PathRoceBlocked, subject, summary)
                .because("", "the hosts have answered over TCP on the same interface since then"),
            format!(
                "Let UDP port 4791 through the firewalls and the switches' filters. {test} confirms it."
            ),
        )
    } else if enough(&hosts_answer) {
        let summary = match is_total(mesh, paths) {
            true => "Every probe is lost, and the hosts are up.",
            false => "Some paths lose every probe, and their hosts are up.",
        };
        (
            Conclusion::observed(Id::PathLoss, subject, summary),
            format!("Run {test}, which tells a dead link from a filter or a missing route."),
        )
    } else {
        let possible =
            [Id::PeerUnreachable, Id::PeerNotReceiving, Id::PathRoceBlocked, Id::PathLoss];
        let summary = "Every probe is lost, and it is not yet known whether the hosts answer.";
        (
            Conclusion::unknown(&possible, mesh.blameless_subject(place), summary),
            format!("Ask again in 10 s, or run {test}."),
        )
    };
    let peers = if nodes.is_empty() { mesh.witnesses(place, silent) } else { nodes.to_vec() };
    let fact = format!("{} fell silent, with {}", counted(count as u64, "path"), mesh.list(peers));
    conclusion.because("", fact).next(next)
}
