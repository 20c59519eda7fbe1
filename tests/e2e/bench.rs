//! Benchmarks: what they count, how they fail, and that they end. No test judges a speed.

use serde_json::Value;
use tonic::{Code, Status, Streaming};
use weft_proto::v1::{bench_service_client::BenchServiceClient, run_benchmark_response::Item, *};

use crate::{
    conformance::{Pair, assert_fails},
    harness::{Api, attempt_id, bad_field, error_reason, eventually, in_time, millis, peer},
};

pub(crate) async fn start(
    api: &Api,
    request: RunBenchmarkRequest,
) -> Result<Streaming<RunBenchmarkResponse>, Status> {
    Ok(BenchServiceClient::new(api.0.clone()).run_benchmark(request).await?.into_inner())
}

pub(crate) async fn run(
    api: &Api,
    request: RunBenchmarkRequest,
) -> Result<BenchmarkResult, Status> {
    let mut items = start(api, request).await?;
    loop {
        if let Some(Item::Result(result)) =
            in_time("a result", items.message()).await?.unwrap().item
        {
            return Ok(result);
        }
    }
}

/// A latency benchmark against a new listener, which runs until it is stopped.
async fn endless(pair: &Pair, echo: bool) -> RunBenchmarkRequest {
    let target = pair.listen(Listener { echo, ..pair.listener(Policy::Accept) }).await;
    RunBenchmarkRequest {
        kind: BenchmarkKind::Latency.into(),
        address: target.address,
        transport: pair.transport.into(),
        duration: millis(600_000),
        timeout: millis(100_000),
        ..Default::default()
    }
}

/// Runs each kind, and checks its counts against the listener's node.
async fn run_each_kind(pair: &Pair, base: &RunBenchmarkRequest, port: &str) {
    use BenchmarkKind::*;
    for (kind, size) in [(Connect, 8), (Latency, 0), (Rate, 64), (Bandwidth, 200_000)] {
        let request = RunBenchmarkRequest {
            kind: kind.into(),
            size: Some(size),
            window: Some(3),
            count: Some(10),
            ..base.clone()
        };
        let result = run(&pair.client, request).await.unwrap();
        assert_eq!((result.transport(), &*result.port), (pair.transport, port));
        assert_eq!((result.count, result.size, result.window), (10, size, 3));
        assert_eq!(result.bytes_per_second, result.per_second * size as f64);
        assert!(result.round_trip.is_some() && result.per_second > 0.0);
        assert_eq!([result.setup.is_some(), result.cycle.is_some()], [kind == Connect; 2]);

        let ours = pair.client.connection(&result.connection_id).await.unwrap();
        assert_eq!(ours.end.unwrap().cause(), EndCause::Closed);
        let theirs = pair.server.connection(&ours.peer_connection_id).await.unwrap();
        // The warm-up is one more.
        let messages = if kind == Connect { 1 } else { 11 };
        let counters = theirs.counters.unwrap();
        assert_eq!((counters.messages_received, counters.bytes_sent), (messages, messages * size));
    }
    assert_eq!(pair.server.all_listeners().await[0].counters.unwrap().accepted, 11 + 3);
}

#[tokio::test]
async fn each_kind_counts_what_the_listener_saw() {
    let pair = Pair::start(Transport::Sockets).await;
    run_each_kind(&pair, &endless(&pair, true).await, "").await;
}

#[tokio::test]
async fn a_one_way_benchmark_ends_when_the_listener_has_it_all_and_nothing_comes_back() {
    let pair = Pair::start(Transport::Sockets).await;
    let latency = RunBenchmarkRequest { one_way: true, ..endless(&pair, true).await };
    assert_eq!(bad_field(&run(&pair.client, latency.clone()).await.unwrap_err()), "one_way");

    let kind = BenchmarkKind::Bandwidth.into();
    let request = RunBenchmarkRequest { kind, count: Some(100), ..latency };
    let result = run(&pair.client, request).await.unwrap();
    assert_eq!((result.count, result.one_way, result.round_trip), (100, true, None));
    let ours = pair.client.connection(&result.connection_id).await.unwrap();
    let theirs = pair.server.connection(&ours.peer_connection_id).await.unwrap().counters.unwrap();
    assert_eq!((theirs.bytes_received, theirs.messages_sent), (110 << 20, 0));
}

#[tokio::test]
async fn weftctl_prints_a_table_or_json_when_the_time_is_up() {
    let pair = Pair::start(Transport::Sockets).await;
    let address = endless(&pair, true).await.address;
    let args = ["bench", "rate", &address, "--transport", "sockets", "--duration", "50ms"];
    let table = pair.client_weftctl(&args).await.succeeded();
    assert!(table.contains("Transport  sockets\n") && table.contains("\nround trip "), "{table}");
    let args = [&args[..], &["--size", "2KiB", "-o", "json"]].concat();
    let json: Value = serde_json::from_str(&pair.client_weftctl(&args).await.succeeded()).unwrap();
    assert_eq!(json["result"]["size"], "2048");
    assert!(json["result"]["roundTrip"]["p99"].is_string(), "{json}");
    let wide = pair.client_weftctl(&["bench", "bandwidth", &address, "--window", "65"]).await;
    wide.failed(1, "must be 1 to 64 at this size\nhint: change --window");
}

