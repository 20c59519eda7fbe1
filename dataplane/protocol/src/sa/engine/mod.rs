//! Paces one port's SA queries: a credit for each query in flight, with timeouts and retries.
//!
//! ```text
//! submit ─▶ waiting ─ its turn, and a credit ─▶ in flight ─▶ answered | timed out | send failed
//!    │       │   │                               │     ▲
//!    ▼       │   ▼                               └─────┘ silence, BUSY, or a new subnet manager
//! queue full ◀┘ cancelled
//! ```

mod flight;
mod flights;
mod handover;
mod outcome;
mod queue;
mod requester;
mod slots;
mod window;

use std::{collections::VecDeque, mem, time::Instant};

use self::{
    flight::{InFlight, Phase, Query},
    flights::InFlightTable,
    handover::Handover,
    queue::FairQueue,
    requester::RequesterStats,
    slots::Slots,
    window::Window,
};
pub use self::{
    outcome::{Completion, Counters, Outcome, QueryId, Transmit},
    requester::{Requester, RequesterLoad},
    slots::KERNEL_CAP,
};
use super::{Depth, Reply, Request, Settings, mad::Mad};

/// Paces one port's requests. After any input, drain `poll_transmit` and `poll_completion`, call
/// `poll_sm_check`, and call `handle_timeout` at `poll_timeout`.
pub struct Engine<T> {
    settings: Settings,
    queue_limit: usize,
    waiting: FairQueue<Query<T>>,
    flights: InFlightTable<T>,
    window: Window,
    completions: VecDeque<Completion<T>>,
    jitter: fastrand::Rng,
    handover: Handover,
    slots: Slots,
    peak_in_flight: usize,
    counters: Counters,
    requester_stats: RequesterStats,
}

impl<T> Engine<T> {
    pub fn new(settings: Settings, queue_limit: usize) -> Self {
        Self {
            settings,
            queue_limit,
            waiting: FairQueue::new(),
            flights: InFlightTable::new(),
            window: Window::default(),
            completions: VecDeque::new(),
            jitter: fastrand::Rng::with_seed(0),
            handover: Handover::default(),
            slots: Slots::default(),
            peak_in_flight: 0,
            counters: Counters::default(),
            requester_stats: RequesterStats::default(),
        }
    }

    /// Seeds the jitter of its retries. Engines that share an SA need different seeds.
    pub fn seed(&mut self, seed: u64) {
        self.jitter.seed(seed);
    }

    /// Queues a query. A full queue refuses it, unless a heavier requester's query can be evicted
    /// instead.
    pub fn submit(
        &mut self,
        now: Instant,
        request: Request,
        requester: Requester,
        context: T,
    ) -> QueryId {
        let id = QueryId(self.counters.queries);
        self.counters.queries += 1;
        self.requester_stats.count_query(requester);
        self.window.handle_query(now, self.settings.max_depth());
        if self.waiting.len() >= self.queue_limit
            && let Some(evicted) = self.waiting.evict(requester)
        {
            self.complete(now, evicted.end_unsent(now, Outcome::QueueFull));
        }
        let query = Query { request, requester, context, submitted: now };
        if self.waiting.len() < self.queue_limit {
            self.waiting.push(id, requester, query);
        } else {
            self.complete(now, query.end_unsent(now, Outcome::QueueFull));
        }
        id
    }

    /// Adds a requester to a waiting query, which is then sent on the earlier of their turns.
    pub fn share(&mut self, id: QueryId, requester: Requester) {
        self.waiting.share(id, requester);
    }

    /// The caller has gone. The query is not sent, or not sent again.
    pub fn cancel(&mut self, now: Instant, id: QueryId) {
        if let Some(query) = self.waiting.remove(id) {
            self.complete(now, query.end_unsent(now, Outcome::Cancelled));
        } else if let Some(flight) = self.flights.get(id) {
            flight.abandoned = true;
        }
    }

    /// Ends every query as cancelled, without waiting for those in flight.
    pub fn cancel_all(&mut self, now: Instant) {
        for id in self.flights.ids() {
            self.finish(now, id, Outcome::Cancelled);
        }
        while let Some((_, query)) = self.waiting.pop() {
            self.complete(now, query.end_unsent(now, Outcome::Cancelled));
        }
    }

