//! The SA's metrics, read from the engines at each scrape.

use std::future::ready;

use weft::sa::{CacheStatus, PortStatus, Requester};
use weft_base::{
    metrics,
    telemetry::{Metrics, metrics::Snapshot},
};

use super::Paths;

metrics! {
    /// 1 when the port can query its SA.
    SA_PORT_UP: gauge "weft_sa_port_up" [device, port, simulated];
    /// The most SA queries that may be in flight.
    SA_DEPTH: gauge "weft_sa_depth" [device, port, simulated];
    /// SA queries in flight.
    SA_IN_FLIGHT: gauge "weft_sa_in_flight" [device, port, simulated];
    /// SA queries that wait for their turn.
    SA_QUEUE_LENGTH: gauge "weft_sa_queue_length" [device, port, simulated];
    /// The setting `sa.queue_limit`, which each port has.
    SA_QUEUE_LIMIT: gauge "weft_sa_queue_limit" [];
    /// Ended queries: `answered` (with any status), `timed_out`, `send_failed`, `queue_full` or
    /// `cancelled`.
    SA_QUERIES: counter "weft_sa_queries_total" [device, port, simulated, outcome];
    /// Queries that were started, for the latest 32 users of the port. `user` is `uid:N`, `remote` or
    /// `weftd`.
    SA_USER_QUERIES: counter "weft_sa_user_queries_total" [device, port, simulated, user];
    /// Management datagrams (MADs) sent to the SA, retries included.
    SA_MADS_SENT: counter "weft_sa_mads_sent_total" [device, port, simulated];
    /// MADs sent again.
    SA_RETRIES: counter "weft_sa_retries_total" [device, port, simulated];
    /// Replies that said BUSY.
    SA_BUSY_REPLIES: counter "weft_sa_busy_replies_total" [device, port, simulated];
    /// Times that the subnet manager was found at another LID.
    SA_SM_CHANGES: counter "weft_sa_sm_changes_total" [device, port, simulated];
    /// Replies dropped as late, duplicate, unknown or malformed.
    SA_STRAY_REPLIES: counter "weft_sa_stray_replies_total" [device, port, simulated];
    /// The time from a query's first send to its end.
    SA_QUERY_SECONDS: histogram "weft_sa_query_seconds" [device, port, simulated];
    /// How long queries waited before their first send.
    SA_QUEUE_SECONDS: histogram "weft_sa_queue_seconds" [device, port, simulated];
    /// Cached paths.
    PATH_CACHE_PATHS: gauge "weft_path_cache_paths" [device, port, simulated];
    /// Cached paths that will be checked at their next use.
    PATH_CACHE_DUE_PATHS: gauge "weft_path_cache_due_paths" [device, port, simulated];
    /// Paths in the snapshot on disk.
    PATH_CACHE_SAVED_PATHS: gauge "weft_path_cache_saved_paths" [device, port, simulated];
    /// Remembered answers of no such path.
    PATH_CACHE_NEGATIVE_ENTRIES: gauge "weft_path_cache_negative_entries" [device, port, simulated];
    /// Lookups that a cached path answered.
    PATH_CACHE_HITS: counter "weft_path_cache_hits_total" [device, port, simulated];
    /// Lookups that a remembered answer of no such path answered.
    PATH_CACHE_NEGATIVE_HITS: counter "weft_path_cache_negative_hits_total" [device, port, simulated];
    /// Lookups that started a query.
    PATH_CACHE_MISSES: counter "weft_path_cache_misses_total" [device, port, simulated];
    /// Lookups that joined an equal query.
    PATH_CACHE_SHARED: counter "weft_path_cache_shared_total" [device, port, simulated];
    /// Lookups that asked to bypass the cache.
    PATH_CACHE_BYPASSES: counter "weft_path_cache_bypasses_total" [device, port, simulated];
    /// Misses that checked a cached path.
    PATH_CACHE_REFRESHES: counter "weft_path_cache_refreshes_total" [device, port, simulated];
    /// Cached paths that were found to be wrong.
    PATH_CACHE_CORRECTIONS: counter "weft_path_cache_corrections_total" [device, port, simulated];
    /// Lookups that got an unchecked path, because the SA did not answer in time.
    PATH_CACHE_STALE_ANSWERS: counter "weft_path_cache_stale_answers_total" [device, port, simulated];
    /// Paths dropped by a flush or by a change of the port.
    PATH_CACHE_INVALIDATIONS: counter "weft_path_cache_invalidations_total" [device, port, simulated];
    /// Paths dropped to make room.
    PATH_CACHE_EVICTIONS: counter "weft_path_cache_evictions_total" [device, port, simulated];
}

