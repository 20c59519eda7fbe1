//! TransferService: messages between gRPC streams and connections.

mod receive;
mod send;

use std::{sync::Arc, time::Duration};

use tokio::sync::Semaphore;
use tonic::{Request, Response, Status, Streaming};
use weft_proto::v1::{
    ReceiveRequest, ReceiveResponse, SendRequest, SendResponse,
    transfer_service_server::{TransferService, TransferServiceServer},
};

use super::{stream::Responses, time::duration_from_proto};
use crate::{daemon::Daemon, dataplane::Dataplane};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_TIMEOUT: Duration = Duration::from_secs(3600);

pub(crate) struct Transfers {
    daemon: Daemon,
    dataplane: Dataplane,
    /// A permit for each byte.
    send_budget: Arc<Semaphore>,
}

pub(crate) fn service(daemon: Daemon, dataplane: Dataplane) -> TransferServiceServer<Transfers> {
    let send_budget = Arc::new(Semaphore::new(send::BUDGET));
    TransferServiceServer::new(Transfers { daemon, dataplane, send_budget })
        .max_decoding_message_size(send::MAX_ITEM)
}

#[tonic::async_trait]
impl TransferService for Transfers {
    async fn send(
        &self,
        request: Request<Streaming<SendRequest>>,
    ) -> Result<Response<SendResponse>, Status> {
        self.send_message(request.into_inner()).await.map(Response::new)
    }

    type ReceiveStream = Responses<ReceiveResponse>;

    async fn receive(
        &self,
        request: Request<Streaming<ReceiveRequest>>,
    ) -> Result<Response<Self::ReceiveStream>, Status> {
        self.receive_message(request.into_inner()).await.map(Response::new)
    }
}

fn time_limit(
    field: &str,
    limit: Option<pbjson_types::Duration>,
    default: Duration,
) -> Result<Duration, Status> {
    limit.map_or(Ok(default), |limit| {
        duration_from_proto(field, limit, Duration::from_millis(1)..=MAX_TIMEOUT)
    })
}
