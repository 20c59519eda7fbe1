//! Admits clients, within the limits.

use std::{
    collections::HashMap,
    fs::File,
    io,
    net::Shutdown,
    os::fd::{AsFd, OwnedFd},
    sync::Arc,
    time::Duration,
};

use futures_util::FutureExt;
use socket2::Socket;
use tokio::{
    task::{self, JoinError, JoinSet},
    time::{Instant, sleep, timeout_at},
};

use super::{
    Keeper,
    client::{self, End},
    connection::Connection,
    fast_path::FastPath,
    lock,
    service::Service,
    stream::{Listeners, Stream},
};
use crate::{OutOfDescriptors, sa::Requester, transport::sockets::descriptors};

/// The pause after a failed accept. Retrying at once would monopolise the SA's thread.
const RETRY_DELAY: Duration = Duration::from_millis(100);
/// When the server closes, how long a client has to finish its current request or reply.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);

/// Why the server closed a client's connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Dismissal {
    /// [`Limits::max_clients`](super::Limits::max_clients) was reached.
    #[error("too many clients are connected")]
    TooManyClients,
    /// The process had no descriptor for it.
    #[error("the server has run out of file descriptors")]
    NoDescriptors,
    /// It did not read its replies.
    #[error("it does not read its replies")]
    NotReading,
    /// After a crash or a panic, it is unknown which of its requests were answered. It gets no more
    /// replies but may still send, so librdmacm continues and asks the kernel instead.
    #[error("a crash interrupted its reply, so it must ask the kernel for paths")]
    Interrupted,
}

/// The connected clients.
struct Clients<D> {
    service: Arc<Service>,
    fast_path: FastPath,
    is_kept: bool,
    on_dismissal: D,
    tasks: JoinSet<Option<End>>,
    /// The sockets are held here too, so that a task's panic does not close one.
    by_task: HashMap<task::Id, (Requester, Arc<Socket>)>,
    by_user: HashMap<Option<u32>, usize>,
    /// The connections that were idle when the server closed.
    idle_connections: Vec<OwnedFd>,
}

pub(super) fn user(requester: Requester) -> Option<u32> {
    match requester {
        Requester::Process { uid, .. } => Some(uid),
        _ => None,
    }
}

impl<D: Fn(Requester, Dismissal)> Clients<D> {
    /// Whether to admit a client. Some capacity is reserved for other users, and some descriptors
    /// for the rest of the process.
    fn have_room_for(&self, requester: Requester) -> bool {
        let max_clients = lock(&self.service.limits).max_clients;
        let limit = max_clients.min(descriptors::limit() / 4 * 3);
        let own = self.by_user.get(&user(requester)).copied().unwrap_or(0);
        self.by_task.len() < limit && own < limit - limit / 8
    }

    fn add(&mut self, requester: Requester, socket: Arc<Socket>) {
        lock(&self.service.accounting).stats.clients_accepted += 1;
        if Connection::was_interrupted(&socket) {
            return self.stop_replying(requester, socket);
        }
        let connection = Connection::new(socket.clone(), self.is_kept);
        let (service, fast_path) = (self.service.clone(), self.fast_path.clone());
        self.spawn(requester, socket, client::serve(connection, service, fast_path, requester));
    }

    fn stop_replying(&mut self, requester: Requester, socket: Arc<Socket>) {
        Connection::stop_replying(&socket);
        self.dismiss(requester, Dismissal::Interrupted);
        let task = client::discard(Connection::new(socket.clone(), false), self.service.clone());
        self.spawn(requester, socket, task);
    }

    fn spawn(
        &mut self,
        requester: Requester,
        socket: Arc<Socket>,
        task: impl Future<Output = Option<End>> + Send + 'static,
    ) {
        self.by_task.insert(self.tasks.spawn(task).id(), (requester, socket));
        *self.by_user.entry(user(requester)).or_default() += 1;
    }

