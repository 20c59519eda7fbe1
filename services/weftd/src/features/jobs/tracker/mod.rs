//! Follows the node's jobs. It is fed readings and trace events, and has no I/O and no clock.

mod meter;
mod readings;
mod record;
#[cfg(test)]
mod simulation;
mod stalls;
#[cfg(test)]
mod tests;
mod trace;
mod verdicts;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
    time::{Duration, SystemTime},
};

use pbjson_types::Timestamp;
use weft_base::time::{own_time, timestamp};
use weft_host::owner::Process;
use weft_proto::v1::{Job, JobProcess, JobQueuePair};

use self::{meter::Meter, record::Record};
pub(crate) use self::{
    readings::{Holding, PortReading},
    record::{MAX_KEPT_QUEUE_PAIRS, summary},
    trace::{Setup, Traced},
    verdicts::Change,
};

/// Limit (Jobs): Jobs in memory.
/// Past it: New jobs are not followed, and answers say so.
pub(crate) const MAX_JOBS: usize = 2048;
/// Limit (Jobs): Open queue pairs of all jobs.
/// Past it: New queue pairs are not followed, and answers say so.
pub(crate) const MAX_QUEUE_PAIRS: usize = 65_536;
/// Limit (Jobs): Closed queue pairs in memory, shared equally among the jobs.
/// Past it: The job's oldest without a fault is dropped.
const MAX_CLOSED: usize = 32_768;

/// The owner of an object.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Who {
    Process(Arc<Process>),
    Module(String),
}

/// A device's name and a queue pair's number.
type Key = (Arc<str>, u32);
/// Counts up, in the order in which jobs are seen.
type Serial = u64;

#[derive(Default)]
pub(crate) struct Tracker {
    node: String,
    ids: fastrand::Rng,
    next: Serial,
    /// The live jobs, and those that have just ended.
    records: BTreeMap<Serial, Record>,
    by_name: HashMap<String, Serial>,
    /// By pid and start.
    by_process: HashMap<(u32, u64), Serial>,
    by_queue_pair: HashMap<Key, Serial>,
    /// By port, and by the id of a set of counters or `None` for the port's own.
    meters: BTreeMap<(String, Option<u32>), Meter>,
    /// The devices with reliable queue pairs that are no job's.
    shared: BTreeSet<Arc<str>>,
    cm_ids: BTreeMap<u64, trace::CmTrace>,
    setups: Vec<Setup>,
    users: HashMap<u32, String>,
    /// When something was last left out for lack of room.
    overflow: Option<SystemTime>,
}

impl Tracker {
    pub(super) fn new(node: &str, seed: u64) -> Self {
        Self { node: node.into(), ids: fastrand::Rng::with_seed(seed), ..Self::default() }
    }

    /// Goes on with a job that an earlier run of weftd left live.
    pub(super) fn restore(&mut self, job: Job, saved: SystemTime) {
        let (serial, record) = (self.next, Record::restored(job, saved));
        self.next += 1;
        self.by_name.insert(record.job.name.clone(), serial);
        let processes = record.job.processes.iter();
        self.by_process.extend(processes.map(|it| ((it.pid, it.start_ticks), serial)));
        self.by_queue_pair.extend(record.open.keys().map(|key| (key.clone(), serial)));
        self.records.insert(serial, record);
    }

    pub(super) fn is_empty(&self) -> bool {
        self.records.is_empty()
    }

    pub(super) fn has_overflowed(&self, now: SystemTime) -> bool {
        self.overflow.is_some_and(|time| elapsed(time, now) < Duration::from_secs(600))
    }

    /// Every job in memory, without its details.
    pub(super) fn summaries(&self) -> impl Iterator<Item = Job> {
        self.records.values().map(Record::summary)
    }

    /// The latest job with this id or name, or with this process.
    pub(super) fn find(&self, name: &str, pid: Option<u32>) -> Option<Job> {
        Some(self.latest(name, pid)?.view(usize::MAX))
    }

    /// The ports and numbers of a job's open queue pairs.
    pub(super) fn open_of(&self, name: &str, pid: Option<u32>) -> Vec<(String, u32)> {
        let open = self.latest(name, pid).into_iter().flat_map(|it| it.open.values());
        open.map(|qp| (qp.seen.port.clone(), qp.seen.number)).collect()
    }

