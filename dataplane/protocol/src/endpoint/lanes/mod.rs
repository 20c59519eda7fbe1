//! Routes a connection's operations through its proxies to its transport's lanes.
//!
//! Lanes live in a slab and point at each other by id. Removing a proxy rewrites those ids, so it
//! costs the data path nothing afterwards. Exactly one pointer to each lane owns it.

mod proxy;
#[cfg(test)]
mod tests;

use slab::Slab;

use self::proxy::UserProxy;
pub use self::proxy::{Proxy, ProxyId, Verdict};
use super::{
    MAX_MESSAGE, Operation, OperationId, Output, TransferError, effects::Effects,
    operation::Posted, queue::PendingQueue,
};

/// The most proxies that a connection's user may put on it.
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
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct LaneId(usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Pointer {
    lane: LaneId,
    /// Whether closing this pointer's holder closes the lane. A lane that is not owned is borrowed.
    owns: bool,
}

enum Lane {
    Transport(LaneKind),
    Proxy { role: Role, inner: Option<Pointer> },
}

impl Lane {
    /// A proxy's pointer to its inner lane. `None` for a transport's lane.
    fn inner_mut(&mut self) -> Option<&mut Option<Pointer>> {
        match self {
            Self::Proxy { inner, .. } => Some(inner),
            Self::Transport(_) => None,
        }
    }
}

enum Role {
    /// Queues every operation until the connection has a transport.
    WireUp(PendingQueue),
    User(ProxyId),
}

/// An operation that has reached a transport's lane.
pub(super) struct Routed {
    pub(super) lane: LaneKind,
    pub(super) posted: Posted,
}

/// Where an operation ends up after the proxies.
pub(super) enum Route<'a> {
    Transport(LaneKind),
    /// In a wire-up proxy's queue.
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
    slab: Slab<Lane>,
    /// The outermost lane of each [`LaneKind`]. All are `None` once the lanes are closed.
    heads: [Option<Pointer>; LaneKind::ALL.len()],
    /// The wire-up proxy of each [`LaneKind`], until they are replaced.
    wire_up: Option<[LaneId; LaneKind::ALL.len()]>,
    /// The user's proxies, innermost first.
    proxies: Vec<UserProxy>,
    last_proxy: u64,
}

impl Lanes {
    pub(super) fn new() -> Self {
        let mut slab = Slab::with_capacity(2 * LaneKind::ALL.len());
        let wire_up = LaneKind::ALL.map(|_| {
            let role = Role::WireUp(PendingQueue::default());
            LaneId(slab.insert(Lane::Proxy { role, inner: None }))
        });
        let heads = wire_up.map(|lane| Some(Pointer { lane, owns: true }));
        Self { slab, heads, wire_up: Some(wire_up), proxies: Vec::new(), last_proxy: 0 }
    }

