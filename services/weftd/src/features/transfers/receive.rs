//! Receive: leases a connection's message to a client.

use tonic::Streaming;
use weft::{Connection, Message, TagFilter};
use weft_base::{
    error::{Result, invalid},
    grpc::stream::Responses,
};
use weft_proto::v1::{ReceiveRequest, ReceiveResponse};

use super::Transfers;
use crate::{
    dataplane::{
        fields,
        payload::{DEFAULT_TIMEOUT, lease, time_limit},
    },
    features::connections::errors::transfer_error,
};

impl Transfers {
    pub(super) async fn receive(
        &self,
        mut items: Streaming<ReceiveRequest>,
    ) -> Result<Responses<ReceiveResponse>> {
        let first = lease::first_item(&mut items).await?;
        let id = fields::id("connection_id", &first.connection_id)?;
        let filter = match (first.tag, first.tag_mask) {
            (Some(tag), mask) => TagFilter { tag, mask: mask.unwrap_or(u64::MAX) },
            (None, None) => TagFilter::ANY,
            (None, Some(_)) => return Err(invalid("tag_mask", "needs a tag")),
        };
        let wait = time_limit("timeout", first.timeout, DEFAULT_TIMEOUT)?;

        let connections = self.connections.clone();
        let job = async move |lease: lease::Lease<Message>| {
            let job = async move |connection: Connection| {
                let claim = lease::within(wait, connection.claim(filter)).await?;
                let claim = claim.map_err(|error| transfer_error(id, error))?;
                lease.grant(claim.message().clone()).await?;
                claim.consume();
                Ok(())
            };
            connections.with_connection(id, job).await?.live()
        };
        let (Message { tag, payload, .. }, receipt) =
            lease::acquire(lease::duration(first.acknowledge_timeout)?, job).await?;

        let length = payload.len() as u64;
        let chunks = lease::chunks(payload).map(move |data| ReceiveResponse { tag, length, data });
        Ok(receipt.follow(chunks, async move {
            first.acknowledge || lease::acknowledgement(&mut items, |item| item.acknowledge).await
        }))
    }
}
