//! One port's path cache, between callers and that port's [`Engine`](super::Engine).
//!
//! ```text
//!             age, an SM change, a restart,
//!             a failed connection, a LID conflict                 a lookup
//! reply ─▶ fresh ───────────────────────────────────▶ not fresh ──────────▶ a query
//!            ▲                                                                 │
//!            └────────── the same path ◀───────────────────────────────────────┴─▶ replaced, or dropped
//! ```

mod checks;
mod key;
mod negative;
mod queries;
mod table;
mod types;
mod waste;

use std::time::{Duration, Instant};

use self::{
    checks::Checks,
    key::Key,
    negative::NegativeCache,
    queries::Queries,
    table::{Entry, Freshness, Table},
    waste::WasteLimiter,
};
pub use self::{
    key::LocalPort,
    queries::{PendingId, WaiterId},
    types::{Answer, CacheCounters, CacheSettings, CacheStatus, CachedPath, Resolution, Validity},
};
use super::{Destination, Lid, PKey, PathError, PathQuery, PathRecord};

/// `W` is a caller that waits. Pass each of the engine's completions to `handle_completion`, then
/// drain `poll_resolution`, and call `handle_timeout` at `poll_timeout`.
pub struct Cache<W> {
    settings: CacheSettings,
    local: LocalPort,
    /// Counts changes of `local`. An answer to a query from an earlier epoch is not cached.
    epoch: u64,
    table: Table,
    negatives: NegativeCache,
    queries: Queries<W>,
    checks: Checks,
    waste: WasteLimiter,
    counters: CacheCounters,
}

impl<W> Cache<W> {
    pub fn new(settings: CacheSettings) -> Self {
        Self {
            settings,
            local: LocalPort::default(),
            epoch: 0,
            table: Table::default(),
            negatives: NegativeCache::default(),
            queries: Queries::default(),
            checks: Checks::default(),
            waste: WasteLimiter::default(),
            counters: CacheCounters::default(),
        }
    }

    /// Returns the cached answer. After `None`, call [`Cache::ask`].
    pub fn lookup(&mut self, now: Instant, query: &PathQuery) -> Option<Resolution> {
        let key = self.key(query);
        let (result, answer) = if let Some(entry_id) = self.table.find(&key) {
            self.table.mark_used(entry_id);
            let answer = match self.freshness(now, self.table.get(entry_id)) {
                Freshness::Fresh => Answer::Cache,
                Freshness::Due if self.checks.is_sa_silent(now) => Answer::Stale,
                _ => return None,
            };
            self.counters.hits += 1;
            self.counters.stale += u64::from(answer == Answer::Stale);
            (Ok(self.table.get(entry_id).path), answer)
        } else if self.negatives.contains(now, self.settings.negative_age, &key) {
            self.counters.negative_hits += 1;
            (Err(PathError::NoPath), Answer::Cache)
        } else {
            return None;
        };
        let (queued, flight) = (Duration::ZERO, Duration::ZERO);
        Some(Resolution { result, answer, submitted: now, queued, flight, attempts: 0 })
    }

    /// The query's cached path. This does not count as a lookup.
    pub fn peek(&self, now: Instant, query: &PathQuery) -> Option<CachedPath> {
        Some(self.describe(now, self.table.get(self.table.find(&self.key(query))?)))
    }

    /// Whether a `path` that a caller got earlier for `query` is still valid.
    pub fn validity(&self, now: Instant, query: &PathQuery, path: &PathRecord) -> Validity {
        let entry = self.table.find(&self.key(query)).map(|entry_id| self.table.get(entry_id));
        match entry.filter(|entry| entry.path == *path).map(|entry| self.freshness(now, entry)) {
            Some(Freshness::Fresh) => Validity::Fresh,
            Some(Freshness::Due) => Validity::Due,
            _ => Validity::Revoked,
        }
    }

    /// Reports a failure on this query's path. All paths to its destination, in every class, are
    /// checked before they are served again.
    pub fn doubt(&mut self, query: &PathQuery) {
        let key = self.key(query);
        let other = self.table.find(&key).and_then(|at| key.counterpart(&self.table.get(at).path));
        for key in [Some(key), other].iter().flatten() {
            for entry_id in self.table.find_in_every_class(key.destination) {
                self.table.demote(entry_id, Freshness::Suspect);
            }
        }
    }

