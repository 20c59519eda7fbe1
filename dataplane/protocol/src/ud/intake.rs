//! A session's incoming messages, from their REQUEST to the inbox.
//!
//! ```text
//! REQUEST ─▶ waiting ── room: REPLY ──▶ admitted ── fragments, COMPLETE ──▶ whole ─▶ DATA_OK
//!    └───── eager, and room at once ───────┘          CANCEL, too large ──▶ dropped ─▶ DROPPED
//! ```
//!
//! An eager message that finds no room loses its data, and goes on as a rendezvous. So the session's
//! bytes are always taken, and a full inbox holds up nothing that travels the other way.

use std::{collections::VecDeque, sync::Arc};

use super::{
    Event, Message, PeerId,
    backlog::Backlog,
    frame::{Envelope, Frame, Violation},
    node::Node,
    packet::FIRST_NUMBER,
};
use crate::TraceContext;

/// How many messages may be between REQUEST and DATA_OK.
pub(super) const MAX_OPEN: usize = 128;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Waiting,
    Admitted { eager: bool },
    Whole,
    Dropped,
}

pub(super) struct Incoming {
    envelope: Envelope,
    trace: Option<TraceContext>,
    stage: Stage,
    data: Vec<u8>,
}

impl Incoming {
    fn missing(&self) -> u32 {
        self.envelope.length - self.data.len() as u32
    }
}

pub(super) struct Intake {
    peer: PeerId,
    open: VecDeque<Incoming>,
    /// The number of the first open message.
    first: u32,
    /// How many of them have had their turn at the inbox.
    judged: usize,
    /// The message that the data after the last frame belongs to.
    filling: Option<u32>,
    /// The inbox has said no, and will call.
    in_line: bool,
    /// How many are admitted and not whole.
    arriving: usize,
    /// That of the message which is announced next.
    trace: Option<TraceContext>,
}

