//! `weftctl survey`, on links that are throttled to well below what a busy machine can send.

use super::*;
use crate::harness::{binary, command};

impl Cluster {
    /// Limits what a host receives on a rail.
    async fn throttle(&self, link: &str, rate: &str) {
        let line = format!("tc qdisc replace dev {link} root tbf rate {rate} burst 4k limit 1m");
        self.switch.run(&Vec::from_iter(line.split(' '))).await;
    }

    async fn listeners(&self) -> usize {
        let all = join_all(self.fleet.daemons.iter().map(Daemon::describe)).await;
        all.iter().map(|it| it.listener_count as usize).sum()
    }
}

#[tokio::test]
#[ignore = "needs network namespaces and nftables"]
async fn of_sixteen_nodes_with_two_rails_the_throttled_port_is_named_and_no_listener_stays() {
    let cluster = Cluster::start(16, 2, |node| {
        node.set("mesh.interfaces", "eth0,eth1").set("mesh.interval", "2s")
    })
    .await;
    for (node, rail) in (1..=16).flat_map(|node| [(node, 0), (node, 1)]) {
        cluster.throttle(&format!("n{node}r{rail}"), "20mbit").await;
    }
    cluster.throttle("n7r1", "8mbit").await;
    let finished = cluster.fleet.weftctl("survey --duration 500ms --size 16KiB").await;
    println!("{}", finished.stdout);
    assert_row(&finished.stdout, "BANDWIDTH eth0 eth1");
    assert_eq!(finished.stdout.lines().filter(|it| it.starts_with("n16 ")).count(), 2);
    assert_row(&finished.stdout, "path.slow: n7 eth1 (inferred)");
    assert_row(&finished.stdout, "- n7: it receives at most");
    finished.failed(1, "the survey found 1 fault");
    assert_eq!(cluster.listeners().await, 0);

    let nodes = Vec::from_iter(cluster.fleet.daemons.iter().map(Daemon::address)).join(",");
    let mut weftctl = command(binary("weftctl"));
    let mut survey =
        weftctl.args(["--nodes", &nodes, "survey", "--duration", "30s"]).spawn().unwrap();
    eventually("the listeners", async || (cluster.listeners().await == 32).then_some(())).await;
    let pid = nix::unistd::Pid::from_raw(survey.id().unwrap().cast_signed());
    nix::sys::signal::kill(pid, Signal::SIGINT).unwrap();
    assert_eq!(survey.wait().await.unwrap().code(), Some(1));
    assert_eq!(cluster.listeners().await, 0);
}
