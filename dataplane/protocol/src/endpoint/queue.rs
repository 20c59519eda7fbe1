use std::collections::VecDeque;

use super::{MAX_MESSAGE, MAX_PENDING, OperationId, TransferError, operation::Posted};

/// An operation that a lane has refused, and why.
#[derive(Debug)]
pub(super) struct Declined(pub(super) Box<(Posted, TransferError)>);

impl Declined {
    pub(super) fn new(posted: Posted, error: TransferError) -> Self {
        Self(Box::new((posted, error)))
    }

    pub(super) fn unsupported(posted: Posted) -> Self {
        let error = TransferError::Unsupported(posted.operation.kind());
        Self::new(posted, error)
    }
}

/// Waiting operations, bounded in number and in bytes.
#[derive(Default)]
pub(super) struct PendingQueue {
    operations: VecDeque<Posted>,
    bytes: usize,
    messages: usize,
}

impl PendingQueue {
    /// Room for the largest message behind the one that is being sent.
    ///
    /// Limit (Transfers): Bytes queued per connection, counted separately for sends and remote
    /// accesses.
    /// Past it: `QUEUE_FULL`
    const MAX_BYTES: usize = 2 * MAX_MESSAGE;

    /// `limit` is the largest size that the lane carries for this kind of operation.
    #[inline]
    pub(super) fn push(&mut self, posted: Posted, limit: usize) -> Result<(), Declined> {
        let len = posted.operation.size();
        if len > limit {
            return Err(Declined::new(posted, TransferError::TooLarge { len, limit }));
        }
        if self.operations.len() >= MAX_PENDING || self.bytes + len > Self::MAX_BYTES {
            return Err(Declined::new(posted, TransferError::QueueFull));
        }
        self.bytes += len;
        self.messages += usize::from(posted.operation.is_message());
        self.operations.push_back(posted);
        Ok(())
    }

    pub(super) fn into_operations(self) -> impl Iterator<Item = Posted> {
        self.operations.into_iter()
    }

    pub(super) fn messages(&self) -> usize {
        self.messages
    }

    pub(super) fn front(&self) -> Option<&Posted> {
        self.operations.front()
    }

    /// The first operation, unless an older one is unfinished on another lane.
    pub(super) fn next(&self, oldest_elsewhere: Option<OperationId>) -> Option<&Posted> {
        self.front().filter(|posted| oldest_elsewhere.is_none_or(|oldest| posted.id < oldest))
    }

    pub(super) fn ids(&self) -> impl DoubleEndedIterator<Item = OperationId> {
        self.operations.iter().map(|posted| posted.id)
    }

    #[inline]
    pub(super) fn pop(&mut self) -> Option<Posted> {
        self.remove_at(0)
    }

    pub(super) fn remove(&mut self, id: OperationId) -> Option<Posted> {
        let index = self.operations.iter().position(|posted| posted.id == id)?;
        self.remove_at(index)
    }

    #[inline]
    fn remove_at(&mut self, index: usize) -> Option<Posted> {
        let operation = &self.operations.get(index)?.operation;
        self.bytes -= operation.size();
        self.messages -= usize::from(operation.is_message());
        if index == 0 { self.operations.pop_front() } else { self.operations.remove(index) }
    }
}
