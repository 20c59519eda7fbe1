//! `weftctl diagnose`, and the tests that weftd runs by itself, on loopback.

use nix::sys::signal::Signal;
use serde_json::Value;
use weft_proto::v1::*;

use crate::{
    harness::{Api, Daemon, attempt_id, eventually},
    listeners::listener,
    messaging::{
        keys::{NEW, OLD, key_file},
        node, pair,
    },
    store,
};

/// Asks until the id is `expected`. A busy machine may make it `unknown` first, and nothing else.
pub(crate) async fn diagnosed(daemon: &Daemon, peer: &str, expected: &str) -> Value {
    eventually(expected, async || {
        let finished = daemon.weftctl(&["-o", "json", "diagnose", peer]).await;
        let response: Value = serde_json::from_str(&finished.stdout).expect(&finished.stderr);
        let id = response["diagnosis"]["id"].as_str().unwrap().to_owned();
        let status = [("healthy", 0), ("unknown", 3)].into_iter().find(|it| it.0 == id);
        assert_eq!(finished.code, Some(status.map_or(1, |it| it.1)), "{finished:#?}");
        assert!(id == expected || id == "unknown", "{response:#}");
        (id == expected).then_some(response)
    })
    .await
}

/// The diagnosis of a connection that fails, once its path has been tested.
pub(crate) async fn cause_of(api: &Api, id: &str) -> ExplainConnectionResponse {
    api.end(id).await;
    eventually("a test", async || {
        Some(api.explain(id).await.unwrap()).filter(|it| !it.path_steps.is_empty())
    })
    .await
}

#[tokio::test]
async fn a_node_that_is_no_peer_is_tested_without_a_listener_and_leaves_no_trace() {
    let (a, b) = tokio::join!(node("a").start(), node("b").start());
    let address = b.api().messaging_status().await.address;
    let response = diagnosed(&a, &address, "healthy").await;
    let steps = response["steps"].as_array().unwrap();
    for name in ["ask the peer", "route", "TCP", "UDP"] {
        assert!(steps.iter().any(|step| step["name"] == name), "{name}: {steps:#?}");
    }
    assert_eq!(response["report"]["remote"]["node"], "b");
    for daemon in [&a, &b] {
        assert!(daemon.api().all_listeners().await.is_empty());
        assert_eq!(daemon.api().messaging_status().await.inbox.unwrap().message_count, 0);
    }
    diagnosed(&a, "b", "healthy").await;
}

#[tokio::test]
async fn a_stopped_weftd_is_told_from_a_killed_one() {
    let (a, mut b) = pair().await;
    a.api().ping("b").await.unwrap();
    b.freeze().await;
    diagnosed(&a, "b", "peer.not_receiving").await;
    b.signal(Signal::SIGCONT);
    b.kill().await;
    let response = diagnosed(&a, "b", "peer.not_listening").await;
    assert_eq!(response["diagnosis"]["subject"]["kind"], "SUBJECT_KIND_PROGRAM");
}

#[tokio::test]
async fn another_cluster_key_is_named() {
    let files = [OLD, NEW].map(key_file);
    let keyed = |name, index: usize| {
        node(name).args(["--cluster-key-file".as_ref(), files[index].path().as_os_str()])
    };
    let (a, b) = tokio::join!(keyed("a", 0).start(), keyed("b", 1).start());
    diagnosed(&a, &b.api().messaging_status().await.address, "peer.wrong_key").await;
}

#[tokio::test]
async fn what_cannot_be_tested_is_refused_with_its_cause() {
    let (a, plain) = tokio::join!(node("a").start(), Daemon::start());
    plain.weftctl(&["diagnose", "b"]).await.failed(1, "--peer-listen");
    let own = a.api().messaging_status().await.address;
    for (arguments, text) in [
        (&["diagnose", "a"][..], "this node itself"),
        (&["diagnose", &own], "this node itself"),
        (&["diagnose", "b:0"], "no port from 1 to 65535"),
        (&["diagnose", "192.0.2.2"], "cluster key"),
        (&["diagnose", "127.0.0.2", "--port", "absent0:1"], "change --port"),
    ] {
        a.weftctl(arguments).await.failed(1, text);
    }
}

#[tokio::test]
async fn the_test_after_a_failure_stays_with_its_connection_through_a_restart() {
    let (mut a, mut b) = pair().await;
    // The next test is the 10,001st.
    let old = "INSERT INTO path_reports VALUES (1, 0, '', '', x''), (2, 0, '', '', x''),
               (10000, 0, '', '', x'')";
    store::execute(&store::database(&a), old).await;
    let host = b.api().messaging_status().await.address;
    a.api().ping("b").await.unwrap();
    let site = format!("{}:0", host.split(':').next().unwrap());
    let address = b.api().listen(listener("l", &site)).await.unwrap().address;
    let id = a.api().dial(&address).await.unwrap().id;
    b.kill().await;
    let diagnosis = cause_of(&a.api(), &id).await.diagnosis.unwrap();
    assert_eq!((&*diagnosis.id, &*diagnosis.subject.as_ref().unwrap().node), ("peer.exited", "b"));
    assert!(a.terminate().await.success());
    a.restart().await;
    let again = a.api().explain(&id).await.unwrap().diagnosis.unwrap();
    assert_eq!((again.id, again.summary), (diagnosis.id, diagnosis.summary));
    let oldest = "SELECT min(sequence) FROM path_reports";
    assert_eq!(store::number(&store::database(&a), oldest).await, 2);
}

#[tokio::test]
async fn both_ends_explain_a_rejected_request() {
    let (client, server) = tokio::join!(Daemon::start(), Daemon::start());
    let create =
        ["listener", "create", "l", "127.0.0.1:0", "--policy", "reject", "--reason", "draining"];
    server.weftctl(&create).await.succeeded();
    let address = server.api().listener("l").await.unwrap().address;
    let id = attempt_id(&client.api().dial(&address).await.unwrap_err());
    let near = client.api().explain(&id).await.unwrap();
    let far_id = near.connection.clone().unwrap().peer_connection_id;
    let far = eventually("the record", async || server.api().explain(&far_id).await.ok()).await;
    for diagnosis in [near, far].map(|it| it.diagnosis.unwrap()) {
        assert!(
            diagnosis.id == "peer.rejected" && diagnosis.summary.contains("draining"),
            "{diagnosis:?}"
        );
    }
}
