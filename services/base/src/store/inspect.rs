//! Checks a database before anything writes to it, without changing its files.

use std::{
    fmt::Display,
    fs::{self, File},
    io::{self, Read},
    path::{Path, PathBuf},
};

use anyhow::{anyhow, bail, ensure};
use sqlx::{ConnectOptions, SqliteConnection};

use super::{
    FILE_NAME, Schema, StoreError, events, open,
    runs::{self, Ending},
};
use crate::VERSION;

/// The check takes about 2 ms per MiB, and the default histories fit in this size.
///
/// Limit (The database): Size of a database that is fully checked before weftd starts.
/// Past it: Only listeners, peers and settings are checked first. The history is checked while
/// weftd serves.
const MAX_CHECKED_AT_START: u64 = 64 << 20;
/// The least that SQLite writes to the file at once.
const PAGE_BYTES: u64 = 4096;
/// Where the header says which kind of journal the file has, and the value for a write-ahead log:
/// <https://sqlite.org/fileformat.html#file_format_version_numbers>.
const JOURNAL_KIND_OFFSET: usize = 18;
const WRITE_AHEAD: u8 = 2;
/// The log's header, which reaches the disk before anything follows it:
/// <https://sqlite.org/fileformat.html#wal_file_format>.
const LOG_HEADER_BYTES: u64 = 32;

/// What a healthy database holds. The default describes a new one.
#[derive(Default)]
pub(super) struct Contents {
    pub(super) run: u32,
    pub(super) latest_event: u64,
    /// Whether the database has every migration of this version.
    pub(super) is_migrated: bool,
    pub(super) has_unchecked_history: bool,
}

/// Gives a read-only connection, or `None` if the folder has no database. This process must not have
/// it open: closing a file drops the locks that SQLite holds on it.
pub(super) async fn inspect(
    folder: &Path,
    schema: &Schema,
) -> anyhow::Result<Option<(SqliteConnection, Contents)>> {
    let owned = folder.to_owned();
    let files = tokio::task::spawn_blocking(move || Files::read(&owned)).await??;
    let Some(files) = files else { return Ok(None) };
    let mut database = files.connect().await.map_err(explain)?;
    refuse_newer_format(&mut database, schema).await?;

    let checks_all = files.size <= MAX_CHECKED_AT_START || files.was_damaged;
    if checks_all {
        check_all(&mut database).await?;
    }
    check_intent(&mut database, schema).await?;
    let contents =
        Contents { has_unchecked_history: !checks_all, ..read(&mut database, schema).await? };
    Ok(Some((database, contents)))
}

/// Opens a read-only connection in a state folder that a daemon may be using. Checks the database as start-up
/// does, and changes no file. `None` if there is no database.
pub async fn peek(folder: &Path, schema: &Schema) -> anyhow::Result<Option<SqliteConnection>> {
    Ok(inspect(folder, schema).await?.map(|(database, _)| database))
}

/// Facts about the files, read without SQLite, which would apply or delete a stray log.
struct Files {
    /// Symlinks are resolved, since SQLite keeps the log beside the real file.
    path: PathBuf,
    size: u64,
    has_log: bool,
    has_log_index: bool,
    was_damaged: bool,
}

impl Files {
    fn read(folder: &Path) -> anyhow::Result<Option<Self>> {
        let named = folder.join(FILE_NAME);
        let path = named.canonicalize().unwrap_or(named);
        let beside = |suffix: &str| {
            let mut name = path.clone().into_os_string();
            name.push(suffix);
            PathBuf::from(name)
        };
        let size_of = |suffix: &str| match fs::metadata(beside(suffix)) {
            Ok(file) => Ok(Some(file.len())),
            Err(error) => match error.kind() {
                io::ErrorKind::NotFound | io::ErrorKind::NotADirectory => Ok(None),
                _ => Err(error),
            },
        };
        let has_log = size_of("-wal")?.is_some_and(|size| size > LOG_HEADER_BYTES);
        let Some(size) = size_of("")? else {
            ensure!(
                !has_log,
                "it is missing, and its log is there; put it back, or move {FILE_NAME}-wal away too \
                 to start with nothing"
            );
            return Ok(None);
        };
        // With a log, SQLite can recover a partly written last page.
        if size < PAGE_BYTES || !has_log && size % PAGE_BYTES != 0 {
            return Err(damaged(format_args!("the file ends after {size} bytes")));
        }
        if has_log && !is_log(first_bytes(&beside("-wal"))?) {
            return Err(damaged("its log lacks SQLite's header"));
        }
        let header: [u8; JOURNAL_KIND_OFFSET + 2] = first_bytes(&path)?;
        match header[JOURNAL_KIND_OFFSET..] {
            [WRITE_AHEAD, WRITE_AHEAD] => {}
            // A rollback journal, as in a backup.
            [1, 1] => ensure!(
                !has_log,
                "{FILE_NAME}-wal is the log of the database that this one replaced; move it away"
            ),
            _ => return Err(damaged("the file lacks SQLite's header")),
        }
        Ok(Some(Self {
            size,
            has_log,
            has_log_index: size_of("-shm")?.is_some(),
            was_damaged: runs::last(folder).is_some_and(|run| run.ending == Ending::Damaged),
            path,
        }))
    }

