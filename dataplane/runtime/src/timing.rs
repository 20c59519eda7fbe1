//! The proxy that times a connection's operations.

use std::{
    cell::RefCell,
    collections::{BTreeMap, HashMap},
    rc::Rc,
    time::{Duration, Instant},
};

use crate::{
    Histogram, Operation, OperationId, OperationKind, Output, Proxy, TransferError, Verdict,
};

/// The timing of one kind of operation, from posting to completion.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Timing {
    /// The times of those that succeeded, in buckets from 1 µs.
    pub durations: Histogram,
    /// The longest of those times.
    pub slowest: Duration,
    /// The bytes that they moved.
    pub bytes: u64,
    /// How many failed, or were withdrawn.
    pub failed: u64,
}

pub(crate) type Timings = Rc<RefCell<BTreeMap<OperationKind, Timing>>>;

struct Started {
    at: Instant,
    kind: OperationKind,
    bytes: usize,
}

#[derive(Default)]
pub(crate) struct TimingProxy {
    started: HashMap<OperationId, Started>,
    pub(crate) timings: Timings,
}

impl Proxy for TimingProxy {
    fn post(&mut self, id: OperationId, operation: &mut Operation) -> Verdict {
        self.started.insert(
            id,
            Started { at: Instant::now(), kind: operation.kind(), bytes: operation.size() },
        );
        Verdict::Forward
    }

    fn complete(&mut self, id: OperationId, result: &Result<Output, TransferError>) {
        let Some(started) = self.started.remove(&id) else { return };
        let mut timings = self.timings.borrow_mut();
        let timing = timings.entry(started.kind).or_insert_with(|| Timing {
            durations: Histogram::fine(),
            slowest: Duration::ZERO,
            bytes: 0,
            failed: 0,
        });
        if result.is_ok() {
            let duration = started.at.elapsed();
            timing.durations.record(duration);
            timing.slowest = timing.slowest.max(duration);
            timing.bytes += started.bytes as u64;
        } else {
            timing.failed += 1;
        }
    }
}
