use std::{
    fmt,
    pin::Pin,
    task::{Context, Poll},
};

use weft_protocol::endpoint::Completion;

use crate::{Connection, End, EndCause, OperationId, Output, TransferError};

/// A queued message. See [`Pending`].
pub type Sending = Pending<()>;

/// It must be `Send` so that it cannot hold a handle and re-enter the worker when it is dropped.
pub(crate) type Guard = Option<Box<dyn Send>>;
pub(crate) type Posted = Result<OperationId, Box<TransferError>>;

/// A posted operation. It proceeds whether or not this is awaited.
///
/// Dropping this withdraws the operation, unless it may already take effect. In that case it runs
/// to its end as if [detached](Self::detach), and keeps its buffers until then.
#[must_use = "dropping it withdraws the operation; await it, or detach it"]
pub struct Pending<T> {
    connection: Connection,
    /// `None` once it has finished.
    posted: Option<Posted>,
    convert: fn(Output) -> Option<T>,
    guard: Guard,
}

impl<T> Pending<T> {
    pub(crate) fn new(
        connection: Connection,
        posted: Posted,
        convert: fn(Output) -> Option<T>,
    ) -> Self {
        Self { connection, posted: Some(posted), convert, guard: None }
    }

    /// Keeps `guard` until this has been dropped and the operation has ended. A guard might be a
    /// permit for the operation's buffer.
    pub fn holding(mut self, guard: impl Send + 'static) -> Self {
        self.guard = Some(Box::new(guard));
        self
    }

    /// Cancels the operation, so that it has no effect. Returns false if it is too late for that.
    ///
    /// A message can be withdrawn until its last part has been sent, or the peer has begun to read
    /// it. On a raw connection, only until its first part has been sent.
    pub fn withdraw(mut self) -> bool {
        self.take_back()
    }

    /// Lets the operation run without anybody waiting for its result. If it fails later, the next
    /// [`Connection::flush`] fails with its error.
    pub fn detach(mut self) -> Result<(), TransferError> {
        let Some(id) = self.posted.take().transpose().map_err(|error| *error)? else {
            return Ok(());
        };
        match self.connection.0.entry_mut().waiters.detach(id, self.guard.take()) {
            Some(Completion::Failed(error)) => Err(error),
            _ => Ok(()),
        }
    }

    fn take_back(&mut self) -> bool {
        let Some(Ok(id)) = self.posted.take() else { return false };
        let is_withdrawn = self.connection.0.update(|endpoint| endpoint.withdraw(id));
        // A withdrawn operation has completed, so only one that continues stays detached.
        self.connection.0.entry_mut().waiters.detach(id, self.guard.take());
        is_withdrawn
    }

    fn poll_completion(&mut self, context: &Context<'_>) -> Poll<Result<T, TransferError>> {
        let completion = match &self.posted {
            Some(Ok(id)) => self.connection.0.entry_mut().waiters.poll(*id, context),
            Some(Err(error)) => Poll::Ready(Completion::Failed((**error).clone())),
            None => return Poll::Pending,
        };
        match completion {
            Poll::Ready(Completion::Done(output)) => Poll::Ready(self.finish(output)),
            Poll::Ready(other) => {
                self.posted = None;
                Poll::Ready(Err(failure(other)))
            }
            Poll::Pending => {
                self.connection.0.send_answer_now();
                Poll::Pending
            }
        }
    }

    #[inline]
    fn finish(&mut self, output: Output) -> Result<T, TransferError> {
        self.posted = None;
        (self.convert)(output).ok_or_else(|| {
            TransferError::Refused("its answer is for another kind of operation".into())
        })
    }
}

impl<T> Future for Pending<T> {
    type Output = Result<T, TransferError>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        match self.posted {
            Some(Ok(id)) if self.connection.0.entry_mut().waiters.take_if_done(id) => {
                Poll::Ready(self.finish(Output::Nothing))
            }
            _ => self.poll_completion(context),
        }
    }
}

impl<T> Drop for Pending<T> {
    fn drop(&mut self) {
        if self.posted.is_some() {
            self.take_back();
        }
    }
}

impl<T> fmt::Debug for Pending<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pending").field(&self.connection).finish()
    }
}

pub(crate) fn failure(completion: Completion) -> TransferError {
    match completion {
        Completion::Failed(error) => error,
        _ => TransferError::Ended(End::new(EndCause::LocalError, "the operation was abandoned")),
    }
}
