//! The warm start: keeps a copy of each port's path cache on disk, and loads it once the port is up.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use parking_lot::Mutex;
use tokio::{
    sync::{self, Notify},
    time::{sleep, timeout},
};
use weft::{
    PortName,
    sa::{Port, Sa},
};
use weft_base::{
    events::Event,
    feature::Context,
    settings::Live,
    store::{Change, StoreError},
    text::counted,
};

use super::{
    PathEvent, Settings,
    filter::Filter,
    ports::poll_interval,
    snapshot_table::{
        WRITES, delete_path_snapshots, path_batch, prune_path_batches, put_path_batch,
        trim_path_batches,
    },
};

/// About 330 KiB. An API write waits behind one batch at most.
const BATCH: usize = 4096;
/// An unchanged cache is still saved this often, so that its snapshot is not pruned.
const RENEWAL: Duration = Duration::from_secs(86_400);
/// By then the fabric has probably changed, or the port is gone.
///
/// Limit (Paths): Age of an unused snapshot of the cache.
/// Past it: The snapshot is deleted.
const MAX_AGE: Duration = Duration::from_secs(7 * 86_400);
/// How long a flush waits for a batch to be written, or for a port to be restored.
const TURN_LIMIT: Duration = Duration::from_secs(20);

/// Every port's snapshot. It is cheap to clone.
#[derive(Clone)]
pub(crate) struct Snapshots(Arc<Shared>);

struct Shared {
    engines: Sa,
    context: Context,
    settings: Live<Settings>,
    /// Held while paths move between a cache and the disk, where a flush would miss them.
    turn: Arc<sync::Mutex<()>>,
    /// The restored ports. Saving any other would overwrite a snapshot that is not loaded yet.
    ports: Mutex<BTreeMap<PortName, Saved>>,
    flushed: Notify,
}

/// What the disk holds of one port.
#[derive(Clone, Copy)]
struct Saved {
    /// The cache version on disk. `None` if the snapshot may differ from the cache.
    version: Option<u64>,
    paths: usize,
    /// The last attempt to save, or `None` to save at once.
    time: Option<Instant>,
}

impl Snapshots {
    pub(super) fn new(engines: Sa, context: Context, settings: Live<Settings>) -> Self {
        context.store.expect_writes(WRITES);
        let (turn, ports, flushed) = Default::default();
        Self(Arc::new(Shared { engines, context, settings, turn, ports, flushed }))
    }

    /// How many paths the port's snapshot holds.
    pub(super) fn saved_paths(&self, port: &Port) -> usize {
        self.saved(port).map_or(0, |saved| saved.paths)
    }

    /// Permanently drops the matching paths, and returns their number.
    ///
    /// A snapshot may hold paths that its cache has since corrected or evicted, so the filtered ports'
    /// snapshots are deleted whole. The remaining paths are saved again straight after.
    pub(crate) async fn flush(&self, filter: Filter) -> Result<usize, StoreError> {
        let turn = timeout(TURN_LIMIT, self.0.turn.clone().lock_owned());
        let (turn, shared) = (turn.await.map_err(|_| StoreError::Busy)?, self.0.clone());
        let flush = |change: Change| async move {
            let _turn = turn;
            let ports = filter.ports(&shared.engines);
            let subject = filter.port.as_ref().map(PortName::to_string).unwrap_or_default();
            let count = ports.iter().map(|port| filter.count(port)).sum();
            let message = format!("flushed {} {filter}", paths(count));
            let event = Event::new(PathEvent::Flushed, subject, message);
            // Delete from the disk first, so that a failed flush drops nothing.
            let mut transaction = change.begin().await?;
            delete_path_snapshots(&mut transaction, filter.port.as_ref()).await?;
            transaction.commit(event).await?;
            let count = ports.iter().map(|port| port.flush(|path| filter.matches(path))).sum();
            for port in ports {
                if let Some(saved) = shared.ports.lock().get_mut(port.name()) {
                    *saved = Saved { version: None, paths: 0, time: None };
                }
            }
            shared.flushed.notify_one();
            Ok(count)
        };
        self.0.context.store.change(flush).await
    }

