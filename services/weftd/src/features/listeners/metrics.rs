//! Each listener's metrics, read from the worker at each scrape.

use weft::{BindingState, ListenerInfo};
use weft_base::{
    metrics,
    telemetry::{Metrics, metrics::Snapshot},
};

use crate::dataplane::Dataplane;

metrics! {
    /// 1 when the listener has lost a binding, or has none.
    LISTENER_DEGRADED: gauge "weft_listener_degraded" [listener];
    /// 1 when the listener takes requests on the transport.
    LISTENER_BOUND: gauge "weft_listener_bound" [listener, transport];
    /// Requests that wait for a decision.
    LISTENER_PENDING_REQUESTS: gauge "weft_listener_pending_requests" [listener];
    /// Requests to the listener that have ended.
    LISTENER_REQUESTS: counter "weft_listener_requests_total" [listener, outcome];
}

pub(super) fn export(metrics: &Metrics, dataplane: Dataplane) {
    metrics.add_source("listeners", move || read(dataplane.clone()));
}

async fn read(dataplane: Dataplane) -> Option<Snapshot> {
    let mut snapshot = Snapshot::default();
    for listener in dataplane.call(|node| Ok(node.listeners())).await.ok()? {
        let ListenerInfo { name, counters, bindings, .. } = &listener;
        snapshot.add(LISTENER_DEGRADED, [name], listener.is_degraded());
        snapshot.add(LISTENER_PENDING_REQUESTS, [name], counters.pending);
        snapshot.add(LISTENER_REQUESTS, [name, "accepted"], counters.accepted);
        snapshot.add(LISTENER_REQUESTS, [name, "rejected"], counters.rejected);
        snapshot.add(LISTENER_REQUESTS, [name, "abandoned"], counters.abandoned);
        for binding in bindings {
            snapshot.add(
                LISTENER_BOUND,
                [name, binding.transport.name()],
                binding.state == BindingState::Bound,
            );
        }
    }
    Some(snapshot)
}
