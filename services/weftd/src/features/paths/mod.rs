//! Paths: the SA's engines, their settings and overrides, and the snapshots of their caches.

mod api;
mod doctor;
mod filter;
mod layers;
mod load;
mod metrics;
mod override_table;
mod page;
mod ports;
pub(crate) mod settings;
mod snapshot;
mod snapshot_table;

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use anyhow::Context as _;
use humantime::format_duration;
use tokio::{sync::watch, task::spawn_blocking, time::sleep};
use tokio_util::task::TaskTracker;
use weft::{acm::Names, sa::Sa};
use weft_base::{
    event_kinds,
    events::{Event, Events},
    feature::{Context, Feature, hook},
    page::section,
    reasons,
    reference::Reference,
    settings::Live,
    store::{Change, Store, StoreError},
};

use self::{
    doctor::OverrideFinding,
    layers::{Field, Fields, Layers, Override, Scope, Value},
    load::Recorder,
    override_table::{put_sa_override, sa_overrides},
    snapshot::Snapshots,
};

pub(crate) use self::{
    doctor::check_overrides, override_table::peek_sa_overrides, settings::Settings,
};

pub(crate) const REFERENCE: Reference = Reference {
    title: "The SA and the path cache",
    calls: api::PathApi::rules,
    metrics: &[metrics::METRICS],
    reasons: PathReason::ALL,
    events: PathEvent::ALL,
    findings: &[OverrideFinding::ALL],
};

reasons! {
    enum PathReason {
        /// The node has no InfiniBand port of that name.
        PortNotFound = "PORT_NOT_FOUND", NotFound;
        /// The port cannot query the SA, and its cache is empty or bypassed.
        PortUnusable = "PORT_UNUSABLE", FailedPrecondition;
        /// A filter has a name with no GID.
        NameNotFound = "NAME_NOT_FOUND", NotFound;
        /// The calls under way would have [too many](limits.md#paths) between
        /// them.
        TooManyDestinations = "TOO_MANY_DESTINATIONS", ResourceExhausted;
        /// Four verifications are running already.
        TooManyVerifications = "TOO_MANY_VERIFICATIONS", ResourceExhausted;
    }
}

event_kinds! {
    enum PathEvent {
        /// An SA setting was changed through the API, or by the file.
        SettingsUpdated = "sa.settings_updated", Info;
        /// An override has run out.
        SettingsExpired = "sa.settings_expired", Info;
        /// A port can query its SA.
        PortUsable = "port.usable", Info;
        /// A port cannot query its SA.
        PortUnusable = "port.unusable", Warning;
        /// A port has another LID.
        LidChanged = "port.lid_changed", Warning;
        /// A port's subnet manager has moved or restarted.
        SmChanged = "port.sm_changed", Warning;
        /// Cached paths were flushed.
        Flushed = "path_cache.flushed", Info;
        /// A port's saved paths were loaded.
        Restored = "path_cache.restored", Info;
        /// A port's paths could not be saved or loaded.
        SnapshotFailed = "path_cache.snapshot_failed", Warning;
    }
}

/// How soon a step of the wall clock reaches the stored expire times.
const CLOCK_CHECK_INTERVAL: Duration = Duration::from_secs(10);

/// The SA engines and their settings. It is cheap to clone.
#[derive(Clone)]
pub(crate) struct Paths {
    pub(crate) engines: Sa,
    pub(crate) snapshots: Snapshots,
    /// Each change reaches the engines before watchers are notified.
    layers: watch::Sender<Layers>,
    store: Store,
}

impl Paths {
    /// Starts the engines with the stored overrides in force. They stop with the daemon.
    pub(crate) async fn start(
        context: &Context,
        mut live: Live<Settings>,
        names: Names,
        has_page: bool,
    ) -> anyhow::Result<(Sa, Feature)> {
        let configured = live.latest();
        let config = configured.engine_config();
        let engines = spawn_blocking(|| Sa::start(config)).await?.context("cannot start the SA")?;

        let layers = watch::Sender::new(Layers::new(configured));
        let snapshots = Snapshots::new(engines.clone(), context.clone(), live.clone());
        let control = Self { engines, snapshots, layers, store: context.store.clone() };
        let stored = sa_overrides(&control.store).await.context("cannot read the SA's settings")?;
        control.edit(|layers| {
            for (scope, entry) in stored {
                let left =
                    |end: SystemTime| end.duration_since(SystemTime::now()).unwrap_or_default();
                let deadline = entry.expire_time.map(|end| Instant::now() + left(end));
                layers.put(scope, entry.value.field(), Some(entry), deadline);
            }
        });
        control.expire(&context.tasks);

        metrics::export(&context.metrics, control.clone());
        context.tasks.spawn(control.clone().run(context.clone(), live));
        let loads = has_page.then(|| Recorder::start(control.engines.clone()));
        let feature = Feature {
            api: Some(api::PathApi::new(context.clone(), control.clone(), names).into_api()),
            section: loads
                .and_then(|loads| section(move |reader| page::read(reader, loads.clone()))),
            health: Some(("the SA thread", hook(&control.engines, |engines| engines.responds()))),
            doctor: Some(hook(&control.layers(), |layers| async move {
                check_overrides(&layers.borrow().overrides())
            })),
            ..Feature::default()
        };
        Ok((control.engines, feature))
    }

    pub(crate) fn layers(&self) -> watch::Receiver<Layers> {
        self.layers.subscribe()
    }

