use std::{cell::RefCell, net::SocketAddr, rc::Rc, time::Instant};

use nix::{
    ifaddrs::getifaddrs,
    libc::{EACCES, EADDRINUSE, EADDRNOTAVAIL, ENODEV, EPERM},
};
use weft_protocol::handshake::inquiry;
use weft_rdma::cm::{CmId, Event, EventKind, Peer};

use super::{
    device::Owner,
    link::{VerbsLink, scoped},
    reactor::{Reactor, check_port},
};
use crate::{
    BindErrorKind, End, Protocol, Transport,
    error::BindProblem,
    transport::{Acceptor, Arrival, Incoming, Link, Notice, Token},
};

/// What the reactor needs to know about a listening id.
pub(super) struct Listening {
    listener: u64,
    protocol: Protocol,
    owner: Owner,
    address: SocketAddr,
    pub(super) device: Option<String>,
    lost: RefCell<Option<String>>,
}

impl Listening {
    pub(super) fn handle_event(&self, reactor: &Rc<Reactor>, event: Event) {
        match event.kind {
            EventKind::ConnectRequest(id) => {
                // Dropping the id refuses a client that has no IP address.
                let (Some(client), Token::Connection(sequence)) =
                    (id.peer_address(), id.token().into())
                else {
                    return;
                };
                // A wildcard address also covers the ports that weft cannot use, or leaves alone.
                if id.port().is_none() || check_port(&id).is_err() {
                    // If this fails, the client has gone.
                    let _ = id.reject(inquiry::answer(false));
                    return;
                }
                let scope = self.scope_of(&id);
                let link = VerbsLink::incoming(
                    reactor.clone(),
                    sequence,
                    id,
                    self.protocol,
                    self.owner.clone(),
                    scope,
                );
                reactor.context.post(Notice::Arrived(Arrival {
                    listener: self.listener,
                    sequence,
                    transport: Transport::Verbs,
                    client: scoped(client, scope),
                    port: link.describe().port,
                    request: event.peer.private_data.clone(),
                    incoming: Box::new(VerbsIncoming {
                        link,
                        client: event.peer,
                        arrived: Instant::now(),
                    }),
                }));
            }
            EventKind::AddressChange => {
                self.lose("the address moved to another device".into());
                reactor.context.post(Notice::BindingsStale);
            }
            _ => {}
        }
    }

    /// The interface that a link-local request came in on, or 0.
    fn scope_of(&self, request: &CmId) -> u32 {
        match (self.address, request.local_address()) {
            (SocketAddr::V6(bound), _) if bound.scope_id() != 0 => bound.scope_id(),
            (_, Some(SocketAddr::V6(local))) if local.ip().is_unicast_link_local() => {
                let mut own = getifaddrs()
                    .into_iter()
                    .flatten()
                    .filter_map(|own| own.address?.as_sockaddr_in6().copied());
                own.find(|own| own.ip() == *local.ip()).map_or(0, |own| own.scope_id())
            }
            _ => 0,
        }
    }

    pub(super) fn lose(&self, why: String) {
        self.lost.replace(Some(why));
    }
}

pub(super) struct VerbsAcceptor {
    reactor: Rc<Reactor>,
    listening: Rc<Listening>,
    id: CmId,
}

impl VerbsAcceptor {
    /// The address must be one of this node's.
    pub(super) fn bind(
        reactor: Rc<Reactor>,
        listener: u64,
        address: SocketAddr,
        protocol: Protocol,
    ) -> Result<Self, BindProblem> {
        if let Some(why) = reactor.no_device_left() {
            return Err(BindProblem::new(BindErrorKind::NoDevice, why));
        }
        reactor.lingering.free_port(address.port());
        let id = CmId::new(&reactor.channel, Token::Listener(listener).into())
            .and_then(|id| id.bind(address).and_then(|()| id.listen()).map(|()| id))
            .map_err(|error| match error.code() {
                Some(EADDRINUSE | EADDRNOTAVAIL) => BindProblem::port_in_use(),
                Some(ENODEV) => {
                    BindProblem::new(BindErrorKind::NoDevice, "no RDMA device has this address")
                }
                Some(EACCES | EPERM) => BindProblem::new(BindErrorKind::PermissionDenied, error),
                _ => BindProblem::new(BindErrorKind::Other, error),
            })?;
        check_port(&id)?;
        let device = id.port().map(|(name, _)| name);
        let listening = Rc::new(Listening {
            listener,
            protocol,
            owner: Owner::default(),
            address,
            device,
            lost: RefCell::default(),
        });
        reactor.listeners.borrow_mut().insert(listener, Rc::downgrade(&listening));
        Ok(Self { reactor, listening, id })
    }
}

impl Acceptor for VerbsAcceptor {
    fn port(&self) -> u16 {
        self.id.local_address().map_or(0, |address| address.port())
    }

    fn device(&self) -> Option<String> {
        self.listening.device.clone()
    }

    fn lost(&self) -> Option<String> {
        self.reactor
            .no_device_left()
            .map(str::to_owned)
            .or_else(|| self.listening.lost.borrow().clone())
    }

    fn drain(&self, now: Instant) {
        self.reactor.drain(now);
    }
}

impl Drop for VerbsAcceptor {
    fn drop(&mut self) {
        // Remove only this acceptor's entry. While a port is being picked, one listener has several
        // acceptors.
        let mine = Rc::as_ptr(&self.listening);
        self.reactor.listeners.borrow_mut().retain(|_, listening| listening.as_ptr() != mine);
    }
}

struct VerbsIncoming {
    link: VerbsLink,
    client: Peer,
    arrived: Instant,
}

impl Incoming for VerbsIncoming {
    fn has_left(&self) -> bool {
        self.link.has_failed()
    }

    fn accept(
        mut self: Box<Self>,
        reply: &[u8],
    ) -> Result<Box<dyn Link>, (Box<dyn Incoming>, End)> {
        match self.link.accept(&self.client, self.arrived, reply) {
            Ok(()) => Ok(Box::new(self.link)),
            Err(end) => Err((self, end)),
        }
    }

    fn reject(self: Box<Self>, reply: &[u8]) {
        self.link.reject(reply);
    }
}