    /// The jobs that have a queue pair that is `wanted`, with only those.
    pub(super) fn having(&self, wanted: impl Fn(&JobQueuePair) -> bool) -> Vec<Job> {
        let part = |record: &Record| {
            let queue_pairs: Vec<_> = record.all().filter(|it| wanted(it)).cloned().collect();
            (!queue_pairs.is_empty()).then(|| Job { queue_pairs, ..record.view(0) })
        };
        self.records.values().filter_map(part).collect()
    }

    fn latest(&self, name: &str, pid: Option<u32>) -> Option<&Record> {
        self.records.values().rfind(|Record { job, .. }| {
            job.id == name || job.name == name || job.processes.iter().any(|it| Some(it.pid) == pid)
        })
    }

    /// The record of an owner's job, which is begun if there is none. `None` if there is no room.
    fn record_of(&mut self, who: &Who, now: SystemTime) -> Option<(Serial, &mut Record)> {
        let (name, process) = match who {
            Who::Process(process) => (process.job.clone(), Some(process)),
            Who::Module(module) => (format!("kernel:{module}"), None),
        };
        let is_live = |serial: &Serial| self.records[serial].job.end_time.is_none();
        // An event can come after its job has ended.
        let known = process.and_then(|process| {
            let serial = *self.by_process.get(&(process.pid, process.start_ticks))?;
            (is_live(&serial) || self.records[&serial].has_exited(process.pid)).then_some(serial)
        });
        // A Slurm job goes on with its next step.
        let named = self.by_name.get(&name).filter(|it| is_live(it) || name.starts_with("slurm:"));
        let serial = match known.or(named.copied()) {
            Some(serial) => serial,
            None if self.records.len() >= MAX_JOBS => {
                self.overflow = Some(now);
                return None;
            }
            None => {
                let id = format!("{:012x}", self.ids.u64(..1 << 48));
                self.records.insert(self.next, Record::new(id, &name, now));
                self.by_name.insert(name, self.next);
                self.next += 1;
                self.next - 1
            }
        };
        let record = self.records.get_mut(&serial)?;
        record.active = record.active.max(now);
        if let Some(process) = process.filter(|_| known.is_none()) {
            let JobProcess { pid, start_ticks, .. } =
                record.add_process(process).unwrap_or_default();
            self.by_process.remove(&(pid, start_ticks));
            self.by_process.insert((process.pid, process.start_ticks), serial);
        }
        Some((serial, record))
    }

    /// The open queue pair with this key, which is added to its owner's job if it is new.
    fn open(&mut self, key: &Key, who: Option<&Who>, now: SystemTime) -> Option<&mut Record> {
        if let Some(serial) = self.by_queue_pair.get(key) {
            return self.records.get_mut(serial);
        }
        if self.by_queue_pair.len() >= MAX_QUEUE_PAIRS {
            self.overflow = Some(now);
            return None;
        }
        let (serial, record) = self.record_of(who?, now)?;
        record.add_queue_pair(key.clone(), who?.pid(), now);
        self.by_queue_pair.insert(key.clone(), serial);
        self.records.get_mut(&serial)
    }

    fn close(&mut self, key: &Key, now: SystemTime) {
        let room = (MAX_CLOSED / self.records.len().max(1)).min(MAX_KEPT_QUEUE_PAIRS);
        let serial = self.by_queue_pair.remove(key);
        if let Some(record) = serial.and_then(|serial| self.records.get_mut(&serial)) {
            record.close(key, now, room);
        }
    }

    fn forget(&mut self, serial: Serial) {
        let Some(Record { job, open, .. }) = self.records.remove(&serial) else { return };
        if self.by_name.get(&job.name) == Some(&serial) {
            self.by_name.remove(&job.name);
        }
        for process in job.processes.iter().map(|it| (it.pid, it.start_ticks)) {
            if self.by_process.get(&process) == Some(&serial) {
                self.by_process.remove(&process);
            }
        }
        for key in open.keys() {
            self.by_queue_pair.remove(key);
        }
    }
}

impl Who {
    fn pid(&self) -> u32 {
        if let Self::Process(process) = self { process.pid } else { 0 }
    }
}

/// Zero if the clock has been set back.
fn elapsed(since: SystemTime, now: SystemTime) -> Duration {
    now.duration_since(since).unwrap_or_default()
}

fn age(time: Option<Timestamp>, now: SystemTime) -> Option<Duration> {
    Some(elapsed(own_time(time)?, now))
}

/// Sets a time unless it is set, and says whether it did.
fn mark(time: &mut Option<Timestamp>, now: SystemTime) -> bool {
    let is_new = time.is_none();
    time.get_or_insert(timestamp(now));
    is_new
}

const fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}
