//! Listeners on real interfaces, in a network namespace.

use super::*;
use crate::{harness::Namespace, messaging::node_at};

const LINK: &str = "ip link add net1 type veth peer name far && ip link set net1 up";

/// Waits until the listener is on `address`, and uses it.
async fn assert_serves(api: &Api, name: &str, address: &str) {
    listener_when(api, name, |it| is_listening(it) && it.address == address).await;
    api.assert_echo(&api.dial(address).await.unwrap().id, 1, "ping").await;
}

#[tokio::test]
#[ignore = "needs network namespaces"]
async fn a_listener_follows_its_interface_as_it_comes_changes_and_goes() {
    let network = Namespace::new("ip link set lo up").await;
    let sh = async |script: &str| network.run(&["sh", "-c", script]).await;
    let file = "listeners.four = { interface = 'net1', port = 7471, echo = true }";
    let mut daemon = network.inside(Daemon::builder().config(file)).start().await;
    let six = ["listener", "create", "six", "--interface", "net1", "--ipv6", "--echo", "--port"];
    daemon.weftctl(&[&six[..], &["0"]].concat()).await.failed(1, "net1 is missing");
    let shown = daemon.weftctl(&[&six[..], &["7472"]].concat()).await.succeeded();
    assert!(shown.contains("net1, IPv6, port 7472") && shown.contains("degraded"), "{shown}");
    let api = daemon.api();
    assert_eq!(api.listener("four").await.unwrap().address, "");
    assert_eq!(error_reason(&api.dial("127.0.0.1:7471").await.unwrap_err()), "NOBODY_LISTENING");

    sh(&format!("{LINK} && ip address add 192.0.2.1/24 dev net1")).await;
    sh("ip address add fe80::1/64 dev net1 nodad").await;
    assert_serves(&api, "four", "192.0.2.1:7471").await;
    listener_when(&api, "six", |six| is_listening(six) && six.address == "[fe80::1%net1]:7472")
        .await;
    let listed = daemon.weftctl(&["listener", "list"]).await.succeeded();
    assert!(listed.lines().any(|row| row.contains("192.0.2.1:7471") && row.contains("net1")));

    sh("ip address add 198.51.100.1/24 dev net1 && ip address del 192.0.2.1/24 dev net1").await;
    sh("ip link set far up && ip address add fd00::1/64 dev net1 nodad").await;
    assert_serves(&api, "four", "198.51.100.1:7471").await;
    assert_serves(&api, "six", "[fd00::1]:7472").await;
    let moved = api.listener("four").await.unwrap();
    assert_eq!(moved.counters.unwrap().accepted, 2);
    api.update(moved, &["*"]).await.unwrap();

    sh("ip link del net1").await;
    let gone = listener_when(&api, "four", |four| four.address.is_empty()).await;
    assert_eq!(gone.state(), ListenerState::Degraded);
    assert!(gone.bindings[1].detail.contains("net1 is missing"), "{gone:?}");

    restart_with(&mut daemon, file).await;
    sh(&format!("{LINK} && ip link set far up && ip address add 192.0.2.2/24 dev net1")).await;
    sh("ip address add fd00::2/64 dev net1 nodad").await;
    assert_serves(&daemon.api(), "four", "192.0.2.2:7471").await;
    assert_serves(&daemon.api(), "six", "[fd00::2]:7472").await;
}

#[tokio::test]
#[ignore = "needs network namespaces"]
async fn a_port_that_is_picked_once_the_interface_has_come_is_kept_too() {
    let network = Namespace::new("ip link set lo up").await;
    let file = "listeners.a = { interface = 'net1', port = 0 }";
    let mut daemon = network.inside(Daemon::builder().config(file)).start().await;
    network.run(&["sh", "-c", &format!("{LINK} && ip address add 192.0.2.1/24 dev net1")]).await;
    let picked = listener_when(&daemon.api(), "a", is_listening).await.address;
    let mut database = open_database(&daemon).await;
    eventually("the port to be stored", async || {
        let query = sqlx::query_scalar("SELECT record FROM listeners");
        let record: Vec<u8> = query.fetch_one(&mut database).await.unwrap();
        let record: Listener = prost::Message::decode(&*record).unwrap();
        (record.interface?.port != 0).then_some(())
    })
    .await;
    database.close().await.unwrap();
    restart_with(&mut daemon, file).await;
    assert_eq!(listener_when(&daemon.api(), "a", is_listening).await.address, picked);
}

#[tokio::test]
#[ignore = "needs network namespaces"]
async fn hosts_that_cannot_be_looked_up_do_not_stop_the_daemon() {
    let network = Namespace::new("ip link set lo up").await;
    let file = "messaging.listen = '127.0.0.1:7461'\n\
                listeners.a.address = 'a.invalid:7471'\n\
                peers = { b = 'b.invalid:7461', c = 'localhost:9' }";
    let daemon = network.inside(Daemon::builder().config(file)).start().await;
    for (kind, host) in [("listener.unusable", "a.invalid"), ("peer.unusable", "b.invalid")] {
        daemon.event(|event| event.kind == kind && event.message.contains(host)).await;
    }
    assert_eq!(daemon.api().listener("a").await.unwrap().state(), ListenerState::Degraded);
    let unanswered = daemon.api().dial("d.invalid:7").await.unwrap_err();
    assert_eq!(error_reason(&unanswered), "NAME_LOOKUP_FAILED");
    daemon.api().peer_when("c", |c| c.address == "127.0.0.1:9").await;
}

#[tokio::test]
#[ignore = "needs network namespaces"]
async fn a_call_for_a_declared_peer_waits_for_no_other_peers_name() {
    // Queries for this name server go to loopback, where nothing has its address.
    let network = Namespace::new("ip link set lo up && ip route add 192.0.2.0/24 dev lo").await;
    let resolver = tempfile::NamedTempFile::new().unwrap();
    fs::write(&resolver, "nameserver 192.0.2.53\noptions timeout:2 attempts:1\n").unwrap();
    let mount = format!(r#"mount --bind {:?} /etc/resolv.conf && exec "$0" "$@""#, resolver.path());
    let enter = format!("nsenter --target={} --user --net --preserve-credentials", network.pid());
    let prefix = enter.split(' ').chain(["unshare", "--mount", "sh", "-c", &mount]);

    let slow = (0..500).map(|n| format!("n{n} = 'n{n}.invalid:7461'\n")).collect::<String>();
    let file = format!("[peers]\n{slow}x = 'localhost:7462'\ny = 'localhost:7463'");
    let (a, _x, _y) = tokio::join!(
        network.inside(node_at("a", "127.0.0.1:7461")).prefix(prefix).config(&file).start(),
        network.inside(node_at("x", "127.0.0.1:7462")).start(),
        network.inside(node_at("y", "127.0.0.1:7463")).set("messaging.echo", "true").start(),
    );
    a.api().ping("x").await.unwrap();
    a.weftctl(&["message", "send", "y", "--channel=4294967295", "--text=hi"]).await.succeeded();
    assert_eq!(error_reason(&a.api().ping("n99").await.unwrap_err()), "NAME_LOOKUP_FAILED");
    assert_eq!(error_reason(&a.api().ping("z").await.unwrap_err()), "PEER_NOT_FOUND");
}
