//! Settings that a reload can change.

use std::{future::pending, sync::Arc};

use parking_lot::Mutex;
use tokio::sync::watch;

/// Holds a service's settings. It is cheap to clone.
#[derive(Clone)]
pub struct Publisher<S> {
    current: Arc<Mutex<Arc<S>>>,
    changes: watch::Sender<()>,
}

impl<S: Send + Sync + 'static> Publisher<S> {
    pub fn new(settings: S) -> Self {
        Self { current: Arc::new(Mutex::new(settings.into())), changes: watch::Sender::new(()) }
    }

    pub fn get(&self) -> Arc<S> {
        self.current.lock().clone()
    }

    pub fn live(&self) -> Live<S> {
        let current = self.current.clone();
        Live { read: Arc::new(move || current.lock().clone()), changes: self.changes.subscribe() }
    }

    pub fn publish(&self, new: S) {
        *self.current.lock() = new.into();
        self.changes.send_replace(());
    }

    /// Publishes `new` only if `old` is still current. Returns whether it did.
    pub fn replace(&self, old: &Arc<S>, new: S) -> bool {
        let mut current = self.current.lock();
        let is_current = Arc::ptr_eq(&current, old);
        if is_current {
            *current = new.into();
            self.changes.send_replace(());
        }
        is_current
    }
}

/// Settings, as of the last reload. It is cheap to clone.
#[derive(Clone)]
pub struct Live<T> {
    read: Arc<dyn Fn() -> Arc<T> + Send + Sync>,
    changes: watch::Receiver<()>,
}

impl<T: Send + Sync + 'static> Live<T> {
    /// Settings that no reload changes.
    pub fn fixed(settings: T) -> Self {
        Publisher::new(settings).live()
    }

    /// Follows one part of these settings.
    pub fn part<P: 'static>(&self, part: fn(&T) -> &Arc<P>) -> Live<P> {
        let read = self.read.clone();
        Live { read: Arc::new(move || part(&read()).clone()), changes: self.changes.clone() }
    }

    pub fn get(&self) -> Arc<T> {
        (self.read)()
    }

    /// As [`Self::get`], and [`Self::reloaded`] then waits for a later reload.
    pub fn latest(&mut self) -> Arc<T> {
        self.changes.mark_unchanged();
        self.get()
    }

    /// Waits for a reload, whether or not it changes this part. Cancel safe.
    pub async fn reloaded(&mut self) -> Arc<T> {
        if self.changes.changed().await.is_err() {
            pending::<()>().await;
        }
        self.get()
    }

    pub async fn wait_for(&mut self, condition: impl Fn(&T) -> bool) {
        while !condition(&self.latest()) {
            self.reloaded().await;
        }
    }
}
