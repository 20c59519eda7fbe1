//! A session's incoming messages, from their REQUEST until their sender is told how they ended.
//!
//! ```text
//! REQUEST ─▶ waiting ─ room: REPLY ─▶ admitted ─ fragments ─▶ whole ─▶ in the inbox ─▶ DATA_OK
//!    └──── eager, and room at once ──────┘                  CANCEL, or too large ─▶ DROPPED
//! ```
//!
//! An eager message that finds no room has its data dropped, and continues as a rendezvous. So the
//! session's byte stream never blocks. Order is kept only within each channel, so a full channel
//! holds up no other.
//!
//! Credit given in advance would not do: for 10,000 peers it could not be bounded. Refusing the
//! packet instead would hold up the answers that travel in the same stream.

use std::{collections::VecDeque, mem, sync::Arc, time::Instant};

use super::{
    Event, Message, PeerId,
    frame::{Checked, Envelope, Frame},
    inbox::{Outcome, Reservation, WaitingSender},
    packet::{FIRST_NUMBER, serial_diff},
    send_buffer::SendBuffer,
    shared::Shared,
};
use crate::TraceContext;

/// How many messages may be between their REQUEST and their end, on all channels together.
///
/// Limit (Messaging): Messages in flight per peer.
/// Past it: Further messages wait. Above half of the limit, each channel sends one at a time.
pub(super) const MAX_OPEN: usize = 1024;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// It has no room yet. Only the first waiting message of a channel is queued in `Room`.
    Waiting,
    Admitted {
        eager: bool,
    },
    Whole,
}

pub(super) struct Incoming {
    number: u32,
    envelope: Envelope,
    trace: Option<TraceContext>,
    stage: Stage,
    reservation: Option<Reservation>,
    data: Vec<u8>,
}

impl Incoming {
    fn missing(&self) -> u32 {
        self.envelope.length - self.data.len() as u32
    }
}

pub(super) struct Intake {
    peer: PeerId,
    pub origin: Arc<str>,
    /// The messages that have not reached the inbox, by number.
    open: VecDeque<Incoming>,
    /// The numbers and positions of the messages that are in the inbox and not confirmed.
    unconfirmed: VecDeque<(u32, u64)>,
    next_number: u32,
    /// No message from this number on has reached the inbox.
    first_unseen: u32,
    pub next_sequence: u32,
    /// The message that the data after the last frame belongs to.
    filling: Option<u32>,
    /// How many of `open` are waiting, admitted and whole.
    counts: [u16; 3],
    /// The trace context of the next message to be announced.
    trace: Option<TraceContext>,
}

impl Stage {
    const WAITING: usize = 0;
    const ADMITTED: usize = 1;
    const WHOLE: usize = 2;

    fn index(self) -> usize {
        match self {
            Self::Waiting => Self::WAITING,
            Self::Admitted { .. } => Self::ADMITTED,
            Self::Whole => Self::WHOLE,
        }
    }
}

