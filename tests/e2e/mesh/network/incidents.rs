//! weft-fleet, watching real daemons over mutual TLS. eth0 is for management, and eth1 is probed.

use weft_proto::v1::{Incident, Marking};

use super::*;
use crate::harness::{Authority, Watcher};

const QUICK: [&str; 5] = [
    "nodes.interval=500ms",
    "incidents.open_after=1s",
    // Longer than the probes that a fault has lost stay in the mesh's window.
    "incidents.end_after=10s",
    "marks.after=1s",
    "marks.release_after=1s",
];
/// Several times what a mark takes with those settings.
const LONG_ENOUGH: Duration = Duration::from_secs(6);

/// weft-fleet runs on the switch.
pub(crate) struct Site {
    cluster: Cluster,
    pub(crate) fleet: Watcher,
    _authority: Authority,
}

impl Site {
    /// It soon forgets lost probes, and soon marks and releases nodes.
    pub(crate) async fn start_quick(hosts: usize) -> Self {
        Self::start(hosts, "mesh = { window = '5s', timeout = '2s' }", &QUICK).await
    }

    async fn start(hosts: usize, config: &str, settings: &[&str]) -> Self {
        let authority = Authority::new();
        let (own, client) = (authority.issue("node"), authority.issue("fleet"));
        let cluster = Cluster::start(hosts, 2, |node| {
            let node = own.serve(node).args(["--grpc", "0.0.0.0:7460"]).config(config);
            node.set("access.view", "cert:fleet").set("mesh.interfaces", "eth1")
        })
        .await;
        cluster.assert_healthy_after(20).await;
        cluster.switch.run(&["ip", "address", "add", "10.0.0.254/24", "dev", "br0"]).await;
        let [_, ca, _, cert, _, key] = client.flags();
        let own = format!(
            "nodes.list=10.0.0.[1-{hosts}] nodes.tls.server_name=node nodes.tls.ca_file={ca} \
             nodes.tls.cert_file={cert} nodes.tls.key_file={key}"
        );
        let settings = Vec::from_iter(own.split(' ').chain(settings.iter().copied()));
        let fleet = Watcher::start(&cluster.switch.entry(), &settings).await;
        Self { cluster, fleet, _authority: authority }
    }

    /// Sets the switch's end of a link, such as `n3r1`, `up` or `down`.
    pub(crate) async fn set_link(&self, link: &str, state: &str) {
        self.cluster.switch.run(&["ip", "link", "set", link, state]).await;
    }
}

pub(crate) fn is(incident: &Incident, id: &str, node: &str) -> bool {
    let diagnosis = incident.diagnosis.as_ref().unwrap();
    diagnosis.id == id && diagnosis.subject.as_ref().unwrap().node == node
}

#[tokio::test]
#[ignore = "needs network namespaces and nftables"]
async fn loss_is_remembered_and_neither_a_split_nor_the_fleets_own_outage_marks_a_node() {
    let mut site = Site::start(32, "#", &[]).await;
    let (Site { cluster, fleet, .. }, start) = (&mut site, Instant::now());
    cluster.lose(5, "iifname n5r1").await;
    cluster.lose(5, "oifname n5r1").await;
    let opened = fleet.incident(|_| true).await;
    let shown = fleet.weftctl("incident get 1").await.succeeded();
    println!("an incident after {:?}\n{shown}", start.elapsed());
    assert!(is(&opened, "path.loss", "n5") && shown.contains("probes were lost"), "{shown}");

    cluster.switch.run(&["nft", "flush chain bridge faults forward"]).await;
    join_all(cluster.fleet.daemons.iter().map(|it| it.reload("mesh.window = '6s'"))).await;
    fleet.restart(&QUICK[..3]).await;
    let ended = fleet.incident(|it| it.id == 1 && it.end_time.is_some()).await;
    fleet.restart(&QUICK).await;
    assert_eq!(fleet.incidents().await.last(), Some(&ended));
    assert!(fleet.weftctl("incident list --since 1h").await.succeeded().contains("path.loss"));

    cluster.switch.run(&["ip", "address", "del", "10.0.0.254/24", "dev", "br0"]).await;
    let blind = fleet.incident(|it| is(it, "unknown", "")).await.id;
    fleet.weftctl("incident mark n5").await.failed(3, "no recent results");
    cluster.switch.run(&["ip", "address", "add", "10.0.0.254/24", "dev", "br0"]).await;
    fleet.incident(|it| it.id == blind && it.end_time.is_some()).await;
    assert_eq!(fleet.incidents().await[0].id, blind);

    let side =
        format!("{{ {} }}", Vec::from_iter((1..=10).map(|it| format!("n{it}r1"))).join(", "));
    // The wait must outlast the seconds in which a split has reached only some paths.
    fleet.restart(&["marks.after=4s"]).await;
    cluster.lose(100, &format!("iifname {side} oifname != {side}")).await;
    cluster.lose(100, &format!("iifname != {side} oifname {side}")).await;
    fleet.incident(|it| is(it, "fabric.split", "")).await;
    tokio::time::sleep(LONG_ENOUGH).await;
    println!("{}", fleet.weftctl("incident list").await.succeeded());
    assert!(!fleet.log().contains("is marked"));
}

#[tokio::test]
#[ignore = "needs network namespaces and nftables"]
async fn ten_bad_nodes_stop_at_the_budget() {
    let site = Site::start_quick(32).await;
    for number in 1..=10 {
        site.set_link(&format!("n{number}r1"), "down").await;
        let marking = if number == 1 { Marking::Marked } else { Marking::OverBudget };
        let node = format!("n{number}");
        site.fleet.incident(|it| is(it, "link.down", &node) && it.marking() == marking).await;
    }
    println!("{}", site.fleet.weftctl("incident list").await.succeeded());
    assert_eq!(site.fleet.log().matches("is marked").count(), 1);
    let marked = site.fleet.weftctl("incident mark n1").await;
    assert!(marked.stdout.starts_with("link.down on eth1 (incident "), "{marked:?}");
    marked.failed(1, "the node is marked");
    assert_eq!(site.fleet.weftctl("incident mark n2").await.succeeded(), "");
}
