//! One ResolvePaths call: feeds its queries to a port through a window, and batches the results.

use std::{
    pin::pin,
    time::{Duration, SystemTime},
    vec,
};

use futures_util::{
    FutureExt, Stream, StreamExt,
    future::BoxFuture,
    stream::{self, FuturesUnordered},
};
use opentelemetry::trace::SpanKind;
use tokio::{sync::watch, time::sleep};
use tonic::Status;
use weft::{
    TraceContext,
    sa::{PKey, PathQuery, Port, Resolution},
};
use weft_proto::v1::{PathResult, ResolvePathsResponse, path_result::Outcome};

use super::convert;
use crate::{
    daemon::Daemon,
    grpc::{error::invalid, time::duration_to_proto},
    sa::Layers,
    telemetry::{Span, Tracer},
    text::clip,
};

const MAX_DESTINATIONS: usize = 100_000;
/// More than any GID needs. Results repeat the text, so this bounds a response.
const MAX_DESTINATION_BYTES: usize = 64;
/// A call keeps at least this many queries with the port, so that a credit seldom waits for the
/// call's task. Another caller waits behind no more than a window of each call.
const MIN_WINDOW: usize = 64;
/// About 150 KiB of results.
const MAX_BATCH: usize = 1024;
/// How long a result waits for others to share its response.
const LINGER: Duration = Duration::from_millis(10);

/// One destination of a call.
pub(super) struct Query {
    index: u32,
    text: String,
    path: PathQuery,
}

/// Reads every destination, so that a bad one refuses the call before anything is sent.
pub(super) fn queries(destinations: Vec<String>, pkey: Option<PKey>) -> Result<Vec<Query>, Status> {
    if !(1..=MAX_DESTINATIONS).contains(&destinations.len()) {
        let problem = format!("give 1 to {MAX_DESTINATIONS}, not {}", destinations.len());
        return Err(invalid("destinations", problem));
    }
    let read = |(index, text): (u32, String)| {
        let parsed = match text.len() {
            ..=MAX_DESTINATION_BYTES => text.parse().map_err(|error| format!("{error}")),
            _ => Err("it is too long for a LID or a GID".into()),
        };
        match parsed.map(PathQuery::new) {
            Ok(mut path) => {
                path.pkey = pkey;
                Ok(Query { index, text, path })
            }
            Err(problem) => Err(invalid(
                &format!("destinations[{index}]"),
                format_args!("cannot use {:?}: {problem}", clip(text, MAX_DESTINATION_BYTES)),
            )),
        }
    };
    (0..).zip(destinations).map(read).collect()
}

/// The call's responses. They are made as the client takes them, so one that stops reading stops
/// its queries, and dropping the stream cancels them.
pub(super) fn run(
    daemon: &Daemon,
    layers: watch::Receiver<Layers>,
    port: Port,
    queries: Vec<Query>,
    trace: Option<TraceContext>,
) -> impl Stream<Item = Result<ResolvePathsResponse, Status>> + use<> {
    let call = Call {
        port,
        unsent: queries.into_iter(),
        window: FuturesUnordered::new(),
        max_window: daemon.settings.borrow().sa_queue_limit.value.div_ceil(2),
        layers,
        tracer: daemon.tracer.clone(),
        trace: trace.filter(|trace| trace.sampled && daemon.tracer.is_on()),
    };
    stream::unfold(call, |mut call| async {
        let results = call.next_batch().await?;
        let (port, simulated) = (call.port.name().to_string(), call.port.is_simulated());
        Some((Ok(ResolvePathsResponse { results, port, simulated }), call))
    })
}

struct Call {
    port: Port,
    unsent: vec::IntoIter<Query>,
    window: FuturesUnordered<BoxFuture<'static, PathResult>>,
    /// No one call may fill the port's queue.
    max_window: usize,
    layers: watch::Receiver<Layers>,
    tracer: Tracer,
    /// The call's span, if its queries are to have spans.
    trace: Option<TraceContext>,
}

impl Call {
    async fn next_batch(&mut self) -> Option<Vec<PathResult>> {
        let mut results = vec![self.next_result().await?];
        let mut linger = pin!(sleep(LINGER));
        while results.len() < MAX_BATCH {
            tokio::select! {
                biased;
                () = &mut linger => break,
                result = self.next_result() => match result {
                    Some(result) => results.push(result),
                    None => break,
                },
            }
        }
        Some(results)
    }

    /// Loses nothing if it is dropped.
    async fn next_result(&mut self) -> Option<PathResult> {
        loop {
            let size = (2 * self.port.depth()).max(MIN_WINDOW).min(self.max_window);
            while self.window.len() < size
                && let Some(query) = self.unsent.next()
            {
                self.submit(query);
            }
            tokio::select! {
                biased;
                result = self.window.next() => return result,
                // A higher depth widens the window at once, even while the SA is silent.
                Ok(()) = self.layers.changed() => {}
            }
        }
    }

    fn submit(&mut self, query: Query) {
        let span = self.trace.map(|parent| QuerySpan::begin(self, parent, &query.path));
        let result = self.port.resolve(query.path).map(move |resolution| {
            if let Some(span) = span {
                span.end(&resolution);
            }
            PathResult {
                index: query.index,
                destination: query.text,
                outcome: Some(match &resolution.result {
                    Ok(path) => Outcome::Path(convert::path(path)),
                    Err(error) => Outcome::Failure(convert::failure(error)),
                }),
                queue_duration: Some(duration_to_proto(resolution.queued)),
                flight_duration: Some(duration_to_proto(resolution.flight)),
            }
        });
        self.window.push(result.boxed());
    }
}

/// A query's span. If it is dropped before its end, the query was cancelled.
struct QuerySpan {
    span: Option<Span>,
    tracer: Tracer,
    parent: TraceContext,
}

impl QuerySpan {
    fn begin(call: &Call, parent: TraceContext, query: &PathQuery) -> Self {
        let now = SystemTime::now();
        let span = Span { kind: SpanKind::Client, ..Span::new("sa.query", now, now) }
            .with("weft.port", call.port.name().to_string())
            .with("weft.simulated", call.port.is_simulated())
            .with("weft.sa.destination", query.destination.to_string());
        Self { span: Some(span), tracer: call.tracer.clone(), parent }
    }

    fn end(mut self, resolution: &Resolution) {
        let Some(span) = self.span.take() else { return };
        let end = span.start + resolution.queued + resolution.flight;
        let error = resolution.result.as_ref().err().map(ToString::to_string);
        let span = Span { end, error, ..span }
            .with("weft.sa.attempts", i64::from(resolution.attempts))
            .with("weft.sa.queue_seconds", resolution.queued.as_secs_f64());
        self.tracer.emit(Some(self.parent), span);
    }
}

impl Drop for QuerySpan {
    fn drop(&mut self) {
        if let Some(span) = self.span.take() {
            let error = Some("the call ended first".into());
            self.tracer.emit(Some(self.parent), Span { end: SystemTime::now(), error, ..span });
        }
    }
}
