//! Reassembles messages, and matches them with receives by tag, in order.
//!
//! Each message has its own allocation. If messages shared a buffer, one unread message could hold
//! all of it, and no budget would count that.

use std::collections::VecDeque;

use bytes::Bytes;

use super::{
    MAX_ACTIVE_MESSAGE, MAX_MESSAGE, OperationId,
    credit::{Demand, MESSAGE_COST, ReceiveBudget, ReceiveWindow},
    frame::Violation,
};

/// Twice as many messages as fit in a connection's own window. A larger queue is freed once it is
/// empty, because the budget no longer accounts for it.
const MAX_IDLE_CAPACITY: usize = 4096;

/// A received message.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Message {
    /// The tag that its sender gave it, or an active message's handler.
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

/// A message's destination: a tag, or an active-message handler.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Label {
    Tag(u64),
    Handler(u16),
}

impl Label {
    pub(super) fn message(self, payload: Bytes) -> Message {
        match self {
            Self::Tag(tag) => Message { tag, payload },
            Self::Handler(handler) => Message { tag: handler.into(), payload },
        }
    }

    fn is(self, wanted: Wanted) -> bool {
        match (self, wanted) {
            (Self::Tag(tag), Wanted::Tags(filter)) => filter.matches(tag),
            (Self::Handler(handler), Wanted::Handler(id)) => handler == id,
            (_, wanted) => matches!(wanted, Wanted::Any),
        }
    }
}

#[derive(Clone, Copy)]
pub(super) enum Wanted {
    Tags(TagFilter),
    Handler(u16),
    Any,
}

/// A received message. It stays in the queue until it is consumed, so a cancelled receive changes
/// nothing.
struct Held {
    label: Label,
    payload: Bytes,
    claimed_by: Option<OperationId>,
}

struct Arriving {
    label: Label,
    total: usize,
    bytes: Vec<u8>,
    /// Whether this side's device is reading it by RDMA.
    is_fetching: bool,
}

impl Arriving {
    fn missing(&self) -> u64 {
        (self.total - self.bytes.len()) as u64
    }
}

/// A receive, and the message that it has claimed.
pub(super) type Match = (OperationId, Message);

pub(super) struct Inbox {
    pub(super) window: ReceiveWindow,
    arriving: Option<Arriving>,
    held: VecDeque<Held>,
    receives: VecDeque<(OperationId, TagFilter)>,
    /// The handlers that have a new message to claim since this was last emptied.
    pub(super) ready_handlers: Vec<u16>,
}

impl Inbox {
    pub(super) fn new(budget: ReceiveBudget) -> Self {
        let (arriving, held, receives, ready_handlers) = Default::default();
        Self { window: ReceiveWindow::new(budget), arriving, held, receives, ready_handlers }
    }

    pub(super) fn unread(&self) -> usize {
        self.held.len()
    }

    /// Drops the messages that no receive has claimed, and counts them.
    pub(super) fn discard(&mut self) -> u64 {
        let before = self.held.len();
        self.held.retain(|held| {
            if held.claimed_by.is_none() {
                self.window.on_consumed(MESSAGE_COST + held.payload.len() as u64);
            }
            held.claimed_by.is_some()
        });
        (before - self.held.len()) as u64
    }

    /// Whether budget is reserved for the rest of the current message, and the peer has the credit
    /// to send it.
    pub(super) fn has_borrowed_for_arriving(&self) -> bool {
        self.arriving.as_ref().is_some_and(|arriving| self.window.has_reserved(arriving.missing()))
    }

    pub(super) fn is_fetching(&self) -> bool {
        self.arriving.as_ref().is_some_and(|arriving| arriving.is_fetching)
    }

    pub(super) fn waiting_receives(&self) -> usize {
        self.receives.len()
    }

    pub(super) fn begin_message(&mut self, label: Label, total: u32) -> Result<(), Violation> {
        if self.arriving.is_some() {
            return Err(Violation::BadSegment);
        }
        let limit = if matches!(label, Label::Tag(_)) { MAX_MESSAGE } else { MAX_ACTIVE_MESSAGE };
        if total as usize > limit {
            return Err(Violation::TooLarge(total));
        }
        self.window.check(MESSAGE_COST)?;
        self.window.on_received(MESSAGE_COST);
        self.arriving =
            Some(Arriving { label, total: total as usize, bytes: Vec::new(), is_fetching: false });
        Ok(())
    }

    pub(super) fn begin_segment(&mut self, len: u32) -> Result<(), Violation> {
        let arriving = self
            .arriving
            .as_mut()
            .filter(|arriving| !arriving.is_fetching && u64::from(len) <= arriving.missing());
        let arriving = arriving.ok_or(Violation::BadSegment)?;
        self.window.check(len.into())?;
        // Allocate by the credit that was granted, not by the length that the peer claims.
        if len > 0 {
            arriving.bytes.reserve_exact(arriving.missing().min(self.window.room()) as usize);
        }
        Ok(())
    }

    /// Adds bytes of a segment that [`Self::begin_segment`] allowed.
    pub(super) fn extend(&mut self, bytes: &[u8]) {
        if let Some(arriving) = &mut self.arriving {
            arriving.bytes.extend_from_slice(bytes);
            self.window.on_received(bytes.len() as u64);
        }
    }

    /// Like [`Self::extend`], but `fill` appends at most `limit` bytes in place. Returns their
    /// number.
    pub(super) fn fill(&mut self, limit: usize, fill: impl FnOnce(&mut Vec<u8>)) -> usize {
        let Some(Arriving { bytes, .. }) = &mut self.arriving else { return 0 };
        let before = bytes.len();
        fill(bytes);
        bytes.truncate(before + limit);
        let len = bytes.len().saturating_sub(before);
        self.window.on_received(len as u64);
        len
    }

