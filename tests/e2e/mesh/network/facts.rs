//! What one node reports of its rails and paths.

use super::*;
use crate::{
    diagnose::{cause_of, diagnosed},
    harness::attempt_id,
};

fn on_eth1(results: &GetProbeResultsResponse) -> impl Iterator<Item = &ProbePath> {
    results.paths.iter().filter(|path| path.rail == "eth1")
}

async fn pair(tune: impl Fn(Builder) -> Builder) -> Cluster {
    let rails = |node: Builder| node.set("mesh.interfaces", "eth1").set("mesh.interval", "20ms");
    let cluster = Cluster::start(2, 2, |node| tune(rails(node))).await;
    cluster.assert_healthy_after(20).await;
    cluster
}

#[tokio::test]
#[ignore = "needs network namespaces and nftables"]
async fn a_switch_port_with_a_small_mtu_is_measured_from_both_ends_and_is_no_loss() {
    let cluster = pair(|node| node).await;
    cluster
        .switch
        .run(&["nft", "add rule bridge faults forward oifname n2r1 ip length > 1200 drop"])
        .await;
    for daemon in &cluster.fleet.daemons {
        let is_found = |path: &ProbePath| path.passing_size > 0 && path.full_size_lost_count > 0;
        let results = results_when(daemon, |it| on_eth1(it).any(is_found)).await;
        let path = on_eth1(&results).next().unwrap();
        assert_eq!((results.rails[0].mtu, path.full_size, path.passing_size), (1472, 1472, 1172));
        assert_eq!([path.lost_outbound_count, path.lost_returning_count], [0, 0]);
    }
    let n1 = &cluster.fleet.daemons[0];
    let event = n1.event(|event| event.kind == "mesh.trouble").await;
    let text = "path.mtu: eth1 loses probes of 1472 bytes with n2, and those of 1172 pass";
    assert_eq!((&*event.subject, &*event.message), ("n2", text));
    cluster.switch.run(&["nft", "flush chain bridge faults forward"]).await;
    n1.event(|event| event.kind == "mesh.recovered" && event.message.starts_with("path.mtu")).await;
}

#[tokio::test]
#[ignore = "needs network namespaces and nftables"]
async fn probes_and_replies_go_in_the_jobs_traffic_class_and_pings_do_not() {
    let cluster = pair(|node| node.set("mesh.traffic_class", "106")).await;
    let n1 = &cluster.fleet.daemons[0];
    let ping = ["peer", "ping", "n2", "--port", "eth1"];
    let drop = async |rule| {
        let rule = format!("add rule bridge faults forward meta l4proto udp ip dscp {rule} drop");
        cluster.switch.run(&["nft", &format!("flush chain bridge faults forward; {rule}")]).await
    };
    drop("!= 26").await;
    let answered =
        |it: &GetProbeResultsResponse| on_eth1(it).map(|it| it.answered_count).sum::<u64>();
    let before = answered(&n1.api().probes().await.unwrap());
    let results = results_when(n1, |it| answered(it) > before + 50).await;
    assert_eq!(results.rails[0].traffic_class, 106);

    drop("26").await;
    results_when(n1, |it| on_eth1(it).any(|path| path.host_answers)).await;
    assert!(n1.weftctl(&ping).await.succeeded().contains("eth1"));
}

