//! A node's datagram endpoints, and which of a peer's each one talks to.

use std::{cmp::Reverse, fmt, net::SocketAddr};

use crate::{
    PortName, QpNumber,
    sa::{Gid, PKey},
};

/// Rails and the direct stream share one 32-bit set.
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
    /// How likely the two addresses are to reach each other. Higher is better, and `None` is never.
    pub(super) fn affinity(&self, other: &Self) -> Option<u32> {
        let shared_bits = |a: &Gid, b: &Gid| {
            (u128::from_be_bytes(a.0) ^ u128::from_be_bytes(b.0)).leading_zeros()
        };
        match (self, other) {
            (Self::Udp(a), Self::Udp(b)) => (a.is_ipv4() == b.is_ipv4()).then_some(0),
            // Past a /24 or so, bits that agree belong to host numbers and say nothing.
            (Self::Roce { gid: a, .. }, Self::Roce { gid: b, .. }) => {
                Some(shared_bits(a, b).min(120))
            }
            (
                Self::InfiniBand { gid: a, pkey, .. },
                Self::InfiniBand { gid: b, pkey: theirs, .. },
            ) => (pkey.partition() == theirs.partition()).then(|| shared_bits(a, b).min(64)),
            _ => None,
        }
    }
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
