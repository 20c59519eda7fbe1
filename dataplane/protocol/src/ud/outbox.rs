//! A peer's outgoing messages, from the call to their one outcome. It outlives sessions.

use std::{collections::VecDeque, mem, time::Instant};

use bytes::Bytes;

use super::{
    Delivery, Event, Failure, MESSAGE_OVERHEAD, SendFailure, SendId, Stall,
    backlog::Backlog,
    frame::{Envelope, Frame, REQUEST_LEN, Violation},
    intake::MAX_OPEN,
    node::Node,
    packet::{FIRST_NUMBER, lead},
    rail::RailId,
};
use crate::TraceContext;

/// An answer to the peer waits behind at most this much unsent data.
const FRAGMENT_LEN: u32 = 32 << 10;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// The peer has not said that it has room.
    Announced,
    Admitted {
        written: u32,
    },
    /// The peer may have all of it. An eager message can still be asked for again.
    Written,
}

pub(super) struct Outgoing {
    id: SendId,
    envelope: Envelope,
    trace: Option<TraceContext>,
    parts: Vec<Bytes>,
    /// The part that was written last, and its offset, so that a long list is walked only once.
    cursor: (usize, usize),
    deadline: Instant,
    stage: Stage,
    announced: Option<Instant>,
    cancelled: bool,
    /// Its caller has been told that it timed out.
    reported: bool,
}

impl Outgoing {
    pub(super) fn new(
        id: SendId,
        envelope: Envelope,
        trace: Option<TraceContext>,
        mut parts: Vec<Bytes>,
        deadline: Instant,
    ) -> Self {
        // Empty parts count for nothing in the outbox.
        parts.retain(|part| !part.is_empty());
        parts.shrink_to_fit();
        let (stage, (announced, cancelled, reported)) = (Stage::Announced, Default::default());
        Self {
            id,
            envelope,
            trace,
            parts,
            cursor: (0, 0),
            deadline,
            stage,
            announced,
            cancelled,
            reported,
        }
    }

