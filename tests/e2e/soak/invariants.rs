//! What must be true of a daemon's counters while it is at rest.

use std::collections::HashMap;

use weft_proto::v1::SaRequesterKind;

use super::{Soak, Watched, usage::Usage};
use crate::{fabric::PORT, harness::Metrics, sa::client::Port};

/// Each of these is 0.
const IDLE: [&str; 17] = [
    "weft_connections",
    "weft_connections_by_port",
    "weft_connection_messages_queued",
    "weft_connection_messages_unread",
    "weft_connection_receive_budget_used_bytes",
    "weft_listener_degraded",
    "weft_listener_pending_requests",
    "weft_regions",
    "weft_region_memory_used_bytes",
    "weft_inbox_messages",
    "weft_inbox_used_bytes",
    "weft_outbox_messages",
    "weft_outbox_used_bytes",
    "weft_history_dropped_total",
    "weft_audit_records_dropped_total",
    "weft_store_writes_failed_total",
    "weft_stream_callers_refused_total",
];

struct Checker<'a> {
    metrics: &'a Metrics,
    problems: Vec<String>,
}

impl Checker<'_> {
    fn sum(&self, name: &str) -> u64 {
        self.with(name, &[])
    }

    fn with(&self, name: &str, labels: &[(&str, &str)]) -> u64 {
        self.metrics.value(name, labels).unwrap_or_else(|| panic!("no {name} {labels:?}")) as u64
    }

    fn equal(&mut self, identity: &str, left: u64, right: u64) {
        if left != right {
            self.problems.push(format!("{identity}, but {left} is not {right}"));
        }
    }
}

pub(super) async fn problems(
    soak: &Soak,
    watched: Watched<'_>,
    now: &Usage,
    before: Option<&Usage>,
) -> Vec<String> {
    let mut checker = Checker { metrics: &now.metrics, problems: Vec::new() };
    for name in IDLE {
        checker.equal(&format!("{name} = 0"), checker.sum(name), 0);
    }
    let calls = checker.sum("weft_grpc_requests_in_flight");
    checker.equal("open calls = the gate's watch + the subscription", calls, 2);
    connections(&mut checker, soak, watched, now).await;
    messages(&mut checker, watched);
    if watched.node.tally.get("lookups") > 0 {
        paths(&mut checker, watched).await;
    }
    checker.problems.extend(before.map_or(vec![], |before| fallen(&before.metrics, &now.metrics)));
    checker.problems
}

async fn connections(checker: &mut Checker<'_>, soak: &Soak, watched: Watched<'_>, now: &Usage) {
    let requests = "weft_connection_requests_total";
    let opened =
        watched.node.tally.get("dialled") + checker.with(requests, &[("outcome", "accepted")]);
    let ended = checker.sum("weft_connections_ended_total");
    checker.equal(
        "dialled + accepted = ended + open",
        opened,
        ended + checker.sum("weft_connections"),
    );
    checker.equal("connections stored = ended", now.rows.connections_ever, ended);
    let history = soak.plan.history();
    checker.equal("connections kept = the limit", now.rows.connections, ended.min(history));
    checker.equal("events beyond the limit = 0", now.rows.events.saturating_sub(history), 0);
    checker.equal("audit records beyond the limit = 0", now.rows.audit.saturating_sub(history), 0);
    for cause in ["protocol_error", "local_error", "wrong_key"] {
        let ended = checker.with("weft_connections_ended_total", &[("cause", cause)]);
        checker.equal(&format!("connections ended by {cause} = 0"), ended, 0);
    }

    let mut received = 0;
    for listener in watched.node.api().all_listeners().await {
        let counters = listener.counters.unwrap();
        let outcomes = counters.accepted + counters.rejected + counters.abandoned;
        checker.equal("a listener's requests = their outcomes", counters.received, outcomes);
        received += counters.received;
    }
    checker.equal("the listeners' requests = the node's", received, checker.sum(requests));
}

fn messages(checker: &mut Checker<'_>, watched: Watched<'_>) {
    let (seen, sent) = (&watched.node.tally, "weft_messages_sent_total");
    let delivered = checker.with(sent, &[("outcome", "delivered")]);
    let discarded = checker.sum("weft_inbox_discarded_messages_total");
    let discarded_bytes = checker.sum("weft_inbox_discarded_bytes_total");
    for (name, counted) in [
        ("delivered", delivered),
        ("undelivered", checker.sum(sent) - delivered),
        ("delivered bytes", checker.sum("weft_messages_delivered_bytes_total")),
        ("received", checker.sum("weft_messages_received_total") - discarded),
        ("received bytes", checker.sum("weft_messages_received_bytes_total") - discarded_bytes),
    ] {
        checker.equal(&format!("messages {name} = what clients saw"), counted, seen.get(name));
    }
    let malformed = checker.with("weft_ud_packets_dropped_total", &[("cause", "malformed")]);
    checker.equal("malformed packets = 0", malformed, 0);
}

/// A check can outlast its caller, so the identities about the cache come from one call.
async fn paths(checker: &mut Checker<'_>, watched: Watched<'_>) {
    let (seen, port) = (&watched.node.tally, Port(watched.daemon, PORT).status().await);
    let (sa, cache) = (port.counters.unwrap(), port.cache.unwrap().counters.unwrap());
    let lookups = cache.hits + cache.negative_hits + cache.misses + cache.shared + cache.bypassed;
    let own = port.requesters.iter().filter(|it| it.kind() == SaRequesterKind::Local);
    let asked = seen.get("lookups") + own.map(|it| it.queries).sum::<u64>();
    checker.equal("lookups = the clients' + the doctor's", lookups, asked);
    let causes = cache.misses + cache.bypassed;
    checker.equal("queries = misses + bypasses", sa.queries, causes);
    let finished = sa.answered + sa.timed_out;
    checker.equal(
        "queries = answered + timed out + cancelled",
        sa.queries,
        finished + sa.cancelled,
    );
    // A query that was cancelled may or may not have been sent.
    let sent = sa.mads_sent - sa.retries;
    checker.equal("MADs = queries + retries", sent, sent.max(finished).min(sa.queries));
    checker.equal("changes of SM = failovers", sa.sm_changes, seen.get("failovers"));
    for name in ["clients_accepted", "requests", "resolves"] {
        let counted = checker.sum(&format!("weft_acm_{name}_total"));
        checker.equal(&format!("ibacm's {name} = those made"), counted, seen.get("acm resolves"));
    }
    checker.equal("ibacm's clients = 0", checker.sum("weft_acm_clients"), 0);
}

/// Counters never fall, but for a port's, which are the kernel's and start again with its device.
fn fallen(before: &Metrics, now: &Metrics) -> Vec<String> {
    let before: HashMap<_, _> = before.series().collect();
    now.series()
        .filter(|(series, _)| series.contains("_total") && !series.starts_with("weft_port_"))
        .filter(|(series, value)| before.get(series).is_some_and(|earlier| value < earlier))
        .map(|(series, value)| format!("{series} fell from {} to {value}", before[series]))
        .collect()
}
