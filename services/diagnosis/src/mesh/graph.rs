//! The results of all nodes as one graph. Nodes, rails, ports, paths and reports are known by their
//! indices, so that no rule compares names.

use std::time::Duration;

use compact_str::CompactString;
use foldhash::HashMap;
use weft_client::{hostlist, time::own_duration};
use weft_proto::v1::{
    GetProbeResultsResponse as Results, ProbePath, ProbeRail, UnreachableCause, UnreachablePeer,
};

use super::{Facts, names, sample::Sample};

/// A path that works has fewer probes than this in flight or lost in a row.
const ANSWERED_WITHIN: u32 = 4;
/// A path is silent after this many unanswered probes in a row, once one of them has timed out.
const SILENT_AFTER: u32 = 8;

#[derive(Default)]
pub(super) struct Mesh<'a> {
    pub nodes: Vec<Node<'a>>,
    pub rails: Vec<&'a str>,
    pub ports: Vec<Port<'a>>,
    pub paths: Vec<Path<'a>>,
    pub reports: Vec<Report<'a>>,
    /// How many daemons gave results.
    pub answering: usize,
    /// How many nodes the longest list of peers has.
    pub listed: usize,
    /// Its keys are held inline, since following each to its node's results would miss the cache.
    pub node_ids: HashMap<CompactString, usize>,
    rail_ids: HashMap<&'a str, usize>,
    port_ids: HashMap<(usize, usize), usize>,
}

#[derive(Default)]
pub(super) struct Node<'a> {
    /// Its address, if no node knows its name.
    pub name: &'a str,
    pub results: Option<&'a Results>,
    pub ports: Vec<usize>,
    /// Those from it and those to it.
    pub paths: Vec<usize>,
    /// Those by it and those about it.
    pub reports: Vec<usize>,
    /// Whether any path from it or to it is being answered.
    pub is_answered: bool,
    /// Whether it was asked for its results, and did not answer.
    pub is_silent: bool,
    /// Whether all that it has is a silent address, which may be that of another of the nodes.
    pub may_be_duplicate: bool,
    /// Whether a rule has accounted for all of its paths.
    pub is_closed: bool,
}

pub(super) struct Port<'a> {
    pub node: usize,
    pub rail: usize,
    /// What its node says of it.
    pub state: Option<&'a ProbeRail>,
}

/// In each pair of ends, the prober's is first.
pub(super) struct Path<'a> {
    pub index: usize,
    pub nodes: [usize; 2],
    pub ports: [usize; 2],
    pub counts: &'a ProbePath,
    pub sample: Sample,
    pub state: State,
    /// Whether no rule has accounted for it yet.
    pub is_open: bool,
}

/// How a path fares now. Its counts cannot say, since a fault may have begun within the window.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum State {
    Answered,
    Silent,
    /// Its last few probes are unanswered, which may be chance.
    Waiting,
    /// Its turn is over.
    Ended,
}

/// One node's report that it cannot contact another.
pub(super) struct Report<'a> {
    pub nodes: [usize; 2],
    pub peer: &'a UnreachablePeer,
    pub is_open: bool,
}

impl<'a> Mesh<'a> {
    pub(super) fn new(facts: Facts<'a>) -> Self {
        let mut mesh = Self { answering: facts.nodes.len(), ..Self::default() };
        for results in facts.nodes {
            let node = mesh.node(&results.node);
            mesh.nodes[node].results = Some(results);
            mesh.listed = mesh.listed.max(results.listed_peer_count as usize + 1);
            for state in &results.rails {
                let port = mesh.port(node, &state.name);
                mesh.ports[port].state = Some(state);
            }
        }
        mesh.paths.reserve_exact(facts.nodes.iter().map(|it| it.paths.len()).sum());
        for results in facts.nodes {
            let node = mesh.node(&results.node);
            mesh.nodes[node].paths.reserve(results.paths.len());
            results.paths.iter().for_each(|counts| mesh.add_path(node, counts));
        }
        names::add_reports(&mut mesh, facts);
        names::add_silent(&mut mesh, facts);
        mesh
    }

    pub(super) fn node(&mut self, name: &'a str) -> usize {
        if let Some(&node) = self.node_ids.get(name) {
            return node;
        }
        self.node_ids.insert(name.into(), self.nodes.len());
        self.nodes.push(Node { name, ..Node::default() });
        self.nodes.len() - 1
    }

    fn port(&mut self, node: usize, rail: &'a str) -> usize {
        let rail = *self.rail_ids.entry(rail).or_insert_with(|| {
            self.rails.push(rail);
            self.rails.len() - 1
        });
        *self.port_ids.entry((node, rail)).or_insert_with(|| {
            self.nodes[node].ports.push(self.ports.len());
            self.ports.push(Port { node, rail, state: None });
            self.ports.len() - 1
        })
    }

