use std::collections::HashSet;

use crate::endpoint::{Operation, OperationId, Output, TransferError, operation::Posted};

/// Intercepts a connection's operations. It sees each one once, when it is posted, and forwards,
/// answers or refuses it.
pub trait Proxy {
    /// May change the operation, though not its kind.
    fn post(&mut self, id: OperationId, operation: &mut Operation) -> Verdict {
        let _ = (id, operation);
        Verdict::Forward
    }

    /// An operation that this proxy forwarded has ended.
    fn complete(&mut self, id: OperationId, result: &Result<Output, TransferError>) {
        let _ = (id, result);
    }
}

/// What a [`Proxy`] does with an operation.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Verdict {
    /// Passes it to the inner lane.
    Forward,
    /// Completes it at once, with the output that is right for its kind.
    Answer(Output),
    /// Fails it with [`TransferError::Refused`].
    Refuse(String),
}

/// Names a proxy on its connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ProxyId(pub(super) u64);

/// A user's proxy and its state, shared by all the lanes that it wraps.
pub(super) struct UserProxy {
    pub(super) id: ProxyId,
    proxy: Box<dyn Proxy>,
    forwarded: HashSet<OperationId>,
}

impl UserProxy {
    pub(super) fn new(id: ProxyId, proxy: Box<dyn Proxy>) -> Self {
        Self { id, proxy, forwarded: HashSet::new() }
    }

    /// Returns the operation's result, or `None` if it is forwarded.
    pub(super) fn post(&mut self, posted: &mut Posted) -> Option<Result<Output, TransferError>> {
        match self.proxy.post(posted.id, &mut posted.operation) {
            Verdict::Forward => {
                self.forwarded.insert(posted.id);
                None
            }
            Verdict::Answer(output) => Some(Ok(output)),
            Verdict::Refuse(why) => Some(Err(TransferError::Refused(why))),
        }
    }

    pub(super) fn complete(&mut self, id: OperationId, result: &Result<Output, TransferError>) {
        if self.forwarded.remove(&id) {
            self.proxy.complete(id, result);
        }
    }
}
