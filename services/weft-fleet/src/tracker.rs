//! Turns each round's faults into incidents. It does no I/O and reads no clock.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    mem,
    time::{Duration, SystemTime},
};

use weft_base::time::{own_time, timestamp};
use weft_diagnosis::Id;
use weft_proto::v1::{Diagnosis, Incident, Marking, Subject, SubjectKind};

use crate::round::{Round, Sighting, subject_of};

const MAX_JOBS: usize = 100;
/// A restart can look like an unknown fault for a while, so that must last this many times as long.
const UNKNOWN_FACTOR: u32 = 6;
/// After a kill, an incident's end is early by at most this.
const SAVE_INTERVAL: Duration = Duration::from_mins(1);

#[derive(Clone, Copy)]
pub(crate) struct Timing {
    pub(crate) open_after: Duration,
    pub(crate) end_after: Duration,
}

/// An incident, as the database holds it.
#[derive(Clone)]
pub(crate) struct Record {
    pub(crate) incident: Incident,
    pub(crate) last_seen: SystemTime,
}

/// A fault that is being followed. Its incident's id is 0 until it has lasted.
pub(crate) struct Fault {
    pub(crate) record: Record,
    pub(crate) id: Id,
    pub(crate) subject: Subject,
    /// Whether the mesh showed it in the last round. A job's verdict may be about the past.
    pub(crate) is_in_mesh: bool,
    /// The last round that showed it, or that could not have.
    quiet_since: SystemTime,
    saved_at: SystemTime,
    has_changed: bool,
    is_restored: bool,
}

/// The diagnosis's id, the subject's kind, and the subject's names.
type Key = (Id, i32, [String; 5]);

fn key(diagnosis: &Diagnosis) -> Key {
    let subject = subject_of(diagnosis);
    // A verdict names its job whatever the subject is, and all jobs share a port's fault.
    let job = if subject.kind() == SubjectKind::Program { subject.job } else { String::new() };
    let mut ends = [[subject.node, subject.port], [subject.peer, subject.peer_port]];
    if subject.kind == SubjectKind::Path as i32 {
        ends.sort();
    }
    let [[node, port], [peer, peer_port]] = ends;
    (Id::of(diagnosis).unwrap_or(Id::Unknown), subject.kind, [node, port, peer, peer_port, job])
}

/// Most faults lose packets too, and those stay in the mesh's window after the fault has ended.
fn precision(id: Id) -> u8 {
    match id {
        Id::Unknown => 0,
        Id::PathLoss => 1,
        _ => 2,
    }
}

impl Fault {
    fn new(record: Record, now: SystemTime) -> Self {
        let diagnosis = record.incident.diagnosis.clone().unwrap_or_default();
        let (id, subject) = (key(&diagnosis).0, subject_of(&diagnosis));
        let (quiet_since, saved_at) = (now, record.last_seen);
        Self {
            record,
            id,
            subject,
            is_in_mesh: false,
            quiet_since,
            saved_at,
            has_changed: false,
            is_restored: false,
        }
    }

    pub(crate) fn start(&self) -> SystemTime {
        own_time(self.record.incident.start_time).unwrap_or(self.record.last_seen)
    }

    pub(crate) fn blames_node(&self) -> bool {
        matches!(self.subject.kind(), SubjectKind::Node | SubjectKind::Port)
    }

    /// An incident whose node was marked goes on saying so.
    pub(crate) fn set_marking(&mut self, marking: Marking) {
        if ![marking, Marking::Marked].contains(&self.record.incident.marking()) {
            self.record.incident.set_marking(marking);
            self.has_changed = true;
        }
    }

    fn is_open(&self) -> bool {
        self.record.incident.id != 0
    }

    /// Whether a sighting with another key, on this fault's node or on none, is only its symptom.
    fn explains(
        &self,
        (id, kind, [node, port, peer, peer_port, job]): &Key,
        is_from_mesh: bool,
    ) -> bool {
        let own = &self.subject;
        let is_at = |node: &str, port: &str| {
            own.node == node && (own.port == port || own.port.is_empty() || port.is_empty())
        };
        let is_vaguer = precision(*id) < precision(self.id);
        match own.kind() {
            SubjectKind::Node | SubjectKind::Port if job.is_empty() => {
                let is_own = *id == self.id && (!is_from_mesh || *kind == SubjectKind::Path as i32);
                (is_vaguer || is_own) && (is_at(node, port) || is_at(peer, peer_port))
            }
            SubjectKind::Fabric => is_vaguer && *kind == own.kind && *id != Id::Unknown,
            SubjectKind::Rail => is_vaguer && *kind == own.kind && own.port == *port,
            SubjectKind::Program => is_vaguer && *kind == own.kind && own.job == *job,
            _ => false,
        }
    }

