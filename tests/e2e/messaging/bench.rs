//! Benchmarks against a peer: what they count, and how they fail. No test judges a speed.

use super::*;
use crate::bench::{run, start};

async fn echoing_pair() -> (Daemon, Daemon) {
    let echoing = |name| node(name).set("messaging.echo", "true");
    join(echoing("a"), echoing("b")).await
}

pub(crate) fn request(peer: &str) -> RunBenchmarkRequest {
    RunBenchmarkRequest {
        kind: BenchmarkKind::Latency.into(),
        peer: peer.into(),
        count: Some(10),
        duration: millis(600_000),
        timeout: millis(100_000),
        ..Default::default()
    }
}

#[tokio::test]
async fn a_benchmark_counts_what_the_peer_saw_and_names_its_route() {
    let (a, b) = echoing_pair().await;
    let large = RunBenchmarkRequest { size: Some(200_000), window: Some(3), ..request("b") };
    let result = run(&a.api(), large).await.unwrap();
    assert_eq!((result.count, &*result.peer), (10, "b"));
    assert_eq!(result.route.unwrap().kind(), RouteKind::Udp);
    // One more to warm up, and two that ask for the route.
    assert_eq!(b.api().peer("a").await.unwrap().counters.unwrap().messages_received, 13);
    assert_eq!((inbox(&a).await.message_count, inbox(&b).await.message_count), (0, 0));

    let table = a.weftctl(&["bench", "rate", "--peer", "b", "--count", "500"]).await.succeeded();
    assert!(table.contains("Peer       b\n") && table.contains("Route      udp\n"), "{table}");
}

#[tokio::test]
async fn a_peer_echoes_only_while_its_setting_is_on() {
    let (a, b) = join(node("a"), node("b").config("")).await;
    a.api().ping("b").await.unwrap();
    let impatient = RunBenchmarkRequest { timeout: millis(100), ..request("b") };
    // The same timeout covers a send, which a busy machine may not finish in time.
    let meets_silence = async || {
        let status = run(&a.api(), impatient.clone()).await.err()?;
        let is_silence = error_reason(&status) == "NO_ECHO";
        (is_silence && inbox(&b).await.message_count > 0).then_some(status)
    };
    assert!(eventually("NO_ECHO", meets_silence).await.message().contains("messaging.echo"));
    b.reload("messaging.echo = true").await;
    assert_eq!(run(&a.api(), request("b")).await.unwrap().count, 10);
    b.reload("messaging.echo = false").await;
    eventually("NO_ECHO again", meets_silence).await;
}

#[tokio::test]
async fn a_benchmark_whose_caller_goes_leaves_no_echo_in_the_inbox() {
    let (a, b) = echoing_pair().await;
    let endless = RunBenchmarkRequest { count: None, window: Some(64), ..request("b") };
    let running = start(&a.api(), endless).await.unwrap();
    a.api().peer_when("b", |peer| peer.counters.unwrap().messages_received > 100).await;
    drop(running);
    let is_idle = |peer: &Peer| peer.counters.unwrap().messages_queued == 0;
    a.api().peer_when("b", is_idle).await;
    b.api().peer_when("a", is_idle).await;
    eventually("an empty inbox", async || (inbox(&a).await.message_count == 0).then_some(())).await;
}

#[tokio::test]
async fn a_benchmark_refuses_another_route_and_what_is_for_listeners() {
    let (a, _b) = echoing_pair().await;
    let refusal = async |change: fn(&mut RunBenchmarkRequest)| {
        let mut request = request("b");
        change(&mut request);
        run(&a.api(), request).await.unwrap_err()
    };
    let on_udp = refusal(|it| it.set_transport(Transport::Verbs)).await;
    assert_fails(&on_udp, Code::FailedPrecondition, "WRONG_ROUTE");
    assert_fails(&refusal(|it| it.peer = "c".into()).await, Code::NotFound, "PEER_NOT_FOUND");
    assert_eq!(bad_field(&refusal(|it| it.set_kind(BenchmarkKind::Connect)).await), "kind");
    assert_eq!(bad_field(&refusal(|it| it.address = "127.0.0.1:1".into()).await), "address");
}
