//! Status queries about the engine and its peers.

use std::ops::Bound;

use super::Engine;
use crate::ud::{Counters, Keyring, PeerState, PeerStatus, RailId, Status};

impl Engine {
    pub fn peer(&self, name: &str) -> Option<PeerStatus> {
        self.names.get(name).map(|id| self.peers[id.slot as usize].status(&self.shared))
    }

    /// Lists the peers whose names come after `after`, in order.
    pub fn peers(&self, after: &str) -> impl Iterator<Item = PeerStatus> {
        let names = self.names.range::<str, _>((Bound::Excluded(after), Bound::Unbounded));
        names.map(|(_, id)| self.peers[id.slot as usize].status(&self.shared))
    }

    pub fn epoch(&self) -> u64 {
        self.shared.config.epoch
    }

    pub fn keys(&self) -> &Keyring {
        &self.shared.keys
    }

    pub fn unsent_messages(&self) -> usize {
        self.shared.unsent_messages
    }

    pub fn status(&self) -> Status {
        let states =
            [PeerState::Idle, PeerState::Connecting, PeerState::Connected, PeerState::Lost];
        let (mut peers, mut peers_on_fallback) = (states.map(|state| (state, 0)).to_vec(), 0);
        for (_, peer) in &self.peers {
            peers[peer.state(&self.shared) as usize].1 += 1;
            peers_on_fallback +=
                usize::from(peer.session.as_ref().is_some_and(|s| s.routes.is_fallback()));
        }
        let (shared, (temporary_streams, persistent_streams)) =
            (&self.shared, self.streams.counts());
        let rails = shared.rails.iter().filter(|rail| !rail.is_for_probes());
        let rails = rails.map(|rail| rail.id).chain([RailId::STREAM]);
        let [bootstrap_pool, direct_pool] = self.streams.pools();
        Status {
            counters: Counters {
                messages_discarded: shared.inbox.discarded.messages as u64,
                bytes_discarded: shared.inbox.discarded.bytes,
                ..shared.counters
            },
            traffic: rails
                .map(|rail| (shared.route(rail), self.traffic[usize::from(rail.0)]))
                .collect(),
            peers,
            peers_on_fallback,
            inbox_messages: shared.inbox.len(),
            inbox_bytes: shared.inbox.room.used(),
            peers_awaiting_room: shared.inbox.room.waiting_senders(),
            unsent_messages: shared.unsent_messages,
            unsent_bytes: shared.unsent_bytes,
            bootstrap_pool,
            direct_pool,
            temporary_streams,
            persistent_streams,
        }
    }
}
