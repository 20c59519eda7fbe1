//! Lost probes that no other rule accounts for.

mod search;
mod shared;

use weft_proto::v1::MeshDirection;

use super::{
    Findings,
    graph::{Mesh, distinct},
    place::{MAX_SEPARATE, MIN_LOST, Place},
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
    at_lost_links(mesh, threshold, found);
    let mut places = search::search(mesh, threshold);
    let rest = Sample::of(mesh.open_paths().map(|(_, it)| it));
    // Between two nodes there is nothing to stand out from.
    let least = if mesh.nodes.len() <= 2 { MIN_LOST } else { MIN_LOST_WITHOUT_CONTRAST };
    if rest.lost >= least && rest.rate() >= threshold {
        places.push((Place::Fabric, mesh.paths_in(Place::Fabric)));
    }
    places.retain(|(place, paths)| {
        if mesh.nodes_in(*place).is_empty()
            && let Some(ports) = few_ports(mesh, paths)
        {
            at_several_ports(mesh, *place, &ports, paths, found);
            return false;
        }
        true
    });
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

/// A port that was without its link needs no comparison. Many such ports may share a switch.
fn at_lost_links(mesh: &mut Mesh<'_>, threshold: f64, found: &mut Findings) {
    let was_down =
        |port: &usize| mesh.ports[*port].state.is_some_and(|it| it.link_loss_time.is_some());
    let ports = Vec::from_iter((0..mesh.ports.len()).filter(was_down));
    if ports.len() > MAX_SEPARATE {
        return;
    }
    for &port in &ports {
        let paths = mesh.paths_in(Place::Port(port));
        let sample = Sample::of(mesh.paths_at(&paths));
        if sample.lost >= MIN_LOST && sample.rate() >= threshold {
            let lossy = mesh.paths_at(&paths).filter(|it| it.sample.lost > 0.0);
            let place = match distinct(lossy.flat_map(|it| it.ports))[..] {
                // Both ends of a cable between two nodes lose their link, whichever is at fault.
                [a, b] if ports.contains(&a) && ports.contains(&b) => Place::Link([a, b]),
                _ => Place::Port(port),
            };
            report(mesh, place, &paths, &[], found);
            mesh.close(&paths);
        }
    }
}

/// Two or three ports that lose with all of their peers, if the other paths are clear. In a small
/// cluster they have too few peers for the search to name them.
fn few_ports(mesh: &Mesh<'_>, paths: &[usize]) -> Option<Vec<usize>> {
    let (whole, mut ports) = (Sample::of(mesh.paths_at(paths)), Vec::new());
    while ports.len() <= MAX_SEPARATE {
        let rest = mesh.paths_at(paths).filter(|it| !it.ports.iter().any(|it| ports.contains(it)));
        let sample = Sample::of(rest.clone());
        if sample.rate() <= whole.rate() / 10.0 {
            return (ports.len() > 1 && sample.probes * whole.rate() >= MIN_LOST).then_some(ports);
        }
        let mut lost = vec![0.0; mesh.ports.len()];
        rest.for_each(|path| path.ports.iter().for_each(|&it| lost[it] += path.sample.lost));
        let port = (0..lost.len()).max_by(|&a, &b| lost[a].total_cmp(&lost[b]))?;
        let own = mesh.paths_at(paths).filter(|it| it.ports.contains(&port));
        let least = Sample::of(own.clone()).rate() / 4.0;
        let peers = search::by_peer(mesh, Place::Port(port), own);
        ports.push(Some(port).filter(|_| peers.values().all(|it| it.rate() >= least))?);
    }
    None
}

fn at_several_ports(
    mesh: &Mesh<'_>,
    place: Place,
    ports: &[usize],
    paths: &[usize],
    found: &mut Findings,
) {
    let summary = "Probes are lost at a few ports. Each may have a fault, or they may share one.";
    let mut unknown = Conclusion::unknown(&[Id::PathLoss], mesh.subject(place), summary);
    for &port in ports {
        let (node, rail) = mesh.names(port);
        let sample = Sample::of(mesh.paths_at(paths).filter(|it| it.ports.contains(&port)));
        unknown = unknown.because(node, format!("on {rail}, {}", sample.describe()));
    }
    let diagnosis = unknown.next("Check those ports' cables, and then any switch that they share.");
    found.add(diagnosis, [mesh.lossy_suspect(place, paths)]);
}

/// `nodes` narrows down the fabric, if it is not empty.
fn report(mesh: &Mesh<'_>, place: Place, paths: &[usize], nodes: &[usize], found: &mut Findings) {
    let suspect = mesh.lossy_suspect(place, paths);
    let least = Sample::of(mesh.paths_at(paths)).rate() / 2.0;
    let lossy =
        Vec::from_iter(paths.iter().copied().filter(|&it| mesh.paths[it].sample.rate() >= least));
    if silence::is_total(mesh, &lossy) {
        let diagnosis = silence::with_some_peers(mesh, place, paths)
            .unwrap_or_else(|| silence::diagnose(mesh, place, paths, nodes));
        return found.add(diagnosis, [suspect]);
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
    let ports = match &place {
        Place::Port(port) => std::slice::from_ref(port),
        Place::Link(ports) => ports,
        _ => &[],
    };
    for &port in ports {
        if let Some(time) = mesh.ports[port].state.and_then(|it| it.link_loss_time) {
            let (node, rail) = mesh.names(port);
            conclusion = conclusion.because_at(node, Some(time), format!("{rail} had no link"));
        }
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
