//! Keeps ibacm clients' connections in systemd's descriptor store, so that they outlive weftd.
//! librdmacm never connects again, and gets SIGPIPE from a connection that has been closed.
//!
//! systemd drops a connection when it hangs up, and ignores one that it has already.

use std::{
    env,
    io::{self, IoSlice},
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
        unix::net::UnixDatagram,
    },
    path::Path,
};

use nix::sys::socket::{ControlMessage, MsgFlags, UnixAddr, sendmsg};
use sd_notify::NotifyState::{FdName, FdStore, FdStoreRemove};
use tokio::sync::mpsc;
use weft::acm::Keeper;
use weft_base::systemd::in_time;

/// The next release reads what this one stored, so the name is fixed.
pub(crate) const STORED_NAME: &str = "acm-client";
/// The kernel's limit for one message is 253.
const BATCH: usize = 250;
/// As many as the unit's store holds.
///
/// Limit (ibacm): Client connections queued for systemd's descriptor store.
/// Past it: Further connections are not stored, so a crash closes them.
const BACKLOG: usize = 16_384;

/// Stores each connection as it is accepted.
#[derive(Debug)]
pub(super) struct FdStoreKeeper {
    socket: UnixDatagram,
    systemd: UnixAddr,
    backlog: mpsc::Sender<OwnedFd>,
}

impl FdStoreKeeper {
    /// `None` without systemd.
    pub(crate) fn open() -> io::Result<Option<Self>> {
        let Some(systemd) = env::var_os("NOTIFY_SOCKET") else { return Ok(None) };
        let (backlog, mut waiting) = mpsc::channel(BACKLOG);
        tokio::spawn(async move {
            let mut batch = Vec::new();
            while waiting.recv_many(&mut batch, BATCH).await > 0 {
                keep(std::mem::take(&mut batch)).await.unwrap_or_else(warn);
            }
        });
        let systemd = UnixAddr::new(Path::new(&systemd))?;
        Ok(Some(Self { socket: UnixDatagram::unbound()?, systemd, backlog }))
    }
}

impl Keeper for FdStoreKeeper {
    /// Sends directly, since sd-notify would block while systemd's queue is full.
    fn keep(&self, connection: BorrowedFd<'_>) {
        let (text, fds) =
            (format!("{FdStore}\n{}\n", FdName(STORED_NAME)), [connection.as_raw_fd()]);
        let (text, fds) = ([IoSlice::new(text.as_bytes())], [ControlMessage::ScmRights(&fds)]);
        let socket = self.socket.as_raw_fd();
        if sendmsg(socket, &text, &fds, MsgFlags::MSG_DONTWAIT, Some(&self.systemd)).is_err() {
            let queue = |copy| self.backlog.try_send(copy).map_err(io::Error::other);
            connection.try_clone_to_owned().and_then(queue).unwrap_or_else(warn);
        }
    }
}

fn warn(error: io::Error) {
    tracing::warn!("a client of ibacm's socket would not outlive a crash: systemd: {error}");
}

pub(crate) async fn keep(clients: Vec<OwnedFd>) -> io::Result<()> {
    in_time(move || {
        let clients: Vec<_> = clients.iter().map(AsFd::as_fd).collect();
        let store = |batch| sd_notify::notify_with_fds(&[FdStore, FdName(STORED_NAME)], batch);
        clients.chunks(BATCH).try_for_each(store)
    })
    .await
}

/// Makes systemd close its copies, whose clients would otherwise wait for ever.
pub(crate) async fn release() -> io::Result<()> {
    in_time(|| sd_notify::notify(&[FdStoreRemove, FdName(STORED_NAME)])).await
}
