//! Framed messages over TCP between nodes. The caller owns the sockets, and carries out
//! [`Command`]s.
//!
//! Every connection starts as temporary, with a deadline and an I/O engine from its protocol's pool.
//! `Streams::attach` moves its socket to an owner's persistent engine, which outlives the socket.

mod io;
mod pool;

use std::{
    collections::{HashMap, VecDeque},
    mem,
    net::SocketAddr,
    time::{Duration, Instant},
};

use slab::Slab;

pub use self::pool::PoolStatus;
use self::{
    io::{IoEngine, MAGIC_LEN},
    pool::Pool,
};

/// Limit (Messaging): Size of a frame on a direct stream.
/// Past it: The stream is closed.
pub(crate) const MAX_FRAME: usize = 65_535;
/// The other end of a temporary stream is not authenticated.
///
/// Limit (Messaging): Size of a frame on a temporary stream.
/// Past it: The stream is closed.
const MAX_TEMPORARY_FRAME: usize = 4096;
/// This bounds the pools too, since only temporary connections borrow from them.
///
/// Limit (Messaging): Temporary TCP streams, which carry the first contact with a peer (or a
/// quarter of the open-file limit, if lower).
/// Past it: The oldest is closed.
const MAX_TEMPORARY: usize = 4096;
/// Enough for a lost SYN to be resent twice.
///
/// Limit (Messaging): Lifetime of a temporary stream.
/// Past it: The stream is closed.
pub(crate) const TEMPORARY_LIFE: Duration = Duration::from_secs(5);
/// An engine that has not been needed for this long leaves its pool.
const TRIM_INTERVAL: Duration = Duration::from_secs(30);

/// The protocol on a stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum StreamProtocol {
    /// First contact.
    Bootstrap,
    /// Packets that datagrams cannot carry.
    Direct,
}

/// Identifies a socket. Its slot is reused, and the id as a whole is not.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StreamId {
    slot: u32,
    generation: u32,
}

impl StreamId {
    /// Small, and unique among open streams, so it can index the caller's sockets.
    pub fn slot(self) -> usize {
        self.slot as usize
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command {
    /// Start to connect. Its output waits until the socket takes it.
    Dial(StreamId, SocketAddr),
    /// The stream has new output to write.
    Write(StreamId),
    Close(StreamId),
}

/// A framing error.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Fault {
    #[error("the other end does not speak weft's peer protocol")]
    NotWeft,
    #[error("the other end speaks version {0} of the peer protocol")]
    Version(u8),
    #[error("the other end announced a frame of {0} bytes, which is over the limit")]
    TooLong(usize),
}

enum Engine {
    /// An accepted stream whose protocol is not yet known, with the bytes of the magic read so far.
    Unknown([u8; MAGIC_LEN], usize),
    Borrowed(IoEngine),
    Persistent {
        owner: u32,
    },
    /// Its owner has gone, and its last frames are being written.
    Draining(IoEngine),
}

struct Stream<R> {
    generation: u32,
    remote: SocketAddr,
    engine: Engine,
    role: R,
}

struct Persistent {
    engine: IoEngine,
    socket: Option<StreamId>,
}

/// A node's streams. `R` is what the caller keeps about each.
pub(crate) struct Streams<R> {
    streams: Slab<Stream<R>>,
    generation: u32,
    pools: [Pool; 2],
    persistent: HashMap<u32, Persistent>,
    /// The temporary connections and their deadlines, earliest first.
    temporary: VecDeque<(StreamId, Instant)>,
    next_trim: Option<Instant>,
    commands: VecDeque<Command>,
}

impl<R> Default for Streams<R> {
    fn default() -> Self {
        let pools = [StreamProtocol::Bootstrap, StreamProtocol::Direct].map(Pool::new);
        let (streams, generation, persistent, temporary, next_trim, commands) = Default::default();
        Self { streams, generation, pools, persistent, temporary, next_trim, commands }
    }
}

impl<R> Streams<R> {
    pub(crate) fn accept(&mut self, now: Instant, remote: SocketAddr, role: R) -> StreamId {
        self.insert(now, remote, Engine::Unknown([0; MAGIC_LEN], 0), role)
    }

    pub(crate) fn dial(
        &mut self,
        now: Instant,
        protocol: StreamProtocol,
        remote: SocketAddr,
        role: R,
    ) -> StreamId {
        let engine = Engine::Borrowed(self.pools[protocol as usize].lend());
        let id = self.insert(now, remote, engine, role);
        self.commands.push_back(Command::Dial(id, remote));
        id
    }

