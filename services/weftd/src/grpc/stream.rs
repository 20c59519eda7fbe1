//! Server streams that do not hold up the daemon's exit.

use futures_util::{
    Stream, StreamExt,
    stream::{self, BoxStream},
};
use tokio_util::sync::CancellationToken;
use tonic::Status;

use super::error;

/// The responses of a streaming call.
pub(crate) type Responses<T> = BoxStream<'static, Result<T, Status>>;

/// Passes on `responses`, but ends with UNAVAILABLE once `stopping` is cancelled.
pub(crate) fn until_stopping<T: Send + 'static>(
    stopping: &CancellationToken,
    responses: impl Stream<Item = Result<T, Status>> + Send + 'static,
) -> Responses<T> {
    let open = (responses.boxed(), Box::pin(stopping.clone().cancelled_owned()));
    stream::unfold(Some(open), |open| async {
        let (mut responses, mut stopped) = open?;
        tokio::select! {
            biased;
            () = &mut stopped => Some((Err(error::stopping()), None)),
            response = responses.next() => Some((response?, Some((responses, stopped)))),
        }
    })
    .boxed()
}
