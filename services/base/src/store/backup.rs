//! Copies the database as of one moment, while writes go on.

use sqlx::{ConnectOptions, Connection, SqliteConnection, sqlite::SqliteSynchronous};
use tokio::{fs::File, sync::OwnedMutexGuard, time::timeout};
use tokio_util::sync::CancellationToken;

use super::{LEAST_ROOM, Store, StoreError, WAIT_LIMIT, open};

/// A copy of the database, in an unlinked file. The next backup waits until this is dropped.
pub struct Backup {
    pub file: File,
    pub length: u64,
    _turn: OwnedMutexGuard<()>,
}

impl Store {
    /// Dropping this future ends the copying.
    pub async fn back_up(&self) -> Result<Backup, StoreError> {
        let turn = timeout(WAIT_LIMIT, self.0.backup_turn.clone().lock_owned());
        let turn = turn.await.map_err(|_| StoreError::BackupUnderWay)?;
        let (store, stop) = (self.clone(), self.0.closing.child_token());
        let _stop_on_drop = stop.clone().drop_guard();
        let task = self.0.long_reads.spawn(async move {
            let copied = store.copy(stop).await;
            open::remove_scratch(&store.0.folder).await?;
            let file = copied?;
            Ok(Backup { length: file.metadata().await?.len(), file, _turn: turn })
        });
        task.await.map_err(|_| StoreError::Interrupted)?
    }

    async fn copy(&self, stop: CancellationToken) -> Result<File, StoreError> {
        let mut source = self.connect_for_long_read(stop).await?;
        let copied = self.copy_from(&mut source).await;
        source.close().await?;
        copied
    }

    async fn copy_from(&self, source: &mut SqliteConnection) -> Result<File, StoreError> {
        let used = sqlx::query_scalar(
            "SELECT (page_count - freelist_count) * page_size
             FROM pragma_page_count, pragma_freelist_count, pragma_page_size",
        );
        let used: u64 = used.fetch_one(&mut *source).await?;
        // The copy must leave disk space for changes.
        let (needed, free) = (used + LEAST_ROOM, self.free_bytes().await?);
        if free < needed {
            return Err(StoreError::NoRoomForBackup { needed, free });
        }
        let path = open::scratch_file(&self.0.folder).await?;
        // The copy does not outlive this process, so it need not reach the disk.
        sqlx::query("PRAGMA synchronous = OFF").execute(&mut *source).await?;
        let name = path.to_string_lossy().into_owned();
        sqlx::query("VACUUM INTO ?").bind(name).execute(source).await?;

        let mut copy = open::options(&path).synchronous(SqliteSynchronous::Off).connect().await?;
        let emptied = sqlx::raw_sql(self.0.schema.after_backup).execute(&mut copy).await;
        copy.close().await?;
        emptied?;
        Ok(File::open(path).await?)
    }
}
