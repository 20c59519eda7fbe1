//! Admits clients, within the limits.

use std::{collections::HashMap, fmt, fs::File, io, os::fd::OwnedFd, sync::Arc, time::Duration};

use futures_util::FutureExt;
use nix::{
    errno::Errno,
    sys::resource::{Resource, getrlimit},
};
use tokio::{
    task::{self, JoinSet},
    time::{Instant, sleep, timeout_at},
};

use super::{
    client::{self, End},
    express::Express,
    lock,
    service::Service,
    stream::{Listeners, Stream},
};
use crate::sa::Requester;

/// An accept that fails does so at once, and trying again at once would take the SA's thread.
const RETRY_DELAY: Duration = Duration::from_millis(100);
/// At the close, how long a client has to finish the request or the reply that it is in.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);

/// Why the server closed a client's connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Dismissal {
    /// [`Limits::max_clients`](super::Limits::max_clients) was reached.
    TooManyClients,
    /// The process had no descriptor for it.
    NoDescriptors,
    /// It did not read its replies.
    NotReading,
}

impl fmt::Display for Dismissal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::TooManyClients => "too many clients are connected",
            Self::NoDescriptors => "the server has run out of file descriptors",
            Self::NotReading => "it does not read its replies",
        })
    }
}

/// Who is connected.
#[derive(Default)]
struct Clients {
    tasks: JoinSet<Option<End>>,
    by_task: HashMap<task::Id, Requester>,
    by_user: HashMap<Option<u32>, usize>,
}

fn user(requester: Requester) -> Option<u32> {
    match requester {
        Requester::Process { uid, .. } => Some(uid),
        _ => None,
    }
}

impl Clients {
    /// Room is left for other users, and descriptors for the rest of the process.
    fn have_room_for(&self, requester: Requester, max_clients: usize) -> bool {
        let descriptors = getrlimit(Resource::RLIMIT_NOFILE).map_or(u64::MAX, |(soft, _)| soft);
        let limit = max_clients.min(usize::try_from(descriptors / 4 * 3).unwrap_or(usize::MAX));
        let own = self.by_user.get(&user(requester)).copied().unwrap_or(0);
        self.by_task.len() < limit && own < limit - limit / 8
    }

    fn add(
        &mut self,
        stream: Stream,
        requester: Requester,
        service: &Arc<Service>,
        express: &Express,
    ) {
        lock(&service.ledger).stats.clients_accepted += 1;
        let task =
            self.tasks.spawn(client::serve(stream, service.clone(), express.clone(), requester));
        self.by_task.insert(task.id(), requester);
        *self.by_user.entry(user(requester)).or_default() += 1;
    }

    fn remove(&mut self, task: task::Id) -> Option<Requester> {
        let requester = self.by_task.remove(&task)?;
        let count = self.by_user.remove(&user(requester)).filter(|&count| count > 1);
        self.by_user.extend(count.map(|count| (user(requester), count - 1)));
        Some(requester)
    }
}

/// Gives the connections that are intact at the close. Cancelling it ends every client's task too.
pub(super) async fn run(
    listeners: Listeners,
    inherited: Vec<OwnedFd>,
    service: Arc<Service>,
    on_dismissal: impl Fn(Requester, Dismissal),
) -> Vec<OwnedFd> {
    let dismiss = |requester, why| {
        lock(&service.ledger).stats.count_dismissal(why);
        on_dismissal(requester, why);
    };
    let (mut clients, mut spare) = (Clients::default(), spare_descriptor());
    let mut intact = Vec::new();
    // A task of its own, so that its polling costs the accepting nothing. It ends with the set.
    let (mut polling, (express, rounds)) = (JoinSet::new(), Express::new(service.clone()));
    polling.spawn(rounds);
    service.warm_up().await;
    for stream in inherited.into_iter().flat_map(Stream::register) {
        let requester = stream.requester();
        clients.add(stream, requester, &service, &express);
    }
    loop {
        lock(&service.ledger).stats.clients = clients.by_task.len();
        let accepted = tokio::select! {
            biased;
            () = service.closing() => break,
            Some(ended) = clients.tasks.join_next_with_id() => {
                let (task, end) = ended.unwrap_or_else(|panic| (panic.id(), None));
                match (clients.remove(task), end) {
                    (Some(requester), Some(End::Dismissed(why))) => dismiss(requester, why),
                    // A client can hear of the close before this loop does.
                    (_, Some(End::Idle(connection))) => intact.push(connection),
                    _ => {}
                }
                continue;
            }
            accepted = listeners.accept() => accepted.map(|stream| (stream.requester(), stream)),
        };
        let max_clients = lock(&service.limits).max_clients;
        match accepted {
            Ok((requester, stream)) if clients.have_room_for(requester, max_clients) => {
                clients.add(stream, requester, &service, &express);
            }
            Ok((requester, _closed)) => dismiss(requester, Dismissal::TooManyClients),
            Err(error) if is_out_of_descriptors(&error) => {
                // A client left in the backlog would wait for ever, so the spare one takes it off.
                drop(spare);
                let refused = listeners.accept().now_or_never().and_then(Result::ok);
                let refused = refused.map(|closed| closed.requester());
                spare = spare_descriptor();
                match refused {
                    Some(requester) => dismiss(requester, Dismissal::NoDescriptors),
                    None => sleep(RETRY_DELAY).await,
                }
            }
            Err(_) => sleep(RETRY_DELAY).await,
        }
    }
    intact.extend(listeners.close());
    let deadline = Instant::now() + CLOSE_TIMEOUT;
    while let Ok(Some(ended)) = timeout_at(deadline, clients.tasks.join_next()).await {
        if let Ok(Some(End::Idle(connection))) = ended {
            intact.push(connection);
        }
    }
    lock(&service.ledger).stats.clients = 0;
    intact
}

fn spare_descriptor() -> Option<File> {
    File::open("/dev/null").ok()
}

fn is_out_of_descriptors(error: &io::Error) -> bool {
    matches!(error.raw_os_error().map(Errno::from_raw), Some(Errno::EMFILE | Errno::ENFILE))
}
