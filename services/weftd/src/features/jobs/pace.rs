//! When a device may be asked for its queue pairs. On mlx5 each is a command to firmware, in slots
//! that the jobs need too.
//!
//! The budget of 200 a second takes 4% of a device's time, at an assumed 0.2 ms each. Routine
//! readings use a quarter of it: every second for up to 50 queue pairs, and every 200 s for 10,000.
//! The rest is saved for two more readings of them all, which begin when a port's retries rise.

use std::time::{Duration, Instant};

/// At 0.2 ms each, 4% of an adapter's time for commands.
///
/// Limit (Jobs): Queue pairs read from one device per second.
/// Past it: Readings come less often. Unused allowance is saved, up to three readings of all queue
/// pairs.
const QUERIES_PER_SECOND: f64 = 200.0;
/// With no sign of a change, a quarter of that.
const ROUTINE_QUERIES_PER_SECOND: f64 = 50.0;
/// Other dumps leave enough for this many that a stall calls for.
const RESERVED_DUMPS: f64 = 2.0;
/// A stall shows only in readings that are seconds apart, so a reserve is not spent at once.
const URGENT_QUERIES_PER_SECOND: f64 = 2500.0;
/// Objects that the kernel lists from its own memory, at a few microseconds each.
///
/// Limit (Jobs): Contexts, memory regions or rdma_cm ids listed from one device per second.
/// Past it: Listings come less often.
const LISTED_PER_SECOND: f64 = 500.0;

/// Why to dump a device's queue pairs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Need {
    /// To see that they move.
    Routine,
    /// The device's count of them has changed.
    Changed,
    /// A port sends packets again.
    Urgent,
}

/// A token bucket of queries.
pub(super) struct Budget {
    queries: f64,
    filled: Instant,
    dumped: Option<Instant>,
}

impl Budget {
    pub(super) fn new(now: Instant) -> Self {
        Self { queries: f64::INFINITY, filled: now, dumped: None }
    }

    /// `count` is how many queue pairs the device has.
    pub(super) fn fill(&mut self, count: u64, now: Instant) {
        let earned = (now - self.filled).as_secs_f64() * QUERIES_PER_SECOND;
        let capacity = (1.0 + RESERVED_DUMPS) * (count as f64).max(QUERIES_PER_SECOND);
        (self.queries, self.filled) = ((self.queries + earned).min(capacity), now);
    }

    /// Pays for a dump, if one is due.
    pub(super) fn dump(&mut self, count: u64, need: Need, now: Instant) -> bool {
        let count = count as f64;
        let (rate, reserve) = match need {
            Need::Routine => (ROUTINE_QUERIES_PER_SECOND, RESERVED_DUMPS),
            Need::Changed => (f64::INFINITY, RESERVED_DUMPS),
            Need::Urgent => (URGENT_QUERIES_PER_SECOND, 0.0),
        };
        let is_due = self.dumped.is_none_or(|last| (now - last).as_secs_f64() >= count / rate)
            && self.queries >= (1.0 + reserve) * count;
        if is_due {
            (self.queries, self.dumped) = (self.queries - count, Some(now));
        }
        is_due
    }

    /// Pays for one queue pair, if it can.
    pub(super) fn query(&mut self) -> bool {
        let has_one = self.queries >= 1.0;
        self.queries -= f64::from(has_one);
        has_one
    }
}

/// When a list that needs no firmware was last read, and how long it was.
#[derive(Default)]
pub(super) struct Listing(Option<(Instant, u64)>);

impl Listing {
    /// It is read when its length has changed, and otherwise after `interval`.
    pub(super) fn is_due(&mut self, count: u64, interval: Duration, now: Instant) -> bool {
        let is_due = self.0.is_none_or(|(last, known)| {
            (now - last).as_secs_f64() >= known as f64 / LISTED_PER_SECOND
                && (count != known || now - last >= interval)
        });
        if is_due {
            self.0 = Some((now, count));
        }
        is_due
    }
}

/// A request that firmware refuses puts an error in the kernel's log each time, so each wait is
/// as long as it has been failing.
#[derive(Default)]
pub(super) struct Backoff(Option<(Instant, Instant)>);

impl Backoff {
    const LONGEST: Duration = Duration::from_secs(3600);

    pub(super) fn allows(&self, now: Instant) -> bool {
        self.0.is_none_or(|(_, retry)| now >= retry)
    }

    pub(super) fn is_failing(&self) -> bool {
        self.0.is_some()
    }

    pub(super) fn note<T, E>(&mut self, result: Result<T, E>, now: Instant) -> Option<T> {
        let since = self.0.map_or(now, |(since, _)| since);
        self.0 = result.is_err().then(|| (since, now + (now - since).min(Self::LONGEST)));
        result.ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The seconds of an hour at which a device is dumped, and how many queries it gets in all.
    fn hour(count: u64, singles: u64, need: impl Fn(u64) -> Need) -> (Vec<u64>, u64) {
        let start = Instant::now();
        let (mut budget, mut dumps, mut queries) = (Budget::new(start), Vec::new(), 0);
        for second in 0..3600 {
            let now = start + Duration::from_secs(second);
            budget.fill(count, now);
            if budget.dump(count, need(second), now) {
                dumps.push(second);
                queries += count;
            }
            queries += (0..singles).filter(|_| budget.query()).count() as u64;
        }
        (dumps, queries)
    }

    #[test]
    fn ten_thousand_queue_pairs_never_take_five_percent_of_an_adapters_commands() {
        let share = |singles, need| hour(10_000, singles, |_| need).1 as f64 * 0.0002 / 3600.0;
        assert!(share(0, Need::Routine) <= 0.01);
        for need in [Need::Routine, Need::Changed, Need::Urgent] {
            assert!(share(0, need) < 0.05 && share(1000, need) < 0.05, "{need:?}");
        }
    }

    #[test]
    fn queue_pairs_that_come_and_go_leave_two_dumps_for_a_stall() {
        let need = |second| if second <= 1000 { Need::Changed } else { Need::Urgent };
        let dumps = hour(10_000, 0, need).0;
        assert_eq!(dumps.iter().filter(|second| (1001..1010).contains(*second)).count(), 2);
    }

    #[test]
    fn a_few_queue_pairs_are_read_each_second() {
        assert_eq!(hour(40, 0, |_| Need::Routine).0.len(), 3600);
    }
}