impl Intake {
    pub(super) fn new(peer: PeerId) -> Self {
        let (open, judged, filling, in_line, arriving, trace) = Default::default();
        Self { peer, open, first: FIRST_NUMBER, judged, filling, in_line, arriving, trace }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    /// Whether room is set aside for data that has yet to come.
    pub(super) fn expects_data(&self) -> bool {
        self.arriving > 0
    }

    pub(super) fn first_undelivered(&self) -> u32 {
        self.first
    }

    pub(super) fn handle_trace(
        &mut self,
        number: u32,
        trace: TraceContext,
    ) -> Result<(), Violation> {
        if number != self.number_of(self.open.len()) {
            return Err("it sent a trace out of turn");
        }
        self.trace = Some(trace).filter(|_| trace.trace_id != [0; 16] && trace.span_id != [0; 8]);
        Ok(())
    }

    pub(super) fn handle_request(
        &mut self,
        node: &mut Node,
        (number, envelope, eager): (u32, Envelope, bool),
        out: &mut Backlog,
    ) -> Result<(), Violation> {
        if number != self.number_of(self.open.len()) || self.open.len() == MAX_OPEN {
            return Err("it announced a message out of turn");
        }
        let stage =
            if node.inbox.could_hold(envelope.length) { Stage::Waiting } else { Stage::Dropped };
        node.spare_incoming.push_to(
            &mut self.open,
            Incoming { envelope, trace: self.trace.take(), stage, data: Vec::new() },
        );
        self.admit(node, eager.then_some(number), out);
        let last = self.open.len() - 1;
        self.filling = (self.open[last].stage == Stage::Admitted { eager: true }).then_some(number);
        node.counters.pushbacks += u64::from(self.open[last].stage == Stage::Waiting);
        self.handle_data(node, &[]);
        Ok(())
    }

    pub(super) fn handle_fragment(&mut self, number: u32, length: u32) -> Result<(), Violation> {
        match self.get(number) {
            Some(message)
                if message.stage == (Stage::Admitted { eager: false })
                    && length <= message.missing() =>
            {
                self.filling = Some(number);
                Ok(())
            }
            _ => Err("it sent a fragment that was not asked for"),
        }
    }

    pub(super) fn handle_data(&mut self, node: &mut Node, data: &[u8]) {
        let Some(number) = self.filling else { return };
        let Some(message) = self.get(number) else { return };
        message.data.extend_from_slice(data);
        if message.stage == (Stage::Admitted { eager: true }) && message.missing() == 0 {
            self.set_stage(node, number, Stage::Whole);
        }
    }

    pub(super) fn handle_complete(
        &mut self,
        node: &mut Node,
        number: u32,
    ) -> Result<(), Violation> {
        match self.get(number) {
            Some(message)
                if message.stage == (Stage::Admitted { eager: false })
                    && message.missing() == 0 =>
            {
                self.set_stage(node, number, Stage::Whole);
                Ok(())
            }
            _ => Err("it completed a message that is not whole"),
        }
    }

    /// A message that is in the inbox already stays there.
    pub(super) fn handle_cancel(&mut self, node: &mut Node, number: u32, out: &mut Backlog) {
        if self.in_line && number == self.number_of(self.judged) {
            node.inbox.withdraw(self.peer);
            self.in_line = false;
        }
        self.set_stage(node, number, Stage::Dropped);
        self.admit(node, None, out);
    }

    pub(super) fn handle_turn(&mut self, node: &mut Node, out: &mut Backlog) {
        self.in_line = false;
        self.admit(node, None, out);
    }

    /// Moves the messages that are next in order to the inbox, and answers. Returns how many.
    pub(super) fn deliver(&mut self, node: &mut Node, origin: &Arc<str>, out: &mut Backlog) -> u64 {
        let (mut count, mut last_delivered) = (0, None);
        let has_ended =
            |message: &mut Incoming| matches!(message.stage, Stage::Whole | Stage::Dropped);
        while let Some(Incoming { envelope, trace, stage, data }) =
            self.open.pop_front_if(has_ended)
        {
            let number = self.first;
            (self.first, self.judged) = (number.wrapping_add(1), self.judged.saturating_sub(1));
            if stage == Stage::Dropped {
                last_delivered
                    .take()
                    .into_iter()
                    .for_each(|number| out.push_frame(Frame::DataOk { number }));
                out.push_frame(Frame::Dropped { number });
                continue;
            }
            let Envelope { channel, tag, length } = envelope;
            let (origin, sequence) = (origin.clone(), number.wrapping_sub(FIRST_NUMBER));
            let message = Message { origin, channel, tag, sequence, trace, data: data.into() };
            node.inbox.deliver(self.peer, message);
            node.counters.messages_received += 1;
            node.counters.bytes_received += u64::from(length);
            node.events.push_back(Event::Arrived { channel, tag });
            (count, last_delivered) = (count + 1, Some(number));
        }
        last_delivered.into_iter().for_each(|number| out.push_frame(Frame::DataOk { number }));
        node.spare_incoming.take_if_empty(&mut self.open);
        count
    }

    /// Gives back all of its room.
    pub(super) fn abandon(&mut self, node: &mut Node) {
        if self.in_line {
            node.inbox.withdraw(self.peer);
        }
        (0..self.open.len())
            .for_each(|index| self.set_stage(node, self.number_of(index), Stage::Dropped));
    }

    pub(super) fn shrink(&mut self) {
        self.open.shrink_to_fit();
    }

    /// Gets room for messages in their order. `eager` is one whose data is about to follow.
    fn admit(&mut self, node: &mut Node, eager: Option<u32>, out: &mut Backlog) {
        while let Some(message) = self.open.get_mut(self.judged).filter(|_| !self.in_line) {
            if message.stage == Stage::Waiting {
                self.in_line = !node.inbox.reserve(self.peer, message.envelope.length);
                if self.in_line {
                    return;
                }
                message.data.reserve_exact(message.envelope.length as usize);
                let number = self.number_of(self.judged);
                self.set_stage(node, number, Stage::Admitted { eager: eager == Some(number) });
                if eager != Some(number) {
                    out.push_frame(Frame::Reply { number });
                }
            }
            self.judged += 1;
        }
    }

    fn set_stage(&mut self, node: &mut Node, number: u32, stage: Stage) {
        let peer = self.peer;
        let Some(message) = self.get(number) else { return };
        let old = std::mem::replace(&mut message.stage, stage);
        if stage == Stage::Dropped && matches!(old, Stage::Admitted { .. } | Stage::Whole) {
            message.data = Vec::new();
            node.inbox.release(peer, message.envelope.length);
        }
        let is_arriving = |stage| usize::from(matches!(stage, Stage::Admitted { .. }));
        node.senders -= usize::from(self.expects_data());
        self.arriving = self.arriving + is_arriving(stage) - is_arriving(old);
        node.senders += usize::from(self.expects_data());
    }

    fn get(&mut self, number: u32) -> Option<&mut Incoming> {
        self.open.get_mut(number.wrapping_sub(self.first) as usize)
    }

    fn number_of(&self, index: usize) -> u32 {
        self.first.wrapping_add(index as u32)
    }
}
