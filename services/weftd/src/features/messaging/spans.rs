//! The spans of sends, receives, pings and first contact.

use std::time::{Instant, SystemTime};

use opentelemetry::{KeyValue, Value, trace::SpanKind};
use weft::{
    TraceContext,
    messaging::{Message, Route},
};
use weft_base::{
    error::ApiError,
    telemetry::{Span, Tracer},
    text::clip,
};

use super::convert::{route_labels, wall_time};

/// Fits any valid name. A call may pass megabytes, which would otherwise sit in the span queue.
const MAX_NAME_BYTES: usize = 256;

/// The span of a send or a ping, emitted on drop. It counts as cancelled unless `end` was called.
pub(crate) struct CallSpan {
    tracer: Tracer,
    parent: Option<TraceContext>,
    /// `None` when tracing is off.
    own: Option<TraceContext>,
    /// `None` unless the trace is sampled.
    span: Option<Span>,
}

impl CallSpan {
    pub(crate) fn begin(
        tracer: &Tracer,
        parent: Option<TraceContext>,
        name: &'static str,
        peer: &str,
    ) -> Self {
        let own = tracer.reserve(parent);
        let span = own.filter(|own| own.sampled).map(|_| Span {
            error: Some("the call ended first".into()),
            ..outgoing(name, peer, SystemTime::now())
        });
        Self { tracer: tracer.clone(), parent, own, span }
    }

    /// The parent for the peer's spans: this one, or with tracing off, the call's caller.
    pub(crate) fn context(&self) -> Option<TraceContext> {
        self.own.or(self.parent)
    }

    pub(crate) fn add(&mut self, key: &'static str, value: impl Into<Value>) {
        if let Some(span) = &mut self.span {
            span.attributes.push(KeyValue::new(key, value));
        }
    }

    pub(crate) fn end(mut self, outcome: Result<&Route, &ApiError>) {
        self.span = self.span.take().map(|span| match outcome {
            Ok(route) => Span { error: None, ..with_route(span, route) },
            Err(status) => with_failure(span, status),
        });
    }
}

impl Drop for CallSpan {
    fn drop(&mut self) {
        if let Some((own, span)) = self.own.zip(self.span.take()) {
            self.tracer.emit_reserved(own, self.parent, Span { end: SystemTime::now(), ..span });
        }
    }
}

/// Covers a message's lease until it is consumed, in its sender's trace.
pub(crate) struct ReceiveSpan(CallSpan);

impl ReceiveSpan {
    /// `None` for a message that came without a trace.
    pub(crate) fn begin(tracer: &Tracer, message: &Message) -> Option<Self> {
        let mut call =
            CallSpan::begin(tracer, Some(message.trace?), "weft.receive", &message.origin);
        call.add("weft.message.channel", i64::from(message.channel));
        call.add("weft.message.length", message.data.len() as i64);
        call.span.iter_mut().for_each(|span| span.kind = SpanKind::Consumer);
        Some(Self(call))
    }

    pub(crate) fn context(&self) -> Option<TraceContext> {
        self.0.context()
    }

    pub(crate) fn end(mut self) {
        self.0.span.iter_mut().for_each(|span| span.error = None);
    }
}

/// This span has no parent, since any number of calls may wait for one contact.
pub(super) fn first_contact(tracer: &Tracer, peer: &str, dialled: Instant, route: &Route) {
    if tracer.is_on() {
        tracer.emit(None, with_route(outgoing("weft.contact", peer, wall_time(dialled)), route));
    }
}

fn outgoing(name: &'static str, peer: &str, start: SystemTime) -> Span {
    let span = Span { kind: SpanKind::Client, ..Span::new(name, start, SystemTime::now()) };
    span.with("weft.peer", clip(peer.to_owned(), MAX_NAME_BYTES))
}

fn with_route(span: Span, route: &Route) -> Span {
    match route_labels(route) {
        (kind, port) if port.is_empty() => span.with("weft.route", kind),
        (kind, port) => span.with("weft.route", kind).with("weft.port", port),
    }
}

fn with_failure(span: Span, status: &ApiError) -> Span {
    let span = Span { error: Some(status.message().into()), ..span };
    let Some(reason) = status.reason() else { return span };
    let span = span.with("error.type", reason.to_lowercase());
    match status.metadata("may_arrive") {
        Some(verdict) => span.with("weft.message.may_arrive", verdict == "true"),
        None => span,
    }
}
