//! The probe mesh between daemons on loopback.

mod absence;
pub(crate) mod network;

use std::{
    fs,
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use nix::sys::signal::Signal;
use serde_json::Value;
use weft_proto::v1::GetProbeResultsResponse;

use crate::{
    cli::assert_row,
    fleet::Fleet,
    harness::{Adapter, Builder, Daemon, Sysfs, error_reason, eventually},
    messaging::{
        keys::{NEW, OLD, key_file},
        node_at, private_address,
    },
};

fn prober(name: &str, address: &str) -> Builder {
    node_at(name, address).set("mesh.interval", "20ms").set("mesh.refresh", "1s")
}

async fn results_when(
    daemon: &Daemon,
    wanted: impl Fn(&GetProbeResultsResponse) -> bool,
) -> GetProbeResultsResponse {
    eventually("the mesh's results", async || daemon.api().probes().await.ok().filter(&wanted))
        .await
}

fn peers(results: &GetProbeResultsResponse) -> Vec<&str> {
    results.paths.iter().filter(|path| path.answered_count > 0).map(|path| &*path.peer).collect()
}

impl Fleet {
    async fn suspects(&self) -> Vec<Value> {
        let finished = self.weftctl("-o json mesh").await;
        let diagnosis: Value = finished.stdout.parse().unwrap();
        diagnosis["suspects"].as_array().cloned().unwrap_or_default()
    }
}

#[tokio::test]
async fn a_node_that_dies_is_named_and_the_series_do_not_grow_with_the_peers() {
    let addresses = [(); 4].map(|()| private_address());
    let start = |(number, address): (u8, &String)| {
        let listed = if number == 1 { &addresses[..2] } else { &addresses[..] };
        prober(&format!("n{number}"), address).set("mesh.peers", &listed.join(",")).start()
    };
    let mut fleet = Fleet::new(join_all((1..).zip(&addresses).map(start)).await);
    results_when(&fleet.daemons[0], |results| peers(results) == ["n2"]).await;
    for daemon in &fleet.daemons[1..] {
        let results = results_when(daemon, |results| peers(results).len() == 3).await;
        assert_eq!((results.probed_peer_count, results.unreachable_peers.len()), (3, 0));
    }
    let shown = fleet.weftctl("mesh --paths").await.succeeded();
    ["n1 udp n2 udp", "udp 4 10", "No suspects."].iter().for_each(|row| assert_row(&shown, row));

    let (few, many) = (fleet.daemons[0].metrics().await, fleet.daemons[1].metrics().await);
    let series = |text: &str| text.lines().filter(|line| line.starts_with("weft_probe_")).count();
    assert_eq!(series(&few.0), series(&many.0));
    for name in ["sent_total", "answered_total", "heard_total", "round_trip_seconds_count"] {
        assert!(
            many.value(&format!("weft_probe_{name}"), &[("route", "udp")]) >= Some(1.0),
            "{name}"
        );
    }
    assert_eq!(many.value("weft_probe_peers", &[("state", "listed")]), Some(3.0));

    fleet.daemons[3].kill().await;
    // Until its peers have lost probes, it may have stopped in order.
    let finished = eventually("a cause", async || {
        Some(fleet.weftctl("mesh").await).filter(|it| it.stdout.contains("peer.not_listening:"))
    })
    .await;
    for row in ["peer.not_listening: n4", "No results from unix:n4:"] {
        assert_row(&finished.stdout, row);
    }
    finished.failed(1, "the mesh has 1 suspect, and 1 daemon gave no results");
}

#[tokio::test]
async fn the_nodes_that_have_another_key_are_named_and_no_others() {
    let keys = [OLD, NEW].map(key_file);
    let addresses = [(); 5].map(|()| private_address());
    let start = |(number, address): (u8, &String)| {
        let key = keys[usize::from(number > 3)].path().to_str().unwrap();
        let node = prober(&format!("n{number}"), address).set("messaging.key_file", key);
        node.set("mesh.peers", &addresses.join(",")).start()
    };
    let fleet = Fleet::new(join_all((1..).zip(&addresses).map(start)).await);
    for (daemon, friends) in fleet.daemons.iter().zip([2, 2, 2, 1, 1]) {
        results_when(daemon, |results| {
            (peers(results).len(), results.unreachable_peers.len()) == (friends, 4 - friends)
        })
        .await;
    }
    let suspects = fleet.suspects().await;
    assert_eq!(suspects.iter().map(|it| &it["node"]).collect::<Vec<_>>(), ["n4", "n5"]);
}

#[tokio::test]
async fn a_peer_that_stalls_loses_nothing_and_its_delay_is_no_part_of_the_round_trip() {
    let b = node_at("b", &private_address()).start().await;
    let address = b.api().messaging_status().await.address;
    let a = prober("a", &private_address()).set("mesh.timeout", "1m").set("mesh.peers", &address);
    let a = a.start().await;
    results_when(&a, |results| peers(results) == ["b"]).await;

    let frozen = Instant::now();
    b.freeze().await;
    let sent = async || a.metrics().await.value("weft_probe_sent_total", &[]).unwrap() as u64;
    // These wait for half of the stall on average, however long the machine makes that.
    let enough = sent().await + 100;
    eventually("more probes", async || (sent().await >= enough).then_some(())).await;
    b.signal(Signal::SIGCONT);
    let results = results_when(&a, |results| results.paths[0].answered_count >= enough).await;
    let mean = results.paths[0].mean_round_trip.unwrap();
    let mean = Duration::new(mean.seconds as u64, mean.nanos as u32);
    assert!(mean < frozen.elapsed() / 4, "{results:?}");
    assert_eq!(a.metrics().await.value("weft_probe_lost_total", &[]), Some(0.0));
}

#[tokio::test]
async fn a_file_of_peers_is_followed_and_outlasts_a_bad_version() {
    let (file, [a, b, c]) =
        (tempfile::NamedTempFile::new().unwrap(), [(); 3].map(|()| private_address()));
    fs::write(&file, &b).unwrap();
    let prober = prober("a", &a).set("mesh.peers_file", file.path().to_str().unwrap());
    let (a, _b, _c) =
        tokio::join!(prober.start(), node_at("b", &b).start(), node_at("c", &c).start());
    results_when(&a, |results| peers(results) == ["b"]).await;

    fs::write(&file, format!("{c} # in its place")).unwrap();
    results_when(&a, |results| peers(results) == ["c"]).await;
    // In one step, so that it is never seen empty.
    let bad = tempfile::NamedTempFile::new().unwrap();
    fs::write(&bad, "gpu[2-1]").unwrap();
    bad.persist(file.path()).unwrap();
    let results = results_when(&a, |results| results.list_problem.contains(":1: ")).await;
    assert_eq!((peers(&results), results.listed_peer_count), (vec!["c"], 1));
    a.event(|event| event.kind == "mesh.list_failed").await;
}

#[tokio::test]
async fn a_reload_starts_the_mesh_from_a_dns_name_or_a_host_name_and_stops_it() {
    let (a, b) = tokio::join!(
        prober("a", "127.0.0.1:0").config("").start(),
        node_at("b", "127.0.0.1:0").start()
    );
    let name = b.api().messaging_status().await.address.replace("127.0.0.1", "localhost");
    for key in ["peers_dns", "peers"] {
        assert_eq!(error_reason(&a.api().probes().await.unwrap_err()), "MESH_OFF");
        a.reload(&format!("mesh.{key} = '{name}'")).await;
        results_when(&a, |results| peers(results) == ["b"]).await;
        a.reload("").await;
        let is_off = async || a.metrics().await.value("weft_probe_peers", &[]).is_none();
        eventually("the probes to stop", async || is_off().await.then_some(())).await;
    }
    a.weftctl(&["mesh"]).await.failed(1, "hint: list its nodes in mesh.peers");
}

#[tokio::test]
async fn a_mesh_needs_messaging_and_its_interfaces_need_a_key() {
    Daemon::builder().set("mesh.peers", "localhost").run().await.failed(2, "--peer-listen");
    let open = node_at("a", "127.0.0.1:0").set("mesh.interfaces", "lo");
    open.run().await.failed(2, "mesh.interfaces: anyone who can reach lo");
}

#[tokio::test]
async fn an_adapter_that_goes_is_reported_at_once_and_only_until_it_is_back() {
    let sysfs = Sysfs::new();
    sysfs.install(&Adapter::infiniband("mlx5_0", 0x10));
    sysfs.install(&Adapter::infiniband("mlx5_1", 0x20));
    sysfs.put("bus/pci/devices/0000:20:00.0/infiniband/mlx5_1", "");
    let moves =
        [("class/infiniband/mlx5_1", "device"), ("bus/pci/devices/0000:20:00.0", "function")];
    let moves = moves.map(|(place, away)| (sysfs.root().join(place), sysfs.root().join(away)));
    let take_out = || moves.iter().for_each(|(place, away)| fs::rename(place, away).unwrap());
    let addresses = [(); 2].map(|()| private_address());
    let node = |name, address| prober(name, address).set("mesh.peers", &addresses.join(","));
    let nodes = [sysfs.serve(node("n1", &addresses[0])), node("n2", &addresses[1])];
    let fleet = Fleet::new(join_all(nodes.map(Builder::start)).await);
    let first = &fleet.daemons[0];
    results_when(first, |results| peers(results) == ["n2"]).await;
    // It looks at the ports, and waits for that however slow the machine is.
    crate::doctor::diagnose(first).await;
    let missing = async || {
        let results = results_when(first, |results| !results.host_unread).await;
        Vec::from_iter(results.rails.into_iter().filter(|it| it.missing).map(|it| it.name))
    };
    assert!(missing().await.is_empty());

    take_out();
    assert_eq!(missing().await, ["mlx5_1:1"]);
    moves.iter().for_each(|(place, away)| fs::rename(away, place).unwrap());
    assert!(missing().await.is_empty());

    take_out();
    sysfs.install(&Adapter::infiniband("mlx5_1", 0x30));
    assert_eq!(missing().await, ["port at 0000:20:00.0"]);
}
