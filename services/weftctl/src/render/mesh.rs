//! The probe mesh.

use std::collections::{BTreeMap, BTreeSet};

use weft_client::hostlist;
use weft_proto::v1::{self, MeshDirection, MeshSuspectKind};

use super::{
    layout::{Table, line, sections},
    value::{count, duration, span, to_duration},
};
use crate::blame::{lost, names_by_alias};

pub(crate) fn diagnosis(diagnosis: &v1::MeshDiagnosis) -> String {
    let nodes = &diagnosis.nodes;
    let has_probes = nodes.iter().any(|node| !node.paths.is_empty());
    let verdict = match diagnosis.suspects.as_slice() {
        [] if nodes.is_empty() => String::new(),
        [] if has_probes => line("No suspects."),
        [] => line("No probe has ended yet, so nothing can be said."),
        suspects => sections(suspects.iter().map(suspect)),
    };
    let verdict = verdict + &sections(diagnosis.diagnoses.iter().map(super::diagnosis::diagnosis));
    let silent = diagnosis.silent_daemons.iter().map(|it| (&*it.problem, &*it.address));
    let stale = nodes.iter().filter(|node| !node.list_problem.is_empty());
    let stale = stale.map(|node| (&*node.list_problem, &*node.node));
    let mut notes = folded("No results from", silent) + &folded("An old list of peers on", stale);
    let apart = nodes.iter().filter(|node| node.other_version_peer_count > 0);
    let apart = apart.map(|node| ("they speak another version of the protocol", &*node.node));
    notes += &folded("Some peers are not probed by", apart);
    if nodes.len() == 1 && diagnosis.silent_daemons.is_empty() {
        notes +=
            &line("This is one node's view. With --nodes, a bad peer is told from a bad pair.");
    }
    sections([summary(nodes), verdict, notes])
}

pub(crate) fn with_paths(mesh: &v1::MeshDiagnosis) -> String {
    let headings = [
        "NODE",
        "RAIL",
        "PEER",
        "PEER_RAIL",
        ">PROBES",
        ">LOST",
        ">OUTBOUND",
        ">RETURNING",
        ">MIN",
        ">MEAN",
        ">MAX",
    ];
    let rows = mesh.nodes.iter().flat_map(|node| {
        node.paths.iter().map(|path| {
            [
                node.node.clone(),
                path.rail.clone(),
                path.peer.clone(),
                path.peer_rail.clone(),
                path.answered_count.saturating_add(lost(path)).to_string(),
                lost(path).to_string(),
                path.lost_outbound_count.to_string(),
                path.lost_returning_count.to_string(),
                span(path.min_round_trip),
                span(path.mean_round_trip),
                span(path.max_round_trip),
            ]
        })
    });
    sections([Table::new(headings, rows).text(), diagnosis(mesh)])
}

/// A row for each rail, over all nodes.
fn summary(nodes: &[v1::GetProbeResultsResponse]) -> String {
    let mut rails = BTreeMap::<&str, (usize, Vec<&v1::ProbePath>)>::new();
    for node in nodes {
        let usable = node.rails.iter().filter(|rail| rail.problem.is_empty());
        usable.for_each(|rail| rails.entry(&rail.name).or_default().0 += 1);
        node.paths.iter().for_each(|path| rails.entry(&path.rail).or_default().1.push(path));
    }
    let rows = rails.into_iter().map(|(rail, (count, paths))| {
        let sum = |of: fn(&v1::ProbePath) -> u64| {
            paths.iter().map(|it| of(it)).fold(0, u64::saturating_add)
        };
        let (lost, answered) = (sum(lost), sum(|path| path.answered_count));
        let mut means: Vec<_> =
            paths.iter().filter_map(|it| to_duration(it.mean_round_trip?)).collect();
        means.sort_unstable();
        [
            rail.to_owned(),
            count.to_string(),
            paths.len().to_string(),
            lost.saturating_add(answered).to_string(),
            share(lost, lost.saturating_add(answered)),
            means.get(means.len() / 2).copied().map(duration).unwrap_or_default(),
            means.last().copied().map(duration).unwrap_or_default(),
            reaches(rail, nodes),
        ]
    });
    let headings =
        ["RAIL", ">NODES", ">PATHS", ">PROBES", ">LOST", ">ROUND_TRIP", ">SLOWEST_PATH", "REACHES"];
    Table::new(headings, rows).text()
}

