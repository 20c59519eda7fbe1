//! TransferService: messages between gRPC streams and connections.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore, oneshot},
    time::{Instant, timeout, timeout_at},
};
use tonic::{Code, Request, Response, Status, Streaming};
use weft::{MAX_MESSAGE, Message, TagFilter};
use weft_proto::v1::{
    ReceiveRequest, ReceiveResponse, SendRequest, SendResponse,
    transfer_service_server::{TransferService, TransferServiceServer},
};

use super::{
    error::{failure, invalid, stopping},
    stream::{Responses, until_stopping},
    time::duration_from_proto,
};
use crate::{
    daemon::Daemon,
    dataplane::{Dataplane, parse, status},
};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_TIMEOUT: Duration = Duration::from_secs(3600);
/// How long a client may take over the chunks of one message, which nobody else can receive meanwhile.
const DOWNLOAD_TIMEOUT: Duration = Duration::from_secs(300);
/// The payload that the daemon holds for all sends together: eight of the largest.
const MAX_UNSENT_BYTES: usize = 8 * MAX_MESSAGE;
/// Well under the 4 MiB that gRPC clients accept.
const CHUNK: usize = 1 << 20;

pub(crate) struct Transfers {
    daemon: Daemon,
    dataplane: Dataplane,
    unsent: Arc<Semaphore>,
}

pub(crate) fn service(daemon: Daemon, dataplane: Dataplane) -> TransferServiceServer<Transfers> {
    TransferServiceServer::new(Transfers {
        daemon,
        dataplane,
        unsent: Arc::new(Semaphore::new(MAX_UNSENT_BYTES)),
    })
}

/// A payload, which counts against the daemon's limit for as long as any part of it is kept.
#[derive(Default)]
struct Upload {
    bytes: Vec<u8>,
    permit: Option<OwnedSemaphorePermit>,
}

impl AsRef<[u8]> for Upload {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Transfers {
    async fn upload(
        &self,
        first: &SendRequest,
        mut rest: Streaming<SendRequest>,
    ) -> Result<Bytes, Status> {
        let too_large =
            |field| invalid(field, format_args!("a message may have at most {MAX_MESSAGE} bytes"));
        if first.length.is_some_and(|length| length > MAX_MESSAGE as u64) {
            return Err(too_large("length"));
        }
        let mut upload = Upload::default();
        let mut chunk = Some(first.data.clone());
        while let Some(data) = chunk {
            if upload.bytes.len() + data.len() > MAX_MESSAGE {
                return Err(too_large("data"));
            }
            // Waiting for room could leave every upload holding half of what it needs.
            let permit = self.unsent.clone().try_acquire_many_owned(data.len() as u32).map_err(|_| {
                let message = format!("weftd already holds {MAX_UNSENT_BYTES} bytes of messages that wait to be sent");
                failure(Code::ResourceExhausted, "QUEUE_FULL", message, &[])
            })?;
            match &mut upload.permit {
                Some(held) => held.merge(permit),
                none => *none = Some(permit),
            }
            upload.bytes.extend_from_slice(&data);
            chunk = rest.message().await?.map(|item| item.data);
        }
        if let Some(length) = first.length.filter(|&length| length != upload.bytes.len() as u64) {
            return Err(invalid(
                "length",
                format_args!("is {length}, but the chunks have {} bytes", upload.bytes.len()),
            ));
        }
        // tonic shows a cancelled stream as a finished one. Yielding lets the server drop this call instead.
        tokio::task::yield_now().await;
        Ok(Bytes::from_owner(upload))
    }
}

#[tonic::async_trait]
impl TransferService for Transfers {
    async fn send(
        &self,
        request: Request<Streaming<SendRequest>>,
    ) -> Result<Response<SendResponse>, Status> {
        let (start, mut items) = (Instant::now(), request.into_inner());
        let not_uploaded =
            |_| timed_out("the message did not reach weftd in time, and nothing was sent");
        let first = timeout(DEFAULT_TIMEOUT, items.message())
            .await
            .map_err(not_uploaded)??
            .unwrap_or_default();
        let id = parse::id("connection_id", &first.connection_id)?;
        let deadline = start + call_timeout(first.timeout)?;
        let upload = self
            .daemon
            .stopping
            .run_until_cancelled(timeout_at(deadline, self.upload(&first, items)));
        let payload = upload.await.ok_or_else(stopping)?.map_err(not_uploaded)??;

        let length = payload.len() as u64;
        let sent = self.dataplane.with_connection(id, async move |connection| {
            let mut sending = connection.send(first.tag, payload);
            match timeout_at(deadline, &mut sending).await {
                Ok(result) => result.map_err(|error| status::of_transfer(id, error)),
                Err(_) if sending.withdraw() => Err(timed_out("the connection did not take the message in time, and nothing was sent")),
                Err(_) => Err(timed_out("the peer has part of the message and no room for more; the rest follows when it has")),
            }
        });
        sent.await?.live()?;
        Ok(Response::new(SendResponse { length }))
    }

