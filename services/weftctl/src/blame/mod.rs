//! From many nodes' probe results to the fewest things that explain their losses.
//!
//! A rail that is reported down, and a node that cannot be contacted, are suspects at once. What is
//! left is a count of lost probes for each path, and `losses` looks for what the lossy paths have
//! in common.

mod contact;
mod losses;
mod names;
mod scope;

use std::collections::{BTreeMap, BTreeSet};

use weft_proto::v1::{self, MeshSuspectKind};

use self::scope::{End, Path};

type Results = v1::GetProbeResultsResponse;

/// A share of lost probes below `threshold` makes no suspect. `asked` has each node's name, and the
/// address at which it was asked.
pub(crate) fn suspects(
    nodes: &[Results],
    asked: &[(&str, &str)],
    threshold: f64,
) -> Vec<v1::MeshSuspect> {
    let mut suspects = names::shared_names(nodes, asked);
    let unreachable = contact::unreachable_nodes(nodes, &suspects);
    suspects.extend(contact::unusable_rails(nodes).into_iter().chain(unreachable));
    let is_whole = |suspect: &&v1::MeshSuspect| {
        matches!(
            suspect.kind(),
            MeshSuspectKind::Node | MeshSuspectKind::Port | MeshSuspectKind::Name
        )
    };
    let known: BTreeSet<_> =
        suspects.iter().filter(is_whole).map(|it| (&*it.node, &*it.rail)).collect();
    let pairs: BTreeSet<_> = suspects.iter().map(|it| (&*it.node, &*it.peer)).collect();
    let is_explained = |path: &Path<'_>| {
        [(path.from, path.to), (path.to, path.from)].into_iter().any(|(end, other)| {
            known.contains(&(end.node, ""))
                || known.contains(&(end.node, end.rail))
                || pairs.contains(&(end.node, other.node))
        })
    };
    let open = paths(nodes).filter(|path| !is_explained(path)).collect();
    let found = losses::explain(open, nodes, threshold);
    suspects.extend(found);
    suspects
}

fn paths(nodes: &[Results]) -> impl Iterator<Item = Path<'_>> {
    let names = names_by_alias(nodes);
    nodes.iter().flat_map(|node| node.paths.iter().map(move |path| (node, path))).map(
        move |(node, counts)| Path {
            from: End { node: &node.node, rail: &counts.rail },
            to: End {
                node: &counts.peer,
                rail: names.get(&*counts.peer_rail).copied().unwrap_or(&counts.peer_rail),
            },
            counts,
        },
    )
}

pub(crate) fn names_by_alias(nodes: &[Results]) -> BTreeMap<&str, &str> {
    let rails = nodes.iter().flat_map(|node| &node.rails);
    rails.map(|rail| (&*rail.alias, &*rail.name)).collect()
}

pub(crate) fn lost(path: &v1::ProbePath) -> u64 {
    let counts = [path.lost_outbound_count, path.lost_returning_count, path.lost_unexplained_count];
    counts.into_iter().fold(0, u64::saturating_add)
}

#[cfg(test)]
mod tests;
