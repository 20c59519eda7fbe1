//! Limits how often each user may load the SA.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

/// A token bucket for each user id, refilled at `RATE` tokens a second. All clients without a user
/// id share the bucket `None`.
#[derive(Debug, Default)]
pub struct Limiter<const RATE: u32, const BURST: u32> {
    /// When each bucket that is in use will be full again.
    full_at: HashMap<Option<u32>, Instant>,
}

impl<const RATE: u32, const BURST: u32> Limiter<RATE, BURST> {
    const INTERVAL: Duration = Duration::from_micros(1_000_000 / RATE as u64);

    /// How long the user must wait for its next token.
    pub fn delay(&self, now: Instant, user: Option<u32>) -> Duration {
        let debt = self.full_at.get(&user).map(|full| full.saturating_duration_since(now));
        debt.unwrap_or_default().saturating_sub(Self::INTERVAL * (BURST - 1))
    }

    /// Takes the user's next token, even if it is available only after a delay.
    pub fn take(&mut self, now: Instant, user: Option<u32>) {
        if !self.full_at.contains_key(&user) {
            self.full_at.retain(|_, full| *full > now);
        }
        let full = self.full_at.entry(user).or_insert(now);
        *full = now.max(*full) + Self::INTERVAL;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_user_gets_a_burst_and_then_the_rate_and_holds_up_no_other() {
        let (mut limiter, start) = (Limiter::<10, 100>::default(), Instant::now());
        let mut now = start;
        for _ in 0..100 + 5 * 10 {
            now += limiter.delay(now, Some(1));
            limiter.take(now, Some(1));
        }
        assert_eq!(now - start, Duration::from_secs(5));
        assert_eq!(
            [Some(1), Some(2)].map(|user| limiter.delay(now, user).is_zero()),
            [false, true]
        );

        limiter.take(now + Duration::from_secs(10), None);
        assert_eq!(limiter.full_at.len(), 1);
    }
}
