//! One port's credits: which requests may be in flight, and when to give up on them.
//!
//! ```text
//! submit ─▶ waiting ─ a free credit ─▶ in flight ─▶ answered | timed out | send failed
//!    │         │                        │     ▲
//!    ▼         ▼                        └─────┘ silence, with retries left
//! queue full   cancelled
//! ```

mod queue;
mod requester;

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::{Duration, Instant},
};

pub use self::requester::{Requester, RequesterLoad};
use self::{queue::FairQueue, requester::Ledger};
use super::{Depth, MAD_SIZE, Reply, Request, Settings, mad::Mad};

/// Names a query within its engine. Ids rise in the order of submission.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct QueryId(u64);

/// How a query ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    Answered(Reply),
    TimedOut,
    SendFailed(String),
    QueueFull,
    Cancelled,
}

/// The end of a query. Each has exactly one.
#[derive(Debug)]
pub struct Completion<T> {
    /// What was given to [`Engine::submit`].
    pub context: T,
    pub outcome: Outcome,
    pub submitted: Instant,
    /// How long it waited for a credit.
    pub queued: Duration,
    /// How long it held one.
    pub flight: Duration,
    /// How many MADs were sent for it.
    pub attempts: u32,
}

/// A MAD to send to the SA. Call [`Engine::handle_sent`] before the next reply or transmit.
#[derive(Debug)]
pub struct Transmit {
    pub query: QueryId,
    pub mad: [u8; MAD_SIZE],
    /// How long a reply would be of use: until the query's last retry times out.
    pub reply_window: Duration,
}

/// A port's work so far. Each query is waiting, is in flight, or has exactly one outcome.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Queries submitted.
    pub queries: u64,
    /// Queries that the SA answered, with any status.
    pub answered: u64,
    /// Queries that got no reply after every retry.
    pub timed_out: u64,
    /// Queries that could not be sent.
    pub send_failed: u64,
    /// Queries refused because the queue was full.
    pub queue_full: u64,
    /// Queries that were not sent, or not sent again, because their callers had gone.
    pub cancelled: u64,
    /// MADs sent, retries included.
    pub mads_sent: u64,
    /// Of those, the retries.
    pub retries: u64,
    /// Replies that were dropped as late, duplicate, unknown or malformed.
    pub stray_replies: u64,
    /// Replies that said that the SA was busy.
    pub busy_replies: u64,
    /// Times that the subnet manager was found at another LID.
    pub sm_changes: u64,
}

struct Query<T> {
    request: Request,
    requester: Requester,
    context: T,
    submitted: Instant,
}

struct Flight<T> {
    query: Query<T>,
    first_sent: Instant,
    last_sent: Instant,
    /// One for each attempt, since the kernel refuses an id that it still awaits. A reply to any of
    /// them will do: a slow SA has then not worked in vain.
    transactions: Vec<u32>,
    /// The caller has gone. The SA still has the request, so the credit stays taken.
    abandoned: bool,
}

/// Paces one port's requests. After any input, drain `poll_transmit` and `poll_completion`, and
/// call `handle_timeout` at `poll_timeout`.
pub struct Engine<T> {
    settings: Settings,
    queue_limit: usize,
    waiting: FairQueue<Query<T>>,
    flights: BTreeMap<QueryId, Flight<T>>,
    transactions: BTreeMap<u32, QueryId>,
    /// Flights that await a reply, by their last send. Deadlines are not stored, so that a new
    /// timeout applies to them too.
    awaited: BTreeSet<(Instant, QueryId)>,
    /// The other flights, which are due to be sent again.
    overdue: BTreeSet<QueryId>,
    completions: VecDeque<Completion<T>>,
    next_transaction: u32,
    peak_in_flight: usize,
    counters: Counters,
    ledger: Ledger,
}

