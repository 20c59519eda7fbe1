//! Detects a peer that has stopped responding.

use std::time::{Duration, Instant};

pub(super) enum KeepaliveAction {
    /// Send the peer a probe.
    Probe,
    Silent,
}

/// The peer is probed after a third of the timeout, and has the rest to answer.
pub(super) struct Keepalive {
    pub(super) timeout: Duration,
    last_activity: Instant,
    probed: bool,
    /// The next deadline. Traffic does not move it, so a busy connection does not keep resetting
    /// its timer.
    due: Instant,
}

impl Keepalive {
    pub(super) fn new(now: Instant, timeout: Duration) -> Self {
        Self { timeout, last_activity: now, probed: false, due: now + timeout / 3 }
    }

    pub(super) fn note_activity(&mut self, now: Instant) {
        self.last_activity = now;
        if std::mem::take(&mut self.probed) {
            self.due = now + self.timeout / 3;
        }
    }

    pub(super) fn poll_timeout(&self) -> Instant {
        self.due
    }

    pub(super) fn handle_timeout(&mut self, now: Instant) -> Option<KeepaliveAction> {
        let idle_at = self.last_activity + self.timeout / 3;
        match self.probed {
            _ if now < self.due => None,
            true => Some(KeepaliveAction::Silent),
            false if now < idle_at => {
                self.due = idle_at;
                None
            }
            false => {
                // Counted from now, so that a stall of this process is not blamed on the peer.
                (self.probed, self.due) = (true, now + (self.timeout - self.timeout / 3));
                Some(KeepaliveAction::Probe)
            }
        }
    }
}
