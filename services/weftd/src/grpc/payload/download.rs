//! Hands a client bytes that cost nothing to fetch again, and lets go of them if it does not read.

use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use humantime::format_duration;
use tokio::{sync::mpsc, time::timeout};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Code;

use super::loan::chunks;
use crate::grpc::{error::failure, stream::Responses};

const TERM: Duration = Duration::from_secs(300);

/// `share` is kept for as long as the payload. `item` takes the whole length and a chunk.
pub(crate) fn serve<T: Send + 'static>(
    payload: Bytes,
    share: impl Send + 'static,
    item: fn(u64, Bytes) -> T,
) -> Responses<T> {
    let (length, (sender, items)) = (payload.len() as u64, mpsc::channel(1));
    // A task of its own keeps the time, since a client that does not read stops the stream.
    let feed = tokio::spawn(timeout(TERM, async move {
        let _share = share;
        for chunk in chunks(payload) {
            // A slice would keep all of the payload.
            if sender.send(Ok(item(length, Bytes::copy_from_slice(&chunk)))).await.is_err() {
                break;
            }
        }
    }));
    let late = stream::once(feed).filter_map(async |fed| {
        let message = format!("the client did not read it all within {}", format_duration(TERM));
        let status = failure(Code::DeadlineExceeded, "NOT_READ", message, &[]);
        (!matches!(fed, Ok(Ok(())))).then_some(Err(status))
    });
    ReceiverStream::new(items).chain(late).boxed()
}
