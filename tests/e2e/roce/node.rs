//! What the daemon says of a real device.

use weft_proto::v1::*;

use super::here;
use crate::{
    conformance::Pair,
    harness::{Daemon, eventually},
};

async fn first_port(daemon: &Daemon) -> Port {
    let is_read = |port: &Port| port.name == "rxe0:1" && port.counters.is_some();
    eventually("the port", async || daemon.describe().await.ports.into_iter().find(is_read)).await
}

#[tokio::test]
#[ignore = "needs the Soft-RoCE lab"]
async fn the_node_shows_its_port_and_the_kernels_counters() {
    let pair = Pair::start(Transport::Verbs).await;
    let port = first_port(&pair.daemon).await;
    assert_eq!((port.link_layer(), port.active, port.mtu), (LinkLayer::Ethernet, true, 1024));
    assert_eq!((port.state(), &*port.physical_state), (PortState::Active, "LinkUp"));
    assert!(port.rate_mbps > 0, "{port:?}");
    assert!(pair.daemon.describe().await.transports.iter().all(|transport| transport.available));

    pair.client.connect(pair.listen(pair.listener(Policy::Accept)).await).await.unwrap();
    let labels = [("device", "rxe0"), ("port", "1")];
    let (sent, metrics) = eventually("the kernel's count of packets", async || {
        let metrics = pair.daemon.metrics().await;
        let sent = here("cat /sys/class/infiniband/rxe0/ports/1/hw_counters/sent_pkts").await;
        let sent: u64 = sent.trim().parse().unwrap();
        let shown = metrics.value("weft_port_packets_sent_total", &labels);
        (shown == Some(sent as f64)).then_some((sent, metrics))
    })
    .await;
    assert!(sent > port.counters.unwrap().sent_packets.unwrap());
    assert!(metrics.value("weft_port_errors_total", &[("counter", "rcvd_seq_err")]).is_some());
    assert!(metrics.value("weft_process_locked_memory_bytes", &[]).unwrap() > 1e6);
}
