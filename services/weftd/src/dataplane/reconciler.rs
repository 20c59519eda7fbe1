//! Keeps the worker's listeners, or its peers, in step with the file and the store.
//!
//! A pass commits how the file differs from what is stored, with an event for each difference, and
//! then starts whatever is stored and not running. Passes can be repeated, so any failure is retried
//! by another.

use std::{collections::HashSet, hash::Hash, sync::Arc, time::Duration};

use tokio::{
    sync::{Notify, watch},
    time::{sleep, timeout},
};
use weft_base::{
    error::{ApiError, failure},
    events::{Event, EventKind},
    feature::{Context, Hook, hook},
    settings::{Declaration, Declared, Live, Placed},
    store::Change,
};

use super::{WorkerEvent, address::HostAddress, errors::WorkerReason, hosts::Hosts};

/// The wait before a failure is retried doubles from the first to the last.
const FIRST_RETRY: Duration = Duration::from_secs(1);
const LAST_RETRY: Duration = Duration::from_secs(30);
/// How long a reload waits for its pass, which a stalled database can hold up.
const PASS_TIMEOUT: Duration = Duration::from_secs(10);

/// What a reconciler manages: the listeners, or the peers.
pub(crate) trait Resources: Clone + Send + Sync + 'static {
    type Spec: Declaration;

    fn address(spec: &Self::Spec) -> Option<&HostAddress>;

    /// Makes one pass.
    fn reconcile(
        self,
        change: Change,
        file: Arc<Declared<Self::Spec>>,
        hosts: Arc<Hosts>,
    ) -> impl Future<Output = Result<Vec<Problem>, ApiError>> + Send;
}

/// Why something is not in effect.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Problem {
    kind: EventKind,
    name: String,
    message: String,
    is_retried: bool,
}

impl Problem {
    pub(crate) fn name_taken(kind: impl Into<EventKind>, name: &str, place: &str) -> Self {
        let message = format!(
            "the one that was created through the API keeps this name; delete it, and the one in \
             the file ({place}) takes its place"
        );
        Self { kind: kind.into(), name: name.into(), message, is_retried: false }
    }

    pub(crate) fn unusable(
        kind: impl Into<EventKind>,
        name: &str,
        is_declared: bool,
        why: &ApiError,
    ) -> Self {
        let what =
            if is_declared { "what the file declares" } else { "what was created through the API" };
        let message = format!("{what} is not in effect, and is retried: {why}");
        Self { kind: kind.into(), name: name.into(), message, is_retried: true }
    }

    pub(crate) fn failed(why: &ApiError) -> Self {
        Self::unusable(WorkerEvent::DeclaredFailed, "", true, why)
    }

    pub(crate) fn not_stored(what: &str, why: &ApiError) -> Self {
        Self {
            message: format!("{what} is not stored yet, and is retried: {why}"),
            ..Self::failed(why)
        }
    }
}

struct Reconciler<R: Resources> {
    context: Context,
    resources: R,
    file: Arc<Declared<R::Spec>>,
    hosts: Arc<Hosts>,
    /// Each problem is recorded once per reload.
    problems: HashSet<Problem>,
    /// The declarations that the latest pass used.
    passed: watch::Sender<Arc<Declared<R::Spec>>>,
}

/// Runs a first pass, skipping items whose host is unresolved. Then runs another at each reload and whenever
/// `due` is notified, until shutdown. The hook waits for the latest reload's pass.
pub(crate) async fn start<R: Resources>(
    context: &Context,
    resources: R,
    mut live: Live<Declared<R::Spec>>,
    due: Arc<Notify>,
) -> Hook<()> {
    let file = live.latest();
    let (hosts, (passed, progress)) = (hosts_of::<R>(&file), watch::channel(file.clone()));
    let mut reconciler = Reconciler {
        context: context.clone(),
        resources,
        file,
        hosts,
        problems: HashSet::new(),
        passed,
    };
    reconciler.reconcile().await;
    tokio::spawn(
        context.stopping.clone().run_until_cancelled_owned(reconciler.follow(live.clone(), due)),
    );
    hook(&(live, progress), |(live, mut progress)| async move {
        let file = live.get();
        let _ = timeout(PASS_TIMEOUT, progress.wait_for(|passed| passed.items == file.items)).await;
    })
}

fn hosts_of<R: Resources>(file: &Declared<R::Spec>) -> Arc<Hosts> {
    Hosts::of(file.items.values().filter_map(|item| R::address(&item.value))).into()
}

impl<R: Resources> Reconciler<R> {
    async fn follow(mut self, mut live: Live<Declared<R::Spec>>, due: Arc<Notify>) {
        let mut retry = FIRST_RETRY;
        loop {
            let must_retry = self.problems.iter().any(|problem| problem.is_retried);
            let has_questions = self.hosts.has_questions();
            tokio::select! {
                file = live.reloaded() => {
                    (self.hosts, self.file, retry) = (hosts_of::<R>(&file), file, FIRST_RETRY);
                    self.problems.clear();
                }
                () = due.notified() => {}
                () = async { Arc::make_mut(&mut self.hosts).look_up_some().await }, if has_questions => {}
                () = sleep(retry), if must_retry && !has_questions => {
                    Arc::make_mut(&mut self.hosts).ask_again();
                    retry = LAST_RETRY.min(retry * 2);
                }
            }
            self.reconcile().await;
        }
    }

    async fn reconcile(&mut self) {
        let Context { store, events, stopping, .. } = &self.context;
        let (resources, file, hosts) =
            (self.resources.clone(), self.file.clone(), self.hosts.clone());
        let outcome = store.change(|change| resources.reconcile(change, file, hosts)).await;
        let problems =
            HashSet::from_iter(outcome.unwrap_or_else(|why| vec![Problem::failed(&why)]));
        for problem in problems.difference(&self.problems).filter(|_| !stopping.is_cancelled()) {
            events.record(problem.kind, &problem.name, &problem.message);
        }
        self.problems = problems;
        self.passed.send_replace(self.file.clone());
    }
}

/// The error for deleting something that the file declares.
pub(crate) fn declared_in_file<T>(
    what: &str,
    name: &str,
    declared: Option<&Placed<T>>,
) -> ApiError {
    let place = declared.map_or("the configuration file", |declared| &declared.place);
    let message = format!(
        "the {what} {name:?} is declared in {place}; remove it there, and reload weftd (SIGHUP)"
    );
    failure(WorkerReason::DeclaredInFile, message, &[("place", place)])
}

pub(crate) fn from_file(kind: impl Into<EventKind>, name: &str, place: &str, what: &str) -> Event {
    Event::new(kind, name, format!("from the file ({place}): {what}"))
}

pub(crate) fn gone_from_file(kind: impl Into<EventKind>, name: &str, more: &str) -> Event {
    let message = format!("from the file: deleted, since it is no longer there{more}");
    Event::new(kind, name, message)
}
