//! The few questions and notices of rtnetlink(7) that are needed. Only the attributes that are
//! used get parsed, so that those of a newer kernel do no harm.

use std::{
    io,
    net::IpAddr,
    os::fd::{AsRawFd, OwnedFd},
};

use netlink_packet_core::{
    DefaultNla, NLM_F_DUMP, NLM_F_REQUEST, NetlinkBuffer, Nla, NlasIterator,
};
use nix::{
    errno::Errno,
    libc,
    sys::{
        socket::{
            AddressFamily, MsgFlags, NetlinkAddr, SockFlag, SockProtocol, SockType, bind, recv,
            send, setsockopt, socket, sockopt::ReceiveTimeout,
        },
        time::TimeVal,
    },
};

use super::Route;

/// The sizes of `nlmsghdr`, and of the structs that come before each kind's attributes.
const HEADER_BYTES: usize = 16;
const IFINFOMSG_BYTES: usize = 16;
const IFADDRMSG_BYTES: usize = 8;
const RTMSG_BYTES: usize = 12;
const NDMSG_BYTES: usize = 12;

/// The most that the kernel puts in one datagram of a dump.
const DATAGRAM_BYTES: usize = 32 << 10;
/// A neighbour's notice fits. Of a longer one, it is enough to know that it came.
const NOTICE_BYTES: usize = 512;
/// More than a socket holds. If they keep coming, the rest are left for the next time.
const MAX_NOTICES: usize = 1024;
const RTA_VIA: u16 = 18;

pub(super) struct Link {
    pub index: u32,
    pub address: Vec<u8>,
    pub broadcast: Vec<u8>,
}

pub(super) struct Neighbour {
    /// Empty while it is unknown.
    pub hardware_address: Vec<u8>,
    /// The kernel will not ask for it, or ask again, until something is sent there.
    pub needs_traffic: bool,
}

pub(super) fn links(hardware_type: u16) -> io::Result<Vec<Link>> {
    let messages = ask(libc::RTM_GETLINK, NLM_F_DUMP, &[0; IFINFOMSG_BYTES], &[])?;
    let links = messages.iter().filter_map(|message| {
        let (link, attributes) = message.split_at_checked(IFINFOMSG_BYTES)?;
        (u16::from_ne_bytes([link[2], link[3]]) == hardware_type).then_some(Link {
            index: number(&link[4..])?,
            address: attribute(attributes, libc::IFLA_ADDRESS)?.into(),
            broadcast: attribute(attributes, libc::IFLA_BROADCAST)?.into(),
        })
    });
    Ok(links.collect())
}

/// Every IP address, with the index of its interface.
pub(super) fn addresses() -> io::Result<Vec<(u32, IpAddr)>> {
    let messages = ask(libc::RTM_GETADDR, NLM_F_DUMP, &[0; IFADDRMSG_BYTES], &[])?;
    let addresses = messages.iter().filter_map(|message| {
        let (address, attributes) = message.split_at_checked(IFADDRMSG_BYTES)?;
        let local = attribute(attributes, libc::IFA_LOCAL);
        Some((number(&address[4..])?, ip(local.or(attribute(attributes, libc::IFA_ADDRESS))?)?))
    });
    Ok(addresses.collect())
}

/// Fails unless `to` is one host on a link of this node.
pub(super) fn route(to: IpAddr, from: Option<IpAddr>) -> io::Result<Route> {
    let bits = if to.is_ipv4() { 32 } else { 128 };
    let mut request = [0; RTMSG_BYTES];
    request[..3].copy_from_slice(&[family(to), bits, from.map_or(0, |_| bits)]);
    let mut addresses = vec![(libc::RTA_DST, to)];
    addresses.extend(from.map(|from| (libc::RTA_SRC, from)));
    let message = ask(libc::RTM_GETROUTE, 0, &request, &addresses)?.pop().unwrap_or_default();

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

pub(super) fn neighbour(interface: u32, address: IpAddr) -> io::Result<Neighbour> {
    let mut request = [0; NDMSG_BYTES];
    request[0] = family(address);
    request[4..8].copy_from_slice(&interface.to_ne_bytes());
    match ask(libc::RTM_GETNEIGH, 0, &request, &[(libc::NDA_DST, address)]) {
        Ok(mut messages) => {
            Ok(messages.pop().and_then(|m| parse_neighbour(&m)).ok_or(Errno::EBADMSG)?)
        }
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            Ok(Neighbour { hardware_address: Vec::new(), needs_traffic: true })
        }
        Err(error) => Err(error),
    }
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
    /// A link, an address, a route or a rule, or notices were lost.
    Other,
}

