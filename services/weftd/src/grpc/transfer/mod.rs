//! TransferService: messages between gRPC streams and connections.

mod receive;
mod send;

use tonic::{Request, Response, Status, Streaming};
use weft_proto::v1::{
    ReceiveRequest, ReceiveResponse, SendRequest, SendResponse,
    transfer_service_server::{TransferService, TransferServiceServer},
};

use super::{
    payload::{Uploads, upload::MAX_ITEM},
    stream::Responses,
};
use crate::{daemon::Daemon, dataplane::Dataplane};

pub(crate) struct Transfers {
    daemon: Daemon,
    dataplane: Dataplane,
    uploads: Uploads,
}

pub(crate) fn service(
    daemon: Daemon,
    dataplane: Dataplane,
    uploads: Uploads,
) -> TransferServiceServer<Transfers> {
    TransferServiceServer::new(Transfers { daemon, dataplane, uploads })
        .max_decoding_message_size(MAX_ITEM)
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
