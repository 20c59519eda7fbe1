//! Each node's lost probes, by rail.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
};

use maud::{Markup, html};
use weft_base::page::widgets::{self, Tone, badge, empty, foreign};
use weft_client::facts;
use weft_diagnosis::mesh::{THRESHOLD, lost, share};
use weft_proto::v1::{GetProbeResultsResponse, SubjectKind};

use crate::{
    nodes::Node,
    policy::Marks,
    round::{Round, subject_of},
};

const MAX_NODES: usize = 64;
const MAX_RAILS: usize = 32;

/// The rows of the worst nodes, the worst first.
#[derive(Default)]
pub(crate) struct HeatMap {
    rows: Vec<Row>,
    listed: usize,
}

struct Row {
    node: String,
    /// Why it gave no results.
    problem: String,
    cells: BTreeMap<String, (Tone, String)>,
}

impl HeatMap {
    pub(crate) fn of(mesh: facts::Mesh, round: &Round, nodes: &[Node]) -> Self {
        let subjects = round.sightings.iter().map(|it| subject_of(&it.diagnosis));
        let blamed =
            subjects.filter(|it| matches!(it.kind(), SubjectKind::Node | SubjectKind::Port));
        let blamed = Vec::from_iter(blamed);
        let blamed = HashSet::from_iter(blamed.iter().map(|it| (&*it.node, &*it.port)));
        // A node whose weftd is at fault is not blamed, but nor are those that probe it.
        let daemons = round.sightings.iter().filter(|it| it.is_from_mesh);
        let daemons = daemons.filter_map(|it| it.diagnosis.subject.as_ref());
        let daemons = daemons.filter(|it| it.kind() == SubjectKind::Program).map(|it| &*it.node);
        let daemons = HashSet::from_iter(daemons);
        let mut rows = Vec::from_iter(mesh.nodes.iter().map(|it| row(it, &blamed, &daemons)));
        // Incidents and marks know a silent node by the name that it last gave.
        let names = HashMap::<_, _>::from_iter(nodes.iter().map(|it| (&it.address, &it.name)));
        let failed = mesh.failed.into_iter();
        rows.extend(failed.map(|it| Row {
            node: names.get(&it.address).map_or(it.address, |&name| name.clone()),
            problem: it.problem,
            cells: [].into(),
        }));
        // The length puts n2 before n10.
        rows.sort_by(|a, b| (a.node.len(), &a.node).cmp(&(b.node.len(), &b.node)));
        rows.sort_by_cached_key(|row| {
            let has = |tone| row.cells.values().any(|it| it.0 == tone);
            Reverse((has(Tone::Bad), !row.problem.is_empty(), has(Tone::Warn)))
        });
        rows.truncate(MAX_NODES);
        Self { rows, listed: round.listed }
    }

    pub(crate) fn section(&self, marks: &Marks) -> Markup {
        let rails = BTreeSet::from_iter(self.rows.iter().flat_map(|it| it.cells.keys()));
        let rails = Vec::from_iter(rails.into_iter().take(MAX_RAILS));
        let body = html! {
            div.card.table.heat { table {
                thead { tr { th { "Node" } @for rail in &rails { th.num { (foreign(rail)) } } th {} } }
                tbody { @for row in &self.rows { tr data-key=(row.node) {
                    td.text { b { (foreign(&row.node)) } }
                    @for rail in &rails {
                        @match row.cells.get(*rail) {
                            Some((tone, text)) => td class={ "num " (tone) } { (text) },
                            None => td {},
                        }
                    }
                    td.text.dim {
                        @if marks.contains_key(&row.node) { (badge(Tone::Bad, "marked")) }
                        (foreign(&row.problem))
                    }
                } } }
            } }
        };
        let mut note = "by node and rail".to_owned();
        if self.listed > MAX_NODES {
            note += &format!(", on the worst {MAX_NODES} of {} nodes", self.listed);
        }
        let body = if self.rows.is_empty() { empty("No node has been asked yet.") } else { body };
        widgets::section("probes", "Lost probes", &note, body)
    }
}

/// What a node loses with a faulty peer shows only in that peer's row.
fn row(
    results: &GetProbeResultsResponse,
    blamed: &HashSet<(&str, &str)>,
    faulty_daemons: &HashSet<&str>,
) -> Row {
    let is_blamed = |node, rail| blamed.contains(&(node, "")) || blamed.contains(&(node, rail));
    let cells = results.rails.iter().take(MAX_RAILS).map(|rail| {
        let paths = results.paths.iter().filter(|it| it.rail == rail.name);
        let paths = paths.filter(|it| !is_blamed(&it.peer, &it.peer_rail));
        let paths = paths.filter(|it| !faulty_daemons.contains(&*it.peer));
        let (missing, all) = paths.fold((0_u64, 0_u64), |(missing, all), it| {
            let probes = lost(it).saturating_add(it.answered_count);
            (missing.saturating_add(lost(it)), all.saturating_add(probes))
        });
        let (tone, text) = match all {
            _ if rail.missing => (Tone::Idle, "gone".into()),
            _ if rail.link_down => (Tone::Idle, "no link".into()),
            _ if !rail.problem.is_empty() => (Tone::Idle, "unusable".into()),
            0 => (Tone::Idle, "no probes".into()),
            _ if missing as f64 >= THRESHOLD * all as f64 => (Tone::Warn, share(missing, all)),
            _ => (Tone::Good, share(missing, all)),
        };
        let cell = match is_blamed(&results.node, &rail.name) {
            true if tone == Tone::Good => (Tone::Bad, "faulty".into()),
            true => (Tone::Bad, text),
            false => (tone, text),
        };
        (rail.name.clone(), cell)
    });
    Row { node: results.node.clone(), problem: String::new(), cells: cells.collect() }
}

#[cfg(test)]
mod tests {
    use weft_proto::v1::ProbePath;

    use super::*;

    #[test]
    fn probes_to_a_dead_daemon_do_not_count_against_their_sender() {
        let path = |peer: &str, answered_count, lost_unexplained_count| ProbePath {
            peer: peer.into(),
            answered_count,
            lost_unexplained_count,
            ..Default::default()
        };
        let (rails, paths) = (vec![Default::default()], vec![path("b", 50, 0), path("c", 0, 50)]);
        let results = GetProbeResultsResponse { rails, paths, ..Default::default() };
        let cell = |dead| row(&results, &[].into(), &[dead].into()).cells[""].1.clone();
        assert_eq!(["c", "none"].map(cell), ["0%", "50.0%"]);
    }
}
