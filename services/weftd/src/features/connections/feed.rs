//! The worker's events, with an exact account of what was lost by falling behind.

use std::collections::VecDeque;

use tokio::task::coop::unconstrained;
use tokio_util::sync::CancellationToken;
use weft::{Event, Events, Missed, Transport, Worker};

/// What was dropped before it could be read.
#[derive(Debug, PartialEq)]
pub(super) struct Gap {
    pub(super) events: u64,
    /// How many of those events were `ConnectionEnded`.
    pub(super) connections: u64,
}

pub(super) struct Feed {
    worker: Worker,
    /// `None` once the worker has stopped.
    events: Option<Events>,
    /// Taken from `events`, and not yet passed on.
    backlog: VecDeque<Event>,
    /// The ended connections that have been taken from `events`, or counted in a gap.
    accounted: u64,
    ended: CancellationToken,
}

impl Feed {
    /// Call this before the first connection. The feed drains and ends once `ended` is cancelled.
    pub(super) async fn start(
        worker: Worker,
        ended: CancellationToken,
    ) -> Result<Self, weft::Error> {
        let events = Some(worker.run(async |node| node.events()).await?);
        Ok(Self { worker, events, backlog: VecDeque::new(), accounted: 0, ended })
    }

    pub(super) async fn next(&mut self) -> Option<Result<Event, Gap>> {
        if let Some(event) = self.backlog.pop_front() {
            return Some(Ok(event));
        }
        let events = self.events.as_mut()?;
        let next = match self.ended.run_until_cancelled(events.next()).await {
            Some(next) => next,
            None if events.is_empty() => None,
            None => events.next().await,
        };
        match next? {
            Ok(event) => {
                self.accounted += u64::from(is_end(&event));
                Some(Ok(event))
            }
            Err(Missed(count)) => self.catch_up(count).await.map(Err),
        }
    }

    /// Drains the subscription on the worker, so that no connection ends before the total is read.
    async fn catch_up(&mut self, mut missed: u64) -> Option<Gap> {
        let mut events = self.events.take()?;
        let job = async move |node: weft::Node| {
            let mut backlog = VecDeque::new();
            while !events.is_empty()
                && let Some(next) = unconstrained(events.next()).await
            {
                match next {
                    Ok(event) => backlog.push_back(event),
                    Err(Missed(count)) => missed += count,
                }
            }
            (events, backlog, missed, node.stats())
        };
        let (events, backlog, missed, stats) = self.worker.run(job).await.ok()?;
        let total = Transport::ALL.into_iter().flat_map(|on| stats.on(on).ended.values()).sum();
        let seen = self.accounted + backlog.iter().filter(|event| is_end(event)).count() as u64;
        (self.events, self.backlog, self.accounted) = (Some(events), backlog, total);
        Some(Gap { events: missed, connections: total.saturating_sub(seen) })
    }
}

fn is_end(event: &Event) -> bool {
    matches!(event, Event::ConnectionEnded(_))
}

#[cfg(test)]
pub(crate) mod tests {
    use weft::{ConnectOptions, ListenerOptions, WorkerConfig};

    use super::*;

    const FLOOD: u64 = 17_000;

    /// Ends more connections than a subscription holds events. Verbs has no device for loopback.
    pub(crate) async fn flood(worker: &Worker) {
        let flood = worker.run(async |node| {
            let mut options = ConnectOptions::new("127.0.0.1:1".parse().unwrap());
            options.transports = vec![Transport::Verbs];
            let all: Vec<_> = (0..FLOOD).map(|_| node.connect(options.clone()).unwrap()).collect();
            for connection in all {
                connection.ended().await;
            }
        });
        flood.await.unwrap();
    }

    #[tokio::test]
    async fn a_gap_counts_exactly_the_connections_that_it_hides() {
        let (worker, ended) =
            (Worker::start(WorkerConfig::default()).unwrap(), CancellationToken::new());
        let mut feed = Feed::start(worker.clone(), ended.clone()).await.unwrap();
        let one_other_event = worker.run(async |node| {
            node.listen(ListenerOptions::new("a", "127.0.0.1:0".parse().unwrap())).unwrap();
            node.close_listener("a").unwrap();
        });
        one_other_event.await.unwrap();
        flood(&worker).await;
        ended.cancel();

        let gap = feed.next().await.unwrap().unwrap_err();
        let mut seen = 0;
        while let Some(event) = feed.next().await {
            seen += u64::from(is_end(&event.unwrap()));
        }
        assert_eq!(gap, Gap { events: FLOOD - seen + 1, connections: FLOOD - seen });
    }
}
