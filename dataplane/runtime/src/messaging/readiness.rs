//! How the worker learns that a UDP socket has datagrams, or room.
//!
//! While they come thick and fast the socket is taken out of epoll, and read in every turn. That
//! saves a system call before each read, and the kernel's wake-up for each datagram.

use std::{
    io,
    time::{Duration, Instant},
};

use mio::{Interest, Registry, net::UdpSocket};

use super::UDP_TOKEN;
use crate::transport::{BUSY_READS, Token};

/// A worker that never sleeps takes this long without a datagram for a rest.
const REST: Duration = Duration::from_millis(1);

pub(super) struct Readiness {
    /// What epoll watches for, if it has the socket.
    watched: Option<Interest>,
    reads: u32,
    last_read: Instant,
}

impl Readiness {
    pub(super) fn new(registry: &Registry, socket: &mut UdpSocket) -> io::Result<Self> {
        registry.register(socket, Token::Messaging(UDP_TOKEN).into(), Interest::READABLE)?;
        Ok(Self { watched: Some(Interest::READABLE), reads: 0, last_read: Instant::now() })
    }

    /// If not, no event will come.
    pub(super) fn is_watched(&self) -> bool {
        self.watched.is_some()
    }

    pub(super) fn note_read(&mut self, now: Instant) {
        (self.reads, self.last_read) = (self.reads.saturating_add(1), now);
    }

    pub(super) fn note_rest(&mut self) {
        self.reads = 0;
    }

    /// Brings epoll up to date. What fails is tried again in the next call.
    pub(super) fn update(
        &mut self,
        now: Instant,
        registry: &Registry,
        socket: &mut UdpSocket,
        awaits_room: bool,
    ) {
        if self.reads > 0 && now > self.last_read + REST {
            self.note_rest();
        }
        // A UDP socket would otherwise report room after every send.
        let interest =
            if awaits_room { Interest::READABLE | Interest::WRITABLE } else { Interest::READABLE };
        let wanted = (self.reads < BUSY_READS).then_some(interest);
        let token = Token::Messaging(UDP_TOKEN).into();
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
