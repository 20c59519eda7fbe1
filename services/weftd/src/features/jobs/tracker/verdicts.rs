//! What follows from the readings: which jobs have ended, which paths to examine, and what to store.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    time::{Duration, SystemTime},
};

use weft_base::time::{own_time, timestamp};
use weft_diagnosis::{
    Id,
    job::{is_fault, is_path_fault},
};
use weft_proto::v1::{
    Diagnosis, Job, JobFailureKind, JobPath, JobReport, JobState, QueuePairState, StallKind,
};

use super::{
    MAX_JOBS, MAX_KEPT_QUEUE_PAIRS, Serial, Tracker, age, elapsed,
    meter::Meter,
    record::{Record, is_troubled},
    seconds,
};

/// A process that has used no RDMA for this long is no longer a job.
const UNUSED: Duration = seconds(60);
/// An ended job stays in memory for late events, and for the examination of its paths.
const KEPT: Duration = seconds(30);
/// Some rules depend on how long something has lasted.
const DIAGNOSE_EVERY: Duration = seconds(5);
/// How long a change to a live job may wait to be stored, unless its verdict has changed.
const SAVE_WITHIN: Duration = seconds(30);
/// A job that goes on this long after it has lost a connection does without it.
const OUTLIVED: Duration = seconds(60);
const LOSS_WINDOW: Duration = seconds(10);
/// How many readings of that window must show retries.
const LOSSY_READINGS: usize = 3;
/// A fault that is found later than this may have nothing to do with the stall.
const EXAMINE_FOR: Duration = seconds(60);
/// Limit (Jobs): Examined paths per job.
/// Past it: Later paths are left out.
const MAX_PATHS: usize = 128;
const MAX_USERS: usize = 4096;

/// A job's state is no longer what it was.
pub(crate) struct Change {
    pub(crate) name: String,
    pub(crate) from: JobState,
    pub(crate) to: JobState,
    pub(crate) diagnosis: Diagnosis,
}

/// A path to examine. [`Tracker::examined`] takes it back, with the result.
pub(crate) struct Examination {
    job: Serial,
    pub(crate) port: String,
    pub(crate) peer: IpAddr,
}

impl Tracker {
    /// Draws the conclusions of one round of readings.
    pub(crate) fn tick(&mut self, now: SystemTime) -> Vec<Change> {
        self.records.values_mut().for_each(|record| record.forget_outlived(now));
        self.find_stalls(now);
        let stalled_by_loss = self.records.values().flat_map(Record::stalled_by_loss).collect();
        let mut changes = Vec::new();
        for record in self.records.values_mut() {
            record.follow_paths(&self.meters, &stalled_by_loss, now);
            record.end_if_over(now);
            if let Some(name) = record.job.uid.and_then(|uid| self.users.get(&uid)) {
                record.has_changed |= record.job.user != *name;
                record.job.user.clone_from(name);
            }
            if record.has_changed || elapsed(record.diagnosed, now) >= DIAGNOSE_EVERY {
                changes.extend(record.diagnose(&self.node, now));
            }
        }
        let kept = if self.records.len() > MAX_JOBS / 2 { Duration::ZERO } else { KEPT };
        let is_done = |it: &Record| {
            it.job.end_time.is_some()
                && elapsed(it.active, now) >= kept
                && it.save_by.is_none()
                && it.examining.is_empty()
        };
        let done = self.records.iter().filter(|(_, it)| is_done(it)).map(|(&serial, _)| serial);
        done.collect::<Vec<_>>().into_iter().for_each(|serial| self.forget(serial));
        changes
    }

    /// The stalled queue pairs, whose recovery should not wait for the next dump.
    pub(crate) fn stalled(&self) -> impl Iterator<Item = (String, u32)> {
        let open = self.records.values().flat_map(|record| record.open.values());
        let stalled = open.filter(|qp| qp.seen.stall.is_some_and(|it| !it.exhausted));
        stalled.map(|qp| (qp.seen.port.clone(), qp.seen.number))
    }

