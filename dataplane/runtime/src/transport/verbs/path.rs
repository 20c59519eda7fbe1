//! Takes a connection's path from its port's cache, where the port has an SA.

use tokio::{sync::oneshot, task::AbortHandle};
use weft_protocol::endpoint::Signal;
use weft_rdma::cm::{CmId, PathEnds};

use super::{routes::Routes, signal};
use crate::{
    End, EndCause, PortName,
    sa::{Destination, Gid, PKey, PathQuery, Port, Sa},
};

/// A connection's use of a cached path. When it is dropped, a path that did not work is reported to
/// the cache.
pub(super) struct CachedRoute {
    port: Port,
    query: PathQuery,
    lookup: AbortHandle,
    /// The timing of the query to the SA, if there is one, until it has been passed on.
    asked: Option<oneshot::Receiver<Signal<'static>>>,
    /// Whether the last thing that was sent over the path failed, or has yet to be answered.
    unanswered: bool,
}

impl CachedRoute {
    /// Starts the lookup, whose success is an event on the id's channel. `None` leaves the route to
    /// rdma_cm: on RoCE, on a port that weft cannot query through, or from an alias GID.
    pub(super) fn resolve(
        sa: &Sa,
        routes: &Routes,
        sequence: u64,
        id: &CmId,
        traffic_class: Option<u8>,
    ) -> Option<Self> {
        let (device, number) = id.port()?;
        let ends = id.path_ends();
        let port = sa
            .port(&PortName { device, number })
            .filter(|port| port.problem().is_none() && port.local().gid == Gid(ends.source_gid))?;
        let query = query(&ends, id.peer_address()?.is_ipv4(), traffic_class.unwrap_or(0));
        let (lookup, resolver, reporter) =
            (port.resolve(query), id.route_resolver().ok()?, routes.reporter());
        let name = port.name().clone();
        let (timing, asked) = oneshot::channel();
        let asked = (!lookup.is_hit()).then_some(asked);
        let lookup = sa.spawn(async move {
            let found = lookup.await;
            // Send the timing first, so that it is there when the result wakes the worker.
            let _ = timing.send(Signal::AskedSa { queued: found.queued, flight: found.flight });
            let path = found.result.map_err(|error| {
                let to = query.destination;
                End::new(EndCause::Unreachable, format_args!("{name} has no path to {to}: {error}"))
            });
            let set = path
                .and_then(|path| resolver.set_path(path.to_bytes()).map_err(signal::of_resolving));
            if let Err(end) = set {
                reporter.report(sequence, end);
            }
        });
        Some(Self { port, query, lookup: lookup.abort_handle(), asked, unanswered: false })
    }

    pub(super) fn is_asking_sa(&self) -> bool {
        self.asked.is_some()
    }

    /// The signal that the SA's query has ended, once.
    pub(super) fn poll_asked(&mut self) -> Option<Signal<'static>> {
        let signal = self.asked.as_mut()?.try_recv().ok()?;
        self.asked = None;
        Some(signal)
    }

    pub(super) fn note_request(&mut self) {
        self.unanswered = true;
    }

    /// Notes an rdma_cm event. Only an accept or a reject shows that the path works: "nobody is
    /// listening" can come from another host that has the LID now.
    pub(super) fn note_event(&mut self, signal: &Signal<'_>) {
        self.unanswered &= matches!(signal, Signal::Failed(_));
    }

    pub(super) fn note_silence(&mut self) {
        self.unanswered = true;
    }
}

impl Drop for CachedRoute {
    fn drop(&mut self) {
        self.lookup.abort();
        if self.unanswered {
            self.port.doubt(self.query);
        }
    }
}

/// As the kernel does, it asks for an IPv4 type of service as a QoS class.
fn query(ends: &PathEnds, is_ipv4: bool, class: u8) -> PathQuery {
    let mut query = PathQuery::new(Destination::Gid(Gid(ends.destination_gid)));
    query.pkey = ends.pkey.map(PKey);
    query.service_id = ends.service_id;
    (query.qos_class, query.traffic_class) = if is_ipv4 { (class.into(), 0) } else { (0, class) };
    query
}
