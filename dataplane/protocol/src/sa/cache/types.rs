//! What the cache is told, and what it tells.

use std::time::{Duration, Instant};

use crate::sa::{PathError, PathQuery, PathRecord};

/// How a port keeps its paths.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CacheSettings {
    /// The most paths to keep. The default is 250,000, and 0 keeps none.
    pub max_paths: usize,
    /// The age by which a path is due for a check; never when `None`. The default is an hour.
    pub max_age: Option<Duration>,
    /// How long "no such path" is remembered. The default is 5 s.
    pub negative_age: Duration,
    /// How many due paths are checked a second, one at a time. The default is 10, and 0 means 1.
    pub refresh_rate: u32,
    /// Whether queries with different service ids get paths of their own. It is off by default,
    /// since a path that was warmed without the job's service id would then be of no use.
    pub by_service_id: bool,
}

impl Default for CacheSettings {
    fn default() -> Self {
        Self {
            max_paths: 250_000,
            max_age: Some(Duration::from_secs(3600)),
            negative_age: Duration::from_secs(5),
            refresh_rate: 10,
            by_service_id: false,
        }
    }
}

/// Where an answer came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Answer {
    /// The cache had it.
    Cache,
    /// An equal query was under way already.
    Shared,
    /// A query was made for it.
    Sa,
}

/// The end of a path lookup, with its timing.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Resolution {
    /// The path, or why there is none.
    pub result: Result<PathRecord, PathError>,
    /// Where that came from.
    pub answer: Answer,
    /// When the lookup began.
    pub submitted: Instant,
    /// How long it waited for a credit.
    pub queued: Duration,
    /// How long it then waited for the SA.
    pub flight: Duration,
    /// How many MADs were sent for its query.
    pub attempts: u32,
}

/// A path in the cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CachedPath {
    /// The query that found it, and that checks it.
    pub query: PathQuery,
    /// The path.
    pub path: PathRecord,
    /// How long ago the SA gave it.
    pub age: Duration,
    /// Whether it awaits a check.
    pub due: bool,
}

impl CachedPath {
    /// A path to restore.
    pub fn new(query: PathQuery, path: PathRecord, age: Duration) -> Self {
        Self { query, path, age, due: true }
    }
}

/// A port's cache at one instant.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CacheStatus {
    /// Paths that it holds.
    pub paths: usize,
    /// Answers of "no such path" that it holds.
    pub negative: usize,
    /// Paths that await a check.
    pub due: usize,
    /// Changes whenever a path comes, goes or is corrected.
    pub version: u64,
    /// Its work so far.
    pub counters: CacheCounters,
}

/// A cache's work so far. Each lookup is counted in exactly one of the first five.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CacheCounters {
    /// Lookups answered with a cached path.
    pub hits: u64,
    /// Lookups answered with a cached "no such path".
    pub negative_hits: u64,
    /// Lookups that started a query.
    pub misses: u64,
    /// Lookups that joined a query under way.
    pub shared: u64,
    /// Lookups that asked not to use the cache.
    pub bypassed: u64,
    /// Queries made to check a due path.
    pub refreshes: u64,
    /// Paths that were replaced or dropped because the SA gave another answer.
    pub corrected: u64,
    /// Paths that were flushed, or dropped because the port changed.
    pub invalidated: u64,
    /// Paths that were dropped to make room.
    pub evicted: u64,
}
