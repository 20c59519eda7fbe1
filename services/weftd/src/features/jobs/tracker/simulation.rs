//! Two simulated nodes, each with a tracker, and the verdict that their reports give together.

use std::time::UNIX_EPOCH;

use weft_diagnosis::job::explain;
use weft_host::{
    netlink::resources::{CounterSet, QueuePair},
    owner::Stat,
};
use weft_proto::v1::{trace_event::Detail, *};

use super::*;

pub(super) const TIMEOUTS: &str = "completer_retry_err";
pub(super) const NOT_READY: &str = "rcvd_rnr_err";

pub(super) fn who(pid: u32) -> Who {
    Who::Process(Arc::new(Process { pid, job: format!("pid:{pid}"), ..Process::default() }))
}

/// Each process has one queue pair, whose number is its pid, to the same number on the other node.
pub(super) struct Node {
    pub(super) number: u8,
    pub(super) tracker: Tracker,
    pub(super) queue_pairs: BTreeMap<u32, QueuePair>,
    pub(super) counters: BTreeMap<String, u64>,
    pub(super) sets: Vec<CounterSet>,
    pub(super) stopped: Option<u32>,
    /// A process that runs on without its queue pair.
    pub(super) idle: Option<u32>,
    pub(super) is_active: bool,
    /// What an examination of the path finds.
    pub(super) path: &'static str,
    pub(super) changes: Vec<(String, JobState)>,
    pub(super) saves: usize,
}

pub(super) struct Pair {
    pub(super) now: SystemTime,
    pub(super) nodes: [Node; 2],
}

impl Pair {
    pub(super) fn new(pids: &[u32]) -> Self {
        let node = |number: u8| Node {
            number,
            tracker: Tracker::new(&format!("n{number}"), number.into()),
            queue_pairs: BTreeMap::new(),
            counters: [(TIMEOUTS.into(), 0)].into(),
            sets: Vec::new(),
            stopped: None,
            idle: None,
            is_active: true,
            path: "healthy",
            changes: Vec::new(),
            saves: 0,
        };
        let mut pair = Self { now: UNIX_EPOCH + seconds(1_000_000), nodes: [0, 1].map(node) };
        for node in &mut pair.nodes {
            pids.iter().for_each(|&pid| node.connect(pid, pair.now));
        }
        pair.run(10, |nodes| pids.iter().for_each(|&pid| send(nodes, pid, 1000, 1000)));
        pair
    }

    pub(super) fn run(&mut self, count: u32, mut each_second: impl FnMut(&mut [Node; 2])) {
        for _ in 0..count {
            self.now += seconds(1);
            each_second(&mut self.nodes);
            self.nodes.iter_mut().for_each(|node| node.poll(self.now));
        }
    }

    /// The id and the subject's node, for the job on the first node.
    pub(super) fn verdict(&self, pid: u32, nodes: usize) -> String {
        let report = |node: &Node| JobReport {
            node: format!("n{}", node.number),
            time: Some(timestamp(self.now)),
            job: node.tracker.find("", Some(pid)).filter(|_| node.number == 0),
            peer_jobs: node.tracker.having(|_| true),
            ..JobReport::default()
        };
        let verdict = explain(&Vec::from_iter(self.nodes[..nodes].iter().map(report)), &[]);
        format!("{} {}", verdict.id, verdict.subject.unwrap_or_default().node).trim().into()
    }
}

pub(super) fn send([from, to]: &mut [Node; 2], pid: u32, sent: u32, arrived: u32) {
    let add = |psn: &mut Option<u32>, count| *psn = psn.map(|it| (it + count) & 0xff_ffff);
    add(&mut from.queue_pairs.get_mut(&pid).unwrap().send_psn, sent);
    to.queue_pairs.get_mut(&pid).into_iter().for_each(|qp| add(&mut qp.receive_psn, arrived));
}

impl Node {
    pub(super) fn trace(
        &mut self,
        pid: u32,
        exit_status: Option<u32>,
        detail: Detail,
        now: SystemTime,
    ) {
        let memlock_limit_bytes = Some(65_536);
        let process =
            Some(TraceProcess { pid, exit_status, memlock_limit_bytes, ..Default::default() });
        let event = TraceEvent {
            time: Some(timestamp(now)),
            process,
            device: "d".into(),
            detail: Some(detail),
        };
        self.tracker.see_event(&Traced { event, who: who(pid), gid: None, lid: None });
    }

    pub(super) fn connect(&mut self, pid: u32, now: SystemTime) {
        let [local_gid, peer_gid] =
            [self.number, 1 - self.number].map(|it| format!("::ffff:10.0.0.{it}"));
        let call = TraceQpModified {
            qp_number: pid,
            qp_type: 2,
            port: 1,
            state: Some(2),
            peer_qp_number: Some(pid),
            path: Some(TracePath { local_gid, peer_gid, ..Default::default() }),
            ..Default::default()
        };
        self.trace(pid, None, Detail::QpModified(call), now);
        // They wrap within the first seconds.
        let (send_psn, receive_psn) = (Some(0xff_f000), Some(0xff_f000));
        let qp = QueuePair {
            port: 1,
            number: pid,
            peer_number: pid,
            kind: 2,
            state: 3,
            send_psn,
            receive_psn,
            ..Default::default()
        };
        self.queue_pairs.insert(pid, qp);
    }

    pub(super) fn end(&mut self, pid: u32, status: Option<u32>, now: SystemTime) {
        self.queue_pairs.remove(&pid);
        self.trace(pid, status, Detail::QpDestroyed(TraceQpDestroyed { qp_number: pid }), now);
    }

    pub(super) fn cm_step(&mut self, pid: u32, kind: TraceCmKind, status: i32, now: SystemTime) {
        let (kind, peer_address) = (kind.into(), "10.0.0.1:7471".into());
        self.trace(
            pid,
            None,
            Detail::CmStep(TraceCmStep { kind, status, peer_address, ..Default::default() }),
            now,
        );
    }

    pub(super) fn count(&mut self, counter: &str, count: u64) {
        *self.counters.entry(counter.into()).or_default() += count;
    }

    fn poll(&mut self, now: SystemTime) {
        let tracker = &mut self.tracker;
        let all: Vec<_> =
            self.queue_pairs.values().map(|qp| (Some(who(qp.number)), qp.clone())).collect();
        tracker.see_queue_pairs(&"d".into(), &all, (now, now));
        for port in tracker.ports(now) {
            let (is_active, counters) = (Some(self.is_active), Some(self.counters.clone()));
            tracker.see_port(
                &port,
                &PortReading { is_active, counters, ..Default::default() },
                now,
            );
            tracker.see_counter_sets(&port, &self.sets, now);
        }
        for (pid, start_ticks) in tracker.processes() {
            let is_stopped = self.stopped == Some(pid);
            let stat = Stat {
                command: String::new(),
                parent: 1,
                start_ticks,
                is_stopped,
                has_exited: false,
            };
            tracker.see_process(
                (pid, start_ticks),
                (self.queue_pairs.contains_key(&pid) || self.idle == Some(pid)).then_some(&stat),
                now,
            );
        }
        self.changes.extend(tracker.tick(now).into_iter().map(|it| (it.name, it.to)));
        for path in tracker.take_examinations(8, now) {
            tracker.examined(
                path,
                Some(Diagnosis { id: self.path.into(), ..Default::default() }),
                now,
            );
        }
        self.saves += tracker.take_unsaved(now, false).len();
    }
}