    pub fn set_settings(&mut self, settings: CacheSettings) {
        self.settings = settings;
        self.make_room(0);
    }

    /// Drops the paths that a change of the port's addresses affects. A port without a LID is being
    /// reconfigured, so its paths are kept until it has one again.
    pub fn set_local(&mut self, local: &LocalPort) {
        if local.lid.0 == 0 || *local == self.local {
            return;
        }
        let old = std::mem::replace(&mut self.local, local.clone());
        let rekeyed = old.pkeys.iter().filter(|&&key| old.member_key(key) != local.member_key(key));
        let rekeyed: Vec<_> = rekeyed.copied().map(PKey::partition).collect();
        let dropped = self.table.remove_if(|entry| {
            entry.path.source_gid != local.gid
                || !local.has_lid(entry.path.source_lid)
                || rekeyed.contains(&entry.class.partition)
        });
        self.counters.invalidated += dropped as u64;
        self.negatives = NegativeCache::default();
        self.epoch += 1;
    }

    /// Another subnet manager has taken over, or the same one has started again. It may have moved
    /// any LID.
    pub fn handle_sm_change(&mut self, now: Instant) {
        self.table.make_all_due();
        self.negatives = NegativeCache::default();
        self.checks.handle_sm_change(now);
    }

    /// Drops the paths that match, and every negative entry. Returns how many paths were dropped.
    pub fn flush(&mut self, now: Instant, mut matches: impl FnMut(&CachedPath) -> bool) -> usize {
        let mut table = std::mem::take(&mut self.table);
        let dropped = table.remove_if(|entry| matches(&self.describe(now, entry)));
        self.table = table;
        self.counters.invalidated += dropped as u64;
        self.negatives = NegativeCache::default();
        dropped
    }

    /// Up to `limit` paths from the position `start`, and the position of the next. A path that
    /// stays in the cache keeps its position.
    pub fn paths(&self, now: Instant, start: u32, limit: usize) -> (Vec<CachedPath>, Option<u32>) {
        let mut entries = self.table.iter_from(start);
        let page = entries.by_ref().take(limit).map(|(_, entry)| self.describe(now, entry));
        (page.collect(), entries.next().map(|(entry_id, _)| entry_id))
    }

    /// Adds a path from a snapshot. It is checked before it is served.
    pub fn restore(&mut self, now: Instant, saved: &CachedPath) -> bool {
        let checked = now.checked_sub(saved.age).unwrap_or(now);
        let usable = self.settings.by_service_id || saved.query.service_id == 0;
        if !usable || !self.local.is_source_of(&saved.path) {
            return false;
        }
        let key = self.key(&saved.query);
        self.suspect_conflicts(key, &saved.path);
        let conflict = key.counterpart(&saved.path).and_then(|other| self.table.find(&other));
        let is_taken = self.import(&saved.query, saved.path, checked, Freshness::Due);
        // A snapshot does not record which paths were contradicted, so assume the older of two that
        // conflict.
        if let Some((own, conflict)) = self.table.find(&key).zip(conflict).filter(|_| is_taken) {
            let older = if self.table.get(conflict).checked < checked { conflict } else { own };
            self.table.demote(older, Freshness::Contradicted);
        }
        is_taken
    }

    /// Adds a path that the subnet manager published `age` ago, as if the SA had returned it then.
    pub fn preload(&mut self, now: Instant, path: PathRecord, age: Duration) -> bool {
        let query = PathQuery {
            pkey: Some(path.pkey),
            source_lid: Some(path.source_lid),
            ..PathQuery::new(Destination::Lid(path.destination_lid))
        };
        match now.checked_sub(age) {
            Some(then) => self.import(&query, path, then, self.freshness_by_age(now, then)),
            None => self.import(&query, path, now, Freshness::Due),
        }
    }

    pub fn status(&self) -> CacheStatus {
        CacheStatus {
            paths: self.table.len(),
            negative: self.negatives.len(),
            due: self.table.due(),
            version: self.table.version(),
            counters: self.counters,
        }
    }

