//! ReceiveMessages: leases the inbox's messages to a client, one at a time.

use std::time::Duration;

use futures_util::{StreamExt, stream};
use tonic::Streaming;
use weft::messaging::{Message, Messenger};
use weft_base::{
    error::{ApiError, Result, invalid, stopping},
    grpc::stream::Responses,
    telemetry::traces::traceparent,
};
use weft_proto::v1::{ReceiveMessagesRequest, ReceiveMessagesResponse};

use crate::{
    dataplane::payload::{
        DEFAULT_TIMEOUT,
        lease::{self, Lease, Receipt},
        time_limit,
    },
    features::messaging::{Messaging, spans::CallSpan},
};

impl Messaging {
    pub(super) async fn receive_messages(
        &self,
        mut items: Streaming<ReceiveMessagesRequest>,
    ) -> Result<Responses<ReceiveMessagesResponse>> {
        self.require()?;
        let first = lease::first_item(&mut items).await?;
        let (remaining, default_wait) = match (first.subscribe, first.limit) {
            (false, 0) => (1, DEFAULT_TIMEOUT),
            (false, _) => return Err(invalid("limit", "needs `subscribe`")),
            (true, 0) => (u64::MAX, Duration::MAX),
            (true, limit) => (limit, Duration::MAX),
        };
        let receiver = Receiver {
            messaging: self.clone(),
            wait: time_limit("timeout", first.timeout, default_wait)?,
            duration: lease::duration(first.acknowledge_timeout)?,
            remaining,
            leased: None,
            first,
            items,
        };
        // A message's chunks are all taken before the next step, which consumes it.
        let messages = stream::try_unfold(receiver, async |mut receiver| {
            Ok::<_, ApiError>(receiver.next().await?.map(|message| (message, receiver)))
        });
        let responses = messages.flat_map(|next| match next {
            Ok(message) => stream::iter(chunks(message).map(Ok)).left_stream(),
            Err(status) => stream::iter([Err(status)]).right_stream(),
        });
        Ok(responses.boxed())
    }
}

struct Receiver {
    messaging: Messaging,
    first: ReceiveMessagesRequest,
    items: Streaming<ReceiveMessagesRequest>,
    wait: Duration,
    duration: Duration,
    remaining: u64,
    leased: Option<Receipt>,
}

impl Receiver {
    async fn next(&mut self) -> Result<Option<Message>> {
        let ReceiveMessagesRequest { channel, tag, acknowledge, .. } = self.first;
        if let Some(receipt) = self.leased.take() {
            let answer = lease::acknowledgement(&mut self.items, |item| item.acknowledge);
            receipt.settle(async { acknowledge || answer.await }).await?;
        }
        if self.remaining == 0 {
            return Ok(None);
        }
        self.remaining -= 1;
        let (messaging, wait) = (self.messaging.clone(), self.wait);
        let tracer = messaging.context.tracer.clone();
        let job = async move |lease: Lease<Message>| {
            let job = async move |messenger: Messenger| {
                let claim = lease::within(wait, messenger.claim(channel, tag)).await?;
                let claim = claim.ok_or_else(stopping)?;
                let (span, mut message) = (CallSpan::of_receive(&tracer, &claim), claim.clone());
                message.trace = span.as_ref().and_then(CallSpan::context);
                lease.grant(message).await?;
                claim.acknowledge().await;
                span.into_iter().for_each(CallSpan::succeed);
                Ok(())
            };
            messaging.run(job).await
        };
        let (message, receipt) = lease::acquire(self.duration, job).await?;
        self.leased = Some(receipt);
        Ok(Some(message))
    }
}

fn chunks(message: Message) -> impl Iterator<Item = ReceiveMessagesResponse> {
    let Message { id, origin, channel, tag, sequence, trace, data, .. } = message;
    let length = data.len() as u64;
    lease::chunks(data).map(move |data| ReceiveMessagesResponse {
        id: id.to_string(),
        origin: origin.to_string(),
        channel,
        tag,
        sequence,
        length,
        data,
        traceparent: trace.map(traceparent).unwrap_or_default(),
    })
}
