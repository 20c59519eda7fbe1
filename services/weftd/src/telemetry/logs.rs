//! The log, on standard error. A thread of its own writes it, so that a reader that stops reading
//! costs lines and holds nothing else up.

use std::{
    env,
    io::{self, IsTerminal, Write},
    mem,
    sync::Arc,
    thread,
    time::Duration,
};

use opentelemetry::{SpanId, TraceId};
use parking_lot::{Condvar, Mutex};
use prometheus::IntCounter;
use tokio::sync::watch;
use tracing::{Level, Value, field::display};
use tracing_subscriber::{filter::Targets, fmt, prelude::*, reload};
use weft::TraceContext;

use crate::config::Settings;

/// A few thousand lines.
const MAX_QUEUED_BYTES: usize = 256 << 10;
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LogFormat {
    Text,
    /// One object on each line.
    Json,
}

/// The fields that join a line to its trace. Without a trace, they are left out.
pub(crate) fn ids(trace: Option<TraceContext>) -> (Option<impl Value>, Option<impl Value>) {
    let trace_id = trace.map(|trace| display(TraceId::from_bytes(trace.trace_id)));
    (trace_id, trace.map(|trace| display(SpanId::from_bytes(trace.span_id))))
}

/// Each write is queued or dropped whole, and never waits. It is cheap to clone.
#[derive(Clone)]
pub(crate) struct Log(Arc<Shared>);

struct Shared {
    queue: Mutex<Queue>,
    changed: Condvar,
    dropped: IntCounter,
}

#[derive(Default)]
struct Queue {
    text: Vec<u8>,
    /// Whether the thread has taken lines that it has yet to write.
    writing: bool,
}

impl Log {
    pub(crate) fn start() -> anyhow::Result<Self> {
        let help = "Lines of the log that were dropped, because standard error did not take them.";
        let dropped = IntCounter::new("weft_log_lines_dropped_total", help)?;
        let shared = Arc::new(Shared { queue: Mutex::default(), changed: Condvar::new(), dropped });
        let log = Self(shared.clone());
        thread::Builder::new().name("weftd-log".into()).spawn(move || shared.write_for_ever())?;
        Ok(log)
    }

    /// Sends `tracing`'s events here, at a level that follows `log.level`.
    pub(crate) fn trace(&self, mut settings: watch::Receiver<Arc<Settings>>) {
        let (filter, handle) = reload::Layer::new(targets(&settings.borrow_and_update()));
        let colour =
            io::stderr().is_terminal() && env::var_os("NO_COLOR").is_none_or(|v| v.is_empty());
        let log = self.clone();
        let lines = fmt::layer()
            .with_writer(move || log.clone())
            .with_target(false)
            // Those would go straight to standard error.
            .log_internal_errors(false);
        let lines = match settings.borrow().log_format.value {
            LogFormat::Text => lines.with_ansi(colour).boxed(),
            LogFormat::Json => lines.with_ansi(false).json().flatten_event(true).boxed(),
        };
        tracing_subscriber::registry().with(filter).with(lines).init();

        tokio::spawn(async move {
            while settings.changed().await.is_ok() {
                let targets = targets(&settings.borrow_and_update());
                let _ = handle.reload(targets);
            }
        });
    }

    pub(crate) fn dropped(&self) -> IntCounter {
        self.0.dropped.clone()
    }

    /// Gives what is queued a moment to be written.
    pub(crate) fn finish(self) {
        let unwritten = |queue: &mut Queue| queue.writing || !queue.text.is_empty();
        self.0.changed.wait_while_for(&mut self.0.queue.lock(), unwritten, FLUSH_TIMEOUT);
    }
}

impl Write for Log {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let mut queue = self.0.queue.lock();
        if queue.text.len() < MAX_QUEUED_BYTES {
            queue.text.extend_from_slice(line);
            self.0.changed.notify_all();
        } else {
            self.0.dropped.inc();
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Shared {
    fn write_for_ever(&self) {
        loop {
            // Line by line, so that other writers to the same pipe cannot land inside one.
            for line in self.take().split_inclusive(|&byte| byte == b'\n') {
                if io::stderr().write_all(line).is_err() {
                    self.dropped.inc();
                }
            }
        }
    }

    fn take(&self) -> Vec<u8> {
        let mut queue = self.queue.lock();
        queue.writing = false;
        self.changed.notify_all();
        self.changed.wait_while(&mut queue, |queue| queue.text.is_empty());
        queue.writing = true;
        mem::take(&mut queue.text)
    }
}

/// Libraries get no further than warnings, except at `trace`.
fn targets(settings: &Settings) -> Targets {
    let level = settings.log_level.value;
    let libraries = if level == Level::TRACE { Level::DEBUG } else { level.min(Level::WARN) };
    Targets::new().with_target("weft", level).with_default(libraries)
}
