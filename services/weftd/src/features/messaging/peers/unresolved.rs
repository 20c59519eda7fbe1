//! Declared peers that the messenger does not have yet. Hosts are looked up one after another, so
//! a call for such a peer looks its host up at once, and does not wait for its turn.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;
use weft_base::error::Result;

use super::{PeerSpec, reconcile};
use crate::features::messaging::Messaging;

/// Unresolved peers by name. Only jobs on the worker change this, so it agrees with the messenger.
pub(crate) type Unresolved = Arc<Mutex<HashMap<String, PeerSpec>>>;

impl Messaging {
    /// Call this before using a peer by name. Fails if the peer is declared but unusable.
    pub(crate) async fn look_up_declared(&self, name: &str) -> Result<()> {
        let Some(peer) = self.unresolved.lock().get(name).cloned() else { return Ok(()) };
        // A learned peer with this name may be another node, so resolve the declared address.
        let address = peer.address.resolve("peer").await?;
        let unresolved = self.unresolved.clone();
        let add = self.call(move |messenger| {
            let mut peers = unresolved.lock();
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
