//! Rate-limits the audit records of refusals.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

const DENIAL_WINDOW: Duration = Duration::from_secs(10);
/// Limit (Events and logs): Denied calls that are audited per caller in 10 s.
/// Past it: The rest are counted only in metrics.
const DENIALS_PER_CALLER: u32 = 10;
/// Limit (Events and logs): Callers whose denied calls are audited in 10 s.
/// Past it: The rest are counted only in metrics.
const MAX_DENIED_CALLERS: usize = 32;

/// The refusals of the present window, by caller.
#[derive(Default)]
pub(super) struct Denials {
    end: Option<Instant>,
    counts: HashMap<String, u32>,
}

impl Denials {
    pub(super) fn admit(&mut self, caller: String, now: Instant) -> bool {
        if self.end.is_none_or(|end| end <= now) {
            *self = Self { end: Some(now + DENIAL_WINDOW), counts: HashMap::new() };
        }
        if self.counts.len() >= MAX_DENIED_CALLERS && !self.counts.contains_key(&caller) {
            return false;
        }
        let count = self.counts.entry(caller).or_default();
        *count = count.saturating_add(1);
        *count <= DENIALS_PER_CALLER
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_callers_refusals_hide_nobody_elses() {
        let (mut denials, start) = (Denials::default(), Instant::now());
        assert_eq!((0..100).filter(|_| denials.admit("a".into(), start)).count(), 10);
        assert_eq!((0..100).filter(|n| denials.admit(n.to_string(), start)).count(), 31);
        assert!(denials.admit("a".into(), start + DENIAL_WINDOW));
    }
}
