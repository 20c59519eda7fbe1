use std::{
    io::{self, ErrorKind},
    net::SocketAddr,
    rc::Rc,
    time::Instant,
};

use mio::{Interest, net::TcpListener};

use super::{Shared, attempt, handshake::Handshake, new_socket};
use crate::{
    Protocol,
    error::BindProblem,
    transport::{Acceptor, Token},
};

/// The most sockets accepted in one turn, so that a flood cannot starve established connections.
const BATCH: usize = 256;
/// The kernel lowers this to `net.core.somaxconn`.
const KERNEL_BACKLOG: usize = 65_535;

pub(crate) fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = new_socket(address)?;
    // A listener must get its port back while its old connections are in TIME_WAIT.
    socket.set_reuse_address(true)?;
    if address.is_ipv6() {
        socket.set_only_v6(true)?;
    }
    socket.bind(&address.into())?;
    socket.listen(KERNEL_BACKLOG as i32)?;
    Ok(TcpListener::from_std(socket.into()))
}

pub(super) struct SocketAcceptor {
    shared: Rc<Shared>,
    listener: u64,
    protocol: Protocol,
    socket: TcpListener,
    port: u16,
}

impl SocketAcceptor {
    pub(super) fn bind(
        shared: Rc<Shared>,
        listener: u64,
        address: SocketAddr,
        protocol: Protocol,
    ) -> Result<Self, BindProblem> {
        let open = || {
            let mut socket = listen(address)?;
            let token = Token::Listener(listener).into();
            shared.context.registry.register(&mut socket, token, Interest::READABLE)?;
            io::Result::Ok((socket.local_addr()?.port(), socket))
        };
        let (port, socket) = open()?;
        Ok(Self { shared, listener, protocol, socket, port })
    }

    /// Accepts a batch of sockets, and returns whether more may be waiting. After an error, try
    /// again later.
    pub(super) fn accept_batch(&self, now: Instant) -> io::Result<bool> {
        for _ in 0..BATCH {
            if self.protocol == Protocol::Weft
                && !self.shared.handshakes.borrow_mut().make_room(now)
            {
                return Err(ErrorKind::WouldBlock.into());
            }
            let (mut stream, client) = match attempt(|| self.socket.accept()) {
                Ok(Some(accepted)) => accepted,
                Ok(None) => return Ok(false),
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => continue,
                Err(error) => return Err(error),
            };
            let context = &self.shared.context;
            let sequence = context.next_sequence();
            let interest = Interest::READABLE | Interest::WRITABLE;
            context.registry.register(&mut stream, Token::Connection(sequence).into(), interest)?;
            let handshake = Handshake::new(now, self.listener, self.protocol, stream, client);
            self.shared.handshakes.borrow_mut().begin(&self.shared, sequence, handshake);
        }
        Ok(true)
    }
}

impl Acceptor for Rc<SocketAcceptor> {
    fn port(&self) -> u16 {
        self.port
    }

    fn drain(&self, now: Instant) {
        for _ in 0..KERNEL_BACKLOG.div_ceil(BATCH) {
            if !matches!(self.accept_batch(now), Ok(true)) {
                break;
            }
        }
    }
}