    fn key(&self, query: &PathQuery) -> Key {
        Key::new(query, &self.local, self.settings.by_service_id)
    }

    /// If a route file and a snapshot disagree, either may be out of date, so the SA must decide.
    fn suspect_conflicts(&mut self, key: Key, saved: &PathRecord) {
        // Compare only the fields that a route file has.
        let route = |it: &PathRecord| {
            (it.destination_lid, it.destination_gid, it.service_level, it.mtu_code, it.rate_code)
        };
        for key in [Some(key), key.counterpart(saved)].iter().flatten() {
            if let Some(entry_id) = self.table.find(key)
                && self.table.get(entry_id).freshness == Freshness::Fresh
                && route(&self.table.get(entry_id).path) != route(saved)
            {
                self.table.demote(entry_id, Freshness::Suspect);
            }
        }
    }

    /// Adds a path from a file or a snapshot. It never replaces, contradicts or evicts another.
    fn import(
        &mut self,
        query: &PathQuery,
        path: PathRecord,
        checked: Instant,
        freshness: Freshness,
    ) -> bool {
        let key = self.key(query);
        let fits = self.table.len() < self.settings.max_paths
            && key.leads_to(&path)
            && self.local.is_source_of(&path)
            && self.table.find(&key).is_none();
        if fits {
            self.table.insert(key, path, checked, freshness);
        }
        fits
    }

    /// Records the SA's answer to a query that was sent at `asked`.
    fn learn(
        &mut self,
        now: Instant,
        asked: Instant,
        key: Key,
        result: &Result<PathRecord, PathError>,
    ) {
        let freshness = self.freshness_by_age(now, asked);
        let path = match result {
            Ok(path) if key.leads_to(path) => Some(*path),
            Err(PathError::NoPath) => None,
            _ => return,
        };
        if let Some(entry_id) = self.table.find(&key) {
            if path == Some(self.table.get(entry_id).path) {
                return self.table.confirm(entry_id, asked, freshness);
            }
            self.table.remove(entry_id);
            self.counters.corrected += 1;
        }
        let Some(path) = path else { return self.negatives.insert(now, key) };
        self.checks.handle_new_path(asked, &path);
        for key in [Some(key), key.counterpart(&path)].iter().flatten() {
            self.negatives.remove(key);
        }
        // After a host has moved, the path may already be cached under its other address only.
        if let Some(duplicate) = key.counterpart(&path).and_then(|other| self.table.find(&other))
            && self.table.get(duplicate).path == path
        {
            self.table.index(&key, duplicate);
            return self.table.confirm(duplicate, asked, freshness);
        }
        if self.settings.max_paths == 0 {
            return;
        }
        self.contradict_former_lid(&path);
        self.make_room(1);
        // If two paths share a LID or a GID, one is stale, unless a port has several LIDs or GUIDs.
        if let Some(conflict) = self.table.insert(key, path, asked, freshness) {
            self.table.demote(conflict, Freshness::Contradicted);
        }
    }

    /// Marks a moved host's old paths as contradicted, in every class. LIDs within one LMC range
    /// belong to one port.
    fn contradict_former_lid(&mut self, path: &PathRecord) {
        let (gid, lmc) = (path.destination_gid, self.local.lmc.min(7));
        let differs = |lid: Lid| lid.0 >> lmc != path.destination_lid.0 >> lmc;
        if path.is_in_subnet() && self.table.host(gid).is_some_and(|host| differs(host.lid)) {
            for entry_id in self.table.find_in_every_class(Destination::Gid(gid)) {
                if differs(self.table.get(entry_id).path.destination_lid) {
                    self.table.demote(entry_id, Freshness::Contradicted);
                }
            }
        }
    }

    fn make_room(&mut self, paths: usize) {
        while self.table.len() > self.settings.max_paths.saturating_sub(paths) {
            self.table.evict();
            self.counters.evicted += 1;
        }
    }

    fn describe(&self, now: Instant, entry: &Entry) -> CachedPath {
        CachedPath {
            query: entry.key().query(&self.local),
            path: entry.path,
            age: now.saturating_duration_since(entry.checked),
            due: self.freshness(now, entry) != Freshness::Fresh,
        }
    }
}

#[cfg(test)]
mod tests;
