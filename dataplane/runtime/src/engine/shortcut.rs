//! While one socket has all the traffic, a polling worker reads it without asking epoll first.

use std::time::{Duration, Instant};

use weft_protocol::endpoint::Signal;

use super::Engine;
use crate::transport::Token;

/// How long after its last bytes a socket is still worth trying.
const LINGER: Duration = Duration::from_micros(100);
/// Everything else waits for at most this many turns.
const TURNS_WITHOUT_EPOLL: u8 = 7;

pub(super) struct Shortcut {
    sequence: u64,
    until: Instant,
    turns_left: u8,
}

impl Engine {
    /// Follows a call to epoll.
    pub(super) fn choose_shortcut(&mut self, now: Instant) {
        let mut tokens = self.readiness.iter().map(|event| Token::from(event.token().0 as u64));
        let chosen = match (tokens.next(), tokens.next()) {
            (Some(Token::Connection(sequence)), None) if self.polls => {
                Some((sequence, now + LINGER))
            }
            (None, _) => self.shortcut.as_ref().map(|last| (last.sequence, last.until)),
            _ => None,
        };
        self.shortcut = chosen
            .filter(|&(_, until)| now < until)
            .map(|(sequence, until)| Shortcut { sequence, until, turns_left: TURNS_WITHOUT_EPOLL });
    }

    /// Says whether anything came, or gives `None` if this turn must ask epoll.
    pub(super) fn take_shortcut(&mut self, now: Instant) -> Option<bool> {
        let shortcut = self.shortcut.as_mut()?;
        shortcut.turns_left = shortcut.turns_left.checked_sub(1)?;
        let connection = self.connections.get(shortcut.sequence)?;
        let entry = &mut *connection.entry_mut();
        let heard = entry.link.as_mut()?.read_ahead(now, &mut entry.endpoint)?;
        let heard = heard.unwrap_or_else(|end| {
            entry.endpoint.handle_signal(now, Signal::Failed(end));
            true
        });
        if heard {
            shortcut.until = now + LINGER;
            connection.schedule();
        }
        Some(heard)
    }
}
