//! A session between two nodes, within which messages arrive once and in order.
//!
//! Each side uses its nonce for one session only, so a session never starts twice. Packets are
//! bound to both nonces, so an old packet cannot be taken for a new one.

mod input;
mod output;
mod timers;

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, Instant},
};

pub(super) use self::output::Burst;
use super::{
    PeerChange, PeerId, SessionStatus,
    auth::{Nonce, SessionKeys},
    bootstrap::Introduction,
    frame::Parser,
    intake::Intake,
    packet::{DATA_HEADER_LEN, Header},
    probe::ProbeHistory,
    rail::{RailPair, RemoteRail},
    receiver::Receiver,
    routes::Routes,
    sender::Sender,
    shared::Shared,
};
use crate::{PortName, stream::MAX_FRAME};

/// Enough for a round of probes on every rail. More are dropped, as the network might drop them.
const MAX_CONTROLS: usize = 256;
/// On a busy host, the next rounds can come before a probe has been sent.
const MAX_UNSENT_PROBES: usize = 8;
/// Caps the round trip measured at first contact, which a busy host can inflate.
const MAX_FIRST_ROUND_TRIP: Duration = Duration::from_millis(50);

/// A packet outside the reliable bytes.
#[derive(Clone, Copy)]
pub(super) enum Control {
    Ping { token: u32, size: u16 },
    Pong { token: u32, size: u16, pinged: Instant },
    Probe { token: u32, size: u16 },
    ProbeReply { token: u32, size: u16, pinged: Instant, heard: u64, is_stalled: bool },
}

pub(super) struct Session {
    pub began: Instant,
    pub remote_epoch: u64,
    pub remote_nonce: Nonce,
    remote_slot: u32,
    pub fence: u32,
    /// Whether the peer is known to have started the session too. The answerer starts it before the
    /// caller.
    pub is_mutual: bool,
    pub keys: SessionKeys,
    pub sender: Sender,
    receiver: Receiver,
    parser: Parser,
    pub intake: Intake,
    pub routes: Routes,
    /// The route that `sender` is set up for.
    route: RailPair,
    /// Acknowledgements go back the way that data came, so each side tests its own route.
    reply_route: RailPair,
    controls: VecDeque<(RailPair, Control)>,
    pub probe_history: ProbeHistory,
    timers: timers::Timers,
    /// The last ATTACH counts that were sent and received.
    pub attaches: (u32, u32),
    pub stream_is_open: bool,
    pub messages_received: u64,
    pub retransmits: u64,
}

impl Session {
    pub(super) fn new(
        now: Instant,
        shared: &Shared,
        (peer, name, port): (PeerId, Arc<str>, Option<&PortName>),
        (nonce, keys): (&Nonce, SessionKeys),
        remote: Introduction<'_>,
        round_trip: Duration,
    ) -> Self {
        let routes = Routes::new(now, &shared.rails, port, remote.rails);
        let (route, round_trip) = (routes.current(), round_trip.min(MAX_FIRST_ROUND_TRIP));
        let sender =
            Sender::new(now, round_trip, capacity(&routes, &keys), route == RailPair::STREAM);
        Self {
            began: now,
            remote_epoch: remote.epoch,
            remote_nonce: remote.nonce,
            remote_slot: remote.slot,
            fence: Header::fence_of(nonce, &remote.nonce),
            is_mutual: remote.partner == Some(*nonce),
            sender,
            keys,
            receiver: Receiver::new(now),
            parser: Parser::default(),
            intake: Intake::new(peer, name),
            routes,
            route,
            reply_route: route,
            controls: VecDeque::new(),
            probe_history: ProbeHistory::default(),
            timers: timers::Timers::new(now),
            attaches: (0, 0),
            stream_is_open: false,
            messages_received: 0,
            retransmits: 0,
        }
    }

