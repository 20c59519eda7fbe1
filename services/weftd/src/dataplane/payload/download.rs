//! Streams a payload that can be fetched again, and drops it if the client does not read.

use std::time::Duration;

use bytes::Bytes;
use weft_base::grpc::stream::{Responses, fed_within};

use super::lease::chunks;

/// Limit (gRPC calls): Time for the client to read the data of a get or of a region.
/// Past it: `NOT_READ`
const READ_TIMEOUT: Duration = Duration::from_secs(300);

/// Holds `share` as long as the payload. `item` makes a response from the total length and a chunk.
pub(crate) fn serve<T: Send + 'static>(
    payload: Bytes,
    share: impl Send + 'static,
    item: fn(u64, Bytes) -> T,
) -> Responses<T> {
    let length = payload.len() as u64;
    fed_within(READ_TIMEOUT, move |client| async move {
        let _share = share;
        for chunk in chunks(payload) {
            // Copy, since a slice would keep the whole payload alive.
            if client.send(item(length, Bytes::copy_from_slice(&chunk))).await.is_err() {
                break;
            }
        }
        Ok(())
    })
}
