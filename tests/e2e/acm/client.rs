//! A client of ibacm's protocol, written from `infiniband/acm.h`, for what stock ones never do.

use std::{net::Ipv6Addr, path::Path};

use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::UnixStream,
};

use crate::harness::in_time;

pub(crate) const NODELAY: u32 = 1 << 30;
pub(crate) const QUERY_SA: u32 = 1 << 31;

pub(crate) const EINVAL: u8 = 2;
pub(crate) const ENODATA: u8 = 3;
pub(crate) const ESRCADDR: u8 = 7;

fn entry(flags: u32, kind: u16, info: &[u8]) -> Vec<u8> {
    let mut bytes = [&flags.to_ne_bytes()[..], &kind.to_ne_bytes(), &[0; 2], info].concat();
    bytes.resize(72, 0);
    bytes
}

fn resolve(transaction: u64, entries: &[u8]) -> Vec<u8> {
    let length = (16 + entries.len() as u16).to_ne_bytes();
    [&[1, 1, 0, 0, 0, 0][..], &length, &transaction.to_ne_bytes(), entries].concat()
}

/// From the simulated port, which it names so that no real one is used. The LID is the
/// transaction id too.
pub(crate) fn by_lid(lid: u16, flags: u32) -> Vec<u8> {
    by_lid_from(&super::gid(1), lid, flags)
}

pub(crate) fn by_lid_from(source_gid: &str, lid: u16, flags: u32) -> Vec<u8> {
    let source: Ipv6Addr = source_gid.parse().unwrap();
    let path = [&[0; 24][..], &source.octets(), &lid.to_be_bytes()].concat();
    resolve(lid.into(), &entry(flags, 0x10, &path))
}

/// Each is a name or an IPv4 address.
pub(crate) fn by_address(source: Option<&str>, destination: &str) -> Vec<u8> {
    let address = |flags, text: &str| match text.parse::<std::net::Ipv4Addr>() {
        Ok(ip) => entry(flags, 2, &ip.octets()),
        Err(_) => entry(flags, 1, text.as_bytes()),
    };
    let source = source.map(|source| address(1, source)).unwrap_or_default();
    resolve(0, &[source, address(2, destination)].concat())
}

/// The answer to a RESOLVE.
#[derive(Debug)]
pub(crate) struct Reply(Vec<u8>);

impl Reply {
    pub(crate) fn transaction(&self) -> u64 {
        u64::from_ne_bytes(self.0[8..16].try_into().unwrap())
    }

    /// The destination's LID, or the status of a failure.
    pub(crate) fn lid(&self) -> Result<u16, u8> {
        match self.0[2] {
            0 => Ok(u16::from_be_bytes([self.path()[40], self.path()[41]])),
            status => Err(status),
        }
    }

    pub(crate) fn gid(&self) -> String {
        Ipv6Addr::from(<[u8; 16]>::try_from(&self.path()[8..24]).unwrap()).to_string()
    }

    pub(crate) fn service_level(&self) -> u8 {
        self.path()[53] & 0xf
    }

    fn path(&self) -> &[u8] {
        &self.0[24..88]
    }
}

pub(crate) struct Client<S = UnixStream>(pub(crate) S);

impl Client {
    /// Unlike tokio's, a blocking connect waits for room in the backlog, as librdmacm's does.
    pub(crate) fn connect(socket: &Path) -> Self {
        let stream = std::os::unix::net::UnixStream::connect(socket).unwrap();
        stream.set_nonblocking(true).unwrap();
        Self(UnixStream::from_std(stream).unwrap())
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> Client<S> {
    pub(crate) async fn send(&mut self, bytes: &[u8]) {
        in_time("the server to read", self.0.write_all(bytes)).await.unwrap();
    }

    /// `None` once the server has closed the connection.
    pub(crate) async fn next(&mut self) -> Option<Reply> {
        let mut bytes = vec![0; 16];
        in_time("a reply", self.0.read_exact(&mut bytes)).await.ok()?;
        assert_eq!(bytes[..2], [1, 0x81]);
        bytes.resize(u16::from_ne_bytes([bytes[6], bytes[7]]).into(), 0);
        in_time("the rest of a reply", self.0.read_exact(&mut bytes[16..])).await.unwrap();
        Some(Reply(bytes))
    }

    pub(crate) async fn ask(&mut self, request: &[u8]) -> Reply {
        self.send(request).await;
        self.next().await.expect("the server closed the connection")
    }

    pub(crate) async fn assert_served(&mut self, lid: u16) {
        assert_eq!(self.ask(&by_lid(lid, 0)).await.lid(), Ok(lid));
    }
}
