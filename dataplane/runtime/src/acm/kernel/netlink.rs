//! The rtnetlink(7) queries and notifications that address resolution needs.

use std::{
    io,
    net::IpAddr,
    os::fd::{AsRawFd, OwnedFd},
};

use netlink_packet_core::NLM_F_DUMP;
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

use super::netlink_wire::{
    Change, IFADDRMSG_BYTES, IFINFOMSG_BYTES, Link, NDMSG_BYTES, Neighbour, RTMSG_BYTES, Route,
    parse_address, parse_change, parse_link, parse_neighbour, parse_route, request, unpack,
};

/// The most that the kernel puts in one datagram of a dump.
const DATAGRAM_BYTES: usize = 32 << 10;
/// A neighbour notification fits. Longer ones may be truncated, because their content is not used.
const NOTICE_BYTES: usize = 512;
/// More notifications than a socket holds. Any further ones are left for the next call.
const MAX_NOTICES: usize = 1024;

pub(super) fn links(hardware_type: u16) -> io::Result<Vec<Link>> {
    let messages = ask(libc::RTM_GETLINK, NLM_F_DUMP, &[0; IFINFOMSG_BYTES], &[])?;
    Ok(messages.iter().filter_map(|message| parse_link(message, hardware_type)).collect())
}

/// Every IP address, with the index of its interface.
pub(super) fn addresses() -> io::Result<Vec<(u32, IpAddr)>> {
    let messages = ask(libc::RTM_GETADDR, NLM_F_DUMP, &[0; IFADDRMSG_BYTES], &[])?;
    Ok(messages.iter().filter_map(|message| parse_address(message)).collect())
}

/// Fails unless `to` is one host on a link of this node.
pub(super) fn route(to: IpAddr, from: Option<IpAddr>) -> io::Result<Route> {
    let bits = if to.is_ipv4() { 32 } else { 128 };
    let mut request = [0; RTMSG_BYTES];
    request[..3].copy_from_slice(&[family(to), bits, from.map_or(0, |_| bits)]);
    let mut addresses = vec![(libc::RTA_DST, to)];
    addresses.extend(from.map(|from| (libc::RTA_SRC, from)));
    let message = ask(libc::RTM_GETROUTE, 0, &request, &addresses)?.pop().unwrap_or_default();
    parse_route(&message, from)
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

/// The kernel's change notifications, which wait in a socket until they are read.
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
        if unpack(&datagram[..length], &mut payloads)? || flags != NLM_F_DUMP {
            return Ok(payloads);
        }
    }
}

fn family(address: IpAddr) -> u8 {
    (if address.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 }) as u8
}
