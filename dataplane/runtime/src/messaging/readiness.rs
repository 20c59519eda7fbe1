//! Keeps a UDP socket's epoll registration up to date. A busy socket is not registered, and is read
//! in every turn instead.

use std::{
    io,
    time::{Duration, Instant},
};

use mio::{Interest, Registry, net::UdpSocket};

use crate::{busy_poll::BusyPoll, transport::Token};

/// A socket that has had no datagram for this long returns to epoll.
const MAX_GAP: Duration = Duration::from_millis(1);

pub(super) struct Readiness {
    /// What epoll watches for, if it has the socket.
    watched: Option<Interest>,
    poll: BusyPoll,
    pub(super) token: u64,
}

impl Readiness {
    pub(super) fn new(registry: &Registry, socket: &mut UdpSocket, token: u64) -> io::Result<Self> {
        registry.register(socket, Token::Messaging(token).into(), Interest::READABLE)?;
        Ok(Self {
            watched: Some(Interest::READABLE),
            poll: BusyPoll::new(Instant::now(), MAX_GAP),
            token,
        })
    }

    /// Whether epoll has the socket. If not, no event will come.
    pub(super) fn is_watched(&self) -> bool {
        self.watched.is_some()
    }

    pub(super) fn note_read(&mut self, now: Instant) {
        self.poll.note_read(now);
    }

    pub(super) fn note_rest(&mut self) {
        self.poll.reset();
    }

    /// Brings epoll up to date. What fails is tried again in the next call.
    pub(super) fn update(
        &mut self,
        now: Instant,
        registry: &Registry,
        socket: &mut UdpSocket,
        awaits_room: bool,
    ) {
        if self.poll.has_paused(now) {
            self.poll.reset();
        }
        // A UDP socket would otherwise report room after every send.
        let interest =
            if awaits_room { Interest::READABLE | Interest::WRITABLE } else { Interest::READABLE };
        let wanted = (!self.poll.is_busy()).then_some(interest);
        let token = Token::Messaging(self.token).into();
        let changed = match (self.watched, wanted) {
            (old, new) if old == new => return,
            (_, None) => registry.deregister(socket),
            (None, Some(interest)) => registry.register(socket, token, interest),
            (Some(_), Some(interest)) => registry.reregister(socket, token, interest),
        };
        if changed.is_ok() {
            self.watched = wanted;
        }
    }
}
