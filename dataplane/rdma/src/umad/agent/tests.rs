use super::*;
use crate::umad::{PortState, ports};

const SA: Address = Address {
    lid: 0x0102,
    service_level: 3,
    queue_pair: 1,
    qkey: 0x8001_0000,
    pkey_index: 5,
    global: None,
};
const GET: u8 = 0x01;
const TEST_TIMEOUT: Duration = Duration::from_secs(30);

fn path_request(transaction: u8) -> [u8; MAD_SIZE] {
    let mut mad = [0; MAD_SIZE];
    mad[..4].copy_from_slice(&[1, 0x03, 2, GET]);
    mad[8..18].copy_from_slice(&[0xaa, 0xbb, 0xcc, 0xdd, 1, 2, 3, transaction, 0x00, 0x35]);
    mad[56..].fill(transaction);
    mad
}

fn next_mad(agent: &Agent) -> Vec<u8> {
    match agent.receive(TEST_TIMEOUT).unwrap() {
        Some(Received::Mad(mad)) => mad,
        other => panic!("expected a MAD, got {other:?}"),
    }
}

#[test]
fn an_address_is_big_endian_except_for_its_pkey_index() {
    let raw = SA.raw();
    assert_eq!(raw.qpn.to_ne_bytes(), [0, 0, 0, 1]);
    assert_eq!(raw.qkey.to_ne_bytes(), [0x80, 0x01, 0, 0]);
    assert_eq!(raw.lid.to_ne_bytes(), [1, 2]);
    assert_eq!((raw.sl, raw.pkey_index, raw.grh_present), (3, 5, 0));
}

#[test]
fn a_timeout_rounds_up_and_saturates() {
    let timeouts = [Duration::ZERO, Duration::from_micros(1001), Duration::MAX];
    assert_eq!(timeouts.map(milliseconds), [1, 2, c_int::MAX]);
}

#[test]
#[ignore = "needs a host of the simulated fabric"]
fn fabric_opensm_gives_the_path_from_a_port_to_itself() {
    let port = ports(|_| true).remove(0);
    assert_eq!((port.infiniband, port.state), (true, PortState::Active));
    let agent = Agent::open(&port.device, port.number, 0x03, 2).unwrap();
    let mut request = path_request(0);
    // The component mask, and the DGID and SGID that it names.
    request[55] = 0b1100;
    request[64..96].copy_from_slice(&[port.gid, port.gid].concat());
    let sa = Address { lid: port.sm_lid, service_level: port.sm_sl, pkey_index: 0, ..SA };
    agent.send(&sa, &request, TEST_TIMEOUT).unwrap();
    let reply = next_mad(&agent);
    assert_eq!((&reply[3..6], &reply[96..98]), (&[0x81, 0, 0][..], &port.lid.to_be_bytes()[..]));
}

/// Soft-RoCE has no SA, but its port has the kernel's real MAD layer.
mod roce {
    use std::{net::Ipv6Addr, time::Instant};

    use super::*;

    /// The guest's own IPv6 GID. RoCE has no LIDs, so a routing header takes their place.
    fn this_host() -> sys::MadAddr {
        let destination = "fd00:1ab::1".parse::<Ipv6Addr>().unwrap().octets();
        let global = Some(GlobalAddress { destination, source_index: 2, hop_limit: 64 });
        Address { lid: 0, service_level: 0, pkey_index: 0, global, ..SA }.raw()
    }

    #[test]
    #[ignore = "needs the Soft-RoCE lab"]
    fn the_port_is_found_and_is_not_infiniband() {
        let port = ports(|name| name == "rxe0").remove(0);
        assert_eq!((port.number, port.infiniband, port.state), (1, false, PortState::Active));
        assert_eq!((&port.gid[..2], &port.pkeys[..]), (&[0xfe, 0x80][..], &[0xffff][..]));
        assert!(matches!(Agent::open("rxe0", 2, 0x03, 2), Err(OpenError::NoUmadDevice)));
    }

    #[test]
    #[ignore = "needs the Soft-RoCE lab"]
    fn the_kernel_refuses_a_path_request_where_no_sa_runs() {
        let client = Agent::open("rxe0", 1, 0x03, 2).unwrap();
        let unrouted = client.send(&SA, &path_request(9), TEST_TIMEOUT).unwrap_err();
        assert_eq!(unrouted.raw_os_error(), Some(libc::EINVAL));
        client.send_raw(this_host(), &path_request(9), milliseconds(TEST_TIMEOUT)).unwrap();
        let reply = next_mad(&client);
        assert_eq!((&reply[3..6], &reply[15..18]), (&[0x81, 0, 0x0c][..], &[9, 0, 0x35][..]));
    }

    #[test]
    #[ignore = "needs the Soft-RoCE lab"]
    fn the_kernel_carries_a_reply_and_returns_an_unanswered_request() {
        let server = Agent::serving("rxe0", 1, 0x03, 2, 1 << GET).unwrap();
        let client = Agent::open("rxe0", 1, 0x03, 2).unwrap();
        assert_eq!(client.receive(Duration::from_millis(1)).unwrap(), None);

        let request = path_request(7);
        client.send_raw(this_host(), &request, milliseconds(TEST_TIMEOUT)).unwrap();
        let mut reply: [u8; MAD_SIZE] = next_mad(&server).try_into().unwrap();
        assert_ne!(reply[8..12], request[8..12], "the kernel owns the id's upper half");
        assert_eq!(reply[12..], request[12..]);

        let repeated = client.send_raw(this_host(), &request, 1000).unwrap_err();
        assert_eq!(repeated.raw_os_error(), Some(libc::EINVAL), "so a retry needs a new id");

        reply[3] |= 0x80;
        server.send_raw(this_host(), &reply, 0).unwrap();
        assert_eq!(next_mad(&client), reply);

        let (request, sent) = (path_request(8), Instant::now());
        client.send_raw(this_host(), &request, 200).unwrap();
        let Some(Received::Unanswered(header)) = client.receive(TEST_TIMEOUT).unwrap() else {
            panic!("the request did not come back");
        };
        assert!(sent.elapsed() >= Duration::from_millis(150));
        assert_eq!(header[12..], request[12..24]);
        assert_eq!(next_mad(&server)[12..], request[12..]);
        assert_eq!(server.receive(Duration::from_millis(1)).unwrap(), None, "it was sent once");
    }
}
