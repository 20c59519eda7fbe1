//! Ends the worker's connections at shutdown, and makes sure that each is recorded.

use std::{collections::HashMap, time::Duration};

use futures_util::future::join_all;
use tokio::sync::watch;
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use weft::{Connection, ConnectionFilter, Id, Worker};
use weft_base::events::Events;

use super::observer;

/// Counts, per connection, the calls that may not have posted their operation yet.
#[derive(Clone, Default)]
pub(crate) struct Sends(watch::Sender<HashMap<Id, usize>>);

/// Keeps a drain from closing its connection.
pub(crate) struct SendInProgress(Sends, Id);

impl Sends {
    pub(crate) fn begin(&self, connection: Id) -> SendInProgress {
        self.0.send_modify(|counts| *counts.entry(connection).or_default() += 1);
        SendInProgress(self.clone(), connection)
    }

    async fn finished(&self, connection: Id) {
        // This fails only without a sender, and `self` is one.
        let _ = self.0.subscribe().wait_for(|counts| !counts.contains_key(&connection)).await;
    }
}

impl Drop for SendInProgress {
    fn drop(&mut self) {
        let Self(sends, connection) = self;
        sends.0.send_modify(|counts| match counts.get_mut(connection) {
            Some(count @ 2..) => *count -= 1,
            _ => drop(counts.remove(connection)),
        });
    }
}

/// Shuts the connections down. Does nothing if the worker has already stopped.
#[derive(Clone)]
pub(super) struct Shutdown {
    pub(super) worker: Worker,
    pub(super) sends: Sends,
    pub(super) drained: CancellationToken,
    pub(super) events: Events,
    /// The observer and the history's writer.
    pub(super) recorders: TaskTracker,
    /// Tells the recorders that no more events will come.
    pub(super) ended: CancellationToken,
}

impl Shutdown {
    /// Closes the listeners, and each connection once its sends are done. The caller sets the deadline.
    pub(super) async fn drain(self) {
        let sends = self.sends.clone();
        let drain = self.worker.run(async move |node| {
            for listener in node.listeners() {
                // The listener was just listed, so this cannot fail.
                let _ = node.close_listener(&listener.name);
            }
            let close = async |connection: Connection| {
                sends.finished(connection.id()).await;
                connection.close().await
            };
            let all = node.connections(&ConnectionFilter::default(), None, usize::MAX);
            join_all(all.into_iter().filter_map(|info| node.connection(info.id)).map(close)).await;
            // Also drain connections that calls in progress have made meanwhile.
            node.drain(Duration::MAX).await;
        });
        let _ = drain.await;
        self.drained.cancel();
    }

    /// Aborts what a drain has left, and waits until the history has every connection.
    pub(super) async fn finish(self) {
        let last = self.worker.run(async |node| {
            node.drain(Duration::ZERO).await;
            node.connections(&ConnectionFilter::default(), None, usize::MAX)
        });
        for info in last.await.unwrap_or_default() {
            let unread = info.counters.messages_unread;
            observer::record_dropped(&self.events, info.id, unread, "received");
        }
        self.ended.cancel();
        self.recorders.close();
        self.recorders.wait().await;
    }
}
