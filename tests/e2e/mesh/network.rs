//! Daemons in network namespaces of their own, cabled to a bridge for each rail in another.

mod facts;
mod faults;
pub(crate) mod incidents;
mod survey;

use std::time::Instant;

use serde_json::json;
use weft_proto::v1::ProbePath;

use super::*;
use crate::{
    doctor::{diagnose, found},
    harness::Namespace,
};

/// Each interface answers ARP only for its own address, as it must where two share a switch.
const HOST_SET_UP: &str = "ip link set lo up && cd /proc/sys/net/ipv4/conf && \
    echo 1 >all/arp_ignore && for filter in */rp_filter; do echo 0 >$filter; done";

struct Cluster {
    fleet: Fleet,
    switch: Namespace,
    hosts: Vec<Namespace>,
}

impl Cluster {
    /// Host `N` has the interface `ethR` on rail `R`, at the other end of the switch's `nNrR`.
    async fn start(hosts: usize, rails: usize, tune: impl Fn(Builder) -> Builder) -> Self {
        Self::start_on(hosts, &Vec::from_iter((0..rails).map(Some)), tune).await
    }

    /// The same, with the number of the bridge that each rail is plugged into.
    async fn start_on(
        hosts: usize,
        bridges: &[Option<usize>],
        tune: impl Fn(Builder) -> Builder,
    ) -> Self {
        let rails = bridges.len();
        let bridge = |rail| format!("ip link add br{rail} up type bridge && ");
        let set_up = (0..rails).map(bridge).collect::<String>()
            + "nft add table bridge faults && \
               nft 'add chain bridge faults forward { type filter hook forward priority 0; }'";
        let switch = Namespace::new(&set_up).await;
        // All namespaces share the kernel's limit of 1,024 learned neighbours, so these are fixed.
        let mut neighbours = String::new();
        for (own, other) in (0..rails).flat_map(|own| (0..rails).map(move |other| (own, other))) {
            if bridges[own].is_some() && bridges[own] == bridges[other] {
                neighbours.extend((1..=hosts).map(|host| {
                    let mac = format!("2:0:0:0:{other}:{host}");
                    format!("neighbour add 10.0.{other}.{host} lladdr {mac} dev eth{own}\n")
                }));
            }
        }
        let finish = format!("{HOST_SET_UP} && printf '{neighbours}' | ip -batch -");
        let start = async |number| {
            let cable = |rail| {
                format!(
                    "ip link add eth{rail} address 2:0:0:0:{rail}:{number} up type veth peer name n{number}r{rail} netns {} && \
                     ip address add 10.0.{rail}.{number}/24 dev eth{rail} && ",
                    switch.pid()
                )
            };
            let host = switch.sibling(&((0..rails).map(cable).collect::<String>() + &finish)).await;
            let plug = |(rail, bridge): (usize, &Option<usize>)| {
                let master = bridge.map(|it| format!("master br{it}")).unwrap_or_default();
                format!("ip link set n{number}r{rail} up {master}\n")
            };
            let plugs: String = bridges.iter().enumerate().map(plug).collect();
            switch.run(&["sh", "-ec", &plugs]).await;
            let node = node_at(&format!("n{number}"), &format!("10.0.0.{number}:7461"))
                .set("messaging.allow_unauthenticated", "true")
                .set("messaging.ports", "none")
                .set("mesh.peers", &format!("10.0.0.[1-{hosts}]"));
            (tune(host.inside(node)).start().await, host)
        };
        let (daemons, hosts) = join_all((1..=hosts).map(start)).await.into_iter().unzip();
        Self { fleet: Fleet::new(daemons), switch, hosts }
    }

    /// Waits until every node has had this many answers, and then requires a clean bill of health.
    async fn assert_healthy_after(&self, answers: u64) {
        for daemon in &self.fleet.daemons {
            results_when(daemon, |results| {
                let answered: u64 = results.paths.iter().map(|path| path.answered_count).sum();
                answered >= answers && results.unreachable_peers.is_empty()
            })
            .await;
        }
        let shown = self.fleet.weftctl("mesh").await.succeeded();
        assert_row(&shown, "No suspects.");
    }

