//! The calls for receivers, and for the task that stores messages.

use std::time::Instant;

use super::{Engine, find};
use crate::ud::{
    ChannelStatus, Message, Purged, StoreFault, Write,
    inbox::{Outcome, Storage, WaitingSender},
};

impl Engine {
    /// Consumes the channel's oldest unclaimed message, or its oldest with this tag.
    pub fn receive(
        &mut self,
        now: impl FnOnce() -> Instant,
        channel: u32,
        tag: Option<u64>,
    ) -> Option<Message> {
        let position = self.shared.inbox.find(channel, tag)?;
        self.consume(now(), position)
    }

    /// Hides the message that `receive` would take from other receivers. It keeps its room until
    /// `consume`, or is offered again after `put_back`.
    pub fn claim(&mut self, channel: u32, tag: Option<u64>) -> Option<Message> {
        self.shared.inbox.claim(self.shared.inbox.find(channel, tag)?)
    }

    /// Returns a claimed message to its place in the order. No event follows.
    pub fn put_back(&mut self, message: &Message) {
        self.shared.inbox.put_back(message);
    }

    /// Removes the message at a position, and confirms it if it was not confirmed yet.
    pub fn consume(&mut self, now: Instant, position: u64) -> Option<Message> {
        let (message, sender) = self.shared.inbox.consume(now, position)?;
        self.answer(now, sender.map(|sender| (sender, Outcome::Confirmed)));
        Some(message)
    }

    /// Records whether a receiver waits for this channel and tag. A matching message is admitted
    /// even when the inbox is full. Returns whether a sender was granted room, and so must be told.
    pub fn set_awaited(
        &mut self,
        now: impl FnOnce() -> Instant,
        filter: (u32, Option<u64>),
        is_awaited: bool,
    ) -> bool {
        self.shared.inbox.room.set_awaited(filter, is_awaited);
        self.shared.inbox.room.may_grant() && self.grant_room(now())
    }

    /// Removes up to `limit` of a channel's messages, but none that is claimed or unconfirmed.
    pub fn purge(&mut self, now: Instant, channel: u32, limit: usize) -> Purged {
        let purged = self.shared.inbox.purge(channel, limit);
        self.grant_room(now);
        purged
    }

    /// Lists the channels after `after` that hold messages or have senders waiting.
    pub fn channels(&self, after: Option<u32>) -> impl Iterator<Item = ChannelStatus> {
        self.shared.inbox.room.channels(after)
    }

    /// Puts a message that an earlier run stored in the inbox. Call it before any stream is accepted.
    pub fn restore(&mut self, message: Message) {
        self.shared.inbox.restore(message);
    }

    /// The next change to the stored messages. No other is given until `finish_write`.
    pub fn poll_write(&mut self, now: Instant) -> Option<Write> {
        self.shared.inbox.poll_write(now)
    }

    /// Confirms the messages that are now on the disk. A write that has failed is given again later.
    pub fn finish_write(&mut self, now: Instant, result: Result<(), StoreFault>) {
        let outcomes = self.shared.inbox.finish_write(now, result);
        self.answer(now, outcomes);
    }

    pub fn storage(&self) -> &Storage {
        &self.shared.inbox.storage
    }

    /// Admits no more messages, and stores those that it has without waiting for receivers.
    pub fn close_inbox(&mut self, now: Instant) {
        self.shared.inbox.close(now);
    }

    /// Admits the waiting messages that now fit, and returns whether there were any.
    pub(super) fn grant_room(&mut self, now: Instant) -> bool {
        let mut any = false;
        while let Some((id, channel, reservation)) = self.shared.inbox.room.poll_grant() {
            if let Some(session) = self.peers[id.slot as usize].session.as_mut() {
                let out = &mut session.sender.send_buffer;
                session.intake.admit_waiting(&mut self.shared, channel, Some(reservation), out);
            }
            self.arm(now, id);
            any = true;
        }
        any
    }

    /// Tells senders what has happened to their messages, and grants any room that this has freed.
    pub(super) fn answer(
        &mut self,
        now: Instant,
        outcomes: impl IntoIterator<Item = (WaitingSender, Outcome)>,
    ) {
        for (WaitingSender { peer, number }, outcome) in outcomes {
            if let Some(session) = find(&mut self.peers, peer).and_then(|it| it.session.as_mut()) {
                session.intake.handle_outcome(number, outcome, &mut session.sender.send_buffer);
                self.arm(now, peer);
            }
        }
        self.grant_room(now);
    }
}
