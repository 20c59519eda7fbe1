//! Decides which peer is dialled next, so that silent peers do not hold up one that answers.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use super::{Engine, find, streams::Role};
use crate::{
    stream::{StreamId, StreamProtocol},
    ud::{
        PeerId,
        peer::{Dial, Peer},
    },
};

/// Bounds the descriptors and SYNs of a launch that contacts thousands of peers at once.
///
/// Limit (Messaging): Concurrent dials.
/// Past it: Further dials wait.
const MAX_DIALS: usize = 512;
/// Limit (Messaging): Time that a dial may go unanswered while other dials wait.
/// Past it: It gives up its place to a peer's first dial.
const FIRST_ANSWER: Duration = Duration::from_millis(250);

#[derive(Default)]
pub(super) struct Dials {
    /// The number of dials in progress.
    pub open: usize,
    first_tries: VecDeque<PeerId>,
    /// Peers that left a dial unanswered. They go last, and displace no other dial.
    retries: VecDeque<PeerId>,
    /// Each dial with its start, the oldest first. Some have been answered or closed since.
    started: VecDeque<(Instant, StreamId)>,
}

impl Dials {
    pub(super) fn enqueue(&mut self, peer: &mut Peer) {
        let dialler = &mut peer.dialler;
        dialler.dial = Dial::Queued;
        let queue = match dialler.was_silent {
            false => &mut self.first_tries,
            true if std::mem::replace(&mut dialler.is_among_retries, true) => return,
            true => &mut self.retries,
        };
        // A session's timeout keeps running in this queue, so it goes ahead of first contacts.
        match peer.session {
            Some(_) => queue.push_front(peer.id),
            None => queue.push_back(peer.id),
        }
    }

    pub(super) fn poll_timeout(&self) -> Option<Instant> {
        let is_blocked = !self.first_tries.is_empty() && self.open >= MAX_DIALS;
        self.started.front().filter(|_| is_blocked).map(|&(start, _)| start + FIRST_ANSWER)
    }
}

impl Engine {
    pub(super) fn start_dials(&mut self, now: Instant) {
        loop {
            self.displace_silent_dial(now);
            if self.dials.open >= MAX_DIALS {
                return;
            }
            if let Some(id) = self.dials.first_tries.pop_front() {
                self.dial(now, id);
            } else if let Some(id) = self.dials.retries.pop_front() {
                find(&mut self.peers, id)
                    .into_iter()
                    .for_each(|it| it.dialler.is_among_retries = false);
                self.dial(now, id);
            } else {
                return;
            }
        }
    }

    pub(super) fn abandon_dial(&mut self, id: PeerId) {
        let dialler = &mut self.peers[id.slot as usize].dialler;
        if let Dial::Open(stream) = dialler.dial {
            (dialler.dial, self.dials.open) = (Dial::None, self.dials.open - 1);
            self.streams.close(stream);
        }
    }

    fn displace_silent_dial(&mut self, now: Instant) {
        while let Some(&(_, stream)) = self.dials.started.front() {
            let Some(id) = self.streams.role(stream).and_then(Role::unanswered_peer) else {
                self.dials.started.pop_front();
                continue;
            };
            if self.dials.poll_timeout().is_some_and(|time| time <= now) {
                self.abandon_dial(id);
                let peer = &mut *self.peers[id.slot as usize];
                peer.dialler.was_silent = true;
                // The dial was cut short, so it does not count towards the peer's timeout.
                peer.dialler.since.take_if(|_| peer.dialler.failure.is_none());
                self.arm(now, id);
                self.dials.started.pop_front();
            }
            return;
        }
    }

    fn dial(&mut self, now: Instant, id: PeerId) {
        let Some(peer) = find(&mut self.peers, id).filter(|it| it.dialler.dial == Dial::Queued)
        else {
            return;
        };
        peer.dialler.dial = Dial::None;
        let Some(protocol) = peer.wanted_dial() else { return };
        let stream = self.streams.dial(now, protocol, peer.address, Role::Attaching { peer: id });
        peer.dialler.dial = Dial::Open(stream);
        peer.dialler.since.get_or_insert(now);
        self.dials.open += 1;
        self.dials.started.push_back((now, stream));
        self.shared.counters.dials += 1;
        match protocol {
            StreamProtocol::Bootstrap => self.greet(now, stream, id),
            StreamProtocol::Direct => self.send_attach(stream, id, true),
        }
        self.close_overdue_streams(now);
        self.arm(now, id);
    }
}
