//! The engine's state, its timers, and the bookkeeping that follows a change to a peer.

mod calls;
mod contact;
mod dials;
mod direct;
mod inbox;
mod mesh;
mod names;
mod packets;
mod status;
mod streams;

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
    time::Instant,
};

use foldhash::HashMap;
use slab::Slab;

use self::{dials::Dials, names::NameClaims, streams::Role};
use super::{
    Config, Event, Failure, Keyring, MAX_RAILS, PeerId, RailAddress, RailId, RailName, Traffic,
    outbox::SessionEnd,
    peer::{Dial, Peer},
    probe::Prober,
    shared::Shared,
};
use crate::stream::Streams;

/// One node's messaging. After any call, drain `poll_event`, `poll_command` and each rail's
/// `poll_transmit`, and call `handle_timeout` at `poll_timeout`.
///
/// Read the clock after reading a stream's bytes, and again before `handle_timeout` if there was
/// any input. Two nodes use those times to work out which messages are safe to send again.
pub struct Engine {
    shared: Shared,
    /// Peers are boxed, because a slab keeps the memory of its vacant entries.
    peers: Slab<Box<Peer>>,
    names: BTreeMap<Arc<str>, PeerId>,
    /// A copy of `names` with constant-time lookup, so that a send costs no more with more peers.
    hashed_names: HashMap<Arc<str>, PeerId>,
    /// The source of ids for peers, messages and pings.
    serial: u64,
    /// When the engine started or last removed a peer. It cannot tell what it received from a new
    /// peer before then.
    history_start: Instant,
    timers: BTreeSet<(Instant, u32)>,
    /// A round-robin queue of the peers that have something to send, for each rail and for the
    /// streams.
    ready: [VecDeque<PeerId>; MAX_RAILS + 1],
    traffic: [Traffic; MAX_RAILS + 1],
    /// END packets that wait to be sent: at most two for each peer.
    goodbyes: VecDeque<(RailId, RailAddress, Box<[u8]>)>,
    streams: Streams<Role>,
    dials: Dials,
    claims: NameClaims,
    /// Scratch buffers for the frames of streams.
    incoming: Vec<u8>,
    outgoing: Vec<u8>,
    prober: Option<Box<Prober>>,
    unusable_rails: Vec<(RailName, String)>,
    /// Whether a packet other than the mesh's has come or gone since this was last taken.
    has_traffic: bool,
    refuses_calls: bool,
    is_stopping: bool,
}

impl Engine {
    /// `seed` must be secret and never used again: nonces come from it.
    pub fn new(now: Instant, config: Config, keys: Keyring, seed: [u8; 32]) -> Self {
        Self {
            shared: Shared::new(config, keys, seed),
            peers: Slab::new(),
            names: BTreeMap::new(),
            hashed_names: HashMap::default(),
            serial: 0,
            history_start: now,
            timers: BTreeSet::new(),
            ready: Default::default(),
            traffic: Default::default(),
            goodbyes: VecDeque::new(),
            streams: Streams::default(),
            dials: Dials::default(),
            claims: NameClaims::default(),
            incoming: Vec::new(),
            outgoing: Vec::new(),
            prober: None,
            unusable_rails: Vec::new(),
            has_traffic: false,
            refuses_calls: false,
            is_stopping: false,
        }
    }

    pub fn poll_event(&mut self) -> Option<Event> {
        self.shared.events.pop_front()
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        self.timers
            .first()
            .map(|&(time, _)| time)
            .into_iter()
            .chain(self.streams.poll_timeout())
            .chain(self.dials.poll_timeout())
            .chain(self.shared.inbox.poll_timeout())
            .chain(self.prober.as_ref().map(|prober| prober.poll_timeout()))
            .min()
    }

    pub fn handle_timeout(&mut self, now: Instant) {
        self.close_overdue_streams(now);
        self.streams.handle_timeout(now);
        self.start_dials(now);
        self.handle_mesh_timeout(now);
        let outcomes = self.shared.inbox.handle_timeout(now);
        self.answer(now, outcomes);
        for _ in 0..self.timers.len() {
            let Some(&(time, slot)) = self.timers.first().filter(|(time, _)| *time <= now) else {
                break;
            };
            self.timers.remove(&(time, slot));
            let peer = &mut self.peers[slot as usize];
            peer.timer = None;
            let id = peer.id;
            self.handle_peer_timeout(now, id);
            self.update_peer(now, id);
        }
    }

