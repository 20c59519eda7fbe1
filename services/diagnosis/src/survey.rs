//! A survey of a rack: who is measured with whom, and what the figures say.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use weft_client::text::{bit_rate, brief};
use weft_proto::v1::Diagnosis;

use crate::{Conclusion, Id, subject};

/// A port is slow below this share of its rail's usual rate. A link at half width or speed is.
const LIKE: f64 = 2.0 / 3.0;

/// The disjoint pairs of one round of a round robin. There are none once all have met.
pub fn pairs(ends: &[usize], round: usize) -> Vec<(usize, usize)> {
    let last = ends.len().next_multiple_of(2).saturating_sub(1);
    if round >= last {
        return Vec::new();
    }
    let turning = (1..=last / 2).map(|step| ((round + step) % last, (round + last - step) % last));
    let all = turning.chain([(round, last)]);
    all.filter_map(|(a, b)| Some((*ends.get(a)?, *ends.get(b)?))).collect()
}

/// A port's best figures with any peer, since a slow peer spoils the others. Rates are in bits a second.
#[derive(Default)]
pub struct Port {
    pub node: String,
    pub rail: String,
    pub sends: f64,
    pub receives: f64,
    pub round_trip: Option<Duration>,
    peers: BTreeSet<usize>,
    /// The peers with which a measurement failed, and why.
    failures: BTreeMap<usize, String>,
}

impl Port {
    pub fn new(node: &str, rail: &str) -> Self {
        Self { node: node.into(), rail: rail.into(), ..Self::default() }
    }
}

/// Adds one measurement between two of `ports`: its rate and its round trip, or why it failed.
pub fn record(ports: &mut [Port], from: usize, to: usize, result: Result<(f64, Duration), String>) {
    for (own, peer) in [(from, to), (to, from)] {
        let port = &mut ports[own];
        port.peers.insert(peer);
        match &result {
            Ok((rate, round_trip)) => {
                let best = if own == from { &mut port.sends } else { &mut port.receives };
                *best = best.max(*rate);
                port.round_trip = port.round_trip.into_iter().chain([*round_trip]).min();
            }
            Err(problem) => drop(port.failures.insert(peer, problem.clone())),
        }
    }
}

#[derive(Clone, Copy, Default)]
pub struct Limits {
    pub bandwidth: Option<f64>,
    pub latency: Option<Duration>,
}

pub struct Report {
    pub ports: Vec<Port>,
    /// One for each fault.
    pub diagnoses: Vec<Diagnosis>,
}

impl Report {
    pub fn new(nodes: &[String], ports: Vec<Port>, limits: Limits) -> Self {
        let mut diagnoses = Vec::new();
        for rail in BTreeSet::from_iter(ports.iter().map(|it| &it.rail)) {
            let on_rail = Vec::from_iter(ports.iter().filter(|it| it.rail == *rail));
            let present = BTreeSet::from_iter(on_rail.iter().map(|it| &it.node));
            if 2 * present.len() >= nodes.len() {
                diagnoses.extend(
                    nodes.iter().filter(|it| !present.contains(it)).map(|it| missing(it, rail)),
                );
            }
            let mut rates = Vec::from_iter(on_rail.iter().map(|it| it.sends.min(it.receives)));
            rates.sort_by(f64::total_cmp);
            // The upper quartile, since most ports of a new rack can have one fault.
            let symptoms = |port: &Port| symptoms(port, rates[3 * rates.len() / 4], limits);
            // A port that no other node has was not measured.
            for port in on_rail.iter().filter(|it| !it.peers.is_empty() && !symptoms(it).is_empty())
            {
                let has_good_peer = port.peers.iter().any(|&it| symptoms(&ports[it]).is_empty());
                let peer = port.peers.first().map_or(*port, |&it| &ports[it]);
                diagnoses.push(diagnose(port, peer, symptoms(port), has_good_peer));
            }
            for port in on_rail.iter().filter(|it| symptoms(it).is_empty()) {
                let failures = port.failures.iter().map(|(&peer, problem)| (&ports[peer], problem));
                let unexplained =
                    failures.filter(|it| port.node < it.0.node && symptoms(it.0).is_empty());
                diagnoses
                    .extend(unexplained.map(|(peer, problem)| failed_pair(port, peer, problem)));
            }
        }
        if diagnoses.is_empty() && ports.iter().all(|it| it.peers.is_empty()) {
            let summary = "No two nodes have a rail of the same name with an IP address.";
            let unknown =
                Conclusion::unknown(&[Id::AddressUnresolved], subject::fabric(Vec::new()), summary);
            diagnoses.push(unknown.next("Run `weftctl --nodes LIST doctor`."));
        }
        Self { ports, diagnoses }
    }
}

