//! Devices, addresses and ports that go missing.

use std::{net::TcpListener, time::Duration};

use futures_util::future::join_all;
use tonic::Code;
use weft_proto::v1::*;

use super::{Host, Impairment, SecondRail, assert_echoes, here, listener, target, there};
use crate::{
    conformance::{Pair, noise},
    harness::{
        Api, Daemon, bad_field, error_metadata, error_reason, eventually, millis,
        peer::{self, HERE},
    },
    listeners,
    messaging::assert_fails,
};

/// An echoing listener on a port of this host, or with 0, on any.
fn local(name: &str, port: u16) -> Listener {
    listener(name, &format!("{HERE}:{port}"))
}

/// Waits until a listener's verbs and sockets bindings are in these states.
async fn bindings(api: &Api, name: &str, states: [BindingState; 2]) -> Listener {
    let matches = |listener: &Listener| listener.bindings.iter().map(Binding::state).eq(states);
    eventually("a listener's bindings", async || api.listener(name).await.ok().filter(matches))
        .await
}

#[tokio::test]
#[ignore = "needs the Soft-RoCE lab"]
async fn a_client_falls_back_to_sockets_and_says_why() {
    let pair = Pair::start(Transport::Verbs).await;
    let sockets_only = Listener { transports: vec![Transport::Sockets.into()], ..local("tcp", 0) };
    let address = pair.server.listen(sockets_only).await.unwrap().address;
    let connection = assert_echoes(&pair.client, listeners::target(&address)).await;
    assert_eq!(
        (connection.transport(), connection.fallbacks[0].cause()),
        (Transport::Sockets, EndCause::NobodyListening)
    );

    // Nobody has this address on the lab's cable.
    let failed = pair.client.connect(listeners::target("192.0.2.99:7")).await.unwrap_err();
    assert_fails(&failed, Code::Unavailable, "UNREACHABLE");
    let attempt =
        pair.client.connection(&error_metadata(&failed, "connection_id").unwrap()).await.unwrap();
    assert_eq!(attempt.fallbacks[0].cause(), EndCause::Unreachable);
    pair.client.assert_explains(&attempt.id, "Unreachable", "TCP connect").await;
    let over_verbs = pair.client.explain(&attempt.id).await.unwrap().remarks.remove(0);
    assert!(over_verbs.detail.contains("could not be reached over verbs"), "{over_verbs:?}");
}

#[tokio::test]
#[ignore = "needs the Soft-RoCE lab"]
async fn port_0_finds_the_one_port_that_both_transports_have_free() {
    let daemon = Daemon::start().await;
    let api = daemon.api();
    let range = here("cat /proc/sys/net/ipv4/ip_local_port_range").await;
    let taken: Vec<_> =
        (20_000..20_015).map(|port| TcpListener::bind((HERE, port)).unwrap()).collect();
    here("echo 20000 20015 >/proc/sys/net/ipv4/ip_local_port_range").await;
    let mut results = Vec::new();
    for _ in 0..20 {
        results.push(api.listen(local("any", 0)).await.map(|bound| bound.address).ok());
        let _ = api.delete("any").await;
    }
    here(&format!("echo {} >/proc/sys/net/ipv4/ip_local_port_range", range.trim())).await;
    assert_eq!(results, vec![Some(format!("{HERE}:20015")); 20]);

    // A clash on a chosen port, on either transport, leaves nothing bound on the other.
    let clash = api.listen(local("fixed", 20_000)).await.unwrap_err();
    assert_eq!(error_reason(&clash), "ADDRESS_IN_USE");
    drop(taken);
    let verbs_only = vec![Transport::Verbs.into()];
    api.listen(Listener { transports: verbs_only, ..local("fixed", 20_000) }).await.unwrap();
    let reversed = vec![Transport::Sockets.into(), Transport::Verbs.into()];
    let other = Listener { transports: reversed, ..local("other", 20_000) };
    let clash = api.listen(other).await.unwrap_err();
    assert_eq!(error_reason(&clash), "ADDRESS_IN_USE", "{clash:?}");
    assert!(clash.message().contains("verbs"), "{clash:?}");
    TcpListener::bind((HERE, 20_000)).unwrap();
}

