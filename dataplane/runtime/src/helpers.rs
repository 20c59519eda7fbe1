//! A watchdog for the threads that make blocking calls.

#![cfg_attr(not(feature = "rdma"), allow(dead_code, reason = "only devices need such threads"))]

use std::{
    fmt,
    sync::{Arc, Mutex, Weak},
    time::{Duration, Instant},
};

use crate::lock;

/// A port's thread returns from `umad_recv` ten times a second.
const UMAD_TIMEOUT: Duration = Duration::from_secs(5);
/// Reading ports takes milliseconds, unless firmware does not answer.
const DEVICE_TIMEOUT: Duration = Duration::from_secs(15);
/// A running ibacm answers well within this, even if its SA does not.
const ROUTE_TIMEOUT: Duration = Duration::from_secs(120);

static WATCHED: Mutex<Vec<Weak<Watched>>> = Mutex::new(Vec::new());

/// A kind of thread that makes blocking calls for a [`Worker`](crate::Worker) or for [`sa`](crate::sa).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Helper {
    /// Asks rdma_cm for the route of each connection on verbs that has no cached path.
    Routes,
    /// Receives the SA's replies on one port.
    Umad,
    /// Scans for InfiniBand ports and their changes.
    PortScan,
    /// Watches the ports that carry messages.
    Rails,
}

impl Helper {
    /// For health checks: this process's helpers that have had work for too long without progress.
    pub fn stalled() -> Vec<Self> {
        let now = Instant::now();
        let mut watched = lock(&WATCHED).iter().filter_map(Weak::upgrade).collect::<Vec<_>>();
        watched.retain(|it| it.is_stalled(now));
        let mut stalled: Vec<_> = watched.iter().map(|it| it.helper).collect();
        stalled.sort_unstable();
        stalled.dedup();
        stalled
    }

    fn timeout(self) -> Duration {
        match self {
            Self::Routes => ROUTE_TIMEOUT,
            Self::Umad => UMAD_TIMEOUT,
            Self::PortScan | Self::Rails => DEVICE_TIMEOUT,
        }
    }
}

impl fmt::Display for Helper {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Routes => "the route thread",
            Self::Umad => "a port's umad thread",
            Self::PortScan => "the scan of InfiniBand ports",
            Self::Rails => "the scan of messaging's ports",
        })
    }
}

struct Watched {
    helper: Helper,
    /// `None` while it has no work.
    busy_since: Mutex<Option<Instant>>,
}

impl Watched {
    fn is_stalled(&self, now: Instant) -> bool {
        lock(&self.busy_since).is_some_and(|since| since + self.helper.timeout() <= now)
    }
}

/// A helper thread's heartbeat. The thread is watched until this is dropped.
pub(crate) struct Pulse(Arc<Watched>);

impl Pulse {
    pub(crate) fn new(helper: Helper) -> Self {
        let own = Arc::new(Watched { helper, busy_since: Mutex::new(None) });
        let mut all = lock(&WATCHED);
        all.retain(|watched| watched.strong_count() > 0);
        all.push(Arc::downgrade(&own));
        Self(own)
    }

    pub(crate) fn busy_marker(&self) -> BusyMarker {
        BusyMarker(Arc::downgrade(&self.0))
    }

    /// Records progress: the helper is starting a step.
    pub(crate) fn beat(&self) {
        *lock(&self.0.busy_since) = Some(Instant::now());
    }

    pub(crate) fn rest(&self) {
        *lock(&self.0.busy_since) = None;
    }
}

/// Lets a producer mark a helper as busy, so that one that never wakes counts as stalled too.
pub(crate) struct BusyMarker(Weak<Watched>);

impl BusyMarker {
    /// Call this before the helper can see the work, or it might already be idle again.
    pub(crate) fn mark_busy(&self) {
        if let Some(watched) = self.0.upgrade() {
            lock(&watched.busy_since).get_or_insert_with(Instant::now);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_helper_that_has_work_stalls_and_more_work_does_not_hide_that() {
        let pulse = Pulse::new(Helper::Routes);
        let stalls = || pulse.0.is_stalled(Instant::now() + ROUTE_TIMEOUT);
        assert!(!stalls());
        pulse.busy_marker().mark_busy();
        assert!(stalls());

        let since = *lock(&pulse.0.busy_since);
        pulse.busy_marker().mark_busy();
        assert_eq!(*lock(&pulse.0.busy_since), since);
        let due = since.unwrap() + ROUTE_TIMEOUT;
        assert!(pulse.0.is_stalled(due) && !pulse.0.is_stalled(due - Duration::from_nanos(1)));

        pulse.rest();
        assert!(!stalls());
        pulse.beat();
        assert!(stalls());
    }
}
