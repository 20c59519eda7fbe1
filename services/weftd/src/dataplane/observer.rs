//! Turns the worker's events into the daemon's events, spans and history.

use tokio_util::sync::CancellationToken;
use weft::{ConnectionInfo, Direction, Event, ListenerInfo, Missed, Outcome};

use super::{convert::Twin, history, spans};
use crate::{
    daemon::Daemon,
    events::{Events, Severity},
};

/// Runs until the worker has `drained`, and everything that it said has been handled.
pub(super) async fn run(
    daemon: Daemon,
    mut events: weft::Events,
    history: history::Writer,
    drained: CancellationToken,
) {
    loop {
        let event = tokio::select! {
            biased;
            event = events.next() => event,
            () = drained.cancelled(), if events.is_empty() => None,
        };
        match event {
            Some(Ok(event)) => handle(&daemon, &history, event),
            Some(Err(Missed(count))) => {
                let message = format!(
                    "{count} of the worker's events are missing from the history and the traces"
                );
                daemon.events.record(Severity::Error, "history.dropped", "", message);
            }
            None if drained.is_cancelled() && !events.is_empty() => {}
            None => return,
        }
    }
}

fn handle(daemon: &Daemon, history: &history::Writer, event: Event) {
    match event {
        Event::RequestEnded { request, outcome, .. } if outcome != Outcome::Accepted => {
            spans::refused(&daemon.tracer, &request, &outcome);
            let kind = if outcome == Outcome::Abandoned {
                "request.abandoned"
            } else {
                "request.rejected"
            };
            let message = format!(
                "request {} from {} over {} was {outcome}",
                request.id, request.client, request.transport
            );
            daemon.events.record(Severity::Info, kind, &request.listener, message);
        }
        Event::ConnectionEstablished(info) => spans::set_up(&daemon.tracer, &info),
        Event::ConnectionEnded(info) => {
            if info.established.is_none() {
                spans::set_up(&daemon.tracer, &info);
            }
            history.add(&info);
            record_failure(&daemon.events, &info);
        }
        Event::MessagesDiscarded { connection, count, .. } => {
            let message = format!("{count} messages were never received, and have been dropped");
            daemon.events.record(
                Severity::Warning,
                "connection.messages_dropped",
                connection.to_string(),
                message,
            );
        }
        Event::BindingsChanged(info) => record_bindings(&daemon.events, &info),
        _ => {}
    }
}

fn record_failure(events: &Events, info: &ConnectionInfo) {
    if let Some(end) = info.end.as_ref().filter(|end| end.cause().is_failure()) {
        let way = if info.direction == Direction::Outgoing { "to" } else { "from" };
        let message =
            format!("the connection {way} {} over {} failed: {end}", info.peer, info.transport);
        events.record(Severity::Warning, "connection.failed", info.id.to_string(), message);
    }
}

pub(super) fn record_bindings(events: &Events, info: &ListenerInfo) {
    let (severity, kind) = match info.is_degraded() {
        true => (Severity::Warning, "listener.degraded"),
        false => (Severity::Info, "listener.bound"),
    };
    events.record(
        severity,
        kind,
        &info.name,
        format!("{}: {}", info.address, describe_bindings(info)),
    );
}

pub(super) fn describe_bindings(info: &ListenerInfo) -> String {
    let describe = |binding: &weft::Binding| match binding.detail.as_str() {
        "" => format!("{} {}", binding.transport, binding.state.label()),
        why => format!("{} {} ({why})", binding.transport, binding.state.label()),
    };
    info.bindings.iter().map(describe).collect::<Vec<_>>().join(", ")
}