fn symptoms(port: &Port, usual: f64, limits: Limits) -> Vec<String> {
    let mut found = Vec::new();
    for (verb, rate) in [("sends", port.sends), ("receives", port.receives)] {
        let own = format!("it {verb} at most {}", bit_rate(rate));
        if rate == 0.0 {
            found.push(format!("it {verb} nothing"));
        } else if rate < LIKE * usual {
            found
                .push(format!("{own}, and the better ports of its rail reach {}", bit_rate(usual)));
        } else if let Some(least) = limits.bandwidth.filter(|least| rate < *least) {
            found.push(format!("{own}, which is below {}", bit_rate(least)));
        }
    }
    if let Some((own, most)) = port.round_trip.zip(limits.latency).filter(|(own, most)| own > most)
    {
        found.push(format!(
            "its best round trip takes {}, which is above {}",
            brief(own),
            brief(most)
        ));
    }
    found
}

/// A fault that need not be the port's own has the path to `peer` as its subject.
fn diagnose(port: &Port, peer: &Port, facts: Vec<String>, has_good_peer: bool) -> Diagnosis {
    let Port { node, rail, .. } = port;
    let (own, shared) =
        (subject::port(node, rail), subject::path((node, rail), (&peer.node, rail)));
    let conclusion = if port.sends.min(port.receives) == 0.0 {
        let possible = [Id::LinkDown, Id::PathRoceBlocked, Id::PathMtu, Id::PathLoss];
        Conclusion::unknown(&possible, shared, "It could not be measured with any peer.")
    } else if has_good_peer {
        Conclusion::inferred(
            Id::PathSlow,
            own,
            "The port is slow with each of its peers, which do well with others.",
        )
    } else {
        Conclusion::observed(Id::PathSlow, shared, "The port is slow, and so are all of its peers.")
    };
    let facts = facts.into_iter().chain(port.failures.values().next().cloned());
    facts
        .fold(conclusion, |it, fact| it.because(node, fact))
        .next("Run `weftctl doctor` there, and check its cable and its switch port.")
}

fn failed_pair(port: &Port, peer: &Port, problem: &str) -> Diagnosis {
    let path = subject::path((&port.node, &port.rail), (&peer.node, &peer.rail));
    let summary = "A measurement between them failed, and each does well with others.";
    Conclusion::unknown(&[Id::PathLoss, Id::PathMtu, Id::PathRoceBlocked], path, summary)
        .because("", problem)
        .next("Run `weftctl diagnose PEER` on one of them.")
}

