//! Keeps ibacm clients' connections in systemd's descriptor store while weftd restarts. librdmacm
//! never connects again, and gets SIGPIPE from a connection that has been closed.

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
};

use sd_notify::NotifyState::{FdName, FdStore, FdStoreRemove};

use super::in_time;

/// The next release reads what this one stored, so the name is fixed.
pub(super) const NAME: &str = "acm-client";
/// The kernel's limit for one message is 253.
const BATCH: usize = 250;

pub(crate) async fn keep(clients: Vec<OwnedFd>) -> io::Result<()> {
    in_time(move || {
        let clients: Vec<_> = clients.iter().map(AsFd::as_fd).collect();
        let store = |batch| sd_notify::notify_with_fds(&[FdStore, FdName(NAME)], batch);
        clients.chunks(BATCH).try_for_each(store)
    })
    .await
}

/// Has systemd drop its copies, or a connection that weftd closes would stay open.
pub(crate) async fn release() -> io::Result<()> {
    in_time(|| sd_notify::notify(&[FdStoreRemove, FdName(NAME)])).await
}
