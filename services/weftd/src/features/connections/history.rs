//! Writes ended connections to the database in batches, without ever holding the worker up.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use prometheus::IntCounter;
use tokio::{
    sync::{Notify, mpsc},
    time::{Instant, sleep, sleep_until},
};
use weft::{ConnectionInfo, Id};
use weft_base::{feature::Context, metrics, store::MAX_BATCH};

use super::{
    ConnectionEvent, Connections, convert, observer,
    open::{LOOK_INTERVAL, OpenConnections},
    table::{ConnectionTable, EndedConnection},
};

/// Holds a whole launch's connections ending at once. Memory is allocated only as the queue fills.
///
/// Limit (The database): Connection records queued for writing.
/// Past it: Further records are dropped, and counted.
const MAX_QUEUED: usize = 65_536;
/// How long a record waits for others to share its commit. The worker still lists it meanwhile.
const LINGER: Duration = Duration::from_millis(100);

metrics! {
    /// Ended connections that could not be stored.
    HISTORY_DROPPED: counter "weft_history_dropped_total" [];
}

/// One queue has both kinds, so that a record is stored before it is changed.
enum Queued {
    Ended(Box<EndedConnection>),
    Emptied(Id),
}

/// Dropping this lets the writer task finish the queue, and stop.
pub(super) struct Writer {
    queue: mpsc::Sender<Queued>,
    /// Says that the open connections may have changed.
    changed: Arc<Notify>,
    dropped: IntCounter,
    table: ConnectionTable,
}

impl Writer {
    /// First stores the connections that a crash ended, and reports the messages lost with them.
    pub(super) async fn start(connections: &Connections) -> prometheus::Result<Self> {
        let Connections { context, dataplane, table, recorders, .. } = connections;
        match table.end_open_connections(SystemTime::now()).await {
            Ok(lost) => {
                for (id, count) in lost {
                    observer::record_lost_in_crash(&context.events, id, count);
                }
            }
            Err(error) => {
                let message = format!(
                    "the connections that were open at the last crash will be missing from the \
                     history until the next start: {error}"
                );
                context.events.record(ConnectionEvent::HistoryDropped, "", message);
            }
        }
        let dropped = context.metrics.counter(HISTORY_DROPPED)?;
        let (queue, queued) = mpsc::channel(MAX_QUEUED);
        let open = OpenConnections::new(dataplane.worker.clone(), table.clone());
        let changed = Arc::<Notify>::default();
        recorders.spawn(write(context.clone(), queued, open, changed.clone(), dropped.clone()));
        Ok(Self { queue, changed, dropped, table: table.clone() })
    }

    /// Counts connections that ended and will never be added.
    pub(super) fn count_missing(&self, count: u64) {
        self.dropped.inc_by(count);
        self.note_change();
    }

    /// A connection has been established, or has ended without reaching the history.
    pub(super) fn note_change(&self) {
        self.changed.notify_one();
    }

    pub(super) fn add(&self, info: &ConnectionInfo) {
        if !self.table.is_kept() {
            return self.note_change();
        }
        let record = convert::connection(info);
        let ended = EndedConnection { id: info.id, peer_ip: info.peer.ip(), record };
        if self.queue.try_send(Queued::Ended(Box::new(ended))).is_err() {
            self.count_missing(1);
        }
    }

    /// An ended connection no longer has the unread messages that its record counts.
    pub(super) fn note_emptied(&self, id: Id) {
        // If the queue is full, the record keeps the unread count from when the connection ended.
        if self.table.is_kept() {
            let _ = self.queue.try_send(Queued::Emptied(id));
        }
    }
}

async fn write(
    context: Context,
    mut queued: mpsc::Receiver<Queued>,
    mut open: OpenConnections,
    changed: Arc<Notify>,
    dropped: IntCounter,
) {
    let (mut batch, mut next_look) = (Vec::new(), None);
    loop {
        tokio::select! {
            biased;
            () = changed.notified(), if next_look.is_none() => {
                next_look = Some(Instant::now() + LOOK_INTERVAL);
            }
            () = sleep_until(next_look.unwrap_or_else(Instant::now)), if next_look.is_some() => {
                let looked = if open.table.is_kept() { open.look().await } else { open.clear().await.map(|()| false) };
                // The store counts a failed write, and the next scan retries it.
                next_look = looked.unwrap_or(true).then(|| Instant::now() + LOOK_INTERVAL);
            }
            count = queued.recv_many(&mut batch, MAX_BATCH) => {
                if count == 0 {
                    break;
                }
                let (ended, emptied) = split(&mut batch);
                if !ended.is_empty() && let Err(error) = open.end(&ended).await {
                    let count = ended.len();
                    dropped.inc_by(count as u64);
                    let message = format!("{count} ended connections could not be stored: {error}");
                    context.events.record(ConnectionEvent::HistoryDropped, "", message);
                    changed.notify_one();
                }
                if let Err(error) = open.empty(emptied).await {
                    tracing::warn!("the history counts some messages as unread that are not: {error}");
                }
                if queued.len() < MAX_BATCH && !queued.is_closed() {
                    sleep(LINGER).await;
                }
            }
        }
    }
    if let Err(error) = open.clear().await {
        tracing::warn!("the history may blame a crash for the end of some connections: {error}");
    }
}

fn split(batch: &mut Vec<Queued>) -> (Vec<EndedConnection>, Vec<Id>) {
    let (mut ended, mut emptied) = (Vec::new(), Vec::new());
    for queued in batch.drain(..) {
        match queued {
            Queued::Ended(connection) => ended.push(*connection),
            Queued::Emptied(id) => emptied.push(id),
        }
    }
    (ended, emptied)
}
