//! The stored messages. They have a file of their own, since reading them needs `data`, and a backup
//! of the main database needs only `admin`.

use std::{
    io::ErrorKind,
    path::{Path, PathBuf},
};

use futures_util::TryStreamExt;
use sqlx::{
    ConnectOptions, Connection, QueryBuilder, Row, SqliteConnection,
    migrate::MigrateError,
    sqlite::{
        SqliteAutoVacuum, SqliteConnectOptions, SqliteJournalMode, SqliteLockingMode, SqliteRow,
    },
};
use tokio::{fs, task::spawn_blocking};
use weft::{
    TraceContext,
    messaging::{Message, MessageId, Write},
};
use weft_base::store::{LEAST_ROOM, StoreError};

const FILE_NAME: &str = "inbox.db";
/// A large message grows the write-ahead log, which is then cut back to this.
const MAX_IDLE_LOG_BYTES: u32 = 4 << 20;

/// Vacuums in small steps, since moved pages go through the log, which must fit in `LEAST_ROOM`.
const SHRINK_STEP: &str = "PRAGMA incremental_vacuum(512)";

pub(super) struct Database {
    folder: PathBuf,
    /// The file is made when the first message is stored.
    connection: Option<SqliteConnection>,
    /// Whether a commit waits for the disk. `None` on a new connection.
    syncs: Option<bool>,
    /// Whether the file or its log may hold unused space.
    pub(super) may_shrink: bool,
}

impl Database {
    pub(super) fn new(folder: &Path) -> Self {
        Self { folder: folder.into(), connection: None, syncs: None, may_shrink: false }
    }

    pub(super) fn path(&self) -> PathBuf {
        self.folder.join(FILE_NAME)
    }

    /// Reads all messages. The inbox's limit bounds their size.
    pub(super) async fn read(&mut self) -> Result<Vec<Message>, StoreError> {
        match fs::metadata(self.path()).await {
            Ok(file) if file.len() > 0 => {}
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(error.into()),
            _ => return Ok(Vec::new()),
        }
        // Do not migrate yet, since that is a write and the disk may be full.
        let mut connection = open(&self.path()).await?;
        let tables = "SELECT count(*) FROM sqlite_schema WHERE name = 'messages'";
        let messages = match sqlx::query_scalar(tables).fetch_one(&mut connection).await? {
            false => Vec::new(),
            true => {
                let rows = sqlx::query("SELECT * FROM messages").try_map(from_row);
                rows.fetch(&mut connection).try_collect().await?
            }
        };
        connection.close().await?;
        self.may_shrink = true;
        Ok(messages)
    }

    pub(super) async fn write(&mut self, write: &Write) -> Result<(), StoreError> {
        match write {
            Write::Store(messages) => self.store(messages).await?,
            Write::Remove(positions) => {
                let positions = format!("{positions:?}");
                let delete =
                    "DELETE FROM messages WHERE position IN (SELECT value FROM json_each(?))";
                // Without a sync, this still survives a kill. A power cut only redelivers messages.
                sqlx::query(delete).bind(positions).execute(self.syncing(false).await?).await?;
            }
        }
        self.may_shrink = true;
        Ok(())
    }

    /// Returns some free pages to the file system.
    pub(super) async fn shrink(&mut self) {
        let step = async {
            let connection = self.syncing(false).await?;
            sqlx::raw_sql("PRAGMA wal_checkpoint(TRUNCATE)").execute(&mut *connection).await?;
            let free = sqlx::query_scalar("PRAGMA freelist_count");
            let free: u64 = free.fetch_one(&mut *connection).await?;
            if free > 0 {
                sqlx::raw_sql(SHRINK_STEP).execute(connection).await?;
            }
            Ok::<_, StoreError>(free > 0)
        };
        // A disk that fails this fails the next write too, which reports it.
        self.may_shrink = step.await.unwrap_or(false);
    }

    pub(super) async fn close(self) {
        if let Some(connection) = self.connection {
            // The write-ahead log has every commit, even if the final checkpoint fails.
            let _ = connection.close().await;
        }
    }

