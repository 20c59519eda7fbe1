//! Opens the database: inspects or creates it, migrates it, and counts this run.

use std::{
    io,
    path::{Path, PathBuf},
    sync::{Arc, OnceLock, atomic::AtomicBool},
};

use anyhow::Context;
use sqlx::{
    ConnectOptions, Connection, SqliteExecutor, SqlitePool,
    migrate::{MigrateError, Migrator},
    sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous},
};
use tokio::{fs, sync::watch};

use super::{
    FILE_NAME, LOCK_WAIT, Schema, Settings, Shared, Store, StoreError, WAIT_LIMIT,
    inspect::{Contents, inspect},
    metrics::Writes,
    progress,
    runs::{self, Ending, Run},
};
use crate::{events::Events, settings::Live, telemetry::Metrics};

/// Holds a new database or a backup while it is written. Each start empties it.
const SCRATCH_FOLDER: &str = "weft.tmp";
/// Each reader is a thread with a page cache, opened on demand.
///
/// Limit (Threads and lookups): Threads that read the database.
/// Past it: Work waits.
const MAX_READERS: u32 = 4;
/// The log outgrows its usual 4 MiB during a long read, and is then cut back to this.
const MAX_IDLE_LOG_BYTES: u32 = 8 << 20;
/// Enough for the log's index file, without which even reads fail.
const ROOM_FOR_LOG_INDEX: u64 = 1 << 20;

impl Store {
    /// Opens or creates the database in the state folder, which the caller has locked.
    pub async fn open(
        folder: &Path,
        schema: &'static Schema,
        settings: Live<Settings>,
        events: Events,
        metrics: &Metrics,
    ) -> anyhow::Result<Self> {
        let shared = open(folder.into(), schema, settings, events, metrics).await;
        let unusable = || format!("cannot open the database {}", folder.join(FILE_NAME).display());
        Ok(Self(Arc::new(shared.with_context(unusable)?)))
    }
}

async fn open(
    folder: PathBuf,
    schema: &'static Schema,
    settings: Live<Settings>,
    events: Events,
    metrics: &Metrics,
) -> anyhow::Result<Shared> {
    let contents = match inspect(&folder, schema).await? {
        Some((database, contents)) => database.close().await.map(|()| contents)?,
        None => create(&folder).await.map(|()| Contents::default())?,
    };
    remove_scratch(&folder).await?;

    let mut options = options(folder.join(FILE_NAME));
    if weft_host::process::free_bytes(&folder).is_ok_and(|free| free < ROOM_FOR_LOG_INDEX) {
        // This keeps the index in memory, at the price of locking other programs out.
        options = options.vfs("unix-excl");
    }
    let writable = options
        .clone()
        .journal_mode(SqliteJournalMode::Wal)
        .synchronous(SqliteSynchronous::Full)
        .pragma("journal_size_limit", MAX_IDLE_LOG_BYTES.to_string());
    let write_begun = watch::Sender::new(());
    let writer = progress::follow(pool(1), write_begun.clone()).connect_lazy_with(writable);

    let last_run = runs::last(&folder);
    let run = last_run.map_or(0, |last| last.number).max(contents.run).saturating_add(1);
    let is_full = match migrate(&writer, schema, run).await {
        Ok(()) => false,
        Err(StoreError::Full) if contents.is_migrated => true,
        Err(error) => return Err(error.into()),
    };
    runs::record(&folder, Run { number: run, ending: Ending::Unknown }).await;
    Ok(Shared {
        writer,
        write_begun,
        readers: pool(MAX_READERS).connect_lazy_with(options.read_only(true)),
        turn: Arc::default(),
        backup_turn: Arc::default(),
        long_reads: Default::default(),
        closing: Default::default(),
        latest_event: watch::Sender::new(contents.latest_event),

        run,
        run_is_unsaved: AtomicBool::new(is_full),
        unclean_run: last_run.filter(|it| it.ending == Ending::Unknown).map(|it| it.number),
        has_unchecked_history: contents.has_unchecked_history,
        damage: OnceLock::new(),
        is_full: watch::Sender::new(is_full),
        is_stalled: AtomicBool::new(false),
        writes: Writes::export(metrics, &folder)?,
        folder,
        settings,
        schema,
        events,
    })
}

/// The file gets its name only once it has its header, so an empty one is always damage.
async fn create(folder: &Path) -> Result<(), StoreError> {
    let path = folder.join(FILE_NAME);
    // A rename would replace a symlink, whose target may be on a disk that is not mounted yet.
    let is_link = fs::read_link(&path).await.is_ok();
    let draft = if is_link { path.clone() } else { scratch_file(folder).await? };
    let options = options(&draft).create_if_missing(true).journal_mode(SqliteJournalMode::Wal);
    options.connect().await?.close().await?;
    Ok(fs::rename(draft, path).await?)
}

/// Applies every missing migration and stores the run, in one commit.
async fn migrate(writer: &SqlitePool, schema: &Schema, run: u32) -> Result<(), StoreError> {
    let mut transaction = writer.begin_with("BEGIN IMMEDIATE").await?;
    migrator(schema).run(&mut *transaction).await.map_err(|error| match error {
        MigrateError::Execute(cause) | MigrateError::ExecuteMigration(cause, _) => cause,
        other => other.into(),
    })?;
    save_run(&mut *transaction, run).await?;
    Ok(transaction.commit().await?)
}

pub(super) async fn save_run(database: impl SqliteExecutor<'_>, run: u32) -> sqlx::Result<()> {
    let update = sqlx::query("UPDATE meta SET value = ? WHERE key = 'run'").bind(run);
    update.execute(database).await.map(drop)
}

pub(super) fn migrator(schema: &Schema) -> Migrator {
    let all = sqlx::migrate!().iter().chain(schema.migrations.iter()).cloned().collect();
    let mut migrator = Migrator::with_migrations(all);
    // After a rollback, the file has migrations that this version does not know.
    migrator.set_ignore_missing(true);
    migrator
}

pub(super) fn options(path: impl AsRef<Path>) -> SqliteConnectOptions {
    SqliteConnectOptions::new().filename(path).busy_timeout(LOCK_WAIT).disable_statement_logging()
}

/// A path in an empty folder that only this user can enter.
pub(super) async fn scratch_file(folder: &Path) -> io::Result<PathBuf> {
    remove_scratch(folder).await?;
    let scratch = folder.join(SCRATCH_FOLDER);
    fs::DirBuilder::new().mode(0o700).create(&scratch).await?;
    Ok(scratch.join(FILE_NAME))
}

pub(super) async fn remove_scratch(folder: &Path) -> io::Result<()> {
    match fs::remove_dir_all(folder.join(SCRATCH_FOLDER)).await {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        outcome => outcome,
    }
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
