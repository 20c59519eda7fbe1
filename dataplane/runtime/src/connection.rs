//! The handle that a worker's user holds on a connection.

use std::{
    fmt,
    pin::Pin,
    rc::Rc,
    task::{Context, Poll, ready},
    time::Instant,
};

use bytes::Bytes;
use tokio::sync::oneshot;
use weft_protocol::endpoint::{Completion, Endpoint, OperationId};

use crate::{
    ConnectionInfo, End, EndCause, Id, Message, TagFilter, TransferError, engine::SharedConnection,
};

/// A reliable, ordered link to one peer. The worker owns it: dropping this handle does not close it.
#[derive(Clone)]
pub struct Connection(pub(crate) Rc<SharedConnection>);

impl Connection {
    /// Its id.
    pub fn id(&self) -> Id {
        self.0.id
    }

    /// Describes it as it is now.
    pub fn info(&self) -> ConnectionInfo {
        self.0.entry().info()
    }

    /// Waits until it has been established, or has ended without that.
    pub async fn established(&self) -> Result<(), End> {
        self.0
            .wait_for(
                |entry| if entry.was_established() { Some(Ok(())) } else { entry.end().map(Err) },
            )
            .await
    }

    /// Waits until it has ended.
    pub async fn ended(&self) -> End {
        self.0.wait_for(|entry| entry.end()).await
    }

    /// Queues a message now, behind earlier ones. The future finishes when the transport has taken
    /// its last byte; [`Self::close`] confirms that the peer has it.
    pub fn send(&self, tag: u64, payload: impl Into<Bytes>) -> Sending {
        let payload = payload.into();
        Sending {
            connection: self.clone(),
            posted: Some(self.post(|endpoint| endpoint.send(tag, payload))),
        }
    }

    /// Receives the oldest message that passes the filter. Cancelling this consumes nothing.
    pub async fn receive(&self, filter: impl Into<TagFilter>) -> Result<Message, TransferError> {
        self.claim(filter).await.map(Claim::consume)
    }

    /// Like [`Self::receive`], but the message keeps its place until the claim is consumed.
    pub async fn claim(&self, filter: impl Into<TagFilter>) -> Result<Claim, TransferError> {
        let filter = filter.into();
        let (id, completion) = self.post(|endpoint| endpoint.receive(filter))?;
        let receive = PostedReceive { connection: self.clone(), id, consumed: false };
        match completion.await {
            Ok(Completion::Claimed(message)) => Ok(Claim { message, receive }),
            other => Err(failure(other)),
        }
    }

    /// Sends what is queued, closes, and waits for the end. [`EndCause::Closed`] means that a weft
    /// peer has every message.
    pub async fn close(&self) -> End {
        self.0.update(|endpoint| endpoint.close(Instant::now()));
        self.ended().await
    }

    /// Ends it at once, and fails whatever is queued.
    pub fn abort(&self) {
        self.0.update(|endpoint| endpoint.abort(Instant::now(), EndCause::Aborted.into()));
    }

    fn post(
        &self,
        post: impl FnOnce(&mut Endpoint) -> Result<OperationId, TransferError>,
    ) -> Posted {
        let mut entry = self.0.entry_mut();
        let id = post(&mut entry.endpoint)?;
        let completion = entry.expect_completion(id);
        drop(entry);
        self.0.update(|_| ());
        Ok((id, completion))
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Connection({})", self.id())
    }
}

type Posted = Result<(OperationId, oneshot::Receiver<Completion>), TransferError>;

fn failure(completion: Result<Completion, oneshot::error::RecvError>) -> TransferError {
    match completion {
        Ok(Completion::Failed(error)) => error,
        _ => TransferError::Ended(End::new(EndCause::LocalError, "the operation was abandoned")),
    }
}

/// A queued message. Dropping this withdraws the message, unless part of it has gone.
#[derive(Debug)]
#[must_use = "dropping it withdraws the message"]
pub struct Sending {
    connection: Connection,
    /// `None` once it has finished.
    posted: Option<Posted>,
}

impl Sending {
    /// Takes the message back. False if part of it has gone, in which case the rest follows.
    pub fn withdraw(mut self) -> bool {
        self.take_back()
    }

    fn take_back(&mut self) -> bool {
        let Some(Ok((id, _))) = self.posted.take() else { return false };
        self.connection.0.entry_mut().forget_completion(id);
        self.connection.0.update(|endpoint| endpoint.withdraw_send(id))
    }
}

impl Future for Sending {
    type Output = Result<(), TransferError>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let result = match &mut self.posted {
            Some(Ok((_, completion))) => match ready!(Pin::new(completion).poll(context)) {
                Ok(Completion::Sent) => Ok(()),
                other => Err(failure(other)),
            },
            Some(Err(error)) => Err(error.clone()),
            None => return Poll::Pending,
        };
        self.posted = None;
        Poll::Ready(result)
    }
}

impl Drop for Sending {
    fn drop(&mut self) {
        self.take_back();
    }
}

/// A message that no other receive can take. Dropping this returns it to its place.
#[derive(Debug)]
pub struct Claim {
    message: Message,
    receive: PostedReceive,
}

impl Claim {
    /// The message.
    pub fn message(&self) -> &Message {
        &self.message
    }

    /// Removes the message from the connection, which frees its room for the peer.
    pub fn consume(mut self) -> Message {
        self.receive.consumed = true;
        self.message
    }
}

/// Ends its receive, one way or the other, when it is dropped.
#[derive(Debug)]
struct PostedReceive {
    connection: Connection,
    id: OperationId,
    consumed: bool,
}

impl Drop for PostedReceive {
    fn drop(&mut self) {
        self.connection.0.entry_mut().forget_completion(self.id);
        self.connection.0.update(|endpoint| match self.consumed {
            true => endpoint.consume(self.id),
            false => endpoint.cancel_receive(self.id),
        });
    }
}
