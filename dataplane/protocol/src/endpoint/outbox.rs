//! A transport's lane: cuts messages into frames, as far as the peer's credit goes.

use bytes::Bytes;

use super::{
    MAX_MESSAGE, MAX_RAW_VERBS_MESSAGE,
    credit::{MESSAGE_COST, WINDOW},
    frame::{Frame, Header},
    lane::{Declined, Operation, PendingQueue},
};
use crate::{Protocol, Transport};

/// Short enough that a credit frame does not wait long behind one.
const MAX_SEGMENT: usize = 256 * 1024;

pub(super) struct Outbox {
    pub(super) queue: PendingQueue,
    protocol: Protocol,
    max_message: usize,
    /// How much of the first operation has gone, once any frame of it has.
    progress: Option<usize>,
    sent: u64,
    limit: u64,
    stalled: bool,
    pub(super) stalls: u64,
}

impl Outbox {
    pub(super) fn new(protocol: Protocol, transport: Transport) -> Self {
        let max_message = match (protocol, transport) {
            (Protocol::Raw, Transport::Verbs) => MAX_RAW_VERBS_MESSAGE,
            _ => MAX_MESSAGE,
        };
        let queue = PendingQueue::default();
        Self {
            queue,
            protocol,
            max_message,
            progress: None,
            sent: 0,
            limit: WINDOW,
            stalled: false,
            stalls: 0,
        }
    }

    pub(super) fn post(&mut self, operation: Operation) -> Result<(), Declined> {
        if operation.payload.len() > self.max_message {
            return Err(Declined::TooLarge { operation, limit: self.max_message });
        }
        self.queue.push(operation)
    }

    /// Whether the first operation has begun, and so can no longer be withdrawn.
    pub(super) fn has_begun(&self) -> bool {
        self.progress.is_some()
    }

    pub(super) fn raise_limit(&mut self, limit: u64) {
        self.limit = self.limit.max(limit);
    }

    /// The next frame, with the operation that it finishes.
    pub(super) fn poll_frame(&mut self) -> Option<(Frame, Option<Operation>)> {
        let operation = self.queue.front()?;
        let offset = self.progress.unwrap_or(0);
        let wanted = (operation.payload.len() - offset).min(MAX_SEGMENT);
        let (frame, len) = match self.protocol {
            Protocol::Raw => (Frame::bare(segment(operation, offset, wanted)), wanted),
            Protocol::Weft => {
                let cost = if self.has_begun() { 0 } else { MESSAGE_COST };
                // A first frame may be empty: it tells the receiver how much room the message needs.
                let room = (self.limit - self.sent)
                    .checked_sub(cost)
                    .filter(|&room| room > 0 || !self.has_begun());
                self.stalls += u64::from(room.is_none() && !self.stalled);
                self.stalled = room.is_none();
                let len = (wanted as u64).min(room?) as usize;
                self.sent += cost + len as u64;
                let header = match self.has_begun() {
                    true => Header::More { segment: len as u32 },
                    false => {
                        let total = operation.payload.len() as u32;
                        Header::First { segment: len as u32, total, tag: operation.tag }
                    }
                };
                (Frame::new(header, segment(operation, offset, len)), len)
            }
        };
        self.progress = Some(offset + len).filter(|&done| done < operation.payload.len());
        Some((frame, if self.has_begun() { None } else { self.queue.pop() }))
    }
}

fn segment(operation: &Operation, offset: usize, len: usize) -> Bytes {
    operation.payload.slice(offset..offset + len)
}
