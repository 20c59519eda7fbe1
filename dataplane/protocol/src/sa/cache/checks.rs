//! Decides when a cached path must be checked with the SA, and how long a caller waits for that.

use std::{
    collections::{BTreeSet, HashMap},
    time::{Duration, Instant},
};

use super::{
    Cache, PendingId, WaiterId,
    table::{Entry, EntryId, Freshness},
};
use crate::sa::{Engine, Gid, Lid, PathRecord};

/// How long the SA may leave a check, or every query, unanswered before a due path is served as
/// stale. Time in the port's own queue does not count while the SA is answering.
///
/// Limit (Paths): Time that a lookup waits for the SA to confirm a cached path that is due for a
/// check.
/// Past it: The cached path is served, marked as stale.
pub(super) const CHECK_TIMEOUT: Duration = Duration::from_millis(500);
/// After [`CHECK_TIMEOUT`] without an answer, due paths are served at once for this long. Otherwise
/// a rank that asks for one path after another would wait for each.
///
/// Limit (Paths): Time that due paths are served as stale at once, after the SA has fallen silent.
/// Past it: Lookups wait for their checks again. They also do as soon as the SA answers.
pub(super) const SILENCE_HOLD: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Checks {
    /// The callers that may be given a stale path, ordered by the earliest time for that.
    waiters: BTreeSet<(Instant, WaiterId)>,
    last_answer: Option<Instant>,
    silent_until: Option<Instant>,
    sm_changed: Option<Instant>,
    /// The GID that the SA last reported at each LID, in any partition or class, and since when.
    owners: HashMap<Lid, (Gid, Instant)>,
}

impl Checks {
    pub(super) fn add_waiter(&mut self, now: Instant, waiter: WaiterId) {
        self.waiters.insert((now + CHECK_TIMEOUT, waiter));
    }

    pub(super) fn handle_answer(&mut self, now: Instant) {
        (self.last_answer, self.silent_until) = (Some(now), None);
    }

    pub(super) fn handle_sm_change(&mut self, now: Instant) {
        (self.sm_changed, self.silent_until) = (Some(now), None);
    }

    /// Records a path from the SA that the cache did not hold.
    pub(super) fn handle_new_path(&mut self, asked: Instant, path: &PathRecord) {
        let (lid, gid) = (path.destination_lid, path.destination_gid);
        if path.is_in_subnet() && self.owners.get(&lid).is_none_or(|owner| owner.0 != gid) {
            self.owners.insert(lid, (gid, asked));
        }
    }

    pub(super) fn is_sa_silent(&self, now: Instant) -> bool {
        self.silent_until.is_some_and(|until| now < until)
    }

    /// Whether another GID has been seen at the entry's LID since it was checked. Several GIDs can
    /// share a LID, as virtual functions do, so one successful check clears this.
    fn is_displaced(&self, Entry { path, checked, .. }: &Entry) -> bool {
        let owner = self.owners.get(&path.destination_lid).filter(|_| path.is_in_subnet());
        owner.is_some_and(|(gid, since)| *gid != path.destination_gid && checked < since)
    }
}

impl<W> Cache<W> {
    pub fn poll_timeout(&self) -> Option<Instant> {
        let waiter = self.checks.waiters.first().map(|&(deadline, _)| deadline);
        let negative = self.negatives.next_expiry(self.settings.negative_age);
        [waiter, negative, self.next_to_age().map(|(time, _)| time)].into_iter().flatten().min()
    }

    /// Ages entries, and serves stale paths to callers that have waited too long. It never starts a
    /// query.
    pub fn handle_timeout(&mut self, now: Instant, engine: &Engine<PendingId>) {
        self.negatives.expire(now, self.settings.negative_age);
        // This only keeps the count of due paths current. A lookup uses the path's own age.
        while let Some((_, entry_id)) = self.next_to_age().filter(|&(time, _)| time <= now) {
            self.table.demote(entry_id, Freshness::Due);
        }
        while let Some(&(deadline, waiter)) = self.checks.waiters.first()
            && deadline <= now
        {
            self.checks.waiters.pop_first();
            let Some(query) = self.query_of(waiter) else { continue };
            let silent = self.checks.last_answer.map_or(now, |answered| answered + CHECK_TIMEOUT);
            let overdue = engine.first_sent(query).map_or(silent, |sent| sent + CHECK_TIMEOUT);
            if now < silent.min(overdue) {
                self.checks.waiters.insert((silent.min(overdue), waiter));
            } else if self.stop_waiting(now, waiter) && silent <= now {
                self.checks.silent_until = Some(now + SILENCE_HOLD);
            }
        }
    }

    pub(super) fn freshness(&self, now: Instant, entry: &Entry) -> Freshness {
        if self.checks.is_displaced(entry) {
            return Freshness::Contradicted;
        }
        entry.freshness.max(self.freshness_by_age(now, entry.checked))
    }

    /// The freshness of a path that was confirmed at `checked`, if there is no evidence against it.
    pub(super) fn freshness_by_age(&self, now: Instant, checked: Instant) -> Freshness {
        let is_old = self.expiry(checked).is_some_and(|expiry| expiry <= now)
            || self.checks.sm_changed.is_some_and(|changed| checked < changed);
        if is_old { Freshness::Due } else { Freshness::Fresh }
    }

    fn expiry(&self, checked: Instant) -> Option<Instant> {
        checked.checked_add(self.settings.max_age?)
    }

    fn next_to_age(&self) -> Option<(Instant, EntryId)> {
        let entry_id = self.table.first_fresh()?;
        Some((self.expiry(self.table.get(entry_id).checked)?, entry_id))
    }
}
