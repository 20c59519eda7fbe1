//! Makes the stored listeners match the file, and the running ones match the stored ones.

use std::{sync::Arc, time::SystemTime};

use prost::Message;
use weft::{ListenerInfo, ListenerOptions, Transport};
use weft_base::{
    error::Result,
    settings::{Declared, Placed},
    store::Change,
    time::timestamp,
};
use weft_proto::v1;

use super::{
    Listeners, Spec,
    observer::{self, ListenerEvent},
    overrides,
    spec::{self, Site},
    table::StoredListener,
};
use crate::dataplane::{
    address::HostAddress,
    errors::error_within,
    hosts::Hosts,
    plan::Plan,
    reconciler::{Problem, Resources},
    table::Stored,
};

impl Resources for Listeners {
    type Spec = Spec;

    fn address(spec: &Spec) -> Option<&HostAddress> {
        let Site::Address(address) = &spec.site else { return None };
        Some(address)
    }

    async fn reconcile(
        self,
        change: Change,
        file: Arc<Declared<Spec>>,
        hosts: Arc<Hosts>,
    ) -> Result<Vec<Problem>> {
        let stored = Stored::all(&self.context.store).await?;
        let (name_taken, deleted) =
            (ListenerEvent::NameTaken.into(), ListenerEvent::Deleted.into());
        let plan = Plan::new(file.items.iter(), stored, name_taken, deleted, declare);
        let Plan { close, wanted, mut problems, .. } = plan.commit(&change).await;
        problems.extend(self.apply(close, &wanted, &hosts).await?.problems);
        if let Err(why) = self.store_picked_ports(&change, wanted).await {
            problems.push(Problem::not_stored("a picked port", &why));
        }
        Ok(problems)
    }
}

pub(super) struct Applied {
    pub(super) closed: Vec<ListenerInfo>,
    problems: Vec<Problem>,
}

impl Listeners {
    /// Closes the listeners in `close`, then starts or updates each of `wanted`.
    pub(super) async fn apply(
        &self,
        close: Vec<String>,
        wanted: &[StoredListener],
        hosts: &Hosts,
    ) -> Result<Applied> {
        let rules =
            |it: &StoredListener| Some((it.record.name.clone(), spec::rules(&it.record).ok()?));
        let rules: Vec<_> = wanted.iter().filter_map(rules).collect();
        // Close first, so that a new listener can take a closed one's port.
        let change = self.dataplane.call(move |node| {
            let closed = close.iter().filter_map(|name| node.close_listener(name).ok()).collect();
            let running = node.listeners();
            for (name, rules) in rules {
                if find(&running, &name).is_some_and(|info| info.rules != rules) {
                    node.set_rules(&name, rules)?;
                }
            }
            Ok((closed, running))
        });
        let ((closed, running), mut problems) = (change.await?, Vec::new());
        for stored in wanted.iter().filter(|it| find(&running, &it.record.name).is_none()) {
            if let Err(why) = self.start_stored(stored, hosts).await {
                problems.push(Problem::unusable(ListenerEvent::Unusable, &stored.record, &why));
            }
        }
        Ok(Applied { closed, problems })
    }

    /// A listener whose host is not resolved yet is left for a later pass.
    async fn start_stored(&self, stored: &StoredListener, hosts: &Hosts) -> Result<()> {
        let spec = Spec::from_proto(&stored.record)?;
        // The record has the port that was picked, and the file may name a host.
        let site = stored.declared().map_or_else(|| spec.site.address(), |it| it.site.address());
        let Some(address) = hosts.address(&site).transpose()? else { return Ok(()) };
        let mut options = spec.options(address.with_port(spec.site.address().port()));
        options.may_start_degraded = true;
        let info = self.bind(options, stored.were_bound()).await?;
        if info.is_degraded() {
            observer::record_bindings(&self.context.events, &info);
        }
        Ok(())
    }

    /// Every listener starts here.
    pub(super) async fn bind(
        &self,
        options: ListenerOptions,
        were_bound: Vec<Transport>,
    ) -> Result<ListenerInfo> {
        let bind = async move |node: weft::Node| {
            let bound = match options.may_start_degraded && options.address.port() != 0 {
                true => node.restore_listener(options, &were_bound),
                false => node.listen(options),
            };
            bound.map_err(|error| error_within("listener", error))
        };
        self.dataplane.run(bind).await
    }

    /// Stores the ports picked for port 0, so that listeners keep them across restarts.
    async fn store_picked_ports(
        &self,
        change: &Change,
        mut listeners: Vec<StoredListener>,
    ) -> Result<()> {
        let running = self.dataplane.call(|node| Ok(node.listeners())).await?;
        listeners.retain_mut(|StoredListener { record, .. }| {
            let Some(ListenerInfo { address: bound, .. }) = find(&running, &record.name) else {
                return false;
            };
            let had_none =
                Spec::from_proto(record).is_ok_and(|spec| spec.site.address().port() == 0);
            match &mut record.interface {
                Some(interface) => interface.port = bound.port().into(),
                None => record.address = bound.to_string(),
            }
            had_none && bound.port() != 0
        });
        if !listeners.is_empty() {
            Stored::commit(change, &listeners, &[], &[]).await?;
        }
        Ok(())
    }
}

/// `running` must be sorted by name.
pub(super) fn find<'a>(running: &'a [ListenerInfo], name: &str) -> Option<&'a ListenerInfo> {
    running.binary_search_by(|info| info.name.as_str().cmp(name)).ok().map(|index| &running[index])
}

fn declare(plan: &mut Plan<v1::Listener>, item: &Placed<Spec>, old: Option<StoredListener>) {
    let Placed { value: spec, place } = item;
    let old = match old {
        Some(old) if !old.is_absent && old.declared().as_ref() == Some(spec) => {
            return plan.wanted.push(old);
        }
        old => old,
    };
    let (requested, now) = (spec.to_proto(), Some(timestamp(SystemTime::now())));
    let source = v1::ResourceSource::File.into();
    let mut record =
        v1::Listener { source, create_time: now, update_time: now, ..requested.clone() };
    if let Some(StoredListener { record: old, .. }) = &old {
        overrides::set(&mut record, old, &old.overridden_fields);
    }
    let (site, rules) = (&spec.site, overrides::describe(&record));
    let (kind, what) = match old.filter(|old| !old.is_absent) {
        None => (ListenerEvent::Created, format!("created on {site}, with {rules}")),
        Some(old) => {
            record.create_time = old.record.create_time;
            if old.declared().is_some_and(|old| old.binds_like(spec)) {
                (record.address, record.interface) = (old.record.address, old.record.interface);
                (ListenerEvent::Updated, rules)
            } else {
                plan.close.push(spec.name.clone());
                (ListenerEvent::Updated, format!("bound anew on {site}, with {rules}"))
            }
        }
    };
    let new = Stored { requested: requested.encode_to_vec(), record, ..Stored::default() };
    plan.put(new, kind.into(), place, &what);
}
