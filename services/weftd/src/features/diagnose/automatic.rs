//! The tests that weftd runs by itself, at a bounded rate.

use std::{
    collections::HashMap,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use parking_lot::Mutex;
use tokio::{
    sync::Semaphore,
    time::{sleep_until, timeout_at},
};
use weft_diagnosis::path;
use weft_proto::v1::{Diagnosis, PathReport};

use super::{
    Diagnoser, network,
    run::{Peer, Test},
    table,
};

/// At most this many tests start in each `SPACING`, and one of each address.
///
/// Limit (Tests of a path): Tests that weftd starts by itself in 5 s, with at most one for each
/// address.
/// Past it: Further tests wait. Failures with one peer share a test.
const AT_ONCE: usize = 2;
const SPACING: Duration = Duration::from_secs(5);
/// Limit (Tests of a path): Automatic tests that wait.
/// Past it: The test is skipped, and counted.
const MAX_WAITING: usize = 64;
/// A test that starts later than this after a failure says little about it.
///
/// Limit (Tests of a path): Time that an automatic test may wait.
/// Past it: The test is skipped, and counted.
pub(super) const MAX_DELAY: Duration = Duration::from_secs(20);
/// One that began this shortly before a failure sees it too.
pub(super) const MAX_LEAD: Duration = Duration::from_millis(250);

/// An address, and a local port that may be empty.
type Key = (IpAddr, String);
type Outcome = Shared<BoxFuture<'static, Option<Arc<PathReport>>>>;

pub(super) struct Schedule {
    latest: Mutex<HashMap<Key, Entry>>,
    running: Arc<Semaphore>,
}

struct Entry {
    /// `None` while it waits.
    start: Option<Instant>,
    has_ended: bool,
    outcome: Outcome,
}

impl Default for Schedule {
    fn default() -> Self {
        Self { latest: Mutex::default(), running: Semaphore::new(AT_ONCE).into() }
    }
}

impl Diagnoser {
    /// Tests the way to an IP address or a GID, from `port` unless that is empty, and stores the report.
    /// Callers share a test that has not begun. `None` if too many are waiting.
    pub(crate) async fn examine(&self, peer: IpAddr, port: &str) -> Option<Diagnosis> {
        Some(path::diagnose(&*self.test_soon(peer, port)?.await?))
    }

    /// The test runs whether or not the result is awaited.
    pub(crate) fn test_soon(&self, peer: IpAddr, port: &str) -> Option<Outcome> {
        let (key, now) = ((peer.to_canonical(), port.to_owned()), Instant::now());
        let mut latest = self.0.schedule.latest.lock();
        let last_start = match latest.get(&key) {
            Some(Entry { start: Some(start), .. }) if now > *start + MAX_LEAD => Some(*start),
            Some(entry) => return Some(entry.outcome.clone()),
            None => None,
        };
        latest.retain(|_, it| !it.has_ended || it.start.is_some_and(|start| now < start + SPACING));
        if latest.values().filter(|it| it.start.is_none()).count() >= MAX_WAITING {
            self.0.tests.with_label_values(&["skipped"]).inc();
            return None;
        }
        let due = last_start.map_or(now, |start| start + SPACING);
        let (this, own) = (self.clone(), key.clone());
        let task = self.0.context.tasks.spawn(async move {
            let test = Box::pin(this.run_when_due(&own, due, now + MAX_DELAY));
            let report = this.0.context.stopping.run_until_cancelled(test).await.flatten();
            if report.is_none() {
                this.0.tests.with_label_values(&["skipped"]).inc();
                this.0.schedule.latest.lock().remove(&own);
            }
            report
        });
        let outcome = task.map(|report| report.ok().flatten()).boxed().shared();
        latest.insert(key, Entry { start: None, has_ended: false, outcome: outcome.clone() });
        Some(outcome)
    }

    pub(super) fn is_testing(&self, peer: IpAddr, port: &str) -> bool {
        let latest = self.0.schedule.latest.lock();
        latest.get(&(peer.to_canonical(), port.into())).is_some_and(|it| !it.has_ended)
    }

    async fn run_when_due(
        &self,
        key: &Key,
        due: Instant,
        limit: Instant,
    ) -> Option<Arc<PathReport>> {
        let (Schedule { latest, running }, (address, port)) = (&self.0.schedule, key);
        sleep_until(due.into()).await;
        let permit = timeout_at(limit.into(), running.clone().acquire_owned()).await.ok()?.ok()?;
        let (start, start_time) = (Instant::now(), SystemTime::now());
        latest.lock().get_mut(key)?.start = Some(start);
        let test = Test { diagnoser: self, address: Some(*address), port, start_time };
        let report = test.run(self.peer_at(*address).await).await;
        self.0.tests.with_label_values(&[path::diagnose(&report).id]).inc();
        table::add(&self.0.context.store, port, &report).await;
        let mut latest = latest.lock();
        latest
            .get_mut(key)
            .filter(|it| it.start == Some(start))
            .into_iter()
            .for_each(|it| it.has_ended = true);
        tokio::spawn(async move {
            sleep_until((start + SPACING).into()).await;
            drop(permit);
        });
        Some(report.into())
    }

    /// Whom to ask about an address: the peer that has it, or else whoever has messaging there.
    async fn peer_at(&self, ip: IpAddr) -> Option<Peer> {
        let messaging = &self.0.messaging;
        messaging.require().ok()?;
        if network::is_own(ip).await {
            return None;
        }
        if let Some(peer) = self.0.directory.find(messaging, ip).await {
            return Some(peer);
        }
        let check = messaging.call(move |it| {
            it.check_peer_address(&SocketAddr::new(ip, it.address().port()).into())
        });
        Some(Peer { name: None, address: check.await.ok()?.ok()? })
    }
}
