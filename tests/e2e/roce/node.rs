//! What the daemon says of a real device.

use weft_proto::v1::*;

use super::{SecondRail, here};
use crate::{
    conformance::Pair,
    doctor::{diagnose, found},
    harness::{Api, Daemon, eventually, peer},
    page::page_with,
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
    let page = page_with(&pair.daemon, "/", " over verbs on <span class=\"mono\">rxe0:1<").await;
    assert!(page.contains("<b>rxe0:1</b></td>") && page.contains(">active<"), "{page}");
}

#[tokio::test]
#[ignore = "needs the Soft-RoCE lab"]
async fn the_doctor_names_each_fault_and_what_it_asks_for_is_enough() {
    let limited = [
        "prlimit",
        "--memlock=65536:unlimited",
        "setpriv",
        "--bounding-set=-ipc_lock,-dac_override",
    ];
    let expecting = Daemon::builder().prefix(limited).config("expect.mtu = 4096");
    let pair = Pair::start_with(Transport::Verbs, expecting).await;
    let diagnosis = diagnose(&pair.daemon).await;
    let about = |diagnosis: &DiagnoseResponse, device: &str| {
        let all = found(diagnosis, &[""]).into_iter();
        all.filter(|finding| finding.contains(device)).collect::<Vec<_>>()
    };
    assert_eq!(about(&diagnosis, "rxe0"), ["expect.mtu rxe0:1", "port.small_mtu rxe0:1"]);
    let memory = diagnosis.findings.iter().find(|it| it.id == "memlock.too_low").unwrap();
    assert_eq!(memory.message, "one port needs 4194304 bytes, and the limit is 65536 bytes");
    assert!(memory.fix.contains("ulimit -l"));

    pair.daemon.reload("").await;
    here(&format!("prlimit --pid {} --memlock=4194304:", pair.daemon.pid())).await;
    let text = pair.daemon.weftctl(&["doctor", "-v", "--timeout", "60s"]).await.succeeded();
    assert!(text.contains("RoCE v2 GID 192.0.2.1 at index 1, on eth0"), "{text}");
    here("ip link add sick type dummy; rdma link add rxe_sick type rxe netdev sick").await;
    let node =
        "/dev/infiniband/$(grep -lx rxe_sick /sys/class/infiniband_verbs/*/ibdev | cut -d/ -f5)";
    for (change, finding) in [
        ("ip link set sick mtu 9000 up", "gid.link_local_only rxe_sick:1"),
        (
            "ip address add 198.51.100.1/32 dev sick; ip link set sick mtu 1500",
            "port.small_mtu rxe_sick:1",
        ),
        ("ip link set sick down", "port.lost rxe_sick:1"),
        (&format!("ip link set sick up; chmod 0 {node}"), "device.no_access rxe_sick"),
        (&format!("rm {node}"), "device.no_node rxe_sick"),
    ] {
        here(change).await;
        let only =
            async || (about(&diagnose(&pair.daemon).await, "sick") == [finding]).then_some(());
        eventually(finding, only).await;
    }
    let target = pair.listen(pair.listener(Policy::Accept)).await;
    pair.client.connect(target).await.unwrap();
    drop(pair);
    here("timeout 60 rdma link del rxe_sick; ip link del sick").await;
}

#[tokio::test]
#[ignore = "needs the Soft-RoCE lab"]
async fn an_ignored_device_is_not_opened_for_a_listener_a_connection_or_messaging() {
    SecondRail::set_up([1500, 1500]).await;
    // rdma_cm can miss an ARP reply on a busy machine, so this has the hosts know each other.
    here("echo >/dev/udp/203.0.113.2/9").await;
    let builder = Daemon::builder().config("ports.ignore = 'rxe1'");
    let builder = builder.args(["--peer-listen", "192.0.2.1:0"]);
    let daemon = builder.set("messaging.allow_unauthenticated", "true").start().await;
    let (near, (_process, _, far)) = (daemon.api(), peer::daemon_with("").await);
    let connect = async |server: &Api, client: &Api, name: &str, host: &str| {
        let listener = Listener {
            name: name.into(),
            address: format!("{host}:0"),
            policy: Policy::Accept.into(),
            ..Listener::default()
        };
        let address = server.listen(listener).await.unwrap().address;
        let address = address.replace("0.0.0.0", "203.0.113.1");
        let request = CreateConnectionRequest { address, ..Default::default() };
        client.connect(request).await.ok().map(|connection| connection.transport())
    };
    assert_eq!(connect(&near, &far, "first", "192.0.2.1").await, Some(Transport::Verbs));
    assert_eq!(connect(&near, &far, "second", "203.0.113.1").await, Some(Transport::Sockets));
    assert_eq!(connect(&far, &near, "second", "203.0.113.2").await, Some(Transport::Sockets));
    let uses = |diagnosis: DiagnoseResponse| {
        let says = |it: &&PassedCheck| it.message.starts_with("messaging uses GID");
        diagnosis.passed.iter().find(says).map(|it| format!("{} {}", it.subject, it.message))
    };
    let used = eventually("a rail", async || uses(diagnose(&daemon).await)).await;
    assert!(used.starts_with("rxe0:1") && used.contains("192.0.2.1"), "{used}");
    assert_eq!(connect(&near, &far, "any", "0.0.0.0").await, Some(Transport::Sockets));
    let contexts = async || here("rdma resource show ctx").await;
    let open = contexts().await;
    assert!(open.contains("dev rxe0 ") && !open.contains("dev rxe1 "), "{open}");
    here("timeout 60 rdma link del rxe0; rdma link add rxe0 type rxe netdev eth0").await;
    assert!(!contexts().await.contains("dev rxe1 "));

    daemon.reload("").await;
    assert_eq!(connect(&far, &near, "again", "203.0.113.2").await, Some(Transport::Verbs));
    assert!(contexts().await.contains("dev rxe1 "));
    daemon.reload("ports.ignore = 'rxe1'").await;
    eventually("rxe1 to close", async || (!contexts().await.contains("dev rxe1 ")).then_some(()))
        .await;
}
