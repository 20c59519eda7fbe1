//! The spans of a call's path lookups.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::SystemTime,
};

use opentelemetry::trace::SpanKind;
use weft::{
    TraceContext,
    sa::{Answer, Destination, Port, Requester, Resolution},
};
use weft_base::telemetry::{Span, Tracer};

use super::convert;

/// Cache hits come faster than spans can be exported, and would crowd out more useful spans.
///
/// Limit (Paths): Trace spans for cache hits, per call.
/// Past it: Further hits have no span.
const MAX_HIT_SPANS: usize = 100;

/// What the spans of one call on one port have in common.
pub(super) struct Spans {
    tracer: Tracer,
    parent: TraceContext,
    port: Port,
    requester: Requester,
    hits: AtomicUsize,
}

impl Spans {
    /// `None` unless the call is traced.
    pub(super) fn new(
        tracer: &Tracer,
        call: Option<TraceContext>,
        port: &Port,
        requester: Requester,
    ) -> Option<Arc<Self>> {
        let parent = call.filter(|call| call.sampled && tracer.is_on())?;
        let (tracer, port, hits) = (tracer.clone(), port.clone(), AtomicUsize::new(0));
        Some(Arc::new(Self { tracer, parent, port, requester, hits }))
    }

    pub(super) fn begin(self: &Arc<Self>, destination: Destination) -> QuerySpan {
        QuerySpan { spans: self.clone(), destination, start: SystemTime::now(), ended: false }
    }
}

/// One lookup's span. If it is dropped before its end, the lookup was cancelled.
pub(super) struct QuerySpan {
    spans: Arc<Spans>,
    destination: Destination,
    start: SystemTime,
    ended: bool,
}

impl QuerySpan {
    pub(super) fn end(mut self, resolution: &Resolution) {
        self.ended = true;
        if matches!(resolution.answer, Answer::Cache | Answer::Stale)
            && self.spans.hits.fetch_add(1, Ordering::Relaxed) >= MAX_HIT_SPANS
        {
            return;
        }
        let answer = convert::answer(resolution.answer).as_str_name();
        let answer = answer.trim_start_matches("PATH_ANSWER_").to_lowercase();
        let end = self.start + resolution.queued + resolution.flight;
        let span = self
            .span(end, resolution.result.as_ref().err().map(ToString::to_string))
            .with("weft.sa.answer", answer)
            .with("weft.sa.attempts", i64::from(resolution.attempts))
            .with("weft.sa.queue_seconds", resolution.queued.as_secs_f64());
        self.spans.tracer.emit(Some(self.spans.parent), span);
    }

    fn span(&self, end: SystemTime, error: Option<String>) -> Span {
        let Spans { port, requester, .. } = &*self.spans;
        let span = Span { kind: SpanKind::Client, error, ..Span::new("sa.query", self.start, end) }
            .with("weft.port", port.name().to_string())
            .with("weft.simulated", port.is_simulated())
            .with("weft.sa.destination", self.destination.to_string());
        match *requester {
            Requester::Process { uid, pid } => span
                .with("weft.sa.requester.uid", i64::from(uid))
                .with("weft.sa.requester.pid", i64::from(pid)),
            _ => span,
        }
    }
}

impl Drop for QuerySpan {
    fn drop(&mut self) {
        if !self.ended {
            let span = self.span(SystemTime::now(), Some("the call ended first".into()));
            self.spans.tracer.emit(Some(self.spans.parent), span);
        }
    }
}
