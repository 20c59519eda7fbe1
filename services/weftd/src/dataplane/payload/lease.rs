//! Leases a message to a client, until the client acknowledges it.
//!
//! A job on the worker holds the claim. Dropping the call drops the job, which requeues the message.

use std::{future::ready, time::Duration};

use bytes::Bytes;
use futures_util::{StreamExt, future::BoxFuture, stream};
use humantime::format_duration;
use tokio::{sync::oneshot, time::timeout};
use tonic::Streaming;
use weft_base::{
    error::{ApiError, failure, stopping},
    grpc::stream::Responses,
};

use super::{DEFAULT_TIMEOUT, time_limit};
use crate::dataplane::errors::WorkerReason;

const DEFAULT_LEASE: Duration = Duration::from_secs(300);
/// Well under the 4 MiB that gRPC clients accept.
const CHUNK: usize = 1 << 20;

/// The worker's side of a lease. It runs the timeout, since an unread stream is not polled.
pub(crate) struct Lease<M> {
    granted: oneshot::Sender<M>,
    acknowledged: oneshot::Receiver<bool>,
    duration: Duration,
}

impl<M> Lease<M> {
    /// After `Ok`, the caller consumes the message.
    pub(crate) async fn grant(self, message: M) -> Result<(), ApiError> {
        let _ = self.granted.send(message);
        let when = match timeout(self.duration, self.acknowledged).await {
            Ok(Ok(true)) => return Ok(()),
            Ok(_) => "before the client's stream ended".into(),
            Err(_) => format!("within {}", format_duration(self.duration)),
        };
        let message = format!("the message was not acknowledged {when}, and can be received again");
        Err(failure(WorkerReason::NotAcknowledged, message, &[]))
    }
}

/// The call's side of a lease.
pub(crate) struct Receipt {
    job: BoxFuture<'static, Result<(), ApiError>>,
    confirm: oneshot::Sender<bool>,
}

impl Receipt {
    /// `Ok` once the message has been consumed.
    pub(crate) async fn settle(
        mut self,
        acknowledged: impl Future<Output = bool>,
    ) -> Result<(), ApiError> {
        tokio::select! {
            acknowledged = acknowledged => drop(self.confirm.send(acknowledged)),
            expired = &mut self.job => return expired,
        }
        self.job.await
    }

    /// The stream of a call that leases one message: `responses`, then an error if it was not consumed.
    pub(crate) fn follow<T: Send + 'static>(
        self,
        responses: impl Iterator<Item = T> + Send + 'static,
        acknowledged: impl Future<Output = bool> + Send + 'static,
    ) -> Responses<T> {
        let settled = stream::once(self.settle(acknowledged));
        let failure = settled.filter_map(|settled| ready(settled.err().map(Err)));
        stream::iter(responses).map(Ok).chain(failure).boxed()
    }
}

/// Runs `job` until it has leased a message, for at most `duration`.
pub(crate) async fn acquire<M, F>(
    duration: Duration,
    job: impl FnOnce(Lease<M>) -> F,
) -> Result<(M, Receipt), ApiError>
where
    F: Future<Output = Result<(), ApiError>> + Send + 'static,
{
    let ((granted, leased), (confirm, acknowledged)) = (oneshot::channel(), oneshot::channel());
    let mut job = Box::pin(job(Lease { granted, acknowledged, duration }));
    tokio::select! {
        biased;
        Ok(message) = leased => Ok((message, Receipt { job, confirm })),
        ended = &mut job => Err(ended.err().unwrap_or_else(stopping)),
    }
}

pub(crate) fn duration(limit: Option<pbjson_types::Duration>) -> Result<Duration, ApiError> {
    time_limit("acknowledge_timeout", limit, DEFAULT_LEASE)
}

/// The item that says what to receive.
pub(crate) async fn first_item<Item: Default>(
    items: &mut Streaming<Item>,
) -> Result<Item, ApiError> {
    let first = timeout(DEFAULT_TIMEOUT, items.message()).await;
    let first = first.map_err(|_| timed_out("the call did not say what to receive in time"))?;
    Ok(first?.unwrap_or_default())
}

/// Waits for a message to lease.
pub(crate) async fn within<T>(
    wait: Duration,
    claim: impl Future<Output = T>,
) -> Result<T, ApiError> {
    let late = |_| timed_out(&format!("no message came within {}", format_duration(wait)));
    timeout(wait, claim).await.map_err(late)
}

/// Waits for an acknowledgement. False if the stream ends without one.
pub(crate) async fn acknowledgement<Item>(
    items: &mut Streaming<Item>,
    acknowledges: fn(&Item) -> bool,
) -> bool {
    while let Ok(Some(item)) = items.message().await {
        if acknowledges(&item) {
            return true;
        }
    }
    false
}

/// Splits `payload` into at least one chunk.
pub(crate) fn chunks(payload: Bytes) -> impl Iterator<Item = Bytes> {
    let length = payload.len();
    let chunk = move |start| payload.slice(start..length.min(start + CHUNK));
    (0..length.max(1)).step_by(CHUNK).map(chunk)
}

fn timed_out(message: &str) -> ApiError {
    failure(WorkerReason::ReceiveTimedOut, message, &[])
}
