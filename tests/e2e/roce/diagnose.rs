//! Faults of the second rail, as `diagnose`, `connection explain` and `bench` name them.

use weft_proto::v1::*;

use super::{KEY, SecondRail, assert_echoes, here, listener, target, there};
use crate::{
    diagnose::{cause_of, diagnosed},
    harness::{
        Api, Daemon, attempt_id, noise,
        peer::{self, HERE, Remote, THERE},
    },
};

const ECHO: &str = "203.0.113.2:7471";

/// `there` is a peer of `here`, and echoes on the second rail.
async fn hosts(mtus: [u32; 2]) -> (Daemon, Api, Remote) {
    SecondRail::set_up(mtus).await;
    let flags =
        |name, ip| format!("--name {name} --peer-listen {ip}:7461 --cluster-key-file {KEY}");
    let near = Daemon::builder().args(flags("here", HERE).split(' '));
    let far = flags("there", THERE);
    let (daemon, (process, _, far)) = tokio::join!(near.start(), peer::daemon_with(&far));
    far.listen(listener("echo", ECHO)).await.unwrap();
    daemon.api().add_peer("there", &format!("{THERE}:7461")).await.unwrap();
    daemon.api().ping("there").await.unwrap();
    (daemon, far, process)
}

/// Drops what arrives at the second host's eth1, in place of the last rule.
async fn drop_there(matching: &str) {
    there(&format!(
        "nft flush ruleset
         nft add table ip faults
         nft 'add chain ip faults in {{ type filter hook prerouting priority -500; }}'
         nft 'add rule ip faults in iifname eth1 {matching} drop'"
    ))
    .await;
}

async fn id_of_cause(daemon: &Daemon, connection: &str) -> String {
    cause_of(&daemon.api(), connection).await.diagnosis.unwrap().id
}

#[tokio::test]
#[ignore = "needs the Soft-RoCE lab"]
async fn a_clear_rail_a_black_hole_and_a_firewall_are_told_apart() {
    let (daemon, far, _process) = hosts([9000, 9000]).await;
    let near = daemon.api();
    let clear = diagnosed(&daemon, "there", "healthy").await;
    assert_eq!(clear["report"]["rails"][1]["datagrams"]["sizes"][5]["size"], 4096, "{clear:#}");
    assert!(far.settled().await.is_empty() && near.settled().await.is_empty());

    let id = assert_echoes(&near, target(ECHO, Transport::Verbs)).await.id;
    drop_there("meta length > 1500").await;
    // The send may or may not end before its connection does.
    let _ = near.send(&id, 0, noise(8000)).await;
    let hole = diagnosed(&daemon, "there", "path.mtu").await;
    assert!(
        hole["diagnosis"]["summary"].as_str().unwrap().contains("of 1400 bytes pass"),
        "{hole:#}"
    );
    assert!(["path.mtu", "unknown"].contains(&&*id_of_cause(&daemon, &id).await));

    drop_there("udp dport 4791").await;
    let request = CreateConnectionRequest {
        timeout: crate::harness::millis(3000),
        ..target(ECHO, Transport::Verbs)
    };
    let id = attempt_id(&near.connect(request).await.unwrap_err());
    diagnosed(&daemon, "there", "path.roce_blocked").await;
    assert!(["path.roce_blocked", "unknown"].contains(&&*id_of_cause(&daemon, &id).await));
}

#[tokio::test]
#[ignore = "needs the Soft-RoCE lab"]
async fn differing_mtus_the_peers_link_and_this_nodes_address_are_each_named() {
    let (daemon, _far, _process) = hosts([9000, 1500]).await;
    let near = daemon.api();
    diagnosed(&daemon, "there", "path.mtu").await;
    let id = assert_echoes(&near, target(ECHO, Transport::Verbs)).await.id;
    let explained = near.explain(&id).await.unwrap();
    assert!(explained.remarks.iter().any(|it| it.title == "The MTUs differ"), "{explained:#?}");

    here("ip address del 203.0.113.1/24 dev eth1").await;
    // It fails at once, or with its connection.
    let _ = near.send(&id, 0, "ping").await;
    assert_eq!(id_of_cause(&daemon, &id).await, "address.changed");

    here("ip address add 203.0.113.1/24 dev eth1").await;
    there("ip link set eth1 down").await;
    let subject = &diagnosed(&daemon, "there", "link.down").await["diagnosis"]["subject"];
    assert_eq!([&subject["node"], &subject["port"]], ["there", "rxe1:1"]);
}
