//! Real UD queue pairs, on the Soft-RoCE lab's first host.

use std::{net::Ipv4Addr, process::Command};

use weft_rdma::verbs::{AddressHandle, BufferPool, Datagram, DatagramQueuePair, ProtectionDomain};

use super::{
    addressing::Network, neighbours::Lookup, partitions::Partitions, resolver::Resolver, *,
};
use crate::{
    Worker,
    messaging::{
        Keyring, RailStatus, Route,
        tests::{data, on, tagged, try_start},
    },
    sa::Gid,
};

fn config(name: &str, ports: &[&str]) -> Config {
    assert!(std::path::Path::new("/lab/ready2").exists(), "this runs only in the Soft-RoCE lab");
    let mut config = Config::new(name, "192.0.2.1:0".parse().unwrap());
    config.ports = Some(ports.iter().map(|port| port.parse().unwrap()).collect());
    config.allow_unauthenticated = true;
    config
}

fn shell(script: &str) {
    assert!(Command::new("sh").args(["-ec", script]).status().unwrap().success(), "{script}");
}

fn gid(host: u8) -> Gid {
    Gid(Ipv4Addr::new(192, 0, 2, host).to_ipv6_mapped().octets())
}

fn info() -> PortInfo {
    let mut scanner = PortScanner::new(&config("alpha", &["rxe0:1"]));
    scanner.notice_changes();
    scanner.scan().unwrap().pop_first().unwrap().1.unwrap()
}