#[tokio::test]
#[ignore = "needs the Soft-RoCE lab"]
async fn a_link_local_scope_survives_the_api_and_a_restart() {
    let mut pair = Pair::start(Transport::Verbs).await;
    let shown = eventually("a link-local address", async || {
        Some(here("ip -6 -brief address show eth0 scope link -tentative").await)
            .filter(|shown| !shown.is_empty())
    });
    let ip = shown.await.split_whitespace().nth(2).unwrap().split('/').next().unwrap().to_owned();
    let unscoped = pair.server.listen(listener("local", &format!("[{ip}]:0"))).await.unwrap_err();
    assert_eq!(bad_field(&unscoped), "listener.address");
    assert!(unscoped.message().contains("scope"), "{unscoped:?}");
    let address =
        pair.server.listen(listener("local", &format!("[{ip}%eth0]:0"))).await.unwrap().address;
    assert!(address.starts_with(&format!("[{ip}%eth0]:")));

    pair.daemon.kill().await;
    pair.daemon.restart().await;
    let server = pair.daemon.api();
    assert_eq!(bindings(&server, "local", [BindingState::Bound; 2]).await.address, address);
    let any = server.listen(listener("any", "[::]:0")).await.unwrap().address;
    let any = any.replace("::", &format!("{ip}%eth0"));
    let (verbs, sockets) = (Transport::Verbs, Transport::Sockets);
    for (address, transport) in
        [(&address, verbs), (&address, sockets), (&any, verbs), (&any, sockets)]
    {
        let near = assert_echoes(&pair.client, target(address, transport)).await;
        let far = server.established(&near.peer_connection_id).await;
        assert!(
            near.local_address.contains("%eth0]") && far.peer_address == near.local_address,
            "{near:#?} {far:#?}"
        );
    }
}

#[tokio::test]
#[ignore = "needs the Soft-RoCE lab"]
async fn a_listener_outlives_its_device_and_its_address() {
    use BindingState::*;
    here("modprobe dummy; ip link add spare type dummy").await;
    here("ip address add 198.51.100.1/24 dev spare; ip link set spare up").await;
    let pair = Pair::start(Transport::Verbs).await;
    let api = &pair.server;
    let other = api.listen(listener("other", "198.51.100.1:0")).await.unwrap();
    assert_eq!((other.state(), other.bindings[0].state()), (ListenerState::Listening, Skipped));
    here("rdma link add rxe1 type rxe netdev spare").await;
    assert_eq!(bindings(api, "other", [Bound, Bound]).await.bindings[0].device, "rxe1");
    let bystander = assert_echoes(api, target(&other.address, Transport::Verbs)).await.id;

    let address = api.listen(local("main", 0)).await.unwrap().address;
    let victim =
        assert_echoes(&pair.client, target(&address, Transport::Verbs)).await.peer_connection_id;
    // The removal waits for every process to let go of the device.
    here("rdma link del rxe0").await;
    assert_eq!(api.end(&victim).await.cause(), EndCause::DeviceRemoved);
    let verdict = api.assert_explains(&victim, "The RDMA device was removed", "open").await;
    assert!(verdict.detail.contains("rxe0:1"), "{verdict:?}");
    assert_eq!(bindings(api, "main", [Lost, Bound]).await.state(), ListenerState::Degraded);
    assert_eq!(pair.daemon.event(|event| event.kind == "listener.degraded").await.subject, "main");
    assert_echoes(&pair.client, target(&address, Transport::Sockets)).await;
    api.send(&bystander, 2, "unharmed").await.unwrap();
    assert_eq!(api.receive(&bystander).await.unwrap().1, "unharmed");

    here("rdma link add rxe0 type rxe netdev eth0").await;
    assert_eq!(bindings(api, "main", [Bound, Bound]).await.address, address);
    assert_echoes(&pair.client, target(&address, Transport::Verbs)).await;

    here("ip address del 198.51.100.1/24 dev spare").await;
    let lost = bindings(api, "other", [Lost, Lost]).await;
    assert!(lost.bindings[1].detail.contains("does not have the address"));
    here("ip address add 198.51.100.1/24 dev spare").await;
    bindings(api, "other", [Bound, Bound]).await;
    assert_echoes(api, target(&other.address, Transport::Verbs)).await;

    let interface = Some(ListenerInterface { name: "spare".into(), ..Default::default() });
    let first = api.listen(Listener { interface, ..listener("follower", "") }).await.unwrap();
    assert_echoes(api, target(&first.address, Transport::Verbs)).await;
    here("ip address flush dev spare; ip address add 198.51.100.2/24 dev spare").await;
    let moved = first.address.replace(".1:", ".2:");
    let has_moved = async || api.listener("follower").await.ok().filter(|it| it.address == moved);
    eventually("the listener to follow its interface", has_moved).await;
    assert_eq!(bindings(api, "follower", [Bound, Bound]).await.bindings[0].device, "rxe1");
    assert_echoes(api, target(&moved, Transport::Verbs)).await;
    here("rdma link del rxe1").await;
}

