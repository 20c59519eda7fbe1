//! Turns the worker's events into the daemon's events, spans and history.

use std::{pin::pin, sync::Arc, time::Duration};

use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::time::sleep;
use weft::{ConnectionInfo, Direction, Event, Id, Outcome, TraceContext};
use weft_base::{events::Events, telemetry};

use super::{
    ConnectionEvent, Connections, convert,
    feed::{Feed, Gap},
    history, spans,
};

/// How long events gather after the last one was handled.
const LINGER: Duration = Duration::from_millis(20);

/// What other features do with each of the worker's events.
pub(super) type Handlers = Arc<Mutex<Vec<Box<dyn Fn(&Event) + Send>>>>;

pub(super) async fn run(connections: Connections, mut feed: Feed, history: history::Writer) {
    let Connections { context, handlers, .. } = &connections;
    while let Some(next) = next_in_a_batch(&mut feed).await {
        match next {
            Ok(event) => telemetry::context::during(trace_of(&event), || {
                handlers.lock().iter().for_each(|handle| handle(&event));
                handle(&connections, &history, event);
            }),
            Err(Gap { events, connections }) => {
                history.count_missing(connections);
                let message = format!(
                    "weftd fell behind and missed {events} of the worker's events, so the history \
                     lacks {connections} connections"
                );
                context.events.record(ConnectionEvent::HistoryDropped, "", message);
            }
        }
    }
}

/// Sleeps to batch events: waking this thread for each would cost the worker more than a connection.
async fn next_in_a_batch(feed: &mut Feed) -> Option<Result<Event, Gap>> {
    let mut next = pin!(feed.next());
    if let Some(ready) = next.as_mut().now_or_never() {
        return ready;
    }
    sleep(LINGER).await;
    next.await
}

fn trace_of(event: &Event) -> Option<TraceContext> {
    match event {
        Event::RequestEnded { request, .. } => request.trace,
        Event::ConnectionEnded(info) => info.trace,
        _ => None,
    }
}

fn handle(connections: &Connections, history: &history::Writer, event: Event) {
    let context = &connections.context;
    match event {
        Event::RequestEnded { request, outcome, .. } if outcome != Outcome::Accepted => {
            spans::refused(&context.tracer, &request, &outcome);
            connections.refused.add(request, outcome);
        }
        Event::ConnectionEstablished(info) => {
            spans::set_up(&context.tracer, &info);
            history.note_change();
            if !info.fallbacks.is_empty() {
                connections.test_path(&convert::connection(&info));
            }
        }
        Event::ConnectionEnded(info) => {
            if info.established.is_none() {
                spans::set_up(&context.tracer, &info);
            }
            if info.end.as_ref().is_some_and(|end| end.cause().is_failure()) {
                connections.test_path(&convert::connection(&info));
            }
            history.add(&info);
            record_failure(&context.events, &info);
            record_dropped(&context.events, info.id, info.counters.messages_unsent, "sent");
        }
        Event::MessagesDiscarded { connection, count, .. } => {
            record_dropped(&context.events, connection, count, "received");
        }
        Event::ConnectionEmptied(id) => history.note_emptied(id),
        _ => {}
    }
}

/// Records an event for any dropped messages. `never` is "sent" or "received".
pub(super) fn record_dropped(events: &Events, connection: Id, count: u64, never: &str) {
    let message = match count {
        0 => return,
        1 => format!("1 message was never {never}, and has been dropped"),
        _ => format!("{count} messages were never {never}, and have been dropped"),
    };
    events.record(ConnectionEvent::MessagesDropped, connection.to_string(), message);
}

/// `count` dates from the connection's end, so some may have been received since.
pub(super) fn record_lost_in_crash(events: &Events, connection: Id, count: u64) {
    let messages = if count == 1 { "message was" } else { "messages were" };
    let message = format!("up to {count} unread {messages} lost when weftd crashed or was killed");
    events.record(ConnectionEvent::MessagesDropped, connection.to_string(), message);
}

fn record_failure(events: &Events, info: &ConnectionInfo) {
    if let Some(end) = info.end.as_ref().filter(|end| end.cause().is_failure()) {
        let way = if info.direction == Direction::Outgoing { "to" } else { "from" };
        let message =
            format!("the connection {way} {} over {} failed: {end}", info.peer, info.transport);
        events.record(ConnectionEvent::Failed, info.id.to_string(), message);
    }
}
