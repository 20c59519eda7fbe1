use std::{
    io,
    os::{
        fd::{AsRawFd, RawFd},
        unix::net::UnixDatagram,
    },
};

/// Makes a descriptor readable, from any thread. mio allows a poll only one waker of its own.
pub(super) struct Bell {
    ringer: UnixDatagram,
    listener: UnixDatagram,
}

impl Bell {
    pub(super) fn new() -> io::Result<Self> {
        let (ringer, listener) = UnixDatagram::pair()?;
        ringer.set_nonblocking(true)?;
        listener.set_nonblocking(true)?;
        Ok(Self { ringer, listener })
    }

    pub(super) fn ring(&self) {
        // A full socket is readable already.
        let _ = self.ringer.send(&[0]);
    }

    /// Whether it has rung since the last call.
    pub(super) fn clear(&self) -> bool {
        std::iter::from_fn(|| self.listener.recv(&mut [0]).ok()).count() > 0
    }
}

impl AsRawFd for Bell {
    fn as_raw_fd(&self) -> RawFd {
        self.listener.as_raw_fd()
    }
}
