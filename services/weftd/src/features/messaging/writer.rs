//! Writes to the disk the messages that no receiver has taken.

use std::{
    pin::pin,
    time::{Duration, Instant},
};

use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use weft::messaging::{StoreFault, Write};
use weft_base::store::StoreError;

use super::{Messaging, database::Database, observer::PeerEvent};

/// After this long without a write, the file shrinks.
const IDLE: Duration = Duration::from_secs(1);
/// Failed writes are retried sooner than this, so this long without a failure means recovery.
const RECOVERY: Duration = Duration::from_secs(1);

/// Writes messages until `stop` is cancelled.
pub(super) async fn run(messaging: Messaging, mut database: Database, stop: CancellationToken) {
    let (mut result, mut last_failure) = (None, None);
    loop {
        let next = messaging.run(async move |messenger| {
            result.into_iter().for_each(|result| messenger.finish_write(result));
            Ok(messenger.next_write().await)
        });
        let (mut next, mut wait) = (pin!(stop.run_until_cancelled(next)), IDLE);
        let next = loop {
            if !database.may_shrink {
                break next.await;
            }
            match timeout(std::mem::take(&mut wait), &mut next).await {
                Ok(next) => break next,
                Err(_) => database.shrink().await,
            }
        };
        let Some(Ok(write)) = next else { break };
        let previous: Option<Instant> = last_failure;
        let outcome = database.write(&write).await;
        last_failure = outcome.is_err().then(Instant::now).or(previous);
        let has_recovered = previous.is_some_and(|time| time.elapsed() >= RECOVERY);
        match &outcome {
            Err(error) if previous.is_none() => {
                let message = format!("senders wait, since messages cannot be stored: {error}");
                messaging.context.events.record(PeerEvent::StoreFailed, "", message);
            }
            Ok(()) if has_recovered && matches!(write, Write::Store(_)) => {
                messaging.context.events.record(
                    PeerEvent::StoreRecovered,
                    "",
                    "messages are stored again",
                );
                last_failure = None;
            }
            _ => {}
        }
        result = Some(outcome.map_err(|error| match error {
            StoreError::Full => StoreFault::DiskFull,
            _ => StoreFault::Other,
        }));
    }
    database.close().await;
}
