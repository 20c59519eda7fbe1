//! Decides what goes to the disk, and when. One write is under way at a time, and whatever becomes
//! due meanwhile shares the next one.

use std::{
    collections::BTreeSet,
    mem,
    time::{Duration, Instant},
};

use super::{Durability, Inbox, Outcome, WaitingSender};
use crate::ud::{StoreFault, Write};

/// A receiver that has just consumed a message is given this long to ask for the next.
///
/// Limit (Messaging): Time for an active receiver to ask for its next message.
/// Past it: The message is written to the disk.
const NEXT_RECEIVE: Duration = Duration::from_millis(2);
/// A receiver that has claimed a message is given this long to acknowledge it, and more for each
/// byte.
///
/// Limit (Messaging): Time for a receiver to acknowledge a message, plus 10 ms for each MB.
/// Past it: The message is written to the disk.
const ACKNOWLEDGE: Duration = Duration::from_millis(50);
const ACKNOWLEDGE_PER_BYTE: Duration = Duration::from_nanos(10);
/// The wait after a write has failed.
const RETRY: Duration = Duration::from_millis(500);
/// Limit (Messaging): Messages stored in one commit.
/// Past it: The rest go in the next commit.
const MAX_WRITE_MESSAGES: usize = 512;
/// A larger message is written alone, so that it holds up no other if it does not fit on the disk.
///
/// Limit (Messaging): Bytes stored in one commit, unless it has a single message.
/// Past it: The rest go in the next commit.
const MAX_WRITE_BYTES: usize = 1 << 20;

enum UnderWay {
    Store(Vec<u64>),
    /// The positions, and the value of `removals_written` once they are removed.
    Remove(Vec<u64>, u64),
}

/// What has yet to reach the disk.
#[derive(Default)]
pub struct Storage {
    /// The positions of the messages to be stored, by time.
    due: BTreeSet<(Instant, u64)>,
    removals: Vec<u64>,
    /// Set after a removal has failed.
    removals_due: Option<Instant>,
    /// How many removals there have been, and how many of them are on the disk.
    removals_noted: u64,
    removals_written: u64,
    under_way: Option<UnderWay>,
    /// Stores and removals alternate, so that neither starves the other.
    prefers_store: bool,
    has_failed: bool,
    last_consumed: Option<Instant>,
    is_closed: bool,
}

impl Storage {
    /// When to call `poll_write`. Receivers should have had their turn first.
    pub fn next_write_time(&self, now: impl FnOnce() -> Instant) -> Option<Instant> {
        let Self { due, removals, removals_due, under_way: None, .. } = self else {
            return None;
        };
        let removal = (!removals.is_empty()).then(|| removals_due.unwrap_or_else(now));
        due.first().map(|&(time, _)| time).into_iter().chain(removal).min()
    }

    /// How many stored messages have left the inbox so far.
    pub fn removals(&self) -> u64 {
        self.removals_noted
    }

    /// Whether the first `count` removals are on the disk.
    pub fn has_removed(&self, count: u64) -> bool {
        let Self { removals, removals_written, under_way, .. } = self;
        let has_none = removals.is_empty() && !matches!(under_way, Some(UnderWay::Remove(..)));
        *removals_written >= count || has_none
    }

    /// Whether the last removal from the disk has failed.
    pub fn removals_fail(&self) -> bool {
        self.removals_due.is_some()
    }

    /// Whether writes are pending. False if the last write failed.
    pub fn has_unwritten(&self) -> bool {
        let Self { due, removals, under_way, has_failed, .. } = self;
        !has_failed && (!due.is_empty() || !removals.is_empty() || under_way.is_some())
    }

    pub(super) fn schedule_arrival(&mut self, now: Instant, position: u64) -> Instant {
        let has_receiver = self.last_consumed.is_some_and(|time| now < time + NEXT_RECEIVE);
        let due = if has_receiver { now + NEXT_RECEIVE } else { now };
        self.due.insert((due, position));
        due
    }

    pub(super) fn note_receiver(&mut self, now: Instant) {
        self.last_consumed = Some(now);
    }

    pub(super) fn forget(&mut self, position: u64, durability: Durability) {
        match durability {
            Durability::InMemory | Durability::Expedited => {}
            Durability::Due(time) => drop(self.due.remove(&(time, position))),
            Durability::Writing | Durability::Stored => {
                self.removals.push(position);
                self.removals_noted += 1;
            }
        }
    }
}

