//! Handles each connection request, from its arrival to its outcome.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use weft_protocol::{
    endpoint::{Credentials, Endpoint},
    handshake::{self, Reply},
    listener::{Verdict, check_reason},
};

use super::{
    Engine, Timer,
    entry::{Entry, Origin},
    regions::Domains,
};
use crate::{
    Connection, Error, Event, Id, OutOfDescriptors, Outcome, Protocol, RejectCause, Rejection,
    RequestInfo,
    error::Result,
    transport::{Arrival, Incoming},
};

/// Limit (Listeners and connections): Finished requests that are remembered, so that a late accept
/// or reject gets the right error.
/// Past it: The oldest is forgotten, and is then reported as unknown.
const REMEMBERED_OUTCOMES: usize = 4096;

/// A connection request's details, without the means of answering it.
struct PendingRequest {
    listener: u64,
    protocol: Protocol,
    echo: bool,
    domains: Domains,
    handshake: handshake::Request,
    arrived: Instant,
    info: Arc<RequestInfo>,
}

impl PendingRequest {
    /// How long the request has waited, for the reply. The raw protocol does not report it.
    fn decision_time(&self) -> Option<Duration> {
        (self.protocol == Protocol::Weft).then(|| self.arrived.elapsed())
    }
}

pub(super) struct Request {
    pending: PendingRequest,
    incoming: Box<dyn Incoming>,
}

#[derive(Default)]
pub(super) struct Requests {
    /// The listener that holds each waiting request, by sequence number.
    waiting: HashMap<u64, u64>,
    outcomes: BTreeMap<Id, Outcome>,
}

impl Engine {
    pub(crate) fn requests(
        &self,
        listener: Option<&str>,
        after: Option<Id>,
        limit: usize,
    ) -> Result<Vec<Arc<RequestInfo>>> {
        let listeners = match listener {
            Some(name) => vec![self.find_listener(name)?],
            None => self.listeners.values().collect(),
        };
        let firsts = listeners
            .into_iter()
            .flat_map(|listener| listener.admission.waiting(after).take(limit));
        let mut requests: Vec<_> = firsts.map(|request| request.pending.info.clone()).collect();
        requests.sort_unstable_by_key(|request| request.id);
        requests.truncate(limit);
        Ok(requests)
    }

    pub(crate) fn accept(&mut self, now: Instant, id: Id) -> Result<Connection> {
        // At the limit, the request keeps waiting, because its owner can make room and try again.
        let key = self.requests.waiting.get(&id.sequence).filter(|_| id.run == self.run);
        if let Some(listener) = key.and_then(|key| self.listeners.get(key)) {
            self.check_room(&Some(listener.name.clone()))?;
        }
        let request = self.take_request(now, id)?;
        self.admit(now, request).map_err(|outcome| Error::RequestEnded(id, outcome))
    }

    pub(crate) fn reject(&mut self, now: Instant, id: Id, reason: &str) -> Result<()> {
        check_reason(reason).map_err(|problem| Error::invalid("reason", problem))?;
        let request = self.take_request(now, id)?;
        self.refuse(request, Rejection::new(RejectCause::Operator, reason));
        Ok(())
    }

