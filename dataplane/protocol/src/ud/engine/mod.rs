//! The engine's state, and what follows from any change to a peer.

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

use self::{dials::Dials, names::Claims, streams::Role};
use super::{
    Config, Event, Failure, Keyring, MAX_RAILS, PeerId, RailAddress, RailId, RailName, Traffic,
    node::Node,
    outbox::Aftermath,
    peer::{Dial, Peer},
    probe::Prober,
};
use crate::stream::Streams;

/// One node's messaging. After any call, drain `poll_event`, `poll_command` and each rail's
/// `poll_transmit`, and call `handle_timeout` at `poll_timeout`.
///
/// Read the clock after a stream's bytes, and before `handle_timeout` after any input. From those
/// times two nodes work out which messages are safe to send again.
pub struct Engine {
    node: Node,
    /// Boxed, since a slab keeps its spare places.
    peers: Slab<Box<Peer>>,
    names: BTreeMap<Arc<str>, PeerId>,
    /// The same, so that a send costs no more with more peers.
    hashed_names: HashMap<Arc<str>, PeerId>,
    /// Counts peers, messages and pings.
    serial: u64,
    /// When the engine last dropped a peer, or began. It knows nothing of what came before.
    forgetful_until: Instant,
    timers: BTreeSet<(Instant, u32)>,
    /// For each rail and for the streams, the peers that have something to send, in turn.
    ready: [VecDeque<PeerId>; MAX_RAILS + 1],
    traffic: [Traffic; MAX_RAILS + 1],
    /// The last packets of sessions that have ended: at most one for each peer.
    goodbyes: VecDeque<(RailId, RailAddress, Box<[u8]>)>,
    streams: Streams<Role>,
    dials: Dials,
    claims: Claims,
    /// For a stream's frames, in and out.
    incoming: Vec<u8>,
    outgoing: Vec<u8>,
    prober: Option<Box<Prober>>,
    unusable_rails: Vec<(RailName, String)>,
    refuses_calls: bool,
    is_stopping: bool,
}

impl Engine {
    /// `seed` must be secret and never used again: nonces come from it.
    pub fn new(now: Instant, config: Config, keys: Keyring, seed: [u8; 32]) -> Self {
        Self {
            node: Node::new(config, keys, seed),
            peers: Slab::new(),
            names: BTreeMap::new(),
            hashed_names: HashMap::default(),
            serial: 0,
            forgetful_until: now,
            timers: BTreeSet::new(),
            ready: Default::default(),
            traffic: Default::default(),
            goodbyes: VecDeque::new(),
            streams: Streams::default(),
            dials: Dials::default(),
            claims: Claims::default(),
            incoming: Vec::new(),
            outgoing: Vec::new(),
            prober: None,
            unusable_rails: Vec::new(),
            refuses_calls: false,
            is_stopping: false,
        }
    }

    pub fn poll_event(&mut self) -> Option<Event> {
        self.node.events.pop_front()
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        self.timers
            .first()
            .map(|&(time, _)| time)
            .into_iter()
            .chain(self.streams.poll_timeout())
            .chain(self.dials.poll_timeout())
            .chain(self.node.inbox.poll_timeout())
            .chain(self.prober.as_ref().map(|prober| prober.poll_timeout()))
            .min()
    }

    pub fn handle_timeout(&mut self, now: Instant) {
        self.close_overdue_streams(now);
        self.streams.handle_timeout(now);
        self.start_dials(now);
        self.handle_mesh_timeout(now);
        let outcomes = self.node.inbox.handle_timeout(now);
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
            self.settle(now, id);
        }
    }

    fn handle_peer_timeout(&mut self, now: Instant, id: PeerId) {
        let (node, peer) = (&mut self.node, &mut *self.peers[id.slot as usize]);
        let session = peer.session.as_mut().map(|session| (session.acknowledged(now), session));
        let session = session.map(|(acknowledged, it)| (&mut it.sender.backlog, acknowledged));
        peer.outbox.handle_timeout(now, node, session);
        let patience = node.config.peer_timeout;
        let is_exhausted = peer.dialler.since.take_if(|since| *since + patience <= now).is_some();
        let shelves_news = is_exhausted && peer.session.is_some();
        let outcome = match &mut peer.session {
            None if is_exhausted => Err(Failure::Silent(patience)),
            None => Ok(false),
            Some(session) => {
                let outcome = session.handle_timeout(now, node, &mut peer.outbox);
                if session.is_idle() {
                    self.streams.shrink(id.slot);
                }
                outcome
            }
        };
        // It is tried again only while the session is in use. A dial left to fail would renew it.
        if shelves_news {
            (peer.is_outdated, peer.dialler.owes_introduction) = (true, false);
            self.abandon_dial(id);
        }
        match (outcome, self.streams.socket_of(id.slot)) {
            // Why it could not be dialled says more than that it was silent.
            (Err(cause @ Failure::Silent(_)), _) => {
                let cause =
                    self.peers[id.slot as usize].dialler.failure.take().map_or(cause, |it| *it);
                self.lose(now, id, cause);
            }
            (Err(cause), _) => self.lose(now, id, cause),
            (Ok(true), Some(stream)) => self.close_stream(now, stream, None),
            (Ok(_), _) => {}
        }
    }

    /// Gives a peer up. All of its messages fail.
    fn lose(&mut self, now: Instant, id: PeerId, cause: Failure) {
        self.node.counters.peers_lost += u64::from(!matches!(cause, Failure::OtherVersion(_)));
        self.say_goodbye(id);
        self.end(now, id, cause, Aftermath::GivenUp);
        self.abandon_dial(id);
        self.peers[id.slot as usize].is_lost = true;
    }

    fn end(&mut self, now: Instant, id: PeerId, cause: Failure, aftermath: Aftermath) {
        self.peers[id.slot as usize].end(now, &mut self.node, cause, aftermath);
        self.streams.release(now, id.slot, Role::Finished);
    }

    /// Call it after any change to a peer.
    fn settle(&mut self, now: Instant, id: PeerId) {
        self.arm(now, id);
        self.share_out_room(now);
    }

    /// Puts a peer in the queues that it needs to be in, and sets its timer.
    fn arm(&mut self, now: Instant, id: PeerId) {
        let Some(peer) = find(&mut self.peers, id) else { return };
        if peer.pings.len() > 0 {
            peer.pings.advance(now, &mut self.node, peer.session.as_deref_mut());
        }
        let mut session_timer = None;
        if let Some(session) = &mut peer.session {
            session_timer = session.arm(now, &self.node, &peer.outbox);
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
            dialler.since.map(|since| since + self.node.config.peer_timeout),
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
        let node = &self.node;
        assert_eq!(
            (node.senders, node.early_budget, self.dials.open),
            (0, super::node::EARLY_BUDGET, 0)
        );
    }

    /// Lets a test be a peer that breaks the protocol, with a real session.
    pub(super) fn inject(
        &mut self,
        now: Instant,
        peer: &str,
        write: impl FnOnce(&mut super::backlog::Backlog),
    ) {
        let id = self.names[peer];
        write(&mut self.peers[id.slot as usize].session.as_mut().unwrap().sender.backlog);
        self.settle(now, id);
    }
}
