//! Notices when this node is kept from running, by how late its rounds of probes begin.
//!
//! Pauses add to a debt, which running pays off at a quarter of the rate. So one long pause makes
//! the node stalled, and so do short ones that take over a fifth of its time.

use std::time::{Duration, Instant};

/// A round that is less late than this has met only the scheduler's usual delay.
const MIN_PAUSE: Duration = Duration::from_millis(50);

/// The delay from which a node is stalled, well before that could lose a probe.
pub(super) fn limit(timeout: Duration) -> Duration {
    timeout / 5
}

#[derive(Default)]
pub(super) struct Stalls {
    debt: Duration,
    last_round: Option<Instant>,
    /// The last round at which the node was stalled.
    pub latest: Option<Instant>,
}

impl Stalls {
    /// Notes a round that was due at `due`, and returns the pause before it.
    pub(super) fn handle_round(&mut self, now: Instant, due: Instant, limit: Duration) -> Duration {
        let pause = pause(now, due, limit);
        let elapsed = now.saturating_duration_since(self.last_round.replace(now).unwrap_or(now));
        let paid = elapsed.saturating_sub(pause) / 4;
        self.debt = (self.debt.saturating_sub(paid) + pause).min(2 * limit);
        if self.debt >= limit {
            self.latest = Some(now);
        }
        pause
    }

    /// The pause that has just ended counts too, although its round has yet to begin.
    pub(super) fn is_stalled(&self, now: Instant, due: Instant, limit: Duration) -> bool {
        self.debt + pause(now, due, limit) >= limit
    }
}

fn pause(now: Instant, due: Instant, limit: Duration) -> Duration {
    let late = now.saturating_duration_since(due);
    if late < MIN_PAUSE.min(limit) { Duration::ZERO } else { late }
}
