//! First contact: two nodes prove that they have a cluster key, and join their halves of a session.
//!
//! ```text
//! caller:   GREETING ──▶          ──▶ INTRODUCTION ──▶              ──▶ closes
//! answerer:              GREETING                      INTRODUCTION
//! ```
//!
//! Contact between two halves that are joined already only brings addresses and keys up to date. So
//! two nodes that call each other at once end with one session.

use std::{
    net::{Ipv6Addr, SocketAddr},
    time::Instant,
};

use super::{
    Engine,
    names::Ruling,
    streams::{Hangup, Role},
};
use crate::{
    stream::StreamId,
    ud::{
        Event, Failure, Identity, NameConflict, PeerChange, PeerId, Rail, Refusal, VERSION,
        auth::{Nonce, SessionKeys},
        bootstrap::{self, Introduction, Said, Terms},
        outbox::Aftermath,
        session::Session,
    },
};

const OUT_OF_TURN: Hangup = Failure::Violation("it sent something malformed at first contact");

impl Engine {
    pub(super) fn greet(&mut self, stream: StreamId, peer: PeerId) {
        let challenge = self.send_greeting(stream, None);
        self.streams.set_role(stream, Role::Greeting { peer, challenge });
    }

    /// An answerer gives the key that it chose, and a caller all of its own. Returns the challenge.
    pub(super) fn send_greeting(&mut self, stream: StreamId, chosen: Option<u8>) -> Nonce {
        let (challenge, config) = (self.node.entropy.draw(), &self.node.config);
        let asker = self.streams.remote(stream).map_or(Ipv6Addr::UNSPECIFIED.into(), |it| it.ip());
        let identity = Identity { name: config.name.clone(), epoch: config.epoch, asker };
        let key_ids = self.node.keys.ids().filter(|&id| chosen.is_none_or(|chosen| chosen == id));
        self.outgoing.clear();
        bootstrap::greeting(&challenge, key_ids, &identity, &mut self.outgoing);
        self.streams.send(stream, &self.outgoing);
        challenge
    }

    pub(super) fn handle_bootstrap(
        &mut self,
        now: Instant,
        stream: StreamId,
        frame: &[u8],
    ) -> Result<(), Hangup> {
        let (Some(&role), Some(remote)) = (self.streams.role(stream), self.streams.remote(stream))
        else {
            return Ok(());
        };
        if self.is_stopping {
            return Err(Failure::Stopped);
        }
        match (role, Said::decode(frame, remote).ok_or(OUT_OF_TURN)?) {
            (Role::Stranger, Said::Greeting { challenge, key_ids, .. }) => {
                self.answer_greeting(now, (stream, remote), challenge, key_ids);
            }
            (Role::Stranger, Said::OtherVersion(_)) => {
                self.refuse((stream, remote), Refusal::OtherVersion);
            }
            (Role::Greeting { .. } | Role::Identifying { .. }, Said::OtherVersion(version)) => {
                self.close_stream(now, stream, Some(Failure::OtherVersion(version)));
            }
            (Role::Identifying { address }, Said::Greeting { identity, .. }) => {
                self.streams.close(stream);
                self.handle_identity(address, Ok(identity));
            }
            (Role::Introducing { peer, .. }, Said::TryAgain) => {
                let dialler = &mut self.peers[peer.slot as usize].dialler;
                dialler.owes_introduction = true;
                dialler.back_off(now, &mut self.node);
                self.close_stream(now, stream, None);
            }
            (Role::Introducing { .. }, Said::NameInUse { addresses, both_answer }) => {
                let name = self.node.config.name.clone();
                let conflict =
                    self.note_conflict(now, NameConflict { name, addresses, both_answer });
                self.close_stream(now, stream, Some(Failure::NameInUse(conflict)));
            }
            (
                Role::Greeting { peer, challenge: own },
                Said::Greeting { challenge, key_ids, .. },
            ) => {
                let key_id = self.common_key(key_ids).ok_or(Failure::Impostor)?;
                let terms = Terms { challenges: [own, challenge], key_id };
                let nonce = self.introduce(now, stream, peer, &terms, true);
                self.streams.set_role(stream, Role::Introducing { peer, terms, since: now, nonce });
            }
            (Role::Answering { terms, since }, Said::Introduction { body, proof }) => {
                if !self.is_proven(&terms, true, body, proof) {
                    self.refuse((stream, remote), Refusal::WrongKey);
                    return Ok(());
                }
                let theirs = Introduction::decode(body, remote).ok_or(OUT_OF_TURN)?;
                self.answer_introduction(now, (stream, remote), (&terms, since), theirs);
            }
            (
                Role::Introducing { peer, terms, since, nonce },
                Said::Introduction { body, proof },
            ) => {
                let theirs = Introduction::decode(body, remote).ok_or(OUT_OF_TURN)?;
                let names = (&*self.peers[peer.slot as usize].name, &*self.node.config.name);
                if !self.is_proven(&terms, false, body, proof) || (theirs.name, theirs.to) != names
                {
                    return Err(Failure::Impostor);
                }
                if self.peers[peer.slot as usize].nonce == nonce {
                    self.meet(now, peer, (&terms, since), theirs, true);
                }
                self.close_stream(now, stream, None);
            }
            (
                Role::Greeting { .. } | Role::Introducing { .. } | Role::Identifying { .. },
                Said::Refusal(refusal),
            ) => {
                self.close_stream(now, stream, Some(Failure::Refused(refusal)));
            }
            _ => return Err(OUT_OF_TURN),
        }
        Ok(())
    }