async fn eventually<T>(what: &str, mut check: impl AsyncFnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(60);
    loop {
        if let Some(value) = check().await {
            return value;
        }
        assert!(Instant::now() < deadline, "waited in vain for {what}");
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

/// Waits until a port's address, or its problem, has this text.
async fn shows(worker: &Worker, port: &str, text: &str) -> RailStatus {
    let route = Route::Verbs(Arc::new(port.parse().unwrap()));
    let matches = |rail: &RailStatus| {
        rail.route == route && rail.problem.as_ref().unwrap_or(&rail.address).contains(text)
    };
    eventually(text, async || on(worker, async |it| it.rails()).await.into_iter().find(matches))
        .await
}

#[tokio::test]
#[ignore = "needs the Soft-RoCE lab"]
async fn messages_cross_a_queue_pair_while_another_port_is_missing() {
    const LENGTHS: [usize; 5] = [0, 1, 1024, 1 << 20, 5000];
    let (alpha, _) = try_start(config("alpha", &["absent0:1", "rxe0:1"])).await.unwrap();
    let (beta, address) = try_start(config("beta", &["rxe0:1"])).await.unwrap();
    shows(&alpha, "absent0:1", "no such port").await;
    let rail = shows(&alpha, "rxe0:1", "192.0.2.1").await;
    let traffic = on(&alpha, async |it| {
        it.add_peer("beta", address, None).unwrap();
        for sending in LENGTHS.map(|length| it.send("beta", tagged(0), [data(length)]).unwrap()) {
            sending.await.unwrap();
        }
        it.status().traffic
    });
    let (route, traffic) = traffic.await.remove(0);
    assert_eq!((route, rail.mtu), (rail.route, 1024));
    assert!(traffic.packets_sent > 512 && traffic.packets_received > 0, "{traffic:?}");
    on(&beta, async |it| {
        for length in LENGTHS {
            assert!(it.receive(0, None).await.unwrap().data == data(length));
        }
    })
    .await;
}

#[tokio::test]
#[ignore = "needs the Soft-RoCE lab"]
async fn a_port_is_followed_as_it_comes_changes_and_goes() {
    let (node, _) = try_start(config("alpha", &["rxe0:1", "rxe_new:1"])).await.unwrap();
    let steady = shows(&node, "rxe0:1", "192.0.2.1").await;
    shell("ip link add new type dummy; ip link set new up");
    for (change, text) in [
        ("rdma link add rxe_new type rxe netdev new", "fe80::"),
        ("ip address add fd00:2ab::1/64 dev new nodad", "fd00:2ab::1"),
        ("ip address add 198.51.100.1/32 dev new", "198.51.100.1"),
        // This leaves holes before the one that remains.
        (
            "ip address add 198.51.100.2/32 dev new; ip address del fd00:2ab::1/64 dev new
             ip address del 198.51.100.1/32 dev new",
            "198.51.100.2",
        ),
        ("ip link set new down", "the port is down"),
        ("ip link set new up", "198.51.100.2"),
        // More GIDs than the first reading of the table has room for.
        (
            "for n in $(seq 70); do echo address add fd00:2ab::$n/128 dev new nodad; done | ip -b -
             ip address add 198.51.100.3/32 dev new; ip address del 198.51.100.2/32 dev new",
            "198.51.100.3",
        ),
        // It returns only once every process has let go.
        ("timeout 60 rdma link del rxe_new; ip link del new", "no such port"),
    ] {
        shell(change);
        shows(&node, "rxe_new:1", text).await;
    }
    assert_eq!(shows(&node, "rxe0:1", "").await, steady);
}

#[tokio::test]
#[ignore = "needs the Soft-RoCE lab"]
async fn a_queue_pair_in_error_is_replaced() {
    let (config, poll) = (config("alpha", &["rxe0:1"]), mio::Poll::new().unwrap());
    let mut rails = VerbsRails::new(Context::new(&poll, None).unwrap(), &config);
    let settings = config.for_engine(1, config.listen.resolve().unwrap());
    let mut engine = Engine::new(Instant::now(), settings, Keyring::default(), [0; 32]);
    let before = rails.rails().remove(0);

    // The device faults on a buffer from another protection domain.
    let (_, info, rail) = rails.open_rails().next().unwrap();
    let foreign = BufferPool::new(&ProtectionDomain::new(&info.device).unwrap(), 64, 1).unwrap();
    let handle = AddressHandle::new(rail.queue_pair.domain(), &info.source.over_ethernet(gid(1)));
    let (buffer, destination) = (foreign.take().unwrap(), Rc::new(handle.unwrap()));
    let held = Rc::downgrade(&destination);
    rail.queue_pair
        .send([Datagram { buffer, len: 64, destination, qp_number: 99, qkey: 1 }])
        .unwrap();
    assert_eq!(held.strong_count(), 1, "a posted send keeps its address handle");

    let mut turn = |is_done: fn(&VerbsRails) -> bool| {
        rails.poll(Instant::now(), &mut engine);
        (rails.take_change() && is_done(&rails)).then(|| (rails.rails(), rails.problems()))
    };
    let (_, problems) = eventually("the fault", async || turn(|it| it.rails().is_empty())).await;
    assert!(problems[0].1.contains("queue pair failed"), "{problems:?}");
    assert_eq!((held.strong_count(), foreign.in_use()), (0, 0));
    let (after, _) = eventually("another", async || turn(|it| it.problems().is_empty())).await;
    assert!(after[0].id == before.id && after[0].address != before.address, "{after:?}");
}

#[tokio::test]
#[ignore = "needs the Soft-RoCE lab"]
async fn neighbours_that_are_gone_do_not_hold_up_a_new_one() {
    let PortInfo { device, mut source, .. } = info();
    let (domain, waker) =
        (ProtectionDomain::new(&device).unwrap(), Arc::new(FdWaker::new().unwrap()));
    let mut resolver = Resolver::new(domain.clone(), source, None, waker.clone());
    // Nobody has these addresses on the lab's cable.
    (100..132).for_each(|host| resolver.start(Lookup { gid: gid(host), is_suspect: true }));
    resolver.start(Lookup { gid: gid(1), is_suspect: false });
    let mut failures = 0;
    while eventually("a lookup", async || resolver.poll()).await.1.is_none() {
        failures += 1;
    }
    assert!(failures < 16 && waker.clear(), "it came after {failures} others");

    // Another address has this index.
    source.gid.index = 0;
    let stale = AddressHandle::new(&domain, &source.over_ethernet(gid(1))).err().unwrap();
    assert_eq!(stale.code(), Some(nix::libc::EADDRNOTAVAIL));
}

#[tokio::test]
#[ignore = "needs the Soft-RoCE lab"]
async fn on_infiniband_a_neighbour_is_reached_by_its_cached_path_which_silence_puts_in_doubt() {
    let PortInfo { device, mut source, .. } = info();
    let (_sa, port, path) = crate::sa::roce::port_without_sa();
    let (pkey, pkey_index, lmc) = (path.pkey, 0, 0);
    source.network = Network::InfiniBand { pkey, pkey_index, lmc, needs_global_route: true };
    let (domain, waker) =
        (ProtectionDomain::new(&device).unwrap(), Arc::new(FdWaker::new().unwrap()));
    let mut resolver = Resolver::new(domain, source, Some(port.clone()), waker);
    let mut reaches = async || {
        resolver.start(Lookup { gid: gid(1), is_suspect: false });
        eventually("a lookup", async || resolver.poll()).await.1.is_some()
    };
    assert!(!reaches().await);
    port.preload([path]);
    assert!(reaches().await);
    assert_eq!(port.status().cache.due, 0);
    let later = |seconds| std::time::Instant::now() + std::time::Duration::from_secs(seconds);
    assert_eq!(resolver.review(later(1), gid(1)), weft_protocol::sa::Validity::Fresh);
    resolver.doubt(gid(1));
    assert_eq!(port.status().cache.due, 1);
    assert_eq!(resolver.review(later(2), gid(1)), weft_protocol::sa::Validity::Revoked);
}

/// Soft-RoCE takes any P_Key index and sends the default key, so the wire's key is not tested.
#[tokio::test]
#[ignore = "needs the Soft-RoCE lab"]
async fn in_another_partition_a_datagram_takes_only_that_partitions_path() {
    let PortInfo { device, mut source, .. } = info();
    let (_sa, port, mut path) = crate::sa::roce::port_without_sa();
    let table = [0x7fff, 0x8010];
    crate::sa::roce::set_pkeys(&port, &table);
    let chosen = Partitions::new(None).choose(port.name(), table.into_iter().map(Ok));
    let (pkey_index, pkey) = chosen.unwrap();
    source.network = Network::InfiniBand { pkey, pkey_index, lmc: 0, needs_global_route: true };
    let domain = ProtectionDomain::new(&device).unwrap();
    let waker = Arc::new(FdWaker::new().unwrap());
    let mut resolver = Resolver::new(domain.clone(), source, Some(port.clone()), waker);
    let mut handle_with = async |path| {
        port.preload([path]);
        resolver.start(Lookup { gid: gid(1), is_suspect: false });
        eventually("a lookup", async || resolver.poll()).await.1
    };
    assert!(handle_with(path).await.is_none(), "it took the default partition's path");
    path.pkey = pkey;
    let destination = Rc::new(handle_with(path).await.unwrap());

    let own = source.datagram_port(7);
    assert_eq!((own.pkey_index, pkey.0), (1, 0x8010));
    let pair = DatagramQueuePair::new(&domain, own, (4, 4)).unwrap();
    let mut buffer = BufferPool::new(&domain, 64, 1).unwrap().take().unwrap();
    buffer[..5].copy_from_slice(b"hello");
    pair.send([Datagram { buffer, len: 5, destination, qp_number: pair.number(), qkey: 7 }])
        .unwrap();
    let mut completed = Vec::new();
    eventually("the datagram", async || {
        pair.completions().poll(&mut completed);
        completed.iter().any(|it| it.datagram() == Some(b"hello")).then_some(())
    })
    .await;
}
