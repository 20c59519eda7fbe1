//! The network interfaces of this namespace, and the way out of them.

use std::{io, net::IpAddr};

use ipnet::IpNet;
use netlink_packet_core::{Emitable, Parseable};
use netlink_packet_route::{
    RouteNetlinkMessage as Message,
    link::{LinkFlags, LinkHeader, LinkMessage},
    route::{RouteAddress, RouteAttribute, RouteFlags, RouteHeader, RouteMessage, RouteType},
};
use nix::{errno::Errno, libc};

use super::{
    Attributes,
    route::{dump, get, networks, question},
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface {
    pub index: u32,
    pub name: String,
    pub is_enabled: bool,
    /// It is enabled, and has a carrier.
    pub has_link: bool,
    pub mtu: u32,
    pub hardware_address: Vec<u8>,
    pub addresses: Vec<IpNet>,
}

pub fn all() -> io::Result<Vec<Interface>> {
    let mut networks = networks()?;
    networks.sort_by_key(|&(index, _)| index);
    let parse = |message: &[u8]| {
        let header = LinkHeader::parse(message).ok()?;
        let attributes = Attributes(message.get(header.buffer_len()..)?);
        let attribute = |kind| attributes.each(kind).next().map(|it| it.0);
        let name = attribute(libc::IFLA_IFNAME)?.split(|&byte| byte == 0).next()?;
        let own = networks.iter().skip(networks.partition_point(|it| it.0 < header.index));
        Some(Interface {
            index: header.index,
            name: String::from_utf8_lossy(name).into(),
            is_enabled: header.flags.contains(LinkFlags::Up),
            has_link: header.flags.contains(LinkFlags::Up | LinkFlags::LowerUp),
            mtu: u32::from_ne_bytes(*attribute(libc::IFLA_MTU)?.first_chunk()?),
            hardware_address: attribute(libc::IFLA_ADDRESS).unwrap_or_default().into(),
            addresses: own.take_while(|it| it.0 == header.index).map(|it| it.1).collect(),
        })
    };
    dump(&Message::GetLink(LinkMessage::default()), parse)
}

/// Where a packet goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NextHop {
    pub interface: u32,
    /// A router, or the destination itself.
    pub address: IpAddr,
}

/// With an `interface`, the kernel takes a destination that has no route to be on its link.
pub fn next_hop(to: IpAddr, from: Option<IpAddr>, interface: Option<u32>) -> io::Result<NextHop> {
    let mut request = question(to, from);
    request.attributes.extend(interface.map(RouteAttribute::Oif));
    let route = RouteMessage::parse(&get(&Message::GetRoute(request))?);
    let (mut interface, mut address) = (None, to);
    for attribute in route.map_err(io::Error::other)?.attributes {
        match attribute {
            RouteAttribute::Oif(index) => interface = Some(index),
            RouteAttribute::Gateway(RouteAddress::Inet(ip)) => address = ip.into(),
            RouteAttribute::Gateway(RouteAddress::Inet6(ip)) => address = ip.into(),
            _ => {}
        }
    }
    Ok(NextHop { interface: interface.ok_or(Errno::ENETUNREACH)?, address })
}

/// Whether a route by this interface covers the destination. [`next_hop`] needs none.
pub fn has_route(to: IpAddr, from: Option<IpAddr>, interface: u32) -> io::Result<bool> {
    match best_route(to, from, Some(interface)) {
        Err(error) if error.kind() == io::ErrorKind::HostUnreachable => Ok(false),
        found => found.map(|_| true),
    }
}

/// Whether a narrower route takes the destination from this interface's. A wider one is no sign of
/// that: it also matches if the interface is in a VRF.
pub fn has_narrower_route(to: IpAddr, from: Option<IpAddr>, interface: u32) -> bool {
    let [Ok(any), Ok(own)] = [None, Some(interface)].map(|by| best_route(to, from, by)) else {
        return false;
    };
    any.kind == RouteType::Unicast && any.destination_prefix_length > own.destination_prefix_length
}

fn best_route(to: IpAddr, from: Option<IpAddr>, interface: Option<u32>) -> io::Result<RouteHeader> {
    let mut request = question(to, from);
    request.header.flags = RouteFlags::FibMatch;
    request.attributes.extend(interface.map(RouteAttribute::Oif));
    RouteHeader::parse(&get(&Message::GetRoute(request))?).map_err(io::Error::other)
}