/// The kernel's notices, which wait in a socket until they are wanted.
pub(super) struct Changes(OwnedFd);

impl Changes {
    pub(super) fn subscribe() -> io::Result<Self> {
        const IPV6_RULE: i32 = 1 << (libc::RTNLGRP_IPV6_RULE - 1);
        let ipv4 = libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV4_ROUTE | libc::RTMGRP_IPV4_RULE;
        let ipv6 = libc::RTMGRP_IPV6_IFADDR | libc::RTMGRP_IPV6_ROUTE | IPV6_RULE;
        open((libc::RTMGRP_LINK | libc::RTMGRP_NEIGH | ipv4 | ipv6).cast_unsigned()).map(Self)
    }

    pub(super) fn drain(&self, mut handle: impl FnMut(Change)) {
        let mut notice = [0; NOTICE_BYTES];
        for _ in 0..MAX_NOTICES {
            match recv(self.0.as_raw_fd(), &mut notice, MsgFlags::MSG_DONTWAIT) {
                Ok(length) => parse_change(&notice[..length]).into_iter().for_each(&mut handle),
                Err(Errno::EAGAIN) => return,
                Err(_) => handle(Change::Other),
            }
        }
        handle(Change::Other);
    }
}

/// A bridge's forwarding entries come as neighbours without an IP address, and change nothing.
fn parse_change(notice: &[u8]) -> Option<Change> {
    let Ok(message) = NetlinkBuffer::new(notice) else { return Some(Change::Other) };
    if !matches!(message.message_type(), libc::RTM_NEWNEIGH | libc::RTM_DELNEIGH) {
        return Some(Change::Other);
    }
    let (neighbour, attributes) = message.payload().split_at_checked(NDMSG_BYTES)?;
    let address = ip(attribute(attributes, libc::NDA_DST)?)?;
    Some(Change::Neighbour { interface: number(&neighbour[4..])?, address })
}

fn open(groups: u32) -> io::Result<OwnedFd> {
    let (flags, protocol) = (SockFlag::SOCK_CLOEXEC, SockProtocol::NetlinkRoute);
    let socket = socket(AddressFamily::Netlink, SockType::Raw, flags, protocol)?;
    bind(socket.as_raw_fd(), &NetlinkAddr::new(0, groups))?;
    Ok(socket)
}

/// Sends one request, and gives the payload of each message that answers it.
fn ask(
    kind: u16,
    flags: u16,
    fixed: &[u8],
    addresses: &[(u16, IpAddr)],
) -> io::Result<Vec<Vec<u8>>> {
    let socket = open(0)?;
    setsockopt(&socket, ReceiveTimeout, &TimeVal::new(2, 0))?;
    send(socket.as_raw_fd(), &request(kind, flags, fixed, addresses)?, MsgFlags::empty())?;

    let (mut datagram, mut payloads) = (vec![0; DATAGRAM_BYTES], Vec::new());
    loop {
        let length = recv(socket.as_raw_fd(), &mut datagram, MsgFlags::empty())?;
        let mut rest = &datagram[..length];
        while !rest.is_empty() {
            let message = NetlinkBuffer::new(rest).map_err(io::Error::other)?;
            if matches!(message.message_type().into(), libc::NLMSG_DONE | libc::NLMSG_ERROR) {
                return match number(message.payload()).unwrap_or(0).cast_signed() {
                    0 => Ok(payloads),
                    error => Err(io::Error::from_raw_os_error(error.saturating_neg())),
                };
            }
            payloads.push(message.payload().into());
            rest = rest.get((message.length() as usize).next_multiple_of(4)..).unwrap_or_default();
        }
        if flags != NLM_F_DUMP {
            return Ok(payloads);
        }
    }
}

fn request(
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

fn family(address: IpAddr) -> u8 {
    (if address.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 }) as u8
}
