//! Send: gathers a message from its chunks, and sends it on its connection.

use std::time::Duration;

use bytes::Bytes;
use humantime::format_duration;
use tokio::{
    sync::oneshot,
    task::spawn_local,
    time::{Instant, sleep_until, timeout, timeout_at},
};
use tokio_util::sync::CancellationToken;
use tonic::Streaming;
use weft::Connection;
use weft_base::{
    error::{ApiError, failure, stopping},
    events::Events,
};
use weft_proto::v1::{SendRequest, SendResponse};

use super::{TransferEvent, TransferReason, Transfers};
use crate::{
    dataplane::{
        fields,
        payload::{
            DEFAULT_TIMEOUT, time_limit,
            upload::{Until, next_item},
        },
    },
    features::connections::errors::transfer_error,
};

impl Transfers {
    pub(super) async fn send(
        &self,
        mut items: Streaming<SendRequest>,
    ) -> Result<SendResponse, ApiError> {
        let start = Instant::now();
        let not_uploaded = |_| timed_out("the message did not reach weftd in time");
        let first = timeout(DEFAULT_TIMEOUT, next_item(&mut items)).await.map_err(not_uploaded)?;
        let first = first?.unwrap_or_default();
        let id = fields::id("connection_id", &first.connection_id)?;
        let deadline = start + time_limit("timeout", first.timeout, DEFAULT_TIMEOUT)?;
        let linger = time_limit("linger", first.linger, DEFAULT_TIMEOUT)?;

        let _in_progress = self.connections.sends.begin(id);
        let upload = self.uploads.begin(first.length)?;
        let released = upload.released();
        let payload = upload.gather(first.data, &mut items, |item| item.data, Until::EndOfStream);
        let payload = timeout_at(deadline, payload).await.map_err(not_uploaded)??;
        let length = payload.len();
        let events = self.events.clone();
        let delivery = Delivery { tag: first.tag, deadline, linger, released, events };
        let sent = self.connections.with_connection(id, async move |connection| {
            let (caller, outcome) = oneshot::channel();
            spawn_local(delivery.run(connection, payload, caller));
            outcome.await.map_err(|_| stopping())?
        });
        sent.await?.live()?;
        Ok(SendResponse { length: length as u64 })
    }
}

/// A send on the worker. It outlives its call if the message was only partly sent.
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
        mut caller: oneshot::Sender<Result<(), ApiError>>,
    ) {
        let id = connection.id();
        let mut sending = connection.send(self.tag, payload);
        tokio::select! {
            biased;
            result = &mut sending => {
                return drop(caller.send(result.map_err(|error| transfer_error(id, error))));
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
        drop(caller.send(Err(failure(TransferReason::PartlySent, message, &metadata))));
        let finished = timeout(self.linger, self.released.cancelled()).await.is_ok();
        if !finished && connection.info().ended.is_none() {
            connection.abort();
            let message = format!(
                "aborted, because the peer did not take the rest of a message within {linger} of \
                 the end of its send"
            );
            self.events.record(TransferEvent::SendExpired, id, message);
        }
    }
}

fn timed_out(why: &str) -> ApiError {
    let message = format!("{why}, and nothing was sent");
    failure(TransferReason::SendTimedOut, message, &[])
}
