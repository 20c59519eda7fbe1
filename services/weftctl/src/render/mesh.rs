//! The probe mesh.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
};

use weft_client::hostlist;
use weft_diagnosis::mesh::{lost, share};
use weft_proto::v1;

use super::{
    layout::{Table, line, sections},
    value::{count, duration, span, to_duration},
};

/// From this many nodes with one fault, it is shown once.
const FOLD_FROM: usize = 3;

pub(crate) fn diagnosis(diagnosis: &v1::MeshDiagnosis) -> String {
    let nodes = &diagnosis.nodes;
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
    sections([summary(nodes), verdicts(&diagnosis.diagnoses), notes])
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
    let mut rails = BTreeMap::<&str, (Vec<&v1::ProbeRail>, Vec<&v1::ProbePath>)>::new();
    for node in nodes {
        node.rails.iter().for_each(|rail| rails.entry(&rail.name).or_default().0.push(rail));
        node.paths.iter().for_each(|path| rails.entry(&path.rail).or_default().1.push(path));
    }
    let usable = |rails: &[&v1::ProbeRail]| rails.iter().filter(|it| it.problem.is_empty()).count();
    rails.retain(|_, (namesakes, paths)| usable(namesakes) > 0 || !paths.is_empty());
    let rows = rails.into_iter().map(|(rail, (namesakes, paths))| {
        let sum = |of: fn(&v1::ProbePath) -> u64| {
            paths.iter().map(|it| of(it)).fold(0, u64::saturating_add)
        };
        let (lost, answered) = (sum(lost), sum(|path| path.answered_count));
        let mut means: Vec<_> =
            paths.iter().filter_map(|it| to_duration(it.mean_round_trip?)).collect();
        means.sort_unstable();
        [
            rail.to_owned(),
            usable(&namesakes).to_string(),
            paths.len().to_string(),
            lost.saturating_add(answered).to_string(),
            share(lost, lost.saturating_add(answered)),
            means.get(means.len() / 2).copied().map(duration).unwrap_or_default(),
            means.last().copied().map(duration).unwrap_or_default(),
            reaches(&namesakes),
        ]
    });
    let headings =
        ["RAIL", ">NODES", ">PATHS", ">PROBES", ">LOST", ">ROUND_TRIP", ">SLOWEST_PATH", "REACHES"];
    Table::new(headings, rows).text()
}

/// The rails that have answered the rails of this name, on any node.
fn reaches(namesakes: &[&v1::ProbeRail]) -> String {
    let reached: BTreeSet<_> = namesakes.iter().flat_map(|it| &it.reached_rails).collect();
    match reached.is_empty() && namesakes.iter().any(|it| it.no_path) {
        true => "nothing".into(),
        false => Vec::from_iter(reached.into_iter().map(String::as_str)).join(","),
    }
}

/// Those that say the same of many nodes are shown once, with the evidence about the first node.
fn verdicts(diagnoses: &[v1::Diagnosis]) -> String {
    let (mut places, mut groups) = (BTreeMap::new(), Vec::<Vec<_>>::new());
    for (index, diagnosis) in diagnoses.iter().enumerate() {
        let subject =
            diagnosis.subject.as_ref().filter(|it| !it.node.is_empty() && it.peer.is_empty());
        let key =
            subject.map(|it| (&diagnosis.id, it.kind, &it.port, &diagnosis.summary)).ok_or(index);
        let place = *places.entry(key).or_insert_with(|| {
            groups.push(Vec::new());
            groups.len() - 1
        });
        groups[place].push(diagnosis);
    }
    let show = |group: &Vec<&v1::Diagnosis>| {
        if group.len() < FOLD_FROM {
            return sections(group.iter().copied().map(super::diagnosis::diagnosis));
        }
        let nodes = hostlist::fold(group.iter().filter_map(|it| Some(&*it.subject.as_ref()?.node)));
        let mut all = group[0].clone();
        let nodes = format!("{nodes} ({})", count(group.len() as u64, "node"));
        let first = mem::replace(&mut all.subject.get_or_insert_default().node, nodes);
        all.summary += &format!(" That holds for each of them. For {first}:");
        super::diagnosis::diagnosis(&all)
    };
    sections(groups.iter().map(show))
}

/// A line for each distinct problem, with the nodes that have it.
fn folded<'a>(start: &str, problems: impl Iterator<Item = (&'a str, &'a str)>) -> String {
    let mut nodes = BTreeMap::<_, Vec<_>>::new();
    problems.for_each(|(problem, node)| nodes.entry(problem).or_default().push(node));
    let note = |(problem, nodes)| line(format!("{start} {}: {problem}", hostlist::fold(nodes)));
    nodes.into_iter().map(note).collect()
}

#[cfg(test)]
mod tests {
    use weft_diagnosis::{Conclusion, Id, subject};

    use super::*;

    #[test]
    fn one_fault_on_many_nodes_is_shown_once() {
        let of = |id, node: u8| {
            let conclusion = Conclusion::observed(id, subject::node(&format!("n{node}")), "Gone.");
            conclusion.because("", format!("fact {node}")).next("")
        };
        let dead = (7..=64).map(|node| of(Id::PeerUnreachable, node));
        assert_eq!(
            verdicts(&Vec::from_iter(dead.chain([of(Id::PathLoss, 1)]))),
            "peer.unreachable: n[7-64] (58 nodes)\n  Gone. That holds for each of them. For n7:\n  - fact 7\n\n\
             path.loss: n1\n  Gone.\n  - fact 1\n"
        );
    }
}
