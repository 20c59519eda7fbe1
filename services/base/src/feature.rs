//! What a feature is given, and what it returns.

use futures_util::{FutureExt, future::BoxFuture};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{
    events::Events,
    findings::Report,
    grpc::Api,
    page::Section,
    store::Store,
    telemetry::{Metrics, Tracer},
};

/// What the features share. It is cheap to clone.
#[derive(Clone)]
pub struct Context {
    pub store: Store,
    pub events: Events,
    pub metrics: Metrics,
    pub tracer: Tracer,
    /// Cancelled when the service begins to stop.
    pub stopping: CancellationToken,
    /// Tasks that end by themselves after `stopping`, and are awaited before the store closes.
    pub tasks: TaskTracker,
}

/// A feature that has started.
#[derive(Default)]
pub struct Feature {
    /// Its gRPC calls, with their permissions and audit rules.
    pub api: Option<Api>,
    /// Its part of the status page.
    pub section: Option<Section>,
    /// A thread on which `/healthz` depends, such as "the worker", and whether it answers.
    pub health: Option<(&'static str, Hook<bool>)>,
    /// Its findings for the doctor.
    pub doctor: Option<Hook<Report>>,
    /// Returns once the feature has applied the latest settings.
    pub reloaded: Option<Hook<()>>,
    /// Finishes the feature's work at shutdown, within `shutdown.timeout`.
    pub drain: Option<BoxFuture<'static, ()>>,
    /// Ends what the drain has left, and stores it.
    pub finish: Option<BoxFuture<'static, ()>>,
}

/// An async callback that can be called repeatedly.
pub type Hook<T> = Box<dyn Fn() -> BoxFuture<'static, T> + Send + Sync>;

/// Calls `run` with a clone of `state` each time.
pub fn hook<S, F>(state: &S, run: fn(S) -> F) -> Hook<F::Output>
where
    S: Clone + Send + Sync + 'static,
    F: Future + Send + 'static,
{
    let state = state.clone();
    Box::new(move || run(state.clone()).boxed())
}
