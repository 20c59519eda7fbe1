//! Sends a copy of the database to a client, which alone decides where it goes.

use std::time::Duration;

use tokio::{io::AsyncReadExt, sync::mpsc};
use tonic::Status;
use weft_proto::v1::BackUpDatabaseResponse;

use super::{
    error,
    stream::{Responses, fed_within, until_stopping},
};
use crate::{
    daemon::Daemon,
    store::{Backup, StoreError},
};

const CHUNK_BYTES: u64 = 256 << 10;
/// How long a client may keep the copy's room on the disk, and other backups waiting.
const TERM: Duration = Duration::from_secs(600);

/// The copy is made before the first response, so the audit has its outcome.
pub(super) async fn serve(daemon: &Daemon) -> Result<Responses<BackUpDatabaseResponse>, Status> {
    let backup = daemon.stopping.run_until_cancelled(daemon.store.back_up()).await;
    let backup = backup.ok_or_else(error::stopping)??;
    Ok(until_stopping(&daemon.stopping, fed_within(TERM, |client| feed(backup, client))))
}

async fn feed(
    mut backup: Backup,
    client: mpsc::Sender<BackUpDatabaseResponse>,
) -> Result<(), Status> {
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
