//! An accept that has yet to be sent. It waits for the pacer, and on RoCE it may first resolve its
//! client's address again.
//!
//! Connecting a queue pair makes the kernel find the peer's Ethernet address, and blocks for a second
//! if the peer's host has gone. A request that has just come has had that done. For one that has
//! waited, rdma_cm does it here without blocking.

use std::{
    net::{Ipv6Addr, SocketAddr},
    time::{Duration, Instant},
};

use weft_protocol::handshake::Reply;
use weft_rdma::cm::{CmId, EventChannel, Peer};

use super::link::scoped;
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

enum Lookup {
    NotBegun,
    UnderWay { _id: CmId },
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
    pub(super) fn resolve_if_old(&mut self, channel: &EventChannel, request: &CmId, scope: u32) {
        if matches!(self.lookup, Lookup::NotBegun) && self.arrived.elapsed() >= RESOLVE_AGAIN_AFTER
        {
            let begun = resolve(channel, request, scope);
            self.lookup = begun.map_or(Lookup::Done, |_id| Lookup::UnderWay { _id });
        }
    }

    pub(super) fn note_resolved(&mut self) {
        self.lookup = Lookup::Done;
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

fn resolve(channel: &EventChannel, request: &CmId, scope: u32) -> Option<CmId> {
    let (own, peer) = request.local_address().zip(request.peer_address())?;
    // Only on RoCE is a GID the port's IP address.
    if Ipv6Addr::from(request.path_ends().destination_gid).to_canonical() != peer.ip() {
        return None;
    }
    let (source, peer) = (scoped(SocketAddr::new(own.ip(), 0), scope), scoped(peer, scope));
    let lookup = CmId::new(channel, request.token()).ok()?;
    lookup.resolve_address(Some(source), peer, LOOKUP_TIMEOUT).ok()?;
    Some(lookup)
}
