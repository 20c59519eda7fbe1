//! Traces that cross nodes, their sampling, the standard variables, and the log that joins them.

use serde_json::Value;
use weft_proto::v1::*;

use crate::harness::{
    Api, Builder, Collector, Daemon, attribute, eventually,
    peer::{self, HERE, THERE},
    traced,
};

fn node(name: &str) -> Builder {
    Daemon::builder().args(["--name", name, "--peer-listen", "127.0.0.1:0"])
}

fn listener(host: &str) -> Listener {
    Listener { name: "traced".into(), address: format!("{host}:0"), ..Default::default() }
}

/// Opens a listener, and gives the request that connects to it.
async fn listen(server: &Api, listener: Listener, transport: Transport) -> CreateConnectionRequest {
    let address = server.listen(listener).await.unwrap().address;
    CreateConnectionRequest { address, transports: vec![transport.into()], ..Default::default() }
}

/// Sends a message from `client` to `server` in this trace, and receives it.
async fn carry(client: &Api, server: &Api, trace: u8) -> (Route, ReceiveMessagesResponse) {
    client.add_peer("server", &server.messaging_status().await.address).await.unwrap();
    let item = SendMessageRequest { peer: "server".into(), length: Some(0), ..Default::default() };
    let sent =
        client.messaging().send_message(traced(tokio_stream::iter([item]), trace, "01")).await;
    (sent.unwrap().into_inner().route.unwrap(), server.receive_message().await.unwrap())
}

async fn assert_traces_cross(
    collector: &Collector,
    client: &Api,
    server: &Api,
    transport: Transport,
) {
    let is_verbs = transport == Transport::Verbs;
    let listener = listener(if is_verbs { HERE } else { "127.0.0.1" });
    let target = listen(server, listener.clone(), transport).await;
    let connect = async |trace| {
        client.connections().create_connection(traced(target.clone(), trace, "01")).await
    };
    let chain =
        [("client", "CreateConnection"), ("client", "weft.connect"), ("server", "weft.admit")];

    let connection = connect(1).await.unwrap().into_inner().connection.unwrap();
    assert_eq!(connection.trace_id, "01".repeat(16));
    let admit = collector.assert_chain(1, &chain).await;
    assert_eq!(attribute(&admit.attributes, "weft.listener").unwrap(), "traced");
    let id = attribute(&admit.attributes, "weft.connection.id").unwrap();
    assert_eq!(id, connection.peer_connection_id);
    let reach: &[&str] =
        if is_verbs { &["resolve_address", "resolve_route"] } else { &["tcp_connect"] };
    for (parent, steps) in [
        (&admit.parent_span_id, &[reach, &["request", "wire_up"]].concat()),
        (&admit.span_id, &vec!["decision", "wire_up"]),
    ] {
        for step in steps {
            collector.span(|span| span.parent_span_id == *parent && span.name == *step).await;
        }
    }

    let shut = Listener { policy: Policy::Reject.into(), reject_reason: "shut".into(), ..listener };
    server.update(shut, &["policy", "reject_reason"]).await.unwrap();
    connect(3).await.unwrap_err();
    for span in [collector.assert_chain(3, &chain).await, collector.named(3, "weft.connect").await]
    {
        assert!(span.status.unwrap().message.ends_with("shut"));
    }

    let (route, message) = carry(client, server, 4).await;
    let chain = [("client", "SendMessage"), ("client", "weft.send"), ("server", "weft.receive")];
    let receive = collector.assert_chain(4, &chain).await;
    let span_id: String = receive.span_id.iter().map(|byte| format!("{byte:02x}")).collect();
    assert_eq!(message.traceparent, format!("00-{}-{span_id}-01", "04".repeat(16)));
    assert_eq!(receive.status.unwrap_or_default().message, "");
    assert_eq!(route.kind(), if is_verbs { RouteKind::Verbs } else { RouteKind::Udp });
}