    /// The jobs to store now. With `all`, every live one too.
    pub(crate) fn take_unsaved(&mut self, now: SystemTime, all: bool) -> Vec<Job> {
        let take = |record: &mut Record| {
            let is_due = record.save_by.take_if(|time| all || *time <= now).is_some();
            if !(is_due || all && record.job.end_time.is_none()) {
                return None;
            }
            let mut job = record.view(MAX_KEPT_QUEUE_PAIRS);
            job.paths.retain(|path| path.time.is_some());
            Some(job)
        };
        self.records.values_mut().filter_map(take).collect()
    }

    pub(crate) fn take_examinations(&mut self, limit: usize, now: SystemTime) -> Vec<Examination> {
        let mut due = Vec::new();
        for (&job, record) in &mut self.records {
            let is_live = record.job.end_time.is_none();
            for path in record.job.paths.iter().filter(|path| is_due(path, is_live, now)) {
                if due.len() < limit
                    && let Ok(peer) = path.peer_address.parse()
                    && record.examining.insert((path.port.clone(), path.peer_address.clone()))
                {
                    due.push(Examination { job, port: path.port.clone(), peer });
                }
            }
        }
        due
    }

    pub(crate) fn examined(
        &mut self,
        done: Examination,
        found: Option<Diagnosis>,
        now: SystemTime,
    ) {
        let Some(record) = self.records.get_mut(&done.job) else { return };
        let name = (done.port, done.peer.to_string());
        record.examining.remove(&name);
        let is_it = |it: &&mut JobPath| (&it.port, &it.peer_address) == (&name.0, &name.1);
        let Some(path) = record.job.paths.iter_mut().find(is_it) else { return };
        let id = |it: &Option<Diagnosis>| it.as_ref().map(|it| it.id.clone());
        let found = found.or(path.diagnosis.clone());
        record.has_changed |= path.time.is_none() || id(&found) != id(&path.diagnosis);
        (path.time, path.diagnosis) = (Some(timestamp(now)), found);
    }

    /// The users whose names have not been asked for. Each keeps its number until [`Self::name_user`].
    pub(crate) fn take_unnamed(&mut self) -> BTreeSet<u32> {
        if self.users.len() >= MAX_USERS {
            self.users.clear();
        }
        let uids = self.records.values().filter_map(|record| record.job.uid);
        let unnamed: BTreeSet<_> = uids.filter(|uid| !self.users.contains_key(uid)).collect();
        self.users.extend(unnamed.iter().map(|&uid| (uid, uid.to_string())));
        unnamed
    }

    pub(crate) fn name_user(&mut self, uid: u32, name: String) {
        self.users.insert(uid, name);
    }
}

fn can_examine(peer: &str) -> bool {
    peer.parse::<IpAddr>().is_ok_and(|it| !it.is_unspecified())
}

/// The first fault that stops a path stays, since a queue pair may not outlive it.
fn is_due(path: &JobPath, is_live: bool, now: SystemTime) -> bool {
    let Some(since) = age(path.time, now) else { return true };
    let is_settled =
        path.diagnosis.as_ref().is_some_and(|it| is_path_fault(it) && !Id::PathLoss.is(it));
    let is_young = age(path.start_time, now) < Some(EXAMINE_FOR);
    let is_time = is_young && since >= seconds(3) || path.retransmits > 0 && since >= seconds(30);
    is_live
        && is_time
        && can_examine(&path.peer_address)
        && (!is_settled || path.retransmits > 0 && since >= seconds(30))
}

