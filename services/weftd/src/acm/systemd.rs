//! Keeps clients' connections in systemd's descriptor store while weftd restarts. librdmacm never
//! connects again, and gets SIGPIPE from a connection that has been closed.

use std::{
    env, io,
    os::fd::{AsFd, OwnedFd},
    time::Duration,
};

use listenfd::ListenFd;
use nix::libc::{AF_INET, AF_UNIX, SOCK_STREAM};
use sd_notify::NotifyState::{FdName, FdStore, FdStoreRemove};
use tokio::{task::spawn_blocking, time::timeout};

const NAME: &str = "acm-client";
/// The kernel's limit for one message is 253.
const BATCH: usize = 250;
/// A message to systemd blocks while its queue is full.
const TIMEOUT: Duration = Duration::from_secs(10);

/// What the last weftd stored. It changes the environment, so it must run before any thread starts.
pub(crate) fn inherited_clients() -> Vec<OwnedFd> {
    let (names, mut passed) =
        (env::var("LISTEN_FDNAMES").unwrap_or_default(), ListenFd::from_env());
    let ours = names.split(':').enumerate().filter(|&(_, name)| name == NAME);
    let clients = ours.filter_map(|(index, _)| {
        let take = |family| passed.take_custom(index, family, SOCK_STREAM, NAME).ok().flatten();
        [AF_UNIX, AF_INET].into_iter().find_map(take)
    });
    clients.collect()
}

/// Has systemd drop its copies, or a connection that weftd closes would stay open.
pub(super) async fn release() -> io::Result<()> {
    in_time(|| sd_notify::notify(&[FdStoreRemove, FdName(NAME)])).await
}

pub(super) fn is_listening() -> bool {
    env::var_os("NOTIFY_SOCKET").is_some()
}

pub(super) async fn store(clients: Vec<OwnedFd>) -> io::Result<()> {
    in_time(move || {
        let clients: Vec<_> = clients.iter().map(AsFd::as_fd).collect();
        let store = |batch| sd_notify::notify_with_fds(&[FdStore, FdName(NAME)], batch);
        clients.chunks(BATCH).try_for_each(store)
    })
    .await
}

async fn in_time(notify: impl FnOnce() -> io::Result<()> + Send + 'static) -> io::Result<()> {
    timeout(TIMEOUT, spawn_blocking(notify)).await??
}
