//! Nodes that have one name, as clones of an image do, and nodes of another version.

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};

use super::*;
use crate::{doctor::diagnose, fleet::Fleet};

#[tokio::test]
async fn messages_reach_only_the_peer_that_was_added_and_both_addresses_are_named() {
    let (a, b) = pair().await;
    let clone = node("b").start().await;
    let addresses = [address(&b).await, address(&clone).await];
    let names_both = |text: &str| addresses.iter().all(|address| text.contains(address));
    clone.api().add_peer("a", &address(&a).await).await.unwrap();
    for tag in 0..20 {
        let refused = clone.api().send_message("a", tag, "from the clone").await.unwrap_err();
        assert_never_arrives(&refused, Code::FailedPrecondition, "NAME_IN_USE");
        assert!(names_both(refused.message()), "{refused:?}");
        a.api().send_message("b", tag, "x").await.unwrap();
    }
    assert_eq!([inbox(&b).await.message_count, inbox(&clone).await.message_count], [20, 0]);
    for (daemon, id) in [(&a, "peer.name_shared"), (&clone, "name.shared")] {
        daemon
            .event(|event| event.kind == "peer.name_conflict" && names_both(&event.message))
            .await;
        let findings = diagnose(daemon).await.findings;
        assert!(findings.iter().any(|it| it.id == id && names_both(&it.message)), "{findings:?}");
    }
}

#[tokio::test]
async fn the_mesh_blames_a_shared_name_and_nothing_else() {
    let addresses = [(); 3].map(|()| private_address());
    let start = |name, index: usize| {
        node_at(name, &addresses[index]).set("mesh.peers", &addresses.join(",")).start()
    };
    let fleet = Fleet::new(
        <[_; 3]>::from(tokio::join!(start("a", 0), start("b", 1), start("b", 2))).into(),
    );
    for daemon in &fleet.daemons {
        let knows = async || {
            let results = daemon.api().probes().await.unwrap();
            let is_settled =
                results.unreachable_peers.iter().all(|it| it.problem.contains("named b"));
            (is_settled && !results.shared_names.is_empty()).then_some(())
        };
        eventually("the shared name", knows).await;
    }
    let shown = fleet.weftctl("mesh").await;
    assert!(shown.stdout.contains("peer.name_shared: b"), "{shown:#?}");
    assert!(addresses[1..].iter().all(|address| shown.stdout.contains(address)), "{shown:#?}");
    shown.failed(1, "the mesh has 1 suspect");
}

/// A greeting of version 1, with a name.
const OLD_GREETING: &[u8] = b"WFTB\x01\0\0\x14\x01________________\0\x01b";

#[tokio::test]
async fn a_node_of_another_version_is_refused_by_that_name_and_is_not_a_suspect() {
    let old = TcpListener::bind(private_address()).await.unwrap();
    let there = old.local_addr().unwrap().to_string();
    let _answers = tokio::spawn(async move {
        while let Ok((mut caller, _)) = old.accept().await {
            let _ = caller.write_all(OLD_GREETING).await;
            let _ = caller.read_to_end(&mut Vec::new()).await;
        }
    });
    let a = node("a").set("mesh.peers", &there).start().await;
    a.api().add_peer("b", &there).await.unwrap();
    let refused = a.api().send_message("b", 0, "x").await.unwrap_err();
    assert_never_arrives(&refused, Code::FailedPrecondition, "PEER_OTHER_VERSION");
    assert!(refused.message().contains("version 1"), "{refused:?}");

    let mut caller = TcpStream::connect(address(&a).await).await.unwrap();
    caller.write_all(OLD_GREETING).await.unwrap();
    let mut answer = [0; 8];
    in_time("a refusal", caller.read_exact(&mut answer)).await.unwrap();
    assert_eq!(&answer, b"WFTB\x02\0\0\0");

    let is_apart = |results: &GetProbeResultsResponse| results.other_version_peer_count == 1;
    eventually("the mesh", async || a.api().probes().await.ok().filter(is_apart)).await;
    assert!(a.weftctl(&["mesh"]).await.succeeded().contains("another version"));
    assert_eq!(a.metrics().await.value("weft_peers_lost_total", &[]), Some(0.0));
    assert!(a.events().await.iter().all(|event| event.kind != "peer.lost"));
}
