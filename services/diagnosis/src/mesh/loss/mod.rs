//! Lost probes that no other rule accounts for.

mod search;

use foldhash::HashMap;
use weft_proto::v1::MeshDirection;

use self::search::Lossy;
use super::{
    Findings,
    graph::{Mesh, State, distinct},
    place::{MAX_SEPARATE, MIN_LOST, Place},
    sample::Sample,
    silence,
};
use crate::{Conclusion, Id};

/// When nothing stands out, this many lost probes are needed, so that something would have by then.
const MIN_LOST_WITHOUT_CONTRAST: f64 = 24.0;
/// Paths that should have lost this many probes, and lost a tenth of that, are not lucky.
const MIN_EXPECTED: f64 = 10.0;

pub(super) fn explain(mesh: &mut Mesh<'_>, threshold: f64, found: &mut Findings) {
    if mesh.open_paths().map(|(_, it)| it.sample.lost).sum::<f64>() < MIN_LOST {
        return;
    }
    let mut places = search::search(mesh, threshold);
    let rest = Sample::of(mesh.open_paths().map(|(_, it)| it));
    // Between two nodes there is nothing to stand out from.
    let least = if mesh.nodes.len() <= 2 { MIN_LOST } else { MIN_LOST_WITHOUT_CONTRAST };
    if rest.lost >= least && rest.rate() >= threshold {
        places.push((Place::Fabric, mesh.paths_in(Place::Fabric)));
    }
    let shared = take_shared(mesh, &mut places);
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

/// Takes out the places whose losses probably have one cause, somewhere in the fabric.
fn take_shared(mesh: &Mesh<'_>, places: &mut Vec<Lossy>) -> Vec<Lossy> {
    let is_pair = |place: &Place| matches!(place, Place::Pair(_) | Place::Link(_));
    let has_many_pairs = places.iter().filter(|it| is_pair(&it.0)).count() > MAX_SEPARATE;
    // Only a path that stays dead loses probes in a direction that no later answer tells.
    let had_outage = |(place, paths): &Lossy| {
        let lost: f64 =
            mesh.paths_at(paths).map(|it| it.counts.lost_unexplained_count as f64).sum();
        let is_over = !mesh.paths_at(paths).any(|it| it.state == State::Silent);
        lost >= MIN_LOST.max(Sample::of(mesh.paths_at(paths)).lost / 10.0)
            && (is_over || has_many_pairs)
            && !matches!(place, Place::Rails(_))
    };
    let has_many_outages = places.iter().filter(|it| had_outage(it)).count() > 1;
    let rate = |it: &Lossy| Sample::of(mesh.paths_at(&it.1)).rate();
    let behind_one_link = rate_behind_one_link(mesh, places);
    let is_shared = |it: &mut Lossy| match it.0 {
        Place::Fabric => true,
        Place::Rails(_) => false,
        _ if has_many_outages && had_outage(it) => true,
        Place::Pair(_) | Place::Link(_) => has_many_pairs,
        _ if has_many_pairs && does_well_with_some(mesh, it) => true,
        Place::Node(_) | Place::Port(_) => {
            behind_one_link.is_some_and(|shared| (shared / 3.0..shared * 3.0).contains(&rate(it)))
        }
    };
    places.extract_if(.., is_shared).collect()
}

/// Whether a node or a port has current peers with which it should have lost probes, and has not.
fn does_well_with_some(mesh: &Mesh<'_>, (place, paths): &Lossy) -> bool {
    let rate = Sample::of(mesh.paths_at(paths)).rate();
    let current = mesh.paths_at(paths).filter(|it| it.state == State::Answered);
    let peers = search::by_peer(mesh, *place, current);
    let clean = peers.values().filter(|it| it.rate() <= rate / 10.0);
    clean.clone().count() > 1 && clean.map(|it| it.probes * rate).sum::<f64>() >= MIN_EXPECTED
}

/// Lossy ports that lose nothing with each other are behind one bad link, such as their switch's
/// uplink. This gives their rate of loss.
fn rate_behind_one_link(mesh: &Mesh<'_>, places: &[Lossy]) -> Option<f64> {
    let mut rates = HashMap::<usize, f64>::default();
    for (place, paths) in places {
        let rate = Sample::of(mesh.paths_at(paths)).rate();
        match *place {
            Place::Node(node) => rates.extend(mesh.nodes[node].ports.iter().map(|&it| (it, rate))),
            Place::Port(port) => rates.extend([(port, rate)]),
            _ => {}
        }
    }
    let (mut expected, mut clean) = (0.0, Sample::default());
    // A path whose turn is over may have been probed before the loss began.
    let paths = places.iter().flat_map(|(_, paths)| mesh.paths_at(paths));
    for path in paths.filter(|it| it.state == State::Answered) {
        let [Some(a), Some(b)] = path.ports.map(|port| rates.get(&port)) else { continue };
        expected += (a + b) * path.sample.probes;
        clean += path.sample;
    }
    (expected >= MIN_EXPECTED && clean.lost <= expected / 10.0)
        .then(|| expected / clean.probes / 2.0)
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
            "It loses packets with most of its peers, which do well with others.",
            "Check its link and its adapter. `weftctl top` there shows the ports' errors.",
        ),
        Place::Port(_) => (
            "The port loses packets with most of its peers, which do well with others.",
            "Check its cable and its switch port, and run `weftctl doctor` there.",
        ),
        Place::Pair(_) | Place::Link(_) => (
            "Packets are lost between these two, and nothing shows that either is at fault.",
            "Check the switches and the links between the two.",
        ),
        Place::Rails([a, b]) if a != b => (
            "Packets are lost between these rails, whatever the nodes.",
            "Check the links that join them. If they are now apart by design, set `mesh.rail_groups`.",
        ),
        Place::Rails(_) | Place::Fabric => (
            "Packets are lost on many paths, and no one node accounts for that.",
            "Check the switches that these paths share, and look for congestion.",
        ),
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
