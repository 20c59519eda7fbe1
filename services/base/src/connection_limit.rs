//! Limits the number of unauthenticated clients. One more evicts the oldest, so idle clients can neither
//! use up the daemon's descriptors nor keep others out.

use std::{
    collections::VecDeque,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering},
    },
};

use parking_lot::Mutex;
use tokio_util::sync::{CancellationToken, WaitForCancellationFutureOwned};

use crate::process;

pub(crate) struct ConnectionLimit {
    capacity: usize,
    oldest_first: Mutex<VecDeque<Weak<Permit>>>,
}

/// Released on drop.
#[derive(Default)]
pub(crate) struct Permit {
    evicted: CancellationToken,
    is_released: AtomicBool,
}

impl ConnectionLimit {
    pub(crate) fn new(capacity: usize) -> Self {
        Self { capacity: capacity.min(process::share_of_files()), oldest_first: Mutex::default() }
    }

    pub(crate) fn acquire(&self) -> Arc<Permit> {
        let mut permits = self.oldest_first.lock();
        if permits.len() >= self.capacity {
            permits.retain(|permit| permit.upgrade().is_some_and(|permit| !permit.is_released()));
        }
        if permits.len() >= self.capacity
            && let Some(oldest) = permits.pop_front().and_then(|permit| permit.upgrade())
        {
            oldest.evicted.cancel();
        }
        let permit = Arc::default();
        permits.push_back(Arc::downgrade(&permit));
        permit
    }

    /// Holds a permit from now until `work` ends. Returns `None` if evicted first.
    pub(crate) fn run<F: Future>(
        &self,
        work: F,
    ) -> impl Future<Output = Option<F::Output>> + use<F> {
        let permit = self.acquire();
        async move {
            tokio::select! {
                outcome = work => Some(outcome),
                () = permit.evicted() => None,
            }
        }
    }
}

impl Permit {
    pub(crate) fn evicted(&self) -> WaitForCancellationFutureOwned {
        self.evicted.clone().cancelled_owned()
    }

    /// Stops counting a client that has become authorised.
    pub(crate) fn release(&self) {
        self.is_released.store(true, Ordering::Relaxed);
    }

    pub(crate) fn is_released(&self) -> bool {
        self.is_released.load(Ordering::Relaxed)
    }
}
