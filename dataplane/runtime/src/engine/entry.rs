//! One connection: its state machine, its link, and its waiters.

use std::time::{Instant, SystemTime};

use weft_protocol::{endpoint::Endpoint, handshake::Request};

use super::waiters::Waiters;
use crate::{
    Address, ConnectionFilter, ConnectionInfo, Direction, End, Id, Protocol, ProxyId, State,
    timing::Timings,
    transport::{Link, LinkInfo, Target, sockets::Inquiry},
};

/// The facts about a connection that are fixed when it is created.
pub(super) struct Origin {
    pub(super) id: Id,
    pub(super) listener: Option<String>,
    pub(super) protocol: Protocol,
    pub(super) peer: Address,
    pub(super) request: Request,
    pub(super) created: SystemTime,
}

impl Origin {
    pub(super) fn direction(&self) -> Direction {
        if self.listener.is_some() { Direction::Incoming } else { Direction::Outgoing }
    }
}

pub(crate) struct Entry {
    pub(crate) endpoint: Endpoint,
    pub(super) origin: Origin,
    /// The address and request to dial, while an outgoing connection is being set up.
    pub(super) target: Option<Box<Target>>,
    pub(super) link: Option<Box<dyn Link>>,
    /// Asks whether the peer has an RDMA device, while a request on verbs is unanswered.
    pub(super) inquiry: Option<Box<Inquiry>>,
    /// The link's description, saved when the connection is established or ends.
    pub(super) final_link_info: Option<LinkInfo>,
    pub(super) established: Option<SystemTime>,
    closing: Option<SystemTime>,
    pub(super) ended: Option<SystemTime>,
    pub(super) timer: Option<Instant>,
    /// Unread messages that its user has discarded, and that the engine has yet to report.
    pub(crate) discarded: u64,
    pub(crate) waiters: Waiters,
    pub(crate) timing_proxy: Option<ProxyId>,
    pub(crate) timings: Option<Timings>,
}

impl Entry {
    pub(super) fn new(endpoint: Endpoint, origin: Origin) -> Self {
        let (target, link, final_link_info, timer, waiters) = Default::default();
        let (established, closing, ended) = Default::default();
        Self {
            endpoint,
            origin,
            target,
            link,
            final_link_info,
            established,
            closing,
            ended,
            timer,
            waiters,
            inquiry: None,
            discarded: 0,
            timing_proxy: None,
            timings: None,
        }
    }

    pub(super) fn note_closing(&mut self) {
        if self.endpoint.state() == State::Closing && self.was_established() {
            self.closing.get_or_insert_with(SystemTime::now);
        }
    }

    pub(crate) fn was_established(&self) -> bool {
        self.established.is_some()
    }

    /// Why it ended, once the engine has released its link and published that.
    pub(crate) fn end(&self) -> Option<End> {
        self.ended.and(self.endpoint.end()).cloned()
    }

    pub(super) fn link_info(&self) -> LinkInfo {
        self.final_link_info
            .clone()
            .or_else(|| self.link.as_ref().map(|link| link.describe()))
            .unwrap_or_default()
    }

    pub(super) fn passes(&self, filter: &ConnectionFilter) -> bool {
        (filter.states.is_empty() || filter.states.contains(&self.endpoint.state()))
            && (filter.listener.is_none() || filter.listener == self.origin.listener)
            && filter.transport.is_none_or(|transport| transport == self.endpoint.setup().transport)
            && filter.direction.is_none_or(|direction| direction == self.origin.direction())
            && (!filter.has_unread || self.endpoint.unread_cost() > 0)
            && filter.peer_ip.is_none_or(|ip| ip == self.origin.peer.ip())
    }

    pub(crate) fn info(&self) -> ConnectionInfo {
        let (origin, setup) = (&self.origin, self.endpoint.setup());
        let LinkInfo { local, port, local_qp, peer_qp, mtus } = self.link_info();
        ConnectionInfo {
            id: origin.id,
            state: self.endpoint.state(),
            direction: origin.direction(),
            listener: origin.listener.clone(),
            transport: setup.transport,
            fallbacks: setup.fallbacks.clone(),
            protocol: origin.protocol,
            local,
            peer: origin.peer.clone(),
            port,
            local_qp,
            peer_qp,
            mtus,
            peer_id: setup.peer_id,
            client_id: origin.request.client_id,
            private_data: origin.request.private_data.clone(),
            trace: origin.request.trace,
            key_id: setup.key_id,
            is_timed: self.timing_proxy.is_some(),
            timings: self.timings.as_ref().map(|timings| timings.borrow().clone()),
            counters: self.endpoint.counters(),
            steps: setup.steps.clone(),
            decision_time: setup.decision_time,
            current_step: self.endpoint.step(),
            created: origin.created,
            established: self.established,
            closing: self.closing,
            ended: self.ended,
            end: self.endpoint.end().cloned(),
        }
    }
}
