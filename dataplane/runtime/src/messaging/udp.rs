//! The UDP rail: batched receives, and segmentation offload both ways.

use std::{
    collections::HashSet,
    io::{self, IoSlice, IoSliceMut},
    net::{IpAddr, SocketAddr},
    os::fd::AsRawFd,
    time::{Instant, UNIX_EPOCH},
};

use mio::{Registry, net::UdpSocket};
use nix::sys::socket::{ControlMessage, MsgFlags, SockaddrStorage, sendmsg, setsockopt, sockopt};
use quinn_udp::{RecvMeta, UdpSocketState};
use socket2::{Domain, Socket, Type};
use weft_protocol::ud::{Engine, MIN_MTU, Rail, RailAddress, RailId, Transmit};

use super::{FIRST_UDP_TOKEN, readiness::Readiness};
use crate::{PortName, busy_poll::IDLE_READS, transport::sockets::attempt};

const RAIL: RailId = RailId(0);
/// The most that one system call sends, within the 64 KiB of an IP packet.
pub(super) const MAX_MTU: u16 = 65_000;
const ETHERNET_MTU: u16 = 1500;
/// Few networks carry more, and a lost datagram would cost more.
const JUMBO_MTU: u16 = 9000;
/// Each buffer holds the datagrams that the kernel has coalesced. Pages that are never written cost
/// nothing.
const RECEIVE_BUFFERS: usize = 16;
const RECEIVE_BUFFER: usize = 64 << 10;
/// System calls each way in one turn, so that a flood cannot starve the rest of the worker.
pub(super) const CALLS: usize = 8;
/// Without privilege, the kernel lowers it to `net.core.rmem_max` or `wmem_max`.
const SOCKET_BUFFER: usize = 4 << 20;

pub(super) struct UdpRail {
    id: RailId,
    /// The interface that the socket is bound to, if any.
    interface: Option<String>,
    socket: UdpSocket,
    state: UdpSocketState,
    address: SocketAddr,
    mtu: u16,
    pub(super) probe_class: u8,
    receive_window: u32,
    incoming: Box<[u8]>,
    outgoing: Box<[u8]>,
    /// The datagrams in `outgoing` that the socket had no room for.
    blocked: Option<Transmit>,
    readiness: Readiness,
    is_readable: bool,
}

impl UdpRail {
    pub(super) fn bind(
        registry: &Registry,
        address: SocketAddr,
        mtu: Option<u16>,
    ) -> io::Result<Self> {
        Self::open(registry, address, None, mtu)
    }

    /// With an `interface`, its packets leave by that, whatever the routing table prefers.
    pub(super) fn open(
        registry: &Registry,
        address: SocketAddr,
        interface: Option<(RailId, &str)>,
        mtu: Option<u16>,
    ) -> io::Result<Self> {
        let socket = Socket::new(Domain::for_address(address), Type::DGRAM.nonblocking(), None)?;
        if let Some((_, name)) = interface {
            socket.bind_device(Some(name.as_bytes()))?;
        }
        if address.is_ipv6() {
            socket.set_only_v6(true)?;
        }
        socket.bind(&address.into())?;
        if setsockopt(&socket, sockopt::RcvBufForce, &SOCKET_BUFFER).is_err() {
            socket.set_recv_buffer_size(SOCKET_BUFFER)?;
        }
        // Datagrams for a dead neighbour wait on this socket's account, up to its default size each.
        if setsockopt(&socket, sockopt::SndBufForce, &SOCKET_BUFFER).is_err() {
            socket.set_send_buffer_size(SOCKET_BUFFER)?;
        }
        // The kernel reports twice what it was given, since a packet costs about twice its bytes.
        let receive_window = (socket.recv_buffer_size()? / 2).try_into().unwrap_or(u32::MAX);
        let state = UdpSocketState::new((&socket).into())?;
        // `UdpSocketState` turns on control messages that cost time for each datagram, and are not
        // read here.
        if address.is_ipv4() {
            setsockopt(&socket, sockopt::Ipv4PacketInfo, &false)?;
            socket.set_recv_tos_v4(false)?;
        }
        let mut socket = UdpSocket::from_std(socket.into());
        let id = interface.map_or(RAIL, |(id, _)| id);
        let readiness = Readiness::new(registry, &mut socket, FIRST_UDP_TOKEN + u64::from(id.0))?;
        Ok(Self {
            id,
            interface: interface.map(|(_, name)| name.to_owned()),
            address: socket.local_addr()?,
            socket,
            state,
            mtu: mtu.unwrap_or_else(|| default_mtu(address.ip())),
            probe_class: 0,
            receive_window,
            incoming: vec![0; RECEIVE_BUFFERS * RECEIVE_BUFFER].into(),
            outgoing: vec![0; MAX_MTU.into()].into(),
            blocked: None,
            readiness,
            is_readable: true,
        })
    }

