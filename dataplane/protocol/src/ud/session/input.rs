//! What a session does with a packet.

use std::time::Instant;

use super::Session;
use crate::ud::{
    PeerChange,
    frame::{Frame, Item, Violation},
    node::Node,
    outbox::Outbox,
    packet::{Ack, Gaps},
    rail::{RailId, Way},
    receiver::MAX_SPAN,
};

/// No honest peer lets this much go unacknowledged while it asks for more answers.
const MAX_BACKLOG: u64 = MAX_SPAN + (256 << 10);

impl Session {
    /// Notes a packet that has passed its checks, and returns the way back.
    pub(in crate::ud) fn handle_header(
        &mut self,
        now: Instant,
        node: &Node,
        local: RailId,
        remote: RailId,
    ) -> Way {
        (self.timers.last_heard, self.is_mutual) = (now, true);
        // A tag says nothing of the rail that a packet came in on.
        let can_reach = |address| {
            node.rails.iter().any(|own| own.id == local && own.address.affinity(&address).is_some())
        };
        match local {
            RailId::STREAM => Way::STREAM,
            _ if self.routes.address(remote).is_some_and(can_reach) => Way { local, remote },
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
        (node, outbox): (&mut Node, &mut Outbox),
        route: Way,
        position: (u32, u64),
        bytes: &[u8],
    ) -> Result<(), Violation> {
        self.reply_route = route;
        self.note_activity(now);
        let fresh = self.receiver.handle_data(now, position, bytes, &mut node.early_budget);
        if !fresh.is_empty() && !self.intake.expects_data() {
            self.timers.stall = None;
        }
        self.handle_bytes(node, outbox, fresh)?;
        while let Some((bytes, seen)) = self.receiver.poll_early(&mut node.early_budget) {
            self.handle_bytes(node, outbox, &bytes[seen..])?;
        }
        self.messages_received += self.intake.deliver(now, node, &mut self.sender.backlog);
        match self.sender.unacknowledged() {
            ..=MAX_BACKLOG => Ok(()),
            _ => Err("it asks for answers, and acknowledges none"),
        }
    }

    pub(in crate::ud) fn handle_probe_answer(
        &mut self,
        now: Instant,
        node: &mut Node,
        route: Way,
        (token, size): (u32, u16),
    ) {
        if let Some(path) = self.routes.handle_pong(node, route, token, size) {
            node.report(&self.intake.origin, PeerChange::BlackHole(path));
        }
        self.follow_route(now, node);
    }

    fn handle_bytes(
        &mut self,
        node: &mut Node,
        outbox: &mut Outbox,
        mut bytes: &[u8],
    ) -> Result<(), Violation> {
        while let Some(item) = self.parser.next(&mut bytes)? {
            match item {
                Item::Frame(frame) => self.handle_frame(node, outbox, frame)?,
                Item::Data(data) => {
                    self.intake.handle_data(node, data);
                    self.timers.stall = None;
                }
            }
        }
        Ok(())
    }

    fn handle_frame(
        &mut self,
        node: &mut Node,
        outbox: &mut Outbox,
        frame: Frame,
    ) -> Result<(), Violation> {
        let (intake, out) = (&mut self.intake, &mut self.sender.backlog);
        match frame {
            Frame::Request { number, envelope, eager } => {
                intake.handle_request(node, (number, envelope, eager), out)?
            }
            Frame::Fragment { number, length } => intake.handle_fragment(number, length)?,
            Frame::Complete { number } => intake.handle_complete(node, number)?,
            Frame::Cancel { number } => intake.handle_cancel(node, number, out),
            Frame::Reply { number } => outbox.handle_reply(number)?,
            Frame::DataOk { number } => outbox.handle_data_ok(node, number, self.route.local)?,
            Frame::Dropped { number } => outbox.handle_dropped(node, number)?,
            Frame::Evicted { number, was_claimed } => {
                outbox.handle_evicted(node, number, was_claimed, out)?
            }
            Frame::NoRoom { number } => outbox.handle_no_room(number)?,
            Frame::NotStored { number, fault } => outbox.handle_not_stored(number, fault)?,
            Frame::Keepalive => {}
            Frame::Trace { number, trace } => intake.handle_trace(number, trace)?,
        }
        Ok(())
    }
}
