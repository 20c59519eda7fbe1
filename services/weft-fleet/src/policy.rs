//! Decides which nodes to mark, so that a scheduler keeps new jobs off them. It does no I/O and
//! reads no clock. In doubt it marks nothing.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    time::{Duration, SystemTime},
};

use weft_base::text::{Escaped, clip};
use weft_diagnosis::Id;
use weft_proto::v1::{Marking, SubjectKind};

use crate::{round::Round, tracker::Fault};

/// What a node or its cable can cause. A slow port is left out, since a job's own traffic slows it.
const MARKED_FOR: [Id; 8] = [
    Id::LinkDown,
    Id::DeviceRemoved,
    Id::AddressChanged,
    Id::PathLoss,
    Id::PathMtu,
    Id::PathRoceBlocked,
    Id::HostArpFlux,
    Id::PeerUnreachable,
];
/// A node that is marked again within this time of its release waits twice as long for the next.
const RELAPSE: Duration = Duration::from_hours(24);
const MAX_DOUBLINGS: u32 = 6;
/// A marked node that has not answered for this long has left the cluster.
const FORGET_AFTER: Duration = Duration::from_hours(7 * 24);
const MAX_REASON_BYTES: usize = 200;

/// The reason for each marked node.
pub(crate) type Marks = BTreeMap<String, String>;

#[derive(Clone, Copy)]
pub(crate) struct Limits {
    pub(crate) after: Duration,
    pub(crate) release_after: Duration,
    /// A share of the listed nodes.
    pub(crate) budget: f64,
}

impl Limits {
    pub(crate) fn budget_for(self, nodes: usize) -> usize {
        // The product of 0.29 and 100 is a little below 29.
        ((self.budget * nodes as f64 + 1e-9) as usize).max(1)
    }
}

/// Its clock counts only the time for which the nodes were watched.
#[derive(Default)]
pub(crate) struct Policy {
    marks: Marks,
    timers: HashMap<String, Timers>,
    /// For how long the mesh has shown each incident, since anything last spoke against marking for it.
    waiting: HashMap<u64, Duration>,
    last_review: Duration,
    /// When each node was last released, and how often in a row.
    releases: HashMap<String, (Duration, u32)>,
}

struct Timers {
    last_seen: Duration,
    last_in_doubt: Duration,
}

impl Policy {
    pub(crate) fn marks(&self) -> &Marks {
        &self.marks
    }

    /// Takes over the marks that an earlier run, or another replica, has made.
    pub(crate) fn restore(&mut self, marks: Marks) {
        self.timers.retain(|node, _| marks.contains_key(node));
        self.marks = marks;
    }

    /// `open` are the open incidents, each of which is told what was done about it.
    pub(crate) fn review(
        &mut self,
        round: &Round,
        mut open: Vec<&mut Fault>,
        limits: Limits,
        now: Duration,
    ) {
        let has_majority = 2 * round.seen.len() > round.listed;
        let is_seen = |node: &str| has_majority && round.seen.contains(node);
        let blamed = open.iter().filter(|it| it.blames_node());
        let blamed = HashSet::<&str>::from_iter(blamed.map(|it| &*it.subject.node));
        self.release(|node| (is_seen(node), blamed.contains(node)), limits, now);

        let is_wide =
            |it: &Fault| matches!(it.subject.kind(), SubjectKind::Fabric | SubjectKind::Rail);
        let wide = Vec::from_iter(open.iter().filter(|it| is_wide(it)).map(|it| it.id));
        open.sort_by_key(|it| it.start());
        let onsets = open.iter().filter(|it| it.blames_node() || is_wide(it));
        let onsets = Vec::from_iter(onsets.map(|it| (it.start(), it.subject.node.clone())));

        let waited = std::mem::take(&mut self.waiting);
        let step = now.saturating_sub(std::mem::replace(&mut self.last_review, now));
        // A node that was renamed or taken off the list keeps its mark, which drains no listed node.
        let unlisted = self.marks.keys().filter(|node| round.lacks(node)).count();
        for fault in open.into_iter().filter(|it| it.blames_node() && MARKED_FOR.contains(&it.id)) {
            let (id, node) = (fault.record.incident.id, &fault.subject.node);
            let marking = if !fault.is_in_mesh && !waited.contains_key(&id) {
                continue;
            } else if self.marks.contains_key(node) {
                Marking::Marked
            } else if !is_seen(node) {
                Marking::NotSeen
            } else if wide.iter().any(|&it| may_cause(it, fault.id))
                || has_company(&onsets, fault, limits.after)
            {
                Marking::Shared
            } else {
                let step = if fault.is_in_mesh { step } else { Duration::ZERO };
                let shown = waited.get(&id).map_or(Duration::ZERO, |shown| *shown + step);
                self.waiting.insert(id, shown);
                if !fault.is_in_mesh {
                    continue;
                } else if shown < limits.after {
                    Marking::Pending
                } else if self.marks.len() - unlisted >= limits.budget_for(round.listed) {
                    Marking::OverBudget
                } else {
                    self.marks.insert(node.clone(), reason(fault));
                    Marking::Marked
                }
            };
            fault.set_marking(marking);
        }
    }

    /// `state` tells whether a node is seen, and whether it is blamed.
    fn release(&mut self, state: impl Fn(&str) -> (bool, bool), limits: Limits, now: Duration) {
        self.releases.retain(|node, (time, _)| {
            now.saturating_sub(*time) < RELAPSE || self.marks.contains_key(node)
        });
        self.marks.retain(|node, _| {
            let new = Timers { last_seen: now, last_in_doubt: now };
            let (timers, (is_seen, is_blamed)) =
                (self.timers.entry(node.clone()).or_insert(new), state(node));
            if is_seen {
                timers.last_seen = now;
            }
            if !is_seen || is_blamed {
                timers.last_in_doubt = now;
            }
            let releases = self.releases.get(node).map_or(0, |it| it.1);
            let wait = limits.release_after * (1 << releases.min(MAX_DOUBLINGS));
            let stays = now.saturating_sub(timers.last_in_doubt) <= wait
                && now.saturating_sub(timers.last_seen) < FORGET_AFTER;
            if !stays {
                self.timers.remove(node);
                self.releases.insert(node.clone(), (now, releases + 1));
            }
            stays
        });
    }
}

/// Whether a fault of a rail or of the fabric could look like that of a node. A large fabric may
/// always lose packets somewhere, and that takes no port's link or address away.
fn may_cause(wide: Id, own: Id) -> bool {
    match wide {
        Id::Unknown => false,
        Id::PathLoss | Id::PathSlow | Id::PathMtu => {
            !matches!(own, Id::LinkDown | Id::DeviceRemoved | Id::AddressChanged)
        }
        _ => true,
    }
}

/// Whether another node, or the fabric, failed within `window` of this one. The ports of a dead
/// switch each look like a node's own fault, and only their timing tells them apart.
fn has_company(onsets: &[(SystemTime, String)], fault: &Fault, window: Duration) -> bool {
    let first = onsets.partition_point(|(start, _)| *start + window < fault.start());
    let mut near = onsets[first..].iter().take_while(|(start, _)| *start <= fault.start() + window);
    near.any(|(_, node)| *node != fault.subject.node)
}

fn reason(fault: &Fault) -> String {
    let port = match &*fault.subject.port {
        "" => String::new(),
        port => format!(" on {}", Escaped(port)),
    };
    let reason = format!("{}{port} (incident {})", fault.id.name(), fault.record.incident.id);
    clip(reason, MAX_REASON_BYTES)
}
