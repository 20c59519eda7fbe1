//! Receive: lends a message to a client, and consumes it when the client says that it has it.

use std::time::Duration;

use futures_util::{StreamExt, stream};
use humantime::format_duration;
use tokio::{sync::oneshot, time::timeout};
use tonic::{Code, Status, Streaming};
use weft::{Connection, Message, TagFilter};
use weft_proto::v1::{ReceiveRequest, ReceiveResponse};

use super::{DEFAULT_TIMEOUT, Transfers, time_limit};
use crate::{
    dataplane::{parse, status},
    grpc::{
        error::{failure, invalid, stopping},
        stream::Responses,
    },
};

const DEFAULT_ACKNOWLEDGE_TIMEOUT: Duration = Duration::from_secs(300);
/// Well under the 4 MiB that gRPC clients accept.
const CHUNK: usize = 1 << 20;

impl Transfers {
    pub(super) async fn receive_message(
        &self,
        mut items: Streaming<ReceiveRequest>,
    ) -> Result<Responses<ReceiveResponse>, Status> {
        let first = timeout(DEFAULT_TIMEOUT, items.message()).await;
        let first = first.map_err(|_| timed_out("the call did not say what to receive in time"))?;
        let first = first?.unwrap_or_default();
        let id = parse::id("connection_id", &first.connection_id)?;
        let loan = Loan::new(&first)?;

        // The job holds the claim. If the call is dropped, so is the job, and the message goes back.
        let (lend, lent) = oneshot::channel();
        let (confirm, confirmed) = oneshot::channel();
        let dataplane = self.dataplane.clone();
        let mut job = Box::pin(async move {
            let job = move |connection| loan.run(connection, lend, confirmed);
            dataplane.with_connection(id, job).await?.live()
        });
        let message = tokio::select! {
            biased;
            Ok(message) = lent => message,
            ended = &mut job => return Err(ended.err().unwrap_or_else(stopping)),
        };
        let finish = stream::once(async move {
            let acknowledged = async { first.acknowledge || acknowledgement(&mut items).await };
            tokio::select! {
                acknowledged = acknowledged => drop(confirm.send(acknowledged)),
                expired = &mut job => return expired.err(),
            }
            job.await.err()
        });
        let failure = finish.filter_map(async |failure| failure.map(Err));
        Ok(stream::iter(chunks(message).map(Ok)).chain(failure).boxed())
    }
}

/// False if the stream ends without one.
async fn acknowledgement(items: &mut Streaming<ReceiveRequest>) -> bool {
    while let Ok(Some(item)) = items.message().await {
        if item.acknowledge {
            return true;
        }
    }
    false
}

/// The worker's side of the call. It keeps the time, since a client that does not read stops the stream.
struct Loan {
    filter: TagFilter,
    wait: Duration,
    term: Duration,
}

impl Loan {
    fn new(request: &ReceiveRequest) -> Result<Self, Status> {
        let filter = match (request.tag, request.tag_mask) {
            (Some(tag), mask) => TagFilter { tag, mask: mask.unwrap_or(u64::MAX) },
            (None, None) => TagFilter::ANY,
            (None, Some(_)) => return Err(invalid("tag_mask", "needs a tag")),
        };
        let wait = time_limit("timeout", request.timeout, DEFAULT_TIMEOUT)?;
        let term = request.acknowledge_timeout;
        let term = time_limit("acknowledge_timeout", term, DEFAULT_ACKNOWLEDGE_TIMEOUT)?;
        Ok(Self { filter, wait, term })
    }

    async fn run(
        self,
        connection: Connection,
        lend: oneshot::Sender<Message>,
        acknowledged: oneshot::Receiver<bool>,
    ) -> Result<(), Status> {
        let claim = timeout(self.wait, connection.claim(self.filter))
            .await
            .map_err(|_| {
                timed_out(&format!("no message came within {}", format_duration(self.wait)))
            })?
            .map_err(|error| status::of_transfer(connection.id(), error))?;
        let _ = lend.send(claim.message().clone());
        let when = match timeout(self.term, acknowledged).await {
            Ok(Ok(true)) => {
                claim.consume();
                return Ok(());
            }
            Ok(_) => "before the client's stream ended".into(),
            Err(_) => format!("within {}", format_duration(self.term)),
        };
        let message = format!("the message was not acknowledged {when}, and can be received again");
        Err(failure(Code::Aborted, "NOT_ACKNOWLEDGED", message, &[]))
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

fn timed_out(message: &str) -> Status {
    failure(Code::DeadlineExceeded, "RECEIVE_TIMED_OUT", message, &[])
}
