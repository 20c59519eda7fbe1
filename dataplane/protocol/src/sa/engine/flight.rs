//! A query, and its retry state once it holds a credit.

use std::time::{Duration, Instant};

use super::{Completion, Outcome, Requester};
use crate::sa::{Request, Settings};

/// The backoff after the first BUSY reply. It doubles with each further one, up to the maximum.
const INITIAL_BACKOFF: Duration = Duration::from_millis(20);
const MAX_BACKOFF: Duration = Duration::from_secs(1);
/// A retry after a timeout is delayed by up to a quarter of the timeout, and by at most this.
const MAX_JITTER: Duration = Duration::from_millis(500);
/// Limits restarts, so that repeated subnet manager failovers cannot keep a query alive for ever.
const MAX_RESTARTS: u32 = 4;

pub(super) struct Query<T> {
    pub request: Request,
    pub requester: Requester,
    pub context: T,
    pub submitted: Instant,
}

impl<T> Query<T> {
    pub(super) fn end_unsent(self, now: Instant, outcome: Outcome) -> Completion<T> {
        InFlight::new(now, self).end(now, outcome)
    }
}

/// What a query in flight is waiting for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    /// A reply to the attempt that was due at this time. The deadline is not stored, so that a new
    /// timeout setting applies to it too.
    Awaited(Instant),
    /// The end of its backoff after a BUSY reply or a timeout.
    Paused(Instant),
    /// Its next attempt.
    Due,
}

pub(super) struct InFlight<T> {
    pub query: Query<T>,
    pub phase: Phase,
    /// The transaction id and send time of each open attempt. Each has its own id, because the
    /// kernel refuses one that it still awaits. A reply to any of them is accepted, so a slow SA's
    /// work is not wasted.
    pub transactions: Vec<(u32, Instant)>,
    pub attempts: u32,
    /// Whether its last attempt has yet to be added to the counters.
    pub is_uncounted: bool,
    /// Attempts that got no reply. Only these count against the retry limit.
    pub timeouts: u32,
    /// The caller has gone. The SA still has the request, so the credit is not returned yet.
    pub abandoned: bool,
    /// The jitter before its next attempt. It is subtracted from that attempt's timeout, so the
    /// query ends no later.
    pub retry_delay: Duration,
    pub first_sent: Instant,
    /// When it was first sent to the current subnet manager.
    started: Instant,
    restarts: u32,
    backoff: Duration,
}

impl<T> InFlight<T> {
    pub(super) fn new(now: Instant, query: Query<T>) -> Self {
        Self {
            query,
            phase: Phase::Due,
            transactions: Vec::new(),
            attempts: 0,
            is_uncounted: false,
            timeouts: 0,
            abandoned: false,
            retry_delay: Duration::ZERO,
            first_sent: now,
            started: now,
            restarts: 0,
            backoff: INITIAL_BACKOFF,
        }
    }

    /// Whether this is the attempt whose reply is awaited now.
    pub(super) fn awaits(&self, transaction: u32) -> bool {
        matches!(self.phase, Phase::Awaited(_))
            && self.transactions.last().is_some_and(|&(last, _)| last == transaction)
    }

    /// When to retry after BUSY. `None` once the query has taken as long as all its timeouts would.
    pub(super) fn back_off(
        &mut self,
        now: Instant,
        settings: &Settings,
        rng: &mut fastrand::Rng,
    ) -> Option<Instant> {
        // Jitter keeps ports that got BUSY together from retrying together.
        let resume = now + self.backoff.mul_f64(0.5 + rng.f64() / 2.0);
        self.backoff = (self.backoff * 2).min(MAX_BACKOFF);
        (resume < self.started + settings.timeout() * (settings.retries() + 1)).then_some(resume)
    }

    /// When to retry after a timeout. Without jitter, requests that overflowed the SA's queue
    /// together would overflow it again at every retry.
    pub(super) fn jittered_retry(
        &mut self,
        now: Instant,
        settings: &Settings,
        rng: &mut fastrand::Rng,
    ) -> Instant {
        self.retry_delay = (settings.timeout() / 4).min(MAX_JITTER).mul_f64(rng.f64());
        now + self.retry_delay
    }

    /// Resets the retry state, because earlier attempts went to the wrong place. Returns false
    /// after [`MAX_RESTARTS`].
    pub(super) fn restart(&mut self, now: Instant) -> bool {
        let allowed = self.restarts < MAX_RESTARTS;
        if allowed {
            self.restarts += 1;
            (self.started, self.timeouts, self.backoff) = (now, 0, INITIAL_BACKOFF);
            self.retry_delay = Duration::ZERO;
        }
        allowed
    }

    pub(super) fn end(self, now: Instant, outcome: Outcome) -> Completion<T> {
        Completion {
            context: self.query.context,
            outcome,
            submitted: self.query.submitted,
            queued: self.first_sent - self.query.submitted,
            flight: now - self.first_sent,
            attempts: self.attempts,
        }
    }
}