#[tokio::test]
async fn a_connect_and_a_message_are_each_one_trace_across_both_nodes() {
    let collector = Collector::start().await;
    let start = |name| node(name).args(["--otlp", &collector.url]).start();
    let (client, server) = tokio::join!(start("client"), start("server"));
    assert_traces_cross(&collector, &client.api(), &server.api(), Transport::Sockets).await;
}

mod roce {
    use super::*;

    #[tokio::test]
    #[ignore = "needs the Soft-RoCE lab"]
    async fn a_connect_and_a_message_are_each_one_trace_across_both_nodes() {
        peer::require_host("host1");
        let collector = Collector::start_on(HERE).await;
        let flags = |name, host| {
            format!(
                "--name {name} --otlp {} --peer-listen {host}:0 --set messaging.peer_timeout=2m \
                 --set messaging.allow_unauthenticated=true",
                collector.url
            )
        };
        let (near, far) = (flags("server", HERE), flags("client", THERE));
        let (server, (_process, _, client)) =
            tokio::join!(Daemon::builder().args(near.split(' ')).start(), peer::daemon_with(&far));
        assert_traces_cross(&collector, &client, &server.api(), Transport::Verbs).await;
    }
}

#[tokio::test]
async fn a_node_that_traces_nothing_passes_its_callers_trace_on() {
    let collector = Collector::start().await;
    let server = node("server").args(["--otlp", &collector.url]);
    let (client, server) = tokio::join!(node("client").start(), server.start());
    let target = listen(&server.api(), listener("127.0.0.1"), Transport::Sockets).await;
    client.connections().create_connection(traced(target, 1, "01")).await.unwrap();
    collector.assert_chain(1, &[("server", "weft.admit")]).await;
    carry(&client.api(), &server.api(), 3).await;
    collector.assert_chain(3, &[("server", "weft.receive")]).await;
}

#[tokio::test]
async fn a_trace_that_the_client_leaves_out_is_left_out_by_the_server_until_a_reload() {
    let collector = Collector::start().await;
    let exporting = |name| node(name).args(["--otlp", &collector.url]);
    let client = exporting("client").config("otlp.sample_ratio = 0.0");
    let (mut client, mut server) = tokio::join!(client.start(), exporting("server").start());
    let target = listen(&server.api(), listener("127.0.0.1"), Transport::Sockets).await;
    let unsampled = client.api().connect(target.clone()).await.unwrap();
    assert_eq!(unsampled.trace_id, "");
    server.api().established(&unsampled.peer_connection_id).await;

    client.reload("otlp.sample_ratio = 1.0").await;
    let sampled = client.api().connect(target).await.unwrap();
    server.api().established(&sampled.peer_connection_id).await;
    tokio::join!(client.terminate(), server.terminate());
    for (name, id) in [("weft.connect", sampled.id), ("weft.admit", sampled.peer_connection_id)] {
        let spans = collector.spans().into_iter().filter(|span| span.name == name);
        let ids = spans.map(|span| attribute(&span.attributes, "weft.connection.id").unwrap());
        assert_eq!(Vec::from_iter(ids), [id]);
    }
}

#[tokio::test]
async fn the_standard_variables_configure_the_export_and_a_bad_one_only_warns() {
    let collector = Collector::start().await;
    let daemon = Daemon::builder()
        .env("OTEL_EXPORTER_OTLP_ENDPOINT", &collector.url)
        .env("OTEL_EXPORTER_OTLP_HEADERS", "tenant=fabric")
        .env("OTEL_EXPORTER_OTLP_COMPRESSION", "gzip")
        .env("OTEL_SERVICE_NAME", "rdma")
        .env("OTEL_RESOURCE_ATTRIBUTES", "rack=7,host.name=outer,service.name=loses")
        .env("OTEL_TRACES_SAMPLER", "always_on")
        .env("OTEL_BSP_SCHEDULE_DELAY", "soon");
    let unusable = Daemon::builder()
        .env("OTEL_EXPORTER_OTLP_ENDPOINT", &collector.url)
        .env("OTEL_EXPORTER_OTLP_PROTOCOL", "http/protobuf");
    let (daemon, unusable) = tokio::join!(daemon.start(), unusable.start());
    daemon.node().get_node(traced(GetNodeRequest {}, 1, "00")).await.unwrap();
    collector.assert_chain(1, &[("outer", "GetNode")]).await;
    let resource = |key| attribute(&collector.resource(), key).unwrap();
    assert_eq!([resource("service.name"), resource("rack")], ["rdma", "7"]);
    assert_eq!(*collector.tenant.lock().unwrap(), "fabric");
    daemon.logged("ignoring OTEL_BSP_SCHEDULE_DELAY").await;
    unusable.logged("sending no traces").await;
}

