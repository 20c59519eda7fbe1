//! A listener's bindings: one for each of its transports.

use std::{
    io::ErrorKind,
    net::{SocketAddr, UdpSocket},
    time::Instant,
};

use weft_protocol::listener::{BindFailure, bind_all};

use super::interfaces::Interfaces;
use crate::{
    Address, BindError, BindErrorKind, Binding, BindingState, Error, ListenerOptions, Protocol,
    Transport,
    error::BindProblem,
    transport::{Acceptor, Stacks},
};

enum TransportBinding {
    Bound { acceptor: Box<dyn Acceptor>, at: SocketAddr },
    Skipped(String),
    Lost(String),
}

pub(super) struct Bindings {
    listener: u64,
    protocol: Protocol,
    pub(super) address: Address,
    pub(super) interface: Option<String>,
    by_transport: Vec<(Transport, TransportBinding)>,
}

impl Bindings {
    /// Binds every transport that has a device, or none.
    pub(super) fn create(
        stacks: &mut Stacks,
        listener: u64,
        options: &ListenerOptions,
    ) -> Result<Self, Error> {
        let mut bindings = Self::empty(listener, options);
        let interfaces = &Interfaces::default();
        bindings.follow_interface(interfaces);
        let bound = bind_all(&options.transports, options.address.port(), |transport, port| {
            bindings.bind(stacks, interfaces, transport, &bindings.address.with_port(port))
        });
        let bound = bound
            .ok_or_else(|| Error::invalid("transports", "must name at least one transport"))??;
        bindings.address = bindings.address.with_port(bound.port);
        let skipped = |error: BindError| TransportBinding::Skipped(error.detail);
        bindings.by_transport = bound
            .bindings
            .into_iter()
            .map(|(transport, binding)| (transport, binding.unwrap_or_else(skipped)))
            .collect();
        Ok(bindings)
    }

    /// Binds whatever can be bound now, and leaves the rest to be retried.
    pub(super) fn restore(
        stacks: &mut Stacks,
        listener: u64,
        options: &ListenerOptions,
        were_bound: &[Transport],
    ) -> Self {
        let mut bindings = Self::empty(listener, options);
        for &transport in &options.transports {
            let unbound = if were_bound.contains(&transport) {
                TransportBinding::Lost
            } else {
                TransportBinding::Skipped
            };
            bindings.by_transport.push((transport, unbound(String::new())));
        }
        bindings.check(stacks, &Interfaces::default());
        bindings
    }

    fn empty(listener: u64, options: &ListenerOptions) -> Self {
        Self {
            listener,
            protocol: options.protocol,
            address: options.address.clone(),
            interface: options.interface.clone(),
            by_transport: Vec::new(),
        }
    }

    /// Unbinds what has lost its device or address, and tries to bind the rest. True if any state changed.
    pub(super) fn check(&mut self, stacks: &mut Stacks, interfaces: &Interfaces) -> bool {
        let mut changed = self.follow_interface(interfaces);
        let local = self.locate(&self.address, interfaces);
        for index in 0..self.by_transport.len() {
            let (transport, binding) = &self.by_transport[index];
            let next = match (binding, &local) {
                (TransportBinding::Bound { .. }, Err(problem))
                    if problem.kind != BindErrorKind::AddressNotLocal =>
                {
                    continue;
                }
                (TransportBinding::Bound { .. }, Err(problem)) => {
                    TransportBinding::Lost(problem.detail.clone())
                }
                (TransportBinding::Bound { at, .. }, Ok(now_at)) if at != now_at => {
                    TransportBinding::Lost("its interface was replaced".into())
                }
                (TransportBinding::Bound { acceptor, .. }, Ok(_)) => match acceptor.lost() {
                    Some(why) => TransportBinding::Lost(why),
                    None => continue,
                },
                (unbound, _) => {
                    match (self.bind(stacks, interfaces, *transport, &self.address), unbound) {
                        (Ok((bound, port)), _) => {
                            self.address = self.address.with_port(port);
                            bound
                        }
                        (Err(error), TransportBinding::Skipped(_))
                            if error.is_no_device()
                                || error.kind == BindErrorKind::OutOfDescriptors
                                || local.is_err() =>
                        {
                            TransportBinding::Skipped(error.detail)
                        }
                        (Err(error), _) => TransportBinding::Lost(error.detail),
                    }
                }
            };
            changed |= std::mem::discriminant(binding) != std::mem::discriminant(&next);
            self.by_transport[index].1 = next;
        }
        changed
    }

