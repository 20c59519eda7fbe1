//! What is kept of one job. Every list in it has a bound.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    net::SocketAddr,
    sync::Arc,
    time::SystemTime,
};

use weft_base::time::{own_time, timestamp};
use weft_host::owner::Process;
use weft_proto::v1::{
    Job, JobFailure, JobFailureKind, JobProcess, JobQueuePair, JobState, QueuePairState,
    QueuePairType, StallKind,
};

use super::{Key, mark};

/// Limit (Jobs): Closed queue pairs in memory, per job.
/// Past it: The oldest without a fault is dropped.
///
/// Limit (Jobs): Queue pairs in a job's stored record.
/// Past it: Those with a fault are kept first, and then the open ones.
pub(crate) const MAX_KEPT_QUEUE_PAIRS: usize = 512;
/// Limit (Jobs): Processes per job.
/// Past it: Ended processes are dropped first.
const MAX_PROCESSES: usize = 512;
/// Limit (Jobs): Kinds of failure per job.
/// Past it: Failures that the job has overcome are dropped first.
const MAX_FAILURES: usize = 64;
/// Limit (Jobs): Listed peers per job.
/// Past it: Later peers are left out.
const MAX_ADDRESSES: usize = 16;
/// A sender that is this few packets behind its furthest has gone back to send them again.
const MAX_REWIND: u32 = 1 << 16;
const PSN_MASK: u32 = 0xff_ffff;

pub(super) struct Record {
    /// Without its queue pairs.
    pub(super) job: Job,
    pub(super) open: BTreeMap<Key, QueuePair>,
    /// Oldest first.
    pub(super) closed: VecDeque<QueuePair>,
    /// The devices on which it has a context or a region, and those on which it has an rdma_cm id.
    pub(super) holds: [BTreeSet<Arc<str>>; 2],
    /// The devices on which it has had a queue pair that can be connected.
    pub(super) visible: BTreeSet<Arc<str>>,
    /// When it was last known to use RDMA.
    pub(super) active: SystemTime,
    /// It is from the history, and has not been seen since.
    pub(super) is_unconfirmed: bool,
    /// The port's retries are this job's, though perhaps of any of its peers.
    pub(super) is_stalled: bool,
    /// Since it was last diagnosed. Progress is no change.
    pub(super) has_changed: bool,
    pub(super) diagnosed: SystemTime,
    /// When what is not stored yet has to be.
    pub(super) save_by: Option<SystemTime>,
    /// The ports and peers whose paths are being examined.
    pub(super) examining: BTreeSet<(String, String)>,
    /// A container of a pod that is known only by its UID.
    pub(super) unnamed_container: Option<String>,
}

#[derive(Default)]
pub(super) struct QueuePair {
    pub(super) seen: JobQueuePair,
    /// The set of counters that it is bound to.
    pub(super) counter_set: Option<u32>,
    /// Since when its rdma_cm id has been connecting or connected.
    pub(super) requested: Option<SystemTime>,
    /// Its program has put it into the error state.
    pub(super) is_flushed: bool,
}

impl Record {
    pub(super) fn new(id: String, name: &str, now: SystemTime) -> Self {
        let (start_time, state) = (Some(timestamp(now)), JobState::Running.into());
        Self {
            job: Job { id, name: name.into(), start_time, state, ..Job::default() },
            open: BTreeMap::new(),
            closed: VecDeque::new(),
            holds: Default::default(),
            visible: BTreeSet::new(),
            active: now,
            is_unconfirmed: false,
            is_stalled: false,
            has_changed: true,
            diagnosed: now,
            save_by: None,
            examining: BTreeSet::new(),
            unnamed_container: None,
        }
    }

    pub(super) fn restored(mut job: Job, saved: SystemTime) -> Self {
        let queue_pairs = std::mem::take(&mut job.queue_pairs);
        // Those that were not stored are counted again when they are seen.
        let stored = queue_pairs.iter().filter(|it| it.close_time.is_none()).count() as u64;
        job.total_queue_pairs -=
            u64::from(job.open_queue_pairs).saturating_sub(stored).min(job.total_queue_pairs);
        let is_stalled = job.state() == JobState::Stalled;
        let mut record =
            Self { job, is_stalled, is_unconfirmed: true, ..Self::new(String::new(), "", saved) };
        for seen in queue_pairs {
            let key: Key = (device_of(&seen.port).into(), seen.number);
            record.visible.extend(is_connectable(&seen).then(|| key.0.clone()));
            let qp = QueuePair { seen, ..QueuePair::default() };
            match qp.seen.close_time {
                Some(_) => record.closed.push_back(qp),
                None => drop(record.open.insert(key, qp)),
            }
        }
        record
    }

