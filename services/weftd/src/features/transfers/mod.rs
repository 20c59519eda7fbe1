//! TransferService: messages and remote memory on connections, and this node's own regions.

mod active;
mod convert;
mod copy;
mod flow;
mod operation;
mod receive;
mod regions;
mod remote;
mod send;

use tonic::Streaming;
use weft_base::{
    calls, event_kinds, events::Events, feature::Feature, reasons, reference::Reference,
    sampler::Sampler,
};
use weft_proto::v1::*;

use crate::{
    dataplane::{Dataplane, payload::Uploads},
    features::connections::Connections,
};

pub(crate) const REFERENCE: Reference = Reference {
    title: "Transfers and regions",
    calls: Transfers::rules,
    reasons: TransferReason::ALL,
    events: TransferEvent::ALL,
    ..Reference::EMPTY
};

reasons! {
    enum TransferReason {
        /// Nothing was sent, so it is safe to send again.
        SendTimedOut = "SEND_TIMED_OUT", DeadlineExceeded;
        /// The peer has begun to take the message. The rest follows, so do not send it again. If
        /// that takes longer than the send's `linger`, the connection is aborted.
        PartlySent = "PARTLY_SENT", DeadlineExceeded;
        /// The operation had begun, and may still take effect. A flush waits for it.
        StillRunning = "STILL_RUNNING", DeadlineExceeded;
        /// The ports could not be read within 10 s, to choose the device for a region's atomics.
        DeviceHung = "DEVICE_HUNG", Unavailable;
    }
}

event_kinds! {
    enum TransferEvent {
        /// A purge has cancelled a connection's waiting operations.
        Purged = "connection.purged", Info;
        /// A connection was aborted, since its peer did not take the rest of a message within the
        /// send's `linger`.
        SendExpired = "connection.send_expired", Warning;
        /// A region was created.
        RegionCreated = "region.created", Info;
        /// Rights to a region were granted.
        RegionGranted = "region.granted", Info;
        /// They were revoked.
        RegionRevoked = "region.revoked", Info;
        /// A region was released.
        RegionReleased = "region.released", Info;
    }
}

struct Transfers {
    events: Events,
    dataplane: Dataplane,
    connections: Connections,
    uploads: Uploads,
    origins: regions::Origins,
    default_atomics: Sampler<std::result::Result<weft::Atomics, String>>,
}

pub(crate) fn start(events: Events, connections: Connections, uploads: Uploads) -> Feature {
    let (dataplane, origins) = (connections.dataplane.clone(), Default::default());
    let default_atomics = Sampler::new(|| weft::Atomics::choose().map_err(|it| it.to_string()));
    let api =
        Transfers { events, dataplane, connections, uploads, origins, default_atomics }.into_api();
    Feature { api: Some(api), ..Feature::default() }
}

calls! {
    impl transfer_service_server::{TransferService, TransferServiceServer} for Transfers;

    send(Streaming<SendRequest>) -> SendResponse: Data;
    receive(Streaming<ReceiveRequest>) -> ReceiveResponse as ReceiveStream: Data;
    send_active(SendActiveRequest) -> SendActiveResponse: Data;
    receive_active(Streaming<ReceiveActiveRequest>) -> ReceiveActiveResponse as ReceiveActiveStream: Data;
    describe_remote_region(DescribeRemoteRegionRequest) -> DescribeRemoteRegionResponse: Data;
    put(Streaming<PutRequest>) -> PutResponse: Data;
    get(GetRequest) -> GetResponse as GetStream: Data;
    atomic(AtomicRequest) -> AtomicResponse: Data;
    flush(FlushRequest) -> FlushResponse: Data;
    fence(FenceRequest) -> FenceResponse: Data;
    check(CheckRequest) -> CheckResponse: Data;
    purge(PurgeRequest) -> PurgeResponse: Data, audit |it| Some(it.connection_id.clone());
    create_region(CreateRegionRequest) -> CreateRegionResponse: Data, audit |it| Some(it.region.as_ref()?.name.clone());
    get_region(GetRegionRequest) -> GetRegionResponse: View;
    list_regions(ListRegionsRequest) -> ListRegionsResponse: View;
    grant_region(GrantRegionRequest) -> GrantRegionResponse: Data, audit |it| Some(it.name.clone());
    release_region(ReleaseRegionRequest) -> ReleaseRegionResponse: Data, audit |it| Some(it.name.clone());
    read_region(ReadRegionRequest) -> ReadRegionResponse as ReadRegionStream: Data;
    write_region(Streaming<WriteRegionRequest>) -> WriteRegionResponse: Data;
}
