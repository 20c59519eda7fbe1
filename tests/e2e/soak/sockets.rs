//! Three daemons in a network namespace, the first of which is also on a fabric with OpenSM.
//! weft-fleet follows all three.

use std::{env, fs, thread, time::Duration};

use fastrand::Rng;
use nix::sys::signal::Signal;
use weft_proto::v1::Transport;

use super::{
    Plan, Soak, Watched,
    fleet::{API_PORT, Fleet},
    heap,
    node::{Node, PEER_PORT},
    paths::{HOSTS, Paths},
};
use crate::{
    acm::Site,
    fabric::lab::Fabric,
    harness::{Builder, Daemon, command, eventually, run},
};

/// Names the file to which the run in the namespace writes [`PASSED`].
const INSIDE: &str = "WEFT_SOAK_IN_NAMESPACE";
const PASSED: &str = "passed";
/// The faults leave 127.0.0.1 alone, which has the daemons' HTTP.
const NETWORK: &str = "127.0.1.0/24";
const IPS: [&str; 3] = ["127.0.1.1", "127.0.1.2", "127.0.1.3"];

#[derive(Clone, Copy, Debug)]
enum Fault {
    Loss,
    Partition,
    UdpBlocked,
    Kill,
    Stop,
    Freeze,
}

#[tokio::test]
#[ignore = "needs a network namespace, nftables and the InfiniBand fabric lab"]
async fn nothing_is_lost_and_nothing_grows() {
    let Some(outcome) = env::var_os(INSIDE) else { return run_again_in_a_namespace().await };
    let plan = Plan {
        length: Duration::from_secs(16),
        seed: 1,
        transport: Transport::Sockets,
        pause: Duration::from_millis(25),
        largest_payload: 400_000,
    };
    let plan = plan.or_from_environment();
    // With one segment to a packet, rules see single datagrams, and not offloaded batches.
    let link = ["link", "set", "lo", "up", "mtu", "9000", "gso_max_segs", "1"];
    run(command("ip").args(link)).await.succeeded();
    nft("add table ip faults; add chain ip faults input { type filter hook input priority 0; }")
        .await;
    let (fabric, site) = (Fabric::up(2, 8, HOSTS / 8).await, Site::new());
    let keys = tempfile::NamedTempFile::new().unwrap();
    fs::write(&keys, format!("1 {}", "k".repeat(32))).unwrap();

    let start = |builder: Builder, name: &str, ip: &str| {
        let builder =
            plan.limit_history(builder).args(["--cluster-key-file".as_ref(), keys.path()]);
        let builder = builder.args(["--name", name, "--peer-listen", &format!("{ip}:{PEER_PORT}")]);
        let builder = builder.args(["--grpc", &format!("{ip}:{API_PORT}")]);
        builder.set("mesh.peers", &IPS.join(",")).config(SETTINGS).start()
    };
    let on_fabric = site.serve(fabric.builder()).set("sa.timeout", "100ms");
    let (a, b) = tokio::join!(heap::metered(on_fabric), heap::metered(Daemon::builder()));
    let (a, b, mut c) = tokio::join!(
        start(a, "a", IPS[0]),
        start(b, "b", IPS[1]),
        start(Daemon::builder(), "c", IPS[2]),
    );
    let first = Node::steady("a", IPS[0], a.api());
    let second = Node::steady("b", IPS[1], b.api());
    let restarting = Node::restarting("c", IPS[2], c.api());
    let soak = Soak::new(plan, &[&first, &second, &restarting]).await;
    let watched = [Watched { node: &first, daemon: &a }, Watched { node: &second, daemon: &b }];
    let fleet = Fleet::start(&plan, &IPS).await;
    let paths = Paths::new(&soak, watched[0], &fabric, site.socket()).await;

    let faults = async |rng: &mut Rng| {
        use Fault::*;
        let mut faults = [Loss, Partition, UdpBlocked, Kill, Stop, Freeze];
        rng.shuffle(&mut faults);
        let on_the_network = async {
            for fault in faults {
                make(fault, &soak, (&a, &fleet), (&restarting, &mut c)).await;
                soak.until_links_work().await;
                soak.tally.until_more(&["messages delivered: Udp"]).await;
                soak.tally.count(&format!("faults: {fault:?}"));
            }
        };
        tokio::join!(on_the_network, paths.faults());
    };
    soak.run(&watched, &fleet, async || paths.storm().await, faults).await;
    fs::write(outcome, PASSED).unwrap();
}

