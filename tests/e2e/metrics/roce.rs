//! Ports' series from a real kernel, in the Soft-RoCE lab.

use weft_proto::v1::{Policy, PortCounters, Transport};

use super::whole_scrape;
use crate::{
    conformance::Pair,
    harness::{Daemon, eventually},
    roce::here,
};

async fn counters(daemon: &Daemon) -> Option<PortCounters> {
    let node = daemon.describe().await;
    let port = node.ports.into_iter().chain(node.unopened_ports).next()?;
    Some(PortCounters { read_time: None, ..port.counters? })
}

#[tokio::test]
#[ignore = "needs the Soft-RoCE lab"]
async fn a_pod_without_capabilities_has_the_same_counters_as_its_host() {
    let pair = Pair::start(Transport::Verbs).await;
    pair.client.connect(pair.listen(pair.listener(Policy::Accept)).await).await.unwrap();

    let script = r#"mount -t sysfs sysfs /sys && ip link set lo up &&
        exec setpriv --bounding-set=-all --inh-caps=-all "$@""#;
    let confined = ["unshare", "--net", "--mount", "sh", "-c", script, "sh"];
    // Its HTTP port would be out of reach. The API has the same readings as the metrics.
    let pod = Daemon::builder().prefix(confined).args(["--http", "off"]).start().await;
    let inside = format!("nsenter --target={} --net --mount", pod.pid());
    let files = here(&format!("{inside} ls /sys/class/infiniband/rxe0/ports/1")).await;
    assert!(files.contains("state") && !files.contains("counters"), "{files}");

    let shown = eventually("the pod's counters to be the host's", async || {
        let shown = counters(&pod).await?;
        (shown == counters(&pair.daemon).await?).then_some(shown)
    })
    .await;
    assert!(shown.sent_packets > Some(0) && shown.errors.contains_key("rcvd_seq_err"), "{shown:?}");
}

#[tokio::test]
#[ignore = "needs the Soft-RoCE lab"]
async fn each_member_of_a_bond_shows_its_carrier_and_its_losses() {
    here(
        "modprobe bonding max_bonds=0; ip link add team type bond mode balance-xor miimon 100
         for n in 0 1; do
             ip link add leg$n type veth peer name switch$n
             ip link set leg$n master team; ip link set switch$n up
         done
         ip link set team up; rdma link add rxe_team type rxe netdev team",
    )
    .await;
    let daemon = Daemon::start().await;
    // One reading is of several files, so it can have a change in one figure and not yet in the next.
    let wait_for = async |carriers: f64, gigabits: f64, expected_losses: Option<f64>| {
        eventually("the bond's members, rate and losses", async || {
            let metrics = whole_scrape(&daemon).await;
            let value = |name| metrics.value(name, &[("device", "rxe_team")]);
            let found =
                [value("weft_port_interface_carrier")?, value("weft_port_rate_bytes_per_second")?];
            assert_eq!(value("weft_port_unreadable_counters"), Some(0.0));
            let losses = [("interface", "leg1"), ("counter", "carrier_down_count")];
            let losses = metrics.value("weft_port_interface_errors_total", &losses)?;
            let has_losses = expected_losses.is_none_or(|expected| losses == expected);
            (has_losses && found == [carriers, gigabits * 1e9 / 8.0]).then_some(losses)
        })
        .await
    };
    let before = wait_for(2.0, 20.0, None).await;
    here("ip link set switch1 down").await;
    wait_for(1.0, 10.0, Some(before + 1.0)).await;
    here("ip link set switch1 up").await;
    wait_for(2.0, 20.0, Some(before + 1.0)).await;
    // Its `carrier` then cannot be read.
    here("ip link set leg1 down").await;
    wait_for(1.0, 10.0, None).await;
    let metrics = whole_scrape(&daemon).await;
    assert_eq!(metrics.value("weft_port_interface_carrier", &[("interface", "leg1")]), Some(0.0));
}
