//! Lost probes that no other rule accounts for.

mod search;
mod shared;

use weft_proto::v1::MeshDirection;

use super::{
    Findings,
    graph::{Mesh, distinct},
    place::{MIN_LOST, Place},
    sample::Sample,
    silence,
};
use crate::{Conclusion, Id};

/// When nothing stands out, this many lost probes are needed, so that something would have by then.
const MIN_LOST_WITHOUT_CONTRAST: f64 = 24.0;

pub(super) fn explain(mesh: &mut Mesh<'_>, threshold: f64, found: &mut Findings) {
    if mesh.open_paths().map(|(_, it)| it.sample.lost).sum::<f64>() < MIN_LOST {
        return;
    }
    at_changed_addresses(mesh, threshold, found);
    let mut places = search::search(mesh, threshold);
    let rest = Sample::of(mesh.open_paths().map(|(_, it)| it));
    // Between two nodes there is nothing to stand out from.
    let least = if mesh.nodes.len() <= 2 { MIN_LOST } else { MIN_LOST_WITHOUT_CONTRAST };
    if rest.lost >= least && rest.rate() >= threshold {
        places.push((Place::Fabric, mesh.paths_in(Place::Fabric)));
    }
    let shared = shared::take(mesh, &mut places);
    for (place, paths) in places {
        report(mesh, place, &paths, &[], found);
    }
    if shared.is_empty() {
        return;
    }
    let ends = shared.iter().map(|(place, _)| mesh.nodes_in(*place));
    let nodes = distinct(ends.filter(|nodes| nodes.len() == 1).flatten());
    let paths = Vec::from_iter(shared.into_iter().flat_map(|(_, paths)| paths));
    // Stray losses elsewhere must not hide what the bulk has in common.
    let least = Sample::of(mesh.paths_at(&paths)).rate() / 2.0;
    match mesh.common_place(mesh.paths_at(&paths).filter(|it| it.sample.rate() >= least)) {
        place @ (Place::Node(_) | Place::Port(_)) => one_view(mesh, place, &paths, found),
        place => report(mesh, place, &paths, &nodes, found),
    }
}

/// Peers go on probing an address for a while after it has gone, which looks like a bad link.
fn at_changed_addresses(mesh: &mut Mesh<'_>, threshold: f64, found: &mut Findings) {
    for port in 0..mesh.ports.len() {
        let Some(time) = mesh.ports[port].state.and_then(|it| it.address_loss_time) else {
            continue;
        };
        let (place, (node, rail)) = (Place::Port(port), mesh.names(port));
        let paths = mesh.paths_in(place);
        let sample = Sample::of(mesh.paths_at(&paths));
        if sample.lost >= MIN_LOST && sample.rate() >= threshold {
            let summary =
                format!("Probes were lost on {rail} of {node}, which has also lost an address.");
            let possible = [Id::AddressChanged, Id::PathLoss];
            let diagnosis = Conclusion::unknown(&possible, mesh.blameless_subject(place), summary)
                .because_at(node, Some(time), format!("{rail} lost an address"))
                .because("", sample.describe())
                .next(
                    "Find what changes addresses there. Ask again once `mesh.window` has passed.",
                );
            found.add(diagnosis, []);
        }
        mesh.close(&paths);
    }
}

/// `nodes` narrows down the fabric, if it is not empty.
fn report(mesh: &Mesh<'_>, place: Place, paths: &[usize], nodes: &[usize], found: &mut Findings) {
    let suspect = mesh.lossy_suspect(place, paths);
    let least = Sample::of(mesh.paths_at(paths)).rate() / 2.0;
    let lossy =
        Vec::from_iter(paths.iter().copied().filter(|&it| mesh.paths[it].sample.rate() >= least));
    if silence::is_total(mesh, &lossy) {
        return found.add(silence::diagnose(mesh, place, paths, nodes), [suspect]);
    }
    let way = match suspect.direction() {
        MeshDirection::Transmit => format!(", in what {} sends", suspect.node),
        MeshDirection::Receive => format!(", in what {} receives", suspect.node),
        MeshDirection::Both => ", in both directions".into(),
        MeshDirection::Unspecified => String::new(),
    };
    let (summary, next) = match place {
        Place::Node(_) => (
            "It loses packets with most of its peers, which have no such loss with others.",
            "Check its link and its adapter. `weftctl top` there shows the ports' errors.",
        ),
        Place::Port(_) => (
            "The port loses packets with most of its peers, which have no such loss with others.",
            "Check its cable and its switch port, and run `weftctl doctor` there.",
        ),
        Place::Pair(_) | Place::Link(_) => (
            "Packets are lost between these two, and nothing shows that either is at fault.",
            "Check the switches and the links between the two.",
        ),
        Place::Rails([a, b]) if a != b => (
            "Packets are lost between these rails, regardless of the nodes.",
            "Check the links that join them. If they are now apart by design, set `mesh.rail_groups`.",
        ),
        Place::Rails(_) | Place::Fabric => (
            "Packets are lost on many paths, and no one node accounts for that.",
            "Check the switches that these paths share, and look for congestion.",
        ),
    };
    let next = match nodes {
        [] => next,
        _ => {
            "Run `weftctl diagnose` between two of the nodes named. If that is clear, check their switch's uplinks, and otherwise their own cables."
        }
    };
    let conclude =
        if mesh.nodes_in(place).len() == 1 { Conclusion::inferred } else { Conclusion::observed };
    let mut conclusion = conclude(Id::PathLoss, mesh.subject(place), summary)
        .because("", Sample::of(mesh.paths_at(paths)).describe() + &way);
    if !nodes.is_empty() {
        let fact = format!("most of them between {} and the rest", mesh.list(nodes.to_vec()));
        conclusion = conclusion.because("", fact);
    } else if mesh.nodes_in(place).len() != 2 {
        let peers = mesh.list(mesh.witnesses(place, mesh.paths_at(&lossy)));
        conclusion = conclusion.because("", format!("on paths with {peers}"));
    }
    found.add(conclusion.next(next), [suspect]);
}

/// All the loss is on one node's paths, and there are too few others to compare them with.
fn one_view(mesh: &Mesh<'_>, place: Place, paths: &[usize], found: &mut Findings) {
    let summary =
        "Probes are lost with several peers. The fault may be in this node or in the fabric.";
    let diagnosis = Conclusion::unknown(&[Id::PathLoss], mesh.blameless_subject(place), summary)
        .because("", Sample::of(mesh.paths_at(paths)).describe())
        .next("Run `weftctl --nodes LIST mesh` on all of the nodes.");
    found.add(diagnosis, [mesh.lossy_suspect(place, paths)]);
}
