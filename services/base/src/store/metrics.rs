//! The database's metrics: writes, size and free space.

use std::{path::Path, time::Instant};

use prometheus::{Histogram, HistogramVec, IntCounter, IntCounterVec};

use super::FILE_NAME;
use crate::{
    metrics,
    telemetry::{Metrics, metrics::Snapshot},
};

metrics! {
    /// How long writes took to reach the disk: `intent`, `events`, `connections`, `paths` or `ports`.
    STORE_WRITE_SECONDS: histogram "weft_store_write_seconds" [kind];
    /// Writes that failed.
    STORE_WRITES_FAILED: counter "weft_store_writes_failed_total" [kind];
    /// The size of the database with its log.
    STORE_SIZE_BYTES: gauge "weft_store_size_bytes" [];
    /// The room that is left on the state folder's disk.
    STORE_FREE_BYTES: gauge "weft_store_free_bytes" [];
}

pub(super) struct Writes {
    seconds: HistogramVec,
    failed: IntCounterVec,
}

impl Writes {
    pub(super) fn export(metrics: &Metrics, folder: &Path) -> prometheus::Result<Self> {
        let (folder, kinds) = (folder.to_owned(), [["intent"], ["events"]]);
        metrics.add_blocking_source("store", move || read_room(&folder));
        Ok(Self {
            seconds: metrics.histograms(STORE_WRITE_SECONDS, kinds)?,
            failed: metrics.counters(STORE_WRITES_FAILED, kinds)?,
        })
    }

    pub(super) fn begin(&self, kind: &'static str) -> Write {
        Write {
            began: Instant::now(),
            seconds: self.seconds.with_label_values(&[kind]),
            failed: Some(self.failed.with_label_values(&[kind])),
        }
    }
}

/// A write in progress. Dropping it counts a failure, whichever statement failed.
pub(super) struct Write {
    began: Instant,
    seconds: Histogram,
    failed: Option<IntCounter>,
}

impl Write {
    pub(super) fn succeed(self) {
        self.seconds.observe(self.began.elapsed().as_secs_f64());
        self.abandon();
    }

    pub(super) fn abandon(mut self) {
        self.failed = None;
    }
}

impl Drop for Write {
    fn drop(&mut self) {
        self.failed.iter().for_each(IntCounter::inc);
    }
}

fn read_room(folder: &Path) -> Option<Snapshot> {
    let size =
        |suffix| folder.join(format!("{FILE_NAME}{suffix}")).metadata().map_or(0, |f| f.len());
    let (size, free) = (size("") + size("-wal"), weft_host::process::free_bytes(folder).ok()?);
    let mut snapshot = Snapshot::default();
    snapshot.add(STORE_SIZE_BYTES, [], size);
    snapshot.add(STORE_FREE_BYTES, [], free);
    Some(snapshot)
}
