//! Checks due paths against the SA, one at a time and at a set rate.

use std::time::{Duration, Instant};

use fastrand::Rng;

use super::{
    Answer, Cache, Ticket,
    key::Key,
    table::{Slot, Standing},
};
use crate::sa::{Engine, Requester};

/// After an SM change or a failed check, the next check waits between half of this and all of it.
/// The SA has its hands full then, and every port of the fabric has seen the same thing.
const HOLD_OFF: Duration = Duration::from_secs(2);

pub(super) struct Pace {
    rng: Rng,
    /// This port's share of the age limit, from 0.75 to 1. Nodes that cached their paths in one
    /// launch do not then check them in one wave.
    age_share: f64,
    next_check: Instant,
    /// The query of the check under way.
    checking: Option<Ticket>,
}

impl Pace {
    pub(super) fn new(now: Instant, seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        Self { age_share: 1.0 - rng.f64() / 4.0, rng, next_check: now, checking: None }
    }

    pub(super) fn hold_off(&mut self, now: Instant) {
        self.next_check = now + HOLD_OFF.mul_f64(1.0 - self.rng.f64() / 2.0);
    }
}

impl<W> Cache<W> {
    pub fn poll_timeout(&self) -> Option<Instant> {
        let can_check = self.pace.checking.is_none() && self.table.due() > 0;
        let check = can_check.then_some(self.pace.next_check);
        let negative = self.negatives.next_expiry(self.settings.negative_age);
        [check, negative, self.next_to_age().map(|(time, _)| time)].into_iter().flatten().min()
    }

    pub fn handle_timeout(&mut self, now: Instant, engine: &mut Engine<Ticket>) {
        self.negatives.expire(now, self.settings.negative_age);
        while let Some((_, slot)) = self.next_to_age().filter(|&(time, _)| time <= now) {
            self.table.enqueue(slot, Standing::Due);
        }
        if self.pace.checking.is_some() || now < self.pace.next_check {
            return;
        }
        let urgency = [Standing::Doubted, Standing::Wanted, Standing::Due];
        if let Some(slot) = urgency.into_iter().find_map(|standing| self.table.first(standing)) {
            let key = self.table.get(slot).key();
            let (ticket, answer) = self.detach(now, engine, Requester::Refresh, key);
            self.counters.refreshes += u64::from(answer == Answer::Sa);
            self.pace.checking = Some(ticket);
            // Counted from when this check was due, so that late timers do not lower the rate.
            let interval = Duration::from_secs(1) / self.settings.refresh_rate.max(1);
            let on_time = now < self.pace.next_check + interval;
            self.pace.next_check = if on_time { self.pace.next_check } else { now } + interval;
        }
    }

    /// A query has ended, and the cache has learnt what it could from it.
    pub(super) fn handle_check(&mut self, now: Instant, ticket: Ticket, key: &Key) {
        if self.pace.checking.take_if(|checking| *checking == ticket).is_some()
            && let Some(slot) = self.table.find(key)
            && self.table.get(slot).standing != Standing::Fresh
        {
            // To the very back, so that a path which the SA never answers for holds up no other.
            self.table.enqueue(slot, Standing::Due);
            self.pace.hold_off(now);
        }
    }

    fn next_to_age(&self) -> Option<(Instant, Slot)> {
        let limit = self.settings.max_age?.as_secs_f64() * self.pace.age_share;
        let slot = self.table.first(Standing::Fresh)?;
        let time =
            self.table.get(slot).checked.checked_add(Duration::try_from_secs_f64(limit).ok()?);
        Some((time?, slot))
    }
}