    /// Restores and saves until the daemon stops, and then saves once more.
    pub(super) async fn run(&self) {
        let (mut settings, stopping) = (self.0.settings.clone(), &self.0.context.stopping);
        let mut pruned: Option<(Instant, bool)> = None;
        loop {
            let last = stopping.is_cancelled();
            let interval = settings.latest().path_cache_snapshot_interval.value;
            let on = interval.is_some();
            if pruned.is_none_or(|(time, was_on)| was_on != on || time.elapsed() >= RENEWAL) {
                self.prune(on).await;
                pruned = Some((Instant::now(), on));
            }
            let ports = self.0.engines.ports();
            if let Some(interval) = interval {
                for port in &ports {
                    self.tend(port, if last { Duration::ZERO } else { interval }).await;
                }
            }
            if last {
                return;
            }
            tokio::select! {
                () = stopping.cancelled() => {}
                () = self.0.flushed.notified() => {}
                _ = settings.reloaded() => {}
                () = sleep(poll_interval(&ports)) => {}
            }
        }
    }

    /// Removes what is too old, or everything when snapshots are off.
    async fn prune(&self, on: bool) {
        if !on {
            self.0.ports.lock().clear();
        }
        let before = on.then(|| SystemTime::now() - MAX_AGE);
        if let Err(error) = prune_path_batches(&self.0.context.store, before).await {
            tracing::warn!("old path snapshots could not be removed: {error}");
        }
    }

    async fn tend(&self, port: &Port, interval: Duration) {
        let status = port.status();
        let outcome = match self.saved(port) {
            None if status.problem.is_none() && status.lid.0 != 0 => {
                self.restore(port).await.map_err(|error| ("loaded", error))
            }
            Some(saved) if saved.is_due(status.cache.version, interval) => {
                self.save(port, status.cache.version).await.map_err(|error| ("saved", error))
            }
            _ => Ok(()),
        };
        if let Err((verb, error)) = outcome {
            let name = port.name().to_string();
            let message = format!("the path snapshot of {name} could not be {verb}: {error}");
            self.0.context.events.record(PathEvent::SnapshotFailed, name, message);
        }
    }

    async fn restore(&self, port: &Port) -> Result<(), StoreError> {
        let Context { store, events, stopping, .. } = &self.0.context;
        let _turn = self.0.turn.lock().await;
        let mut saved = Saved { version: None, paths: 0, time: Some(Instant::now()) };
        // A failure is not tried again: the next save replaces what could not be read.
        self.put_saved(port, saved);
        let (mut after, mut restored) = (None, 0);
        while let Some((number, batch)) = path_batch(store, port, after).await? {
            if stopping.is_cancelled() {
                self.0.ports.lock().remove(port.name());
                return Ok(());
            }
            (after, saved.paths) = (Some(number), saved.paths + batch.len());
            restored += port.restore(batch);
        }
        self.put_saved(port, saved);
        if saved.paths > 0 {
            let name = port.name().to_string();
            let message =
                format!("restored {restored} of the {} saved for {name}", paths(saved.paths));
            events.record(PathEvent::Restored, name, message);
        }
        Ok(())
    }

    /// Overwrites the snapshot batch by batch. An interruption leaves some old batches after the new.
    async fn save(&self, port: &Port, version: u64) -> Result<(), StoreError> {
        let store = &self.0.context.store;
        let time = Some(Instant::now());
        self.put_saved(port, Saved { version: None, paths: self.saved_paths(port), time });
        let (mut start, mut batches, mut paths) = (Some(0), 0, 0);
        loop {
            let _turn = self.0.turn.lock().await;
            if self.saved(port).is_none_or(|saved| saved.time != time) {
                // A flush has deleted the batches so far, and has asked for a fresh start.
                return Ok(());
            }
            let (batch, next) = start.map(|at| port.cached_paths(at, BATCH)).unwrap_or_default();
            if batch.is_empty() {
                trim_path_batches(store, port, batches).await?;
                self.put_saved(port, Saved { version: Some(version), paths, time });
                return Ok(());
            }
            put_path_batch(store, port, batches, &batch).await?;
            (start, batches, paths) = (next, batches + 1, paths + batch.len());
        }
    }

    fn saved(&self, port: &Port) -> Option<Saved> {
        self.0.ports.lock().get(port.name()).copied()
    }

    fn put_saved(&self, port: &Port, saved: Saved) {
        self.0.ports.lock().insert(port.name().clone(), saved);
    }
}

impl Saved {
    fn is_due(self, version: u64, interval: Duration) -> bool {
        let wait = if self.version == Some(version) { RENEWAL } else { interval };
        self.time.is_none_or(|time| time.elapsed() >= wait)
    }
}

fn paths(count: usize) -> String {
    counted(count as u64, "path")
}
