//! Receive: lends a connection's message to a client.

use tonic::{Status, Streaming};
use weft::{Connection, Message, TagFilter};
use weft_proto::v1::{ReceiveRequest, ReceiveResponse};

use super::Transfers;
use crate::{
    dataplane::{parse, status},
    grpc::{
        error::invalid,
        payload::{DEFAULT_TIMEOUT, loan, time_limit},
        stream::Responses,
    },
};

impl Transfers {
    pub(super) async fn receive(
        &self,
        mut items: Streaming<ReceiveRequest>,
    ) -> Result<Responses<ReceiveResponse>, Status> {
        let first = loan::first_item(&mut items).await?;
        let id = parse::id("connection_id", &first.connection_id)?;
        let filter = match (first.tag, first.tag_mask) {
            (Some(tag), mask) => TagFilter { tag, mask: mask.unwrap_or(u64::MAX) },
            (None, None) => TagFilter::ANY,
            (None, Some(_)) => return Err(invalid("tag_mask", "needs a tag")),
        };
        let wait = time_limit("timeout", first.timeout, DEFAULT_TIMEOUT)?;

        let dataplane = self.dataplane.clone();
        let job = async move |loan: loan::Loan<Message>| {
            let lend = async move |connection: Connection| {
                let claim = loan::within(wait, connection.claim(filter)).await?;
                let claim = claim.map_err(|error| status::of_transfer(id, error))?;
                loan.lend(claim.message().clone()).await?;
                claim.consume();
                Ok(())
            };
            dataplane.with_connection(id, lend).await?.live()
        };
        let (Message { tag, payload, .. }, receipt) =
            loan::borrow(loan::term(first.acknowledge_timeout)?, job).await?;

        let length = payload.len() as u64;
        let chunks = loan::chunks(payload).map(move |data| ReceiveResponse { tag, length, data });
        Ok(receipt.follow(chunks, async move {
            first.acknowledge || loan::acknowledgement(&mut items, |item| item.acknowledge).await
        }))
    }
}
