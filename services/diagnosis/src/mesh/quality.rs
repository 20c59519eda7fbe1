//! Paths that answer small probes, and still hurt a job: they drop large packets, or they are slow.
//!
//! A black hole needs most paths to agree on the size that passes, and not to be slow as behind a
//! full queue. A slow path must be 20 ms slower, since a busy host can add less. Neither host may
//! have been stalled for 2 s in a minute, and a pair needs 40 slow probes.

use std::time::Duration;

use weft_client::{
    text::{brief, counted},
    time::own_duration,
};
use weft_proto::v1::RouteKind;

use super::{
    Findings,
    graph::{Mesh, Path, Port, State, distinct},
    locate::{self, Site},
    place::Place,
};
use crate::{Conclusion, Id};

/// A busy host can add less than this to every round trip.
const MIN_DELAY: Duration = Duration::from_millis(20);
/// A slow path takes at least this many times as long as its like.
const MIN_SLOWDOWN: u32 = 4;
/// By the time that this many probes were slow, every other path through the same fault shows it.
const MIN_SLOW_PROBES: f64 = 15.0;
/// A queue that is filling delays some of a port's paths before the others, so a pair needs more.
const MIN_SLOW_PROBES_OF_PAIR: f64 = 40.0;
/// A host that was stalled for this many seconds may have delayed all of its recent probes.
const STALLED: f64 = 2.0;

pub(super) fn dropped_large_packets(mesh: &mut Mesh<'_>, found: &mut Findings) {
    let drops = |_: &Mesh<'_>, path: &Path<'_>| {
        let (passing, lost) = (path.counts.passing_size, path.counts.full_size_lost_count);
        match path.state {
            State::Answered if lost == 0 && path.counts.full_size_answered_count > 0 => Some(false),
            // Where many small probes are lost, a run of large ones may be lost by chance.
            State::Answered if passing > 0 => (path.sample.rate() < 0.1).then_some(true),
            _ => None,
        }
    };
    for site in locate::anywhere(mesh, &drops) {
        let paths = mesh.paths_at(&site.paths).map(|it| it.counts);
        // A search that lost a probe by chance ends too low.
        let passing = median(paths.clone().map(|it| it.passing_size));
        let full = median(paths.clone().map(|it| it.full_size));
        let lost = paths.clone().map(|it| it.full_size_lost_count).fold(0, u64::saturating_add);
        let fact = format!("{lost} full-size probes were lost, while small ones were answered");
        // An MTU is the same limit on every path. A queue that is nearly full has another each time.
        if 2 * paths.filter(|it| it.passing_size == passing).count() <= site.paths.len() {
            let summary = "Large packets are lost, and no one size is the limit.";
            let (possible, subject) =
                ([Id::PathLoss, Id::PathMtu], mesh.blameless_subject(site.place));
            let next = format!(
                "Look for congestion or bit errors. {} tests each size.",
                mesh.test_of(mesh.paths_at(&site.paths))
            );
            found.add(
                Conclusion::unknown(&possible, subject, summary).because("", fact).next(next),
                [],
            );
            continue;
        }
        let problem =
            format!("datagrams of {passing} bytes pass, and those of {full} bytes do not");
        let summary = format!("Large packets are dropped: {problem}.");
        let conclusion = conclude(mesh, &site, Id::PathMtu, &summary).because("", fact);
        let next = "Raise the MTU of the switch ports on the way, or lower that of the hosts.";
        add(mesh, &site, conclusion, (&problem, next), found);
    }
}

/// InfiniBand's path records reconcile the two ends, and the `udp` rail has no interface of its own.
pub(super) fn unequal_mtus(mesh: &mut Mesh<'_>, found: &mut Findings) {
    let mtu = |mesh: &Mesh<'_>, port: usize| {
        let state = mesh.ports[port].state?;
        (state.mtu > 0 && !state.infiniband && state.name != "udp").then_some(state.mtu)
    };
    let mtus = Vec::from_iter((0..mesh.ports.len()).map(|port| mtu(mesh, port)));
    let differ = |_: &Mesh<'_>, path: &Path<'_>| {
        let [a, b] = path.ports.map(|port| mtus[port]);
        (path.sample.probes > path.sample.lost).then_some(a? != b?)
    };
    for site in locate::anywhere(mesh, &differ) {
        let ports = distinct(mesh.paths_at(&site.paths).flat_map(|it| it.ports));
        let mut ports = Vec::from_iter(ports.into_iter().filter_map(|it| Some((mtus[it]?, it))));
        ports.sort_unstable();
        let summary = "The MTUs at the two ends differ. A program that does not agree on the smaller \
                       one loses its large packets.";
        let mut conclusion = conclude(mesh, &site, Id::PathMtu, summary);
        for same in ports.chunk_by(|a, b| a.0 == b.0).take(4) {
            let nodes = mesh.list(same.iter().map(|&(_, port)| mesh.ports[port].node));
            let fact = format!("the longest datagram is {} bytes on {nodes}", same[0].0);
            conclusion = conclusion.because("", fact);
        }
        let next = "Give the interfaces the same MTU, with `ip link set INTERFACE mtu BYTES`.";
        add(mesh, &site, conclusion, ("the MTUs at the two ends differ", next), found);
    }
}