impl Intake {
    pub(super) fn new(peer: PeerId, origin: Arc<str>) -> Self {
        let (open, unconfirmed, next_sequence, filling, counts, trace) = Default::default();
        Self {
            peer,
            origin,
            open,
            unconfirmed,
            next_number: FIRST_NUMBER,
            first_unseen: FIRST_NUMBER,
            next_sequence,
            filling,
            counts,
            trace,
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.open.is_empty() && self.unconfirmed.is_empty()
    }

    /// Whether room is set aside for data that has yet to come.
    pub(super) fn expects_data(&self) -> bool {
        self.counts[Stage::ADMITTED] > 0
    }

    /// The fields of an END: the oldest open message, and the number from which no message has
    /// reached the inbox.
    pub(super) fn progress(&self) -> (u32, u32) {
        let unconfirmed = self.unconfirmed.iter().map(|&(number, _)| number);
        let first_open =
            self.open.front().map(|message| message.number).into_iter().chain(unconfirmed);
        let oldest = first_open.max_by_key(|&number| self.next_number.wrapping_sub(number));
        (oldest.unwrap_or(self.next_number), self.first_unseen)
    }

    pub(super) fn handle_trace(&mut self, number: u32, trace: TraceContext) -> Checked {
        if number != self.next_number {
            return Err("it sent a trace out of turn");
        }
        self.trace = Some(trace).filter(|_| trace.trace_id != [0; 16] && trace.span_id != [0; 8]);
        Ok(())
    }

    pub(super) fn handle_request(
        &mut self,
        shared: &mut Shared,
        (number, envelope, eager): (u32, Envelope, bool),
        out: &mut SendBuffer,
    ) -> Checked {
        let laps_oldest =
            self.open.front().is_some_and(|oldest| serial_diff(number, oldest.number) <= 0);
        let is_full = self.open.len() + self.unconfirmed.len() >= MAX_OPEN;
        if number != self.next_number || is_full || laps_oldest {
            return Err("it announced a message out of turn");
        }
        (self.next_number, self.filling) = (number.wrapping_add(1), None);
        let trace = self.trace.take();
        if !shared.inbox.room.could_hold(envelope.length) {
            out.push_frame(Frame::Dropped { number });
            return Ok(());
        }
        let is_first = self.first_waiting(envelope.channel).is_none();
        let (stage, reservation, data) = (Stage::Waiting, None, Vec::new());
        let message = Incoming { number, envelope, trace, stage, reservation, data };
        shared.incoming_queues.push_to(&mut self.open, message);
        self.counts[Stage::WAITING] += 1;
        match is_first.then(|| self.reserve(shared, envelope)).flatten() {
            Some(reservation) => {
                self.admit(shared, self.open.len() - 1, reservation, eager, out);
                self.filling = eager.then_some(number);
                self.handle_data(shared, &[]);
            }
            None => {
                shared.counters.pushbacks += 1;
                eager.then(|| out.push_frame(Frame::NoRoom { number }));
            }
        }
        Ok(())
    }

    pub(super) fn handle_fragment(&mut self, number: u32, length: u32) -> Checked {
        let is_expected = |message: &Incoming| {
            message.stage == (Stage::Admitted { eager: false }) && length <= message.missing()
        };
        let index = self.find(number).filter(|&index| is_expected(&self.open[index]));
        index.ok_or("it sent a fragment that was not asked for")?;
        self.filling = Some(number);
        Ok(())
    }

    pub(super) fn handle_data(&mut self, shared: &mut Shared, data: &[u8]) {
        let Some(index) = self.filling.and_then(|number| self.find(number)) else { return };
        let message = &mut self.open[index];
        message.data.extend_from_slice(data);
        if message.stage == (Stage::Admitted { eager: true }) && message.missing() == 0 {
            self.set_stage(shared, index, Stage::Whole);
        }
    }

    pub(super) fn handle_complete(&mut self, shared: &mut Shared, number: u32) -> Checked {
        let is_whole = |message: &Incoming| {
            message.stage == (Stage::Admitted { eager: false }) && message.missing() == 0
        };
        let index = self.find(number).filter(|&index| is_whole(&self.open[index]));
        let index = index.ok_or("it completed a message that is not whole")?;
        self.set_stage(shared, index, Stage::Whole);
        Ok(())
    }

    /// A message that a receiver has seen, or that is on the disk, cannot be cancelled.
    pub(super) fn handle_cancel(&mut self, shared: &mut Shared, number: u32, out: &mut SendBuffer) {
        let Some(index) = self.find(number) else {
            let found = self.unconfirmed.iter().find(|it| it.0 == number);
            if found.is_some_and(|&(_, position)| shared.inbox.cancel(position)) {
                self.handle_outcome(number, Outcome::Dropped, out);
            }
            return;
        };
        let channel = self.open[index].envelope.channel;
        let has_asked = self.first_waiting(channel) == Some(index);
        self.discard(shared, index);
        out.push_frame(Frame::Dropped { number });
        if has_asked {
            shared.inbox.room.withdraw(self.peer, channel);
            shared.events.push_back(Event::NoRoom { origin: self.origin.clone(), channel });
            self.admit_waiting(shared, channel, None, out);
        }
    }

    /// Admits a channel's waiting messages while there is room. `granted` is the first one's
    /// reservation.
    pub(super) fn admit_waiting(
        &mut self,
        shared: &mut Shared,
        channel: u32,
        mut granted: Option<Reservation>,
        out: &mut SendBuffer,
    ) {
        while let Some(index) = self.first_waiting(channel)
            && let Some(reservation) =
                granted.take().or_else(|| self.reserve(shared, self.open[index].envelope))
        {
            self.admit(shared, index, reservation, false, out);
        }
    }

    /// Moves to the inbox the whole messages that are first on their channels. Returns how many count.
    pub(super) fn deliver(
        &mut self,
        now: Instant,
        shared: &mut Shared,
        out: &mut SendBuffer,
    ) -> u64 {
        let (mut index, mut count) = (0, 0);
        while let Some(message) = self.open.get(index).filter(|_| self.counts[Stage::WHOLE] > 0) {
            let precedes = |other: &Incoming| other.envelope.channel == message.envelope.channel;
            if message.stage != Stage::Whole || self.open.range(..index).any(precedes) {
                index += 1;
            } else if let Some(message) = self.remove(shared, index) {
                count += u64::from(message.envelope.is_counted());
                self.deliver_one(now, shared, message, out);
            }
        }
        shared.incoming_queues.take_if_empty(&mut self.open);
        count
    }

    /// Tells the sender what has happened to a message in the inbox.
    pub(super) fn handle_outcome(&mut self, number: u32, outcome: Outcome, out: &mut SendBuffer) {
        let last_frame = match outcome {
            Outcome::NotStored(fault) => return out.push_frame(Frame::NotStored { number, fault }),
            Outcome::Confirmed => Frame::DataOk { number },
            Outcome::Dropped => Frame::Dropped { number },
            Outcome::Evicted { was_claimed, is_cancelled } => {
                out.push_frame(Frame::Evicted { number, was_claimed });
                // It stays open until its sender cancels it, or an END would count it as confirmed.
                if !is_cancelled {
                    return;
                }
                Frame::Dropped { number }
            }
        };
        if let Some(index) = self.unconfirmed.iter().position(|it| it.0 == number) {
            self.unconfirmed.remove(index);
            out.push_frame(last_frame);
        }
    }

    /// Gives back the room of the messages that have yet to reach the inbox.
    pub(super) fn abandon(&mut self, shared: &mut Shared) {
        while let Some(message) = self.open.front() {
            if message.stage == Stage::Waiting {
                shared.inbox.room.withdraw(self.peer, message.envelope.channel);
            }
            self.discard(shared, 0);
        }
        self.unconfirmed.drain(..).for_each(|(_, position)| shared.inbox.forget_sender(position));
    }

    pub(super) fn shrink(&mut self) {
        self.open.shrink_to_fit();
        self.unconfirmed.shrink_to_fit();
    }

    fn deliver_one(
        &mut self,
        now: Instant,
        shared: &mut Shared,
        message: Incoming,
        out: &mut SendBuffer,
    ) {
        let Incoming { number, envelope, trace, reservation: Some(reservation), data, .. } =
            message
        else {
            return;
        };
        let (Envelope { channel, tag, length }, id) = (envelope, shared.inbox.next_id());
        let (origin, sequence, data) = (self.origin.clone(), self.next_sequence, data.into());
        let message = Message { id, origin, channel, tag, sequence, trace, data };
        if self.next_number.wrapping_sub(number) <= self.next_number.wrapping_sub(self.first_unseen)
        {
            self.first_unseen = number.wrapping_add(1);
        }
        let sender = WaitingSender { peer: self.peer, number };
        match shared.inbox.deliver(now, message, reservation, sender) {
            true => out.push_frame(Frame::DataOk { number }),
            false => self.unconfirmed.push_back((number, id.position)),
        }
        if envelope.is_counted() {
            self.next_sequence = sequence.wrapping_add(1);
            shared.counters.messages_received += 1;
            shared.counters.bytes_received += u64::from(length);
        }
        shared.events.push_back(Event::Arrived { channel, tag });
    }

    fn reserve(&self, shared: &mut Shared, envelope: Envelope) -> Option<Reservation> {
        shared.inbox.room.reserve(self.peer, &self.origin, envelope)
    }

    fn admit(
        &mut self,
        shared: &mut Shared,
        index: usize,
        reservation: Reservation,
        eager: bool,
        out: &mut SendBuffer,
    ) {
        let message = &mut self.open[index];
        message.reservation = Some(reservation);
        message.data.reserve_exact(message.envelope.length as usize);
        if !eager {
            out.push_frame(Frame::Reply { number: message.number });
        }
        self.set_stage(shared, index, Stage::Admitted { eager });
    }

    fn discard(&mut self, shared: &mut Shared, index: usize) {
        if let Some(reservation) = self.remove(shared, index).and_then(|it| it.reservation) {
            shared.inbox.room.release(&reservation);
        }
    }

    fn remove(&mut self, shared: &mut Shared, index: usize) -> Option<Incoming> {
        let message = self.open.remove(index)?;
        self.recount(shared, |counts| counts[message.stage.index()] -= 1);
        Some(message)
    }

    fn set_stage(&mut self, shared: &mut Shared, index: usize, stage: Stage) {
        let old = mem::replace(&mut self.open[index].stage, stage);
        self.recount(shared, |counts| {
            counts[old.index()] -= 1;
            counts[stage.index()] += 1;
        });
    }

    fn recount(&mut self, shared: &mut Shared, change: impl FnOnce(&mut [u16; 3])) {
        shared.senders -= usize::from(self.expects_data());
        change(&mut self.counts);
        shared.senders += usize::from(self.expects_data());
    }

    fn first_waiting(&self, channel: u32) -> Option<usize> {
        let is_it = |it: &Incoming| it.stage == Stage::Waiting && it.envelope.channel == channel;
        (self.counts[Stage::WAITING] > 0).then(|| self.open.iter().position(is_it)).flatten()
    }

    fn find(&self, number: u32) -> Option<usize> {
        let first = self.open.front()?.number;
        let offset = |number: u32| number.wrapping_sub(first);
        self.open.binary_search_by_key(&offset(number), |message| offset(message.number)).ok()
    }
}
