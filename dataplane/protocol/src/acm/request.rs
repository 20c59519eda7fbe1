//! Decodes clients' requests.

use std::net::IpAddr;

use zerocopy::{
    FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned,
    native_endian::{U16, U32},
};

use super::{Address, Status, address::ADDRESS_BYTES};
use crate::sa::{Destination, Gid, Lid, PKey, PathRecord};

pub(super) const VERSION: u8 = 1;
pub(super) const HEADER_BYTES: usize = size_of::<Header>();
/// `struct acm_msg` has room for eight entries.
const MAX_BYTES: usize = HEADER_BYTES + 8 * size_of::<Entry>();

pub(super) mod opcode {
    pub(crate) const RESOLVE: u8 = 1;
    pub(crate) const PERF_QUERY: u8 = 2;
    pub(crate) const EP_QUERY: u8 = 3;
    pub(crate) const ACK: u8 = 0x80;
}

pub(super) mod kind {
    pub(crate) const NAME: u16 = 1;
    pub(crate) const IPV4: u16 = 2;
    pub(crate) const IPV6: u16 = 3;
    pub(crate) const PATH: u16 = 0x10;
}

pub(super) mod flag {
    pub(crate) const SOURCE: u32 = 1;
    pub(crate) const DESTINATION: u32 = 1 << 1;
    pub(crate) const NODELAY: u32 = 1 << 30;
    pub(crate) const QUERY_SA: u32 = 1 << 31;
}

/// `struct acm_hdr`.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Header {
    pub version: u8,
    pub opcode: u8,
    pub status: u8,
    pub data: [u8; 3],
    /// In host order for RESOLVE, and otherwise in network order.
    pub length: [u8; 2],
    pub transaction: [u8; 8],
}

impl Header {
    /// The length of the whole message, or `None` if the header is invalid.
    pub(super) fn message_length(&self) -> Option<usize> {
        let length = usize::from(match self.opcode {
            opcode::RESOLVE => u16::from_ne_bytes(self.length),
            _ => u16::from_be_bytes(self.length),
        });
        (self.version == VERSION && (HEADER_BYTES..=MAX_BYTES).contains(&length)).then_some(length)
    }
}

/// `struct acm_ep_addr_data`.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct Entry {
    flags: U32,
    kind: U16,
    reserved: U16,
    info: [u8; ADDRESS_BYTES],
}

impl Entry {
    pub(super) fn new(flags: u32, kind: u16, info: &[u8]) -> Self {
        let mut entry = Self { flags: flags.into(), kind: kind.into(), ..Self::new_zeroed() };
        entry.info.iter_mut().zip(info).for_each(|(to, from)| *to = *from);
        entry
    }

    fn has(&self, flag: u32) -> bool {
        self.flags.get() & flag != 0
    }

    /// Fails with `wrong_kind` if it holds no address, and with `malformed` if it holds a bad one.
    fn address(&self, wrong_kind: Status, malformed: Status) -> Result<Address, Status> {
        let address = match self.kind.get() {
            kind::IPV4 => self.info.first_chunk::<4>().map(|&ip| Address::Ip(IpAddr::from(ip))),
            kind::IPV6 => self.info.first_chunk::<16>().map(|&ip| Address::Ip(IpAddr::from(ip))),
            kind::NAME => {
                let name = self.info.split(|&byte| byte == 0).next();
                name.and_then(|name| str::from_utf8(name).ok()?.parse().ok())
            }
            _ => return Err(wrong_kind),
        };
        address.ok_or(malformed)
    }

    fn source(&self) -> Result<Address, Status> {
        self.address(Status::SourceType, Status::SourceAddress)
    }
}

/// One request of a client.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Request {
    /// RESOLVE, or the status that refuses a malformed one.
    Resolve(Result<(Target, Mode), Status>),
    /// PERF_QUERY.
    Counters(PerfScope),
    /// EP_QUERY: the endpoint with this index, from 1, among those on ports with this number.
    Endpoint { index: u8, port_number: Option<u8> },
    /// An unknown opcode or a malformed message.
    Invalid,
}

