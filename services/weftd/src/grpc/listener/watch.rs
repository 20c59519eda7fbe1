//! The stream of WatchConnectionRequests.

use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use tonic::{Code, Status};
use weft::{Error, Event, Events, Outcome};
use weft_proto::v1::{
    RequestOutcome, WatchConnectionRequestsResponse,
    watch_connection_requests_response::{Change, Ended, Synced},
};

use crate::{
    dataplane::{
        Dataplane,
        convert::{self, Twin},
        status,
    },
    grpc::error::{failure, stopping},
};

pub(super) async fn requests(
    dataplane: &Dataplane,
    listener: Option<String>,
) -> Result<impl Stream<Item = Result<WatchConnectionRequestsResponse, Status>> + use<>, Status> {
    let name = listener.clone();
    // One call, so that no request can come or go between the list and the subscription.
    let (waiting, events) = dataplane
        .call(move |node| Ok((node.requests(name.as_deref(), None, usize::MAX)?, node.events())))
        .await?;
    let before = waiting.into_iter().map(|request| Change::Pending(convert::request(&request)));
    let after = stream::try_unfold((events, listener), |(mut events, listener)| async {
        Ok(Some((next_change(&mut events, listener.as_deref()).await?, (events, listener))))
    });
    let changes = stream::iter(before.chain([Change::Synced(Synced {})]).map(Ok)).chain(after);
    Ok(changes.map_ok(|change| WatchConnectionRequestsResponse { change: Some(change) }))
}

async fn next_change(events: &mut Events, listener: Option<&str>) -> Result<Change, Status> {
    let watched = |name: &str| listener.is_none_or(|listener| listener == name);
    loop {
        let event = events.next().await.ok_or_else(stopping)?.map_err(|_| {
            failure(
                Code::Aborted,
                "WATCH_FELL_BEHIND",
                "the watch fell too far behind; start it again",
                &[],
            )
        })?;
        match event {
            Event::RequestPending(request) if watched(&request.listener) => {
                return Ok(Change::Pending(convert::request(&request)));
            }
            Event::RequestEnded { request, outcome, was_pending: true, .. }
                if watched(&request.listener) =>
            {
                let (outcome, reject_cause) = match outcome {
                    Outcome::Accepted => (RequestOutcome::Accepted, 0),
                    Outcome::Rejected(rejection) => {
                        (RequestOutcome::Rejected, rejection.cause.number())
                    }
                    _ => (RequestOutcome::Abandoned, 0),
                };
                return Ok(Change::Ended(Ended {
                    id: request.id.to_string(),
                    outcome: outcome.into(),
                    reject_cause,
                }));
            }
            Event::ListenerClosed(info) if listener == Some(&info.name) => {
                return Err(status::of_error(Error::UnknownListener(info.name.clone())));
            }
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use tonic_types::StatusExt;
    use weft::{Worker, WorkerConfig};

    use super::*;
    use crate::dataplane::feed::tests::flood;

    #[tokio::test]
    async fn a_watch_that_falls_behind_ends_rather_than_skip() {
        let worker = Worker::start(WorkerConfig::default()).unwrap();
        let mut events = worker.run(async |node| node.events()).await.unwrap();
        flood(&worker).await;
        drop(worker);
        let status = next_change(&mut events, None).await.unwrap_err();
        assert_eq!(status.code(), Code::Aborted);
        assert_eq!(status.get_details_error_info().unwrap().reason, "WATCH_FELL_BEHIND");
    }
}
