//! The kernel's links, addresses, routes and neighbours, through rtnetlink(7).

use std::{
    io,
    net::IpAddr,
    os::fd::{AsRawFd, OwnedFd, RawFd},
};

use ipnet::IpNet;
use netlink_packet_core::{Emitable, NLM_F_DUMP, NetlinkMessage, NetlinkPayload, Parseable};
use netlink_packet_route::{
    RouteNetlinkMessage as Message,
    address::{AddressAttribute, AddressMessage},
    link::{LinkHeader, LinkMessage},
    neighbour::{NeighbourAddress, NeighbourAttribute, NeighbourMessage, NeighbourState},
    route::{RouteAddress, RouteAttribute, RouteMessage, RouteType},
};
use nix::{
    errno::Errno,
    libc,
    sys::socket::{
        AddressFamily, MsgFlags, NetlinkAddr, SockFlag, SockProtocol::NetlinkRoute, SockType, bind,
        recv, socket,
    },
};

use super::Attributes;

/// A neighbour notification fits. Longer ones may be truncated, because their content is not used.
const NOTIFICATION_BYTES: usize = 512;
/// More notifications than a socket holds. Any further ones are left for the next call.
const MAX_NOTIFICATIONS: usize = 1024;

pub struct Link {
    pub index: u32,
    pub address: Vec<u8>,
    pub broadcast: Vec<u8>,
}

pub struct Neighbour {
    /// Empty unless the kernel has a valid one.
    pub hardware_address: Vec<u8>,
    /// The kernel will not solicit or confirm the neighbour until a packet is sent to it.
    pub needs_traffic: bool,
}

impl Neighbour {
    /// From the payload of an `RTM_NEWNEIGH` message.
    pub fn parse(payload: &[u8]) -> io::Result<Self> {
        NeighbourMessage::parse(payload).map(Self::from).map_err(io::Error::other)
    }
}

impl From<NeighbourMessage> for Neighbour {
    fn from(message: NeighbourMessage) -> Self {
        let address = message.attributes.into_iter().find_map(|attribute| match attribute {
            NeighbourAttribute::LinkLayerAddress(address) => Some(address),
            _ => None,
        });
        let idle = [NeighbourState::None, NeighbourState::Stale, NeighbourState::Failed];
        let needs_traffic = idle.contains(&message.header.state);
        Self { hardware_address: address.unwrap_or_default(), needs_traffic }
    }
}

/// How a neighbour is reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    pub interface: u32,
    pub source: IpAddr,
}

pub enum Change {
    Neighbour {
        interface: u32,
        address: IpAddr,
    },
    /// A link, an address, a route or a rule has changed, or notifications were lost.
    Other,
}

pub fn links(hardware_type: u16) -> io::Result<Vec<Link>> {
    // Parsing a whole `LinkMessage` fails if a newer kernel has changed any of its many attributes.
    let parse = |message: &[u8]| {
        let header = LinkHeader::parse(message).ok()?;
        let attributes = Attributes(message.get(header.buffer_len()..)?);
        let attribute = |kind| Some(attributes.each(kind).next()?.0.to_vec());
        let (address, broadcast) =
            (attribute(libc::IFLA_ADDRESS)?, attribute(libc::IFLA_BROADCAST)?);
        let link = Link { index: header.index, address, broadcast };
        (u16::from(header.link_layer_type) == hardware_type).then_some(link)
    };
    dump(&Message::GetLink(LinkMessage::default()), parse)
}

/// Every IP address, with the index of its interface.
pub fn addresses() -> io::Result<Vec<(u32, IpAddr)>> {
    Ok(networks()?.into_iter().map(|(index, network)| (index, network.addr())).collect())
}

pub(super) fn networks() -> io::Result<Vec<(u32, IpNet)>> {
    let parse = |message: &[u8]| {
        let AddressMessage { header, attributes, .. } = AddressMessage::parse(message).ok()?;
        // On a point-to-point link, `Address` is the peer's.
        let address = attributes.iter().fold(None, |found, attribute| match attribute {
            AddressAttribute::Local(ip) => Some(*ip),
            AddressAttribute::Address(ip) => found.or(Some(*ip)),
            _ => found,
        });
        Some((header.index, IpNet::new(address?, header.prefix_len).ok()?))
    };
    dump(&Message::GetAddress(AddressMessage::default()), parse)
}

pub(super) fn question(to: IpAddr, from: Option<IpAddr>) -> RouteMessage {
    let (mut request, bits) = (RouteMessage::default(), if to.is_ipv4() { 32 } else { 128 });
    request.header.address_family = to.into();
    request.header.destination_prefix_length = bits;
    request.header.source_prefix_length = from.map_or(0, |_| bits);
    request.attributes.push(RouteAttribute::Destination(to.into()));
    request.attributes.extend(from.map(|from| RouteAttribute::Source(from.into())));
    request
}