    /// Applies to every query, including those in flight. A lower depth lets those finish.
    pub fn set_settings(&mut self, settings: Settings) {
        let before = mem::replace(&mut self.settings, settings);
        if (before.depth(), before.max_depth()) != (settings.depth(), settings.max_depth()) {
            self.peak_in_flight = 0;
            self.window.limit_to(settings.max_depth());
        }
    }

    pub fn handle_reply(&mut self, now: Instant, bytes: &[u8]) {
        if self.accept_reply(now, bytes).is_none() {
            self.counters.stray_replies += 1;
        }
    }

    /// The link has returned the start of a request that will get no reply.
    pub fn handle_unanswered(&mut self, now: Instant, bytes: &[u8]) {
        let Some(transaction) = Mad::parse(bytes).map(|mad| mad.transaction.get()) else { return };
        if let Some((id, flight, sent)) = self.flights.find(transaction)
            && flight.awaits(transaction)
        {
            self.handle_no_reply(now, id, sent);
        }
        self.flights.close_attempt(transaction);
    }

    /// Reports whether the last [`Transmit`] for this query was sent. If the query changes state
    /// before this call, that attempt counts as sent.
    pub fn handle_sent(&mut self, now: Instant, id: QueryId, result: Result<(), String>) {
        let Some(flight) = self.flights.get(id) else { return };
        match result {
            Ok(()) => self.count_sent(id),
            Err(reason) => {
                (flight.attempts, flight.is_uncounted) = (flight.attempts - 1, false);
                self.finish(now, id, Outcome::SendFailed(reason));
            }
        }
    }

    pub fn handle_timeout(&mut self, now: Instant) {
        let is_sm_check_due = self.next_sm_check().is_some_and(|sm_check| sm_check <= now);
        while let Some((sent, id)) = self.flights.first_awaited()
            && sent + self.settings.timeout() <= now
        {
            self.handle_no_reply(now, id, sent);
        }
        while let Some((_, id)) = self.flights.first_paused().filter(|&(until, _)| until <= now) {
            self.flights.set_phase(id, Phase::Due);
        }
        if is_sm_check_due {
            self.request_sm_check(now);
        }
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        let silence = self.flights.first_awaited().map(|(sent, _)| sent + self.settings.timeout());
        let pause = self.flights.first_paused().map(|(until, _)| until);
        [silence, pause, self.next_sm_check()].into_iter().flatten().min()
    }

    /// The next MAD to send: a retry first, and otherwise the next waiting query if a credit is
    /// free.
    pub fn poll_transmit(&mut self, now: Instant) -> Option<Transmit> {
        while let Some(id) = self.flights.first_due() {
            let flight = self.flights.get(id)?;
            if flight.timeouts > self.settings.retries() {
                let first_sent = flight.first_sent;
                self.bound_kernel_queue(now, first_sent);
                self.finish(now, id, Outcome::TimedOut);
            } else if flight.abandoned {
                self.finish(now, id, Outcome::Cancelled);
            } else {
                return self.attempt(now, id);
            }
        }
        if self.flights.len() >= self.depth() {
            return None;
        }
        let (id, query) = self.waiting.pop()?;
        self.flights.insert(id, InFlight::new(now, query));
        self.peak_in_flight = self.peak_in_flight.max(self.flights.len());
        self.window.handle_use(self.flights.len());
        self.attempt(now, id)
    }

    pub fn poll_completion(&mut self) -> Option<Completion<T>> {
        self.completions.pop_front()
    }

    pub fn settings(&self) -> Settings {
        self.settings
    }

    /// How many credits the port has now.
    pub fn depth(&self) -> usize {
        match self.settings.depth() {
            Depth::Fixed(depth) => depth as usize,
            Depth::Auto => self.window.size() as usize,
        }
    }

    /// When the query took its credit. `None` unless it is in flight.
    pub(super) fn first_sent(&self, id: QueryId) -> Option<Instant> {
        self.flights.first_sent(id)
    }

    pub fn in_flight(&self) -> usize {
        self.flights.len()
    }

    /// The most queries that were in flight at once, since the depth was last set.
    pub fn peak_in_flight(&self) -> usize {
        self.peak_in_flight
    }

    pub fn queue_length(&self) -> usize {
        self.waiting.len()
    }

    pub fn counters(&self) -> Counters {
        self.counters
    }

