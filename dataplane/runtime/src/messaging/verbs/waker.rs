use std::{
    io,
    os::{
        fd::{AsRawFd, RawFd},
        unix::net::UnixDatagram,
    },
};

/// Wakes the worker from any thread, by making a descriptor readable. mio allows only one `Waker`
/// for each `Poll`.
pub(super) struct FdWaker {
    writer: UnixDatagram,
    reader: UnixDatagram,
}

impl FdWaker {
    pub(super) fn new() -> io::Result<Self> {
        let (writer, reader) = UnixDatagram::pair()?;
        writer.set_nonblocking(true)?;
        reader.set_nonblocking(true)?;
        Ok(Self { writer, reader })
    }

    pub(super) fn wake(&self) {
        // A full socket is readable already.
        let _ = self.writer.send(&[0]);
    }

    /// Returns whether `wake` was called since the last call.
    pub(super) fn clear(&self) -> bool {
        std::iter::from_fn(|| self.reader.recv(&mut [0]).ok()).count() > 0
    }
}

impl AsRawFd for FdWaker {
    fn as_raw_fd(&self) -> RawFd {
        self.reader.as_raw_fd()
    }
}
