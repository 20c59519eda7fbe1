//! Listeners, and the requests that they hold.
//!
//! The store says which listeners exist. A create binds, commits the bound port, and only then
//! admits; an update or a delete commits first. So a client never sees what a crash could undo.

mod api;
mod convert;
mod file;
mod metrics;
mod observer;
mod overrides;
mod page;
mod reconcile;
mod spec;
mod table;
mod watch;

use std::{slice, sync::Arc, time::SystemTime};

use prost::Message;
use tokio::sync::Notify;
use weft::{Error, ListenerOptions};
use weft_base::{
    error::ApiError,
    events::Event,
    feature::{Context, Feature},
    page::section,
    reasons,
    reference::Reference,
    settings::{Declared, Live},
    time::timestamp,
};
use weft_proto::v1;

use self::{observer::ListenerEvent, table::StoredListener};
use crate::{
    dataplane::{
        Dataplane,
        errors::{library_error, reused_request_id},
        hosts::Hosts,
        reconciler::{self, declared_in_file},
    },
    features::connections::Connections,
};

pub(crate) use self::spec::Spec;

pub(crate) const REFERENCE: Reference = Reference {
    title: "Listeners and requests",
    calls: Listeners::rules,
    metrics: &[metrics::METRICS],
    reasons: ListenerReason::ALL,
    events: ListenerEvent::ALL,
    ..Reference::EMPTY
};

reasons! {
    enum ListenerReason {
        /// A listener that was created through the API cannot be reset to the file.
        NotDeclared = "NOT_DECLARED", FailedPrecondition;
        /// The watcher read too slowly. A new watch starts from the requests that wait.
        WatchFellBehind = "WATCH_FELL_BEHIND", Aborted;
    }
}

/// Cheap to clone.
#[derive(Clone)]
struct Listeners {
    context: Context,
    dataplane: Dataplane,
    file: Live<Declared<Spec>>,
    pass_due: Arc<Notify>,
}

/// Starts the stored and declared listeners. weftd starts even if some of them fail.
pub(crate) async fn start(
    context: &Context,
    file: Live<Declared<Spec>>,
    connections: &Connections,
) -> Feature {
    let (dataplane, pass_due) = (connections.dataplane.clone(), Arc::<Notify>::default());
    metrics::export(&context.metrics, dataplane.clone());
    let this = Listeners {
        context: context.clone(),
        dataplane,
        file: file.clone(),
        pass_due: pass_due.clone(),
    };
    let observer = this.clone();
    connections.on_event(move |event| observer::handle(&observer, event));
    let reloaded = Some(reconciler::start(context, this.clone(), file, pass_due).await);
    Feature {
        api: Some(this.into_api()),
        section: section(page::read),
        reloaded,
        ..Feature::default()
    }
}

impl Listeners {
    /// `requested` is what `options` were read from, which a retry must repeat.
    async fn create(
        &self,
        mut options: ListenerOptions,
        request_id: String,
        requested: &v1::Listener,
    ) -> Result<v1::Listener, ApiError> {
        let requested = if request_id.is_empty() { Vec::new() } else { requested.encode_to_vec() };
        let this = self.clone();
        let work = async move |change| {
            let (store, name) = (&this.context.store, options.name.clone());
            if let Some(earlier) = table::created_by(store, &request_id).await? {
                if earlier.requested != requested {
                    return Err(reused_request_id(format_args!(
                        "the listener {:?}",
                        earlier.record.name
                    )));
                }
                return this.get(name).await;
            }
            if table::get(store, &name).await?.is_some_and(|stored| !stored.is_absent) {
                return Err(library_error(Error::NameTaken(name)));
            }
            options.paused = true;
            let bound = this.bind(options, Vec::new()).await?;
            let now = Some(timestamp(SystemTime::now()));
            let record = v1::Listener {
                create_time: now,
                update_time: now,
                counters: None,
                ..convert::listener(&bound)
            };
            let stored = StoredListener { request_id, requested, record, is_absent: false };
            let (site, bindings) =
                (observer::describe_site(&bound), observer::describe_bindings(&bound));
            let event = Event::new(
                ListenerEvent::Created,
                &name,
                format!("listening on {site}: {bindings}"),
            );
            if let Err(error) =
                table::commit(&change, slice::from_ref(&stored), &[], &[event]).await
            {
                return this.apply(vec![name], &[], &Hosts::default()).await.and(Err(error.into()));
            }
            let live = this.dataplane.call(move |node| node.resume_listener(&name)).await?;
            Ok(convert::merge(stored.record, Some(&live)))
        };
        self.context.store.change(work).await
    }