    pub(super) fn handle_arrival(&mut self, now: Instant, arrival: Arrival) {
        if let Some(address) = arrival.incoming.inquires_about() {
            let has_verbs = self.stacks.has_verbs_at(address);
            return arrival.incoming.reject(handshake::inquiry::answer(has_verbs));
        }
        let id = self.id(arrival.sequence);
        let Some(listener) = self.listeners.get_mut(&arrival.listener) else {
            // Its listener was closed while the request was in transit.
            let rejection = Rejection::from(RejectCause::ListenerClosed);
            self.stats
                .on_mut(arrival.transport)
                .count_request(&Outcome::Rejected(rejection.clone()));
            return arrival.incoming.reject(&Reply::rejecting(id, rejection).encode());
        };
        let decoded = match listener.protocol {
            Protocol::Weft => handshake::Request::decode(&arrival.request),
            Protocol::Raw => {
                Ok(handshake::Request { private_data: arrival.request, ..Default::default() })
            }
        };
        let refusal = match &decoded {
            _ if listener.closing => Some(RejectCause::ListenerClosed.into()),
            _ if arrival.incoming.lacks_descriptors() => {
                Some(Rejection::new(RejectCause::NoResources, OutOfDescriptors::now().to_string()))
            }
            Err(_) => {
                Some(Rejection::new(RejectCause::Incompatible, handshake::INCOMPATIBLE_REASON))
            }
            Ok(request)
                if !request.keyed && self.authentication.requires_key(listener.protocol) =>
            {
                Some(RejectCause::KeyRequired.into())
            }
            Ok(_) => self
                .connections
                .unread
                .check_room(&Some(listener.name.clone()))
                .err()
                .map(no_resources),
        };
        let handshake = decoded.unwrap_or_default();
        let created = SystemTime::now();
        let info = Arc::new(RequestInfo {
            id,
            listener: listener.name.clone(),
            transport: arrival.transport,
            client: arrival.client.into(),
            client_id: handshake.client_id,
            private_data: handshake.private_data.clone(),
            port: arrival.port,
            trace: handshake.trace,
            created,
            expires: created + listener.admission.rules().decision_timeout,
        });
        let (protocol, echo, domains) =
            (listener.protocol, listener.echo, listener.domains.clone());
        let pending = PendingRequest {
            listener: arrival.listener,
            protocol,
            echo,
            domains,
            handshake,
            arrived: now,
            info: info.clone(),
        };
        let request = Request { pending, incoming: arrival.incoming };
        if let Some(rejection) = refusal {
            return drop(self.refuse(request, rejection));
        }
        match listener.admission.offer(now, id, arrival.client.ip(), request) {
            Some((request, verdict)) => self.answer(now, request, verdict),
            None => {
                self.requests.waiting.insert(id.sequence, arrival.listener);
                self.set_expiry_timer(arrival.listener);
                self.events.publish(|| Event::RequestPending(info));
                // The client may have disconnected in the same readiness event that completed its
                // request.
                self.check_request(id.sequence);
            }
        }
    }

    /// Ends a waiting request if its client has disconnected.
    pub(super) fn check_request(&mut self, sequence: u64) {
        let id = self.id(sequence);
        let Some(listener) =
            self.requests.waiting.get(&sequence).and_then(|key| self.listeners.get_mut(key))
        else {
            return;
        };
        if listener.admission.get(id).is_some_and(|request| request.incoming.has_left())
            && let Some(request) = listener.admission.take(id)
        {
            self.finish_request(request.pending, Outcome::Abandoned);
        }
    }

    pub(super) fn expire_requests(&mut self, now: Instant, key: u64) {
        while let Some((request, verdict)) =
            self.listeners.get_mut(&key).and_then(|listener| listener.admission.poll_expired(now))
        {
            self.answer(now, request, verdict);
        }
    }

    pub(super) fn answer(&mut self, now: Instant, request: Request, verdict: Verdict) {
        // Nobody waits for these results. The outcome is counted and published all the same.
        match verdict {
            Verdict::Accept => drop(self.admit(now, request)),
            Verdict::Reject(rejection) => drop(self.refuse(request, rejection)),
        }
    }

    /// Removes a waiting request for its owner's decision. Fails if it has just expired or been
    /// abandoned.
    fn take_request(&mut self, now: Instant, id: Id) -> Result<Request> {
        let key = self.requests.waiting.get(&id.sequence).copied();
        if let Some(key) = key {
            self.expire_requests(now, key);
            self.check_request(id.sequence);
        }
        let request = key.and_then(|key| self.listeners.get_mut(&key)?.admission.take(id));
        request.ok_or_else(|| match self.requests.outcomes.get(&id) {
            Some(outcome) => Error::RequestEnded(id, outcome.clone()),
            None => Error::UnknownRequest(id),
        })
    }

