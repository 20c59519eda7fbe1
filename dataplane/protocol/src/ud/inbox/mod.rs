//! The node's messages, from their arrival until they are consumed.
//!
//! ```text
//! arrived ─▶ due ─▶ being written ─▶ stored: confirmed ─▶ consumed ─▶ removed from the disk
//!    └─ consumed first: confirmed, and never written
//! ```
//!
//! Every message stays in memory. The disk has a copy of those that no receiver took in time.

mod expedited;
mod room;
mod storage;

use std::{
    collections::{BTreeSet, VecDeque},
    time::Instant,
};

use foldhash::HashMap;

pub(super) use self::{
    room::{Reservation, Room},
    storage::Storage,
};
use super::{Config, Message, MessageId, PeerId, Purged, StoreFault};

/// An empty inbox frees its table if the table has a larger capacity.
const IDLE_CAPACITY: usize = 1024;

/// What a sender is told about a message in the inbox.
pub(super) enum Outcome {
    Confirmed,
    /// A write failed, and will be retried.
    NotStored(StoreFault),
    /// The sender cancelled the message, and no receiver has seen it.
    Dropped,
    /// An expedited message was removed after its receiver left.
    Evicted {
        was_claimed: bool,
        is_cancelled: bool,
    },
}

/// The peer that waits for a message's confirmation, and its number for the message.
#[derive(Clone, Copy)]
pub(super) struct WaitingSender {
    pub peer: PeerId,
    pub number: u32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Durability {
    /// This node stores nothing.
    InMemory,
    /// It exceeds the inbox's limits, so it is not stored and can still be evicted.
    Expedited,
    Due(Instant),
    Writing,
    Stored,
}

struct Entry {
    message: Message,
    reservation: Reservation,
    /// `None` once it is confirmed, or its session has ended.
    sender: Option<WaitingSender>,
    durability: Durability,
    is_claimed: bool,
    /// A receiver has seen it, so its sender cannot be told that it never arrived.
    was_claimed: bool,
    /// Its write has been postponed once for a receiver, and will not be again.
    is_overdue: bool,
    is_cancelled: bool,
}

#[derive(Default)]
pub(super) struct Inbox {
    pub room: Room,
    /// Totals of the messages that were purged, cancelled or evicted.
    pub discarded: Purged,
    /// By position.
    entries: HashMap<u64, Entry>,
    /// Indexes of the unclaimed messages' positions: by channel, and by channel and tag.
    by_channel: BTreeSet<(u32, u64)>,
    by_tag: BTreeSet<(u32, u64, u64)>,
    /// The positions of expedited messages, by the time of their next check.
    expedited: VecDeque<(Instant, u64)>,
    epoch: u64,
    next_position: u64,
    stores_messages: bool,
    pub storage: Storage,
}

impl Inbox {
    pub(super) fn new(config: &Config) -> Self {
        let Config { inbox, epoch, stores_messages, .. } = *config;
        Self { room: Room::new(inbox), epoch, stores_messages, ..Self::default() }
    }

    pub(super) fn next_id(&self) -> MessageId {
        MessageId { epoch: self.epoch, position: self.next_position }
    }

    /// Adds a message, whose id must be `next_id`. Returns whether it can be confirmed at once.
    pub(super) fn deliver(
        &mut self,
        now: Instant,
        message: Message,
        reservation: Reservation,
        sender: WaitingSender,
    ) -> bool {
        let durability = if reservation.is_expedited {
            self.schedule_check(now, message.id.position);
            Durability::Expedited
        } else if self.stores_messages {
            Durability::Due(self.storage.schedule_arrival(now, message.id.position))
        } else {
            Durability::InMemory
        };
        let is_confirmed = durability == Durability::InMemory;
        self.insert(message, reservation, (!is_confirmed).then_some(sender), durability);
        is_confirmed
    }

    /// Adds a message that an earlier run stored. Call it before any new message arrives.
    pub(super) fn restore(&mut self, message: Message) {
        if !self.entries.contains_key(&message.id.position) {
            let reservation = self.room.reserve_stored(&message);
            self.insert(message, reservation, None, Durability::Stored);
        }
    }

