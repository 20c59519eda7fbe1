//! SendMessage: gathers a message from its chunks, and waits for its outcome.

use std::pin::pin;

use bytes::Bytes;
use tokio::time::{Instant, timeout, timeout_at};
use tokio_util::sync::CancellationToken;
use tonic::Streaming;
use weft::{
    TraceContext,
    messaging::{Delivery, SendOptions},
};
use weft_base::error::{ApiError, failure, required};
use weft_proto::v1::{SendMessageRequest, SendMessageResponse};

use crate::{
    dataplane::payload::{
        DEFAULT_TIMEOUT, time_limit,
        upload::{Until, next_item},
    },
    features::messaging::{
        Messaging, convert,
        errors::{PeerReason, call_error, send_error},
        spans::CallSpan,
    },
};

impl Messaging {
    pub(super) async fn send(
        &self,
        mut items: Streaming<SendMessageRequest>,
        trace: Option<TraceContext>,
    ) -> Result<SendMessageResponse, ApiError> {
        let (start, _in_progress) = (Instant::now(), self.sends.token());
        let first = timeout(DEFAULT_TIMEOUT, next_item(&mut items)).await;
        let first = first.map_err(|_| not_uploaded())??.unwrap_or_default();
        let peer = required("peer", first.peer)?;
        let deadline = start + time_limit("timeout", first.timeout, DEFAULT_TIMEOUT)?;

        let until = if first.cancellable { Until::Whole } else { Until::EndOfStream };
        let upload = self.uploads.begin(first.length)?;
        let payload = upload.gather(first.data, &mut items, |item| item.data, until);
        let payload = timeout_at(deadline, payload).await.map_err(|_| not_uploaded())??;
        let length = payload.len() as u64;

        let mut span = CallSpan::begin(&self.context.tracer, trace, "weft.send", &peer);
        span.add("weft.message.channel", i64::from(first.channel));
        span.add("weft.message.length", length.cast_signed());
        let mut options = SendOptions::default();
        (options.channel, options.tag, options.trace) = (first.channel, first.tag, span.context());
        options.timeout = deadline.saturating_duration_since(Instant::now());
        let cancel = async { first.cancellable && matches!(items.message().await, Ok(Some(_))) };
        let delivery = self.deliver(peer, options, payload, cancel).await;
        span.end(delivery.as_ref().map(|delivery| &delivery.route));
        Ok(SendMessageResponse { length, route: Some(convert::route(&delivery?.route)) })
    }

    /// Dropping this cancels the message, and so does `cancel` if it gives true.
    async fn deliver(
        &self,
        peer: String,
        options: SendOptions,
        payload: Bytes,
        cancel: impl Future<Output = bool>,
    ) -> Result<Delivery, ApiError> {
        self.look_up_declared(&peer).await?;
        let cancelled = CancellationToken::new();
        let on_worker = cancelled.clone();
        let mut job = pin!(self.run(async move |messenger| {
            let sending = messenger.send(&peer, options, [payload]);
            let mut sending = sending.map_err(|error| call_error(&peer, error))?;
            let outcome = match on_worker.run_until_cancelled(&mut sending).await {
                Some(outcome) => outcome,
                None => {
                    sending.cancel();
                    sending.await
                }
            };
            outcome.map_err(|error| send_error(&peer, options.channel, &error))
        }));
        tokio::select! {
            outcome = &mut job => return outcome,
            true = cancel => cancelled.cancel(),
        }
        job.await
    }
}

fn not_uploaded() -> ApiError {
    let message = "the message did not reach weftd in time, and nothing was sent";
    failure(PeerReason::MessageTimedOut, message, &[("may_arrive", "false")])
}
