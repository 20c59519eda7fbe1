//! The socket, its readers, and the events that they have yet to be sent.

use std::{
    collections::VecDeque,
    fs::{self, DirBuilder, File, Permissions, TryLockError},
    io::{self, ErrorKind, Write},
    os::unix::fs::{DirBuilderExt, FileTypeExt, PermissionsExt, chown},
    path::Path,
};

use mio::{
    Interest, Registry, Token,
    net::{UnixListener, UnixStream},
};
use nix::{
    sys::stat::{Mode, umask},
    unistd::{User, geteuid},
};
use prost::Message;
use weft_proto::v1::{TraceEvent, TraceFrame, TracerStatus, trace_frame::Content};

/// Limit (The tracer): Size of the events that weftd has yet to read.
/// Past it: The oldest are dropped, and counted.
const BACKLOG_LEN: usize = 4 << 20;
/// Each write can wake weftd, so one carries many frames.
const BATCH_LEN: usize = 32 << 10;
/// Limit (The tracer): Readers of the tracer's socket.
/// Past it: A further reader is disconnected.
const MAX_READERS: usize = 4;
/// Every socket is registered under this, since [`Stream::serve`] tries them all.
pub const TOKEN: Token = Token(0);

pub struct Stream {
    listener: UnixListener,
    readers: Vec<Reader>,
    backlog: Backlog,
    status: Vec<u8>,
    /// Keeps a second tracer from taking the socket.
    _lock: File,
}

/// Frames are numbered from 0, in order.
#[derive(Default)]
struct Backlog {
    frames: VecDeque<Vec<u8>>,
    bytes: usize,
    first: u64,
    /// The first that no reader has been sent, where a new reader starts.
    unsent: u64,
    dropped: u64,
}

struct Reader {
    socket: UnixStream,
    next: u64,
    /// Frames that the socket has yet to take.
    batch: Vec<u8>,
    has_status: bool,
}

fn frame(content: Content) -> Vec<u8> {
    let body = TraceFrame { content: Some(content) }.encode_to_vec();
    [&(body.len() as u32).to_be_bytes()[..], &body].concat()
}

/// Binds a socket that only weftd's user can open.
fn bind(path: &Path) -> io::Result<(UnixListener, File)> {
    let folder = path.parent().filter(|it| *it != Path::new("")).unwrap_or(Path::new("."));
    umask(Mode::from_bits_truncate(0o022));
    DirBuilder::new().recursive(true).mode(0o755).create(folder)?;
    umask(Mode::from_bits_truncate(0o077));
    let lock = File::create(path.with_added_extension("lock"))?;
    lock.try_lock().map_err(|error| match error {
        TryLockError::WouldBlock => io::Error::other("another weft-tracer is using it"),
        TryLockError::Error(error) => error,
    })?;
    if fs::symlink_metadata(path).is_ok_and(|old| old.file_type().is_socket()) {
        fs::remove_file(path)?;
    }
    let listener = UnixListener::bind(path)?;
    fs::set_permissions(path, Permissions::from_mode(0o600))?;
    if geteuid().is_root() {
        let weft = User::from_name("weft").ok().flatten();
        // In a pod, the tracer is root in weftd's group, and cannot give a file away.
        if weft.is_none_or(|user| chown(path, Some(user.uid.as_raw()), None).is_err()) {
            fs::set_permissions(path, Permissions::from_mode(0o660))?;
        }
    }
    Ok((listener, lock))
}

impl Stream {
    pub fn bind(path: &Path, registry: &Registry) -> io::Result<Self> {
        let (mut listener, lock) = bind(path)?;
        registry.register(&mut listener, TOKEN, Interest::READABLE)?;
        let status = frame(Content::Status(TracerStatus::default()));
        Ok(Self { listener, readers: Vec::new(), backlog: Backlog::default(), status, _lock: lock })
    }

    /// Adds the backlog's own losses to the count.
    pub fn set_status(&mut self, mut status: TracerStatus) {
        status.dropped_event_count += self.backlog.dropped;
        let status = frame(Content::Status(status));
        if status != self.status {
            self.status = status;
            self.readers.iter_mut().for_each(|reader| reader.has_status = false);
        }
    }

    pub fn push(&mut self, event: TraceEvent) {
        let (backlog, frame) = (&mut self.backlog, frame(Content::Event(event)));
        backlog.bytes += frame.len();
        backlog.frames.push_back(frame);
        while backlog.bytes > BACKLOG_LEN {
            backlog.pop();
            backlog.dropped += 1;
        }
    }

    /// Accepts readers, and sends each what its socket takes. It never waits.
    pub fn serve(&mut self, registry: &Registry) {
        // An empty write fails if the reader has gone.
        self.readers.retain_mut(|reader| write(&mut reader.socket, &[]).is_ok());
        while let Ok((mut socket, _)) = self.listener.accept() {
            if self.readers.len() < MAX_READERS
                && registry.register(&mut socket, TOKEN, Interest::WRITABLE).is_ok()
            {
                let next = self.backlog.unsent;
                self.readers.push(Reader { socket, next, batch: Vec::new(), has_status: false });
            }
        }
        self.readers.retain_mut(|reader| reader.send(&self.status, &mut self.backlog).is_ok());
        let needed = self.readers.iter().map(|it| it.next).min().unwrap_or(self.backlog.unsent);
        while self.backlog.first < needed {
            self.backlog.pop();
        }
    }
}

