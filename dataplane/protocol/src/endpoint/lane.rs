//! A connection's lanes. They live in a slab and point at each other by id, so that replacing a
//! proxy is a rewrite of ids, after which the data path pays nothing for it.

use std::collections::VecDeque;

use bytes::Bytes;
use slab::Slab;

use super::{MAX_MESSAGE, MAX_PENDING, OperationId, outbox::Outbox};

/// A tagged send. It owns its payload, and is handed back if a lane declines it.
#[derive(Debug)]
pub(super) struct Operation {
    pub(super) id: OperationId,
    pub(super) tag: u64,
    pub(super) payload: Bytes,
}

#[derive(Debug)]
pub(super) enum Declined {
    Full(Operation),
    TooLarge { operation: Operation, limit: usize },
}

/// Operations that wait their turn, bounded in number and in bytes.
#[derive(Default)]
pub(super) struct PendingQueue {
    operations: VecDeque<Operation>,
    bytes: usize,
}

impl PendingQueue {
    /// Room for the largest message behind the one that is being sent.
    const MAX_BYTES: usize = 2 * MAX_MESSAGE;

    pub(super) fn push(&mut self, operation: Operation) -> Result<(), Declined> {
        if self.operations.len() >= MAX_PENDING
            || self.bytes + operation.payload.len() > Self::MAX_BYTES
        {
            return Err(Declined::Full(operation));
        }
        self.bytes += operation.payload.len();
        self.operations.push_back(operation);
        Ok(())
    }

    pub(super) fn front(&self) -> Option<&Operation> {
        self.operations.front()
    }

    pub(super) fn pop(&mut self) -> Option<Operation> {
        self.remove(0)
    }

    fn remove(&mut self, index: usize) -> Option<Operation> {
        self.operations.remove(index).inspect(|operation| self.bytes -= operation.payload.len())
    }
}

#[derive(Clone, Copy)]
struct LaneId(usize);

enum Lane {
    Transport(Outbox),
    /// The proxy that lets a connection take operations before it has a transport.
    WireUp(PendingQueue),
}

pub(super) struct Lanes {
    slab: Slab<Lane>,
    /// Where operations are posted.
    primary: LaneId,
}

impl Lanes {
    pub(super) fn new() -> Self {
        let mut slab = Slab::with_capacity(2);
        let primary = LaneId(slab.insert(Lane::WireUp(PendingQueue::default())));
        Self { slab, primary }
    }

    pub(super) fn post(&mut self, operation: Operation) -> Result<(), Declined> {
        match &mut self.slab[self.primary.0] {
            Lane::Transport(outbox) => outbox.post(operation),
            Lane::WireUp(queue) => queue.push(operation),
        }
    }

    /// Replaces the wire-up proxy with the transport's lane, and replays its operations in order.
    /// Returns those that this transport cannot carry.
    pub(super) fn wire_up(&mut self, outbox: Outbox) -> Vec<Declined> {
        let queued = self.purge();
        let inner = LaneId(self.slab.insert(Lane::Transport(outbox)));
        let proxy = std::mem::replace(&mut self.primary, inner);
        self.slab.remove(proxy.0);
        queued.into_iter().filter_map(|operation| self.post(operation).err()).collect()
    }

    /// The transport's lane, once there is one.
    pub(super) fn outbox(&mut self) -> Option<&mut Outbox> {
        match &mut self.slab[self.primary.0] {
            Lane::Transport(outbox) => Some(outbox),
            Lane::WireUp(_) => None,
        }
    }

    /// How many operations wait, and how often the lane has run out of credit.
    pub(super) fn load(&self) -> (usize, u64) {
        match &self.slab[self.primary.0] {
            Lane::Transport(outbox) => (outbox.queue.operations.len(), outbox.stalls),
            Lane::WireUp(queue) => (queue.operations.len(), 0),
        }
    }

    /// Takes an operation back, unless part of it has gone.
    pub(super) fn withdraw(&mut self, id: OperationId) -> bool {
        let begun = self.outbox().is_some_and(|outbox| outbox.has_begun());
        let queue = self.queue();
        match queue.operations.iter().position(|operation| operation.id == id) {
            Some(0) if begun => false,
            position => position.and_then(|index| queue.remove(index)).is_some(),
        }
    }

    /// Takes every operation back. The lane must send nothing afterwards.
    pub(super) fn purge(&mut self) -> VecDeque<Operation> {
        std::mem::take(self.queue()).operations
    }

    fn queue(&mut self) -> &mut PendingQueue {
        match &mut self.slab[self.primary.0] {
            Lane::Transport(outbox) => &mut outbox.queue,
            Lane::WireUp(queue) => queue,
        }
    }
}
