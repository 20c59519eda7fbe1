//! Packets in and out.

use std::{hint::black_box, time::Instant};

use super::{Engine, find};
use crate::ud::{
    Event, Failure, MAX_RAILS, MIN_MTU, PeerId, RailId, Transmit,
    outbox::SessionEnd,
    packet::{Body, Header},
    probe::Answer,
    rail::RailPair,
    routes::PROBE_TOKEN,
    session::{Burst, Control},
};

/// A packet that is verified to come from a peer's current session.
pub(super) struct VerifiedPacket<'a> {
    pub peer: PeerId,
    pub body: Body<'a>,
    sender_rail: RailId,
    size: usize,
    /// When it reached the host, if that is known.
    arrived: Option<Instant>,
}

impl VerifiedPacket<'_> {
    fn is_probe(&self) -> bool {
        matches!(self.body, Body::Probe { .. } | Body::ProbeReply { .. })
    }
}

impl Engine {
    /// Whether any packet has come or gone since the last call, apart from the mesh's probes and
    /// their replies. Nobody waits for those, so they are no reason to keep polling.
    pub fn take_has_traffic(&mut self) -> bool {
        std::mem::take(&mut self.has_traffic)
    }

    /// `datagram` has no routing header. Where it came from does not matter: answers go only to the
    /// addresses that the peer gave at first contact.
    pub fn handle_datagram(&mut self, now: Instant, rail: RailId, datagram: &[u8]) {
        self.handle_stamped_datagram(now, || None, rail, datagram);
    }

    /// As `handle_datagram`, with the time at which the datagram reached the host. A probe's round
    /// trip leaves out the wait since then. `arrived` is called only for probes and their replies.
    pub fn handle_stamped_datagram(
        &mut self,
        now: Instant,
        arrived: impl FnOnce() -> Option<Instant>,
        rail: RailId,
        datagram: &[u8],
    ) {
        if self.shared.rail(rail).is_some()
            && let Some(packet) = self.open(rail, datagram)
        {
            let arrived = packet.is_probe().then(arrived).flatten();
            self.handle_packet(now, rail, VerifiedPacket { arrived, ..packet });
        }
    }

    /// Prefetches the state that a datagram will need, and changes nothing. Thousands of peers do
    /// not fit in the processor's caches, so call it for a whole batch first to overlap the misses.
    pub fn preload(&self, datagram: &[u8]) {
        let peer = Header::decode(datagram).and_then(|header| self.peers.get(header.slot as usize));
        if let Some(peer) = peer {
            black_box((peer.id, peer.name.bytes().next(), peer.outbox.len(), peer.timer));
            black_box((peer.pings.len(), peer.dialler.dial, peer.dialler.not_before));
            black_box(peer.session.as_ref().map(|session| session.preload()));
        }
    }

    /// Whether `poll_transmit` may have something for this rail.
    pub fn has_transmit(&self, rail: RailId) -> bool {
        self.ready[..MAX_RAILS].get(usize::from(rail.0)).is_some_and(|ready| !ready.is_empty())
            || self.goodbyes.iter().any(|(own, ..)| *own == rail)
    }

    /// Writes up to `most` datagrams for one address into `buffer`, which must hold one of the rail's
    /// MTU. Peers take turns. A caller whose rail is busy simply does not ask.
    pub fn poll_transmit(
        &mut self,
        now: Instant,
        rail: RailId,
        buffer: &mut [u8],
        most: usize,
    ) -> Option<Transmit> {
        self.shared.rail(rail).filter(|own| usize::from(own.mtu) <= buffer.len())?;
        let goodbye = self.goodbyes.iter().position(|(own, ..)| *own == rail);
        if let Some((_, destination, packet)) =
            goodbye.and_then(|index| self.goodbyes.remove(index))
        {
            buffer[..packet.len()].copy_from_slice(&packet);
            self.count_sent(rail, 1, packet.len());
            let length = packet.len();
            return Some(Transmit { destination, length, segment: length, is_probe: false });
        }
        loop {
            let (id, Burst { route, length, segment, is_probe, own_probe }) =
                self.poll_burst(now, rail, buffer, most)?;
            let peer = &self.peers[id.slot as usize];
            if let Some((token, prober)) = own_probe.zip(self.prober.as_mut()) {
                prober.handle_sent(now, &peer.name, rail, token);
            }
            let session = peer.session.as_ref();
            let destination = session.and_then(|session| session.routes.address(route.remote));
            self.arm(now, id);
            if let Some(destination) = destination {
                return Some(Transmit { destination, length, segment, is_probe });
            }
        }
    }

    /// The caller must then call `arm` for the peer.
    pub(super) fn poll_burst(
        &mut self,
        now: Instant,
        rail: RailId,
        buffer: &mut [u8],
        most: usize,
    ) -> Option<(PeerId, Burst)> {
        loop {
            let id = self.ready[usize::from(rail.0)].pop_front()?;
            let Some(peer) = find(&mut self.peers, id) else { continue };
            peer.queued_rails &= !rail.bit();
            let Some(session) = &mut peer.session else { continue };
            if let Some(burst) =
                session.poll_burst(now, (&mut self.shared, &mut peer.outbox), rail, buffer, most)
            {
                self.has_traffic |= !burst.is_probe;
                self.count_sent(rail, burst.length.div_ceil(burst.segment), burst.length);
                return Some((id, burst));
            }
        }
    }

