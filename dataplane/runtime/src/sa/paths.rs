//! Reads and changes a port's cache as a whole.

use std::time::{Duration, Instant};

use weft_protocol::sa::{Cache, CachedPath, PathQuery, PathRecord};

use super::{Port, lock, port::Caller};

/// How many paths are added each time that the port is locked, since lookups wait for that lock.
const BATCH: usize = 1024;

impl Port {
    /// Up to `limit` cached paths from the position `start` (0 at first), and the position of the
    /// next if there are more. A path that stays cached throughout a listing is in it once.
    pub fn cached_paths(&self, start: u32, limit: usize) -> (Vec<CachedPath>, Option<u32>) {
        lock(&self.0.state).cache.paths(Instant::now(), start, limit)
    }

    /// Drops the paths that match, and every "no such path". Returns how many paths were dropped.
    /// The port is locked meanwhile, so `matches` must be quick and must not use it.
    pub fn flush(&self, matches: impl FnMut(&CachedPath) -> bool) -> usize {
        self.change_cache(|cache, now| cache.flush(now, matches))
    }

    /// Reports a failure on this query's path. All paths to its destination, in every class, are
    /// then checked against the SA before they are served again.
    pub fn doubt(&self, query: PathQuery) {
        self.change_cache(|cache, _| cache.doubt(&query));
    }

    /// Adds paths that [`Port::cached_paths`] gave earlier. Each is checked before it is
    /// served. Returns how many it took: it skips those that it has, those that do not
    /// start at the port's present addresses, and those that do not fit.
    pub fn restore(&self, paths: impl IntoIterator<Item = CachedPath>) -> usize {
        self.add(paths, |cache, now, path| cache.restore(now, &path))
    }

    /// Like [`Port::restore`], for paths that the subnet manager has published. They count as fresh.
    pub fn preload(&self, paths: impl IntoIterator<Item = PathRecord>) -> usize {
        self.preload_aged(paths, Duration::ZERO)
    }

    /// Like [`Port::preload`], for paths that were published `age` ago.
    pub fn preload_aged(
        &self,
        paths: impl IntoIterator<Item = PathRecord>,
        age: Duration,
    ) -> usize {
        self.add(paths, |cache, now, path| cache.preload(now, path, age))
    }

    /// The query's cached path. This does not count as a lookup.
    pub(crate) fn peek(&self, query: &PathQuery) -> Option<CachedPath> {
        lock(&self.0.state).cache.peek(Instant::now(), query)
    }

    /// Whether a `path` that a caller got earlier for `query` is still valid.
    #[cfg(feature = "rdma")]
    pub(crate) fn validity(
        &self,
        query: &PathQuery,
        path: &PathRecord,
    ) -> weft_protocol::sa::Validity {
        lock(&self.0.state).cache.validity(Instant::now(), query, path)
    }

    pub(super) fn change_cache<R>(
        &self,
        change: impl FnOnce(&mut Cache<Caller>, Instant) -> R,
    ) -> R {
        let result = change(&mut lock(&self.0.state).cache, Instant::now());
        self.0.wake.notify_one();
        result
    }

    fn add<P: Copy>(
        &self,
        paths: impl IntoIterator<Item = P>,
        add: impl Fn(&mut Cache<Caller>, Instant, P) -> bool,
    ) -> usize {
        let (mut paths, mut taken) = (paths.into_iter().fuse(), 0);
        loop {
            let batch: Vec<_> = paths.by_ref().take(BATCH).collect();
            if batch.is_empty() {
                return taken;
            }
            taken += self
                .change_cache(|cache, now| batch.iter().filter(|&&p| add(cache, now, p)).count());
        }
    }
}