    pub(super) fn all(&self) -> impl Iterator<Item = &JobQueuePair> {
        self.open.values().chain(self.closed.iter().rev()).map(|qp| &qp.seen)
    }

    /// With at most `limit` queue pairs, those in trouble first.
    pub(super) fn view(&self, limit: usize) -> Job {
        let (troubled, others) = (self.all().filter(|it| is_troubled(it)), self.all());
        let kept = troubled.chain(others.filter(|it| !is_troubled(it))).take(limit);
        let open_queue_pairs = self.open.len() as u32;
        Job { queue_pairs: kept.cloned().collect(), open_queue_pairs, ..self.job.clone() }
    }

    pub(super) fn summary(&self) -> Job {
        summary(self.view(0))
    }

    pub(super) fn has_exited(&self, pid: u32) -> bool {
        self.job.processes.iter().any(|it| it.pid == pid && it.exit_time.is_some())
    }

    /// Gives the process that had to make room.
    pub(super) fn add_process(&mut self, process: &Process) -> Option<JobProcess> {
        let Process { pid, start_ticks, ref command, uid, memlock_limit, .. } = *process;
        let job = &mut self.job;
        if job.uid.is_none() {
            (job.uid, job.user, job.command) = (Some(uid), uid.to_string(), command.clone());
            self.unnamed_container.clone_from(&process.unnamed_container);
        }
        let command = command.clone();
        job.processes.push(JobProcess {
            pid,
            start_ticks,
            command,
            memlock_limit,
            ..Default::default()
        });
        (job.end_time, self.has_changed) = (None, true);
        let oldest = || job.processes.iter().position(|it| it.exit_time.is_some()).unwrap_or(0);
        let surplus = (job.processes.len() > MAX_PROCESSES).then(oldest);
        surplus.map(|at| job.processes.remove(at))
    }

    pub(super) fn add_queue_pair(&mut self, key: Key, pid: u32, now: SystemTime) {
        let create_time = Some(timestamp(now));
        let seen = JobQueuePair { number: key.1, pid, create_time, ..Default::default() };
        self.open.insert(key, QueuePair { seen, ..QueuePair::default() });
        self.job.total_queue_pairs += 1;
        self.has_changed = true;
    }

    pub(super) fn close(&mut self, key: &Key, now: SystemTime, room: usize) {
        let Some(mut qp) = self.open.remove(key) else { return };
        // One that went while weftd was away was last known to be there when it was stored.
        let now = if self.is_unconfirmed { self.active } else { now };
        qp.seen.close_time = Some(timestamp(now));
        (self.active, self.has_changed) = (self.active.max(now), true);
        self.closed.push_back(qp);
        while self.closed.len() > room {
            // The first to go wrong matters most, and the latest may be about to.
            let older = self.closed.len() / 2;
            let calm = self.closed.iter().take(older).position(|qp| !is_troubled(&qp.seen));
            self.closed.remove(calm.unwrap_or(older));
        }
    }

    /// The one that was last closed under this key.
    pub(super) fn last_closed(&mut self, (device, number): &Key) -> Option<&mut QueuePair> {
        let is_it = |it: &JobQueuePair| it.number == *number && device_of(&it.port) == &**device;
        self.closed.iter_mut().rfind(|qp| is_it(&qp.seen))
    }

    /// Notes a queue pair's state, from a reading or from its program's call.
    pub(super) fn set_state(&mut self, key: &Key, state: QueuePairState, now: SystemTime) {
        let Some(QueuePair { seen, is_flushed, .. }) = self.open.get_mut(key) else { return };
        self.has_changed |= seen.state() != state;
        seen.set_state(state);
        if is_connectable(seen) && self.visible.insert(key.0.clone()) {
            let devices = self.job.devices.iter_mut().filter(|it| *it.name == *key.0);
            devices.for_each(|device| device.queue_pairs_hidden = false);
        }
        let is_ready = matches!(state, QueuePairState::Rtr | QueuePairState::Rts);
        if is_ready && seen.peer_number != 0 && mark(&mut seen.connect_time, now) {
            seen.stall.take_if(|it| it.kind() == StallKind::Connecting);
            let peer = seen.peer_address.clone();
            self.reached(&peer, now);
        } else if state == QueuePairState::Error && !*is_flushed && seen.connect_time.is_some() {
            mark(&mut seen.error_time, now);
        }
    }

