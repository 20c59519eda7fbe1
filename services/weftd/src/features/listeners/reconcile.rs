//! Makes the stored listeners match the file, and the running ones match the stored ones.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
    time::SystemTime,
};

use prost::Message;
use weft::{ListenerInfo, ListenerOptions, Transport};
use weft_base::{
    error::ApiError,
    events::Event,
    settings::{Declared, Placed},
    store::{Change, StoreError},
    time::timestamp,
};
use weft_proto::v1;

use super::{
    Listeners, Spec,
    observer::{self, ListenerEvent},
    overrides,
    spec::{self, Site},
    table::{self, StoredListener},
};
use crate::dataplane::{
    address::HostAddress,
    errors::error_within,
    hosts::Hosts,
    reconciler::{Problem, Resources, from_file, gone_from_file},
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
    ) -> Result<Vec<Problem>, ApiError> {
        let mut plan = Plan::new(&file.items, table::all(&self.context.store).await?);
        if !plan.events.is_empty()
            && let Err(error) = table::commit(&change, &plan.put, &plan.delete, &plan.events).await
        {
            plan = plan.without_changes(error);
        }
        let Plan { close, wanted, mut problems, .. } = plan;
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
    ) -> Result<Applied, ApiError> {
        let rules = wanted
            .iter()
            .filter_map(|it| Some((it.record.name.clone(), spec::rules(&it.record).ok()?)));
        let rules: Vec<_> = rules.collect();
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
                problems.push(Problem::unusable(
                    ListenerEvent::Unusable,
                    &stored.record.name,
                    stored.is_declared(),
                    &why,
                ));
            }
        }
        Ok(Applied { closed, problems })
    }

    /// A listener whose host is not resolved yet is left for a later pass.
    async fn start_stored(&self, stored: &StoredListener, hosts: &Hosts) -> Result<(), ApiError> {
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
    ) -> Result<ListenerInfo, ApiError> {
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
    ) -> Result<(), ApiError> {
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
            table::commit(change, &listeners, &[], &[]).await?;
        }
        Ok(())
    }
}

/// `running` must be sorted by name.
pub(super) fn find<'a>(running: &'a [ListenerInfo], name: &str) -> Option<&'a ListenerInfo> {
    running.binary_search_by(|info| info.name.as_str().cmp(name)).ok().map(|index| &running[index])
}

/// How the file differs from the store.
#[derive(Default)]
struct Plan {
    put: Vec<StoredListener>,
    delete: Vec<String>,
    events: Vec<Event>,
    close: Vec<String>,
    /// Every listener that should run, changed or not.
    wanted: Vec<StoredListener>,
    problems: Vec<Problem>,
}

impl Plan {
    fn new(file: &BTreeMap<String, Placed<Spec>>, stored: Vec<StoredListener>) -> Self {
        let (declared, created): (Vec<_>, Vec<_>) =
            stored.into_iter().partition(StoredListener::is_declared);
        let taken: HashSet<_> = created.iter().map(|it| it.record.name.clone()).collect();
        let mut declared: BTreeMap<_, _> =
            declared.into_iter().map(|it| (it.record.name.clone(), it)).collect();
        let mut plan = Self { wanted: created, ..Self::default() };
        for (name, item) in file {
            match declared.remove(name) {
                _ if taken.contains(name) => plan.problems.push(Problem::name_taken(
                    ListenerEvent::NameTaken,
                    name,
                    &item.place,
                )),
                Some(old) if !old.is_absent && old.declared().as_ref() == Some(&item.value) => {
                    plan.wanted.push(old)
                }
                old => plan.declare(item, old),
            }
        }
        for (name, old) in declared.into_iter().filter(|(_, old)| !old.is_absent) {
            let (fields, mut kept) = (old.record.overridden_fields.join(", "), String::new());
            if fields.is_empty() {
                plan.delete.push(name.clone());
            } else {
                kept = format!("; what the API set in {fields} applies again if it returns");
                plan.put.push(StoredListener { is_absent: true, ..old });
            }
            plan.events.push(gone_from_file(ListenerEvent::Deleted, &name, &kept));
            plan.close.push(name);
        }
        plan
    }

    /// Drops what needs a write, so that unchanged listeners still start on a full disk.
    fn without_changes(self, why: StoreError) -> Self {
        let Self { put, mut wanted, mut problems, .. } = self;
        let changed: HashSet<_> = put.iter().map(|listener| &listener.record.name).collect();
        wanted.retain(|listener| !changed.contains(&listener.record.name));
        problems.push(Problem::failed(&why.into()));
        Self { wanted, problems, ..Self::default() }
    }

    fn declare(
        &mut self,
        Placed { value: spec, place }: &Placed<Spec>,
        old: Option<StoredListener>,
    ) {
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
                    self.close.push(spec.name.clone());
                    (ListenerEvent::Updated, format!("bound anew on {site}, with {rules}"))
                }
            }
        };
        self.events.push(from_file(kind, &spec.name, place, &what));
        let listener = StoredListener {
            request_id: String::new(),
            requested: requested.encode_to_vec(),
            record,
            is_absent: false,
        };
        self.wanted.push(listener.clone());
        self.put.push(listener);
    }
}
