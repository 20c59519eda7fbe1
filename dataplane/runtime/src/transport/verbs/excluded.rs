//! Keeps rdma_cm away from the ports that weft leaves alone. librdmacm opens a device as soon as an
//! id is bound to one of its addresses, so the address is checked first.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket},
    time::{Duration, Instant},
};

use weft_host::filter;

use crate::{End, EndCause, transport::Target};

/// How long a reading of the addresses serves for dials, which can come in thousands.
const MAX_AGE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Excluded {
    addresses: Vec<IpAddr>,
    read: Option<Instant>,
}

impl Excluded {
    /// Refuses one of the node's own addresses, if its port is left alone.
    pub(super) fn check_own(&mut self, address: IpAddr) -> Result<(), End> {
        self.read_again();
        self.check(address)
    }

    /// Refuses a dial that would leave through a port that is ignored. No route leads through a
    /// bridge.
    pub(super) fn check_dial(&mut self, target: &Target) -> Result<(), End> {
        if filter::ignored().is_empty() {
            return Ok(());
        }
        if self.read.is_none_or(|read| read.elapsed() > MAX_AGE) {
            self.read_again();
        }
        if self.addresses.is_empty() {
            return Ok(());
        }
        let source = target.source.map(|it| it.ip()).filter(|it| !it.is_unspecified());
        source.or_else(|| routed_source(target.address)).map_or(Ok(()), |it| self.check(it))
    }

    fn read_again(&mut self) {
        (self.addresses, self.read) =
            (filter::current().excluded_addresses(), Some(Instant::now()));
    }

    fn check(&self, address: IpAddr) -> Result<(), End> {
        if self.addresses.contains(&address.to_canonical()) {
            return Err(End::new(EndCause::NoDevice, format!("the port of {address} is ignored")));
        }
        Ok(())
    }
}

/// Connecting a UDP socket looks the route up, and sends nothing.
fn routed_source(peer: SocketAddr) -> Option<IpAddr> {
    let any: IpAddr =
        if peer.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).ok()?;
    socket.connect(peer).ok()?;
    Some(socket.local_addr().ok()?.ip())
}
