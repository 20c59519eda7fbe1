//! The round-trip estimator and the congestion window.
//!
//! A receiver divides its receive queue among its senders, as their windows. Loss then rarely means
//! congestion, so a sender need not slow down much for it.

use std::time::{Duration, Instant};

use super::receiver::ACK_DELAY;

/// The resolution of the runtime's timers.
const GRANULARITY: Duration = Duration::from_millis(1);

/// The estimator of RFC 6298.
pub(super) struct RoundTrip {
    smoothed: Duration,
    variation: Duration,
    /// Until it is set, `smoothed` is a guess that the first sample replaces.
    measured: bool,
}

impl RoundTrip {
    pub(super) fn new(guess: Duration) -> Self {
        Self { smoothed: guess, variation: guess / 2, measured: false }
    }

    pub(super) fn record(&mut self, sample: Duration) {
        if !self.measured {
            *self = Self { measured: true, ..Self::new(sample) };
            return;
        }
        self.variation = (3 * self.variation + self.smoothed.abs_diff(sample)) / 4;
        self.smoothed = (7 * self.smoothed + sample) / 8;
    }

    pub(super) fn smoothed(&self) -> Duration {
        self.smoothed
    }

    /// How long to wait for an acknowledgement.
    pub(super) fn timeout(&self) -> Duration {
        self.smoothed + (4 * self.variation).max(GRANULARITY) + ACK_DELAY
    }

    /// How long a packet may be overtaken by a later one before it counts as lost.
    pub(super) fn reordering(&self) -> Duration {
        self.smoothed + self.smoothed / 4 + self.variation
    }
}

/// In packets, as in RFC 6928.
const INITIAL_WINDOW: u64 = 10;
/// Loss alone does not shrink the window below this many packets: with fewer, too few follow a lost
/// one to show the gap, and each loss costs a timeout. Incast is for the receiver's window to prevent.
const LOSS_FLOOR: u64 = 8;
/// The window after repeated timeouts, in packets.
const TIMEOUT_WINDOW: u64 = 2;

/// The congestion window, in bytes. After slow start it grows by a packet each round trip, and
/// shrinks by 30% in each round trip with loss.
pub(super) struct Congestion {
    window: u64,
    threshold: u64,
    packet: u64,
    /// The last time that the window shrank. Losing a packet sent before then does not shrink it
    /// again.
    recovery: Option<Instant>,
}

impl Congestion {
    pub(super) fn new(packet: usize) -> Self {
        let packet = packet as u64;
        Self { window: INITIAL_WINDOW * packet, threshold: u64::MAX, packet, recovery: None }
    }

    pub(super) fn window(&self) -> u64 {
        self.window
    }

    pub(super) fn set_packet_size(&mut self, packet: usize) {
        self.packet = packet as u64;
        self.window = self.window.max(TIMEOUT_WINDOW * self.packet);
    }

    /// `in_flight` is from before the acknowledgement. The window grows only if at least half was
    /// in use.
    pub(super) fn handle_ack(&mut self, bytes: u64, in_flight: u64) {
        if 2 * in_flight >= self.window {
            let slow_start = self.window < self.threshold;
            self.window += if slow_start { bytes } else { self.packet * bytes / self.window };
        }
    }

    pub(super) fn handle_loss(&mut self, now: Instant, sent: Instant) {
        if Some(sent) > self.recovery {
            self.threshold = (self.window * 7 / 10).max(LOSS_FLOOR * self.packet);
            (self.window, self.recovery) = (self.window.min(self.threshold), Some(now));
        }
    }

    pub(super) fn handle_repeated_timeout(&mut self, now: Instant) {
        self.handle_loss(now, now);
        self.window = TIMEOUT_WINDOW * self.packet;
    }
}
