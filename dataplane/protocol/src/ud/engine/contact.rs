//! First contact: two nodes prove that they have a cluster key, and join their halves of a session.
//!
//! ```text
//! caller:   GREETING ──▶          ──▶ INTRODUCTION ──▶              ──▶ closes
//! answerer:              GREETING                      INTRODUCTION
//! ```
//!
//! Contact between nodes that already have a session only updates addresses and keys. So two nodes
//! that call each other at once end up with one session.

use std::{
    net::{Ipv6Addr, SocketAddr},
    time::Instant,
};

use super::{Engine, names::NameCheck, streams::Role};
use crate::{
    stream::StreamId,
    ud::{
        Event, Failure, Identity, NameConflict, PeerChange, PeerId, Rail, RailName, Refusal,
        VERSION,
        auth::{Nonce, SessionKeys},
        bootstrap::{self, BootstrapMessage, Introduction, Negotiated},
        outbox::SessionEnd,
        session::Session,
    },
};

const OUT_OF_TURN: Failure = Failure::Violation("it sent something malformed at first contact");

impl Engine {
    pub(super) fn greet(&mut self, now: Instant, stream: StreamId, peer: PeerId) {
        let challenge = self.send_greeting(now, stream, None);
        self.streams.set_role(stream, Role::Greeting { peer, challenge });
    }

