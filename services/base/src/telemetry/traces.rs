//! Spans, sent to an OTLP collector when there is one.
//!
//! The dataplane reports timings afterwards, so each span is built once it has ended.

use std::{borrow::Cow, time::SystemTime};

use opentelemetry::{
    InstrumentationScope, KeyValue, SpanId, TraceFlags, TraceId, Value,
    trace::{SpanContext, SpanKind, Status, TraceState},
};
use opentelemetry_sdk::trace::{IdGenerator, RandomIdGenerator, SpanData};
use prometheus::IntCounter;
use tokio::sync::mpsc;
use weft_protocol::TraceContext;

use super::{Metrics, Settings, export::Exporter, sampling::Sampling, variables::Variables};
use crate::{metrics, settings::Live};

metrics! {
    /// Spans lost because the collector was slow or could not be reached.
    SPANS_DROPPED: counter "weft_spans_dropped_total" [];
}

/// A finished operation, with its steps as children.
pub struct Span {
    pub name: Cow<'static, str>,
    pub kind: SpanKind,
    pub start: SystemTime,
    pub end: SystemTime,
    pub attributes: Vec<KeyValue>,
    /// The error, if the operation failed.
    pub error: Option<String>,
    pub children: Vec<Span>,
}

impl Span {
    pub fn new(name: impl Into<Cow<'static, str>>, start: SystemTime, end: SystemTime) -> Self {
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

    pub fn with(mut self, key: &'static str, value: impl Into<Value>) -> Self {
        self.attributes.push(KeyValue::new(key, value));
        self
    }
}

/// Takes finished spans from any thread, and never waits. It is cheap to clone.
#[derive(Clone)]
pub struct Tracer {
    queue: Option<mpsc::Sender<SpanData>>,
    sampling: Sampling,
    dropped: IntCounter,
}

impl Tracer {
    pub fn start(
        settings: Live<Settings>,
        node_name: &str,
        metrics: &Metrics,
    ) -> anyhow::Result<(Self, Exporter)> {
        let dropped = metrics.counter(SPANS_DROPPED)?;
        let (variables, at_start) = (Variables::of_process(), settings.get());
        let (queue, exporter) = Exporter::start(&at_start, node_name, &variables, dropped.clone())?;
        Ok((Self { queue, sampling: Sampling::new(settings, &variables), dropped }, exporter))
    }

    /// Whether spans go anywhere. When they do not, there is no need to build them.
    pub fn is_on(&self) -> bool {
        self.queue.is_some()
    }

    /// Sends `span` and its children, under `parent` or as a new trace, if that is sampled.
    pub fn emit(&self, parent: Option<TraceContext>, span: Span) {
        if let Some(context) = self.reserve(parent) {
            self.emit_reserved(context, parent, span);
        }
    }

    /// Allocates a span's id before it ends, so that it can be a parent. An unsampled span gets an id too,
    /// which tells other nodes not to record its trace. `None` when tracing is off.
    pub fn reserve(&self, parent: Option<TraceContext>) -> Option<TraceContext> {
        self.is_on().then(|| {
            let new_trace = || RandomIdGenerator::default().new_trace_id().to_bytes();
            let trace_id = parent.map_or_else(new_trace, |parent| parent.trace_id);
            let sampled = self.sampling.keeps(trace_id, parent.map(|parent| parent.sampled));
            TraceContext { trace_id, span_id: new_span_id(), sampled }
        })
    }

    /// Sends the span for which [`Tracer::reserve`] gave `context`, if it is sampled.
    pub fn emit_reserved(&self, context: TraceContext, parent: Option<TraceContext>, span: Span) {
        let Some(queue) = self.queue.as_ref().filter(|_| context.sampled) else { return };
        let is_entry = matches!(span.kind, SpanKind::Server | SpanKind::Consumer);
        let data = SpanData {
            span_context: SpanContext::new(
                TraceId::from_bytes(context.trace_id),
                SpanId::from_bytes(context.span_id),
                TraceFlags::SAMPLED,
                false,
                TraceState::NONE,
            ),
            parent_span_id: parent.map_or(SpanId::INVALID, |p| SpanId::from_bytes(p.span_id)),
            parent_span_is_remote: parent.is_some() && is_entry,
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
            let own = TraceContext { span_id: new_span_id(), ..context };
            self.emit_reserved(own, Some(context), child);
        }
    }
}

fn new_span_id() -> [u8; 8] {
    RandomIdGenerator::default().new_span_id().to_bytes()
}

/// Formats `context` as a W3C `traceparent` header.
pub fn traceparent(context: TraceContext) -> String {
    let (trace, span) =
        (TraceId::from_bytes(context.trace_id), SpanId::from_bytes(context.span_id));
    format!("00-{trace}-{span}-{:02x}", u8::from(context.sampled))
}

#[cfg(test)]
mod tests {
    use super::{super::sampling::tests::sampling, *};

    fn tracer(capacity: usize) -> (Tracer, mpsc::Receiver<SpanData>) {
        let (queue, spans) = mpsc::channel(capacity);
        let (sampling, dropped) = (sampling(&[], &[]), IntCounter::new("a", "A.").unwrap());
        (Tracer { queue: Some(queue), sampling, dropped }, spans)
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