#[tokio::test]
async fn a_collector_that_is_dead_or_hung_costs_a_counter_and_one_line() {
    let dead = tokio::net::TcpSocket::new_v4().unwrap();
    dead.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let hung = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let survive = async |collector| {
        let mut daemon = Daemon::builder()
            .args(["--otlp", &format!("http://{collector}")])
            .env("OTEL_BSP_MAX_QUEUE_SIZE", "16")
            .env("OTEL_EXPORTER_OTLP_TIMEOUT", "100")
            .start()
            .await;
        let target = listen(&daemon.api(), listener("127.0.0.1"), Transport::Sockets).await;
        for _ in 0..20 {
            daemon.api().connect(target.clone()).await.unwrap();
        }
        // Each connect has a call's span, two for its ends and five for their steps.
        let dropped = async || daemon.metrics().await.value("weft_spans_dropped_total", &[]);
        eventually("every span to be counted", async || dropped().await.filter(|&n| n >= 160.0))
            .await;
        assert_eq!(daemon.get("/healthz").await.0, 200);
        assert!(daemon.terminate().await.success());
        assert_eq!(daemon.log().matches("dropping spans").count(), 1, "{}", daemon.log());
    };
    tokio::join!(survive(dead.local_addr().unwrap()), survive(hung.local_addr().unwrap()));
}

#[tokio::test]
async fn json_logs_name_the_trace_on_both_nodes_without_a_collector() {
    let start = || Daemon::builder().set("log.format", "json").set("log.level", "debug").start();
    let (client, server) = tokio::join!(start(), start());
    let reject_reason = "\"}\n{\"level\":\"forged".to_owned();
    let shut = Listener { policy: Policy::Reject.into(), reject_reason, ..listener("127.0.0.1") };
    let create = CreateListenerRequest { listener: Some(shut), ..Default::default() };
    let created = server.listeners().create_listener(traced(create, 1, "01")).await.unwrap();
    let address = created.into_inner().listener.unwrap().address;
    let target = CreateConnectionRequest { address, ..Default::default() };
    client.connections().create_connection(traced(target, 3, "01")).await.unwrap_err();

    for (daemon, text, trace) in [
        (&server, "listener.created", "01"),
        (&server, "request.rejected", "03"),
        (&client, "connection.failed", "03"),
        (&client, "CreateConnection ended", "03"),
    ] {
        daemon.logged(text).await;
        let log = daemon.log();
        let lines = log.split_inclusive('\n').filter(|line| line.ends_with('\n'));
        let lines: Vec<Value> = lines.map(|line| serde_json::from_str(line).unwrap()).collect();
        assert!(
            lines.iter().all(|line| line["timestamp"].is_string() && line["level"] != "forged")
        );
        let line = lines.iter().find(|line| line.to_string().contains(text)).unwrap();
        assert_eq!(line["trace_id"], trace.repeat(16));
        assert_eq!(line["span_id"], "02".repeat(8));
    }

    let clash = Daemon::builder().set("log.format", "json");
    let failed = clash.args(["--http", &server.describe().await.http_address]).run().await;
    let line: Value = serde_json::from_str(&failed.stderr).unwrap();
    assert_eq!(line["level"], "ERROR", "{failed:?}");
}
