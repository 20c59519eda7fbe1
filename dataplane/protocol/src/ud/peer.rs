//! All that the engine keeps about one peer, across its sessions.

use std::{
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    Failure, PeerChange, PeerId, PeerState, PeerStatus,
    auth::Nonce,
    outbox::{Outbox, SessionEnd},
    pings::Pings,
    session::Session,
    shared::Shared,
};
use crate::{
    PortName,
    stream::{StreamId, StreamProtocol},
};

const FIRST_BACKOFF: Duration = Duration::from_millis(50);
/// A peer that starts late is found within about this time.
const MAX_BACKOFF: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Dial {
    #[default]
    None,
    /// It is queued until fewer dials are in progress.
    Queued,
    Open(StreamId),
}

/// A peer's dials: one at a time, with exponential backoff while they fail.
#[derive(Default)]
pub(super) struct Dialler {
    pub dial: Dial,
    /// This node must send the peer its addresses and keys, whether or not there is a session.
    pub owes_introduction: bool,
    pub not_before: Option<Instant>,
    /// When the current series of dials began.
    pub since: Option<Instant>,
    pub failure: Option<Box<Failure>>,
    /// Its last dial had no answer, and nobody has asked for the peer since.
    pub was_silent: bool,
    pub is_among_retries: bool,
    failures: u8,
}

impl Dialler {
    pub(super) fn back_off(&mut self, now: Instant, shared: &mut Shared) {
        let wait = FIRST_BACKOFF.saturating_mul(1 << self.failures.min(16)).min(MAX_BACKOFF);
        let [jitter] = shared.entropy.draw();
        self.not_before = Some(now + wait / 2 + wait * u32::from(jitter) / 512);
        self.failures = self.failures.saturating_add(1);
    }

    pub(super) fn handle_success(&mut self) {
        (self.not_before, self.since, self.failure, self.failures) = Default::default();
        self.was_silent = false;
    }

    /// A new call's dial does not wait behind the retries of silent peers.
    pub(super) fn handle_call(&mut self) {
        if std::mem::take(&mut self.was_silent) && self.dial == Dial::Queued {
            self.dial = Dial::None;
        }
    }
}

/// Fields that are rarely set are boxed, to keep an idle peer within its 2 KiB budget.
pub(super) struct Peer {
    pub id: PeerId,
    pub name: Arc<str>,
    pub address: SocketAddr,
    /// The epoch of the process that is known to be at `address`.
    pub epoch: Option<u64>,
    pub port: Option<Box<PortName>>,
    pub learned: bool,
    pub nonce: Nonce,
    /// Since this time, no packet of an earlier session has been accepted from the peer.
    pub no_input_since: Instant,
    pub session: Option<Box<Session>>,
    pub outbox: Outbox,
    pub pings: Pings,
    pub dialler: Dialler,
    /// This node's rails or keys have changed since the peer was told of them.
    pub is_outdated: bool,
    /// It was given up, or the mesh cannot reach it. In the second case its session stays.
    pub is_lost: bool,
    pub last_error: Option<Box<(Instant, Failure)>>,
    /// The sequence number of its next message, while there is no session.
    pub next_sequence: u32,
    /// Totals of its earlier sessions.
    messages_received: u64,
    retransmits: u64,
    /// Its entry in the engine's timers, which may be earlier than necessary.
    pub timer: Option<Instant>,
    /// A bit for each rail in whose transmit queue it is.
    pub queued_rails: u32,
}

impl Peer {
    pub(super) fn new(
        shared: &mut Shared,
        id: PeerId,
        name: Arc<str>,
        address: SocketAddr,
        no_input_since: Instant,
    ) -> Self {
        Self {
            id,
            name,
            address,
            epoch: None,
            port: None,
            learned: true,
            nonce: shared.entropy.draw(),
            no_input_since,
            session: None,
            outbox: Outbox::default(),
            pings: Pings::default(),
            dialler: Dialler::default(),
            is_outdated: false,
            is_lost: false,
            last_error: None,
            next_sequence: shared.config.first_sequence,
            messages_received: 0,
            retransmits: 0,
            timer: None,
            queued_rails: 0,
        }
    }

    pub(super) fn has_work(&self) -> bool {
        !self.outbox.is_empty() || self.pings.len() > 0
    }

    pub(super) fn wanted_dial(&self) -> Option<StreamProtocol> {
        match &self.session {
            _ if self.dialler.owes_introduction => Some(StreamProtocol::Bootstrap),
            None => self.has_work().then_some(StreamProtocol::Bootstrap),
            Some(session) => {
                let has_bytes = self.has_work() || session.sender.unacknowledged() > 0;
                let lacks_stream = session.routes.needs_stream() && !session.stream_is_open;
                (has_bytes && lacks_stream).then_some(StreamProtocol::Direct)
            }
        }
    }

    /// Ends the session if there is one. The caller releases its streams.
    pub(super) fn end(
        &mut self,
        now: Instant,
        shared: &mut Shared,
        cause: Failure,
        ending: SessionEnd,
    ) {
        if let Some(mut session) = self.session.take() {
            session.abandon(shared);
            self.next_sequence = session.intake.next_sequence;
            self.messages_received += session.messages_received;
            self.retransmits += session.retransmits;
            self.no_input_since = now;
        }
        // The peer may have started a session with the old nonce, even if this node has not.
        self.nonce = shared.entropy.draw();
        self.outbox.handle_session_end(shared, &cause, ending);
        self.dialler.since = None;
        if matches!(ending, SessionEnd::GivenUp) {
            self.pings.fail(shared, &cause);
            self.outbox.shrink();
            self.dialler.owes_introduction = false;
        }
        self.last_error = Some(Box::new((now, cause.clone())));
        shared.report(&self.name, PeerChange::Ended(cause));
    }

    pub(super) fn state(&self, shared: &Shared) -> PeerState {
        match &self.session {
            Some(_) if self.is_lost => PeerState::Lost,
            Some(session) if self.learned && Some(session.last_heard()) < shared.cut_off_since => {
                PeerState::Lost
            }
            Some(_) => PeerState::Connected,
            None if self.wanted_dial().is_some() || self.dialler.dial != Dial::None => {
                PeerState::Connecting
            }
            None if self.is_lost => PeerState::Lost,
            None => PeerState::Idle,
        }
    }

    pub(super) fn status(&self, shared: &Shared) -> PeerStatus {
        let session = self.session.as_deref();
        PeerStatus {
            name: self.name.clone(),
            address: self.address,
            port: self.port.as_deref().cloned(),
            learned: self.learned,
            state: self.state(shared),
            session: session.map(|session| session.status(shared)),
            unsent_messages: self.outbox.len(),
            messages_delivered: self.outbox.delivered,
            messages_received: self.messages_received
                + session.map_or(0, |now| now.messages_received),
            retransmits: self.retransmits + session.map_or(0, |now| now.retransmits),
            last_error: self.last_error.as_deref().cloned(),
        }
    }
}
