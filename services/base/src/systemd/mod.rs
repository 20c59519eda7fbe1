//! What weftd tells systemd, and what it takes from it. Without systemd, none of it does anything.

mod inherited;

mod watchdog;

use std::{env, io, os::unix::net::UnixDatagram, sync::LazyLock, time::Duration};

use sd_notify::NotifyState::{self, Ready, Reloading, Status, Stopping};
use tokio::{task::spawn_blocking, time::timeout};

use crate::text::Escaped;

pub use self::{inherited::Inherited, watchdog::feed_watchdog};

/// A message to systemd blocks while its queue is full.
const TIMEOUT: Duration = Duration::from_secs(10);

/// Kept open, so that the watchdog is still fed when descriptors run out.
static SOCKET: LazyLock<io::Result<UnixDatagram>> = LazyLock::new(UnixDatagram::unbound);

pub fn is_listening() -> bool {
    env::var_os("NOTIFY_SOCKET").is_some()
}

/// Reports the end of a start or a reload. `systemctl status` shows `status`.
pub async fn ready(status: &str) {
    notify(vec![Ready], Some(status)).await;
}

pub async fn reloading() {
    // Type=notify-reload needs the time to distinguish this reload from an earlier one.
    let states = [Reloading].into_iter().chain(NotifyState::monotonic_usec_now());
    notify(states.collect(), Some("reading the settings")).await;
}

pub async fn stopping(signal: &str) {
    notify(vec![Stopping], Some(&format!("draining on {signal}"))).await;
}

async fn notify(states: Vec<NotifyState<'static>>, status: Option<&str>) {
    let Some(systemd) = env::var_os("NOTIFY_SOCKET") else { return };
    // A line break would begin another assignment.
    let status = status.map(|status| Escaped(status).to_string());
    let send = move || {
        let states = states.into_iter().chain(status.as_deref().map(Status));
        let message: String = states.map(|state| state.to_string() + "\n").collect();
        let socket = SOCKET.as_ref().map_err(io::Error::kind)?;
        socket.send_to(message.as_bytes(), systemd).map(drop)
    };
    if let Err(error) = in_time(send).await {
        tracing::warn!("cannot notify systemd: {error}");
    }
}

/// Runs a call to systemd that can block, with a deadline.
pub async fn in_time(send: impl FnOnce() -> io::Result<()> + Send + 'static) -> io::Result<()> {
    timeout(TIMEOUT, spawn_blocking(send)).await??
}
