//! The audit: who asked for each change, and how it went, in the log and in the database.
//!
//! A change to stored intent is committed with its record. Other records are written in batches.

mod denials;

use std::{
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
    time::{Instant, SystemTime},
};

use parking_lot::Mutex;
use prometheus::IntCounter;
use tokio::sync::mpsc;
use tonic::Code;
use weft_proto::v1::AuditRecord;

use self::denials::Denials;
use crate::{
    error::{ApiError, code_name},
    metrics,
    telemetry::{Metrics, context, logs},
    text::clip,
    time::timestamp,
};

/// Holds several seconds of a launcher's connects if the disk stalls.
///
/// Limit (The database): Audit records queued for writing.
/// Past it: Further records are dropped, and counted.
const MAX_QUEUED: usize = 16_384;
/// These limits keep the largest page within the 4 MiB that gRPC clients accept.
const MAX_NAME_BYTES: usize = 256;
/// Limit (Events and logs): Length of the request in an audit record.
/// Past it: The request is truncated.
const MAX_REQUEST_BYTES: usize = 2048;
const MAX_ERROR_BYTES: usize = 512;

metrics! {
    /// Audit records that reached only the log.
    AUDIT_RECORDS_DROPPED: counter "weft_audit_records_dropped_total" [];
}

/// The caller's name as a grant spells it, and details such as its pid or address.
pub(crate) struct Who {
    pub(crate) name: String,
    pub(crate) origin: String,
}

/// What the audit keeps of a request.
#[derive(Default)]
pub struct What {
    pub(crate) subject: String,
    pub(crate) request: String,
}

tokio::task_local! {
    static CHANGE: Option<Arc<Change>>;
}

/// The audited change that the current task carries out.
pub fn current() -> Option<Arc<Change>> {
    CHANGE.try_with(Clone::clone).ok().flatten()
}

pub fn within<F: Future>(change: Option<Arc<Change>>, work: F) -> impl Future<Output = F::Output> {
    CHANGE.scope(change, work)
}

#[derive(Clone)]
pub struct Entry {
    /// A permission, or `denied`. Each class is pruned separately, so none can push out another.
    pub class: &'static str,
    pub record: AuditRecord,
    trace: Option<weft_protocol::TraceContext>,
}

impl Entry {
    fn new(class: &'static str, caller: Who, call: &str, what: What) -> Self {
        let record = AuditRecord {
            caller: clip(caller.name, MAX_NAME_BYTES),
            origin: clip(caller.origin, MAX_NAME_BYTES),
            call: call.into(),
            subject: clip(what.subject, MAX_NAME_BYTES),
            request: clip(what.request, MAX_REQUEST_BYTES),
            ..AuditRecord::default()
        };
        Self { class, record, trace: context::current() }
    }

    fn ended(mut self, code: Code, message: &str) -> Self {
        self.record.time = Some(timestamp(SystemTime::now()));
        self.record.outcome = code_name(code).into();
        self.record.error = clip(message.into(), MAX_ERROR_BYTES);
        self
    }

    fn log(&self) {
        let AuditRecord { caller, origin, call, subject, request, outcome, error, .. } =
            &self.record;
        // String fields are quoted and escaped, so none can forge another field.
        let [caller, origin, subject, request, error] = [caller, origin, subject, request, error]
            .map(|text| Some(text.as_str()).filter(|text| !text.is_empty()));
        let (trace_id, span_id) = logs::ids(self.trace);
        tracing::info!(
            kind = %"audit", caller, origin, %call, subject, %outcome, request, error, trace_id, span_id,
            "{call}: {outcome}"
        );
    }
}

/// Cheap to clone.
#[derive(Clone)]
pub struct Audit {
    queue: mpsc::Sender<Entry>,
    denials: Arc<Mutex<Denials>>,
    dropped: IntCounter,
}

impl Audit {
    /// Also returns the queue of records to store, and the counter of dropped ones.
    pub(crate) fn new(
        metrics: &Metrics,
    ) -> prometheus::Result<(Self, mpsc::Receiver<Entry>, IntCounter)> {
        let (dropped, (queue, queued)) =
            (metrics.counter(AUDIT_RECORDS_DROPPED)?, mpsc::channel(MAX_QUEUED));
        Ok((Self { queue, denials: Arc::default(), dropped: dropped.clone() }, queued, dropped))
    }

    pub(crate) fn begin(
        &self,
        caller: Who,
        call: &str,
        class: &'static str,
        what: What,
    ) -> Arc<Change> {
        Arc::new(Change {
            audit: self.clone(),
            entry: Entry::new(class, caller, call, what),
            is_committed: AtomicBool::new(false),
            status: OnceLock::new(),
        })
    }

    /// Records a refusal, unless the caller is over its rate limit.
    pub(crate) fn deny(&self, caller: Who, call: &str, denial: &ApiError) {
        if self.denials.lock().admit(caller.name.clone(), Instant::now()) {
            self.record(
                Entry::new("denied", caller, call, What::default())
                    .ended(denial.code(), denial.message()),
            );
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
pub struct Change {
    audit: Audit,
    entry: Entry,
    is_committed: AtomicBool,
    status: OnceLock<(Code, String)>,
}

impl Change {
    pub fn end(&self, code: Code, message: &str) {
        let _ = self.status.set((code, message.into()));
    }

    /// The entry to commit with the change itself.
    pub fn success(&self) -> Entry {
        self.entry.clone().ended(Code::Ok, "")
    }

    pub fn committed(&self, entry: &Entry) {
        self.is_committed.store(true, Ordering::Relaxed);
        entry.log();
    }
}

impl Drop for Change {
    fn drop(&mut self) {
        let (code, message) = self.status.take().unwrap_or_else(|| {
            (Code::Cancelled, "the call ended before its answer, and may have taken effect".into())
        });
        if !(*self.is_committed.get_mut() && matches!(code, Code::Ok | Code::Cancelled)) {
            self.audit.record(self.entry.clone().ended(code, &message));
        }
    }
}
