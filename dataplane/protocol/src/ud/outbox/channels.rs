//! A peer's messages before they are announced. Each channel has a window and a share of the outbox
//! of its own, so that one which the peer does not read holds up no other.
//!
//! A channel's share is what leaves a quarter of the room that it finds in the outbox.

use std::collections::{BTreeMap, VecDeque};

use super::Outgoing;
use crate::ud::{
    CallError, Delivery, MAX_MESSAGE, MESSAGE_OVERHEAD, SendFailure, SendId, intake::MAX_OPEN,
    shared::Shared,
};

/// Limit (Messaging): Messages in flight, per peer and channel.
/// Past it: Further messages wait.
const CHANNEL_WINDOW: usize = 128;
/// So that one stuck channel cannot take the whole outbox with small messages.
///
/// Limit (Messaging): Messages in the outbox, per peer and channel.
/// Past it: `QUEUE_FULL`
const MAX_UNSENT_FOR_A_CHANNEL: usize = 4096;

#[derive(Default)]
struct Channel {
    /// The number of its messages that are ready or announced.
    in_window: usize,
    /// The messages that wait for a place in the window. Empty whenever the window is.
    behind: VecDeque<Outgoing>,
    /// The cost of its messages that have not been reported.
    bytes: u64,
}

#[derive(Default)]
pub(super) struct Channels {
    channels: BTreeMap<u32, Channel>,
    /// The messages that are next to be announced.
    pub ready: VecDeque<Outgoing>,
    in_window: usize,
    /// Every message that has not been retired, announced ones included.
    len: usize,
}

impl Channel {
    /// Half of the session's window is kept for channels that have nothing in it.
    fn has_place(&self, in_all_windows: usize) -> bool {
        self.in_window == 0 || (self.in_window < CHANNEL_WINDOW && in_all_windows < MAX_OPEN / 2)
    }
}

impl Channels {
    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// `is_peer_clear` means that the peer is connected and has nothing queued. Its message may
    /// then exceed the outbox's size, so that stuck peers cannot shut it out.
    pub(super) fn push(
        &mut self,
        shared: &mut Shared,
        message: Outgoing,
        is_peer_clear: bool,
    ) -> Result<(), CallError> {
        let (number, cost) = (message.envelope.channel, message.cost());
        let capacity = shared.config.outbox;
        let extra =
            if is_peer_clear { capacity.min(MAX_MESSAGE as u64 + MESSAGE_OVERHEAD) } else { 0 };
        let left = capacity.saturating_add(extra).checked_sub(shared.unsent_bytes + cost);
        // A channel may use three quarters of the room that others leave. Its first message is
        // exempt.
        let is_within_share = |channel: &Channel, left: u64| {
            channel.in_window + channel.behind.len() < MAX_UNSENT_FOR_A_CHANNEL
                && (channel.bytes == 0 || channel.bytes + cost <= left.saturating_mul(3))
        };
        let channel = self.channels.get(&number);
        let fits = left.is_some_and(|left| channel.is_none_or(|it| is_within_share(it, left)));
        if !fits && shared.unsent_messages > 0 {
            return Err(CallError::QueueFull);
        }
        let channel = self.channels.entry(number).or_default();
        channel.bytes += cost;
        (shared.unsent_bytes, shared.unsent_messages) =
            (shared.unsent_bytes + cost, shared.unsent_messages + 1);
        self.len += 1;
        if channel.behind.is_empty() && channel.has_place(self.in_window) {
            (channel.in_window, self.in_window) = (channel.in_window + 1, self.in_window + 1);
            shared.outgoing_queues.push_to(&mut self.ready, message);
        } else {
            channel.behind.push_back(message);
        }
        Ok(())
    }

    /// Emits a message's result, unless that has been done.
    pub(super) fn report(
        &mut self,
        shared: &mut Shared,
        message: &mut Outgoing,
        result: Result<Delivery, SendFailure>,
    ) {
        if let Some(channel) = self.channels.get_mut(&message.envelope.channel)
            && !message.reported
        {
            channel.bytes -= message.cost();
            message.report(shared, result);
        }
    }

    /// Reports a message that had a place in the window, and gives that place to the next.
    pub(super) fn retire(
        &mut self,
        shared: &mut Shared,
        mut message: Outgoing,
        result: Result<Delivery, SendFailure>,
    ) {
        self.report(shared, &mut message, result);
        let Some(channel) = self.channels.get_mut(&message.envelope.channel) else { return };
        (channel.in_window, self.in_window) = (channel.in_window - 1, self.in_window - 1);
        self.len -= 1;
        while channel.has_place(self.in_window)
            && let Some(next) = channel.behind.pop_front()
        {
            (channel.in_window, self.in_window) = (channel.in_window + 1, self.in_window + 1);
            shared.outgoing_queues.push_to(&mut self.ready, next);
        }
        if channel.in_window == 0 {
            self.channels.remove(&message.envelope.channel);
        }
    }

    /// Ends one message that has not been announced. Returns false if there is no such message.
    pub(super) fn end(
        &mut self,
        shared: &mut Shared,
        id: SendId,
        result: Result<Delivery, SendFailure>,
    ) -> bool {
        let Some(channel) = self.channels.get_mut(&id.channel) else { return false };
        let behind = channel.behind.binary_search_by_key(&id, |message| message.id).ok();
        if let Some(mut message) = behind.and_then(|index| channel.behind.remove(index)) {
            self.len -= 1;
            self.report(shared, &mut message, result);
            return true;
        }
        let ready = self.ready.iter().position(|message| message.id == id);
        let message = ready.and_then(|index| self.ready.remove(index));
        message.map(|message| self.retire(shared, message, result)).is_some()
    }

    /// The messages that have not been announced.
    pub(super) fn unannounced(&self) -> impl Iterator<Item = &Outgoing> {
        self.ready.iter().chain(self.channels.values().flat_map(|channel| &channel.behind))
    }

    pub(super) fn shrink(&mut self) {
        self.ready.shrink_to_fit();
        if self.channels.is_empty() {
            self.channels = BTreeMap::new();
        }
    }
}