    /// Takes bytes up to the end of one frame, and returns its protocol once it is in `payload`.
    pub(crate) fn read(
        &mut self,
        id: StreamId,
        bytes: &mut &[u8],
        payload: &mut Vec<u8>,
    ) -> Result<Option<StreamProtocol>, Fault> {
        self.identify(id, bytes)?;
        let persistent =
            self.stream(id).is_some_and(|stream| !matches!(stream.engine, Engine::Borrowed(_)));
        let limit = if persistent { MAX_FRAME } else { MAX_TEMPORARY_FRAME };
        let Some(engine) = self.engine_mut(id) else { return Ok(None) };
        Ok(engine.read(bytes, limit, payload)?.then_some(engine.protocol))
    }

    pub(crate) fn send(&mut self, id: StreamId, payload: &[u8]) {
        let Some(engine) = self.engine_mut(id) else { return };
        let was_idle = engine.output().is_empty();
        engine.send(payload);
        self.commands.extend(was_idle.then_some(Command::Write(id)));
    }

    /// Sends only a version, so that the other end's read fails with [`Fault::Version`]. It must be
    /// the first output.
    pub(crate) fn send_version(&mut self, id: StreamId, version: u8) {
        self.engine_mut(id).into_iter().for_each(|engine| engine.send_version(version));
        self.commands.push_back(Command::Write(id));
    }

    /// Queues a frame on the owner's persistent engine, whether or not that has a socket.
    pub(crate) fn send_to(&mut self, owner: u32, payload: &[u8]) {
        let persistent = self.persistent_mut(owner);
        match persistent.socket {
            Some(id) => self.send(id, payload),
            None => persistent.engine.send(payload),
        }
    }

    /// The bytes that wait in the owner's persistent engine. The caller bounds them.
    pub(crate) fn backlog(&self, owner: u32) -> usize {
        self.persistent.get(&owner).map_or(0, |persistent| persistent.engine.output().len())
    }

    pub(crate) fn socket_of(&self, owner: u32) -> Option<StreamId> {
        self.persistent.get(&owner)?.socket
    }

    pub(crate) fn output(&mut self, id: StreamId) -> &[u8] {
        self.engine_mut(id).map_or(&[], |engine| engine.output())
    }

    pub(crate) fn advance(&mut self, id: StreamId, written: usize) {
        self.engine_mut(id).into_iter().for_each(|engine| engine.advance(written));
    }

    /// Makes a temporary connection the owner's persistent one, and closes the one that it had.
    /// Call it between frames.
    pub(crate) fn attach(&mut self, id: StreamId, owner: u32) {
        let Some(stream) = self.stream_mut(id) else { return };
        let borrowed = match mem::replace(&mut stream.engine, Engine::Persistent { owner }) {
            Engine::Borrowed(borrowed) => borrowed,
            other => return stream.engine = other,
        };
        if let Some(old) = self.socket_of(owner) {
            self.close(old);
        }
        let persistent = self.persistent_mut(owner);
        persistent.socket = Some(id);
        persistent.engine.restart_after(&borrowed);
        self.pools[borrowed.protocol as usize].take_back(borrowed);
        self.forget_deadline(id);
        self.commands.push_back(Command::Write(id));
    }

    /// Drops the owner's engine. Its socket stays, as a temporary one, to write what is queued.
    pub(crate) fn release(&mut self, now: Instant, owner: u32, role: R) {
        if let Some(Persistent { engine, socket: Some(id) }) = self.persistent.remove(&owner)
            && let Some(stream) = self.stream_mut(id)
        {
            (stream.engine, stream.role) = (Engine::Draining(engine), role);
            self.temporary.push_back((id, now + TEMPORARY_LIFE));
        }
    }

    /// Frees the empty buffers of the owner's engine.
    pub(crate) fn shrink(&mut self, owner: u32) {
        self.persistent.get_mut(&owner).into_iter().for_each(|idle| idle.engine.shrink());
    }

    /// Closes a stream, and returns its role if it was open.
    pub(crate) fn close(&mut self, id: StreamId) -> Option<R> {
        self.stream(id)?;
        let stream = self.streams.remove(id.slot());
        match stream.engine {
            Engine::Borrowed(engine) => self.pools[engine.protocol as usize].take_back(engine),
            Engine::Persistent { owner } => self.persistent_mut(owner).socket = None,
            Engine::Unknown(..) | Engine::Draining(_) => {}
        }
        self.forget_deadline(id);
        self.commands.push_back(Command::Close(id));
        Some(stream.role)
    }

    /// A temporary connection that the caller must close, because it has timed out or there are too
    /// many.
    pub(crate) fn overdue(&self, now: Instant) -> Option<StreamId> {
        let &(id, deadline) = self.temporary.front()?;
        (deadline <= now || self.temporary.len() > MAX_TEMPORARY).then_some(id)
    }