/// The rails that have answered the rails of this name, on any node.
fn reaches(rail: &str, nodes: &[v1::GetProbeResultsResponse]) -> String {
    let names = names_by_alias(nodes);
    let namesakes = || nodes.iter().flat_map(|node| &node.rails).filter(|it| it.name == rail);
    let reached = namesakes().flat_map(|it| &it.reached_rails);
    let reached: BTreeSet<_> = reached.map(|it| names.get(&**it).copied().unwrap_or(it)).collect();
    match reached.is_empty() && namesakes().any(|it| it.no_path) {
        true => "nothing".into(),
        false => Vec::from_iter(reached).join(","),
    }
}

/// What the suspect is, in a few words.
pub(crate) fn describe(suspect: &v1::MeshSuspect) -> String {
    let v1::MeshSuspect { node, rail, peer, peer_rail, .. } = suspect;
    match suspect.kind() {
        MeshSuspectKind::Node => format!("node {node}"),
        MeshSuspectKind::Name => format!("the name {node}"),
        MeshSuspectKind::Port => format!("port {rail} of {node}"),
        MeshSuspectKind::Pair if rail.is_empty() => format!("pair {node} and {peer}"),
        MeshSuspectKind::Pair => format!("pair {node} ({rail}) and {peer} ({peer_rail})"),
        MeshSuspectKind::Rails if rail == peer_rail => format!("rail {rail}"),
        MeshSuspectKind::Rails => format!("rails {rail} and {peer_rail}"),
        MeshSuspectKind::Everywhere | MeshSuspectKind::Unspecified => "the whole mesh".into(),
    }
}

fn suspect(suspect: &v1::MeshSuspect) -> String {
    let v1::MeshSuspect { node, lost_count, probe_count, problem, .. } = suspect;
    let way = match suspect.direction() {
        MeshDirection::Transmit => format!(", in what {node} sends"),
        MeshDirection::Receive => format!(", in what {node} receives"),
        MeshDirection::Both => ", in both directions".into(),
        MeshDirection::Unspecified => String::new(),
    };
    let seen = match suspect.witness_count {
        0 | 1 => String::new(),
        witnesses => format!(" (seen with {})", count(witnesses.into(), "node")),
    };
    let evidence = match problem.as_str() {
        "" => {
            let share = share(*lost_count, *probe_count);
            format!("{lost_count} of {probe_count} probes were lost ({share}){way}")
        }
        problem if suspect.kind() == MeshSuspectKind::Name => problem.into(),
        problem => format!("it cannot be probed: {problem}"),
    };
    line(format!("Suspect: {}", describe(suspect)))
        + &line(format!("  {evidence}{seen}"))
        + &line(format!("  next: {}", next_step(suspect)))
}

fn next_step(suspect: &v1::MeshSuspect) -> &'static str {
    let is_lossy = suspect.problem.is_empty();
    match suspect.kind() {
        MeshSuspectKind::Node if is_lossy => {
            "check its link, its adapter and its load; `weftctl top` there shows the ports' errors"
        }
        MeshSuspectKind::Name => "give each of them its own host name or --name",
        MeshSuspectKind::Port if is_lossy => {
            "check its cable and its switch port, and run `weftctl doctor` there"
        }
        MeshSuspectKind::Port => {
            "run `weftctl doctor` there, to see whether its link or its set-up is at fault"
        }
        MeshSuspectKind::Pair if is_lossy => "check the switches and the links between the two",
        MeshSuspectKind::Node | MeshSuspectKind::Pair => {
            "check that weftd runs there with the same cluster key, and that its peer port is open"
        }
        MeshSuspectKind::Rails if suspect.rail != suspect.peer_rail => {
            "check the links that join them; if they are now apart by design, set mesh.rail_groups"
        }
        _ => "check the switches that these paths share, and look for congestion",
    }
}

fn share(part: u64, whole: u64) -> String {
    match 100.0 * part as f64 / whole.max(1) as f64 {
        0.0 => "0%".into(),
        percent @ ..1.0 => format!("{:.2}%", percent.max(0.01)),
        percent => format!("{percent:.1}%"),
    }
}

/// A line for each distinct problem, with the nodes that have it.
fn folded<'a>(start: &str, problems: impl Iterator<Item = (&'a str, &'a str)>) -> String {
    let mut nodes = BTreeMap::<_, Vec<_>>::new();
    problems.for_each(|(problem, node)| nodes.entry(problem).or_default().push(node));
    let note = |(problem, nodes)| line(format!("{start} {}: {problem}", hostlist::fold(nodes)));
    nodes.into_iter().map(note).collect()
}
