//! The server's counters: its own, and those that ibacm's clients can query.

use std::time::Duration;

use weft_protocol::acm::{Counter, Counters, Status};

use super::{Dismissal, endpoints::Endpoint};
use crate::{Histogram, PortName};

/// A server at one instant.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Stats {
    /// Clients that are connected.
    pub clients: usize,
    /// Clients that have been admitted.
    pub clients_accepted: u64,
    /// Clients dismissed with [`Dismissal::TooManyClients`].
    pub clients_over_limit: u64,
    /// Clients dismissed with [`Dismissal::NoDescriptors`].
    pub clients_without_descriptor: u64,
    /// Clients dismissed with [`Dismissal::NotReading`].
    pub clients_not_reading: u64,
    /// Clients dismissed with [`Dismissal::Interrupted`].
    pub clients_interrupted: u64,
    /// Requests that bypassed or missed the cache, and were over their user's limit.
    pub bypasses_limited: u64,
    /// RESOLVE requests that have been read.
    pub resolves: u64,
    /// PERF_QUERY requests.
    pub perf_queries: u64,
    /// EP_QUERY requests.
    pub endpoint_queries: u64,
    /// Requests that were none of those.
    pub invalid_requests: u64,
    /// Resolves answered with a path.
    pub resolved: u64,
    /// Resolves for which no address or path was known, or none yet if the client would not wait.
    pub not_found: u64,
    /// Resolves whose source is not an InfiniBand port of this node, as on RoCE.
    pub no_source: u64,
    /// Resolves that ran out of time.
    pub timed_out: u64,
    /// Resolves that were malformed, or that the port or the SA refused.
    pub failed: u64,
    /// How long resolves took to answer.
    pub resolve_time: Histogram,
}

impl Stats {
    pub(super) fn count_dismissal(&mut self, why: Dismissal) {
        *match why {
            Dismissal::TooManyClients => &mut self.clients_over_limit,
            Dismissal::NoDescriptors => &mut self.clients_without_descriptor,
            Dismissal::NotReading => &mut self.clients_not_reading,
            Dismissal::Interrupted => &mut self.clients_interrupted,
        } += 1;
    }
}

/// What one resolve did, for the counters.
#[derive(Default)]
pub(super) struct ResolveRecord {
    pub endpoint: Option<Endpoint>,
    /// Whether the address was cached or had to be looked up.
    pub address: Option<Counter>,
    /// Whether the path was cached or had to be queried.
    pub route: Option<Counter>,
}

#[derive(Default)]
pub(super) struct Accounting {
    pub stats: Stats,
    pub server: Counters,
    /// By port and partition, of which a node has few.
    endpoints: Vec<(PortName, u16, Counters)>,
}

impl Accounting {
    pub(super) fn count_resolve(
        &mut self,
        record: &ResolveRecord,
        failure: Option<Status>,
        took: Duration,
    ) {
        self.stats.resolve_time.record(took);
        let (total, counter) = match failure {
            None => (&mut self.stats.resolved, None),
            Some(Status::NoData) => (&mut self.stats.not_found, Some(Counter::NoData)),
            Some(Status::SourceAddress) => (&mut self.stats.no_source, Some(Counter::Error)),
            Some(Status::TimedOut) => (&mut self.stats.timed_out, Some(Counter::Error)),
            Some(_) => (&mut self.stats.failed, Some(Counter::Error)),
        };
        *total += 1;
        let counters = [Some(Counter::Resolve), counter, record.address, record.route];
        let count = |on: &mut Counters| counters.iter().flatten().for_each(|&each| on.count(each));
        count(&mut self.server);
        if let Some(endpoint) = &record.endpoint {
            count(self.of(endpoint));
        }
    }

    pub(super) fn of(&mut self, endpoint: &Endpoint) -> &mut Counters {
        let key = (endpoint.port.name(), endpoint.pkey.partition());
        let found =
            self.endpoints.iter().position(|(port, partition, _)| (port, *partition) == key);
        let index = found.unwrap_or_else(|| {
            self.endpoints.push((key.0.clone(), key.1, Counters::default()));
            self.endpoints.len() - 1
        });
        &mut self.endpoints[index].2
    }
}
