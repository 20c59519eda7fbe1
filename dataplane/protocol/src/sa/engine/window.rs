//! The automatic depth: a congestion window for SA queries.
//!
//! Thousands of ports share the SA and cannot coordinate, so each uses the reply delay multiplied
//! by its own depth. All see the same delay, so deep windows shrink first and shallow ones grow
//! first, which evens them out. The thresholds are absolute: a port that starts during a storm
//! never sees an idle SA, and would mistake a full queue for the normal round trip.

use std::time::{Duration, Instant};

/// A reply is fast if its delay times the next depth is within this. So the default maximum depth
/// needs replies within 2 ms, about twice an idle SA's, and depth 2 needs them within 16 ms.
const FAST: Duration = Duration::from_millis(32);
/// A reply is slow if its delay, times the depth, is beyond this.
const SLOW: Duration = Duration::from_millis(64);
/// One is not enough: the first ports of a launch all get one fast reply, before the others have
/// started.
const FAST_REPLIES_TO_GROW: u32 = 2;
/// An idle gap this short, about one round trip, does not end a burst. Clients that each wait for
/// their answer can all be between two requests at once.
const MAX_BURST_GAP: Duration = Duration::from_millis(1);

#[derive(Debug)]
pub(super) struct Window {
    size: u32,
    /// Fast replies in a row.
    fast_replies: u32,
    shrunk: Option<Instant>,
    /// The most credits that were in use since the port was last idle.
    used: u32,
    /// When the port fell idle, and the size that it had used until then.
    paused: Option<(Instant, u32)>,
}

impl Default for Window {
    fn default() -> Self {
        Self { size: 1, fast_replies: 0, shrunk: None, used: 0, paused: None }
    }
}

impl Window {
    pub(super) fn size(&self) -> u32 {
        self.size
    }

    pub(super) fn limit_to(&mut self, ceiling: u32) {
        self.size = self.size.min(ceiling);
    }

    pub(super) fn handle_use(&mut self, credits: usize) {
        self.used = self.used.max(credits.try_into().unwrap_or(u32::MAX));
    }

    /// Resets the window, because the next burst may be a job launch, which every port must start
    /// slowly.
    pub(super) fn handle_idle(&mut self, now: Instant) {
        *self = Self { paused: Some((now, self.size.min(self.used))), ..Self::default() };
    }

    pub(super) fn handle_query(&mut self, now: Instant, ceiling: u32) {
        if let Some((_, size)) =
            self.paused.take().filter(|&(since, _)| now < since + MAX_BURST_GAP)
        {
            self.size = size.min(ceiling).max(1);
        }
    }

    /// Grows by one for each fast reply, up to `useful`. That doubles the window every round trip,
    /// so it recovers quickly from a loss that the SA did not cause.
    pub(super) fn handle_answer(&mut self, now: Instant, sent: Instant, useful: u32) {
        let delay = now - sent;
        self.fast_replies =
            if delay <= FAST / (self.size + 1) { self.fast_replies.saturating_add(1) } else { 0 };
        if delay > SLOW / self.size {
            self.handle_overload(now, sent);
        } else if self.fast_replies >= FAST_REPLIES_TO_GROW && self.size < useful {
            self.size += 1;
        }
    }

    /// Halves the window, unless the request was sent before the last halving could take effect.
    pub(super) fn handle_overload(&mut self, now: Instant, sent: Instant) {
        self.fast_replies = 0;
        if self.shrunk.is_none_or(|shrunk| sent >= shrunk) {
            (self.size, self.shrunk) = ((self.size / 2).max(1), Some(now));
        }
    }
}
