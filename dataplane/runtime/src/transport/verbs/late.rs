//! An accept on RoCE that first resolves its client's address again.
//!
//! Connecting a queue pair makes the kernel find the peer's Ethernet address, and blocks for a second
//! if the peer's host has gone. A request that has just come has had that done. For one that has
//! waited, rdma_cm does it here without blocking.

use std::{
    net::{Ipv6Addr, SocketAddr},
    time::Duration,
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

pub(super) struct LateAccept {
    pub(super) client: Peer,
    pub(super) reply: Vec<u8>,
    _lookup: CmId,
}

impl LateAccept {
    /// The outcome is an event with the request's token. `None` if the accept can go ahead now.
    pub(super) fn begin(
        channel: &EventChannel,
        (request, scope): (&CmId, u32),
        waited: Duration,
        client: &Peer,
        reply: &[u8],
    ) -> Option<Self> {
        let (own, peer) = request.local_address().zip(request.peer_address())?;
        // Only on RoCE is a GID the port's IP address.
        let gid = Ipv6Addr::from(request.path_ends().destination_gid);
        if waited < RESOLVE_AGAIN_AFTER || gid.to_canonical() != peer.ip() {
            return None;
        }
        let (source, peer) = (scoped(SocketAddr::new(own.ip(), 0), scope), scoped(peer, scope));
        let lookup = CmId::new(channel, request.token()).ok()?;
        lookup.resolve_address(Some(source), peer, LOOKUP_TIMEOUT).ok()?;
        Some(Self { client: client.clone(), reply: reply.to_vec(), _lookup: lookup })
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
