use std::sync::Arc;

use tokio::sync::broadcast::{self, error::RecvError};

use crate::{ConnectionInfo, Id, ListenerInfo, Outcome, RequestInfo};

/// Several bursts of a full default backlog.
///
/// Limit (gRPC calls): Unread changes in a watch of connection requests.
/// Past it: `WATCH_FELL_BEHIND`
const CAPACITY: usize = 16_384;

/// Something that happened on a worker.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Event {
    /// A request waits for a decision.
    RequestPending(Arc<RequestInfo>),
    /// A request has ended. Each does so exactly once.
    #[non_exhaustive]
    RequestEnded {
        /// The request.
        request: Arc<RequestInfo>,
        /// How it ended.
        outcome: Outcome,
        /// Whether it was announced as pending first.
        was_pending: bool,
    },
    /// A connection can carry data.
    ConnectionEstablished(Arc<ConnectionInfo>),
    /// A connection has ended, established or not. Each does so exactly once.
    ConnectionEnded(Arc<ConnectionInfo>),
    /// An ended connection's unread messages were [discarded](crate::Connection::discard_unread).
    #[non_exhaustive]
    MessagesDiscarded {
        /// The connection.
        connection: Id,
        /// How many messages.
        count: u64,
    },
    /// A connection that ended with unread messages has none left: each was received or discarded.
    ConnectionEmptied(Id),
    /// A listener has lost or gained a binding.
    BindingsChanged(Arc<ListenerInfo>),
    /// A listener has been closed, and each of its waiting requests has ended.
    ListenerClosed(Arc<ListenerInfo>),
}

/// A subscriber fell behind, and this many events were dropped for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the subscriber fell behind and missed {0} events")]
pub struct Missed(pub u64);

/// A subscription to a worker's events. It can be sent to any thread, and never blocks the worker.
#[derive(Debug)]
pub struct Events<E = Event>(broadcast::Receiver<E>);

impl<E: Clone> Events<E> {
    /// The next event, or `None` once the worker has stopped. Cancelling this loses nothing.
    pub async fn next(&mut self) -> Option<Result<E, Missed>> {
        match self.0.recv().await {
            Ok(event) => Some(Ok(event)),
            Err(RecvError::Lagged(count)) => Some(Err(Missed(count))),
            Err(RecvError::Closed) => None,
        }
    }

    /// Whether every event so far has been taken.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

pub(crate) struct Publisher<E = Event>(broadcast::Sender<E>);

impl<E: Clone> Publisher<E> {
    pub(crate) fn new() -> Self {
        Self(broadcast::Sender::new(CAPACITY))
    }

    pub(crate) fn subscribe(&self) -> Events<E> {
        Events(self.0.subscribe())
    }

    /// Publishes an event. It is built only if there is a subscriber.
    pub(crate) fn publish(&self, event: impl FnOnce() -> E) {
        if self.0.receiver_count() > 0 {
            // The last subscriber may have just left, which loses nothing.
            let _ = self.0.send(event());
        }
    }
}
