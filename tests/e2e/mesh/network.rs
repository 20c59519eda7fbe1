//! Daemons in network namespaces of their own, cabled to a bridge for each rail in another.

use std::time::Instant;

use serde_json::json;

use super::*;
use crate::harness::Namespace;

struct Cluster {
    fleet: Fleet,
    switch: Namespace,
    _hosts: Vec<Namespace>,
}

impl Cluster {
    /// Host `N` has the interface `ethR` on rail `R`, at the other end of the switch's `nNrR`.
    async fn start(hosts: usize, rails: usize, tune: impl Fn(Builder) -> Builder) -> Self {
        let bridge = |rail| format!("ip link add br{rail} up type bridge && ");
        let set_up = (0..rails).map(bridge).collect::<String>()
            + "nft add table bridge faults && \
               nft 'add chain bridge faults forward { type filter hook forward priority 0; }'";
        let switch = Namespace::new(&set_up).await;
        let start = async |number| {
            let cable = |rail| {
                format!(
                    "ip link add eth{rail} up type veth peer name n{number}r{rail} netns {} && \
                     ip address add 10.0.{rail}.{number}/24 dev eth{rail} && ",
                    switch.pid()
                )
            };
            let host = switch
                .sibling(&((0..rails).map(cable).collect::<String>() + "ip link set lo up"))
                .await;
            for rail in 0..rails {
                let plug = format!("ip link set n{number}r{rail} up master br{rail}");
                switch.run(&["sh", "-c", &plug]).await;
            }
            let node = node_at(&format!("n{number}"), &format!("10.0.0.{number}:7461"))
                .set("messaging.allow_unauthenticated", "true")
                .set("messaging.ports", "none")
                .set("mesh.peers", &format!("10.0.0.[1-{hosts}]"));
            (tune(host.inside(node)).start().await, host)
        };
        let (daemons, _hosts) = join_all((1..=hosts).map(start)).await.into_iter().unzip();
        Self { fleet: Fleet::new(daemons), switch, _hosts }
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

    /// Drops a twentieth of the frames that match.
    async fn lose(&self, matching: &str) {
        let rule =
            format!("add rule bridge faults forward {matching} numgen random mod 100 < 5 drop");
        self.switch.run(&["nft", &rule]).await;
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
    cluster.lose("iifname n5r0").await;
    cluster.lose("oifname n5r0").await;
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
    cluster.lose("oifname n3r1").await;
    let port = json!({"kind": "MESH_SUSPECT_KIND_PORT", "node": "n3", "rail": "eth1"});
    assert_eq!(cluster.suspect(port).await["direction"], "MESH_DIRECTION_RECEIVE");
    let finished = cluster.fleet.weftctl("mesh").await;
    assert_row(&finished.stdout, "Suspect: port eth1 of n3");
    finished.failed(1, "the mesh has 1 suspect");
}