    type ReceiveStream = Responses<ReceiveResponse>;

    async fn receive(
        &self,
        request: Request<ReceiveRequest>,
    ) -> Result<Response<Self::ReceiveStream>, Status> {
        let request = request.into_inner();
        let id = parse::id("connection_id", &request.connection_id)?;
        let wait = call_timeout(request.timeout)?;
        let filter = match (request.tag, request.tag_mask) {
            (Some(tag), mask) => TagFilter { tag, mask: mask.unwrap_or(u64::MAX) },
            (None, None) => TagFilter::ANY,
            (None, Some(_)) => return Err(invalid("tag_mask", "needs a tag")),
        };

        // The job holds its claim until the chunks have gone. If the call is dropped first, so is the job.
        let (lend, lent) = oneshot::channel();
        let (confirm, confirmed) = oneshot::channel();
        let dataplane = self.dataplane.clone();
        let mut job = Box::pin(async move {
            let job = dataplane.with_connection(id, async move |connection| {
                let claim = timeout(wait, connection.claim(filter)).await;
                let claim = claim.map_err(|_| {
                    timed_out(&format!(
                        "no message came within {}",
                        humantime::format_duration(wait)
                    ))
                })?;
                let claim = claim.map_err(|error| status::of_transfer(id, error))?;
                let _ = lend.send(claim.message().clone());
                match timeout(DOWNLOAD_TIMEOUT, confirmed).await {
                    Ok(Ok(())) => Ok(claim.consume()),
                    _ => Err(timed_out(
                        "the chunks were read too slowly, and the message was not consumed",
                    )),
                }
            });
            job.await?.live()
        });
        let message = tokio::select! {
            Ok(message) = lent => message,
            ended = &mut job => return Err(ended.err().unwrap_or_else(stopping)),
        };
        let finish = stream::once(async move {
            let _ = confirm.send(());
            job.await.err()
        });
        let responses = stream::iter(chunks(message).map(Ok))
            .chain(finish.filter_map(async |failure| failure.map(Err)));
        Ok(Response::new(until_stopping(&self.daemon.stopping, responses)))
    }
}

fn chunks(Message { tag, payload, .. }: Message) -> impl Iterator<Item = ReceiveResponse> {
    let length = payload.len();
    (0..length.max(1)).step_by(CHUNK).map(move |start| ReceiveResponse {
        tag,
        length: length as u64,
        data: payload.slice(start..length.min(start + CHUNK)),
    })
}

fn call_timeout(timeout: Option<pbjson_types::Duration>) -> Result<Duration, Status> {
    timeout.map_or(Ok(DEFAULT_TIMEOUT), |timeout| {
        duration_from_proto("timeout", timeout, Duration::from_millis(1)..=MAX_TIMEOUT)
    })
}

fn timed_out(message: &str) -> Status {
    failure(Code::DeadlineExceeded, "TRANSFER_TIMED_OUT", message, &[])
}
