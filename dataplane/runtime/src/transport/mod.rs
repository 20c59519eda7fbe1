//! What the engine needs from a transport. Transports move bytes and report what they see; every
//! decision is the engine's, or a state machine's.

pub(crate) mod sockets;
#[cfg(feature = "rdma")]
mod verbs;
#[cfg(not(feature = "rdma"))]
#[path = "without_verbs.rs"]
mod verbs;

use std::{
    cell::{Cell, RefCell},
    collections::VecDeque,
    io,
    net::SocketAddr,
    rc::Rc,
    time::{Duration, Instant},
};

#[cfg(not(feature = "rdma"))]
pub(crate) use verbs::NOT_BUILT;
pub(crate) use verbs::device_names;
use weft_protocol::endpoint::{Command, Endpoint, memory::Domain};

use crate::{
    Address, End, Mtus, PortName, Protocol, QpNumber, Transport, error::BindProblem, sa::Sa,
};

/// On verbs, a message, put or get of up to this many bytes is copied through buffers that are already
/// registered. On an adapter, registering and deregistering take longer than that copy.
pub(crate) const MAX_COPIED: usize = 4 << 20;

/// A failure in a transport ends its connection.
type Result<T, E = End> = std::result::Result<T, E>;

/// One transport's state on one worker.
pub(crate) trait Stack {
    fn bind(
        &mut self,
        listener: u64,
        address: SocketAddr,
        protocol: Protocol,
    ) -> Result<Box<dyn Acceptor>, BindProblem>;

    fn dial(&mut self, sequence: u64, target: &Target, timeout: Duration) -> Result<Box<dyn Link>>;

    /// One of the descriptors that it registered is ready.
    fn handle_ready(&mut self, now: Instant, token: Token);

    /// Ends the access of the domain's peers to the region, on every device.
    fn revoke(&mut self, _domain: &Domain, _region: &str) {}

    /// Collects what has happened, and posts it as notices.
    fn poll(&mut self, now: Instant);

    /// Makes sure that whatever happens next wakes the worker. False if it must poll once more first.
    fn prepare_to_sleep(&mut self) -> bool {
        true
    }

    fn poll_timeout(&self) -> Option<Instant>;
}

/// A bound address. Dropping it unbinds.
pub(crate) trait Acceptor {
    fn port(&self) -> u16;

    fn device(&self) -> Option<String> {
        None
    }

    /// Why it can take no more requests, if that has happened.
    fn lost(&self) -> Option<String> {
        None
    }

    /// Posts the requests that the kernel still holds, so that they can be answered before unbinding.
    fn drain(&self, now: Instant);
}

/// The means of answering one request.
pub(crate) trait Incoming {
    fn has_left(&self) -> bool;

    /// The local address, if this is an inquiry whether that address has an RDMA device, and not a
    /// request.
    fn inquires_about(&self) -> Option<SocketAddr> {
        None
    }

    /// Whether its socket uses a descriptor from the process's reserve.
    fn lacks_descriptors(&self) -> bool {
        false
    }

    /// Accepts the request. After a failure, it can still be rejected.
    fn accept(self: Box<Self>, reply: &[u8]) -> Result<Box<dyn Link>, (Box<dyn Incoming>, End)>;

    fn reject(self: Box<Self>, reply: &[u8]);
}

/// One connection's transport resources. Dropping it disconnects.
pub(crate) trait Link {
    /// Whether the command must wait, and the link be left alone, until a [`Notice::Ready`].
    fn postpones(&mut self, _command: Command) -> bool {
        false
    }

    fn execute(&mut self, now: Instant, command: Command, endpoint: &mut Endpoint) -> Result<()>;

    /// Gives the endpoint what has arrived, and sends what it has ready. `notified` says that a
    /// [`Notice::Ready`] has come since the last call.
    fn pump(&mut self, now: Instant, notified: bool, endpoint: &mut Endpoint) -> Result<()>;

    /// Whether [`Self::read_ahead`] may be used now, instead of waiting for a notice.
    fn can_read_ahead(&self, _endpoint: &Endpoint) -> bool {
        false
    }

    /// Tries to read without a notice, and returns whether anything came.
    fn read_ahead(&mut self, _now: Instant, _endpoint: &mut Endpoint) -> Result<bool> {
        Ok(false)
    }

    /// While it is busy-polled, arriving bytes raise no notice, which saves the kernel a wake-up
    /// for each packet.
    fn set_busy_polled(&mut self, _is_muted: bool) -> Result<()> {
        Ok(())
    }

    /// Reports that the connection has ended because its peer stopped responding.
    fn note_silence(&mut self) {}

    fn describe(&self) -> LinkInfo;
}

#[derive(Clone, Debug, Default)]
pub(crate) struct LinkInfo {
    pub(crate) local: Option<Address>,
    pub(crate) port: Option<PortName>,
    pub(crate) local_qp: Option<QpNumber>,
    pub(crate) peer_qp: Option<QpNumber>,
    pub(crate) mtus: Mtus,
}

/// The address and request of an outgoing connection.
pub(crate) struct Target {
    pub(crate) address: SocketAddr,
    pub(crate) source: Option<SocketAddr>,
    pub(crate) traffic_class: Option<u8>,
    #[cfg_attr(not(feature = "rdma"), expect(dead_code, reason = "only verbs reads it"))]
    pub(crate) protocol: Protocol,
    pub(crate) request: Vec<u8>,
}

