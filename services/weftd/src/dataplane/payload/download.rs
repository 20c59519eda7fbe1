//! Hands a client bytes that cost nothing to fetch again, and lets go of them if it does not read.

use std::time::Duration;

use bytes::Bytes;
use weft_base::grpc::stream::{Responses, fed_within};

use super::lease::chunks;

const READ_TIMEOUT: Duration = Duration::from_secs(300);

/// `share` is kept for as long as the payload. `item` takes the whole length and a chunk.
pub(crate) fn serve<T: Send + 'static>(
    payload: Bytes,
    share: impl Send + 'static,
    item: fn(u64, Bytes) -> T,
) -> Responses<T> {
    let length = payload.len() as u64;
    fed_within(READ_TIMEOUT, move |client| async move {
        let _share = share;
        for chunk in chunks(payload) {
            // A slice would keep all of the payload.
            if client.send(item(length, Bytes::copy_from_slice(&chunk))).await.is_err() {
                break;
            }
        }
        Ok(())
    })
}
