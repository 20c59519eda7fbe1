//! Which peer has which address. A peer whose link is down no longer says so, and is found here.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use ipnet::IpNet;
use parking_lot::Mutex;
use weft::messaging::{Event, PeerStatus};
use weft_proto::v1::NetworkFacts;

use super::run::Peer;
use crate::features::messaging::Messaging;

/// Eight rails and a management address, on 14,000 peers.
///
/// Limit (Tests of a path): Remembered addresses of peers.
/// Past it: A failure at another address is tested without asking the peer.
const MAX_ADDRESSES: usize = 1 << 17;
const MAX_OF_ONE_PEER: usize = 32;

/// Cheap to clone.
#[derive(Clone, Default)]
pub(super) struct Directory(Arc<Mutex<BTreeMap<IpAddr, Arc<str>>>>);

impl Directory {
    /// Notes the addresses of each peer that is met.
    pub(super) async fn follow(self, messaging: Messaging) {
        let follow = messaging.run(async move |messenger| {
            let mut events = messenger.events();
            // The stored peers, of which some may have been met already.
            messenger.peers("", usize::MAX).iter().for_each(|peer| self.add_peer(peer));
            while let Some(event) = events.next().await {
                if let Ok(Event::Peer { name, .. }) = event {
                    messenger.peer(&name).iter().for_each(|peer| self.add_peer(peer));
                }
            }
            Ok(())
        });
        // It ends only with the worker.
        let _ = follow.await;
    }

    fn add_peer(&self, peer: &PeerStatus) {
        let rails = peer.session.iter().flat_map(|session| &session.addresses).copied();
        self.add(&peer.name, rails.chain([peer.address.ip()]));
    }

    pub(super) fn add_facts(&self, name: &Arc<str>, facts: &NetworkFacts) {
        let is_rail = |name: &String| facts.ports.iter().any(|port| port.interfaces.contains(name));
        let rails = facts.interfaces.iter().filter(|it| it.probed || is_rail(&it.name));
        let addresses = rails.flat_map(|it| &it.addresses).filter_map(|it| it.parse().ok());
        self.add(name, addresses.map(|network: IpNet| network.addr()));
    }

    fn add(&self, name: &Arc<str>, addresses: impl Iterator<Item = IpAddr>) {
        let mut names = self.0.lock();
        for address in addresses {
            if names.len() < MAX_ADDRESSES || names.contains_key(&address) {
                names.insert(address, name.clone());
            }
        }
    }

    pub(super) fn name_at(&self, ip: IpAddr) -> Option<Arc<str>> {
        self.0.lock().get(&ip).cloned()
    }

    pub(super) fn addresses_of(&self, name: &str) -> Vec<IpAddr> {
        let all = self.0.lock();
        all.iter().filter(|it| **it.1 == *name).map(|it| *it.0).take(MAX_OF_ONE_PEER).collect()
    }

    /// The peer that has an IP address or a GID.
    pub(super) async fn find(&self, messaging: &Messaging, ip: IpAddr) -> Option<Peer> {
        let name = self.name_at(ip)?;
        let peer = messaging.call(move |messenger| messenger.peer(&name)).await.ok()??;
        Some(Peer { name: Some(peer.name), address: peer.address })
    }

    /// The peer whose messaging is at an address. Several daemons can share a host.
    pub(super) async fn at(&self, messaging: &Messaging, address: SocketAddr) -> Option<Arc<str>> {
        self.find(messaging, address.ip())
            .await
            .filter(|it| it.address.port() == address.port())?
            .name
    }
}

/// Of a rail's address as text: a UDP address, or a GID and a queue pair.
pub(super) fn ip_of(address: &str) -> Option<IpAddr> {
    let first = address.split(' ').next()?;
    let ip = first.parse().or_else(|_| first.parse().map(|it: SocketAddr| it.ip()));
    ip.ok().map(|ip: IpAddr| ip.to_canonical())
}
