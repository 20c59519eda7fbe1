//! The descriptors that systemd passes: its socket units' listeners, and what the last weftd stored.
//!
//! The settings decide what is served, and an inherited listener only replaces the bind. So a socket unit
//! cannot bypass a rule about addresses, such as that gRPC beyond loopback needs TLS.

use std::{
    collections::HashMap,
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

/// Inherited descriptors. Each is taken by the part that serves it.
#[derive(Default)]
pub struct Inherited {
    unix: Vec<(PathBuf, UnixListener)>,
    tcp: Vec<(SocketAddr, TcpListener)>,
    /// The unix sockets' paths, by name.
    paths: HashMap<String, PathBuf>,
    stored: Vec<OwnedFd>,
}

impl Inherited {
    /// `stored_name` names the connections in the descriptor store. This changes the environment, so it must
    /// run before any thread starts.
    pub fn from_environment(stored_name: &str) -> anyhow::Result<Self> {
        let names = env::var("LISTEN_FDNAMES").unwrap_or_default();
        let (mut names, mut passed) = (names.split(':'), ListenFd::from_env());
        let mut inherited = Self::default();
        for index in 0..passed.len() {
            let name = names.next().unwrap_or_default();
            if name == stored_name {
                let take = |family| passed.take_custom(index, family, SOCK_STREAM, name).ok()?;
                inherited
                    .stored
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
            self.paths.insert(name.into(), path.clone());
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

    /// The path of the unix socket that has this `FileDescriptorName`.
    pub fn path_of(&self, name: &str) -> Option<&Path> {
        self.paths.get(name).map(PathBuf::as_path)
    }

    pub fn take_stored(&mut self) -> Vec<OwnedFd> {
        mem::take(&mut self.stored)
    }

    /// The file stays systemd's: whoever takes the listener must not remove it.
    pub fn take_unix(&mut self, path: &Path) -> Option<UnixListener> {
        let index = self.unix.iter().position(|(bound, _)| bound == path)?;
        Some(self.unix.swap_remove(index).1)
    }

    /// Binds `address`, unless systemd has.
    pub async fn listen(&mut self, address: SocketAddr) -> io::Result<tokio::net::TcpListener> {
        match self.tcp.iter().position(|(bound, _)| *bound == address) {
            Some(index) => tokio::net::TcpListener::from_std(self.tcp.swap_remove(index).1),
            None => tokio::net::TcpListener::bind(address).await,
        }
    }

    /// Fails if a listener was not taken, since its clients would wait for ever.
    pub fn require_all_served(self) -> anyhow::Result<()> {
        let unix = self.unix.iter().map(|(path, _)| format!("unix:{}", path.display()));
        let mut left = unix.chain(self.tcp.iter().map(|(address, _)| address.to_string()));
        let Some(address) = left.next() else { return Ok(()) };
        bail!(
            "systemd listens on {address} for weftd, but no setting names it; put it in \
             grpc.listen or http.listen, or disable its socket unit"
        )
    }
}
