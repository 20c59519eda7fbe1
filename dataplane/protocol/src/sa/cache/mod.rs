//! One port's path cache, between callers and that port's [`Engine`](super::Engine).
//!
//! ```text
//!             age, an SM change, a restart,
//!             a failed connection, a rival for its LID            a lookup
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
    negative::Negatives,
    queries::Queries,
    table::{Entry, Standing, Table},
    waste::WasteLimiter,
};
pub use self::{
    key::LocalPort,
    queries::{Ticket, WaiterId},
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
    negatives: Negatives,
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
            negatives: Negatives::default(),
            queries: Queries::default(),
            checks: Checks::default(),
            waste: WasteLimiter::default(),
            counters: CacheCounters::default(),
        }
    }

    /// The cached answer. After `None`, call [`Cache::ask`].
    pub fn lookup(&mut self, now: Instant, query: &PathQuery) -> Option<Resolution> {
        let key = self.key(query);
        let (result, answer) = if let Some(slot) = self.table.find(&key) {
            self.table.mark_used(slot);
            let answer = match self.standing(now, self.table.get(slot)) {
                Standing::Fresh => Answer::Cache,
                Standing::Due if self.checks.is_sa_silent(now) => Answer::Stale,
                _ => return None,
            };
            self.counters.hits += 1;
            self.counters.stale += u64::from(answer == Answer::Stale);
            (Ok(self.table.get(slot).path), answer)
        } else if self.negatives.contains(now, self.settings.negative_age, &key) {
            self.counters.negative_hits += 1;
            (Err(PathError::NoPath), Answer::Cache)
        } else {
            return None;
        };
        let (queued, flight) = (Duration::ZERO, Duration::ZERO);
        Some(Resolution { result, answer, submitted: now, queued, flight, attempts: 0 })
    }

    /// The query's entry. It does not count as a lookup.
    pub fn peek(&self, now: Instant, query: &PathQuery) -> Option<CachedPath> {
        Some(self.describe(now, self.table.get(self.table.find(&self.key(query))?)))
    }

    /// Whether a `path` that a caller got earlier for `query` is still valid.
    pub fn validity(&self, now: Instant, query: &PathQuery, path: &PathRecord) -> Validity {
        let entry = self.table.find(&self.key(query)).map(|slot| self.table.get(slot));
        match entry.filter(|entry| entry.path == *path).map(|entry| self.standing(now, entry)) {
            Some(Standing::Fresh) => Validity::Fresh,
            Some(Standing::Due) => Validity::Due,
            _ => Validity::Revoked,
        }
    }

    /// Reports a failure on this query's path. All paths to its destination, in every class, are
    /// checked before they are served again.
    pub fn doubt(&mut self, query: &PathQuery) {
        let key = self.key(query);
        let other = self.table.find(&key).and_then(|at| key.counterpart(&self.table.get(at).path));
        for key in [Some(key), other].iter().flatten() {
            for slot in self.table.find_in_every_class(key.destination) {
                self.table.demote(slot, Standing::Doubted);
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
        self.negatives = Negatives::default();
        self.epoch += 1;
    }

    /// Another subnet manager has taken over, or the same one has started again. It may have moved
    /// any LID.
    pub fn handle_sm_change(&mut self, now: Instant) {
        self.table.make_all_due();
        self.negatives = Negatives::default();
        self.checks.handle_sm_change(now);
    }

    /// Drops the paths that match, and every negative entry. Returns how many paths were dropped.
    pub fn flush(&mut self, now: Instant, mut matches: impl FnMut(&CachedPath) -> bool) -> usize {
        let mut table = std::mem::take(&mut self.table);
        let dropped = table.remove_if(|entry| matches(&self.describe(now, entry)));
        self.table = table;
        self.counters.invalidated += dropped as u64;
        self.negatives = Negatives::default();
        dropped
    }

    /// Up to `limit` paths from the position `start`, and the position of the next. A path that
    /// stays in the cache keeps its position.
    pub fn paths(&self, now: Instant, start: u32, limit: usize) -> (Vec<CachedPath>, Option<u32>) {
        let mut entries = self.table.iter_from(start);
        let page = entries.by_ref().take(limit).map(|(_, entry)| self.describe(now, entry));
        (page.collect(), entries.next().map(|(slot, _)| slot))
    }

    /// Adds a path from a snapshot. It is checked before it is served.
    pub fn restore(&mut self, now: Instant, saved: &CachedPath) -> bool {
        let checked = now.checked_sub(saved.age).unwrap_or(now);
        let usable = self.settings.by_service_id || saved.query.service_id == 0;
        if !usable || !self.local.is_source_of(&saved.path) {
            return false;
        }
        let key = self.key(&saved.query);
        self.doubt_rivals(key, &saved.path);
        let rival = key.counterpart(&saved.path).and_then(|other| self.table.find(&other));
        let is_taken = self.adopt(&saved.query, saved.path, checked, Standing::Due);
        // A snapshot does not record which paths were contradicted, so assume the older of two that
        // conflict.
        if let Some((own, rival)) = self.table.find(&key).zip(rival).filter(|_| is_taken) {
            let older = if self.table.get(rival).checked < checked { rival } else { own };
            self.table.demote(older, Standing::Contradicted);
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
            Some(then) => self.adopt(&query, path, then, self.standing_by_age(now, then)),
            None => self.adopt(&query, path, now, Standing::Due),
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
    fn doubt_rivals(&mut self, key: Key, saved: &PathRecord) {
        // Compare only the fields that a route file has.
        let route = |it: &PathRecord| {
            (it.destination_lid, it.destination_gid, it.service_level, it.mtu_code, it.rate_code)
        };
        for key in [Some(key), key.counterpart(saved)].iter().flatten() {
            if let Some(slot) = self.table.find(key)
                && self.table.get(slot).standing == Standing::Fresh
                && route(&self.table.get(slot).path) != route(saved)
            {
                self.table.demote(slot, Standing::Doubted);
            }
        }
    }

    /// Adds a path from a file or a snapshot. It never replaces, contradicts or evicts another.
    fn adopt(
        &mut self,
        query: &PathQuery,
        path: PathRecord,
        checked: Instant,
        standing: Standing,
    ) -> bool {
        let key = self.key(query);
        let fits = self.table.len() < self.settings.max_paths
            && key.leads_to(&path)
            && self.local.is_source_of(&path)
            && self.table.find(&key).is_none();
        if fits {
            self.table.insert(key, path, checked, standing);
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
        let standing = self.standing_by_age(now, asked);
        let path = match result {
            Ok(path) if key.leads_to(path) => Some(*path),
            Err(PathError::NoPath) => None,
            _ => return,
        };
        if let Some(slot) = self.table.find(&key) {
            if path == Some(self.table.get(slot).path) {
                return self.table.confirm(slot, asked, standing);
            }
            self.table.remove(slot);
            self.counters.corrected += 1;
        }
        let Some(path) = path else { return self.negatives.insert(now, key) };
        self.checks.handle_new_path(asked, &path);
        for key in [Some(key), key.counterpart(&path)].iter().flatten() {
            self.negatives.remove(key);
        }
        // After a host has moved, the path may already be cached under its other address only.
        if let Some(twin) = key.counterpart(&path).and_then(|other| self.table.find(&other))
            && self.table.get(twin).path == path
        {
            self.table.index(&key, twin);
            return self.table.confirm(twin, asked, standing);
        }
        if self.settings.max_paths == 0 {
            return;
        }
        self.contradict_former_lid(&path);
        self.make_room(1);
        // If two paths share a LID or a GID, one is stale, unless a port has several LIDs or GUIDs.
        if let Some(rival) = self.table.insert(key, path, asked, standing) {
            self.table.demote(rival, Standing::Contradicted);
        }
    }

    /// Marks a moved host's old paths as contradicted, in every class. LIDs within one LMC range
    /// belong to one port.
    fn contradict_former_lid(&mut self, path: &PathRecord) {
        let (gid, lmc) = (path.destination_gid, self.local.lmc.min(7));
        let differs = |lid: Lid| lid.0 >> lmc != path.destination_lid.0 >> lmc;
        if path.is_in_subnet() && self.table.host(gid).is_some_and(|host| differs(host.lid)) {
            for slot in self.table.find_in_every_class(Destination::Gid(gid)) {
                if differs(self.table.get(slot).path.destination_lid) {
                    self.table.demote(slot, Standing::Contradicted);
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
            due: self.standing(now, entry) != Standing::Fresh,
        }
    }
}

#[cfg(test)]
mod tests;