#[tokio::test]
async fn four_run_at_once_and_each_ends_with_its_caller() {
    let pair = Pair::start(Transport::Sockets).await;
    let request = endless(&pair, true).await;
    let mut running = Vec::new();
    for _ in 0..4 {
        let mut items = start(&pair.client, request.clone()).await.unwrap();
        let first = in_time("progress", items.message()).await.unwrap().unwrap().item;
        assert!(matches!(first, Some(Item::Progress(progress)) if progress.warming_up));
        running.push(items);
    }
    let refused = start(&pair.client, request.clone()).await.unwrap_err();
    assert_eq!(error_reason(&refused), "TOO_MANY_BENCHMARKS");

    drop(running);
    for connection in pair.client.settled().await {
        assert_eq!(pair.client.end(&connection.id).await.cause(), EndCause::Aborted);
    }
    let short = RunBenchmarkRequest { count: Some(1), ..request };
    assert_eq!(run(&pair.client, short).await.unwrap().count, 1);
}

#[tokio::test]
async fn a_missing_or_wrong_echo_fails_it() {
    let pair = Pair::start(Transport::Sockets).await;
    let request = endless(&pair, false).await;
    let answer_wrongly = async {
        let accepted = async || pair.server.settled().await.pop();
        let id = eventually("a connection", accepted).await.id;
        let (tag, payload) = pair.server.receive(&id).await.unwrap();
        pair.server.send(&id, tag, Vec::from_iter(payload.iter().map(|byte| !byte))).await.unwrap();
    };
    let (wrong, ()) = tokio::join!(run(&pair.client, request.clone()), answer_wrongly);
    let wrong = wrong.unwrap_err();
    assert_fails(&wrong, Code::DataLoss, "WRONG_ECHO");

    // The same timeout covers the set-up, which a busy machine may not finish in time.
    let impatient = RunBenchmarkRequest { timeout: millis(200), ..request };
    let silent = eventually("NO_ECHO", async || {
        let status = run(&pair.client, impatient.clone()).await.unwrap_err();
        (error_reason(&status) == "NO_ECHO").then_some(status)
    });
    let id = attempt_id(&silent.await);
    assert_eq!(pair.client.end(&id).await.cause(), EndCause::Aborted);
}

#[tokio::test]
async fn a_request_out_of_bounds_names_its_field() {
    let pair = Pair::start(Transport::Sockets).await;
    let good = endless(&pair, true).await;
    let refusal = async |change: fn(&mut RunBenchmarkRequest)| {
        let mut request = good.clone();
        change(&mut request);
        run(&pair.client, request).await.unwrap_err()
    };
    assert_eq!(bad_field(&refusal(|it| it.kind = 99).await), "kind");
    assert_eq!(bad_field(&refusal(|it| it.size = Some((64 << 20) + 1)).await), "size");
    assert_eq!(bad_field(&refusal(|it| it.window = Some(0)).await), "window");
    assert_eq!(bad_field(&refusal(|it| it.window = Some(1025)).await), "window");
    assert_eq!(bad_field(&refusal(|it| it.count = Some(0)).await), "count");
    assert_eq!(bad_field(&refusal(|it| (it.kind, it.count) = (1, Some(100_001))).await), "count");
    assert_eq!(bad_field(&refusal(|it| it.duration = millis(600_001)).await), "duration");
    assert_eq!(bad_field(&refusal(|it| it.port = "mlx5_0".into()).await), "port");
    assert_eq!(error_reason(&refusal(|it| it.port = "absent0:1".into()).await), "NO_DEVICE");
}

mod roce {
    use super::*;

    #[tokio::test]
    #[ignore = "needs the Soft-RoCE lab"]
    async fn an_rdma_node_is_measured_on_verbs_or_not_at_all() {
        let pair = Pair::start(Transport::Verbs).await;
        let untold = RunBenchmarkRequest { transport: 0, ..endless(&pair, true).await };
        let on_port = RunBenchmarkRequest { port: "rxe0:1".into(), ..untold.clone() };
        run_each_kind(&pair, &on_port, "rxe0:1").await;

        let tcp_only = Listener {
            name: "tcp-only".into(),
            address: format!("{}:0", peer::HERE),
            transports: vec![Transport::Sockets.into()],
            echo: true,
            ..Default::default()
        };
        let address = pair.server.listen(tcp_only).await.unwrap().address;
        let mut request = RunBenchmarkRequest { address, count: Some(1), ..untold };
        let refused = run(&pair.client, request.clone()).await.unwrap_err();
        assert_eq!(error_reason(&refused), "NOBODY_LISTENING");
        request.set_transport(Transport::Sockets);
        assert_eq!(run(&pair.client, request).await.unwrap().transport(), Transport::Sockets);
    }
}
