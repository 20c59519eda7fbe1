//! The SQLite database: what operators asked for, and the history of what happened.
//!
//! One connection writes, and every commit reaches the disk before it returns. Reads have their own
//! connections, which the write-ahead log lets run beside it.

mod audit;
mod backup;
mod change;
mod error;
pub mod events;
mod faults;
mod inspect;
pub(crate) mod metrics;
mod open;
mod progress;
mod runs;
#[cfg(test)]
mod tests;
mod writers;

use std::{
    io,
    ops::RangeInclusive,
    path::PathBuf,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use sqlx::{
    ConnectOptions, Row, Sqlite, SqliteConnection, SqlitePool, migrate::Migrator, sqlite::SqliteRow,
};
use tokio::sync::{Mutex, watch};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use self::{
    metrics::Writes,
    runs::{Ending, Run},
};
use crate::{
    events::Events,
    settings::{Live, parse},
    telemetry::context,
};

pub(crate) use self::faults::StoreEvent;
pub use self::{
    backup::Backup,
    change::{Change, Transaction},
    error::StoreError,
    inspect::peek,
    writers::Writers,
};

pub const FILE_NAME: &str = "weft.db";
/// A disk with less free space counts as full. SQLite's log alone grows to 4 MiB between checkpoints.
pub const LEAST_ROOM: u64 = 8 << 20;
/// This is shorter than weftctl's timeout.
///
/// Limit (The database): Time that a call waits for the database.
/// Past it: `DATABASE_BUSY`
const WAIT_LIMIT: Duration = Duration::from_secs(20);
/// Limit (The database): Time that a write waits for another program's lock on the database.
/// Past it: `DATABASE_BUSY`
const LOCK_WAIT: Duration = Duration::from_secs(5);
/// The most rows that one commit prunes, so that lowering a history limit does not block the database.
pub const MAX_PRUNED_AT_ONCE: u64 = 10_000;
pub const HISTORY_ROWS: RangeInclusive<u32> = 1..=100_000_000;
/// The most rows of history in one commit. A change waits for the commit that is under way.
pub const MAX_BATCH: usize = 256;

crate::settings! {
    pub struct Settings {
        /// How many events the database keeps.
        "history.max_events" => history_max_events: u32 = "100000", parse::integer(HISTORY_ROWS), OnReload;
        /// How many [audit records](../security.md#the-audit) it keeps for each permission, and for
        /// refusals.
        "history.max_audit_records" => history_max_audit_records: u32 = "20000", parse::integer(HISTORY_ROWS), OnReload;
    }
}

/// What a service adds to the tables of events and audit records, which are migrations 1 and 7.
pub struct Schema {
    pub migrations: Migrator,
    /// The service's history tables, which are too large to check against their indexes at each start.
    pub history: &'static [&'static str],
    /// Runs on the copy that a backup makes.
    pub after_backup: &'static str,
}

/// The open database. It is cheap to clone.
#[derive(Clone)]
pub struct Store(Arc<Shared>);

struct Shared {
    writer: SqlitePool,
    write_begun: watch::Sender<()>,
    readers: SqlitePool,
    /// Held for the whole of a change, which is more than its transaction.
    turn: Arc<Mutex<()>>,
    backup_turn: Arc<Mutex<()>>,
    /// Tasks that read the whole file. `closing` interrupts them.
    long_reads: TaskTracker,
    closing: CancellationToken,
    latest_event: watch::Sender<u64>,
    run: u32,
    /// Set after a start on a full disk, until the first write.
    run_is_unsaved: AtomicBool,
    /// The previous run, if it did not close the database.
    unclean_run: Option<u32>,
    has_unchecked_history: bool,
    /// Once this is set, nothing is written.
    damage: OnceLock<String>,
    /// Set when a write finds the disk full, until there is space again.
    is_full: watch::Sender<bool>,
    is_stalled: AtomicBool,
    folder: PathBuf,
    settings: Live<Settings>,
    schema: &'static Schema,
    events: Events,
    writes: Writes,
}

impl Store {
    /// This start's number in the state folder, from 1. No two starts share one.
    pub fn run(&self) -> u32 {
        self.0.run
    }

    pub fn folder(&self) -> &std::path::Path {
        &self.0.folder
    }

    /// Connections for queries, which see every commit and wait for none.
    pub fn readers(&self) -> &SqlitePool {
        &self.0.readers
    }

    /// Makes a change to what operators asked for. Changes run one at a time, each on its own task:
    /// if the caller goes away, `work` either never starts or runs to its end.
    ///
    /// `work` can act before and after its transaction, such as to bind a port and then admit.
    pub async fn change<T, E, F>(&self, work: impl FnOnce(Change) -> F) -> Result<T, E>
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
    pub async fn begin_history(&self) -> Result<sqlx::Transaction<'static, Sqlite>, StoreError> {
        self.noting_full(async { Ok(self.writer().await?.begin_with("BEGIN IMMEDIATE").await?) })
            .await
    }

    /// Lets the change under way finish, and refuses later ones.
    pub async fn close(&self) {
        self.0.closing.cancel();
        let _turn = self.0.turn.lock().await;
        // The writer closes last, since the last connection checkpoints the log and readers cannot.
        self.0.long_reads.close();
        self.0.long_reads.wait().await;
        self.0.readers.close().await;
        self.0.writer.close().await;
        if self.damage().is_none() {
            self.record_run(Ending::Stopped).await;
        }
    }

    /// The connection that writes, for a single statement of history.
    pub async fn writer(&self) -> Result<&SqlitePool, StoreError> {
        if self.damage().is_some() {
            return Err(StoreError::Damaged);
        }
        if self.0.run_is_unsaved.load(Ordering::Relaxed) {
            open::save_run(&self.0.writer, self.0.run).await?;
            self.0.run_is_unsaved.store(false, Ordering::Relaxed);
        }
        Ok(&self.0.writer)
    }

    /// Exports the metrics for a `kind` of write before the first one happens.
    pub fn expect_writes(&self, kind: &'static str) {
        self.0.writes.begin(kind).abandon();
    }

    /// Runs a write of history, and counts it under `kind`.
    pub async fn observe<T>(
        &self,
        kind: &'static str,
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
        tokio::task::spawn_blocking(move || weft_host::process::free_bytes(&folder)).await?
    }

    async fn record_run(&self, ending: Ending) {
        runs::record(&self.0.folder, Run { number: self.0.run, ending }).await;
    }
}

/// A time as the database holds it: nanoseconds since the Unix epoch.
pub fn time_to_sql(time: SystemTime) -> i64 {
    let since_epoch = time.duration_since(UNIX_EPOCH).unwrap_or_default();
    since_epoch.as_nanos().try_into().unwrap_or(i64::MAX)
}

pub fn time_from_sql(nanoseconds: i64) -> SystemTime {
    UNIX_EPOCH + Duration::from_nanos(nanoseconds.try_into().unwrap_or(0))
}

pub fn to_sql(number: u64) -> i64 {
    number.try_into().unwrap_or(i64::MAX)
}

/// Whether to cache the prepared insert for this row count. Caching every count would fill the cache.
pub fn is_common(rows: usize) -> bool {
    rows == 1 || rows == MAX_BATCH
}

/// The protobuf message in a row's `record`.
pub fn decode_record<M: prost::Message + Default>(row: &SqliteRow) -> sqlx::Result<M> {
    M::decode(row.try_get::<&[u8], _>("record")?).map_err(|error| sqlx::Error::Decode(error.into()))
}
