//! Keeps the messenger's peers in step with the stored ones.
//!
//! The store has created and declared peers, and the messenger also has learned ones. A create adds the peer
//! to the messenger, commits, and only then dials. A delete, or a create over a learned peer, commits first.

mod reconcile;
mod spec;
mod table;
mod unresolved;

use std::{collections::BTreeMap, slice, time::SystemTime};

use prost::Message;
use weft::{
    Address,
    messaging::{CallError, PeerStatus},
};
use weft_base::{
    error::{ApiError, Reason},
    events::Event,
    store::{Change, Store, StoreError},
    time::timestamp,
};
use weft_proto::v1;

use self::table::StoredPeer;
use super::{
    Messaging, convert,
    errors::{PeerReason, call_error, name_taken},
    observer::PeerEvent,
};
use crate::dataplane::{
    address::HostAddress, errors::reused_request_id, hosts::Hosts, reconciler::declared_in_file,
};

pub(super) use self::{reconcile::apply, spec::PeerSpec, unresolved::Unresolved};

/// The stored peers that were created through the API.
pub(super) async fn created(store: &Store) -> Result<Vec<v1::Peer>, StoreError> {
    let all = table::list(store, "", u32::MAX).await?;
    Ok(all.into_iter().filter(|record| !table::is_declared(record)).collect())
}

impl Messaging {
    /// `address` is `requested`'s address, resolved.
    pub(super) async fn create(
        &self,
        requested: v1::Peer,
        address: Address,
        request_id: String,
    ) -> Result<v1::Peer, ApiError> {
        let spec = PeerSpec {
            address: HostAddress::Ip(address.clone()),
            ..PeerSpec::from_proto(&requested)?
        };
        let record =
            v1::Peer { create_time: Some(timestamp(SystemTime::now())), ..spec.to_proto() };
        let requested = if request_id.is_empty() { Vec::new() } else { requested.encode_to_vec() };
        let (this, stored) = (self.clone(), StoredPeer { request_id, requested, record });
        let work = async move |change| {
            let (store, name) = (&this.context.store, spec.name.clone());
            if let Some(earlier) = table::created_by(store, &stored.request_id).await? {
                if earlier.requested != stored.requested {
                    return Err(reused_request_id(format_args!(
                        "the peer {:?}",
                        earlier.record.name
                    )));
                }
                return this.peer(name).await;
            }
            if table::get(store, &name).await?.is_some() {
                return Err(name_taken(&name));
            }
            let reserve = this.call(move |messenger| match messenger.peer(&spec.name) {
                Some(_) => messenger
                    .check_peer_address(&address)
                    .map(|_| true)
                    .map_err(|error| call_error(&spec.name, error)),
                None => reconcile::add(messenger, &spec, address).map(|()| false),
            });
            let was_learned = reserve.await??;
            let event = Event::new(
                PeerEvent::Created,
                &name,
                format!("created, at {}", stored.record.address),
            );
            if let Err(error) =
                table::commit(&change, slice::from_ref(&stored), &[], &[event]).await
            {
                if !was_learned {
                    let _ = this.call(move |messenger| messenger.remove_peer(&name)).await;
                }
                return Err(error.into());
            }
            let (record, pass_due) = (stored.record.clone(), this.pass_due.clone());
            let live = this.call(move |messenger| {
                if !apply(messenger, &[], vec![record], &Hosts::default()).problems.is_empty() {
                    pass_due.notify_one();
                }
                // This fails only at shutdown, and the peer is created anyway.
                let _ = messenger.contact(&name);
                messenger.peer(&name)
            });
            Ok(merge(stored.record, live.await?))
        };
        self.context.store.change(work).await
    }

    pub(super) async fn delete(&self, name: String) -> Result<v1::PeerCounters, ApiError> {
        let this = self.clone();
        let work = async move |change: Change| {
            let peer = this.peer(name.clone()).await?;
            if peer.source() == v1::ResourceSource::File {
                return Err(declared_in_file(
                    "peer",
                    &name,
                    this.settings.get().peers.items.get(&name),
                ));
            }
            let message = if peer.learned { "forgot the learned peer" } else { "deleted" };
            let event = Event::new(PeerEvent::Deleted, &name, message);
            table::commit(&change, &[], slice::from_ref(&name), &[event]).await?;
            // The file may declare a peer that is waiting for this name.
            this.pass_due.notify_one();
            this.call(move |messenger| {
                let last = messenger.peer(&name).filter(|_| messenger.remove_peer(&name).is_ok());
                last.as_ref().map(convert::counters).unwrap_or_default()
            })
            .await
        };
        self.context.store.change(work).await
    }

    pub(super) async fn peer(&self, name: String) -> Result<v1::Peer, ApiError> {
        let (stored, asked) = (table::get(&self.context.store, &name).await?, name.clone());
        match (stored, self.call(move |messenger| messenger.peer(&asked)).await?) {
            (Some(stored), live) => Ok(merge(stored, live)),
            (None, Some(live)) => Ok(convert::peer(live)),
            (None, None) => Err(call_error(&name, CallError::UnknownPeer)),
        }
    }

    /// The first `limit` peers whose names come after `after`.
    pub(super) async fn peers(
        &self,
        after: String,
        limit: usize,
    ) -> Result<Vec<v1::Peer>, ApiError> {
        let stored = table::list(&self.context.store, &after, limit as u32).await?;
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

/// `live` is `None` for a stored peer that could not be restored, or whose host is unresolved.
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
                reason: Reason::from(PeerReason::PeerUnusable).name.into(),
                message:
                    "it is being looked up, or its `peer.unusable` event says why it cannot be used"
                        .into(),
                time: None,
            });
            v1::Peer { state: v1::PeerState::Lost.into(), last_error, ..record }
        }
    }
}
