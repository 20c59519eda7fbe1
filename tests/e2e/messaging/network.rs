//! Faults in the network, made with nftables in a namespace that has only its own loopback.

use std::fs;

use super::*;
use crate::harness::Namespace;

/// With one segment to a packet, rules see single datagrams, and not offloaded batches.
const SET_UP: &str = "ip link set lo up mtu 9000 gso_max_segs 1 && nft add table inet faults && \
                      nft 'add chain inet faults input { type filter hook input priority 0; }'";

impl Namespace {
    async fn pair(&self, mtu: &str) -> (Daemon, Daemon) {
        let node = |name| self.inside(node(name)).set("messaging.udp_mtu", mtu);
        join(node("a"), node("b")).await
    }

    async fn nft(&self, words: &str) -> String {
        self.run(&["nft", words]).await
    }

    /// Drops the datagrams that match.
    async fn drop_udp(&self, matching: &str) {
        self.nft(&format!("add rule inet faults input meta l4proto udp {matching} counter drop"))
            .await;
    }

    /// How many packets have been dropped, and their bytes.
    async fn dropped(&self) -> (u64, u64) {
        let rules = self.nft("list ruleset").await;
        let words: Vec<_> = rules.split_once("counter").unwrap().1.split_whitespace().collect();
        (words[1].parse().unwrap(), words[3].parse().unwrap())
    }

    /// How many ends of established TCP connections there are.
    fn tcp_ends(&self) -> usize {
        let table = fs::read_to_string(format!("/proc/{}/net/tcp", self.pid())).unwrap();
        table.lines().filter(|line| line.split_whitespace().nth(3) == Some("01")).count()
    }

    async fn heal(&self) {
        self.nft("flush chain inet faults input").await;
    }
}

fn route(peer: &Peer) -> Option<RouteKind> {
    Some(peer.session.as_ref()?.route.as_ref()?.kind())
}

#[tokio::test]
#[ignore = "needs a network namespace and nftables"]
async fn messages_up_to_the_limit_arrive_at_five_percent_loss() {
    let network = Namespace::new(SET_UP).await;
    network.drop_udp("numgen random mod 100 < 5").await;
    let (a, b) = network.pair("1472").await;
    for length in [0, 1, 1400, 1473, 100_000, 8 << 20, 64 << 20] {
        let payload = noise(length);
        a.api().send_message("b", 0, payload.clone()).await.unwrap();
        assert!(b.api().receive_message().await.unwrap().data == payload, "{length}");
    }
    let (packets, bytes) = network.dropped().await;
    assert!(packets > 1000 && bytes / packets <= 1500, "{packets} packets, {bytes} bytes");
    // Of about 53,000 packets, only those that were lost go again.
    let retransmits = a.api().peer("b").await.unwrap().counters.unwrap().retransmits;
    assert!((1000..15_000).contains(&retransmits), "{retransmits}");
}

#[tokio::test]
#[ignore = "needs a network namespace and nftables"]
async fn when_udp_is_blocked_midway_the_rest_takes_the_stream_and_later_moves_back() {
    let network = Namespace::new(SET_UP).await;
    let (a, b) = network.pair("1472").await;
    // The quota runs out in the middle of the tenth message.
    network.drop_udp("quota over 2500 kbytes").await;
    let length = |tag: u64| 256_000 + tag as usize;
    let mut routes = Vec::new();
    for tag in 0..20 {
        routes.push(a.api().send_message("b", tag, noise(length(tag))).await.unwrap().kind());
    }
    assert!(routes.contains(&RouteKind::Udp) && routes[19] == RouteKind::Stream, "{routes:?}");
    let session = a.api().peer("b").await.unwrap().session.unwrap();
    assert_eq!(session.fallback_reason, "datagrams went unanswered over udp");
    assert_eq!((session.paths[0].state(), session.mtu), (PeerPathState::Silent, 0));
    assert!(a.weftctl(&["peer", "list"]).await.succeeded().contains("fallback"));
    a.event(|event| event.message == "moved from udp to stream").await;

    network.heal().await;
    let mut sent = 20;
    eventually("UDP to be used again", async || {
        let route = a.api().send_message("b", sent, noise(length(sent))).await.unwrap();
        sent += 1;
        (route.kind() == RouteKind::Udp).then_some(())
    })
    .await;
    a.event(|event| event.message == "moved from stream to udp").await;
    let peer = a.api().peer_when("b", |peer| route(peer) == Some(RouteKind::Udp)).await;
    assert_eq!((peer.session.unwrap().fallback_reason.as_str(), peer.last_error), ("", None));

    assert_eq!(inbox(&b).await.message_count, sent);
    for tag in 0..sent {
        let message = b.api().receive_message().await.unwrap();
        assert_eq!((message.tag, u64::from(message.sequence)), (tag, tag));
        assert!(message.data == noise(length(tag)), "{tag}");
    }
}

