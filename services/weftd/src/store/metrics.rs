//! The database's series: how its writes go, and how much room it has.

use std::{path::Path, time::Instant};

use prometheus::{Histogram, HistogramVec, IntCounter, IntCounterVec, Opts};

use super::FILE_NAME;
use crate::{
    process,
    telemetry::{
        Metrics,
        metrics::{Snapshot, durations},
    },
};

/// What a write stores.
#[derive(Clone, Copy)]
pub(super) enum Kind {
    Intent,
    Events,
    Connections,
    Paths,
}

impl Kind {
    const ALL: [Self; 4] = [Self::Intent, Self::Events, Self::Connections, Self::Paths];

    fn labels(self) -> [&'static str; 1] {
        [match self {
            Self::Intent => "intent",
            Self::Events => "events",
            Self::Connections => "connections",
            Self::Paths => "paths",
        }]
    }
}

pub(super) struct Writes {
    seconds: HistogramVec,
    failed: IntCounterVec,
}

impl Writes {
    pub(super) fn export(metrics: &Metrics, folder: &Path) -> prometheus::Result<Self> {
        let seconds =
            durations("weft_store_write_seconds", "How long writes took to reach the disk.");
        let seconds = metrics.register(HistogramVec::new(seconds, &["kind"])?)?;
        let failed = Opts::new("weft_store_writes_failed_total", "Writes that failed.");
        let failed = metrics.register(IntCounterVec::new(failed, &["kind"])?)?;
        for kind in Kind::ALL {
            seconds.with_label_values(&kind.labels());
            failed.with_label_values(&kind.labels());
        }
        let folder = folder.to_owned();
        metrics.add_blocking_source("store", move || read_room(&folder));
        Ok(Self { seconds, failed })
    }

    pub(super) fn begin(&self, kind: Kind) -> Write {
        Write {
            began: Instant::now(),
            seconds: self.seconds.with_label_values(&kind.labels()),
            failed: Some(self.failed.with_label_values(&kind.labels())),
        }
    }
}

/// A write under way. Dropping it counts a failure, whichever of its statements was at fault.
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
    let (size, free) = (size("") + size("-wal"), process::free_bytes(folder).ok()?);
    let mut snapshot = Snapshot::default();
    snapshot.gauge("weft_store_size_bytes", "The database and its log.", &[], size as f64);
    snapshot.gauge("weft_store_free_bytes", "Room on the state folder's disk.", &[], free as f64);
    Some(snapshot)
}
