//! Runs blocking lookups a few at a time, so that one hung source leaves threads for others.

use std::{
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    task::spawn_blocking,
    time::timeout,
};

/// The resolver's default timeout for one try.
///
/// Limit (Threads and lookups): Duration of a lookup of a name, a port's address or a user's
/// groups.
/// Past it: `NAME_LOOKUP_FAILED` for a name, and `NO_DEVICE` for a port. A user's groups are
/// ignored.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(5);
/// The longest wait for a thread while the source still answers. A launch brings thousands of lookups.
///
/// Limit (Threads and lookups): Time that a lookup of a name, a port's address or a user's groups
/// may wait to start.
/// Past it: The lookup fails, as if it had timed out.
const MAX_WAIT: Duration = Duration::from_secs(60);

pub struct Lookups {
    turns: Arc<Semaphore>,
    /// The number of lookups answered in time.
    answers: AtomicUsize,
}

impl Lookups {
    pub fn new(threads: usize) -> Self {
        Self { turns: Arc::new(Semaphore::new(threads)), answers: AtomicUsize::new(0) }
    }

    /// `None` if the lookup times out.
    pub async fn run<T: Send + 'static>(
        &self,
        lookup: impl FnOnce() -> T + Send + 'static,
    ) -> Option<T> {
        let turn = timeout(MAX_WAIT, self.turn()).await.ok()??;
        let lookup = move || {
            let _turn = turn;
            lookup()
        };
        let answer = timeout(LOOKUP_TIMEOUT, spawn_blocking(lookup)).await.ok()?.ok()?;
        self.answers.fetch_add(1, Relaxed);
        Some(answer)
    }

    /// Waits for a permit. `None` if no lookup is answered for `LOOKUP_TIMEOUT`.
    async fn turn(&self) -> Option<OwnedSemaphorePermit> {
        let mut turn = pin!(self.turns.clone().acquire_owned());
        loop {
            let before = self.answers.load(Relaxed);
            match timeout(LOOKUP_TIMEOUT, &mut turn).await {
                Ok(turn) => return turn.ok(),
                Err(_) if self.answers.load(Relaxed) == before => return None,
                Err(_) => {}
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::channel;

    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_lookup_that_was_given_up_keeps_its_thread_and_no_more_are_taken() {
        let (lookups, (answer, hung)) = (Lookups::new(1), channel::<()>());
        assert!(lookups.run(move || hung.recv()).now_or_never().is_none());
        assert_eq!(lookups.turns.available_permits(), 0);
        drop(answer);
        assert_eq!(lookups.run(|| 7).await, Some(7));
    }
}
