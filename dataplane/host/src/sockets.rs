//! The kernel's TCP sockets: which user owns one, and which ports are listened on.

use std::{
    fs::File,
    io::{BufRead, BufReader},
    net::{IpAddr, SocketAddr},
    os::fd::AsRawFd,
};

use nix::sys::socket::{
    AddressFamily, MsgFlags, NetlinkAddr, SockFlag, SockProtocol, SockType, connect, recv, send,
    socket,
};

const TCP_ESTABLISHED: u8 = 1;

#[derive(Clone, Copy)]
pub struct Ends {
    pub client: SocketAddr,
    pub server: SocketAddr,
}

impl Ends {
    /// Checks the server's address, since a local client can bind any of the node's addresses.
    pub fn is_exposed(self) -> bool {
        !self.server.ip().to_canonical().is_loopback()
    }

    /// The owner of the client's end, if that is on this node. Only an established socket that a
    /// process still holds counts, since one that has been closed shows as root's.
    pub fn client_uid(self) -> Option<u32> {
        let plain = |end: SocketAddr| SocketAddr::new(end.ip().to_canonical(), end.port());
        let ends = Self { client: plain(self.client), server: plain(self.server) };
        // /proc/net/tcp is slow on a busy node, but needs neither netlink nor the tcp_diag module.
        ends.ask_sock_diag().or_else(|| ends.search_tables())
    }

    /// The layouts are `inet_diag_req_v2` and `inet_diag_msg`, in sock_diag(7).
    fn ask_sock_diag(self) -> Option<u32> {
        const SOCK_DIAG_BY_FAMILY: u16 = 20;
        const NLM_F_REQUEST: u16 = 1;
        const IPPROTO_TCP: u8 = 6;
        const HEADER_BYTES: usize = 16;
        const REQUEST_BYTES: u32 = 72;
        const NO_COOKIE: [u8; 8] = [0xff; 8];

        let padded = |ip| match ip {
            IpAddr::V4(ip) => [&ip.octets()[..], &[0; 12]].concat(),
            IpAddr::V6(ip) => ip.octets().into(),
        };
        let family = if self.client.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 };
        let ports = [self.client.port().to_be_bytes(), self.server.port().to_be_bytes()].concat();
        let (sequence_and_pid, any_state, any_interface) = ([0; 8], [0xff; 4], [0; 4]);
        let request: [&[u8]; 11] = [
            &REQUEST_BYTES.to_ne_bytes(),
            &SOCK_DIAG_BY_FAMILY.to_ne_bytes(),
            &NLM_F_REQUEST.to_ne_bytes(),
            &sequence_and_pid,
            &[family as u8, IPPROTO_TCP, 0, 0],
            &any_state,
            &ports,
            &padded(self.client.ip()),
            &padded(self.server.ip()),
            &any_interface,
            &NO_COOKIE,
        ];

        let (flags, protocol) = (SockFlag::SOCK_CLOEXEC, SockProtocol::NetlinkSockDiag);
        let kernel = socket(AddressFamily::Netlink, SockType::Datagram, flags, protocol).ok()?;
        // Once connected, the socket accepts messages only from the kernel.
        connect(kernel.as_raw_fd(), &NetlinkAddr::new(0, 0)).ok()?;
        send(kernel.as_raw_fd(), &request.concat(), MsgFlags::empty()).ok()?;
        let mut reply = [0; 1024];
        let length = recv(kernel.as_raw_fd(), &mut reply, MsgFlags::MSG_DONTWAIT).ok()?;
        let (header, found) = reply.get(..length)?.split_at_checked(HEADER_BYTES)?;
        let word = |at: usize| Some(u32::from_ne_bytes(*found.get(at..)?.first_chunk()?));
        let (uid, inode) = (word(64)?, word(68)?);
        let is_it = header[4..6] == SOCK_DIAG_BY_FAMILY.to_ne_bytes()
            && found[1] == TCP_ESTABLISHED
            && found[4..8] == ports[..];
        (is_it && inode != 0).then_some(uid)
    }

    fn search_tables(self) -> Option<u32> {
        let owner = |row: String| {
            let columns: Vec<_> = row.split_whitespace().take(10).collect();
            let [_, local, remote, state, _, _, _, uid, _, inode] = columns[..] else {
                return None;
            };
            let is_it = table_address(local)? == self.client
                && table_address(remote)? == self.server
                && u8::from_str_radix(state, 16) == Ok(TCP_ESTABLISHED);
            uid.parse().ok().filter(|_| is_it && inode != "0")
        };
        table_rows().find_map(owner)
    }
}

/// The kernel prints an address as 32-bit words in native byte order.
fn table_address(text: &str) -> Option<SocketAddr> {
    let (ip, port) = text.split_once(':')?;
    let mut bytes = Vec::new();
    for at in (0..ip.len()).step_by(8) {
        bytes.extend(u32::from_str_radix(ip.get(at..at + 8)?, 16).ok()?.to_ne_bytes());
    }
    let ip = match <[u8; 4]>::try_from(bytes) {
        Ok(v4) => IpAddr::from(v4),
        Err(bytes) => IpAddr::from(<[u8; 16]>::try_from(bytes).ok()?).to_canonical(),
    };
    Some(SocketAddr::new(ip, u16::from_str_radix(port, 16).ok()?))
}

/// Reads the kernel's tables, so that the check opens no connection.
pub fn is_listened_on(port: u16) -> bool {
    const LISTEN: &str = "0A";
    let suffix = format!(":{port:04X}");
    let listens = |row: String| {
        let columns: Vec<_> = row.split_whitespace().take(4).collect();
        matches!(columns[..], [_, local, _, LISTEN] if local.ends_with(&suffix))
    };
    table_rows().any(listens)
}

fn table_rows() -> impl Iterator<Item = String> {
    let tables = ["/proc/net/tcp", "/proc/net/tcp6"].into_iter().flat_map(File::open);
    tables.flat_map(|table| BufReader::new(table).lines().map_while(Result::ok))
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn both_ways_find_an_open_socket_and_neither_a_closed_or_a_listening_one() {
        let uid = Some(nix::unistd::geteuid().as_raw());
        for (bound, dialled) in [("127.0.0.1", "127.0.0.1"), ("127.0.0.1", "::ffff:127.0.0.1")] {
            let listener = TcpListener::bind((bound, 0)).unwrap();
            let server = listener.local_addr().unwrap();
            let open = TcpStream::connect((dialled, server.port())).unwrap();
            let (_accepted, client) = listener.accept().unwrap();
            let ends = Ends { client, server };
            assert_eq!(ends.ask_sock_diag(), uid);
            // The table can skip a row while other sockets come and go.
            assert_eq!((0..5).find_map(|_| ends.search_tables()), uid);
            assert_eq!(Ends { client: server, server }.client_uid(), None);
            open.shutdown(std::net::Shutdown::Both).unwrap();
            drop(open);
            assert_eq!(ends.client_uid(), None);
        }
    }
}
