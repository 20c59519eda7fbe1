//! The last minutes of each port's SA load, for the charts.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::time::sleep;
use weft::{
    Histogram,
    sa::{PortStatus, Sa},
};

pub(super) const INTERVAL: Duration = Duration::from_secs(2);
/// Five minutes of intervals.
const KEPT: usize = 150;

/// The load during one interval.
#[derive(Clone, Copy)]
pub(super) struct Load {
    pub(super) queries_per_second: f64,
    /// The larger of the mean, which shows a short burst, and the last value, which shows a stuck queue.
    pub(super) queue_length: f64,
    /// This and `round_trip` are means over the queries that ended in the interval.
    pub(super) wait: Duration,
    pub(super) round_trip: Duration,
}

struct Series {
    last: (Instant, PortStatus),
    loads: VecDeque<Load>,
}

#[derive(Clone, Default)]
pub(super) struct Recorder(Arc<Mutex<BTreeMap<String, Series>>>);

impl Recorder {
    /// Records until the process exits.
    pub(super) fn start(sa: Sa) -> Self {
        let recorder = Self::default();
        let own = recorder.clone();
        tokio::spawn(async move {
            loop {
                own.record(&sa);
                sleep(INTERVAL).await;
            }
        });
        recorder
    }

    pub(super) fn loads(&self) -> BTreeMap<String, Vec<Load>> {
        let all = self.0.lock();
        all.iter().map(|(port, series)| (port.clone(), series.loads.clone().into())).collect()
    }

    fn record(&self, sa: &Sa) {
        let mut all = self.0.lock();
        let mut earlier = std::mem::take(&mut *all);
        for port in sa.ports() {
            let (name, now, status) = (port.name().to_string(), Instant::now(), port.status());
            let mut loads = VecDeque::new();
            if let Some(Series { last: (then, before), loads: kept }) = earlier.remove(&name) {
                loads = kept;
                loads.drain(..(loads.len() + 1).saturating_sub(KEPT));
                let queries = status.flight_time.count().saturating_sub(before.flight_time.count());
                let waited = status.queue_time.sum().saturating_sub(before.queue_time.sum());
                let mean_queue = waited.div_duration_f64(now - then);
                loads.push_back(Load {
                    queries_per_second: queries as f64 / (now - then).as_secs_f64(),
                    queue_length: mean_queue.max(status.queue_length as f64),
                    wait: mean_between(&before.queue_time, &status.queue_time),
                    round_trip: mean_between(&before.flight_time, &status.flight_time),
                });
            }
            all.insert(name, Series { last: (now, status), loads });
        }
    }
}

fn mean_between(before: &Histogram, after: &Histogram) -> Duration {
    let count = after.count().saturating_sub(before.count()).try_into().unwrap_or(u32::MAX);
    after.sum().saturating_sub(before.sum()).checked_div(count).unwrap_or_default()
}
