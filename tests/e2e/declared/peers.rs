//! Peers that the file declares.

use super::*;
use crate::messaging::node_at;

#[tokio::test]
async fn peers_follow_the_file_and_the_api_cannot_delete_them() {
    let [here, there] = [private_address(), private_address()];
    let shared = format!("[peers]\na = '{here}'\nb = '{there}'\n");
    let (mut a, _b) =
        tokio::join!(node_at("a", &here).config(&shared).start(), node_at("b", &there).start());
    let api = a.api();
    assert_eq!(error_reason(&api.peer("a").await.unwrap_err()), "PEER_NOT_FOUND");
    let peer = api.peer("b").await.unwrap();
    assert_eq!((peer.source(), peer.state()), (ResourceSource::File, PeerState::Idle));
    api.ping("b").await.unwrap();
    assert_declared_on_line(&api.delete_peer("b").await.unwrap_err(), 3);
    assert!(a.weftctl(&["peer", "list"]).await.succeeded().contains("declared"));
    assert!(a.get("/").await.1.contains("from the file"));

    a.reload_until(&format!("{shared}c = 'localhost:9'"), "peer.created").await;
    api.peer_when("c", |c| c.address == "127.0.0.1:9").await;
    a.reload_until(&format!("{shared}c = '127.0.0.2:9'"), "peer.updated").await;
    api.peer_when("c", |c| c.address == "127.0.0.2:9").await;
    a.reload_until(&shared, "peer.deleted").await;
    eventually("c to go", async || api.peer("c").await.err()).await;
    assert_eq!(api.peer("b").await.unwrap().state(), PeerState::Connected);

    restart_with(&mut a, "").await;
    assert_eq!(error_reason(&a.api().peer("b").await.unwrap_err()), "PEER_NOT_FOUND");
    let expected = ["created b", "created c", "updated c", "deleted c", "deleted b"];
    assert_eq!(changes(&a).await, expected.map(|change| format!("peer.{change}")));
}

#[tokio::test]
async fn a_peer_that_cannot_be_used_or_whose_name_is_taken_is_reported() {
    let file = "peers.far = '192.0.2.1:7461'\n";
    let daemon = node_at("a", &private_address()).config(file).start().await;
    let event = daemon.event(|event| event.kind == "peer.unusable").await;
    assert!(event.subject == "far" && event.message.contains("key"), "{event:?}");

    let (api, [made, declared]) = (daemon.api(), [private_address(), private_address()]);
    api.add_peer("b", &made).await.unwrap();
    daemon.reload_until(&format!("peers.b = '{declared}'"), "peer.name_taken").await;
    let kept = api.peer("b").await.unwrap();
    assert_eq!((kept.source(), kept.address), (ResourceSource::Api, made));
    api.delete_peer("b").await.unwrap();
    api.peer_when("b", |b| b.source() == ResourceSource::File && b.address == declared).await;
}

#[tokio::test]
async fn a_learned_peer_stays_as_it_was_when_adding_it_cannot_be_stored() {
    let [here, there] = [private_address(), private_address()];
    let caller = node_at("b", &there).config(&format!("peers.a = '{here}'"));
    let (a, b) = tokio::join!(node_at("a", &here).start(), caller.start());
    b.api().ping("a").await.unwrap();
    let fault = "CREATE TRIGGER fault BEFORE INSERT ON peers
                 BEGIN SELECT RAISE(ABORT, 'the disk hiccuped'); END";
    execute(&a, fault).await;

    let (api, elsewhere) = (a.api(), private_address());
    for name in ["b", "new"] {
        let failed = api.add_peer(name, &elsewhere).await.unwrap_err();
        assert_eq!(error_reason(&failed), "DATABASE_FAILED");
    }
    api.peer("new").await.unwrap_err();
    let kept = api.peer("b").await.unwrap();
    assert_eq!((kept.source(), kept.state()), (ResourceSource::Learned, PeerState::Connected));
    assert!(kept.learned && kept.address == there, "{kept:?}");

    execute(&a, "DROP TRIGGER fault").await;
    let added = api.add_peer("b", &elsewhere).await.unwrap();
    assert_eq!((added.source(), added.address), (ResourceSource::Api, elsewhere));
}

#[tokio::test]
async fn a_caller_does_not_get_the_messages_of_a_declared_peer_whose_host_is_unknown() {
    let here = private_address();
    // An interface that does not exist fails without a name server.
    let a = node_at("a", &here).config("peers.b = '[fe80::1%absent0]:7461'");
    let (a, other) = tokio::join!(a.start(), node_at("b", &private_address()).start());
    other.api().add_peer("a", &here).await.unwrap();
    other.api().ping("a").await.unwrap();
    a.api().send_message("b", 0, "x").await.unwrap_err();
    assert_eq!(other.api().messaging_status().await.inbox.unwrap().message_count, 0);
}
