//! The places where a fault can be, as the subjects of diagnoses and as suspects.

use weft_proto::v1::{MeshDirection, MeshSuspect, MeshSuspectKind, NodeGroup, Subject};

use super::{
    graph::{Mesh, Path, distinct, sorted},
    sample::Sample,
};
use crate::subject;

/// More faults of one kind than this, at one time, probably have one cause.
pub(super) const MAX_SEPARATE: usize = 3;
/// Fewer lost probes than this prove nothing, whatever their share.
pub(super) const MIN_LOST: f64 = 8.0;

/// The two ends of a pair, a link or rails are sorted.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Place {
    Node(usize),
    Port(usize),
    /// Two nodes.
    Pair([usize; 2]),
    /// Two ports.
    Link([usize; 2]),
    Rails([usize; 2]),
    /// Nothing narrower than the mesh.
    Fabric,
}

impl Mesh<'_> {
    /// The open paths through a place. For rails and the fabric, that takes a pass over all paths.
    pub(super) fn paths_in(&self, place: Place) -> Vec<usize> {
        let holds = |&path: &usize| {
            let path = &self.paths[path];
            path.is_open
                && match place {
                    Place::Node(_) | Place::Fabric => true,
                    Place::Port(port) => path.ports.contains(&port),
                    Place::Pair(nodes) => sorted(path.nodes) == nodes,
                    Place::Link(ports) => sorted(path.ports) == ports,
                    Place::Rails(rails) => self.rails_of(path) == rails,
                }
        };
        let ends = self.nodes_in(place).into_iter().map(|node| &self.nodes[node].paths);
        match ends.min_by_key(|paths| paths.len()) {
            Some(paths) => paths.iter().copied().filter(holds).collect(),
            None => (0..self.paths.len()).filter(holds).collect(),
        }
    }

    pub(super) fn nodes_in(&self, place: Place) -> Vec<usize> {
        match place {
            Place::Node(node) => vec![node],
            Place::Port(port) => vec![self.ports[port].node],
            Place::Pair(nodes) => nodes.into(),
            Place::Link(ports) => ports.map(|port| self.ports[port].node).into(),
            Place::Rails(_) | Place::Fabric => Vec::new(),
        }
    }

    /// The rails at either end of these paths.
    pub(super) fn rails_under<'s, 'a: 's>(
        &self,
        paths: impl Iterator<Item = &'s Path<'a>>,
    ) -> Vec<usize> {
        distinct(paths.flat_map(|it| self.rails_of(it)))
    }

    /// Whether it is a node or a port, and is on one of `rails`.
    pub(super) fn is_end_on(&self, place: Place, rails: &[usize]) -> bool {
        let is_on = |&port: &usize| rails.contains(&self.ports[port].rail);
        match place {
            Place::Node(node) => self.nodes[node].ports.iter().any(is_on),
            Place::Port(port) => is_on(&port),
            _ => false,
        }
    }

    /// Closes a place's paths, and the failed contacts that a fault there accounts for.
    pub(super) fn close_place(&mut self, place: Place) {
        self.close(&self.paths_in(place));
        match self.nodes_in(place)[..] {
            [node] => self.close_reports(node),
            [a, b] => {
                for &report in &self.nodes[a].reports {
                    self.reports[report].is_open &= !self.reports[report].nodes.contains(&b);
                }
            }
            _ => {}
        }
    }

    /// The narrowest place that all of these paths pass through. It need not be at fault.
    pub(super) fn common_place<'s, 'a: 's>(
        &self,
        paths: impl Iterator<Item = &'s Path<'a>> + Clone,
    ) -> Place {
        let Some(first) = paths.clone().next() else { return Place::Fabric };
        let on_all = |ends: fn(&Path<'_>) -> [usize; 2]| {
            let is_on_all = |end: &usize| paths.clone().all(|it| ends(it).contains(end));
            Vec::from_iter(sorted(ends(first)).into_iter().filter(is_on_all))
        };
        let has_others = |port: usize| self.nodes[self.ports[port].node].ports.len() > 1;
        match (&on_all(|it| it.nodes)[..], &on_all(|it| it.ports)[..]) {
            (_, &[a, b]) if has_others(a) || has_others(b) => Place::Link([a, b]),
            (&[a, b], _) => Place::Pair([a, b]),
            (_, &[port]) if has_others(port) => Place::Port(port),
            (&[node], _) => Place::Node(node),
            _ => Place::Fabric,
        }
    }

    /// A place's node and port, and those at its other end.
    fn ends(&self, place: Place) -> [(&str, &str); 2] {
        match place {
            Place::Node(node) => [(self.nodes[node].name, ""), ("", "")],
            Place::Port(port) => [self.names(port), ("", "")],
            Place::Pair(nodes) => nodes.map(|node| (self.nodes[node].name, "")),
            Place::Link(ports) => ports.map(|port| self.names(port)),
            Place::Rails(rails) => rails.map(|rail| ("", self.rails[rail])),
            Place::Fabric => [("", ""); 2],
        }
    }

    pub(super) fn subject(&self, place: Place) -> Subject {
        let [near, far] = self.ends(place);
        match place {
            Place::Node(_) => subject::node(near.0),
            Place::Port(_) => subject::port(near.0, near.1),
            Place::Pair(_) | Place::Link(_) => subject::path(near, far),
            Place::Rails(_) => subject::rails(near.1, far.1),
            Place::Fabric => subject::fabric(Vec::new()),
        }
    }

    /// The same, but that it puts the fault on no node.
    pub(super) fn blameless_subject(&self, place: Place) -> Subject {
        match self.nodes_in(place)[..] {
            [node] => subject::program(self.nodes[node].name, ""),
            _ => self.subject(place),
        }
    }

    pub(super) fn groups(&self, groups: &[Vec<usize>]) -> Subject {
        let names = |nodes: &Vec<usize>| NodeGroup {
            nodes: nodes.iter().map(|&node| self.nodes[node].name.into()).collect(),
        };
        subject::fabric(groups.iter().map(names).collect())
    }

    /// A suspect that has a `problem` other than lost probes.
    pub(super) fn suspect(&self, place: Place, problem: &str, witnesses: usize) -> MeshSuspect {
        let [(node, rail), (peer, peer_rail)] = self.ends(place);
        let kind = match place {
            Place::Node(_) => MeshSuspectKind::Node,
            Place::Port(_) => MeshSuspectKind::Port,
            Place::Pair(_) | Place::Link(_) => MeshSuspectKind::Pair,
            Place::Rails(_) => MeshSuspectKind::Rails,
            Place::Fabric => MeshSuspectKind::Everywhere,
        };
        MeshSuspect {
            kind: kind.into(),
            node: node.into(),
            rail: rail.into(),
            peer: peer.into(),
            peer_rail: peer_rail.into(),
            problem: problem.into(),
            witness_count: witnesses as u32,
            ..MeshSuspect::default()
        }
    }

    /// A suspect that loses the probes of these paths.
    pub(super) fn lossy_suspect(&self, place: Place, paths: &[usize]) -> MeshSuspect {
        let sample = Sample::of(self.paths_at(paths));
        let lossy = self.paths_at(paths).filter(|it| it.sample.lost > 0.0);
        MeshSuspect {
            direction: self.direction(place, paths, sample).into(),
            probe_count: sample.probes as u64,
            lost_count: sample.lost as u64,
            ..self.suspect(place, "", self.witnesses(place, lossy).len())
        }
    }

    /// The nodes on these paths, other than the place's own.
    pub(super) fn witnesses<'s, 'a: 's>(
        &self,
        place: Place,
        paths: impl Iterator<Item = &'s Path<'a>>,
    ) -> Vec<usize> {
        let own = self.nodes_in(place).first().copied();
        distinct(paths.flat_map(|it| it.nodes).filter(|&node| Some(node) != own))
    }

    /// A node sends its own probes, and its answers to those of others.
    fn direction(&self, place: Place, paths: &[usize], sample: Sample) -> MeshDirection {
        let Some(&node) = self.nodes_in(place).first() else { return MeshDirection::Unspecified };
        let (mut sent, mut received) = (0.0, 0.0);
        for Path { nodes, counts, .. } in self.paths_at(paths) {
            let (out, back) =
                (counts.lost_outbound_count as f64, counts.lost_returning_count as f64);
            let (own, others) = if nodes[0] == node { (out, back) } else { (back, out) };
            (sent, received) = (sent + own, received + others);
        }
        // With every probe lost, no answer gives the direction. A port that still gets others' probes
        // can receive, so its fault is in sending.
        let only_receives =
            |&port: &usize| self.ports[port].state.is_some_and(|it| it.hearing && !it.answered);
        match (sent + received, place) {
            (known, _) if known >= MIN_LOST.max(sample.lost / 2.0) => match sent / known {
                0.9.. => MeshDirection::Transmit,
                ..=0.1 => MeshDirection::Receive,
                _ => MeshDirection::Both,
            },
            (_, Place::Port(port)) if only_receives(&port) => MeshDirection::Transmit,
            (_, Place::Node(_)) if self.nodes[node].ports.iter().all(only_receives) => {
                MeshDirection::Transmit
            }
            _ => MeshDirection::Unspecified,
        }
    }

    /// Tells how to test one of these paths.
    pub(super) fn test_of<'s, 'a: 's>(
        &self,
        mut paths: impl Iterator<Item = &'s Path<'a>>,
    ) -> String {
        let Some(path) = paths.next() else { return "`weftctl diagnose PEER`".into() };
        let ((node, rail), (peer, _)) = (self.names(path.ports[0]), self.names(path.ports[1]));
        let port =
            if rail.contains(':') { format!(" --port {}", word(rail)) } else { String::new() };
        format!("`weftctl diagnose {}{port}` on {node}", word(peer))
    }
}

/// A peer's text as one word of a command, which someone may paste into a shell.
pub(super) fn word(text: &str) -> &str {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.:".contains(c);
    if text.chars().all(is_plain) && !text.starts_with('-') { text } else { "NAME" }
}
