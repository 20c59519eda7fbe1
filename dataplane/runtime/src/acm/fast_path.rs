//! The fast path, for clients that ask for one cached path after another.
//!
//! For them, epoll and waking a thread and a task cost more than the answer. So one task takes
//! their sockets out of epoll and reads each in turn, for as long as the requests keep coming. A
//! request that cannot be answered at once returns the client to its own task, which handles all
//! timeouts.

use std::{
    io::ErrorKind,
    sync::Arc,
    thread::available_parallelism,
    time::{Duration, Instant},
};

use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot},
    task::yield_now,
};

use super::{
    client::Client,
    connection::{Connection, Input, READ_BYTES},
    job::PortSnapshot,
    service::Service,
};
use crate::busy_poll::BusyPoll;

/// The thread's other work waits for one round over the clients, which this keeps short.
const MAX_CLIENTS: usize = 128;
/// A client that pauses for longer is no longer busy.
pub(super) const MAX_GAP: Duration = Duration::from_millis(2);
/// How long polling continues while all clients are silent, for each of them. It is about twice
/// what a client takes to wake and ask again.
const LINGER: Duration = Duration::from_micros(50);

struct PolledClient {
    connection: Connection,
    client: Client,
    poll: BusyPoll,
    return_to: oneshot::Sender<(Connection, Client)>,
    _permit: OwnedSemaphorePermit,
}

/// A handle for moving clients to the fast path.
#[derive(Clone)]
pub(super) struct FastPath {
    permits: Arc<Semaphore>,
    /// Bounded by `permits`.
    incoming: mpsc::UnboundedSender<PolledClient>,
}

impl FastPath {
    /// Also returns the task that polls the clients.
    pub(super) fn new(service: Arc<Service>) -> (Self, impl Future<Output = ()>) {
        // On a single core, polling would only keep the client from running.
        let has_cores = available_parallelism().is_ok_and(|cores| cores.get() > 1);
        let permits = Arc::new(Semaphore::new(if has_cores { MAX_CLIENTS } else { 0 }));
        let (incoming, arrivals) = mpsc::unbounded_channel();
        (Self { permits, incoming }, run(service, arrivals))
    }

    /// Admits a busy client, if there is room.
    pub(super) fn admit(&self, poll: &BusyPoll) -> Option<OwnedSemaphorePermit> {
        if !poll.is_busy() || self.incoming.is_closed() {
            return None;
        }
        self.permits.clone().try_acquire_owned().ok()
    }

    /// Serves the client until it needs its own task again, and then returns it. `None` if the
    /// server has stopped.
    pub(super) async fn serve(
        &self,
        permit: OwnedSemaphorePermit,
        connection: Connection,
        client: Client,
    ) -> Option<(Connection, Client)> {
        let (return_to, returned) = oneshot::channel();
        let poll = BusyPoll::new(Instant::now(), MAX_GAP);
        let polled = PolledClient { connection, client, poll, return_to, _permit: permit };
        self.incoming.send(polled).ok()?;
        returned.await.ok()
    }
}

async fn run(service: Arc<Service>, mut incoming: mpsc::UnboundedReceiver<PolledClient>) {
    let (mut clients, mut buffer) = (Vec::new(), [0; READ_BYTES]);
    while incoming.recv_many(&mut clients, MAX_CLIENTS).await > 0 {
        while !clients.is_empty() {
            poll_all(&mut clients, &service, &mut buffer);
            // The runtime then polls its descriptors without sleeping.
            yield_now().await;
            clients.extend(std::iter::from_fn(|| incoming.try_recv().ok()));
        }
    }
}

fn poll_all(
    clients: &mut Vec<PolledClient>,
    service: &Arc<Service>,
    buffer: &mut [u8; READ_BYTES],
) {
    let (now, snapshot) = (Instant::now(), PortSnapshot::default());
    let leaving = clients
        .extract_if(.., |polled| polled.poll_once(service, &snapshot, now, buffer).is_none());
    leaving.for_each(PolledClient::leave);
    let linger = LINGER * clients.len() as u32;
    if *service.closing.borrow() || clients.iter().all(|polled| polled.poll.idle_time(now) > linger)
    {
        clients.drain(..).for_each(PolledClient::leave);
    }
}

impl PolledClient {
    /// Returns `None` if the client must leave the fast path. Its own task then sees the same end
    /// of input or error.
    fn poll_once(
        &mut self,
        service: &Arc<Service>,
        snapshot: &PortSnapshot,
        now: Instant,
        buffer: &mut [u8; READ_BYTES],
    ) -> Option<()> {
        let length = match self.connection.read(buffer) {
            Ok(Input { length: length @ 1.., .. }) => length,
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                return (!self.poll.has_paused(now)).then_some(());
            }
            _ => return None,
        };
        self.poll.note_input(now);
        self.client.session.handle_input(&buffer[..length]);
        self.client.take_requests(service, snapshot);
        let session = &mut self.client.session;
        if !session.output().is_empty() {
            let written = self.connection.write(session.output()).ok()?;
            session.handle_written(written);
        }
        session.is_idle().then(|| self.connection.handle_idle().ok())?
    }

    fn leave(self) {
        let _ = self.return_to.send((self.connection, self.client));
    }
}
