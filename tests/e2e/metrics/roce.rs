//! Ports' series from a real kernel, in the Soft-RoCE lab.

use weft_proto::v1::{Policy, Transport};

use super::whole_scrape;
use crate::{
    conformance::Pair,
    harness::{Daemon, Metrics, eventually},
    roce::here,
};

fn counters(metrics: &Metrics) -> Vec<(&str, f64)> {
    let is_counter = |name: &str| name.contains("_total{") && !name.contains("interface");
    metrics
        .series()
        .filter(|(name, _)| name.starts_with("weft_port_") && is_counter(name))
        .collect()
}

#[tokio::test]
#[ignore = "needs the Soft-RoCE lab"]
async fn a_pod_without_capabilities_has_the_same_counters_as_its_host() {
    let pair = Pair::start(Transport::Verbs).await;
    pair.client.connect(pair.listen(pair.listener(Policy::Accept)).await).await.unwrap();

    let script = r#"mount -t sysfs sysfs /sys && ip link set lo up &&
        exec setpriv --bounding-set=-all --inh-caps=-all "$@""#;
    let confined = ["unshare", "--net", "--mount", "sh", "-c", script, "sh"];
    let pod = Daemon::builder().prefix(confined).start().await;
    let inside = format!("nsenter --target={} --net --mount", pod.pid());
    let files = here(&format!("{inside} ls /sys/class/infiniband/rxe0/ports/1")).await;
    assert!(files.contains("state") && !files.contains("counters"), "{files}");

    let address = pod.describe().await.http_address.replace(':', "/");
    let scrape = format!(
        r#"{inside} bash -c 'exec 3<>/dev/tcp/{address}; printf "GET /metrics HTTP/1.0\r\n\r\n" >&3; cat <&3'"#
    );
    let metrics = eventually("the pod's counters to be the host's", async || {
        let pods = Metrics(here(&scrape).await.split_once("\r\n\r\n")?.1.into());
        (counters(&pods) == counters(&whole_scrape(&pair.daemon).await)).then_some(pods)
    })
    .await;
    assert!(metrics.value("weft_port_packets_sent_total", &[]).unwrap() > 0.0);
    assert!(metrics.value("weft_port_errors_total", &[("counter", "rcvd_seq_err")]).is_some());
    assert_eq!(metrics.value("weft_port_unreadable_counters", &[]), Some(0.0));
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
    let wait_for = async |carriers: f64, gigabits: f64| {
        eventually("the bond's members and rate", async || {
            let metrics = whole_scrape(&daemon).await;
            let value = |name| metrics.value(name, &[("device", "rxe_team")]);
            let found =
                [value("weft_port_interface_carrier")?, value("weft_port_rate_bytes_per_second")?];
            assert_eq!(value("weft_port_unreadable_counters"), Some(0.0));
            let losses = [("interface", "leg1"), ("counter", "carrier_down_count")];
            let losses = metrics.value("weft_port_interface_errors_total", &losses);
            losses.filter(|_| found == [carriers, gigabits * 1e9 / 8.0])
        })
        .await
    };
    let before = wait_for(2.0, 20.0).await;
    here("ip link set switch1 down").await;
    assert_eq!(wait_for(1.0, 10.0).await, before + 1.0);
    here("ip link set switch1 up").await;
    wait_for(2.0, 20.0).await;
    // Its `carrier` then cannot be read.
    here("ip link set leg1 down").await;
    wait_for(1.0, 10.0).await;
    let metrics = whole_scrape(&daemon).await;
    assert_eq!(metrics.value("weft_port_interface_carrier", &[("interface", "leg1")]), Some(0.0));
}