    /// Starts again from the best path, after either side's rails have changed.
    pub(super) fn replace_routes(
        &mut self,
        now: Instant,
        shared: &mut Shared,
        port: Option<&PortName>,
        remotes: Box<[RemoteRail]>,
    ) {
        self.routes = Routes::new(now, &shared.rails, port, remotes);
        self.reply_route = self.routes.current();
        self.controls.clear();
        self.follow_route(now, shared);
    }

    pub(super) fn handle_stream_open(&mut self, now: Instant, shared: &mut Shared) {
        self.stream_is_open = true;
        self.routes.handle_stream_open();
        self.follow_route(now, shared);
        self.timers.restart_silence();
    }

    /// Sends again what was in flight, which may have been lost with the socket.
    pub(super) fn handle_stream_closed(&mut self, now: Instant) {
        self.stream_is_open = false;
        if self.route == RailPair::STREAM {
            self.sender.change_route(now, self.sender.capacity(), true);
        }
    }

    pub(super) fn push_control(&mut self, route: RailPair, control: Control) {
        if self.controls.len() < MAX_CONTROLS {
            self.controls.push_back((route, control));
        }
    }

    /// Drops the rail's oldest unsent probe if it has too many, so that a stuck rail cannot crowd out
    /// the others.
    pub(super) fn push_probe(&mut self, route: RailPair, token: u32, size: u16) {
        let is_unsent = |(rails, control): &(RailPair, Control)| {
            rails.local == route.local && matches!(control, Control::Probe { .. })
        };
        if self.controls.iter().filter(|it| is_unsent(it)).count() >= MAX_UNSENT_PROBES {
            self.controls.iter().position(is_unsent).and_then(|index| self.controls.remove(index));
        }
        self.push_control(route, Control::Probe { token, size });
    }

    /// Reads a field from each of its parts and allocations, for
    /// [`Engine::preload`](super::Engine::preload).
    pub(super) fn preload(&self) -> impl Sized {
        let routes = (self.routes.current(), self.routes.address(self.route.remote).is_some());
        let bytes =
            (self.sender.unacknowledged(), self.receiver.has_gaps(), self.intake.is_empty());
        (self.fence, self.keys.sending_id(), routes, bytes, self.timers.last_heard)
    }

    pub(super) fn last_heard(&self) -> Instant {
        self.timers.last_heard
    }

    /// Releases its share of the inbox and of the out-of-order budget.
    pub(super) fn abandon(&mut self, shared: &mut Shared) {
        self.intake.abandon(shared);
        shared.early_budget += self.receiver.held();
    }

    pub(super) fn status(&self, shared: &Shared) -> SessionStatus {
        SessionStatus {
            epoch: self.remote_epoch,
            route: shared.route(self.route.local),
            is_fallback: self.routes.is_fallback(),
            paths: self.routes.statuses(shared),
            addresses: self.routes.remotes().iter().map(|rail| rail.address.ip()).collect(),
            round_trip: self.sender.round_trip.smoothed(),
            key_id: Some(self.keys.sending_id()).filter(|&id| id != 0),
            stream_is_open: self.stream_is_open,
            last_heard: self.timers.last_heard,
        }
    }

    /// Call it after anything that may have changed the route or its MTU.
    fn follow_route(&mut self, now: Instant, shared: &mut Shared) {
        let (route, capacity) = (self.routes.current(), capacity(&self.routes, &self.keys));
        if route == self.route {
            return self.sender.set_capacity(now, capacity);
        }
        self.sender.change_route(now, capacity, route == RailPair::STREAM);
        self.timers.restart_silence();
        let (from, to) = (shared.route(self.route.local), shared.route(route.local));
        self.route = route;
        if from != to {
            shared.counters.route_changes += 1;
            shared.report(&self.intake.origin, PeerChange::Moved { from, to });
        }
    }
}

/// How many bytes of frames fit in a packet on the current route.
fn capacity(routes: &Routes, keys: &SessionKeys) -> usize {
    routes.mtu().map_or(MAX_FRAME, usize::from) - DATA_HEADER_LEN - keys.tag_len()
}