    fn handle_peer_timeout(&mut self, now: Instant, id: PeerId) {
        let (shared, peer) = (&mut self.shared, &mut *self.peers[id.slot as usize]);
        let session = peer.session.as_mut().map(|session| (session.acknowledged(now), session));
        let session = session.map(|(acknowledged, it)| (&mut it.sender.send_buffer, acknowledged));
        peer.outbox.handle_timeout(now, shared, session);
        let timeout = shared.config.peer_timeout;
        let is_exhausted = peer.dialler.since.take_if(|since| *since + timeout <= now).is_some();
        let postpones_introduction = is_exhausted && peer.session.is_some();
        let outcome = match &mut peer.session {
            None if is_exhausted => Err(Failure::Silent(timeout)),
            None => Ok(false),
            Some(session) => {
                let outcome = session.handle_timeout(now, shared, &mut peer.outbox);
                if session.is_idle() {
                    self.streams.shrink(id.slot);
                }
                outcome
            }
        };
        // The peer is told of new rails or keys when the session is next used. The dial is
        // abandoned, because its failure would start the retries again.
        if postpones_introduction {
            (peer.is_outdated, peer.dialler.owes_introduction) = (true, false);
            self.abandon_dial(id);
        }
        match (outcome, self.streams.socket_of(id.slot)) {
            // A dial's error is a better diagnosis than a timeout.
            (Err(cause @ Failure::Silent(_)), _) => {
                let cause =
                    self.peers[id.slot as usize].dialler.failure.take().map_or(cause, |it| *it);
                self.give_up(now, id, cause);
            }
            (Err(cause), _) => self.give_up(now, id, cause),
            (Ok(true), Some(stream)) => self.close_stream(now, stream, None),
            (Ok(_), _) => {}
        }
    }

    /// Marks a peer as lost, and fails all of its messages.
    fn give_up(&mut self, now: Instant, id: PeerId, cause: Failure) {
        self.shared.counters.peers_lost += u64::from(!matches!(cause, Failure::OtherVersion(_)));
        self.say_goodbye(id);
        self.end(now, id, cause, SessionEnd::GivenUp);
        self.abandon_dial(id);
        self.peers[id.slot as usize].is_lost = true;
    }

    fn end(&mut self, now: Instant, id: PeerId, cause: Failure, ending: SessionEnd) {
        self.peers[id.slot as usize].end(now, &mut self.shared, cause, ending);
        self.streams.release(now, id.slot, Role::Finished);
    }

    /// Call it after any change to a peer.
    fn update_peer(&mut self, now: Instant, id: PeerId) {
        self.arm(now, id);
        self.grant_room(now);
    }

    /// Adds a peer to the transmit and dial queues that it needs, and sets its timer.
    fn arm(&mut self, now: Instant, id: PeerId) {
        let Some(peer) = find(&mut self.peers, id) else { return };
        if peer.pings.len() > 0 {
            peer.pings.advance(now, &mut self.shared, peer.session.as_deref_mut());
        }
        let mut session_timer = None;
        if let Some(session) = &mut peer.session {
            session_timer = session.arm(now, &self.shared, &peer.outbox);
            if peer.is_outdated && !session.is_idle() {
                (peer.is_outdated, peer.dialler.owes_introduction) = (false, true);
            }
            let mut rails = session.ready_rails(&peer.outbox) & !peer.queued_rails;
            if rails & RailId::STREAM.bit() != 0 && direct::is_full(&self.streams, id) {
                rails &= !RailId::STREAM.bit();
            }
            peer.queued_rails |= rails;
            while rails != 0 {
                self.ready[rails.trailing_zeros() as usize].push_back(id);
                rails &= rails - 1;
            }
        }

        let (wants_dial, dialler) = (peer.wanted_dial().is_some(), &mut peer.dialler);
        dialler.not_before.take_if(|time| *time <= now);
        if dialler.dial == Dial::None && !wants_dial {
            dialler.since = None;
        } else if dialler.dial == Dial::None && dialler.not_before.is_none() {
            self.dials.enqueue(peer);
        }

        let dialler = &peer.dialler;
        let deadlines = [
            session_timer,
            peer.outbox.poll_timeout(),
            peer.pings.poll_timeout(peer.session.is_some()),
            dialler.not_before.filter(|_| wants_dial),
            dialler.since.map(|since| since + self.shared.config.peer_timeout),
        ];
        let next = deadlines.into_iter().flatten().min();
        if let Some(next) = next.filter(|&next| peer.timer.is_none_or(|timer| next < timer)) {
            if let Some(old) = peer.timer.replace(next) {
                self.timers.remove(&(old, id.slot));
            }
            self.timers.insert((next, id.slot));
        }
    }
}

fn find(peers: &mut Slab<Box<Peer>>, id: PeerId) -> Option<&mut Peer> {
    peers.get_mut(id.slot as usize).map(|peer| &mut **peer).filter(|peer| peer.id == id)
}

#[cfg(test)]
impl Engine {
    pub(super) fn assert_holds_nothing(&self) {
        let shared = &self.shared;
        assert_eq!(
            (shared.senders, shared.early_budget, self.dials.open),
            (0, super::shared::EARLY_BUDGET, 0)
        );
    }

    /// Lets a test be a peer that breaks the protocol, with a real session.
    pub(super) fn inject(
        &mut self,
        now: Instant,
        peer: &str,
        write: impl FnOnce(&mut super::send_buffer::SendBuffer),
    ) {
        let id = self.names[peer];
        write(&mut self.peers[id.slot as usize].session.as_mut().unwrap().sender.send_buffer);
        self.update_peer(now, id);
    }
}