    /// The heaviest requesters, heaviest first.
    pub fn requesters(&self) -> Vec<RequesterLoad> {
        self.requester_stats.loads(|requester| self.waiting.waiting_for(requester))
    }

    /// The queries of each of the latest users. A process stands for its user, and has the pid 0.
    pub fn users(&self) -> &[(Requester, u64)] {
        &self.requester_stats.users
    }

    /// The processes that have made their first query since the last call.
    pub fn take_unnamed(&mut self) -> Vec<Requester> {
        std::mem::take(&mut self.requester_stats.unnamed)
    }

    /// Keeps a process's name for as long as it is among the requesters.
    pub fn set_command(&mut self, requester: Requester, command: String) {
        self.requester_stats.set_command(requester, command);
    }

    /// The name that [`Self::set_command`] was given.
    pub fn command(&self, requester: Requester) -> Option<&str> {
        self.requester_stats.command(requester)
    }

    /// Returns `None` for a stray reply.
    fn accept_reply(&mut self, now: Instant, bytes: &[u8]) -> Option<()> {
        let mad = Mad::parse(bytes)?;
        let transaction = mad.transaction.get();
        let (id, flight, sent) = self.flights.find(transaction)?;
        flight.query.request.is_answered_by(&mad).then_some(())?;
        self.slots.freed = Some(now);
        if mad.is_busy() || mad.says_no_sa() {
            self.counters.busy_replies += u64::from(mad.is_busy());
            self.handover.sm_check |= mad.says_no_sa();
            self.window.handle_overload(now, sent);
            // BUSY for an earlier attempt says nothing about the current one.
            let phase = if flight.awaits(transaction) {
                flight.back_off(now, &self.settings, &mut self.jitter).map(Phase::Paused)
            } else {
                Some(flight.phase)
            };
            if let Some(phase) = phase {
                self.flights.close_attempt(transaction);
                self.flights.set_phase(id, phase);
                return Some(());
            }
        } else {
            // Grow only up to the demand: unused depth is no evidence that the SA can handle it.
            let wanted = (self.flights.len() + self.waiting.len()).try_into().unwrap_or(u32::MAX);
            self.window.handle_answer(now, sent, self.settings.max_depth().min(wanted));
            self.handle_sa_alive(now, sent);
        }
        self.finish(now, id, Outcome::Answered(Reply::new(&mad, bytes.len())));
        Some(())
    }

    fn count_sent(&mut self, id: QueryId) {
        if let Some(flight) = self.flights.get(id)
            && mem::take(&mut flight.is_uncounted)
        {
            self.counters.mads_sent += 1;
            self.counters.retries += u64::from(flight.attempts > 1);
            self.requester_stats.count_mad(flight.query.requester);
        }
    }

    fn handle_no_reply(&mut self, now: Instant, id: QueryId, sent: Instant) {
        let Some(flight) = self.flights.get(id) else { return };
        flight.timeouts += 1;
        let phase =
            if self.settings.depth() == Depth::Auto && flight.timeouts <= self.settings.retries() {
                Phase::Paused(flight.jittered_retry(now, &self.settings, &mut self.jitter))
            } else {
                Phase::Due
            };
        self.flights.set_phase(id, phase);
        self.window.handle_overload(now, sent);
        self.handover.sm_check = true;
    }

    fn attempt(&mut self, now: Instant, id: QueryId) -> Option<Transmit> {
        self.count_sent(id);
        let &mut InFlight { timeouts, retry_delay, .. } = self.flights.get(id)?;
        let reply_window = self.reply_window(timeouts).saturating_sub(retry_delay);
        let (transaction, flight) = self.flights.open_attempt(now, id)?;
        let mad = flight.query.request.encode(transaction);
        Some(Transmit { query: id, mad, reply_window, generation: self.slots.generation })
    }

    /// Ends a query in flight, which returns its credit.
    fn finish(&mut self, now: Instant, id: QueryId, outcome: Outcome) {
        self.count_sent(id);
        if let Some(flight) = self.flights.remove(id) {
            self.complete(now, flight.end(now, outcome));
        }
    }

    fn complete(&mut self, now: Instant, completion: Completion<T>) {
        self.counters.count(&completion.outcome);
        self.completions.push_back(completion);
        if self.flights.len() + self.waiting.len() == 0 {
            self.window.handle_idle(now);
        }
    }
}

#[cfg(test)]
mod tests;
