//! Readings that can block for ever, such as a hung adapter's files in sysfs.

use std::{
    sync::Arc,
    thread,
    time::{Duration, SystemTime},
};

use tokio::{
    sync::watch,
    time::{Instant, timeout_at},
};

/// Longer than any usual scrape interval, so that a slow source always has something to show.
const MAX_AGE: Duration = Duration::from_secs(120);

/// Takes a reading when asked, on a thread of its own. Callers share the one that is under way, so
/// a hung source holds one thread however often it is asked. It is cheap to clone.
pub struct Sampler<T> {
    read: Arc<dyn Fn() -> T + Send + Sync>,
    state: watch::Sender<State<T>>,
}

struct State<T> {
    /// When the reading that is under way began.
    began: Option<Instant>,
    last: Option<Arc<Sample<T>>>,
}

/// A finished reading.
pub struct Sample<T> {
    pub value: T,
    pub time: SystemTime,
    finished: Instant,
}

impl<T> Sample<T> {
    pub fn age(&self) -> Duration {
        self.finished.elapsed()
    }
}

impl<T> Clone for Sampler<T> {
    fn clone(&self) -> Self {
        Self { read: self.read.clone(), state: self.state.clone() }
    }
}

impl<T: Send + Sync + 'static> Sampler<T> {
    pub fn new(read: impl Fn() -> T + Send + Sync + 'static) -> Self {
        Self { read: Arc::new(read), state: watch::Sender::new(State { began: None, last: None }) }
    }

    /// Takes a new reading. `timeout` runs from the reading's start, so only the first callers wait for a
    /// hung source.
    pub async fn fresh(&self, timeout: Duration) -> Option<Arc<Sample<T>>> {
        let began = self.begin()?;
        let mut state = self.state.subscribe();
        let finished = state.wait_for(|state| state.began != Some(began));
        timeout_at(began + timeout, finished).await.ok()?.ok()?.last.clone()
    }

    /// A new reading, or failing that the last one, while it is recent.
    pub async fn recent(&self, timeout: Duration) -> Option<Arc<Sample<T>>> {
        let fresh = self.fresh(timeout).await;
        fresh.or_else(|| self.state.borrow().last.clone().filter(|last| last.age() < MAX_AGE))
    }

    /// Starts or joins a reading, and returns its start time. `None` if no thread can be spawned.
    fn begin(&self) -> Option<Instant> {
        let mut began = None;
        self.state.send_if_modified(|state| {
            if state.began.is_none() {
                let sampler = self.clone();
                let thread = thread::Builder::new().name("weftd-read".into());
                state.began = thread.spawn(move || sampler.take()).ok().map(|_| Instant::now());
            }
            began = state.began;
            false
        });
        began
    }

    fn take(&self) {
        let value = (self.read)();
        let sample = Sample { value, time: SystemTime::now(), finished: Instant::now() };
        self.state.send_replace(State { began: None, last: Some(Arc::new(sample)) });
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use parking_lot::Mutex;

    use super::*;

    const LONG: Duration = Duration::from_secs(120);

    #[tokio::test]
    async fn a_hung_source_holds_one_thread_and_its_last_reading_stands_in() {
        let (values, source) = mpsc::channel();
        let source = Mutex::new(source);
        let sampler = Sampler::new(move || source.lock().recv().unwrap_or(0));
        values.send(1).unwrap();
        assert_eq!(sampler.fresh(LONG).await.unwrap().value, 1);

        for _ in 0..10 {
            assert!(sampler.fresh(Duration::ZERO).await.is_none());
            assert_eq!(sampler.recent(Duration::ZERO).await.unwrap().value, 1);
        }
        // Any extra thread would be blocked on `source`, and would take these values.
        let (shared, ()) =
            tokio::join!(biased; sampler.fresh(LONG), async { values.send(2).unwrap() });
        assert_eq!(shared.unwrap().value, 2);
        values.send(3).unwrap();
        assert_eq!(sampler.fresh(LONG).await.unwrap().value, 3);
    }
}
