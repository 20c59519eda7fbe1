//! Gives every call its metrics and its span, from the request's headers to the last trailer.

use std::{
    collections::HashMap,
    sync::Arc,
    task::{Context, Poll, ready},
    time::{Instant, SystemTime},
};

use futures_util::{FutureExt, future::BoxFuture};
use http::{HeaderMap, Request, Response};
use opentelemetry::{
    propagation::TextMapPropagator,
    trace::{SpanKind, TraceContextExt},
};
use opentelemetry_sdk::propagation::TraceContextPropagator;
use prometheus::{HistogramVec, IntCounterVec, IntGauge};
use tokio_util::sync::CancellationToken;
use tonic::{Code, Status, body::Body};
use weft_protocol::TraceContext;

use super::{Rule, gate::Gate};
use crate::{
    body::{self, Filter, Next},
    error::{self, code_name},
    feature, metrics,
    telemetry::{Span, Tracer, context, logs},
};

metrics! {
    /// Calls that have ended. A method that weftd lacks is `unknown`.
    GRPC_REQUESTS: counter "weft_grpc_requests_total" [service, method, code];
    /// How long calls took, to the end of their streams.
    GRPC_REQUEST_SECONDS: histogram "weft_grpc_request_seconds" [service, method];
    /// Calls under way, watches included.
    GRPC_REQUESTS_IN_FLIGHT: gauge "weft_grpc_requests_in_flight" [];
}

/// Wraps the gate with metrics and tracing.
pub(super) struct Observer {
    gate: Gate,
    /// By path. Any other path counts as `unknown`, so that clients cannot invent label values.
    rules: HashMap<String, Arc<Rule>>,
    requests: IntCounterVec,
    seconds: HistogramVec,
    in_flight: IntGauge,
    tracer: Tracer,
    stopping: CancellationToken,
}

impl Observer {
    pub(super) fn new(
        gate: Gate,
        rules: Vec<Rule>,
        context: &feature::Context,
    ) -> prometheus::Result<Self> {
        Ok(Self {
            gate,
            rules: rules.into_iter().map(|rule| (rule.path(), Arc::new(rule))).collect(),
            requests: context.metrics.counters(GRPC_REQUESTS, [])?,
            seconds: context.metrics.histograms(GRPC_REQUEST_SECONDS, [])?,
            in_flight: context.metrics.gauge(GRPC_REQUESTS_IN_FLIGHT)?,
            tracer: context.tracer.clone(),
            stopping: context.stopping.clone(),
        })
    }

    pub(super) fn call(
        self: &Arc<Self>,
        request: Request<Body>,
    ) -> BoxFuture<'static, Response<Body>> {
        let mut call = Call::begin(self.clone(), &request);
        let trace = call.context.or(call.caller);

        let response = context::within(trace, self.gate.clone().call(call.rule.clone(), request));
        async move {
            let response = response.await;
            // A call that fails before its first response has its status in the headers.
            call.status = Status::from_header_map(response.headers());
            if call.status.is_some() {
                return response;
            }
            // The health and reflection services ignore shutdown, and clients hold their streams open. weft's
            // own services end their streams themselves.
            let is_standard = call.rule.as_ref().is_some_and(|it| it.service.starts_with("grpc."));
            let stopped =
                is_standard.then(|| call.observer.stopping.clone().cancelled_owned().boxed());
            response.map(|body| Observed { call: Some(call), stopped }.around(body))
        }
        .boxed()
    }
}

/// A call under way. It is reported when dropped, so also when its client goes away.
struct Call {
    observer: Arc<Observer>,
    rule: Option<Arc<Rule>>,
    caller: Option<TraceContext>,
    context: Option<TraceContext>,
    start: Instant,
    start_time: SystemTime,
    status: Option<Status>,
}

impl Call {
    fn begin(observer: Arc<Observer>, request: &Request<Body>) -> Self {
        let rule = observer.rules.get(request.uri().path()).cloned();
        observer.in_flight.inc();
        let caller = caller_context(request.headers());
        let context = observer.tracer.reserve(caller);
        let (start, start_time) = (Instant::now(), SystemTime::now());
        Self { observer, rule, caller, context, start, start_time, status: None }
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        let elapsed = self.start.elapsed();
        let (service, method) =
            self.rule.as_ref().map_or(("unknown", "unknown"), |rule| (rule.service, &rule.method));
        let (code, message) =
            self.status.as_ref().map_or((Code::Cancelled, ""), |s| (s.code(), s.message()));
        let code_name = code_name(code);
        self.observer.in_flight.dec();
        self.observer.seconds.with_label_values(&[service, method]).observe(elapsed.as_secs_f64());
        self.observer.requests.with_label_values(&[service, method, code_name]).inc();
        let (trace_id, span_id) = logs::ids(self.context.or(self.caller));
        tracing::debug!(?elapsed, trace_id, span_id, "{service}/{method} ended with {code_name}");

        if let Some(context) = self.context.filter(|context| context.sampled) {
            let (start, end) = (self.start_time, self.start_time + elapsed);
            let mut span = Span::new(format!("{service}/{method}"), start, end)
                .with("rpc.system", "grpc")
                .with("rpc.service", service.to_owned())
                .with("rpc.method", method.to_owned())
                .with("rpc.grpc.status_code", code as i64);
            span.kind = SpanKind::Server;
            // Cancelling is how a client ends a watch.
            span.error = (!matches!(code, Code::Ok | Code::Cancelled)).then(|| message.into());
            self.observer.tracer.emit_reserved(context, self.caller, span);
        }
    }
}

struct Observed {
    /// `None` after the trailers.
    call: Option<Call>,
    stopped: Option<BoxFuture<'static, ()>>,
}

impl Filter for Observed {
    fn poll_next(&mut self, body: &mut Body, cx: &mut Context<'_>) -> Poll<Next> {
        if self.call.is_none() {
            return Poll::Ready(None);
        }
        let frame = match (body::poll(body, cx), &mut self.stopped) {
            (Poll::Ready(frame), _) => frame,
            (Poll::Pending, None) => return Poll::Pending,
            (Poll::Pending, Some(stopped)) => {
                ready!(stopped.poll_unpin(cx));
                body::trailers(error::stopping())
            }
        };
        let status = match &frame {
            Some(Ok(frame)) => frame.trailers_ref().and_then(Status::from_header_map),
            Some(Err(status)) => Some(status.clone()),
            None => None,
        };
        if let Some(mut call) = self.call.take_if(|_| status.is_some()) {
            call.status = status;
        }
        Poll::Ready(frame)
    }
}

/// The span that a valid W3C `traceparent` header names.
fn caller_context(headers: &HeaderMap) -> Option<TraceContext> {
    const HEADER: &str = "traceparent";
    let carrier =
        HashMap::from([(HEADER.to_owned(), headers.get(HEADER)?.to_str().ok()?.to_owned())]);
    let extracted = TraceContextPropagator::new().extract(&carrier);
    let caller = extracted.span().span_context().clone();
    caller.is_valid().then(|| TraceContext {
        trace_id: caller.trace_id().to_bytes(),
        span_id: caller.span_id().to_bytes(),
        sampled: caller.is_sampled(),
    })
}
