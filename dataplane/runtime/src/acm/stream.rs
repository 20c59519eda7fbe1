//! Unix and TCP sockets, behind one type.

use std::{io, iter, os::fd::OwnedFd};

use socket2::{Domain, SockRef, Socket};
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};

use super::sockets::{BACKLOG, Sockets};
use crate::sa::Requester;

pub(super) enum Stream {
    Unix(UnixStream),
    Tcp(TcpStream),
}

impl Stream {
    pub(super) fn register(connection: OwnedFd) -> io::Result<Self> {
        let socket = Socket::from(connection);
        socket.set_nonblocking(true)?;
        match socket.domain()? {
            Domain::UNIX => UnixStream::from_std(socket.into()).map(Self::Unix),
            _ => TcpStream::from_std(socket.into()).map(Self::Tcp),
        }
    }

    pub(super) fn into_socket(self) -> io::Result<Socket> {
        match self {
            Self::Unix(stream) => stream.into_std().map(Into::into),
            Self::Tcp(stream) => stream.into_std().map(Into::into),
        }
    }

    pub(super) fn requester(&self) -> Requester {
        let Self::Unix(stream) = self else { return Requester::Anonymous };
        stream.peer_cred().map_or(Requester::Anonymous, |peer| Requester::Process {
            uid: peer.uid(),
            pid: peer.pid().unwrap_or_default().cast_unsigned(),
        })
    }
}

pub(super) struct Listeners {
    unix: UnixListener,
    tcp: Option<TcpListener>,
}

impl Listeners {
    pub(super) fn register(sockets: Sockets) -> io::Result<Self> {
        let tcp = sockets.tcp.map(TcpListener::from_std).transpose()?;
        Ok(Self { unix: UnixListener::from_std(sockets.unix)?, tcp })
    }

    pub(super) async fn accept(&self) -> io::Result<Stream> {
        let tcp = async { Some(self.tcp.as_ref()?.accept().await) };
        tokio::select! {
            accepted = self.unix.accept() => Ok(Stream::Unix(accepted?.0)),
            Some(accepted) = tcp => Ok(Stream::Tcp(accepted?.0)),
        }
    }

    /// Stops listening, and returns the connections that were waiting to be accepted.
    pub(super) fn close(self) -> Vec<OwnedFd> {
        let listeners =
            iter::once(SockRef::from(&self.unix)).chain(self.tcp.iter().map(SockRef::from));
        let waiting = listeners.flat_map(|listener| {
            iter::from_fn(move || Some(listener.accept().ok()?.0.into())).take(BACKLOG as usize)
        });
        waiting.collect()
    }
}
