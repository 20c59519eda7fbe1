//! Encodes and parses rtnetlink(7) messages. Only the attributes that are used get parsed, so that
//! those of a newer kernel do no harm.

use std::{io, net::IpAddr};

use netlink_packet_core::{DefaultNla, NLM_F_REQUEST, NetlinkBuffer, Nla, NlasIterator};
use nix::{errno::Errno, libc};

/// The sizes of `nlmsghdr`, and of the structs that come before each kind's attributes.
const HEADER_BYTES: usize = 16;
pub(super) const IFINFOMSG_BYTES: usize = 16;
pub(super) const IFADDRMSG_BYTES: usize = 8;
pub(super) const RTMSG_BYTES: usize = 12;
pub(super) const NDMSG_BYTES: usize = 12;

const RTA_VIA: u16 = 18;

pub(super) struct Link {
    pub index: u32,
    pub address: Vec<u8>,
    pub broadcast: Vec<u8>,
}

pub(super) struct Neighbour {
    /// Empty while it is unknown.
    pub hardware_address: Vec<u8>,
    /// The kernel will not solicit or confirm the neighbour until a packet is sent to it.
    pub needs_traffic: bool,
}

/// How a neighbour is reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Route {
    pub interface: u32,
    pub source: IpAddr,
}

/// Adds the payload of each message in a datagram, and says whether the answer is complete.
pub(super) fn unpack(mut rest: &[u8], payloads: &mut Vec<Vec<u8>>) -> io::Result<bool> {
    while !rest.is_empty() {
        let message = NetlinkBuffer::new(rest).map_err(io::Error::other)?;
        if matches!(message.message_type().into(), libc::NLMSG_DONE | libc::NLMSG_ERROR) {
            return match number(message.payload()).unwrap_or(0).cast_signed() {
                0 => Ok(true),
                error => Err(io::Error::from_raw_os_error(error.saturating_neg())),
            };
        }
        payloads.push(message.payload().into());
        rest = rest.get((message.length() as usize).next_multiple_of(4)..).unwrap_or_default();
    }
    Ok(false)
}

pub(super) fn parse_link(message: &[u8], hardware_type: u16) -> Option<Link> {
    let (link, attributes) = message.split_at_checked(IFINFOMSG_BYTES)?;
    (u16::from_ne_bytes([link[2], link[3]]) == hardware_type).then_some(Link {
        index: number(&link[4..])?,
        address: attribute(attributes, libc::IFLA_ADDRESS)?.into(),
        broadcast: attribute(attributes, libc::IFLA_BROADCAST)?.into(),
    })
}

pub(super) fn parse_address(message: &[u8]) -> Option<(u32, IpAddr)> {
    let (address, attributes) = message.split_at_checked(IFADDRMSG_BYTES)?;
    let local = attribute(attributes, libc::IFA_LOCAL);
    Some((number(&address[4..])?, ip(local.or(attribute(attributes, libc::IFA_ADDRESS))?)?))
}

pub(super) fn parse_route(message: &[u8], from: Option<IpAddr>) -> io::Result<Route> {
    let (route, attributes) = message.split_at_checked(RTMSG_BYTES).ok_or(Errno::EBADMSG)?;
    let find = |kind| attribute(attributes, kind);
    if route[7] != libc::RTN_UNICAST {
        return Err(io::Error::other("it is not the address of another host"));
    }
    if find(libc::RTA_GATEWAY).or(find(RTA_VIA)).is_some() {
        return Err(io::Error::other("it is behind a router"));
    }
    Ok(Route {
        interface: find(libc::RTA_OIF).and_then(number).ok_or(Errno::ENETUNREACH)?,
        source: from.or(find(libc::RTA_PREFSRC).and_then(ip)).ok_or(Errno::EADDRNOTAVAIL)?,
    })
}

pub(super) fn parse_neighbour(message: &[u8]) -> Option<Neighbour> {
    const IDLE: u16 = libc::NUD_STALE | libc::NUD_FAILED;
    let (neighbour, attributes) = message.split_at_checked(NDMSG_BYTES)?;
    let state = u16::from_ne_bytes([neighbour[8], neighbour[9]]);
    Some(Neighbour {
        // The kernel gives one only while it is valid.
        hardware_address: attribute(attributes, libc::NDA_LLADDR).unwrap_or_default().into(),
        needs_traffic: state == libc::NUD_NONE || state & IDLE != 0,
    })
}

pub(super) enum Change {
    Neighbour {
        interface: u32,
        address: IpAddr,
    },
    /// A link, an address, a route or a rule has changed, or notifications were lost.
    Other,
}

/// A bridge's forwarding entries come as neighbours without an IP address, and change nothing.
pub(super) fn parse_change(notice: &[u8]) -> Option<Change> {
    let Ok(message) = NetlinkBuffer::new(notice) else { return Some(Change::Other) };
    if !matches!(message.message_type(), libc::RTM_NEWNEIGH | libc::RTM_DELNEIGH) {
        return Some(Change::Other);
    }
    let (neighbour, attributes) = message.payload().split_at_checked(NDMSG_BYTES)?;
    let address = ip(attribute(attributes, libc::NDA_DST)?)?;
    Some(Change::Neighbour { interface: number(&neighbour[4..])?, address })
}

pub(super) fn request(
    kind: u16,
    flags: u16,
    fixed: &[u8],
    addresses: &[(u16, IpAddr)],
) -> io::Result<Vec<u8>> {
    let mut bytes = [&[0; HEADER_BYTES], fixed].concat();
    for &(kind, address) in addresses {
        let octets = match address {
            IpAddr::V4(address) => address.octets().into(),
            IpAddr::V6(address) => address.octets().into(),
        };
        DefaultNla::new(kind, octets).emit(&mut bytes).map_err(io::Error::other)?;
    }
    let length = bytes.len() as u32;
    bytes[..4].copy_from_slice(&length.to_ne_bytes());
    let mut message = NetlinkBuffer::new(bytes).map_err(io::Error::other)?;
    message.set_message_type(kind);
    message.set_flags(NLM_F_REQUEST | flags);
    Ok(message.into_inner())
}

fn attribute(attributes: &[u8], kind: u16) -> Option<&[u8]> {
    NlasIterator::new(attributes).ok()?.find(|found| found.kind_bare() == kind).map(|a| a.value())
}

fn number(bytes: &[u8]) -> Option<u32> {
    bytes.first_chunk().copied().map(u32::from_ne_bytes)
}

fn ip(bytes: &[u8]) -> Option<IpAddr> {
    let v4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
    v4.or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()
}
