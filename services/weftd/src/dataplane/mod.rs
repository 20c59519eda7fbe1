//! The worker that owns listeners and connections, and what joins it to the rest of the daemon.

pub(crate) mod convert;
mod history;
mod listeners;
mod metrics;
mod observer;
pub(crate) mod parse;
mod spans;
pub(crate) mod status;

use anyhow::Context;
use tokio_util::sync::CancellationToken;
use tonic::Status;
use weft::{Id, Node, Worker, WorkerConfig};
use weft_proto::v1;

use crate::{daemon::Daemon, store::Store};

/// The share of `shutdown.timeout` in which connections may flush. The rest is for recording their ends.
const FLUSH_SHARE: f64 = 0.8;

/// It is cheap to clone.
#[derive(Clone)]
pub(crate) struct Dataplane {
    worker: Worker,
    pub(crate) store: Store,
}

impl Dataplane {
    /// Starts the worker with the stored listeners bound. It drains when the daemon stops.
    pub(crate) async fn start(daemon: &Daemon, sa: weft::sa::Sa) -> anyhow::Result<Self> {
        let settings = daemon.settings.borrow().clone();
        let mut config = WorkerConfig::default();
        config.run = daemon.store.run();
        config.poll = settings.worker_poll.value;
        config.max_connections = settings.connections_max.value;
        config.receive_buffer = settings.connections_receive_buffer.value;
        config.receive_budget = settings.connections_receive_budget.value;
        config.sa = Some(sa);
        let worker = Worker::start(config).context("cannot start the worker")?;
        let dataplane = Self { worker: worker.clone(), store: daemon.store.clone() };

        let drained = CancellationToken::new();
        let events = worker.run(async |node| node.events()).await?;
        daemon.tasks.spawn(observer::run(
            daemon.clone(),
            events,
            history::Writer::start(daemon)?,
            drained.clone(),
        ));
        dataplane.restore_listeners(daemon).await.context("cannot read the stored listeners")?;

        let asked = worker.clone();
        daemon.metrics.add_source("connections", move || metrics::read(asked.clone()));
        let asked = worker.clone();
        daemon.health.add_check("the worker", move || {
            let worker = asked.clone();
            async move { worker.run(async |_| ()).await.is_ok() }
        });
        let (stopping, settings) = (daemon.stopping.clone(), daemon.settings.clone());
        daemon.tasks.spawn(async move {
            stopping.cancelled().await;
            let limit = settings.borrow().shutdown_timeout.value.mul_f64(FLUSH_SHARE);
            // A worker that has stopped has nothing to drain.
            let _ = worker.run(async move |node| node.drain(limit).await).await;
            drained.cancel();
        });
        Ok(dataplane)
    }

    /// Runs a job that may wait, on the worker. Dropping this future cancels it.
    pub(crate) async fn run<F, T>(
        &self,
        job: impl FnOnce(Node) -> F + Send + 'static,
    ) -> Result<T, Status>
    where
        F: Future<Output = Result<T, Status>> + 'static,
        T: Send + 'static,
    {
        self.worker.run(job).await.map_err(status::of_error)?
    }

    /// Makes one call on the worker.
    pub(crate) async fn call<T: Send + 'static>(
        &self,
        call: impl FnOnce(&Node) -> Result<T, weft::Error> + Send + 'static,
    ) -> Result<T, Status> {
        self.run(async move |node| call(&node).map_err(status::of_error)).await
    }

    /// Runs a job with a connection that the worker still has, or else finds it in the history.
    pub(crate) async fn with_connection<F, T>(
        &self,
        id: Id,
        job: impl FnOnce(weft::Connection) -> F + Send + 'static,
    ) -> Result<Found<T>, Status>
    where
        F: Future<Output = Result<T, Status>> + 'static,
        T: Send + 'static,
    {
        let on_worker = self.run(async move |node| match node.connection(id) {
            Some(connection) => job(connection).await.map(Some),
            None => Ok(None),
        });
        match on_worker.await? {
            Some(result) => Ok(Found::Live(result)),
            None => match self.store.connection(id).await? {
                Some(record) => Ok(Found::History(Box::new(record))),
                None => Err(status::unknown_connection(id)),
            },
        }
    }
}

pub(crate) enum Found<T> {
    /// The job's result.
    Live(T),
    History(Box<v1::Connection>),
}

impl<T> Found<T> {
    /// For a job that cannot be done with a connection that is only history.
    pub(crate) fn live(self) -> Result<T, Status> {
        match self {
            Self::Live(result) => Ok(result),
            Self::History(record) => {
                Err(status::already_ended(&record.id, &record.end.unwrap_or_default()))
            }
        }
    }
}
