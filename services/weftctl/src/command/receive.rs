//! Receives the messages that weftd leases, and acknowledges each only after it is written out.

use std::time::Duration;

use bytes::Bytes;
use tokio::{sync::mpsc, task::spawn_blocking};
use tokio_stream::{StreamExt, wrappers::ReceiverStream};
use tonic::{Response, Status, Streaming};
use weft_client::rpc::with_deadline;

use super::payload;
use crate::error::{Error, Result};

/// A receiving call. Its stream of requests stays open, for the acknowledgements.
pub(super) struct Receiver<Request, Item> {
    requests: mpsc::Sender<Request>,
    items: Streaming<Item>,
}

impl<Request, Item> Receiver<Request, Item> {
    /// `first` says what to receive, and `call` may take `wait` to answer.
    pub(super) async fn open(
        first: Request,
        wait: Duration,
        call: impl AsyncFnOnce(ReceiverStream<Request>) -> Result<Response<Streaming<Item>>, Status>,
    ) -> Result<Self> {
        // weftd reads each request before it answers, so one slot is always enough.
        let (requests, queued) = mpsc::channel(1);
        let _ = requests.try_send(first);
        let items = with_deadline(wait, call(ReceiverStream::new(queued))).await?.into_inner();
        Ok(Self { requests, items })
    }

    /// The next message, for a call that sends each as one item.
    pub(super) async fn next(&mut self, wait: Duration) -> Result<Item> {
        let item = with_deadline(wait, self.items.try_next()).await?;
        item.ok_or_else(|| Error::Incomplete("it holds no message".to_owned()))
    }

    /// The next message, for a call that sends each in chunks.
    pub(super) async fn next_joined(
        &mut self,
        wait: Duration,
        length: fn(&Item) -> u64,
        data: fn(&mut Item) -> &mut Bytes,
    ) -> Result<Item> {
        let first = self.next(wait).await?;
        let length = length(&first);
        payload::assemble(first, length, &mut self.items, data).await
    }

    /// Acknowledges the last message if `write` succeeds, and otherwise ends the call.
    pub(super) async fn consume(
        self,
        acknowledgement: Request,
        write: impl FnOnce() -> Result<()> + Send + 'static,
    ) -> Result<Self> {
        if let Err(error) = deliver(write).await {
            // Ending the call ends the lease, so the message can be received again.
            let _ = self.finish().await;
            return Err(error);
        }
        // If the call has ended, its status says why.
        let _ = self.requests.try_send(acknowledgement);
        Ok(self)
    }

    /// Waits until weftd confirms the last acknowledgement.
    pub(super) async fn finish(mut self) -> Result<()> {
        drop(self.requests);
        let ended = with_deadline(Duration::ZERO, self.items.try_next()).await;
        ended.map(drop).map_err(Error::Unacknowledged)
    }
}

/// Writes a message out on another thread, so that a slow reader does not keep this one from
/// answering the daemon's pings. Even a closed pipe is a failure, since the message stays unread.
async fn deliver(write: impl FnOnce() -> Result<()> + Send + 'static) -> Result<()> {
    match spawn_blocking(write).await {
        Ok(Err(Error::Output(cause))) => Err(Error::Undelivered(cause)),
        Ok(written) => written,
        Err(error) => Err(Error::Undelivered(error.into())),
    }
}
