//! Asks a peer over TCP between the addresses of a silent path. An answer shows that the cable and the
//! routes work, and that only the datagrams are dropped.

use std::{
    net::{IpAddr, Ipv6Addr, SocketAddr},
    time::Instant,
};

use crate::ud::{Identity, RailAddress};

#[derive(Default)]
pub(super) struct HostCheck {
    /// The dial that is under way, and when it began.
    open: Option<(SocketAddr, Instant)>,
    /// When the last dial began, if the peer answered it.
    pub answered: Option<Instant>,
}

impl HostCheck {
    /// Returns the address to dial, unless a dial is under way or the rail has no IP address.
    pub(super) fn begin(&mut self, now: Instant, to: RailAddress, port: u16) -> Option<SocketAddr> {
        let address = SocketAddr::new(ip(to).filter(|_| self.open.is_none())?, port);
        self.open = Some((address, now));
        Some(address)
    }

    /// The answer counts only if the kernel dialled from the address of `local`.
    pub(super) fn handle_identity(
        &mut self,
        address: SocketAddr,
        identity: Option<&Identity>,
        local: RailAddress,
    ) {
        let Some((_, began)) = self.open.take_if(|(dialled, _)| *dialled == address) else {
            return;
        };
        let is_own = |asker| ip(local).is_some_and(|own| own == asker || own.is_unspecified());
        self.answered = identity.filter(|it| is_own(it.asker)).map(|_| began);
    }
}

fn ip(address: RailAddress) -> Option<IpAddr> {
    match address {
        RailAddress::Udp(address) => Some(address.ip()),
        RailAddress::Roce { gid, .. } => Some(Ipv6Addr::from(gid.0).to_canonical()),
        RailAddress::InfiniBand { .. } => None,
    }
}
