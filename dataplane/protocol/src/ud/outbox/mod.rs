//! A peer's outgoing messages, from the call to their result. The outbox outlives sessions.

mod channels;
mod message;

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    mem,
    time::{Duration, Instant},
};

pub(super) use self::message::Outgoing;
use self::{channels::Channels, message::Stage};
use super::{
    CallError, Delivery, Failure, SendFailure, SendId, Stall, StoreFault,
    frame::{Checked, Frame, REQUEST_LEN},
    intake::MAX_OPEN,
    packet::{FIRST_NUMBER, serial_diff},
    rail::RailId,
    send_buffer::SendBuffer,
    shared::Shared,
};

/// An answer to the peer waits behind at most this much unsent data.
const FRAGMENT_LEN: u32 = 32 << 10;
/// Limit (Messaging): Time that a peer may have the most messages in flight with none ending, while
/// another channel has one to send.
/// Past it: The oldest message that waits for room or for the disk fails, and the other channel
/// takes its place.
const FULL_WINDOW_TIMEOUT: Duration = Duration::from_secs(1);

/// How a session ended, which decides what happens to the messages that were fully written.
#[derive(Clone, Copy)]
pub(super) enum SessionEnd {
    /// The peer is given up, and every message fails.
    GivenUp,
    /// The peer has accepted nothing from this session since that time. Messages announced later
    /// are sent again.
    NoInputSince(Instant),
    /// The peer sent END. Messages before `first_open` are confirmed, those from `first_unseen` on
    /// are sent again, and those between may or may not have arrived.
    StoppedAt { first_open: u32, first_unseen: u32, rail: RailId },
}

/// How far the peer has acknowledged the session's bytes.
#[derive(Clone, Copy)]
pub(super) enum Acknowledged {
    All,
    Lately,
    NotLately,
}

pub(super) struct Outbox {
    channels: Channels,
    /// The messages that this session has announced, by number.
    open: VecDeque<Outgoing>,
    next_number: u32,
    /// How many are admitted and not yet written.
    admitted: usize,
    /// No deadline is earlier than this. It may be that of a message that has ended.
    earliest: Option<Instant>,
    pub delivered: u64,
}

impl Default for Outbox {
    fn default() -> Self {
        let (channels, open, admitted, earliest, delivered) = Default::default();
        let next_number = FIRST_NUMBER;
        Self { channels, open, next_number, admitted, earliest, delivered }
    }
}

fn never_arrives(cause: Failure) -> Result<Delivery, SendFailure> {
    Err(SendFailure { cause, may_arrive: false })
}