impl Record {
    /// A job that has connected again, or goes on regardless, is no longer held up by a queue pair
    /// that it has closed. Nor is a server by a client that it has lost.
    fn forget_outlived(&mut self, now: SystemTime) {
        if self.job.end_time.is_some() || !self.closed.iter().any(|qp| is_troubled(&qp.seen)) {
            return;
        }
        let mut reached: BTreeMap<&str, Option<SystemTime>> = BTreeMap::new();
        for seen in
            self.open.values().map(|qp| &qp.seen).filter(|it| it.has_moved && !is_troubled(it))
        {
            let latest = reached.entry(&seen.peer_address).or_default();
            *latest = own_time(seen.connect_time).max(*latest);
        }
        reached.remove("");
        let is_server = !self.job.listen_addresses.is_empty() && !self.holds[1].is_empty();
        let active = if is_server { Some(now) } else { own_time(self.job.progress_time) };
        for seen in self.closed.iter_mut().map(|qp| &mut qp.seen).filter(|it| is_troubled(it)) {
            let began = own_time(seen.stall.and_then(|it| it.start_time).or(seen.error_time));
            let is_replaced = reached.get(&*seen.peer_address).is_some_and(|&time| time > began);
            if is_replaced || active.and_then(|time| age(seen.close_time, time)) >= Some(OUTLIVED) {
                (seen.stall, seen.error_time, self.has_changed) = (None, None, true);
            }
        }
    }

    /// The port and the peer of each lossy path on which one of its queue pairs is stalled.
    fn stalled_by_loss(&self) -> impl Iterator<Item = (String, String)> {
        let is_lossy = |it: &&JobPath| it.diagnosis.as_ref().is_some_and(|it| Id::PathLoss.is(it));
        let has_stall = |path: &&JobPath| {
            let mut stalled = self.open.values().map(|qp| &qp.seen).filter(|it| it.stall.is_some());
            stalled.any(|it| (&it.port, &it.peer_address) == (&path.port, &path.peer_address))
        };
        let paths = self.job.paths.iter().filter(is_lossy).filter(has_stall);
        paths.map(|it| (it.port.clone(), it.peer_address.clone()))
    }

    /// Keeps an entry in `paths` for each peer with which there is trouble.
    fn follow_paths(
        &mut self,
        meters: &BTreeMap<(String, Option<u32>), Meter>,
        stalled_by_loss: &BTreeSet<(String, String)>,
        now: SystemTime,
    ) {
        let since = own_time(self.job.start_time).map_or(now, |start| start + seconds(1));
        let since = since.max(now.checked_sub(LOSS_WINDOW).unwrap_or(now));
        let lossy = |with_stalls: bool| {
            let ports = meters.iter().filter(|(name, _)| name.1.is_none());
            BTreeMap::from_iter(ports.filter_map(|(name, meter)| {
                let window = meter.after(since).filter(|it| with_stalls || !it.is_explained);
                let resent = window.clone().map(|it| it.timeouts.max(it.out_of_sequence));
                (resent.clone().filter(|&count| count > 0).count() >= LOSSY_READINGS).then(|| {
                    (&*name.0, (resent.sum::<u64>(), window.map(|it| it.packets).sum::<u64>()))
                })
            }))
        };
        let (unexplained, all) = (lossy(false), (!stalled_by_loss.is_empty()).then(|| lossy(true)));
        let failed = self.job.processes.iter().filter(|it| it.exit_status > Some(0));
        let failed: BTreeSet<_> = failed.map(|it| it.pid).collect();
        let mut wanted = BTreeMap::new();
        for qp in self.all() {
            let has_failed = qp.disconnect_time.is_none()
                && (qp.error_time.is_some()
                    || qp.connect_time.is_some() && failed.contains(&qp.pid));
            let has_moved = qp.state() == QueuePairState::Rts
                && qp.has_moved
                && own_time(qp.still_time) > Some(since);
            // A stall explains its port's retries, but the loss behind it slows the whole path.
            let is_shared =
                |_: &_| stalled_by_loss.contains(&(qp.port.clone(), qp.peer_address.clone()));
            let lossy = all.as_ref().filter(is_shared).unwrap_or(&unexplained);
            let loss = lossy.get(&*qp.port).filter(|_| has_moved && qp.stall.is_none());
            let start = match qp.stall {
                Some(stall) => stall.start_time,
                None if has_failed => qp.error_time.or(qp.close_time),
                None => loss.map(|_| timestamp(since)),
            };
            if let Some(start) = start {
                wanted.entry((&qp.port, &qp.peer_address)).or_insert((start, loss.copied()));
            }
        }
        for failure in self.job.failures.iter().filter(|it| it.recover_time.is_none()) {
            if let Some(start) = failure.time.filter(|_| failure.kind() != JobFailureKind::Rejected)
            {
                wanted.entry((&failure.port, &failure.peer_address)).or_insert((start, None));
            }
        }
        // Loss counts even on a path that cannot be examined.
        wanted.retain(|(_, peer), (_, loss)| can_examine(peer) || loss.is_some());
        let mut paths = self.job.paths.clone();
        let is_over = self.job.end_time.is_some();
        paths.retain_mut(|path| {
            let name = (path.port.clone(), path.peer_address.clone());
            let found = wanted.keys().find(|it| **it == (&name.0, &name.1)).copied();
            let Some((_, loss)) = found.and_then(|name| wanted.remove(&name)) else {
                return is_over;
            };
            (path.retransmits, path.packets) = loss.unwrap_or_default();
            true
        });
        let mut new: Vec<_> = wanted.into_iter().collect();
        new.sort_by_key(|(_, (start, _))| own_time(Some(*start)));
        new.truncate(MAX_PATHS.saturating_sub(paths.len()));
        let has_changed = !new.is_empty() || paths.len() != self.job.paths.len();
        paths.extend(new.into_iter().map(|((port, peer), (start, loss))| {
            let (retransmits, packets) = loss.unwrap_or_default();
            let (port, peer_address, start_time) = (port.clone(), peer.clone(), Some(start));
            let time = (!can_examine(peer)).then(|| timestamp(now));
            JobPath { port, peer_address, start_time, time, retransmits, packets, diagnosis: None }
        }));
        self.job.paths = paths;
        self.has_changed |= has_changed;
    }