#[tokio::test]
#[ignore = "needs the Soft-RoCE lab"]
async fn the_last_device_can_be_removed_and_added_again() {
    use BindingState::*;
    here("true").await;
    let daemon = Daemon::start().await;
    let api = daemon.api();
    let address = api.listen(local("only", 0)).await.unwrap().address;
    assert_echoes(&api, target(&address, Transport::Verbs)).await;
    here("timeout 60 rdma link del rxe0").await;
    assert_eq!(bindings(&api, "only", [Lost, Bound]).await.state(), ListenerState::Degraded);
    here("rdma link add rxe0 type rxe netdev eth0").await;
    let address = bindings(&api, "only", [Bound, Bound]).await.address;
    assert_echoes(&api, target(&address, Transport::Verbs)).await;
}

#[tokio::test]
#[ignore = "needs the Soft-RoCE lab"]
async fn data_survives_loss_and_reordering() {
    let pair = Pair::start(Transport::Verbs).await;
    let address = pair.server.listen(local("echo", 0)).await.unwrap().address;
    let id = pair.client.connect(target(&address, Transport::Verbs)).await.unwrap().id;
    let payload = noise(1, 100 << 10);
    let netem = "loss 2% delay 1ms reorder 2%";
    let loss = Impairment::add(Host::There, "eth0", Impairment::ROCE, netem).await;
    eventually("packets to be lost", async || {
        pair.client.send(&id, 1, payload.clone()).await.unwrap();
        assert!(pair.client.receive(&id).await.unwrap().1 == payload);
        (loss.dropped().await > 0).then_some(())
    })
    .await;
}

#[tokio::test]
#[ignore = "needs the Soft-RoCE lab"]
async fn a_send_that_fails_on_this_host_is_not_blamed_on_the_peer() {
    let pair = Pair::start(Transport::Verbs).await;
    let api = &pair.server;
    let weft = api.listen(local("weft", 0)).await.unwrap().address;
    let raw = Listener { protocol: Protocol::Raw.into(), ..local("raw", 0) };
    let raw = CreateConnectionRequest {
        protocol: Protocol::Raw.into(),
        ..target(&api.listen(raw).await.unwrap().address, Transport::Verbs)
    };
    let (_, shared_receives) = pair.connect_to(target(&weft, Transport::Verbs)).await;
    pair.client.connect(raw).await.unwrap();
    let all = api.list(ListConnectionsRequest::default()).await;
    let own_receives = all.into_iter().find(|it| it.protocol() == Protocol::Raw).unwrap().id;
    api.established(&own_receives).await;
    let (_, socket) = pair.connect_to(target(&weft, Transport::Sockets)).await;

    here(&format!(
        "nft 'add table ip local; add chain ip local output {{ type filter hook output priority 0; }}
              add rule ip local output {roce} drop'
         ss --kill --tcp state established src {weft}",
        roce = Impairment::ROCE
    ))
    .await;
    let mut ends = Vec::new();
    for id in [&shared_receives, &own_receives, &socket] {
        // The connection may have ended already.
        let _ = api.send(id, 0, "lost").await;
        ends.push(api.end(id).await);
    }
    assert!(ends.iter().all(|end| end.cause() == EndCause::LocalError), "{ends:#?}");
    let verdict = api.assert_explains(&shared_receives, "This node failed", "open").await;
    assert!(verdict.detail.contains("could not send"), "{verdict:?}");
}