impl Outbox {
    pub(super) fn len(&self) -> usize {
        self.channels.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub(super) fn push(
        &mut self,
        now: Instant,
        shared: &mut Shared,
        message: Outgoing,
        has_session: bool,
    ) -> Result<(), CallError> {
        let deadline = message.deadline;
        self.channels.push(shared, message, has_session && self.is_empty())?;
        self.wake_by(deadline);
        self.watch_window(now);
        Ok(())
    }

    pub(super) fn can_write(&self) -> bool {
        self.admitted > 0 || self.can_announce()
    }

    /// Writes one REQUEST, or one fragment. `capacity` is the number of bytes that fit in a packet.
    pub(super) fn write(
        &mut self,
        now: Instant,
        shared: &mut Shared,
        capacity: usize,
        out: &mut SendBuffer,
    ) {
        if self.can_announce()
            && let Some(mut message) = self.channels.ready.pop_front()
        {
            let (number, envelope) = (self.next_number, message.envelope);
            let eager = REQUEST_LEN + envelope.length as usize <= capacity;
            if let Some(trace) = message.trace {
                out.push_frame(Frame::Trace { number, trace });
            }
            out.push_frame(Frame::Request { number, envelope, eager });
            if eager {
                message.write(0, envelope.length as usize, out);
                message.stage = Stage::Written;
            }
            (message.number, message.announced) = (number, Some(now));
            self.next_number = number.wrapping_add(1);
            shared.outgoing_queues.take_if_empty(&mut self.channels.ready);
            shared.outgoing_queues.push_to(&mut self.open, message);
            return self.watch_window(now);
        }
        for message in &mut self.open {
            let Stage::Admitted { written } = message.stage else { continue };
            let number = message.number;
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

    pub(super) fn handle_no_room(&mut self, number: u32) -> Checked {
        let index = self.find(number, |stage| stage == Stage::Written);
        self.open[index.ok_or("it had no room for a message that was not sent")?].stage =
            Stage::Announced;
        Ok(())
    }

    pub(super) fn handle_not_stored(&mut self, number: u32, fault: StoreFault) -> Checked {
        let index = self.find(number, |stage| stage == Stage::Written);
        self.open[index.ok_or("it could not store a message that was not sent")?].store_fault =
            Some(fault);
        Ok(())
    }

    pub(super) fn handle_reply(&mut self, number: u32) -> Checked {
        let index = self.find(number, |stage| stage == Stage::Announced);
        let message = &mut self.open[index.ok_or("it admitted a message that was not waiting")?];
        if !message.cancelled {
            (message.stage, self.admitted) = (Stage::Admitted { written: 0 }, self.admitted + 1);
        }
        Ok(())
    }

    pub(super) fn handle_data_ok(
        &mut self,
        shared: &mut Shared,
        number: u32,
        rail: RailId,
    ) -> Checked {
        let message = self.take(shared, number, |stage| stage == Stage::Written);
        let message = message.ok_or("it confirmed a message that was not sent")?;
        self.retire_delivered(shared, message, rail);
        Ok(())
    }

    pub(super) fn handle_dropped(&mut self, shared: &mut Shared, number: u32) -> Checked {
        let message = self.take(shared, number, |stage| !matches!(stage, Stage::Admitted { .. }));
        let message = message.ok_or("it dropped a message out of turn")?;
        let cause = if message.cancelled { Failure::Cancelled } else { Failure::TooLargeForPeer };
        self.channels.retire(shared, message, never_arrives(cause));
        Ok(())
    }

    pub(super) fn handle_evicted(
        &mut self,
        shared: &mut Shared,
        number: u32,
        may_arrive: bool,
        out: &mut SendBuffer,
    ) -> Checked {
        let index = self.find(number, |stage| stage == Stage::Written);
        let index = index.ok_or("it evicted a message that was not sent")?;
        let message = &mut self.open[index];
        let cause = if message.cancelled { Failure::Cancelled } else { Failure::ReceiverLeft };
        self.channels.report(shared, message, Err(SendFailure { cause, may_arrive }));
        self.withdraw(index, out);
        Ok(())
    }

    /// A message that was fully written ends only when the peer confirms it or drops it.
    pub(super) fn cancel(&mut self, shared: &mut Shared, id: SendId, out: Option<&mut SendBuffer>) {
        if !self.channels.end(shared, id, never_arrives(Failure::Cancelled))
            && let (Some(index), Some(out)) = (self.open.iter().position(|it| it.id == id), out)
        {
            self.withdraw(index, out);
            let message = &mut self.open[index];
            if message.stage != Stage::Written {
                self.channels.report(shared, message, never_arrives(Failure::Cancelled));
            }
        }
    }

    pub(super) fn poll_timeout(&self) -> Option<Instant> {
        self.earliest.filter(|_| !self.is_empty())
    }

    /// Fails the messages whose deadlines have passed. `session` is `None` without a session.
    pub(super) fn handle_timeout(
        &mut self,
        now: Instant,
        shared: &mut Shared,
        mut session: Option<(&mut SendBuffer, Acknowledged)>,
    ) {
        if self.earliest.take_if(|earliest| *earliest <= now).is_none() {
            return;
        }
        let timed_out = self.timeout_causes(session.as_ref().map(|it| it.1));
        for index in 0..self.open.len() {
            if let Some((out, _)) = session.as_mut().filter(|_| self.open[index].deadline <= now) {
                let cause = timed_out(&self.open[index]);
                self.fail(shared, index, cause, out);
            }
        }
        let late = self.channels.unannounced().filter(|message| message.deadline <= now);
        for (id, cause) in late.map(|it| (it.id, timed_out(it))).collect::<Vec<_>>() {
            self.channels.end(shared, id, never_arrives(cause));
        }
        if let Some((out, Acknowledged::All | Acknowledged::Lately)) = session {
            self.unblock_window(now, shared, out);
        }
        let waiting = self.open.iter().chain(self.channels.unannounced()).filter(|it| !it.reported);
        self.earliest = waiting.map(|message| message.deadline).min();
        self.watch_window(now);
    }

    pub(super) fn handle_session_end(
        &mut self,
        shared: &mut Shared,
        cause: &Failure,
        ending: SessionEnd,
    ) {
        let mut again = VecDeque::new();
        for mut message in mem::take(&mut self.open) {
            let is_written = message.stage == Stage::Written;
            let goes_again = match ending {
                SessionEnd::GivenUp => false,
                SessionEnd::NoInputSince(time) => !is_written || message.announced >= Some(time),
                SessionEnd::StoppedAt { first_unseen, .. } => {
                    !is_written || serial_diff(message.number, first_unseen) >= 0
                }
            };
            let cause = match ending {
                _ if message.cancelled => Failure::Cancelled,
                _ if goes_again => {
                    (message.stage, message.announced) = (Stage::Announced, None);
                    message.store_fault = None;
                    again.push_back(message);
                    continue;
                }
                SessionEnd::StoppedAt { first_open, rail, .. }
                    if serial_diff(message.number, first_open) < 0 =>
                {
                    self.retire_delivered(shared, message, rail);
                    continue;
                }
                _ => cause.clone(),
            };
            let result = message.failure(cause);
            self.channels.retire(shared, message, result);
        }
        again.append(&mut self.channels.ready);
        self.channels.ready = again;
        (self.next_number, self.admitted) = (FIRST_NUMBER, 0);
        while matches!(ending, SessionEnd::GivenUp)
            && let Some(message) = self.channels.ready.pop_front()
        {
            self.channels.retire(shared, message, never_arrives(cause.clone()));
        }
    }

    pub(super) fn shrink(&mut self) {
        self.channels.shrink();
        self.open.shrink_to_fit();
    }

    /// Returns a function that says what a message was waiting for when it timed out.
    fn timeout_causes(
        &self,
        acknowledged: Option<Acknowledged>,
    ) -> impl Fn(&Outgoing) -> Failure + use<> {
        let channels_with = |stage| -> BTreeSet<u32> {
            self.open.iter().filter(|it| it.stage == stage).map(|it| it.envelope.channel).collect()
        };
        let (written, waiting) = (channels_with(Stage::Written), channels_with(Stage::Announced));
        let faults = self.open.iter().filter_map(|it| Some((it.envelope.channel, it.store_fault?)));
        let faults: BTreeMap<_, _> = faults.collect();
        let (is_writing, is_window_full) = (self.admitted > 0, self.open.len() >= MAX_OPEN);
        move |message| {
            let channel = &message.envelope.channel;
            // An unannounced message waits for the same thing as the earlier ones on its channel.
            let awaits_confirmation = written.contains(channel)
                && (message.stage == Stage::Written || !waiting.contains(channel));
            Failure::TimedOut(match (acknowledged, faults.get(channel)) {
                (None, _) => Stall::NoContact,
                (Some(Acknowledged::NotLately), _) => Stall::NoAnswer,
                (_, Some(&fault)) => Stall::CannotStore(fault),
                _ if matches!(message.stage, Stage::Admitted { .. }) => Stall::InTransit,
                (Some(Acknowledged::All), _) if awaits_confirmation => Stall::NotStored,
                _ if is_window_full && !written.contains(channel) && !waiting.contains(channel) => {
                    Stall::WindowFull
                }
                _ if awaits_confirmation || (is_writing && !waiting.contains(channel)) => {
                    Stall::InTransit
                }
                _ => Stall::InboxFull,
            })
        }
    }

    /// Numbers wrap, so none is given out that is too far ahead of the oldest open one.
    fn can_announce(&self) -> bool {
        let is_near = |oldest: &Outgoing| serial_diff(self.next_number, oldest.number) > 0;
        !self.channels.ready.is_empty()
            && self.open.len() < MAX_OPEN
            && self.open.front().is_none_or(is_near)
    }

    fn wake_by(&mut self, time: Instant) {
        self.earliest = Some(self.earliest.map_or(time, |earliest| earliest.min(time)));
    }

    fn is_window_blocked(&self) -> bool {
        self.open.len() >= MAX_OPEN && !self.channels.ready.is_empty()
    }

    fn watch_window(&mut self, now: Instant) {
        if self.is_window_blocked() {
            self.wake_by(now + FULL_WINDOW_TIMEOUT);
        }
    }

    /// Fails the oldest stuck messages, one for each message that cannot be announced. The peer learns
    /// of a channel only from an announcement, so a receiver that waits there would otherwise starve.
    fn unblock_window(&mut self, now: Instant, shared: &mut Shared, out: &mut SendBuffer) {
        let last_announced = self.open.back().and_then(|message| message.announced);
        let has_stalled = last_announced.is_some_and(|time| time + FULL_WINDOW_TIMEOUT <= now);
        if !self.is_window_blocked() || !has_stalled || self.admitted > 0 {
            return;
        }
        let is_stuck = |it: &Outgoing| {
            !it.cancelled && (it.stage == Stage::Announced || it.store_fault.is_some())
        };
        let stuck = (0..self.open.len()).filter(|&index| is_stuck(&self.open[index]));
        for index in stuck.take(self.channels.ready.len()).collect::<Vec<_>>() {
            self.fail(shared, index, Failure::TooManyWaiting, out);
        }
    }

    /// Reports an announced message as failed. It keeps its place until the peer answers the CANCEL.
    fn fail(&mut self, shared: &mut Shared, index: usize, cause: Failure, out: &mut SendBuffer) {
        self.withdraw(index, out);
        let result = self.open[index].failure(cause);
        self.channels.report(shared, &mut self.open[index], result);
    }

    fn withdraw(&mut self, index: usize, out: &mut SendBuffer) {
        let message = &mut self.open[index];
        if let Stage::Admitted { .. } = message.stage {
            (message.stage, self.admitted) = (Stage::Announced, self.admitted - 1);
        }
        if !mem::replace(&mut message.cancelled, true) {
            out.push_frame(Frame::Cancel { number: message.number });
        }
    }

    fn retire_delivered(&mut self, shared: &mut Shared, message: Outgoing, rail: RailId) {
        self.delivered += u64::from(message.envelope.is_counted());
        let route = shared.route(rail);
        self.channels.retire(shared, message, Ok(Delivery { route }));
    }

    fn take(
        &mut self,
        shared: &mut Shared,
        number: u32,
        is_expected: impl Fn(Stage) -> bool,
    ) -> Option<Outgoing> {
        let message = self.open.remove(self.find(number, is_expected)?);
        shared.outgoing_queues.take_if_empty(&mut self.open);
        message
    }

    fn find(&self, number: u32, is_expected: impl Fn(Stage) -> bool) -> Option<usize> {
        let first = self.open.front()?.number;
        let offset = |number: u32| number.wrapping_sub(first);
        let found = self.open.binary_search_by_key(&offset(number), |it| offset(it.number));
        found.ok().filter(|&index| is_expected(self.open[index].stage))
    }
}
