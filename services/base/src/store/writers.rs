//! The tasks that store queued events and audit records.

use std::time::Duration;

use prometheus::IntCounter;
use tokio::{sync::mpsc, time::timeout};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{MAX_BATCH, Store};
use crate::{
    audit::{Audit, Entry},
    events::Events,
    telemetry::Metrics,
};

pub struct Writers {
    events: Events,
    finishing: CancellationToken,
    tasks: TaskTracker,
}

impl Writers {
    pub fn start(store: &Store, metrics: &Metrics) -> prometheus::Result<(Self, Audit)> {
        let (audit, queued, dropped) = Audit::new(metrics)?;
        let (finishing, tasks) = (CancellationToken::new(), TaskTracker::new());
        tasks.spawn(write_events(store.clone()));
        tasks.spawn(write_audit(queued, store.clone(), dropped, finishing.clone()));
        tasks.close();
        Ok((Self { events: store.0.events.clone(), finishing, tasks }, audit))
    }

    /// Writes what is queued, then stops.
    pub async fn finish(self) {
        self.events.close();
        self.finishing.cancel();
        self.tasks.wait().await;
    }
}

async fn write_events(store: Store) {
    while let events @ [_, ..] = &store.0.events.next_batch().await[..] {
        if let Err(error) = store.append_events(events).await {
            tracing::error!(count = events.len(), "events could not be stored: {error}");
        }
    }
}

async fn write_audit(
    mut queued: mpsc::Receiver<Entry>,
    store: Store,
    dropped: IntCounter,
    finishing: CancellationToken,
) {
    loop {
        let mut batch = Vec::new();
        tokio::select! {
            biased;
            _ = queued.recv_many(&mut batch, MAX_BATCH) => {}
            () = finishing.cancelled() => {}
        }
        if batch.is_empty() {
            return;
        }
        if let Err(error) = store.append_audit(&batch).await {
            dropped.inc_by(batch.len() as u64);
            tracing::error!(count = batch.len(), "audit records could not be stored: {error}");
        }
        if batch.len() < MAX_BATCH {
            let _ = timeout(BATCH_INTERVAL, finishing.cancelled()).await;
        }
    }
}

/// Batches audit records, so that a burst of connects does not cost a sync each.
const BATCH_INTERVAL: Duration = Duration::from_millis(100);

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        events::Severity,
        store::tests::{TestEvent, open_with_events},
    };

    #[tokio::test]
    async fn a_flood_gives_a_few_events_a_summary_and_an_exact_count() {
        let folder = tempfile::tempdir().unwrap();
        let (store, events, metrics) = open_with_events(&folder, &[]).await;
        let (writer, _audit) = Writers::start(&store, &metrics).unwrap();
        for _ in 0..5000 {
            events.record(TestEvent::Flood, "", "refused");
        }
        events.record(TestEvent::Happened, "", "x".repeat(1 << 20));
        writer.finish().await;

        let stored = store.events_before(None, "", None, 100).await.unwrap();
        assert_eq!(stored.len(), 12);
        assert_eq!(stored[0].event.message, "4990 more test.flood events were not recorded");
        assert_eq!(stored[0].event.severity, Severity::Warning);
        assert_eq!(stored[1].event.message.len(), 2048);
        let scrape = metrics.scrape().await.unwrap();
        assert!(scrape.contains("weft_events_total{kind=\"test.flood\"} 5000\n"), "{scrape}");
    }
}
