//! Cuts a session's bytes into packets, and sends again only those that were lost.
//!
//! A packet is identified by its bytes' offset, so lost bytes can be cut again for a smaller MTU or
//! sent by another route. Each transmission has its own serial, which the receiver echoes.

use std::{
    collections::VecDeque,
    ops::Range,
    time::{Duration, Instant},
};

use super::{
    pacing::{Congestion, RoundTrip},
    packet::{Ack, DATA_HEADER_LEN, FIRST_NUMBER, Gaps, serial_diff},
    receiver::MAX_SPAN,
    send_buffer::SendBuffer,
    tail_loss::TailLossProbes,
};

/// A packet is lost once this many later ones have arrived, as in TCP and QUIC.
const OVERTAKEN: i32 = 3;
/// Used until the receiver advertises its window.
const INITIAL_PEER_WINDOW: u32 = 16 << 10;
/// Caps the backoff, so that there are many retries before a peer is given up.
const MAX_TIMEOUT: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, PartialEq, Eq)]
enum PacketState {
    InFlight,
    Lost,
    Arrived,
}

#[derive(Clone, Copy)]
struct Packet {
    offset: u64,
    length: u32,
    serial: u32,
    sent: Instant,
    state: PacketState,
    resent: bool,
}

impl Packet {
    fn end(&self) -> u64 {
        self.offset + u64::from(self.length)
    }

    fn cost(&self) -> u64 {
        u64::from(self.length) + DATA_HEADER_LEN as u64
    }
}

/// A packet to send. Its bytes are in the send buffer.
pub(super) struct OutgoingPacket {
    pub serial: u32,
    pub offset: u64,
    pub length: usize,
    pub resent: bool,
}

pub(super) struct Sender {
    pub send_buffer: SendBuffer,
    pub round_trip: RoundTrip,
    congestion: Congestion,
    /// From the first unacknowledged byte to `next_offset`, in order.
    packets: VecDeque<Packet>,
    acknowledged: u64,
    next_offset: u64,
    next_serial: u32,
    /// The most bytes in one packet.
    capacity: usize,
    /// The route loses nothing while it lasts, and has a congestion window of its own.
    reliable: bool,
    in_flight: u64,
    peer_window: u32,
    lost: usize,
    /// No lost packet starts before this offset.
    lost_from: u64,
    /// The latest serial that has arrived, and the offset up to which that report was complete.
    echo: (u32, u64),
    loss_timer: Option<Instant>,
    /// When the wait for an acknowledgement last began, and how many waits have run out in a row.
    timer_start: Instant,
    timeouts: u32,
    /// The serial and send time of a packet that timed out. Its late echo is still timed, or a
    /// round trip longer than the timeout could never be learned.
    timed_out: Option<(u32, Instant)>,
    /// After a timeout, one packet goes whatever the windows say.
    may_probe: bool,
    tail_loss: TailLossProbes,
}

impl Sender {
    pub(super) fn new(now: Instant, round_trip: Duration, capacity: usize, reliable: bool) -> Self {
        Self {
            send_buffer: SendBuffer::default(),
            round_trip: RoundTrip::new(round_trip),
            congestion: Congestion::new(capacity),
            packets: VecDeque::new(),
            acknowledged: 0,
            next_offset: 0,
            next_serial: FIRST_NUMBER,
            capacity,
            reliable,
            in_flight: 0,
            peer_window: INITIAL_PEER_WINDOW,
            lost: 0,
            lost_from: 0,
            echo: (FIRST_NUMBER - 1, 0),
            loss_timer: None,
            timer_start: now,
            timeouts: 0,
            timed_out: None,
            may_probe: false,
            tail_loss: TailLossProbes::new(now),
        }
    }

    pub(super) fn capacity(&self) -> usize {
        self.capacity
    }

    pub(super) fn unsent(&self) -> u64 {
        self.send_buffer.end() - self.next_offset
    }

    pub(super) fn unacknowledged(&self) -> u64 {
        self.send_buffer.end() - self.acknowledged
    }

    /// `more` is true if the caller has more bytes for the send buffer.
    pub(super) fn can_send(&self, more: bool) -> bool {
        self.tail_loss.is_due() || self.can_send_bytes(more)
    }

    fn can_send_bytes(&self, more: bool) -> bool {
        let window = self.congestion.window().min(self.peer_window.into());
        let open = self.reliable || self.may_probe || self.in_flight < window.max(1);
        let in_span = self.next_offset + self.capacity as u64 <= self.acknowledged + MAX_SPAN;
        open && (self.lost > 0 || (in_span && (more || self.unsent() > 0)))
    }

