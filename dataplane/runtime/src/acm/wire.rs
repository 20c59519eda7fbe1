//! A client's socket, which is watched for room to write only once it has run out.
//!
//! A unix socket reports room each time that its client reads, which would wake the server a
//! second time for every request.

use std::{
    io::{self, ErrorKind, Read},
    os::fd::OwnedFd,
    task::{Context, Poll, ready},
};

use nix::libc::MSG_NOSIGNAL;
use socket2::Socket;
use tokio::io::{Interest, unix::AsyncFd};

pub(super) struct Wire {
    socket: AsyncFd<Socket>,
    interest: Interest,
}

impl Wire {
    /// The socket must not block.
    pub(super) fn new(socket: OwnedFd) -> io::Result<Self> {
        Self::register(socket, Interest::READABLE)
    }

    pub(super) fn watch_for_room(self) -> io::Result<Self> {
        if self.interest.is_writable() {
            return Ok(self);
        }
        Self::register(self.into_descriptor(), Interest::READABLE | Interest::WRITABLE)
    }

    pub(super) fn into_descriptor(self) -> OwnedFd {
        self.socket.into_inner().into()
    }

    pub(super) fn poll_read(
        &self,
        context: &mut Context<'_>,
        buffer: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        loop {
            let mut ready = ready!(self.socket.poll_read_ready(context))?;
            if let Ok(read) = ready.try_io(|socket| socket.get_ref().read(buffer)) {
                // A short read has drained it.
                if read.as_ref().is_ok_and(|&length| length < buffer.len()) {
                    ready.clear_ready();
                }
                return Poll::Ready(read);
            }
        }
    }

    /// After [`Wire::watch_for_room`]: ready when another write is worth a try.
    pub(super) fn poll_room(&self, context: &mut Context<'_>) -> Poll<()> {
        // That write meets any error.
        self.socket
            .poll_write_ready(context)
            .map(|ready| ready.into_iter().for_each(|mut ready| ready.clear_ready()))
    }

    /// A full socket gives `WouldBlock`.
    pub(super) fn write(&self, bytes: &[u8]) -> io::Result<usize> {
        self.socket.get_ref().send_with_flags(bytes, MSG_NOSIGNAL)
    }

    /// Whether the client has gone, rather than only finished asking.
    pub(super) fn is_closed(&self) -> bool {
        self.write(&[]).is_err_and(|error| error.kind() != ErrorKind::WouldBlock)
    }

    fn register(socket: OwnedFd, interest: Interest) -> io::Result<Self> {
        #[allow(deprecated, reason = "it is unsound only for a descriptor that it does not own")]
        let socket = AsyncFd::with_interest(Socket::from(socket), interest)?;
        Ok(Self { socket, interest })
    }
}
