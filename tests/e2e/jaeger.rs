//! Traces in a real Jaeger.
//!
//! conda-forge's Jaeger is older than its OTLP receiver, so the spans reach it in Zipkin's format.
//! `traces::otel_tui_` tests that receiver.

use std::process::Stdio;

use opentelemetry_proto::tonic::trace::v1::Span;
use serde_json::{Map, Value, json};
use tokio::net::TcpStream;
use weft_proto::v1::*;

use crate::harness::{Collector, Daemon, attribute, command, eventually, http, reserve_port};

fn in_zipkins_format(span: &Span, node: &str) -> Value {
    let hex = |id: &[u8]| String::from_iter(id.iter().map(|byte| format!("{byte:02x}")));
    let tag = |key: &String| (key.clone(), attribute(&span.attributes, key).into());
    json!({
        "traceId": hex(&span.trace_id),
        "id": hex(&span.span_id),
        "parentId": (!span.parent_span_id.is_empty()).then(|| hex(&span.parent_span_id)),
        "name": span.name,
        "timestamp": span.start_time_unix_nano / 1000,
        // Both ends are rounded alike, so that no span outlasts its parent.
        "duration": span.end_time_unix_nano / 1000 - span.start_time_unix_nano / 1000,
        "localEndpoint": { "serviceName": node },
        "tags": Map::from_iter(span.attributes.iter().map(|it| tag(&it.key))),
    })
}

#[tokio::test]
#[ignore = "needs Jaeger"]
async fn jaeger_finds_a_connection_by_its_id_and_joins_both_nodes_spans() {
    let ports = [reserve_port(), reserve_port()];
    let [spans_at, query_at] = ports.each_ref().map(|it| it.local_addr().unwrap().to_string());
    let mut jaeger = command("jaeger-all-in-one");
    jaeger.arg(format!("--collector.zipkin.host-port={spans_at}"));
    jaeger.arg(format!("--query.http-server.host-port={query_at}"));
    let unused = "admin.http. collector.grpc-server. collector.http-server. http-server. \
        query.grpc-server. processor.jaeger-binary.server- processor.jaeger-compact.server- \
        processor.zipkin-compact.server-";
    jaeger.args(unused.split(' ').map(|flag| format!("--{flag}host-port=127.0.0.1:0")));
    let _jaeger = jaeger.env("JAEGER_DISABLED", "true").stderr(Stdio::null()).spawn().unwrap();

    let collector = Collector::start().await;
    let start = |name| Daemon::builder().args(["--name", name, "--otlp", &collector.url]).start();
    let (mut client, mut server) = tokio::join!(start("gpu001"), start("gpu002"));
    let listener =
        Listener { name: "in".into(), address: "127.0.0.1:0".into(), ..Default::default() };
    let address = server.api().listen(listener).await.unwrap().address;
    let target = CreateConnectionRequest { address, ..Default::default() };
    let id = client.api().connect(target).await.unwrap().peer_connection_id;
    server.api().established(&id).await;
    tokio::join!(client.terminate(), server.terminate());

    for address in [&spans_at, &query_at] {
        eventually("Jaeger to listen", async || TcpStream::connect(address).await.ok()).await;
    }
    let spans = collector.spans();
    let all = spans.iter().map(|it| in_zipkins_format(it, &collector.node_of(it).unwrap()));
    assert_eq!(http::post_json(&spans_at, "/api/v2/spans", &all.collect()).await, 202);

    let admit = collector.span(|span| span.name == "weft.admit").await;
    let sent = spans.iter().filter(|span| span.trace_id == admit.trace_id).count();
    let search = format!("/api/traces?service=gpu002&tag=weft.connection.id:{id}");
    let trace = eventually("Jaeger to have the whole trace", async || {
        let found: Value = serde_json::from_str(&http::get(&query_at, &search).await.1).unwrap();
        let trace = found["data"][0].clone();
        (trace["spans"].as_array()?.len() == sent).then_some(trace)
    })
    .await;
    assert_eq!(trace["processes"].as_object().unwrap().len(), 2, "{trace:#}");
    let spans = trace["spans"].as_array().unwrap();
    let roots = spans.iter().filter(|span| span["references"] == json!([]));
    let roots = Vec::from_iter(roots.map(|span| &span["operationName"]));
    assert_eq!(roots, ["weft.v1.ConnectionService/CreateConnection"]);
    // Ends are not compared, since the server's side may well outlast the client's.
    for span in spans {
        for reference in span["references"].as_array().unwrap() {
            let parent = spans.iter().find(|it| it["spanID"] == reference["spanID"]).unwrap();
            assert!(parent["startTime"].as_u64() <= span["startTime"].as_u64(), "{trace:#}");
        }
    }
}