    /// The oldest temporary connection, if there are at least `count`.
    pub(crate) fn oldest_of(&self, count: usize) -> Option<StreamId> {
        self.temporary.front().filter(|_| self.temporary.len() >= count).map(|&(id, _)| id)
    }

    pub(crate) fn handle_timeout(&mut self, now: Instant) {
        if self.next_trim.take_if(|trim| *trim <= now).is_some() {
            self.pools.iter_mut().for_each(Pool::trim);
            let in_use = self.pools().iter().any(|pool| pool.idle + pool.lent > 0);
            self.next_trim = (in_use || !self.temporary.is_empty()).then_some(now + TRIM_INTERVAL);
        }
    }

    pub(crate) fn poll_timeout(&self) -> Option<Instant> {
        self.temporary
            .front()
            .map(|&(_, deadline)| deadline)
            .into_iter()
            .chain(self.next_trim)
            .min()
    }

    pub(crate) fn poll_command(&mut self) -> Option<Command> {
        self.commands.pop_front()
    }

    pub(crate) fn role(&self, id: StreamId) -> Option<&R> {
        self.stream(id).map(|stream| &stream.role)
    }

    pub(crate) fn set_role(&mut self, id: StreamId, role: R) {
        if let Some(stream) = self.stream_mut(id) {
            stream.role = role;
        }
    }

    pub(crate) fn remote(&self, id: StreamId) -> Option<SocketAddr> {
        self.stream(id).map(|stream| stream.remote)
    }

    /// In the order of [`StreamProtocol`].
    pub(crate) fn pools(&self) -> [PoolStatus; 2] {
        self.pools.each_ref().map(Pool::status)
    }

    /// How many are temporary, and how many persistent.
    pub(crate) fn counts(&self) -> (usize, usize) {
        (self.temporary.len(), self.streams.len() - self.temporary.len())
    }

    fn insert(&mut self, now: Instant, remote: SocketAddr, engine: Engine, role: R) -> StreamId {
        self.generation = self.generation.wrapping_add(1);
        let generation = self.generation;
        let slot = self.streams.insert(Stream { generation, remote, engine, role }) as u32;
        let id = StreamId { slot, generation };
        self.temporary.push_back((id, now + TEMPORARY_LIFE));
        self.next_trim.get_or_insert(now + TRIM_INTERVAL);
        id
    }

    /// Gives an accepted connection an engine from the pool, once its first bytes identify the
    /// protocol.
    fn identify(&mut self, id: StreamId, bytes: &mut &[u8]) -> Result<(), Fault> {
        let Some(Stream { engine: Engine::Unknown(magic, filled), .. }) = self.stream_mut(id)
        else {
            return Ok(());
        };
        let (taken, rest) = bytes.split_at(bytes.len().min(MAGIC_LEN - *filled));
        magic[*filled..][..taken.len()].copy_from_slice(taken);
        (*filled, *bytes) = (*filled + taken.len(), rest);
        if *filled == MAGIC_LEN {
            let protocol = StreamProtocol::of_magic(magic).ok_or(Fault::NotWeft)?;
            let mut engine = self.pools[protocol as usize].lend();
            engine.start_with_magic();
            self.streams[id.slot()].engine = Engine::Borrowed(engine);
        }
        Ok(())
    }

    fn forget_deadline(&mut self, id: StreamId) {
        if let Some(position) = self.temporary.iter().position(|&(other, _)| other == id) {
            self.temporary.remove(position);
        }
    }

    fn stream(&self, id: StreamId) -> Option<&Stream<R>> {
        self.streams.get(id.slot()).filter(|stream| stream.generation == id.generation)
    }

    fn stream_mut(&mut self, id: StreamId) -> Option<&mut Stream<R>> {
        self.streams.get_mut(id.slot()).filter(|stream| stream.generation == id.generation)
    }

    fn engine_mut(&mut self, id: StreamId) -> Option<&mut IoEngine> {
        let stream =
            self.streams.get_mut(id.slot()).filter(|stream| stream.generation == id.generation)?;
        match &mut stream.engine {
            Engine::Unknown(..) => None,
            Engine::Borrowed(engine) | Engine::Draining(engine) => Some(engine),
            Engine::Persistent { owner } => Some(&mut self.persistent.get_mut(owner)?.engine),
        }
    }

    fn persistent_mut(&mut self, owner: u32) -> &mut Persistent {
        let new = || Persistent { engine: IoEngine::new(StreamProtocol::Direct), socket: None };
        self.persistent.entry(owner).or_insert_with(new)
    }
}

#[cfg(test)]
mod tests;
