use std::collections::HashMap;

use tokio::sync::oneshot;
use weft_protocol::endpoint::Completion;

use crate::{OperationId, TransferError};

enum Waiter {
    Future(oneshot::Sender<Completion>),
    /// It also hears of detached operations that have failed.
    Flush(oneshot::Sender<Completion>),
    Detached,
}

/// Who waits for each of a connection's operations.
#[derive(Default)]
pub(crate) struct Waiters {
    by_id: HashMap<OperationId, Waiter>,
    /// The first since the last flush.
    detached_failure: Option<TransferError>,
}

impl Waiters {
    pub(crate) fn expect(&mut self, id: OperationId) -> oneshot::Receiver<Completion> {
        self.insert(id, Waiter::Future)
    }

    pub(crate) fn expect_flush(&mut self, id: OperationId) -> oneshot::Receiver<Completion> {
        self.insert(id, Waiter::Flush)
    }

    pub(crate) fn detach(&mut self, id: OperationId) {
        self.by_id.insert(id, Waiter::Detached);
    }

    pub(crate) fn forget(&mut self, id: OperationId) {
        self.by_id.remove(&id);
    }

    pub(super) fn report(&mut self, id: OperationId, completion: Completion) {
        // An operation whose future has gone is taken back by that future's drop.
        let _ = match (self.by_id.remove(&id), completion) {
            (Some(Waiter::Flush(future)), done @ Completion::Done(_)) => {
                future.send(self.detached_failure.take().map_or(done, Completion::Failed))
            }
            (Some(Waiter::Future(future) | Waiter::Flush(future)), completion) => {
                future.send(completion)
            }
            (Some(Waiter::Detached), Completion::Failed(error)) => {
                self.detached_failure.get_or_insert(error);
                Ok(())
            }
            _ => Ok(()),
        };
    }

    fn insert(
        &mut self,
        id: OperationId,
        waiter: fn(oneshot::Sender<Completion>) -> Waiter,
    ) -> oneshot::Receiver<Completion> {
        let (sender, receiver) = oneshot::channel();
        self.by_id.insert(id, waiter(sender));
        receiver
    }
}
