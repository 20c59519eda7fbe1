//! Tells the places that have faults of their own from those that share one, such as their switch's
//! uplink.
//!
//! More than three nodes share a fault if they lose at like rates, and not twice as much with each
//! other.

use foldhash::HashMap;

use super::search::{self, Lossy};
use crate::mesh::{
    graph::{Mesh, Path, State, distinct},
    place::{MAX_SEPARATE, MIN_LOST, Place},
    sample::Sample,
};

/// Paths that should have lost this many probes, and lost a tenth of that, are not lucky.
const MIN_EXPECTED: f64 = 10.0;
/// Rates of loss that differ by less than this factor may have one cause.
const ALIKE: f64 = 3.0;

/// Takes out the places whose losses probably have one cause, somewhere in the fabric.
pub(super) fn take(mesh: &Mesh<'_>, places: &mut Vec<Lossy>) -> Vec<Lossy> {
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
    let shared_rate = rate_behind_one_link(mesh, places);
    let is_shared = |it: &mut Lossy| match it.0 {
        Place::Fabric => true,
        Place::Rails(_) => false,
        _ if has_many_outages && had_outage(it) => true,
        Place::Pair(_) | Place::Link(_) => has_many_pairs,
        _ if has_many_pairs && does_well_with_some(mesh, it) => true,
        Place::Node(_) | Place::Port(_) => shared_rate
            .is_some_and(|shared| is_alike(Sample::of(mesh.paths_at(&it.1)).rate(), shared)),
    };
    let mut shared = Vec::from_iter(places.extract_if(.., is_shared));
    // Among the many that a wide fault touches, some lose with every peer by chance.
    let rails = places.iter().filter(|it| matches!(it.0, Place::Rails(_)));
    let wide = Vec::from_iter(shared.iter().chain(rails).flat_map(|it| &it.1).copied());
    let lossy = mesh.paths_at(&wide).filter(|it| it.sample.lost > 0.0);
    let (touched, rate) = (mesh.rails_under(lossy.clone()), Sample::of(lossy).rate());
    shared.extend(places.extract_if(.., |(place, paths)| {
        mesh.is_end_on(*place, &touched) && Sample::of(mesh.paths_at(paths)).rate() < ALIKE * rate
    }));
    shared
}

fn is_alike(rate: f64, other: f64) -> bool {
    (other / ALIKE..other * ALIKE).contains(&rate)
}

/// Whether a node or a port has current peers with which it should have lost probes, and has not.
fn does_well_with_some(mesh: &Mesh<'_>, (place, paths): &Lossy) -> bool {
    let rate = Sample::of(mesh.paths_at(paths)).rate();
    let current = mesh.paths_at(paths).filter(|it| it.state == State::Answered);
    let peers = search::by_peer(mesh, *place, current);
    let clean = peers.values().filter(|it| it.rate() <= rate / 10.0);
    clean.clone().count() > 1 && clean.map(|it| it.probes * rate).sum::<f64>() >= MIN_EXPECTED
}

/// The rate of loss of the ports that may be behind one bad link.
///
/// Such ports lose nothing with each other, and ports with faults of their own lose twice as much
/// there. In a large fleet they seldom probe each other. Then their number decides.
fn rate_behind_one_link(mesh: &Mesh<'_>, places: &[Lossy]) -> Option<f64> {
    let mut samples = HashMap::<usize, Sample>::default();
    for (place, paths) in places {
        let sample = Sample::of(mesh.paths_at(paths));
        match *place {
            Place::Node(node) => {
                samples.extend(mesh.nodes[node].ports.iter().map(|&it| (it, sample)));
            }
            Place::Port(port) => samples.extend([(port, sample)]),
            _ => {}
        }
    }
    let mut rates = Vec::from_iter(samples.values().map(|it| it.rate()));
    rates.sort_unstable_by(f64::total_cmp);
    let rate = *rates.get(rates.len() / 2)?;
    samples.extend(nearly_found(mesh, rate));
    samples.retain(|_, it| is_alike(it.rate(), rate));

    // A path whose turn is over may have been probed before the loss began.
    let current = || mesh.paths.iter().filter(|it| it.state == State::Answered);
    let members = |path: &Path<'_>| path.ports.iter().filter(|it| samples.contains_key(it)).count();
    let [outward, mutual] =
        [1, 2].map(|ends| Sample::of(current().filter(|it| members(it) == ends)));
    let expected = 2.0 * outward.rate() * mutual.probes;
    let is_many = distinct(samples.keys().map(|&it| mesh.ports[it].node)).len() > MAX_SEPARATE;
    let is_shared = match expected >= MIN_EXPECTED {
        // Two such links leave half of that loss between their ports.
        true => mutual.lost <= expected * if is_many { 0.7 } else { 0.1 },
        false => is_many,
    };
    is_shared.then_some(rate)
}

/// The ports that lose about as much as `rate`, and do not stand out enough to be named yet. The
/// ports behind one link reach that point one by one.
fn nearly_found(mesh: &Mesh<'_>, rate: f64) -> Vec<(usize, Sample)> {
    let (mut whole, mut by_port) = (Sample::default(), vec![Sample::default(); mesh.ports.len()]);
    for (_, path) in mesh.open_paths() {
        whole += path.sample;
        path.ports.iter().for_each(|&port| by_port[port] += path.sample);
    }
    let by_chance = (by_port.len() as f64).ln();
    let stands_out = |own: Sample| {
        own.lost >= MIN_LOST / 4.0
            && is_alike(own.rate(), rate)
            && own.contrast(whole - own) >= by_chance
    };
    let mut found = Vec::new();
    for node in &mesh.nodes {
        let own = node.ports.iter().fold(Sample::default(), |sum, &it| sum + by_port[it]);
        for &port in &node.ports {
            found.extend(
                [by_port[port], own].into_iter().find(|&it| stands_out(it)).map(|it| (port, it)),
            );
        }
    }
    found
}