    pub(super) fn rail(&self) -> Rail {
        let port = self.interface.clone().map(|device| PortName { device, number: 0 });
        Rail { id: self.id, port, address: RailAddress::Udp(self.address), mtu: self.mtu }
    }

    /// Takes its interface's present MTU.
    pub(super) fn follow_mtu(&mut self) {
        self.mtu = default_mtu(self.address.ip());
    }

    pub(super) fn receive_window(&self) -> u32 {
        self.receive_window
    }

    pub(super) fn handle_ready(&mut self, token: u64) {
        self.is_readable |= token == self.readiness.token;
    }

    /// False if no readiness event would announce the work that is left, or that comes.
    pub(super) fn prepare_to_sleep(&mut self, engine: &Engine) -> bool {
        self.readiness.note_rest();
        let can_send = self.blocked.is_none() && engine.has_transmit(self.id);
        self.readiness.is_watched() && !self.is_readable && !can_send
    }

    /// Returns whether anything came. `is_idle` says that the worker has nothing else to do.
    pub(super) fn receive(&mut self, now: Instant, engine: &mut Engine, is_idle: bool) -> bool {
        let is_polled = !self.readiness.is_watched();
        if is_polled && is_idle && !self.is_readable && !engine.has_transmit(self.id) {
            // One datagram is quicker to ask for. If it was already waiting, more may be.
            // Each try reads the clock, or round trips would be short by the tries before it.
            let found = (0..IDLE_READS)
                .position(|_| matches!(self.read::<1>(Instant::now(), engine), Ok(1)));
            self.is_readable = found == Some(0);
            return found.is_some();
        }
        let mut any = false;
        self.is_readable |= is_polled;
        for _ in 0..CALLS {
            if !self.is_readable {
                break;
            }
            // An error concerns one earlier datagram, which the engine will send again.
            let Ok(count) = self.read::<RECEIVE_BUFFERS>(now, engine) else { continue };
            self.is_readable = count == RECEIVE_BUFFERS;
            any |= count > 0;
        }
        self.is_readable |= is_polled && any;
        any
    }

    /// Gives the engine what one system call brings, and returns how many buffers that filled.
    fn read<const BUFFERS: usize>(
        &mut self,
        now: Instant,
        engine: &mut Engine,
    ) -> io::Result<usize> {
        let mut chunks = self.incoming.chunks_mut(RECEIVE_BUFFER);
        let mut buffers: [_; BUFFERS] =
            std::array::from_fn(|_| IoSliceMut::new(chunks.next().unwrap_or_default()));
        let mut metadata = [RecvMeta::default(); BUFFERS];
        let read = || self.state.recv((&self.socket).into(), &mut buffers, &mut metadata);
        let Some(count) = attempt(read)? else { return Ok(0) };
        self.readiness.note_read(now);
        if count > 1 {
            buffers[..count].iter().for_each(|buffer| engine.preload(buffer));
        }
        for (buffer, meta) in buffers.iter().zip(metadata).take(count) {
            // The kernel stamps datagrams by the wall clock.
            let arrived = || {
                let waited = UNIX_EPOCH.elapsed().ok()?.checked_sub(meta.timestamp?)?;
                Instant::now().checked_sub(waited)
            };
            let datagrams = buffer[..meta.len.min(buffer.len())].chunks(meta.stride.max(1));
            datagrams.for_each(|it| engine.handle_stamped_datagram(now, arrived, self.id, it));
        }
        Ok(count)
    }