pub(super) fn slow_paths(mesh: &mut Mesh<'_>, found: &mut Findings) {
    let is_stalled = Vec::from_iter(mesh.nodes.iter().map(|it| it.has_stalled(STALLED)));
    let is_verbs = |port: &Port<'_>| port.state.is_some_and(|it| it.kind() == RouteKind::Verbs);
    let kinds = Vec::from_iter(mesh.ports.iter().map(|port| usize::from(is_verbs(port))));
    let recent = |path: &Path<'_>| {
        let is_known =
            path.state == State::Answered && !path.nodes.iter().any(|&it| is_stalled[it]);
        is_known.then(|| Duration::try_from(path.counts.recent_round_trip?).ok())?
    };
    // The lower quartile of each kind of rail, since one slow node of three slows most paths.
    let mut times = [Vec::new(), Vec::new()];
    mesh.paths.iter().for_each(|it| times[kinds[it.ports[0]]].extend(recent(it)));
    let usual = times.map(|mut times| match times.len() {
        0 => Duration::ZERO,
        count => *times.select_nth_unstable(count / 4).1,
    });
    let slow_probes = |path: &Path<'_>| {
        let usual = usual[kinds[path.ports[0]]];
        let delay = recent(path)?.saturating_sub(usual);
        let mean_delay = own_duration(path.counts.mean_round_trip).saturating_sub(usual);
        Some(mean_delay.div_duration_f64(delay).min(1.0) * path.counts.answered_count as f64)
    };
    let is_slow = |mesh: &Mesh<'_>, path: &Path<'_>| {
        let usual = usual[kinds[path.ports[0]]];
        let least = MIN_DELAY.max(usual.saturating_mul(MIN_SLOWDOWN - 1));
        let delay = recent(path)?.saturating_sub(usual);
        if delay < least {
            return (delay < least / 2).then_some(false);
        }
        // The peer's own probes cross the same links. If they are quick, a host is what is slow.
        let [from, to] = path.ports;
        let back =
            mesh.paths_at(&mesh.nodes[path.nodes[0]].paths).find(|it| it.ports == [to, from]);
        let is_quick_back = back.and_then(recent).is_some_and(|it| it < usual + least / 2);
        (!is_quick_back && slow_probes(path)? >= MIN_SLOW_PROBES).then_some(true)
    };
    for mut site in locate::anywhere(mesh, &is_slow) {
        if !matches!(site.place, Place::Node(_) | Place::Port(_) | Place::Rails(_) | Place::Fabric)
        {
            let mut paths = mesh.paths_at(&site.paths);
            site.is_settled &= paths.any(|it| slow_probes(it) >= Some(MIN_SLOW_PROBES_OF_PAIR));
        }
        let mut paths = mesh.paths_at(&site.paths);
        let Some(first) = paths.clone().next() else { continue };
        let (slow, usual) =
            (median(paths.clone().filter_map(recent)), usual[kinds[first.ports[0]]]);
        let problem = format!(
            "a round trip takes {}, compared with {} on similar paths",
            brief(slow),
            brief(usual)
        );
        let test = mesh.test_of(paths.clone());
        if !paths.any(|it| it.nodes.iter().all(|&node| mesh.nodes[node].results.is_some())) {
            let summary = "Round trips are slow, and the peer may only be short of CPU.";
            let unknown =
                Conclusion::unknown(&[Id::PathSlow], mesh.blameless_subject(site.place), summary);
            found.add(unknown.because("", problem).next("Ask the peer too, with `--nodes`."), []);
            continue;
        }
        let summary = "Every packet is delayed, and the hosts are not short of CPU.";
        let conclusion = conclude(mesh, &site, Id::PathSlow, summary).because("", &problem);
        let next = format!(
            "Look for congestion, pause frames or a detour on the way. {test} measures it."
        );
        add(mesh, &site, conclusion, (&problem, &next), found);
    }
}

pub(super) fn conclude(mesh: &Mesh<'_>, site: &Site, id: Id, summary: &str) -> Conclusion {
    let subject = mesh.subject(site.place);
    match id {
        _ if !site.is_settled => {
            Conclusion::unknown(&[id], subject, format!("{summary} It is not yet clear where."))
        }
        Id::PathSlow => Conclusion::inferred(id, subject, summary),
        _ => Conclusion::observed(id, subject, summary),
    }
}

/// Completes a conclusion with who has the symptom.
pub(super) fn add(
    mesh: &Mesh<'_>,
    site: &Site,
    mut conclusion: Conclusion,
    (problem, next): (&str, &str),
    found: &mut Findings,
) {
    let witnesses = mesh.witnesses(site.place, mesh.paths_at(&site.paths));
    let paths = counted(site.paths.len() as u64, "path");
    let smaller_sides = site.sides.iter().skip(1).flatten().map(|&port| mesh.ports[port].node);
    let apart = distinct(smaller_sides.chain(site.nodes.iter().copied()));
    if !apart.is_empty() {
        let fact = format!("the fault is on {paths}, between {} and the rest", mesh.list(apart));
        conclusion = conclusion.because("", fact);
    } else if !matches!(site.place, Place::Pair(_) | Place::Link(_)) {
        let fact = format!("the fault is on {paths}, with {}", mesh.list(witnesses.clone()));
        conclusion = conclusion.because("", fact);
    }
    found.add(conclusion.next(next), [mesh.suspect(site.place, problem, witnesses.len())]);
}

fn median<T: Ord + Copy + Default>(values: impl Iterator<Item = T>) -> T {
    let mut values = Vec::from_iter(values);
    values.sort_unstable();
    values.get(values.len() / 2).copied().unwrap_or_default()
}
