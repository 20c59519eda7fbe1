//! Keeps requests that get no reply from filling the kernel's slots.
//!
//! The kernel lets [`KERNEL_CAP`] requests to the SA be outstanding, and silently queues the rest.
//! A request holds its slot until it is answered or its reply window ends. A single request cannot
//! be cancelled, but all of them can, by replacing the kernel's agent.
//!
//! The slots are divided by the depth, so that a retry does not wait behind its own earlier
//! attempts. A late reply is accepted for three timeouts at a depth up to 5, for two at a depth up
//! to 8, and for one above that.

use std::time::{Duration, Instant};

use super::Engine;

/// The default in `drivers/infiniband/core/mad.c`. Older kernels without OFED have no cap.
pub const KERNEL_CAP: usize = 16;

#[derive(Default)]
pub(super) struct Slots {
    pub generation: u64,
    /// When a reply was last accepted, or the slots were last cleared.
    pub freed: Option<Instant>,
}

impl<T> Engine<T> {
    /// How long the kernel awaits the reply to an attempt that follows so many timeouts. A late
    /// reply is useful until the last retry times out, but each credit has only its share of the
    /// slots, or its retry would wait behind its earlier attempts.
    pub(super) fn reply_window(&self, timeouts: u32) -> Duration {
        let share = (KERNEL_CAP / self.depth().max(self.flights.len())).max(1) as u32;
        self.settings.timeout() * share.min(self.settings.retries() + 1 - timeouts)
    }

    /// Has the next transmit cancel every request that the kernel holds.
    pub(super) fn clear_slots(&mut self, now: Instant) {
        self.slots = Slots { generation: self.slots.generation + 1, freed: Some(now) };
        self.flights.close_all_attempts();
    }

    /// A query has timed out. Above the cap, requests to a silent SA join the kernel's queue faster
    /// than they leave it, so the queue is dropped if nothing was answered in the query's lifetime.
    pub(super) fn bound_kernel_queue(&mut self, now: Instant, first_sent: Instant) {
        if self.depth().max(self.flights.len()) > KERNEL_CAP
            && self.slots.freed.is_none_or(|freed| freed <= first_sent)
        {
            self.clear_slots(now);
        }
    }
}
