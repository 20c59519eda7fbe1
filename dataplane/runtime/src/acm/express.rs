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
    job::Moment,
    service::Service,
};
use crate::busy_poll::BusyPoll;

/// The thread's other work waits for one round over the clients, which this keeps short.
const PLACES: usize = 128;
/// A client that pauses for longer is no longer busy.
pub(super) const MAX_GAP: Duration = Duration::from_millis(2);
/// How long polling continues while all clients are silent, for each of them. It is about twice
/// what a client takes to wake and ask again.
const LINGER: Duration = Duration::from_micros(50);

pub(super) struct Place(#[expect(dead_code, reason = "dropping it frees it")] OwnedSemaphorePermit);

struct Member {
    connection: Connection,
    client: Client,
    poll: BusyPoll,
    home: oneshot::Sender<(Connection, Client)>,
    _place: Place,
}

/// A handle for moving clients to the fast path.
#[derive(Clone)]
pub(super) struct Express {
    places: Arc<Semaphore>,
    /// Bounded by `permits`.
    newcomers: mpsc::UnboundedSender<Member>,
}

impl Express {
    /// Also returns the task that polls the clients.
    pub(super) fn new(service: Arc<Service>) -> (Self, impl Future<Output = ()>) {
        // On a single core, polling would only keep the client from running.
        let has_cores = available_parallelism().is_ok_and(|cores| cores.get() > 1);
        let places = Arc::new(Semaphore::new(if has_cores { PLACES } else { 0 }));
        let (newcomers, arrivals) = mpsc::unbounded_channel();
        (Self { places, newcomers }, run(service, arrivals))
    }

    /// Admits a busy client, if there is room.
    pub(super) fn place_for(&self, poll: &BusyPoll) -> Option<Place> {
        if !poll.is_busy() || self.newcomers.is_closed() {
            return None;
        }
        self.places.clone().try_acquire_owned().ok().map(Place)
    }

    /// Serves the client until it needs its own task again, and then returns it. `None` if the
    /// server has stopped.
    pub(super) async fn serve(
        &self,
        place: Place,
        connection: Connection,
        client: Client,
    ) -> Option<(Connection, Client)> {
        let (home, returned) = oneshot::channel();
        let poll = BusyPoll::new(Instant::now(), MAX_GAP);
        let member = Member { connection, client, poll, home, _place: place };
        self.newcomers.send(member).ok()?;
        returned.await.ok()
    }
}

async fn run(service: Arc<Service>, mut newcomers: mpsc::UnboundedReceiver<Member>) {
    let (mut members, mut buffer) = (Vec::new(), [0; READ_BYTES]);
    while newcomers.recv_many(&mut members, PLACES).await > 0 {
        while !members.is_empty() {
            take_round(&mut members, &service, &mut buffer);
            // The runtime then looks at its descriptors without sleeping.
            yield_now().await;
            members.extend(std::iter::from_fn(|| newcomers.try_recv().ok()));
        }
    }
}

fn take_round(members: &mut Vec<Member>, service: &Arc<Service>, buffer: &mut [u8; READ_BYTES]) {
    let (now, moment) = (Instant::now(), Moment::default());
    let leaving =
        members.extract_if(.., |member| member.take_turn(service, &moment, now, buffer).is_none());
    leaving.for_each(Member::go_home);
    let linger = LINGER * members.len() as u32;
    if *service.closing.borrow() || members.iter().all(|member| member.poll.idle_time(now) > linger)
    {
        members.drain(..).for_each(Member::go_home);
    }
}

impl Member {
    /// Returns `None` if the client must leave the fast path. Its own task then sees the same end
    /// of input or error.
    fn take_turn(
        &mut self,
        service: &Arc<Service>,
        moment: &Moment,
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
        self.client.take_requests(service, moment);
        let session = &mut self.client.session;
        if !session.output().is_empty() {
            let written = self.connection.write(session.output()).ok()?;
            session.handle_written(written);
        }
        session.is_idle().then(|| self.connection.handle_idle().ok())?
    }

    fn go_home(self) {
        let _ = self.home.send((self.connection, self.client));
    }
}
