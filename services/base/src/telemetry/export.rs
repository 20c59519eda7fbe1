//! The task that sends spans to the collector.

use std::{mem, time::Duration};

use anyhow::Context;
use opentelemetry::KeyValue;
use opentelemetry_otlp::{Protocol, SpanExporter, WithExportConfig, WithTonicConfig};
use opentelemetry_sdk::{
    Resource,
    resource::{EnvResourceDetector, TelemetryResourceDetector},
    trace::{SpanData, SpanExporter as _},
};
use prometheus::IntCounter;
use tokio::{sync::mpsc, task::JoinHandle, time::timeout};
use tokio_util::sync::CancellationToken;

use super::{Settings, tls, variables::Variables};
use crate::{VERSION, settings::Source};

/// Holds a launch storm's spans. Memory is allocated only as the queue fills.
///
/// Limit (Events and logs): Spans queued for export, unless `OTEL_BSP_MAX_QUEUE_SIZE` is set.
/// Past it: Further spans are dropped, and counted.
const MAX_QUEUED: usize = 32_768;
/// Keeps a request well under the 4 MiB that collectors accept.
///
/// Limit (Events and logs): Spans in one export, unless `OTEL_BSP_MAX_EXPORT_BATCH_SIZE` is set.
/// Past it: The rest go in the next export.
const MAX_BATCH: usize = 1024;
/// How long a span waits for others to share its request.
const LINGER_MILLIS: usize = 200;
/// The most that a dead collector delays the daemon's exit.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Exporter {
    task: Option<JoinHandle<()>>,
    finishing: CancellationToken,
}

impl Exporter {
    /// Returns the span queue, if there is a collector.
    pub(super) fn start(
        settings: &Settings,
        node_name: &str,
        variables: &Variables,
        dropped: IntCounter,
    ) -> anyhow::Result<(Option<mpsc::Sender<SpanData>>, Self)> {
        let Some(mut client) = client(settings, variables)? else { return Ok(Default::default()) };
        client.set_resource(&resource(node_name, variables));
        let capacity = variables.number("OTEL_BSP_MAX_QUEUE_SIZE", 1..=1 << 20);
        let size = variables.number("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", 1..=4 * MAX_BATCH);
        let linger = variables.number("OTEL_BSP_SCHEDULE_DELAY", 0..=3_600_000);
        let size = size.unwrap_or(MAX_BATCH);
        let linger = Duration::from_millis(linger.unwrap_or(LINGER_MILLIS) as u64);
        let (queue, spans) = mpsc::channel(capacity.unwrap_or(MAX_QUEUED));
        let finishing = CancellationToken::new();
        let task = tokio::spawn(export(client, spans, size, linger, dropped, finishing.clone()));
        Ok((Some(queue), Self { task: Some(task), finishing }))
    }

    /// Sends what is queued, if the collector takes it soon.
    pub async fn finish(self) {
        self.finishing.cancel();
        if let Some(task) = self.task
            && timeout(FLUSH_TIMEOUT, task).await.is_err()
        {
            tracing::warn!("the collector did not take the last spans in time");
        }
    }
}

/// The client reads the variables for its headers and its timeout itself.
fn client(settings: &Settings, variables: &Variables) -> anyhow::Result<Option<SpanExporter>> {
    let build = |endpoint: &String| {
        let mut builder = SpanExporter::builder().with_tonic().with_protocol(Protocol::Grpc);
        if let Some(tls) = tls::config(&endpoint.parse()?, variables)? {
            builder = builder.with_tls_config(tls);
        }
        anyhow::Ok(builder.with_endpoint(endpoint).build()?)
    };
    if variables.disable_traces() {
        return Ok(None);
    }
    if settings.otlp_endpoint.source != Source::Default {
        let client = settings.otlp_endpoint.value.as_ref().map(build).transpose();
        return client.context("cannot set up the export of traces (see --otlp)");
    }
    let client = variables.endpoint().as_ref().map(build).transpose();
    Ok(client.unwrap_or_else(|error| {
        let error = error.to_string();
        tracing::warn!(error, "sending no traces, because of an OTEL_ variable");
        None
    }))
}

fn resource(node_name: &str, variables: &Variables) -> Resource {
    let own = [
        KeyValue::new("service.name", crate::program()),
        KeyValue::new("service.version", VERSION),
        KeyValue::new("service.instance.id", node_name.to_owned()),
        KeyValue::new("host.name", node_name.to_owned()),
    ];
    let name = variables.text("OTEL_SERVICE_NAME");
    // Later sources override earlier ones.
    Resource::builder_empty()
        .with_attributes(own)
        .with_detector(Box::new(TelemetryResourceDetector))
        .with_detector(Box::new(EnvResourceDetector::new()))
        .with_attributes(name.map(|name| KeyValue::new("service.name", name.to_owned())))
        .build()
}

/// Unlike the SDK's batch processor, this counts what it loses, and needs no thread or idle timer.
async fn export(
    client: SpanExporter,
    mut spans: mpsc::Receiver<SpanData>,
    size: usize,
    linger: Duration,
    dropped: IntCounter,
    finishing: CancellationToken,
) {
    let mut failing = false;
    loop {
        let first = tokio::select! {
            biased;
            Some(first) = spans.recv() => first,
            () = finishing.cancelled() => match spans.try_recv() {
                Ok(first) => first,
                Err(_) => return,
            },
        };
        if spans.len() < size {
            let _ = timeout(linger, finishing.cancelled()).await;
        }
        let rest = std::iter::from_fn(|| spans.try_recv().ok());
        let batch: Vec<SpanData> = [first].into_iter().chain(rest).take(size).collect();
        let count = batch.len() as u64;
        match client.export(batch).await {
            Ok(()) if mem::take(&mut failing) => tracing::info!("spans reach the collector again"),
            Ok(()) => {}
            Err(error) => {
                dropped.inc_by(count);
                if !mem::replace(&mut failing, true) {
                    let error = error.to_string();
                    let hint = tls::hint(&error);
                    tracing::warn!(error, hint, "dropping spans until the collector takes them");
                }
            }
        }
    }
}