    fn end_if_over(&mut self, now: SystemTime) {
        let holds = !self.open.is_empty() || self.holds.iter().any(|it| !it.is_empty());
        let processes = &self.job.processes;
        let have_exited =
            !processes.is_empty() && processes.iter().all(|it| it.exit_time.is_some());
        if !holds
            && self.job.end_time.is_none()
            && (have_exited || elapsed(self.active, now) >= UNUSED)
        {
            let exit = processes.iter().filter_map(|it| own_time(it.exit_time)).max();
            self.job.end_time = Some(timestamp(exit.unwrap_or(self.active).max(self.active)));
            (self.job.end_unseen, self.has_changed) = (self.is_unconfirmed, true);
            self.active = now;
        }
    }

    fn diagnose(&mut self, node: &str, now: SystemTime) -> Option<Change> {
        let (job, time) = (Some(self.view(MAX_KEPT_QUEUE_PAIRS)), Some(timestamp(now)));
        let report = JobReport { node: node.into(), time, job, ..JobReport::default() };
        let diagnosis = weft_diagnosis::job::explain(&[report], &[]);
        let is_connecting =
            self.all().any(|it| it.stall.is_some_and(|it| it.kind() == StallKind::Connecting));
        let is_held_up = is_fault(&diagnosis) || self.is_stalled || is_connecting;
        let (from, to) = match (self.job.end_time, is_held_up) {
            (None, false) => (self.job.state(), JobState::Running),
            (None, true) => (self.job.state(), JobState::Stalled),
            (Some(_), false) => (self.job.state(), JobState::Ended),
            (Some(_), true) => (self.job.state(), JobState::Failed),
        };
        if from != to
            || self.job.diagnosis_id != diagnosis.id
            || self.has_changed && self.job.end_time.is_some()
        {
            self.save_by = Some(now);
        } else if self.has_changed {
            self.save_by.get_or_insert(now + SAVE_WITHIN);
        }
        (self.has_changed, self.diagnosed) = (false, now);
        self.job.set_state(to);
        self.job.diagnosis_id.clone_from(&diagnosis.id);
        (from != to).then(|| Change { name: self.job.name.clone(), from, to, diagnosis })
    }
}
