//! A node's datagram endpoints, and which of a peer's each one talks to.

use std::{
    cmp::Reverse,
    fmt,
    net::{IpAddr, Ipv6Addr, SocketAddr},
};

use crate::{
    PortName, QpNumber,
    sa::{Gid, PKey},
};

/// Rails and the direct stream share one 32-bit set.
///
/// Limit (Messaging): Rails, including UDP and `mesh.interfaces`.
/// Past it: Further ports are listed as unusable.
pub const MAX_RAILS: usize = 31;
/// InfiniBand's smallest.
pub const MIN_MTU: u16 = 256;

/// A rail's number on its node, below [`MAX_RAILS`]. It stays while the rail does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RailId(pub u8);

impl RailId {
    pub(super) const STREAM: Self = Self(MAX_RAILS as u8);

    pub(super) fn bit(self) -> u32 {
        1 << self.0
    }
}

/// Where datagrams go.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum RailAddress {
    /// An unspecified IP address stands for the one at which the node's streams are reached.
    Udp(SocketAddr),
    Roce {
        gid: Gid,
        qp: QpNumber,
        qkey: u32,
    },
    /// Its LID comes from the SA.
    InfiniBand {
        gid: Gid,
        qp: QpNumber,
        qkey: u32,
        pkey: PKey,
    },
}

impl RailAddress {
    pub(super) fn ip(&self) -> IpAddr {
        match self {
            Self::Udp(address) => address.ip(),
            Self::Roce { gid, .. } | Self::InfiniBand { gid, .. } => {
                Ipv6Addr::from(gid.0).to_canonical()
            }
        }
    }

    pub(super) fn is_link_local(&self) -> bool {
        matches!(self, Self::Roce { gid, .. } if Ipv6Addr::from(gid.0).is_unicast_link_local())
    }

    /// How likely the two addresses are to reach each other. Higher is better, and `None` is never.
    pub(super) fn affinity(&self, other: &Self) -> Option<u32> {
        match (self, other) {
            (Self::Udp(a), Self::Udp(b)) => (a.is_ipv4() == b.is_ipv4()).then_some(0),
            (Self::Roce { gid: a, .. }, Self::Roce { gid: b, .. }) => shared_network_bits(a, b),
            (
                Self::InfiniBand { gid: a, pkey, .. },
                Self::InfiniBand { gid: b, pkey: theirs, .. },
            ) => (pkey.partition() == theirs.partition()).then(|| shared_bits(a, b).min(64)),
            _ => None,
        }
    }
}

fn shared_bits(a: &Gid, b: &Gid) -> u32 {
    (u128::from_be_bytes(a.0) ^ u128::from_be_bytes(b.0)).leading_zeros()
}

/// How many leading bits two RoCE GIDs share, of those that can name a network. `None` if they are
/// of different IP versions.
fn shared_network_bits(a: &Gid, b: &Gid) -> Option<u32> {
    let (shared, ips) = (shared_bits(a, b), [a, b].map(|gid| Ipv6Addr::from(gid.0)));
    // SLAAC makes the last 64 bits from the MAC address, with ff:fe in the middle, or at random.
    let is_automatic =
        |ip: &Ipv6Addr| ip.is_unicast_link_local() || ip.octets()[11..13] == [0xff, 0xfe];
    let most = match ips.map(|ip| ip.to_ipv4_mapped()) {
        [Some(a), Some(b)] if a.is_link_local() || b.is_link_local() => 112,
        [None, None] if ips.iter().any(is_automatic) || shared < 96 => 64,
        // Past a /24 or so, bits that agree belong to host numbers and say nothing.
        [Some(_), Some(_)] | [None, None] => 120,
        _ => return None,
    };
    Some(shared.min(most))
}

impl fmt::Display for RailAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Udp(address) => address.fmt(f),
            Self::Roce { gid, qp, .. } | Self::InfiniBand { gid, qp, .. } => {
                write!(f, "{gid} QP {qp}")
            }
        }
    }
}

/// A UD queue pair on one port, or the UDP socket.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rail {
    pub id: RailId,
    /// `None` for UDP. A UDP socket for probes alone has its interface's name, and the number 0.
    pub port: Option<PortName>,
    pub address: RailAddress,
    /// The longest datagram that it sends and receives, from [`MIN_MTU`].
    pub mtu: u16,
}

/// What a peer is told of a rail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct RemoteRail {
    pub id: RailId,
    /// Equal on nodes that give the port the same name.
    pub label: u32,
    pub address: RailAddress,
    pub mtu: u16,
}

impl Rail {
    pub(super) fn announce(&self) -> RemoteRail {
        RemoteRail { id: self.id, label: self.label(), address: self.address, mtu: self.mtu }
    }

