//! Divides nodes or ports into the sides between which a test fails.

use std::cmp::Reverse;

use super::graph::distinct;

#[derive(Default)]
pub(super) struct Partition {
    /// Those that pass with nobody, and fail with at least two nodes that pass with others.
    pub alone: Vec<usize>,
    /// The sides of each split, the largest first.
    pub splits: Vec<Vec<Vec<usize>>>,
    /// Sets that are in so many pieces that the tests do not show which belong together.
    pub fragmented: Vec<Vec<usize>>,
}

struct DisjointSets(Vec<usize>);

impl DisjointSets {
    fn new(count: usize, edges: impl Iterator<Item = [usize; 2]>) -> Self {
        let mut sets = Self((0..count).collect());
        for ends in edges {
            let [a, b] = ends.map(|end| sets.root(end));
            sets.0[a.max(b)] = a.min(b);
        }
        (0..count).for_each(|member| sets.0[member] = sets.root(member));
        sets
    }

    fn root(&mut self, mut member: usize) -> usize {
        while self.0[member] != member {
            self.0[member] = self.0[self.0[member]];
            member = self.0[member];
        }
        member
    }
}

/// Gives each vertex the least one that the edges join it to.
pub(super) fn components(count: usize, edges: impl Iterator<Item = [usize; 2]>) -> Vec<usize> {
    DisjointSets::new(count, edges).0
}

/// `node_of` gives the node that a vertex belongs to.
pub(super) fn partition(
    count: usize,
    passed: impl Iterator<Item = [usize; 2]>,
    failed: &[[usize; 2]],
    node_of: impl Fn(usize) -> usize,
) -> Partition {
    let mut partition = Partition::default();
    if failed.is_empty() {
        return partition;
    }
    // A component is known by its root. A cluster is the components that failures join.
    let root = components(count, passed);
    let crossing = || failed.iter().filter(|&&[a, b]| root[a] != root[b]);
    let cluster = components(count, crossing().map(|it| it.map(|v| root[v])));
    let (mut members, mut opposed) = (vec![Vec::new(); count], vec![Vec::new(); count]);
    (0..count).for_each(|vertex| members[root[vertex]].push(vertex));
    for &[a, b] in crossing() {
        opposed[root[a]].push(b);
        opposed[root[b]].push(a);
    }
    let mut components = Vec::from_iter((0..count).filter(|&it| !opposed[it].is_empty()));
    components.sort_by_key(|&it| (cluster[it], Reverse(members[it].len())));

    let mut side_of = vec![None; count];
    for components in components.chunk_by(|&a, &b| cluster[a] == cluster[b]) {
        let (mut sides, mut alone, mut guessed) = (Vec::<Vec<usize>>::new(), Vec::new(), 0);
        // Each node tests only a few others, so a side can be in several components. One joins the
        // first side with which it has not failed.
        for &component in components {
            let placed = opposed[component].iter().filter_map(|&it| Some((it, side_of[root[it]]?)));
            let taken = distinct(placed.clone().map(|(_, side)| side));
            let free = (0..).zip(&taken).take_while(|(index, side)| index == *side).count();
            let own = &members[component];
            if own.len() > 1 {
                side_of[component] = Some(free);
            } else if free == sides.len() || taken.is_empty() {
                let witnesses = distinct(placed.map(|(vertex, _)| node_of(vertex)));
                alone.extend((witnesses.len() > 1).then_some(component));
                continue;
            }
            match sides.get_mut(free) {
                Some(side) => {
                    side.extend(own);
                    guessed += own.len();
                }
                None => sides.push(own.clone()),
            }
        }
        let all = || components.iter().flat_map(|&it| &members[it]).copied();
        let (total, largest) = (all().count(), members[components[0]].len());
        if sides.len() > 1 && 2 * largest < total && 10 * guessed > total {
            partition.fragmented.push(all().collect());
            continue;
        }
        partition.alone.append(&mut alone);
        if sides.len() > 1 {
            sides.iter_mut().for_each(|side| side.sort_unstable());
            sides.sort_by_key(|side| Reverse(side.len()));
            partition.splits.push(sides);
        }
    }
    partition
}

/// Tells whether an edge joins two of `sides`.
pub(super) fn crosses(sides: &[Vec<usize>]) -> impl Fn([usize; 2]) -> bool + use<> {
    let mut side_of = foldhash::HashMap::default();
    for (side, members) in sides.iter().enumerate() {
        side_of.extend(members.iter().map(|&member| (member, side)));
    }
    move |[a, b]| side_of.get(&a).zip(side_of.get(&b)).is_some_and(|(a, b)| a != b)
}
