//! The SQLite database: what operators asked for, and the history of what happened.
//!
//! One connection writes, and every commit reaches the disk before it returns. Reads have their own
//! connections, which the write-ahead log lets run beside it.

mod audit;
mod backup;
mod change;
pub(crate) mod connections;
mod error;
pub(crate) mod events;
mod faults;
mod inspect;
pub(crate) mod listeners;
mod metrics;
mod open;
mod paths;
pub(crate) mod peers;
mod progress;
mod runs;
mod sa;
#[cfg(test)]
pub(crate) mod tests;

use std::{
    io,
    path::PathBuf,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicI64, Ordering},
    },
    time::{Duration, SystemTime, UNIX_EPOCH},
};

pub(crate) use backup::Backup;
pub(crate) use change::{Change, Transaction};
pub(crate) use error::StoreError;
pub(crate) use faults::report_faults;
use metrics::{Kind, Writes};
use runs::{Ending, Run};
pub(crate) use sa::peek_sa_overrides;
use sqlx::{ConnectOptions, Row, Sqlite, SqliteConnection, SqlitePool, sqlite::SqliteRow};
use tokio::sync::{Mutex, watch};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{
    config::Settings,
    process,
    telemetry::{Metrics, context},
};

pub(crate) const FILE_NAME: &str = "weft.db";
/// A disk with less counts as full. SQLite's log alone grows to 4 MiB between checkpoints.
pub(crate) const LEAST_ROOM: u64 = 8 << 20;
/// How long anything waits for its turn at the database: less than weftctl waits for the answer.
const WAIT_LIMIT: Duration = Duration::from_secs(20);
/// How long a write waits for another program's lock.
const LOCK_WAIT: Duration = Duration::from_secs(5);
/// After a history's limit is lowered a long way, each commit removes this much of the excess, so that no
/// single one holds the database for long.
const MAX_PRUNED_AT_ONCE: u64 = 10_000;
/// The most rows of history in one commit. A change waits for the commit that is under way.
pub(crate) const MAX_BATCH: usize = 256;

/// The open database. It is cheap to clone.
#[derive(Clone)]
pub(crate) struct Store(Arc<Shared>);

struct Shared {
    writer: SqlitePool,
    progress: progress::Progress,
    readers: SqlitePool,
    /// Held for the whole of a change, which is more than its transaction.
    turn: Arc<Mutex<()>>,
    backup_turn: Arc<Mutex<()>>,
    /// Tasks that read the whole file. `closing` interrupts them.
    long_reads: TaskTracker,
    closing: CancellationToken,
    latest_event: watch::Sender<u64>,
    /// The position up to which only failed connections remain.
    pruned_connections: AtomicI64,
    run: u32,
    /// After a start on a full disk, until the first write.
    run_is_unsaved: AtomicBool,
    /// The run before this one, if it did not close the database.
    unclean_run: Option<u32>,
    has_unchecked_history: bool,
    /// Once it is set, nothing is written.
    damage: OnceLock<String>,
    /// From a write that found no room, until the disk has some.
    is_full: watch::Sender<bool>,
    is_stalled: AtomicBool,
    folder: PathBuf,
    settings: watch::Receiver<Arc<Settings>>,
    metrics: Metrics,
    writes: Writes,
}

impl Store {
    /// Which start of a daemon in this state folder this is, from 1. No two starts share a number.
    pub(crate) fn run(&self) -> u32 {
        self.0.run
    }

    /// Connections for queries, which see every commit and wait for none.
    pub(crate) fn readers(&self) -> &SqlitePool {
        &self.0.readers
    }

    /// Makes a change to what operators asked for. Changes run one at a time, each on its own task:
    /// if the caller goes away, `work` either never starts or runs to its end.
    ///
    /// `work` can act before and after its transaction, such as to bind a port and then admit.
    pub(crate) async fn change<T, E, F>(&self, work: impl FnOnce(Change) -> F) -> Result<T, E>
    where
        F: Future<Output = Result<T, E>> + Send + 'static,
        T: Send + 'static,
        E: From<StoreError> + Send + 'static,
    {
        let turn = tokio::time::timeout(WAIT_LIMIT, self.0.turn.clone().lock_owned());
        let turn = turn.await.map_err(|_| StoreError::Busy)?;
        if self.0.writer.is_closed() {
            return Err(StoreError::Closed.into());
        }
        let work = context::within(context::current(), work(Change(self.clone())));
        let work = crate::audit::within(crate::audit::current(), work);
        let task = tokio::spawn(async move {
            let _turn = turn;
            work.await
        });
        task.await.map_err(|_| StoreError::Interrupted)?
    }

