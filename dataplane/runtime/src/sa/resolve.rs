use std::{
    pin::Pin,
    task::{Context, Poll, ready},
    time::{Duration, Instant},
};

use tokio::sync::oneshot;
use weft_protocol::sa::{
    Completion, PathError, PathQuery, PathRecord, QueryId, Request, Requester,
};

use super::Port;

/// The end of a path query, with its timing.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Resolution {
    /// The path, or why there is none.
    pub result: Result<PathRecord, PathError>,
    /// When the query joined the queue.
    pub submitted: Instant,
    /// How long it waited for a credit.
    pub queued: Duration,
    /// How long it took from the first send to its end.
    pub flight: Duration,
    /// How many MADs were sent for it.
    pub attempts: u32,
}

/// A path query in progress. Dropping it cancels the query: it is not sent, or not sent again.
#[derive(Debug)]
#[must_use = "dropping it cancels the query"]
pub struct Resolve {
    port: Port,
    id: QueryId,
    end: oneshot::Receiver<Completion<()>>,
}

impl Port {
    /// Asks the SA for a path from this port. The query joins the queue now, not when it is polled.
    pub fn resolve(&self, query: PathQuery) -> Resolve {
        let (caller, end) = oneshot::channel();
        let id = self.update(|state| {
            let request = Request::path(state.attachment.gid, &query);
            state.engine.submit(Instant::now(), request, Requester::Local, caller)
        });
        self.0.wake.notify_one();
        Resolve { port: self.clone(), id, end }
    }
}

impl Future for Resolve {
    type Output = Resolution;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Resolution> {
        let end = ready!(Pin::new(&mut self.end).poll(context));
        let Completion { outcome, submitted, queued, flight, attempts, .. } =
            end.expect("the engine ends every query, and this future keeps it alive");
        Poll::Ready(Resolution { result: outcome.into_path(), submitted, queued, flight, attempts })
    }
}

impl Drop for Resolve {
    fn drop(&mut self) {
        if !self.end.is_terminated() {
            self.port.update(|state| state.engine.cancel(Instant::now(), self.id));
        }
    }
}
