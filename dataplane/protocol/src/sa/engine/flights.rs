//! The queries in flight, indexed by id, by transaction and by what they wait for.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    time::Instant,
};

use super::{
    QueryId,
    flight::{InFlight, Phase},
};

pub(super) struct InFlightTable<T> {
    /// The queries are boxed, because a removal moves its neighbours in the map.
    by_id: BTreeMap<QueryId, Box<InFlight<T>>>,
    by_transaction: BTreeMap<u32, QueryId>,
    awaited: BTreeSet<(Instant, QueryId)>,
    paused: BTreeSet<(Instant, QueryId)>,
    due: BTreeSet<QueryId>,
    pub next_transaction: u32,
}

impl<T> InFlightTable<T> {
    pub(super) fn new() -> Self {
        let (by_id, by_transaction, awaited, paused, due) = Default::default();
        Self { by_id, by_transaction, awaited, paused, due, next_transaction: 1 }
    }

    pub(super) fn len(&self) -> usize {
        self.by_id.len()
    }

    pub(super) fn ids(&self) -> Vec<QueryId> {
        self.by_id.keys().copied().collect()
    }

    pub(super) fn get(&mut self, id: QueryId) -> Option<&mut InFlight<T>> {
        self.by_id.get_mut(&id).map(Box::as_mut)
    }

    pub(super) fn first_sent(&self, id: QueryId) -> Option<Instant> {
        self.by_id.get(&id).map(|flight| flight.first_sent)
    }

    /// The query with this open attempt, and when that attempt was sent.
    pub(super) fn find(
        &mut self,
        transaction: u32,
    ) -> Option<(QueryId, &mut InFlight<T>, Instant)> {
        let id = *self.by_transaction.get(&transaction)?;
        let flight = self.by_id.get_mut(&id)?;
        let &(_, sent) = flight.transactions.iter().find(|&&(open, _)| open == transaction)?;
        Some((id, flight, sent))
    }

    pub(super) fn first_awaited(&self) -> Option<(Instant, QueryId)> {
        self.awaited.first().copied()
    }

    pub(super) fn first_paused(&self) -> Option<(Instant, QueryId)> {
        self.paused.first().copied()
    }

    pub(super) fn first_due(&self) -> Option<QueryId> {
        self.due.first().copied()
    }

    pub(super) fn insert(&mut self, id: QueryId, flight: InFlight<T>) {
        self.by_id.insert(id, Box::new(flight));
        self.set_phase(id, Phase::Due);
    }

    pub(super) fn set_phase(&mut self, id: QueryId, phase: Phase) {
        let Some(flight) = self.by_id.get_mut(&id) else { return };
        let before = mem::replace(&mut flight.phase, phase);
        self.leave(id, before);
        match phase {
            Phase::Awaited(sent) => self.awaited.insert((sent, id)),
            Phase::Paused(until) => self.paused.insert((until, id)),
            Phase::Due => self.due.insert(id),
        };
    }

    /// Starts an attempt, and returns its transaction id.
    pub(super) fn open_attempt(
        &mut self,
        now: Instant,
        id: QueryId,
    ) -> Option<(u32, &InFlight<T>)> {
        let retry_delay = mem::take(&mut self.get(id)?.retry_delay);
        self.set_phase(id, Phase::Awaited(now.checked_sub(retry_delay).unwrap_or(now)));
        let flight = self.by_id.get_mut(&id)?;
        // Ids wrap after 2^32 MADs, which takes hours. A query lasts minutes at most.
        let transaction = self.next_transaction;
        self.next_transaction = transaction.wrapping_add(1);
        (flight.attempts, flight.is_uncounted) = (flight.attempts + 1, true);
        flight.transactions.push((transaction, now));
        self.by_transaction.insert(transaction, id);
        Some((transaction, flight))
    }

    /// Closes an attempt. Any further reply to it counts as stray.
    pub(super) fn close_attempt(&mut self, transaction: u32) {
        if let Some(flight) = self.by_transaction.remove(&transaction).and_then(|id| self.get(id)) {
            flight.transactions.retain(|&(open, _)| open != transaction);
        }
    }

    pub(super) fn close_all_attempts(&mut self) {
        self.by_transaction.clear();
        self.by_id.values_mut().for_each(|flight| flight.transactions.clear());
    }

    pub(super) fn open_attempts(&self) -> usize {
        self.by_transaction.len()
    }

    pub(super) fn remove(&mut self, id: QueryId) -> Option<InFlight<T>> {
        let flight = self.by_id.remove(&id)?;
        self.leave(id, flight.phase);
        for (transaction, _) in &flight.transactions {
            self.by_transaction.remove(transaction);
        }
        Some(*flight)
    }

    fn leave(&mut self, id: QueryId, phase: Phase) {
        match phase {
            Phase::Awaited(sent) => self.awaited.remove(&(sent, id)),
            Phase::Paused(until) => self.paused.remove(&(until, id)),
            Phase::Due => self.due.remove(&id),
        };
    }

    /// Whether every query has a deadline, and every transaction belongs to a query.
    #[cfg(test)]
    pub(super) fn is_settled(&self) -> bool {
        let open: usize = self.by_id.values().map(|flight| flight.transactions.len()).sum();
        self.awaited.len() + self.paused.len() == self.len() && self.by_transaction.len() == open
    }
}
