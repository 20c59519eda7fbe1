//! Whether the daemon is alive, and whether it is ready. Neither depends on the fabric.

use std::{sync::Arc, time::Duration};

use futures_util::{
    FutureExt,
    future::{BoxFuture, join_all},
};
use parking_lot::Mutex;
use tokio::time::timeout;

/// A part that is this slow to answer is stuck, not busy.
const CHECK_TIMEOUT: Duration = Duration::from_secs(5);

type Check = Box<dyn Fn() -> BoxFuture<'static, bool> + Send>;

/// The answers of `/healthz` and `/readyz`. It is cheap to clone.
#[derive(Clone)]
pub(crate) struct Health(Arc<Mutex<State>>);

struct State {
    phase: Phase,
    checks: Vec<(&'static str, Check)>,
}

#[derive(Clone, Copy)]
enum Phase {
    WaitingFor(&'static str),
    Ready,
    Stopping,
}

impl Health {
    pub(crate) fn waiting_for(what: &'static str) -> Self {
        Self(Arc::new(Mutex::new(State { phase: Phase::WaitingFor(what), checks: Vec::new() })))
    }

    /// Names the step of starting that is under way.
    pub(crate) fn wait_for(&self, what: &'static str) {
        self.0.lock().phase = Phase::WaitingFor(what);
    }

    pub(crate) fn set_ready(&self) {
        self.0.lock().phase = Phase::Ready;
    }

    /// Also drops the checks: parts that stop on purpose are not faults.
    pub(crate) fn set_stopping(&self) {
        *self.0.lock() = State { phase: Phase::Stopping, checks: Vec::new() };
    }

    /// Makes health depend on `part`, such as "the worker": `answers` must give true in time.
    pub(crate) fn add_check<F>(&self, part: &'static str, answers: impl Fn() -> F + Send + 'static)
    where
        F: Future<Output = bool> + Send + 'static,
    {
        self.0.lock().checks.push((part, Box::new(move || answers().boxed())));
    }

    /// Fails, naming the parts at fault, when only a restart would help.
    pub(crate) async fn alive(&self) -> Result<(), String> {
        let asked: Vec<_> = self.0.lock().checks.iter().map(|(part, ask)| (*part, ask())).collect();
        let faults = join_all(asked.into_iter().map(|(part, answer)| async move {
            let answered = timeout(CHECK_TIMEOUT, answer).await == Ok(true);
            (!answered).then(|| format!("{part} does not answer"))
        }));
        let faults: Vec<String> = faults.await.into_iter().flatten().collect();
        if faults.is_empty() { Ok(()) } else { Err(faults.join("; ")) }
    }

    /// Fails, saying why, when calls would not be served.
    pub(crate) async fn ready(&self) -> Result<(), String> {
        let phase = self.0.lock().phase;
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
        let health = Health::waiting_for("the database");
        assert_eq!(health.ready().await.unwrap_err(), "waiting for the database");
        assert_eq!(health.alive().await, Ok(()));
        health.set_ready();
        assert_eq!(health.ready().await, Ok(()));
    }

    #[tokio::test]
    async fn a_dead_part_is_a_fault_until_the_daemon_stops() {
        let health = Health::waiting_for("the database");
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
