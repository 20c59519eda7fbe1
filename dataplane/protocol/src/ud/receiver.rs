//! Puts a session's bytes back in order, and says what is missing.

use std::{
    collections::BTreeMap,
    ops::Range,
    time::{Duration, Instant},
};

use super::packet::{Ack, FIRST_NUMBER, serial_diff};

/// How far beyond its first unacknowledged byte a sender may go: 330 µs at 100 Gb/s.
///
/// Limit (Messaging): Bytes in flight per peer.
/// Past it: Further data waits.
pub(super) const MAX_SPAN: u64 = 4 << 20;
/// How long the acknowledgement of a single packet waits to be piggybacked on data.
pub(super) const ACK_DELAY: Duration = Duration::from_millis(1);
/// What it costs to hold a packet, beyond its bytes.
const OVERHEAD: usize = 128;

pub(super) struct Receiver {
    received: u64,
    /// Out-of-order packets, by offset. They may overlap.
    early: BTreeMap<u64, Box<[u8]>>,
    /// The end of each run of early bytes, by its start.
    runs: BTreeMap<u64, u64>,
    held: usize,
    /// The latest serial, and when it came.
    latest: (u32, Instant),
    /// `latest` as it was when there were last no gaps. An ACK without gaps must not echo a later
    /// serial.
    latest_gapless: (u32, Instant),
    ack_time: Option<Instant>,
}

impl Receiver {
    pub(super) fn new(now: Instant) -> Self {
        let (latest, (early, runs)) = ((FIRST_NUMBER - 1, now), Default::default());
        Self { received: 0, early, runs, held: 0, latest, latest_gapless: latest, ack_time: None }
    }

    /// Returns the bytes that are next in order. Then call `poll_early`. Bytes that come early take
    /// from `budget`, which all sessions share, and are dropped when it is spent.
    pub(super) fn handle_data<'a>(
        &mut self,
        now: Instant,
        (serial, offset): (u32, u64),
        bytes: &'a [u8],
        budget: &mut usize,
    ) -> &'a [u8] {
        let end = offset.saturating_add(bytes.len() as u64);
        if end > self.received + MAX_SPAN
            || (offset > self.received && !self.hold(offset, bytes, budget))
        {
            return &[];
        }
        let is_next = offset == self.received && !bytes.is_empty();
        let routine = is_next && !self.has_gaps() && self.ack_time.is_none();
        self.ack_time = Some(if routine { now + ACK_DELAY } else { now });
        if serial_diff(serial, self.latest.0) > 0 {
            self.latest = (serial, now);
        }
        let fresh = self.received.checked_sub(offset).and_then(|seen| bytes.get(seen as usize..));
        self.advance(fresh.map_or(0, <[u8]>::len));
        fresh.unwrap_or_default()
    }

    /// An out-of-order packet that is now next, and how many of its bytes were already delivered.
    pub(super) fn poll_early(&mut self, budget: &mut usize) -> Option<(Box<[u8]>, usize)> {
        let first = self.early.first_entry().filter(|first| *first.key() <= self.received)?;
        let (offset, bytes) = first.remove_entry();
        self.held -= bytes.len() + OVERHEAD;
        *budget += bytes.len() + OVERHEAD;
        let seen = bytes.len().min((self.received - offset) as usize);
        self.advance(bytes.len() - seen);
        Some((bytes, seen))
    }

    /// The bytes that it has taken from the shared budget.
    pub(super) fn held(&self) -> usize {
        self.held
    }

    pub(super) fn has_gaps(&self) -> bool {
        !self.runs.is_empty()
    }

    pub(super) fn runs(&self) -> impl Iterator<Item = Range<u64>> {
        self.runs.iter().map(|(&start, &end)| start..end)
    }

    /// When the peer is owed an acknowledgement.
    pub(super) fn ack_time(&self) -> Option<Instant> {
        self.ack_time
    }

    pub(super) fn note_acknowledged(&mut self) {
        self.ack_time = None;
    }

    /// `with_gaps` is true if the packet will list the gaps.
    pub(super) fn ack(&self, now: Instant, window: u32, with_gaps: bool) -> Ack {
        let (echo, arrived) = if with_gaps { self.latest } else { self.latest_gapless };
        Ack { received: self.received, echo, delay: now.saturating_duration_since(arrived), window }
    }

    pub(super) fn shrink(&mut self) {
        if self.early.is_empty() {
            (self.early, self.runs) = Default::default();
        }
    }

    fn advance(&mut self, count: usize) {
        self.received += count as u64;
        while let Some(run) = self.runs.first_entry().filter(|run| *run.key() <= self.received) {
            run.remove();
        }
        if !self.has_gaps() {
            self.latest_gapless = self.latest;
        }
    }

    /// Returns whether it now has these bytes.
    fn hold(&mut self, offset: u64, bytes: &[u8], budget: &mut usize) -> bool {
        let (mut start, mut end) = (offset, offset + bytes.len() as u64);
        if bytes.is_empty()
            || self.runs.range(..=start).next_back().is_some_and(|(_, &to)| to >= end)
        {
            return true;
        }
        let cost = bytes.len() + OVERHEAD;
        if cost > *budget || (self.held + cost) as u64 > 2 * MAX_SPAN {
            return false;
        }
        let replaced =
            self.early.insert(offset, bytes.into()).map_or(0, |old| old.len() + OVERHEAD);
        (*budget, self.held) = (*budget + replaced - cost, self.held + cost - replaced);
        while let Some((&from, &to)) =
            self.runs.range(..=end).next_back().filter(|(_, to)| **to >= start)
        {
            self.runs.remove(&from);
            (start, end) = (start.min(from), end.max(to));
        }
        self.runs.insert(start, end);
        true
    }
}
