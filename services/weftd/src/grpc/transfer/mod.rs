//! TransferService: messages and remote memory on connections, and this node's own regions.

mod active;
mod copy;
mod flow;
mod operation;
mod receive;
mod regions;
mod remote;
mod send;

use tonic::{Request, Response, Status, Streaming};
use weft_proto::v1::{
    transfer_service_server::{TransferService, TransferServiceServer},
    *,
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
    origins: regions::Origins,
}

pub(crate) fn service(
    daemon: Daemon,
    dataplane: Dataplane,
    uploads: Uploads,
) -> TransferServiceServer<Transfers> {
    let origins = Default::default();
    TransferServiceServer::new(Transfers { daemon, dataplane, uploads, origins })
        .max_decoding_message_size(MAX_ITEM)
}

/// Each row hands a call to the method of [`Transfers`] with the same name.
macro_rules! calls {
    ($($call:ident($request:ty) -> $response:ty;)+) => {
        #[tonic::async_trait]
        impl TransferService for Transfers {
            type ReceiveStream = Responses<ReceiveResponse>;
            type ReceiveActiveStream = Responses<ReceiveActiveResponse>;
            type GetStream = Responses<GetResponse>;
            type ReadRegionStream = Responses<ReadRegionResponse>;

            $(async fn $call(
                &self,
                request: Request<$request>,
            ) -> Result<Response<$response>, Status> {
                Transfers::$call(self, request.into_inner()).await.map(Response::new)
            })+
        }
    };
}

calls! {
    send(Streaming<SendRequest>) -> SendResponse;
    receive(Streaming<ReceiveRequest>) -> Responses<ReceiveResponse>;
    send_active(SendActiveRequest) -> SendActiveResponse;
    receive_active(Streaming<ReceiveActiveRequest>) -> Responses<ReceiveActiveResponse>;
    describe_remote_region(DescribeRemoteRegionRequest) -> DescribeRemoteRegionResponse;
    put(Streaming<PutRequest>) -> PutResponse;
    get(GetRequest) -> Responses<GetResponse>;
    atomic(AtomicRequest) -> AtomicResponse;
    flush(FlushRequest) -> FlushResponse;
    fence(FenceRequest) -> FenceResponse;
    check(CheckRequest) -> CheckResponse;
    purge(PurgeRequest) -> PurgeResponse;
    create_region(CreateRegionRequest) -> CreateRegionResponse;
    get_region(GetRegionRequest) -> GetRegionResponse;
    list_regions(ListRegionsRequest) -> ListRegionsResponse;
    grant_region(GrantRegionRequest) -> GrantRegionResponse;
    release_region(ReleaseRegionRequest) -> ReleaseRegionResponse;
    read_region(ReadRegionRequest) -> Responses<ReadRegionResponse>;
    write_region(Streaming<WriteRegionRequest>) -> WriteRegionResponse;
}
