//! Routes a connection's operations through its proxies to its transport's lanes.
//!
//! There is one lane for messages and one for remote memory. A proxy stands in front of a lane, and
//! can forward, change or answer each operation. Until the connection is established, a wire-up
//! proxy queues them.

mod proxy;
#[cfg(test)]
mod tests;

use std::mem;

use self::proxy::UserProxy;
pub use self::proxy::{Proxy, ProxyId, Verdict};
use super::{
    MAX_MESSAGE, Operation, OperationId, Output, TransferError, effects::Effects,
    operation::Posted, queue::PendingQueue,
};

/// Limit (Transfers): Proxies that a user may add to a connection.
/// Past it: Adding another fails.
pub const MAX_PROXIES: usize = 16;

/// Which of the transport's lanes an operation belongs on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum LaneKind {
    Messages,
    Memory,
}

impl LaneKind {
    pub(super) const ALL: [Self; 2] = [Self::Messages, Self::Memory];

    fn of(operation: &Operation) -> Self {
        use Operation::*;
        match operation {
            Send { .. } | SendActive { .. } | Flush | Check => Self::Messages,
            Put { .. } | Get { .. } | Atomic { .. } | Describe { .. } | Fence => Self::Memory,
        }
    }

    fn on(self, has_memory_lane: bool) -> Self {
        if has_memory_lane { self } else { Self::Messages }
    }
}

/// What is behind the user's proxies.
enum Inner {
    /// The wire-up proxy, which queues each lane's operations until the connection has a transport.
    WireUp(Box<[PendingQueue; LaneKind::ALL.len()]>),
    /// Without a memory lane, memory operations go to the message lane.
    Transport {
        has_memory_lane: bool,
    },
    Closed,
}

/// An operation that has reached a transport's lane.
pub(super) struct Routed {
    pub(super) lane: LaneKind,
    pub(super) posted: Posted,
}

/// Where an operation ends up after the proxies.
pub(super) enum Route<'a> {
    Transport(LaneKind),
    /// In the wire-up proxy's queue.
    Held(&'a mut PendingQueue),
    Finished(Box<Result<Output, TransferError>>),
}

impl Route<'_> {
    /// Queues or finishes an operation that did not reach a transport's lane.
    pub(super) fn end(self, posted: Posted, effects: &mut Effects) {
        match self {
            Self::Transport(_) => effects.finish(posted, Err(TransferError::Cancelled)),
            Self::Held(queue) => {
                queue.push(posted, MAX_MESSAGE).unwrap_or_else(|declined| effects.decline(declined))
            }
            Self::Finished(result) => effects.finish(posted, *result),
        }
    }
}

pub(super) struct Lanes {
    inner: Inner,
    /// The user's proxies, innermost first. Each is in front of every lane.
    proxies: Vec<UserProxy>,
    last_proxy: u64,
}

impl Lanes {
    pub(super) fn new() -> Self {
        Self { inner: Inner::WireUp(Box::default()), proxies: Vec::new(), last_proxy: 0 }
    }

    /// Passes an operation through the proxies. It is taken by reference, because moving it is
    /// slow.
    #[inline]
    pub(super) fn route(&mut self, posted: &mut Posted) -> Route<'_> {
        let lane = LaneKind::of(&posted.operation);
        if !matches!(self.inner, Inner::Closed)
            && let Some(result) = self.proxies.iter_mut().rev().find_map(|proxy| proxy.post(posted))
        {
            return Route::Finished(result.into());
        }
        match &mut self.inner {
            Inner::WireUp(queues) => Route::Held(&mut queues[lane as usize]),
            Inner::Transport { has_memory_lane } => Route::Transport(lane.on(*has_memory_lane)),
            Inner::Closed => Route::Finished(Err(TransferError::Cancelled).into()),
        }
    }

    /// Tells the proxies that forwarded an operation how it ended.
    pub(super) fn complete(&mut self, id: OperationId, result: &Result<Output, TransferError>) {
        self.proxies.iter_mut().for_each(|proxy| proxy.complete(id, result));
    }

    /// Replaces the wire-up proxy with the transport's lanes, and returns its operations in order.
    pub(super) fn wire_up(&mut self, has_memory_lane: bool) -> Vec<Routed> {
        let Inner::WireUp(queues) = &mut self.inner else { return Vec::new() };
        let mut routed = Vec::new();
        for (lane, queue) in LaneKind::ALL.into_iter().zip(mem::take(&mut **queues)) {
            let lane = lane.on(has_memory_lane);
            routed.extend(queue.into_operations().map(|posted| Routed { lane, posted }));
        }
        routed.sort_unstable_by_key(|routed| routed.posted.id);
        self.inner = Inner::Transport { has_memory_lane };
        routed
    }

    /// Puts a proxy in front of the others. Returns `None` if there are already [`MAX_PROXIES`].
    pub(super) fn add_proxy(&mut self, proxy: Box<dyn Proxy>) -> Option<ProxyId> {
        if self.proxies.len() >= MAX_PROXIES {
            return None;
        }
        self.last_proxy += 1;
        let id = ProxyId(self.last_proxy);
        self.proxies.push(UserProxy::new(id, proxy));
        Some(id)
    }

    /// Removes a proxy from any position. The operations that it has forwarded continue.
    pub(super) fn remove_proxy(&mut self, id: ProxyId) -> bool {
        self.proxies.extract_if(.., |proxy| proxy.id == id).count() > 0
    }

    /// The queues of the wire-up proxy, while there is one.
    pub(super) fn held(&self) -> impl Iterator<Item = &PendingQueue> {
        if let Inner::WireUp(queues) = &self.inner { queues.iter() } else { [].iter() }
    }

    /// Removes an operation from the wire-up proxy.
    pub(super) fn withdraw(&mut self, id: OperationId) -> Option<Posted> {
        let Inner::WireUp(queues) = &mut self.inner else { return None };
        queues.iter_mut().find_map(|queue| queue.remove(id))
    }

    /// Adds what the wire-up proxy held to `held`. Returns the transport's lanes, for the caller to close.
    pub(super) fn close(&mut self, held: &mut Vec<Posted>) -> Vec<LaneKind> {
        match mem::replace(&mut self.inner, Inner::Closed) {
            Inner::WireUp(queues) => {
                held.extend((*queues).into_iter().flat_map(PendingQueue::into_operations))
            }
            Inner::Transport { has_memory_lane: true } => return LaneKind::ALL.into(),
            Inner::Transport { has_memory_lane: false } => return vec![LaneKind::Messages],
            Inner::Closed => {}
        }
        Vec::new()
    }
}