    /// Drops this share of the frames that match.
    async fn lose(&self, percent: u8, matching: &str) {
        let chance = format!("numgen random mod 100 <= {}", percent - 1);
        self.switch
            .run(&["nft", &format!("add rule bridge faults forward {matching} {chance} drop")])
            .await;
    }

    /// Waits until the third node's doctor has these findings on the mesh. No other's may have any.
    async fn await_findings(&self, expected: &[&str]) {
        eventually("the doctor", async || {
            let all = join_all(self.fleet.daemons.iter().map(diagnose)).await;
            let mut all: Vec<_> = all.iter().map(|it| found(it, &["mesh."])).collect();
            let third = all.remove(2);
            assert!(all.iter().all(Vec::is_empty), "{all:?}");
            (third == expected).then_some(())
        })
        .await;
    }

    /// Waits for a suspect that has these fields, and a direction. Nothing else may be blamed on the way.
    async fn suspect(&self, expected: Value) -> Value {
        eventually("a suspect", async || {
            let mut suspects = self.fleet.suspects().await;
            let is_expected = |suspect: &Value| {
                expected.as_object().unwrap().iter().all(|(key, value)| suspect[key] == *value)
            };
            assert!(suspects.iter().all(is_expected), "{suspects:#?}");
            suspects.pop().filter(|suspect| suspect["direction"].is_string())
        })
        .await
    }
}

#[tokio::test]
#[ignore = "needs network namespaces and nftables"]
async fn of_sixteen_healthy_nodes_none_is_blamed_and_then_the_one_that_loses_five_percent_is() {
    let cluster = Cluster::start(16, 1, |defaults| defaults).await;
    cluster.assert_healthy_after(250).await;
    let start = Instant::now();
    cluster.lose(5, "iifname n5r0").await;
    cluster.lose(5, "oifname n5r0").await;
    cluster.suspect(json!({"kind": "MESH_SUSPECT_KIND_NODE", "node": "n5"})).await;
    println!("blamed after {:?}\n{}", start.elapsed(), cluster.fleet.weftctl("mesh").await.stdout);
}

#[tokio::test]
#[ignore = "needs network namespaces and nftables"]
async fn of_two_rails_the_bad_port_is_named_with_its_direction() {
    let cluster = Cluster::start(6, 2, |node| {
        let node = node.set("mesh.interfaces", "eth0,eth1").set("mesh.rail_groups", "separate");
        node.set("mesh.interval", "50ms")
    })
    .await;
    cluster.assert_healthy_after(300).await;
    cluster.lose(5, "oifname n3r1").await;
    let port = json!({"kind": "MESH_SUSPECT_KIND_PORT", "node": "n3", "rail": "eth1"});
    assert_eq!(cluster.suspect(port).await["direction"], "MESH_DIRECTION_RECEIVE");
    let finished = cluster.fleet.weftctl("mesh").await;
    assert_row(&finished.stdout, "path.loss: n3 eth1");
    finished.failed(1, "the mesh has 1 suspect");
}

