//! The stored events, as the API lists and watches them.

use std::mem;

use futures_util::stream;
use tokio::sync::watch;
use weft_base::{
    error::{self, Result, invalid},
    grpc::stream::{Responses, until_stopping},
    store::{Store, events::StoredEvent},
    time::timestamp,
};
use weft_proto::v1::{self, WatchEventsRequest, WatchEventsResponse};

use super::NodeApi;

/// The most events that a watcher holds in memory.
const WATCH_BATCH: usize = 256;

impl NodeApi {
    pub(super) async fn watch_events(
        &self,
        request: WatchEventsRequest,
    ) -> Result<Responses<WatchEventsResponse>> {
        let watcher = Watcher::new(self.context.store.clone(), request).await?;
        let responses = stream::try_unfold(watcher, |mut watcher| async {
            Ok(Some((watcher.next().await?, watcher)))
        });
        Ok(until_stopping(&self.context.stopping, responses))
    }
}

/// Follows the table of events at its client's pace, so a slow client holds nothing up.
struct Watcher {
    store: Store,
    subject: String,
    latest: watch::Receiver<u64>,
    position: u64,
    unsent: std::vec::IntoIter<StoredEvent>,
    missed: u64,
}

impl Watcher {
    async fn new(store: Store, request: WatchEventsRequest) -> Result<Self> {
        let latest = store.latest_event();
        // Read the table, since a client can list an event just before `latest` has it.
        let newest =
            store.events_before(None, "", None, 1).await?.first().map_or(0, |e| e.sequence);
        let position = request.after_sequence.unwrap_or(newest);
        if position > newest {
            let problem = format!("the newest event is {newest}; was the state folder replaced?");
            return Err(invalid("after_sequence", problem));
        }
        let unsent = Vec::new().into_iter();
        Ok(Self { store, subject: request.subject, latest, position, unsent, missed: 0 })
    }

    async fn next(&mut self) -> Result<WatchEventsResponse> {
        loop {
            if let Some(event) = self.unsent.next() {
                let (event, missed_count) =
                    (Some(event_to_proto(event)), mem::take(&mut self.missed));
                return Ok(WatchEventsResponse { event, missed_count });
            }
            let newer = self.latest.wait_for(|&latest| latest > self.position);
            newer.await.map_err(|_| error::stopping())?;
            let step = self.store.events_after(self.position, &self.subject, WATCH_BATCH).await?;
            self.position = step.position;
            self.missed += step.missed;
            self.unsent = step.events.into_iter();
        }
    }
}

pub(super) fn event_to_proto(StoredEvent { sequence, event }: StoredEvent) -> v1::Event {
    v1::Event {
        sequence,
        time: Some(timestamp(event.time)),
        severity: event.severity.into(),
        kind: event.kind.into(),
        subject: event.subject,
        message: event.message,
    }
}
