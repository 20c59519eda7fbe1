//! What polling tells the tracker.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    sync::Arc,
    time::{Duration, SystemTime},
};

use nix::libc::ENODEV;
use weft_base::time::{own_time, timestamp};
use weft_host::{
    netlink::resources::{CmId, CounterSet, QueuePair},
    owner::Stat,
};
use weft_proto::v1::{JobDevice, JobFailure, JobFailureKind, QueuePairState, QueuePairType};

use super::{
    Key, Tracker, Who, age, mark,
    record::{add_address, device_of, state_of, type_of},
    seconds,
};

/// How long after a pod has started its name is still looked for.
const NAMING: Duration = seconds(30);

/// A job's contexts and regions on one device.
#[derive(Clone, Copy, Default)]
pub(crate) struct Holding {
    pub(crate) contexts: u32,
    pub(crate) regions: u32,
    pub(crate) region_bytes: u64,
}

/// What could not be read is `None`.
#[derive(Default)]
pub(crate) struct PortReading {
    pub(crate) is_active: Option<bool>,
    pub(crate) counters: Option<BTreeMap<String, u64>>,
    /// The last attempt to read the counters failed.
    pub(crate) is_refused: bool,
    /// Why it is not active, if that is not its link.
    pub(crate) error: i32,
}

/// How long a device may take to go, once its port is down.
const REMOVAL: Duration = seconds(10);

impl Tracker {
    /// Every context and region of a device.
    pub(crate) fn see_holdings(
        &mut self,
        device: &Arc<str>,
        has_devx: bool,
        holdings: &[(Who, Holding)],
        now: SystemTime,
    ) {
        let mut sums = BTreeMap::new();
        for (who, holding) in holdings {
            let Some((serial, _)) = self.record_of(who, now) else { continue };
            let sum: &mut JobDevice = sums.entry(serial).or_default();
            sum.contexts += holding.contexts;
            sum.regions += holding.regions;
            sum.region_bytes = sum.region_bytes.saturating_add(holding.region_bytes);
        }
        for (serial, record) in &mut self.records {
            let Some(sum) = sums.remove(serial) else {
                record.holds[0].remove(device);
                continue;
            };
            record.holds[0].insert(device.clone());
            record.is_unconfirmed = false;
            let devices = &mut record.job.devices;
            let old =
                devices.iter().position(|it| it.name == **device).map(|at| devices.remove(at));
            let was_hidden = old.as_ref().map(|it| it.queue_pairs_hidden);
            let queue_pairs_hidden = has_devx
                && (sum.regions > 0 || was_hidden == Some(true))
                && !record.visible.contains(device);
            record.has_changed |= was_hidden != Some(queue_pairs_hidden);
            devices.push(JobDevice { name: device.to_string(), queue_pairs_hidden, ..sum });
            devices.sort_by(|a, b| a.name.cmp(&b.name));
        }
    }

    /// Every queue pair of a device, from a dump that ran from `began` until `now`. One without an
    /// owner counts only if it is known already.
    pub(crate) fn see_queue_pairs(
        &mut self,
        device: &Arc<str>,
        all: &[(Option<Who>, QueuePair)],
        (began, now): (SystemTime, SystemTime),
    ) {
        let present: HashSet<_> = all.iter().map(|(_, qp)| qp.number).collect();
        let open = self.records.values().flat_map(|record| &record.open);
        let gone = open.filter(|(key, qp)| {
            key.0 == *device
                && !present.contains(&key.1)
                && own_time(qp.seen.create_time) < Some(began)
        });
        for key in gone.map(|(key, _)| key.clone()).collect::<Vec<_>>() {
            self.close(&key, now);
        }
        self.shared.remove(device);
        for (who, qp) in all {
            self.see_queue_pair(device, who.as_ref(), qp, (began, now));
            let is_reliable = type_of(qp.kind.into()) == QueuePairType::Rc && qp.peer_number != 0;
            if is_reliable && !self.by_queue_pair.contains_key(&(device.clone(), qp.number)) {
                self.shared.insert(device.clone());
            }
        }
    }