    /// `edit` is given the listener as callers see it, and changes the stored one's rules.
    async fn update(
        &self,
        name: String,
        edit: impl FnOnce(&v1::Listener, &mut StoredListener) -> Result<(), ApiError> + Send + 'static,
    ) -> Result<v1::Listener, ApiError> {
        let this = self.clone();
        let work = async move |change| {
            let mut stored = this.stored(&name).await?;
            edit(&this.with_live(stored.record.clone()).await?, &mut stored)?;
            let rules = spec::rules(&stored.record)?;
            stored.record = convert::with_rules(stored.record, &rules);
            stored.record.update_time = Some(timestamp(SystemTime::now()));
            let event =
                Event::new(ListenerEvent::Updated, name, overrides::describe(&stored.record));
            table::commit(&change, slice::from_ref(&stored), &[], &[event]).await?;
            this.apply(Vec::new(), slice::from_ref(&stored), &Hosts::default()).await?;
            this.with_live(stored.record).await
        };
        self.context.store.change(work).await
    }

    /// Gives no counters if there were only overrides to delete.
    async fn delete(&self, name: String) -> Result<Option<v1::ListenerCounters>, ApiError> {
        let this = self.clone();
        let work = async move |change| {
            let stored = table::get(&this.context.store, &name).await?;
            let stored =
                stored.ok_or_else(|| library_error(Error::UnknownListener(name.clone())))?;
            let message = match &stored {
                it if it.is_absent => "deleted the overrides that were kept when it left the file",
                it if it.is_declared() => {
                    return Err(declared_in_file(
                        "listener",
                        &name,
                        this.file.get().items.get(&name),
                    ));
                }
                _ => "deleted",
            };
            let event = Event::new(ListenerEvent::Deleted, &name, message);
            table::commit(&change, &[], slice::from_ref(&name), &[event]).await?;
            // The file may declare a listener that is waiting for this name.
            this.pass_due.notify_one();
            let last = this.apply(vec![name], &[], &Hosts::default()).await?.closed.pop();
            let counters = last.map(|info| info.counters).unwrap_or_default();
            Ok((!stored.is_absent).then(|| convert::request_counters(counters)))
        };
        self.context.store.change(work).await
    }

    async fn get(&self, name: String) -> Result<v1::Listener, ApiError> {
        self.with_live(self.stored(&name).await?.record).await
    }

    /// The first `limit` listeners whose names come after `after`.
    async fn list(&self, after: &str, limit: u32) -> Result<Vec<v1::Listener>, ApiError> {
        let stored = table::list(&self.context.store, after, limit).await?;
        let running = self.dataplane.call(|node| Ok(node.listeners())).await?;
        let merge = |StoredListener { record, .. }| {
            let live = reconcile::find(&running, &record.name);
            convert::merge(record, live)
        };
        Ok(stored.into_iter().map(merge).collect())
    }

    async fn with_live(&self, record: v1::Listener) -> Result<v1::Listener, ApiError> {
        let name = record.name.clone();
        let live = self.dataplane.call(move |node| Ok(node.listener(&name).ok())).await?;
        Ok(convert::merge(record, live.as_ref()))
    }

    async fn stored(&self, name: &str) -> Result<StoredListener, ApiError> {
        let stored = table::get(&self.context.store, name).await?.filter(|it| !it.is_absent);
        stored.ok_or_else(|| library_error(Error::UnknownListener(name.into())))
    }
}
