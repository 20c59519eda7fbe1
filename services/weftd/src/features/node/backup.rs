//! Streams a copy of the database to a client.

use std::time::Duration;

use tokio::{io::AsyncReadExt, sync::mpsc};
use weft_base::{
    error::{self, Result},
    feature::Context,
    grpc::stream::{Responses, fed_within, until_stopping},
    store::{Backup, StoreError},
};
use weft_proto::v1::{BackUpDatabaseRequest, BackUpDatabaseResponse};

use super::NodeApi;

const CHUNK_BYTES: u64 = 256 << 10;
/// How long a client may hold the copy's disk space, and block other backups.
///
/// Limit (The database): Time for the client to read a backup.
/// Past it: `NOT_READ`
const READ_TIMEOUT: Duration = Duration::from_secs(600);

impl NodeApi {
    /// The copy is made before the first response, so the audit has its outcome.
    pub(super) async fn back_up_database(
        &self,
        _: BackUpDatabaseRequest,
    ) -> Result<Responses<BackUpDatabaseResponse>> {
        let Context { store, stopping, .. } = &self.context;
        let backup = stopping.run_until_cancelled(store.back_up()).await;
        let backup = backup.ok_or_else(error::stopping)??;
        Ok(until_stopping(stopping, fed_within(READ_TIMEOUT, |client| feed(backup, client))))
    }
}

async fn feed(mut backup: Backup, client: mpsc::Sender<BackUpDatabaseResponse>) -> Result<()> {
    let length = backup.length;
    for start in (0..length).step_by(CHUNK_BYTES as usize) {
        let mut chunk = vec![0; CHUNK_BYTES.min(length - start) as usize];
        backup.file.read_exact(&mut chunk).await.map_err(StoreError::from)?;
        if client.send(BackUpDatabaseResponse { length, data: chunk.into() }).await.is_err() {
            break;
        }
    }
    Ok(())
}