    /// Makes at most `calls` system calls, and returns whether anything went.
    pub(super) fn transmit(
        &mut self,
        now: Instant,
        registry: &Registry,
        engine: &mut Engine,
        calls: usize,
    ) -> bool {
        let mut any = false;
        for _ in 0..calls {
            if self.blocked.is_none() && !engine.has_transmit(self.id) {
                break;
            }
            let segments = self.state.max_gso_segments();
            // A busy host can pause between two sends, and that would count as the path's delay.
            let now = if any || self.interface.is_some() { Instant::now() } else { now };
            let next = || engine.poll_transmit(now, self.id, &mut self.outgoing, segments);
            let Some(transmit) = self.blocked.take().or_else(next) else { break };
            let RailAddress::Udp(destination) = transmit.destination else { continue };
            // Any other error is a loss like one on the wire, and shows as a silent path.
            if let Ok(None) = attempt(|| self.send(destination, &transmit)) {
                self.blocked = Some(transmit);
                break;
            }
            any = true;
        }
        self.readiness.update(now, registry, &mut self.socket, self.blocked.is_some());
        any
    }

    fn send(&self, destination: SocketAddr, transmit: &Transmit) -> io::Result<()> {
        let contents = &self.outgoing[..transmit.length];
        if transmit.is_probe && self.probe_class != 0 {
            let (class, to) = (i32::from(self.probe_class), SockaddrStorage::from(destination));
            let control = match destination {
                SocketAddr::V4(_) => ControlMessage::Ipv4Tos(&self.probe_class),
                SocketAddr::V6(_) => ControlMessage::Ipv6TClass(&class),
            };
            let (socket, parts) = (self.socket.as_raw_fd(), [IoSlice::new(contents)]);
            sendmsg(socket, &parts, &[control], MsgFlags::empty(), Some(&to))?;
            return Ok(());
        }
        if transmit.length <= transmit.segment {
            return self.socket.send_to(contents, destination).map(drop);
        }
        let segment_size = Some(transmit.segment);
        let datagrams =
            quinn_udp::Transmit { destination, ecn: None, contents, segment_size, src_ip: None };
        self.state.try_send((&self.socket).into(), &datagrams)
    }
}

fn default_mtu(ip: IpAddr) -> u16 {
    let headers = if ip.is_ipv4() { 20 + 8 } else { 40 + 8 };
    let link = interface_mtu(ip).map_or(ETHERNET_MTU, |mtu| mtu.min(JUMBO_MTU.into()) as u16);
    link.saturating_sub(headers).max(MIN_MTU)
}

/// A wildcard address may send by any interface. On an overlay network, those carry less than Ethernet.
fn interface_mtu(ip: IpAddr) -> Option<u32> {
    let is_used = |own: IpAddr| own == ip || (ip.is_unspecified() && own.is_ipv4() == ip.is_ipv4());
    let used = weft_host::interfaces::addresses().filter(|(_, own)| is_used(own.addr()));
    let used: HashSet<_> = used.map(|(interface, _)| interface).collect();
    let links = weft_host::netlink::interfaces::all().ok()?.into_iter();
    let mtus = links.filter(|link| used.contains(&link.name)).map(|link| link.mtu);
    mtus.chain(ip.is_unspecified().then_some(ETHERNET_MTU.into())).min()
}
