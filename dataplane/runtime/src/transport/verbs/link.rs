use std::{
    iter,
    net::SocketAddr,
    rc::Rc,
    time::{Duration, Instant},
};

use weft_protocol::endpoint::{Command, Endpoint, Signal, memory::DeviceEvent};
use weft_rdma::{
    cm::{CmId, EventKind, Peer},
    verbs::{QueuePair, WorkKind},
};

use super::{
    device::{Domain, OpenDevice, Owner},
    mailbox::{Input, Mailbox},
    mtu,
    one_sided::{self, OneSided},
    path::CachedRoute,
    pending_accept::PendingAccept,
    probe::Probe,
    reactor::{Reactor, check_port},
    sender::Sender,
    signal::{self, local},
};
use crate::{
    End, EndCause, Mtus, PortName, Protocol, QpNumber,
    transport::{Link, LinkInfo, Result, Target, Token},
};

/// A queue pair, with its domain and device.
struct Queues {
    pair: QueuePair,
    domain: Rc<Domain>,
    device: Rc<OpenDevice>,
}

pub(super) struct VerbsLink {
    reactor: Rc<Reactor>,
    mailbox: Rc<Mailbox>,
    id: CmId,
    protocol: Protocol,
    owner: Owner,
    scope: u32,
    request: Vec<u8>,
    traffic_class: Option<u8>,
    cached_route: Option<Box<CachedRoute>>,
    pending_accept: Option<Box<PendingAccept>>,
    queues: Option<Queues>,
    peer_qp: Option<QpNumber>,
    mtus: Mtus,
    /// Whether a disconnect must be sent, or the peer's answered. Without it the peer hangs.
    connected: bool,
    /// Whether it has accepted, and the kernel has not yet seen the client's confirmation.
    unconfirmed: bool,
    /// Whether a message has come, which shows that the client is ready.
    has_received: bool,
    sender: Sender,
    probe: Probe,
    one_sided: Option<Box<OneSided>>,
}

impl VerbsLink {
    pub(super) fn dial(
        reactor: Rc<Reactor>,
        sequence: u64,
        target: &Target,
        timeout: Duration,
    ) -> Result<Self> {
        let id = CmId::new(&reactor.channel, Token::Connection(sequence).into()).map_err(local)?;
        if let Some(class) = target.traffic_class {
            id.set_traffic_class(class).map_err(local)?;
        }
        id.resolve_address(target.source, target.address, timeout).map_err(signal::of_resolving)?;
        let owner = reactor.outgoing.clone();
        let mut link = Self::new(reactor, sequence, id, target.protocol, owner);
        link.request.clone_from(&target.request);
        link.traffic_class = target.traffic_class;
        Ok(link)
    }

    /// The link for an incoming request. rdma_cm leaves the `scope` out of a request's link-local
    /// addresses.
    pub(super) fn incoming(
        reactor: Rc<Reactor>,
        sequence: u64,
        id: CmId,
        protocol: Protocol,
        owner: Owner,
        scope: u32,
    ) -> Self {
        let mut link = Self::new(reactor, sequence, id, protocol, owner);
        link.mailbox.undecided.set(true);
        link.scope = scope;
        link
    }

    fn new(
        reactor: Rc<Reactor>,
        sequence: u64,
        id: CmId,
        protocol: Protocol,
        owner: Owner,
    ) -> Self {
        let mailbox = reactor.open_mailbox(sequence);
        let (scope, request, queues, peer_qp, connected, sender) = Default::default();
        let link = Self {
            reactor,
            mailbox,
            id,
            protocol,
            owner,
            scope,
            request,
            traffic_class: None,
            cached_route: None,
            pending_accept: None,
            queues,
            peer_qp,
            mtus: Mtus::default(),
            connected,
            has_received: false,
            unconfirmed: false,
            sender,
            probe: Probe::default(),
            one_sided: None,
        };
        link.note_device();
        link
    }

    /// For a waiting request: whether its client, or its device, has gone.
    pub(super) fn has_failed(&self) -> bool {
        let ends_it = |input| match input {
            Input::Cm(event) => signal::of_event(&event).is_some(),
            _ => true,
        };
        iter::from_fn(|| self.mailbox.pop()).any(ends_it) || !self.id.is_answerable()
    }