/// The path that a client wants.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Target {
    Path(PathRequest),
    /// The server chooses the source if there is none.
    Address {
        source: Option<Address>,
        destination: Address,
    },
}

/// A path record with the fields that the client knows. The others are zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PathRequest {
    pub destination: Destination,
    pub known: PathRecord,
}

/// How to use the cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// Wait for the SA on a miss.
    Wait,
    /// On a miss, start the query and fail at once.
    NoDelay,
    /// Ask the SA, whatever is cached.
    QuerySa,
}

/// Which counters a client asks for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PerfScope {
    Server,
    /// The endpoint with this index, from 1.
    Index(u8),
    /// The endpoint with this address.
    Address(Address),
}

impl Request {
    pub(super) fn decode(header: &Header, body: &[u8]) -> Self {
        let entries = <[Entry]>::ref_from_bytes(body).ok();
        let [first, second, _] = header.data;
        match header.opcode {
            opcode::RESOLVE => Self::Resolve(entries.ok_or(Status::Invalid).and_then(resolve)),
            opcode::PERF_QUERY => match entries.and_then(<[Entry]>::first) {
                _ if second > 0 => Self::Counters(PerfScope::Index(second)),
                Some(entry) if entry.has(flag::SOURCE) => entry
                    .source()
                    .map_or(Self::Invalid, |address| Self::Counters(PerfScope::Address(address))),
                _ => Self::Counters(PerfScope::Server),
            },
            opcode::EP_QUERY => {
                Self::Endpoint { index: first, port_number: (second > 0).then_some(second) }
            }
            _ => Self::Invalid,
        }
    }
}

fn resolve(entries: &[Entry]) -> Result<(Target, Mode), Status> {
    let mode = |entry: &Entry| if entry.has(flag::NODELAY) { Mode::NoDelay } else { Mode::Wait };
    if let Some(entry) = entries.first().filter(|entry| entry.kind.get() == kind::PATH) {
        let known = PathRecord::from_bytes(&entry.info).ok_or(Status::Invalid)?;
        let mode = if entry.has(flag::QUERY_SA) { Mode::QuerySa } else { mode(entry) };
        return Ok((Target::Path(PathRequest::new(known)?), mode));
    }
    // librdmacm may add a path as a hint, with neither flag.
    let only = |flag, repeated| {
        let mut found = entries.iter().filter(|entry| entry.has(flag));
        let first = found.next();
        if found.next().is_some() { Err(repeated) } else { Ok(first) }
    };
    let source = only(flag::SOURCE, Status::SourceAddress)?.map(Entry::source).transpose()?;
    let entry = only(flag::DESTINATION, Status::DestinationAddress)?;
    let entry = entry.ok_or(Status::DestinationType)?;
    let destination = entry.address(Status::DestinationType, Status::DestinationAddress)?;
    Ok((Target::Address { source, destination }, mode(entry)))
}

impl PathRequest {
    fn new(known: PathRecord) -> Result<Self, Status> {
        let destination = match (known.destination_lid, known.destination_gid) {
            (Lid(0), gid) if gid != Gid::default() => Destination::Gid(gid),
            (lid, _) if (Lid(1)..=Lid::MAX_UNICAST).contains(&lid) => Destination::Lid(lid),
            _ => return Err(Status::DestinationAddress),
        };
        Ok(Self { destination, known })
    }

    /// The partition, if the client names one.
    pub fn pkey(&self) -> Option<PKey> {
        Some(self.known.pkey).filter(|pkey| pkey.partition() != 0)
    }

    /// Whether `path` agrees with what the client knows. `ib_acme -v` verifies a path in this way.
    pub fn is_confirmed_by(&self, path: &PathRecord) -> bool {
        fn agree<T: Default + PartialEq>(known: T, found: T) -> bool {
            known == T::default() || known == found
        }
        agree(self.known.destination_gid, path.destination_gid)
            && agree(self.known.destination_lid, path.destination_lid)
            && agree(self.known.source_lid, path.source_lid)
            && agree(self.known.service_level, path.service_level)
            && agree(self.known.mtu_code, path.mtu_code)
            && agree(self.known.rate_code, path.rate_code)
    }
}