impl Inbox {
    pub(in crate::ud) fn poll_write(&mut self, now: Instant) -> Option<Write> {
        if self.storage.under_way.is_some() {
            return None;
        }
        let write = match self.storage.prefers_store {
            true => self.begin_store(now).or_else(|| self.begin_removal(now)),
            false => self.begin_removal(now).or_else(|| self.begin_store(now)),
        }?;
        self.storage.prefers_store = matches!(write, Write::Remove(_));
        Some(write)
    }

    pub(in crate::ud) fn finish_write(
        &mut self,
        now: Instant,
        result: Result<(), StoreFault>,
    ) -> Vec<(WaitingSender, Outcome)> {
        let (storage, mut outcomes) = (&mut self.storage, Vec::new());
        storage.has_failed = result.is_err();
        match storage.under_way.take() {
            Some(UnderWay::Remove(positions, count)) => {
                storage.removals_due = result.err().map(|_| now + RETRY);
                match result {
                    Ok(()) => storage.removals_written = count,
                    Err(_) => drop(storage.removals.splice(..0, positions)),
                }
            }
            Some(UnderWay::Store(positions)) => {
                if result.is_err() {
                    storage.removals.retain(|position| !positions.contains(position));
                }
                let outcome = |position| self.finish_store(now, position, result);
                outcomes.extend(positions.into_iter().filter_map(outcome));
            }
            None => {}
        }
        outcomes
    }

    /// Admits nothing more, and stores what it has without waiting for receivers.
    pub(in crate::ud) fn close(&mut self, now: Instant) {
        self.room.close();
        (self.storage.is_closed, self.storage.has_failed) = (true, false);
        self.storage.removals_due = None;
        for (_, position) in mem::take(&mut self.storage.due) {
            self.schedule(position, now);
        }
    }

    fn begin_removal(&mut self, now: Instant) -> Option<Write> {
        let storage = &mut self.storage;
        if storage.removals.is_empty() || storage.removals_due.is_some_and(|time| now < time) {
            return None;
        }
        let length = storage.removals.len().min(MAX_WRITE_MESSAGES);
        let positions: Vec<_> = storage.removals.drain(..length).collect();
        let count = storage.removals_noted - storage.removals.len() as u64;
        storage.under_way = Some(UnderWay::Remove(positions.clone(), count));
        Some(Write::Remove(positions))
    }

    fn begin_store(&mut self, now: Instant) -> Option<Write> {
        let (mut messages, mut bytes) = (Vec::new(), 0);
        while messages.len() < MAX_WRITE_MESSAGES
            && let Some(&(time, position)) = self.storage.due.first().filter(|it| it.0 <= now)
            && let Some(entry) = self.entries.get_mut(&position)
        {
            let length = entry.message.data.len();
            if bytes + length > MAX_WRITE_BYTES && !messages.is_empty() {
                break;
            }
            self.storage.due.remove(&(time, position));
            if entry.is_claimed
                && !self.storage.is_closed
                && !mem::replace(&mut entry.is_overdue, true)
            {
                self.schedule(position, now + ACKNOWLEDGE + ACKNOWLEDGE_PER_BYTE * length as u32);
            } else {
                entry.durability = Durability::Writing;
                bytes += length;
                messages.push(entry.message.clone());
            }
        }
        let positions: Vec<_> = messages.iter().map(|message| message.id.position).collect();
        (!positions.is_empty()).then(|| {
            self.storage.under_way = Some(UnderWay::Store(positions));
            Write::Store(messages)
        })
    }

    fn finish_store(
        &mut self,
        now: Instant,
        position: u64,
        result: Result<(), StoreFault>,
    ) -> Option<(WaitingSender, Outcome)> {
        let entry = self.entries.get_mut(&position)?;
        let Err(fault) = result else {
            entry.durability = Durability::Stored;
            return Some((entry.sender.take()?, Outcome::Confirmed));
        };
        let (sender, is_cancelled) = (entry.sender, entry.is_cancelled);
        self.schedule(position, now + RETRY);
        let is_dropped = is_cancelled && self.cancel(position);
        Some((sender?, if is_dropped { Outcome::Dropped } else { Outcome::NotStored(fault) }))
    }

    /// Schedules a message's write. The message must not be in `due` already.
    pub(super) fn schedule(&mut self, position: u64, time: Instant) {
        if let Some(entry) = self.entries.get_mut(&position) {
            entry.durability = Durability::Due(time);
            self.storage.due.insert((time, position));
        }
    }
}
