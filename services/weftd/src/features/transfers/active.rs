//! Active messages: sending one, and leasing one to a client of its handler.

use std::{cell::RefCell, collections::HashMap, iter, rc::Rc};

use tokio::sync::Mutex;
use tonic::Streaming;
use weft::{Handler, Node};
use weft_base::{
    error::{ApiError, invalid, stopping},
    grpc::stream::Responses,
};
use weft_proto::v1::*;

use super::{Transfers, operation::Call};
use crate::dataplane::{
    errors::library_error,
    payload::{DEFAULT_TIMEOUT, lease, time_limit},
};

/// Beyond this many handlers, the unused ones are dropped.
const KEPT_HANDLERS: usize = 256;

thread_local! {
    /// Lives on the worker thread. Calls for one id share a handler, which outlives them so that connections
    /// are still served round-robin.
    static HANDLERS: RefCell<HashMap<u16, Rc<Mutex<Handler>>>> = RefCell::default();
}

fn shared_handler(node: &Node, id: u16) -> Result<Rc<Mutex<Handler>>, ApiError> {
    HANDLERS.with_borrow_mut(|handlers| {
        if let Some(handler) = handlers.get(&id) {
            return Ok(handler.clone());
        }
        if handlers.len() >= KEPT_HANDLERS {
            handlers.retain(|_, handler| Rc::strong_count(handler) > 1);
        }
        let handler = Rc::new(Mutex::new(node.handler(id).map_err(library_error)?));
        Ok(handlers.entry(id).or_insert(handler).clone())
    })
}

fn handler_id(number: u32) -> Result<u16, ApiError> {
    number.try_into().map_err(|_| invalid("handler", "must be 0 to 65535"))
}

impl Transfers {
    pub(super) async fn send_active(
        &self,
        request: SendActiveRequest,
    ) -> Result<SendActiveResponse, ApiError> {
        let call = Call::new(&request.connection_id, request.timeout)?;
        let (handler, length) = (handler_id(request.handler)?, request.data.len() as u64);
        self.complete(call, move |it| it.send_active(handler, request.data)).await?;
        Ok(SendActiveResponse { length })
    }

    pub(super) async fn receive_active(
        &self,
        mut items: Streaming<ReceiveActiveRequest>,
    ) -> Result<Responses<ReceiveActiveResponse>, ApiError> {
        let first = lease::first_item(&mut items).await?;
        let id = handler_id(first.handler)?;
        let wait = time_limit("timeout", first.timeout, DEFAULT_TIMEOUT)?;

        let (dataplane, drained) = (self.dataplane.clone(), self.connections.drained.clone());
        let job = async move |lease: lease::Lease<ReceiveActiveResponse>| {
            let job = async move |node: Node| {
                let handler = shared_handler(&node, id)?;
                let claim = tokio::select! {
                    biased;
                    claim = lease::within(wait, async { handler.lock().await.claim().await }) => claim?,
                    () = drained.cancelled() => return Err(stopping()),
                };
                let connection_id = claim.connection().id().to_string();
                let data = claim.message().payload.clone();
                lease.grant(ReceiveActiveResponse { connection_id, data }).await?;
                claim.consume();
                Ok(())
            };
            dataplane.run(job).await
        };
        let (message, receipt) =
            lease::acquire(lease::duration(first.acknowledge_timeout)?, job).await?;

        Ok(receipt.follow(iter::once(message), async move {
            first.acknowledge || lease::acknowledgement(&mut items, |item| item.acknowledge).await
        }))
    }
}
