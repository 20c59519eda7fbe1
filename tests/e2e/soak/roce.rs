//! A daemon on each Soft-RoCE host. They work over the second cable, whose device comes and goes,
//! and the first carries only the test's calls and half of the stock jobs.

use std::time::Duration;

use fastrand::Rng;
use weft_proto::v1::Transport;

use super::{
    Plan, Soak, Watched, heap,
    jobs::Jobs,
    node::{Node, PEER_PORT},
};
use crate::{
    harness::{Daemon, eventually, peer},
    roce::{Host, Impairment, KEY, SecondRail, here},
};

const IPS: [&str; 2] = ["203.0.113.1", "203.0.113.2"];

#[derive(Clone, Copy, Debug)]
enum Fault {
    DeviceRemoved,
    Loss,
    Partition,
}

#[tokio::test]
#[ignore = "needs the Soft-RoCE lab"]
async fn nothing_is_lost_and_nothing_grows() {
    let plan = Plan {
        length: Duration::ZERO,
        seed: 1,
        transport: Transport::Verbs,
        pause: Duration::from_millis(100),
        largest_payload: 100_000,
    };
    let plan = plan.or_from_environment();
    let _rail = SecondRail::set_up([9000, 9000]).await;
    let flags = |name, ip| {
        format!(
            "--name {name} --peer-listen {ip}:{PEER_PORT} --cluster-key-file {KEY} \
             --set messaging.ports=rxe1:1 --set messaging.peer_timeout=3s \
             --set connections.keepalive=3s"
        )
    };
    let (near_flags, far_flags) = (flags("here", IPS[0]), flags("there", IPS[1]));
    let tracer = Jobs::start_tracer();
    let near = heap::metered(plan.limit_history(Daemon::builder())).await;
    let near =
        near.args(near_flags.split(' ')).set("history.max_jobs", &Jobs::history(&plan).to_string());
    let (daemon, (mut process, _, far)) = tokio::join!(near.start(), peer::daemon_with(&far_flags));
    let (near, far) =
        (Node::steady("here", IPS[0], daemon.api()), Node::steady("there", IPS[1], far));
    let soak = Soak::new(plan, &[&near, &far]).await;
    let jobs = Jobs::new(&plan, (&daemon, tracer), &far, [peer::THERE, IPS[1]]).await;

    let faults = async |rng: &mut Rng| {
        let mut faults = vec![Fault::DeviceRemoved, Fault::Loss];
        faults.extend((!plan.is_brief()).then_some(Fault::Partition));
        rng.shuffle(&mut faults);
        for fault in faults {
            make(fault, &soak).await;
            soak.until_links_work().await;
            soak.tally.until_more(&["messages delivered: Verbs"]).await;
            jobs.run_on_the_mended_rail(&soak).await;
            soak.tally.count(&format!("faults: {fault:?}"));
        }
    };
    let watched = [Watched { node: &near, daemon: &daemon }];
    tokio::select! {
        () = soak.run(&watched, &jobs, async || {}, faults) => {}
        output = process.exited() => panic!("the second host's weftd has gone:\n{output}"),
    }
}

/// Each lasts until its effect has been seen.
async fn make(fault: Fault, soak: &Soak) {
    match fault {
        Fault::DeviceRemoved => {
            let ended = soak.tally.until_more(&["failed: DEVICE_REMOVED"]);
            // This waits for weftd to let go of the device.
            here("rdma link del rxe1").await;
            tokio::join!(ended, soak.tally.until_more(&["messages delivered: Udp"]));
            here("rdma link add rxe1 type rxe netdev eth1").await;
        }
        Fault::Loss => {
            let loss =
                Impairment::add(Host::There, "eth1", "", "loss 3% delay 1ms reorder 3%").await;
            eventually("packets to be lost", async || {
                soak.until_the_largest_payload_is_echoed().await;
                (loss.dropped().await > 0).then_some(())
            })
            .await;
            loss.remove().await;
        }
        Fault::Partition => {
            let cut = Impairment::cut("eth1").await;
            soak.until_silence_is_noticed().await;
            cut.remove().await;
        }
    }
}