    /// Verifies and decodes a packet. A bad one is counted and dropped.
    pub(super) fn open<'a>(
        &mut self,
        rail: RailId,
        packet: &'a [u8],
    ) -> Option<VerifiedPacket<'a>> {
        let traffic = &mut self.traffic[usize::from(rail.0)];
        traffic.packets_received += 1;
        traffic.bytes_received += packet.len() as u64;
        let counters = &mut self.shared.counters;
        let header = or_count(Header::decode(packet), &mut counters.packets_malformed)?;
        let peer = self.peers.get_mut(header.slot as usize);
        let found = peer.and_then(|peer| Some((peer.id, peer.session.as_mut()?)));
        let found = found.filter(|(_, session)| session.fence == header.fence);
        let (peer, session) = or_count(found, &mut counters.packets_stale)?;
        let proven = session.keys.open(header.key_id, packet);
        let proven = or_count(proven, &mut counters.packets_unauthenticated)?;
        let body = or_count(Body::decode(proven), &mut counters.packets_malformed)?;
        if self.shared.keys.ids().next() == Some(header.key_id) {
            session.keys.send_with(header.key_id);
        }
        Some(VerifiedPacket {
            peer,
            body,
            sender_rail: header.rail,
            size: packet.len(),
            arrived: None,
        })
    }

    pub(super) fn handle_packet(&mut self, now: Instant, rail: RailId, packet: VerifiedPacket<'_>) {
        self.has_traffic |= !packet.is_probe();
        let (id, shared) = (packet.peer, &mut self.shared);
        let peer = &mut *self.peers[id.slot as usize];
        let Some(session) = &mut peer.session else { return };
        peer.is_lost = false;
        let route = session.handle_header(now, shared, rail, packet.sender_rail);
        let size = packet.size.try_into().unwrap_or(u16::MAX);
        let arrived = packet.arrived.unwrap_or(now);
        match packet.body {
            Body::Data { ack, serial, offset, bytes } => {
                session.handle_ack(now, ack, Default::default());
                let (outbox, position) = (&mut peer.outbox, (serial, offset));
                let taken = session.handle_data(now, (shared, outbox), route, position, bytes);
                if let Err(violation) = taken {
                    self.give_up(now, id, Failure::Violation(violation));
                }
            }
            Body::Ack(ack, gaps) => session.handle_ack(now, ack, gaps),
            Body::Probe { token } => {
                // A reply over other rails would hide which rail works.
                if route == (RailPair { local: rail, remote: packet.sender_rail }) {
                    let heard = session.probe_history.note(route.remote, token);
                    let size = size.min(shared.rail(rail).map_or(0, |own| own.mtu));
                    let is_stalled = self.prober.as_ref().is_some_and(|it| it.is_stalled(now));
                    let reply =
                        Control::ProbeReply { token, size, pinged: arrived, heard, is_stalled };
                    session.push_control(route, reply);
                }
                if let Some((prober, rail)) = self.prober.as_mut().zip(shared.rail(rail)) {
                    prober.handle_probe(now, rail);
                }
            }
            Body::Ping { token } => {
                session.push_control(route, Control::Pong { token, size, pinged: now });
            }
            Body::Pong { token, size, .. } if token & PROBE_TOKEN != 0 => {
                session.handle_probe_answer(now, shared, route, (token, size));
            }
            Body::ProbeReply { token, delay, heard, is_stalled } => {
                let answer = Answer { token, delay, heard, is_stalled };
                if let Some(prober) = &mut self.prober
                    && let Some((rail, round_trip)) =
                        prober.handle_answer(arrived, &peer.name, rail, answer)
                {
                    shared.events.push_back(Event::Probed { rail, round_trip });
                }
            }
            Body::Pong { token, delay, .. } => {
                peer.pings.handle_pong(now, shared, rail, token, delay)
            }
            Body::End { first_open, first_unseen, is_leaving } => {
                if let Some(prober) = self.prober.as_mut().filter(|_| is_leaving) {
                    prober.handle_departure(now, (&peer.name, session.remote_epoch), peer.address);
                }
                let rail = session.routes.current().local;
                let ending = SessionEnd::StoppedAt { first_open, first_unseen, rail };
                peer.dialler.back_off(now, shared);
                self.end(now, id, Failure::Left, ending);
            }
            Body::Attach { .. } | Body::Unknown { .. } => shared.counters.packets_malformed += 1,
        }
        self.update_peer(now, id);
    }

    /// Queues an END, which is never sent again. A peer that misses it finds out at its next message.
    /// When the node stops, a copy goes over UDP, so that a bad rail does not make that look like a
    /// crash.
    pub(super) fn say_goodbye(&mut self, id: PeerId) {
        let Some(session) = &self.peers[id.slot as usize].session else { return };
        let (current, mut buffer) = (session.routes.current(), [0; MIN_MTU as usize]);
        let (first_open, first_unseen) = session.intake.progress();
        let body = Body::End { first_open, first_unseen, is_leaving: self.is_stopping };
        let spare = session.routes.last().filter(|last| self.is_stopping && *last != current);
        for route in [current].into_iter().chain(spare.filter(|_| current != RailPair::STREAM)) {
            let length = session.write(route.local, body, &mut buffer);
            if route == RailPair::STREAM {
                self.streams.send_to(id.slot, &buffer[..length]);
            } else if let Some(address) = session.routes.address(route.remote)
                && self.goodbyes.len() < 2 * self.shared.config.max_peers
            {
                self.goodbyes.push_back((route.local, address, buffer[..length].into()));
            }
        }
    }

    fn count_sent(&mut self, rail: RailId, packets: usize, bytes: usize) {
        let traffic = &mut self.traffic[usize::from(rail.0)];
        traffic.packets_sent += packets as u64;
        traffic.bytes_sent += bytes as u64;
    }
}

fn or_count<T>(value: Option<T>, counter: &mut u64) -> Option<T> {
    *counter += u64::from(value.is_none());
    value
}
