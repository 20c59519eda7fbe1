//! Creating, listing, pinging and deleting peers.

use super::*;
use crate::store::restart_after;

fn wanted(name: &str, address: &str) -> Peer {
    Peer { name: name.into(), address: address.into(), ..Default::default() }
}

#[tokio::test]
async fn without_an_address_every_call_says_that_messaging_is_off() {
    let daemon = Daemon::start().await;
    let api = daemon.api();
    for failure in [
        api.add_peer("", "").await.err(),
        api.peer("b").await.err(),
        api.messaging().list_peers(ListPeersRequest::default()).await.err(),
        api.delete_peer("b").await.err(),
        api.ping("b").await.err(),
        api.send_message("b", 0, "x").await.err(),
        api.receive_message().await.err(),
    ] {
        assert_fails(&failure.unwrap(), Code::FailedPrecondition, "MESSAGING_OFF");
    }
    assert_eq!(daemon.describe().await.messaging, None);
    daemon.weftctl(&["peer", "list"]).await.failed(1, "hint: start weftd with `--peer-listen");
}

#[tokio::test]
async fn a_peer_is_met_and_learns_its_caller() {
    let (a, b) = pair().await;
    let pong = a.api().ping("b").await.unwrap();
    assert!(pong.attempts >= 1 && pong.round_trip != millis(0), "{pong:?}");

    let learned = b.api().peer("a").await.unwrap();
    assert_eq!((learned.learned, learned.create_time), (true, None));
    assert_eq!((learned.state(), &learned.address), (PeerState::Connected, &address(&a).await));
    b.api().send_message("a", 0, "back").await.unwrap();

    let created = b.api().add_peer("a", &learned.address).await.unwrap();
    assert!(!created.learned && created.create_time.is_some());
    assert_eq!(created.counters.unwrap().messages_delivered, 1, "it is the same peer");
    let own = b.api().messaging_status().await;
    assert_eq!((own.peer_count, own.connected_peer_count, own.rails.len()), (1, 1, 1));
    assert_eq!((&own.rails[0].address, own.rails[0].problem.as_str()), (&own.address, ""));
}

#[tokio::test]
async fn a_bad_peer_is_refused_and_leaves_nothing() {
    let daemon = node("a").set("messaging.max_peers", "1").start().await;
    let (api, there) = (daemon.api(), private_address());
    for (peer, field) in [
        (wanted("", &there), "peer.name"),
        (wanted("a", &there), "peer.name"),
        (wanted("b'; --\n", &there), "peer.name"),
        (wanted("b", "127.0.0.1"), "peer.address"),
        (wanted("b", "127.0.0.1:0"), "peer.address"),
        (wanted("b", "0.0.0.0:7461"), "peer.address"),
        (Peer { port: "mlx5_0".into(), ..wanted("b", &there) }, "peer.port"),
    ] {
        assert_eq!(bad_field(&api.create_peer(peer, "").await.unwrap_err()), field);
    }
    assert_eq!(api.messaging_status().await.peer_count, 0);
    for failure in
        [api.peer("b").await.err(), api.delete_peer("b").await.err(), api.ping("b").await.err()]
    {
        assert_fails(&failure.unwrap(), Code::NotFound, "PEER_NOT_FOUND");
    }

    let first = api.create_peer(wanted("b", &there), "key").await.unwrap();
    let repeat = api.create_peer(wanted("b", &there), "key").await.unwrap();
    assert_eq!(repeat.create_time, first.create_time);
    let other = api.create_peer(wanted("c", &there), "key").await.unwrap_err();
    assert_eq!(bad_field(&other), "request_id");
    assert_fails(&api.add_peer("b", &there).await.unwrap_err(), Code::AlreadyExists, "NAME_TAKEN");
    let full = api.add_peer("c", &there).await.unwrap_err();
    assert_fails(&full, Code::ResourceExhausted, "LIMIT_REACHED");

    for (kind, port, code) in [
        (RouteKind::Stream, "", Code::InvalidArgument),
        (RouteKind::Verbs, "", Code::InvalidArgument),
        (RouteKind::Verbs, "absent:1", Code::FailedPrecondition),
    ] {
        let route = Some(Route { kind: kind.into(), port: port.into() });
        let ping = PingPeerRequest { name: "b".into(), route, ..Default::default() };
        assert_eq!(api.messaging().ping_peer(ping).await.unwrap_err().code(), code);
    }
}