    /// Stores and then applies new overrides. A field without a value loses its override.
    pub(crate) async fn update(
        &self,
        scope: Scope,
        changes: BTreeMap<Field, Option<Value>>,
        ttl: Option<Duration>,
    ) -> Result<(), StoreError> {
        let control = self.clone();
        self.store
            .change(|change| async move {
                let expire_time = ttl.map(|ttl| SystemTime::now() + ttl);
                let deadline = ttl.map(|ttl| Instant::now() + ttl);
                let entry =
                    |value: &Option<Value>| value.map(|value| Override { value, expire_time });
                let mut transaction = change.begin().await?;
                for (&field, value) in &changes {
                    put_sa_override(&mut transaction, &scope, field, entry(value)).await?;
                }
                let what = describe(&changes, ttl);
                transaction.commit(event(PathEvent::SettingsUpdated, &scope, &what)).await?;
                control.edit(|layers| {
                    for (&field, value) in &changes {
                        layers.put(scope.clone(), field, entry(value), deadline);
                    }
                });
                Ok(())
            })
            .await
    }

    fn edit(&self, edit: impl FnOnce(&mut Layers)) {
        self.layers.send_modify(|layers| {
            edit(layers);
            self.engines.configure(layers.settings(&None), layers.exceptions());
            self.engines.configure_cache(layers.cache_settings());
        });
    }

    /// The engines stop last, since the final snapshot is read from them.
    async fn run(self, context: Context, live: Live<Settings>) {
        let watch_ports = ports::watch(self.engines.clone(), context.clone());
        tokio::join!(self.maintain(context, live), watch_ports, self.snapshots.run());
        let _ = spawn_blocking(move || self.engines.stop()).await;
    }

    /// Follows SIGHUP and ends overrides on time, until the daemon stops.
    async fn maintain(&self, context: Context, mut live: Live<Settings>) {
        let mut layers = self.layers();
        loop {
            let expiry = layers.borrow_and_update().next_expiry();
            let wait = expiry.map(|time| time.saturating_duration_since(Instant::now()));
            let nap = sleep(wait.unwrap_or_default().min(CLOCK_CHECK_INTERVAL));
            tokio::select! {
                () = context.stopping.cancelled() => break self.expire(&context.tasks),
                configured = live.reloaded() => self.reload(configured, &context.events),
                _ = layers.changed() => {}
                () = nap, if wait.is_some() => self.expire(&context.tasks),
            }
        }
    }

    fn reload(&self, configured: Arc<Settings>, events: &Events) {
        let changes = layers::reloaded(&self.layers.borrow().configured, &configured);
        self.edit(|layers| layers.configured = configured);
        for (scope, value) in changes {
            let is_hidden = self.layers.borrow().winner(&scope, value.field()).value != value;
            let hidden = if is_hidden { ", under an override" } else { "" };
            let what = format!("{} set to {value} from the file{hidden}", value.field().name());
            let Event { subject, message, .. } = event(PathEvent::SettingsUpdated, &scope, &what);
            events.record_decision(PathEvent::SettingsUpdated, &subject, message);
        }
    }

    /// Overrides expire on time even if the database fails, since the next start reads the stored end time.
    fn expire(&self, tasks: &TaskTracker) {
        let (mut expired, mut moved) = Default::default();
        self.edit(|layers| {
            let (now, wall) = (Instant::now(), SystemTime::now());
            (expired, moved) = (layers.expire(now), layers.follow_clock(now, wall));
        });
        self.save(tasks, expired, PathEvent::SettingsExpired, "ran out");
        let what = "has a new end time, since the clock was stepped";
        self.save(tasks, moved, PathEvent::SettingsUpdated, what);
    }

    /// Stores these overrides, with the values that they have when the write runs.
    fn save(&self, tasks: &TaskTracker, changed: Fields, kind: PathEvent, what: &str) {
        for (scope, fields) in changed {
            let names: Vec<_> = fields.iter().map(|field| field.name()).collect();
            let what = format!("the override of {} {what}", names.join(", "));
            let (store, layers, event) =
                (self.store.clone(), self.layers(), event(kind, &scope, &what));
            let write = move |change: Change| async move {
                let mut transaction = change.begin().await?;
                for field in fields {
                    let entry = layers.borrow().get(&scope, field);
                    put_sa_override(&mut transaction, &scope, field, entry).await?;
                }
                transaction.commit(event).await
            };
            tasks.spawn(async move {
                if let Err(error) = store.change(write).await {
                    tracing::warn!("{what}, and that could not be recorded: {error}");
                }
            });
        }
    }
}

fn describe(changes: &BTreeMap<Field, Option<Value>>, ttl: Option<Duration>) -> String {
    let period = ttl.map(|ttl| format!(" for {}", format_duration(ttl))).unwrap_or_default();
    let describe = |(field, value): (&Field, &Option<Value>)| match value {
        Some(value) => format!("{} set to {value}{period}", field.name()),
        None => format!("{} reset", field.name()),
    };
    changes.iter().map(describe).collect::<Vec<_>>().join(", ")
}

fn event(kind: PathEvent, scope: &Scope, what: &str) -> Event {
    let subject = scope.as_ref().map(ToString::to_string);
    let message = format!("SA settings of {}: {what}", subject.as_deref().unwrap_or("the node"));
    Event::new(kind, subject.unwrap_or_default(), message)
}