    /// Passes an operation through the proxies. It is taken by reference, because moving it is
    /// slow.
    #[inline]
    pub(super) fn route(&mut self, posted: &mut Posted) -> Route<'_> {
        self.forward(self.heads[LaneKind::of(&posted.operation) as usize], posted)
    }

    /// Tells the proxies that forwarded an operation how it ended.
    pub(super) fn complete(&mut self, id: OperationId, result: &Result<Output, TransferError>) {
        self.proxies.iter_mut().for_each(|proxy| proxy.complete(id, result));
    }

    /// Replaces the wire-up proxies with the transport's lanes, and returns their queued operations
    /// in order. Without a memory lane, memory operations go to the message lane.
    pub(super) fn wire_up(&mut self, has_memory_lane: bool, effects: &mut Effects) -> Vec<Routed> {
        let Some(proxies) = self.wire_up.take() else { return Vec::new() };
        let messages = self.insert(Lane::Transport(LaneKind::Messages));
        let memory = match has_memory_lane {
            true => self.insert(Lane::Transport(LaneKind::Memory)),
            false => Pointer { owns: false, ..messages },
        };
        let mut held = Vec::new();
        for (proxy, inner) in proxies.into_iter().zip([messages, memory]) {
            if let Some(pointer) = self.slab[proxy.0].inner_mut() {
                *pointer = Some(inner);
            }
            if let Some(Role::WireUp(queue)) = self.replace(proxy) {
                held.extend(queue.into_operations().map(|posted| (inner, posted)));
            }
        }
        held.sort_unstable_by_key(|(_, posted)| posted.id);
        let mut routed = Vec::new();
        for (inner, mut posted) in held {
            match self.forward(Some(inner), &mut posted) {
                Route::Transport(lane) => routed.push(Routed { lane, posted }),
                route => route.end(posted, effects),
            }
        }
        routed
    }

    /// Puts a proxy in front of every lane. Returns `None` if there are already [`MAX_PROXIES`].
    pub(super) fn add_proxy(&mut self, proxy: Box<dyn Proxy>) -> Option<ProxyId> {
        if self.proxies.len() >= MAX_PROXIES {
            return None;
        }
        self.last_proxy += 1;
        let id = ProxyId(self.last_proxy);
        self.proxies.push(UserProxy::new(id, proxy));
        let mut unwrapped: Vec<_> = self.heads.iter().flatten().map(|head| head.lane).collect();
        unwrapped.dedup();
        for lane in unwrapped {
            let owns = self.heads.contains(&Some(Pointer { lane, owns: true }));
            let inner = Some(Pointer { lane, owns });
            let outer = self.insert(Lane::Proxy { role: Role::User(id), inner }).lane;
            let heads = self.heads.iter_mut().flatten().filter(|head| head.lane == lane);
            for (index, head) in heads.enumerate() {
                *head = Pointer { lane: outer, owns: index == 0 };
            }
        }
        Some(id)
    }

    /// Removes a proxy from any position. The operations that it has forwarded continue.
    pub(super) fn remove_proxy(&mut self, id: ProxyId) -> bool {
        let is_it =
            |lane: &Lane| matches!(lane, Lane::Proxy { role: Role::User(user), .. } if *user == id);
        let places: Vec<_> =
            self.slab.iter().filter(|(_, lane)| is_it(lane)).map(|(key, _)| LaneId(key)).collect();
        for place in places {
            self.replace(place);
        }
        self.proxies.extract_if(.., |proxy| proxy.id == id).count() > 0
    }

    /// The queues of the wire-up proxies, while there are any.
    pub(super) fn held(&self) -> impl Iterator<Item = &PendingQueue> {
        self.wire_up.iter().flatten().filter_map(|proxy| match self.slab.get(proxy.0)? {
            Lane::Proxy { role: Role::WireUp(queue), .. } => Some(queue),
            _ => None,
        })
    }

    /// Removes an operation from a wire-up proxy's queue.
    pub(super) fn withdraw(&mut self, id: OperationId) -> Option<Posted> {
        self.wire_up?.into_iter().find_map(|proxy| match self.slab.get_mut(proxy.0)? {
            Lane::Proxy { role: Role::WireUp(queue), .. } => queue.remove(id),
            _ => None,
        })
    }

    /// Closes each lane once, through its owner, and adds what the proxies held to `held`. Returns
    /// the transport's lanes, for the caller to close.
    pub(super) fn close(&mut self, held: &mut Vec<Posted>) -> Vec<LaneKind> {
        let mut transports = Vec::new();
        self.wire_up = None;
        for mut next in std::mem::take(&mut self.heads) {
            while let Some(pointer) = next.take().filter(|pointer| pointer.owns) {
                match self.slab.remove(pointer.lane.0) {
                    Lane::Transport(lane) => transports.push(lane),
                    Lane::Proxy { role, inner } => {
                        next = inner;
                        if let Role::WireUp(queue) = role {
                            held.extend(queue.into_operations());
                        }
                    }
                }
            }
        }
        transports
    }

    #[inline]
    fn forward(&mut self, mut next: Option<Pointer>, posted: &mut Posted) -> Route<'_> {
        while let Some(pointer) = next
            && let Lane::Proxy { role: Role::User(id), inner } = self.slab[pointer.lane.0]
        {
            let proxy = self.proxies.iter_mut().find(|proxy| proxy.id == id);
            if let Some(result) = proxy.and_then(|proxy| proxy.post(posted)) {
                return Route::Finished(result.into());
            }
            next = inner;
        }
        match next.map(|pointer| &mut self.slab[pointer.lane.0]) {
            Some(Lane::Transport(lane)) => Route::Transport(*lane),
            Some(Lane::Proxy { role: Role::WireUp(queue), .. }) => Route::Held(queue),
            _ => Route::Finished(Err(TransferError::Cancelled).into()),
        }
    }

    fn insert(&mut self, lane: Lane) -> Pointer {
        Pointer { lane: LaneId(self.slab.insert(lane)), owns: true }
    }

    /// Removes a proxy, and redirects every pointer to it to its inner lane.
    fn replace(&mut self, proxy: LaneId) -> Option<Role> {
        let inner = self.slab[proxy.0].inner_mut()?.take()?;
        let in_proxies = self.slab.iter_mut().filter_map(|(_, lane)| lane.inner_mut()?.as_mut());
        for pointer in self.heads.iter_mut().flatten().chain(in_proxies) {
            if pointer.lane == proxy {
                *pointer = Pointer { lane: inner.lane, owns: pointer.owns && inner.owns };
            }
        }
        match self.slab.remove(proxy.0) {
            Lane::Proxy { role, .. } => Some(role),
            Lane::Transport(_) => None,
        }
    }
}