    fn write(&mut self, offset: usize, length: usize, out: &mut Backlog) {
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

    fn report(&mut self, node: &mut Node, result: Result<Delivery, SendFailure>) {
        if mem::replace(&mut self.reported, true) {
            return;
        }
        self.parts = Vec::new();
        node.unsent_bytes -= u64::from(self.envelope.length) + MESSAGE_OVERHEAD;
        node.unsent_messages -= 1;
        let counters = &mut node.counters;
        *match result.as_ref().map_err(|failure| &failure.cause) {
            Ok(_) => &mut counters.messages_delivered,
            Err(Failure::TimedOut(_)) => &mut counters.messages_timed_out,
            Err(Failure::Cancelled) => &mut counters.messages_cancelled,
            Err(_) => &mut counters.messages_failed,
        } += 1;
        counters.bytes_delivered += if result.is_ok() { self.envelope.length.into() } else { 0 };
        node.events.push_back(Event::Sent { id: self.id, result });
    }

    fn fail(&mut self, node: &mut Node, cause: Failure) {
        let may_arrive = self.stage == Stage::Written;
        self.report(node, Err(SendFailure { cause, may_arrive }));
    }
}

/// What is known, when a session ends, of the messages that had been written whole.
#[derive(Clone, Copy)]
pub(super) enum Aftermath {
    /// Nothing, and the peer is given up: every message fails.
    GivenUp,
    /// The peer has taken nothing from this session since then. Later messages go again.
    DeafSince(Instant),
    /// The peer has said where it stopped. Messages from that number on go again.
    StoppedAt(u32, RailId),
}

pub(super) struct Outbox {
    queued: VecDeque<Outgoing>,
    /// Those that this session has announced.
    open: VecDeque<Outgoing>,
    first: u32,
    /// How many are admitted and not yet written.
    admitted: usize,
    /// No deadline is earlier. It may belong to a message that has ended.
    earliest: Option<Instant>,
    pub delivered: u64,
}

impl Default for Outbox {
    fn default() -> Self {
        let (queued, open, admitted, earliest, delivered) = Default::default();
        Self { queued, open, first: FIRST_NUMBER, admitted, earliest, delivered }
    }
}

impl Outbox {
    pub(super) fn len(&self) -> usize {
        self.queued.len() + self.open.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub(super) fn push(&mut self, node: &mut Node, message: Outgoing) {
        self.earliest =
            Some(self.earliest.map_or(message.deadline, |time| time.min(message.deadline)));
        node.spare_outgoing.push_to(&mut self.queued, message);
    }

    pub(super) fn can_write(&self) -> bool {
        self.admitted > 0 || (!self.queued.is_empty() && self.open.len() < MAX_OPEN)
    }

    /// Writes one REQUEST, or one fragment. `capacity` is a packet's.
    pub(super) fn write(
        &mut self,
        now: Instant,
        node: &mut Node,
        capacity: usize,
        takes_traces: bool,
        out: &mut Backlog,
    ) {
        if self.open.len() < MAX_OPEN
            && let Some(mut message) = self.queued.pop_front()
        {
            let (number, envelope) = (self.number_of(self.open.len()), message.envelope);
            let eager = REQUEST_LEN + envelope.length as usize <= capacity;
            if let Some(trace) = message.trace.filter(|_| takes_traces) {
                out.push_frame(Frame::Trace { number, trace });
            }
            out.push_frame(Frame::Request { number, envelope, eager });
            if eager {
                message.write(0, envelope.length as usize, out);
                message.stage = Stage::Written;
            }
            message.announced = Some(now);
            node.spare_outgoing.take_if_empty(&mut self.queued);
            return node.spare_outgoing.push_to(&mut self.open, message);
        }
        for (index, message) in self.open.iter_mut().enumerate() {
            let Stage::Admitted { written } = message.stage else { continue };
            let number = self.first.wrapping_add(index as u32);
            let length = FRAGMENT_LEN.min(message.envelope.length - written);
            out.push_frame(Frame::Fragment { number, length });
            message.write(written as usize, length as usize, out);
            message.stage = Stage::Admitted { written: written + length };
            if written + length == message.envelope.length {
                out.push_frame(Frame::Complete { number });
                (message.stage, self.admitted) = (Stage::Written, self.admitted - 1);
            }
            return;
        }
    }

    pub(super) fn handle_reply(&mut self, number: u32) -> Result<(), Violation> {
        match self.open.get_mut(number.wrapping_sub(self.first) as usize) {
            None | Some(Outgoing { stage: Stage::Admitted { .. }, .. }) => {
                return Err("it admitted a message that was not waiting");
            }
            Some(message) if message.cancelled => {}
            Some(message) => {
                (message.stage, self.admitted) =
                    (Stage::Admitted { written: 0 }, self.admitted + 1);
            }
        }
        Ok(())
    }

    pub(super) fn handle_data_ok(
        &mut self,
        node: &mut Node,
        number: u32,
        rail: RailId,
    ) -> Result<(), Violation> {
        while lead(number, self.first) >= 0 {
            let message = self.open.pop_front_if(|message| message.stage == Stage::Written);
            let message = message.ok_or("it confirmed a message that was not sent")?;
            self.report_delivered(node, message, rail);
            self.first = self.first.wrapping_add(1);
        }
        node.spare_outgoing.take_if_empty(&mut self.open);
        Ok(())
    }

    pub(super) fn handle_dropped(&mut self, node: &mut Node, number: u32) -> Result<(), Violation> {
        let is_due = |message: &mut Outgoing| {
            number == self.first && !matches!(message.stage, Stage::Admitted { .. })
        };
        let mut message =
            self.open.pop_front_if(is_due).ok_or("it dropped a message out of turn")?;
        let cause = if message.cancelled { Failure::Cancelled } else { Failure::TooLargeForPeer };
        message.report(node, Err(SendFailure { cause, may_arrive: false }));
        self.first = self.first.wrapping_add(1);
        Ok(())
    }

    /// A message that the peer may have whole ends only when the peer says which way.
    pub(super) fn cancel(&mut self, node: &mut Node, id: SendId, out: Option<&mut Backlog>) {
        let find = |messages: &VecDeque<Outgoing>| {
            messages.binary_search_by_key(&id, |message| message.id)
        };
        if let Some(mut message) =
            find(&self.queued).ok().and_then(|index| self.queued.remove(index))
        {
            message.fail(node, Failure::Cancelled);
        } else if let (Ok(index), Some(out)) = (find(&self.open), out) {
            self.withdraw(index, out);
            if self.open[index].stage != Stage::Written {
                self.open[index].fail(node, Failure::Cancelled);
            }
        }
    }

    pub(super) fn poll_timeout(&self) -> Option<Instant> {
        self.earliest.filter(|_| !self.is_empty())
    }

    /// `out` is the session's backlog, if there is a session. `answering` says that the peer has
    /// acknowledged all that it was sent, or did so lately.
    pub(super) fn handle_timeout(
        &mut self,
        now: Instant,
        node: &mut Node,
        mut out: Option<&mut Backlog>,
        answering: bool,
    ) {
        if self.earliest.take_if(|earliest| *earliest <= now).is_none() {
            return;
        }
        let stall = match &out {
            None => Stall::NoContact,
            Some(_) if !answering => Stall::NoAnswer,
            Some(_) if self.admitted > 0 => Stall::InTransit,
            Some(_) => Stall::InboxFull,
        };
        for index in 0..self.open.len() {
            if let Some(out) = out.as_deref_mut().filter(|_| self.open[index].deadline <= now) {
                self.withdraw(index, out);
                self.open[index].fail(node, Failure::TimedOut(stall));
            }
        }
        self.queued.retain_mut(|message| {
            if message.deadline <= now {
                message.fail(node, Failure::TimedOut(stall));
            }
            !message.reported
        });
        let waiting = self.open.iter().chain(&self.queued).filter(|message| !message.reported);
        self.earliest = waiting.map(|message| message.deadline).min();
    }

    pub(super) fn handle_session_end(
        &mut self,
        node: &mut Node,
        cause: &Failure,
        aftermath: Aftermath,
    ) {
        let mut again = VecDeque::new();
        for (index, mut message) in mem::take(&mut self.open).into_iter().enumerate() {
            let is_written = message.stage == Stage::Written;
            let goes_again = match aftermath {
                Aftermath::GivenUp => false,
                Aftermath::DeafSince(time) => !is_written || message.announced >= Some(time),
                Aftermath::StoppedAt(number, _) => {
                    !is_written || lead(self.number_of(index), number) >= 0
                }
            };
            match aftermath {
                _ if message.cancelled => message.fail(node, Failure::Cancelled),
                _ if goes_again => again.push_back(Outgoing { stage: Stage::Announced, ..message }),
                Aftermath::StoppedAt(_, rail) => self.report_delivered(node, message, rail),
                _ => message.fail(node, cause.clone()),
            }
        }
        again.append(&mut self.queued);
        (self.queued, self.first, self.admitted) = (again, FIRST_NUMBER, 0);
        if matches!(aftermath, Aftermath::GivenUp) {
            mem::take(&mut self.queued)
                .iter_mut()
                .for_each(|message| message.fail(node, cause.clone()));
        }
    }

    pub(super) fn shrink(&mut self) {
        self.queued.shrink_to_fit();
        self.open.shrink_to_fit();
    }

    fn withdraw(&mut self, index: usize, out: &mut Backlog) {
        let (number, message) = (self.number_of(index), &mut self.open[index]);
        if let Stage::Admitted { .. } = message.stage {
            (message.stage, self.admitted) = (Stage::Announced, self.admitted - 1);
        }
        if !mem::replace(&mut message.cancelled, true) {
            out.push_frame(Frame::Cancel { number });
        }
    }

    fn report_delivered(&mut self, node: &mut Node, mut message: Outgoing, rail: RailId) {
        self.delivered += 1;
        let route = node.route(rail);
        message.report(node, Ok(Delivery { route }));
    }

    fn number_of(&self, index: usize) -> u32 {
        self.first.wrapping_add(index as u32)
    }
}
