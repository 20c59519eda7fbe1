//! Reassembles messages, and matches them with receives by tag, in order.

use std::collections::VecDeque;

use bytes::Bytes;

use super::{
    MAX_MESSAGE, OperationId,
    credit::{Demand, MESSAGE_COST, ReceiveBudget, ReceiveWindow},
    frame::Violation,
};

/// A received message.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Message {
    /// The tag that its sender gave it.
    pub tag: u64,
    /// Its bytes.
    pub payload: Bytes,
}

/// Which tags a receive takes. A number converts to the filter for exactly that tag.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TagFilter {
    /// The tag to compare with.
    pub tag: u64,
    /// The bits that must be equal.
    pub mask: u64,
}

impl TagFilter {
    /// Takes every message.
    pub const ANY: Self = Self { tag: 0, mask: 0 };

    fn matches(self, tag: u64) -> bool {
        (tag ^ self.tag) & self.mask == 0
    }
}

impl From<u64> for TagFilter {
    fn from(tag: u64) -> Self {
        Self { tag, mask: u64::MAX }
    }
}

/// A message keeps its place until it is consumed, so that a cancelled receive changes nothing.
struct Held {
    message: Message,
    claimed_by: Option<OperationId>,
}

struct Arriving {
    tag: u64,
    total: usize,
    bytes: Vec<u8>,
}

impl Arriving {
    fn missing(&self) -> u64 {
        (self.total - self.bytes.len()) as u64
    }
}

/// A receive has claimed a message.
pub(super) type Match = (OperationId, Message);

pub(super) struct Inbox {
    pub(super) window: ReceiveWindow,
    arriving: Option<Arriving>,
    held: VecDeque<Held>,
    receives: VecDeque<(OperationId, TagFilter)>,
}

impl Inbox {
    pub(super) fn new(budget: ReceiveBudget) -> Self {
        let window = ReceiveWindow::new(budget);
        Self { window, arriving: None, held: VecDeque::new(), receives: VecDeque::new() }
    }

    pub(super) fn unread(&self) -> usize {
        self.held.len()
    }

    /// Whether budget is set aside for the rest of a message, which the peer is free to send.
    pub(super) fn awaits_borrowed_bytes(&self) -> bool {
        self.arriving.is_some() && self.window.holds_unused_loan()
    }

    pub(super) fn waiting_receives(&self) -> usize {
        self.receives.len()
    }

    pub(super) fn begin_message(&mut self, tag: u64, total: u32) -> Result<(), Violation> {
        if self.arriving.is_some() {
            return Err(Violation::BadSegment);
        }
        if total as usize > MAX_MESSAGE {
            return Err(Violation::TooLarge(total));
        }
        self.window.check(MESSAGE_COST)?;
        self.window.on_received(MESSAGE_COST);
        self.arriving = Some(Arriving { tag, total: total as usize, bytes: Vec::new() });
        Ok(())
    }

    pub(super) fn begin_segment(&mut self, len: u32) -> Result<(), Violation> {
        let arriving =
            self.arriving.as_mut().filter(|arriving| u64::from(len) <= arriving.missing());
        let arriving = arriving.ok_or(Violation::BadSegment)?;
        self.window.check(len.into())?;
        // Memory follows the credit that was given, not the length that the peer claims.
        arriving.bytes.reserve_exact(arriving.missing().min(self.window.room()) as usize);
        Ok(())
    }

    /// Adds bytes of a segment that [`Self::begin_segment`] allowed.
    pub(super) fn extend(&mut self, bytes: &[u8]) {
        if let Some(arriving) = &mut self.arriving {
            arriving.bytes.extend_from_slice(bytes);
            self.window.on_received(bytes.len() as u64);
        }
    }

    pub(super) fn take_complete(&mut self) -> Option<Message> {
        let arriving = self.arriving.take_if(|arriving| arriving.missing() == 0)?;
        Some(Message { tag: arriving.tag, payload: arriving.bytes.into() })
    }

    /// Makes a message of bytes that came without a header.
    pub(super) fn take_raw(&mut self, bytes: &[u8]) -> Message {
        self.window.on_received(MESSAGE_COST + bytes.len() as u64);
        Message { tag: 0, payload: Bytes::copy_from_slice(bytes) }
    }

    pub(super) fn hold(&mut self, message: Message) -> Option<Match> {
        self.held.push_back(Held { message, claimed_by: None });
        self.offer(self.held.len() - 1)
    }

    /// Claims the oldest free message that passes the filter.
    pub(super) fn claim(&mut self, id: OperationId, filter: TagFilter) -> Option<Message> {
        let held = self
            .held
            .iter_mut()
            .find(|held| held.claimed_by.is_none() && filter.matches(held.message.tag))?;
        held.claimed_by = Some(id);
        Some(held.message.clone())
    }

    pub(super) fn wait(&mut self, id: OperationId, filter: TagFilter) {
        self.receives.push_back((id, filter));
    }

    pub(super) fn consume(&mut self, id: OperationId) {
        if let Some(held) = self.claimed_by(id).and_then(|index| self.held.remove(index)) {
            self.window.on_consumed(MESSAGE_COST + held.message.payload.len() as u64);
        }
    }

    /// Withdraws a receive. The message that it had claimed goes to the next that wants it.
    pub(super) fn cancel(&mut self, id: OperationId) -> Option<Match> {
        self.receives.retain(|(waiting, _)| *waiting != id);
        self.offer(self.claimed_by(id)?)
    }

    pub(super) fn replenish(&mut self, echo: bool) {
        let (missing, demand) = match &self.arriving {
            None => (0, Demand::Nobody),
            Some(arriving)
                if self.receives.iter().any(|(_, filter)| filter.matches(arriving.tag)) =>
            {
                (arriving.missing(), Demand::Receive)
            }
            Some(arriving) if echo && self.held.is_empty() => (arriving.missing(), Demand::Echo),
            Some(arriving) => (arriving.missing(), Demand::Nobody),
        };
        self.window.replenish(missing, demand);
    }

    /// Nothing more will arrive: drops a half-received message, and returns the receives that wait.
    pub(super) fn close(&mut self) -> impl Iterator<Item = OperationId> {
        self.window.close(
            self.arriving.take().map_or(0, |arriving| MESSAGE_COST + arriving.bytes.len() as u64),
        );
        self.receives.drain(..).map(|(id, _)| id)
    }

    fn claimed_by(&self, id: OperationId) -> Option<usize> {
        self.held.iter().position(|held| held.claimed_by == Some(id))
    }

    /// Gives a message to the oldest receive that wants it, or leaves it free.
    fn offer(&mut self, index: usize) -> Option<Match> {
        let held = self.held.get_mut(index)?;
        let receive = self.receives.iter().position(|(_, filter)| filter.matches(held.message.tag));
        held.claimed_by =
            receive.and_then(|position| self.receives.remove(position)).map(|(id, _)| id);
        Some((held.claimed_by?, held.message.clone()))
    }
}
