//! The log, on standard error. It has its own thread, so a stalled reader loses lines but blocks nothing.

use std::{
    env,
    io::{self, IsTerminal, Write},
    sync::mpsc,
    thread,
    time::Duration,
};

use opentelemetry::{SpanId, TraceId};
use tracing::{Level, Value, field::display};
use tracing_appender::non_blocking::{NonBlocking, NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::{filter::Targets, fmt, prelude::*, reload};
use weft_protocol::TraceContext;

use super::{Metrics, Settings};
use crate::{metrics, settings::Live};

/// Limit (Events and logs): Log lines queued for writing.
/// Past it: Further lines are dropped, and counted.
const MAX_QUEUED_LINES: usize = 2048;
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

metrics! {
    /// Lines of the log that standard error was too slow to take.
    LOG_LINES_DROPPED: counter "weft_log_lines_dropped_total" [];
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LogFormat {
    Text,
    /// One object on each line.
    Json,
}

/// The fields that join a line to its trace. Without a trace, they are left out.
pub fn ids(trace: Option<TraceContext>) -> (Option<impl Value>, Option<impl Value>) {
    let trace_id = trace.map(|trace| display(TraceId::from_bytes(trace.trace_id)));
    (trace_id, trace.map(|trace| display(SpanId::from_bytes(trace.span_id))))
}

/// Each write is queued or dropped whole, and never waits.
pub struct Log {
    writer: NonBlocking,
    flush: WorkerGuard,
}

impl Log {
    pub fn start() -> Self {
        let builder = NonBlockingBuilder::default().buffered_lines_limit(MAX_QUEUED_LINES);
        let (writer, flush) = builder.lossy(true).thread_name("weftd-log").finish(io::stderr());
        Self { writer, flush }
    }

    pub fn writer(&self) -> impl Write + use<> {
        self.writer.clone()
    }

    /// Sends `tracing`'s events here, at a level that follows `log.level`.
    pub fn trace(&self, mut live: Live<Settings>, metrics: &Metrics) {
        let settings = live.latest();
        let (filter, handle) = reload::Layer::new(targets(&settings));
        let colour =
            io::stderr().is_terminal() && env::var_os("NO_COLOR").is_none_or(|v| v.is_empty());
        let lines = fmt::layer()
            .with_writer(self.writer.clone())
            .with_target(false)
            // Internal errors would go straight to standard error.
            .log_internal_errors(false);
        let lines = match settings.log_format.value {
            LogFormat::Text => lines.with_ansi(colour).boxed(),
            LogFormat::Json => lines.with_ansi(false).json().flatten_event(true).boxed(),
        };
        tracing_subscriber::registry().with(filter).with(lines).init();

        let dropped = self.writer.error_counter();
        metrics.add_reading(move |snapshot| {
            snapshot.add(LOG_LINES_DROPPED, [], dropped.dropped_lines())
        });
        tokio::spawn(async move {
            loop {
                let _ = handle.reload(targets(&*live.reloaded().await));
            }
        });
    }

    /// Flushes queued lines, for at most `FLUSH_TIMEOUT`.
    pub fn finish(self) {
        // Drop the guard on another thread: it prints an error if the queue is full, which can block.
        let (flushed, wait) = mpsc::channel::<()>();
        let _ = thread::Builder::new().spawn(move || drop((self.flush, flushed)));
        let _ = wait.recv_timeout(FLUSH_TIMEOUT);
    }
}

/// Libraries log only warnings and errors, except at `trace`.
fn targets(settings: &Settings) -> Targets {
    let level = settings.log_level.value;
    let libraries = if level == Level::TRACE { Level::DEBUG } else { level.min(Level::WARN) };
    Targets::new().with_target("weft", level).with_default(libraries)
}
