//! Runs one job for each of many daemons.

use std::{num::NonZeroUsize, time::Duration};

use futures_util::{StreamExt, stream};

use crate::Error;

/// The limits on a set of jobs.
#[derive(Clone, Copy, Debug)]
pub struct FanOut {
    /// How many jobs run at once.
    pub concurrency: NonZeroUsize,
    /// How long each job may take, from its own start.
    pub timeout: Duration,
}

impl FanOut {
    /// Runs `jobs` on the caller's task, and gives their results in the same order.
    ///
    /// A job that takes too long is dropped, and fails with [`Error::Timeout`]. As each job ends,
    /// `progress` is called with the number that have ended.
    pub async fn run<T, E: From<Error>>(
        self,
        jobs: impl IntoIterator<Item = impl Future<Output = Result<T, E>>>,
        mut progress: impl FnMut(usize),
    ) -> Vec<Result<T, E>> {
        let timed = jobs.into_iter().enumerate().map(|(index, job)| async move {
            let result = tokio::time::timeout(self.timeout, job).await;
            (index, result.unwrap_or_else(|_| Err(Error::Timeout(self.timeout).into())))
        });
        let mut running = stream::iter(timed).buffer_unordered(self.concurrency.get());
        let mut results = Vec::new();
        while let Some(result) = running.next().await {
            results.push(result);
            progress(results.len());
        }
        results.sort_by_key(|&(index, _)| index);
        results.into_iter().map(|(_, result)| result).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::{cell::Cell, future};

    use super::*;

    #[tokio::test]
    async fn concurrency_is_bounded_and_results_keep_their_order() {
        let (running, most, mut ended) = (&Cell::new(0), &Cell::new(0), 0);
        let jobs = (0..200).map(|number| async move {
            running.set(running.get() + 1);
            most.set(most.get().max(running.get()));
            for _ in 0..=number % 5 {
                tokio::task::yield_now().await;
            }
            running.set(running.get() - 1);
            Ok::<_, Error>(number)
        });
        let fan_out = FanOut { concurrency: 8.try_into().unwrap(), timeout: Duration::MAX };
        let results = fan_out.run(jobs, |count| ended = count).await;
        assert_eq!((most.get(), ended), (8, 200));
        assert!(results.into_iter().map(Result::unwrap).eq(0..200));
    }

    #[tokio::test]
    async fn a_job_that_hangs_fails_alone() {
        let jobs = [true, false]
            .map(|hangs| async move { if hangs { future::pending().await } else { Ok(()) } });
        let fan_out = FanOut { concurrency: NonZeroUsize::MIN, timeout: Duration::from_millis(1) };
        // Spawned, to show that a service can do so.
        let results = tokio::spawn(fan_out.run(jobs, |_| {})).await.unwrap();
        assert!(matches!(results[..], [Err(Error::Timeout(_)), Ok(())]), "{results:?}");
    }
}
