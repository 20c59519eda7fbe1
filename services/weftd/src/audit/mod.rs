//! The audit: who asked for each change, and how it went, in the log and in the database.
//!
//! The record of a change to stored intent is committed with it. Any other is written in a batch.

mod changes;
mod denials;

use std::{
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant, SystemTime},
};

use changes::What;
pub(crate) use changes::{Describe, change};
use denials::Denials;
use parking_lot::Mutex;
use prometheus::IntCounter;
use tokio::{sync::mpsc, task::JoinHandle, time::timeout};
use tokio_util::sync::CancellationToken;
use tonic::{Code, Status};
use weft_proto::v1::AuditRecord;

use crate::{
    access::{Caller, Permission},
    grpc::{observe::code_name, time::timestamp},
    store::{MAX_BATCH, Store},
    telemetry::{Metrics, context, logs},
    text::clip,
};

/// Seconds of a launcher's connects, should the disk stall.
const MAX_QUEUED: usize = 16_384;
/// Keeps a storm of connects from costing a sync each.
const BATCH_INTERVAL: Duration = Duration::from_millis(100);
/// With these, the largest page fits in the 4 MiB that gRPC clients accept.
const MAX_NAME_BYTES: usize = 256;
const MAX_REQUEST_BYTES: usize = 2048;
const MAX_ERROR_BYTES: usize = 512;

tokio::task_local! {
    static CHANGE: Option<Arc<Change>>;
}

/// The change that the running code carries out.
pub(crate) fn current() -> Option<Arc<Change>> {
    CHANGE.try_with(Clone::clone).ok().flatten()
}

pub(crate) fn within<F: Future>(
    change: Option<Arc<Change>>,
    work: F,
) -> impl Future<Output = F::Output> {
    CHANGE.scope(change, work)
}

#[derive(Clone)]
pub(crate) struct Entry {
    /// A permission, or `denied`. Each class is pruned by itself, so none can push out another.
    pub(crate) class: &'static str,
    pub(crate) record: AuditRecord,
    trace: Option<weft::TraceContext>,
}

impl Entry {
    fn new(class: &'static str, caller: &Caller, call: &str, what: What) -> Self {
        let record = AuditRecord {
            caller: clip(caller.name(), MAX_NAME_BYTES),
            origin: clip(caller.origin(), MAX_NAME_BYTES),
            call: call.into(),
            subject: clip(what.subject, MAX_NAME_BYTES),
            request: clip(what.request, MAX_REQUEST_BYTES),
            ..AuditRecord::default()
        };
        Self { class, record, trace: context::current() }
    }

    fn ended(mut self, status: &Status) -> Self {
        self.record.time = Some(timestamp(SystemTime::now()));
        self.record.outcome = code_name(status.code()).into();
        self.record.error = clip(status.message().into(), MAX_ERROR_BYTES);
        self
    }

    fn log(&self) {
        let AuditRecord { caller, origin, call, subject, request, outcome, error, .. } =
            &self.record;
        // As strings they are quoted and escaped, so none can pose as another field.
        let [caller, origin, subject, request, error] = [caller, origin, subject, request, error]
            .map(|text| Some(text.as_str()).filter(|text| !text.is_empty()));
        let (trace_id, span_id) = logs::ids(self.trace);
        tracing::info!(
            kind = %"audit", caller, origin, %call, subject, %outcome, request, error, trace_id, span_id,
            "{call}: {outcome}"
        );
    }
}

/// It is cheap to clone.
#[derive(Clone)]
pub(crate) struct Audit {
    queue: mpsc::Sender<Entry>,
    denials: Arc<Mutex<Denials>>,
    dropped: IntCounter,
}

impl Audit {
    pub(crate) fn start(store: Store, metrics: &Metrics) -> prometheus::Result<(Self, Writer)> {
        let help = "Audit records that the database did not take, and that only the log has.";
        let dropped =
            metrics.register(IntCounter::new("weft_audit_records_dropped_total", help)?)?;
        let (queue, queued) = mpsc::channel(MAX_QUEUED);
        let finishing = CancellationToken::new();
        let task = tokio::spawn(write(queued, store, dropped.clone(), finishing.clone()));
        Ok((Self { queue, denials: Arc::default(), dropped }, Writer { finishing, task }))
    }

    pub(crate) fn begin(
        &self,
        caller: &Caller,
        call: &str,
        permission: Permission,
        what: What,
    ) -> Arc<Change> {
        Arc::new(Change {
            audit: self.clone(),
            entry: Entry::new(permission.name(), caller, call, what),
            is_committed: AtomicBool::new(false),
            status: OnceLock::new(),
        })
    }

    /// Records a refusal, unless the caller has had many of late.
    pub(crate) fn deny(&self, caller: &Caller, call: &str, denial: &Status) {
        if self.denials.lock().admit(caller.name(), Instant::now()) {
            self.record(Entry::new("denied", caller, call, What::default()).ended(denial));
        }
    }

    fn record(&self, entry: Entry) {
        entry.log();
        if self.queue.try_send(entry).is_err() {
            self.dropped.inc();
        }
    }
}

/// A change under way. It is recorded when dropped, so also when its client goes away.
pub(crate) struct Change {
    audit: Audit,
    entry: Entry,
    is_committed: AtomicBool,
    status: OnceLock<Status>,
}

impl Change {
    pub(crate) fn end(&self, status: Status) {
        let _ = self.status.set(status);
    }

    /// The entry to commit with the change itself.
    pub(crate) fn success(&self) -> Entry {
        self.entry.clone().ended(&Status::ok(""))
    }

    pub(crate) fn committed(&self, entry: &Entry) {
        self.is_committed.store(true, Ordering::Relaxed);
        entry.log();
    }
}

impl Drop for Change {
    fn drop(&mut self) {
        let status = self.status.take().unwrap_or_else(|| {
            Status::cancelled("the call ended before its answer, and may have taken effect")
        });
        if !(*self.is_committed.get_mut() && matches!(status.code(), Code::Ok | Code::Cancelled)) {
            self.audit.record(self.entry.clone().ended(&status));
        }
    }
}

/// The task that stores records.
pub(crate) struct Writer {
    finishing: CancellationToken,
    task: JoinHandle<()>,
}

impl Writer {
    /// Writes what is queued, then stops.
    pub(crate) async fn finish(self) {
        self.finishing.cancel();
        let _ = self.task.await;
    }
}

async fn write(
    mut queued: mpsc::Receiver<Entry>,
    store: Store,
    dropped: IntCounter,
    finishing: CancellationToken,
) {
    loop {
        let mut batch = Vec::new();
        tokio::select! {
            biased;
            _ = queued.recv_many(&mut batch, MAX_BATCH) => {}
            () = finishing.cancelled() => {}
        }
        if batch.is_empty() {
            return;
        }
        if let Err(error) = store.append_audit(&batch).await {
            dropped.inc_by(batch.len() as u64);
            tracing::error!(count = batch.len(), "audit records could not be stored: {error}");
        }
        if batch.len() < MAX_BATCH {
            let _ = timeout(BATCH_INTERVAL, finishing.cancelled()).await;
        }
    }
}