/// A request, as its transport queues it.
pub(crate) struct Arrival {
    pub(crate) listener: u64,
    pub(crate) sequence: u64,
    pub(crate) transport: Transport,
    pub(crate) client: SocketAddr,
    pub(crate) port: Option<PortName>,
    pub(crate) request: Vec<u8>,
    pub(crate) incoming: Box<dyn Incoming>,
}

pub(crate) enum Notice {
    Arrived(Arrival),
    /// Something has happened to the request or connection with this sequence number.
    Ready(u64),
    /// An acceptor may have been lost.
    #[cfg_attr(not(feature = "rdma"), expect(dead_code, reason = "only verbs raises it"))]
    BindingsStale,
}

/// The owner of the descriptor or rdma_cm id that an event is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Token {
    /// A connection or a request, by sequence number.
    Connection(u64),
    Listener(u64),
    /// The verbs stack's own descriptors.
    Verbs(u64),
    Messaging(u64),
}

impl From<Token> for u64 {
    fn from(token: Token) -> Self {
        match token {
            Token::Connection(number) => number << 2,
            Token::Listener(number) => number << 2 | 1,
            Token::Verbs(number) => number << 2 | 2,
            Token::Messaging(number) => number << 2 | 3,
        }
    }
}

impl From<u64> for Token {
    fn from(bits: u64) -> Self {
        match bits & 3 {
            0 => Self::Connection(bits >> 2),
            1 => Self::Listener(bits >> 2),
            2 => Self::Verbs(bits >> 2),
            _ => Self::Messaging(bits >> 2),
        }
    }
}

impl From<Token> for mio::Token {
    fn from(token: Token) -> Self {
        const { assert!(usize::BITS >= u64::BITS, "tokens need 64 bits") };
        Self(u64::from(token) as usize)
    }
}

/// What the engine shares with its transports.
pub(crate) struct Context {
    pub(crate) registry: mio::Registry,
    #[cfg_attr(not(feature = "rdma"), expect(dead_code, reason = "only verbs needs paths"))]
    pub(crate) sa: Option<Sa>,
    last_sequence: Cell<u64>,
    /// How many epoll events have reported a hang-up or an error.
    hang_ups: Cell<u64>,
    /// Emptied on every turn, and each transport bounds what it adds in one.
    notices: RefCell<VecDeque<Notice>>,
}

impl Context {
    pub(crate) fn new(poll: &mio::Poll, sa: Option<Sa>) -> io::Result<Rc<Self>> {
        let (last_sequence, hang_ups, notices) = Default::default();
        Ok(Rc::new(Self {
            registry: poll.registry().try_clone()?,
            sa,
            last_sequence,
            hang_ups,
            notices,
        }))
    }

    pub(crate) fn next_sequence(&self) -> u64 {
        self.last_sequence.update(|last| last + 1);
        self.last_sequence.get()
    }

    pub(crate) fn note_hang_up(&self) {
        self.hang_ups.update(|count| count + 1);
    }

    pub(crate) fn next_notice(&self) -> Option<Notice> {
        self.notices.borrow_mut().pop_front()
    }

    pub(crate) fn has_notices(&self) -> bool {
        !self.notices.borrow().is_empty()
    }

    fn post(&self, notice: Notice) {
        self.notices.borrow_mut().push_back(notice);
    }
}

/// Every transport of one worker.
pub(crate) struct Stacks {
    verbs: verbs::VerbsStack,
    sockets: sockets::SocketStack,
}

impl Stacks {
    pub(crate) fn new(context: &Rc<Context>) -> Self {
        Self {
            verbs: verbs::VerbsStack::new(context.clone()),
            sockets: sockets::SocketStack::new(context.clone()),
        }
    }

    pub(crate) fn get(&mut self, transport: Transport) -> &mut dyn Stack {
        match transport {
            Transport::Verbs => &mut self.verbs,
            Transport::Sockets => &mut self.sockets,
        }
    }

    pub(crate) fn handle_ready(&mut self, now: Instant, token: Token) {
        match token {
            Token::Verbs(_) => self.verbs.handle_ready(now, token),
            Token::Connection(_) | Token::Listener(_) => self.sockets.handle_ready(now, token),
            Token::Messaging(_) => {}
        }
    }

    /// False only if no request on verbs can reach this worker at one of the node's addresses.
    pub(crate) fn has_verbs_at(&mut self, address: SocketAddr) -> bool {
        self.verbs.has_device_for(address)
    }

    pub(crate) fn revoke(&mut self, domain: &Domain, region: &str) {
        self.verbs.revoke(domain, region);
    }

    pub(crate) fn poll(&mut self, now: Instant) {
        self.verbs.poll(now);
        self.sockets.poll(now);
    }

    pub(crate) fn prepare_to_sleep(&mut self) -> bool {
        self.verbs.prepare_to_sleep() & self.sockets.prepare_to_sleep()
    }

    pub(crate) fn poll_timeout(&self) -> Option<Instant> {
        self.verbs.poll_timeout().into_iter().chain(self.sockets.poll_timeout()).min()
    }
}
