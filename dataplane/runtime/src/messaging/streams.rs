//! The TCP sockets under the engine's streams.

use std::{
    collections::VecDeque,
    io::{self, ErrorKind, Read, Write},
    net::SocketAddr,
    rc::Rc,
    time::Instant,
};

use mio::{
    Interest,
    net::{TcpListener, TcpStream},
};
use nix::errno::Errno;
use weft_protocol::{
    stream::{Command, StreamId},
    ud::Engine,
};

use super::{FIRST_STREAM_TOKEN, LISTENER_TOKEN};
use crate::transport::{
    Context, Token,
    sockets::{
        ACCEPT_RETRY, attempt,
        descriptors::{Supply, share_for_strangers},
        listen, new_socket,
    },
};

/// Sockets read in one turn.
const BATCH: usize = 256;
/// First contact takes up to eight reads. Were callers accepted faster than they are served, new ones
/// would crowd out those that are half way.
const ACCEPT_BATCH: usize = BATCH / 8;
/// One buffer serves every stream's reads.
const READ_BUFFER: usize = 128 << 10;

struct Socket {
    id: StreamId,
    stream: TcpStream,
    is_queued: bool,
}

pub(super) struct StreamSockets {
    context: Rc<Context>,
    listener: TcpListener,
    address: SocketAddr,
    next_accept: Option<Instant>,
    /// Indexed by `StreamId::slot`.
    sockets: Vec<Option<Socket>>,
    /// The indexes of the sockets that may be readable or writable.
    ready: VecDeque<usize>,
    buffer: Box<[u8]>,
}

impl StreamSockets {
    pub(super) fn bind(context: Rc<Context>, address: SocketAddr) -> io::Result<Self> {
        let mut listener = listen(address)?;
        let token = Token::Messaging(LISTENER_TOKEN).into();
        context.registry.register(&mut listener, token, Interest::READABLE)?;
        let (address, buffer) = (listener.local_addr()?, vec![0; READ_BUFFER].into());
        let (next_accept, sockets, ready) = Default::default();
        Ok(Self { context, listener, address, next_accept, sockets, ready, buffer })
    }

    pub(super) fn address(&self) -> SocketAddr {
        self.address
    }

    pub(super) fn handle_ready(&mut self, now: Instant, token: u64) {
        match token.checked_sub(FIRST_STREAM_TOKEN) {
            Some(slot) => self.enqueue(slot as usize),
            None => self.next_accept = Some(now),
        }
    }

    pub(super) fn has_work(&self) -> bool {
        !self.ready.is_empty()
    }

    pub(super) fn poll_timeout(&self) -> Option<Instant> {
        self.next_accept
    }

    /// Accepts, reads and writes on the sockets that are ready. Returns whether any was.
    pub(super) fn serve(&mut self, now: Instant, engine: &mut Engine) -> bool {
        if self.next_accept.take_if(|time| *time <= now).is_some() {
            self.next_accept = self.accept(now, engine);
        }
        let count = self.ready.len().min(BATCH);
        for _ in 0..count {
            let Some(slot) = self.ready.pop_front() else { break };
            let Some(socket) = self.sockets[slot].as_mut() else { continue };
            socket.is_queued = false;
            let id = socket.id;
            match attempt(|| socket.stream.read(&mut self.buffer)) {
                Ok(None) => {}
                Ok(Some(0)) => engine.handle_stream_closed(now, id, None),
                Ok(Some(length)) => {
                    // The bytes may be newer than `now`, and an introduction gives a time relative
                    // to its sending.
                    engine.handle_stream_bytes(Instant::now(), id, &self.buffer[..length]);
                    self.enqueue(slot);
                }
                Err(error) => fail(now, engine, id, &error),
            }
            self.write(now, engine, id);
        }
        count > 0
    }

    /// Carries out the engine's commands. Returns whether there were any.
    pub(super) fn run_commands(&mut self, now: Instant, engine: &mut Engine) -> bool {
        let mut any = false;
        while let Some(command) = engine.poll_command(now) {
            any = true;
            match command {
                Command::Dial(id, address) => {
                    if let Err(error) = self.dial(id, address) {
                        fail(now, engine, id, &error);
                    }
                }
                Command::Write(id) => self.write(now, engine, id),
                Command::Close(id) => drop(
                    self.sockets
                        .get_mut(id.slot())
                        .and_then(|slot| slot.take_if(|socket| socket.id == id)),
                ),
            }
        }
        any
    }

    /// Returns when to try again, if no event will say so.
    fn accept(&mut self, now: Instant, engine: &mut Engine) -> Option<Instant> {
        for _ in 0..ACCEPT_BATCH {
            match attempt(|| self.listener.accept()) {
                Ok(None) => return None,
                // Its caller backs off, and dials again.
                Ok(Some((stream, _))) if Supply::after(&stream) == Supply::Last => {}
                Ok(Some((stream, caller))) => {
                    engine.make_room_for_caller(now, share_for_strangers());
                    // A queued command may be for an earlier stream in the slot that this one gets.
                    self.run_commands(now, engine);
                    let id = engine.handle_accept(now, caller);
                    if let Err(error) = self.insert(id, stream) {
                        fail(now, engine, id, &error);
                    }
                }
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
                Err(_) => return Some(now + ACCEPT_RETRY),
            }
        }
        Some(now)
    }

    fn dial(&mut self, id: StreamId, address: SocketAddr) -> io::Result<()> {
        let socket = new_socket(address)?;
        match socket.connect(&address.into()) {
            Err(error) if error.raw_os_error() != Some(Errno::EINPROGRESS as i32) => Err(error),
            _ => self.insert(id, TcpStream::from_std(socket.into())),
        }
    }

    fn insert(&mut self, id: StreamId, mut stream: TcpStream) -> io::Result<()> {
        let token = Token::Messaging(FIRST_STREAM_TOKEN + id.slot() as u64).into();
        let interest = Interest::READABLE | Interest::WRITABLE;
        self.context.registry.register(&mut stream, token, interest)?;
        if self.sockets.len() <= id.slot() {
            self.sockets.resize_with(id.slot() + 1, || None);
        }
        self.sockets[id.slot()] = Some(Socket { id, stream, is_queued: false });
        Ok(())
    }

    /// A socket that is still connecting takes nothing, and reports when it can.
    fn write(&mut self, now: Instant, engine: &mut Engine, id: StreamId) {
        let socket = self.sockets.get_mut(id.slot()).and_then(Option::as_mut);
        let Some(socket) = socket.filter(|socket| socket.id == id) else { return };
        while let output @ [_, ..] = engine.stream_output(id) {
            match attempt(|| socket.stream.write(output)) {
                Ok(None | Some(0)) => return,
                Ok(Some(count)) => engine.handle_stream_written(now, id, count),
                Err(error) => return fail(now, engine, id, &error),
            }
        }
    }

    fn enqueue(&mut self, slot: usize) {
        if let Some(Some(socket)) = self.sockets.get_mut(slot)
            && !std::mem::replace(&mut socket.is_queued, true)
        {
            self.ready.push_back(slot);
        }
    }
}

fn fail(now: Instant, engine: &mut Engine, id: StreamId, error: &io::Error) {
    if let Some(shortage) = crate::OutOfDescriptors::behind(error) {
        return engine.handle_no_descriptor(now, id, &shortage.to_string());
    }
    let cause =
        error.raw_os_error().map_or("the socket failed", |code| Errno::from_raw(code).desc());
    engine.handle_stream_closed(now, id, Some(cause));
}
