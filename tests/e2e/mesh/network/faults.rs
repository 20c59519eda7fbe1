//! What `weftctl --nodes mesh` says of a split and of a slow link, between real daemons.

use super::*;
use crate::{diagnose::diagnosed, harness::command};

/// Sends what n3r1 brings in through the TAP interface `delay`. Many kernels lack netem.
const DETOUR: &str = "ip link set delay master br1 && \
    bridge link set dev delay learning off flood off mcast_flood off && \
    nft 'add table netdev slow; \
         add chain netdev slow in { type filter hook ingress device n3r1 priority 0; }; \
         add rule netdev slow in meta protocol ip fwd to delay'";

impl Cluster {
    /// Waits for a diagnosis with this id, and gives it. Nothing else may be named on the way.
    async fn diagnosis(&self, id: &str) -> Value {
        eventually(id, async || {
            let mut mesh: Value = self.fleet.weftctl("-o json mesh").await.stdout.parse().unwrap();
            let all = mesh["diagnoses"].as_array_mut().unwrap();
            let is_allowed =
                |it: &Value| [id, "healthy", "unknown"].iter().any(|id| it["id"] == *id);
            assert!(all.iter().all(is_allowed), "{all:#?}");
            (all.len() == 1 && all[0]["id"] == id).then(|| all.remove(0))
        })
        .await
    }
}

#[tokio::test]
#[ignore = "needs network namespaces and nftables"]
async fn a_split_is_one_diagnosis_with_its_groups_and_blames_no_node() {
    let cluster = Cluster::start(8, 1, |defaults| defaults).await;
    cluster.assert_healthy_after(70).await;
    let side = "{ n1r0, n2r0, n3r0 }";
    cluster.lose(100, &format!("iifname {side} oifname != {side}")).await;
    cluster.lose(100, &format!("iifname != {side} oifname {side}")).await;
    let groups = json!([{"nodes": ["n4", "n5", "n6", "n7", "n8"]}, {"nodes": ["n1", "n2", "n3"]}]);
    let split = cluster.diagnosis("fabric.split").await;
    assert_eq!(split["subject"], json!({"kind": "SUBJECT_KIND_FABRIC", "groups": groups}));
    let finished = cluster.fleet.weftctl("mesh").await;
    println!("{}", finished.stdout);
    ["- 5 nodes: n[4-8]", "- 3 nodes: n[1-3]"]
        .iter()
        .for_each(|it| assert_row(&finished.stdout, it));
    finished.failed(1, "the mesh has 1 suspect");
}

#[tokio::test]
#[ignore = "needs network namespaces and nftables"]
async fn a_port_without_routes_is_named_even_behind_a_default_route() {
    let cluster = Cluster::start(5, 3, |node| node.set("mesh.interfaces", "eth1,eth2")).await;
    cluster.assert_healthy_after(80).await;
    let change = "ip route add default via 10.0.0.254 && ip route delete 10.0.1.0/24";
    cluster.hosts[2].run(&["sh", "-c", change]).await;
    let port = json!({"kind": "SUBJECT_KIND_PORT", "node": "n3", "port": "eth1"});
    assert_eq!(cluster.diagnosis("address.unresolved").await["subject"], port);
    diagnosed(&cluster.fleet.daemons[2], "n1", "address.unresolved").await;
    cluster.hosts[2].run(&["ip", "route", "add", "10.0.1.0/24", "dev", "eth1"]).await;
    let finished = cluster.fleet.weftctl("mesh").await;
    assert!(finished.succeeded().contains("No suspects"));

    cluster.hosts[2].run(&["ip", "route", "add", "10.0.1.0/25", "dev", "eth0"]).await;
    assert_eq!(cluster.diagnosis("address.unresolved").await["subject"], port);
    let found = diagnosed(&cluster.fleet.daemons[2], "n1", "address.unresolved").await;
    assert!(format!("{found:?}").contains("a narrower route by eth0 hides the one by eth1"));

    cluster.hosts[2].run(&["ip", "route", "replace", "10.0.1.0/25", "dev", "eth2"]).await;
    cluster.diagnosis("healthy").await;
    diagnosed(&cluster.fleet.daemons[2], "n1", "healthy").await;
}

#[tokio::test]
#[ignore = "needs network namespaces and nftables"]
async fn a_rail_whose_links_keep_dropping_is_named_while_they_are_up() {
    let cluster = Cluster::start(4, 2, |node| node.set("mesh.interfaces", "eth1")).await;
    cluster.assert_healthy_after(30).await;
    let rails = async || {
        let all = cluster.fleet.daemons.iter().map(|it| results_when(it, |_| true));
        futures_util::future::join_all(all).await.into_iter().map(|mut it| it.rails.remove(0))
    };
    // weftd takes drops that follow each other closely for one.
    eventually("three drops", async || {
        for (state, is_down) in [("down", true), ("up", false)] {
            let all = format!("for n in 1 2 3 4; do ip link set n${{n}}r1 {state}; done");
            cluster.switch.run(&["sh", "-c", &all]).await;
            let is_seen = async || rails().await.all(|it| it.addresses.is_empty() == is_down);
            eventually(state, async || is_seen().await.then_some(())).await;
        }
        rails().await.all(|it| it.link_loss_count >= 3).then_some(())
    })
    .await;
    let found = cluster.diagnosis("link.down").await;
    assert_eq!(found["subject"]["kind"], "SUBJECT_KIND_RAIL", "{found:#}");
    assert_eq!(found["summary"], "Several nodes keep losing their links.");
}

