//! Keeps the messenger's peers in step with the stored ones.
//!
//! The store has the peers that were created, and the messenger has those and the learned ones. A
//! create takes the peer's place, commits, and only then dials. One over a learned peer, which has
//! its place already, commits first, and so does a delete.

use std::{collections::BTreeMap, time::SystemTime};

use prost::Message;
use tonic::Status;
use weft::{
    Address, PortName,
    messaging::{CallError, Messenger, PeerStatus},
};
use weft_proto::v1;

use super::{Messaging, convert, status};
use crate::{
    dataplane::status::reused_request_id,
    declared,
    events::{Event, Events, Severity},
    grpc::{error::invalid, time::timestamp},
    store::{Change, StoreError, peers::StoredPeer},
};

impl Messaging {
    /// `address` is that of `requested`, looked up.
    pub(crate) async fn create_peer(
        &self,
        requested: v1::Peer,
        address: Address,
        request_id: String,
    ) -> Result<v1::Peer, Status> {
        let record = v1::Peer {
            name: requested.name.clone(),
            address: address.to_string(),
            port: port(&requested)?.map(|port| port.to_string()).unwrap_or_default(),
            create_time: Some(timestamp(SystemTime::now())),
            ..Default::default()
        };
        let requested = if request_id.is_empty() { Vec::new() } else { requested.encode_to_vec() };
        let (this, stored) = (self.clone(), StoredPeer { request_id, requested, record });
        self.daemon
            .store
            .change(async move |change| this.create(&change, stored, address).await)
            .await
    }

    async fn create(
        &self,
        change: &Change,
        stored: StoredPeer,
        address: Address,
    ) -> Result<v1::Peer, Status> {
        let (store, name) = (&self.daemon.store, stored.record.name.clone());
        if let Some(earlier) = store.peer_created_by(&stored.request_id).await? {
            if earlier.requested != stored.requested {
                return Err(reused_request_id(format_args!("the peer {:?}", earlier.record.name)));
            }
            return self.peer(name).await;
        }
        if store.peer(&name).await?.is_some() {
            return Err(status::name_taken(&name));
        }
        let record = stored.record.clone();
        let reserve = self.call(move |messenger| match messenger.peer(&record.name) {
            Some(_) => match messenger.check_peer_address(&address) {
                Ok(_) => Ok(true),
                Err(error) => Err(status::of_call(&record.name, error)),
            },
            None => add(messenger, &record).map(|()| false),
        });
        let was_learned = reserve.await??;
        if let Err(error) = commit(change, &stored).await {
            if !was_learned {
                let _ = self.call(move |messenger| messenger.remove_peer(&name)).await;
            }
            return Err(error.into());
        }
        let (record, events) = (stored.record.clone(), self.daemon.events.clone());
        let live = self.call(move |messenger| {
            if was_learned {
                restore(messenger, vec![record], &events);
            }
            // It fails only if the daemon is stopping, and the peer has been created all the same.
            let _ = messenger.contact(&name);
            messenger.peer(&name)
        });
        Ok(merge(stored.record, live.await?))
    }

    pub(crate) async fn delete_peer(&self, name: String) -> Result<v1::PeerCounters, Status> {
        let this = self.clone();
        let work = async move |change: Change| {
            let peer = this.peer(name.clone()).await?;
            if peer.source() == v1::ResourceSource::File {
                let settings = this.daemon.settings.borrow();
                return Err(declared::refusal("peer", &name, settings.declared.peers.get(&name)));
            }
            let message = if peer.learned { "forgot the learned peer" } else { "deleted" };
            let mut transaction = change.begin().await?;
            transaction.delete_peer(&name).await?;
            transaction.commit(Event::new(Severity::Info, "peer.deleted", &name, message)).await?;
            this.dataplane.declared_due.notify_one();
            this.call(move |messenger| {
                let last = messenger.peer(&name).filter(|_| messenger.remove_peer(&name).is_ok());
                last.as_ref().map(convert::counters).unwrap_or_default()
            })
            .await
        };
        self.daemon.store.change(work).await
    }

