//! The SQLite database: what operators asked for, and the history of what happened.
//!
//! One connection writes, and every commit reaches the disk before it returns. Reads have their own
//! connections, which the write-ahead log lets run beside it.

mod audit;
pub(crate) mod connections;
mod error;
pub(crate) mod events;
pub(crate) mod listeners;
mod metrics;
mod paths;
pub(crate) mod peers;
mod progress;
mod sa;
#[cfg(test)]
pub(crate) mod tests;

use std::{
    ops::{Deref, DerefMut},
    path::Path,
    sync::Arc,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use anyhow::{Context, ensure};
pub(crate) use error::StoreError;
use metrics::{Kind, Write, Writes};
pub(crate) use sa::peek_sa_overrides;
use sqlx::{
    ConnectOptions, Connection, Row, Sqlite, SqliteConnection, SqlitePool,
    migrate::Migrator,
    sqlite::{
        SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteRow, SqliteSynchronous,
    },
};
use tokio::sync::{Mutex, watch};

use crate::{
    VERSION,
    config::Settings,
    events::Event,
    telemetry::{Metrics, context},
};

pub(crate) const FILE_NAME: &str = "weft.db";
/// Each is a thread with a page cache. They are opened when first needed.
const MAX_READERS: u32 = 4;
/// How long anything waits for its turn at the database.
const WAIT_LIMIT: Duration = Duration::from_secs(30);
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
    latest_event: watch::Sender<u64>,
    run: u32,
    settings: watch::Receiver<Arc<Settings>>,
    metrics: Metrics,
    writes: Writes,
}

impl Store {
    /// Opens or creates the database in the state folder, which the caller has locked.
    pub(crate) async fn open(
        settings: watch::Receiver<Arc<Settings>>,
        metrics: Metrics,
    ) -> anyhow::Result<Self> {
        let path = settings.borrow().state_dir.value.join(FILE_NAME);
        let options = SqliteConnectOptions::new().filename(&path).disable_statement_logging();
        let read_only = options.clone().read_only(true);
        let writable = options
            .create_if_missing(true)
            .journal_mode(SqliteJournalMode::Wal)
            .synchronous(SqliteSynchronous::Full);
        let progress = progress::Progress::new();
        let writer = progress.follow(pool(1)).connect_lazy_with(writable);
        let (run, latest_event) = prepare(&path, &read_only, &writer)
            .await
            .with_context(|| format!("cannot open the database {}", path.display()))?;
        let writes = Writes::export(&metrics, &settings.borrow().state_dir.value)?;
        Ok(Self(Arc::new(Shared {
            writer,
            progress,
            readers: pool(MAX_READERS).connect_lazy_with(read_only),
            turn: Arc::default(),
            latest_event: watch::Sender::new(latest_event),
            run,
            settings,
            metrics,
            writes,
        })))
    }

    /// Which start of a daemon on this database this is, from 1. No two starts share a number.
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
        Ok(self.0.writer.begin_with("BEGIN IMMEDIATE").await?)
    }

    /// Lets the change under way finish, and refuses later ones.
    pub(crate) async fn close(&self) {
        let _turn = self.0.turn.lock().await;
        // The last connection to close folds the log into the file, which only the writer can do.
        self.0.readers.close().await;
        self.0.writer.close().await;
    }
}

/// The right to change intent, which [`Store::change`] gives to one task at a time.
pub(crate) struct Change(Store);

impl Change {
    /// Begins the change's transaction. History waits while it is open, so keep it short.
    pub(crate) async fn begin(&self) -> Result<Transaction, StoreError> {
        let store = self.0.clone();
        let write = store.0.writes.begin(Kind::Intent);
        Ok(Transaction { inner: store.begin_history().await?, store, write })
    }
}

/// Writes that take effect together with the event that describes them, or not at all.
pub(crate) struct Transaction {
    inner: sqlx::Transaction<'static, Sqlite>,
    store: Store,
    write: Write,
}

impl Transaction {
    /// Ends a change that turns out to have nothing to write. Dropping it counts as a failure.
    pub(crate) fn abandon(self) {
        self.write.abandon();
    }

    /// Returns once the writes, `event` and the call's audit record are on the disk.
    pub(crate) async fn commit(self, event: Event) -> Result<(), StoreError> {
        self.commit_all(&[event]).await
    }

    /// The same, for several changes that are made together.
    pub(crate) async fn commit_all(mut self, events: &[Event]) -> Result<(), StoreError> {
        let audited = crate::audit::current().map(|change| (change.success(), change));
        if let Some((entry, _)) = &audited {
            self.store.insert_audit(&mut self.inner, std::slice::from_ref(entry)).await?;
        }
        self.store.commit_events(self.inner, events).await?;
        self.write.succeed();
        for event in events {
            self.store.0.metrics.count_event(&event.kind);
            event.log();
        }
        if let Some((entry, change)) = &audited {
            change.committed(entry);
        }
        Ok(())
    }
}

impl Deref for Transaction {
    type Target = SqliteConnection;

    fn deref(&self) -> &SqliteConnection {
        &self.inner
    }
}

impl DerefMut for Transaction {
    fn deref_mut(&mut self) -> &mut SqliteConnection {
        &mut self.inner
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

fn pool(size: u32) -> SqlitePoolOptions {
    // With no lifetimes to enforce, the pool runs no timer.
    SqlitePoolOptions::new()
        .max_connections(size)
        .acquire_timeout(WAIT_LIMIT)
        .idle_timeout(None)
        .max_lifetime(None)
        .test_before_acquire(false)
}

/// Migrates the file and counts this run, in one commit. Gives the run and the latest event.
async fn prepare(
    path: &Path,
    read_only: &SqliteConnectOptions,
    writer: &SqlitePool,
) -> anyhow::Result<(u32, u64)> {
    let mut migrator = sqlx::migrate!();
    // After a rollback, the file has migrations that this version does not know.
    migrator.set_ignore_missing(true);
    // SQLite leaves a journal only when it was killed while creating the file. There is no data
    // to protect then, and only a writer can clear it.
    if path.exists() && !path.with_extension("db-journal").exists() {
        refuse_newer_format(read_only, &migrator).await?;
    }

    let mut transaction = writer.begin_with("BEGIN IMMEDIATE").await.map_err(StoreError::from)?;
    migrator.run(&mut *transaction).await.map_err(|error| anyhow::anyhow!("{error}"))?;
    let run =
        sqlx::query_scalar("UPDATE meta SET value = value + 1 WHERE key = 'run' RETURNING value")
            .fetch_one(&mut *transaction)
            .await
            .map_err(StoreError::from)?;
    let latest_event = *events::stored_range(&mut transaction).await?.end();
    transaction.commit().await.map_err(StoreError::from)?;
    Ok((run, latest_event))
}

/// The file's `user_version` is the number of the migration that a reader must know.
async fn refuse_newer_format(
    read_only: &SqliteConnectOptions,
    migrator: &Migrator,
) -> anyhow::Result<()> {
    let read_version = async {
        let mut connection = read_only.connect().await?;
        let version = sqlx::query_scalar("PRAGMA user_version").fetch_one(&mut connection).await;
        connection.close().await?;
        version
    };
    let needed: i64 = read_version.await.map_err(StoreError::from)?;
    let known = migrator.iter().map(|migration| migration.version).max().unwrap_or(0);
    ensure!(
        needed <= known,
        "a newer weftd moved it to format {needed}, and weftd {VERSION} reads up to {known}; \
         upgrade weftd, restore a backup, or use another --state-dir"
    );
    Ok(())
}
