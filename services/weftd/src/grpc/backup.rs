//! Sends a copy of the database to a client, which alone decides where it goes.

use std::time::Duration;

use futures_util::{StreamExt, stream};
use humantime::format_duration;
use tokio::{io::AsyncReadExt, sync::mpsc, time::timeout};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Status};
use weft_proto::v1::BackUpDatabaseResponse;

use super::{
    error::{self, failure},
    stream::{Responses, until_stopping},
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
    let (sender, items) = mpsc::channel(1);
    // A task of its own keeps the time, since a client that does not read stops the stream.
    let feed = tokio::spawn(timeout(TERM, feed(backup, sender)));
    let ending = stream::once(feed).filter_map(async |fed| match fed {
        Ok(Ok(read)) => read.err().map(|error| Err(Status::from(error))),
        _ => {
            let term = format_duration(TERM);
            let message = format!("the client did not read it all within {term}");
            Some(Err(failure(Code::DeadlineExceeded, "NOT_READ", message, &[])))
        }
    });
    Ok(until_stopping(&daemon.stopping, ReceiverStream::new(items).map(Ok).chain(ending)))
}

async fn feed(
    mut backup: Backup,
    client: mpsc::Sender<BackUpDatabaseResponse>,
) -> Result<(), StoreError> {
    let length = backup.length;
    for start in (0..length).step_by(CHUNK_BYTES as usize) {
        let mut chunk = vec![0; CHUNK_BYTES.min(length - start) as usize];
        backup.file.read_exact(&mut chunk).await?;
        if client.send(BackUpDatabaseResponse { length, data: chunk.into() }).await.is_err() {
            break;
        }
    }
    Ok(())
}