impl<T> Engine<T> {
    pub fn new(settings: Settings, queue_limit: usize) -> Self {
        Self {
            settings,
            queue_limit,
            waiting: FairQueue::new(),
            flights: BTreeMap::new(),
            transactions: BTreeMap::new(),
            awaited: BTreeSet::new(),
            overdue: BTreeSet::new(),
            completions: VecDeque::new(),
            next_transaction: 1,
            peak_in_flight: 0,
            counters: Counters::default(),
            ledger: Ledger::default(),
        }
    }

    /// A full queue refuses it, unless a heavier requester can give up a query instead.
    pub fn submit(
        &mut self,
        now: Instant,
        request: Request,
        requester: Requester,
        context: T,
    ) -> QueryId {
        let id = QueryId(self.counters.queries);
        self.counters.queries += 1;
        self.ledger.count_query(requester);
        if self.waiting.len() >= self.queue_limit
            && let Some(pushed_out) = self.waiting.push_out(requester)
        {
            self.end_unsent(now, pushed_out, Outcome::QueueFull);
        }
        let query = Query { request, requester, context, submitted: now };
        if self.waiting.len() < self.queue_limit {
            self.waiting.push(id, requester, query);
        } else {
            self.end_unsent(now, query, Outcome::QueueFull);
        }
        id
    }

    /// Another requester waits for this query too, so it goes at the earlier of their turns.
    pub fn share(&mut self, id: QueryId, requester: Requester) {
        self.waiting.share(id, requester);
    }

    /// The caller has gone. A waiting query ends now, and one in flight is not sent again.
    pub fn cancel(&mut self, now: Instant, id: QueryId) {
        if let Some(query) = self.waiting.remove(id) {
            self.end_unsent(now, query, Outcome::Cancelled);
        } else if let Some(flight) = self.flights.get_mut(&id) {
            flight.abandoned = true;
        }
    }

    /// Ends every query as cancelled, without waiting for those in flight.
    pub fn cancel_all(&mut self, now: Instant) {
        while let Some((&id, _)) = self.flights.first_key_value() {
            self.land(now, id, Outcome::Cancelled);
        }
        while let Some((_, query)) = self.waiting.pop() {
            self.end_unsent(now, query, Outcome::Cancelled);
        }
    }

    /// Applies to every query, those in flight included. A lower depth lets them land.
    pub fn set_settings(&mut self, settings: Settings) {
        if settings.depth() != self.settings.depth() {
            self.peak_in_flight = 0;
        }
        self.settings = settings;
    }

    pub fn handle_reply(&mut self, now: Instant, bytes: &[u8]) {
        let answer = Mad::parse(bytes).and_then(|mad| {
            let id = *self.transactions.get(&mad.transaction.get())?;
            let matches = self.flights.get(&id)?.query.request.is_answered_by(&mad);
            matches.then(|| (id, Reply::new(&mad, bytes.len())))
        });
        match answer {
            Some((id, reply)) => self.land(now, id, Outcome::Answered(reply)),
            None => self.counters.stray_replies += 1,
        }
    }

    /// The link has given back the start of a request to which no reply will come.
    pub fn handle_unanswered(&mut self, bytes: &[u8]) {
        let Some(transaction) = Mad::parse(bytes).map(|mad| mad.transaction.get()) else { return };
        if let Some(&id) = self.transactions.get(&transaction)
            && let Some(flight) = self.flights.get(&id)
            && flight.transactions.last() == Some(&transaction)
        {
            self.awaited.remove(&(flight.last_sent, id));
            self.overdue.insert(id);
        }
    }

    /// Says whether the last [`Transmit`] for this query left the node, or why not.
    pub fn handle_sent(&mut self, now: Instant, id: QueryId, result: Result<(), String>) {
        let Some(flight) = self.flights.get_mut(&id) else { return };
        match result {
            Ok(()) => {
                self.counters.mads_sent += 1;
                self.ledger.count_mad(flight.query.requester);
                self.counters.retries += u64::from(flight.transactions.len() > 1);
            }
            Err(reason) => {
                if let Some(transaction) = flight.transactions.pop() {
                    self.transactions.remove(&transaction);
                }
                self.land(now, id, Outcome::SendFailed(reason));
            }
        }
    }

