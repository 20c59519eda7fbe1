//! Tail-loss probes detect that the last packet in flight, or its acknowledgement, was lost, before
//! the retransmission timeout does.
//!
//! A probe is a DATA packet without bytes, whose acknowledgement shows what is missing. An
//! unnecessary probe sends no data twice, so it can go much sooner than a retransmission.

use std::time::{Duration, Instant};

/// The wait doubles after each probe. After this many, the retransmission timeout takes over.
const MAX_PROBES: u8 = 3;
/// Scheduling can delay an answer this much, however short the round trip is.
const MIN_WAIT: Duration = Duration::from_micros(50);
/// Probes are sent only this long after a loss. Otherwise silence more likely means a queue, which
/// a probe would lengthen.
const LOSS_MEMORY: Duration = Duration::from_secs(1);

pub(super) struct TailLossProbes {
    last_loss: Option<Instant>,
    /// When a packet was last sent or acknowledged.
    quiet_since: Instant,
    /// The probes sent since the last acknowledged packet.
    count: u8,
    is_due: bool,
    /// The serial of the last packet sent, if that was a probe and is unanswered.
    latest: Option<u32>,
}

impl TailLossProbes {
    pub(super) fn new(now: Instant) -> Self {
        Self { last_loss: None, quiet_since: now, count: 0, is_due: false, latest: None }
    }

    pub(super) fn is_due(&self) -> bool {
        self.is_due
    }

    pub(super) fn poll_timeout(&self, round_trip: Duration) -> Option<Instant> {
        let is_lossy = self.quiet_since < self.last_loss? + LOSS_MEMORY;
        (is_lossy && self.count < MAX_PROBES && !self.is_due)
            .then(|| self.quiet_since + (2 * round_trip).max(MIN_WAIT) * (1 << self.count))
    }

    pub(super) fn handle_timeout(&mut self) {
        self.is_due = true;
    }

    pub(super) fn note_loss(&mut self, now: Instant) {
        self.last_loss = Some(now);
    }

    pub(super) fn note_arrival(&mut self, now: Instant) {
        self.note_packet(now);
        self.count = 0;
    }

    /// A packet with bytes also draws an acknowledgement, so it replaces a probe that is due.
    pub(super) fn note_packet(&mut self, now: Instant) {
        (self.quiet_since, self.is_due, self.latest) = (now, false, None);
    }

    pub(super) fn note_probe(&mut self, now: Instant, serial: u32) {
        self.note_packet(now);
        (self.count, self.latest) = (self.count + 1, Some(serial));
    }

    /// Returns when the probe was sent, if `echo` is its serial.
    pub(super) fn handle_echo(&mut self, echo: u32) -> Option<Instant> {
        self.latest.take_if(|serial| *serial == echo).map(|_| self.quiet_since)
    }
}
