//! Gathers a client's message from its chunks, within a budget that all calls share.

use std::sync::Arc;

use bytes::Bytes;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::error::Elapsed,
};
use tokio_util::sync::CancellationToken;
use tonic::Streaming;
use weft::MAX_MESSAGE;
use weft_base::{
    error::{ApiError, Code, CommonReason, Result, failure, invalid},
    grpc::MAX_ITEM,
};

use crate::dataplane::errors::WorkerReason;

/// The payload that the daemon holds for all large sends together: eight of the largest.
///
/// Limit (gRPC calls): Size of all payloads over 64 KiB, in all calls together.
/// Past it: `SEND_BUDGET_EXHAUSTED`
const BUDGET: usize = 8 * MAX_MESSAGE;
/// A message up to this size costs about what its call does, so it needs none of the budget.
const SMALL_MESSAGE: usize = 64 << 10;

/// The upload budget, with a permit for each byte. It is cheap to clone.
#[derive(Clone)]
pub(crate) struct Uploads(Arc<Semaphore>);

impl Uploads {
    pub(crate) fn new() -> Self {
        Self(Arc::new(Semaphore::new(BUDGET)))
    }

    /// tonic shows a cancelled stream as a finished one, so only the length says that a payload is whole.
    pub(crate) fn begin(&self, length: Option<u64>) -> Result<Upload> {
        let length = length.ok_or_else(|| invalid("length", "is required"))?;
        let (share, length) = (self.share(length)?, length as usize);
        let (bytes, released) = (Vec::with_capacity(length), CancellationToken::new());
        Ok(Upload { bytes, length, _share: share, released })
    }

    /// Fails rather than waits, since unread chunks would block the other calls on their channel.
    pub(crate) fn share(&self, length: u64) -> Result<Share> {
        if length > MAX_MESSAGE as u64 {
            let problem = format_args!("a payload may have at most {MAX_MESSAGE} bytes");
            return Err(invalid("length", problem));
        }
        let take = || self.0.clone().try_acquire_many_owned(length as u32);
        (length > SMALL_MESSAGE as u64).then(take).transpose().map_err(|_| {
            let message = format!(
                "this node holds at most {} MiB of large payloads for all of its calls, and has no \
                 room for this one; nothing was sent",
                BUDGET >> 20
            );
            failure(CommonReason::SendBudgetExhausted, message, &[])
        })
    }
}

/// A payload's part of the budget, returned on drop.
pub(crate) type Share = Option<OwnedSemaphorePermit>;

/// A payload, which keeps its share of the budget for as long as any part of it is held.
pub(crate) struct Upload {
    bytes: Vec<u8>,
    length: usize,
    _share: Share,
    released: CancellationToken,
}

/// Where an upload stops reading.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Until {
    EndOfStream,
    Whole,
}

impl Upload {
    /// Cancelled once nothing holds the payload.
    pub(crate) fn released(&self) -> CancellationToken {
        self.released.clone()
    }

    pub(crate) async fn gather<Item>(
        mut self,
        first: Bytes,
        rest: &mut Streaming<Item>,
        data: fn(Item) -> Bytes,
        until: Until,
    ) -> Result<Bytes> {
        let length = self.length;
        let mismatch = |found: &str| {
            invalid("length", format_args!("is {length}, but the chunks have {found}"))
        };
        let mut next = Some(first);
        while let Some(chunk) = next {
            if self.bytes.len() + chunk.len() > length {
                return Err(mismatch("more"));
            }
            self.bytes.extend_from_slice(&chunk);
            if until == Until::Whole && self.bytes.len() == length {
                break;
            }
            next = next_item(rest).await?.map(data);
        }
        if self.bytes.len() < length {
            return Err(mismatch(&format!("{} bytes", self.bytes.len())));
        }
        Ok(Bytes::from_owner(self))
    }
}

impl AsRef<[u8]> for Upload {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        self.released.cancel();
    }
}

pub(crate) fn not_uploaded(_: Elapsed) -> ApiError {
    let message = "the bytes did not reach weftd in time, and nothing was written";
    failure(WorkerReason::OperationTimedOut, message, &[])
}

pub(crate) async fn next_item<Item>(items: &mut Streaming<Item>) -> Result<Option<Item>> {
    items.message().await.map_err(|status| match status.code() {
        Code::OutOfRange => invalid(
            "data",
            format_args!("an item may have at most {MAX_ITEM} bytes; use smaller chunks"),
        ),
        _ => status.into(),
    })
}
