use std::{
    cmp::Reverse,
    fmt, iter, mem,
    sync::{
        Arc, Mutex, PoisonError, RwLock, RwLockReadGuard,
        atomic::{AtomicBool, AtomicU32, Ordering},
    },
    time::Instant,
};

use tokio::sync::{Notify, oneshot};
use weft_protocol::sa::{
    Cache, CacheSettings, Engine, Lid, Locator, Outcome, PendingId, Resolution, Settings,
};

use super::{
    link::{Attachment, Link},
    lock,
};
use crate::{Histogram, PortName};

/// Where a lookup's result is delivered.
pub(super) type Caller = oneshot::Sender<Resolution>;

/// A handle to one port's engine and path cache.
#[derive(Clone)]
pub struct Port(pub(super) Arc<Shared>);

/// Callers put their queries straight into the engine's bounded queue, so there is no second queue
/// and a status is always exact. `state` is never locked during I/O.
pub(super) struct Shared {
    name: PortName,
    simulated: bool,
    pub state: Mutex<State>,
    link: RwLock<Option<Box<dyn Link>>>,
    /// Tells the driver that there may be something to send, or an earlier deadline.
    pub wake: Notify,
    pub rescan: Arc<Notify>,
    /// The next scan must read this port's device.
    pub is_suspect: AtomicBool,
    /// How well it suits a default, as of the last scan: higher is better.
    pub rank: AtomicU32,
}

pub(super) struct State {
    pub engine: Engine<PendingId>,
    pub cache: Cache<Caller>,
    pub attachment: Attachment,
    pub locator: Locator,
    /// Where a subnet manager was last seen. A port that is down shows none.
    pub last_sm_lid: Option<Lid>,
    /// Why the port has no link, if its state does not explain that.
    pub fault: Option<String>,
    pub stopped: bool,
    /// When the driver's timer fires.
    pub timer_deadline: Option<Instant>,
    pub queue_time: Histogram,
    pub flight_time: Histogram,
}

impl State {
    /// Every reply postpones the next deadline, so the timer is only ever moved earlier.
    pub(super) fn needs_earlier_timer(&self) -> bool {
        self.poll_timeout()
            .is_some_and(|deadline| self.timer_deadline.is_none_or(|set| deadline < set))
    }

    pub(super) fn update_timer(&mut self) -> Option<Instant> {
        self.timer_deadline = self.timer_deadline.into_iter().chain(self.poll_timeout()).min();
        self.timer_deadline
    }

    fn poll_timeout(&self) -> Option<Instant> {
        let times =
            [self.engine.poll_timeout(), self.locator.poll_timeout(), self.cache.poll_timeout()];
        times.into_iter().flatten().min()
    }

    pub(super) fn handle_timeout(&mut self, now: Instant) {
        self.engine.handle_timeout(now);
        self.cache.handle_timeout(now, &self.engine);
    }
}

impl Port {
    /// The port's name.
    pub fn name(&self) -> &PortName {
        &self.0.name
    }

    /// Whether this is the port of [`Config::simulated_hosts`](super::Config::simulated_hosts).
    pub fn is_simulated(&self) -> bool {
        self.0.simulated
    }

    pub(super) fn new(
        name: PortName,
        simulated: bool,
        settings: Settings,
        cache: CacheSettings,
        queue_limit: usize,
        rescan: Arc<Notify>,
    ) -> Self {
        let mut engine = Engine::new(settings, queue_limit);
        engine.seed(fastrand::u64(..));
        let state = Mutex::new(State {
            engine,
            cache: Cache::new(cache),
            attachment: Attachment::default(),
            locator: Locator::default(),
            last_sm_lid: None,
            fault: Some("the port is being opened".into()),
            stopped: false,
            timer_deadline: None,
            queue_time: Histogram::default(),
            flight_time: Histogram::default(),
        });
        let (link, wake, is_suspect, rank) = Default::default();
        Self(Arc::new(Shared { name, simulated, state, link, wake, rescan, is_suspect, rank }))
    }

    /// Sorts the ports that suit a default first.
    pub(crate) fn rank(&self) -> Reverse<u32> {
        Reverse(self.0.rank.load(Ordering::Relaxed))
    }

    /// Has the port read again soon.
    pub(super) fn request_scan(&self) {
        self.0.is_suspect.store(true, Ordering::Release);
        self.0.rescan.notify_one();
    }

    pub(super) fn link(&self) -> RwLockReadGuard<'_, Option<Box<dyn Link>>> {
        self.0.link.read().unwrap_or_else(PoisonError::into_inner)
    }

    /// Replaces the link. The old one is dropped outside the lock, because that waits for its
    /// thread, which may be sending.
    pub(super) fn set_link(&self, mut link: Option<Box<dyn Link>>) {
        mem::swap(&mut *self.0.link.write().unwrap_or_else(PoisonError::into_inner), &mut link);
    }

    /// Changes the state, and delivers the result of every lookup that finishes.
    pub(super) fn update<R>(&self, change: impl FnOnce(&mut State) -> R) -> R {
        let mut guard = lock(&self.0.state);
        let state = &mut *guard;
        let result = change(state);
        if state.stopped {
            state.engine.cancel_all(Instant::now());
        }
        while let Some(end) = state.engine.poll_completion() {
            if end.attempts > 0 {
                state.queue_time.record(end.queued);
                state.flight_time.record(end.flight);
            }
            if matches!(end.outcome, Outcome::SendFailed(_)) {
                self.request_scan();
            }
            state.cache.handle_completion(Instant::now(), &mut state.engine, end);
        }
        let ended: Vec<_> = iter::from_fn(|| state.cache.poll_resolution()).collect();
        // Unlock first, because a caller's waker may run any code.
        drop(guard);
        for (caller, resolution) in ended {
            let _ = caller.send(resolution);
        }
        result
    }
}

impl fmt::Debug for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Port({})", self.0.name)
    }
}
