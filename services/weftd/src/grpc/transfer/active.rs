//! Active messages: sending one, and lending one to a client of its handler.

use std::{cell::RefCell, collections::HashMap, iter, rc::Rc};

use tokio::sync::Mutex;
use tonic::{Status, Streaming};
use weft::{Handler, Node};
use weft_proto::v1::*;

use super::{Transfers, operation::Call};
use crate::{
    dataplane::status,
    grpc::{
        error::{invalid, stopping},
        payload::{DEFAULT_TIMEOUT, loan, time_limit},
        stream::Responses,
    },
};

/// Past this many, those that no call is using are dropped.
const KEPT_HANDLERS: usize = 256;

thread_local! {
    /// The worker's. Calls for one id queue on its handler, which outlasts them so that the
    /// connections keep taking turns.
    static HANDLERS: RefCell<HashMap<u16, Rc<Mutex<Handler>>>> = RefCell::default();
}

fn shared_handler(node: &Node, id: u16) -> Result<Rc<Mutex<Handler>>, Status> {
    HANDLERS.with_borrow_mut(|handlers| {
        if let Some(handler) = handlers.get(&id) {
            return Ok(handler.clone());
        }
        if handlers.len() >= KEPT_HANDLERS {
            handlers.retain(|_, handler| Rc::strong_count(handler) > 1);
        }
        let handler = Rc::new(Mutex::new(node.handler(id).map_err(status::of_error)?));
        Ok(handlers.entry(id).or_insert(handler).clone())
    })
}

fn handler_id(number: u32) -> Result<u16, Status> {
    number.try_into().map_err(|_| invalid("handler", "must be 0 to 65535"))
}

impl Transfers {
    pub(super) async fn send_active(
        &self,
        request: SendActiveRequest,
    ) -> Result<SendActiveResponse, Status> {
        let call = Call::new(&request.connection_id, request.timeout)?;
        let (handler, length) = (handler_id(request.handler)?, request.data.len() as u64);
        self.complete(call, move |it| it.send_active(handler, request.data)).await?;
        Ok(SendActiveResponse { length })
    }

    pub(super) async fn receive_active(
        &self,
        mut items: Streaming<ReceiveActiveRequest>,
    ) -> Result<Responses<ReceiveActiveResponse>, Status> {
        let first = loan::first_item(&mut items).await?;
        let id = handler_id(first.handler)?;
        let wait = time_limit("timeout", first.timeout, DEFAULT_TIMEOUT)?;

        let dataplane = self.dataplane.clone();
        let job = async move |loan: loan::Loan<ReceiveActiveResponse>| {
            let drained = dataplane.drained.clone();
            let lend = async move |node: Node| {
                let handler = shared_handler(&node, id)?;
                let claim = tokio::select! {
                    biased;
                    claim = loan::within(wait, async { handler.lock().await.claim().await }) => claim?,
                    () = drained.cancelled() => return Err(stopping()),
                };
                let connection_id = claim.connection().id().to_string();
                let data = claim.message().payload.clone();
                loan.lend(ReceiveActiveResponse { connection_id, data }).await?;
                claim.consume();
                Ok(())
            };
            dataplane.run(lend).await
        };
        let (message, receipt) = loan::borrow(loan::term(first.acknowledge_timeout)?, job).await?;

        Ok(receipt.follow(iter::once(message), async move {
            first.acknowledge || loan::acknowledgement(&mut items, |item| item.acknowledge).await
        }))
    }
}