    /// An answerer lists the key that it chose, and a caller all of its keys. Returns the
    /// challenge.
    pub(super) fn send_greeting(
        &mut self,
        now: Instant,
        stream: StreamId,
        chosen: Option<u8>,
    ) -> Nonce {
        let (challenge, config) = (self.shared.entropy.draw(), &self.shared.config);
        let asker = self.streams.remote(stream).map_or(Ipv6Addr::UNSPECIFIED.into(), |it| it.ip());
        let is_stalled = self.prober.as_ref().is_some_and(|prober| prober.is_stalled(now));
        let identity =
            Identity { name: config.name.clone(), epoch: config.epoch, asker, is_stalled };
        let key_ids = self.shared.keys.ids().filter(|&id| chosen.is_none_or(|chosen| chosen == id));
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
    ) -> Result<(), Failure> {
        let (Some(&role), Some(remote)) = (self.streams.role(stream), self.streams.remote(stream))
        else {
            return Ok(());
        };
        if self.is_stopping {
            return Err(Failure::Stopped);
        }
        match (role, BootstrapMessage::decode(frame, remote).ok_or(OUT_OF_TURN)?) {
            (Role::Accepted, BootstrapMessage::Greeting { challenge, key_ids, .. }) => {
                self.answer_greeting(now, (stream, remote), challenge, key_ids);
            }
            (Role::Accepted, BootstrapMessage::OtherVersion(_)) => {
                self.refuse((stream, remote), Refusal::OtherVersion);
            }
            (
                Role::Greeting { .. } | Role::Identifying { .. },
                BootstrapMessage::OtherVersion(version),
            ) => {
                self.close_stream(now, stream, Some(Failure::OtherVersion(version)));
            }
            (Role::Identifying { address }, BootstrapMessage::Greeting { identity, .. }) => {
                self.streams.close(stream);
                self.handle_identity(address, Ok(identity));
            }
            (Role::Introducing { peer, .. }, BootstrapMessage::TryAgain) => {
                let dialler = &mut self.peers[peer.slot as usize].dialler;
                dialler.owes_introduction = true;
                dialler.back_off(now, &mut self.shared);
                self.close_stream(now, stream, None);
            }
            (Role::Introducing { .. }, BootstrapMessage::NameInUse { addresses, both_answer }) => {
                let name = self.shared.config.name.clone();
                let conflict =
                    self.note_conflict(now, NameConflict { name, addresses, both_answer });
                self.close_stream(now, stream, Some(Failure::NameInUse(conflict)));
            }
            (
                Role::Greeting { peer, challenge: own },
                BootstrapMessage::Greeting { challenge, key_ids, .. },
            ) => {
                let key_id = self.common_key(key_ids).ok_or(Failure::Impostor)?;
                let negotiated = Negotiated { challenges: [own, challenge], key_id };
                let nonce = self.introduce(now, stream, peer, &negotiated, true);
                self.streams
                    .set_role(stream, Role::Introducing { peer, negotiated, since: now, nonce });
            }
            (
                Role::Answering { negotiated, since },
                BootstrapMessage::Introduction { body, proof },
            ) => {
                if !self.is_proven(&negotiated, true, body, proof) {
                    self.refuse((stream, remote), Refusal::WrongKey);
                    return Ok(());
                }
                let theirs = Introduction::decode(body, remote).ok_or(OUT_OF_TURN)?;
                self.answer_introduction(now, (stream, remote), (&negotiated, since), theirs);
            }
            (
                Role::Introducing { peer, negotiated, since, nonce },
                BootstrapMessage::Introduction { body, proof },
            ) => {
                let theirs = Introduction::decode(body, remote).ok_or(OUT_OF_TURN)?;
                let names = (&*self.peers[peer.slot as usize].name, &*self.shared.config.name);
                if !self.is_proven(&negotiated, false, body, proof)
                    || (theirs.name, theirs.to) != names
                {
                    return Err(Failure::Impostor);
                }
                if self.peers[peer.slot as usize].nonce == nonce {
                    self.join_session(now, peer, (&negotiated, since), theirs, true);
                }
                self.close_stream(now, stream, None);
            }
            (
                Role::Greeting { .. } | Role::Introducing { .. } | Role::Identifying { .. },
                BootstrapMessage::Refusal(refusal),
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
        let (stream, own) = (caller.0, self.send_greeting(now, caller.0, Some(key_id)));
        let negotiated = Negotiated { challenges: [theirs, own], key_id };
        self.streams.set_role(stream, Role::Answering { negotiated, since: now });
    }

    fn answer_introduction(
        &mut self,
        now: Instant,
        caller: (StreamId, SocketAddr),
        (negotiated, since): (&Negotiated, Instant),
        theirs: Introduction<'_>,
    ) {
        if theirs.to != &*self.shared.config.name || theirs.name == theirs.to {
            return self.refuse(caller, Refusal::WrongName);
        }
        match self.check_name(now, (theirs.name, theirs.epoch), theirs.listen) {
            NameCheck::Granted => {}
            NameCheck::Pending => return self.finish_with(caller.0, &bootstrap::try_again()),
            NameCheck::Denied(conflict) => {
                self.shared.counters.callers_refused += 1;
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
        self.join_session(now, id, (negotiated, since), theirs, false);
        self.introduce(now, caller.0, id, negotiated, false);
        self.streams.set_role(caller.0, Role::Finished);
        self.update_peer(now, id);
    }

    /// Starts or updates the session. The peer wrote `theirs` after `since`, in answer to this
    /// node's challenge.
    fn join_session(
        &mut self,
        now: Instant,
        id: PeerId,
        (negotiated, since): (&Negotiated, Instant),
        theirs: Introduction<'_>,
        is_caller: bool,
    ) {
        let peer = &mut *self.peers[id.slot as usize];
        peer.epoch = Some(theirs.epoch);
        if let Some(prober) = &mut self.prober {
            prober.handle_introduction(since, &peer.name, &theirs);
        }
        let keys =
            SessionKeys::new(&self.shared.keys, negotiated.key_id, &peer.nonce, &theirs.nonce);
        match &mut peer.session {
            Some(session) if session.remote_nonce == theirs.nonce => {
                session.keys = keys;
                session.is_mutual |= theirs.partner == Some(peer.nonce);
                if session.routes.remotes() != &*theirs.rails {
                    session.replace_routes(
                        now,
                        &mut self.shared,
                        peer.port.as_deref(),
                        theirs.rails,
                    );
                }
                (peer.dialler.failure, peer.is_lost) = (None, false);
            }
            // The introduction may be a delayed one, from before the current session began.
            Some(session) if session.began >= since => {}
            Some(session) => {
                let cause = if session.remote_epoch == theirs.epoch {
                    Failure::Reset
                } else {
                    Failure::Restarted
                };
                // 1% is taken off, in case the two clocks run at different rates.
                let no_input_since =
                    now.checked_sub(theirs.no_input_for.mul_f32(0.99)).unwrap_or(now);
                self.end(now, id, cause, SessionEnd::NoInputSince(no_input_since));
                self.peers[id.slot as usize].dialler.owes_introduction = true;
                self.join_session(now, id, (negotiated, since), theirs, is_caller);
            }
            // A caller starts a session only once the answerer has accepted its nonce. Otherwise it
            // calls again.
            None if theirs.partner == Some(peer.nonce)
                || (theirs.partner.is_none() && !is_caller) =>
            {
                let (epoch, round_trip) = (theirs.epoch, now.saturating_duration_since(since));
                let identity = (id, peer.name.clone(), peer.port.as_deref());
                let own = (&peer.nonce, keys);
                let mut session =
                    Session::new(now, &self.shared, identity, own, theirs, round_trip);
                session.intake.next_sequence = peer.next_sequence;
                let (route, dialled) =
                    (self.shared.route(session.routes.current().local), peer.dialler.since);
                self.shared.report(&peer.name, PeerChange::Met { epoch, route, dialled });
                (peer.session, peer.is_lost) = (Some(Box::new(session)), false);
                peer.dialler.handle_success();
            }
            None => {
                peer.dialler.owes_introduction = true;
                peer.dialler.back_off(now, &mut self.shared);
            }
        }
    }

    /// Returns the nonce that it offered.
    fn introduce(
        &mut self,
        now: Instant,
        stream: StreamId,
        id: PeerId,
        negotiated: &Negotiated,
        is_caller: bool,
    ) -> Nonce {
        let (shared, peer) = (&self.shared, &mut self.peers[id.slot as usize]);
        (peer.is_outdated, peer.dialler.owes_introduction) = (false, false);
        let own = Introduction {
            name: &shared.config.name,
            to: &peer.name,
            epoch: shared.config.epoch,
            nonce: peer.nonce,
            partner: peer.session.as_ref().map(|session| session.remote_nonce),
            slot: id.slot,
            no_input_for: now.saturating_duration_since(peer.no_input_since),
            listen: shared.config.listen,
            rails: shared.rails.iter().map(Rail::announce).collect(),
            rail_names: shared.rails.iter().map(RailName::of).collect(),
            standings: self.prober.as_ref().map(|it| it.standings(&peer.name)).unwrap_or_default(),
        };
        self.outgoing.clear();
        own.encode(negotiated, shared.keys.get(negotiated.key_id), is_caller, &mut self.outgoing);
        self.streams.send(stream, &self.outgoing);
        peer.nonce
    }

    fn refuse(&mut self, (stream, caller): (StreamId, SocketAddr), refusal: Refusal) {
        self.shared.counters.callers_refused += 1;
        self.shared.events.push_back(Event::Refused { caller, refusal });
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
        let is_open = self.shared.keys.is_empty() && theirs.is_empty();
        self.shared.keys.ids().find(|id| theirs.contains(id)).or(is_open.then_some(0))
    }

    fn is_proven(
        &self,
        negotiated: &Negotiated,
        from_caller: bool,
        body: &[u8],
        proof: &[u8],
    ) -> bool {
        match self.shared.keys.get(negotiated.key_id) {
            Some(key) => negotiated.is_proven(key, from_caller, body, proof),
            None => self.shared.keys.is_empty() && negotiated.key_id == 0,
        }
    }
}
