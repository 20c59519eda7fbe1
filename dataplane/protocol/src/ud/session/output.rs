//! A session's next packets.

use std::time::Instant;

use super::{Control, Session};
use crate::ud::{
    outbox::Outbox,
    packet::{Body, Gaps, Header, MAX_GAPS},
    rail::{RailId, RailPair},
    shared::Shared,
};

/// Consecutive packets of one size. The last may be shorter.
pub(in crate::ud) struct Burst {
    pub route: RailPair,
    pub length: usize,
    pub segment: usize,
    pub is_probe: bool,
    /// The token, if it is one of this node's own probes.
    pub own_probe: Option<u32>,
}

impl Session {
    /// The set of rails on which it has something to send.
    pub(in crate::ud) fn ready_rails(&self, outbox: &Outbox) -> u32 {
        let data = self.sender.can_send(outbox.can_write()).then_some(self.route);
        let ack = self.timers.ack_is_due.then_some(self.reply_route);
        let controls = self.controls.iter().map(|&(route, _)| route);
        controls.chain(data).chain(ack).fold(0, |rails, route| rails | route.local.bit())
    }

    /// Writes up to `most` packets into `buffer`, which must hold at least one of the rail's MTU.
    pub(in crate::ud) fn poll_burst(
        &mut self,
        now: Instant,
        (shared, outbox): (&mut Shared, &mut Outbox),
        rail: RailId,
        buffer: &mut [u8],
        most: usize,
    ) -> Option<Burst> {
        let single = |route, length, is_probe| Burst {
            route,
            length,
            segment: length,
            is_probe,
            own_probe: None,
        };
        let position = self.controls.iter().position(|(route, _)| route.local == rail);
        if let Some((route, control)) = position.and_then(|index| self.controls.remove(index)) {
            let is_probe = matches!(control, Control::Probe { .. } | Control::ProbeReply { .. });
            let own_probe =
                if let Control::Probe { token, .. } = control { Some(token) } else { None };
            let burst = single(route, self.write_control(now, rail, control, buffer), is_probe);
            return Some(Burst { own_probe, ..burst });
        }
        let has_data = self.route.local == rail && self.sender.can_send(outbox.can_write());
        let data_will_do = has_data && self.acks_ride_on_data();
        if self.timers.ack_is_due && self.reply_route.local == rail && !data_will_do {
            return Some(single(self.reply_route, self.write_ack(now, shared, buffer), false));
        }
        if !has_data {
            return None;
        }
        let segment = self.write_data(now, shared, outbox, buffer)?;
        let (full, mut length) = (self.routes.mtu().map_or(0, usize::from), segment);
        for count in 1..most.min(buffer.len() / segment) {
            if length != count * full {
                break;
            }
            length += self.write_data(now, shared, outbox, &mut buffer[length..]).unwrap_or(0);
        }
        Some(Burst { route: self.route, length, segment, is_probe: false, own_probe: None })
    }

    /// Returns the packet's length.
    pub(in crate::ud) fn write(&self, rail: RailId, body: Body<'_>, buffer: &mut [u8]) -> usize {
        let length = self.header(rail).encode(body, buffer);
        self.keys.seal(buffer, length)
    }

    fn header(&self, rail: RailId) -> Header {
        Header { rail, key_id: self.keys.sending_id(), slot: self.remote_slot, fence: self.fence }
    }

    fn acks_ride_on_data(&self) -> bool {
        self.route == self.reply_route && !self.receiver.has_gaps()
    }

    fn write_control(
        &self,
        now: Instant,
        rail: RailId,
        control: Control,
        buffer: &mut [u8],
    ) -> usize {
        let since = |time| now.saturating_duration_since(time);
        let (body, size) = match control {
            Control::Ping { token, size } => (Body::Ping { token }, size),
            Control::Pong { token, size, pinged } => {
                (Body::Pong { token, size, delay: since(pinged) }, 0)
            }
            Control::Probe { token, size } => (Body::Probe { token }, size),
            Control::ProbeReply { token, size, pinged, heard, is_stalled } => {
                (Body::ProbeReply { token, delay: since(pinged), heard, is_stalled }, size)
            }
        };
        let length = self.header(rail).encode(body, buffer);
        let padded = length.max(usize::from(size).saturating_sub(self.keys.tag_len()));
        buffer[length..padded].fill(0);
        self.keys.seal(buffer, padded)
    }

    fn write_ack(&mut self, now: Instant, shared: &Shared, buffer: &mut [u8]) -> usize {
        let (ack, mut space) = (self.receiver.ack(now, shared.window(), true), [[0; 8]; MAX_GAPS]);
        let gaps = Gaps::encode(ack.received, self.receiver.runs(), &mut space);
        self.receiver.note_acknowledged();
        self.write(self.reply_route.local, Body::Ack(ack, gaps), buffer)
    }

    fn write_data(
        &mut self,
        now: Instant,
        shared: &mut Shared,
        outbox: &mut Outbox,
        buffer: &mut [u8],
    ) -> Option<usize> {
        let capacity = self.sender.capacity();
        while self.sender.unsent() < capacity as u64 && outbox.can_write() {
            outbox.write(now, shared, capacity, &mut self.sender.send_buffer);
        }
        let packet = self.sender.poll_packet(now)?;
        self.retransmits += u64::from(packet.resent);
        shared.counters.retransmits += u64::from(packet.resent);
        if self.acks_ride_on_data() {
            self.receiver.note_acknowledged();
        }
        self.note_activity(now);
        let (serial, offset) = (packet.serial, packet.offset);
        let ack = self.receiver.ack(now, shared.window(), false);
        let start = self
            .header(self.route.local)
            .encode(Body::Data { ack, serial, offset, bytes: &[] }, buffer);
        self.sender.send_buffer.read(offset, &mut buffer[start..][..packet.length]);
        Some(self.keys.seal(buffer, start + packet.length))
    }
}
