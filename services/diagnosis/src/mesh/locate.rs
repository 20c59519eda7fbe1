//! Finds where a symptom is that each path either has or lacks, such as silence or a delay.

use std::collections::BTreeMap;

use super::{
    graph::{Mesh, Path, State, distinct, sorted},
    partition::{Partition, crosses, partition},
    place::{MAX_SEPARATE, Place},
};

pub(super) struct Site {
    pub place: Place,
    /// The paths there that have the symptom.
    pub paths: Vec<usize>,
    /// For the fabric, the ports on each side of the symptom, if it has sides.
    pub sides: Vec<Vec<usize>>,
    /// For the fabric, the nodes that have it with every peer.
    pub nodes: Vec<usize>,
    /// False if these may be only the first paths to show a fault of a node or a port.
    pub is_settled: bool,
}

impl Site {
    fn new(place: Place, paths: Vec<usize>) -> Self {
        Self { place, paths, sides: Vec::new(), nodes: Vec::new(), is_settled: true }
    }
}

/// Whether a path has the symptom now. `None` if that is not known.
pub(super) trait Symptom: Fn(&Mesh<'_>, &Path<'_>) -> Option<bool> {}

impl<T: Fn(&Mesh<'_>, &Path<'_>) -> Option<bool>> Symptom for T {}

fn affected(
    mesh: &Mesh<'_>,
    paths: impl IntoIterator<Item = usize>,
    has: &impl Symptom,
) -> Vec<usize> {
    let is_affected =
        |&it: &usize| mesh.paths[it].is_open && has(mesh, &mesh.paths[it]) == Some(true);
    paths.into_iter().filter(is_affected).collect()
}

/// The nodes and ports that have it with every peer, and the splits. It closes their paths.
pub(super) fn at_ports(mesh: &mut Mesh<'_>, has: &impl Symptom) -> Vec<Site> {
    let failed = affected(mesh, 0..mesh.paths.len(), has);
    let failed = Vec::from_iter(mesh.paths_at(&failed).map(|it| it.ports));
    let passed = mesh.paths.iter().filter(|it| has(mesh, it) == Some(false)).map(|it| it.ports);
    let Partition { mut alone, splits, .. } =
        partition(mesh.ports.len(), passed, &failed, |port| mesh.ports[port].node);

    alone.sort_by_key(|&port| (mesh.ports[port].node, port));
    let mut places = Vec::new();
    for ports in alone.chunk_by(|&a, &b| mesh.ports[a].node == mesh.ports[b].node) {
        let node = mesh.ports[ports[0]].node;
        let mut current =
            mesh.paths_at(&mesh.nodes[node].paths).filter(|it| it.state != State::Ended);
        let has_other_port = current.any(|it| !it.ports.iter().any(|port| ports.contains(port)))
            || mesh.nodes[node].ports.iter().any(|&port| {
                mesh.ports[port].state.is_some_and(|it| !it.problem.is_empty())
                    && !ports.contains(&port)
            });
        match has_other_port {
            true => places.extend(ports.iter().map(|&port| Place::Port(port))),
            false => places.push(Place::Node(node)),
        }
    }
    let site = |&place: &Place| Site::new(place, affected(mesh, mesh.paths_in(place), has));
    let mut sites = Vec::from_iter(places.iter().map(site));
    let nodes = distinct(alone.iter().map(|&port| mesh.ports[port].node));
    if nodes.len() > MAX_SEPARATE {
        let paths = distinct(sites.into_iter().flat_map(|it| it.paths));
        sites = vec![Site { nodes, ..Site::new(Place::Fabric, paths) }];
    }
    places.into_iter().for_each(|place| mesh.close_place(place));

    for sides in splits {
        let crosses = crosses(&sides);
        let nodes = distinct(sides.iter().flatten().map(|&port| mesh.ports[port].node));
        let paths = nodes.iter().flat_map(|&node| &mesh.nodes[node].paths).copied();
        let paths = distinct(paths.filter(|&it| crosses(mesh.paths[it].ports)));
        let rails = |side: &Vec<usize>| distinct(side.iter().map(|&port| mesh.ports[port].rail));
        let site = Site::new(Place::Fabric, affected(mesh, paths.iter().copied(), has));
        let common = mesh.common_place(mesh.paths_at(&site.paths));
        sites.push(match &Vec::from_iter(sides.iter().map(rails))[..] {
            // A port that was plugged into another network passes there, and fails with its old peers.
            _ if matches!(common, Place::Node(_) | Place::Port(_))
                && has_node_on_two_sides(mesh, &sides) =>
            {
                Site { place: common, ..site }
            }
            [a, b] if a.len() == 1 && b.len() == 1 && a != b => {
                Site { place: Place::Rails(sorted([a[0], b[0]])), ..site }
            }
            _ => Site { sides, ..site },
        });
        mesh.close(&paths);
    }
    sites
}

