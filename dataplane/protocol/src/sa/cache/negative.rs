//! The negative cache: recent answers of "no such path".

use std::{
    collections::{HashMap, VecDeque},
    time::{Duration, Instant},
};

use super::key::Key;

/// More than a subnet has LIDs.
///
/// Limit (Paths): Cached "no such path" answers per port.
/// Past it: The oldest is dropped early.
const LIMIT: usize = 65_536;

#[derive(Default)]
pub(super) struct NegativeCache {
    since: HashMap<Key, Instant>,
    /// Oldest first. A key that has been removed or renewed stays here until it reaches the front.
    order: VecDeque<(Instant, Key)>,
}

impl NegativeCache {
    pub(super) fn len(&self) -> usize {
        self.since.len()
    }

    pub(super) fn contains(&self, now: Instant, age: Duration, key: &Key) -> bool {
        self.since.get(key).is_some_and(|&since| now.saturating_duration_since(since) < age)
    }

    pub(super) fn insert(&mut self, now: Instant, key: Key) {
        if self.order.len() >= LIMIT {
            self.forget_oldest();
        }
        self.since.insert(key, now);
        self.order.push_back((now, key));
    }

    pub(super) fn remove(&mut self, key: &Key) {
        if !self.since.is_empty() {
            self.since.remove(key);
        }
    }

    pub(super) fn next_expiry(&self, age: Duration) -> Option<Instant> {
        self.order.front().and_then(|(since, _)| since.checked_add(age))
    }

    pub(super) fn expire(&mut self, now: Instant, age: Duration) {
        while self.next_expiry(age).is_some_and(|expiry| expiry <= now) {
            self.forget_oldest();
        }
    }

    fn forget_oldest(&mut self) {
        if let Some((since, key)) = self.order.pop_front()
            && self.since.get(&key) == Some(&since)
        {
            self.since.remove(&key);
        }
    }
}
