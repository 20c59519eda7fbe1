//! Room for so many clients that nobody vouches for. One more displaces the oldest, so those who
//! stay can neither use up the daemon's descriptors nor keep others out.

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

pub(crate) struct Lobby {
    capacity: usize,
    oldest_first: Mutex<VecDeque<Weak<Place>>>,
}

/// Dropping it frees it.
#[derive(Default)]
pub(crate) struct Place {
    displaced: CancellationToken,
    is_left: AtomicBool,
}

impl Lobby {
    pub(crate) fn new(capacity: usize) -> Self {
        Self { capacity: capacity.min(process::share_of_files()), oldest_first: Mutex::default() }
    }

    pub(crate) fn enter(&self) -> Arc<Place> {
        let mut places = self.oldest_first.lock();
        if places.len() >= self.capacity {
            places.retain(|place| place.upgrade().is_some_and(|place| !place.is_left()));
        }
        if places.len() >= self.capacity
            && let Some(oldest) = places.pop_front().and_then(|place| place.upgrade())
        {
            oldest.displaced.cancel();
        }
        let place = Arc::default();
        places.push_back(Arc::downgrade(&place));
        place
    }

    /// Takes a place now, for as long as `stay` lasts. Gives `None` if it is displaced first.
    pub(crate) fn host<F: Future>(
        &self,
        stay: F,
    ) -> impl Future<Output = Option<F::Output>> + use<F> {
        let place = self.enter();
        async move {
            tokio::select! {
                outcome = stay => Some(outcome),
                () = place.displaced() => None,
            }
        }
    }
}

impl Place {
    pub(crate) fn displaced(&self) -> WaitForCancellationFutureOwned {
        self.displaced.clone().cancelled_owned()
    }

    /// Frees it, for a client that stays as of right.
    pub(crate) fn leave(&self) {
        self.is_left.store(true, Ordering::Relaxed);
    }

    pub(crate) fn is_left(&self) -> bool {
        self.is_left.load(Ordering::Relaxed)
    }
}
