//! Feeds one call's queries to a port through a window, and batches their results.

use std::{pin::pin, time::Duration};

use futures_util::{
    FutureExt, Stream, StreamExt,
    future::BoxFuture,
    stream::{self, FuturesUnordered},
};
use tokio::{sync::watch, task::coop, time::sleep};
use weft::sa::Port;

use crate::features::paths::layers::Layers;

/// A call keeps at least this many queries submitted, so that the port seldom waits for the call's task.
const MIN_WINDOW: usize = 64;
/// About 150 KiB of results.
const MAX_BATCH: usize = 1024;
/// How long a result waits for others to share its response.
const LINGER: Duration = Duration::from_millis(10);

/// One piece of a call's work, just after its start.
pub(super) enum Started<T> {
    /// Finished at once, like a cache hit, so it uses no slot in the window.
    Done(T),
    Waiting(BoxFuture<'static, T>),
}

/// The results of `work`, which starts a piece each time that it is advanced. The first batch comes
/// at once, and may be empty.
///
/// Batches are made as the client takes them, so one that stops reading stops its queries, and
/// dropping the stream cancels them.
pub(super) fn batches<T, I: Iterator<Item = Started<T>>>(
    port: Port,
    layers: watch::Receiver<Layers>,
    work: I,
) -> impl Stream<Item = Vec<T>> {
    let window = Window { port, layers, unstarted: Some(work), waiting: FuturesUnordered::new() };
    stream::unfold((window, true), |(mut window, is_first)| async move {
        // Yield, since a long run of cache hits would otherwise hog the thread.
        coop::consume_budget().await;
        let mut batch = Vec::new();
        if !is_first {
            while batch.is_empty() && window.advance(&mut batch).await {}
            if batch.is_empty() {
                return None;
            }
        }
        window.top_up(&mut batch).await;
        Some((batch, (window, false)))
    })
}

struct Window<T, I> {
    port: Port,
    layers: watch::Receiver<Layers>,
    unstarted: Option<I>,
    waiting: FuturesUnordered<BoxFuture<'static, T>>,
}

impl<T, I: Iterator<Item = Started<T>>> Window<T, I> {
    async fn top_up(&mut self, batch: &mut Vec<T>) {
        // Lazy, so that a batch that waits for nothing has no timer.
        let mut linger = pin!(async { sleep(LINGER).await });
        while batch.len() < MAX_BATCH {
            let advanced = self.advance(batch).now_or_never();
            let more = match advanced {
                Some(more) => more,
                None => tokio::select! {
                    biased;
                    () = &mut linger => false,
                    more = self.advance(batch) => more,
                },
            };
            if !more {
                return;
            }
        }
    }

    /// Starts what fits, or else waits for a result. False when all work is done. Cancel safe.
    async fn advance(&mut self, batch: &mut Vec<T>) -> bool {
        let (size, before) = (self.size(), batch.len());
        while self.waiting.len() < size
            && batch.len() < MAX_BATCH
            && let Some(work) = &mut self.unstarted
        {
            match work.next() {
                Some(Started::Done(result)) => batch.push(result),
                Some(Started::Waiting(result)) => self.waiting.push(result),
                None => self.unstarted = None,
            }
        }
        if batch.len() > before {
            return true;
        }
        tokio::select! {
            biased;
            result = self.waiting.next() => result.map(|result| batch.push(result)).is_some(),
            // A higher depth widens the window at once, even while the SA is silent.
            Ok(()) = self.layers.changed() => true,
        }
    }

    /// No one call may fill the port's queue.
    fn size(&self) -> usize {
        let queue_limit = self.layers.borrow().queue_limit();
        (2 * self.port.depth()).max(MIN_WINDOW).min(queue_limit.div_ceil(2))
    }
}
