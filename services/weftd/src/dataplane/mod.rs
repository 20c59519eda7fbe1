//! The worker thread, and what the features that run on it share.

pub(crate) mod address;
pub(crate) mod enums;
pub(crate) mod errors;
pub(crate) mod fields;
pub(crate) mod hosts;
pub(crate) mod interface_changes;
mod keys;
pub(crate) mod payload;
pub(crate) mod plan;
pub(crate) mod reconciler;
mod settings;
pub(crate) mod table;

use std::{
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use anyhow::Context as _;
use tokio::time::timeout;
use weft::{Helper, Node, Worker, WorkerConfig};
use weft_base::{
    error::{Result, failure},
    event_kinds,
    feature::{Context, Feature, hook},
    health::Stalls,
    reference::Reference,
    serving,
    settings::Live,
};

use self::errors::{WorkerReason, library_error};

pub(crate) use self::settings::Settings;

pub(crate) const REFERENCE: Reference = Reference {
    title: "The worker",
    reasons: WorkerReason::ALL,
    events: WorkerEvent::ALL,
    ..Reference::EMPTY
};

event_kinds! {
    enum WorkerEvent {
        /// A reload has changed the cluster keys of connections.
        KeysChanged = "connection.keys_changed", Info;
        /// Every user may read the file of cluster keys.
        KeyExposed = "messaging.key_exposed", Warning;
        /// The file's listeners or peers could not be stored. This is retried.
        DeclaredFailed = "declared.failed", Error;
    }
}

/// Even a busy worker starts calls in each loop.
///
/// Limit (Threads and lookups): Time that a call may wait for the worker thread.
/// Past it: `WORKER_STUCK`
const START_TIMEOUT: Duration = Duration::from_secs(15);

/// Cheap to clone.
#[derive(Clone)]
pub(crate) struct Dataplane {
    pub(crate) worker: Worker,
    pub(crate) settings: Live<Settings>,
}

impl Dataplane {
    pub(crate) fn start(
        context: &Context,
        mut live: Live<Settings>,
        sa: weft::sa::Sa,
    ) -> anyhow::Result<(Self, Feature)> {
        let settings = live.latest();
        let mut config = WorkerConfig::default();
        config.run = context.store.run();
        config.poll = settings.worker_poll.value;
        config.max_connections = settings.connections_max.value;
        config.receive_buffer = settings.connections_receive_buffer.value;
        config.receive_budget = settings.connections_receive_budget.value;
        config.keepalive = settings.connections_keepalive.value;
        config.region_memory = settings.connections_region_memory.value;
        config.authentication = keys::authentication(&settings);
        config.sa = Some(sa);
        let worker = Worker::start(config).context("cannot start the worker")?;
        tokio::spawn(keys::follow(worker.clone(), settings, live.clone(), context.events.clone()));
        let answers = hook(&worker, |worker| async move { worker.run(async |_| ()).await.is_ok() });
        let feature = Feature { health: Some(("the worker", answers)), ..Feature::default() };
        Ok((Self { worker, settings: live }, feature))
    }

    /// Runs a job that may wait, on the worker. Dropping this future cancels it.
    pub(crate) async fn run<F, T>(&self, job: impl FnOnce(Node) -> F + Send + 'static) -> Result<T>
    where
        F: Future<Output = Result<T>> + 'static,
        T: Send + 'static,
    {
        let begun = Arc::new(AtomicBool::new(false));
        let on_worker = begun.clone();
        let mut running = pin!(self.worker.run(move |node| {
            on_worker.store(true, Ordering::Relaxed);
            job(node)
        }));
        let outcome = match timeout(START_TIMEOUT, &mut running).await {
            Ok(outcome) => outcome,
            // The daemon's own jobs keep waiting, since a stored change must still be applied.
            Err(_) if begun.load(Ordering::Relaxed) || !serving::is_for_client() => running.await,
            Err(_) => {
                let message = format!("weftd's worker has not answered for {START_TIMEOUT:?}");
                return Err(failure(WorkerReason::WorkerStuck, message, &[]));
            }
        };
        outcome.map_err(library_error)?
    }

    pub(crate) fn authentication(&self) -> weft::Authentication {
        keys::authentication(&self.settings.get())
    }

    /// Makes one call on the worker.
    pub(crate) async fn call<T: Send + 'static>(
        &self,
        call: impl FnOnce(&Node) -> Result<T, weft::Error> + Send + 'static,
    ) -> Result<T> {
        self.run(async move |node| call(&node).map_err(library_error)).await
    }
}

/// A port scan stalls on a hung adapter. That is only a warning, since a restart would stall too, and would
/// interrupt the other adapters' traffic.
pub(crate) fn stalls() -> Stalls {
    let (mut warnings, mut faults) = (Vec::new(), Vec::new());
    for helper in Helper::stalled() {
        match helper {
            Helper::PortScan | Helper::Rails => {
                warnings.push(format!("{helper} has stalled, so their changes go unnoticed"))
            }
            _ => faults.push(format!("{helper} does not answer")),
        }
    }
    Stalls { warnings, faults }
}

#[cfg(test)]
mod tests {
    use weft_base::health::Health;

    use super::*;

    #[tokio::test]
    async fn a_panic_that_its_thread_survives_is_a_fault_unless_it_was_one_clients() {
        let health = Health::waiting_for("the database", stalls);
        health.fail_on_panics();
        let worker = weft::Worker::start(weft::WorkerConfig::default()).unwrap();
        // Other tests of this process may panic too.
        let blames_worker = async || {
            health.alive().await.is_err_and(|why| why.contains("thread weft-worker has panicked"))
        };
        async fn bug() {
            panic!("a bug, on purpose");
        }
        worker.run(|_| serving::for_client(bug())).await.unwrap_err();
        assert!(!blames_worker().await);
        worker.run(|_| bug()).await.unwrap_err();
        worker.run(async |_| ()).await.unwrap();
        assert!(blames_worker().await);
    }
}
