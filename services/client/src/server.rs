//! Where a daemon is, and how to open a channel to it.

use std::{
    fmt, fs, io,
    net::Ipv6Addr,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    str::FromStr,
    time::Duration,
};

use futures_util::TryFutureExt;
use hyper_util::rt::TokioIo;
use tokio::net::{TcpStream, UnixStream};
use tokio_rustls::client::TlsStream;
use tonic::transport::{Channel, Endpoint};
use tower::service_fn;

use crate::{DialError, Error, Result, host::is_name, socket, tls::Tls};

/// The port of an address that gives none.
pub const DEFAULT_PORT: u16 = 7460;
/// Long enough for TCP to resend a lost SYN three times.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// A watch may be quiet for days, so only pings detect a daemon that has gone.
///
/// Limit (weftctl): Time that the daemon may be silent.
/// Past it: weftctl sends an HTTP/2 ping.
const PING_INTERVAL: Duration = Duration::from_secs(15);
/// Limit (weftctl): Time for the daemon to answer an HTTP/2 ping.
/// Past it: The command fails.
const PING_TIMEOUT: Duration = Duration::from_secs(30);

/// The address of a daemon's gRPC service: `unix:PATH`, `HOST`, `HOST:PORT` or `[IPV6]:PORT`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Server {
    Unix(PathBuf),
    Tcp { host: String, port: u16 },
}

/// Why a text is not a [`Server`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum AddressError {
    #[error("expected unix:PATH, HOST, HOST:PORT or [IPV6]:PORT")]
    Form,
    #[error("the port must be a number up to 65535")]
    Port,
}

impl FromStr for Server {
    type Err = AddressError;

    fn from_str(text: &str) -> Result<Self, AddressError> {
        let text = text.trim();
        if let Some(path) = text.strip_prefix("unix:") {
            // gRPC tools write an absolute path as unix:///PATH.
            let path = path.strip_prefix("//").filter(|rest| rest.starts_with('/')).unwrap_or(path);
            return (!path.is_empty()).then(|| Self::Unix(path.into())).ok_or(AddressError::Form);
        }
        let is_ipv6 =
            |host: &str| host.split('%').next().is_some_and(|ip| ip.parse::<Ipv6Addr>().is_ok());
        let (host, port) = match text.strip_prefix('[').map(|rest| rest.split_once(']')) {
            Some(Some((host, ""))) if is_ipv6(host) => (host, None),
            Some(Some((host, rest))) if is_ipv6(host) => {
                (host, Some(rest.strip_prefix(':').ok_or(AddressError::Form)?))
            }
            Some(_) => return Err(AddressError::Form),
            None if is_ipv6(text) => (text, None),
            None => text.split_once(':').map_or((text, None), |(host, port)| (host, Some(port))),
        };
        if !(is_name(host) || is_ipv6(host))
            || text.contains('/')
            || text.contains(char::is_whitespace)
        {
            return Err(AddressError::Form);
        }
        let port = port.map_or(Ok(DEFAULT_PORT), str::parse).or(Err(AddressError::Port))?;
        Ok(Self::Tcp { host: host.to_owned(), port })
    }
}

impl fmt::Display for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unix(path) => write!(f, "unix:{}", path.display()),
            Self::Tcp { host, port } if host.contains(':') => write!(f, "[{host}]:{port}"),
            Self::Tcp { host, port } => write!(f, "{host}:{port}"),
        }
    }
}

impl Server {
    /// Opens a channel to this daemon.
    pub(crate) async fn open(self, tls: Option<&Tls>) -> Result<Channel> {
        self.dial(tls).await.map_err(|error| Error::Unreachable(vec![(self, error)]))
    }

    /// Opens a channel to the user's own daemon, or else to the system's.
    pub(crate) async fn discover() -> Result<Channel> {
        let uid = nix::unistd::geteuid().as_raw();
        let system = Path::new(socket::SYSTEM_PATH);
        let own = socket::default_path(uid);
        first_of((own != system).then_some(&own), uid, system).await
    }

