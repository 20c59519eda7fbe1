//! Benchmarks against a listener or a peer that echoes. Cancelling the call stops one.

mod echo;
mod meter;
mod one_way;
mod peer;
mod plan;
mod run;

use std::sync::Arc;

use futures_util::stream;
use tokio::sync::{Semaphore, mpsc};
use tokio_util::sync::CancellationToken;
use weft_base::{
    calls,
    error::{ApiError, Code, Result, failure},
    feature::Feature,
    grpc::stream::{Responses, until_stopping},
    reasons,
    reference::Reference,
};
use weft_proto::v1::{RunBenchmarkRequest, RunBenchmarkResponse, run_benchmark_response::Item};

use self::plan::Plan;
use crate::features::{connections::Connections, diagnose::Diagnoser, messaging::Messaging};

/// Benchmarks share the worker, so more would only measure each other. A few allow tests under load.
///
/// Limit (Benchmarks): Concurrent benchmarks.
/// Past it: `TOO_MANY_BENCHMARKS`
const MAX_RUNNING: usize = 4;

pub(crate) const REFERENCE: Reference = Reference {
    title: "Benchmarks",
    calls: Benchmarks::rules,
    reasons: BenchReason::ALL,
    ..Reference::EMPTY
};

reasons! {
    enum BenchReason {
        /// No message came back in time. The listener may not be one that echoes, or the peer may
        /// lack `messaging.echo`.
        NoEcho = "NO_ECHO", DeadlineExceeded;
        /// What came back is not what was sent.
        WrongEcho = "WRONG_ECHO", DataLoss;
        /// Messages to or from the peer take another route than the one to be measured. `weftctl
        /// peer get` says why.
        WrongRoute = "WRONG_ROUTE", FailedPrecondition;
        /// Four benchmarks are running already.
        TooManyBenchmarks = "TOO_MANY_BENCHMARKS", ResourceExhausted;
    }
}

struct Benchmarks {
    stopping: CancellationToken,
    connections: Connections,
    messaging: Messaging,
    diagnoser: Diagnoser,
    running: Arc<Semaphore>,
}

pub(crate) fn start(
    stopping: CancellationToken,
    connections: Connections,
    messaging: Messaging,
    diagnoser: Diagnoser,
) -> Feature {
    let running = Arc::new(Semaphore::new(MAX_RUNNING));
    let api = Benchmarks { stopping, connections, messaging, diagnoser, running }.into_api();
    Feature { api: Some(api), ..Feature::default() }
}

calls! {
    impl bench_service_server::{BenchService, BenchServiceServer} for Benchmarks;

    run_benchmark(RunBenchmarkRequest) -> RunBenchmarkResponse as RunBenchmarkStream: Data, audit |it| {
        Some(if it.peer.is_empty() { &it.address } else { &it.peer }.clone())
    };
}

impl Benchmarks {
    async fn run_benchmark(
        &self,
        request: RunBenchmarkRequest,
    ) -> Result<Responses<RunBenchmarkResponse>> {
        let permit = self.running.clone().try_acquire_owned().map_err(|_| {
            let message = format!("this node is already running {MAX_RUNNING} benchmarks");
            failure(BenchReason::TooManyBenchmarks, message, &[])
        })?;
        self.messaging.look_up_declared(&request.peer).await?;
        let (connections, diagnoser, peer) =
            (self.connections.clone(), self.diagnoser.clone(), request.peer.clone());
        let plan = Plan::new(&self.connections, request).await?;
        let (report, reports) = mpsc::channel(1);
        let job = Box::pin(async move {
            let job = async move |node| {
                let _permit = permit;
                run::run(node, plan, report).await
            };
            match connections.dataplane.run(job).await {
                Err(error) => Err(with_cause(error, &connections, (&diagnoser, &peer)).await),
                result => result,
            }
        });
        let items = stream::unfold(Some((job, reports)), |running| async {
            let (mut job, mut reports) = running?;
            let (item, running) = tokio::select! {
                biased;
                Some(progress) = reports.recv() => (Ok(Item::Progress(progress)), Some((job, reports))),
                result = &mut job => (result.map(Item::Result), None),
            };
            Some((item.map(|item| RunBenchmarkResponse { item: Some(item) }), running))
        });
        Ok(until_stopping(&self.stopping, items))
    }
}

/// Adds the cause of a silence, if a test of the path finds one. `peer` is empty for a listener.
async fn with_cause(
    error: ApiError,
    connections: &Connections,
    (diagnoser, peer): (&Diagnoser, &str),
) -> ApiError {
    let is_silence = matches!(error.code(), Code::DeadlineExceeded | Code::Unavailable);
    let cause = match error.metadata("connection_id").and_then(|id| id.parse().ok()) {
        Some(id) if is_silence || error.reason() == Some("PEER_LOST") => {
            connections.cause_of_failure(id).await
        }
        None if is_silence && !peer.is_empty() => diagnoser.cause_of_silence(peer).await,
        _ => None,
    };
    match cause {
        Some(cause) => error.caused_by(&cause.id, &cause.summary, &cause.next_step),
        None => error,
    }
}
