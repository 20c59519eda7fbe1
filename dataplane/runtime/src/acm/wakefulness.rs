//! Keeps the thread polling for a moment after an answer from the cache. A client asks for one path
//! after another, and waking the thread for each costs more than the answer.

use std::{
    convert::Infallible,
    time::{Duration, Instant},
};

use futures_util::FutureExt;
use tokio::{sync::Notify, task::yield_now};

/// About twice what a client takes to wake and ask again.
const LINGER: Duration = Duration::from_micros(30);

#[derive(Default)]
pub(super) struct Wakefulness(Notify);

impl Wakefulness {
    pub(super) fn note_answer(&self) {
        self.0.notify_one();
    }

    pub(super) async fn run(&self) -> Infallible {
        loop {
            self.0.notified().await;
            let mut answered = Instant::now();
            while answered.elapsed() < LINGER {
                // The runtime then looks at its descriptors without sleeping.
                yield_now().await;
                if self.0.notified().now_or_never().is_some() {
                    answered = Instant::now();
                }
            }
        }
    }
}
