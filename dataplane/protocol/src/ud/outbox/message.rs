//! One outgoing message.

use std::time::Instant;

use bytes::Bytes;

use crate::{
    TraceContext,
    ud::{
        Delivery, Event, Failure, MESSAGE_OVERHEAD, SendFailure, SendId, StoreFault,
        frame::Envelope, send_buffer::SendBuffer, shared::Shared,
    },
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    /// The peer has not said that it has room.
    Announced,
    Admitted {
        written: u32,
    },
    /// The peer may have all of it. An eager message can still be asked for again.
    Written,
}

pub(in crate::ud) struct Outgoing {
    pub(super) id: SendId,
    /// Its number in the session that announced it.
    pub(super) number: u32,
    pub(super) envelope: Envelope,
    pub(super) trace: Option<TraceContext>,
    parts: Vec<Bytes>,
    /// The part that was written last, and its offset, so that a long list is walked only once.
    cursor: (usize, usize),
    pub(super) deadline: Instant,
    pub(super) stage: Stage,
    pub(super) announced: Option<Instant>,
    /// Why the peer could not store it.
    pub(super) store_fault: Option<StoreFault>,
    pub(super) cancelled: bool,
    /// Its result has been emitted, though the peer may not have answered yet.
    pub(super) reported: bool,
}

impl Outgoing {
    pub(in crate::ud) fn new(
        id: SendId,
        envelope: Envelope,
        trace: Option<TraceContext>,
        mut parts: Vec<Bytes>,
        deadline: Instant,
    ) -> Self {
        // Empty parts would use memory that the outbox does not count.
        parts.retain(|part| !part.is_empty());
        parts.shrink_to_fit();
        let (number, cursor, announced, store_fault, cancelled, reported) = Default::default();
        let stage = Stage::Announced;
        Self {
            id,
            number,
            envelope,
            trace,
            parts,
            cursor,
            deadline,
            stage,
            announced,
            store_fault,
            cancelled,
            reported,
        }
    }

    /// The bytes that it counts for in the outbox.
    pub(super) fn cost(&self) -> u64 {
        u64::from(self.envelope.length) + MESSAGE_OVERHEAD
    }

    pub(super) fn write(&mut self, offset: usize, length: usize, out: &mut SendBuffer) {
        let (first, mut start) = if offset < self.cursor.1 { (0, 0) } else { self.cursor };
        for (index, part) in self.parts.iter().enumerate().skip(first) {
            if start >= offset + length {
                break;
            }
            self.cursor = (index, start);
            let within = |place: usize| place.saturating_sub(start).min(part.len());
            out.push_data(part.slice(within(offset)..within(offset + length)));
            start += part.len();
        }
    }

    pub(super) fn failure(&self, cause: Failure) -> Result<Delivery, SendFailure> {
        Err(SendFailure { cause, may_arrive: self.stage == Stage::Written })
    }

    /// Emits its result and frees its data. Call it once.
    pub(super) fn report(&mut self, shared: &mut Shared, result: Result<Delivery, SendFailure>) {
        (self.reported, self.parts) = (true, Vec::new());
        shared.unsent_bytes -= self.cost();
        shared.unsent_messages -= 1;
        let counters = &mut shared.counters;
        *match result.as_ref().map_err(|failure| &failure.cause) {
            Ok(_) => &mut counters.messages_delivered,
            Err(Failure::TimedOut(_)) => &mut counters.messages_timed_out,
            Err(Failure::Cancelled) => &mut counters.messages_cancelled,
            Err(_) => &mut counters.messages_failed,
        } += u64::from(self.envelope.is_counted());
        if result.is_ok() && self.envelope.is_counted() {
            counters.bytes_delivered += u64::from(self.envelope.length);
        }
        shared.events.push_back(Event::Sent { id: self.id, result });
    }
}
