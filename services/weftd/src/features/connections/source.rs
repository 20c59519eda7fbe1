//! The local address that makes a connection leave through a given RDMA port.

use std::{net::IpAddr, sync::LazyLock};

use ipnet::IpNet;
use weft::PortName;
use weft_base::{
    error::{ApiError, Result, failure},
    lookups::Lookups,
};
use weft_host::{interfaces, sysfs::Sysfs};

use crate::dataplane::{errors::WorkerReason, fields};

/// The most threads that a hung device can block.
///
/// Limit (Threads and lookups): Concurrent lookups of a port's address.
/// Past it: Further lookups wait.
const MAX_LOOKUPS: usize = 4;

static SYSFS: LazyLock<Lookups> = LazyLock::new(|| Lookups::new(MAX_LOOKUPS));

/// An address of `port` from which to reach `peer`: one in the peer's subnet, if there is one.
pub(super) async fn on_port(sysfs: Sysfs, port: &str, peer: IpAddr) -> Result<IpAddr> {
    let port: PortName = fields::parse("port", port)?;
    let unusable = |why: String| failure(WorkerReason::NoDevice, why, &[]);
    let find = move || {
        let interfaces = sysfs
            .interfaces(&port)
            .ok_or_else(|| unusable(format!("this node has no RDMA port {port}")))?;
        let own = interfaces::addresses().filter(|(interface, _)| interfaces.contains(interface));
        choose(own.map(|(_, network)| network), peer)
            .ok_or_else(|| unusable(format!("{port} has no IP address from which to reach {peer}")))
    };
    let silent = || unusable("the node's RDMA devices do not answer".into());
    SYSFS.run(find).await.ok_or_else(silent)?.map_err(ApiError::or_out_of_descriptors)
}

fn choose(networks: impl Iterator<Item = IpNet>, peer: IpAddr) -> Option<IpAddr> {
    let kind = |ip| match ip {
        IpAddr::V4(_) => None,
        IpAddr::V6(ip) => Some(ip.is_unicast_link_local()),
    };
    let alike = networks.filter(|network| kind(network.addr()) == kind(peer));
    alike.min_by_key(|network| !network.contains(&peer)).map(|network| network.addr())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_source_is_of_the_peers_kind_and_at_best_in_its_subnet() {
        let own = ["fe80::1/64", "10.0.0.1/24", "10.0.1.1/24", "fd00::1/64"];
        for (peer, source) in [
            ("10.0.1.9", "10.0.1.1"),
            ("10.9.9.9", "10.0.0.1"),
            ("fd01::9", "fd00::1"),
            ("fe80::9", "fe80::1"),
        ] {
            let own = own.iter().map(|network| network.parse().unwrap());
            assert_eq!(choose(own, peer.parse().unwrap()), source.parse().ok());
        }
    }
}