/// Short times, so that each fault is soon felt, and a cache that is too small for the fabric.
const SETTINGS: &str = "
    connections.keepalive = '1s'
    messaging.peer_timeout = '1s'
    shutdown.timeout = '200ms'
    mesh.window = '2s'
    mesh.timeout = '500ms'
    path_cache.max_paths = 48
    path_cache.max_age = '5s'
    path_cache.negative_age = '1s'
    path_cache.snapshot_interval = '1s'
    log.level = 'error'
";

/// Each lasts until its effect has been seen.
async fn make(
    fault: Fault,
    soak: &Soak,
    (first, fleet): (&Daemon, &Fleet),
    (node, daemon): (&Node, &mut Daemon),
) {
    match fault {
        Fault::Loss => {
            let resent = async || first.metrics().await.value("weft_ud_retransmits_total", &[]);
            drop_packets(&format!("ip daddr {NETWORK} numgen random mod 100 < 5")).await;
            let enough = resent().await.map(|before| before + 5.0);
            eventually("retransmits", async || (resent().await > enough).then_some(())).await;
            tokio::join!(soak.until_links_work(), soak.until_the_largest_payload_is_echoed());
        }
        Fault::Partition => {
            // Of each node from the others, since a dial does not come from its own address.
            drop_packets(&format!("ip daddr {NETWORK}")).await;
            soak.until_silence_is_noticed().await;
        }
        Fault::UdpBlocked => {
            drop_packets("meta l4proto udp").await;
            soak.tally.until_more(&["messages delivered: Stream"]).await;
            soak.until_links_work().await;
        }
        Fault::Kill | Fault::Stop => {
            let restart = async || {
                match fault {
                    Fault::Kill => {
                        // Only a peer that has met this run can tell its death from the last goodbye.
                        eventually("both peers to meet this run", async || {
                            let paths = daemon.api().probes().await.ok()?.paths;
                            (paths.iter().filter(|it| it.answered_count > 0).count() == 2)
                                .then_some(())
                        })
                        .await;
                        daemon.kill().await;
                        fleet.until_missed(node).await;
                    }
                    _ => assert!(daemon.terminate().await.success()),
                }
                daemon.restart().await;
                daemon.api()
            };
            return node.restart(restart).await;
        }
        Fault::Freeze => {
            daemon.freeze().await;
            soak.until_silence_is_noticed().await;
            return daemon.signal(Signal::SIGCONT);
        }
    }
    nft("flush chain ip faults input").await;
}

async fn drop_packets(matching: &str) {
    nft(&format!("add rule ip faults input {matching} drop")).await;
}

async fn nft(commands: &str) {
    run(command("nft").arg(commands)).await.succeeded();
}

/// The test itself goes in, since it must reach the daemons' HTTP, and ibsim's sockets are the
/// namespace's own.
async fn run_again_in_a_namespace() {
    let mut again = command("unshare");
    again.args(["--map-root-user", "--net"]).arg(env::current_exe().unwrap());
    again.args(["--ignored", "--quiet", "--exact", thread::current().name().unwrap()]);
    again.envs(env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with("WEFT_SOAK_")));
    let outcome = tempfile::NamedTempFile::new().unwrap();
    assert!(again.env(INSIDE, outcome.path()).status().await.unwrap().success());
    assert_eq!(fs::read_to_string(outcome).unwrap(), PASSED);
}
