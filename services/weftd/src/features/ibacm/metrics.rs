//! The ibacm server's metrics, read at each scrape.

use weft::acm::Stats;
use weft_base::{metrics, telemetry::metrics::Snapshot};

metrics! {
    /// Clients that are connected.
    ACM_CLIENTS: gauge "weft_acm_clients" [];
    /// Clients that have been admitted.
    ACM_CLIENTS_ACCEPTED: counter "weft_acm_clients_accepted_total" [];
    /// Clients that were refused or cut off: `too_many_clients`, `no_descriptors`, `not_reading` or
    /// `interrupted` (by a crash).
    ACM_CLIENTS_DISMISSED: counter "weft_acm_clients_dismissed_total" [cause];
    /// Requests that bypassed or missed the path cache, and were over their user's limit.
    ACM_BYPASSES_LIMITED: counter "weft_acm_bypasses_limited_total" [];
    /// Requests that have been read: `resolve`, `perf_query`, `ep_query` or `invalid`.
    ACM_REQUESTS: counter "weft_acm_requests_total" [operation];
    /// Resolves that have been answered: `resolved`, `not_found`, `no_source`, `timed_out` or
    /// `failed`.
    ACM_RESOLVES: counter "weft_acm_resolves_total" [outcome];
    /// How long resolves took.
    ACM_RESOLVE_SECONDS: histogram "weft_acm_resolve_seconds" [];
}

pub(super) fn read(stats: &Stats) -> Snapshot {
    let mut snapshot = Snapshot::default();
    snapshot.add(ACM_CLIENTS, [], stats.clients);
    snapshot.add(ACM_CLIENTS_ACCEPTED, [], stats.clients_accepted);
    snapshot.add(ACM_CLIENTS_DISMISSED, ["too_many_clients"], stats.clients_over_limit);
    snapshot.add(ACM_CLIENTS_DISMISSED, ["no_descriptors"], stats.clients_without_descriptor);
    snapshot.add(ACM_CLIENTS_DISMISSED, ["not_reading"], stats.clients_not_reading);
    snapshot.add(ACM_CLIENTS_DISMISSED, ["interrupted"], stats.clients_interrupted);
    snapshot.add(ACM_REQUESTS, ["resolve"], stats.resolves);
    snapshot.add(ACM_REQUESTS, ["perf_query"], stats.perf_queries);
    snapshot.add(ACM_REQUESTS, ["ep_query"], stats.endpoint_queries);
    snapshot.add(ACM_REQUESTS, ["invalid"], stats.invalid_requests);
    snapshot.add(ACM_RESOLVES, ["resolved"], stats.resolved);
    snapshot.add(ACM_RESOLVES, ["not_found"], stats.not_found);
    snapshot.add(ACM_RESOLVES, ["no_source"], stats.no_source);
    snapshot.add(ACM_RESOLVES, ["timed_out"], stats.timed_out);
    snapshot.add(ACM_RESOLVES, ["failed"], stats.failed);
    snapshot.add(ACM_BYPASSES_LIMITED, [], stats.bypasses_limited);
    snapshot.add_histogram(ACM_RESOLVE_SECONDS, [], &stats.resolve_time);
    snapshot
}