    /// If the interface now has another address, unbinds and returns true.
    fn follow_interface(&mut self, interfaces: &Interfaces) -> bool {
        let address = self.interface.as_ref().map(|name| interfaces.place(name, &self.address));
        let Some(address) = address.filter(|address| *address != self.address) else {
            return false;
        };
        self.address = address;
        for (_, binding) in &mut self.by_transport {
            if matches!(binding, TransportBinding::Bound { .. }) {
                *binding = TransportBinding::Lost(String::new());
            }
        }
        true
    }

    fn locate(
        &self,
        address: &Address,
        interfaces: &Interfaces,
    ) -> Result<SocketAddr, BindProblem> {
        match &self.interface {
            Some(name) if address.ip().is_unspecified() => {
                let version = if address.ip().is_ipv4() { "IPv4" } else { "IPv6" };
                let why = format!("the interface {name} is missing, or has no {version} address");
                Err(BindProblem::new(BindErrorKind::AddressNotLocal, why))
            }
            _ => locate(address, interfaces),
        }
    }

    /// Has each transport queue the requests that its kernel holds, then unbinds.
    pub(super) fn close(&mut self, now: Instant) {
        for (_, binding) in self.by_transport.drain(..) {
            if let TransportBinding::Bound { acceptor, .. } = binding {
                acceptor.drain(now);
            }
        }
    }

    pub(super) fn describe(&self) -> Vec<Binding> {
        let describe = |(transport, binding): &(Transport, TransportBinding)| {
            let (state, device, detail) = match binding {
                TransportBinding::Bound { acceptor, .. } => {
                    (BindingState::Bound, acceptor.device(), String::new())
                }
                TransportBinding::Skipped(why) => (BindingState::Skipped, None, why.clone()),
                TransportBinding::Lost(why) => (BindingState::Lost, None, why.clone()),
            };
            Binding { transport: *transport, state, device, detail }
        };
        self.by_transport.iter().map(describe).collect()
    }

    fn bind(
        &self,
        stacks: &mut Stacks,
        interfaces: &Interfaces,
        transport: Transport,
        address: &Address,
    ) -> Result<(TransportBinding, u16), BindError> {
        self.locate(address, interfaces)
            .and_then(|mut at| {
                let (mut host, mut known) = (at, interfaces.without_device.borrow_mut());
                host.set_port(0);
                known.get(&(transport, host)).cloned().map_or(Ok(()), Err)?;
                let bound = stacks.get(transport).bind(self.listener, at, self.protocol);
                let acceptor = bound.inspect_err(|problem| {
                    if problem.kind == BindErrorKind::NoDevice {
                        known.insert((transport, host), problem.clone());
                    }
                })?;
                at.set_port(acceptor.port());
                Ok((TransportBinding::Bound { acceptor, at }, at.port()))
            })
            .map_err(|BindProblem { kind, detail }| BindError {
                kind,
                transport,
                address: address.clone(),
                detail,
            })
    }
}

/// The socket address for `address`. Fails if this node does not have it now.
fn locate(address: &Address, interfaces: &Interfaces) -> Result<SocketAddr, BindProblem> {
    let not_local = |why| BindProblem::new(BindErrorKind::AddressNotLocal, why);
    let located = address.resolve().map_err(|error| match error.kind() {
        ErrorKind::NotFound => not_local(error.to_string()),
        _ => error.into(),
    })?;
    match interfaces.is_local(located) {
        true => Ok(located),
        false => Err(not_local(format!("this node does not have the address {}", address.ip()))),
    }
}

/// Tests an address by binding a datagram socket. A bound socket is not told when its address is
/// removed, and rdma_cm has the same error for a foreign address as for a port in use.
pub(super) fn is_local(mut address: SocketAddr) -> bool {
    address.set_port(0);
    !UdpSocket::bind(address).is_err_and(|error| {
        error.kind() == ErrorKind::AddrNotAvailable
            || error.raw_os_error() == Some(nix::libc::ENODEV)
    })
}