    fn admit(&mut self, now: Instant, request: Request) -> Result<Connection, Outcome> {
        let credentials = match self.prepare_to_admit(&request.pending) {
            Ok(credentials) => credentials,
            Err(rejection) => return Err(self.refuse(request, rejection)),
        };
        let Request { pending, incoming } = request;
        let info = pending.info.clone();
        let challenge = credentials.as_ref().map(Credentials::challenge);
        let reply = Reply {
            id: info.id,
            rejection: None,
            challenge,
            decision_time: pending.decision_time(),
        };
        let link = match incoming.accept(&reply.encode()) {
            Ok(link) => link,
            Err((incoming, _)) if incoming.has_left() => {
                self.finish_request(pending, Outcome::Abandoned);
                return Err(Outcome::Abandoned);
            }
            Err((incoming, end)) => {
                let rejection = Rejection::new(RejectCause::NoResources, end.to_string());
                return Err(self.refuse(Request { pending, incoming }, rejection));
            }
        };
        // With credentials, nothing reaches the domain until the client has proved a key.
        let domain = pending.domains.for_client(credentials.is_some());
        let endpoint = Endpoint::accept(
            now,
            pending.protocol,
            info.transport,
            pending.arrived,
            pending.echo,
            self.endpoint_config(domain, credentials, &pending.handshake),
        );
        let origin = Origin {
            id: info.id,
            listener: Some(info.listener.clone()),
            protocol: pending.protocol,
            peer: info.client.clone(),
            request: pending.handshake.clone(),
            created: info.created,
        };
        let mut entry = Entry::new(endpoint, origin);
        entry.link = Some(link);
        let connection = self.insert_connection(entry);
        self.finish_request(pending, Outcome::Accepted);
        Ok(connection)
    }

    /// Returns the credentials with which to challenge the client, if both have keys.
    fn prepare_to_admit(&self, pending: &PendingRequest) -> Result<Option<Credentials>, Rejection> {
        self.check_room(&Some(pending.info.listener.clone())).map_err(no_resources)?;
        match pending.handshake.keyed {
            true => self
                .authentication
                .credentials(pending.protocol)
                .map_err(|error| no_resources(error.into())),
            // The node may have been given a key while the request waited.
            false if self.authentication.requires_key(pending.protocol) => {
                Err(RejectCause::KeyRequired.into())
            }
            false => Ok(None),
        }
    }

    fn refuse(&mut self, request: Request, rejection: Rejection) -> Outcome {
        let mut reply = Reply::rejecting(request.pending.info.id, rejection.clone());
        reply.decision_time = request.pending.decision_time();
        request.incoming.reject(&reply.encode());
        let outcome = Outcome::Rejected(rejection);
        self.finish_request(request.pending, outcome.clone());
        outcome
    }

    /// Records and publishes a request's outcome. It is called exactly once for each request.
    fn finish_request(&mut self, pending: PendingRequest, outcome: Outcome) {
        let request = pending.info;
        if let Some(listener) = self.listeners.get_mut(&pending.listener) {
            listener.admission.record(&outcome);
        }
        self.stats.on_mut(request.transport).count_request(&outcome);
        let was_pending = self.requests.waiting.remove(&request.id.sequence).is_some();
        if was_pending {
            self.set_expiry_timer(pending.listener);
            if self.requests.outcomes.len() >= REMEMBERED_OUTCOMES {
                self.requests.outcomes.pop_first();
            }
            self.requests.outcomes.insert(request.id, outcome.clone());
        }
        self.events.publish(|| Event::RequestEnded { request, outcome, was_pending });
    }

    fn set_expiry_timer(&mut self, key: u64) {
        if let Some(listener) = self.listeners.get_mut(&key) {
            self.timers.set(
                Timer::Listener(key),
                &mut listener.timer,
                listener.admission.poll_timeout(),
            );
        }
    }
}

fn no_resources(error: Error) -> Rejection {
    Rejection::new(RejectCause::NoResources, error.to_string())
}