    fn answer_greeting(
        &mut self,
        now: Instant,
        caller: (StreamId, SocketAddr),
        theirs: Nonce,
        key_ids: &[u8],
    ) {
        let Some(key_id) = self.common_key(key_ids) else {
            return self.refuse(caller, Refusal::NoCommonKey);
        };
        let (stream, own) = (caller.0, self.send_greeting(caller.0, Some(key_id)));
        let terms = Terms { challenges: [theirs, own], key_id };
        self.streams.set_role(stream, Role::Answering { terms, since: now });
    }

    fn answer_introduction(
        &mut self,
        now: Instant,
        caller: (StreamId, SocketAddr),
        (terms, since): (&Terms, Instant),
        theirs: Introduction<'_>,
    ) {
        if theirs.to != &*self.node.config.name || theirs.name == theirs.to {
            return self.refuse(caller, Refusal::WrongName);
        }
        match self.rule_on_name(now, (theirs.name, theirs.epoch), theirs.listen) {
            Ruling::Granted => {}
            Ruling::Pending => return self.finish_with(caller.0, &bootstrap::try_again()),
            Ruling::Denied(conflict) => {
                self.node.counters.callers_refused += 1;
                return self.finish_with(caller.0, &bootstrap::name_in_use(&conflict));
            }
        }
        let Ok(id) = self.find_or_insert(now, theirs.name, theirs.listen) else {
            return self.refuse(caller, Refusal::TooManyPeers);
        };
        let peer = &mut self.peers[id.slot as usize];
        if peer.learned {
            peer.address = theirs.listen;
        }
        self.meet(now, id, (terms, since), theirs, false);
        self.introduce(now, caller.0, id, terms, false);
        self.streams.set_role(caller.0, Role::Finished);
        self.settle(now, id);
    }

