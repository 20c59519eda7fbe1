use std::time::Duration;

/// From a reply on the same switch to a request that waits for an operator.
const BOUNDS_IN_MICROSECONDS: [u64; 19] = [
    50, 100, 250, 500, 1_000, 2_500, 5_000, 10_000, 25_000, 50_000, 100_000, 250_000, 500_000,
    1_000_000, 2_500_000, 5_000_000, 10_000_000, 30_000_000, 60_000_000,
];

/// From an inline send to a large transfer over a slow link.
const FINE_BOUNDS_IN_MICROSECONDS: [u64; BOUNDS_IN_MICROSECONDS.len()] = [
    1, 2, 5, 10, 25, 50, 100, 250, 500, 1_000, 2_500, 5_000, 10_000, 25_000, 50_000, 100_000,
    250_000, 1_000_000, 10_000_000,
];

/// An exact count of durations, in fixed buckets.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Histogram {
    buckets: [u64; BOUNDS_IN_MICROSECONDS.len()],
    count: u64,
    sum: Duration,
    is_fine: bool,
}

impl Histogram {
    /// One whose buckets start at a microsecond.
    pub fn fine() -> Self {
        Self { is_fine: true, ..Self::default() }
    }

    fn bounds(&self) -> &'static [u64] {
        if self.is_fine { &FINE_BOUNDS_IN_MICROSECONDS } else { &BOUNDS_IN_MICROSECONDS }
    }

    /// Counts one duration.
    pub fn record(&mut self, duration: Duration) {
        let index = self.bounds().partition_point(|&bound| Duration::from_micros(bound) < duration);
        if let Some(bucket) = self.buckets.get_mut(index) {
            *bucket += 1;
        }
        self.count += 1;
        self.sum = self.sum.saturating_add(duration);
    }

    /// How many durations were recorded.
    pub fn count(&self) -> u64 {
        self.count
    }

    /// Their total.
    pub fn sum(&self) -> Duration {
        self.sum
    }

    /// Each bucket's upper bound, in rising order, with how many durations were at most that long.
    pub fn cumulative(&self) -> impl Iterator<Item = (Duration, u64)> + '_ {
        self.bounds().iter().zip(&self.buckets).scan(0, |total, (&bound, &count)| {
            *total += count;
            Some((Duration::from_micros(bound), *total))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bound_belongs_to_its_own_bucket_and_the_overflow_to_none() {
        let mut histogram = Histogram::default();
        for micros in [50, 51, 61_000_000] {
            histogram.record(Duration::from_micros(micros));
        }
        let counts: Vec<u64> = histogram.cumulative().map(|(_, count)| count).collect();
        assert_eq!((counts[0], counts[1], counts[counts.len() - 1]), (1, 2, 2));
        assert_eq!((histogram.count(), histogram.sum()), (3, Duration::from_micros(61_000_101)));
    }
}
