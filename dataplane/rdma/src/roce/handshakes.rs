use std::{net::Ipv6Addr, thread, time::Instant};

use super::*;
use crate::verbs::Source;

#[test]
#[ignore = "needs the Soft-RoCE lab"]
fn a_request_over_a_given_path_is_rejected_with_its_reason() {
    let host = Host::new();
    let ipv6 = host.listen("[fd00:1ab::1]:7007").local_address();
    assert_eq!(ipv6, "[fd00:1ab::1]:7007".parse().ok());
    let listener = host.listen("192.0.2.1:0");
    let address = listener.local_address().unwrap();
    let (id, _) = host.resolve(address);
    assert_eq!((id.peer_address(), id.port()), (Some(address), Some(("rxe0".into(), 1))));
    assert_eq!((id.is_iwarp(), id.open_device().unwrap().name()), (false, "rxe0"));

    let ends = id.path_ends();
    assert_eq!(Ipv6Addr::from(ends.destination_gid).to_canonical(), address.ip());
    let mut path = [0; 64];
    path[8..40].copy_from_slice(&[ends.destination_gid, ends.source_gid].concat());
    // The hop limit, traffic class, reversible, P_Key, service level, MTU, rate and lifetime.
    path[47..57].copy_from_slice(&[64, 0, 0x80, 0xff, 0xff, 0, 0, 0x83, 0x83, 0x90]);
    id.route_resolver().unwrap().set_path(path).unwrap();

    let (_client, request) = host.request(id);
    let EventKind::ConnectRequest(request) = request.kind else { panic!("no request came") };
    assert!(request.is_answerable());
    request.reject(b"reject").unwrap();
    let answer = host.event();
    assert!(matches!(answer, Event { kind: EventKind::Rejected, status: 28, .. }));
    assert_padded(&answer.peer, b"reject", 148);
    assert!(!request.is_answerable());
}

#[test]
#[ignore = "needs the Soft-RoCE lab"]
fn a_message_stands_in_for_a_confirmation_that_is_lost() {
    let host = Host::new();
    let (client, server) = host.accept();
    let mtus = server.id.mtus(&host.domain.device).unwrap();
    assert_eq!((mtus.requested, mtus.interface), (1024, Some(1024)));
    client.pair.send(Source::Copied { buffer: host.buffer(b"early"), len: 5 }).unwrap();
    assert!(completions(&host.queue, 2).iter().any(|done| done.result() == Ok(&b"early"[..])));
    assert!(host.channel.poll().unwrap().is_none());

    server.id.notify_established().unwrap();
    assert!(matches!(host.event(), Event { kind: EventKind::Established, token: 3, .. }));
    assert_eq!(server.id.notify_established().unwrap_err().code(), Some(libc::EISCONN));
}

#[test]
#[ignore = "needs the Soft-RoCE lab"]
fn calls_without_a_device_or_across_devices_are_refused() {
    let (host, other) = (Host::new(), Host::new());
    let id = CmId::new(&host.channel, 1).unwrap();
    let pair = QueuePair::new(&host.domain, 1, Receives::Nothing(&host.queue)).unwrap();
    let without_device =
        [id.connect(&pair, &[]), id.accept(&pair, &Peer::default(), &[]), id.disconnect()];
    assert_eq!(without_device.map(|it| it.unwrap_err().code()), [Some(libc::EINVAL); 3]);
    assert!(id.route_resolver().is_err());

    let mixed = [
        QueuePair::new(&host.domain, 1, Receives::Nothing(&other.queue)).map(drop),
        SharedReceiveQueue::new(&host.domain, &other.queue, 64, 1).map(drop),
    ];
    assert_eq!(mixed.map(|it| it.unwrap_err().code()), [Some(libc::EINVAL); 2]);
}

/// As in a container that is given only some of its host's devices.
#[test]
#[ignore = "needs the Soft-RoCE lab"]
fn an_address_on_a_device_that_cannot_be_opened_has_no_device() {
    let (host, address) = (Host::new(), "198.51.100.1:1".parse().unwrap());
    shell(
        "ip link add hidden type dummy; ip link set hidden up
         ip address add 198.51.100.1/32 dev hidden; rdma link add rxe_hidden type rxe netdev hidden",
    );
    let node =
        "/dev/infiniband/$(grep -lx rxe_hidden /sys/class/infiniband_verbs/*/ibdev | cut -d/ -f5)";
    shell(&format!("mv {node} /dev/hidden"));
    let (_, refusal) = host.resolve(address);
    assert!(matches!(refusal.kind, EventKind::AddressError));
    assert_eq!(refusal.status, -libc::ENODEV);
    shell(&format!("mv /dev/hidden {node}"));
    assert!(matches!(host.resolve(address).1.kind, EventKind::AddressResolved));

    // An id does not open its device, so the removal waits for nothing.
    shell("timeout 60 rdma link del rxe_hidden; ip link del hidden");
}

#[test]
#[ignore = "needs the Soft-RoCE lab"]
fn a_disposal_gives_back_what_its_queue_pairs_held() {
    let device = Device::open_named("rxe0").unwrap().with_disposal_thread();
    let (host, mut disposal) = (Host::on(device), Disposal::default());
    let holders = || Arc::strong_count(&host.domain);
    let (before, (client, server)) = (holders(), host.connect());
    assert!(disposal.destroy(client.pair, Some(client.id.keep())));
    drop(client.id);
    let deadline = Instant::now() + TEST_TIMEOUT;
    while !disposal.collect() {
        assert!(Instant::now() < deadline, "it was not destroyed");
        thread::yield_now();
    }
    assert!(matches!(host.event(), Event { kind: EventKind::Disconnected, token: 3, .. }));

    // This one has receives posted, which it never completes.
    disposal.destroy(server.pair, None);
    assert!(holders() > before);
    drop(disposal);
    assert_eq!(holders(), before);
}
