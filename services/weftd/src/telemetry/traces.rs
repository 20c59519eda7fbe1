//! Spans, sent to an OTLP collector when there is one.
//!
//! The engines report what happened with its times, so a span is made whole, after the fact.

use std::{
    borrow::Cow,
    mem,
    time::{Duration, SystemTime},
};

use anyhow::Context;
use opentelemetry::{
    InstrumentationScope, KeyValue, SpanId, TraceFlags, TraceId, Value,
    trace::{SpanContext, SpanKind, Status, TraceState},
};
use opentelemetry_otlp::{SpanExporter, WithExportConfig};
use opentelemetry_sdk::{
    Resource,
    trace::{IdGenerator, RandomIdGenerator, SpanData, SpanExporter as _},
};
use prometheus::IntCounter;
use tokio::{sync::mpsc, task::JoinHandle, time::timeout};
use tokio_util::sync::CancellationToken;
use weft::TraceContext;

use super::Metrics;
use crate::{VERSION, config::Settings};

/// Holds a launch storm's spans. It takes memory only as it fills.
const MAX_QUEUED: usize = 32_768;
/// Keeps a request well under the 4 MiB that collectors accept.
const MAX_BATCH: usize = 1024;
/// How long a span waits for others to share its request.
const LINGER: Duration = Duration::from_millis(200);
const EXPORT_TIMEOUT: Duration = Duration::from_secs(10);
/// The most that a dead collector delays the daemon's exit.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

/// Something that has finished, with the steps that it was made of.
pub(crate) struct Span {
    pub(crate) name: Cow<'static, str>,
    pub(crate) kind: SpanKind,
    pub(crate) start: SystemTime,
    pub(crate) end: SystemTime,
    pub(crate) attributes: Vec<KeyValue>,
    /// Why it failed, if it did.
    pub(crate) error: Option<String>,
    pub(crate) children: Vec<Span>,
}

impl Span {
    pub(crate) fn new(
        name: impl Into<Cow<'static, str>>,
        start: SystemTime,
        end: SystemTime,
    ) -> Self {
        Self {
            name: name.into(),
            kind: SpanKind::Internal,
            start,
            end,
            attributes: Vec::new(),
            error: None,
            children: Vec::new(),
        }
    }

    pub(crate) fn with(mut self, key: &'static str, value: impl Into<Value>) -> Self {
        self.attributes.push(KeyValue::new(key, value));
        self
    }
}

/// Takes finished spans from any thread, and never waits. It is cheap to clone.
#[derive(Clone)]
pub(crate) struct Tracer {
    queue: Option<mpsc::Sender<SpanData>>,
    dropped: IntCounter,
}

impl Tracer {
    pub(crate) fn start(
        settings: &Settings,
        metrics: &Metrics,
    ) -> anyhow::Result<(Self, Exporter)> {
        let help = "Spans lost because the collector was slow or could not be reached.";
        let dropped = metrics.register(IntCounter::new("weft_spans_dropped_total", help)?)?;
        let finishing = CancellationToken::new();
        let Some(endpoint) = &settings.otlp_endpoint.value else {
            return Ok((Self { queue: None, dropped }, Exporter { task: None, finishing }));
        };

        let mut client = SpanExporter::builder()
            .with_tonic()
            .with_endpoint(endpoint)
            .with_timeout(EXPORT_TIMEOUT)
            .build()
            .context("cannot set up the export of traces (see --otlp)")?;
        let node = [
            KeyValue::new("service.version", VERSION),
            KeyValue::new("service.instance.id", settings.name.value.clone()),
            KeyValue::new("host.name", settings.name.value.clone()),
        ];
        client.set_resource(
            &Resource::builder().with_service_name("weftd").with_attributes(node).build(),
        );
        let (queue, spans) = mpsc::channel(MAX_QUEUED);
        let task = tokio::spawn(export(client, spans, dropped.clone(), finishing.clone()));
        Ok((Self { queue: Some(queue), dropped }, Exporter { task: Some(task), finishing }))
    }

    /// Whether spans go anywhere. When they do not, there is no need to build them.
    pub(crate) fn is_on(&self) -> bool {
        self.queue.is_some()
    }

    /// Sends `span` and its children, under `parent` or as a new trace.
    pub(crate) fn emit(&self, parent: Option<TraceContext>, span: Span) {
        if let Some(context) = self.reserve(parent) {
            self.emit_reserved(context, parent, span);
        }
    }

    /// Names a span before it ends, so that others can have it as their parent. Gives `None` when
    /// it would not be sent: tracing is off, or `parent` is not sampled.
    pub(crate) fn reserve(&self, parent: Option<TraceContext>) -> Option<TraceContext> {
        let ids = RandomIdGenerator::default();
        (self.is_on() && parent.is_none_or(|parent| parent.sampled)).then(|| TraceContext {
            trace_id: parent
                .map_or_else(|| ids.new_trace_id().to_bytes(), |parent| parent.trace_id),
            span_id: ids.new_span_id().to_bytes(),
            sampled: true,
        })
    }

