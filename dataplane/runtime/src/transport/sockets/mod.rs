//! Connections over TCP.

mod acceptor;
pub(crate) mod descriptors;
mod handshake;
mod inquiry;
mod link;

use std::{
    cell::RefCell,
    collections::HashMap,
    io,
    net::SocketAddr,
    rc::{Rc, Weak},
    time::{Duration, Instant},
};

use socket2::{Domain, Socket, Type};

use self::{
    acceptor::SocketAcceptor,
    descriptors::{OutOfDescriptors, Supply},
    handshake::Handshakes,
    link::SocketLink,
};
pub(crate) use self::{acceptor::listen, inquiry::Inquiry};
use super::{Acceptor, Context, Link, Notice, Stack, Target, Token};
use crate::{End, Protocol, error::BindProblem};

/// How soon to accept again after running out of descriptors or handshakes, since no event reports
/// their return.
pub(crate) const ACCEPT_RETRY: Duration = Duration::from_millis(100);
/// One buffer serves every connection's reads and small writes, so an idle connection has none.
const BUFFER_LEN: usize = 64 << 10;

/// What the stack shares with its acceptors and links.
struct Shared {
    context: Rc<Context>,
    handshakes: RefCell<Handshakes>,
    buffer: RefCell<Box<[u8]>>,
}

pub(super) struct SocketStack {
    shared: Rc<Shared>,
    acceptors: HashMap<u64, Weak<SocketAcceptor>>,
    /// Listeners that left sockets in the kernel's queue, and when to accept again.
    unfinished: HashMap<u64, Instant>,
}

impl SocketStack {
    pub(super) fn new(context: Rc<Context>) -> Self {
        let buffer = RefCell::new(vec![0; BUFFER_LEN].into());
        let shared = Rc::new(Shared { context, handshakes: RefCell::default(), buffer });
        Self { shared, acceptors: HashMap::new(), unfinished: HashMap::new() }
    }

    fn accept_batch(&mut self, now: Instant, listener: u64) {
        let acceptor = self.acceptors.get(&listener).and_then(Weak::upgrade);
        match acceptor.map(|acceptor| acceptor.accept_batch(now)) {
            None | Some(Ok(false)) => self.unfinished.remove(&listener),
            Some(Ok(true)) => self.unfinished.insert(listener, now),
            Some(Err(_)) => self.unfinished.insert(listener, now + ACCEPT_RETRY),
        };
    }
}

impl Stack for SocketStack {
    fn bind(
        &mut self,
        listener: u64,
        address: SocketAddr,
        protocol: Protocol,
    ) -> Result<Box<dyn Acceptor>, BindProblem> {
        let acceptor =
            Rc::new(SocketAcceptor::bind(self.shared.clone(), listener, address, protocol)?);
        self.acceptors.retain(|_, acceptor| acceptor.strong_count() > 0);
        self.acceptors.insert(listener, Rc::downgrade(&acceptor));
        Ok(Box::new(acceptor))
    }

    fn dial(&mut self, sequence: u64, target: &Target, _: Duration) -> Result<Box<dyn Link>, End> {
        Ok(Box::new(SocketLink::dial(self.shared.clone(), sequence, target)?))
    }

    fn handle_ready(&mut self, now: Instant, token: Token) {
        match token {
            Token::Listener(listener) => self.accept_batch(now, listener),
            Token::Connection(sequence)
                if !self.shared.handshakes.borrow_mut().read(&self.shared, sequence) =>
            {
                self.shared.context.post(Notice::Ready(sequence));
            }
            _ => {}
        }
    }

    fn poll(&mut self, now: Instant) {
        self.shared.handshakes.borrow_mut().expire(now);
        let due: Vec<_> =
            self.unfinished.iter().filter(|(_, when)| **when <= now).map(|(&key, _)| key).collect();
        due.into_iter().for_each(|listener| self.accept_batch(now, listener));
    }

    fn poll_timeout(&self) -> Option<Instant> {
        self.unfinished
            .values()
            .copied()
            .chain(self.shared.handshakes.borrow().poll_timeout())
            .min()
    }
}

pub(crate) fn new_socket(address: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    if Supply::after(&socket) != Supply::Ample {
        return Err(io::Error::other(OutOfDescriptors::now()));
    }
    // weft batches its own writes. Accepted sockets inherit this.
    socket.set_tcp_nodelay(true)?;
    Ok(socket)
}

/// Runs a non-blocking call. `None` means that it would block.
pub(crate) fn attempt<T>(mut call: impl FnMut() -> io::Result<T>) -> io::Result<Option<T>> {
    loop {
        match call() {
            Ok(value) => return Ok(Some(value)),
            Err(error) => match error.kind() {
                io::ErrorKind::WouldBlock => return Ok(None),
                io::ErrorKind::Interrupted => {}
                _ => return Err(error),
            },
        }
    }
}
