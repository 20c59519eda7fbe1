//! Decides when a socket is busy enough to be read directly, instead of through epoll.
//!
//! That saves a system call before each read, and the kernel's wake-up for each packet. TCP
//! connections, messaging's UDP socket and the ibacm server's clients all follow this rule.

use std::time::{Duration, Instant};

/// Reads in a row after which a socket is busy. Leaving epoll and returning cost a few reads.
const BUSY_READS: u32 = 16;

/// How often a turn tries a busy socket when nothing else waits. Other input waits a few µs.
pub(crate) const IDLE_READS: u32 = 16;

/// Counts a socket's successful reads that follow each other within `max_gap`.
pub(crate) struct BusyPoll {
    max_gap: Duration,
    reads: u32,
    last_input: Instant,
}

impl BusyPoll {
    pub(crate) fn new(now: Instant, max_gap: Duration) -> Self {
        Self { max_gap, reads: 0, last_input: now }
    }

    pub(crate) fn note_read(&mut self, now: Instant) {
        self.reads = if self.has_paused(now) { 1 } else { self.reads.saturating_add(1) };
        self.note_input(now);
    }

    /// For input that is read elsewhere: it is not counted, and does not end the run.
    pub(crate) fn note_input(&mut self, now: Instant) {
        self.last_input = now;
    }

    pub(crate) fn reset(&mut self) {
        self.reads = 0;
    }

    /// Whether the socket belongs out of epoll, until it [has paused](Self::has_paused).
    pub(crate) fn is_busy(&self) -> bool {
        self.reads >= BUSY_READS
    }

    pub(crate) fn has_paused(&self, now: Instant) -> bool {
        self.idle_time(now) >= self.max_gap
    }

    pub(crate) fn idle_time(&self, now: Instant) -> Duration {
        now - self.last_input
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_of_reads_makes_a_socket_busy_and_a_pause_ends_the_run() {
        let (gap, mut now) = (Duration::from_millis(2), Instant::now());
        let mut poll = BusyPoll::new(now, gap);
        for _ in 0..2 {
            for reads in 1..=BUSY_READS + 1 {
                now += gap / 2;
                poll.note_read(now);
                assert_eq!((poll.is_busy(), poll.has_paused(now)), (reads >= BUSY_READS, false));
            }
            now += gap;
            assert!(poll.has_paused(now));
        }
    }
}