    fn add_jobs(&mut self, jobs: &[String]) {
        let known = &mut self.record.incident.jobs;
        for job in jobs {
            if known.len() < MAX_JOBS && !known.contains(job) {
                known.push(job.clone());
                self.has_changed = true;
            }
        }
    }
}

pub(crate) struct Tracker {
    faults: BTreeMap<Key, Fault>,
    last_id: u64,
    ended: Vec<Record>,
}

impl Tracker {
    /// `open` are the incidents that an earlier run left open.
    pub(crate) fn new(open: Vec<Record>, last_id: u64, now: SystemTime) -> Self {
        let keyed = |it: Record| {
            Some((
                key(it.incident.diagnosis.as_ref()?),
                Fault { is_restored: true, ..Fault::new(it, now) },
            ))
        };
        Self { faults: open.into_iter().filter_map(keyed).collect(), last_id, ended: Vec::new() }
    }

    pub(crate) fn open(&self) -> impl Iterator<Item = &Fault> {
        self.faults.values().filter(|it| it.is_open())
    }

    pub(crate) fn open_mut(&mut self) -> Vec<&mut Fault> {
        self.faults.values_mut().filter(|it| it.is_open()).collect()
    }

    pub(crate) fn review(&mut self, round: &Round, timing: Timing, now: SystemTime) {
        let mut open = HashMap::<String, Vec<Key>>::new();
        for (key, fault) in &mut self.faults {
            fault.is_in_mesh = false;
            if fault.is_open() {
                open.entry(fault.subject.node.clone()).or_default().push(key.clone());
            }
        }
        let mut shown = HashSet::new();
        for Sighting { diagnosis, is_from_mesh, jobs } in &round.sightings {
            let key = key(diagnosis);
            let is_open = self.faults.get(&key).is_some_and(Fault::is_open);
            let [node, _, peer, ..] = &key.2;
            let mut near = [node, peer].into_iter().filter_map(|end| open.get(end)).flatten();
            let cause = near.find(|it| !is_open && self.faults[*it].explains(&key, *is_from_mesh));
            if let Some(cause) = cause.and_then(|it| self.faults.get_mut(it)) {
                cause.add_jobs(jobs);
                continue;
            }
            let fault = self.faults.entry(key.clone()).or_insert_with(|| {
                let (start_time, diagnosis) = (Some(timestamp(now)), Some(diagnosis.clone()));
                let incident = Incident { start_time, diagnosis, ..Incident::default() };
                Fault::new(Record { incident, last_seen: now }, now)
            });
            if shown.insert(key.clone()) && !is_open {
                fault.record.incident.diagnosis = Some(diagnosis.clone());
            }
            fault.is_in_mesh |= is_from_mesh;
            (fault.record.last_seen, fault.quiet_since) = (now, now);
            fault.add_jobs(jobs);
        }

        let since = |time| now.duration_since(time).unwrap_or_default();
        self.faults.retain(|key, fault| {
            let is_shown = shown.contains(key);
            if !fault.is_open() {
                let factor = if fault.id == Id::Unknown { UNKNOWN_FACTOR } else { 1 };
                if is_shown && since(fault.start()) >= timing.open_after * factor {
                    self.last_id += 1;
                    (fault.record.incident.id, fault.has_changed) = (self.last_id, true);
                }
                return is_shown;
            }
            // After a restart, a silent node is known only by its address.
            let (node, has_answered) = (
                &fault.subject.node,
                !matches!(fault.id, Id::PeerUnreachable | Id::PeerNotListening),
            );
            let may_be_silent = fault.is_restored && has_answered && round.missed.has_nameless;
            let is_hidden = may_be_silent && fault.blames_node() && !round.seen.contains(node);
            // A job's verdict does not come from the mesh.
            if fault.subject.job.is_empty() && (is_hidden || !round.covers(node)) {
                fault.quiet_since = now;
            }
            fault.has_changed |= fault.saved_at < fault.record.last_seen
                && (!is_shown || since(fault.saved_at) >= SAVE_INTERVAL);
            let has_ended = since(fault.quiet_since) > timing.end_after;
            if has_ended {
                fault.record.incident.end_time = Some(timestamp(fault.record.last_seen));
                if fault.record.incident.marking() == Marking::Pending {
                    fault.set_marking(Marking::Unspecified);
                }
                self.ended.push(fault.record.clone());
            }
            !has_ended
        });
    }

    /// The incidents that have opened, changed or ended since the last call.
    pub(crate) fn take_changes(&mut self) -> Vec<Record> {
        let mut changes = mem::take(&mut self.ended);
        for fault in self.faults.values_mut().filter(|it| it.is_open() && it.has_changed) {
            (fault.has_changed, fault.saved_at) = (false, fault.record.last_seen);
            changes.push(fault.record.clone());
        }
        changes
    }
}
