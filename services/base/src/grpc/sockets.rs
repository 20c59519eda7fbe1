//! The sockets that gRPC is served on.

use std::{
    fs::{self, Permissions},
    io::{self, ErrorKind},
    net::SocketAddr,
    os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, bail, ensure};
use futures_util::{Stream, stream};
use nix::unistd::geteuid;
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixSocket, UnixStream};

use super::socket_mode::SocketFile;
use crate::{access::GrpcAddress, process::create_private_folder, systemd::Inherited};

const UNIX_BACKLOG: u32 = 1024;
/// The size of `sun_path`, less its terminator.
///
/// Limit (Files): Length of a gRPC socket's path.
/// Past it: weftd does not start.
const MAX_PATH_BYTES: usize = 107;
/// Without free descriptors `accept` fails at once, so retrying without a delay would spin.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);

/// Bound sockets. Clients that connect before they are served wait in the kernel.
pub struct Sockets(pub(super) Vec<Socket>);

pub(super) enum Socket {
    Unix(Unix),
    Tcp(TcpListener, SocketAddr),
}

impl Sockets {
    pub async fn bind(
        addresses: &[GrpcAddress],
        inherited: &mut Inherited,
    ) -> anyhow::Result<Self> {
        let mut sockets = Vec::new();
        for address in addresses {
            let socket = match address {
                GrpcAddress::Unix(path) => Unix::bind(path, inherited).await.map(Socket::Unix),
                GrpcAddress::Tcp(address) => bind_tcp(*address, inherited).await,
            };
            sockets.push(
                socket.with_context(|| format!("cannot serve gRPC on {address} (see --grpc)"))?,
            );
        }
        Ok(Self(sockets))
    }

    /// The bound addresses, with port 0 resolved.
    pub fn addresses(&self) -> Vec<String> {
        let addresses = self.0.iter().map(|socket| match socket {
            Socket::Unix(unix) => GrpcAddress::Unix(unix.path.clone()),
            Socket::Tcp(_, address) => GrpcAddress::Tcp(*address),
        });
        addresses.map(|address| address.to_string()).collect()
    }
}

async fn bind_tcp(address: SocketAddr, inherited: &mut Inherited) -> anyhow::Result<Socket> {
    let listener = inherited.listen(address).await?;
    Ok(listener.local_addr().map(|bound| Socket::Tcp(listener, bound))?)
}

pub(super) fn incoming_tcp(listener: TcpListener) -> impl Stream<Item = io::Result<TcpStream>> {
    stream::unfold(listener, |listener| async {
        let accepted = pause_on_error(listener.accept().await).await;
        Some((accepted.and_then(|(client, _)| client.set_nodelay(true).map(|()| client)), listener))
    })
}

/// A unix socket that at first only this user can connect to. Dropping it removes its file.
pub(super) struct Unix {
    listener: UnixListener,
    path: PathBuf,
    /// `None` if the file is systemd's.
    inode: Option<u64>,
}

impl Unix {
    async fn bind(path: &Path, inherited: &mut Inherited) -> anyhow::Result<Self> {
        if let Some(listener) = inherited.take_unix(path) {
            let listener = UnixListener::from_std(listener)?;
            return Ok(Self { listener, path: path.into(), inode: None });
        }
        ensure!(
            path.as_os_str().len() <= MAX_PATH_BYTES,
            "the path of a unix socket can have at most {MAX_PATH_BYTES} bytes"
        );
        if let Some(folder) = path.parent() {
            // Only the last folder is private, so that opening it lets granted users through.
            folder.parent().map(fs::create_dir_all).transpose()?;
            create_private_folder(folder)?;
            // The default can be under /tmp, where anyone could have made the folder first.
            if path == weft_client::socket::default_path(geteuid().as_raw()) {
                require_own_folder(folder)?;
            }
        }
        remove_if_stale(path).await?;
        let socket = UnixSocket::new_stream()?;
        socket.bind(path)?;
        // Nobody can connect before `listen`, so the mode is in place in time.
        fs::set_permissions(path, Permissions::from_mode(0o600))?;
        let inode = Some(fs::symlink_metadata(path)?.ino());
        Ok(Self { listener: socket.listen(UNIX_BACKLOG)?, path: path.into(), inode })
    }

    /// The socket's file, unless systemd owns it.
    pub(super) fn file(&self) -> Option<SocketFile> {
        Some(SocketFile { path: self.path.clone(), inode: self.inode? })
    }

    pub(super) fn incoming(self) -> impl Stream<Item = io::Result<UnixStream>> {
        stream::unfold(self, |socket| async {
            let accepted = pause_on_error(socket.listener.accept().await).await;
            Some((accepted.map(|(client, _)| client), socket))
        })
    }
}

impl Drop for Unix {
    fn drop(&mut self) {
        // The path may lead to another daemon's socket by now.
        if fs::symlink_metadata(&self.path).is_ok_and(|file| Some(file.ino()) == self.inode) {
            let _ = fs::remove_file(&self.path);
        }
    }
}

fn require_own_folder(folder: &Path) -> anyhow::Result<()> {
    let found = fs::symlink_metadata(folder)?;
    ensure!(
        found.is_dir() && found.uid() == geteuid().as_raw() && found.mode() & 0o022 == 0,
        "{} must be a folder that this user owns and nobody else can write to",
        folder.display()
    );
    Ok(())
}

/// Removes the socket that a killed daemon left at `path`, and nothing else.
async fn remove_if_stale(path: &Path) -> anyhow::Result<()> {
    match fs::symlink_metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        found => {
            ensure!(found?.file_type().is_socket(), "a file that is not a socket is in the way")
        }
    }
    match UnixStream::connect(path).await {
        Err(error) if error.kind() == ErrorKind::ConnectionRefused => Ok(fs::remove_file(path)?),
        Err(error) if error.kind() != ErrorKind::WouldBlock => Err(error.into()),
        _ => bail!("another process is serving there"),
    }
}

async fn pause_on_error<T>(accepted: io::Result<T>) -> io::Result<T> {
    if let Err(error) = &accepted {
        tracing::debug!("cannot accept a gRPC client: {error}");
        tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
    }
    accepted
}
