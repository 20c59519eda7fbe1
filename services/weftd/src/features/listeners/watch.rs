//! The stream of WatchConnectionRequests.

use futures_util::{StreamExt, TryStreamExt, stream};
use weft::{Error, Event, Events, Outcome};
use weft_base::{
    error::{Result, failure, stopping},
    grpc::stream::{Responses, until_stopping},
};
use weft_proto::v1::{
    RequestOutcome, WatchConnectionRequestsRequest, WatchConnectionRequestsResponse,
    watch_connection_requests_response::{Change, Ended, Synced},
};

use super::{ListenerReason, Listeners, convert};
use crate::dataplane::{enums::ProtoEnum, errors::library_error};

impl Listeners {
    pub(super) async fn watch_connection_requests(
        &self,
        request: WatchConnectionRequestsRequest,
    ) -> Result<Responses<WatchConnectionRequestsResponse>> {
        let listener = Some(request.listener).filter(|name| !name.is_empty());
        let name = listener.clone();
        // One call, so that no request can come or go between the list and the subscription.
        let subscribe = self.dataplane.call(move |node| {
            Ok((node.requests(name.as_deref(), None, usize::MAX)?, node.events()))
        });
        let (waiting, events) = subscribe.await?;
        let before = waiting.into_iter().map(|request| Change::Pending(convert::request(&request)));
        let after = stream::try_unfold((events, listener), |(mut events, listener)| async {
            Ok(Some((next_change(&mut events, listener.as_deref()).await?, (events, listener))))
        });
        let changes = stream::iter(before.chain([Change::Synced(Synced {})]).map(Ok)).chain(after);
        let responses = changes.map_ok(|it| WatchConnectionRequestsResponse { change: Some(it) });
        Ok(until_stopping(&self.context.stopping, responses))
    }
}

async fn next_change(events: &mut Events, listener: Option<&str>) -> Result<Change> {
    let watched = |name: &str| listener.is_none_or(|listener| listener == name);
    loop {
        let event = events.next().await.ok_or_else(stopping)?.map_err(|_| {
            let message = "the watch fell too far behind; start it again";
            failure(ListenerReason::WatchFellBehind, message, &[])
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
                let id = request.id.to_string();
                return Ok(Change::Ended(Ended { id, outcome: outcome.into(), reject_cause }));
            }
            Event::ListenerClosed(info) if listener == Some(&info.name) => {
                return Err(library_error(Error::UnknownListener(info.name.clone())));
            }
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {

    use weft::{Worker, WorkerConfig};

    use super::*;
    use crate::features::connections::feed::tests::flood;

    #[tokio::test]
    async fn a_watch_that_falls_behind_ends_rather_than_skip() {
        let worker = Worker::start(WorkerConfig::default()).unwrap();
        let mut events = worker.run(async |node| node.events()).await.unwrap();
        flood(&worker).await;
        drop(worker);
        let status = next_change(&mut events, None).await.unwrap_err();

        assert_eq!(status.reason(), Some("WATCH_FELL_BEHIND"));
    }
}