    pub fn handle_timeout(&mut self, now: Instant) {
        while self.poll_timeout().is_some_and(|deadline| deadline <= now) {
            self.overdue.extend(self.awaited.pop_first().map(|(_, id)| id));
        }
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        self.awaited.first().map(|&(sent, _)| sent + self.settings.timeout())
    }

    /// The next MAD to send: a retry, else the longest waiter if a credit is free.
    pub fn poll_transmit(&mut self, now: Instant) -> Option<Transmit> {
        while let Some(id) = self.overdue.pop_first() {
            let Some(flight) = self.flights.get(&id) else { continue };
            if flight.transactions.len() as u32 > self.settings.retries() {
                self.land(now, id, Outcome::TimedOut);
            } else if flight.abandoned {
                self.land(now, id, Outcome::Cancelled);
            } else {
                return self.attempt(now, id);
            }
        }
        if self.flights.len() >= self.depth() {
            return None;
        }
        let (id, query) = self.waiting.pop()?;
        let transactions = Vec::new();
        let flight =
            Flight { query, first_sent: now, last_sent: now, transactions, abandoned: false };
        self.flights.insert(id, flight);
        self.peak_in_flight = self.peak_in_flight.max(self.flights.len());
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
            Depth::Auto => 1,
        }
    }

    pub fn in_flight(&self) -> usize {
        self.flights.len()
    }

    /// The most in flight just after a query took a credit, since the depth last changed.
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
        self.ledger.loads(|requester| self.waiting.places_of(requester))
    }

    fn attempt(&mut self, now: Instant, id: QueryId) -> Option<Transmit> {
        let flight = self.flights.get_mut(&id)?;
        // An id comes round again after 2^32 MADs, which takes hours; a flight lasts minutes at most.
        let transaction = self.next_transaction;
        self.next_transaction = transaction.wrapping_add(1);
        let attempts_left = self.settings.retries() + 1 - flight.transactions.len() as u32;
        flight.transactions.push(transaction);
        flight.last_sent = now;
        self.transactions.insert(transaction, id);
        self.awaited.insert((now, id));
        Some(Transmit {
            query: id,
            mad: flight.query.request.encode(transaction),
            reply_window: self.settings.timeout() * attempts_left,
        })
    }

    /// Ends a flight, which returns its credit.
    fn land(&mut self, now: Instant, id: QueryId, outcome: Outcome) {
        let Some(flight) = self.flights.remove(&id) else { return };
        self.awaited.remove(&(flight.last_sent, id));
        self.overdue.remove(&id);
        for transaction in &flight.transactions {
            self.transactions.remove(transaction);
        }
        self.complete(Completion {
            context: flight.query.context,
            outcome,
            submitted: flight.query.submitted,
            queued: flight.first_sent - flight.query.submitted,
            flight: now - flight.first_sent,
            attempts: flight.transactions.len() as u32,
        });
    }

    fn end_unsent(&mut self, now: Instant, query: Query<T>, outcome: Outcome) {
        let Query { context, submitted, .. } = query;
        let (queued, flight) = (now - submitted, Duration::ZERO);
        self.complete(Completion { context, outcome, submitted, queued, flight, attempts: 0 });
    }

    fn complete(&mut self, completion: Completion<T>) {
        *match completion.outcome {
            Outcome::Answered(_) => &mut self.counters.answered,
            Outcome::TimedOut => &mut self.counters.timed_out,
            Outcome::SendFailed(_) => &mut self.counters.send_failed,
            Outcome::QueueFull => &mut self.counters.queue_full,
            Outcome::Cancelled => &mut self.counters.cancelled,
        } += 1;
        self.completions.push_back(completion);
    }
}

#[cfg(test)]
mod tests;
