//! Connection metrics, read from the worker at each scrape. Every combination of labels exists from the
//! start, so that the first failure shows as an increase.

use std::collections::BTreeMap;

use weft::{Direction, EndCause, Histogram, RejectCause, State, Transport, TransportStats};
use weft_base::{
    metrics,
    telemetry::{Metrics, metrics::Snapshot},
};

use crate::dataplane::{Dataplane, enums::ProtoEnum, fields::text};

metrics! {
    /// Connections that have not ended.
    CONNECTIONS: gauge "weft_connections" [transport, state];
    /// Established connections.
    CONNECTIONS_BY_PORT: gauge "weft_connections_by_port" [transport, port];
    /// The setting `connections.max`.
    CONNECTIONS_LIMIT: gauge "weft_connections_limit" [];
    /// Ended connections, established or not.
    CONNECTIONS_ENDED: counter "weft_connections_ended_total" [transport, cause];
    /// Ended requests: `accepted`, `abandoned`, or `rejected` with a cause.
    CONNECTION_REQUESTS: counter "weft_connection_requests_total" [transport, outcome, cause];
    /// Set-up times, the wait for a decision included.
    CONNECTION_SETUP_SECONDS: histogram "weft_connection_setup_seconds" [transport, direction];
    /// Attempts that gave this transport up for the next.
    CONNECTION_FALLBACKS: counter "weft_connection_fallbacks_total" [transport];
    /// Messages handed to the transport.
    CONNECTION_MESSAGES_SENT: counter "weft_connection_messages_sent_total" [transport];
    /// The payload of sent messages.
    CONNECTION_SENT_BYTES: counter "weft_connection_sent_bytes_total" [transport];
    /// Messages that arrived whole.
    CONNECTION_MESSAGES_RECEIVED: counter "weft_connection_messages_received_total" [transport];
    /// The payload of received messages.
    CONNECTION_RECEIVED_BYTES: counter "weft_connection_received_bytes_total" [transport];
    /// Messages that wait to be sent.
    CONNECTION_MESSAGES_QUEUED: gauge "weft_connection_messages_queued" [transport];
    /// Messages of live connections that wait to be received.
    CONNECTION_MESSAGES_UNREAD: gauge "weft_connection_messages_unread" [transport];
    /// Messages left unsent when their connection ended.
    CONNECTION_MESSAGES_UNSENT: counter "weft_connection_messages_unsent_total" [transport];
    /// Times that sending stopped because a peer had no room.
    CONNECTION_CREDIT_STALLS: counter "weft_connection_credit_stalls_total" [transport];
    /// What live connections have borrowed, plus what ended ones hold beyond their own room.
    CONNECTION_RECEIVE_BUDGET_USED_BYTES: gauge "weft_connection_receive_budget_used_bytes" [];
    /// The setting `connections.receive_budget`.
    CONNECTION_RECEIVE_BUDGET_LIMIT_BYTES: gauge "weft_connection_receive_budget_limit_bytes" [];
    /// Unread messages of ended connections that were discarded.
    CONNECTION_MESSAGES_DROPPED: counter "weft_connection_messages_dropped_total" [];
    /// Ended connections that hold unread messages.
    CONNECTIONS_ENDED_WITH_UNREAD: gauge "weft_connections_ended_with_unread" [];
    /// Messages received by rendezvous.
    CONNECTION_MESSAGES_FETCHED: counter "weft_connection_messages_fetched_total" [transport];
    /// Successful `put`, `get` and `atomic` operations, counted by the node that makes them.
    CONNECTION_ACCESSES: counter "weft_connection_accesses_total" [transport, operation];
    /// The bytes of successful puts and gets.
    CONNECTION_ACCESSED_BYTES: counter "weft_connection_accessed_bytes_total" [transport, operation];
    /// This node's accesses that a peer refused.
    CONNECTION_ACCESSES_DENIED: counter "weft_connection_accesses_denied_total" [transport];
    /// This node's regions.
    REGIONS: gauge "weft_regions" [];
    /// The total size of this node's regions.
    REGION_MEMORY_USED_BYTES: gauge "weft_region_memory_used_bytes" [];
    /// The setting `connections.region_memory`.
    REGION_MEMORY_LIMIT_BYTES: gauge "weft_region_memory_limit_bytes" [];
    /// Always 1, for each of the node's cluster keys.
    CLUSTER_KEY_INFO: gauge "weft_cluster_key_info" [id];
}