    /// A plain reader would make a log, and rebuild the log's index, which takes room on the disk.
    async fn connect(&self) -> sqlx::Result<SqliteConnection> {
        let options = if self.has_log && self.has_log_index {
            let path = self.path.to_string_lossy();
            let path = path.replace('%', "%25").replace('?', "%3f").replace('#', "%23");
            open::options(format!("file:{}?readonly_shm=1", path.replace('/', "%2f")))
        } else {
            open::options(&self.path).immutable(!self.has_log)
        };
        options.read_only(true).connect().await
    }
}

fn first_bytes<const N: usize>(file: &Path) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    File::open(file)?.read_exact(&mut bytes).map(|()| bytes)
}

/// Checks the magic number and page size. SQLite would treat any other file as an empty log.
fn is_log(header: [u8; 12]) -> bool {
    matches!(header, [0x37, 0x7f, 0x06, 0x82 | 0x83, ..])
        && header.ends_with(&(PAGE_BYTES as u32).to_be_bytes())
}

/// The file's `user_version` is the number of the migration that a reader must know.
async fn refuse_newer_format(
    database: &mut SqliteConnection,
    schema: &Schema,
) -> anyhow::Result<()> {
    let needed = sqlx::query_scalar("PRAGMA user_version").fetch_one(database);
    let needed: i64 = needed.await.map_err(explain)?;
    let known = open::migrator(schema).iter().map(|migration| migration.version).max().unwrap_or(0);
    ensure!(
        needed <= known,
        "a newer weftd moved it to format {needed}, and weftd {VERSION} reads up to {known}; \
         upgrade weftd, restore a backup, or use another --state-dir"
    );
    Ok(())
}

/// Reads every page.
pub(super) async fn check_all(database: &mut SqliteConnection) -> anyhow::Result<()> {
    verdict(sqlx::query_scalar("PRAGMA quick_check(1)").fetch_one(database).await)
}

/// Also checks each index against its table, which would take too long for the history.
async fn check_intent(database: &mut SqliteConnection, schema: &Schema) -> anyhow::Result<()> {
    let fault = sqlx::query_scalar(
        "SELECT coalesce((
             SELECT integrity_check FROM sqlite_schema, pragma_integrity_check(name)
             WHERE type = 'table' AND integrity_check != 'ok'
                 AND name NOT IN (SELECT value FROM json_each(?))), 'ok')",
    );
    let history = [&["events", "audit"], schema.history].concat();
    verdict(fault.bind(format!("{history:?}")).fetch_one(database).await)
}

fn verdict(report: sqlx::Result<String>) -> anyhow::Result<()> {
    match report.map_err(explain)?.lines().find(|line| !line.starts_with("***")) {
        Some("ok") => Ok(()),
        fault => Err(damaged(format_args!("SQLite found {:?}", fault.unwrap_or_default()))),
    }
}

async fn read(database: &mut SqliteConnection, schema: &Schema) -> anyhow::Result<Contents> {
    let any_table = sqlx::query("SELECT 1 FROM sqlite_schema").fetch_optional(&mut *database);
    if any_table.await.map_err(explain)?.is_none() {
        return Ok(Contents::default());
    }
    let applied = sqlx::query_as("SELECT version, checksum FROM _sqlx_migrations");
    let applied: Vec<(i64, Vec<u8>)> = applied.fetch_all(&mut *database).await.map_err(explain)?;
    let mut is_migrated = true;
    for known in open::migrator(schema).iter() {
        match applied.iter().find(|(version, _)| *version == known.version) {
            Some((_, checksum)) if *checksum == *known.checksum => {}
            Some((version, _)) => bail!(
                "its migration {version} is not that of weftd {VERSION}; use the weftd that made \
                 it, restore a backup, or use another --state-dir"
            ),
            None => is_migrated = false,
        }
    }
    let run = sqlx::query_scalar("SELECT value FROM meta WHERE key = 'run'");
    let run = run.fetch_one(&mut *database).await.map_err(explain)?;
    let latest_event = *events::stored_range(database).await?.end();
    Ok(Contents { run, latest_event, is_migrated, has_unchecked_history: false })
}

/// These queries work on any weft database, so an SQL error means damage.
fn explain(error: sqlx::Error) -> anyhow::Error {
    const SQLITE_ERROR: &str = "1";
    match &error {
        sqlx::Error::Database(cause) if cause.code().as_deref() == Some(SQLITE_ERROR) => {
            damaged(format_args!("SQLite found {:?}", cause.message()))
        }
        sqlx::Error::RowNotFound | sqlx::Error::ColumnDecode { .. } => StoreError::Damaged.into(),
        _ => StoreError::from(error).into(),
    }
}

fn damaged(sign: impl Display) -> anyhow::Error {
    anyhow!(StoreError::Damaged).context(sign.to_string())
}
