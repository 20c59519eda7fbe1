//! One agreement between two nodes, within which messages arrive once and in order.
//!
//! Each side has a nonce that it uses for one session only, so a session's state is never begun
//! twice. Packets are bound to both nonces, so no old one can be taken for a new one.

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
    node::Node,
    packet::{DATA_HEADER_LEN, Header},
    probe::Hearing,
    rail::{RemoteRail, Way},
    receiver::Receiver,
    routes::Routes,
    sender::Sender,
};
use crate::{PortName, stream::MAX_FRAME};

/// Enough for a round of probes on every rail. More are dropped, as the network might drop them.
const MAX_CONTROLS: usize = 256;
/// First contact gives a first round trip, which a busy host can inflate.
const MAX_FIRST_ROUND_TRIP: Duration = Duration::from_millis(50);

/// A packet outside the reliable bytes.
#[derive(Clone, Copy)]
pub(super) enum Control {
    Ping { token: u32, size: u16 },
    Pong { token: u32, size: u16, pinged: Instant },
    Probe { token: u32 },
    ProbeReply { token: u32, pinged: Instant, heard: u64 },
}

pub(super) struct Session {
    pub began: Instant,
    pub remote_epoch: u64,
    pub remote_nonce: Nonce,
    remote_slot: u32,
    pub fence: u32,
    /// Whether the peer is known to have its half. The answerer of first contact has its own sooner.
    pub is_mutual: bool,
    pub keys: SessionKeys,
    pub sender: Sender,
    receiver: Receiver,
    parser: Parser,
    pub intake: Intake,
    pub routes: Routes,
    /// The route that `sender` is set up for.
    route: Way,
    /// Acknowledgements go back the way that data came, so each side tests its own route.
    reply_route: Way,
    controls: VecDeque<(Way, Control)>,
    pub hearing: Hearing,
    timers: timers::Timers,
    /// The last ATTACH counts that were sent and taken.
    pub attaches: (u32, u32),
    pub stream_is_open: bool,
    pub messages_received: u64,
    pub retransmits: u64,
}

impl Session {
    pub(super) fn new(
        now: Instant,
        node: &Node,
        (peer, name, port): (PeerId, Arc<str>, Option<&PortName>),
        (nonce, keys): (&Nonce, SessionKeys),
        remote: Introduction<'_>,
        round_trip: Duration,
    ) -> Self {
        let routes = Routes::new(now, &node.rails, port, remote.rails);
        let (route, round_trip) = (routes.current(), round_trip.min(MAX_FIRST_ROUND_TRIP));
        Self {
            began: now,
            remote_epoch: remote.epoch,
            remote_nonce: remote.nonce,
            remote_slot: remote.slot,
            fence: Header::fence_of(nonce, &remote.nonce),
            is_mutual: remote.partner == Some(*nonce),
            sender: Sender::new(now, round_trip, capacity(&routes, &keys), route == Way::STREAM),
            keys,
            receiver: Receiver::new(now),
            parser: Parser::default(),
            intake: Intake::new(peer, name),
            routes,
            route,
            reply_route: route,
            controls: VecDeque::new(),
            hearing: Hearing::default(),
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
        node: &mut Node,
        port: Option<&PortName>,
        remotes: Box<[RemoteRail]>,
    ) {
        self.routes = Routes::new(now, &node.rails, port, remotes);
        self.reply_route = self.routes.current();
        self.controls.clear();
        self.follow_route(now, node);
    }

    pub(super) fn handle_stream_open(&mut self, now: Instant, node: &mut Node) {
        self.stream_is_open = true;
        self.routes.handle_stream_open();
        self.follow_route(now, node);
        self.timers.restart_silence();
    }

    /// What the socket had taken may be lost with it.
    pub(super) fn handle_stream_closed(&mut self, now: Instant) {
        self.stream_is_open = false;
        if self.route == Way::STREAM {
            self.sender.change_route(now, self.sender.capacity(), true);
        }
    }

    pub(super) fn push_control(&mut self, route: Way, control: Control) {
        if self.controls.len() < MAX_CONTROLS {
            self.controls.push_back((route, control));
        }
    }

    /// Replaces one that has yet to leave, so that a stuck rail cannot crowd out the others.
    pub(super) fn push_probe(&mut self, route: Way, token: u32) {
        self.controls.retain(|(way, control)| {
            way.local != route.local || !matches!(control, Control::Probe { .. })
        });
        self.push_control(route, Control::Probe { token });
    }

    /// Something from each of its parts and allocations, for [`Engine::preload`](super::Engine::preload).
    pub(super) fn preload(&self) -> impl Sized {
        let routes = (self.routes.current(), self.routes.address(self.route.remote).is_some());
        let bytes =
            (self.sender.unacknowledged(), self.receiver.has_gaps(), self.intake.is_empty());
        (self.fence, self.keys.sending_id(), routes, bytes, self.timers.last_heard)
    }

    pub(super) fn last_heard(&self) -> Instant {
        self.timers.last_heard
    }

    /// Gives back what it holds of the node's.
    pub(super) fn abandon(&mut self, node: &mut Node) {
        self.intake.abandon(node);
        node.early_budget += self.receiver.held();
    }

    pub(super) fn status(&self, node: &Node) -> SessionStatus {
        SessionStatus {
            epoch: self.remote_epoch,
            route: node.route(self.route.local),
            is_fallback: self.routes.is_fallback(),
            paths: self.routes.statuses(node),
            round_trip: self.sender.round_trip.smoothed(),
            key_id: Some(self.keys.sending_id()).filter(|&id| id != 0),
            stream_is_open: self.stream_is_open,
            last_heard: self.timers.last_heard,
        }
    }

    /// Call it after anything that may have changed the route or its MTU.
    fn follow_route(&mut self, now: Instant, node: &mut Node) {
        let (route, capacity) = (self.routes.current(), capacity(&self.routes, &self.keys));
        if route == self.route {
            return self.sender.set_capacity(now, capacity);
        }
        self.sender.change_route(now, capacity, route == Way::STREAM);
        self.timers.restart_silence();
        let (from, to) = (node.route(self.route.local), node.route(route.local));
        self.route = route;
        if from != to {
            node.counters.route_changes += 1;
            node.report(&self.intake.origin, PeerChange::Moved { from, to });
        }
    }
}

/// How many bytes of frames fit in a packet on the current route.
fn capacity(routes: &Routes, keys: &SessionKeys) -> usize {
    routes.mtu().map_or(MAX_FRAME, usize::from) - DATA_HEADER_LEN - keys.tag_len()
}
