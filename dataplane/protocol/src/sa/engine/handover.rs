//! Handles a subnet manager's failover or restart.
//!
//! When the subnet manager's LID changes, the engine cancels its requests in the kernel, and sends
//! the queries again with all their retries. A new SA ignores requests during its first sweep, so
//! one query is repeated every 500 ms, and the rest follow once it is answered.

use std::{
    mem,
    time::{Duration, Instant},
};

use super::{Engine, KERNEL_CAP, QueryId, flight::Phase, window::Window};

/// How long a request goes unanswered before the subnet manager's address is checked, and the
/// interval between such checks. It is far above a round trip, and well within the usual timeout.
const SM_CHECK_AFTER: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(super) struct Handover {
    pub sm_check: bool,
    last_sm_check: Option<Instant>,
    /// A subnet manager has started, and its SA has not answered yet. OpenSM tells the ports its
    /// LID during its first sweep, and ignores their requests until that is over.
    starting: bool,
    /// The kernel may still hold requests to the subnet manager before this one.
    has_old_requests: bool,
}

impl<T> Engine<T> {
    /// A subnet manager has started, perhaps at the same LID as the last one.
    pub fn handle_sm_restart(&mut self) {
        (self.handover.starting, self.handover.has_old_requests) = (true, true);
    }

    /// The subnet manager is at another LID.
    pub fn handle_sm_change(&mut self, now: Instant) {
        self.counters.sm_changes += 1;
        self.handle_sm_restart();
        self.resend_all(now);
    }

    /// Resends every query in flight at once, with all of its retries, and cancels the earlier
    /// attempts. For when those cannot be answered, through no fault of the SA.
    pub fn resend_all(&mut self, now: Instant) {
        // Start again from depth 1, because every other port of the subnet may be resending too.
        self.window = Window::default();
        self.clear_slots(now);
        self.handover.has_old_requests = false;
        for id in self.flights.ids() {
            if self.flights.get(id).is_some_and(|flight| flight.restart(now)) {
                self.flights.set_phase(id, Phase::Due);
            }
        }
    }

    /// Whether the subnet manager's address should be checked. The call clears this.
    pub fn poll_sm_check(&mut self) -> bool {
        mem::take(&mut self.handover.sm_check)
    }

    pub(super) fn next_sm_check(&self) -> Option<Instant> {
        let (sent, _) = self.flights.first_awaited()?;
        Some(self.handover.last_sm_check.map_or(sent, |last| last.max(sent)) + SM_CHECK_AFTER)
    }

    /// Asks for that check. If the SA is starting, also resends one request to see whether it
    /// answers yet.
    pub(super) fn request_sm_check(&mut self, now: Instant) {
        (self.handover.sm_check, self.handover.last_sm_check) = (true, Some(now));
        if let Some((_, id)) = self.flights.first_awaited().filter(|_| self.handover.starting) {
            // That request must not wait behind those that were ignored. A few are left open, so
            // that an SA that is only slow is still heard.
            if mem::take(&mut self.handover.has_old_requests)
                || self.flights.open_attempts() >= KERNEL_CAP / 2
            {
                self.clear_slots(now);
            }
            self.repeat(now, id, now);
        }
    }

    /// The SA has answered an attempt that was sent at `sent`. If it has just started, resends the
    /// earlier attempts, which it ignored.
    pub(super) fn handle_sa_alive(&mut self, now: Instant, sent: Instant) {
        if mem::take(&mut self.handover.starting)
            && let Some(before) = sent.checked_sub(Duration::from_nanos(1))
        {
            self.flights.ids().into_iter().for_each(|id| self.repeat(now, id, before));
        }
    }

    /// Resends an attempt that was cancelled, or is from before `sent_by`. That uses no retry and
    /// moves no deadline.
    fn repeat(&mut self, now: Instant, id: QueryId, sent_by: Instant) {
        if let Some(flight) = self.flights.get(id)
            && let Phase::Awaited(due) = flight.phase
            && flight.transactions.last().is_none_or(|&(_, sent)| sent <= sent_by)
        {
            flight.retry_delay = now.saturating_duration_since(due);
            self.flights.set_phase(id, Phase::Due);
        }
    }
}