#[tokio::test]
async fn pages_merge_created_and_learned_peers_by_name() {
    let (a, b) = pair().await;
    a.api().ping("b").await.unwrap();
    for name in ["z", "A", "c", "a0"] {
        b.api().add_peer(name, &private_address()).await.unwrap();
    }
    let (mut found, mut page_token) = (Vec::new(), String::new());
    for _ in 0..3 {
        let request = ListPeersRequest { page_size: 2, page_token };
        let page = b.api().messaging().list_peers(request).await.unwrap().into_inner();
        found.extend(page.peers.iter().map(|peer| format!("{}:{}", peer.name, peer.learned)));
        page_token = page.next_page_token;
    }
    assert_eq!(found, ["A:false", "a:true", "a0:false", "c:false", "z:false"]);
    assert_eq!(page_token, "");
}

#[tokio::test]
async fn a_peer_that_cannot_be_met_says_why() {
    let (a, b) = join(node("a").set("messaging.peer_timeout", "1s"), node("b")).await;
    a.api().add_peer("nobody", &private_address()).await.unwrap();
    let failed = a.api().send_message("nobody", 0, "x").await.unwrap_err();
    assert_never_arrives(&failed, Code::Unavailable, "PEER_UNREACHABLE");
    let peer = a.api().peer("nobody").await.unwrap();
    assert_eq!(peer.state(), PeerState::Lost);
    assert!(peer.last_error.unwrap().message.contains("refused"));
    a.event(|event| event.kind == "peer.lost" && event.subject == "nobody").await;

    b.api().add_peer("misnamed", &address(&a).await).await.unwrap();
    let failed = b.api().ping("misnamed").await.unwrap_err();
    assert_fails(&failed, Code::FailedPrecondition, "NAME_MISMATCH");
}

#[tokio::test]
async fn deleting_a_peer_fails_its_messages_and_says_goodbye() {
    let (a, b) = pair_with_full_inbox(node("a")).await;
    let held = queue(a.api(), 1, noise(FILLING)).await;
    assert_eq!(a.api().delete_peer("b").await.unwrap().messages_queued, 1);
    assert_never_arrives(&held.await.unwrap().unwrap_err(), Code::Aborted, "PEER_DELETED");
    b.event(|event| event.kind == "peer.left" && event.subject == "a").await;
    b.api().delete_peer("a").await.unwrap();
    assert_eq!(b.api().receive_message().await.unwrap().origin, "a");
}

#[tokio::test]
async fn a_peer_that_cannot_be_stored_or_restored_is_reported() {
    let mut daemon = node("a").config("").start().await;
    for name in ["b", "c"] {
        daemon.api().add_peer(name, &private_address()).await.unwrap();
    }
    daemon.reload("messaging.max_peers = 1").await;
    let fault = "CREATE TRIGGER fault BEFORE INSERT ON peers BEGIN SELECT RAISE(ABORT, 'no'); END";
    restart_after(&mut daemon, fault).await;

    let api = daemon.api();
    daemon.event(|event| event.kind == "peer.unusable" && event.subject == "c").await;
    assert_eq!(api.peer("c").await.unwrap().last_error.unwrap().reason, "PEER_UNUSABLE");
    for name in ["b", "c"] {
        api.delete_peer(name).await.unwrap();
    }
    let failed = api.add_peer("d", &private_address()).await.unwrap_err();
    assert_fails(&failed, Code::Internal, "DATABASE_FAILED");
    assert_eq!(api.messaging_status().await.peer_count, 0);
}
