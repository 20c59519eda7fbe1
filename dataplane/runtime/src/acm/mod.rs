//! A replacement for ibacm, the service from which librdmacm gets its InfiniBand paths.
//!
//! [`Names`] turns names and IP addresses into GIDs. A [`Server`] answers ibacm's clients from
//! those and from the path cache, on the SA's thread.
//!
//! ```no_run
//! use weft::{acm, sa};
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let sa = sa::Sa::start(sa::Config::default())?;
//! let names = acm::Names::default();
//! let hosts = acm::HostsFile::read(&b"gpu017 fe80::2:c903:1:5e2b"[..])?;
//! names.replace(hosts, acm::AddressFile::default());
//! let config = acm::Config::new("/run/ibacm-unix.sock");
//! let server = acm::Server::start(&sa, names, config, |who, why| eprintln!("{who:?}: {why}"))?;
//! # Ok(())
//! # }
//! ```

mod accept;
mod client;
mod connection;
mod endpoints;
mod fast_path;
mod job;
mod kernel;
mod names;
mod resolver;
mod service;
mod sockets;
mod stats;
mod stream;
#[cfg(test)]
mod tests;
mod waiting;
mod watched_socket;

use std::{
    fmt, io,
    os::{
        fd::{BorrowedFd, OwnedFd},
        unix::net::UnixListener,
    },
    path::PathBuf,
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::task::JoinHandle;
pub use weft_protocol::acm::files::{AddressFile, FileError, HostsFile};

pub use self::{
    accept::Dismissal,
    names::{NameError, Names},
    stats::Stats,
};
use self::{service::Service, sockets::OwnFiles};
use crate::lock;
use crate::sa::{Requester, Sa};

/// Where and how a [`Server`] serves.
#[derive(Debug)]
#[non_exhaustive]
pub struct Config {
    /// The unix socket, which every user may connect to. ibacm's is `/run/ibacm-unix.sock`.
    pub socket: PathBuf,
    /// Also serves this port of 127.0.0.1 (0 for any), and writes it to `ibacm-tcp.port` beside
    /// the socket.
    pub tcp_port: Option<u16>,
    /// Makes the links that librdmacm follows: `ibacm.sock` to a socket named `ibacm-unix.sock`,
    /// and `ibacm.port` to the port file. On by default.
    pub links: bool,
    /// Its limits, until [`Server::set_limits`] changes them.
    pub limits: Limits,
    /// The connections that [`Server::close`] gave, here or in another process, to serve again.
    pub inherited: Vec<OwnedFd>,
    /// A listener that is bound to [`socket`](Self::socket) already, such as systemd's. The
    /// socket's file and its link are then neither made nor removed.
    pub listener: Option<UnixListener>,
    /// Keeps the clients' connections open through a crash of this process.
    pub keeper: Option<Box<dyn Keeper>>,
}

/// Holds copies of connections outside this process, as systemd's descriptor store does. After a
/// crash they are the next server's [`Config::inherited`], and it answers what was left unanswered.
pub trait Keeper: fmt::Debug + Send + Sync {
    /// Copies a new client's connection, until that hangs up. It runs on the SA's thread, so it must
    /// not block.
    fn keep(&self, connection: BorrowedFd<'_>);
}

impl Config {
    /// Serves this unix socket alone, with the default limits.
    pub fn new(socket: impl Into<PathBuf>) -> Self {
        let (tcp_port, limits, inherited, listener, keeper) = Default::default();
        Self { socket: socket.into(), tcp_port, links: true, limits, inherited, listener, keeper }
    }
}

/// The limits on clients.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// How many may be connected: 16,384 by default, and never more than three quarters of the
    /// process's descriptors. One user may have seven eighths of them.
    pub max_clients: usize,
    /// How long a request may wait for its answer, and how long a client may leave an answer
    /// unread. 30 s by default.
    pub timeout: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self { max_clients: 16_384, timeout: Duration::from_secs(30) }
    }
}

/// Serves ibacm's protocol. Dropping it removes its files and disconnects its clients, unless
/// they have a [`Keeper`].
pub struct Server {
    service: Arc<Service>,
    task: Mutex<Option<JoinHandle<Vec<OwnedFd>>>>,
    tcp_port: Option<u16>,
    files: Mutex<OwnFiles>,
    /// The server runs on the SA's thread.
    _sa: Sa,
}

impl Server {
    /// Starts the server. Fails with [`io::ErrorKind::AddrInUse`] if ibacm or another server
    /// answers at one of its addresses. Files left by a dead server are replaced.
    ///
    /// `on_dismissal` is called for each client that is refused or disconnected. It runs on the
    /// SA's thread, so it must be quick.
    pub fn start(
        sa: &Sa,
        names: Names,
        mut config: Config,
        on_dismissal: impl Fn(Requester, Dismissal) + Send + Sync + 'static,
    ) -> io::Result<Self> {
        let (sockets, files) = sockets::bind(config.listener.take(), &config)?;
        let tcp_port = sockets.tcp_port()?;
        let listeners = {
            let _on_its_thread = sa.enter();
            stream::Listeners::register(sockets)?
        };
        let service = Arc::new(Service::new(sa.port_lister(), names, config.limits));
        let task = sa.spawn(accept::run(
            listeners,
            config.inherited,
            config.keeper,
            service.clone(),
            on_dismissal,
        ));
        let (task, files) = (Mutex::new(Some(task)), Mutex::new(files));
        Ok(Self { service, task, tcp_port, files, _sa: sa.clone() })
    }

    /// The TCP port as bound, so never 0.
    pub fn tcp_port(&self) -> Option<u16> {
        self.tcp_port
    }

    /// Applies to new clients and new requests.
    pub fn set_limits(&self, limits: Limits) {
        *lock(&self.service.limits) = limits;
    }

    /// Its counters.
    pub fn stats(&self) -> Stats {
        lock(&self.service.accounting).stats.clone()
    }

    /// Removes the server's files, fails the waiting requests, and returns the clients' connections
    /// for [`Config::inherited`], because librdmacm never reconnects. It waits at most 2 s for
    /// clients that are in the middle of a message.
    pub async fn close(&self) -> Vec<OwnedFd> {
        lock(&self.files).remove();
        self.service.closing.send_replace(true);
        let Some(task) = lock(&self.task).take() else { return Vec::new() };
        task.await.unwrap_or_default()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        lock(&self.task).iter().for_each(JoinHandle::abort);
    }
}