    fn handle_end(&mut self, ended: Result<(task::Id, Option<End>), JoinError>) {
        let (task, end) = ended.unwrap_or_else(|panic| (panic.id(), None));
        let Some((requester, socket)) = self.by_task.remove(&task) else { return };
        let count = self.by_user.remove(&user(requester)).filter(|&count| count > 1);
        self.by_user.extend(count.map(|count| (user(requester), count - 1)));
        match end {
            None => return self.stop_replying(requester, socket),
            Some(End::Idle) => {
                return self.idle_connections.extend(Arc::into_inner(socket).map(Into::into));
            }
            Some(End::Dismissed(why)) => self.dismiss(requester, why),
            Some(End::Finished) => {}
        }
        // Shut it down, because closing it would leave the keeper's copy open.
        let _ = socket.shutdown(Shutdown::Both);
    }

    fn dismiss(&self, requester: Requester, why: Dismissal) {
        lock(&self.service.accounting).stats.count_dismissal(why);
        (self.on_dismissal)(requester, why);
    }
}

fn identify(stream: Stream) -> io::Result<(Requester, Arc<Socket>)> {
    Ok((stream.requester(), Arc::new(stream.into_socket()?)))
}

/// Serves clients until the server closes, and returns the idle connections. Cancelling it ends
/// every client's task too.
pub(super) async fn run(
    listeners: Listeners,
    inherited: Vec<OwnedFd>,
    keeper: Option<Box<dyn Keeper>>,
    service: Arc<Service>,
    on_dismissal: impl Fn(Requester, Dismissal),
) -> Vec<OwnedFd> {
    // The fast path has its own task, so that its polling does not slow accepting. It ends when the
    // set is dropped.
    let (mut polling, (fast_path, rounds)) = (JoinSet::new(), FastPath::new(service.clone()));
    polling.spawn(rounds);
    let (tasks, by_task, by_user, idle_connections) = Default::default();
    let mut clients = Clients {
        service: service.clone(),
        fast_path,
        is_kept: keeper.is_some(),
        on_dismissal,
        tasks,
        by_task,
        by_user,
        idle_connections,
    };
    let mut spare = spare_descriptor();
    service.warm_up().await;
    for (requester, socket) in inherited.into_iter().flat_map(Stream::register).flat_map(identify) {
        clients.add(requester, socket);
    }
    loop {
        lock(&service.accounting).stats.clients = clients.by_task.len();
        let accepted = tokio::select! {
            biased;
            () = service.closing() => break,
            Some(ended) = clients.tasks.join_next_with_id() => {
                clients.handle_end(ended);
                continue;
            }
            accepted = listeners.accept() => accepted.and_then(identify),
        };
        match accepted {
            Ok((requester, socket)) if clients.have_room_for(requester) => {
                keeper.iter().for_each(|keeper| keeper.keep(socket.as_fd()));
                clients.add(requester, socket);
            }
            Ok((requester, _closed)) => clients.dismiss(requester, Dismissal::TooManyClients),
            Err(error) if OutOfDescriptors::behind(&error).is_some() => {
                // A client left in the backlog would wait for ever, so free the spare descriptor to
                // accept and close it.
                drop(spare);
                let refused = listeners.accept().now_or_never().and_then(Result::ok);
                let refused = refused.map(|closed| closed.requester());
                spare = spare_descriptor();
                match refused {
                    Some(requester) => clients.dismiss(requester, Dismissal::NoDescriptors),
                    None => sleep(RETRY_DELAY).await,
                }
            }
            Err(_) => sleep(RETRY_DELAY).await,
        }
    }
    for waiting in listeners.close() {
        keeper.iter().for_each(|keeper| keeper.keep(waiting.as_fd()));
        clients.idle_connections.push(waiting);
    }
    let deadline = Instant::now() + CLOSE_TIMEOUT;
    while let Ok(Some(ended)) = timeout_at(deadline, clients.tasks.join_next_with_id()).await {
        clients.handle_end(ended);
    }
    lock(&service.accounting).stats.clients = 0;
    clients.idle_connections
}

fn spare_descriptor() -> Option<File> {
    File::open("/dev/null").ok()
}