#[tokio::test]
#[ignore = "needs network namespaces and nftables"]
async fn separate_fabrics_and_a_port_without_a_path_are_no_loss_and_two_percent_on_one_port_is() {
    // The compute rails eth0 and eth1 share a switch, eth2 is for storage, and eth3 leads nowhere.
    let ports = |node: Builder| node.set("mesh.interfaces", "eth0,eth1,eth2,eth3");
    let cluster = Cluster::start_on(16, &[Some(0), Some(0), Some(1), None], ports).await;
    for daemon in &cluster.fleet.daemons {
        results_when(daemon, |results| results.rails.get(3).is_some_and(|it| it.no_path)).await;
    }
    cluster.assert_healthy_after(1200).await;
    let shown = cluster.fleet.weftctl("mesh").await.stdout;
    let reaches =
        |rail: &str| shown.lines().find(|it| it.starts_with(rail))?.split(' ').next_back();
    let expected = ["eth0,eth1", "eth0,eth1", "eth2", "nothing"].map(Some);
    assert_eq!(["eth0", "eth1", "eth2", "eth3"].map(reaches), expected, "{shown}");
    cluster.await_findings(&[]).await;
    for daemon in &cluster.fleet.daemons {
        let paths = daemon.api().probes().await.unwrap().paths;
        let lost = |it: &ProbePath| {
            it.lost_outbound_count + it.lost_returning_count + it.lost_unexplained_count
        };
        assert!(paths.iter().all(|path| path.rail != "eth3" && lost(path) == 0), "{paths:?}");
    }

    let start = Instant::now();
    cluster.lose(2, "iifname n5r1").await;
    cluster.lose(2, "oifname n5r1").await;
    cluster.suspect(json!({"kind": "MESH_SUSPECT_KIND_PORT", "node": "n5", "rail": "eth1"})).await;
    println!("blamed after {:?}\n{}", start.elapsed(), cluster.fleet.weftctl("mesh").await.stdout);
}

#[tokio::test]
#[ignore = "needs network namespaces and nftables"]
async fn the_doctor_tells_a_node_of_its_own_loss_and_clears_by_itself() {
    let tune = |node: Builder| node.set("mesh.interfaces", "eth1").set("mesh.interval", "20ms");
    let cluster = Cluster::start(4, 2, tune).await;
    cluster.assert_healthy_after(100).await;
    cluster.lose(100, "oifname n3r1 ip length > 1200").await;
    cluster.await_findings(&["mesh.black_hole eth1"]).await;
    cluster.lose(10, "oifname n3r1").await;
    cluster.await_findings(&["mesh.loss eth1"]).await;
    cluster.lose(100, "oifname n3r1").await;
    cluster.await_findings(&["mesh.cut_off eth1"]).await;
    assert_eq!(cluster.fleet.daemons[2].weftctl(&["doctor"]).await.code, Some(1));
    // Without its streams, it cannot learn whether the peers are well.
    cluster.lose(100, "oifname n3r0").await;
    cluster.await_findings(&["mesh.undecided"]).await;
    cluster.switch.run(&["nft", "flush chain bridge faults forward"]).await;
    cluster.await_findings(&[]).await;
}

#[tokio::test]
#[ignore = "needs network namespaces"]
async fn a_node_that_sees_a_device_and_cannot_open_it_probes_over_udp() {
    // As in a container, sysfs has the device and /dev does not.
    let script = r#"mount -t tmpfs none /sys/class && verbs=/sys/class/infiniband_verbs/uverbs9999 &&
        mkdir -p $verbs /sys/class/infiniband/hca0/ports/1 && echo hca0 >$verbs/ibdev && exec "$@""#;
    let host = Namespace::new("ip link set lo up").await;
    let start = |port: u16| {
        let node = node_at(&format!("n{port}"), &format!("0.0.0.0:{port}"))
            .set("messaging.allow_unauthenticated", "true")
            .set("mesh.peers", "127.0.0.1:7461,127.0.0.1:7462");
        let mount = ["unshare", "--mount", "sh", "-c", script, "sh"].map(str::to_owned);
        host.inside(node).prefix(host.entry().into_iter().chain(mount)).start()
    };
    let fleet = Fleet::new(join_all([7461, 7462].map(start)).await);
    for daemon in &fleet.daemons {
        let rails = daemon.api().messaging_status().await.rails;
        assert!(rails.iter().any(|rail| rail.problem.contains("cannot be opened")), "{rails:?}");
        results_when(daemon, |results| peers(results).len() == 1).await;
    }
    let shown = fleet.weftctl("mesh").await.succeeded();
    ["udp 2 2", "No suspects."].iter().for_each(|row| assert_row(&shown, row));
}
