//! Events: the record of what changed or went wrong, in the database and in the log.

mod limiter;

use std::{
    borrow::Cow,
    mem,
    sync::Arc,
    time::{Instant, SystemTime},
};

use limiter::Limiter;
use parking_lot::Mutex;
use tokio::{sync::Notify, task::JoinHandle, time::timeout_at};
pub(crate) use weft_proto::v1::Severity;

use crate::{
    store::Store,
    telemetry::{Metrics, context, logs},
    text::{Escaped, clip},
};

/// The rate limit keeps the queue far shorter than this, unless the disk stalls.
const MAX_QUEUED: usize = 4096;
/// With these, the largest page of events fits in the 4 MiB that gRPC clients accept.
const MAX_SUBJECT_BYTES: usize = 256;
const MAX_MESSAGE_BYTES: usize = 2048;

/// Something that changed or went wrong.
#[derive(Debug)]
pub(crate) struct Event {
    pub(crate) time: SystemTime,
    pub(crate) severity: Severity,
    pub(crate) kind: Cow<'static, str>,
    pub(crate) subject: String,
    pub(crate) message: String,
    /// For the log alone.
    pub(crate) trace: Option<weft::TraceContext>,
}

impl Event {
    /// An event that happens now. `kind` is a stable name, such as `listener.created`.
    pub(crate) fn new(
        severity: Severity,
        kind: &'static str,
        subject: impl Into<String>,
        message: impl Into<String>,
    ) -> Self {
        Self {
            time: SystemTime::now(),
            severity,
            kind: kind.into(),
            subject: clip(subject.into(), MAX_SUBJECT_BYTES),
            message: clip(message.into(), MAX_MESSAGE_BYTES),
            trace: context::current(),
        }
    }

    pub(crate) fn log(&self) {
        let (kind, message) = (tracing::field::display(&self.kind), Escaped(&self.message));
        let subject = Some(self.subject.as_str()).filter(|subject| !subject.is_empty());
        let (trace_id, span_id) = logs::ids(self.trace);
        match self.severity {
            Severity::Error => tracing::error!(kind, subject, trace_id, span_id, "{message}"),
            Severity::Warning => tracing::warn!(kind, subject, trace_id, span_id, "{message}"),
            Severity::Info | Severity::Unspecified => {
                tracing::info!(kind, subject, trace_id, span_id, "{message}")
            }
        }
    }
}

/// Records events from any thread. It is cheap to clone.
///
/// An event that describes a change of intent is committed with it instead: see [`Store::change`].
#[derive(Clone)]
pub(crate) struct Events(Arc<Shared>);

struct Shared {
    queue: Mutex<Queue>,
    wake_writer: Notify,
    metrics: Metrics,
}

#[derive(Default)]
struct Queue {
    events: Vec<Event>,
    limiter: Limiter,
    closed: bool,
}

impl Events {
    pub(crate) fn start(store: Store, metrics: Metrics) -> (Self, EventWriter) {
        let shared =
            Arc::new(Shared { queue: Mutex::default(), wake_writer: Notify::new(), metrics });
        let task = tokio::spawn(write(shared.clone(), store));
        (Self(shared.clone()), EventWriter { shared, task })
    }

    /// Counts the event, and unless its kind is flooding, logs it and queues it to be stored.
    /// It waits for neither the disk nor the log's reader.
    pub(crate) fn record(
        &self,
        severity: Severity,
        kind: &'static str,
        subject: impl Into<String>,
        message: impl Into<String>,
    ) {
        self.enqueue(severity, kind, subject, message, Limiter::admit);
    }

    /// Like [`Self::record`], for what an operator decided, which no flood of its kind may hide.
    pub(crate) fn record_decision(&self, kind: &'static str, subject: &str, message: String) {
        self.enqueue(Severity::Info, kind, subject, message, |_, _, _| true);
    }

    fn enqueue(
        &self,
        severity: Severity,
        kind: &'static str,
        subject: impl Into<String>,
        message: impl Into<String>,
        admit: fn(&mut Limiter, &'static str, Instant) -> bool,
    ) {
        self.0.metrics.count_event(kind);
        let mut queue = self.0.queue.lock();
        let now = Instant::now();
        let is_admitted = admit(&mut queue.limiter, kind, now);
        // Here, since the writer may be waiting for a disk that hangs.
        let event = is_admitted.then(|| Event::new(severity, kind, subject, message));
        if let Some(event) = event.inspect(Event::log).filter(|_| queue.events.len() < MAX_QUEUED) {
            queue.events.push(event);
        } else if queue.limiter.skip(kind, severity, now) > 1 {
            // The first one skipped has already told the writer that a summary will be due.
            return;
        }
        self.0.wake_writer.notify_one();
    }
}

/// The task that stores events.
pub(crate) struct EventWriter {
    shared: Arc<Shared>,
    task: JoinHandle<()>,
}

impl EventWriter {
    /// Writes what is queued and every summary that is owed, then stops.
    pub(crate) async fn finish(self) {
        self.shared.queue.lock().closed = true;
        self.shared.wake_writer.notify_one();
        let _ = self.task.await;
    }
}

async fn write(shared: Arc<Shared>, store: Store) {
    loop {
        let Batch { events, next_summary, is_last } = shared.queue.lock().take(Instant::now());
        if !events.is_empty()
            && let Err(error) = store.append_events(&events).await
        {
            tracing::error!(count = events.len(), "events could not be stored: {error}");
        }
        let woken = shared.wake_writer.notified();
        match next_summary {
            _ if is_last => return,
            Some(due) => drop(timeout_at(due.into(), woken).await),
            None => woken.await,
        }
    }
}

struct Batch {
    events: Vec<Event>,
    next_summary: Option<Instant>,
    is_last: bool,
}

impl Queue {
    fn take(&mut self, now: Instant) -> Batch {
        let mut events = mem::take(&mut self.events);
        let horizon = if self.closed { now + limiter::WINDOW } else { now };
        events.extend(self.limiter.take_summaries(horizon).into_iter().map(|summary| {
            let (count, kind) = (summary.count, summary.kind);
            let noun = if count == 1 { "event was" } else { "events were" };
            let message = format!("{count} more {kind} {noun} not recorded");
            let event = Event::new(summary.severity, "events.skipped", "", message);
            event.log();
            event
        }));
        Batch { events, next_summary: self.limiter.next_summary(), is_last: self.closed }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_flood_gives_a_few_events_a_summary_and_an_exact_count() {
        let folder = tempfile::tempdir().unwrap();
        let store = crate::store::tests::open(&folder, &[]).await.unwrap();
        let metrics = Metrics::new().unwrap();
        let (events, writer) = Events::start(store.clone(), metrics.clone());
        for _ in 0..5000 {
            events.record(Severity::Warning, "test.flood", "", "refused");
        }
        events.record(Severity::Info, "test.rare", "", "x".repeat(1 << 20));
        writer.finish().await;

        let stored = store.events_before(None, "", 100).await.unwrap();
        assert_eq!(stored.len(), 12);
        assert_eq!(stored[0].event.message, "4990 more test.flood events were not recorded");
        assert_eq!(stored[0].event.severity, Severity::Warning);
        assert_eq!(stored[1].event.message.len(), MAX_MESSAGE_BYTES);
        let scrape = metrics.scrape().await.unwrap();
        assert!(scrape.contains("weft_events_total{kind=\"test.flood\"} 5000\n"), "{scrape}");
    }
}
