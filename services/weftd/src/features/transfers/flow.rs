//! Flush, Fence, Check and Purge.

use std::time::Instant;

use weft::Connection;
use weft_base::{error::Result, time::duration_to_proto};
use weft_proto::v1::*;

use super::{TransferEvent, Transfers, operation::Call};
use crate::{dataplane::fields, features::connections::errors::transfer_error};

impl Transfers {
    pub(super) async fn flush(&self, request: FlushRequest) -> Result<FlushResponse> {
        let call = Call::new(&request.connection_id, request.timeout)?;
        self.complete(call, Connection::flush).await.map(|()| FlushResponse {})
    }

    pub(super) async fn fence(&self, request: FenceRequest) -> Result<FenceResponse> {
        let id = fields::id("connection_id", &request.connection_id)?;
        let fence = async move |connection: Connection| {
            connection.fence().map_err(|error| transfer_error(id, error))
        };
        self.connections.with_connection(id, fence).await?.live().map(|()| FenceResponse {})
    }

    pub(super) async fn check(&self, request: CheckRequest) -> Result<CheckResponse> {
        let call = Call::new(&request.connection_id, request.timeout)?;
        let check = async move |connection: Connection| {
            let start = Instant::now();
            call.finish(connection.check()).await.map(|()| start.elapsed())
        };
        let elapsed = self.connections.with_connection(call.connection, check).await?.live()?;
        Ok(CheckResponse { round_trip: Some(duration_to_proto(elapsed)) })
    }

    pub(super) async fn purge(&self, request: PurgeRequest) -> Result<PurgeResponse> {
        let id = fields::id("connection_id", &request.connection_id)?;
        let purge = async |connection: Connection| Ok(connection.purge() as u64);
        let count = self.connections.with_connection(id, purge).await?.live()?;
        if count > 0 {
            let message = format!("waiting operations were cancelled: {count}");
            self.events.record_decision(TransferEvent::Purged, &id.to_string(), message);
        }
        Ok(PurgeResponse { count })
    }
}