    /// Gives a queue pair the addresses of its rdma_cm id.
    pub(super) fn set_addresses(&mut self, key: &Key, local: SocketAddr, peer: SocketAddr) {
        let Some(qp) = self.open.get_mut(key).filter(|qp| qp.seen.peer_service == 0) else {
            return;
        };
        let seen = &mut qp.seen;
        seen.local_address = local.ip().to_canonical().to_string();
        seen.peer_address = peer.ip().to_canonical().to_string();
        (seen.peer_service, self.has_changed) = (peer.port().into(), true);
        add_address(&mut self.job.peers, &seen.peer_address);
    }

    /// A connection to `peer` has been made, so earlier attempts no longer matter.
    pub(super) fn reached(&mut self, peer: &str, now: SystemTime) {
        add_address(&mut self.job.peers, peer);
        for failure in
            self.job.failures.iter_mut().filter(|it| !peer.is_empty() && it.peer_address == peer)
        {
            if own_time(failure.last_time) <= Some(now) {
                self.has_changed |= mark(&mut failure.recover_time, now);
            }
        }
    }

    pub(super) fn fail(&mut self, kind: JobFailureKind, failure: JobFailure, now: SystemTime) {
        let time = Some(timestamp(now));
        let mut new = JobFailure { kind: kind.into(), time, last_time: time, count: 1, ..failure };
        let failures = &mut self.job.failures;
        let is_repeat = |it: &JobFailure| {
            (it.kind, it.code, &it.port, &it.peer_address, it.peer_service)
                == (new.kind, new.code, &new.port, &new.peer_address, new.peer_service)
        };
        if let Some(old) = failures.iter().position(is_repeat).map(|at| failures.remove(at)) {
            new.count += old.count;
            // One that the job had got over begins anew.
            if old.recover_time.is_none()
                && own_time(self.job.progress_time) <= own_time(old.last_time)
            {
                new.time = old.time;
            }
        }
        if failures.len() == MAX_FAILURES {
            let over = failures.iter().position(|it| it.recover_time.is_some());
            failures.remove(over.unwrap_or(MAX_FAILURES / 2));
        }
        add_address(&mut self.job.peers, &new.peer_address);
        failures
            .insert(failures.partition_point(|it| own_time(it.time) <= own_time(new.time)), new);
        self.has_changed = true;
    }
}

impl QueuePair {
    /// Notes its sequence numbers. If they have moved, gives the number of packets sent.
    pub(super) fn advance(
        &mut self,
        send: Option<u32>,
        receive: Option<u32>,
        now: SystemTime,
    ) -> Option<u32> {
        let seen = &mut self.seen;
        let step = |old: Option<u32>, new: Option<u32>| Some(new?.wrapping_sub(old?) & PSN_MASK);
        let has_gone_back = step(send, seen.send_psn).is_some_and(|back| back < MAX_REWIND);
        let send = if has_gone_back { seen.send_psn } else { send.or(seen.send_psn) };
        let sent = step(seen.send_psn, send).unwrap_or(0);
        let has_moved = sent > 0 || step(seen.receive_psn, receive) > Some(0);
        (seen.send_psn, seen.receive_psn, seen.read_time) = (send, receive, Some(timestamp(now)));
        if has_moved || seen.still_time.is_none() {
            seen.still_time = seen.read_time;
        }
        seen.has_moved |= has_moved;
        has_moved.then_some(sent)
    }
}

/// A job as a list has it.
pub(crate) fn summary(job: Job) -> Job {
    let (queue_pairs, processes, failures, paths) = Default::default();
    Job { queue_pairs, processes, failures, paths, ..job }
}

fn is_connectable(qp: &JobQueuePair) -> bool {
    matches!(qp.r#type(), QueuePairType::Rc | QueuePairType::Uc)
}

pub(super) fn is_troubled(qp: &JobQueuePair) -> bool {
    qp.stall.is_some() || qp.error_time.is_some() && qp.disconnect_time.is_none()
}

pub(super) fn add_address(addresses: &mut Vec<String>, address: &str) {
    if addresses.len() < MAX_ADDRESSES
        && !address.is_empty()
        && !addresses.iter().any(|it| it == address)
    {
        addresses.push(address.into());
    }
}

pub(super) fn device_of(port: &str) -> &str {
    port.rsplit_once(':').map_or(port, |(device, _)| device)
}

/// From `enum ib_qp_type`.
pub(super) fn type_of(number: u32) -> QueuePairType {
    match number {
        2 => QueuePairType::Rc,
        3 => QueuePairType::Uc,
        4 => QueuePairType::Ud,
        _ => QueuePairType::Other,
    }
}

/// From `enum ib_qp_state`, which the API's enum follows.
pub(super) fn state_of(number: u32) -> QueuePairState {
    QueuePairState::try_from(number.saturating_add(1).cast_signed()).unwrap_or_default()
}
