//! Every call on a real device, on the Soft-RoCE lab's first host. `tests/memcheck` runs these
//! under valgrind.

mod datagrams;
mod handshakes;
mod transfers;

use std::{net::SocketAddr, os::fd::AsRawFd, process::Command, rc::Rc, sync::Arc, time::Duration};

use crate::{
    cm::{CmId, Event, EventChannel, EventKind, Peer},
    verbs::{
        Buffer, BufferPool, Completion, CompletionQueue, Device, Disposal, ProtectionDomain,
        QueuePair, Receives, SharedReceiveQueue,
    },
};

const TEST_TIMEOUT: Duration = Duration::from_secs(60);
const BUFFER_LEN: usize = 2048;

pub(crate) fn shell(script: &str) {
    assert!(std::path::Path::new("/lab/ready1").exists(), "this runs only in the Soft-RoCE lab");
    assert!(Command::new("sh").args(["-ec", script]).status().unwrap().success(), "{script}");
}

pub(crate) fn await_readable(source: &impl AsRawFd) {
    let mut entry = libc::pollfd { fd: source.as_raw_fd(), events: libc::POLLIN, revents: 0 };
    // SAFETY: there is one entry.
    let ready = unsafe { libc::poll(&raw mut entry, 1, TEST_TIMEOUT.as_millis() as i32) };
    assert_eq!(ready, 1, "nothing came");
}

/// At least `count`.
fn completions(queue: &CompletionQueue, count: usize) -> Vec<Completion> {
    let mut completed = Vec::new();
    loop {
        queue.arm();
        while queue.poll(&mut completed) {}
        if completed.len() >= count {
            return completed;
        }
        await_readable(queue);
        queue.clear_wakeups();
    }
}

/// What both ends of a connection use.
struct Host {
    channel: EventChannel,
    domain: Arc<ProtectionDomain>,
    queue: Rc<CompletionQueue>,
    buffers: Rc<BufferPool>,
}

struct End {
    id: CmId,
    pair: QueuePair,
}

impl Host {
    fn new() -> Self {
        Self::on(Device::open_named("rxe0").unwrap())
    }

    fn on(device: Device) -> Self {
        let device = Arc::new(device);
        let domain = ProtectionDomain::new(&device).unwrap();
        let buffers = BufferPool::new(&domain, BUFFER_LEN, 4).unwrap();
        let queue = CompletionQueue::new(&device).unwrap();
        Self { channel: EventChannel::new().unwrap(), domain, queue, buffers }
    }

    fn buffer(&self, bytes: &[u8]) -> Buffer {
        let mut buffer = self.buffers.take().unwrap();
        buffer[..bytes.len()].copy_from_slice(bytes);
        buffer
    }

    fn event(&self) -> Event {
        loop {
            match self.channel.poll().unwrap() {
                Some(event) => return event,
                None => await_readable(&self.channel),
            }
        }
    }

    fn listen(&self, address: &str) -> CmId {
        let listener = CmId::new(&self.channel, 1).unwrap();
        listener.bind(address.parse().unwrap()).and_then(|()| listener.listen()).unwrap();
        listener
    }

    /// An id, and the event with which resolving its address ended.
    fn resolve(&self, address: SocketAddr) -> (CmId, Event) {
        let id = CmId::new(&self.channel, 2).unwrap();
        id.set_traffic_class(32).unwrap();
        id.resolve_address(None, address, TEST_TIMEOUT).unwrap();
        (id, self.event())
    }

    /// Sends a request from an id whose route is being resolved, and returns what it leads to.
    fn request(&self, id: CmId) -> (End, Event) {
        assert!(matches!(self.event().kind, EventKind::RouteResolved));
        let shared = SharedReceiveQueue::new(&self.domain, &self.queue, BUFFER_LEN, 4).unwrap();
        let pair = QueuePair::new(&self.domain, 8, Receives::Shared(&shared)).unwrap();
        id.connect(&pair, b"request").unwrap();
        (End { id, pair }, self.event())
    }

    /// A client whose queue pair is connected and which has not confirmed, and its server.
    fn accept(&self) -> (End, End) {
        let listener = self.listen("192.0.2.1:0");
        let (id, _) = self.resolve(listener.local_address().unwrap());
        id.route_resolver().unwrap().resolve(TEST_TIMEOUT).unwrap();
        let (client, Event { kind, peer, .. }) = self.request(id);
        let EventKind::ConnectRequest(mut id) = kind else { panic!("no request came") };
        assert_padded(&peer, b"request", 56);
        id.set_token(3);
        // The last of several, so that its buffers are not at the start of their registration.
        let buffers = BufferPool::several(&self.domain, BUFFER_LEN, 4, 3).unwrap().pop().unwrap();
        let own = Receives::Own { completions: &self.queue, buffers };
        let pair = QueuePair::new(&self.domain, 8, own).unwrap();
        pair.connect(&id).and_then(|()| id.accept(&pair, &peer, b"accept")).unwrap();

        let answer = self.event();
        assert!(matches!(answer.kind, EventKind::ConnectResponse));
        assert_eq!((answer.token, answer.peer.qp_number), (client.id.token(), pair.number()));
        assert_padded(&answer.peer, b"accept", 196);
        client.pair.connect(&client.id).unwrap();
        (client, End { id, pair })
    }

    fn connect(&self) -> (End, End) {
        let (client, server) = self.accept();
        client.id.establish().unwrap();
        assert!(matches!(self.event(), Event { kind: EventKind::Established, token: 3, .. }));
        (client, server)
    }
}

fn assert_padded(peer: &Peer, data: &[u8], len: usize) {
    assert_eq!(peer.private_data, [data, &vec![0; len - data.len()]].concat());
}
