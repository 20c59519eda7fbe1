//! Tells a writer that is stuck from one that is busy, or whose writes fail.

use std::{
    future::ready,
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::FutureExt;
use parking_lot::Mutex;
use sqlx::sqlite::SqlitePoolOptions;

use super::Store;

/// Three times as long as a write waits for another program's lock.
const WRITER_PATIENCE: Duration = Duration::from_secs(15);

/// When the writer last began a piece of work.
#[derive(Clone)]
pub(super) struct Progress(Arc<Mutex<Instant>>);

impl Progress {
    pub(super) fn new() -> Self {
        Self(Arc::new(Mutex::new(Instant::now())))
    }

    pub(super) fn follow(&self, writer: SqlitePoolOptions) -> SqlitePoolOptions {
        let progress = self.clone();
        writer.before_acquire(move |_, _| {
            *progress.0.lock() = Instant::now();
            ready(Ok(true)).boxed()
        })
    }
}

impl Store {
    /// For health checks. It waits for the writer only if that has begun nothing lately.
    pub(crate) async fn responds(self) -> bool {
        let is_recent = self.0.progress.0.lock().elapsed() < WRITER_PATIENCE;
        is_recent || !matches!(self.0.writer.acquire().await, Err(sqlx::Error::PoolTimedOut))
    }
}
