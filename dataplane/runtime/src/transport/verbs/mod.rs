//! Connections over rdma_cm and reliable-connected queue pairs.
//!
//! The stack reads the event channel and each device's completion queue, and sorts what it finds
//! into one mailbox per connection. A link empties its mailbox when the engine pumps it.

mod acceptor;
mod device;
mod inbound;
mod lingering;
mod link;
mod mailbox;
mod mtu;
mod one_sided;
mod pacer;
mod path;
mod pending_accept;
mod probe;
mod reactor;
mod remote_domain;
mod routes;
mod sender;
mod signal;

use std::{
    collections::BTreeSet,
    net::SocketAddr,
    rc::Rc,
    time::{Duration, Instant},
};

use nix::libc::ENODEV;
use weft_protocol::endpoint::memory::Domain;
use weft_rdma::cm::CmId;

use self::{
    acceptor::VerbsAcceptor,
    link::VerbsLink,
    reactor::{Reactor, check_port},
};
use super::{Acceptor, Context, Link, Stack, Target, Token};
use crate::{End, EndCause, OutOfDescriptors, Protocol, error::BindProblem};

pub(crate) fn device_names() -> Result<BTreeSet<String>, OutOfDescriptors> {
    weft_host::filter::allowed_devices()
        .or_else(|error| OutOfDescriptors::behind(&error).map_or(Ok(BTreeSet::new()), Err))
}

pub(super) struct VerbsStack {
    context: Rc<Context>,
    /// Opened at first use, and tried again at each use until the node has a device.
    reactor: Option<Rc<Reactor>>,
}

impl VerbsStack {
    pub(super) fn new(context: Rc<Context>) -> Self {
        Self { context, reactor: None }
    }

    /// Whether one of the node's own addresses has an RDMA device. It returns true if it cannot
    /// tell.
    pub(super) fn has_device_for(&mut self, mut address: SocketAddr) -> bool {
        let reactor = match self.reactor_for(address) {
            Ok(reactor) => reactor,
            Err(end) => return end.cause() != EndCause::NoDevice,
        };
        address.set_port(0);
        let id = CmId::new(&reactor.channel, Token::Verbs(0).into());
        match id.and_then(|id| id.bind(address).map(|()| id)) {
            Ok(id) => !id.is_iwarp() && check_port(&id).is_ok(),
            Err(error) => error.code() != Some(ENODEV) && reactor.no_device_left().is_none(),
        }
    }

    fn reactor_for(&mut self, address: SocketAddr) -> Result<Rc<Reactor>, End> {
        let reactor = match &self.reactor {
            Some(reactor) => reactor,
            None => self.reactor.insert(Reactor::open(self.context.clone())?),
        };
        // rdma_cm binds a loopback address, and then finds no route to it.
        match address.ip().is_loopback() {
            true => Err(End::new(EndCause::NoDevice, "RDMA does not carry loopback addresses")),
            false => Ok(reactor.clone()),
        }
    }
}

impl Stack for VerbsStack {
    fn bind(
        &mut self,
        listener: u64,
        address: SocketAddr,
        protocol: Protocol,
    ) -> Result<Box<dyn Acceptor>, BindProblem> {
        let reactor = self.reactor_for(address)?;
        Ok(Box::new(VerbsAcceptor::bind(reactor, listener, address, protocol)?))
    }

    fn dial(
        &mut self,
        sequence: u64,
        target: &Target,
        timeout: Duration,
    ) -> Result<Box<dyn Link>, End> {
        let reactor = self.reactor_for(target.address)?;
        if let Some(why) = reactor.no_device_left() {
            return Err(End::new(EndCause::NoDevice, why));
        }
        Ok(Box::new(VerbsLink::dial(reactor, sequence, target, timeout)?))
    }

    fn handle_ready(&mut self, _: Instant, token: Token) {
        if let (Some(reactor), Token::Verbs(source)) = (&self.reactor, token) {
            reactor.handle_ready(source);
        }
    }

    fn revoke(&mut self, domain: &Domain, region: &str) {
        if let Some(reactor) = &self.reactor {
            reactor.revoke(domain, region);
        }
    }

    fn poll(&mut self, now: Instant) {
        if let Some(reactor) = &self.reactor {
            reactor.begin_turn(now);
        }
    }

    fn prepare_to_sleep(&mut self) -> bool {
        self.reactor.as_ref().is_none_or(|reactor| reactor.prepare_to_sleep())
    }

    fn poll_timeout(&self) -> Option<Instant> {
        self.reactor.as_ref().map(|reactor| reactor.poll_timeout())
    }
}
