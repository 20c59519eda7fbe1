//! Finds the loss of a flight's last packet, or of its acknowledgement, before the timeout does.
//!
//! A nudge is a DATA packet without bytes. Its acknowledgement shows what is missing, and one that
//! was not needed sends nothing twice. So it can go much sooner than a retransmission could.

use std::time::{Duration, Instant};

/// The wait doubles after each. Then it is left to the timeout.
const MAX_NUDGES: u8 = 3;
/// A host can be this late however short the round trip is.
const MIN_WAIT: Duration = Duration::from_micros(50);
/// Without a loss for this long, silence more likely means a queue, which a nudge would lengthen.
const LOSS_MEMORY: Duration = Duration::from_secs(1);

pub(super) struct Nudges {
    last_loss: Option<Instant>,
    /// When a packet last left, or was found to have arrived.
    quiet_since: Instant,
    /// How many have left since anything arrived.
    count: u8,
    is_due: bool,
    /// The serial of the last packet to leave, if that was a nudge and is unanswered.
    latest: Option<u32>,
}

impl Nudges {
    pub(super) fn new(now: Instant) -> Self {
        Self { last_loss: None, quiet_since: now, count: 0, is_due: false, latest: None }
    }

    pub(super) fn is_due(&self) -> bool {
        self.is_due
    }

    pub(super) fn poll_timeout(&self, round_trip: Duration) -> Option<Instant> {
        let is_lossy = self.quiet_since < self.last_loss? + LOSS_MEMORY;
        (is_lossy && self.count < MAX_NUDGES && !self.is_due)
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

    /// A packet with bytes does a nudge's work too.
    pub(super) fn note_packet(&mut self, now: Instant) {
        (self.quiet_since, self.is_due, self.latest) = (now, false, None);
    }

    pub(super) fn note_nudge(&mut self, now: Instant, serial: u32) {
        self.note_packet(now);
        (self.count, self.latest) = (self.count + 1, Some(serial));
    }

    /// When the nudge left, if this answers it.
    pub(super) fn handle_echo(&mut self, echo: u32) -> Option<Instant> {
        self.latest.take_if(|serial| *serial == echo).map(|_| self.quiet_since)
    }
}