    async fn dial(&self, tls: Option<&Tls>) -> Result<Channel, DialError> {
        // The connectors ignore this URI; it only names the authority in requests.
        let endpoint = Endpoint::from_static("http://localhost")
            .http2_keep_alive_interval(PING_INTERVAL)
            .keep_alive_timeout(PING_TIMEOUT);
        let connecting = async {
            match (self.clone(), tls.cloned()) {
                (Self::Unix(path), _) => {
                    let connect = move |_| UnixStream::connect(path.clone()).map_ok(TokioIo::new);
                    endpoint.connect_with_connector(service_fn(connect)).await
                }
                (Self::Tcp { host, port }, Some(tls)) => {
                    let connect =
                        move |_| connect_tls(host.clone(), port, tls.clone()).map_ok(TokioIo::new);
                    endpoint.connect_with_connector(service_fn(connect)).await
                }
                (Self::Tcp { host, port }, None) => {
                    let connect = move |_| connect_tcp(host.clone(), port).map_ok(TokioIo::new);
                    endpoint.connect_with_connector(service_fn(connect)).await
                }
            }
        };
        Ok(tokio::time::timeout(CONNECT_TIMEOUT, connecting).await.map_err(io::Error::from)??)
    }
}

async fn connect_tcp(host: String, port: u16) -> io::Result<TcpStream> {
    let stream = TcpStream::connect((host, port)).await?;
    stream.set_nodelay(true).map(|()| stream)
}

async fn connect_tls(host: String, port: u16, tls: Tls) -> io::Result<TlsStream<TcpStream>> {
    tls.handshake(connect_tcp(host.clone(), port).await?, &host).await
}

async fn first_of(own: Option<&Path>, uid: u32, system: &Path) -> Result<Channel> {
    let mut attempts = Vec::new();
    for path in own.into_iter().chain([system]) {
        let server = Server::Unix(path.into());
        let dialled = async {
            if Some(path) == own {
                check_owner(path, uid)?;
            }
            server.dial(None).await
        };
        match dialled.await {
            Ok(channel) => return Ok(channel),
            Err(error) => attempts.push((server, error)),
        }
    }
    Err(Error::Unreachable(attempts))
}

/// Anyone can make a folder in /tmp, and impersonate another user's daemon.
fn check_owner(socket: &Path, uid: u32) -> Result<(), DialError> {
    for path in socket.parent().into_iter().chain([socket]) {
        let owner = fs::symlink_metadata(path)?.uid();
        if owner != uid {
            return Err(DialError::WrongOwner { path: path.into(), owner });
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use tokio::net::UnixListener;

    use super::*;

    #[test]
    fn addresses_take_their_usual_forms() {
        for (text, meaning) in [
            ("unix:/run/w.sock", "unix:/run/w.sock"),
            ("unix:///run/w.sock", "unix:/run/w.sock"),
            ("unix:w.sock", "unix:w.sock"),
            ("gpu001", "gpu001:7460"),
            ("192.0.2.1:80", "192.0.2.1:80"),
            ("::1", "[::1]:7460"),
            (" gpu1:9\r", "gpu1:9"),
            ("[::1]", "[::1]:7460"),
            ("[fe80::1%ib0]:9", "[fe80::1%ib0]:9"),
        ] {
            assert_eq!(text.parse::<Server>().unwrap().to_string(), meaning);
        }
        for text in [
            "",
            "unix:",
            "/run/w.sock",
            "http://a:1",
            ":1",
            "a:",
            "a:65536",
            "[a]",
            "[::1]9",
            "a b",
        ] {
            assert!(text.parse::<Server>().is_err(), "{text}");
        }
    }

    #[tokio::test]
    async fn the_users_socket_is_used_only_if_it_is_theirs() {
        let folder = tempfile::tempdir().unwrap();
        let (own, system) = (folder.path().join("own"), folder.path().join("system"));
        let _listener = UnixListener::bind(&own).unwrap();
        let uid = nix::unistd::geteuid().as_raw();
        first_of(Some(&own), uid, &system).await.unwrap();

        let Err(Error::Unreachable(attempts)) = first_of(Some(&own), uid + 1, &system).await else {
            panic!("another user's socket was trusted");
        };
        assert!(attempts[0].1.to_string().starts_with("not trusted"));
        assert_eq!(attempts[1].0, Server::Unix(system));
        assert!(
            matches!(&attempts[1].1, DialError::Io(it) if it.kind() == io::ErrorKind::NotFound)
        );
    }

    #[tokio::test]
    async fn a_stale_socket_gives_way_to_the_systems() {
        let folder = tempfile::tempdir().unwrap();
        let (own, system) = (folder.path().join("own"), folder.path().join("system"));
        drop(UnixListener::bind(&own).unwrap());
        let listener = UnixListener::bind(&system).unwrap();
        let _channel =
            first_of(Some(&own), nix::unistd::geteuid().as_raw(), &system).await.unwrap();
        listener.into_std().unwrap().accept().unwrap();
    }
}
