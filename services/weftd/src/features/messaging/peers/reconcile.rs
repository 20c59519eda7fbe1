//! Makes the stored peers match the file, and the messenger's match the stored ones.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
    time::SystemTime,
};

use weft::{Address, messaging::Messenger};
use weft_base::{
    error::ApiError,
    events::Event,
    settings::{Declared, Placed},
    store::{Change, StoreError},
    time::timestamp,
};
use weft_proto::v1;

use super::{
    PeerSpec,
    table::{self, StoredPeer, is_declared},
};
use crate::{
    dataplane::{
        address::HostAddress,
        hosts::Hosts,
        reconciler::{Problem, Resources, from_file, gone_from_file},
    },
    features::messaging::{Messaging, errors::call_error, observer::PeerEvent},
};

impl Resources for Messaging {
    type Spec = PeerSpec;

    fn address(spec: &PeerSpec) -> Option<&HostAddress> {
        Some(&spec.address)
    }

    async fn reconcile(
        self,
        change: Change,
        file: Arc<Declared<PeerSpec>>,
        hosts: Arc<Hosts>,
    ) -> Result<Vec<Problem>, ApiError> {
        let stored = table::list(&self.context.store, "", u32::MAX).await?;
        let mut plan = Plan::new(&file.items, &self.name, stored);
        if !plan.events.is_empty()
            && let Err(error) = table::commit(&change, &plan.put, &plan.delete, &plan.events).await
        {
            plan = plan.without_changes(error);
        }
        let Plan { delete, wanted, mut problems, .. } = plan;
        if self.require().is_ok() {
            let unresolved = self.unresolved.clone();
            let apply = self.call(move |messenger| {
                let Applied { problems, missing } = apply(messenger, &delete, wanted, &hosts);
                unresolved.replace(missing);
                problems
            });
            problems.extend(apply.await?);
        }
        Ok(problems)
    }
}

#[derive(Default)]
pub(crate) struct Applied {
    pub(super) problems: Vec<Problem>,
    /// The declared peers that the messenger does not have yet.
    missing: Vec<PeerSpec>,
}

/// Removes the peers in `delete`, and gives the messenger each of `wanted`. None is dialled, or
/// restarting a cluster would make a session for every pair of nodes.
pub(crate) fn apply(
    messenger: &Messenger,
    delete: &[String],
    wanted: Vec<v1::Peer>,
    hosts: &Hosts,
) -> Applied {
    for name in delete {
        // This fails only for a peer that was never usable.
        let _ = messenger.remove_peer(name);
    }
    let mut applied = Applied::default();
    for record in wanted {
        let spec = PeerSpec::from_proto(&record);
        let added = spec.clone().and_then(|spec| {
            hosts.address(&spec.address).map(|found| add(messenger, &spec, found?)).transpose()
        });
        match added {
            Ok(Some(())) => continue,
            Ok(None) => {}
            Err(why) => applied.problems.push(Problem::unusable(
                PeerEvent::Unusable,
                &record.name,
                is_declared(&record),
                &why,
            )),
        }
        // A configured peer keeps its old address meanwhile. A learned one may be forgotten.
        if is_declared(&record) && messenger.peer(&record.name).is_none_or(|known| known.learned) {
            applied.missing.extend(spec);
        }
    }
    applied
}

/// Every peer is added here. `address` is `spec`'s address, resolved.
pub(super) fn add(
    messenger: &Messenger,
    spec: &PeerSpec,
    address: Address,
) -> Result<(), ApiError> {
    messenger
        .add_peer(&spec.name, address, spec.port.clone())
        .map_err(|error| call_error(&spec.name, error))
}

/// How the file differs from the store.
#[derive(Default)]
struct Plan {
    put: Vec<StoredPeer>,
    delete: Vec<String>,
    events: Vec<Event>,
    /// Every peer that the messenger should have, changed or not.
    wanted: Vec<v1::Peer>,
    problems: Vec<Problem>,
}

impl Plan {
    fn new(
        file: &BTreeMap<String, Placed<PeerSpec>>,
        own_name: &str,
        stored: Vec<v1::Peer>,
    ) -> Self {
        let (declared, created): (Vec<_>, Vec<_>) = stored.into_iter().partition(is_declared);
        let taken: HashSet<_> = created.iter().map(|it| it.name.clone()).collect();
        let mut declared: BTreeMap<_, _> =
            declared.into_iter().map(|it| (it.name.clone(), it)).collect();
        let mut plan = Self { wanted: created, ..Self::default() };
        for (name, Placed { value, place }) in file.iter().filter(|(name, _)| *name != own_name) {
            match declared.remove(name) {
                _ if taken.contains(name) => {
                    plan.problems.push(Problem::name_taken(PeerEvent::NameTaken, name, place))
                }
                Some(old) if PeerSpec::from_proto(&old).is_ok_and(|old| old == *value) => {
                    plan.wanted.push(old)
                }
                old => plan.declare(value, place, old),
            }
        }
        for name in declared.into_keys() {
            plan.events.push(gone_from_file(PeerEvent::Deleted, &name, ""));
            plan.delete.push(name);
        }
        plan
    }

    /// Drops what needs a write, so that unchanged peers still start on a full disk.
    fn without_changes(self, why: StoreError) -> Self {
        let Self { put, mut wanted, mut problems, .. } = self;
        let changed: HashSet<_> = put.iter().map(|peer| &peer.record.name).collect();
        wanted.retain(|peer| !changed.contains(&peer.name));
        problems.push(Problem::failed(&why.into()));
        Self { wanted, problems, ..Self::default() }
    }

    fn declare(&mut self, spec: &PeerSpec, place: &str, old: Option<v1::Peer>) {
        let (kind, what, create_time) = match old {
            Some(old) => (PeerEvent::Updated, "now", old.create_time),
            None => (PeerEvent::Created, "created,", Some(timestamp(SystemTime::now()))),
        };
        let what = match &spec.port {
            None => format!("{what} at {}", spec.address),
            Some(port) => format!("{what} at {}, through {port} first", spec.address),
        };
        self.events.push(from_file(kind, &spec.name, place, &what));
        let record =
            v1::Peer { source: v1::ResourceSource::File.into(), create_time, ..spec.to_proto() };
        self.wanted.push(record.clone());
        self.put.push(StoredPeer { request_id: String::new(), requested: Vec::new(), record });
    }
}
