//! An OTLP collector that keeps what it is sent.

use std::{
    fs,
    sync::{Arc, Mutex},
};

use opentelemetry_proto::tonic::{
    collector::trace::v1::{
        ExportTraceServiceRequest, ExportTraceServiceResponse,
        trace_service_server::{TraceService, TraceServiceServer},
    },
    common::v1::{KeyValue, any_value::Value},
    trace::v1::{ResourceSpans, Span},
};
use tokio::net::TcpListener;
use tokio_stream::wrappers::TcpListenerStream;
use tonic::{
    Request, Response, Status,
    transport::{Certificate, Identity, Server, ServerTlsConfig},
};

use super::{Issued, eventually};

/// Serves until the test ends.
#[derive(Clone)]
pub(crate) struct Collector {
    /// The value for `--otlp`.
    pub(crate) url: String,
    /// The latest value of the header `tenant`.
    pub(crate) tenant: Arc<Mutex<String>>,
    received: Arc<Mutex<Vec<ResourceSpans>>>,
}

impl Collector {
    pub(crate) async fn start() -> Self {
        Self::start_on("127.0.0.1").await
    }

    pub(crate) async fn start_on(host: &str) -> Self {
        Self::serve(Server::builder(), "http", host).await
    }

    /// With `is_mutual`, its clients need a certificate from its own authority.
    pub(crate) async fn start_with_tls(own: &Issued, is_mutual: bool) -> Self {
        let [ca, cert, key] = [&own.ca, &own.cert, &own.key].map(|file| fs::read(file).unwrap());
        let tls = ServerTlsConfig::new()
            .identity(Identity::from_pem(cert, key))
            .client_ca_root(Certificate::from_pem(ca))
            .client_auth_optional(!is_mutual);
        Self::serve(Server::builder().tls_config(tls).unwrap(), "https", "127.0.0.1").await
    }

    async fn serve(server: Server, scheme: &str, host: &str) -> Self {
        let listener = TcpListener::bind((host, 0)).await.unwrap();
        let url = format!("{scheme}://{}", listener.local_addr().unwrap());
        let collector = Self { url, tenant: Arc::default(), received: Arc::default() };
        let service = TraceServiceServer::new(collector.clone());
        tokio::spawn(server.serve_with_incoming(service, TcpListenerStream::new(listener)));
        collector
    }

    /// Every span so far.
    pub(crate) fn spans(&self) -> Vec<Span> {
        let received = self.received.lock().unwrap();
        let scopes = received.iter().flat_map(|resource| &resource.scope_spans);
        scopes.flat_map(|scope| scope.spans.clone()).collect()
    }

    /// Waits for a span that `wanted` accepts.
    pub(crate) async fn span(&self, wanted: impl Fn(&Span) -> bool) -> Span {
        eventually("a span", async || self.spans().into_iter().find(&wanted)).await
    }

    /// Waits for the span of the trace whose id repeats the byte `trace`, whose name ends so.
    pub(crate) async fn named(&self, trace: u8, name: &str) -> Span {
        self.span(|span| span.trace_id == [trace; 16] && span.name.ends_with(name)).await
    }

    /// Waits for these spans of a trace that [`traced`] began, each with its node's name, and
    /// requires each to be the child of the one before it.
    pub(crate) async fn assert_chain(&self, trace: u8, chain: &[(&str, &str)]) -> Span {
        let mut parent = Span { span_id: vec![2; 8], ..Span::default() };
        for (node, name) in chain {
            let span = self.named(trace, name).await;
            assert_eq!(span.parent_span_id, parent.span_id, "{span:#?} under {parent:#?}");
            assert_eq!(self.node_of(&span).as_deref(), Some(*node), "{span:#?}");
            parent = span;
        }
        parent
    }

    pub(crate) fn node_of(&self, span: &Span) -> Option<String> {
        let has_it = |batch: &&ResourceSpans| {
            batch.scope_spans.iter().any(|scope| scope.spans.contains(span))
        };
        let received = self.received.lock().unwrap();
        attribute(&received.iter().find(has_it)?.resource.as_ref()?.attributes, "host.name")
    }

    /// The attributes of the first spans' sender.
    pub(crate) fn resource(&self) -> Vec<KeyValue> {
        self.received.lock().unwrap()[0].resource.clone().unwrap().attributes
    }
}

#[tonic::async_trait]
impl TraceService for Collector {
    async fn export(
        &self,
        request: Request<ExportTraceServiceRequest>,
    ) -> Result<Response<ExportTraceServiceResponse>, Status> {
        if let Some(tenant) = request.metadata().get("tenant") {
            *self.tenant.lock().unwrap() = tenant.to_str().unwrap().into();
        }
        self.received.lock().unwrap().extend(request.into_inner().resource_spans);
        Ok(Response::new(ExportTraceServiceResponse::default()))
    }
}

/// A request from the span `0202..` of the trace whose id repeats the byte `trace`.
pub(crate) fn traced<T>(message: T, trace: u8, flags: &str) -> Request<T> {
    let header = format!("00-{}-{}-{flags}", format!("{trace:02x}").repeat(16), "02".repeat(8));
    let mut request = Request::new(message);
    request.metadata_mut().insert("traceparent", header.parse().unwrap());
    request
}

/// The value of an attribute, as text.
pub(crate) fn attribute(attributes: &[KeyValue], key: &str) -> Option<String> {
    let found = attributes.iter().find(|attribute| attribute.key == key)?;
    Some(match found.value.clone()?.value? {
        Value::StringValue(text) => text,
        Value::IntValue(number) => number.to_string(),
        Value::BoolValue(truth) => truth.to_string(),
        other => format!("{other:?}"),
    })
}