#[tokio::test]
#[ignore = "needs the Soft-RoCE lab"]
async fn too_little_locked_memory_is_explained_to_both_sides() {
    let limited = ["prlimit", "--memlock=65536", "setpriv", "--bounding-set=-ipc_lock"];
    let pair = Pair::start_with(Transport::Verbs, Daemon::builder().prefix(limited)).await;
    let refused =
        pair.client.connect(pair.listen(pair.listener(Policy::Accept)).await).await.unwrap_err();
    assert_eq!(error_metadata(&refused, "reject_cause").unwrap(), "NO_RESOURCES");
    let event = pair.daemon.event(|event| event.kind == "request.rejected").await;
    assert!(
        event.message.contains("the limit is 65536 bytes") && event.message.contains("ulimit -l"),
        "{event:?}"
    );
}

#[tokio::test]
#[ignore = "needs the Soft-RoCE lab"]
async fn more_connections_than_send_buffers_all_get_their_turn() {
    // Room for a domain's first 32 send buffers and its receives, and not for 32 more.
    let limited = ["prlimit", "--memlock=2000000", "setpriv", "--bounding-set=-ipc_lock"];
    let pair = Pair::start_with(Transport::Verbs, Daemon::builder().prefix(limited)).await;
    let target = pair.listen(pair.listener(Policy::Accept)).await;
    let connections = join_all((0..80).map(|_| pair.client.connect(target.clone()))).await;
    pair.server.settled().await;
    // A drain has every connection send its CLOSE in one turn.
    pair.daemon.signal(nix::sys::signal::Signal::SIGTERM);
    for connection in connections {
        assert_eq!(pair.client.end(&connection.unwrap().id).await.cause(), EndCause::PeerClosed);
    }
}

#[tokio::test]
#[ignore = "needs the Soft-RoCE lab"]
async fn accepting_a_client_whose_host_has_gone_stalls_no_worker() {
    let _rail = SecondRail::set_up([1500, 1500]).await;
    let (daemon, (_process, _, client)) = tokio::join!(Daemon::start(), peer::daemon());
    let (api, policy) = (daemon.api(), Policy::Manual.into());
    let gate =
        Listener { policy, decision_timeout: millis(59_000), ..listener("gate", "203.0.113.1:0") };
    let target = target(&api.listen(gate).await.unwrap().address, Transport::Verbs);
    let target = CreateConnectionRequest { timeout: millis(100_000), ..target };
    join_all((0..3).map(|_| client.begin(target.clone()))).await;
    let requests = api.requests(3).await;
    // The ages of the request and of the last lookup decide whether a client is looked for again.
    let age = || tokio::time::sleep(Duration::from_secs(1));
    age().await;
    here("ip neighbour flush dev eth1").await;
    api.established(&api.accept(&requests[0].id).await.unwrap().id).await;

    age().await;
    there("ip address del 203.0.113.2/24 dev eth1").await;
    here("ip neighbour flush dev eth1").await;
    // Had the worker waited for the kernel, these calls would have failed.
    for accepted in join_all(requests[1..].iter().map(|request| api.accept(&request.id))).await {
        assert_eq!(api.end(&accepted.unwrap().id).await.cause(), EndCause::Unreachable);
    }
}

/// The two disconnects cross, and each is answered before the kernel has seen it sent.
#[tokio::test]
#[ignore = "needs the Soft-RoCE lab"]
async fn a_node_that_churns_connections_to_itself_does_not_hang() {
    let daemon = Daemon::start().await;
    let echo = local("echo", 0);
    let address = daemon.api().listen(echo).await.unwrap().address;
    let bench =
        ["bench", "connect", &address, "--transport=verbs", "--count=300", "--duration=40s"];
    daemon.weftctl(&bench).await.succeeded();
    daemon.api().settled().await;
    daemon.api().delete("echo").await.unwrap();
    let again = daemon.api().listen(listener("again", &address)).await.unwrap();
    assert!(again.bindings.iter().all(|binding| binding.state() == BindingState::Bound));
}
