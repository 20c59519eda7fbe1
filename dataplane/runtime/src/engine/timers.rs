//! The engine's deadlines, in order. Each timer's owner stores its own, so that it can move it.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

/// A deadline may be late only if it is this many times its slack away.
const FAR: u32 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Timer {
    Connection(u64),
    /// The first expiry among a listener's requests.
    Listener(u64),
    CheckBindings,
}

pub(super) struct Timers {
    deadlines: BTreeSet<(Instant, Timer)>,
    start: Instant,
}

impl Timers {
    pub(super) fn new(start: Instant) -> Self {
        Self { deadlines: BTreeSet::new(), start }
    }

    pub(super) fn set(
        &mut self,
        timer: Timer,
        current: &mut Option<Instant>,
        deadline: Option<Instant>,
    ) {
        if *current != deadline {
            if let Some(old) = std::mem::replace(current, deadline) {
                self.deadlines.remove(&(old, timer));
            }
            self.deadlines.extend(deadline.map(|deadline| (deadline, timer)));
        }
    }

    /// Like [`Self::set`], but never moves a timer later, because every message postpones keepalive.
    /// A far deadline is put off to a multiple of `slack`, so that idle connections share wake-ups.
    pub(super) fn set_by(
        &mut self,
        timer: Timer,
        current: &mut Option<Instant>,
        deadline: Option<Instant>,
        (now, slack): (Instant, Duration),
    ) {
        let Some(deadline) = deadline else { return self.set(timer, current, None) };
        let slack = if deadline > now + FAR * slack { slack } else { Duration::ZERO };
        if current.is_none_or(|current| deadline + slack < current) {
            let elapsed = (deadline - self.start).as_nanos();
            let delay =
                elapsed.checked_next_multiple_of(slack.as_nanos()).map_or(0, |it| it - elapsed);
            self.set(timer, current, Some(deadline + Duration::from_nanos(delay as u64)));
        }
    }

    pub(super) fn next(&self) -> Option<Instant> {
        self.deadlines.first().map(|(deadline, _)| *deadline)
    }

    pub(super) fn pop_due(&mut self, now: Instant) -> Option<Timer> {
        self.next().filter(|deadline| *deadline <= now)?;
        self.deadlines.pop_first().map(|(_, timer)| timer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn far_deadlines_share_a_wake_up_and_near_ones_are_exact() {
        let (now, millis) = (Instant::now(), Duration::from_millis);
        let (mut timers, mut current) = (Timers::new(now), None);
        let due = [10_499, 10_001, 10_700, 9_999, 1_234].map(|deadline| {
            let deadline = Some(now + millis(deadline));
            timers.set_by(Timer::Connection(1), &mut current, deadline, (now, millis(500)));
            (timers.next().unwrap() - now).as_millis()
        });
        assert_eq!(due, [10_500, 10_500, 10_500, 10_000, 1_234]);
    }
}
