//! Direct streams: one for a pair of nodes, carrying the packets that datagrams cannot.

use std::{mem, time::Instant};

use super::{Engine, streams::Role};
use crate::{
    stream::{MAX_FRAME, StreamId, Streams, TEMPORARY_LIFE},
    ud::{
        Failure, MIN_MTU, PeerId, RailId, packet::Body, peer::Dial, rail::RailPair,
        routes::PROBE_TOKEN, session::Control,
    },
};

/// Enough to keep a socket busy between two turns.
const MAX_BACKLOG: usize = 256 << 10;

pub(super) fn is_full(streams: &Streams<Role>, peer: PeerId) -> bool {
    streams.backlog(peer.slot) >= MAX_BACKLOG
}

impl Engine {
    pub(super) fn fill_direct_streams(&mut self, now: Instant) {
        if self.ready[usize::from(RailId::STREAM.0)].is_empty() {
            return;
        }
        let mut buffer = mem::take(&mut self.outgoing);
        buffer.resize(MAX_FRAME, 0);
        while let Some((id, burst)) = self.poll_burst(now, RailId::STREAM, &mut buffer, 1) {
            self.streams.send_to(id.slot, &buffer[..burst.length]);
            self.arm(now, id);
        }
        self.outgoing = buffer;
    }

    /// An answer has the count 0, so that it cannot be replayed as a dial.
    pub(super) fn send_attach(&mut self, stream: StreamId, id: PeerId, is_dial: bool) {
        let Some(session) = &mut self.peers[id.slot as usize].session else { return };
        session.attaches.0 += u32::from(is_dial);
        let (count, mut buffer) =
            (if is_dial { session.attaches.0 } else { 0 }, [0; MIN_MTU as usize]);
        let length = session.write(RailId::STREAM, Body::Attach { count }, &mut buffer);
        self.streams.send(stream, &buffer[..length]);
    }

    pub(super) fn handle_direct(
        &mut self,
        now: Instant,
        stream: StreamId,
        frame: &[u8],
    ) -> Result<(), Failure> {
        const STRAY_PACKET: Failure =
            Failure::Violation("it sent a stray packet on a direct stream");
        let role = match self.streams.role(stream) {
            None | Some(Role::Finished) => return Ok(()),
            Some(&role) => role,
        };
        let packet = self.open(RailId::STREAM, frame).ok_or(STRAY_PACKET)?;
        let id = packet.peer;
        match (role, packet.body) {
            (Role::Direct { peer, .. }, _) if peer == id => {
                self.handle_packet(now, RailId::STREAM, packet)
            }
            (Role::Attaching { peer }, Body::Attach { .. }) if peer == id => {
                self.attach(now, stream, id, true)
            }
            (Role::Accepted, Body::Attach { count }) => {
                let session = self.peers[id.slot as usize].session.as_mut();
                let session = session.filter(|session| count > session.attaches.1);
                session.ok_or(STRAY_PACKET)?.attaches.1 = count;
                self.attach(now, stream, id, false);
            }
            _ => return Err(STRAY_PACKET),
        }
        Ok(())
    }

    /// If the nodes dial each other at once, both keep the stream from the node with the lower
    /// name.
    fn attach(&mut self, now: Instant, stream: StreamId, id: PeerId, dialled_here: bool) {
        let peer = &mut *self.peers[id.slot as usize];
        let Some(session) = &mut peer.session else { return };
        let this_node_wins = self.shared.config.name < peer.name;
        let rival = self.streams.socket_of(id.slot).and_then(|old| self.streams.role(old));
        if let Some(&Role::Direct { dialled_here: old, since, .. }) = rival {
            // No dial lasts longer than this, so a later stream means that the peer has closed the
            // old one.
            let are_rivals = old != dialled_here && now <= since + TEMPORARY_LIFE;
            if are_rivals && old == this_node_wins {
                // If the peer dialled because the old one is dead, writing to it will show that.
                session
                    .push_control(RailPair::STREAM, Control::Ping { token: PROBE_TOKEN, size: 0 });
                self.close_stream(now, stream, None);
                return self.update_peer(now, id);
            }
            session.handle_stream_closed(now);
        }
        session.handle_stream_open(now, &mut self.shared);
        peer.dialler.handle_success();
        if dialled_here {
            (peer.dialler.dial, self.dials.open) = (Dial::None, self.dials.open - 1);
        } else {
            self.send_attach(stream, id, false);
        }
        self.streams.attach(stream, id.slot);
        self.streams.set_role(stream, Role::Direct { peer: id, dialled_here, since: now });
        self.update_peer(now, id);
    }
}
