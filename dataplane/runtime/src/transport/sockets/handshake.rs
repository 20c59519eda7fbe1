//! Accepted sockets, from their first byte until their request has been answered.

use std::{
    collections::BTreeMap,
    io::{Read, Write},
    net::SocketAddr,
    rc::Rc,
    time::{Duration, Instant},
};

use mio::net::TcpStream;
use socket2::SockRef;
use weft_protocol::handshake::{REQUEST_LEN, Request, inquiry};

use super::{
    Shared, attempt,
    descriptors::{Supply, share_for_strangers},
    link::SocketLink,
};
use crate::{
    End, Protocol, Transport,
    transport::{Arrival, Incoming, Link, Notice},
};

/// A client sends its request as soon as it has connected. This allows for several lost packets.
///
/// Limit (Listeners and connections): Time for a TCP client to send its connection request.
/// Past it: The client is closed.
const TIMEOUT: Duration = Duration::from_secs(10);
/// Limit (Listeners and connections): TCP clients that have not yet sent a whole connection request
/// (or a quarter of the open-file limit, if lower).
/// Past it: New clients wait in the kernel's backlog.
const MAX_HANDSHAKES: usize = 4096;
/// At the limit, a socket that has been silent for this long is closed for a new one, so that
/// silent sockets cannot lock real clients out. A client that opens thousands at once writes to
/// each well within it.
///
/// Limit (Listeners and connections): Time for a TCP client to send its connection request, while
/// new clients wait in the kernel's backlog.
/// Past it: The oldest client is closed.
const GRACE: Duration = Duration::from_secs(2);

/// An accepted socket, and as much of its request as has arrived.
pub(super) struct Handshake {
    listener: u64,
    protocol: Protocol,
    stream: TcpStream,
    client: SocketAddr,
    request: Vec<u8>,
    deadline: Instant,
    supply: Supply,
}

impl Handshake {
    pub(super) fn new(
        now: Instant,
        listener: u64,
        protocol: Protocol,
        stream: TcpStream,
        client: SocketAddr,
    ) -> Self {
        let (supply, deadline) = (Supply::after(&stream), now + TIMEOUT);
        Self { listener, protocol, stream, client, request: Vec::new(), deadline, supply }
    }
}

/// The handshakes in progress, ordered by sequence number and so by deadline.
#[derive(Default)]
pub(super) struct Handshakes(BTreeMap<u64, Handshake>);

impl Handshakes {
    pub(super) fn begin(&mut self, shared: &Rc<Shared>, sequence: u64, mut handshake: Handshake) {
        let mut buffer = [0; REQUEST_LEN];
        while handshake.protocol == Protocol::Weft && Request::is_incomplete(&handshake.request) {
            match attempt(|| handshake.stream.read(&mut buffer[handshake.request.len()..])) {
                Ok(Some(0)) | Err(_) => return,
                Ok(Some(len)) => {
                    handshake.request.extend_from_slice(&buffer[handshake.request.len()..][..len])
                }
                Ok(None) if handshake.supply == Supply::Last => break,
                Ok(None) => {
                    self.0.insert(sequence, handshake);
                    return;
                }
            }
        }
        shared.context.post(Notice::Arrived(Arrival {
            listener: handshake.listener,
            sequence,
            transport: Transport::Sockets,
            client: handshake.client,
            port: None,
            request: handshake.request.clone(),
            incoming: Box::new(SocketIncoming { shared: shared.clone(), sequence, handshake }),
        }));
    }

    /// Whether there is room for one more socket. At the limit, it first closes one that has been
    /// silent for too long.
    pub(super) fn make_room(&mut self, now: Instant) -> bool {
        let room = MAX_HANDSHAKES.min(share_for_strangers());
        if self.0.len() >= room
            && self.poll_timeout().is_some_and(|deadline| deadline - TIMEOUT + GRACE <= now)
        {
            self.0.pop_first();
        }
        self.0.len() < room
    }

    /// Continues reading a request. Returns false if no handshake has this sequence number.
    pub(super) fn read(&mut self, shared: &Rc<Shared>, sequence: u64) -> bool {
        self.0.remove(&sequence).map(|handshake| self.begin(shared, sequence, handshake)).is_some()
    }

    pub(super) fn expire(&mut self, now: Instant) {
        while self.poll_timeout().is_some_and(|deadline| deadline <= now) {
            self.0.pop_first();
        }
    }

    pub(super) fn poll_timeout(&self) -> Option<Instant> {
        self.0.values().next().map(|handshake| handshake.deadline)
    }
}

struct SocketIncoming {
    shared: Rc<Shared>,
    sequence: u64,
    handshake: Handshake,
}

impl Incoming for SocketIncoming {
    fn inquires_about(&self) -> Option<SocketAddr> {
        let Handshake { request, stream, .. } = &self.handshake;
        (request == inquiry::QUESTION).then(|| stream.local_addr().ok()).flatten()
    }

    fn lacks_descriptors(&self) -> bool {
        self.handshake.supply != Supply::Ample
    }

    /// A raw client that has written and then shut down its side is still waiting for an answer.
    fn has_left(&self) -> bool {
        matches!(attempt(|| self.handshake.stream.peek(&mut [0])), Ok(Some(0)) | Err(_))
    }

    fn accept(self: Box<Self>, reply: &[u8]) -> Result<Box<dyn Link>, (Box<dyn Incoming>, End)> {
        let Self { shared, sequence, handshake } = *self;
        let reply = (handshake.protocol == Protocol::Weft).then_some(reply);
        Ok(Box::new(SocketLink::accepted(shared, sequence, handshake.stream, reply)))
    }

    /// A failure here means that the client has gone. A reply always fits a new socket's buffer.
    fn reject(mut self: Box<Self>, reply: &[u8]) {
        let _ = match self.handshake.protocol {
            Protocol::Weft => self.handshake.stream.write_all(reply),
            // A reset is the only way to tell a raw client that this is not an empty answer.
            Protocol::Raw => SockRef::from(&self.handshake.stream).set_linger(Some(Duration::ZERO)),
        };
    }
}
