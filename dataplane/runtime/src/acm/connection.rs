//! Reads and writes a client's socket so that another process can take it over after a crash.
//!
//! librdmacm waits for each reply without a timeout, and takes whatever comes next as that reply. So a
//! request that is lost hangs a job, and one that is answered twice gives it another host's path.
//!
//! A request therefore stays in the socket until its reply has been written. No single system call
//! both writes the reply and consumes the request, so in between the socket carries a mark, which
//! outlives the process. An unmarked socket holds exactly the unanswered requests. A successor must
//! never write to a marked one.

use std::{
    io::{self, ErrorKind, Read},
    mem,
    net::Shutdown,
    os::fd::{AsRawFd, RawFd},
    sync::Arc,
};

use nix::{
    libc::MSG_NOSIGNAL,
    sys::socket::{MsgFlags, getsockopt, recv, setsockopt, sockopt::Priority},
};
use socket2::Socket;

/// More than the longest request, so that a short read shows that the socket is drained without a
/// second call. It also limits a flooding client to eleven requests in one turn.
pub(super) const READ_BYTES: usize = 1024;
/// The mark is this `SO_PRIORITY`, which needs no privilege and does nothing on a local socket. The
/// next release reads what this one wrote, so the value is fixed.
const MARK: i32 = 1;

pub(super) struct Connection {
    socket: Arc<Socket>,
    /// Whether the socket outlives this process. If not, it is read and written without peeking or
    /// marking.
    is_kept: bool,
    /// How many bytes the session has been given that are still in the socket.
    peeked: usize,
    is_marked: bool,
}

/// The result of one read. A length of 0 is the end of the input.
pub(super) struct Input {
    pub length: usize,
    pub is_drained: bool,
}

impl Connection {
    /// The socket must not block.
    pub(super) fn new(socket: Arc<Socket>, is_kept: bool) -> Self {
        Self { socket, is_kept, peeked: 0, is_marked: false }
    }

    /// Whether the previous server stopped at a point where it is unknown which requests were
    /// answered.
    pub(super) fn was_interrupted(socket: &Socket) -> bool {
        getsockopt(socket, Priority) == Ok(MARK)
    }

    /// Permanently stops replies. librdmacm then reads an empty reply to each request, and asks the
    /// kernel instead.
    pub(super) fn stop_replying(socket: &Socket) {
        let _ = setsockopt(socket, Priority, &MARK);
        let _ = socket.shutdown(Shutdown::Write);
    }

    /// Reads new input. It sees the end of the input only once the socket is empty: see
    /// [`Connection::consume`].
    pub(super) fn read(&mut self, buffer: &mut [u8; READ_BYTES]) -> io::Result<Input> {
        let flags = if self.is_kept { MsgFlags::MSG_PEEK } else { MsgFlags::empty() };
        let (seen, all) = (self.peeked, recv(self.as_raw_fd(), buffer, flags)?);
        if seen > 0 && all <= seen {
            return Err(ErrorKind::WouldBlock.into());
        }
        if self.is_kept {
            buffer.copy_within(seen..all, 0);
            self.peeked = all;
        }
        // Only a client that sends many requests at once fills the buffer.
        if all == READ_BYTES {
            self.consume()?;
        }
        Ok(Input { length: all - seen, is_drained: all < READ_BYTES })
    }

    /// A full socket gives `WouldBlock`.
    pub(super) fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.set_mark(true)?;
        self.socket.send_with_flags(bytes, MSG_NOSIGNAL)
    }

    /// Call this once every request that was read has been answered.
    pub(super) fn handle_idle(&mut self) -> io::Result<()> {
        self.consume()?;
        self.set_mark(false)
    }

    /// Removes the peeked bytes from the socket.
    pub(super) fn consume(&mut self) -> io::Result<()> {
        if self.peeked > 0 {
            self.set_mark(true)?;
            (&*self.socket).read_exact(&mut [0; READ_BYTES][..mem::take(&mut self.peeked)])?;
        }
        Ok(())
    }

    /// Whether the client has closed the connection, rather than only its sending side.
    pub(super) fn is_closed(&self) -> bool {
        let sent = self.socket.send_with_flags(&[], MSG_NOSIGNAL);
        sent.is_err_and(|error| error.kind() != ErrorKind::WouldBlock)
    }

    fn set_mark(&mut self, is_marked: bool) -> io::Result<()> {
        if self.is_kept && self.is_marked != is_marked {
            setsockopt(&*self.socket, Priority, &if is_marked { MARK } else { 0 })?;
            self.is_marked = is_marked;
        }
        Ok(())
    }
}

impl AsRawFd for Connection {
    fn as_raw_fd(&self) -> RawFd {
        self.socket.as_raw_fd()
    }
}
