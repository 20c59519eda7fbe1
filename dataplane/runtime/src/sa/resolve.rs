use std::{
    pin::Pin,
    task::{Context, Poll},
    time::{Duration, Instant},
};

use tokio::sync::oneshot;
use weft_protocol::sa::{PathQuery, Requester, Resolution, WaiterId};

use super::{
    Port,
    port::{Caller, State},
};

/// A path lookup in progress. Dropping it cancels its query, unless another lookup waits for that
/// too.
#[derive(Debug)]
#[must_use = "dropping it cancels the lookup"]
pub struct Resolve(Progress);

#[derive(Debug)]
enum Progress {
    Hit(Resolution),
    Waiting { port: Port, waiter: WaiterId, end: oneshot::Receiver<Resolution> },
}

impl Port {
    /// Finds a path from this port, for this process.
    pub fn resolve(&self, query: PathQuery) -> Resolve {
        self.resolve_for(Requester::Local, query)
    }

    /// Finds a path in the cache, or else in a query that equal lookups share. The query joins the
    /// queue now, not when it is polled, and waits for `requester`'s turn. A cached path that is due
    /// is checked in the same way, and is given as [stale](super::Answer::Stale) once the SA has
    /// left that check, or every query, unanswered for 500 ms.
    pub fn resolve_for(&self, requester: Requester, query: PathQuery) -> Resolve {
        self.update(|state| {
            let now = Instant::now();
            match state.cache.lookup(now, &query) {
                Some(hit) => Resolve(Progress::Hit(hit)),
                None => self.wait(state, |State { cache, engine, .. }, caller| {
                    cache.ask(now, engine, requester, &query, caller)
                }),
            }
        })
    }

    /// Asks the SA, whatever the cache holds. The answer corrects the cache.
    pub fn ask_sa(&self, requester: Requester, query: PathQuery) -> Resolve {
        self.update(|state| {
            self.wait(state, |State { cache, engine, .. }, caller| {
                cache.bypass(Instant::now(), engine, requester, &query, caller)
            })
        })
    }

    /// Like [`Port::resolve_for`], for an unprivileged user. If that has wasted too many queries, a
    /// miss returns the time after which to try again.
    pub(crate) fn resolve_limited(
        &self,
        requester: Requester,
        user: Option<u32>,
        query: PathQuery,
    ) -> Result<Resolve, Duration> {
        self.update(|state| {
            let now = Instant::now();
            if let Some(hit) = state.cache.lookup(now, &query) {
                return Ok(Resolve(Progress::Hit(hit)));
            }
            let delay = state.cache.miss_delay(now, user, &query);
            if !delay.is_zero() {
                return Err(delay);
            }
            Ok(self.wait(state, |State { cache, engine, .. }, caller| {
                let waiter = cache.ask(now, engine, requester, &query, caller);
                cache.charge_to(user, &query);
                waiter
            }))
        })
    }

    /// Returns the cached answer. On a miss it starts the query for a later lookup, within the same
    /// limit as [`Port::resolve_limited`].
    pub(crate) fn try_resolve(
        &self,
        requester: Requester,
        user: Option<u32>,
        query: PathQuery,
    ) -> Result<Option<Resolution>, Duration> {
        self.update(|State { cache, engine, .. }| {
            let now = Instant::now();
            let hit = cache.lookup(now, &query);
            if hit.is_none() {
                let delay = cache.miss_delay(now, user, &query);
                if !delay.is_zero() {
                    return Err(delay);
                }
                cache.prefetch(now, engine, requester, &query);
                cache.charge_to(user, &query);
                self.0.wake.notify_one();
            }
            Ok(hit)
        })
    }

    fn wait(&self, state: &mut State, ask: impl FnOnce(&mut State, Caller) -> WaiterId) -> Resolve {
        let (caller, end) = oneshot::channel();
        let waiter = ask(state, caller);
        // Without a free credit there is no need to wake the driver: the thread that frees one
        // sends the next query.
        if state.engine.in_flight() < state.engine.depth() || state.needs_earlier_timer() {
            self.0.wake.notify_one();
        }
        Resolve(Progress::Waiting { port: self.clone(), waiter, end })
    }
}

impl Resolve {
    /// Whether the cache had the answer.
    #[cfg(feature = "rdma")]
    pub(crate) fn is_hit(&self) -> bool {
        matches!(self.0, Progress::Hit(_))
    }
}

impl Future for Resolve {
    type Output = Resolution;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Resolution> {
        match &mut self.0 {
            Progress::Hit(hit) => Poll::Ready(hit.clone()),
            Progress::Waiting { end, .. } => Pin::new(end).poll(context).map(|end| {
                end.expect("the cache ends every lookup, and this future keeps it alive")
            }),
        }
    }
}

impl Drop for Resolve {
    fn drop(&mut self) {
        if let Progress::Waiting { port, waiter, end } = &self.0
            && !end.is_terminated()
        {
            port.update(|State { cache, engine, .. }| {
                cache.cancel(Instant::now(), engine, *waiter)
            });
        }
    }
}
