use std::{
    collections::VecDeque,
    task::{Context, Poll, Waker},
};

use weft_protocol::endpoint::{Completion, id_distance};

use crate::{OperationId, Output, TransferError, pending::Guard};

enum Waiter {
    Future {
        /// A flush also reports the failures of detached operations.
        is_flush: bool,
        waker: Option<Waker>,
    },
    /// Finished, and not yet collected by its future.
    Finished(Completion),
    /// Finished without an output, as every send is. It avoids moving a whole `Completion`.
    Done,
    Detached {
        _guard: Guard,
    },
}

/// The waiter of each of a connection's operations.
#[derive(Default)]
pub(crate) struct Waiters {
    /// Sorted by id. Operations mostly finish in that order too, so this is faster than a hash map.
    queue: VecDeque<(OperationId, Waiter)>,
    /// The first failure of a detached operation since the last flush.
    detached_failure: Option<TransferError>,
    is_closed: bool,
}

impl Waiters {
    /// Adds a waiter. `id` must be the connection's latest.
    #[inline]
    pub(crate) fn expect(&mut self, id: OperationId, is_flush: bool) {
        self.queue.push_back((id, Waiter::Future { is_flush, waker: None }));
    }

    /// A fast path for [`Self::poll`]: the oldest operation has finished without an output.
    #[inline]
    pub(crate) fn take_if_done(&mut self, id: OperationId) -> bool {
        let is_done = matches!(self.queue.front(), Some((first, Waiter::Done)) if *first == id);
        is_done && !self.is_closed && self.queue.pop_front().is_some()
    }

    /// Returns an expected operation's completion, once.
    pub(crate) fn poll(&mut self, id: OperationId, context: &Context<'_>) -> Poll<Completion> {
        let Some(index) = self.index_of(id) else { return Poll::Pending };
        if let Waiter::Future { waker, .. } = &mut self.queue[index].1 {
            *waker = Some(context.waker().clone());
            return Poll::Pending;
        }
        self.remove(index).map_or(Poll::Pending, Poll::Ready)
    }

    /// Returns the completion if there is one. Otherwise the next flush reports a failure.
    pub(crate) fn detach(&mut self, id: OperationId, guard: Guard) -> Option<Completion> {
        let index = self.index_of(id)?;
        match &mut self.queue[index].1 {
            Waiter::Finished(_) | Waiter::Done => return self.remove(index),
            waiter => *waiter = Waiter::Detached { _guard: guard },
        }
        None
    }

    pub(crate) fn forget(&mut self, id: OperationId) {
        self.index_of(id).and_then(|index| self.remove(index));
    }

    /// For a connection that has ended. The queue is freed when its last waiter has gone.
    pub(super) fn close(&mut self) {
        self.is_closed = true;
        if self.queue.is_empty() {
            self.queue = VecDeque::new();
        }
    }

    #[inline]
    pub(super) fn report(&mut self, id: OperationId, mut completion: Completion) {
        let Some(index) = self.index_of(id) else { return };
        match &mut self.queue[index].1 {
            Waiter::Future { is_flush, waker } => {
                if *is_flush && matches!(completion, Completion::Done(_)) {
                    completion =
                        self.detached_failure.take().map_or(completion, Completion::Failed);
                }
                waker.take().into_iter().for_each(Waker::wake);
                self.queue[index].1 = match completion {
                    Completion::Done(Output::Nothing) => Waiter::Done,
                    other => Waiter::Finished(other),
                };
            }
            Waiter::Detached { .. } => {
                self.remove(index);
                if let Completion::Failed(error) = completion {
                    self.detached_failure.get_or_insert(error);
                }
            }
            Waiter::Finished(_) | Waiter::Done => {}
        }
    }

    #[inline]
    fn index_of(&self, id: OperationId) -> Option<usize> {
        let without_gaps = id_distance(self.queue.front()?.0, id);
        match self.queue.get(without_gaps) {
            Some((found, _)) if *found == id => Some(without_gaps),
            _ => self.queue.binary_search_by_key(&id, |(id, _)| *id).ok(),
        }
    }

    fn remove(&mut self, index: usize) -> Option<Completion> {
        let (_, waiter) = self.queue.remove(index)?;
        if self.is_closed {
            self.close();
        }
        match waiter {
            Waiter::Done => Some(Completion::Done(Output::Nothing)),
            Waiter::Finished(completion) => Some(completion),
            _ => None,
        }
    }
}
