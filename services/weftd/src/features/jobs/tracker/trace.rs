//! What the tracer tells the tracker.

use std::{
    net::{Ipv6Addr, SocketAddr},
    time::{Duration, SystemTime},
};

use weft_base::time::{duration_to_proto, own_time, timestamp};
use weft_proto::v1::{
    JobFailure, JobFailureKind, JobGid, QueuePairState, StallKind, TraceCmKind, TraceCmStep,
    TraceEvent, TraceProcess, TraceQpModified, trace_event::Detail,
};

use super::{
    Key, Tracker, Who, mark,
    record::{Record, state_of, type_of},
};

/// rdma_cm ids whose set-up is under way.
const MAX_CM_IDS: usize = 16_384;
/// Finished set-ups that wait to become spans.
///
/// Limit (Jobs): Spans of jobs' connections per second.
/// Past it: The rest are dropped.
const MAX_SETUPS: usize = 256;
const MAX_STEPS: usize = 8;
/// The year 10000. A duration can be added to any earlier time.
const END_OF_TIME: i64 = 253_402_300_800;

/// An event, with what the node's files add to it.
pub(crate) struct Traced {
    pub(crate) event: TraceEvent,
    pub(crate) who: Who,
    /// The GID that it names.
    pub(crate) gid: Option<JobGid>,
    /// The port's LID, on InfiniBand.
    pub(crate) lid: Option<u16>,
}

/// The steps of one rdma_cm id so far.
pub(super) type CmTrace = Vec<(TraceCmKind, SystemTime)>;

/// How one rdma_cm connection was set up, or failed to be.
pub(crate) struct Setup {
    pub(crate) job: String,
    pub(crate) peer: SocketAddr,
    pub(crate) steps: Vec<(TraceCmKind, SystemTime)>,
    pub(crate) has_failed: bool,
}

impl Tracker {
    pub(crate) fn see_event(&mut self, traced: &Traced) -> Option<()> {
        let Traced { event, who, .. } = traced;
        event.time.filter(|time| (0..END_OF_TIME).contains(&time.seconds))?;
        let (now, key) = (own_time(event.time)?, |number| (event.device.as_str().into(), number));
        let failure =
            JobFailure { pid: who.pid(), port: event.device.clone(), ..Default::default() };
        let (_, record) = self.record_of(who, now)?;
        record.is_unconfirmed = false;
        if own_time(record.job.start_time) > Some(now) {
            record.job.start_time = event.time;
        }
        event.process.iter().for_each(|process| record.see_traced(process, now));
        match event.detail.as_ref()? {
            Detail::QpModified(call) if call.qp_number != 0 => {
                self.modified(&key(call.qp_number), call, traced, now)?;
            }
            Detail::QpModified(_) => {}
            Detail::QpDestroyed(destroyed) => {
                let key = key(destroyed.qp_number);
                self.close(&key, now);
                let qp = self.record_of(who, now)?.1.last_closed(&key)?;
                qp.seen.close_time = event.time;
                qp.seen.closed_by_program = event.process.as_ref()?.exit_status.is_none();
            }
            Detail::QpError(error) => {
                let (code, queue_pair) = (error.event.cast_signed(), error.qp_number);
                let failure = JobFailure { code, queue_pair, ..failure };
                record.fail(JobFailureKind::QueuePairEvent, failure, now);
            }
            Detail::RegistrationFailed(call) => {
                let (code, bytes) = (call.error.cast_signed(), call.size_bytes);
                let pinned_bytes = event.process.as_ref()?.pinned_bytes;
                let failure = JobFailure { code, bytes, pinned_bytes, ..failure };
                record.fail(JobFailureKind::RegisterMemory, failure, now);
            }
            Detail::CmStep(step) => self.stepped(&key(step.qp_number), step, who, now)?,
        }
        Some(())
    }

    fn modified(
        &mut self,
        key: &Key,
        call: &TraceQpModified,
        traced: &Traced,
        now: SystemTime,
    ) -> Option<()> {
        let state = call.state.map(state_of).filter(|_| call.error == 0);
        if state == Some(QueuePairState::Reset) {
            self.close(key, now);
            return self
                .record_of(&traced.who, now)?
                .1
                .last_closed(key)
                .map(|qp| qp.seen.closed_by_program = true);
        }
        let record = self.open(key, Some(&traced.who), now)?;
        let qp = record.open.get_mut(key)?;
        let seen = &mut qp.seen;
        seen.port = format!("{}:{}", key.0, call.port);
        seen.set_type(type_of(call.qp_type));
        seen.peer_number = call.peer_qp_number.unwrap_or(seen.peer_number);
        seen.mtu = call.mtu.unwrap_or(seen.mtu);
        // 0 means that it never sends again.
        if let Some(exponent @ 1..32) = call.timeout {
            seen.ack_timeout = Some(duration_to_proto(Duration::from_nanos(4096 << exponent)));
        }
        if let Some(path) = &call.path {
            (seen.gid, seen.traffic_class) = (traced.gid.clone(), Some(path.traffic_class));
            // rdma_cm's addresses are better than LIDs, since a path can be examined with them.
            if seen.peer_service == 0 {
                let gid =
                    |text: &str| Some(text.parse::<Ipv6Addr>().ok()?.to_canonical().to_string());
                let own = gid(&path.local_gid).or(traced.gid.clone().map(|it| it.address));
                let (local, peer) = match path.peer_lid {
                    0 => (own, gid(&path.peer_gid)),
                    lid => (traced.lid.map(|it| format!("lid:{it}")), Some(format!("lid:{lid}"))),
                };
                (seen.local_address, seen.peer_address) =
                    (local.unwrap_or_default(), peer.unwrap_or_default());
            }
        }
        if call.error != 0 {
            // Programs probe for features with calls that fail. Only the step to a peer matters.
            call.path.as_ref()?;
            let failure = JobFailure {
                code: call.error.cast_signed(),
                pid: seen.pid,
                port: seen.port.clone(),
                peer_address: seen.peer_address.clone(),
                queue_pair: seen.number,
                gid: seen.gid.clone(),
                ..JobFailure::default()
            };
            record.fail(JobFailureKind::ModifyQueuePair, failure, now);
            return Some(());
        }
        let psn = |known: Option<u32>, first: Option<u32>| known.or(first.map(|it| it & 0xff_ffff));
        (seen.send_psn, seen.receive_psn) =
            (psn(seen.send_psn, call.sq_psn), psn(seen.receive_psn, call.rq_psn));
        qp.is_flushed |= state == Some(QueuePairState::Error);
        if qp.is_flushed {
            seen.error_time.take_if(|it| own_time(Some(*it)) >= Some(now));
        }
        // A reading may have seen a later state already, but not the peer's address or the way there.
        let (state, read, peer) = (state?, seen.state(), seen.peer_address.clone());
        if call.path.is_some() {
            record.reached(&peer, now);
        }
        record.set_state(key, state, now);
        record.open.get_mut(key).map(|qp| qp.seen.set_state(state.max(read)))
    }

