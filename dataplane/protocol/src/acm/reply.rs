//! Encodes the server's replies.

use std::net::IpAddr;

use zerocopy::IntoBytes;

use super::{
    Address,
    address::ADDRESS_BYTES,
    request::{Entry, HEADER_BYTES, Header, VERSION, flag, kind, opcode},
};
use crate::sa::{PKey, PathError, PathRecord};

/// `IBV_PATH_FLAG_GMP`, `_PRIMARY` and `_BIDIRECTIONAL`: the one path serves every purpose.
const PATH_FLAGS: u32 = 0x2b;
const PROVIDER: &str = "weft";
/// As many as the 16-bit length allows, after the header and the endpoint's description.
///
/// Limit (ibacm): Addresses in a reply about an endpoint.
/// Past it: The rest are left out.
const MAX_ENDPOINT_ADDRESSES: usize = 1022;

/// Why a request failed: `ACM_STATUS_*`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    NoMemory = 1,
    Invalid = 2,
    NoData = 3,
    NotConnected = 5,
    TimedOut = 6,
    SourceAddress = 7,
    SourceType = 8,
    DestinationAddress = 9,
    DestinationType = 10,
}

impl From<PathError> for Status {
    fn from(error: PathError) -> Self {
        match error {
            PathError::NoPath => Self::NoData,
            PathError::TimedOut | PathError::Busy => Self::TimedOut,
            PathError::QueueFull => Self::NoMemory,
            PathError::Refused(_) | PathError::Truncated => Self::Invalid,
            _ => Self::NotConnected,
        }
    }
}

/// `ACM_CNTR_*`, in their order on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Counter {
    Error,
    Resolve,
    NoData,
    AddressQuery,
    AddressCache,
    RouteQuery,
    RouteCache,
}

/// What PERF_QUERY reports.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters([u64; 7]);

impl Counters {
    pub fn count(&mut self, counter: Counter) {
        self.0[counter as usize] += 1;
    }
}

/// What EP_QUERY reports of one partition on one port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EndpointInfo {
    pub device_guid: u64,
    pub port_number: u8,
    pub device_ports: u8,
    pub pkey: PKey,
    pub addresses: Vec<Address>,
}

/// The answer to one request.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reply {
    /// `source` is set only if the server chose it.
    Path {
        path: PathRecord,
        source: Option<Address>,
    },
    Counters(Counters),
    Endpoint(EndpointInfo),
    Failure(Status),
}

impl Reply {
    /// Appends the reply to the request that began with `request`.
    pub(super) fn encode(&self, request: &Header, out: &mut Vec<u8>) {
        let mut header = Header {
            version: VERSION,
            opcode: request.opcode | opcode::ACK,
            status: 0,
            data: [0; 3],
            ..*request
        };
        let start = out.len();
        out.resize(start + HEADER_BYTES, 0);
        match self {
            Self::Path { path, source } => {
                out.extend(Entry::new(PATH_FLAGS, kind::PATH, &path.to_bytes()).as_bytes());
                if let Some(source) = source {
                    out.extend(source_entry(source).as_bytes());
                }
            }
            Self::Counters(Counters(values)) => {
                header.data[0] = values.len() as u8;
                out.extend(values.iter().flat_map(|value| value.to_be_bytes()));
            }
            Self::Endpoint(endpoint) => {
                header.data[0] = request.data[0];
                endpoint.encode(out);
            }
            Self::Failure(status) => header.status = *status as u8,
        }
        let length = (out.len() - start) as u16;
        header.length = match request.opcode {
            opcode::RESOLVE => length.to_ne_bytes(),
            _ => length.to_be_bytes(),
        };
        out[start..start + HEADER_BYTES].copy_from_slice(header.as_bytes());
    }
}

fn source_entry(source: &Address) -> Entry {
    match source {
        Address::Name(name) => Entry::new(flag::SOURCE, kind::NAME, &c_string(name)),
        Address::Ip(IpAddr::V4(ip)) => Entry::new(flag::SOURCE, kind::IPV4, &ip.octets()),
        Address::Ip(IpAddr::V6(ip)) => Entry::new(flag::SOURCE, kind::IPV6, &ip.octets()),
    }
}

impl EndpointInfo {
    /// `struct acm_ep_config_data`, in which addresses of every kind are text.
    fn encode(&self, out: &mut Vec<u8>) {
        let addresses = self.addresses.iter().take(MAX_ENDPOINT_ADDRESSES);
        out.extend(self.device_guid.to_be_bytes());
        out.extend([self.port_number, self.device_ports, 0, 0]);
        out.extend(self.pkey.0.to_be_bytes());
        out.extend((addresses.len() as u16).to_be_bytes());
        out.extend(c_string(PROVIDER));
        out.extend(addresses.flat_map(|address| c_string(&address.to_string())));
    }
}

fn c_string(text: &str) -> [u8; ADDRESS_BYTES] {
    let mut bytes = [0; ADDRESS_BYTES];
    bytes[..ADDRESS_BYTES - 1].iter_mut().zip(text.bytes()).for_each(|(to, from)| *to = from);
    bytes
}
