//! Turns the messenger's events into the daemon's events and spans.

use weft::{
    Missed,
    messaging::{Event, Failure, PeerChange, RailStatus, Refusal, Route},
};
use weft_base::{
    event_kinds,
    events::{CommonEvent, EventKind, Severity, at},
    feature::Context,
};

use super::spans;

event_kinds! {
    pub(super) enum PeerEvent {
        /// Messaging listens for peers.
        Started = "messaging.started", Info;
        /// A reload has changed messaging's cluster keys.
        KeysChanged = "messaging.keys_changed", Info;
        /// A sender gave a message up, since the inbox had no room for its channel.
        ChannelFull = "messaging.channel_full", Warning;
        /// A channel was purged.
        ChannelPurged = "messaging.channel_purged", Info;
        /// Messages cannot be stored, so their senders wait.
        StoreFailed = "messaging.store_failed", Error;
        /// Messages are stored again.
        StoreRecovered = "messaging.store_recovered", Info;
        /// A peer was created through the API, or from the file.
        Created = "peer.created", Info;
        /// The file has changed a peer's address or port.
        Updated = "peer.updated", Info;
        /// A peer was deleted through the API, or has left the file.
        Deleted = "peer.deleted", Info;
        /// A peer cannot be added. This is retried.
        Unusable = "peer.unusable", Error;
        /// The file declares a name that was created through the API.
        NameTaken = "peer.name_taken", Warning;
        /// A session with a peer has begun.
        Connected = "peer.connected", Info;
        /// A peer said goodbye.
        Left = "peer.left", Info;
        /// A peer has restarted.
        Restarted = "peer.restarted", Warning;
        /// A session has ended in a failure.
        Lost = "peer.lost", Warning;
        /// A caller was refused.
        Refused = "peer.refused", Warning;
        /// A node speaks another version of the messaging protocol.
        OtherVersion = "peer.other_version", Info;
        /// Two nodes have one name.
        NameConflict = "peer.name_conflict", Warning;
        /// A peer has moved to another route. It is only information if the new one is better.
        RouteChanged = "peer.route_changed", Warning;
        /// Large datagrams to a peer are lost, so smaller ones are used.
        BlackHole = "peer.black_hole", Warning;
        /// A rail carries messages.
        RailUsable = "rail.usable", Info;
        /// A rail carries none, or its port has gone.
        RailUnusable = "rail.unusable", Warning;
    }
}

pub(super) struct Observer {
    context: Context,
    rails: Vec<RailStatus>,
}

impl Observer {
    pub(super) fn new(context: Context, rails: Vec<RailStatus>) -> Self {
        let observer = Self { context, rails };
        let unusable = observer.rails.iter().filter(|rail| rail.problem.is_some());
        unusable.for_each(|rail| observer.record_rail(rail));
        observer
    }

    pub(super) async fn run(mut self, mut changes: weft::Events<Event>) {
        while let Some(next) = changes.next().await {
            match next {
                Ok(Event::Peer { name, change, .. }) => self.record_peer(&name, change),
                Ok(Event::Refused { caller, refusal, .. }) => {
                    let message = format!("refused a caller from {caller}: {refusal}");
                    let kind = match refusal {
                        Refusal::OtherVersion => PeerEvent::OtherVersion,
                        _ => PeerEvent::Refused,
                    };
                    self.context.events.record(kind, "", message);
                }
                Ok(Event::NoRoom { origin, channel, .. }) => {
                    let message = format!(
                        "{origin} gave up a message, since the inbox had no room for channel {channel}; \
                         `weftctl message channels` shows what fills it"
                    );
                    self.context.events.record(
                        PeerEvent::ChannelFull,
                        channel.to_string(),
                        message,
                    );
                }
                Ok(Event::NameConflict(conflict)) => {
                    let (name, message) = (&*conflict.name, conflict.to_string());
                    self.context.events.record(PeerEvent::NameConflict, name, message);
                }
                Ok(Event::RailsChanged(rails)) => self.record_rails(&rails),
                Ok(_) => {}
                Err(Missed(count)) => {
                    let message = format!("weftd fell behind and missed {count} events of peers");
                    self.context.events.record(CommonEvent::Skipped, "", message);
                }
            }
        }
    }

    fn record_peer(&self, name: &str, change: PeerChange) {
        let (kind, message): (EventKind, _) = match change {
            PeerChange::Met { route, dialled, .. } => {
                if let Some(dialled) = dialled {
                    spans::first_contact(&self.context.tracer, name, dialled, &route);
                }
                (PeerEvent::Connected.into(), format!("began a session over {route}"))
            }
            // Ends that this node caused have their own events.
            PeerChange::Ended(
                Failure::Removed | Failure::Stopped | Failure::Rekeyed | Failure::Readdressed,
            ) => return,
            PeerChange::Ended(cause @ Failure::OtherVersion(_)) => {
                (PeerEvent::OtherVersion.into(), cause.to_string())
            }
            PeerChange::Ended(cause @ Failure::Left) => (PeerEvent::Left.into(), cause.to_string()),
            PeerChange::Ended(cause @ Failure::Restarted) => {
                (PeerEvent::Restarted.into(), cause.to_string())
            }
            PeerChange::Ended(cause) => (PeerEvent::Lost.into(), cause.to_string()),
            PeerChange::Moved { from, to, .. } => {
                let severity =
                    if rank(&to) < rank(&from) { Severity::Info } else { Severity::Warning };
                (at(severity, PeerEvent::RouteChanged), format!("moved from {from} to {to}"))
            }
            PeerChange::BlackHole(path) => {
                let message = format!(
                    "datagrams of {} bytes vanish over {}, so {} is used; check the MTU of each \
                     link on the way to {}",
                    path.negotiated_mtu, path.route, path.mtu, path.address
                );
                (PeerEvent::BlackHole.into(), message)
            }
            _ => return,
        };
        self.context.events.record(kind, name, message);
    }

    fn record_rails(&mut self, rails: &[RailStatus]) {
        let changed = rails.iter().filter(|rail| !self.rails.contains(rail));
        changed.for_each(|rail| self.record_rail(rail));
        for old in self.rails.iter().filter(|old| rails.iter().all(|new| new.route != old.route)) {
            let (port, message) = (subject(&old.route), "the port has gone");
            self.context.events.record(PeerEvent::RailUnusable, port, message);
        }
        self.rails = rails.into();
    }

    fn record_rail(&self, rail: &RailStatus) {
        let (kind, message) = match &rail.problem {
            Some(problem) => {
                (PeerEvent::RailUnusable, format!("it carries no messages: {problem}"))
            }
            None => (
                PeerEvent::RailUsable,
                format!("it carries messages as {}, with MTU {}", rail.address, rail.mtu),
            ),
        };
        self.context.events.record(kind, subject(&rail.route), message);
    }
}

fn subject(route: &Route) -> String {
    match route {
        Route::Verbs(port) => port.to_string(),
        other => other.to_string(),
    }
}

/// Lower is better.
fn rank(route: &Route) -> i32 {
    super::convert::route(route).kind
}
