//! Binds the server's sockets, and publishes them under the names that ibacm's clients know.

use std::{
    fs::{self, File, Metadata, Permissions},
    io::{self, ErrorKind, Read, Write},
    net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream},
    os::unix::{
        fs::{FileTypeExt, MetadataExt, PermissionsExt, symlink},
        net::UnixListener,
    },
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use socket2::{Domain, SockAddr, Socket, Type};

use super::Config;

/// ib_acme looks for the first of each pair, and librdmacm for the second.
const SOCKET: &str = "ibacm-unix.sock";
const SOCKET_LINK: &str = "ibacm.sock";
const PORT_FILE: &str = "ibacm-tcp.port";
const PORT_LINK: &str = "ibacm.port";

/// Every rank of a job connects at once. The kernel lowers this to `net.core.somaxconn`.
pub(super) const BACKLOG: i32 = 65_535;
/// On loopback, only a server whose backlog is full takes any time to answer.
const PROBE_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) struct Sockets {
    pub unix: UnixListener,
    pub tcp: Option<TcpListener>,
}

impl Sockets {
    pub(super) fn tcp_port(&self) -> io::Result<Option<u16>> {
        self.tcp.as_ref().map(|tcp| Ok(tcp.local_addr()?.port())).transpose()
    }
}

/// Binds the sockets. It changes no file unless every address is free.
pub(super) fn bind(
    bound: Option<UnixListener>,
    config: &Config,
) -> io::Result<(Sockets, OwnFiles)> {
    let socket = config.socket.as_path();
    let beside = |name| socket.with_file_name(name);
    let address = at(socket, SockAddr::unix(socket))?;
    // Under any other name, the server can run beside ibacm.
    let replaces_ibacm = socket.ends_with(SOCKET) || socket.ends_with(SOCKET_LINK);

    let mut stale = match bound {
        Some(_) => Vec::new(),
        None if replaces_ibacm => [SOCKET, SOCKET_LINK].map(beside).into(),
        None => vec![socket.into()],
    };
    stale.iter().try_for_each(|path: &PathBuf| at(path, require_no_server(path)))?;
    // A process that is given a listener may have no permission to change its folder.
    if (replaces_ibacm && bound.is_none()) || config.tcp_port.is_some() {
        // librdmacm prefers a port file to the socket, even a stale one.
        for path in [PORT_FILE, PORT_LINK].map(beside) {
            at(&path, require_no_tcp_server(&path))?;
            stale.push(path);
        }
    }
    let tcp = config.tcp_port.map(listen_on_loopback).transpose()?;
    for path in &stale {
        at(path, unless_missing(fs::remove_file(path)))?;
    }

    let mut files = OwnFiles::default();
    let unix = match bound {
        Some(unix) => unix,
        None => {
            let unix = Socket::new(Domain::UNIX, Type::STREAM, None)?;
            files.create(socket, |_| unix.bind(&address))?;
            at(socket, fs::set_permissions(socket, Permissions::from_mode(0o666)))?;
            unix.listen(BACKLOG)?;
            if config.links && socket.ends_with(SOCKET) {
                files.create(&beside(SOCKET_LINK), |link| symlink(SOCKET, link))?;
            }
            unix.into()
        }
    };
    unix.set_nonblocking(true)?;
    let sockets = Sockets { unix, tcp };

    if let Some(port) = sockets.tcp_port()? {
        files.create(&beside(PORT_FILE), |path| {
            let mut file = File::create_new(path)?;
            file.write_all(format!("{port}\n").as_bytes())?;
            file.set_permissions(Permissions::from_mode(0o644))
        })?;
        if config.links {
            files.create(&beside(PORT_LINK), |link| symlink(PORT_FILE, link))?;
        }
    }
    Ok((sockets, files))
}

fn listen_on_loopback(port: u16) -> io::Result<TcpListener> {
    let address = SocketAddr::from((Ipv4Addr::LOCALHOST, port));
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    // Accepted sockets inherit it.
    socket.set_tcp_nodelay(true)?;
    socket.set_nonblocking(true)?;
    let listening = socket.bind(&address.into()).and_then(|()| socket.listen(BACKLOG));
    listening.map_err(|error| io::Error::new(error.kind(), format!("{address}: {error}")))?;
    Ok(socket.into())
}

fn require_no_server(path: &Path) -> io::Result<()> {
    let Some(file) = unless_missing(fs::metadata(path))? else { return Ok(()) };
    if !file.file_type().is_socket() {
        return Err(io::Error::other("a file that is not a socket is in the way"));
    }
    let probe = Socket::new(Domain::UNIX, Type::STREAM, None)?;
    probe.set_nonblocking(true)?;
    require_refusal(probe.connect(&SockAddr::unix(path)?), "another process is serving there")
}

fn require_no_tcp_server(path: &Path) -> io::Result<()> {
    let Some(file) = unless_missing(fs::metadata(path))? else { return Ok(()) };
    let mut text = String::new();
    if file.is_file() {
        File::open(path)?.take(64).read_to_string(&mut text)?;
    }
    match text.trim().parse::<u16>() {
        Ok(port @ 1..) => require_refusal(
            TcpStream::connect_timeout(&(Ipv4Addr::LOCALHOST, port).into(), PROBE_TIMEOUT),
            &format!("another process is serving its port, {port}"),
        ),
        _ if file.is_file() && matches!(text.trim(), "" | "0") => Ok(()),
        _ => Err(io::Error::other("a file that holds no port is in the way")),
    }
}

fn require_refusal<T>(connected: io::Result<T>, otherwise: &str) -> io::Result<()> {
    match connected {
        Err(error) if error.kind() == ErrorKind::ConnectionRefused => Ok(()),
        Err(error) if !matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut) => {
            Err(error)
        }
        _ => Err(io::Error::new(ErrorKind::AddrInUse, otherwise)),
    }
}

fn unless_missing<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

fn at<T>(path: &Path, result: io::Result<T>) -> io::Result<T> {
    result.map_err(|error| io::Error::new(error.kind(), format!("{}: {error}", path.display())))
}

/// The files that the server made. If ibacm starts later and replaces them, they are not removed.
#[derive(Default)]
pub(super) struct OwnFiles(Vec<(PathBuf, Identity)>);

/// An inode's number alone is not enough: it is reused, and ibacm rewrites a port file in place.
type Identity = (u64, Option<SystemTime>);

fn identity(file: Metadata) -> Identity {
    (file.ino(), file.modified().ok())
}

impl OwnFiles {
    fn create(
        &mut self,
        path: &Path,
        make: impl FnOnce(&Path) -> io::Result<()>,
    ) -> io::Result<()> {
        let file = at(path, make(path).and_then(|()| fs::symlink_metadata(path)))?;
        self.0.push((path.into(), identity(file)));
        Ok(())
    }

    pub(super) fn remove(&mut self) {
        for (path, own) in self.0.drain(..).rev() {
            if fs::symlink_metadata(&path).is_ok_and(|file| identity(file) == own) {
                let _ = fs::remove_file(path);
            }
        }
    }
}

impl Drop for OwnFiles {
    fn drop(&mut self) {
        self.remove();
    }
}
