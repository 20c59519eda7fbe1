//! What any of the soak's processes holds while it is at rest.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use sqlx::{
    ConnectOptions, Connection, FromRow,
    sqlite::{SqliteConnectOptions, SqliteRow},
};

use crate::harness::{Metrics, anonymous_memory};

/// The store opens its five connections as it needs them, and each has up to three files. The inbox
/// opens its two when it first stores a message, which may be after the warm-up.
const MAX_DATABASE_DESCRIPTORS: u64 = 5 * 3 + 2;
/// The threads of these pools come and go, within their own bounds.
const POOLS: [&str; 2] = ["weftd-api", "sqlx"];
/// These have a series for each method, code, kind or user that has occurred.
const LAZY_SERIES: [&str; 3] = ["weft_grpc_", "weft_events_total", "weft_sa_user_"];
/// How much a size may grow in the second half of a long run, which does as much work as the first.
const MAX_GROWTH: f64 = 0.05;

#[derive(Clone)]
pub(super) struct Footprint {
    /// These may never be more than after the warm-up.
    pub(super) counts: BTreeMap<&'static str, u64>,
    /// In KiB. These grow until the process's bounded tables are full.
    pub(super) sizes: BTreeMap<&'static str, u64>,
    database_descriptors: u64,
    /// What the other descriptors lead to, for a failure's message.
    files: Vec<PathBuf>,
}

impl Footprint {
    pub(super) fn read(pid: u32, metrics: Option<&Metrics>) -> Self {
        let entries = |folder| {
            let entries = fs::read_dir(format!("/proc/{pid}/{folder}")).unwrap();
            entries.map(|entry| entry.unwrap().path())
        };
        let (database, others): (Vec<_>, Vec<_>) = entries("fd")
            .filter_map(|descriptor| fs::read_link(descriptor).ok())
            .partition(|file| file.to_string_lossy().contains(".db"));
        let threads = entries("task")
            .filter_map(|thread| fs::read_to_string(thread.join("comm")).ok())
            .filter(|name| !POOLS.iter().any(|pool| name.starts_with(pool)));
        let mut counts = BTreeMap::from([
            ("descriptors", others.len() as u64),
            ("threads", threads.count() as u64),
        ]);
        if let Some(metrics) = metrics {
            let is_fixed = |series: &&str| !LAZY_SERIES.iter().any(|lazy| series.starts_with(lazy));
            let series = metrics.series().map(|(series, _)| series).filter(is_fixed);
            counts.insert("metric series", series.count() as u64);
        }
        let sizes = BTreeMap::from([("anonymous memory", anonymous_memory(pid) >> 10)]);
        Self { counts, sizes, database_descriptors: database.len() as u64, files: others }
    }

    pub(super) fn excess(&self, first: &Self, more_descriptors: u64) -> Vec<String> {
        let limits = self.counts.iter().map(|(&name, &count)| {
            let allowance = if name == "descriptors" { more_descriptors } else { 0 };
            (name, count, first.counts[name] + allowance)
        });
        limits
            .chain([("database descriptors", self.database_descriptors, MAX_DATABASE_DESCRIPTORS)])
            .filter_map(|(name, count, limit)| over(name, count, limit))
            .map(|problem| {
                format!("{problem}; open: {:?}; at first: {:?}", self.files, first.files)
            })
            .collect()
    }
}

/// The problem, if there is one.
pub(super) fn over(name: &str, count: u64, limit: u64) -> Option<String> {
    (count > limit).then(|| format!("{count} {name}, which is more than {limit}"))
}

pub(super) fn assert_flat_over_time(owner: &str, readings: &[Footprint]) {
    for name in readings[0].sizes.keys() {
        // At any one rest the allocator may be keeping a few MiB for later.
        let median_of_three = |first: usize| {
            let mut sizes = [0, 1, 2].map(|offset| readings[first + offset].sizes[name]);
            sizes.sort_unstable();
            sizes[1]
        };
        let [before, size] = [readings.len() / 2 - 1, readings.len() - 3].map(median_of_three);
        let is_flat = size as f64 <= before as f64 * (1.0 + MAX_GROWTH);
        assert!(is_flat, "{owner}: the {name} grew from {before} to {size} KiB in the second half");
    }
}

/// The one row that `sql` selects from the database in this state folder.
pub(super) async fn select<T>(folder: &Path, sql: &'static str) -> T
where
    T: for<'a> FromRow<'a, SqliteRow> + Send + Unpin,
{
    let file = SqliteConnectOptions::new().filename(folder.join("weft.db"));
    let mut database = file.read_only(true).connect().await.unwrap();
    let row = sqlx::query_as(sql).fetch_one(&mut database).await.unwrap();
    database.close().await.unwrap();
    row
}

/// In KiB: the database once its log is folded in, and that log. The stored tests of paths are left
/// out, since they take seven hours to reach their limit.
pub(super) async fn database_sizes(folder: &Path) -> [u64; 2] {
    let size = "SELECT (page_count - (SELECT count(*) FROM dbstat WHERE name GLOB 'path_reports*'))
                * page_size FROM pragma_page_count, pragma_page_size";
    let (bytes,): (u64,) = select(folder, size).await;
    [bytes >> 10, folder.join("weft.db-wal").metadata().unwrap().len() >> 10]
}
