//! An accept that has yet to be sent. It waits for the pacer, and on RoCE it may first resolve its
//! client's address again.
//!
//! Connecting a queue pair makes the kernel find the peer's Ethernet address, and blocks for a second
//! if the peer's host has gone. A request that has just come has had that done. For one that has
//! waited, rdma_cm does it here without blocking.

use std::{
    cell::Cell,
    mem,
    net::{Ipv6Addr, SocketAddr},
    time::{Duration, Instant},
};

use weft_protocol::handshake::Reply;
use weft_rdma::cm::{CmId, EventChannel, Peer};

use super::{link::scoped, reactor::Reactor};
use crate::{End, EndCause, RejectCause, Rejection};

/// A request younger than this is accepted at once. It is no longer than one blocked lookup, so a
/// second cannot follow the first.
const RESOLVE_AGAIN_AFTER: Duration = Duration::from_secs(1);
/// Time for the kernel's three tries.
///
/// Limit (Listeners and connections): Time to resolve a RoCE client's address again, when its
/// request has waited 1 s or more.
/// Past it: The connection fails as unreachable.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(3);

/// The two ends of the last lookup that succeeded, and its time. In a flood from one host, it serves
/// all the requests of the next second.
pub(super) type LastLookup = Cell<Option<(Ends, Instant)>>;
type Ends = (SocketAddr, SocketAddr);

enum Lookup {
    NotBegun,
    UnderWay { _id: CmId, ends: Ends },
    Done,
}

pub(super) struct PendingAccept {
    pub(super) client: Peer,
    pub(super) reply: Vec<u8>,
    arrived: Instant,
    lookup: Lookup,
}

impl PendingAccept {
    pub(super) fn new(client: &Peer, arrived: Instant, reply: &[u8]) -> Self {
        Self { client: client.clone(), reply: reply.to_vec(), arrived, lookup: Lookup::NotBegun }
    }

    pub(super) fn is_resolving(&self) -> bool {
        matches!(self.lookup, Lookup::UnderWay { .. })
    }

    /// Begins the lookup if one is needed. Its outcome is an event with the request's token.
    pub(super) fn resolve_if_old(&mut self, reactor: &Reactor, request: &CmId, scope: u32) {
        let is_old = |time: Instant| time.elapsed() >= RESOLVE_AGAIN_AFTER;
        if matches!(self.lookup, Lookup::NotBegun) && is_old(self.arrived) {
            let last = reactor.last_lookup.get().filter(|(_, time)| !is_old(*time));
            let ends = ends(request, scope).filter(|ends| last.is_none_or(|last| last.0 != *ends));
            let begun = ends.and_then(|ends| resolve(&reactor.channel, request, ends));
            self.lookup = begun.unwrap_or(Lookup::Done);
        }
    }

    pub(super) fn note_resolved(&mut self, reactor: &Reactor) {
        if let Lookup::UnderWay { ends, .. } = mem::replace(&mut self.lookup, Lookup::Done) {
            reactor.last_lookup.set(Some((ends, Instant::now())));
        }
    }

    /// After the accept has failed with `end`: rejects a client that still waits, and returns the
    /// cause.
    pub(super) fn give_up(&self, request: &CmId, end: End) -> End {
        if !request.is_answerable() {
            return EndCause::PeerLost.into();
        }
        if let Ok(accept) = Reply::decode(&self.reply) {
            let rejection = Rejection::new(RejectCause::NoResources, end.to_string());
            let _ = request.reject(&Reply::rejecting(accept.id, rejection).encode());
        }
        end
    }
}

/// The addresses to resolve, if the request needs that.
fn ends(request: &CmId, scope: u32) -> Option<Ends> {
    let (own, peer) = request.local_address().zip(request.peer_address())?;
    let host = |address: SocketAddr| scoped(SocketAddr::new(address.ip(), 0), scope);
    // Only on RoCE is a GID the port's IP address.
    let is_roce = Ipv6Addr::from(request.path_ends().destination_gid).to_canonical() == peer.ip();
    is_roce.then(|| (host(own), host(peer)))
}

fn resolve(channel: &EventChannel, request: &CmId, ends: Ends) -> Option<Lookup> {
    let id = CmId::new(channel, request.token()).ok()?;
    id.resolve_address(Some(ends.0), ends.1, LOOKUP_TIMEOUT).ok()?;
    Some(Lookup::UnderWay { _id: id, ends })
}