    async fn store(&mut self, messages: &[Message]) -> Result<(), StoreError> {
        // Leave space for removals and the main database. Each message is written twice: to the log, and then
        // to the file.
        let needed = LEAST_ROOM + messages.iter().map(|it| 2 * it.data.len() as u64).sum::<u64>();
        while self.free_bytes().await? < needed {
            if !self.may_shrink {
                return Err(StoreError::Full);
            }
            self.shrink().await;
        }
        let mut insert = QueryBuilder::new("REPLACE INTO messages ");
        insert.push_values(messages, |mut row, message| {
            row.push_bind(message.id.position.cast_signed())
                .push_bind(message.id.epoch.cast_signed())
                .push_bind(&*message.origin)
                .push_bind(message.channel)
                .push_bind(message.tag.cast_signed())
                .push_bind(message.sequence)
                .push_bind(message.trace.map(trace_to_sql).unwrap_or_default())
                .push_bind(&message.data[..]);
        });
        // Do not cache the statement: it varies with the row count, and would keep its last payload.
        insert.build().persistent(false).execute(self.syncing(true).await?).await?;
        Ok(())
    }

    async fn free_bytes(&self) -> Result<u64, StoreError> {
        let folder = self.folder.clone();
        let free = spawn_blocking(move || weft_host::process::free_bytes(&folder)).await;
        Ok(free.map_err(|_| StoreError::Interrupted)??)
    }

    async fn syncing(&mut self, syncs: bool) -> Result<&mut SqliteConnection, StoreError> {
        if self.syncs != Some(syncs) {
            let pragma =
                if syncs { "PRAGMA synchronous = FULL" } else { "PRAGMA synchronous = NORMAL" };
            sqlx::raw_sql(pragma).execute(self.connect().await?).await?;
            self.syncs = Some(syncs);
        }
        self.connect().await
    }

    async fn connect(&mut self) -> Result<&mut SqliteConnection, StoreError> {
        let connection = match self.connection.take() {
            Some(connection) => connection,
            None => migrate(open(&self.path()).await?).await?,
        };
        Ok(self.connection.insert(connection))
    }
}

async fn open(path: &Path) -> Result<SqliteConnection, StoreError> {
    // SQLite gives the log the file's mode.
    let file = fs::File::options().append(true).create(true).mode(0o600).open(path).await?;
    let is_new = file.metadata().await?.len() == 0;
    drop(file);
    let mut options = SqliteConnectOptions::new().filename(path);
    if is_new {
        // Lets the file shrink. Setting this is a write, so only a new file gets it.
        options = options.auto_vacuum(SqliteAutoVacuum::Incremental);
    }
    let options = options
        // The log's index is then in memory, so the file opens on a full disk.
        .locking_mode(SqliteLockingMode::Exclusive)
        .journal_mode(SqliteJournalMode::Wal)
        .pragma("journal_size_limit", MAX_IDLE_LOG_BYTES.to_string())
        .disable_statement_logging();
    Ok(options.connect().await?)
}

async fn migrate(mut connection: SqliteConnection) -> Result<SqliteConnection, StoreError> {
    let mut migrator = sqlx::migrate!("migrations/inbox");
    // After a rollback, the file has migrations that this version does not know.
    migrator.set_ignore_missing(true);
    migrator.run_direct(None, &mut connection, false).await.map_err(|error| match error {
        MigrateError::Execute(cause) | MigrateError::ExecuteMigration(cause, _) => cause,
        other => other.into(),
    })?;
    Ok(connection)
}

fn from_row(row: SqliteRow) -> sqlx::Result<Message> {
    let unsigned = |column| row.try_get(column).map(i64::cast_unsigned);
    let id = MessageId { epoch: unsigned("epoch")?, position: unsigned("position")? };
    let mut message = Message::new(id, row.try_get::<&str, _>("origin")?.into());
    message.channel = row.try_get("channel")?;
    message.tag = unsigned("tag")?;
    message.sequence = row.try_get("sequence")?;
    message.trace = trace_from_sql(row.try_get("trace")?);
    message.data = row.try_get::<Vec<u8>, _>("data")?.into();
    Ok(message)
}

fn trace_to_sql(trace: TraceContext) -> Vec<u8> {
    [&trace.trace_id[..], &trace.span_id, &[trace.sampled.into()]].concat()
}

fn trace_from_sql(bytes: &[u8]) -> Option<TraceContext> {
    let (&trace_id, rest) = bytes.split_first_chunk()?;
    let (&span_id, sampled) = rest.split_first_chunk()?;
    Some(TraceContext { trace_id, span_id, sampled: sampled == [1] })
}
