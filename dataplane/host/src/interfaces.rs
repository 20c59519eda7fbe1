//! The node's network interfaces.

use std::net::IpAddr;

use ipnet::IpNet;
use nix::{ifaddrs::getifaddrs, sys::socket::SockaddrStorage};

/// Every IP address with its prefix, and its interface's name.
pub fn addresses() -> impl Iterator<Item = (String, IpNet)> {
    let ip = |address: SockaddrStorage| {
        let v4 = address.as_sockaddr_in().map(|address| IpAddr::V4(address.ip()));
        v4.or_else(|| Some(IpAddr::V6(address.as_sockaddr_in6()?.ip())))
    };
    getifaddrs().into_iter().flatten().filter_map(move |own| {
        let network = IpNet::with_netmask(ip(own.address?)?, ip(own.netmask?)?).ok()?;
        Some((own.interface_name, network))
    })
}
