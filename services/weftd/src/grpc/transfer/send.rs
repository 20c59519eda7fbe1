//! Send: gathers a message from its chunks, and sees it onto its connection.

use std::time::Duration;

use bytes::Bytes;
use humantime::format_duration;
use tokio::{
    sync::{OwnedSemaphorePermit, oneshot},
    task::spawn_local,
    time::{Instant, sleep_until, timeout, timeout_at},
};
use tokio_util::sync::{CancellationToken, DropGuard};
use tonic::{Code, Status, Streaming};
use weft::{Connection, MAX_MESSAGE};
use weft_proto::v1::{SendRequest, SendResponse};

use super::{DEFAULT_TIMEOUT, Transfers, time_limit};
use crate::{
    dataplane::{parse, status},
    events::{Events, Severity},
    grpc::error::{failure, invalid, stopping},
};

/// The payload that the daemon holds for all large sends together: eight of the largest.
pub(super) const BUDGET: usize = 8 * MAX_MESSAGE;
/// A message up to this size costs about what its call does, so it needs none of the budget.
const SMALL_MESSAGE: usize = 64 << 10;
/// gRPC's usual limit.
pub(super) const MAX_ITEM: usize = 4 << 20;

/// A payload, which keeps its share of the budget for as long as any part of it is held.
struct Upload {
    bytes: Vec<u8>,
    _share: Option<OwnedSemaphorePermit>,
    _held: DropGuard,
}

impl AsRef<[u8]> for Upload {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Transfers {
    pub(super) async fn send_message(
        &self,
        mut items: Streaming<SendRequest>,
    ) -> Result<SendResponse, Status> {
        let start = Instant::now();
        let not_uploaded = |_| timed_out("the message did not reach weftd in time");
        let first = timeout(DEFAULT_TIMEOUT, next_item(&mut items)).await.map_err(not_uploaded)?;
        let first = first?.unwrap_or_default();
        let id = parse::id("connection_id", &first.connection_id)?;
        let deadline = start + time_limit("timeout", first.timeout, DEFAULT_TIMEOUT)?;
        let linger = time_limit("linger", first.linger, DEFAULT_TIMEOUT)?;
        let length = declared_length(first.length)?;

        let _in_progress = self.dataplane.sends.begin(id);
        let share = self.take_share(length)?;
        let bytes = timeout_at(deadline, gather(length, first.data, items)).await;
        let released = CancellationToken::new();
        let upload = Upload {
            bytes: bytes.map_err(not_uploaded)??,
            _share: share,
            _held: released.clone().drop_guard(),
        };
        let events = self.daemon.events.clone();
        let delivery = Delivery { tag: first.tag, deadline, linger, released, events };
        let sent = self.dataplane.with_connection(id, async move |connection| {
            let (caller, outcome) = oneshot::channel();
            spawn_local(delivery.run(connection, Bytes::from_owner(upload), caller));
            outcome.await.map_err(|_| stopping())?
        });
        sent.await?.live()?;
        Ok(SendResponse { length: length as u64 })
    }

    /// It does not wait for room, since unread chunks would hold up the other calls on their channel.
    fn take_share(&self, length: usize) -> Result<Option<OwnedSemaphorePermit>, Status> {
        let take = || self.send_budget.clone().try_acquire_many_owned(length as u32);
        (length > SMALL_MESSAGE).then(take).transpose().map_err(|_| {
            let message = format!(
                "this node holds at most {} MiB of large messages for all of its connections, \
                 and has no room for this one; nothing was sent",
                BUDGET >> 20
            );
            failure(Code::ResourceExhausted, "SEND_BUDGET_EXHAUSTED", message, &[])
        })
    }
}

/// tonic shows a cancelled stream as a finished one, so only the length says that a message is whole.
fn declared_length(length: Option<u64>) -> Result<usize, Status> {
    match length.ok_or_else(|| invalid("length", "is required"))? {
        length if length <= MAX_MESSAGE as u64 => Ok(length as usize),
        _ => Err(invalid("length", format_args!("a message may have at most {MAX_MESSAGE} bytes"))),
    }
}

async fn gather(
    length: usize,
    first: Bytes,
    mut rest: Streaming<SendRequest>,
) -> Result<Vec<u8>, Status> {
    let mismatch =
        |found: &str| invalid("length", format_args!("is {length}, but the chunks have {found}"));
    let (mut bytes, mut chunk) = (Vec::with_capacity(length), Some(first));
    while let Some(data) = chunk {
        if bytes.len() + data.len() > length {
            return Err(mismatch("more"));
        }
        bytes.extend_from_slice(&data);
        chunk = next_item(&mut rest).await?.map(|item| item.data);
    }
    if bytes.len() < length { Err(mismatch(&format!("{} bytes", bytes.len()))) } else { Ok(bytes) }
}

async fn next_item(items: &mut Streaming<SendRequest>) -> Result<Option<SendRequest>, Status> {
    items.message().await.map_err(|status| match status.code() {
        Code::OutOfRange => invalid(
            "data",
            format_args!("an item may have at most {MAX_ITEM} bytes; use smaller chunks"),
        ),
        _ => status,
    })
}

/// A message's time on the worker, which outlasts its call if that ends when only part has gone.
struct Delivery {
    tag: u64,
    deadline: Instant,
    linger: Duration,
    /// Cancelled once nothing holds the payload.
    released: CancellationToken,
    events: Events,
}

impl Delivery {
    async fn run(
        self,
        connection: Connection,
        payload: Bytes,
        mut caller: oneshot::Sender<Result<(), Status>>,
    ) {
        let id = connection.id();
        let mut sending = connection.send(self.tag, payload);
        tokio::select! {
            biased;
            result = &mut sending => {
                return drop(caller.send(result.map_err(|error| status::of_transfer(id, error))));
            }
            () = caller.closed() => {}
            () = sleep_until(self.deadline) => {}
        }
        if sending.withdraw() {
            let withdrawn = timed_out("the connection did not take the message in time");
            return drop(caller.send(Err(withdrawn)));
        }

        let (id, linger) = (id.to_string(), format_duration(self.linger));
        let message = format!(
            "the peer has part of the message; the rest follows if it makes room within {linger}, \
             and otherwise the connection is aborted"
        );
        let metadata = [("connection_id", id.as_str())];
        drop(caller.send(Err(failure(Code::DeadlineExceeded, "PARTLY_SENT", message, &metadata))));
        let finished = timeout(self.linger, self.released.cancelled()).await.is_ok();
        if !finished && connection.info().ended.is_none() {
            connection.abort();
            let message = format!(
                "aborted, because the peer did not take the rest of a message within {linger} of \
                 the end of its send"
            );
            self.events.record(Severity::Warning, "connection.send_expired", id, message);
        }
    }
}

fn timed_out(why: &str) -> Status {
    let message = format!("{why}, and nothing was sent");
    failure(Code::DeadlineExceeded, "SEND_TIMED_OUT", message, &[])
}