pub(super) fn export(metrics: &Metrics, control: Paths) {
    let queue_limit = control.layers().borrow().queue_limit();
    metrics.add_reading(move |snapshot| snapshot.add(SA_QUEUE_LIMIT, [], queue_limit));
    metrics.add_source("sa", move || ready(Some(read(&control))));
}

fn read(control: &Paths) -> Snapshot {
    let mut snapshot = Snapshot::default();
    for port in control.engines.ports() {
        let (status, number, simulated) =
            (port.status(), port.name().number.to_string(), port.is_simulated().to_string());
        let labels = [port.name().device.as_str(), &number, &simulated];
        add_engine(&mut snapshot, labels, &status);
        add_cache(&mut snapshot, labels, &status.cache);
        snapshot.add(PATH_CACHE_SAVED_PATHS, labels, control.snapshots.saved_paths(&port));
        for (user, queries) in port.users() {
            let user = match user {
                Requester::Process { uid, .. } => format!("uid:{uid}"),
                Requester::Local => "weftd".into(),
                _ => "remote".into(),
            };
            snapshot.add(SA_USER_QUERIES, [labels[0], &number, &simulated, &user], queries);
        }
    }
    snapshot
}

fn add_engine(snapshot: &mut Snapshot, labels: [&str; 3], status: &PortStatus) {
    let ([device, port, simulated], counters) = (labels, status.counters);
    snapshot.add(SA_PORT_UP, labels, status.problem.is_none());
    snapshot.add(SA_DEPTH, labels, status.depth);
    snapshot.add(SA_IN_FLIGHT, labels, status.in_flight);
    snapshot.add(SA_QUEUE_LENGTH, labels, status.queue_length);
    snapshot.add(SA_MADS_SENT, labels, counters.mads_sent);
    snapshot.add(SA_RETRIES, labels, counters.retries);
    snapshot.add(SA_BUSY_REPLIES, labels, counters.busy_replies);
    snapshot.add(SA_SM_CHANGES, labels, counters.sm_changes);
    snapshot.add(SA_STRAY_REPLIES, labels, counters.stray_replies);
    for (outcome, count) in [
        ("answered", counters.answered),
        ("timed_out", counters.timed_out),
        ("send_failed", counters.send_failed),
        ("queue_full", counters.queue_full),
        ("cancelled", counters.cancelled),
    ] {
        snapshot.add(SA_QUERIES, [device, port, simulated, outcome], count);
    }
    snapshot.add_histogram(SA_QUERY_SECONDS, labels, &status.flight_time);
    snapshot.add_histogram(SA_QUEUE_SECONDS, labels, &status.queue_time);
}

fn add_cache(snapshot: &mut Snapshot, labels: [&str; 3], cache: &CacheStatus) {
    snapshot.add(PATH_CACHE_PATHS, labels, cache.paths);
    snapshot.add(PATH_CACHE_DUE_PATHS, labels, cache.due);
    snapshot.add(PATH_CACHE_NEGATIVE_ENTRIES, labels, cache.negative);
    let (counts, mut add) = (cache.counters, |metric, value| snapshot.add(metric, labels, value));
    add(PATH_CACHE_HITS, counts.hits);
    add(PATH_CACHE_NEGATIVE_HITS, counts.negative_hits);
    add(PATH_CACHE_MISSES, counts.misses);
    add(PATH_CACHE_SHARED, counts.shared);
    add(PATH_CACHE_BYPASSES, counts.bypassed);
    add(PATH_CACHE_REFRESHES, counts.refreshes);
    add(PATH_CACHE_STALE_ANSWERS, counts.stale);
    add(PATH_CACHE_CORRECTIONS, counts.corrected);
    add(PATH_CACHE_INVALIDATIONS, counts.invalidated);
    add(PATH_CACHE_EVICTIONS, counts.evicted);
}
