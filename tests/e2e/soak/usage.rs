//! What a daemon holds while it is at rest.

use std::{collections::BTreeMap, fs};

use sqlx::{ConnectOptions, Connection, sqlite::SqliteConnectOptions};
use weft_proto::v1::Transport;

use super::{LONG, Plan, heap};
use crate::{
    harness::{Daemon, Metrics},
    roce::here,
};

/// The store opens its five connections as it needs them, and each has up to three files.
const MAX_DATABASE_DESCRIPTORS: u64 = 15;
/// The threads of these pools come and go, within their own bounds.
const POOLS: [&str; 2] = ["weftd-api", "sqlx"];
/// These have a series for each method, code, kind or user that has occurred.
const LAZY_SERIES: [&str; 3] = ["weft_grpc_", "weft_events_total", "weft_sa_user_"];
/// How much a size may grow in the second half of a long run, which does as much work as the first.
const MAX_GROWTH: f64 = 0.05;

#[derive(Clone)]
pub(super) struct Usage {
    /// These may never be more than after the warm-up.
    pub(super) counts: BTreeMap<&'static str, u64>,
    /// In KiB. These grow until the daemon's bounded tables are full.
    pub(super) sizes: BTreeMap<&'static str, u64>,
    pub(super) rows: Rows,
    pub(super) metrics: Metrics,
    database_descriptors: u64,
}

#[derive(Clone, Copy)]
pub(super) struct Rows {
    pub(super) connections: u64,
    pub(super) connections_ever: u64,
    pub(super) events: u64,
    /// Of the permission that has the most.
    pub(super) audit: u64,
}

impl Usage {
    pub(super) async fn read(daemon: &Daemon, transport: Transport) -> Self {
        let entries = |folder| {
            let entries = fs::read_dir(format!("/proc/{}/{folder}", daemon.pid())).unwrap();
            entries.map(|entry| entry.unwrap().path())
        };
        let (database, others): (Vec<_>, Vec<_>) = entries("fd")
            .filter_map(|descriptor| fs::read_link(descriptor).ok())
            .partition(|file| file.to_string_lossy().contains("weft.db"));
        let threads = entries("task")
            .filter_map(|thread| fs::read_to_string(thread.join("comm")).ok())
            .filter(|name| !POOLS.iter().any(|pool| name.starts_with(pool)));
        let threads = threads.count();
        let metrics = daemon.metrics().await;
        let is_fixed = |series: &&str| !LAZY_SERIES.iter().any(|lazy| series.starts_with(lazy));
        let series = metrics.series().map(|(series, _)| series).filter(is_fixed).count();
        let mut counts = BTreeMap::from([
            ("descriptors", others.len() as u64),
            ("threads", threads as u64),
            ("metric series", series as u64),
        ]);
        if transport == Transport::Verbs {
            counts.extend(kernel_objects().await);
        }

        let (rows, database_bytes) = read_database(daemon).await;
        let log_bytes = daemon.state_dir().join("weft.db-wal").metadata().unwrap().len();
        let sizes = BTreeMap::from([
            ("heap in use", heap::bytes_in_use(daemon).await >> 10),
            ("anonymous memory", daemon.anonymous_memory() >> 10),
            ("database", database_bytes >> 10),
            ("database's log", log_bytes >> 10),
        ]);
        Self { counts, sizes, rows, metrics, database_descriptors: database.len() as u64 }
    }

    pub(super) fn excess(&self, first: &Self, peers: u64) -> Vec<String> {
        // A peer keeps the stream that it has once needed.
        let streams = self.metrics.value("weft_streams", &[("lifetime", "persistent")]).unwrap();
        let limits = self.counts.iter().map(|(&name, &count)| {
            let allowance = if name == "descriptors" { streams as u64 } else { 0 };
            (name, count, first.counts[name] + allowance)
        });
        limits
            .chain([("database descriptors", self.database_descriptors, MAX_DATABASE_DESCRIPTORS)])
            .chain([("persistent streams", streams as u64, peers)])
            .filter(|(_, count, limit)| count > limit)
            .map(|(name, count, limit)| format!("{count} {name}, which is more than {limit}"))
            .collect()
    }
}

pub(super) fn assert_flat_over_time(plan: &Plan, readings: &[Usage]) {
    let last = readings.last().unwrap();
    assert!(last.rows.connections_ever > plan.history(), "no history had to be pruned");
    for name in last.sizes.keys().filter(|_| plan.length >= LONG) {
        // At any one rest the allocator may be keeping a few MiB for later.
        let median_of_three = |first: usize| {
            let mut sizes = [0, 1, 2].map(|offset| readings[first + offset].sizes[name]);
            sizes.sort_unstable();
            sizes[1]
        };
        let [before, size] = [readings.len() / 2 - 1, readings.len() - 3].map(median_of_three);
        let is_flat = size as f64 <= before as f64 * (1.0 + MAX_GROWTH);
        assert!(is_flat, "the {name} grew from {before} to {size} KiB in the second half");
    }
}

/// The kernel's own count of the daemon's RDMA objects.
async fn kernel_objects() -> Vec<(&'static str, u64)> {
    let kinds = [
        ("queue pairs", "qp"),
        ("memory regions", "mr"),
        ("protection domains", "pd"),
        ("completion queues", "cq"),
        ("rdma_cm ids", "cm_id"),
    ];
    let script = kinds.map(|(_, kind)| format!("rdma resource show {kind}")).join("; echo ==; ");
    // The kernel names the thread that made each, and the host has no other weftd.
    let (shown, owner) = (here(&script).await, " comm weft");
    let count = |((name, _), list): ((&'static str, &str), &str)| {
        assert!(list.contains(owner), "no {name} in {shown}");
        (name, list.matches(owner).count() as u64)
    };
    kinds.into_iter().zip(shown.split("==")).map(count).collect()
}

/// Its rows, and its size in bytes once the log is folded in.
async fn read_database(daemon: &Daemon) -> (Rows, u64) {
    let file = SqliteConnectOptions::new().filename(daemon.state_dir().join("weft.db"));
    let mut database = file.read_only(true).connect().await.unwrap();
    let query = sqlx::query_as(
        "SELECT (SELECT count(*) FROM connections),
                (SELECT coalesce(max(position), 0) FROM connections),
                (SELECT count(*) FROM events),
                (SELECT max(n) FROM (SELECT count(*) AS n FROM audit GROUP BY class)),
                (SELECT page_count * page_size FROM pragma_page_count, pragma_page_size)",
    );
    let (connections, connections_ever, events, audit, bytes) =
        query.fetch_one(&mut database).await.unwrap();
    database.close().await.unwrap();
    (Rows { connections, connections_ever, events, audit }, bytes)
}