    pub(super) fn poll_packet(&mut self, now: Instant) -> Option<OutgoingPacket> {
        if !self.can_send_bytes(false) {
            return self.tail_loss.is_due().then(|| self.tail_loss_probe(now));
        }
        let (serial, state) = (self.next_serial, PacketState::InFlight);
        let packet = if self.lost > 0 {
            let from = self.packets.partition_point(|packet| packet.offset < self.lost_from);
            let packet =
                self.packets.range_mut(from..).find(|packet| packet.state == PacketState::Lost)?;
            *packet = Packet { serial, sent: now, state, resent: true, ..*packet };
            (self.lost, self.lost_from) = (self.lost - 1, packet.end());
            *packet
        } else {
            let (offset, length) =
                (self.next_offset, self.unsent().min(self.capacity as u64) as u32);
            let packet = Packet { offset, length, serial, sent: now, state, resent: false };
            self.next_offset = packet.end();
            self.packets.push_back(packet);
            packet
        };
        if self.in_flight == 0 {
            self.timer_start = now;
        }
        self.in_flight += packet.cost();
        (self.next_serial, self.may_probe) = (serial.wrapping_add(1), false);
        let Packet { offset, length, resent, .. } = packet;
        self.tail_loss.note_packet(now);
        if resent {
            self.tail_loss.note_loss(now);
        }
        Some(OutgoingPacket { serial, offset, length: length as usize, resent })
    }

    /// Returns whether the first unacknowledged byte has moved.
    pub(super) fn handle_ack(&mut self, now: Instant, ack: Ack, gaps: Gaps<'_>) -> bool {
        let possible =
            ack.received <= self.next_offset && serial_diff(ack.echo, self.next_serial) < 0;
        if !possible || ack.received < self.acknowledged {
            return false;
        }
        self.peer_window = ack.window;
        if let Some((_, sent)) = self.timed_out.take_if(|(serial, _)| *serial == ack.echo) {
            self.record_round_trip(now, sent, ack);
        }
        if let Some(sent) = self.tail_loss.handle_echo(ack.echo) {
            self.record_round_trip(now, sent, ack);
        }
        let (in_flight, mut reported) = (self.in_flight, ack.received);
        let mut arrived = self.mark_arrived(now, 0..ack.received, ack);
        for run in gaps.arrived(ack.received) {
            reported = run.end;
            arrived += self.mark_arrived(now, run, ack);
        }
        while self.packets.pop_front_if(|packet| packet.end() <= ack.received).is_some() {}
        // Part of a packet may have arrived before it was cut again. The whole packet is kept.
        self.send_buffer
            .drop_before(self.packets.front().map_or(ack.received, |first| first.offset));
        if arrived > 0 {
            (self.timer_start, self.timeouts) = (now, 0);
            self.tail_loss.note_arrival(now);
            self.congestion.handle_ack(arrived, in_flight);
        }
        if serial_diff(ack.echo, self.echo.0) >= 0 {
            self.echo = (ack.echo, if gaps.is_full() { reported } else { u64::MAX });
            self.detect_loss(now);
        }
        std::mem::replace(&mut self.acknowledged, ack.received) < ack.received
    }

    /// `is_urgent` is true if a message waits for the bytes in flight. Only then are tail-loss
    /// probes sent.
    pub(super) fn poll_timeout(&self, is_urgent: bool) -> Option<Instant> {
        let deadlines = [self.loss_timer, self.tail_loss_time(is_urgent), self.retransmit_time()];
        deadlines.into_iter().flatten().min()
    }

    /// Returns whether the wait for an acknowledgement has run out.
    pub(super) fn handle_timeout(&mut self, now: Instant, is_urgent: bool) -> bool {
        if self.tail_loss_time(is_urgent).is_some_and(|time| time <= now) {
            self.tail_loss.handle_timeout();
        }
        if self.loss_timer.is_some_and(|timer| timer <= now) {
            self.detect_loss(now);
        }
        if self.retransmit_time().is_none_or(|time| now < time) {
            return false;
        }
        // Only the oldest goes again. Its acknowledgement will show what else is missing.
        self.set_state(0, PacketState::Lost);
        if self.timeouts == 0 {
            self.timed_out = Some((self.packets[0].serial, self.packets[0].sent));
        }
        (self.timer_start, self.timeouts, self.may_probe) = (now, self.timeouts + 1, true);
        if self.timeouts == 3 {
            self.congestion.handle_repeated_timeout(now);
        }
        true
    }

