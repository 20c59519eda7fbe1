//! Server streams that end at shutdown, or when the client does not read in time.

use std::time::Duration;

use futures_util::{
    Stream, StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use humantime::format_duration;
use tokio::{sync::mpsc, time::timeout};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::sync::CancellationToken;

use crate::error::{self, ApiError, CommonReason, failure};

/// The responses of a streaming call.
pub type Responses<T> = BoxStream<'static, Result<T, ApiError>>;

/// Passes on `responses`, but ends with UNAVAILABLE once `stopping` is cancelled.
pub fn until_stopping<T: Send + 'static>(
    stopping: &CancellationToken,
    responses: impl Stream<Item = Result<T, ApiError>> + Send + 'static,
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

/// Streams what `feed` sends, then its error, if any. After `limit`, drops `feed` and all that it holds.
pub fn fed_within<T, F>(limit: Duration, feed: impl FnOnce(mpsc::Sender<T>) -> F) -> Responses<T>
where
    T: Send + 'static,
    F: Future<Output = Result<(), ApiError>> + Send + 'static,
{
    let (client, items) = mpsc::channel(1);
    // The timeout needs its own task, since the stream is not polled while the client does not read.
    let feed = tokio::spawn(timeout(limit, feed(client)));
    let ending = stream::once(feed).filter_map(move |fed| async move {
        let Ok(Ok(outcome)) = fed else {
            let message =
                format!("the client did not read it all within {}", format_duration(limit));
            return Some(Err(failure(CommonReason::NotRead, message, &[])));
        };
        outcome.err().map(Err)
    });
    ReceiverStream::new(items).map(Ok).chain(ending).boxed()
}

/// [`Responses`] with tonic's error type.
pub type Statuses<T> = BoxStream<'static, Result<T, tonic::Status>>;

pub fn with_statuses<T: 'static>(responses: Responses<T>) -> Statuses<T> {
    responses.err_into().boxed()
}
#[cfg(test)]
mod tests {
    use tokio::sync::oneshot;

    use super::*;

    #[tokio::test]
    async fn a_feed_that_is_not_read_lets_go_of_what_it_holds_and_says_why() {
        let (held, released) = oneshot::channel::<()>();
        let responses = fed_within(Duration::from_millis(1), |client| async move {
            let _held = held;
            while client.send(()).await.is_ok() {}
            Ok(())
        });
        released.await.unwrap_err();
        let ending = responses.collect::<Vec<_>>().await.pop().unwrap().unwrap_err();
        assert_eq!(ending.reason(), Some("NOT_READ"));
    }
}
