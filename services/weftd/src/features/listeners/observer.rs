//! Turns the worker's events about listeners into the daemon's.

use weft::{Event, ListenerInfo, Outcome, RejectCause};
use weft_base::{event_kinds, events::Events};

use super::Listeners;
use crate::dataplane::enums::ProtoEnum;

event_kinds! {
    pub(super) enum ListenerEvent {
        /// A listener was created through the API, or from the file.
        Created = "listener.created", Info;
        /// Its rules have changed, or the file has moved it.
        Updated = "listener.updated", Info;
        /// It was deleted through the API, or has left the file.
        Deleted = "listener.deleted", Info;
        /// It has lost a binding, or has none.
        Degraded = "listener.degraded", Warning;
        /// Its bindings have changed, and it is not degraded.
        Bound = "listener.bound", Info;
        /// It cannot be started. This is retried.
        Unusable = "listener.unusable", Error;
        /// The file declares a name that was created through the API.
        NameTaken = "listener.name_taken", Warning;
        /// A request was rejected.
        RequestRejected = "request.rejected", Info;
        /// A request's client left before the decision.
        RequestAbandoned = "request.abandoned", Info;
    }
}

pub(super) fn handle(listeners: &Listeners, event: &Event) {
    let events = &listeners.context.events;
    match event {
        Event::RequestEnded { request, outcome, .. } if *outcome != Outcome::Accepted => {
            let message = format!(
                "request {} from {} over {} was {outcome}",
                request.id, request.client, request.transport
            );
            match outcome {
                Outcome::Abandoned => {
                    events.record(ListenerEvent::RequestAbandoned, &request.listener, message)
                }
                Outcome::Rejected(rejection) if rejection.cause == RejectCause::Operator => {
                    events.record_decision(
                        ListenerEvent::RequestRejected,
                        &request.listener,
                        message,
                    );
                }
                _ => events.record(ListenerEvent::RequestRejected, &request.listener, message),
            }
        }
        Event::BindingsChanged(info) => {
            record_bindings(events, info);
            // The listener may have picked a port, which must be stored.
            listeners.pass_due.notify_one();
        }
        _ => {}
    }
}

pub(super) fn record_bindings(events: &Events, info: &ListenerInfo) {
    let kind = if info.is_degraded() { ListenerEvent::Degraded } else { ListenerEvent::Bound };
    events.record(
        kind,
        &info.name,
        format!("{}: {}", describe_site(info), describe_bindings(info)),
    );
}

pub(super) fn describe_site(info: &ListenerInfo) -> String {
    match &info.interface {
        Some(name) if info.address.ip().is_unspecified() => {
            format!("port {} of {name}", info.address.port())
        }
        Some(name) => format!("{} of {name}", info.address),
        None => info.address.to_string(),
    }
}

pub(super) fn describe_bindings(info: &ListenerInfo) -> String {
    let describe = |binding: &weft::Binding| match binding.detail.as_str() {
        "" => format!("{} {}", binding.transport, binding.state.label()),
        why => format!("{} {} ({why})", binding.transport, binding.state.label()),
    };
    info.bindings.iter().map(describe).collect::<Vec<_>>().join(", ")
}
