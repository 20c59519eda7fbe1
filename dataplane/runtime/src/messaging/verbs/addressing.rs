//! Chooses a port's own address, and the attributes that reach a peer's. It does no I/O.

use std::net::{IpAddr, Ipv6Addr};

use weft_protocol::ud::RailAddress;
use weft_rdma::verbs::{AddressAttributes, DatagramPort, GidEntry, GidKind, GlobalRoute};

use crate::{
    QpNumber,
    sa::{Destination, Gid, PKey, PathQuery, PathRecord},
};

/// Linux's default for IP.
const HOP_LIMIT: u8 = 64;

/// How likely peers are to reach an address, the likeliest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Reach {
    ListenAddress,
    InfiniBand,
    Ipv4,
    Ipv6,
    LinkLocal,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Network {
    Roce { service_level: u8 },
    InfiniBand { pkey: PKey, pkey_index: u16, lmc: u8, needs_global_route: bool },
}

/// The local end of a port's datagrams.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Source {
    pub(super) port: u8,
    pub(super) gid: GidEntry,
    pub(super) network: Network,
    pub(super) traffic_class: u8,
}

/// A container may see its host's GIDs too, so those among `own`, its interfaces' addresses, come
/// first. Among equals it keeps `current`, since peers have to be told of a change.
pub(super) fn choose_roce_gid(
    table: &[GidEntry],
    listen: IpAddr,
    own: &[IpAddr],
    current: Option<GidEntry>,
) -> Option<(GidEntry, Reach)> {
    let rank = |&entry: &GidEntry| {
        let ip = Ipv6Addr::from(entry.gid).to_canonical();
        let reach = match ip {
            _ if ip == listen => Reach::ListenAddress,
            IpAddr::V4(ip) if ip.is_link_local() => Reach::LinkLocal,
            IpAddr::V6(ip) if ip.is_unicast_link_local() => Reach::LinkLocal,
            IpAddr::V4(_) => Reach::Ipv4,
            IpAddr::V6(_) => Reach::Ipv6,
        };
        let is_foreign = ip != listen && !own.contains(&ip);
        ((is_foreign, reach, Some(entry) != current, entry.index), (entry, reach))
    };
    let usable = table.iter().filter(|entry| entry.kind == GidKind::RoceV2 && entry.gid != [0; 16]);
    usable.map(rank).min_by_key(|&(rank, _)| rank).map(|(_, choice)| choice)
}

impl Source {
    pub(super) fn datagram_port(&self, qkey: u32) -> DatagramPort {
        let pkey_index = match self.network {
            Network::Roce { .. } => 0,
            Network::InfiniBand { pkey_index, .. } => pkey_index,
        };
        DatagramPort { number: self.port, pkey_index, qkey }
    }

    pub(super) fn address(&self, qp: QpNumber, qkey: u32) -> RailAddress {
        let gid = Gid(self.gid.gid);
        match self.network {
            Network::Roce { .. } => RailAddress::Roce { gid, qp, qkey },
            Network::InfiniBand { pkey, .. } => RailAddress::InfiniBand { gid, qp, qkey, pkey },
        }
    }

    /// `None` on RoCE, which has no SA. As rdma_cm does, it asks for the traffic class as a QoS class.
    pub(super) fn query(&self, to: Gid) -> Option<PathQuery> {
        let Network::InfiniBand { pkey, .. } = self.network else { return None };
        let mut query = PathQuery::new(Destination::Gid(to));
        (query.pkey, query.qos_class) = (Some(pkey), self.traffic_class.into());
        Some(query)
    }

    pub(super) fn over_ethernet(&self, to: Gid) -> AddressAttributes {
        let route = GlobalRoute {
            source: self.gid,
            destination: to.0,
            flow_label: 0,
            hop_limit: HOP_LIMIT,
            traffic_class: self.traffic_class,
        };
        let service_level = match self.network {
            Network::Roce { service_level } => service_level,
            Network::InfiniBand { .. } => 0,
        };
        AddressAttributes {
            port: self.port,
            service_level,
            global: Some(route),
            ..Default::default()
        }
    }