    fn stepped(&mut self, key: &Key, step: &TraceCmStep, who: &Who, now: SystemTime) -> Option<()> {
        use TraceCmKind::*;

        let (kind, peer) = (step.kind(), step.peer_address.parse::<SocketAddr>().ok()?);
        let steps = self.add_step(step, now);
        // The kernel's own queue pairs are not traced, so this is the first news of one.
        if matches!((who, kind), (Who::Module(_), ConnectCalled | AcceptCalled)) && key.1 != 0 {
            self.open(key, Some(who), now)?.open.get_mut(key)?.seen.port =
                format!("{}:{}", key.0, step.port);
        }
        let (_, record) = self.record_of(who, now)?;
        if let Ok(local) = step.local_address.parse() {
            record.set_addresses(key, local, peer);
        }
        let qp = match record.open.contains_key(key) {
            true => record.open.get_mut(key),
            false => record.last_closed(key),
        };
        match (kind, qp) {
            (ConnectCalled, Some(qp)) => qp.requested = Some(now),
            (Rejected, Some(qp)) => {
                qp.seen.stall.take_if(|it| it.kind() == StallKind::Connecting);
                qp.seen.disconnect_time = Some(timestamp(now));
                qp.seen.set_state(QueuePairState::Error);
            }
            (Disconnected | DisconnectCalled, Some(qp)) => {
                _ = mark(&mut qp.seen.disconnect_time, now);
            }
            _ => {}
        }
        record.has_changed = true;
        let peer_address = peer.ip().to_canonical().to_string();
        let failed = match kind {
            AddrError => Some(JobFailureKind::ResolveAddress),
            RouteError => Some(JobFailureKind::ResolveRoute),
            Rejected => Some(JobFailureKind::Rejected),
            Unreachable | ConnectError => Some(JobFailureKind::Connect),
            Established | ConnectResponse => None,
            _ => return Some(()),
        };
        // A client that gives up is no failure of its server.
        let is_server = steps.iter().any(|it| matches!(it.0, ConnectRequest | AcceptCalled));
        match failed {
            Some(_) if is_server => {}
            Some(failed) => {
                let failure = JobFailure {
                    code: step.status.saturating_abs(),
                    pid: who.pid(),
                    port: if step.port == 0 {
                        String::new()
                    } else {
                        format!("{}:{}", key.0, step.port)
                    },
                    peer_address,
                    peer_service: peer.port().into(),
                    queue_pair: key.1,
                    ..JobFailure::default()
                };
                record.fail(failed, failure, now);
            }
            None => record.reached(&peer_address, now),
        }
        let job = record.job.name.clone();
        self.cm_ids.remove(&step.id);
        if self.setups.len() < MAX_SETUPS {
            self.setups.push(Setup { job, peer, steps, has_failed: failed.is_some() });
        }
        Some(())
    }

    /// Gives the id's steps, this one included.
    fn add_step(&mut self, step: &TraceCmStep, now: SystemTime) -> CmTrace {
        use TraceCmKind::*;

        if matches!(step.kind(), Disconnected | DisconnectCalled | TimewaitExit | RejectCalled) {
            return self.cm_ids.remove(&step.id).unwrap_or_default();
        }
        if self.cm_ids.len() >= MAX_CM_IDS {
            self.cm_ids.pop_first();
        }
        let steps = self.cm_ids.entry(step.id).or_default();
        // Ids are used again.
        if matches!(step.kind(), AddrResolved | AddrError | ConnectRequest)
            || steps.len() == MAX_STEPS
        {
            steps.clear();
        }
        steps.push((step.kind(), now));
        steps.clone()
    }

    pub(crate) fn take_setups(&mut self) -> Vec<Setup> {
        std::mem::take(&mut self.setups)
    }
}

impl Record {
    fn see_traced(&mut self, traced: &TraceProcess, now: SystemTime) {
        let Some(process) = self.job.processes.iter_mut().rfind(|it| it.pid == traced.pid) else {
            return;
        };
        if let Some(limit) = traced.memlock_limit_bytes {
            process.memlock_limit = (limit != u64::MAX && !traced.memlock_exempt).then_some(limit);
        }
        if let Some(status) = traced.exit_status {
            process.exit_signal = status & 0x7f;
            process.exit_status = (process.exit_signal == 0).then_some(status >> 8 & 0xff);
            (process.exit_time, self.has_changed) = (Some(timestamp(now)), true);
        }
    }
}
