//! The database's series: how its writes go, and how much room it has.

use std::{path::Path, time::Instant};

use prometheus::{HistogramVec, IntCounterVec, Opts};

use super::{FILE_NAME, StoreError};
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

    pub(super) async fn observe<T>(
        &self,
        kind: Kind,
        write: impl Future<Output = Result<T, StoreError>>,
    ) -> Result<T, StoreError> {
        let began = Instant::now();
        let written = write.await.inspect_err(|_| self.count_failure(kind))?;
        self.seconds.with_label_values(&kind.labels()).observe(began.elapsed().as_secs_f64());
        Ok(written)
    }

    pub(super) fn count_failure(&self, kind: Kind) {
        self.failed.with_label_values(&kind.labels()).inc();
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