    pub(super) fn take_complete(&mut self) -> Option<(Label, Bytes)> {
        let arriving = self.arriving.take_if(|arriving| arriving.missing() == 0)?;
        Some((arriving.label, arriving.bytes.into()))
    }

    /// Drops the current message, which its sender has cancelled. Its full cost counts as received
    /// and consumed.
    pub(super) fn drop_arriving(&mut self) -> Result<(), Violation> {
        let arriving = self.arriving.take_if(|arriving| !arriving.is_fetching);
        let arriving = arriving.ok_or(Violation::Unexpected("a cancellation"))?;
        self.window.on_received(arriving.missing());
        self.window.on_consumed(MESSAGE_COST + arriving.total as u64);
        Ok(())
    }

    /// Checks that the current message may be read by RDMA, and returns its length.
    pub(super) fn begin_fetch(&mut self) -> Result<usize, Violation> {
        let arriving = self
            .arriving
            .as_mut()
            .filter(|arriving| arriving.bytes.is_empty() && !arriving.is_fetching);
        let arriving = arriving.ok_or(Violation::Unexpected("a rendezvous"))?;
        self.window.check(arriving.missing())?;
        arriving.is_fetching = true;
        Ok(arriving.total)
    }

    pub(super) fn end_fetch(&mut self, fetched: Option<Bytes>) -> Option<(Label, Bytes)> {
        self.arriving.as_mut()?.is_fetching = false;
        let (payload, arriving) = (fetched?, self.arriving.take()?);
        self.window.on_received(payload.len() as u64);
        Some((arriving.label, payload))
    }

    /// Makes a message of bytes that came without a header.
    pub(super) fn take_raw(&mut self, bytes: &[u8]) -> Bytes {
        self.window.on_received(MESSAGE_COST + bytes.len() as u64);
        Bytes::copy_from_slice(bytes)
    }

    pub(super) fn hold(&mut self, label: Label, payload: Bytes) -> Option<Match> {
        self.held.push_back(Held { label, payload, claimed_by: None });
        self.offer(self.held.len() - 1)
    }

    /// Claims the oldest unclaimed message that matches `wanted`.
    pub(super) fn claim(&mut self, id: OperationId, wanted: Wanted) -> Option<(Label, Bytes)> {
        let held =
            self.held.iter_mut().find(|held| held.claimed_by.is_none() && held.label.is(wanted))?;
        held.claimed_by = Some(id);
        Some((held.label, held.payload.clone()))
    }

    pub(super) fn wait(&mut self, id: OperationId, filter: TagFilter) {
        self.receives.push_back((id, filter));
    }

    pub(super) fn consume(&mut self, id: OperationId) {
        if let Some(held) = self.claimed_by(id).and_then(|index| self.held.remove(index)) {
            self.window.on_consumed(MESSAGE_COST + held.payload.len() as u64);
        }
        if self.held.capacity() > MAX_IDLE_CAPACITY && self.held.is_empty() {
            self.held = VecDeque::new();
        }
    }

    pub(super) fn shrink(&mut self) {
        if self.held.is_empty() {
            self.held = VecDeque::new();
        }
        self.receives.shrink_to_fit();
        self.ready_handlers.shrink_to_fit();
    }

    #[cfg(test)]
    pub(super) fn capacity(&self) -> usize {
        self.held.capacity() + self.receives.capacity() + self.ready_handlers.capacity()
    }

    /// Cancels a receive. A message that it had claimed goes to the next matching receive.
    pub(super) fn cancel(&mut self, id: OperationId) -> Option<Match> {
        self.receives.retain(|(waiting, _)| *waiting != id);
        self.offer(self.claimed_by(id)?)
    }

    pub(super) fn replenish(&mut self, echo: bool) {
        let is_awaited =
            |label: Label| self.receives.iter().any(|(_, filter)| label.is(Wanted::Tags(*filter)));
        let demand = match &self.arriving {
            Some(arriving) if is_awaited(arriving.label) => Demand::Receive,
            Some(_) if echo && self.held.is_empty() => Demand::Echo,
            _ => Demand::Nobody,
        };
        self.window.replenish(self.arriving.as_ref().map_or(0, Arriving::missing), demand);
    }

    /// Called when nothing more will arrive. Drops a partial message, and returns the waiting
    /// receives.
    pub(super) fn close(&mut self) -> impl Iterator<Item = OperationId> {
        self.window.close(
            self.arriving.take().map_or(0, |arriving| MESSAGE_COST + arriving.bytes.len() as u64),
        );
        self.receives.drain(..).map(|(id, _)| id)
    }

    fn claimed_by(&self, id: OperationId) -> Option<usize> {
        self.held.iter().position(|held| held.claimed_by == Some(id))
    }

    /// Gives a message to the oldest matching receive, or leaves it unclaimed.
    fn offer(&mut self, index: usize) -> Option<Match> {
        let held = self.held.get_mut(index)?;
        if let Label::Handler(handler) = held.label
            && self.ready_handlers.last() != Some(&handler)
        {
            self.ready_handlers.push(handler);
        }
        let receive =
            self.receives.iter().position(|(_, filter)| held.label.is(Wanted::Tags(*filter)));
        held.claimed_by =
            receive.and_then(|position| self.receives.remove(position)).map(|(id, _)| id);
        Some((held.claimed_by?, held.label.message(held.payload.clone())))
    }
}
