//! Admits clients, within the limits.

use std::{collections::HashMap, fmt, fs::File, io, sync::Arc, time::Duration};

use futures_util::FutureExt;
use nix::{
    errno::Errno,
    sys::resource::{Resource, getrlimit},
};
use tokio::{
    net::{TcpListener, TcpStream, UnixListener, UnixStream},
    task::{self, JoinSet},
    time::sleep,
};

use super::{client, lock, service::Service, sockets::Sockets};
use crate::sa::Requester;

/// An accept that fails does so at once, and trying again at once would take the SA's thread.
const RETRY_DELAY: Duration = Duration::from_millis(100);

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

pub(super) struct Listeners {
    unix: UnixListener,
    tcp: Option<TcpListener>,
}

enum Stream {
    Unix(UnixStream),
    Tcp(TcpStream),
}

impl Listeners {
    pub(super) fn register(sockets: Sockets) -> io::Result<Self> {
        let tcp = sockets.tcp.map(TcpListener::from_std).transpose()?;
        Ok(Self { unix: UnixListener::from_std(sockets.unix)?, tcp })
    }

    async fn accept(&self) -> io::Result<(Stream, Requester)> {
        let tcp = async { Some(self.tcp.as_ref()?.accept().await) };
        tokio::select! {
            accepted = self.unix.accept() => {
                let (stream, _) = accepted?;
                let peer = stream.peer_cred()?;
                let pid = peer.pid().unwrap_or_default().cast_unsigned();
                Ok((Stream::Unix(stream), Requester::Process { uid: peer.uid(), pid }))
            }
            Some(accepted) = tcp => Ok((Stream::Tcp(accepted?.0), Requester::Anonymous)),
        }
    }
}

/// Who is connected.
#[derive(Default)]
struct Clients {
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

    fn add(&mut self, task: task::Id, requester: Requester) {
        self.by_task.insert(task, requester);
        *self.by_user.entry(user(requester)).or_default() += 1;
    }

    fn remove(&mut self, task: task::Id) -> Option<Requester> {
        let requester = self.by_task.remove(&task)?;
        let count = self.by_user.remove(&user(requester)).filter(|&count| count > 1);
        self.by_user.extend(count.map(|count| (user(requester), count - 1)));
        Some(requester)
    }
}

/// Cancelling it ends every client's task too.
pub(super) async fn run(
    listeners: Listeners,
    service: Arc<Service>,
    on_dismissal: impl Fn(Requester, Dismissal),
) {
    let dismiss = |requester, why| {
        lock(&service.ledger).stats.count_dismissal(why);
        on_dismissal(requester, why);
    };
    let (mut tasks, mut clients) = (JoinSet::new(), Clients::default());
    let mut spare = spare_descriptor();
    service.warm_up().await;
    loop {
        lock(&service.ledger).stats.clients = clients.by_task.len();
        let accepted = tokio::select! {
            biased;
            Some(ended) = tasks.join_next_with_id() => {
                let (task, why) = ended.unwrap_or_else(|panic| (panic.id(), None));
                if let (Some(requester), Some(why)) = (clients.remove(task), why) {
                    dismiss(requester, why);
                }
                continue;
            }
            accepted = listeners.accept() => accepted,
        };
        let max_clients = lock(&service.limits).max_clients;
        match accepted {
            Ok((stream, requester)) if clients.have_room_for(requester, max_clients) => {
                let service = service.clone();
                lock(&service.ledger).stats.clients_accepted += 1;
                let task = match stream {
                    Stream::Unix(stream) => tasks.spawn(client::serve(stream, service, requester)),
                    Stream::Tcp(stream) => tasks.spawn(client::serve(stream, service, requester)),
                };
                clients.add(task.id(), requester);
            }
            Ok((_closed, requester)) => dismiss(requester, Dismissal::TooManyClients),
            Err(error) if is_out_of_descriptors(&error) => {
                // A client left in the backlog would wait for ever, so the spare one takes it off.
                drop(spare);
                let refused = listeners.accept().now_or_never().and_then(Result::ok);
                let refused = refused.map(|(_closed, requester)| requester);
                spare = spare_descriptor();
                match refused {
                    Some(requester) => dismiss(requester, Dismissal::NoDescriptors),
                    None => sleep(RETRY_DELAY).await,
                }
            }
            Err(_) => sleep(RETRY_DELAY).await,
        }
    }
}

fn spare_descriptor() -> Option<File> {
    File::open("/dev/null").ok()
}

fn is_out_of_descriptors(error: &io::Error) -> bool {
    matches!(error.raw_os_error().map(Errno::from_raw), Some(Errno::EMFILE | Errno::ENFILE))
}
