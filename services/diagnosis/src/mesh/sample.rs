//! Counts of probes, and whether two of them differ by more than chance.

use std::ops::{Add, AddAssign, Sub};

use super::graph::Path;

/// Some probes, and how many of them were lost.
#[derive(Clone, Copy, Default)]
pub(super) struct Sample {
    pub probes: f64,
    pub lost: f64,
}

impl Sample {
    pub(super) fn of<'s, 'a: 's>(paths: impl Iterator<Item = &'s Path<'a>>) -> Self {
        paths.map(|path| path.sample).fold(Self::default(), Self::add)
    }

    pub(super) fn rate(self) -> f64 {
        self.lost / self.probes.max(1.0)
    }

    /// The logarithm of how much better two rates of loss, one here and one in `rest`, fit than one
    /// rate for both. It is 0 unless this loses at least twice as often.
    pub(super) fn contrast(self, rest: Self) -> f64 {
        if self.rate() < 2.0 * rest.rate() {
            return 0.0;
        }
        self.log_likelihood(self.rate()) + rest.log_likelihood(rest.rate())
            - (self + rest).log_likelihood((self + rest).rate())
    }

    pub(super) fn log_likelihood(self, rate: f64) -> f64 {
        let term = |count: f64, chance: f64| if count > 0.0 { count * chance.ln() } else { 0.0 };
        term(self.lost, rate) + term(self.probes - self.lost, 1.0 - rate)
    }

    pub(super) fn describe(self) -> String {
        let (lost, probes) = (self.lost as u64, self.probes as u64);
        format!("{lost} of {probes} probes were lost ({})", share(lost, probes))
    }
}

impl Add for Sample {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { probes: self.probes + other.probes, lost: self.lost + other.lost }
    }
}

impl AddAssign for Sample {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl Sub for Sample {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self { probes: self.probes - other.probes, lost: self.lost - other.lost }
    }
}

/// A percentage, which is `0%` only if `part` is 0.
pub fn share(part: u64, whole: u64) -> String {
    match 100.0 * part as f64 / whole.max(1) as f64 {
        0.0 => "0%".into(),
        percent @ ..1.0 => format!("{:.2}%", percent.max(0.01)),
        percent => format!("{percent:.1}%"),
    }
}
