//! What a session does with a packet.

use std::time::Instant;

use super::Session;
use crate::ud::{
    PeerChange,
    frame::{Checked, Frame, Item},
    outbox::Outbox,
    packet::{Ack, Gaps},
    rail::{RailId, RailPair},
    receiver::MAX_SPAN,
    shared::Shared,
};

/// A correct peer never leaves this many bytes unacknowledged while it asks for more answers.
const MAX_UNACKNOWLEDGED: u64 = MAX_SPAN + (256 << 10);

impl Session {
    /// Records a verified packet, and returns the rails to reply on.
    pub(in crate::ud) fn handle_header(
        &mut self,
        now: Instant,
        shared: &Shared,
        local: RailId,
        remote: RailId,
    ) -> RailPair {
        (self.timers.last_heard, self.is_mutual) = (now, true);
        // The authentication tag does not cover the rail on which a packet arrived.
        let can_reach = |address| {
            shared.rail(local).is_some_and(|own| own.address.affinity(&address).is_some())
        };
        match local {
            RailId::STREAM => RailPair::STREAM,
            _ if self.routes.address(remote).is_some_and(can_reach) => RailPair { local, remote },
            _ => self.route,
        }
    }

    pub(in crate::ud) fn handle_ack(&mut self, now: Instant, ack: Ack, gaps: Gaps<'_>) {
        if self.sender.handle_ack(now, ack, gaps) {
            self.routes.handle_progress();
            self.timers.handle_progress();
        }
    }

    pub(in crate::ud) fn handle_data(
        &mut self,
        now: Instant,
        (shared, outbox): (&mut Shared, &mut Outbox),
        route: RailPair,
        position: (u32, u64),
        bytes: &[u8],
    ) -> Checked {
        self.reply_route = route;
        self.note_activity(now);
        let fresh = self.receiver.handle_data(now, position, bytes, &mut shared.early_budget);
        if !fresh.is_empty() && !self.intake.expects_data() {
            self.timers.stall = None;
        }
        self.handle_bytes(shared, outbox, fresh)?;
        while let Some((bytes, seen)) = self.receiver.poll_early(&mut shared.early_budget) {
            self.handle_bytes(shared, outbox, &bytes[seen..])?;
        }
        self.messages_received += self.intake.deliver(now, shared, &mut self.sender.send_buffer);
        match self.sender.unacknowledged() {
            ..=MAX_UNACKNOWLEDGED => Ok(()),
            _ => Err("it asks for answers, and acknowledges none"),
        }
    }

    pub(in crate::ud) fn handle_probe_answer(
        &mut self,
        now: Instant,
        shared: &mut Shared,
        route: RailPair,
        (token, size): (u32, u16),
    ) {
        if let Some(path) = self.routes.handle_pong(shared, route, token, size) {
            shared.report(&self.intake.origin, PeerChange::BlackHole(path));
        }
        self.follow_route(now, shared);
    }

    fn handle_bytes(
        &mut self,
        shared: &mut Shared,
        outbox: &mut Outbox,
        mut bytes: &[u8],
    ) -> Checked {
        while let Some(item) = self.parser.next(&mut bytes)? {
            match item {
                Item::Frame(frame) => self.handle_frame(shared, outbox, frame)?,
                Item::Data(data) => {
                    self.intake.handle_data(shared, data);
                    self.timers.stall = None;
                }
            }
        }
        Ok(())
    }

    fn handle_frame(&mut self, shared: &mut Shared, outbox: &mut Outbox, frame: Frame) -> Checked {
        let (intake, out) = (&mut self.intake, &mut self.sender.send_buffer);
        match frame {
            Frame::Request { number, envelope, eager } => {
                intake.handle_request(shared, (number, envelope, eager), out)?
            }
            Frame::Fragment { number, length } => intake.handle_fragment(number, length)?,
            Frame::Complete { number } => intake.handle_complete(shared, number)?,
            Frame::Cancel { number } => intake.handle_cancel(shared, number, out),
            Frame::Reply { number } => outbox.handle_reply(number)?,
            Frame::DataOk { number } => outbox.handle_data_ok(shared, number, self.route.local)?,
            Frame::Dropped { number } => outbox.handle_dropped(shared, number)?,
            Frame::Evicted { number, was_claimed } => {
                outbox.handle_evicted(shared, number, was_claimed, out)?
            }
            Frame::NoRoom { number } => outbox.handle_no_room(number)?,
            Frame::NotStored { number, fault } => outbox.handle_not_stored(number, fault)?,
            Frame::Keepalive => {}
            Frame::Trace { number, trace } => intake.handle_trace(number, trace)?,
        }
        Ok(())
    }
}