    /// `theirs` was written after `since`, in answer to this node's challenge.
    fn meet(
        &mut self,
        now: Instant,
        id: PeerId,
        (terms, since): (&Terms, Instant),
        theirs: Introduction<'_>,
        is_caller: bool,
    ) {
        let peer = &mut *self.peers[id.slot as usize];
        peer.epoch = Some(theirs.epoch);
        let keys = SessionKeys::new(&self.node.keys, terms.key_id, &peer.nonce, &theirs.nonce);
        match &mut peer.session {
            Some(session) if session.remote_nonce == theirs.nonce => {
                session.keys = keys;
                session.is_mutual |= theirs.partner == Some(peer.nonce);
                if session.routes.remotes() != &*theirs.rails {
                    session.replace_routes(now, &mut self.node, peer.port.as_deref(), theirs.rails);
                }
                peer.dialler.failure = None;
            }
            // It may be a late word from a half that this session has replaced.
            Some(session) if session.began >= since => {}
            Some(session) => {
                let cause = if session.remote_epoch == theirs.epoch {
                    Failure::Reset
                } else {
                    Failure::Restarted
                };
                // Less 1%, for the two clocks' rates.
                let deaf_since = now.checked_sub(theirs.deaf_for.mul_f32(0.99)).unwrap_or(now);
                self.end(now, id, cause, Aftermath::DeafSince(deaf_since));
                self.peers[id.slot as usize].dialler.owes_introduction = true;
                self.meet(now, id, (terms, since), theirs, is_caller);
            }
            // The caller joins only a half that has joined its own, so it knows when to call again.
            None if theirs.partner == Some(peer.nonce)
                || (theirs.partner.is_none() && !is_caller) =>
            {
                let (epoch, round_trip) = (theirs.epoch, now.saturating_duration_since(since));
                let identity = (id, peer.name.clone(), peer.port.as_deref());
                let own = (&peer.nonce, keys);
                let mut session = Session::new(now, &self.node, identity, own, theirs, round_trip);
                session.intake.next_sequence = peer.next_sequence;
                let (route, dialled) =
                    (self.node.route(session.routes.current().local), peer.dialler.since);
                self.node.report(&peer.name, PeerChange::Met { epoch, route, dialled });
                (peer.session, peer.is_lost) = (Some(Box::new(session)), false);
                peer.dialler.handle_success();
            }
            None => {
                peer.dialler.owes_introduction = true;
                peer.dialler.back_off(now, &mut self.node);
            }
        }
    }

    /// Returns the nonce that it offered.
    fn introduce(
        &mut self,
        now: Instant,
        stream: StreamId,
        id: PeerId,
        terms: &Terms,
        is_caller: bool,
    ) -> Nonce {
        let (node, peer) = (&self.node, &mut self.peers[id.slot as usize]);
        (peer.is_outdated, peer.dialler.owes_introduction) = (false, false);
        let own = Introduction {
            name: &node.config.name,
            to: &peer.name,
            epoch: node.config.epoch,
            nonce: peer.nonce,
            partner: peer.session.as_ref().map(|session| session.remote_nonce),
            slot: id.slot,
            deaf_for: now.saturating_duration_since(peer.deaf_since),
            listen: node.config.listen,
            rails: node.rails.iter().map(Rail::announce).collect(),
        };
        self.outgoing.clear();
        own.encode(terms, node.keys.get(terms.key_id), is_caller, &mut self.outgoing);
        self.streams.send(stream, &self.outgoing);
        peer.nonce
    }

    fn refuse(&mut self, (stream, caller): (StreamId, SocketAddr), refusal: Refusal) {
        self.node.counters.callers_refused += 1;
        self.node.events.push_back(Event::Refused { caller, refusal });
        if refusal == Refusal::OtherVersion {
            self.streams.send_version(stream, VERSION);
            return self.streams.set_role(stream, Role::Finished);
        }
        self.finish_with(stream, &bootstrap::refusal(refusal));
    }

    fn finish_with(&mut self, stream: StreamId, frame: &[u8]) {
        self.streams.send(stream, frame);
        self.streams.set_role(stream, Role::Finished);
    }

    /// 0 if neither node has keys. A node with keys never talks to one without.
    fn common_key(&self, theirs: &[u8]) -> Option<u8> {
        let is_open = self.node.keys.is_empty() && theirs.is_empty();
        self.node.keys.ids().find(|id| theirs.contains(id)).or(is_open.then_some(0))
    }

    fn is_proven(&self, terms: &Terms, from_caller: bool, body: &[u8], proof: &[u8]) -> bool {
        match self.node.keys.get(terms.key_id) {
            Some(key) => terms.is_proven(key, from_caller, body, proof),
            None => self.node.keys.is_empty() && terms.key_id == 0,
        }
    }
}
