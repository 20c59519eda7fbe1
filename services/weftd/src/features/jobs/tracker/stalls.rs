//! Tells a stalled queue pair from an idle one.
//!
//! Both are still. But a stalled one is sent again and again, which only its port counts. So it is
//! one that stopped as the port's retries began, or before retries that nothing else explains.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, SystemTime},
};

use weft_base::time::{own_duration, own_time, timestamp};
use weft_proto::v1::{JobQueuePair, QueuePairStall, QueuePairState, QueuePairType, StallKind};

use super::{
    Serial, Tracker, age, elapsed,
    meter::{Meter, SKEW, Sample},
    record::{QueuePair, Record, device_of},
    seconds,
};

const STILL: Duration = seconds(3);
/// A server that is busy with a launch can take seconds to accept.
const CONNECTING: Duration = seconds(5);
/// How long the first retry may take to be counted, unless the queue pair's timeout is longer.
const FIRST_RETRY: Duration = seconds(6);
/// A port's counters are read just after its queue pairs, so that reading is partly from before.
const SAME_POLL: Duration = Duration::from_millis(500);

impl Record {
    /// Its open queue pairs, and those that may have failed since their port was last read.
    pub(super) fn recent(&self, now: SystemTime) -> impl Iterator<Item = &JobQueuePair> {
        let closed = self.closed.iter().rev().take_while(move |qp| is_recent(qp, now));
        self.open.values().chain(closed).map(|qp| &qp.seen)
    }

    fn recent_mut(&mut self, now: SystemTime) -> impl Iterator<Item = &mut QueuePair> {
        let closed = self.closed.iter_mut().rev().take_while(move |qp| is_recent(qp, now));
        self.open.values_mut().chain(closed)
    }
}

fn is_recent(qp: &QueuePair, now: SystemTime) -> bool {
    age(qp.seen.close_time, now) < Some(SKEW)
}

/// How long it may be still before a retry is counted. An adapter may take four times the timeout,
/// which is 17 s with NCCL's default.
fn wait(qp: &JobQueuePair) -> Duration {
    (4 * own_duration(qp.ack_timeout) + SKEW).max(FIRST_RETRY)
}

/// The stalled queue pairs of one meter.
#[derive(Default)]
struct Suspects {
    jobs: BTreeSet<Serial>,
    /// Each peer's address, or a queue pair's number where that is not known.
    peers: BTreeSet<(String, u32)>,
    /// Another queue pair moves, or is not followed, and the retries could be its.
    is_shared: bool,
}

impl Tracker {
    pub(super) fn find_stalls(&mut self, now: SystemTime) {
        let devices = self.records.values().filter(|it| it.job.end_time.is_none());
        let hidden = devices.flat_map(|it| &it.job.devices).filter(|it| it.queue_pairs_hidden);
        let hidden: BTreeSet<_> = hidden.map(|it| it.name.clone()).collect();
        let mut suspects: BTreeMap<_, Suspects> = BTreeMap::new();
        let mut name = (String::new(), None);
        for (&serial, record) in &mut self.records {
            let mut has_changed = false;
            for qp in record.recent_mut(now).filter(|it| it.seen.r#type() == QueuePairType::Rc) {
                name.0.clone_from(&qp.seen.port);
                name.1 = qp.counter_set;
                let before = qp.seen.stall.map(|it| (it.kind, it.exhausted));
                let mut meter = self.meters.get_mut(&name);
                meter
                    .iter_mut()
                    .for_each(|it| it.longest_wait = it.longest_wait.max(wait(&qp.seen)));
                let device = device_of(&name.0);
                let is_shared =
                    name.1.is_none() && (self.shared.contains(device) || hidden.contains(device));
                if let Some(is_alone) = assess(qp, meter.as_deref(), is_shared, now) {
                    let peer = &qp.seen.peer_address;
                    let all = suspects.entry(name.clone()).or_default();
                    all.jobs.insert(serial);
                    all.peers
                        .insert((peer.clone(), if peer.is_empty() { qp.seen.number } else { 0 }));
                    all.is_shared |= !is_alone || is_shared;
                }
                has_changed |= before != qp.seen.stall.map(|it| (it.kind, it.exhausted));
            }
            record.has_changed |= has_changed;
            record.is_stalled = record.is_stalled && record.all().any(|it| it.stall.is_some());
        }
        for (name, all) in suspects {
            if let Some(sample) = self.meters.get_mut(&name).and_then(|it| it.samples.back_mut()) {
                sample.is_explained = true;
            }
            let sole = all.jobs.first().filter(|_| all.jobs.len() == 1 && !all.is_shared);
            let Some(record) = sole.and_then(|serial| self.records.get_mut(serial)) else {
                continue;
            };
            record.has_changed |= !std::mem::replace(&mut record.is_stalled, true);
            let own = record
                .recent_mut(now)
                .filter(|qp| (&qp.seen.port, qp.counter_set) == (&name.0, name.1));
            own.filter_map(|qp| qp.seen.stall.as_mut())
                .for_each(|it| it.certain |= all.peers.len() == 1);
        }
    }
}