#[tokio::test]
#[ignore = "needs network namespaces and nftables"]
async fn a_second_address_that_is_another_nodes_is_named() {
    let cluster = Cluster::start(4, 2, |node| node.set("mesh.interfaces", "eth1")).await;
    cluster.assert_healthy_after(30).await;
    cluster.hosts[3].run(&["ip", "address", "add", "10.0.1.3/24", "dev", "eth1"]).await;
    let found = cluster.diagnosis("address.unresolved").await;
    assert_eq!(found["summary"], "Both ports have the address 10.0.1.3.");
}

#[tokio::test]
#[ignore = "needs network namespaces and nftables"]
async fn an_address_that_resolved_to_another_host_is_named_even_after_it_is_back() {
    let cluster = Cluster::start(4, 2, |node| node.set("mesh.interfaces", "eth1")).await;
    cluster.assert_healthy_after(30).await;
    let peers = [0, 1, 3];
    let resolve = async |mac| {
        let change = ["ip", "neighbour", "replace", "10.0.1.3", "dev", "eth1", "lladdr", mac];
        join_all(peers.map(|peer| cluster.hosts[peer].run(&change))).await;
    };
    let until = async |wanted: fn(&ProbePath) -> bool| {
        for peer in peers {
            let has = |it: &GetProbeResultsResponse| {
                it.paths.iter().any(|it| it.peer == "n3" && wanted(it))
            };
            results_when(&cluster.fleet.daemons[peer], has).await;
        }
    };
    resolve("2:0:0:0:0:99").await;
    until(|it| it.silent_hardware_addresses.contains(&"02:00:00:00:00:99".into())).await;
    until(|it| it.lost_unexplained_count >= 8).await;
    resolve("2:0:0:0:1:3").await;
    until(|it| it.unanswered_count < 2).await;
    let found = cluster.diagnosis("address.unresolved").await;
    assert_eq!(
        found["subject"],
        json!({"kind": "SUBJECT_KIND_PORT", "node": "n3", "port": "eth1"})
    );
    assert_eq!(found["evidence"][1]["fact"], "it has resolved to 02:00:00:00:00:99");
}

#[tokio::test]
#[ignore = "needs network namespaces and nftables"]
async fn a_proxy_that_answers_for_a_dead_port_does_not_excuse_it() {
    let cluster = Cluster::start(4, 2, |node| node.set("mesh.interfaces", "eth1")).await;
    cluster.assert_healthy_after(30).await;
    cluster.switch.run(&["ip", "link", "set", "n3r1", "nomaster"]).await;
    let (n1, change) =
        (&cluster.fleet.daemons[0], "ip neighbour replace 10.0.1.3 dev eth1 lladdr 2:0:0:0:0:99");
    let to_n3 =
        |it: &GetProbeResultsResponse| it.paths.iter().find(|it| it.peer == "n3").cloned().unwrap();
    // 25 probes span two looks at the neighbours.
    let is_known =
        |it: ProbePath| it.unanswered_count > 25 && !it.silent_hardware_addresses.is_empty();
    let later = to_n3(&results_when(n1, |it| is_known(to_n3(it))).await).unanswered_count + 25;
    cluster.hosts[0].run(&["sh", "-c", change]).await;
    let after = results_when(n1, |it| to_n3(it).unanswered_count > later).await;
    assert_eq!(to_n3(&after).silent_hardware_addresses, ["02:00:00:00:01:03"]);
}

#[tokio::test]
#[ignore = "needs network namespaces and nftables"]
async fn a_node_that_comes_back_with_its_cables_swapped_is_named() {
    let mut cluster = Cluster::start(4, 3, |node| node.set("mesh.interfaces", "eth1,eth2")).await;
    cluster.assert_healthy_after(60).await;
    for daemon in &mut cluster.fleet.daemons {
        daemon.terminate().await;
    }
    cluster
        .switch
        .run(&["sh", "-c", "ip link set n3r1 master br2; ip link set n3r2 master br1"])
        .await;
    join_all(cluster.fleet.daemons.iter_mut().map(|it| it.restart())).await;
    let node = json!({"kind": "SUBJECT_KIND_NODE", "node": "n3"});
    let is_named =
        async || (cluster.diagnosis("address.unresolved").await["subject"] == node).then_some(());
    eventually("both ports", is_named).await;
}

