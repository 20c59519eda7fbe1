//! An engine's outputs: transmits, completions and counters.

use std::time::{Duration, Instant};

use crate::sa::{MAD_SIZE, Reply};

/// Names a query within its engine. Ids rise in the order of submission.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct QueryId(pub(super) u64);

/// How a query ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The SA replied, with any status. BUSY is returned only once retries have not helped.
    Answered(Reply),
    TimedOut,
    SendFailed(String),
    QueueFull,
    Cancelled,
}

/// The result of a query. Each query has exactly one.
#[derive(Debug)]
pub struct Completion<T> {
    /// What was given to `submit`.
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

/// A MAD to send to the SA. Call `handle_sent` before the next reply or transmit.
#[derive(Clone, Debug)]
pub struct Transmit {
    pub query: QueryId,
    pub mad: [u8; MAD_SIZE],
    /// How long the link is to wait for the reply.
    pub reply_window: Duration,
    /// Rises when all earlier requests are of no more use. The link then cancels them before it
    /// sends this one, and drops any of them that reaches it later from another thread.
    pub generation: u64,
}

/// A port's counters. Each query is waiting, is in flight, or has exactly one outcome.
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
    /// Queries refused by a full queue, or evicted from it.
    pub queue_full: u64,
    /// Queries that were not sent, or not sent again, because their callers had gone.
    pub cancelled: u64,
    /// MADs sent, retries included.
    pub mads_sent: u64,
    /// Of those, the ones sent again: after a timeout, after BUSY, or to a new subnet manager.
    pub retries: u64,
    /// Replies that were dropped as late, duplicate, unknown or malformed.
    pub stray_replies: u64,
    /// Replies that said that the SA was busy.
    pub busy_replies: u64,
    /// Times that the subnet manager was found at another LID.
    pub sm_changes: u64,
}

impl Counters {
    pub(super) fn count(&mut self, outcome: &Outcome) {
        *match outcome {
            Outcome::Answered(_) => &mut self.answered,
            Outcome::TimedOut => &mut self.timed_out,
            Outcome::SendFailed(_) => &mut self.send_failed,
            Outcome::QueueFull => &mut self.queue_full,
            Outcome::Cancelled => &mut self.cancelled,
        } += 1;
    }
}