impl Backlog {
    fn pop(&mut self) {
        self.bytes -= self.frames.pop_front().map_or(0, |frame| frame.len());
        self.first += 1;
    }
}

/// Gives how many bytes the socket took.
fn write(socket: &mut UnixStream, bytes: &[u8]) -> io::Result<usize> {
    match socket.write(bytes) {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(0),
        result => result,
    }
}

impl Reader {
    fn send(&mut self, status: &[u8], backlog: &mut Backlog) -> io::Result<()> {
        loop {
            while !self.batch.is_empty() {
                match write(&mut self.socket, &self.batch)? {
                    0 => return Ok(()),
                    taken => drop(self.batch.drain(..taken)),
                }
            }
            if !std::mem::replace(&mut self.has_status, true) {
                self.batch.extend(status);
            }
            self.next = self.next.max(backlog.first);
            while self.batch.len() < BATCH_LEN
                && let Some(frame) = backlog.frames.get((self.next - backlog.first) as usize)
            {
                self.batch.extend(frame);
                self.next += 1;
            }
            backlog.unsent = backlog.unsent.max(self.next);
            if self.batch.is_empty() {
                return Ok(());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{io::Read, os::unix::net::UnixStream};

    use mio::Poll;
    use tempfile::TempDir;

    use super::*;

    struct Tracer(Stream, Poll, TempDir);

    impl Tracer {
        fn new() -> Self {
            let (folder, poll) = (tempfile::tempdir().unwrap(), Poll::new().unwrap());
            Self(Stream::bind(&folder.path().join("s"), poll.registry()).unwrap(), poll, folder)
        }

        fn connect(&mut self) -> UnixStream {
            let reader = UnixStream::connect(self.2.path().join("s")).unwrap();
            reader.set_nonblocking(true).unwrap();
            self.0.serve(self.1.registry());
            reader
        }

        /// Each event takes a little over 1,000 bytes.
        fn push(&mut self, numbers: std::ops::Range<u64>) {
            for number in numbers {
                self.0.push(TraceEvent { device: format!("{number:01000}"), ..Default::default() });
            }
            self.0.set_status(TracerStatus::default());
            self.0.serve(self.1.registry());
        }

        /// The numbers of the events that it is sent, and the last count of those dropped.
        fn read(&mut self, reader: &mut UnixStream) -> (Vec<u64>, u64) {
            let (mut bytes, mut before) = (Vec::new(), usize::MAX);
            while std::mem::replace(&mut before, bytes.len()) != bytes.len() {
                self.0.serve(self.1.registry());
                assert_eq!(
                    reader.read_to_end(&mut bytes).unwrap_err().kind(),
                    ErrorKind::WouldBlock
                );
            }
            let (mut numbers, mut dropped, mut left) = (Vec::new(), 0, &bytes[..]);
            while let Some((length, rest)) = left.split_first_chunk() {
                let body;
                (body, left) = rest.split_at(u32::from_be_bytes(*length) as usize);
                match TraceFrame::decode(body).unwrap().content.unwrap() {
                    Content::Event(event) => numbers.push(event.device.parse().unwrap()),
                    Content::Status(status) => dropped = status.dropped_event_count,
                }
            }
            (numbers, dropped)
        }
    }

    #[test]
    fn a_reader_gets_what_happened_while_none_was_there_and_nothing_twice() {
        let mut tracer = Tracer::new();
        for round in 0..2 * MAX_READERS as u64 {
            tracer.push(2 * round..2 * round + 2);
            let mut reader = tracer.connect();
            assert_eq!(tracer.read(&mut reader), (vec![2 * round, 2 * round + 1], 0));
        }
        assert_eq!(tracer.0.backlog.bytes, 0);
    }

    #[test]
    fn a_stalled_reader_loses_the_oldest_events_and_is_told_how_many() {
        let mut tracer = Tracer::new();
        let mut reader = tracer.connect();
        (0..6).for_each(|round| tracer.push(1000 * round..1000 * (round + 1)));
        assert!(tracer.0.backlog.bytes <= BACKLOG_LEN);
        let (numbers, dropped) = tracer.read(&mut reader);
        assert!(dropped > 0 && numbers.is_sorted_by(|a, b| a < b));
        assert_eq!((numbers.len() as u64 + dropped, numbers.last()), (6000, Some(&5999)));
    }

    #[test]
    fn the_socket_is_closed_to_others_and_a_second_tracer_cannot_take_it() {
        let Tracer(stream, poll, folder) = Tracer::new();
        let path = folder.path().join("s");
        assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o007, 0);
        let error = Stream::bind(&path, poll.registry()).err().unwrap();
        assert_eq!(error.to_string(), "another weft-tracer is using it");
        drop(stream);
        Stream::bind(&path, poll.registry()).unwrap();
    }
}