    /// The SA gives a hop limit only to a path that needs a global route.
    pub(super) fn over_path(&self, path: &PathRecord) -> AddressAttributes {
        let (lmc, is_required) = match self.network {
            Network::Roce { .. } => (0, true),
            Network::InfiniBand { lmc, needs_global_route, .. } => (lmc, needs_global_route),
        };
        let route = GlobalRoute {
            source: self.gid,
            destination: path.destination_gid.0,
            flow_label: path.flow_label,
            hop_limit: path.hop_limit,
            traffic_class: path.traffic_class,
        };
        AddressAttributes {
            port: self.port,
            lid: path.destination_lid.0,
            path_bits: (path.source_lid.0 % (1 << lmc.min(7))) as u8,
            service_level: path.service_level,
            rate_code: path.rate_code,
            global: (is_required || path.hop_limit > 0).then_some(route),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sa::Lid;

    fn ip(text: &str) -> IpAddr {
        text.parse().unwrap()
    }

    fn entry(index: u8, kind: GidKind, address: &str) -> GidEntry {
        let gid = match ip(address) {
            IpAddr::V4(ip) => ip.to_ipv6_mapped(),
            IpAddr::V6(ip) => ip,
        };
        GidEntry { gid: gid.octets(), kind, index }
    }

    #[test]
    fn a_gid_is_chosen_by_address_and_type_from_a_table_with_holes() {
        let addresses = ["fe80::1", "fd00::1", "192.0.2.1", "192.0.2.9"];
        let pair = |(address, index)| {
            [entry(index, GidKind::RoceV1, address), entry(index + 1, GidKind::RoceV2, address)]
        };
        let table: Vec<_> = addresses.into_iter().zip([0, 6, 10, 40]).flat_map(pair).collect();
        let own = addresses.map(ip);
        let choose = |table: &[GidEntry], listen, own: &[IpAddr], current| {
            choose_roce_gid(table, ip(listen), own, current).map(|(gid, reach)| (gid.index, reach))
        };
        assert_eq!(choose(&table, "192.0.2.9", &own, None), Some((41, Reach::ListenAddress)));
        assert_eq!(choose(&table, "fd00::1", &own, None), Some((7, Reach::ListenAddress)));
        assert_eq!(choose(&table, "::", &own, None), Some((11, Reach::Ipv4)));
        assert_eq!(choose(&table[..5], "10.0.0.1", &own, None), Some((7, Reach::Ipv6)));
        assert_eq!(choose(&table[..3], "0.0.0.0", &own, None), Some((1, Reach::LinkLocal)));
        assert_eq!(choose(&table[..1], "fe80::1", &own, None), None);

        assert_eq!(choose(&table, "::", &own[3..], None), Some((41, Reach::Ipv4)));
        assert_eq!(choose(&table, "::", &own, Some(table[7])), Some((41, Reach::Ipv4)));
        assert_eq!(choose(&table, "::", &own, Some(table[3])), Some((11, Reach::Ipv4)));
    }

    #[test]
    fn roce_needs_no_path_and_carries_the_traffic_class_and_the_service_level() {
        let (gid, to) = (entry(3, GidKind::RoceV2, "fd00::1"), "fd00::2".parse().unwrap());
        let network = Network::Roce { service_level: 3 };
        let source = Source { port: 2, gid, network, traffic_class: 104 };
        let attributes = source.over_ethernet(to);
        let route = attributes.global.unwrap();
        assert_eq!((source.query(to), attributes.port, attributes.service_level), (None, 2, 3));
        assert_eq!((route.source, route.destination, route.traffic_class), (gid, to.0, 104));
    }

    #[test]
    fn infiniband_takes_everything_from_the_path() {
        let (gid, pkey) = (entry(0, GidKind::InfiniBand, "fe80::1"), PKey(0x8123));
        let source = |needs_global_route| Source {
            port: 2,
            gid,
            network: Network::InfiniBand { pkey, pkey_index: 1, lmc: 2, needs_global_route },
            traffic_class: 104,
        };
        let to = "fe80::2".parse().unwrap();
        let query = source(false).query(to).unwrap();
        assert_eq!(
            (query.destination, query.pkey, query.qos_class),
            (Destination::Gid(to), Some(pkey), 104)
        );

        assert_eq!(source(false).datagram_port(7).pkey_index, 1);

        let mut path = PathRecord::default();
        path.source_lid = Lid(0x127);
        (path.destination_gid, path.destination_lid) = (to, Lid(12));
        (path.service_level, path.rate_code) = (5, 16);
        let local = AddressAttributes {
            port: 2,
            lid: 12,
            path_bits: 3,
            service_level: 5,
            rate_code: 16,
            global: None,
        };
        assert_eq!(source(false).over_path(&path), local);
        assert_eq!(source(true).over_path(&path).global.unwrap().destination, to.0);

        (path.hop_limit, path.flow_label, path.traffic_class) = (8, 77, 3);
        let route = GlobalRoute {
            source: gid,
            destination: to.0,
            flow_label: 77,
            hop_limit: 8,
            traffic_class: 3,
        };
        assert_eq!(
            source(false).over_path(&path),
            AddressAttributes { global: Some(route), ..local }
        );
    }
}
