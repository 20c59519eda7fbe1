//! Runs what can block, a few at a time, so that one source which hangs leaves threads for others.

use std::{sync::Arc, time::Duration};

use tokio::{sync::Semaphore, task::spawn_blocking, time::timeout};

/// The resolver's default, for one try.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) struct Lookups(Arc<Semaphore>);

impl Lookups {
    pub(crate) fn new(threads: usize) -> Self {
        Self(Arc::new(Semaphore::new(threads)))
    }

    /// `None` if it has not answered in time.
    pub(crate) async fn run<T: Send + 'static>(
        &self,
        lookup: impl FnOnce() -> T + Send + 'static,
    ) -> Option<T> {
        let run = async {
            let turn = self.0.clone().acquire_owned().await.ok()?;
            let lookup = move || {
                let _turn = turn;
                lookup()
            };
            spawn_blocking(lookup).await.ok()
        };
        timeout(LOOKUP_TIMEOUT, run).await.ok()?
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
        assert_eq!(lookups.0.available_permits(), 0);
        drop(answer);
        assert_eq!(lookups.run(|| 7).await, Some(7));
    }
}
