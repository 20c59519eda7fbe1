//! The calls that manage peers, send messages and ping.

use std::{
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;

use super::{Engine, find};
use crate::{
    PortName,
    ud::{
        CallError, Failure, Keyring, MAX_MESSAGE, MAX_RAILS, MIN_MTU, MessageHeader, PeerId,
        PingId, PingOptions, Rail, Route, SendId,
        auth::SessionKeys,
        frame::Envelope,
        is_valid_name,
        outbox::{Outgoing, SessionEnd},
        packet::serial_diff,
        peer::Peer,
    },
};

/// Longer timeouts are clamped to this, so that no `Instant` overflows.
const MAX_TIMEOUT: Duration = Duration::from_secs(365 * 24 * 3600);

impl Engine {
    /// Replaces the node's rails, the best first. Peers are told when they are next in use.
    pub fn set_rails(&mut self, now: Instant, mut rails: Vec<Rail>) {
        rails.retain(|rail| usize::from(rail.id.0) < MAX_RAILS && rail.mtu >= MIN_MTU);
        if rails == self.shared.rails {
            return;
        }
        self.goodbyes.retain(|(id, ..)| rails.iter().any(|rail| rail.id == *id));
        self.shared.set_rails(rails);
        for id in self.peer_ids() {
            self.reroute(now, id);
            self.peers[id.slot as usize].is_outdated = true;
            self.update_peer(now, id);
        }
    }

    /// Replaces the cluster keys. A session goes on if both of its nodes still share one.
    pub fn set_keys(&mut self, now: Instant, keys: Keyring) {
        if keys == self.shared.keys {
            return;
        }
        let is_toggled = keys.is_empty() != self.shared.keys.is_empty();
        self.shared.keys = keys;
        for id in self.peer_ids() {
            let peer = &mut *self.peers[id.slot as usize];
            let Some(session) = &mut peer.session else { continue };
            if is_toggled {
                self.say_goodbye(id);
                self.end(now, id, Failure::Rekeyed, SessionEnd::GivenUp);
            } else {
                let agreed = session.keys.sending_id();
                session.keys =
                    SessionKeys::new(&self.shared.keys, agreed, &peer.nonce, &session.remote_nonce);
                peer.is_outdated = true;
            }
            self.update_peer(now, id);
        }
    }

    /// Adds a peer, or updates its address and port. A new address ends its session.
    pub fn add_peer(
        &mut self,
        now: Instant,
        name: &str,
        address: SocketAddr,
        port: Option<PortName>,
    ) -> Result<(), CallError> {
        let id = self.find_or_insert(now, name, address)?;
        if self.peers[id.slot as usize].address != address {
            self.readdress(now, id, address);
        }
        let peer = &mut self.peers[id.slot as usize];
        peer.learned = false;
        if peer.port.as_deref() != port.as_ref() {
            peer.port = port.map(Box::new);
            self.reroute(now, id);
        }
        self.update_peer(now, id);
        Ok(())
    }

    /// Makes first contact now, and not at the first message.
    pub fn contact(&mut self, now: Instant, name: &str) -> Result<(), CallError> {
        let peer = self.usable_peer(name)?;
        peer.dialler.owes_introduction |= peer.session.is_none();
        let id = peer.id;
        self.update_peer(now, id);
        Ok(())
    }

    /// Ends the peer's session, and fails the messages for it. Those that it sent stay in the
    /// inbox.
    pub fn remove_peer(&mut self, now: Instant, name: &str) -> Result<(), CallError> {
        let id = self.names.remove(name).ok_or(CallError::UnknownPeer)?;
        self.hashed_names.remove(name);
        self.disconnect(now, id, Failure::Removed);
        let peer = self.peers.remove(id.slot as usize);
        if let Some(timer) = peer.timer {
            self.timers.remove(&(timer, id.slot));
        }
        // Keeps sequence numbers from repeating if the peer is learned again.
        let first = &mut self.shared.config.first_sequence;
        if serial_diff(peer.next_sequence, *first) > 0 {
            *first = peer.next_sequence;
        }
        self.history_start = now;
        self.update_peer(now, id);
        Ok(())
    }

    /// Refuses new messages and pings. Those that are queued go on.
    pub fn refuse_calls(&mut self) {
        self.refuses_calls = true;
    }

    /// Ends every session, and refuses new work. The caller must still transmit the END packets.
    pub fn stop(&mut self, now: Instant) {
        (self.refuses_calls, self.is_stopping, self.prober) = (true, true, None);
        for id in self.peer_ids() {
            self.disconnect(now, id, Failure::Stopped);
        }
    }

    /// Queues the concatenation of `parts` as one message. An [`Event::Sent`](crate::ud::Event) ends it.
    pub fn send(
        &mut self,
        now: Instant,
        name: &str,
        MessageHeader { channel, tag, trace }: MessageHeader,
        parts: Vec<Bytes>,
        timeout: Duration,
    ) -> Result<SendId, CallError> {
        let length = parts.iter().map(Bytes::len).fold(0, usize::saturating_add);
        if length > MAX_MESSAGE {
            return Err(CallError::TooLarge);
        }
        let id = SendId { serial: self.next_serial(), peer: self.usable_peer(name)?.id, channel };
        let envelope = Envelope { channel, tag, length: length as u32 };
        let message = Outgoing::new(id, envelope, trace, parts, now + timeout.min(MAX_TIMEOUT));
        let peer = &mut self.peers[id.peer.slot as usize];
        let queued = peer.outbox.push(now, &mut self.shared, message, peer.session.is_some());
        self.update_peer(now, id.peer);
        queued?;
        Ok(id)
    }

    /// The message ends as cancelled, or as delivered if it is too late.
    pub fn cancel(&mut self, now: Instant, id: SendId) {
        if let Some(peer) = find(&mut self.peers, id.peer) {
            let out = peer.session.as_mut().map(|session| &mut session.sender.send_buffer);
            peer.outbox.cancel(&mut self.shared, id, out);
            self.update_peer(now, id.peer);
        }
    }

    /// Starts a ping. An [`Event::Pinged`](crate::ud::Event) gives its result.
    pub fn ping(
        &mut self,
        now: Instant,
        name: &str,
        options: PingOptions,
    ) -> Result<PingId, CallError> {
        let rail_of = |route: &Route| {
            let rail = self.shared.rails.iter().find(|rail| self.shared.route(rail.id) == *route);
            rail.map(|rail| rail.id).ok_or(CallError::UnknownRail)
        };
        let rail = options.route.as_ref().map(rail_of).transpose()?;
        let id = PingId(self.next_serial());
        let peer = self.usable_peer(name)?;
        let has_place = peer.pings.has_room(rail);
        if has_place {
            let deadline = now + options.timeout.min(MAX_TIMEOUT);
            peer.pings.push(now, id, (rail, options.probe, options.size), deadline);
        }
        let peer = peer.id;
        self.update_peer(now, peer);
        has_place.then_some(id).ok_or(CallError::QueueFull)
    }

    /// Call it when the size of the rails' receive queues changes.
    pub fn set_receive_window(&mut self, bytes: u32) {
        self.shared.config.receive_window = bytes;
    }

    /// When the table is full, this evicts a learned peer that is idle.
    pub(super) fn find_or_insert(
        &mut self,
        now: Instant,
        name: &str,
        address: SocketAddr,
    ) -> Result<PeerId, CallError> {
        if let Some(&id) = self.names.get(name) {
            return Ok(id);
        }
        if !is_valid_name(name) {
            return Err(CallError::InvalidName);
        }
        if name == &*self.shared.config.name {
            return Err(CallError::OwnName);
        }
        if self.peers.len() >= self.shared.config.max_peers {
            let is_spare = |peer: &Peer| {
                peer.learned
                    && !peer.has_work()
                    && peer.session.as_ref().is_none_or(|s| s.is_idle())
            };
            let spare = self.peers.iter().map(|(_, peer)| peer).filter(|peer| is_spare(peer));
            let spare = spare.min_by_key(|peer| (peer.session.is_some(), peer.no_input_since));
            let name = spare.ok_or(CallError::TooManyPeers)?.name.clone();
            self.remove_peer(now, &name)?;
        }
        let id =
            PeerId { generation: self.next_serial() as u32, slot: self.peers.vacant_key() as u32 };
        let name = Arc::<str>::from(name);
        self.names.insert(name.clone(), id);
        self.hashed_names.insert(name.clone(), id);
        let peer = Peer::new(&mut self.shared, id, name, address, self.history_start);
        self.peers.insert(Box::new(peer));
        Ok(id)
    }

    fn disconnect(&mut self, now: Instant, id: PeerId, cause: Failure) {
        self.abandon_dial(id);
        let peer = &mut self.peers[id.slot as usize];
        peer.dialler.owes_introduction = false;
        if peer.session.is_some() || peer.has_work() {
            self.say_goodbye(id);
            self.end(now, id, cause, SessionEnd::GivenUp);
        }
    }

    /// Ends the session, because another node may be at the new address.
    fn readdress(&mut self, now: Instant, id: PeerId, address: SocketAddr) {
        self.abandon_dial(id);
        if self.peers[id.slot as usize].session.is_some() {
            self.say_goodbye(id);
            // Later than every announcement, so that no written message goes to both nodes.
            let ending = SessionEnd::NoInputSince(now + MAX_TIMEOUT);
            self.end(now, id, Failure::Readdressed, ending);
        }
        let peer = &mut self.peers[id.slot as usize];
        (peer.address, peer.epoch) = (address, None);
    }

    fn reroute(&mut self, now: Instant, id: PeerId) {
        let peer = &mut *self.peers[id.slot as usize];
        if let Some(session) = &mut peer.session {
            let remotes = session.routes.remotes().into();
            session.replace_routes(now, &mut self.shared, peer.port.as_deref(), remotes);
        }
    }

    fn usable_peer(&mut self, name: &str) -> Result<&mut Peer, CallError> {
        let id = self.hashed_names.get(name).ok_or(CallError::UnknownPeer)?;
        if self.refuses_calls {
            return Err(CallError::Stopping);
        }
        let peer = &mut self.peers[id.slot as usize];
        peer.dialler.handle_call();
        Ok(peer)
    }

    fn peer_ids(&self) -> Vec<PeerId> {
        self.names.values().copied().collect()
    }

    fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }
}
