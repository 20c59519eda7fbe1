//! Events: the record of what changed or went wrong, in the database and in the log.

mod limiter;

use std::{
    borrow::Cow,
    hash::Hash,
    mem,
    sync::Arc,
    time::{Instant, SystemTime},
};

use parking_lot::Mutex;
use prometheus::IntCounterVec;
use tokio::{sync::Notify, time::timeout_at};

use self::limiter::Limiter;
use crate::{
    metrics,
    telemetry::{Metrics, context, logs},
    text::{Escaped, clip},
};

pub use weft_proto::v1::Severity;

/// The rate limit keeps the queue far shorter than this, unless the disk stalls.
///
/// Limit (The database): Events queued for writing.
/// Past it: Further events are dropped, and counted.
const MAX_QUEUED: usize = 4096;
/// These limits keep the largest page within the 4 MiB that gRPC clients accept.
const MAX_SUBJECT_BYTES: usize = 256;
/// Limit (Events and logs): Length of an event's message.
/// Past it: The message is truncated.
const MAX_MESSAGE_BYTES: usize = 2048;

/// One value of an enum that [`event_kinds!`](crate::event_kinds) defines.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct EventKind {
    pub name: &'static str,
    pub severity: Severity,
    /// For the manual.
    pub meaning: &'static str,
}

/// Defines an enum of event kinds. Each row has its meaning as a comment, its name and its usual severity.
#[macro_export]
macro_rules! event_kinds {
    ($vis:vis enum $type:ident { $($(#[doc = $meaning:literal])+ $variant:ident = $name:literal, $severity:ident;)+ }) => {
        #[derive(Clone, Copy)]
        $vis enum $type { $($(#[doc = $meaning])+ $variant,)+ }

        impl $type {
            $vis const ALL: &[$crate::events::EventKind] = &[$($crate::events::EventKind {
                name: $name,
                severity: $crate::events::Severity::$severity,
                meaning: concat!($($meaning),+),
            }),+];
        }

        impl From<$type> for $crate::events::EventKind {
            fn from(kind: $type) -> Self {
                $type::ALL[kind as usize]
            }
        }
    };
}

/// `kind`, with another severity than its usual one.
pub fn at(severity: Severity, kind: impl Into<EventKind>) -> EventKind {
    EventKind { severity, ..kind.into() }
}

event_kinds! {
    pub enum CommonEvent {
        /// Counts the events of one kind that were too many to record, at the worst of their
        /// severities.
        Skipped = "events.skipped", Warning;
        /// A reload was refused, and the running settings stay as they are.
        ReloadFailed = "settings.reload_failed", Warning;
    }
}

metrics! {
    /// Events, whether or not they were recorded.
    EVENTS: counter "weft_events_total" [kind];
}

/// Something that changed or went wrong.
#[derive(Debug)]
pub struct Event {
    pub time: SystemTime,
    pub severity: Severity,
    pub kind: Cow<'static, str>,
    pub subject: String,
    pub message: String,
    /// Logged, but not stored.
    pub trace: Option<weft_protocol::TraceContext>,
}

impl Event {
    pub fn new(
        kind: impl Into<EventKind>,
        subject: impl Into<String>,
        message: impl Into<String>,
    ) -> Self {
        let EventKind { name, severity, .. } = kind.into();
        Self {
            time: SystemTime::now(),
            severity,
            kind: name.into(),
            subject: clip(subject.into(), MAX_SUBJECT_BYTES),
            message: clip(message.into(), MAX_MESSAGE_BYTES),
            trace: context::current(),
        }
    }

    pub fn log(&self) {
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
/// An event that describes a change of intent is committed with it instead: see `Store::change`.
#[derive(Clone)]
pub struct Events(Arc<Shared>);

struct Shared {
    queue: Mutex<Queue>,
    wake_writer: Notify,
    counts: IntCounterVec,
}

#[derive(Default)]
struct Queue {
    events: Vec<Event>,
    limiter: Limiter,
    closed: bool,
}

impl Events {
    pub fn new(metrics: &Metrics) -> prometheus::Result<Self> {
        let counts = metrics.counters(EVENTS, [])?;
        Ok(Self(Arc::new(Shared { queue: Mutex::default(), wake_writer: Notify::new(), counts })))
    }

    /// Counts and logs an event that has been stored without the queue.
    pub(crate) fn committed(&self, event: &Event) {
        self.0.counts.with_label_values(&[&*event.kind]).inc();
        event.log();
    }

    /// Waits for events to store. After [`Self::close`], returns the rest and then an empty batch.
    pub(crate) async fn next_batch(&self) -> Vec<Event> {
        loop {
            let (events, next_summary, is_closed) = {
                let mut queue = self.0.queue.lock();
                (queue.take(Instant::now()), queue.limiter.next_summary(), queue.closed)
            };
            let woken = self.0.wake_writer.notified();
            match next_summary {
                _ if is_closed || !events.is_empty() => return events,
                Some(due) => drop(timeout_at(due.into(), woken).await),
                None => woken.await,
            }
        }
    }

    /// Makes every summary due at once.
    pub(crate) fn close(&self) {
        self.0.queue.lock().closed = true;
        self.0.wake_writer.notify_one();
    }

    /// Counts the event, and unless its kind is flooding, logs it and queues it to be stored.
    /// It waits for neither the disk nor the log's reader.
    pub fn record(
        &self,
        kind: impl Into<EventKind>,
        subject: impl Into<String>,
        message: impl Into<String>,
    ) {
        self.enqueue(kind, subject, message, Limiter::admit);
    }

    /// Like [`Self::record`], but with no rate limit, so that a flood cannot hide an operator's decision.
    pub fn record_decision(&self, kind: impl Into<EventKind>, subject: &str, message: String) {
        self.enqueue(kind, subject, message, |_, _, _| true);
    }

    fn enqueue(
        &self,
        kind: impl Into<EventKind>,
        subject: impl Into<String>,
        message: impl Into<String>,
        admit: fn(&mut Limiter, &'static str, Instant) -> bool,
    ) {
        let kind = kind.into();
        self.0.counts.with_label_values(&[kind.name]).inc();
        let mut queue = self.0.queue.lock();
        let now = Instant::now();
        let is_admitted = admit(&mut queue.limiter, kind.name, now);
        // Log here, since the writer may be blocked on a hung disk.
        let event = is_admitted.then(|| Event::new(kind, subject, message));
        if let Some(event) = event.inspect(Event::log).filter(|_| queue.events.len() < MAX_QUEUED) {
            queue.events.push(event);
        } else if queue.limiter.skip(kind.name, kind.severity, now) > 1 {
            // The first one skipped has already told the writer that a summary will be due.
            return;
        }
        self.0.wake_writer.notify_one();
    }
}

impl Queue {
    fn take(&mut self, now: Instant) -> Vec<Event> {
        let mut events = mem::take(&mut self.events);
        let horizon = if self.closed { now + limiter::WINDOW } else { now };
        events.extend(self.limiter.take_summaries(horizon).into_iter().map(|summary| {
            let (count, kind) = (summary.count, summary.kind);
            let noun = if count == 1 { "event was" } else { "events were" };
            let message = format!("{count} more {kind} {noun} not recorded");
            let event = Event::new(at(summary.severity, CommonEvent::Skipped), "", message);
            event.log();
            event
        }));
        events
    }
}
