//! The cache's settings, results and counters.

use std::time::{Duration, Instant};

use crate::sa::{PathError, PathQuery, PathRecord};

/// How a port keeps its paths.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CacheSettings {
    /// The most paths to keep. The default is 250,000, and 0 keeps none.
    pub max_paths: usize,
    /// The age from which a path is checked before it is served; never when `None`. The default is
    /// a minute.
    pub max_age: Option<Duration>,
    /// How long "no such path" is remembered. The default is 5 s.
    pub negative_age: Duration,
    /// Has no effect.
    #[deprecated = "a path is checked when it is asked for"]
    pub refresh_rate: u32,
    /// Whether queries with different service ids get paths of their own. It is off by default,
    /// since a path that was warmed without the job's service id would then be of no use.
    pub by_service_id: bool,
}

impl Default for CacheSettings {
    #[expect(deprecated, reason = "every field needs a value")]
    fn default() -> Self {
        Self {
            max_paths: 250_000,
            max_age: Some(Duration::from_secs(60)),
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
    /// It joined an equal query that was already in progress.
    Shared,
    /// A query was made for it.
    Sa,
    /// The cached path needed a check, which the SA did not answer in time. It may be wrong.
    Stale,
}

/// Whether a path that the cache returned earlier is still valid.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Validity {
    /// The cache would return the same path at once.
    Fresh,
    /// The cache would check it with the SA first.
    Due,
    /// The cache has dropped or replaced the path, or has evidence against it.
    Revoked,
}

/// The result of a path lookup, with its timing.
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
    /// Whether it is checked before it is next served.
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
    /// Paths that are checked before they are next served.
    pub due: usize,
    /// Changes whenever a path is added, removed or corrected.
    pub version: u64,
    /// Its counters.
    pub counters: CacheCounters,
}

/// A cache's counters. Each lookup is counted in exactly one of the first five.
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
    /// Of the misses, those whose query checks a cached path.
    pub refreshes: u64,
    /// Lookups that got [`Answer::Stale`].
    pub stale: u64,
    /// Paths that were replaced or dropped because the SA gave another answer.
    pub corrected: u64,
    /// Paths that were flushed, or dropped because the port changed.
    pub invalidated: u64,
    /// Paths that were dropped to make room.
    pub evicted: u64,
}
