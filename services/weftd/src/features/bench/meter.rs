//! Counts one phase of a benchmark, and says when it is over.

use std::{
    cell::{Cell, RefCell},
    time::{Duration, Instant},
};

use histogram::Histogram;
use weft_base::time::duration_to_proto;
use weft_proto::v1::{BenchmarkProgress, Percentiles};

/// A phase ends at whichever limit comes first.
#[derive(Clone, Copy)]
pub(super) struct Limits {
    pub(super) duration: Duration,
    pub(super) count: u64,
}

impl Limits {
    pub(super) fn warm_up(self) -> Self {
        Self { duration: self.duration / 10, count: self.count / 10 }
    }
}

pub(super) struct Meter {
    limits: Limits,
    start: Instant,
    end: Instant,
    /// When something last finished.
    latest: Cell<Instant>,
    admitted: Cell<u64>,
    finished: Cell<u64>,
    pub(super) round_trip: Durations,
    pub(super) setup: Durations,
    pub(super) cycle: Durations,
}

impl Meter {
    pub(super) fn start(limits: Limits) -> Self {
        let [round_trip, setup, cycle] = [(); 3].map(|()| Durations::new());
        let start = Instant::now();
        Self {
            limits,
            start,
            end: start + limits.duration,
            latest: start.into(),
            admitted: 0.into(),
            finished: 0.into(),
            round_trip,
            setup,
            cycle,
        }
    }

    /// The number of the next message or connection, or `None` once a limit is reached.
    pub(super) fn admit(&self) -> Option<u64> {
        let number = self.admitted.get();
        (number < self.limits.count && self.latest.get() < self.end)
            .then(|| self.admitted.replace(number + 1))
    }

    /// Notes that something has finished, and gives the time.
    pub(super) fn tick(&self) -> Instant {
        self.latest.set(Instant::now());
        self.latest.get()
    }

    /// Counts a finished message, and returns the time.
    pub(super) fn count_one(&self) -> Instant {
        self.count_untimed();
        self.tick()
    }

    pub(super) fn count_untimed(&self) {
        self.finished.update(|count| count + 1);
    }

    pub(super) fn count(&self) -> u64 {
        self.finished.get()
    }

    pub(super) fn elapsed(&self) -> Duration {
        self.latest.get() - self.start
    }

    pub(super) fn progress(&self) -> BenchmarkProgress {
        let count = self.count();
        let by_time = self.start.elapsed().div_duration_f64(self.limits.duration);
        let done = by_time.max(count as f64 / self.limits.count as f64).min(1.0);
        BenchmarkProgress { warming_up: false, count, percent: (done * 100.0) as u32 }
    }
}

/// A fixed-size histogram of durations, accurate to three figures.
pub(super) struct Durations {
    nanoseconds: RefCell<Histogram>,
    count: Cell<u64>,
    sum: Cell<Duration>,
}

impl Durations {
    fn new() -> Self {
        // 1,024 buckets for each power of two, up to 39 hours.
        let histogram = Histogram::new(10, 47).expect("the powers are valid");
        Self { nanoseconds: histogram.into(), count: 0.into(), sum: Duration::ZERO.into() }
    }

    pub(super) fn record(&self, duration: Duration) {
        // This fails only for a duration far longer than any timeout.
        let _ = self.nanoseconds.borrow_mut().increment(duration.as_nanos() as u64);
        self.count.update(|count| count + 1);
        self.sum.update(|sum| sum + duration);
    }

    fn count(&self) -> u64 {
        self.count.get()
    }

    pub(super) fn percentiles(&self) -> Option<Percentiles> {
        let at = |quantile| {
            let bucket = self.nanoseconds.borrow().quantile_bucket(quantile).ok()??;
            Some(duration_to_proto(Duration::from_nanos(bucket.end())))
        };
        (self.count() > 0).then(|| Percentiles {
            min: at(0.0),
            mean: Some(duration_to_proto(self.sum.get().div_f64(self.count() as f64))),
            p50: at(0.5),
            p90: at(0.9),
            p99: at(0.99),
            p999: at(0.999),
            max: at(1.0),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_right_to_three_figures() {
        let durations = Durations::new();
        assert_eq!(durations.percentiles(), None);
        (1..=10_000).for_each(|micros| durations.record(Duration::from_micros(micros)));
        let Percentiles { min, mean, p50, p90, p99, p999, max } = durations.percentiles().unwrap();
        let expected = [1.0, 5000.5, 5000.0, 9000.0, 9900.0, 9990.0, 10_000.0];
        for (found, micros) in [min, mean, p50, p90, p99, p999, max].into_iter().zip(expected) {
            let found = f64::from(found.unwrap().nanos) / 1000.0;
            assert!((found / micros - 1.0).abs() < 0.001, "{found} is not {micros}");
        }
    }
}
