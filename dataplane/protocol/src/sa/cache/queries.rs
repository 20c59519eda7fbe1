//! The cache's queries to the SA, and the callers that wait for each.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, VecDeque},
    time::{Duration, Instant},
};

use slab::Slab;

use super::{Answer, Cache, Resolution, key::Key, table::Freshness};
use crate::sa::{Completion, Engine, Outcome, PathError, PathQuery, QueryId, Request, Requester};

/// Identifies one of the cache's pending queries. It is the query's context in the engine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PendingId(usize);

/// Identifies a waiting caller.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct WaiterId {
    serial: u64,
    pending_id: PendingId,
}

struct Waiter<W> {
    caller: W,
    since: Instant,
    answer: Answer,
}

/// The user whose rate limit is charged if the query is wasted.
#[derive(Clone, Copy)]
struct ChargedUser(Option<u32>);

struct Pending<W> {
    key: Key,
    id: QueryId,
    epoch: u64,
    /// The requester that started the query.
    requester: Requester,
    /// Other requesters that wait for it. The query is sent on the earliest of all their turns.
    sharers: BTreeSet<Requester>,
    waiters: BTreeMap<u64, Waiter<W>>,
    /// If set, the query continues when no caller waits, to fill the cache.
    detached: bool,
    bypass: bool,
    charged_user: Option<ChargedUser>,
}

pub(super) struct Queries<W> {
    pending: Slab<Pending<W>>,
    /// The queries that an equal lookup may join.
    open: HashMap<Key, PendingId>,
    resolutions: VecDeque<(W, Resolution)>,
    next_serial: u64,
}

impl<W> Default for Queries<W> {
    fn default() -> Self {
        let (pending, open, resolutions, next_serial) = Default::default();
        Self { pending, open, resolutions, next_serial }
    }
}

impl<W> Cache<W> {
    /// After a miss: waits for an equal query, or starts one.
    pub fn ask(
        &mut self,
        now: Instant,
        engine: &mut Engine<PendingId>,
        requester: Requester,
        query: &PathQuery,
        caller: W,
    ) -> WaiterId {
        let key = self.key(query);
        let (pending_id, answer) = self.join_or_start(now, engine, requester, key);
        let waiter = self.wait(pending_id, Waiter { caller, since: now, answer });
        if self.table.find(&key).is_some() {
            self.checks.add_waiter(now, waiter);
        }
        waiter
    }

    /// Like [`Cache::ask`], for a caller that does not wait and will look the path up again later.
    pub fn prefetch(
        &mut self,
        now: Instant,
        engine: &mut Engine<PendingId>,
        requester: Requester,
        query: &PathQuery,
    ) {
        let (pending_id, _) = self.join_or_start(now, engine, requester, self.key(query));
        self.queries.pending[pending_id.0].detached = true;
    }

    /// After a miss: how long this user must wait before it may start the query. Checking a cached
    /// path and joining a query never wait.
    pub fn miss_delay(&self, now: Instant, user: Option<u32>, query: &PathQuery) -> Duration {
        let key = self.key(query);
        let is_new = self.table.find(&key).is_none() && !self.queries.open.contains_key(&key);
        if is_new { self.waste.delay(now, user) } else { Duration::ZERO }
    }

    /// After `ask` or `prefetch`: charges this user if the query is wasted, even if it has
    /// disconnected by then.
    pub fn charge_to(&mut self, user: Option<u32>, query: &PathQuery) {
        if let Some(&pending_id) = self.queries.open.get(&self.key(query)) {
            self.queries.pending[pending_id.0].charged_user.get_or_insert(ChargedUser(user));
        }
    }

    /// Starts a separate query, whatever the cache holds. Its answer is cached.
    pub fn bypass(
        &mut self,
        now: Instant,
        engine: &mut Engine<PendingId>,
        requester: Requester,
        query: &PathQuery,
        caller: W,
    ) -> WaiterId {
        self.counters.bypassed += 1;
        let pending_id = self.start(now, engine, requester, self.key(query), true);
        self.wait(pending_id, Waiter { caller, since: now, answer: Answer::Sa })
    }

    /// The caller has gone. Its query is cancelled if nobody else wants it.
    pub fn cancel(&mut self, now: Instant, engine: &mut Engine<PendingId>, waiter: WaiterId) {
        if let Some(pending) = self.queries.pending.get_mut(waiter.pending_id.0)
            && pending.waiters.remove(&waiter.serial).is_some()
            && pending.waiters.is_empty()
            && !pending.detached
        {
            engine.cancel(now, pending.id);
            self.close(waiter.pending_id);
        }
    }