    /// Begins a transaction for a batch of history. Intent goes through [`Store::change`].
    pub(crate) async fn begin_history(
        &self,
    ) -> Result<sqlx::Transaction<'static, Sqlite>, StoreError> {
        self.noting_full(async { Ok(self.writer().await?.begin_with("BEGIN IMMEDIATE").await?) })
            .await
    }

    /// Lets the change under way finish, and refuses later ones.
    pub(crate) async fn close(&self) {
        self.0.closing.cancel();
        let _turn = self.0.turn.lock().await;
        // The last connection to close folds the log into the file, which only the writer can do.
        self.0.long_reads.close();
        self.0.long_reads.wait().await;
        self.0.readers.close().await;
        self.0.writer.close().await;
        if self.damage().is_none() {
            self.record_run(Ending::Stopped).await;
        }
    }

    async fn writer(&self) -> Result<&SqlitePool, StoreError> {
        if self.damage().is_some() {
            return Err(StoreError::Damaged);
        }
        if self.0.run_is_unsaved.load(Ordering::Relaxed) {
            open::save_run(&self.0.writer, self.0.run).await?;
            self.0.run_is_unsaved.store(false, Ordering::Relaxed);
        }
        Ok(&self.0.writer)
    }

    /// Runs a write of history, and counts it.
    async fn observe<T>(
        &self,
        kind: Kind,
        work: impl Future<Output = Result<T, StoreError>>,
    ) -> Result<T, StoreError> {
        let write = self.0.writes.begin(kind);
        self.noting_full(work).await.inspect(|_| write.succeed())
    }

    async fn noting_full<T>(
        &self,
        write: impl Future<Output = Result<T, StoreError>>,
    ) -> Result<T, StoreError> {
        let outcome = write.await;
        if let Err(StoreError::Full) = outcome {
            self.0.is_full.send_replace(true);
        }
        outcome
    }

    /// A reader outside the pool, whose statements fail once `stop` is cancelled.
    async fn connect_for_long_read(
        &self,
        stop: CancellationToken,
    ) -> Result<SqliteConnection, StoreError> {
        const STEPS_BETWEEN_LOOKS: i32 = 1000;
        let options = self.0.readers.connect_options();
        let mut reader = options.connect().await?;
        let goes_on = move || !stop.is_cancelled();
        reader.lock_handle().await?.set_progress_handler(STEPS_BETWEEN_LOOKS, goes_on);
        Ok(reader)
    }

    async fn free_bytes(&self) -> io::Result<u64> {
        let folder = self.0.folder.clone();
        tokio::task::spawn_blocking(move || process::free_bytes(&folder)).await?
    }

    async fn record_run(&self, ending: Ending) {
        runs::record(&self.0.folder, Run { number: self.0.run, ending }).await;
    }
}

/// A time as the database holds it: nanoseconds since the Unix epoch.
pub(crate) fn time_to_sql(time: SystemTime) -> i64 {
    let since_epoch = time.duration_since(UNIX_EPOCH).unwrap_or_default();
    since_epoch.as_nanos().try_into().unwrap_or(i64::MAX)
}

pub(crate) fn time_from_sql(nanoseconds: i64) -> SystemTime {
    UNIX_EPOCH + Duration::from_nanos(nanoseconds.try_into().unwrap_or(0))
}

fn to_sql(number: u64) -> i64 {
    number.try_into().unwrap_or(i64::MAX)
}

/// Whether to keep an insert of so many rows prepared. Each size is another statement, and all of
/// them would crowd the cache.
fn is_common(rows: usize) -> bool {
    rows == 1 || rows == MAX_BATCH
}

/// The protobuf message in a row's `record`.
fn decode_record<M: prost::Message + Default>(row: &SqliteRow) -> sqlx::Result<M> {
    M::decode(row.try_get::<&[u8], _>("record")?).map_err(|error| sqlx::Error::Decode(error.into()))
}