pub(super) fn export(metrics: &Metrics, dataplane: Dataplane) {
    let limits = dataplane.settings.get();
    metrics.add_reading(move |snapshot| {
        snapshot.add(CONNECTIONS_LIMIT, [], limits.connections_max.value);
        snapshot.add(
            CONNECTION_RECEIVE_BUDGET_LIMIT_BYTES,
            [],
            limits.connections_receive_budget.value,
        );
        snapshot.add(REGION_MEMORY_LIMIT_BYTES, [], limits.connections_region_memory.value);
    });
    metrics.add_source("connections", move || read(dataplane.clone()));
}

async fn read(Dataplane { worker, settings }: Dataplane) -> Option<Snapshot> {
    let stats = worker.run(async |node| node.stats()).await.ok()?;
    let mut snapshot = Snapshot::default();
    for transport in Transport::ALL {
        add_connections(&mut snapshot, transport.name(), stats.on(transport));
        add_transfers(&mut snapshot, transport.name(), stats.on(transport));
    }
    snapshot.add(CONNECTION_RECEIVE_BUDGET_USED_BYTES, [], stats.receive_budget_used);
    snapshot.add(CONNECTION_MESSAGES_DROPPED, [], stats.messages_discarded);
    snapshot.add(CONNECTIONS_ENDED_WITH_UNREAD, [], stats.ended_with_unread);
    snapshot.add(REGIONS, [], stats.regions);
    snapshot.add(REGION_MEMORY_USED_BYTES, [], stats.region_bytes);
    for id in settings.get().cluster_keys().ids() {
        snapshot.add(CLUSTER_KEY_INFO, [&id.to_string()], true);
    }
    Some(snapshot)
}

fn add_connections(snapshot: &mut Snapshot, transport: &str, stats: &TransportStats) {
    for (cause, count) in each::<RejectCause>(&stats.requests_rejected) {
        snapshot.add(CONNECTION_REQUESTS, [transport, "rejected", &cause.label()], count);
    }
    snapshot.add(CONNECTION_REQUESTS, [transport, "accepted", ""], stats.requests_accepted);
    snapshot.add(CONNECTION_REQUESTS, [transport, "abandoned", ""], stats.requests_abandoned);
    for (state, count) in each(&stats.connections) {
        if !matches!(state, State::Closed | State::Failed) {
            snapshot.add(CONNECTIONS, [transport, &state.label()], count);
        }
    }
    let idle = stats.by_port.is_empty().then_some((&None, &0));
    for (port, &count) in stats.by_port.iter().chain(idle) {
        snapshot.add(CONNECTIONS_BY_PORT, [transport, &text(port.as_ref())], count);
    }
    for (cause, count) in each::<EndCause>(&stats.ended) {
        snapshot.add(CONNECTIONS_ENDED, [transport, &cause.label()], count);
    }
    let none = Histogram::default();
    for (direction, _) in Direction::PAIRS {
        let times = stats.setup.get(direction).unwrap_or(&none);
        snapshot.add_histogram(CONNECTION_SETUP_SECONDS, [transport, &direction.label()], times);
    }
    snapshot.add(CONNECTION_FALLBACKS, [transport], stats.fallbacks);
}

fn add_transfers(snapshot: &mut Snapshot, transport: &str, stats: &TransportStats) {
    let totals = stats.transfers;
    let mut add = |metric, value| snapshot.add(metric, [transport], value);
    add(CONNECTION_MESSAGES_SENT, totals.messages_sent);
    add(CONNECTION_SENT_BYTES, totals.bytes_sent);
    add(CONNECTION_MESSAGES_RECEIVED, totals.messages_received);
    add(CONNECTION_RECEIVED_BYTES, totals.bytes_received);
    add(CONNECTION_MESSAGES_UNSENT, totals.messages_unsent);
    add(CONNECTION_MESSAGES_FETCHED, totals.messages_fetched);
    add(CONNECTION_CREDIT_STALLS, totals.credit_stalls);
    add(CONNECTION_MESSAGES_QUEUED, totals.messages_queued);
    add(CONNECTION_MESSAGES_UNREAD, totals.messages_unread);
    add(CONNECTION_ACCESSES_DENIED, totals.accesses_denied);
    for (operation, count) in
        [("put", totals.puts), ("get", totals.gets), ("atomic", totals.atomics)]
    {
        snapshot.add(CONNECTION_ACCESSES, [transport, operation], count);
    }
    for (operation, bytes) in [("put", totals.bytes_put), ("get", totals.bytes_got)] {
        snapshot.add(CONNECTION_ACCESSED_BYTES, [transport, operation], bytes);
    }
}

fn each<T: ProtoEnum + Ord>(counts: &BTreeMap<T, u64>) -> impl Iterator<Item = (T, u64)> {
    T::PAIRS.iter().map(|(key, _)| (*key, counts.get(key).copied().unwrap_or(0)))
}
