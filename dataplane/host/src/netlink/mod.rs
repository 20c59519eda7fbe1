//! Netlink requests that only read. None of them needs a privilege.

mod attributes;
pub mod dcb;
pub(crate) mod ethtool;
pub mod interfaces;
pub mod rdma;
pub mod resources;
pub mod route;

use std::{
    io,
    os::fd::{AsRawFd, OwnedFd},
};

use netlink_packet_core::{
    Emitable, NLM_F_DUMP, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR, NetlinkBuffer, NetlinkHeader,
};
use nix::sys::{
    socket::{
        AddressFamily, MsgFlags, NetlinkAddr, SockFlag, SockProtocol, SockType, connect, recv,
        send, setsockopt, socket, sockopt::ReceiveTimeout,
    },
    time::TimeVal,
};

pub use attributes::{Attributes, attribute};

/// The most that the kernel puts in one datagram of a dump.
const DATAGRAM_BYTES: usize = 32 << 10;
const REPLY_TIMEOUT: TimeVal = TimeVal::new(2, 0);

/// Sends one request, and gives the payload of its reply.
fn get(protocol: SockProtocol, kind: u16, payload: &[u8]) -> io::Result<Vec<u8>> {
    let mut reply = Vec::new();
    ask(protocol, kind, 0, payload, |payload| reply = payload.into())?;
    Ok(reply)
}

/// Sends one request, and calls `each` with the payload of each message that answers it.
pub(crate) fn ask(
    protocol: SockProtocol,
    kind: u16,
    flags: u16,
    payload: &[u8],
    mut each: impl FnMut(&[u8]),
) -> io::Result<()> {
    let mut header = NetlinkHeader::default();
    let mut request = [&vec![0; header.buffer_len()], payload].concat();
    (header.message_type, header.flags) = (kind, NLM_F_REQUEST | flags);
    header.length = request.len() as u32;
    header.emit(&mut request);

    // Each request has its own socket, so a late reply cannot be taken for the next one's.
    let socket = open(protocol)?;
    send(socket.as_raw_fd(), &request, MsgFlags::empty())?;
    let mut datagram = vec![0; DATAGRAM_BYTES];
    loop {
        let length = recv(socket.as_raw_fd(), &mut datagram, MsgFlags::empty())?;
        let mut rest = &datagram[..length];
        while !rest.is_empty() {
            let message = NetlinkBuffer::new_checked(rest).map_err(io::Error::other)?;
            if matches!(message.message_type(), NLMSG_DONE | NLMSG_ERROR) {
                return match message.payload().first_chunk().copied().map(i32::from_ne_bytes) {
                    None | Some(0) => Ok(()),
                    Some(error) => Err(io::Error::from_raw_os_error(error.saturating_neg())),
                };
            }
            each(message.payload());
            rest = rest.get((message.length() as usize).next_multiple_of(4)..).unwrap_or_default();
        }
        if flags != NLM_F_DUMP {
            return Ok(());
        }
    }
}

fn open(protocol: SockProtocol) -> io::Result<OwnedFd> {
    let socket = socket(AddressFamily::Netlink, SockType::Raw, SockFlag::SOCK_CLOEXEC, protocol)?;
    setsockopt(&socket, ReceiveTimeout, &REPLY_TIMEOUT)?;
    // Once it is connected, only the kernel can send to it.
    connect(socket.as_raw_fd(), &NetlinkAddr::new(0, 0))?;
    Ok(socket)
}