    pub(crate) async fn peer(&self, name: String) -> Result<v1::Peer, Status> {
        let (stored, asked) = (self.daemon.store.peer(&name).await?, name.clone());
        match (stored, self.call(move |messenger| messenger.peer(&asked)).await?) {
            (Some(stored), live) => Ok(merge(stored.record, live)),
            (None, Some(live)) => Ok(convert::peer(live)),
            (None, None) => Err(status::of_call(&name, CallError::UnknownPeer)),
        }
    }

    /// The first `limit` peers whose names come after `after`.
    pub(crate) async fn peers(&self, after: String, limit: usize) -> Result<Vec<v1::Peer>, Status> {
        let stored = self.daemon.store.peers(&after, limit as u32).await?;
        let live = self.call(move |messenger| messenger.peers(&after, limit)).await?;
        let mut live: BTreeMap<_, _> = live.into_iter().map(|it| (it.name.clone(), it)).collect();
        let with_live = |record: v1::Peer| {
            let status = live.remove(record.name.as_str());
            merge(record, status)
        };
        let mut peers: Vec<_> = stored.into_iter().map(with_live).collect();
        peers.extend(live.into_values().map(convert::peer));
        peers.sort_by(|a, b| a.name.cmp(&b.name));
        peers.truncate(limit);
        Ok(peers)
    }
}

/// A peer that cannot be brought back does not keep the daemon from starting. None is dialled, or
/// restarting a cluster would make a session for every pair of nodes.
pub(super) fn restore(messenger: &Messenger, stored: Vec<v1::Peer>, events: &Events) {
    for record in stored.into_iter().filter(|it| it.source() != v1::ResourceSource::File) {
        if let Err(error) = add(messenger, &record) {
            let message = format!("the stored peer cannot be used: {}", error.message());
            events.record(Severity::Error, "peer.unusable", record.name, message);
        }
    }
}

fn add(messenger: &Messenger, record: &v1::Peer) -> Result<(), Status> {
    let address = record.address.parse().map_err(|error| invalid("peer.address", error))?;
    add_at(messenger, record, address)
}

pub(crate) fn add_at(
    messenger: &Messenger,
    record: &v1::Peer,
    address: Address,
) -> Result<(), Status> {
    let added = messenger.add_peer(&record.name, address, port(record)?);
    added.map_err(|error| status::of_call(&record.name, error))
}

fn port(peer: &v1::Peer) -> Result<Option<PortName>, Status> {
    let port = Some(peer.port.trim()).filter(|port| !port.is_empty());
    port.map(str::parse).transpose().map_err(|error| invalid("peer.port", error))
}

async fn commit(change: &Change, peer: &StoredPeer) -> Result<(), StoreError> {
    let mut transaction = change.begin().await?;
    transaction.insert_peer(peer).await?;
    let message = format!("created, at {}", peer.record.address);
    transaction.commit(Event::new(Severity::Info, "peer.created", &peer.record.name, message)).await
}

/// The messenger lacks a stored peer that could not be restored, or whose host has not been found.
fn merge(mut record: v1::Peer, live: Option<PeerStatus>) -> v1::Peer {
    if record.source() != v1::ResourceSource::File {
        record.set_source(v1::ResourceSource::Api);
    }
    match live {
        Some(live) => v1::Peer {
            learned: false,
            create_time: record.create_time,
            source: record.source,
            ..convert::peer(live)
        },
        None => {
            let last_error = Some(v1::PeerError {
                reason: "PEER_UNUSABLE".into(),
                message:
                    "it is being looked up, or its `peer.unusable` event says why it cannot be used"
                        .into(),
                time: None,
            });
            v1::Peer { state: v1::PeerState::Lost.into(), last_error, ..record }
        }
    }
}
