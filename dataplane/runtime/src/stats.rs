use std::collections::BTreeMap;

use crate::{
    Direction, EndCause, Histogram, Outcome, PortName, RejectCause, State, TransferCounters,
    Transport,
};

/// A worker's exact totals since it started, and its load now.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Stats {
    verbs: TransportStats,
    sockets: TransportStats,
    /// Bytes of the receive budget that connections have borrowed now.
    pub receive_budget_used: u64,
    /// Messages that were never received, and were discarded after their connection ended.
    pub messages_discarded: u64,
    /// Ended connections that hold unread messages now.
    pub ended_with_unread: u64,
    /// Regions that are registered now.
    pub regions: u64,
    /// Their bytes.
    pub region_bytes: u64,
}

impl Stats {
    /// The figures for one transport.
    pub fn on(&self, transport: Transport) -> &TransportStats {
        match transport {
            Transport::Verbs => &self.verbs,
            Transport::Sockets => &self.sockets,
        }
    }

    pub(crate) fn on_mut(&mut self, transport: Transport) -> &mut TransportStats {
        match transport {
            Transport::Verbs => &mut self.verbs,
            Transport::Sockets => &mut self.sockets,
        }
    }
}

/// The figures for one transport. A key that is missing from a map stands for zero.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct TransportStats {
    /// Connections that have not ended, now.
    pub connections: BTreeMap<State, u64>,
    /// Those that were established, by their RDMA port if they have one.
    pub by_port: BTreeMap<Option<PortName>, u64>,
    /// Connections that have ended.
    pub ended: BTreeMap<EndCause, u64>,
    /// Attempts that fell back from this transport to the next.
    pub fallbacks: u64,
    /// How long each established connection took to set up.
    pub setup: BTreeMap<Direction, Histogram>,
    /// Requests that became connections.
    pub requests_accepted: u64,
    /// Requests that were refused.
    pub requests_rejected: BTreeMap<RejectCause, u64>,
    /// Requests whose clients disconnected first.
    pub requests_abandoned: u64,
    /// The sum over all connections. What is queued and unread is that of the live ones.
    pub transfers: TransferCounters,
}

impl TransportStats {
    pub(crate) fn count_request(&mut self, outcome: &Outcome) {
        match outcome {
            Outcome::Accepted => self.requests_accepted += 1,
            Outcome::Rejected(rejection) => {
                *self.requests_rejected.entry(rejection.cause).or_default() += 1
            }
            _ => self.requests_abandoned += 1,
        }
    }

    pub(crate) fn count_transfers(&mut self, counters: TransferCounters) {
        self.transfers.messages_sent += counters.messages_sent;
        self.transfers.bytes_sent += counters.bytes_sent;
        self.transfers.messages_received += counters.messages_received;
        self.transfers.bytes_received += counters.bytes_received;
        self.transfers.messages_unsent += counters.messages_unsent;
        self.transfers.credit_stalls += counters.credit_stalls;
        self.transfers.messages_fetched += counters.messages_fetched;
        self.transfers.puts += counters.puts;
        self.transfers.bytes_put += counters.bytes_put;
        self.transfers.gets += counters.gets;
        self.transfers.bytes_got += counters.bytes_got;
        self.transfers.atomics += counters.atomics;
        self.transfers.accesses_denied += counters.accesses_denied;
    }

    pub(crate) fn count_live(&mut self, state: State, counters: TransferCounters) {
        *self.connections.entry(state).or_default() += 1;
        self.count_transfers(counters);
        self.transfers.messages_queued += counters.messages_queued;
        self.transfers.messages_unread += counters.messages_unread;
    }
}