/// Fails unless `to` is one host on a link of this node.
pub fn route(to: IpAddr, from: Option<IpAddr>) -> io::Result<Route> {
    let request = question(to, from);
    let route =
        RouteMessage::parse(&get(&Message::GetRoute(request))?).map_err(io::Error::other)?;
    if route.header.kind != RouteType::Unicast {
        return Err(io::Error::other("it is not the address of another host"));
    }
    let (mut interface, mut source) = (None, None);
    for attribute in route.attributes {
        match attribute {
            RouteAttribute::Gateway(_) | RouteAttribute::Via(_) => {
                return Err(io::Error::other("it is behind a router"));
            }
            RouteAttribute::Oif(index) => interface = Some(index),
            RouteAttribute::PrefSource(RouteAddress::Inet(ip)) => source = Some(ip.into()),
            RouteAttribute::PrefSource(RouteAddress::Inet6(ip)) => source = Some(ip.into()),
            _ => {}
        }
    }
    Ok(Route {
        interface: interface.ok_or(Errno::ENETUNREACH)?,
        source: from.or(source).ok_or(Errno::EADDRNOTAVAIL)?,
    })
}

pub fn neighbour(interface: u32, address: IpAddr) -> io::Result<Neighbour> {
    let mut request = NeighbourMessage::default();
    (request.header.family, request.header.ifindex) = (address.into(), interface);
    request.attributes.push(NeighbourAttribute::Destination(address.into()));
    match get(&Message::GetNeighbour(request)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            Ok(NeighbourMessage::default().into())
        }
        found => Neighbour::parse(&found?),
    }
}

/// The kernel's change notifications, which wait in a socket until they are read.
pub struct Changes(OwnedFd);

impl Changes {
    pub fn subscribe() -> io::Result<Self> {
        const IPV6_RULE: i32 = 1 << (libc::RTNLGRP_IPV6_RULE - 1);
        let ipv4 = libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV4_ROUTE | libc::RTMGRP_IPV4_RULE;
        let ipv6 = libc::RTMGRP_IPV6_IFADDR | libc::RTMGRP_IPV6_ROUTE | IPV6_RULE;
        Self::of(libc::RTMGRP_LINK | libc::RTMGRP_NEIGH | ipv4 | ipv6)
    }

    /// Only those of links and their addresses, which are rare.
    pub fn of_interfaces() -> io::Result<Self> {
        Self::of(libc::RTMGRP_LINK | libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV6_IFADDR)
    }

    fn of(groups: i32) -> io::Result<Self> {
        let socket =
            socket(AddressFamily::Netlink, SockType::Raw, SockFlag::SOCK_CLOEXEC, NetlinkRoute)?;
        bind(socket.as_raw_fd(), &NetlinkAddr::new(0, groups.cast_unsigned()))?;
        Ok(Self(socket))
    }

    pub fn drain(&self, mut handle: impl FnMut(Change)) {
        let mut notification = [0; NOTIFICATION_BYTES];
        for _ in 0..MAX_NOTIFICATIONS {
            match recv(self.0.as_raw_fd(), &mut notification, MsgFlags::MSG_DONTWAIT) {
                Ok(length) => {
                    parse_change(&notification[..length]).into_iter().for_each(&mut handle)
                }
                Err(Errno::EAGAIN) => return,
                Err(_) => handle(Change::Other),
            }
        }
        handle(Change::Other);
    }
}

impl AsRawFd for Changes {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

/// A bridge's forwarding entries come as neighbours without an IP address, and change nothing.
fn parse_change(notification: &[u8]) -> Option<Change> {
    let Ok((
        _,
        NetlinkPayload::InnerMessage(
            Message::NewNeighbour(neighbour) | Message::DelNeighbour(neighbour),
        ),
    )) = NetlinkMessage::deserialize(notification).map(NetlinkMessage::into_parts)
    else {
        return Some(Change::Other);
    };
    let address = neighbour.attributes.iter().find_map(|attribute| match *attribute {
        NeighbourAttribute::Destination(NeighbourAddress::Inet(ip)) => Some(ip.into()),
        NeighbourAttribute::Destination(NeighbourAddress::Inet6(ip)) => Some(ip.into()),
        _ => None,
    })?;
    Some(Change::Neighbour { interface: neighbour.header.ifindex, address })
}

pub(super) fn get(request: &Message) -> io::Result<Vec<u8>> {
    super::get(NetlinkRoute, request.message_type(), &payload(request))
}

pub(super) fn dump<T>(request: &Message, parse: impl Fn(&[u8]) -> Option<T>) -> io::Result<Vec<T>> {
    let mut all = Vec::new();
    let each = |message: &[u8]| all.extend(parse(message));
    super::ask(NetlinkRoute, request.message_type(), NLM_F_DUMP, &payload(request), each)?;
    Ok(all)
}

fn payload(request: &Message) -> Vec<u8> {
    let mut bytes = vec![0; Emitable::buffer_len(request)];
    request.emit(&mut bytes);
    bytes
}
