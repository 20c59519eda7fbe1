//! A client's socket, which is watched for writability only once it has been full.
//!
//! A unix socket reports writability each time that its client reads, which would wake the server a
//! second time for every request.

use std::{
    io,
    task::{Context, Poll, ready},
};

use tokio::io::{Interest, unix::AsyncFd};

use super::connection::{Connection, READ_BYTES};

pub(super) struct WatchedSocket {
    socket: AsyncFd<Connection>,
    interest: Interest,
}

impl WatchedSocket {
    pub(super) fn new(connection: Connection) -> io::Result<Self> {
        Self::register(connection, Interest::READABLE)
    }

    pub(super) fn watch_writable(self) -> io::Result<Self> {
        if self.interest.is_writable() {
            return Ok(self);
        }
        Self::register(self.into_connection(), Interest::READABLE | Interest::WRITABLE)
    }

    pub(super) fn connection(&mut self) -> &mut Connection {
        self.socket.get_mut()
    }

    pub(super) fn into_connection(self) -> Connection {
        self.socket.into_inner()
    }

    pub(super) fn poll_read(
        &mut self,
        context: &mut Context<'_>,
        buffer: &mut [u8; READ_BYTES],
    ) -> Poll<io::Result<usize>> {
        loop {
            let mut ready = ready!(self.socket.poll_read_ready_mut(context))?;
            if ready.ready().is_read_closed() {
                ready.get_inner_mut().consume()?;
            }
            if let Ok(read) = ready.try_io(|socket| socket.get_mut().read(buffer)) {
                if read.as_ref().is_ok_and(|input| input.is_drained) {
                    ready.clear_ready();
                }
                return Poll::Ready(read.map(|input| input.length));
            }
        }
    }

    /// After [`WatchedSocket::watch_writable`]: ready when another write is worth a try.
    pub(super) fn poll_writable(&self, context: &mut Context<'_>) -> Poll<()> {
        // The next write reports any error.
        self.socket
            .poll_write_ready(context)
            .map(|ready| ready.into_iter().for_each(|mut ready| ready.clear_ready()))
    }

    fn register(connection: Connection, interest: Interest) -> io::Result<Self> {
        #[allow(deprecated, reason = "it is unsound only for a descriptor that it does not own")]
        let socket = AsyncFd::with_interest(connection, interest)?;
        Ok(Self { socket, interest })
    }
}
