//! Waits for the host's links and addresses to change.

use std::{io, time::Duration};

use tokio::{
    io::{Interest, unix::AsyncFd},
    time::sleep,
};
use weft_host::netlink::route::Changes;

pub(crate) struct InterfaceChanges(AsyncFd<Changes>);

impl InterfaceChanges {
    pub(crate) fn open() -> io::Result<Self> {
        #[allow(deprecated, reason = "it is unsound only for a descriptor that it does not own")]
        AsyncFd::with_interest(Changes::of_interfaces()?, Interest::READABLE).map(Self)
    }

    /// Takes at least `spacing`, since pods' interfaces come and go in bursts.
    pub(crate) async fn next(&self, spacing: Duration) -> io::Result<()> {
        sleep(spacing).await;
        self.0.readable().await?.clear_ready();
        self.0.get_ref().drain(drop);
        Ok(())
    }
}
