//! Makes the stored peers match the file, and the messenger's match the stored ones.

use std::{collections::HashMap, sync::Arc, time::SystemTime};

use weft::{Address, messaging::Messenger};
use weft_base::{
    error::Result,
    settings::{Declared, Placed},
    store::Change,
    time::timestamp,
};
use weft_proto::v1;

use super::{PeerSpec, StoredPeer};
use crate::{
    dataplane::{
        address::HostAddress,
        hosts::Hosts,
        plan::Plan,
        reconciler::{Problem, Resources},
        table::{Record, Stored},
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
    ) -> Result<Vec<Problem>> {
        let stored = Stored::all(&self.context.store).await?;
        let others = file.items.iter().filter(|(name, _)| name.as_str() != &*self.name);
        let (name_taken, deleted) = (PeerEvent::NameTaken.into(), PeerEvent::Deleted.into());
        let plan = Plan::new(others, stored, name_taken, deleted, declare);
        let Plan { close, wanted, mut problems, .. } = plan.commit(&change).await;
        if self.require().is_ok() {
            let unresolved = self.unresolved.clone();
            let apply = self.call(move |messenger| {
                for name in &close {
                    // This fails only for a peer that was never usable.
                    let _ = messenger.remove_peer(name);
                }
                let Applied { problems, missing } = apply(messenger, &wanted, &hosts);
                *unresolved.lock() = missing;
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
    missing: HashMap<String, PeerSpec>,
}

/// Gives the messenger each of `wanted`. None is dialled, or restarting a cluster would make a session
/// for every pair of nodes.
pub(crate) fn apply(messenger: &Messenger, wanted: &[StoredPeer], hosts: &Hosts) -> Applied {
    let mut applied = Applied::default();
    for Stored { record, .. } in wanted {
        let spec = PeerSpec::from_proto(record);
        let added = spec.clone().and_then(|spec| {
            hosts.address(&spec.address).map(|found| add(messenger, &spec, found?)).transpose()
        });
        match added {
            Ok(Some(())) => continue,
            Ok(None) => {}
            Err(why) => applied.problems.push(Problem::unusable(PeerEvent::Unusable, record, &why)),
        }
        // A configured peer keeps its old address meanwhile. A learned one may be forgotten.
        if record.is_declared() && messenger.peer(&record.name).is_none_or(|known| known.learned) {
            applied.missing.extend(spec.map(|spec| (spec.name.clone(), spec)));
        }
    }
    applied
}

/// Every peer is added here. `address` is `spec`'s address, resolved.
pub(super) fn add(messenger: &Messenger, spec: &PeerSpec, address: Address) -> Result<()> {
    let added = messenger.add_peer(&spec.name, address, spec.port.clone());
    added.map_err(|error| call_error(&spec.name, error))
}

fn declare(plan: &mut Plan<v1::Peer>, item: &Placed<PeerSpec>, old: Option<StoredPeer>) {
    let Placed { value: spec, place } = item;
    let (kind, what, create_time) = match old {
        Some(old) if PeerSpec::from_proto(&old.record).is_ok_and(|old| old == *spec) => {
            return plan.wanted.push(old);
        }
        Some(old) => (PeerEvent::Updated, "now", old.record.create_time),
        None => (PeerEvent::Created, "created,", Some(timestamp(SystemTime::now()))),
    };
    let what = match &spec.port {
        None => format!("{what} at {}", spec.address),
        Some(port) => format!("{what} at {}, through {port} first", spec.address),
    };
    let record =
        v1::Peer { source: v1::ResourceSource::File.into(), create_time, ..spec.to_proto() };
    plan.put(Stored { record, ..Stored::default() }, kind.into(), place, &what);
}