    /// Picks the peer's rail with the nearest address. Ties go to the port of the same name,
    /// because cluster nodes are cabled alike, and then to the rail with the same id.
    pub(super) fn partner<'a>(&self, remotes: &'a [RemoteRail]) -> Option<&'a RemoteRail> {
        let label = self.label();
        let rank = |remote: &'a RemoteRail| {
            let affinity = self.address.affinity(&remote.address)?;
            Some((
                (affinity, remote.label == label, remote.id == self.id, Reverse(remote.id)),
                remote,
            ))
        };
        remotes.iter().filter_map(rank).max_by_key(|&(rank, _)| rank).map(|(_, remote)| remote)
    }

    /// Picks the peer's interface of the same name, or else the one with the nearest address.
    pub(super) fn interface_partner<'a>(
        &self,
        remotes: &'a [RemoteRail],
    ) -> Option<&'a RemoteRail> {
        let gid = |address| match address {
            RailAddress::Udp(SocketAddr::V4(it)) => Some(Gid(it.ip().to_ipv6_mapped().octets())),
            RailAddress::Udp(SocketAddr::V6(it)) => Some(Gid(it.ip().octets())),
            _ => None,
        };
        let rank = |remote: &'a RemoteRail| {
            let shared = shared_network_bits(&gid(self.address)?, &gid(remote.address)?)?;
            Some(((remote.label == self.label(), shared), remote))
        };
        let interfaces = remotes.iter().filter(|remote| remote.label != label_of([]));
        interfaces.filter_map(rank).max_by_key(|&(rank, _)| rank).map(|(_, remote)| remote)
    }

    pub(super) fn is_for_probes(&self) -> bool {
        self.port.is_some() && matches!(self.address, RailAddress::Udp(_))
    }

    /// A hash of the device's name and the port's number.
    pub(super) fn label(&self) -> u32 {
        label_of(self.port.iter().flat_map(|port| port.device.bytes().chain([port.number])))
    }
}

/// FNV-1a.
pub(super) fn label_of(name: impl IntoIterator<Item = u8>) -> u32 {
    let step = |hash: u32, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193);
    name.into_iter().fold(0x811c_9dc5, step)
}

/// A local rail and a remote one, or the direct stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct RailPair {
    pub local: RailId,
    pub remote: RailId,
}

impl RailPair {
    pub(super) const STREAM: Self = Self { local: RailId::STREAM, remote: RailId::STREAM };
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The port `mlx5_N:1`.
    fn roce(number: u8, gid: &str) -> Rail {
        let gid = Gid(gid.parse::<Ipv6Addr>().unwrap().octets());
        let port = Some(PortName { device: format!("mlx5_{number}"), number: 1 });
        let address = RailAddress::Roce { gid, qp: QpNumber(17), qkey: 1 };
        Rail { id: RailId(number), port, address, mtu: 1024 }
    }

    /// The number of the peer's port that `mlx5_0:1` pairs with.
    fn partner(own: &str, [first, second]: [&str; 2]) -> Option<u8> {
        let remotes = [roce(0, first).announce(), roce(1, second).announce()];
        roce(0, own).partner(&remotes).map(|rail| rail.id.0)
    }

    #[test]
    fn host_bits_that_happen_to_agree_do_not_outweigh_the_ports_name() {
        for [own, namesake, nearer] in [
            ["fe80::a288:c2ff:fe10:1", "fe80::e42:a1ff:fe99:1", "fe80::a288:c2ff:fe10:2"],
            ["fd00::a288:c2ff:fe10:1", "fd00::a288:c2ff:fe99:1", "fd00::a288:c2ff:fe10:2"],
            ["fd00::5c1e:9a07:33d2:1", "fd00::e1b0:47c3:8f15:1", "fd00::5c9f:2e61:b7a4:1"],
            ["::ffff:169.254.7.1", "::ffff:169.254.200.1", "::ffff:169.254.7.2"],
        ] {
            assert_eq!(partner(own, [namesake, nearer]), Some(0), "{own}");
        }
    }

    #[test]
    fn a_shared_subnet_outweighs_the_ports_name() {
        for [own, namesake, nearer] in [
            ["fd00:1::a288:c2ff:fe10:1", "fd00:2::a288:c2ff:fe10:2", "fd00:1::e42:a1ff:fe99:1"],
            ["fd00::1:5", "fd00::2:6", "fd00::1:6"],
            ["::ffff:10.0.1.5", "::ffff:10.0.2.6", "::ffff:10.0.1.6"],
        ] {
            assert_eq!(partner(own, [namesake, nearer]), Some(1), "{own}");
        }
    }

    #[test]
    fn ipv4_never_pairs_with_ipv6() {
        assert_eq!(partner("::ffff:10.0.0.1", ["fd00::1", "fe80::1"]), None);
        assert_eq!(partner("fe80::1", ["::ffff:10.0.0.1", "::ffff:169.254.0.1"]), None);
        assert_eq!(partner("fd00::1", ["::ffff:10.0.0.1", "2001:db8::1"]), Some(1));
    }
}