#[tokio::test]
#[ignore = "needs network namespaces and nftables"]
async fn a_rail_tells_of_its_lost_link_or_address_and_of_arp_flux() {
    let cluster = pair(|node| node).await;
    let n1 = &cluster.fleet.daemons[0];
    let rail = n1.api().probes().await.unwrap().rails.remove(0);
    assert_eq!((rail.link_down, rail.problem_time, rail.arp_flux), (false, None, false));

    let flux = "ip address add 10.0.1.101/24 dev eth0 && cd /proc/sys/net/ipv4/conf && \
        echo 0 >all/arp_ignore && echo 0 >eth0/arp_ignore";
    cluster.hosts[0].run(&["sh", "-c", flux]).await;
    results_when(n1, |results| results.rails[0].arp_flux).await;

    cluster.switch.run(&["ip", "link", "set", "n1r1", "down"]).await;
    let rail = results_when(n1, |results| results.rails[0].link_down).await.rails.remove(0);
    assert!(rail.problem == "it has no link" && rail.problem_time.is_some(), "{rail:?}");
    assert!(!cluster.fleet.daemons[1].api().probes().await.unwrap().rails[0].link_down);
    cluster.switch.run(&["ip", "link", "set", "n1r1", "up"]).await;
    results_when(n1, |results| results.rails[0].problem.is_empty()).await;

    // An address that the rail does not use is nothing to it. A path test has weftd see each change.
    for change in ["add", "delete"] {
        cluster.hosts[0].run(&["ip", "address", change, "10.9.0.1/24", "dev", "eth1"]).await;
        n1.weftctl(&["diagnose", "n2"]).await;
    }
    assert_eq!(results_when(n1, |_| true).await.rails[0].address_loss_time, None);
    cluster.hosts[0].run(&["ip", "address", "flush", "dev", "eth1"]).await;
    results_when(n1, |it| it.rails[0].no_address && it.rails[0].address_loss_time.is_some()).await;
}

#[tokio::test]
#[ignore = "needs network namespaces and nftables"]
async fn a_route_that_refuses_a_peer_is_named_although_the_probes_get_past_it() {
    let cluster = pair(|node| node).await;
    let (n1, host) = (&cluster.fleet.daemons[0], &cluster.hosts[0]);
    for kind in ["blackhole", "prohibit", "unreachable"] {
        host.run(&["ip", "route", "replace", kind, "10.0.1.2"]).await;
        let found = diagnosed(n1, "n2", "address.unresolved").await;
        assert!(found["diagnosis"]["summary"].as_str().unwrap().contains(kind), "{found:#}");
    }
    host.run(&["ip", "route", "replace", "blackhole", "10.0.1.2"]).await;
    let id = attempt_id(&n1.api().dial("10.0.1.2:7471").await.unwrap_err());
    assert_eq!(cause_of(&n1.api(), &id).await.diagnosis.unwrap().id, "address.unresolved");
}

#[tokio::test]
#[ignore = "needs network namespaces and nftables"]
async fn two_nodes_that_each_lose_another_interface_are_not_taken_for_unlike_nodes() {
    let cluster = Cluster::start(2, 3, |node| node.set("mesh.interfaces", "eth0,eth1,eth2")).await;
    cluster.assert_healthy_after(5).await;
    cluster.hosts[0].run(&["ip", "link", "delete", "eth1"]).await;
    cluster.hosts[1].run(&["ip", "link", "delete", "eth2"]).await;
    let n1 = &cluster.fleet.daemons[0];
    diagnosed(n1, "n2", "device.missing").await;
    results_when(n1, |it| it.rails.iter().any(|rail| rail.mtu == 0)).await;
    let doctor = n1.weftctl(&["doctor"]).await;
    assert!(doctor.stdout.contains("mesh.unusable_interface"), "{doctor:?}");
}

#[tokio::test]
#[ignore = "needs network namespaces"]
async fn a_wildcard_address_on_an_overlay_network_has_no_black_hole() {
    let host = Namespace::new("ip link set lo up mtu 1450").await;
    let start = |port: u16| {
        let node = prober(&format!("n{port}"), &format!("0.0.0.0:{port}"))
            .set("messaging.allow_unauthenticated", "true")
            .set("mesh.peers", "127.0.0.1:7461,127.0.0.1:7462");
        host.inside(node).start()
    };
    let daemons = join_all([7461, 7462].map(start)).await;
    let passes = |path: &ProbePath| path.full_size_answered_count > 0;
    let results = results_when(&daemons[0], |it| it.paths.iter().any(passes)).await;
    assert_eq!(results.paths[0].full_size, 1422);
}