    /// If the accept must wait, a later failure rejects the client and ends the connection.
    pub(super) fn accept(&mut self, client: &Peer, arrived: Instant, reply: &[u8]) -> Result<()> {
        self.mailbox.undecided.set(false);
        self.peer_qp = Some(QpNumber(client.qp_number));
        let mut accept = PendingAccept::new(client, arrived, reply);
        if !self.try_accept(&mut accept)? {
            self.pending_accept = Some(accept.into());
        }
        Ok(())
    }

    /// Returns whether the accept has been sent. If not, the link is woken when it can go on.
    fn try_accept(&mut self, accept: &mut PendingAccept) -> Result<bool> {
        if accept.is_resolving() || !self.reactor.pacer.admit(&self.mailbox) {
            return Ok(false);
        }
        if self.queues.is_none() {
            let device = self.reactor.device_of(&self.id)?;
            let is_first = !device.has_domain(&self.owner);
            self.create_queues(device)?;
            // Making a domain is enough for one turn.
            if is_first {
                return self.try_accept(accept);
            }
        }
        accept.resolve_if_old(&self.reactor, &self.id, self.scope);
        if accept.is_resolving() {
            return Ok(false);
        }
        self.answer(&accept.client, &accept.reply).map(|()| true)
    }

    fn answer(&mut self, client: &Peer, reply: &[u8]) -> Result<()> {
        self.mtus = mtu::accept(&self.id, self.queues()?.device.verbs(), self.protocol)?;
        let reply = match self.protocol {
            Protocol::Weft => mtu::append(reply, self.mtus.local),
            Protocol::Raw => Vec::new(),
        };
        let pair = self.pair()?;
        pair.connect(&self.id)
            .and_then(|()| self.id.accept(pair, client, &reply))
            .map_err(local)?;
        (self.connected, self.unconfirmed) = (true, true);
        self.work_ahead();
        Ok(())
    }

    /// A stock client ignores the reply. If this fails, the client has gone.
    pub(super) fn reject(&self, reply: &[u8]) {
        let _ = self.id.reject(reply);
    }

