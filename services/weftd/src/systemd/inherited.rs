//! The descriptors that systemd passes: its socket units' listeners, and what the last weftd stored.
//!
//! The settings say what is served, and a listener only takes the place of binding its address. So
//! a socket unit cannot get round a rule about addresses, such as that gRPC beyond loopback has TLS.

use std::{
    env, io, mem,
    net::{SocketAddr, TcpListener},
    os::{fd::OwnedFd, unix::net::UnixListener},
    path::{Path, PathBuf},
};

use anyhow::{Context, bail};
use listenfd::ListenFd;
use nix::{
    libc::{AF_INET, AF_UNIX, SOCK_STREAM},
    sys::socket::{getsockopt, sockopt::AcceptConn},
};

use super::store;
use crate::config::{Flag, Input};

/// The `FileDescriptorName` of a unix socket that is for ibacm's clients.
const IBACM: &str = "ibacm";

/// Each is taken by the part that serves it.
#[derive(Default)]
pub(crate) struct Inherited {
    unix: Vec<(PathBuf, UnixListener)>,
    tcp: Vec<(SocketAddr, TcpListener)>,
    acm_path: Option<PathBuf>,
    acm_clients: Vec<OwnedFd>,
}

impl Inherited {
    /// It changes the environment, so it must run before any thread starts.
    pub(crate) fn from_environment() -> anyhow::Result<Self> {
        let names = env::var("LISTEN_FDNAMES").unwrap_or_default();
        let (mut names, mut passed) = (names.split(':'), ListenFd::from_env());
        let mut inherited = Self::default();
        for index in 0..passed.len() {
            let name = names.next().unwrap_or_default();
            if name == store::NAME {
                let take = |family| passed.take_custom(index, family, SOCK_STREAM, name).ok()?;
                inherited
                    .acm_clients
                    .extend::<Option<OwnedFd>>([AF_UNIX, AF_INET].into_iter().find_map(take));
            } else {
                let unusable = || format!("cannot use the socket {name:?} that systemd passed");
                inherited.add_listener(&mut passed, index, name).with_context(unusable)?;
            }
        }
        Ok(inherited)
    }

    fn add_listener(
        &mut self,
        passed: &mut ListenFd,
        index: usize,
        name: &str,
    ) -> anyhow::Result<()> {
        if let Ok(Some(unix)) = passed.take_unix_listener(index)
            && getsockopt(&unix, AcceptConn)?
        {
            let path = unix.local_addr()?.as_pathname().context("it has no path")?.to_owned();
            if name == IBACM {
                self.acm_path = Some(path.clone());
            }
            unix.set_nonblocking(true)?;
            self.unix.push((path, unix));
        } else if let Ok(Some(tcp)) = passed.take_tcp_listener(index)
            && getsockopt(&tcp, AcceptConn)?
        {
            tcp.set_nonblocking(true)?;
            self.tcp.push((tcp.local_addr()?, tcp));
        } else {
            bail!("it must come from ListenStream, with Accept=no");
        }
        Ok(())
    }

    /// Sets `acm.socket`, so that enabling the socket unit is all that it takes.
    pub(crate) fn acm_flag(&self) -> Option<Flag> {
        let input = Input::Text(self.acm_path.as_ref()?.to_str()?.into());
        Some(Flag { name: "systemd's socket", key: "acm.socket".into(), input })
    }

    pub(crate) fn take_acm_clients(&mut self) -> Vec<OwnedFd> {
        mem::take(&mut self.acm_clients)
    }

    /// The file stays systemd's: whoever takes the listener must not remove it.
    pub(crate) fn take_unix(&mut self, path: &Path) -> Option<UnixListener> {
        let index = self.unix.iter().position(|(bound, _)| bound == path)?;
        Some(self.unix.swap_remove(index).1)
    }

    /// Binds `address`, unless systemd has.
    pub(crate) async fn listen(
        &mut self,
        address: SocketAddr,
    ) -> io::Result<tokio::net::TcpListener> {
        match self.tcp.iter().position(|(bound, _)| *bound == address) {
            Some(index) => tokio::net::TcpListener::from_std(self.tcp.swap_remove(index).1),
            None => tokio::net::TcpListener::bind(address).await,
        }
    }

    /// The clients of a listener that nobody took would wait for ever.
    pub(crate) fn require_all_served(self) -> anyhow::Result<()> {
        let unix = self.unix.iter().map(|(path, _)| format!("unix:{}", path.display()));
        let mut left = unix.chain(self.tcp.iter().map(|(address, _)| address.to_string()));
        let Some(address) = left.next() else { return Ok(()) };
        bail!(
            "systemd listens on {address} for weftd, but no setting names it; put it in \
             grpc.listen or http.listen, or disable its socket unit"
        )
    }
}