fn has_node_on_two_sides(mesh: &Mesh<'_>, sides: &[Vec<usize>]) -> bool {
    let nodes = |ports: &[usize]| distinct(ports.iter().map(|&port| mesh.ports[port].node)).len();
    sides.iter().map(|side| nodes(side)).sum::<usize>() > nodes(&sides.concat())
}

/// The same, and then the rails and pairs that have it. What is left is put down to the fabric.
pub(super) fn anywhere(mesh: &mut Mesh<'_>, has: &impl Symptom) -> Vec<Site> {
    // Each path's counts are read once, since in a large fleet that is a miss in the cache.
    let known = Vec::from_iter(mesh.paths.iter().map(|it| has(mesh, it)));
    let has = &|_: &Mesh<'_>, path: &Path<'_>| known[path.index];
    if !known.contains(&Some(true)) || affected(mesh, 0..mesh.paths.len(), has).is_empty() {
        return Vec::new();
    }
    // A path in its second turn may have answers from before the fault, and a queue is sometimes
    // short. So a few sound paths do not clear a port, unless they lead to ports that mostly fail too.
    let mut tallies = vec![[0_usize; 2]; mesh.ports.len()];
    for path in &mesh.paths {
        let Some(fails) = has(mesh, path) else { continue };
        path.ports.iter().for_each(|&port| tallies[port][usize::from(fails)] += 1);
    }
    let has = &|mesh: &Mesh<'_>, path: &Path<'_>| {
        let [near, far] = path.ports.map(|port| tallies[port][1] > 2 * tallies[port][0]);
        has(mesh, path).filter(|&fails| fails || near == far)
    };
    let mut sites = at_ports(mesh, has);
    let mut rails = BTreeMap::<_, (Vec<usize>, usize)>::new();
    for (index, path) in mesh.open_paths() {
        match has(mesh, path) {
            Some(true) => rails.entry(mesh.rails_of(path)).or_default().0.push(index),
            Some(false) => rails.entry(mesh.rails_of(path)).or_default().1 += 1,
            None => {}
        }
    }
    let has_sound_rail = rails.values().any(|(failed, passed)| failed.len() < *passed);
    let mut rest = Vec::<usize>::new();
    for (rails, (failed, passed)) in rails {
        let is_widespread = mesh.common_place(mesh.paths_at(&failed)) == Place::Fabric;
        match has_sound_rail && failed.len() > passed && is_widespread {
            true => sites.push(Site::new(Place::Rails(rails), failed)),
            false => rest.extend(failed),
        }
    }
    let pair = |&path: &usize| sorted(mesh.paths[path].nodes);
    rest.sort_by_key(pair);
    let pairs = Vec::from_iter(rest.chunk_by(|a, b| pair(a) == pair(b)));
    let nodes = distinct(rest.iter().flat_map(pair));
    if pairs.len() <= MAX_SEPARATE && nodes.len() == 2 * pairs.len() {
        for paths in pairs {
            let is_settled = mesh.paths_at(paths).all(|it| is_sound_with_others(mesh, it, has));
            let place = mesh.common_place(mesh.paths_at(paths));
            sites.push(Site { is_settled, ..Site::new(place, paths.into()) });
        }
    } else {
        let is_settled = mesh.common_place(mesh.paths_at(&rest)) == Place::Fabric;
        sites.push(Site { is_settled, ..Site::new(Place::Fabric, rest) });
    }
    sites.iter().for_each(|site| mesh.close(&site.paths));
    // Among the many that a wide fault touches, some have it with every peer by chance.
    let wide = sites.iter().filter(|it| it.is_settled && mesh.nodes_in(it.place).is_empty());
    let touched = mesh.rails_under(wide.flat_map(|it| mesh.paths_at(&it.paths)));
    sites.retain(|it| !mesh.is_end_on(it.place, &touched));
    sites
}

/// Whether each of its ports lacks the symptom with another node, or is being probed with no other.
fn is_sound_with_others(mesh: &Mesh<'_>, path: &Path<'_>, has: &impl Symptom) -> bool {
    path.ports.iter().all(|port| {
        let mut others = mesh.paths_at(&mesh.nodes[mesh.ports[*port].node].paths).filter(|it| {
            it.ports.contains(port)
                && it.state != State::Ended
                && sorted(it.nodes) != sorted(path.nodes)
        });
        others.clone().next().is_none() || others.any(|it| has(mesh, it) == Some(false))
    })
}
