use std::{
    collections::hash_map::Entry,
    task::{Context, Poll, Waker},
};

use foldhash::HashMap;
use weft_protocol::endpoint::Completion;

use crate::{OperationId, TransferError, pending::Guard};

enum Waiter {
    Future {
        /// A flush also hears of detached operations that have failed.
        is_flush: bool,
        waker: Option<Waker>,
    },
    /// Its future has yet to collect this.
    Finished(Completion),
    Detached {
        _guard: Guard,
    },
}

/// Who waits for each of a connection's operations.
#[derive(Default)]
pub(crate) struct Waiters {
    by_id: HashMap<OperationId, Waiter>,
    /// The first since the last flush.
    detached_failure: Option<TransferError>,
    is_closed: bool,
}

impl Waiters {
    pub(crate) fn expect(&mut self, id: OperationId) {
        self.by_id.insert(id, Waiter::Future { is_flush: false, waker: None });
    }

    pub(crate) fn expect_flush(&mut self, id: OperationId) {
        self.by_id.insert(id, Waiter::Future { is_flush: true, waker: None });
    }

    /// Gives an expected operation's completion, once.
    pub(crate) fn poll(&mut self, id: OperationId, context: &Context<'_>) -> Poll<Completion> {
        let Entry::Occupied(mut waiter) = self.by_id.entry(id) else { return Poll::Pending };
        if let Waiter::Future { waker, .. } = waiter.get_mut() {
            *waker = Some(context.waker().clone());
            return Poll::Pending;
        }
        match waiter.remove() {
            Waiter::Finished(completion) => Poll::Ready(completion),
            _ => Poll::Pending,
        }
    }

    /// Gives the completion if it has come, and otherwise leaves a failure to the next flush.
    pub(crate) fn detach(&mut self, id: OperationId, guard: Guard) -> Option<Completion> {
        let completion = self.forget(id);
        if completion.is_none() {
            self.by_id.insert(id, Waiter::Detached { _guard: guard });
        }
        completion
    }

    /// Gives the completion if it has come.
    pub(crate) fn forget(&mut self, id: OperationId) -> Option<Completion> {
        let waiter = self.by_id.remove(&id)?;
        if self.is_closed {
            self.close();
        }
        match waiter {
            Waiter::Finished(completion) => Some(completion),
            _ => None,
        }
    }

    /// For a connection that has ended. The table is freed when its last waiter has gone.
    pub(super) fn close(&mut self) {
        self.is_closed = true;
        if self.by_id.is_empty() {
            self.by_id = HashMap::default();
        }
    }

    pub(super) fn report(&mut self, id: OperationId, mut completion: Completion) {
        let Some(waiter) = self.by_id.get_mut(&id) else { return };
        match waiter {
            Waiter::Future { is_flush, waker } => {
                if *is_flush && matches!(completion, Completion::Done(_)) {
                    completion =
                        self.detached_failure.take().map_or(completion, Completion::Failed);
                }
                waker.take().into_iter().for_each(Waker::wake);
                *waiter = Waiter::Finished(completion);
            }
            Waiter::Detached { .. } => {
                self.by_id.remove(&id);
                if let Completion::Failed(error) = completion {
                    self.detached_failure.get_or_insert(error);
                }
            }
            Waiter::Finished(_) => {}
        }
    }
}