/// Sets or clears a queue pair's stall. If the meter's retries may be its, says whether nothing else moves.
fn assess(
    qp: &mut QueuePair,
    meter: Option<&Meter>,
    is_shared: bool,
    now: SystemTime,
) -> Option<bool> {
    let seen = &mut qp.seen;
    if seen.connect_time.is_none() {
        let waits = seen.state() == QueuePairState::Init && seen.close_time.is_none();
        let is_late = |&since: &SystemTime| waits && elapsed(since, now) >= CONNECTING;
        if let Some(since) = qp.requested.filter(is_late) {
            let (kind, start_time) = (StallKind::Connecting.into(), Some(timestamp(since)));
            seen.stall =
                Some(QueuePairStall { kind, start_time, certain: true, ..Default::default() });
        }
        return None;
    }
    let (meter, still) = (meter?, own_time(seen.still_time.or(seen.connect_time))?);
    let is_alone = |since: SystemTime| meter.moved.is_none_or(|moved| moved <= since + SAME_POLL);
    if let Some(end) = own_time(seen.error_time.or(seen.close_time)) {
        let last = meter.after(end.checked_sub(SKEW)?).filter(|it| it.time < end + SKEW);
        let gave_up = last.clone().find(|it| it.exhausted > 0 && elapsed(it.time, now) < SKEW)?;
        // One that was idle, and was closed in the same second, did not fail.
        if seen.stall.is_none() && seen.error_time.is_none() && elapsed(still, end) > FIRST_RETRY {
            return None;
        }
        seen.send_psn?;
        seen.stall.get_or_insert_with(|| stall(still, last)).exhausted = true;
        return Some(is_alone(gave_up.time));
    }
    if meter.is_quiet(now) {
        seen.stall = None;
    }
    let (began, read) = (meter.retrying_since(now)?, own_time(seen.read_time)?);
    if seen.state() != QueuePairState::Rts || elapsed(still, read) < STILL {
        return None;
    }
    // Only retries that were counted while it was seen to be still can be its own.
    let retries = |since: SystemTime| {
        meter
            .after(since + SAME_POLL)
            .filter(move |it| it.has_retries() && it.time <= read + SAME_POLL)
    };
    let is_alone = retries(meter.moved.map_or(still, |moved| moved.max(still))).nth(1).is_some();
    let stopped_then = elapsed(began, still) <= SKEW && retries(still).nth(1).is_some();
    // Without the tracer, only the retries' period shows the timeout.
    let wait = wait(seen).max(seen.ack_timeout.map_or(meter.period(is_shared), |_| Duration::ZERO));
    if seen.stall.is_none() && (elapsed(still, began) > wait || !is_alone && !stopped_then) {
        return None;
    }
    let new = stall(still, retries(still));
    let known = seen.stall.get_or_insert(new);
    if new.retries > 0 {
        (known.kind, known.retries) = (new.kind, known.retries.max(new.retries));
    }
    Some(is_alone)
}

fn stall<'a>(start: SystemTime, samples: impl Iterator<Item = &'a Sample>) -> QueuePairStall {
    let (timeouts, not_ready) =
        samples.fold((0, 0), |(a, b), it| (a + it.timeouts, b + it.not_ready));
    let kind = if not_ready > timeouts { StallKind::ReceiverNotReady } else { StallKind::NoAnswer };
    let (start_time, retries) = (Some(timestamp(start)), timeouts.max(not_ready));
    QueuePairStall { kind: kind.into(), start_time, retries, ..Default::default() }
}
