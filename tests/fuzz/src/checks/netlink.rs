//! The kernel's answers and notices. What is read from one is part of it.

use std::net::IpAddr;

use nix::libc;

use super::netlink_wire::*;

pub(super) fn check(input: &[u8]) {
    let holds = |part: &[u8]| part.is_empty() || input.windows(part.len()).any(|it| it == part);
    let holds_ip = |address: IpAddr| match address {
        IpAddr::V4(address) => holds(&address.octets()),
        IpAddr::V6(address) => holds(&address.octets()),
    };
    let holds_index = |index: u32| holds(&index.to_ne_bytes());

    if let Some(Change::Neighbour { interface, address }) = parse_change(input) {
        assert!(holds_index(interface) && holds_ip(address));
    }
    let mut payloads = Vec::new();
    let _ = unpack(input, &mut payloads);
    assert!(payloads.iter().map(|payload| 16 + payload.len()).sum::<usize>() <= input.len());
    for payload in &payloads {
        if let Some(Link { index, address, broadcast }) = parse_link(payload, 0) {
            assert!(holds_index(index) && holds(&address) && holds(&broadcast));
        }
        if let Some((index, address)) = parse_address(payload) {
            assert!(holds_index(index) && holds_ip(address));
        }
        if let Ok(Route { interface, source }) = parse_route(payload, None) {
            assert!(holds_index(interface) && holds_ip(source));
        }
        if let Some(Neighbour { hardware_address, needs_traffic: _needs }) =
            parse_neighbour(payload)
        {
            assert!(holds(&hardware_address));
        }
    }
}

/// Answers have the form of requests, and an IPv4 address has the size of an interface's index.
pub(super) fn seeds() -> Vec<Vec<u8>> {
    let message = |kind, fixed: &[u8], [first, second]: [u16; 2]| {
        let attributes = [(first, [192, 0, 2, 1].into()), (second, [0xfd_u8; 16].into())];
        request(kind, 0, fixed, &attributes).unwrap()
    };
    let mut route = [0; RTMSG_BYTES];
    route[7] = libc::RTN_UNICAST;
    let mut seeds = vec![
        message(
            libc::RTM_NEWLINK,
            &[0; IFINFOMSG_BYTES],
            [libc::IFLA_ADDRESS, libc::IFLA_BROADCAST],
        ),
        message(libc::RTM_NEWADDR, &[0; IFADDRMSG_BYTES], [libc::IFA_LOCAL, libc::IFA_ADDRESS]),
        message(libc::RTM_NEWROUTE, &route, [libc::RTA_OIF, libc::RTA_PREFSRC]),
        message(libc::RTM_NEWNEIGH, &[0; NDMSG_BYTES], [libc::NDA_DST, libc::NDA_LLADDR]),
        request(libc::NLMSG_DONE as u16, 0, &[0; 4], &[]).unwrap(),
    ];
    seeds.push(seeds.concat());
    seeds
}