    pub(crate) fn see_queue_pair(
        &mut self,
        device: &Arc<str>,
        who: Option<&Who>,
        read: &QueuePair,
        (began, now): (SystemTime, SystemTime),
    ) {
        let (key, state) = ((device.clone(), read.number), state_of(read.state.into()));
        let is_unconnected = state <= QueuePairState::Init;
        let known =
            self.by_queue_pair.get(&key).and_then(|it| self.records.get(it)?.open.get(&key));
        if let Some(known) = known.map(|qp| &qp.seen) {
            // The tracer has told of something later than this reading.
            if [known.create_time, known.connect_time].iter().any(|it| own_time(*it) > Some(began))
                && known.read_time.is_none()
            {
                return;
            }
            let has_new_peer = read.peer_number != 0 && read.peer_number != known.peer_number;
            if known.connect_time.is_some() && (is_unconnected || has_new_peer) {
                self.close(&key, began);
            }
        } else if who.is_none_or(|who| self.has_closed_since(who, &key, began)) {
            return;
        }
        let Some(record) = self.open(&key, who, now) else { return };
        let Some(qp) = record.open.get_mut(&key) else { return };
        if qp.seen.port.is_empty() {
            qp.seen.port = format!("{device}:{}", read.port);
        }
        qp.seen.set_type(type_of(read.kind.into()));
        if !is_unconnected && read.peer_number != 0 {
            qp.seen.peer_number = read.peer_number;
        }
        let sent = match state {
            QueuePairState::Rtr => qp.advance(None, read.receive_psn, now),
            QueuePairState::Rts => qp.advance(read.send_psn, read.receive_psn, now),
            _ => None,
        };
        let meter = (sent.is_some() && qp.seen.r#type() == QueuePairType::Rc)
            .then(|| (qp.seen.port.clone(), qp.counter_set));
        if sent.is_some() {
            record.has_changed |= qp.seen.stall.take().is_some();
            record.job.progress_time = Some(timestamp(now));
        }
        (record.active, record.is_unconfirmed) = (record.active.max(now), false);
        record.set_state(&key, state, now);
        if let Some(meter) = meter.and_then(|meter| self.meters.get_mut(&meter)) {
            meter.count(sent.unwrap_or(0), now);
        }
    }

    /// A reading lists a queue pair until the call that destroys it has ended.
    fn has_closed_since(&mut self, who: &Who, key: &Key, began: SystemTime) -> bool {
        let closed = self.record_of(who, began).and_then(|(_, record)| {
            let is_over = record.job.end_time.is_some();
            let time = record.last_closed(key).and_then(|qp| age(qp.seen.close_time, began));
            Some(is_over || time? < seconds(1))
        });
        closed.unwrap_or(false)
    }

    /// A queue pair that was asked for by its number is not there.
    pub(crate) fn miss_queue_pair(&mut self, key: &Key, now: SystemTime) {
        self.close(key, now);
    }

    /// Every rdma_cm id of a device.
    pub(crate) fn see_cm_ids(&mut self, device: &Arc<str>, ids: &[(Who, CmId)], now: SystemTime) {
        for record in self.records.values_mut() {
            record.holds[1].remove(device);
        }
        for (who, id) in ids {
            let Some((_, record)) = self.record_of(who, now) else { continue };
            record.holds[1].insert(device.clone());
            record.is_unconfirmed = false;
            if let (CmId::LISTEN, Some(address)) = (id.state, id.local) {
                add_address(&mut record.job.listen_addresses, &address.to_string());
            }
            let (Some(number), Some(local), Some(peer)) = (id.queue_pair, id.local, id.peer) else {
                continue;
            };
            let key = (device.clone(), number);
            record.set_addresses(&key, local, peer);
            match (id.state, record.open.get_mut(&key)) {
                (CmId::CONNECT, Some(qp)) => drop(qp.requested.get_or_insert(now)),
                (CmId::DISCONNECT, Some(qp)) => {
                    record.has_changed |= mark(&mut qp.seen.disconnect_time, now);
                }
                _ => {}
            }
        }
    }

    /// The devices on which a job holds something.
    pub(crate) fn devices(&self) -> BTreeSet<Arc<str>> {
        let held = self.records.values().flat_map(|record| record.holds.iter().flatten());
        let mut devices: BTreeSet<_> = held.cloned().collect();
        for (device, _) in self.by_queue_pair.keys() {
            if !devices.contains(device) {
                devices.insert(device.clone());
            }
        }
        devices
    }

    /// The ports on which a job has a connection, or has just had one.
    pub(crate) fn ports(&mut self, now: SystemTime) -> BTreeSet<String> {
        let recent = self.records.values().flat_map(|record| record.recent(now));
        let ports: BTreeSet<_> =
            recent.filter(|it| it.r#type() != QueuePairType::Ud).map(|it| &it.port).collect();
        // A job that has closed its queue pairs on a port is still told when the link is back.
        let live = self.records.values().filter(|record| record.job.end_time.is_none());
        let outages = live.flat_map(|record| &record.job.failures).filter(|it| is_outage(it));
        let ports: BTreeSet<_> =
            ports.into_iter().chain(outages.map(|it| &it.port)).cloned().collect();
        self.meters.retain(|(port, _), _| ports.contains(port));
        ports
    }

    pub(crate) fn uncounted_ports(&self) -> Vec<String> {
        self.meters.iter().filter(|(_, it)| it.is_blind).map(|(name, _)| name.0.clone()).collect()
    }

    /// Says whether the port has sent packets again since its last reading.
    pub(crate) fn see_port(&mut self, port: &str, reading: &PortReading, now: SystemTime) -> bool {
        let meter = self.meters.entry((port.into(), None)).or_default();
        let has_risen = reading.counters.as_ref().is_some_and(|it| meter.read(it, now));
        meter.is_blind |= reading.is_refused;
        let Some(is_active) = reading.is_active else { return has_risen };
        let last_active = if is_active { meter.active.replace(now) } else { meter.active };
        for record in self.records.values_mut() {
            let is_this = |it: &&mut JobFailure| is_outage(it) && it.port == port;
            let (is_live, processes) = (record.job.end_time.is_none(), &record.job.processes);
            let has_succeeded =
                !processes.is_empty() && processes.iter().all(|it| it.exit_status == Some(0));
            match (is_active, record.job.failures.iter_mut().find(is_this)) {
                (true, Some(outage)) if is_live => {
                    record.has_changed |= mark(&mut outage.recover_time, now);
                }
                // A removal first takes the port down. One that comes later is somebody's repair.
                (false, Some(outage))
                    if is_live
                        && reading.error > outage.code
                        && age(outage.time, now) < Some(REMOVAL) =>
                {
                    (outage.code, record.has_changed) = (reading.error, true);
                }
                // A job's virtual device may be removed as soon as it has finished.
                (false, None) if reading.error != 0 && has_succeeded => {}
                (false, None) => {
                    let uses_it = record.recent(now).any(|it| {
                        let end = own_time(it.disconnect_time.or(it.close_time));
                        it.port == port
                            && it.connect_time.is_some()
                            && end.is_none_or(|end| Some(end) > last_active)
                    });
                    if uses_it {
                        let (port, code) = (port.into(), reading.error);
                        let failure = JobFailure { port, code, ..JobFailure::default() };
                        record.fail(JobFailureKind::PortDown, failure, now);
                    }
                }
                _ => {}
            }
        }
        has_risen
    }

    pub(crate) fn see_removal(&mut self, device: &str, now: SystemTime) {
        let reading = PortReading { is_active: Some(false), error: ENODEV, ..Default::default() };
        for port in self.ports(now).iter().filter(|port| device_of(port) == device) {
            self.see_port(port, &reading, now);
        }
    }

    pub(crate) fn see_counter_sets(&mut self, port: &str, sets: &[CounterSet], now: SystemTime) {
        let device: Arc<str> = device_of(port).into();
        let is_there = |id: u32| sets.iter().any(|set| set.id == id);
        self.meters.retain(|(its, id), _| its != port || id.is_none_or(is_there));
        for set in sets {
            self.meters.entry((port.into(), Some(set.id))).or_default().read(&set.values, now);
        }
        let open = self.records.values_mut().flat_map(|record| record.open.values_mut());
        open.filter(|qp| qp.seen.port == port).for_each(|qp| qp.counter_set = None);
        for (id, &number) in
            sets.iter().flat_map(|set| set.queue_pairs.iter().map(|it| (set.id, it)))
        {
            let key = (device.clone(), number);
            let record = self.by_queue_pair.get(&key).and_then(|it| self.records.get_mut(it));
            if let Some(qp) = record.and_then(|record| record.open.get_mut(&key)) {
                qp.counter_set = Some(id);
            }
        }
    }

    /// The pid and the start of each process that has not been seen to end.
    pub(crate) fn processes(&self) -> Vec<(u32, u64)> {
        let live = self.records.values().filter(|record| record.job.end_time.is_none());
        let all = live.flat_map(|record| &record.job.processes);
        all.filter(|it| it.exit_time.is_none()).map(|it| (it.pid, it.start_ticks)).collect()
    }

    /// The containers of the pods that have just started, and are known only by their UIDs.
    pub(crate) fn unnamed_containers(&self, now: SystemTime) -> Vec<String> {
        let young = self.records.values().filter(|it| age(it.job.start_time, now) < Some(NAMING));
        young.filter_map(|it| it.unnamed_container.clone()).collect()
    }

    pub(crate) fn name_pod(&mut self, container: &str, pod: &str, now: SystemTime) {
        for (&serial, record) in &mut self.records {
            if record.unnamed_container.take_if(|it| it == container).is_some() {
                let name = format!("pod:{pod}");
                self.by_name.remove(&std::mem::replace(&mut record.job.name, name.clone()));
                self.by_name.insert(name, serial);
                record.save_by = Some(now);
            }
        }
    }

    /// `stat` is that of whichever process has the pid now.
    pub(crate) fn see_process(
        &mut self,
        (pid, start): (u32, u64),
        stat: Option<&Stat>,
        now: SystemTime,
    ) {
        let record = self.by_process.get(&(pid, start)).and_then(|it| self.records.get_mut(it));
        let Some(record) = record else { return };
        let Some(process) = record.job.processes.iter_mut().rfind(|it| it.pid == pid) else {
            return;
        };
        record.has_changed |= match stat.filter(|stat| stat.start_ticks == start) {
            None if record.is_unconfirmed => mark(&mut process.exit_time, record.active),
            None => mark(&mut process.exit_time, now),
            Some(stat) if stat.is_stopped => mark(&mut process.stop_time, now),
            Some(_) => process.stop_time.take().is_some(),
        };
    }
}

fn is_outage(failure: &JobFailure) -> bool {
    failure.kind() == JobFailureKind::PortDown && failure.recover_time.is_none()
}
