//! Spans for the set-up of connections: the call, `weft.connect` under that, and under that the
//! server's `weft.admit`.

use std::time::SystemTime;

use opentelemetry::trace::SpanKind;
use weft::{Address, ConnectionInfo, Direction, Id, Outcome, RequestInfo, TraceContext, Transport};
use weft_base::telemetry::{Span, Tracer};

use crate::dataplane::enums::ProtoEnum;

const CONNECT: &str = "weft.connect";
const ADMIT: &str = "weft.admit";

/// The context of a call's connect span. With tracing off, the caller's context.
pub(crate) fn for_connect(tracer: &Tracer, call: Option<TraceContext>) -> Option<TraceContext> {
    if tracer.is_on() { call.map(counterpart) } else { call }
}

/// Maps a call's span id to its connect's, and back. A call's id is random and it connects once, so the
/// result is unique, and a connection need not store both.
fn counterpart(span: TraceContext) -> TraceContext {
    TraceContext { span_id: span.span_id.map(|byte| !byte), ..span }
}

/// Emits the set-up span, when a connection is established or ends before that.
pub(super) fn set_up(tracer: &Tracer, info: &ConnectionInfo) {
    let (name, kind, context, parent) = match info.direction {
        Direction::Outgoing => (CONNECT, SpanKind::Client, info.trace, info.trace.map(counterpart)),
        Direction::Incoming => (ADMIT, SpanKind::Server, tracer.reserve(info.trace), info.trace),
    };
    let Some(context) = context.filter(|context| context.sampled && tracer.is_on()) else { return };
    let mut steps = Vec::new();
    let mut time = info.created;
    for step in &info.steps {
        let span = Span::new(step.kind.label(), time, time + step.duration)
            .with("weft.transport", step.transport.name());
        time = span.end;
        steps.push(span);
    }
    let mut span = describe(
        Span { kind, children: steps, ..Span::new(name, info.created, time) },
        info.id,
        info.transport,
        &info.peer,
    );
    if let Some(listener) = &info.listener {
        span = span.with("weft.listener", listener.clone());
    }
    if let Some(port) = &info.port {
        span = span.with("weft.port", port.to_string());
    }
    if let Some(end) = info.end.as_ref().filter(|_| info.established.is_none()) {
        span =
            Span { error: Some(end.to_string()), ..span.with("error.type", end.cause().label()) };
    }
    tracer.emit_reserved(context, parent, span);
}

/// Emits the span of a request that was not accepted.
pub(super) fn refused(tracer: &Tracer, request: &RequestInfo, outcome: &Outcome) {
    if tracer.is_on() {
        let span = Span::new(ADMIT, request.created, SystemTime::now())
            .with("weft.listener", request.listener.clone());
        let span = Span { kind: SpanKind::Server, error: Some(outcome.to_string()), ..span };
        tracer.emit(request.trace, describe(span, request.id, request.transport, &request.client));
    }
}

fn describe(span: Span, id: Id, transport: Transport, peer: &Address) -> Span {
    span.with("weft.connection.id", id.to_string())
        .with("weft.transport", transport.name())
        .with("network.peer.address", peer.ip().to_string())
        .with("network.peer.port", i64::from(peer.port()))
}