    fn add_path(&mut self, from: usize, counts: &'a ProbePath) {
        let nodes = [from, self.node(&counts.peer)];
        if nodes[0] == nodes[1] {
            return;
        }
        let ports = [self.port(from, &counts.rail), self.port(nodes[1], &counts.peer_rail)];
        let state = match counts.unanswered_count {
            _ if !counts.current => State::Ended,
            // During a stall nothing counts as unanswered, so a path that has been silent may still be.
            0 if counts.stalled_count > 0 && counts.lost_unexplained_count > 0 => State::Waiting,
            ..ANSWERED_WITHIN if counts.answered_count > 0 => State::Answered,
            SILENT_AFTER.. if counts.lost_unexplained_count > 0 => State::Silent,
            _ => State::Waiting,
        };
        for node in nodes {
            self.nodes[node].paths.push(self.paths.len());
            self.nodes[node].is_answered |= state == State::Answered;
        }
        let lost = super::lost(counts) as f64;
        let sample = Sample { lost, probes: lost + counts.answered_count as f64 };
        self.paths.push(Path {
            index: self.paths.len(),
            nodes,
            ports,
            counts,
            sample,
            state,
            is_open: true,
        });
    }

    pub(super) fn add_report(&mut self, nodes: [usize; 2], peer: &'a UnreachablePeer) {
        nodes.into_iter().for_each(|node| self.nodes[node].reports.push(self.reports.len()));
        self.reports.push(Report { nodes, peer, is_open: true });
    }

    pub(super) fn open_paths(&self) -> impl Iterator<Item = (usize, &Path<'a>)> {
        self.paths.iter().enumerate().filter(|(_, path)| path.is_open)
    }

    pub(super) fn paths_at<'s>(
        &'s self,
        paths: &'s [usize],
    ) -> impl Iterator<Item = &'s Path<'a>> + Clone {
        paths.iter().map(|&path| &self.paths[path])
    }

    /// The open reports by a node and about it.
    pub(super) fn reports_of(&self, node: usize) -> impl Iterator<Item = &Report<'a>> + Clone {
        self.nodes[node].reports.iter().map(|&it| &self.reports[it]).filter(|it| it.is_open)
    }

    pub(super) fn close(&mut self, paths: &[usize]) {
        paths.iter().for_each(|&path| self.paths[path].is_open = false);
    }

    /// Runs a rule, and leaves the paths that it explains open to the next.
    pub(super) fn without_closing(&mut self, rule: impl FnOnce(&mut Self)) {
        let before = Vec::from_iter(self.paths.iter().map(|it| it.is_open));
        rule(self);
        self.paths.iter_mut().zip(before).for_each(|(path, was_open)| path.is_open = was_open);
    }

    pub(super) fn close_reports(&mut self, node: usize) {
        self.nodes[node].reports.iter().for_each(|&it| self.reports[it].is_open = false);
    }

    pub(super) fn close_node(&mut self, node: usize) {
        self.nodes[node].is_closed = true;
        self.nodes[node].paths.iter().for_each(|&path| self.paths[path].is_open = false);
        self.close_reports(node);
    }

    /// The rails at a path's two ends, sorted.
    pub(super) fn rails_of(&self, path: &Path<'_>) -> [usize; 2] {
        sorted(path.ports.map(|port| self.ports[port].rail))
    }

    /// A port's node and rail.
    pub(super) fn names(&self, port: usize) -> (&'a str, &'a str) {
        let Port { node, rail, .. } = self.ports[port];
        (self.nodes[node].name, self.rails[rail])
    }

    /// The nodes as a host list, cut if it is long.
    pub(super) fn list(&self, nodes: impl IntoIterator<Item = usize>) -> String {
        hostlist::fold_briefly(nodes.into_iter().map(|node| self.nodes[node].name))
    }
}

impl Node<'_> {
    /// Whether it was stalled for `seconds` in its window, or for that many in each minute of a
    /// longer one.
    pub(super) fn has_stalled(&self, seconds: f64) -> bool {
        self.results.is_some_and(|it| {
            let minutes = own_duration(it.window).as_secs_f64() / 60.0;
            own_duration(it.stall_time).as_secs_f64() >= seconds * minutes.max(1.0)
        })
    }

    pub(super) fn uptime(&self) -> Option<Duration> {
        self.results?.uptime?.try_into().ok()
    }
}

impl Report<'_> {
    pub(super) fn cause(&self) -> UnreachableCause {
        self.peer.cause()
    }
}

pub(super) fn sorted([a, b]: [usize; 2]) -> [usize; 2] {
    [a.min(b), a.max(b)]
}

/// Each value once, in order.
pub(super) fn distinct<T: Ord>(values: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut values = Vec::from_iter(values);
    values.sort_unstable();
    values.dedup();
    values
}
