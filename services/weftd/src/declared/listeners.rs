//! One pass over the declared listeners.

use std::{
    collections::{BTreeMap, HashSet},
    time::SystemTime,
};

use prost::Message;
use tonic::Status;
use weft::Rules;
use weft_proto::v1;

use super::{Pass, Problem, from_file, gone_from_file};
use crate::{
    config::Placed,
    dataplane::{observer, overrides, parse},
    events::Event,
    grpc::time::timestamp,
    store::{Change, StoreError, listeners::StoredListener},
};

/// How the file differs from the store.
#[derive(Default)]
struct Plan {
    put: Vec<StoredListener>,
    delete: Vec<String>,
    events: Vec<Event>,
    close: Vec<String>,
    new_rules: Vec<(String, Rules)>,
    /// Every listener that should run, changed or not.
    wanted: Vec<v1::Listener>,
    problems: Vec<Problem>,
}

pub(super) async fn reconcile(pass: &Pass, change: &Change) -> Result<Vec<Problem>, Status> {
    let stored = pass.daemon.store.listeners("", u32::MAX).await?;
    let mut plan = Plan::new(&pass.settings.declared.listeners, stored)?;
    if let Err(error) = plan.commit(change).await {
        plan = plan.without_changes(error);
    }
    let Plan { close, new_rules, wanted, mut problems, .. } = plan;

    // All close before any opens, so that one can take another's port.
    let running = pass.dataplane.call(move |node| {
        // Either fails only for a listener that is not running.
        close.iter().for_each(|name| drop(node.close_listener(name)));
        new_rules.into_iter().for_each(|(name, rules)| drop(node.set_rules(&name, rules)));
        Ok(node.listeners())
    });
    let running = running.await?;
    for record in wanted {
        if running.binary_search_by(|info| info.name.cmp(&record.name)).is_err()
            && let Err(why) = open(pass, &record).await
        {
            problems.push(Problem::unusable("listener.unusable", &record.name, &why));
        }
    }
    Ok(problems)
}

async fn open(pass: &Pass, record: &v1::Listener) -> Result<(), Status> {
    let address = record.interface.as_ref().map(parse::wildcard);
    let Some(address) = address.or_else(|| pass.hosts.address(&record.address)) else {
        return Ok(());
    };
    let mut options = parse::listener(record, address?)?;
    options.may_start_degraded = true;
    let info = pass.dataplane.call(|node| node.listen(options)).await?;
    if info.is_degraded() {
        observer::record_bindings(&pass.daemon.events, &info);
    }
    Ok(())
}

impl Plan {
    fn new(
        file: &BTreeMap<String, Placed<v1::Listener>>,
        stored: Vec<StoredListener>,
    ) -> Result<Self, Status> {
        let mut plan = Self::default();
        let mut stored: BTreeMap<_, _> =
            stored.into_iter().map(|it| (it.record.name.clone(), it)).collect();
        for (name, declared) in file {
            match stored.remove(name) {
                Some(old) if !old.is_declared() => {
                    plan.problems.push(Problem::name_taken(
                        "listener.name_taken",
                        name,
                        &declared.place,
                    ));
                }
                Some(old) if old.requested == declared.value.encode_to_vec() => {
                    plan.wanted.push(old.record);
                }
                old => plan.declare(declared, old.map(|old| old.record))?,
            }
        }
        for (name, _) in stored.into_iter().filter(|(_, old)| old.is_declared()) {
            plan.events.push(gone_from_file("listener.deleted", &name));
            plan.close.push(name.clone());
            plan.delete.push(name);
        }
        Ok(plan)
    }

    async fn commit(&self, change: &Change) -> Result<(), StoreError> {
        if self.events.is_empty() {
            return Ok(());
        }
        let mut transaction = change.begin().await?;
        for listener in &self.put {
            transaction.put_listener(listener).await?;
        }
        for name in &self.delete {
            transaction.delete_declared_listener(name).await?;
        }
        transaction.commit_all(&self.events).await
    }

    /// What needs no write, so that a start on a full disk still has its unchanged listeners.
    fn without_changes(self, why: StoreError) -> Self {
        let Self { put, mut wanted, mut problems, .. } = self;
        let changed: HashSet<_> = put.iter().map(|listener| &listener.record.name).collect();
        wanted.retain(|listener| !changed.contains(&listener.name));
        problems.push(Problem::failed(&why.into()));
        Self { wanted, problems, ..Self::default() }
    }

    fn declare(
        &mut self,
        Placed { value, place }: &Placed<v1::Listener>,
        old: Option<v1::Listener>,
    ) -> Result<(), Status> {
        let now = Some(timestamp(SystemTime::now()));
        let mut record = v1::Listener {
            source: v1::ResourceSource::File.into(),
            create_time: old.as_ref().map_or(now, |old| old.create_time),
            update_time: now,
            ..value.clone()
        };
        if let Some(old) = &old {
            overrides::set(&mut record, old, &old.overridden_fields);
        }
        let (name, rules) = (record.name.clone(), parse::rules(&record)?);
        let (site, described) = (site(&record), overrides::describe(&record));
        let (kind, what) = match old {
            None => ("listener.created", format!("created on {site}, with {described}")),
            Some(old) if is_bound_alike(&old, &record) => {
                self.new_rules.push((name.clone(), rules));
                ("listener.updated", described)
            }
            Some(_) => {
                self.close.push(name.clone());
                ("listener.updated", format!("bound anew on {site}, with {described}"))
            }
        };
        self.events.push(from_file(kind, &name, place, &what));
        self.wanted.push(record.clone());
        let requested = value.encode_to_vec();
        self.put.push(StoredListener { request_id: String::new(), requested, record });
        Ok(())
    }
}

/// Whether they agree in all that a running listener cannot change.
fn is_bound_alike(a: &v1::Listener, b: &v1::Listener) -> bool {
    (&a.address, &a.interface, &a.transports, a.protocol, a.echo)
        == (&b.address, &b.interface, &b.transports, b.protocol, b.echo)
}

fn site(listener: &v1::Listener) -> String {
    match &listener.interface {
        Some(interface) => format!("port {} of {}", interface.port, interface.name),
        None => listener.address.clone(),
    }
}
