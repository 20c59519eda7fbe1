//! Writes ended connections to the database in batches, without ever holding the worker up.

use std::{sync::Arc, time::Duration};

use prometheus::IntCounter;
use tokio::{
    sync::{mpsc, watch},
    time::sleep,
};
use tokio_util::task::TaskTracker;
use weft::ConnectionInfo;

use super::convert;
use crate::{
    config::Settings,
    daemon::Daemon,
    events::Severity,
    store::{MAX_BATCH, connections::EndedConnection},
};

/// Holds a whole launch's connections ending at once. It takes memory only as it fills.
const MAX_QUEUED: usize = 65_536;
/// How long a connection waits for others to share its commit. The worker shows it meanwhile.
const LINGER: Duration = Duration::from_millis(100);

/// Dropping it lets the writer finish what is queued, and stop.
pub(super) struct Writer {
    queue: mpsc::Sender<EndedConnection>,
    dropped: IntCounter,
    settings: watch::Receiver<Arc<Settings>>,
}

impl Writer {
    pub(super) fn start(daemon: &Daemon, tasks: &TaskTracker) -> prometheus::Result<Self> {
        let help = "Ended connections that are missing from the history, because weftd fell behind or the database failed.";
        let dropped =
            daemon.metrics.register(IntCounter::new("weft_history_dropped_total", help)?)?;
        let (queue, queued) = mpsc::channel(MAX_QUEUED);
        tasks.spawn(write(daemon.clone(), queued, dropped.clone()));
        Ok(Self { queue, dropped, settings: daemon.settings.clone() })
    }

    /// Counts connections that ended and will never be added.
    pub(super) fn count_missing(&self, count: u64) {
        self.dropped.inc_by(count);
    }

    pub(super) fn add(&self, info: &ConnectionInfo) {
        if self.settings.borrow().history_max_connections.value == 0 {
            return;
        }
        let ended = EndedConnection {
            id: info.id,
            peer_ip: info.peer.ip(),
            record: convert::connection(info),
        };
        if self.queue.try_send(ended).is_err() {
            self.dropped.inc();
        }
    }
}

async fn write(daemon: Daemon, mut queued: mpsc::Receiver<EndedConnection>, dropped: IntCounter) {
    let mut batch = Vec::new();
    while queued.recv_many(&mut batch, MAX_BATCH).await > 0 {
        if let Err(error) = daemon.store.append_connections(&batch).await {
            dropped.inc_by(batch.len() as u64);
            let message = format!("{} ended connections could not be stored: {error}", batch.len());
            daemon.events.record(Severity::Error, "history.dropped", "", message);
        }
        batch.clear();
        if queued.len() < MAX_BATCH && !queued.is_closed() {
            sleep(LINGER).await;
        }
    }
}