    fn carry_out(&mut self, now: Instant, command: Command, endpoint: &mut Endpoint) -> Result<()> {
        match command {
            Command::ResolveRoute { timeout } => {
                self.resolve_route(timeout)?;
                if self.cached_route.as_ref().is_some_and(|route| route.is_asking_sa()) {
                    endpoint.handle_signal(now, Signal::AskingSa);
                }
            }
            Command::SendRequest => {
                self.create_queues(self.reactor.device_of(&self.id)?)?;
                self.id.connect(self.pair()?, &self.request).map_err(local)?;
                self.cached_route.iter_mut().for_each(|route| route.note_request());
                self.work_ahead();
            }
            Command::Confirm => {
                self.mtus = mtu::confirm(&self.id, self.queues()?.device.verbs(), self.mtus.peer)?;
                self.pair()?.connect(&self.id).and_then(|()| self.id.establish()).map_err(local)?;
                self.connected = true;
                // Connecting a queue pair is slow, and is the step that this signal ends.
                endpoint.handle_signal(Instant::now(), Signal::Established);
            }
            Command::Probe { timeout } => {
                let pair = self.queues.as_ref().map(|queues| &queues.pair);
                pair.map_or(Ok(()), |pair| self.probe.advance(pair, timeout))?;
            }
            Command::Disconnect => {
                self.disconnect().map_err(local)?;
                // A weft peer has confirmed everything, and disconnects without being told.
                if self.protocol == Protocol::Weft {
                    endpoint.handle_signal(now, Signal::Disconnected);
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn exchange(&mut self, now: Instant, endpoint: &mut Endpoint) -> Result<()> {
        while let Some(input) = self.mailbox.pop() {
            self.handle_input(now, input, endpoint)?;
        }
        if let Some(mut accept) = self.pending_accept.take()
            && !self.try_accept(&mut accept).map_err(|end| accept.give_up(&self.id, end))?
        {
            self.pending_accept = Some(accept);
        }
        self.serve_device_calls(now, endpoint)?;
        self.transmit(now, endpoint)?;
        while self.serve_device_calls(now, endpoint)? {
            self.transmit(now, endpoint)?;
        }
        match &self.queues {
            Some(queues) if self.connected && endpoint.wants_bytes() => {
                queues.pair.refill().map_err(local)
            }
            _ => Ok(()),
        }
    }

    /// Finds the real cause of a local error. A call also fails if the device or the peer has gone
    /// and that event is still unread.
    fn root_cause(&self, now: Instant, end: End) -> End {
        if end.cause() != EndCause::LocalError {
            return end;
        }
        self.reactor.catch_up(now);
        iter::from_fn(|| self.mailbox.pop()).find_map(signal::end_of_input).unwrap_or(end)
    }

    fn note_device(&self) {
        self.mailbox.device.replace(self.id.port().map(|(name, _)| name));
    }

    fn resolve_route(&mut self, timeout: Duration) -> Result<()> {
        self.note_device();
        check_port(&self.id)?;
        if self.id.is_iwarp() {
            return Err(End::new(EndCause::NoDevice, "the device for that address is iWARP's"));
        }
        let (routes, sequence) = (&self.reactor.routes, self.mailbox.sequence);
        self.cached_route = self.reactor.context.sa.as_ref().and_then(|sa| {
            CachedRoute::resolve(sa, routes, sequence, &self.id, self.traffic_class).map(Box::new)
        });
        match self.cached_route {
            Some(_) => Ok(()),
            None => routes.resolve(sequence, self.id.route_resolver().map_err(local)?, timeout),
        }
    }

    fn create_queues(&mut self, device: Rc<OpenDevice>) -> Result<()> {
        let (pair, domain) =
            device.create_queue_pair(&self.owner, self.protocol, &self.mailbox).map_err(local)?;
        self.queues = Some(Queues { pair, domain, device });
        Ok(())
    }

    fn disconnect(&mut self) -> Result<(), weft_rdma::Error> {
        self.connected = false;
        if self.unconfirmed && self.has_received {
            self.reactor.lingering.add(&self.id);
        }
        self.id.disconnect()
    }

    fn work_ahead(&self) {
        if let Some(Queues { domain, device, .. }) = &self.queues {
            device.work_ahead(domain, self.protocol);
        }
    }

    fn queues(&self) -> Result<&Queues> {
        self.queues.as_ref().ok_or_else(|| local("the connection has no queue pair"))
    }

    fn pair(&self) -> Result<&QueuePair> {
        self.queues().map(|queues| &queues.pair)
    }

    fn handle_input(&mut self, now: Instant, input: Input, endpoint: &mut Endpoint) -> Result<()> {
        if let Some(asked) = self.cached_route.as_mut().and_then(|route| route.poll_asked()) {
            endpoint.handle_signal(now, asked);
        }
        match input {
            Input::Failed(end) => return Err(end),
            Input::PairFailed(number, end) if self.is_message_pair(number) => return Err(end),
            // A lane for one-sided access learns of the failure from its completions.
            Input::PairFailed(..) => {}
            Input::Completion(completion) => {
                if completion.result().is_err_and(|status| status.is_peer_silent()) {
                    self.note_silence();
                }
                if !self.is_message_pair(completion.qp_number) {
                    let lanes = self.one_sided.as_mut();
                    return lanes
                        .map_or(Ok(()), |lanes| lanes.handle_completion(completion, endpoint));
                }
                self.probe.handle_completion(completion.kind);
                let bytes = completion.result().map_err(signal::of_completion)?;
                if completion.kind == WorkKind::Receive {
                    self.has_received = true;
                    endpoint.handle_bytes(now, bytes);
                }
            }
            Input::Cm(event) => {
                if let (EventKind::AddressResolved, Some(accept)) =
                    (&event.kind, &mut self.pending_accept)
                {
                    accept.note_resolved(&self.reactor);
                    return Ok(());
                }
                if let EventKind::ConnectResponse = event.kind {
                    self.peer_qp = Some(QpNumber(event.peer.qp_number));
                    self.mtus.peer = mtu::read(&event.peer.private_data)
                        .filter(|_| self.protocol == Protocol::Weft);
                }
                self.unconfirmed &= !matches!(event.kind, EventKind::Established);
                let signal = signal::of_event(&event);
                if let (Some(signal), Some(route)) = (&signal, &mut self.cached_route) {
                    route.note_event(signal);
                }
                match signal {
                    Some(Signal::Failed(end)) => return Err(end),
                    Some(signal) => endpoint.handle_signal(now, signal),
                    None => {}
                }
            }
        }
        Ok(())
    }

    fn transmit(&mut self, now: Instant, endpoint: &mut Endpoint) -> Result<()> {
        let Some(Queues { pair, domain, device }) = &self.queues else { return Ok(()) };
        while self.sender.has_more(now, endpoint) {
            let Some(buffer) = device.room_to_send(pair, domain, &self.mailbox) else {
                return Ok(());
            };
            self.sender
                .send_run(now, self.protocol, (pair, domain), endpoint, buffer)
                .map_err(local)?;
        }
        if pair.sends_in_flight() == 0 {
            endpoint.handle_signal(now, Signal::Drained);
        }
        Ok(())
    }

    /// Carries out the endpoint's device calls, and returns whether it may now have more to send.
    fn serve_device_calls(&mut self, now: Instant, endpoint: &mut Endpoint) -> Result<bool> {
        let Some(Queues { domain, device, .. }) = &self.queues else { return Ok(false) };
        let report = |event: DeviceEvent, endpoint: &mut Endpoint| {
            // As in `root_cause`: if the device has gone, end the connection instead of failing one
            // operation.
            if one_sided::is_failure(&event) {
                self.reactor.catch_up(now);
                if self.mailbox.device.borrow().is_none() {
                    return Err(End::new(EndCause::DeviceRemoved, device.name()));
                }
            }
            endpoint.handle_device(event);
            Ok(())
        };
        let mut any = false;
        while let Some(call) = self
            .one_sided
            .as_mut()
            .and_then(|lanes| lanes.take_postponed())
            .or_else(|| endpoint.poll_device())
        {
            let first_use = || {
                let is_incoming = !Rc::ptr_eq(&self.owner, &self.reactor.outgoing);
                let mailbox = self.mailbox.clone();
                OneSided::new(device.clone(), domain.clone(), mailbox, endpoint, is_incoming).into()
            };
            let lanes = self.one_sided.get_or_insert_with(first_use);
            lanes.execute(call, &self.id).map_or(Ok(()), |it| report(it, endpoint))?;
            if lanes.has_postponed() {
                break;
            }
            any = true;
        }
        match self.one_sided.as_mut().map_or(Ok(None), |lanes| lanes.poll_event())? {
            Some(event) => report(event, endpoint).map(|()| true),
            None => Ok(any),
        }
    }

    fn is_message_pair(&self, number: u32) -> bool {
        self.queues.as_ref().is_some_and(|queues| queues.pair.number() == number)
    }
}

pub(super) fn scoped(mut address: SocketAddr, scope: u32) -> SocketAddr {
    if let SocketAddr::V6(v6) = &mut address
        && v6.scope_id() == 0
    {
        v6.set_scope_id(scope);
    }
    address
}

impl Link for VerbsLink {
    fn postpones(&mut self, command: Command) -> bool {
        let is_slow = match command {
            Command::SendRequest | Command::Confirm => true,
            // These drop the link, which stops its queue pairs.
            Command::Dial { .. } | Command::Release => {
                self.mailbox.close();
                self.queues.is_some()
            }
            _ => false,
        };
        is_slow && !self.reactor.pacer.admit(&self.mailbox)
    }

    fn execute(&mut self, now: Instant, command: Command, endpoint: &mut Endpoint) -> Result<()> {
        self.carry_out(now, command, endpoint).map_err(|end| self.root_cause(now, end))
    }

    fn pump(&mut self, now: Instant, _: bool, endpoint: &mut Endpoint) -> Result<()> {
        self.exchange(now, endpoint).map_err(|end| self.root_cause(now, end))
    }

    fn note_silence(&mut self) {
        self.cached_route.iter_mut().for_each(|route| route.note_silence());
    }

    fn describe(&self) -> LinkInfo {
        LinkInfo {
            local: self
                .id
                .local_address()
                .filter(|local| !local.ip().is_unspecified())
                .map(|local| scoped(local, self.scope).into()),
            port: self.id.port().map(|(device, number)| PortName { device, number }),
            local_qp: self.queues.as_ref().map(|queues| QpNumber(queues.pair.number())),
            peer_qp: self.peer_qp,
            mtus: self.mtus,
        }
    }
}

impl Drop for VerbsLink {
    fn drop(&mut self) {
        if self.connected {
            // It fails only if the peer has already gone.
            let _ = self.disconnect();
        }
        self.reactor.close_mailbox(&self.mailbox);
        if let Some(Queues { pair, device, .. }) = self.queues.take() {
            let is_outgoing = Rc::ptr_eq(&self.owner, &self.reactor.outgoing);
            // Destroying an id is slow too, so it is deferred with the queue pair.
            device.destroy_after_flush(
                pair,
                (self.peer_qp.is_some() && is_outgoing).then(|| self.id.keep()),
            );
        }
    }
}
