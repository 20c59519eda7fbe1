//! The data-path calls that a connection's user makes.

use super::{
    Completion, Domain, EndCause, Endpoint, Message, Operation, OperationId, Phase, Proxy, ProxyId,
    TagFilter, TransferError,
};

impl Endpoint {
    #[inline]
    pub fn post(&mut self, operation: Operation) -> Result<OperationId, TransferError> {
        match &self.phase {
            Phase::SettingUp { then_close: false } | Phase::Open => self.transfer.post(operation),
            Phase::SettingUp { then_close: true } => {
                Err(TransferError::Ended(EndCause::Closed.into()))
            }
            Phase::Flushing { end, .. } | Phase::Disconnecting { end, .. } | Phase::Ended(end) => {
                Err(TransferError::Ended(end.clone()))
            }
        }
    }

    /// Cancels an operation. Returns false if it has finished, or is too far along to cancel.
    pub fn withdraw(&mut self, id: OperationId) -> bool {
        self.transfer.withdraw(id)
    }

    /// Cancels every operation that has not started, and returns how many there were.
    pub fn purge(&mut self) -> usize {
        self.transfer.purge()
    }

    pub fn receive(&mut self, filter: TagFilter) -> Result<OperationId, TransferError> {
        let end = self.end().cloned();
        self.transfer.receive(filter, end.as_ref())
    }

    /// Removes the message that a receive has claimed, and frees its credit.
    pub fn consume(&mut self, id: OperationId) {
        self.transfer.inbox.consume(id);
    }

    /// Drops the unread messages that no receive has claimed, and counts them.
    pub fn discard_unread(&mut self) -> u64 {
        self.transfer.inbox.discard()
    }

    /// The credit that unread messages use, in bytes. An empty message uses some too.
    pub fn unread_cost(&self) -> u64 {
        let inbox = &self.transfer.inbox;
        if inbox.unread() > 0 { inbox.window.held() } else { 0 }
    }

    /// Cancels a receive. A message that it had claimed becomes available again, in order.
    pub fn cancel_receive(&mut self, id: OperationId) {
        self.transfer.cancel_receive(id);
    }

    /// Claims the oldest active message for a handler, which must then be consumed or cancelled.
    pub fn claim_active(&mut self, handler: u16) -> Option<(OperationId, Message)> {
        self.transfer.claim_active(handler)
    }

    /// The next handler that has a message to claim, either new or from a cancelled claim.
    pub fn poll_ready_handler(&mut self) -> Option<u16> {
        self.transfer.inbox.ready_handlers.pop()
    }

    #[inline]
    pub fn poll_completion(&mut self) -> Option<(OperationId, Completion)> {
        self.transfer.poll_completion()
    }

    /// Frees the queues that are empty, which otherwise stay as large as at their busiest.
    pub fn shrink(&mut self) {
        self.transfer.shrink();
    }

    /// Returns `None` if the connection already has [`MAX_PROXIES`](super::MAX_PROXIES).
    pub fn add_proxy(&mut self, proxy: Box<dyn Proxy>) -> Option<ProxyId> {
        self.transfer.lanes.add_proxy(proxy)
    }

    pub fn remove_proxy(&mut self, id: ProxyId) -> bool {
        self.transfer.lanes.remove_proxy(id)
    }

    /// The regions that the peer may reach.
    pub fn domain(&self) -> &Domain {
        &self.transfer.domain
    }
}
