//! Daemons that start late, all at once, or again, and those that stop.

use futures_util::future::join_all;
use nix::sys::signal::Signal;

use super::*;

#[tokio::test]
async fn created_peers_are_back_after_a_kill_and_others_are_not() {
    let (mut a, b) = pair().await;
    let (name, port) = ("c".into(), "mlx5_1:1".into());
    let kept = Peer { name, address: private_address(), port, ..Default::default() };
    let created = a.api().create_peer(kept.clone(), "key").await.unwrap();
    a.api().add_peer("deleted", &private_address()).await.unwrap();
    a.api().delete_peer("deleted").await.unwrap();
    let learned = node("learned").start().await;
    learned.api().add_peer("a", &address(&a).await).await.unwrap();
    learned.api().ping("a").await.unwrap();
    learned.api().delete_peer("a").await.unwrap();
    a.kill().await;
    a.restart().await;

    let peers = a.api().messaging().list_peers(ListPeersRequest::default()).await.unwrap();
    let peers = peers.into_inner().peers;
    assert_eq!(peers.iter().map(|peer| &peer.name).collect::<Vec<_>>(), ["b", "c"]);
    assert_eq!(peers[1], Peer { state: PeerState::Idle.into(), ..created });
    assert_eq!(a.api().create_peer(kept, "key").await.unwrap(), peers[1]);
    a.api().send_message("b", 0, "again").await.unwrap();
    assert_eq!(b.api().receive_message().await.unwrap().data, "again");
}

#[tokio::test]
async fn a_peer_that_restarts_at_its_address_gets_a_new_session() {
    let (a, mut b) = pair().await;
    a.api().send_message("b", 0, "stored").await.unwrap();
    let old = a.api().peer("b").await.unwrap().session.unwrap().epoch;
    b.kill().await;
    let large = queue(a.api(), 1, noise(1 << 20)).await;
    metric(&a, "weft_stream_dials_failed_total", &[], 1).await;
    b.restart().await;

    large.await.unwrap().unwrap();
    assert_eq!(b.api().receive_message().await.unwrap().data, "stored");
    let message = b.api().receive_message().await.unwrap();
    assert!(message.tag == 1 && message.data == noise(1 << 20));
    let peer = a.api().peer("b").await.unwrap();
    assert_ne!(peer.session.unwrap().epoch, old);
    assert_eq!(peer.last_error.unwrap().reason, "PEER_RESTARTED");
    a.event(|event| event.kind == "peer.restarted" && event.subject == "b").await;
}

#[tokio::test]
async fn messages_wait_for_a_late_peer_while_redials_back_off() {
    let (a, there) = (node("a").start().await, private_address());
    let start = std::time::Instant::now();
    a.api().add_peer("b", &there).await.unwrap();
    let mut sends = Vec::new();
    for tag in 0..20 {
        sends.push(queue(a.api(), tag, noise(tag as usize * 1000)).await);
    }
    metric(&a, "weft_stream_dials_failed_total", &[], 8).await;
    // The least that seven waits add up to, when the first is 25 ms or more and each doubles.
    assert!(start.elapsed().as_millis() >= 2500, "{:?}", start.elapsed());
    assert_eq!(a.api().peer("b").await.unwrap().state(), PeerState::Connecting);

    let b = node_at("b", &there).start().await;
    for (tag, send) in (0..).zip(sends) {
        send.await.unwrap().unwrap();
        let message = b.api().receive_message().await.unwrap();
        assert!(message.tag == tag && message.data == noise(tag as usize * 1000), "{tag}");
    }
    assert_eq!(inbox(&b).await.used_bytes, 0);
}

#[tokio::test]
async fn nodes_that_all_dial_each_other_at_once_keep_one_session_a_pair() {
    const NAMES: [&str; 5] = ["a", "b", "c", "d", "e"];
    let addresses = NAMES.map(|_| private_address());
    let start = |(name, address): (&&str, &String)| node_at(name, address).start();
    let mut daemons = join_all(NAMES.iter().zip(&addresses).map(start)).await;
    let pairs = || (0..5).flat_map(|from| (0..5).map(move |to| (from, to))).filter(|(a, b)| a != b);
    for (from, to) in pairs() {
        daemons[from].api().add_peer(NAMES[to], &addresses[to]).await.unwrap();
    }
    // Creates dial one after another. After a restart, the first messages dial together.
    for daemon in &mut daemons {
        daemon.kill().await;
    }
    join_all(daemons.iter_mut().map(Daemon::restart)).await;

    let apis: Vec<_> = daemons.iter().map(Daemon::api).collect();
    let talk = async |(from, to): (usize, usize)| {
        for tag in 0..3 {
            apis[from].send_message(NAMES[to], tag, NAMES[from]).await.unwrap();
        }
    };
    join_all(pairs().map(talk)).await;
    for (from, to) in pairs() {
        let peer = apis[to].peer(NAMES[from]).await.unwrap();
        assert_eq!((peer.counters.unwrap().messages_received, peer.last_error), (3, None));
    }
    for api in &apis {
        let mut next = std::collections::HashMap::new();
        for _ in 0..12 {
            let message = api.receive_message().await.unwrap();
            let expected = next.entry(message.origin.clone()).or_insert(0);
            assert_eq!(message.tag, *expected);
            assert_eq!(message.data, message.origin);
            *expected += 1;
        }
    }
}

#[tokio::test]
async fn sigterm_lets_a_message_finish_and_then_says_goodbye() {
    let (mut a, b) = pair_with_full_inbox(node("a").set("shutdown.timeout", "2m")).await;
    b.api().send_message("a", 0, "unread").await.unwrap();
    let other_channel = ReceiveMessagesRequest { channel: 1, ..subscription() };
    let mut subscriber = a.api().receiver(other_channel).await.unwrap();
    let held = queue(a.api(), 1, noise(FILLING)).await;
    a.signal(Signal::SIGTERM);
    eventually("the drain", async || (a.get("/readyz").await.0 != 200).then_some(())).await;

    assert_eq!(b.api().receive_message().await.unwrap().tag, 0);
    held.await.unwrap().unwrap();
    assert_fails(&subscriber.read().await.unwrap_err(), Code::Unavailable, "STOPPING");
    assert!(a.exited().await.success());
    assert_eq!(b.api().receive_message().await.unwrap().tag, 1);
    b.event(|event| event.kind == "peer.left").await;
    assert!(!a.log().contains("cutting"));
    a.restart().await;
    assert_eq!(a.api().receive_message().await.unwrap().data, "unread");
}

#[tokio::test]
async fn a_drain_that_runs_out_of_time_still_says_goodbye() {
    let (mut a, b) = pair_with_full_inbox(node("a").set("shutdown.timeout", "100ms")).await;
    let held = queue(a.api(), 1, noise(FILLING)).await;
    assert!(a.terminate().await.success());
    held.await.unwrap().unwrap_err();
    b.event(|event| event.kind == "peer.left").await;
    assert_eq!(inbox(&b).await.message_count, 1);
}
