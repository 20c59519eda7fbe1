//! Traces that cross nodes, their sampling, the standard variables, and the log that joins them.

use std::{fs, path::Path, process::Stdio};

use serde_json::Value;
use tempfile::NamedTempFile;
use weft_proto::v1::*;

use crate::harness::{
    Api, Authority, Builder, Collector, Daemon, attribute, command, eventually,
    peer::{self, HERE, THERE},
    reserve_port, traced,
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

const CA: &str = "OTEL_EXPORTER_OTLP_CERTIFICATE";
const CERT: &str = "OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE";
const KEY: &str = "OTEL_EXPORTER_OTLP_CLIENT_KEY";

/// A daemon that exports to `collector`, and whose system trusts only the authorities in `roots`.
fn exporting(collector: &Collector, roots: &Path) -> Builder {
    let daemon = Daemon::builder().args(["--otlp", &collector.url]);
    daemon.env("SSL_CERT_FILE", roots).env("SSL_CERT_DIR", "")
}

#[tokio::test]
async fn https_trusts_the_systems_authorities_or_only_the_given_ones() {
    let (ours, theirs) = (Authority::new(), Authority::new());
    let (right, wrong) = (ours.issue("127.0.0.1"), theirs.issue("127.0.0.1"));
    let collector = Collector::start_with_tls(&right, false).await;
    let mutual = Collector::start_with_tls(&right, true).await;
    let call = async |daemon: Builder, trace| {
        let daemon = daemon.start().await;
        daemon.node().get_node(traced(GetNodeRequest {}, trace, "01")).await.unwrap();
        daemon
    };
    let specific = "OTEL_EXPORTER_OTLP_TRACES_CERTIFICATE";
    let (_system, _given, _known, misled, nameless) = tokio::join!(
        call(exporting(&collector, &right.ca), 1),
        call(exporting(&collector, &wrong.ca).env(CA, &wrong.ca).env(specific, &right.ca), 3),
        call(exporting(&mutual, &right.ca).env(CERT, &right.cert).env(KEY, &right.key), 4),
        call(exporting(&collector, &right.ca).env(CA, &wrong.ca), 5),
        call(exporting(&mutual, &right.ca), 6),
    );
    for (collector, trace) in [(&collector, 1), (&collector, 3), (&mutual, 4)] {
        collector.named(trace, "GetNode").await;
    }
    misled.logged("no trusted authority signed the collector's certificate; set OTEL_").await;
    nameless.logged("dropping spans").await;
    let spans = [collector.spans(), mutual.spans()].concat();
    assert!(spans.iter().all(|span| span.trace_id != [5; 16] && span.trace_id != [6; 16]));
}

#[tokio::test]
async fn an_unusable_certificate_file_is_named_at_the_start() {
    let authority = Authority::new();
    let (own, other) = (authority.issue("127.0.0.1"), authority.issue("other"));
    let collector = Collector::start_with_tls(&own, false).await;
    let (daemon, missing) = (|| exporting(&collector, &own.ca), own.ca.with_extension("missing"));
    for (daemon, error) in [
        (daemon().env(CA, &missing), format!("{CA}: {}: No such file", missing.display())),
        (daemon().env(CA, &own.key), "it holds no whole certificates".into()),
        (daemon().env(CERT, &own.cert), format!("set both {CERT} and {KEY}")),
        (daemon().env(CERT, &own.cert).env(KEY, &other.key), "it is not the key of".into()),
        (exporting(&collector, &missing), "this system has no root certificates".into()),
    ] {
        daemon.run().await.failed(1, &error);
    }
    // Variables alone may be meant for other programs, so they do not stop the daemon.
    let daemon = Daemon::builder().env("OTEL_EXPORTER_OTLP_ENDPOINT", &collector.url);
    daemon.env(CA, &missing).start().await.logged("sending no traces").await;
}

/// otel-tui is a viewer around the OpenTelemetry Collector's own receiver. Its only output is its screen.
#[tokio::test]
#[ignore = "needs otel-tui"]
async fn otel_tui_shows_a_connect_on_both_nodes() {
    let reserved = reserve_port();
    let (address, screen) = (reserved.local_addr().unwrap(), NamedTempFile::new().unwrap());
    let line = format!(
        "stty cols 250 rows 50 && exec setpriv --pdeathsig KILL otel-tui --host 127.0.0.1 \
         --grpc {} --http 0 --disable-internal-metrics",
        address.port()
    );
    let mut script = command("script");
    script.args(["-qec", &line, "/dev/null"]).env("SHELL", "/bin/sh").env("TERM", "xterm");
    let _viewer = script.stdin(Stdio::piped()).stdout(screen.reopen().unwrap()).spawn().unwrap();
    eventually("otel-tui to listen", async || tokio::net::TcpStream::connect(address).await.ok())
        .await;

    // Each node sends only the caller's trace, and all of it at its exit, so no word is redrawn.
    let start = |name| {
        let node = node(name).args(["--otlp", &format!("http://{address}")]);
        let node = node.set("otlp.sample_ratio", "0").env("OTEL_BSP_SCHEDULE_DELAY", "3600000");
        node.env("OTEL_SERVICE_NAME", name).start()
    };
    let (client, server) = tokio::join!(start("gpu001"), start("gpu002"));
    let target = listen(&server.api(), listener("127.0.0.1"), Transport::Sockets).await;
    let created = client.connections().create_connection(traced(target, 1, "01")).await.unwrap();
    server.api().established(&created.into_inner().connection.unwrap().peer_connection_id).await;
    let trace_id = "01".repeat(16);
    for (mut daemon, words) in [
        (client, &["gpu001", "weft.v1.ConnectionService/CreateConnection", &trace_id][..]),
        (server, &["gpu002", "weft.admit"]),
    ] {
        assert!(daemon.terminate().await.success());
        assert!(!daemon.log().contains("dropping spans"), "{}", daemon.log());
        for word in words {
            let drawn = || String::from_utf8_lossy(&fs::read(&screen).unwrap()).contains(word);
            eventually(&format!("otel-tui to show {word}"), async || drawn().then_some(())).await;
        }
    }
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