    /// What was in flight on the old route goes again on the new.
    pub(super) fn change_route(&mut self, now: Instant, capacity: usize, reliable: bool) {
        self.round_trip = RoundTrip::new(self.round_trip.smoothed());
        (self.congestion, self.tail_loss) = (Congestion::new(capacity), TailLossProbes::new(now));
        (self.reliable, self.capacity) = (reliable, capacity);
        (self.timer_start, self.timeouts, self.loss_timer) = (now, 0, None);
        let cut = |packet: &Packet| {
            let packet = *packet;
            let state = if packet.state == PacketState::Arrived {
                PacketState::Arrived
            } else {
                PacketState::Lost
            };
            (packet.offset..packet.end()).step_by(capacity).map(move |offset| {
                let length = (packet.end() - offset).min(capacity as u64) as u32;
                Packet { offset, length, state, ..packet }
            })
        };
        self.packets = self.packets.iter().flat_map(cut).collect();
        self.lost = self.packets.iter().filter(|packet| packet.state == PacketState::Lost).count();
        (self.in_flight, self.lost_from, self.timed_out) = (0, 0, None);
    }

    pub(super) fn set_capacity(&mut self, now: Instant, capacity: usize) {
        if capacity < self.capacity {
            return self.change_route(now, capacity, self.reliable);
        }
        self.capacity = capacity;
        self.congestion.set_packet_size(capacity);
    }

    pub(super) fn shrink(&mut self) {
        self.packets.shrink_to_fit();
        self.send_buffer.shrink();
    }

    fn tail_loss_probe(&mut self, now: Instant) -> OutgoingPacket {
        let serial = self.next_serial;
        self.next_serial = serial.wrapping_add(1);
        self.tail_loss.note_probe(now, serial);
        OutgoingPacket { serial, offset: self.next_offset, length: 0, resent: false }
    }

    fn tail_loss_time(&self, is_urgent: bool) -> Option<Instant> {
        let may_help = is_urgent && !self.reliable && self.in_flight > 0 && self.timeouts == 0;
        may_help.then(|| self.tail_loss.poll_timeout(self.round_trip.smoothed()))?
    }

    fn retransmit_time(&self) -> Option<Instant> {
        let least = self.round_trip.timeout();
        let backed_off = least.saturating_mul(1 << self.timeouts.min(16)).min(MAX_TIMEOUT);
        let wait = least.max(if self.reliable { MAX_TIMEOUT } else { backed_off });
        (!self.packets.is_empty()).then(|| self.timer_start + wait)
    }

    /// Returns the cost of the newly acknowledged packets.
    fn mark_arrived(&mut self, now: Instant, run: Range<u64>, ack: Ack) -> u64 {
        let mut newly_acknowledged = 0;
        for index in self.packets.partition_point(|packet| packet.offset < run.start).. {
            let Some(&packet) = self.packets.get(index).filter(|packet| packet.end() <= run.end)
            else {
                break;
            };
            if packet.state == PacketState::InFlight && packet.serial == ack.echo {
                self.record_round_trip(now, packet.sent, ack);
            }
            if packet.state != PacketState::Arrived {
                newly_acknowledged += packet.cost();
                self.set_state(index, PacketState::Arrived);
            }
        }
        newly_acknowledged
    }

    fn record_round_trip(&mut self, now: Instant, sent: Instant, ack: Ack) {
        // The field is saturated. The true delay may be far longer, as when a route has been down.
        if ack.delay >= Ack::MAX_DELAY {
            return;
        }
        let sample = now.saturating_duration_since(sent);
        self.round_trip.record(sample.checked_sub(ack.delay).unwrap_or(sample));
    }

    fn detect_loss(&mut self, now: Instant) {
        self.loss_timer = None;
        let (echo, reported) = self.echo;
        for index in 0..self.packets.len() {
            let packet = self.packets[index];
            let overtaken = serial_diff(echo, packet.serial);
            // Every packet after a first transmission was sent later, so none of them was overtaken
            // either.
            if packet.offset >= reported || (overtaken <= 0 && !packet.resent) {
                break;
            }
            if packet.state != PacketState::InFlight || overtaken <= 0 {
                continue;
            }
            let deadline = packet.sent + self.round_trip.reordering();
            if overtaken >= OVERTAKEN || deadline <= now {
                self.set_state(index, PacketState::Lost);
                self.congestion.handle_loss(now, packet.sent);
            } else {
                self.loss_timer =
                    Some(self.loss_timer.map_or(deadline, |timer| timer.min(deadline)));
            }
        }
    }

    fn set_state(&mut self, index: usize, state: PacketState) {
        let packet = &mut self.packets[index];
        match std::mem::replace(&mut packet.state, state) {
            PacketState::InFlight => self.in_flight -= packet.cost(),
            PacketState::Lost => self.lost -= 1,
            PacketState::Arrived => {}
        }
        if state == PacketState::Lost {
            (self.lost, self.lost_from) = (self.lost + 1, self.lost_from.min(packet.offset));
        }
    }
}
