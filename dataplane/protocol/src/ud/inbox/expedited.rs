//! Messages that were let into a full inbox because a receiver waited for them.
//!
//! That receiver may leave without consuming its message. Such a message is not confirmed while it
//! exceeds the limits, so it can be evicted when another receiver needs the room.
//!
//! Each channel has at most one at a time, and it never overtakes an earlier message from its
//! sender on that channel, whatever the tags. While it exceeds the limits it is not stored, so only
//! a receiver's acknowledgement confirms it.

use std::time::{Duration, Instant};

use super::{Durability, Entry, Inbox, Outcome, WaitingSender};

/// Also how long a receiver has to take its message before that can be evicted.
///
/// Limit (Messaging): Time that a message which was let into a full inbox keeps its place after its
/// receiver has left.
/// Past it: The message gives way to another receiver that waits for room, and its send fails.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

impl Inbox {
    pub(in crate::ud) fn poll_timeout(&self) -> Option<Instant> {
        self.expedited.front().map(|&(time, _)| time)
    }

    /// Checks the expedited messages that are due, and returns what to tell their senders.
    pub(in crate::ud) fn handle_timeout(&mut self, now: Instant) -> Vec<(WaitingSender, Outcome)> {
        let (mut outcomes, mut is_room_needed) = (Vec::new(), None);
        while let Some((_, position)) = self.expedited.pop_front_if(|(time, _)| *time <= now) {
            let is_needed = *is_room_needed.get_or_insert_with(|| self.room.has_blocked_receiver());
            outcomes.extend(self.check(now, position, is_needed));
        }
        outcomes
    }

    pub(super) fn schedule_check(&mut self, now: Instant, position: u64) {
        self.expedited.push_back((now + CHECK_INTERVAL, position));
    }

    fn check(
        &mut self,
        now: Instant,
        position: u64,
        is_room_needed: bool,
    ) -> Option<(WaitingSender, Outcome)> {
        let entry = self.entries.get_mut(&position)?;
        self.room.retry(&mut entry.reservation);
        if !entry.reservation.is_expedited {
            if self.stores_messages {
                self.schedule(position, now);
                return None;
            }
            entry.durability = Durability::InMemory;
            return Some((entry.sender.take()?, Outcome::Confirmed));
        }
        let has_receiver =
            entry.is_claimed || self.room.is_awaited(entry.message.channel, entry.message.tag);
        let has_sender = entry.sender.is_some() && !entry.is_cancelled;
        if has_receiver || (has_sender && !is_room_needed) {
            self.schedule_check(now, position);
            return None;
        }
        let Entry { sender, was_claimed, is_cancelled, .. } = *entry;
        self.discard(position);
        Some((sender?, Outcome::Evicted { was_claimed, is_cancelled }))
    }
}
