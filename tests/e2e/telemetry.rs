//! What the daemon shows to standard tools: health, reflection, metrics and traces.

use opentelemetry_proto::tonic::trace::v1::{span::SpanKind, status::StatusCode};
use tonic::{Code, Request, client::Grpc, codegen::http::uri::PathAndQuery};
use tonic_health::pb::{
    HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient,
};
use tonic_prost::ProstCodec;
use tonic_reflection::pb::v1::{
    ServerReflectionRequest, ServerReflectionResponse, server_reflection_request::MessageRequest,
    server_reflection_response::MessageResponse,
};
use weft_proto::v1::{GetNodeRequest, ListEventsRequest, WatchEventsRequest};

use crate::harness::{Collector, Daemon, attribute, eventually, traced};

const CALLS: &str = "weft_grpc_requests_total";

/// Sends a reflection request to any path. Both versions of reflection have the same messages.
async fn reflect(
    daemon: &Daemon,
    path: &str,
    request: MessageRequest,
) -> tonic::Result<MessageResponse> {
    let mut client = Grpc::new(daemon.channel());
    client.ready().await.unwrap();
    let request = ServerReflectionRequest { message_request: Some(request), ..Default::default() };
    let codec = ProstCodec::<_, ServerReflectionResponse>::default();
    let response =
        client.unary(Request::new(request), PathAndQuery::try_from(path).unwrap(), codec);
    Ok(response.await?.into_inner().message_response.unwrap())
}

#[tokio::test]
async fn the_health_service_knows_the_server_and_each_service() {
    let daemon = Daemon::start().await;
    let check = async |service: &str| {
        let request = HealthCheckRequest { service: service.into() };
        let response = HealthClient::new(daemon.channel()).check(request).await;
        response.map(|response| response.get_ref().status()).map_err(|status| status.code())
    };
    assert_eq!(check("").await, Ok(ServingStatus::Serving));
    assert_eq!(check("weft.v1.NodeService").await, Ok(ServingStatus::Serving));
    assert_eq!(check("weft.v1.Nothing").await, Err(Code::NotFound));
}

#[tokio::test]
async fn both_versions_of_reflection_describe_the_services_and_their_errors() {
    let daemon = Daemon::start().await;
    for version in ["v1", "v1alpha"] {
        let path = format!("/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo");
        let list =
            reflect(&daemon, &path, MessageRequest::ListServices(String::new())).await.unwrap();
        let MessageResponse::ListServicesResponse(list) = list else { panic!("{list:?}") };
        for name in ["weft.v1.NodeService", "grpc.health.v1.Health"] {
            assert!(list.service.iter().any(|service| service.name == name), "{list:?}");
        }
        for name in ["weft.v1.NodeService", "google.rpc.BadRequest", "google.rpc.ErrorInfo"] {
            let file =
                reflect(&daemon, &path, MessageRequest::FileContainingSymbol(name.into())).await;
            assert!(matches!(file, Ok(MessageResponse::FileDescriptorResponse(_))), "{file:?}");
        }
    }
}

#[tokio::test]
async fn http_serves_probes_and_metrics() {
    let daemon = Daemon::start().await;
    assert_eq!(daemon.get("/healthz").await, (200, "ok\n".into()));
    assert_eq!(daemon.get("/readyz").await, (200, "ok\n".into()));
    assert_eq!(daemon.get("/other").await.0, 404);
    let (metrics, version) = (daemon.metrics().await, daemon.describe().await.version);
    assert_eq!(metrics.value("weft_build_info", &[("version", &version)]), Some(1.0));
    assert_eq!(metrics.value("weft_events_total", &[("kind", "daemon.started")]), Some(1.0));
}

#[tokio::test]
async fn calls_are_counted_by_outcome_and_unknown_paths_add_no_labels() {
    let daemon = Daemon::start().await;
    for page_size in [1, 1, -1] {
        let _ =
            daemon.node().list_events(ListEventsRequest { page_size, ..Default::default() }).await;
    }
    for path in ["/invented.Service/Call", "/weft.v1.NodeService/invented"] {
        let status = reflect(&daemon, path, MessageRequest::ListServices(String::new())).await;
        assert_eq!(status.unwrap_err().code(), Code::Unimplemented);
    }

    let metrics = daemon.metrics().await;
    let list = [("service", "weft.v1.NodeService"), ("method", "ListEvents")];
    assert_eq!(metrics.value(CALLS, &[list[0], list[1], ("code", "OK")]), Some(2.0));
    assert_eq!(metrics.value(CALLS, &[list[1], ("code", "INVALID_ARGUMENT")]), Some(1.0));
    assert_eq!(metrics.value("weft_grpc_request_seconds_count", &list), Some(3.0));
    let unknown = [("method", "unknown"), ("code", "UNIMPLEMENTED")];
    assert_eq!(metrics.value(CALLS, &unknown), Some(2.0));
    assert!(!metrics.0.contains("invented"));

    drop(daemon.node().watch_events(WatchEventsRequest::default()).await.unwrap());
    let abandoned = [("method", "WatchEvents"), ("code", "CANCELLED")];
    eventually("the watch to be counted", async || daemon.metrics().await.value(CALLS, &abandoned))
        .await;
}

#[tokio::test]
async fn each_call_has_a_span_in_its_callers_trace() {
    let collector = Collector::start().await;
    let daemon =
        Daemon::builder().args(["--otlp", &collector.url, "--name", "gpu017"]).start().await;
    daemon.node().get_node(traced(GetNodeRequest {}, 9, "00")).await.unwrap();
    daemon.node().get_node(traced(GetNodeRequest {}, 8, "not hex")).await.unwrap();
    daemon.node().get_node(traced(GetNodeRequest {}, 1, "01")).await.unwrap();
    let bad = ListEventsRequest { page_size: -1, ..Default::default() };
    daemon.node().list_events(traced(bad, 3, "01")).await.unwrap_err();

    let span = collector.span(|span| span.trace_id == [1; 16]).await;
    assert_eq!(span.name, "weft.v1.NodeService/GetNode");
    assert_eq!(span.kind(), SpanKind::Server);
    assert_eq!(span.parent_span_id, [2; 8]);
    assert_eq!(attribute(&span.attributes, "rpc.method").unwrap(), "GetNode");
    assert_eq!(attribute(&span.attributes, "rpc.grpc.status_code").unwrap(), "0");
    assert_eq!(attribute(&collector.resource(), "service.name").unwrap(), "weftd");
    assert_eq!(attribute(&collector.resource(), "host.name").unwrap(), "gpu017");

    let status = collector.span(|span| span.trace_id == [3; 16]).await.status.unwrap();
    assert_eq!(status.code(), StatusCode::Error);
    assert_eq!(status.message, "page_size: must not be negative");
    assert!(
        collector.spans().iter().all(|span| span.trace_id != [9; 16] && span.trace_id != [8; 16])
    );
}

#[tokio::test]
async fn a_stream_that_the_exit_ends_still_gets_its_span() {
    let collector = Collector::start().await;
    let mut daemon = Daemon::builder().args(["--otlp", &collector.url]).start().await;
    let _watch = daemon.node().watch_events(WatchEventsRequest::default()).await.unwrap();
    daemon.terminate().await;
    let span = collector.span(|span| span.name.ends_with("/WatchEvents")).await;
    assert_eq!(attribute(&span.attributes, "rpc.grpc.status_code").unwrap(), "14");
    assert!(span.parent_span_id.is_empty());
}
