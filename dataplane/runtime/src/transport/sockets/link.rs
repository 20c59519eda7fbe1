use std::{
    collections::VecDeque,
    io::{self, ErrorKind, IoSlice, Read, Write},
    net::{Shutdown, TcpStream},
    os::fd::AsRawFd,
    rc::Rc,
    time::{Duration, Instant},
};

use bytes::{Buf, Bytes};
use mio::{Interest, unix::SourceFd};
use nix::libc::{ECONNABORTED, ENOBUFS, ENOMEM};
use socket2::{SockRef, TcpKeepalive};
use weft_protocol::{
    endpoint::{Command, Endpoint, Frame, Signal},
    handshake::{REPLY_LEN, Reply},
};

use super::{BUFFER_LEN, Shared, attempt, new_socket};
use crate::{
    End, EndCause, OutOfDescriptors, State,
    transport::{Context, Link, LinkInfo, Notice, Result, Target, Token},
};

/// The most frames and bytes that one write gathers.
const STAGED_FRAMES: usize = 512;
const STAGED_BYTES: usize = 1 << 20;
/// Frames that average less than this are copied into one buffer, which is faster than a vectored
/// write.
const SMALL_FRAME: usize = 1024;
/// A payload of this size is read directly into its message, and not through the shared buffer.
const LARGE_PAYLOAD: usize = 32 << 10;
/// The most slices in one vectored write.
const MAX_SLICES: usize = 128;
/// The capacity for staged frames that an idle connection keeps.
const IDLE_FRAMES: usize = 8;
/// The most reads, and the most writes, in one turn, so that one busy connection cannot starve the
/// others.
const CALLS_PER_TURN: usize = 16;
/// Linux's limit for the keepalive idle time and interval.
const MAX_KEEPALIVE_TIME: Duration = Duration::from_secs(32_767);

enum Stage {
    Opening {
        request: Bytes,
    },
    /// The socket is open, and the endpoint has yet to say whether a request is needed.
    Opened {
        request: Bytes,
    },
    AwaitingReply(Vec<u8>),
    Accepted,
    Open,
}

pub(super) struct SocketLink {
    shared: Rc<Shared>,
    sequence: u64,
    /// Not mio's type, because only the standard library's reads into uninitialised memory.
    stream: TcpStream,
    stage: Stage,
    staged: VecDeque<Frame>,
    readable: bool,
    /// The worker's count of hang-ups when a read last would have blocked. While the count is
    /// unchanged, a short read means that the socket is empty, with no end of stream pending.
    hang_ups_seen: Option<u64>,
    writable: bool,
}

impl SocketLink {
    pub(super) fn dial(shared: Rc<Shared>, sequence: u64, target: &Target) -> Result<Self> {
        let stream = connect(&shared.context, sequence, target).map_err(connect_failure)?;
        let stage = Stage::Opening { request: Bytes::copy_from_slice(&target.request) };
        Ok(Self::new(shared, sequence, stream, stage))
    }

    pub(super) fn accepted(
        shared: Rc<Shared>,
        sequence: u64,
        stream: mio::net::TcpStream,
        reply: Option<&[u8]>,
    ) -> Self {
        let mut link = Self::new(shared, sequence, stream.into(), Stage::Accepted);
        link.staged = reply.map(Bytes::copy_from_slice).map(Frame::bare).into_iter().collect();
        (link.readable, link.writable) = (true, true);
        link
    }

    fn new(shared: Rc<Shared>, sequence: u64, stream: TcpStream, stage: Stage) -> Self {
        let (staged, readable, hang_ups_seen, writable) = Default::default();
        Self { shared, sequence, stream, stage, staged, readable, hang_ups_seen, writable }
    }

    fn is_connected(&self) -> Result<bool> {
        if let Some(error) = self.stream.take_error().unwrap_or_else(Some) {
            return Err(connect_failure(error));
        }
        match self.stream.peer_addr() {
            // TCP connects a socket to itself if it picks the very port that nobody listens on.
            Ok(peer) if self.stream.local_addr().is_ok_and(|local| local == peer) => {
                Err(EndCause::NobodyListening.into())
            }
            peer => Ok(peer.is_ok()),
        }
    }

    fn open(&mut self, now: Instant, endpoint: &mut Endpoint) {
        self.stage = Stage::Open;
        endpoint.handle_signal(now, Signal::Established);
    }

    /// Enables TCP keepalive, starting after a third of `timeout`.
    fn keep_alive(&self, timeout: Duration) -> io::Result<()> {
        let socket = SockRef::from(&self.stream);
        if socket.keepalive()? {
            return Ok(());
        }
        let within_limits = |time: Duration| time.clamp(Duration::from_secs(1), MAX_KEEPALIVE_TIME);
        let keepalive = TcpKeepalive::new().with_time(within_limits(timeout / 3));
        socket
            .set_tcp_keepalive(&keepalive.with_interval(within_limits(timeout / 9)).with_retries(3))
    }