fn missing(node: &str, rail: &str) -> Diagnosis {
    let possible = [Id::LinkDown, Id::DeviceMissing, Id::AddressUnresolved];
    let summary =
        format!("Other nodes have {rail} with a link and an IP address, and this one does not.");
    Conclusion::unknown(&possible, subject::program(node, ""), summary)
        .next("Run `weftctl doctor` there.")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_round_has_disjoint_pairs_and_each_end_meets_every_other_once() {
        for count in 0..20_usize {
            let (ends, mut met) = (Vec::from_iter(0..count), BTreeSet::new());
            for round in (0..count + 1).map(|it| pairs(&ends, it)) {
                let busy = BTreeSet::from_iter(round.iter().flat_map(|it| [it.0, it.1]));
                assert_eq!(busy.len(), 2 * round.len());
                assert!(round.iter().all(|&(a, b)| met.insert((a.min(b), a.max(b)))));
            }
            assert_eq!(met.len(), count * count.saturating_sub(1) / 2);
        }
    }

    /// Each node's port has this speed in Gb/s, or is missing. Gives each diagnosis's id and port, and `to` for a path.
    fn named(speeds: &[Option<f64>], limits: Limits) -> Vec<String> {
        let nodes = Vec::from_iter((0..speeds.len()).map(|it| format!("n{it}")));
        let present = nodes
            .iter()
            .zip(speeds)
            .filter_map(|(node, speed)| Some((Port::new(node, "p"), (*speed)?)));
        let (mut ports, speeds): (Vec<_>, Vec<_>) = present.unzip();
        for (a, b) in (0..3).flat_map(|round| pairs(&Vec::from_iter(0..speeds.len()), round)) {
            let result = Some((speeds[a].min(speeds[b]) * 1e9, Duration::from_micros(4)));
            let result = result.filter(|it| it.0 > 0.0).ok_or("it timed out".to_owned());
            record(&mut ports, a, b, result.clone());
            record(&mut ports, b, a, result);
        }
        let describe = |it: &Diagnosis| {
            let subject = it.subject.as_ref().unwrap();
            let to = if subject.peer.is_empty() { "" } else { "to" };
            format!("{} {} {} {to}", it.id, subject.node, subject.port).trim().to_owned()
        };
        Report::new(&nodes, ports, limits).diagnoses.iter().map(describe).collect()
    }

    #[test]
    fn only_the_port_that_is_slow_dead_or_missing_is_named() {
        for (speed, expected) in [
            (Some(90.0), None),
            (Some(50.0), Some("path.slow n# p")),
            (Some(0.0), Some("unknown n# p to")),
            (None, Some("unknown n#")),
        ] {
            for (count, bad) in (3..10).flat_map(|count| (0..count).map(move |bad| (count, bad))) {
                let speeds = Vec::from_iter(
                    (0..count).map(|it| if it == bad { speed } else { Some(100.0) }),
                );
                let expected = Vec::from_iter(expected.map(|it| it.replace('#', &bad.to_string())));
                assert_eq!(named(&speeds, Limits::default()), expected, "{speeds:?}");
            }
        }
    }

    #[test]
    fn a_rack_in_which_most_ports_are_slow_does_not_pass() {
        let speeds = [50.0, 50.0, 50.0, 50.0, 200.0, 200.0, 200.0].map(Some);
        let found = named(&speeds, Limits::default());
        let is_named = |node| found.iter().any(|it| it.starts_with(&format!("path.slow n{node} ")));
        assert!((0..4).all(is_named), "{found:?}");
        assert!((4..7).all(|node| !found.contains(&format!("path.slow n{node} p"))), "{found:?}");
    }

    #[test]
    fn a_pair_that_fails_is_named_though_both_ports_do_well_with_others() {
        let nodes = ["a", "b", "c"].map(String::from);
        let mut ports = Vec::from_iter(nodes.iter().map(|it| Port::new(it, "p")));
        for (from, to) in [(0, 2), (2, 0), (1, 2), (2, 1)] {
            record(&mut ports, from, to, Ok((1e9, Duration::ZERO)));
        }
        record(&mut ports, 1, 0, Err("it timed out".into()));
        let found = Report::new(&nodes, ports, Limits::default()).diagnoses;
        let subjects = Vec::from_iter(found.into_iter().map(|it| it.subject));
        assert_eq!(subjects, [Some(subject::path(("a", "p"), ("b", "p")))]);
    }

    #[test]
    fn a_limit_that_both_ends_miss_blames_neither_and_no_rail_is_no_pass() {
        let both = ["path.slow n0 p to", "path.slow n1 p to"];
        let (bandwidth, latency) = (Some(90e9), Some(Duration::from_micros(3)));
        assert_eq!(named(&[Some(100.0), Some(50.0)], Limits { bandwidth, latency: None }), both);
        assert_eq!(named(&[Some(100.0); 2], Limits { bandwidth, latency }), both);
        assert_eq!(named(&[None; 2], Limits::default()), ["unknown"]);
    }
}