#[tokio::test]
#[ignore = "needs a network namespace and nftables"]
async fn a_benchmark_fails_when_udp_is_blocked_midway() {
    let network = Namespace::new(SET_UP).await;
    let node = |name| network.inside(node(name)).set("messaging.echo", "true");
    let (a, _b) = join(node("a"), node("b")).await;
    network.drop_udp("quota over 100 kbytes").await;
    let endless = RunBenchmarkRequest { count: None, ..bench::request("b") };
    let status = crate::bench::run(&a.api(), endless).await.unwrap_err();
    assert_fails(&status, Code::FailedPrecondition, "WRONG_ROUTE");
}

#[tokio::test]
#[ignore = "needs a network namespace and nftables"]
async fn two_nodes_that_need_a_stream_at_once_keep_one() {
    let network = Namespace::new(SET_UP).await;
    network.drop_udp("").await;
    let (a, b) = network.pair("1472").await;
    b.api().peer_when("a", |peer| peer.session.is_some()).await;
    let talk = async |daemon: &Daemon, name| {
        for tag in 0..5 {
            let route = daemon.api().send_message(name, tag, noise(100_000)).await.unwrap();
            let message = daemon.api().receive_message().await.unwrap();
            assert_eq!((route.kind(), message.tag), (RouteKind::Stream, tag));
        }
    };
    tokio::join!(talk(&a, "b"), talk(&b, "a"));
    eventually("one stream", async || (network.tcp_ends() == 2).then_some(())).await;
}

#[tokio::test]
#[ignore = "needs a network namespace and nftables"]
async fn a_link_that_drops_large_datagrams_is_named_as_a_black_hole() {
    let network = Namespace::new(SET_UP).await;
    network.drop_udp("ip length > 1500").await;
    let (a, b) = network.pair("4096").await;
    for length in [1000, 1400, 1452, 1453, 4000, 4096, 4097, 1 << 20] {
        a.api().send_message("b", 0, noise(length)).await.unwrap();
        assert!(b.api().receive_message().await.unwrap().data == noise(length), "{length}");
    }
    let path = eventually("the black hole to be found", async || {
        a.api().send_message("b", 0, "in use").await.unwrap();
        let session = a.api().peer("b").await.unwrap().session.unwrap();
        session.paths.into_iter().find(|path| path.black_hole)
    });
    let path = path.await;
    assert_eq!((path.negotiated_mtu, path.mtu), (4096, 1452));
    a.event(|event| event.kind == "peer.black_hole" && event.subject == "b").await;
    let shown = a.weftctl(&["peer", "get", "b"]).await.succeeded();
    assert!(shown.contains("1452 (black hole: datagrams of 4096 bytes vanish"), "{shown}");
}

#[tokio::test]
#[ignore = "needs a network namespace and nftables"]
async fn an_exposed_node_keeps_its_key_and_an_open_one_keeps_to_loopback() {
    let network = Namespace::new(SET_UP).await;
    let keys = keys::key_file(keys::OLD);
    let file = format!("[messaging]\nlisten = '0.0.0.0:0'\nkey_file = {:?}", keys.path());
    let exposed = network.inside(Daemon::builder().config(&file)).start().await;
    let event = exposed.reload("messaging.listen = '127.0.0.1:0'").await;
    assert!(
        event.kind == "settings.reload_failed" && event.message.contains("0.0.0.0"),
        "{event:?}"
    );
    assert_eq!(exposed.api().messaging_status().await.key_ids, [1]);

    let open = network.inside(node("a")).start().await;
    let refused = open.api().add_peer("b", "192.0.2.1:7461").await.unwrap_err();
    assert_fails(&refused, Code::FailedPrecondition, "KEY_REQUIRED");
}
