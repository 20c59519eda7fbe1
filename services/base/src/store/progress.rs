//! Detects a stuck writer, as opposed to a busy or failing one.

use std::{future::ready, time::Duration};

use futures_util::FutureExt;
use sqlx::sqlite::SqlitePoolOptions;
use tokio::{sync::watch, time::timeout};

use super::Store;

/// Three times as long as a write waits for another program's lock.
pub(super) const WRITER_TIMEOUT: Duration = Duration::from_secs(15);
/// The writer is polled, since the pool reports only when it is acquired.
const LOOK_INTERVAL: Duration = Duration::from_millis(500);

/// Changes whenever the writer begins a piece of work.
#[derive(Clone)]
pub(super) struct Progress(watch::Sender<()>);

impl Progress {
    pub(super) fn new() -> Self {
        Self(watch::Sender::new(()))
    }

    pub(super) fn follow(&self, writer: SqlitePoolOptions) -> SqlitePoolOptions {
        let progress = self.clone();
        writer.before_acquire(move |_, _| {
            progress.0.send_replace(());
            ready(Ok(true)).boxed()
        })
    }
}

impl Store {
    /// Waits until one write has taken too long. Does not poll while the writer is idle.
    pub(super) async fn writer_stalls(&self) {
        let mut begun = self.0.progress.0.subscribe();
        loop {
            let is_slow = !self.writer_gets_on(&mut begun, WRITER_TIMEOUT).await;
            // Check again, since a write may have begun just before the first check.
            if is_slow && !self.writer_gets_on(&mut begun, LOOK_INTERVAL).await {
                return;
            }
            if !self.is_writing() {
                // This fails only without a sender, and the store has one.
                let _ = begun.changed().await;
            }
        }
    }

    pub(super) async fn writer_resumes(&self) {
        let mut begun = self.0.progress.0.subscribe();
        while !self.writer_gets_on(&mut begun, LOOK_INTERVAL).await {}
    }

    /// Whether the writer begins other work `within` that time, or is idle by then.
    async fn writer_gets_on(&self, begun: &mut watch::Receiver<()>, within: Duration) -> bool {
        timeout(within, begun.changed()).await.is_ok() || !self.is_writing()
    }

    fn is_writing(&self) -> bool {
        self.0.writer.size() as usize > self.0.writer.num_idle()
    }
}