    fn read_reply(&mut self, now: Instant, endpoint: &mut Endpoint) {
        let Stage::AwaitingReply(reply) = &mut self.stage else { return };
        let mut buffer = [0; REPLY_LEN];
        while self.readable && Reply::is_incomplete(reply) {
            match attempt(|| self.stream.read(&mut buffer[reply.len()..])) {
                Ok(None) => self.readable = false,
                Ok(Some(0)) | Err(_) => return endpoint.handle_signal(now, Signal::Disconnected),
                Ok(Some(len)) => reply.extend_from_slice(&buffer[reply.len()..][..len]),
            }
        }
        if !Reply::is_incomplete(reply) {
            endpoint.handle_signal(now, Signal::Answered(reply));
        }
    }

    fn read(&mut self, now: Instant, endpoint: &mut Endpoint) -> io::Result<()> {
        let mut limit = BUFFER_LEN;
        for _ in 0..CALLS_PER_TURN {
            if !self.readable || !endpoint.wants_bytes() {
                break;
            }
            if endpoint.awaited_payload() >= LARGE_PAYLOAD {
                self.read_payload(now, endpoint)?;
                // A header comes next, and most likely another large payload behind it.
                limit = SMALL_FRAME;
            } else {
                self.read_frames(now, endpoint, std::mem::replace(&mut limit, BUFFER_LEN))?;
            }
            if endpoint.owes_credit() {
                self.write(now, endpoint)?;
            }
        }
        Ok(())
    }

    /// Reads once into the shared buffer, and returns whether there was input.
    fn read_frames(
        &mut self,
        now: Instant,
        endpoint: &mut Endpoint,
        limit: usize,
    ) -> io::Result<bool> {
        let buffer = &mut self.shared.buffer.borrow_mut()[..limit];
        let hang_ups = Some(self.shared.context.hang_ups.get());
        let read = attempt(|| self.stream.read(buffer))?;
        match read {
            None => (self.readable, self.hang_ups_seen) = (false, hang_ups),
            Some(0) => {
                self.readable = false;
                endpoint.handle_signal(now, Signal::Eof);
            }
            Some(len) => {
                self.readable = len == limit || self.hang_ups_seen != hang_ups;
                endpoint.handle_bytes(now, &buffer[..len]);
            }
        }
        Ok(read.is_some())
    }

    fn read_payload(&mut self, now: Instant, endpoint: &mut Endpoint) -> io::Result<()> {
        let mut segment = (&self.stream).take(endpoint.awaited_payload() as u64);
        let mut result = Ok(None);
        endpoint.fill_payload(now, |message| result = attempt(|| segment.read_to_end(message)));
        let is_whole = segment.limit() == 0;
        self.readable = is_whole;
        if result?.is_some() && !is_whole {
            endpoint.handle_signal(now, Signal::Eof);
        }
        Ok(())
    }

    fn write(&mut self, now: Instant, endpoint: &mut Endpoint) -> io::Result<()> {
        for _ in 0..CALLS_PER_TURN {
            let bytes = self.stage_frames(now, endpoint);
            if self.staged.is_empty() {
                self.staged.shrink_to(IDLE_FRAMES);
                endpoint.handle_signal(now, Signal::Drained);
                return Ok(());
            }
            if !self.writable {
                return Ok(());
            }
            match attempt(|| self.write_staged(bytes))? {
                Some(len) => self.advance(len),
                None => self.writable = false,
            }
        }
        self.reschedule();
        Ok(())
    }

    fn write_staged(&mut self, bytes: usize) -> io::Result<usize> {
        if bytes < SMALL_FRAME * self.staged.len() {
            let (mut buffer, mut len) = (self.shared.buffer.borrow_mut(), 0);
            for frame in &self.staged {
                len += frame.peek(&mut buffer[len..]);
            }
            return self.stream.write(&buffer[..len]);
        }
        let parts = self.staged.iter().flat_map(Frame::slices);
        let mut slices = [IoSlice::new(&[]); MAX_SLICES];
        let count = slices.iter_mut().zip(parts).map(|(slice, part)| *slice = part).count();
        self.stream.write_vectored(&slices[..count])
    }

    /// Stages frames from the endpoint, and returns the number of staged bytes.
    fn stage_frames(&mut self, now: Instant, endpoint: &mut Endpoint) -> usize {
        let mut bytes: usize = self.staged.iter().map(Frame::remaining).sum();
        while bytes < STAGED_BYTES && self.staged.len() < STAGED_FRAMES {
            let Some(frame) = endpoint.poll_frame(now) else { break };
            bytes += frame.remaining();
            if frame.has_remaining() {
                self.staged.push_back(frame);
            }
        }
        bytes
    }

    fn advance(&mut self, mut written: usize) {
        while let Some(frame) = self.staged.pop_front_if(|frame| frame.remaining() <= written) {
            written -= frame.remaining();
        }
        if let Some(frame) = self.staged.front_mut() {
            frame.advance(written);
        }
    }

