//! The engine's side of its TCP streams: dials, bytes and closes.

use std::{mem, net::SocketAddr, time::Instant};

use super::Engine;
use crate::{
    stream::{Command, Fault, StreamId, StreamProtocol},
    ud::{
        Failure, PeerId,
        auth::Nonce,
        bootstrap::Negotiated,
        failure::{NO_ANSWER, NOT_READING},
        peer::Dial,
    },
};

/// What a stream is for, and how far it has got.
#[derive(Clone, Copy)]
pub(super) enum Role {
    /// Accepted. Nothing has been read yet.
    Accepted,
    /// Accepted and greeted at `since`. Its introduction is next.
    Answering { negotiated: Negotiated, since: Instant },
    /// Dialled. The answerer's greeting is next.
    Greeting { peer: PeerId, challenge: Nonce },
    /// Dialled, and this node offered `nonce` at `since`.
    Introducing { peer: PeerId, negotiated: Negotiated, since: Instant, nonce: Nonce },
    /// Dialled only to ask who is there. The answerer's greeting is next.
    Identifying { address: SocketAddr },
    /// Dialled as a direct stream. The peer's ATTACH is next.
    Attaching { peer: PeerId },
    /// A peer's persistent stream.
    Direct { peer: PeerId, dialled_here: bool, since: Instant },
    /// This node has sent its last frame, and waits for the other end to close.
    Finished,
}

impl Engine {
    /// Call it before an accept. Closes the oldest stream if `room` callers are already at first
    /// contact, to stay within the descriptor limit.
    pub fn make_room_for_caller(&mut self, now: Instant, room: usize) {
        if let Some(oldest) = self.streams.oldest_of(room.saturating_add(self.dials.open)) {
            self.give_up_stream(now, oldest);
        }
    }

    pub fn handle_accept(&mut self, now: Instant, caller: SocketAddr) -> StreamId {
        let stream = self.streams.accept(now, caller, Role::Accepted);
        self.close_overdue_streams(now);
        stream
    }

    pub fn handle_stream_bytes(&mut self, now: Instant, stream: StreamId, mut bytes: &[u8]) {
        let mut frame = mem::take(&mut self.incoming);
        loop {
            let outcome = match self.streams.read(stream, &mut bytes, &mut frame) {
                Ok(None) => break,
                Ok(Some(StreamProtocol::Bootstrap)) => self.handle_bootstrap(now, stream, &frame),
                Ok(Some(StreamProtocol::Direct)) => self.handle_direct(now, stream, &frame),
                Err(Fault::Version(version)) => Err(Failure::OtherVersion(version)),
                Err(fault) => Err(Failure::Unreachable(fault.to_string().into())),
            };
            if let Err(failure) = outcome {
                self.shared.counters.streams_dropped += 1;
                self.close_stream(now, stream, Some(failure));
            }
        }
        self.incoming = frame;
    }

    /// The socket has failed with `error`, or reached its end. A [`Command::Close`] follows.
    pub fn handle_stream_closed(&mut self, now: Instant, stream: StreamId, error: Option<&str>) {
        let is_dial = self.streams.role(stream).is_some_and(|role| {
            role.dialled_peer().is_some() || matches!(role, Role::Identifying { .. })
        });
        let failure =
            || Failure::Unreachable(error.unwrap_or("the other end closed the stream").into());
        self.close_stream(now, stream, is_dial.then(failure));
    }

    /// A dial failed because this node is out of descriptors. The peer is not at fault.
    pub fn handle_no_descriptor(&mut self, now: Instant, stream: StreamId, problem: &str) {
        self.close_stream(now, stream, Some(Failure::OutOfDescriptors(problem.into())));
    }

    pub fn stream_output(&mut self, stream: StreamId) -> &[u8] {
        self.streams.output(stream)
    }

    pub fn handle_stream_written(&mut self, now: Instant, stream: StreamId, count: usize) {
        self.streams.advance(stream, count);
        match (self.streams.role(stream), &mut self.prober) {
            (Some(&Role::Direct { peer, .. }), _) => self.arm(now, peer),
            (Some(&Role::Identifying { address }), Some(prober)) if count > 0 => {
                prober.handle_connected(address);
            }
            _ => {}
        }
    }

    pub fn poll_command(&mut self, now: Instant) -> Option<Command> {
        self.start_dials(now);
        self.fill_direct_streams(now);
        self.streams.poll_command()
    }

    pub(super) fn close_overdue_streams(&mut self, now: Instant) {
        while let Some(stream) = self.streams.overdue(now) {
            self.give_up_stream(now, stream);
        }
    }

    fn give_up_stream(&mut self, now: Instant, stream: StreamId) {
        let is_finished = matches!(self.streams.role(stream), Some(Role::Finished));
        self.shared.counters.streams_dropped += u64::from(!is_finished);
        if let Some(id) = self.streams.role(stream).and_then(Role::unanswered_peer) {
            self.peers[id.slot as usize].dialler.was_silent = true;
        }
        // A socket takes no bytes until it is connected.
        let is_connected = self.streams.output(stream).is_empty();
        let error = if is_connected { NOT_READING } else { NO_ANSWER };
        self.handle_stream_closed(now, stream, Some(error));
    }

    /// Closing a dial without a `failure` means that it has succeeded, or will be retried.
    pub(super) fn close_stream(
        &mut self,
        now: Instant,
        stream: StreamId,
        failure: Option<Failure>,
    ) {
        let Some(role) = self.streams.close(stream) else { return };
        if let Role::Identifying { address } = role {
            return self.handle_identity(address, Err(failure.unwrap_or(Failure::Cancelled)));
        }
        if let Role::Direct { peer: id, .. } = role {
            let peer = &mut *self.peers[id.slot as usize];
            peer.session.iter_mut().for_each(|session| session.handle_stream_closed(now));
            peer.dialler.back_off(now, &mut self.shared);
            return self.update_peer(now, id);
        }
        let Some(id) = role.dialled_peer() else { return };
        self.dials.open -= 1;
        let peer = &mut *self.peers[id.slot as usize];
        peer.dialler.dial = Dial::None;
        // When two nodes dial each other at once, the dial that loses has not failed.
        let has_stream = peer.session.as_ref().is_some_and(|session| session.stream_is_open);
        if let Some(failure) =
            failure.filter(|_| !(has_stream && matches!(role, Role::Attaching { .. })))
        {
            self.shared.counters.dials_failed += 1;
            peer.dialler.back_off(now, &mut self.shared);
            // A peer that has restarted refuses direct streams too, and only first contact reveals
            // the restart.
            peer.dialler.owes_introduction = true;
            peer.last_error = Some(Box::new((now, failure.clone())));
            let is_final = match failure {
                Failure::NameInUse(_) | Failure::OtherVersion(_) => true,
                Failure::Refused(_) | Failure::Impostor => peer.session.is_none(),
                _ => false,
            };
            if is_final {
                self.give_up(now, id, failure);
            } else {
                peer.dialler.failure = Some(Box::new(failure));
            }
        }
        self.update_peer(now, id);
    }
}

impl Role {
    /// The peer of a dial that has had no answer yet.
    pub(super) fn unanswered_peer(&self) -> Option<PeerId> {
        self.dialled_peer().filter(|_| !matches!(self, Self::Introducing { .. }))
    }

    fn dialled_peer(&self) -> Option<PeerId> {
        match *self {
            Self::Greeting { peer, .. }
            | Self::Introducing { peer, .. }
            | Self::Attaching { peer } => Some(peer),
            _ => None,
        }
    }
}
