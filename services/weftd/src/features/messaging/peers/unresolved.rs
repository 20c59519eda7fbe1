//! Declared peers that the messenger does not have yet. Hosts are looked up one after another, so
//! a call for such a peer looks its host up at once, and does not wait for its turn.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;
use weft_base::error::ApiError;

use super::{PeerSpec, reconcile};
use crate::features::messaging::Messaging;

/// Unresolved peers by name. Only jobs on the worker change this, so it agrees with the messenger.
#[derive(Clone, Default)]
pub(crate) struct Unresolved(Arc<Mutex<HashMap<String, PeerSpec>>>);

impl Unresolved {
    pub(super) fn replace(&self, peers: impl IntoIterator<Item = PeerSpec>) {
        let peers = peers.into_iter().map(|peer| (peer.name.clone(), peer)).collect();
        *self.0.lock() = peers;
    }
}

impl Messaging {
    /// Call this before using a peer by name. Fails if the peer is declared but unusable.
    pub(crate) async fn look_up_declared(&self, name: &str) -> Result<(), ApiError> {
        let Some(peer) = self.unresolved.0.lock().get(name).cloned() else { return Ok(()) };
        // A learned peer with this name may be another node, so resolve the declared address.
        let address = peer.address.resolve("peer").await?;
        let unresolved = self.unresolved.clone();
        let add = self.call(move |messenger| {
            let mut peers = unresolved.0.lock();
            // A reload may have changed or removed the peer.
            if peers.get(&peer.name) == Some(&peer) {
                reconcile::add(messenger, &peer, address)?;
                peers.remove(&peer.name);
            }
            Ok(())
        });
        add.await?
    }
}
