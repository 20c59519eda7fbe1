//! Whether the daemon is alive, and whether it is ready. Neither depends on the fabric.

use std::{
    collections::{BTreeMap, BTreeSet},
    panic,
    sync::Arc,
    thread,
    time::Duration,
};

use futures_util::{
    FutureExt,
    future::{BoxFuture, join_all},
};
use parking_lot::Mutex;
use tokio::time::timeout;

use crate::serving;

/// A part that is this slow to answer is stuck, not busy.
const CHECK_TIMEOUT: Duration = Duration::from_secs(5);

type Check = Box<dyn Fn() -> BoxFuture<'static, bool> + Send>;

/// The answers of `/healthz` and `/readyz`. It is cheap to clone.
#[derive(Clone)]
pub struct Health {
    state: Arc<Mutex<State>>,
    /// The threads that panicked. It has its own lock, since a check can panic while `state` is locked.
    panicked: Arc<Mutex<BTreeSet<String>>>,
    stalls: fn() -> Stalls,
}

/// The helper threads that have stopped making progress.
#[derive(Default)]
pub struct Stalls {
    /// Stalls that a restart would fix.
    pub faults: Vec<String>,
    pub warnings: Vec<String>,
}

struct State {
    phase: Phase,
    checks: Vec<(&'static str, Check)>,
    /// By kind.
    warnings: BTreeMap<&'static str, String>,
}

impl State {
    fn new(phase: Phase) -> Self {
        Self { phase, checks: Vec::new(), warnings: BTreeMap::new() }
    }
}

#[derive(Clone, Copy)]
enum Phase {
    WaitingFor(&'static str),
    Ready,
    Stopping,
}

impl Health {
    pub fn waiting_for(what: &'static str, stalls: fn() -> Stalls) -> Self {
        let state = State::new(Phase::WaitingFor(what));
        Self { state: Arc::new(Mutex::new(state)), panicked: Arc::default(), stalls }
    }

    /// A thread survives a task's panic, and would still pass its check. So from now on any panic in this
    /// process is a fault, unless it affects only one client's call.
    pub fn fail_on_panics(&self) {
        let (panicked, report) = (self.panicked.clone(), panic::take_hook());
        panic::set_hook(Box::new(move |info| {
            if !serving::is_for_client() {
                panicked.lock().insert(thread::current().name().unwrap_or("without a name").into());
            }
            report(info);
        }));
    }

    /// Names the current start-up step.
    pub fn wait_for(&self, what: &'static str) {
        self.state.lock().phase = Phase::WaitingFor(what);
    }

    pub fn set_ready(&self) {
        self.state.lock().phase = Phase::Ready;
    }

    /// Also drops the checks: parts that stop on purpose are not faults.
    pub fn set_stopping(&self) {
        *self.state.lock() = State::new(Phase::Stopping);
    }

    pub(crate) fn is_stopping(&self) -> bool {
        matches!(self.state.lock().phase, Phase::Stopping)
    }

    /// Reports a fault that neither a restart nor refusing callers would fix.
    pub fn warn(&self, kind: &'static str, warning: impl Into<String>) {
        self.state.lock().warnings.insert(kind, warning.into());
    }

    pub fn end_warning(&self, kind: &'static str) {
        self.state.lock().warnings.remove(kind);
    }

    pub fn warnings(&self) -> Vec<String> {
        let mut warnings: Vec<_> = self.state.lock().warnings.values().cloned().collect();
        warnings.extend((self.stalls)().warnings);
        warnings
    }

    /// Makes health depend on `part`, such as "the worker": `answers` must give true in time.
    pub fn add_check<F>(&self, part: &'static str, answers: impl Fn() -> F + Send + 'static)
    where
        F: Future<Output = bool> + Send + 'static,
    {
        self.state.lock().checks.push((part, Box::new(move || answers().boxed())));
    }

    /// Fails, naming the parts at fault, when only a restart would help.
    pub async fn alive(&self) -> Result<(), String> {
        let asked: Vec<_> =
            self.state.lock().checks.iter().map(|(part, ask)| (*part, ask())).collect();
        let faults = join_all(asked.into_iter().map(|(part, answer)| async move {
            let answered = timeout(CHECK_TIMEOUT, answer).await == Ok(true);
            (!answered).then(|| format!("{part} does not answer"))
        }));
        let mut faults: Vec<String> = faults.await.into_iter().flatten().collect();
        faults.extend((self.stalls)().faults);
        faults.extend(
            self.panicked.lock().iter().map(|name| format!("the thread {name} has panicked")),
        );
        if faults.is_empty() { Ok(()) } else { Err(faults.join("; ")) }
    }

    /// Fails, saying why, when calls would not be served.
    pub async fn ready(&self) -> Result<(), String> {
        let phase = self.state.lock().phase;
        match phase {
            Phase::WaitingFor(what) => Err(format!("waiting for {what}")),
            Phase::Ready => self.alive().await,
            Phase::Stopping => Err("stopping".into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::future::ready;

    use super::*;

    #[tokio::test]
    async fn readiness_names_what_it_waits_for() {
        let health = Health::waiting_for("the database", Stalls::default);
        assert_eq!(health.ready().await.unwrap_err(), "waiting for the database");
        assert_eq!(health.alive().await, Ok(()));
        health.set_ready();
        assert_eq!(health.ready().await, Ok(()));
    }

    #[tokio::test]
    async fn a_dead_part_is_a_fault_until_the_daemon_stops() {
        let health = Health::waiting_for("the database", Stalls::default);
        health.add_check("the SA thread", || ready(true));
        health.add_check("the worker", || ready(false));
        health.set_ready();
        assert_eq!(health.alive().await.unwrap_err(), "the worker does not answer");
        assert_eq!(health.ready().await.unwrap_err(), "the worker does not answer");
        health.set_stopping();
        assert_eq!(health.alive().await, Ok(()));
        assert_eq!(health.ready().await.unwrap_err(), "stopping");
    }
}