    pub fn handle_completion(
        &mut self,
        now: Instant,
        engine: &mut Engine<PendingId>,
        end: Completion<PendingId>,
    ) {
        let pending_id = end.context;
        let Some(pending) = self.queries.pending.get_mut(pending_id.0) else { return };
        let outdated = pending.epoch != self.epoch;
        if outdated && matches!(end.outcome, Outcome::Answered(_)) && !pending.waiters.is_empty() {
            let request = Request::path(self.local.gid, &pending.key.query(&self.local));
            pending.id = engine.submit(now, request, pending.requester, pending_id);
            pending.sharers.iter().for_each(|&sharer| engine.share(pending.id, sharer));
            pending.epoch = self.epoch;
            return;
        }

        self.close(pending_id);
        let Pending { key, waiters, bypass, charged_user, .. } =
            self.queries.pending.remove(pending_id.0);
        // These outcomes are local, and say nothing about the SA.
        let is_local = matches!(end.outcome, Outcome::QueueFull | Outcome::Cancelled);
        let has_reply = matches!(end.outcome, Outcome::Answered(_));
        let (mut result, sent) = (end.outcome.into_path(), end.submitted + end.queued);
        let is_answer = matches!(result, Ok(_) | Err(PathError::NoPath));
        if is_answer {
            self.checks.handle_answer(now);
        }
        if let Some(ChargedUser(user)) = charged_user
            && has_reply
            && self.is_waste(&key, &result)
        {
            self.waste.take(now, user);
        }
        if !outdated {
            self.learn(now, sent, key, &result);
        }
        let mut fallback = None;
        if !is_answer
            && !bypass
            && !waiters.is_empty()
            && let Some(entry_id) = self.table.find(&key)
        {
            let entry = self.table.get(entry_id);
            let (path, checked, freshness) =
                (entry.path, entry.checked, self.freshness(now, entry));
            if freshness == Freshness::Suspect && !is_local {
                // The SA is unavailable, and refusing the path would cut off a peer that has only
                // restarted.
                self.table.confirm(entry_id, checked, Freshness::Due);
            }
            let may_serve = match freshness {
                Freshness::Fresh => true,
                Freshness::Due => !is_local || self.checks.is_sa_silent(now),
                Freshness::Suspect => !is_local,
                Freshness::Contradicted => false,
            };
            if may_serve {
                (result, fallback) =
                    (Ok(path), Some(self.count_fallback(freshness, waiters.len())));
            }
        }

        for Waiter { caller, since, answer } in waiters.into_values() {
            let queued = sent.saturating_duration_since(since);
            let flight = (sent + end.flight).saturating_duration_since(since + queued);
            let (result, attempts) = (result.clone(), end.attempts);
            let answer = fallback.unwrap_or(answer);
            let end = Resolution { result, answer, submitted: since, queued, flight, attempts };
            self.queries.resolutions.push_back((caller, end));
        }
    }

    pub fn poll_resolution(&mut self) -> Option<(W, Resolution)> {
        self.queries.resolutions.pop_front()
    }

    /// The query that a caller waits for, or `None` if it no longer waits.
    pub(super) fn query_of(&self, waiter: WaiterId) -> Option<QueryId> {
        let pending = self.queries.pending.get(waiter.pending_id.0)?;
        pending.waiters.contains_key(&waiter.serial).then_some(pending.id)
    }

    /// Serves a waiting caller the cached path, unless there is evidence against it. The check
    /// continues. Returns false if the caller keeps waiting, or had already gone.
    pub(super) fn stop_waiting(&mut self, now: Instant, waiter: WaiterId) -> bool {
        let Some(pending) = self.queries.pending.get(waiter.pending_id.0) else { return false };
        let Some(entry_id) = self.table.find(&pending.key) else { return false };
        let (path, freshness) =
            (self.table.get(entry_id).path, self.freshness(now, self.table.get(entry_id)));
        if freshness > Freshness::Due {
            return false;
        }
        let pending = &mut self.queries.pending[waiter.pending_id.0];
        let Some(Waiter { caller, since, .. }) = pending.waiters.remove(&waiter.serial) else {
            return false;
        };
        pending.detached = true;
        let (result, answer) = (Ok(path), self.count_fallback(freshness, 1));
        let (queued, flight) = (Duration::ZERO, now.saturating_duration_since(since));
        let end = Resolution { result, answer, submitted: since, queued, flight, attempts: 0 };
        self.queries.resolutions.push_back((caller, end));
        true
    }

    /// Counts callers that are served the cached path. It is not stale if another query has
    /// confirmed it meanwhile.
    fn count_fallback(&mut self, freshness: Freshness, callers: usize) -> Answer {
        if freshness == Freshness::Fresh {
            return Answer::Cache;
        }
        self.counters.stale += callers as u64;
        Answer::Stale
    }

    fn join_or_start(
        &mut self,
        now: Instant,
        engine: &mut Engine<PendingId>,
        requester: Requester,
        key: Key,
    ) -> (PendingId, Answer) {
        let Some(&pending_id) = self.queries.open.get(&key) else {
            let pending_id = self.start(now, engine, requester, key, false);
            self.queries.open.insert(key, pending_id);
            self.counters.misses += 1;
            self.counters.refreshes += u64::from(self.table.find(&key).is_some());
            return (pending_id, Answer::Sa);
        };
        // Otherwise this requester would wait behind the whole backlog of the one that asked first.
        let pending = &mut self.queries.pending[pending_id.0];
        if requester != pending.requester && pending.sharers.insert(requester) {
            engine.share(pending.id, requester);
        }
        self.counters.shared += 1;
        (pending_id, Answer::Shared)
    }

    fn start(
        &mut self,
        now: Instant,
        engine: &mut Engine<PendingId>,
        requester: Requester,
        key: Key,
        bypass: bool,
    ) -> PendingId {
        let vacancy = self.queries.pending.vacant_entry();
        let pending_id = PendingId(vacancy.key());
        let request = Request::path(self.local.gid, &key.query(&self.local));
        let id = engine.submit(now, request, requester, pending_id);
        let (epoch, (sharers, waiters, detached, charged_user)) = (self.epoch, Default::default());
        vacancy.insert(Pending {
            key,
            id,
            epoch,
            requester,
            sharers,
            waiters,
            detached,
            bypass,
            charged_user,
        });
        pending_id
    }

    fn wait(&mut self, pending_id: PendingId, waiter: Waiter<W>) -> WaiterId {
        let serial = self.queries.next_serial;
        self.queries.next_serial += 1;
        self.queries.pending[pending_id.0].waiters.insert(serial, waiter);
        WaiterId { serial, pending_id }
    }

    /// Stops later lookups from joining this query.
    fn close(&mut self, pending_id: PendingId) {
        let key = self.queries.pending[pending_id.0].key;
        if self.queries.open.get(&key) == Some(&pending_id) {
            self.queries.open.remove(&key);
        }
    }
}
