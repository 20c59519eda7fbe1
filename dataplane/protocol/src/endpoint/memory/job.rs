//! One remote-memory access on verbs, and the work requests that carry it out.

use bytes::Bytes;

use super::{Atomic, Denial, RemoteKey, Width, Work, atomic::Change, wire::Answer};
use crate::endpoint::{Operation, Output, TransferError, operation::Posted};

/// Only a word that is written constantly needs this many.
///
/// Limit (Transfers): Compare-and-swap attempts for one emulated atomic.
/// Past it: The atomic fails.
const MAX_ROUNDS: u32 = 10_000;

pub(super) enum Job {
    User(Box<UserJob>),
    /// The read of a message that the peer has exposed.
    Fetch {
        key: RemoteKey,
        len: usize,
    },
}

impl Job {
    pub(super) fn user(&self) -> Option<&UserJob> {
        match self {
            Self::User(job) => Some(job),
            Self::Fetch { .. } => None,
        }
    }

    pub(super) fn size(&self) -> usize {
        match self {
            Self::User(job) => job.posted.operation.size(),
            Self::Fetch { len, .. } => *len,
        }
    }
}

pub(super) struct UserJob {
    pub(super) posted: Posted,
    /// The peer's description of the region, if it was requested for this job.
    pub(super) answer: Option<Result<Answer, Denial>>,
    /// How often the peer's device has refused it.
    pub(super) refusals: u8,
    /// For an emulated atomic: the expected value of the enclosing word.
    guess: u64,
    rounds: u32,
}

impl UserJob {
    pub(super) fn new(posted: Posted) -> Self {
        Self { posted, answer: None, refusals: 0, guess: 0, rounds: 0 }
    }

    /// Whether it is built from compare-and-swap, and so may take several rounds.
    pub(super) fn is_emulated(&self) -> bool {
        self.emulation().is_some()
    }

    /// The next work request, for the region at `base`. `None` if the access has no bytes.
    pub(super) fn work(&self, base: RemoteKey) -> Option<(RemoteKey, Work)> {
        let (offset, work) = match (&self.posted.operation, self.emulation()) {
            (operation, _) if operation.size() == 0 => return None,
            (Operation::Put { offset, payload, .. }, _) => (*offset, Work::Write(payload.clone())),
            (Operation::Get { offset, len, .. }, _) => (*offset, Work::Read(*len)),
            (Operation::Atomic { offset, .. }, Some(change)) => (
                offset & !7,
                Work::CompareSwap { expected: self.guess, new: change.apply(self.guess) },
            ),
            (&Operation::Atomic { offset, atomic: Atomic::Add(operand), .. }, None) => {
                (offset, Work::FetchAdd(operand))
            }
            (
                &Operation::Atomic {
                    offset, atomic: Atomic::CompareSwap { expected, new }, ..
                },
                None,
            ) => (offset, Work::CompareSwap { expected, new }),
            _ => return None,
        };
        Some((RemoteKey { address: base.address.wrapping_add(offset), ..base }, work))
    }

    /// The job's result, given what the device fetched. `None` if it needs another attempt.
    pub(super) fn handle_fetched(
        &mut self,
        fetched: Bytes,
    ) -> Option<Result<Output, TransferError>> {
        let word = fetched.first_chunk().copied().map_or(0, u64::from_ne_bytes);
        Some(Ok(match (&self.posted.operation, self.emulation()) {
            // If the change leaves the word as it is, no write is needed: the read was the whole
            // atomic.
            (_, Some(change)) if word == self.guess || change.apply(word) == word => {
                Output::Word(change.value_in(word))
            }
            (_, Some(_)) => {
                (self.guess, self.rounds) = (word, self.rounds + 1);
                let why = || format!("the word changed under each of {MAX_ROUNDS} attempts");
                return (self.rounds >= MAX_ROUNDS).then(|| Err(TransferError::NotStarted(why())));
            }
            (Operation::Atomic { .. }, None) => Output::Word(word),
            (Operation::Get { .. }, None) => Output::Bytes(fetched),
            _ => Output::Nothing,
        }))
    }

    fn emulation(&self) -> Option<Change> {
        match self.posted.operation {
            Operation::Atomic {
                width: Width::U64,
                atomic: Atomic::Add(_) | Atomic::CompareSwap { .. },
                ..
            } => None,
            Operation::Atomic { offset, width, atomic, .. } => {
                Some(Change::new(atomic, width, offset))
            }
            _ => None,
        }
    }
}
