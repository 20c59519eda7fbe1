//! Put, Get and Atomic, on a peer's regions.

use std::sync::Arc;

use tokio::time::{timeout, timeout_at};
use tonic::Streaming;
use weft::{Atomic, Connection, Word};
use weft_base::{
    error::{ApiError, invalid, required},
    grpc::stream::Responses,
};
use weft_proto::v1::*;

use super::{Transfers, convert, operation::Call};
use crate::dataplane::payload::{
    DEFAULT_TIMEOUT, download,
    upload::{Until, next_item, not_uploaded},
};

impl Transfers {
    pub(super) async fn describe_remote_region(
        &self,
        request: DescribeRemoteRegionRequest,
    ) -> Result<DescribeRemoteRegionResponse, ApiError> {
        let call = Call::new(&request.connection_id, request.timeout)?;
        let region = required("region", request.region)?;
        let info = self.complete(call, move |it| it.region(&region).describe()).await?;
        Ok(DescribeRemoteRegionResponse {
            length: info.len,
            rights: Some(convert::rights(info.rights)),
            serves_atomics: info.serves_atomics,
        })
    }

    pub(super) async fn put(
        &self,
        mut items: Streaming<PutRequest>,
    ) -> Result<PutResponse, ApiError> {
        let first = timeout(DEFAULT_TIMEOUT, next_item(&mut items)).await.map_err(not_uploaded)?;
        let first = first?.unwrap_or_default();
        let call = Call::new(&first.connection_id, first.timeout)?;
        let region = required("region", first.region)?;

        let _in_progress = self.connections.sends.begin(call.connection);
        let upload = self.uploads.begin(first.length)?;
        let payload = upload.gather(first.data, &mut items, |item| item.data, Until::EndOfStream);
        let payload = timeout_at(call.deadline, payload).await.map_err(not_uploaded)??;
        let length = payload.len() as u64;
        let put = move |it: &Connection| it.region(&region).put(first.offset, payload);
        match first.no_wait {
            true => self.detach(call, put).await?,
            false => self.complete(call, put).await?,
        }
        Ok(PutResponse { length })
    }

    pub(super) async fn get(
        &self,
        request: GetRequest,
    ) -> Result<Responses<GetResponse>, ApiError> {
        let call = Call::new(&request.connection_id, request.timeout)?;
        let (region, offset) = (required("region", request.region)?, request.offset);
        let _in_progress = self.connections.sends.begin(call.connection);
        let length = match request.length {
            Some(length) => length,
            None => {
                let region = region.clone();
                let info = self.complete(call, move |it| it.region(&region).describe()).await?;
                info.len.saturating_sub(offset)
            }
        };
        let share = Arc::new(self.uploads.share(length)?);
        // A get that has begun outlives a cancelled call, so it must hold its share of the budget.
        let held = share.clone();
        let get =
            move |it: &Connection| it.region(&region).get(offset, length as usize).holding(held);
        let payload = self.complete(call, get).await?;
        Ok(download::serve(payload, share, |length, data| GetResponse { length, data }))
    }

    pub(super) async fn atomic(&self, request: AtomicRequest) -> Result<AtomicResponse, ApiError> {
        let previous = match request.width {
            32 => self.change::<u32>(request).await?,
            0 | 64 => self.change::<u64>(request).await?,
            _ => return Err(invalid("width", "must be 32 or 64")),
        };
        Ok(AtomicResponse { previous })
    }

    async fn change<W: Word + Send + 'static>(
        &self,
        request: AtomicRequest,
    ) -> Result<Option<u64>, ApiError> {
        let call = Call::new(&request.connection_id, request.timeout)?;
        let atomic = atomic::<W>(&request)?;
        let region = required("region", request.region)?;
        let post = move |it: &Connection| it.region(&region).atomic(request.offset, atomic);
        match request.no_wait {
            true => self.detach(call, post).await.map(|()| None),
            false => self.complete(call, post).await.map(|old| Some(old.into())),
        }
    }
}

fn atomic<W: Word>(request: &AtomicRequest) -> Result<Atomic<W>, ApiError> {
    let word = |field, value| W::try_from(value).map_err(|_| invalid(field, "is over the width"));
    let operand = word("operand", request.operand)?;
    Ok(match (request.operation(), request.expected) {
        (AtomicOperation::Unspecified, _) => return Err(invalid("operation", "is required")),
        (AtomicOperation::CompareSwap, Some(expected)) => {
            Atomic::CompareSwap { expected: word("expected", expected)?, new: operand }
        }
        (AtomicOperation::CompareSwap, None) | (_, Some(_)) => {
            return Err(invalid("expected", "is required for compare-and-swap, and only for that"));
        }
        (AtomicOperation::Add, None) => Atomic::Add(operand),
        (AtomicOperation::And, None) => Atomic::And(operand),
        (AtomicOperation::Or, None) => Atomic::Or(operand),
        (AtomicOperation::Xor, None) => Atomic::Xor(operand),
        (AtomicOperation::Swap, None) => Atomic::Swap(operand),
    })
}