    /// Asks for another turn, because edge-triggered epoll will not report data that is already
    /// there.
    fn reschedule(&self) {
        self.shared.context.post(Notice::Ready(self.sequence));
    }
}

impl Link for SocketLink {
    fn execute(&mut self, now: Instant, command: Command, endpoint: &mut Endpoint) -> Result<()> {
        match (command, &mut self.stage) {
            (Command::SendRequest, Stage::Opened { request }) => {
                self.staged.push_back(Frame::bare(std::mem::take(request)));
                self.stage = Stage::AwaitingReply(Vec::new());
            }
            (Command::Confirm, _) => self.open(now, endpoint),
            (Command::Announce, _) => self.stage = Stage::Open,
            (Command::Probe { timeout }, _) => self.keep_alive(timeout).map_err(lost)?,
            (Command::Disconnect, _) => self.stream.shutdown(Shutdown::Write).map_err(lost)?,
            _ => {}
        }
        Ok(())
    }

    fn pump(&mut self, now: Instant, notified: bool, endpoint: &mut Endpoint) -> Result<()> {
        self.readable |= notified;
        self.writable |= notified;
        if let Stage::Accepted = self.stage {
            self.open(now, endpoint);
        }
        match &self.stage {
            Stage::Opening { request } if notified && self.is_connected()? => {
                self.stage = Stage::Opened { request: request.clone() };
                endpoint.handle_signal(now, Signal::Reached);
            }
            Stage::Opening { .. } | Stage::Opened { .. } | Stage::Accepted => {}
            Stage::AwaitingReply(_) => {
                // If the listener has already hung up, reading says so, or finds its reject.
                let _ = self.write(now, endpoint);
                self.read_reply(now, endpoint);
            }
            Stage::Open => {
                self.read(now, endpoint).and_then(|()| self.write(now, endpoint)).map_err(lost)?;
                if self.readable && endpoint.wants_bytes() {
                    self.reschedule();
                }
            }
        }
        Ok(())
    }

    fn can_read_ahead(&self, endpoint: &Endpoint) -> bool {
        let is_open = matches!(self.stage, Stage::Open) && endpoint.state() == State::Established;
        is_open && endpoint.wants_bytes() && endpoint.awaited_payload() == 0
    }

    fn read_ahead(&mut self, now: Instant, endpoint: &mut Endpoint) -> Result<bool> {
        self.read_frames(now, endpoint, BUFFER_LEN).map_err(lost)
    }

    fn set_busy_polled(&mut self, is_busy_polled: bool) -> Result<()> {
        let interest = if is_busy_polled {
            Interest::WRITABLE
        } else {
            Interest::READABLE | Interest::WRITABLE
        };
        let (socket, token) = (self.stream.as_raw_fd(), Token::Connection(self.sequence));
        let changed =
            self.shared.context.registry.reregister(&mut SourceFd(&socket), token.into(), interest);
        changed.map_err(|error| End::new(EndCause::LocalError, error))
    }

    fn describe(&self) -> LinkInfo {
        let local = self.stream.local_addr().ok().filter(|local| local.port() != 0);
        LinkInfo { local: local.map(Into::into), ..LinkInfo::default() }
    }
}

/// Begins to connect a socket, which notifies the connection with this sequence number.
pub(super) fn connect(context: &Context, sequence: u64, target: &Target) -> io::Result<TcpStream> {
    let socket = new_socket(target.address)?;
    match target.traffic_class {
        Some(class) if target.address.is_ipv4() => socket.set_tos_v4(class.into())?,
        Some(class) => socket.set_tclass_v6(class.into())?,
        None => {}
    }
    if let Some(source) = target.source {
        socket.bind(&source.into())?;
    }
    match socket.connect(&target.address.into()) {
        Err(error) if error.raw_os_error() != Some(nix::libc::EINPROGRESS) => return Err(error),
        _ => {}
    }
    let mut stream = mio::net::TcpStream::from_std(socket.into());
    let interest = Interest::READABLE | Interest::WRITABLE;
    context.registry.register(&mut stream, Token::Connection(sequence).into(), interest)?;
    Ok(stream.into())
}

fn connect_failure(error: io::Error) -> End {
    if let Some(shortage) = OutOfDescriptors::behind(&error) {
        return shortage.into();
    }
    match error.kind() {
        ErrorKind::ConnectionRefused => EndCause::NobodyListening.into(),
        ErrorKind::ConnectionReset => End::new(EndCause::Refused, error),
        ErrorKind::HostUnreachable
        | ErrorKind::NetworkUnreachable
        | ErrorKind::NetworkDown
        | ErrorKind::TimedOut => End::new(EndCause::Unreachable, error),
        _ => End::new(EndCause::LocalError, error),
    }
}

fn lost(error: io::Error) -> End {
    // Linux gives ECONNABORTED for a socket that is destroyed on this host, as by `ss --kill`.
    let is_local = matches!(error.raw_os_error(), Some(ECONNABORTED | ENOBUFS | ENOMEM));
    End::new(if is_local { EndCause::LocalError } else { EndCause::PeerLost }, error)
}