    /// The position of the channel's oldest unclaimed message, or of its oldest with this tag.
    pub(super) fn find(&self, channel: u32, tag: Option<u64>) -> Option<u64> {
        let (found_channel, found_tag, position) = match tag {
            Some(tag) => *self.by_tag.range((channel, tag, 0)..).next()?,
            None => self.by_channel.range((channel, 0)..).next().map(|it| (it.0, 0, it.1))?,
        };
        (found_channel == channel && found_tag == tag.unwrap_or(0)).then_some(position)
    }

    pub(super) fn claim(&mut self, position: u64) -> Option<Message> {
        let entry = self.entries.get_mut(&position)?;
        (entry.is_claimed, entry.was_claimed) = (true, true);
        let message = entry.message.clone();
        self.unlist(&message);
        Some(message)
    }

    pub(super) fn put_back(&mut self, message: &Message) {
        if let Some(entry) = self.entries.get_mut(&message.id.position) {
            entry.is_claimed = false;
            self.list(message);
        }
    }

    /// Also returns the sender, if it still needs a confirmation.
    pub(super) fn consume(
        &mut self,
        now: Instant,
        position: u64,
    ) -> Option<(Message, Option<WaitingSender>)> {
        self.storage.note_receiver(now);
        self.remove(position).map(|entry| (entry.message, entry.sender))
    }

    /// Removes up to `limit` messages, but none that is claimed or whose sender still waits.
    pub(super) fn purge(&mut self, channel: u32, limit: usize) -> Purged {
        let listed = self.by_channel.range((channel, 0)..=(channel, u64::MAX));
        let is_confirmed = |position: &u64| self.entries[position].sender.is_none();
        let positions: Vec<_> = listed.map(|it| it.1).filter(is_confirmed).take(limit).collect();
        let bytes = positions.iter().filter_map(|&position| self.discard(position)).sum();
        Purged { messages: positions.len(), bytes, may_return: false }
    }

    /// Returns whether the message is gone: dropped now, or evicted earlier. One that is being written
    /// is dropped later if the write fails.
    pub(super) fn cancel(&mut self, position: u64) -> bool {
        let Some(entry) = self.entries.get_mut(&position) else { return true };
        entry.is_cancelled = true;
        let is_unwritten = matches!(entry.durability, Durability::Due(_) | Durability::Expedited);
        is_unwritten && !entry.was_claimed && self.discard(position).is_some()
    }

    /// Called when the sender's session ends. The message stays in the inbox.
    pub(super) fn forget_sender(&mut self, position: u64) {
        self.entries.get_mut(&position).into_iter().for_each(|entry| entry.sender = None);
    }

    /// The number of unclaimed messages.
    pub(super) fn len(&self) -> usize {
        self.by_channel.len()
    }

    fn insert(
        &mut self,
        message: Message,
        reservation: Reservation,
        sender: Option<WaitingSender>,
        durability: Durability,
    ) {
        let position = message.id.position;
        self.next_position = self.next_position.max(position.saturating_add(1));
        self.list(&message);
        let (is_claimed, was_claimed, is_overdue, is_cancelled) = Default::default();
        let entry = Entry {
            message,
            reservation,
            sender,
            durability,
            is_claimed,
            was_claimed,
            is_overdue,
            is_cancelled,
        };
        self.entries.insert(position, entry);
    }

    /// Removes a message that was not consumed, and returns its length.
    fn discard(&mut self, position: u64) -> Option<u64> {
        let Message { channel, tag, data, .. } = self.remove(position)?.message;
        let length = data.len() as u64;
        if (channel, tag) != super::INQUIRY {
            self.discarded.messages += 1;
            self.discarded.bytes += length;
        }
        Some(length)
    }

    fn remove(&mut self, position: u64) -> Option<Entry> {
        let entry = self.entries.remove(&position)?;
        if !entry.is_claimed {
            self.unlist(&entry.message);
        }
        self.storage.forget(position, entry.durability);
        self.room.release(&entry.reservation);
        if self.entries.is_empty() && self.entries.capacity() > IDLE_CAPACITY {
            self.entries.shrink_to_fit();
        }
        Some(entry)
    }

    fn list(&mut self, Message { channel, tag, id, .. }: &Message) {
        self.by_channel.insert((*channel, id.position));
        self.by_tag.insert((*channel, *tag, id.position));
    }

    fn unlist(&mut self, Message { channel, tag, id, .. }: &Message) {
        self.by_channel.remove(&(*channel, id.position));
        self.by_tag.remove(&(*channel, *tag, id.position));
    }
}