    /// Sends the span for which [`Tracer::reserve`] gave `context`.
    pub(crate) fn emit_reserved(
        &self,
        context: TraceContext,
        parent: Option<TraceContext>,
        span: Span,
    ) {
        let Some(queue) = &self.queue else { return };
        let data = SpanData {
            span_context: SpanContext::new(
                TraceId::from_bytes(context.trace_id),
                SpanId::from_bytes(context.span_id),
                TraceFlags::SAMPLED,
                false,
                TraceState::NONE,
            ),
            parent_span_id: parent.map_or(SpanId::INVALID, |p| SpanId::from_bytes(p.span_id)),
            parent_span_is_remote: parent.is_some() && span.kind == SpanKind::Server,
            span_kind: span.kind,
            name: span.name,
            start_time: span.start,
            end_time: span.end,
            attributes: span.attributes,
            dropped_attributes_count: 0,
            events: Default::default(),
            links: Default::default(),
            status: span.error.map_or(Status::Unset, Status::error),
            instrumentation_scope: InstrumentationScope::builder("weftd").build(),
        };
        if queue.try_send(data).is_err() {
            self.dropped.inc();
        }
        for child in span.children {
            self.emit(Some(context), child);
        }
    }
}

/// The task that sends spans.
pub(crate) struct Exporter {
    task: Option<JoinHandle<()>>,
    finishing: CancellationToken,
}

impl Exporter {
    /// Sends what is queued, if the collector takes it soon.
    pub(crate) async fn finish(self) {
        self.finishing.cancel();
        if let Some(task) = self.task
            && timeout(FLUSH_TIMEOUT, task).await.is_err()
        {
            tracing::warn!("the collector did not take the last spans in time");
        }
    }
}

/// Unlike the SDK's batch processor, this counts what it loses, and needs no thread or idle timer.
async fn export(
    client: SpanExporter,
    mut spans: mpsc::Receiver<SpanData>,
    dropped: IntCounter,
    finishing: CancellationToken,
) {
    let mut failing = false;
    loop {
        let first = tokio::select! {
            biased;
            Some(first) = spans.recv() => first,
            () = finishing.cancelled() => match spans.try_recv() {
                Ok(first) => first,
                Err(_) => return,
            },
        };
        if spans.len() < MAX_BATCH {
            let _ = timeout(LINGER, finishing.cancelled()).await;
        }
        let rest = std::iter::from_fn(|| spans.try_recv().ok());
        let batch: Vec<SpanData> = [first].into_iter().chain(rest).take(MAX_BATCH).collect();
        let count = batch.len() as u64;
        match client.export(batch).await {
            Ok(()) if mem::take(&mut failing) => tracing::info!("spans reach the collector again"),
            Ok(()) => {}
            Err(error) => {
                dropped.inc_by(count);
                if !mem::replace(&mut failing, true) {
                    tracing::warn!(error = ?error.to_string(), "dropping spans until the collector takes them");
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tracer(capacity: usize) -> (Tracer, mpsc::Receiver<SpanData>) {
        let (queue, spans) = mpsc::channel(capacity);
        (Tracer { queue: Some(queue), dropped: IntCounter::new("a", "A.").unwrap() }, spans)
    }

    fn span_with_children(count: usize) -> Span {
        let span = |name| Span::new(name, SystemTime::now(), SystemTime::now());
        Span { children: (0..count).map(|_| span("step")).collect(), ..span("whole") }
    }

    #[test]
    fn children_hang_under_their_span_and_the_overflow_is_counted() {
        let (tracer, mut spans) = tracer(2);
        let caller = TraceContext { trace_id: [1; 16], span_id: [2; 8], sampled: true };
        tracer.emit(Some(caller), span_with_children(4));
        let (whole, step) = (spans.try_recv().unwrap(), spans.try_recv().unwrap());
        assert_eq!(whole.parent_span_id.to_bytes(), caller.span_id);
        assert_eq!(step.parent_span_id, whole.span_context.span_id());
        assert_eq!(step.span_context.trace_id().to_bytes(), caller.trace_id);
        assert_eq!(tracer.dropped.get(), 3);
    }

    #[test]
    fn a_trace_that_is_not_sampled_is_not_sent() {
        let (tracer, spans) = tracer(2);
        let caller = TraceContext { trace_id: [1; 16], span_id: [2; 8], sampled: false };
        tracer.emit(Some(caller), span_with_children(1));
        assert!(spans.is_empty());
    }
}