#[tokio::test]
#[ignore = "needs network namespaces and nftables"]
async fn a_port_on_a_network_of_its_own_is_blamed_only_if_it_has_routes_to_its_rail() {
    let tune = |node: Builder| node.set("mesh.interfaces", "eth1,eth2").set("mesh.window", "12s");
    let mut cluster = Cluster::start(4, 3, tune).await;
    for daemon in &mut cluster.fleet.daemons {
        daemon.terminate().await;
    }
    cluster.switch.run(&["ip", "link", "set", "n3r2", "nomaster"]).await;
    let change = "ip address flush dev eth2 && ip address add 10.9.0.3/24 dev eth2";
    cluster.hosts[2].run(&["sh", "-c", change]).await;
    join_all(cluster.fleet.daemons.iter_mut().map(|it| it.restart())).await;
    let is_open = async || {
        let summary = cluster.diagnosis("unknown").await["summary"].to_string();
        summary.contains("No peer has ever answered eth2 of n3").then_some(())
    };
    eventually("the port", is_open).await;

    cluster.hosts[2].run(&["ip", "route", "add", "10.0.2.0/24", "dev", "eth2"]).await;
    cluster.await_findings(&["mesh.cut_off eth2"]).await;
    cluster.hosts[2].run(&["ip", "route", "delete", "10.0.2.0/24"]).await;
    let findings = found(&diagnose(&cluster.fleet.daemons[2]).await, &["mesh."]);
    assert_eq!(findings, ["mesh.undecided eth2"]);
}

#[tokio::test]
#[ignore = "needs network namespaces and nftables"]
async fn an_added_address_does_not_move_a_rail() {
    let cluster = Cluster::start(2, 2, |node| node.set("mesh.interfaces", "eth1")).await;
    cluster.assert_healthy_after(10).await;
    // The kernel lists it first. The new MTU shows when weftd has looked again.
    let change = "ip address add 10.9.0.1/24 scope link dev eth1 && ip link set eth1 mtu 1400";
    cluster.hosts[0].run(&["sh", "-c", change]).await;
    results_when(&cluster.fleet.daemons[0], |it| it.rails[0].mtu == 1372).await;
    let sockets = cluster.hosts[0].run(&["ss", "-uan"]).await;
    assert!(sockets.contains("10.0.1.1%eth1") && !sockets.contains("10.9.0.1"), "{sockets}");
}

#[tokio::test]
#[ignore = "needs network namespaces and nftables"]
async fn two_links_that_were_down_in_turn_are_not_put_down_to_the_switches() {
    let cluster = Cluster::start(4, 3, |node| node.set("mesh.interfaces", "eth1,eth2")).await;
    cluster.assert_healthy_after(60).await;
    for (node, rail) in [(2, 1), (3, 2)] {
        let (daemon, link) = (&cluster.fleet.daemons[node - 1], format!("n{node}r{rail}"));
        let name = format!("eth{rail}");
        let all = |results: &GetProbeResultsResponse, test: fn(&ProbePath) -> bool| {
            results.paths.iter().filter(|it| it.current && it.rail == name).all(test)
        };
        cluster.switch.run(&["ip", "link", "set", &link, "down"]).await;
        results_when(daemon, |it| all(it, |path| path.lost_unexplained_count >= 20)).await;
        cluster.switch.run(&["ip", "link", "set", &link, "up"]).await;
        for daemon in &cluster.fleet.daemons {
            results_when(daemon, |it| all(it, |path| path.unanswered_count < 2)).await;
        }
    }
    let mesh: Value = cluster.fleet.weftctl("-o json mesh").await.stdout.parse().unwrap();
    let subjects = mesh["diagnoses"].as_array().unwrap().iter().map(|it| &it["subject"]);
    let mut named = Vec::from_iter(subjects.map(|it| format!("{} {}", it["node"], it["port"])));
    named.sort();
    assert_eq!(named, [r#""n2" "eth1""#, r#""n3" "eth2""#], "{mesh:#}");
}

#[tokio::test]
#[ignore = "needs network namespaces and nftables"]
async fn a_link_that_adds_fifty_milliseconds_is_named_as_slow() {
    let cluster = Cluster::start(5, 2, |node| node.set("mesh.interfaces", "eth0,eth1")).await;
    cluster.assert_healthy_after(80).await;
    cluster.switch.run(&["ip", "tuntap", "add", "delay", "mode", "tap"]).await;
    let [program, entry @ ..] = cluster.switch.entry();
    let delay = ["python3", "scorecard/delay.py", "delay", "0.05"];
    let _delay = command(program).args(entry).args(delay).spawn().unwrap();
    cluster.switch.run(&["ip", "link", "set", "delay", "up"]).await;
    let is_open =
        async || cluster.switch.run(&["ip", "link", "show", "delay"]).await.contains("LOWER_UP");
    eventually("the delay", async || is_open().await.then_some(())).await;
    cluster.switch.run(&["sh", "-c", DETOUR]).await;
    let port = json!({"kind": "SUBJECT_KIND_PORT", "node": "n3", "port": "eth1"});
    assert_eq!(cluster.diagnosis("path.slow").await["subject"], port);
    let finished = cluster.fleet.weftctl("mesh").await;
    println!("{}", finished.stdout);
    finished.failed(1, "the mesh has 1 suspect");
}
