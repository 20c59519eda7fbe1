//! Prometheus metrics: those that are counted as things happen, and those that are read at each scrape.

use std::{collections::BTreeMap, marker::PhantomData, sync::Arc, time::Duration};

use futures_util::{
    FutureExt,
    future::{BoxFuture, join_all},
};
use parking_lot::Mutex;
use prometheus::{
    HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGauge, Opts, Registry, TextEncoder,
    core::Collector,
    proto::{self, LabelPair, MetricFamily, MetricType},
};
use tokio::time::timeout;

use crate::{VERSION, sampler::Sampler};

/// Half of Prometheus's default timeout, so that a stuck source loses only its own series.
///
/// Limit (HTTP): Time that a scrape waits for the worker thread.
/// Past it: The worker's series are missing or stale.
const SOURCE_TIMEOUT: Duration = Duration::from_secs(5);
/// Limit (HTTP): Time that a scrape waits for a disk or another blocking source.
/// Past it: That source's series are missing or stale.
const BLOCKING_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub struct MetricDefinition {
    pub name: &'static str,
    pub kind: &'static str,
    pub labels: &'static [&'static str],
    pub help: &'static str,
}

/// A metric whose series have `LABELS` labels, and values of type `V`.
pub struct Metric<V, const LABELS: usize>(pub MetricDefinition, pub PhantomData<V>);

/// Defines metrics, and lists them in `METRICS`. Each row has its help as a comment, and then
/// `CONSTANT: type "name" [labels];`. Histograms are in seconds.
#[macro_export]
macro_rules! metrics {
    ($($(#[doc = $help:literal])+ $constant:ident: $kind:ident $name:literal [$($label:ident),*];)+) => {
        $($(#[doc = $help])+
        const $constant: $crate::telemetry::metrics::Metric<
            $crate::metrics!(@value $kind),
            { <[&str]>::len(&[$(stringify!($label)),*]) },
        > = $crate::telemetry::metrics::Metric(
            $crate::telemetry::metrics::MetricDefinition {
                name: $name,
                kind: stringify!($kind),
                labels: &[$(stringify!($label)),*],
                help: concat!($($help),+),
            },
            std::marker::PhantomData,
        );)+

        pub(crate) const METRICS: &[$crate::telemetry::metrics::MetricDefinition] = &[$($constant.0),+];
    };
    (@value counter) => { f64 };
    (@value gauge) => { f64 };
    (@value histogram) => { $crate::telemetry::metrics::Histogram };
}

pub use weft_protocol::Histogram;

metrics! {
    /// Always 1.
    BUILD_INFO: gauge "weft_build_info" [version];
    /// 0 when a part of weftd was too slow for this scrape.
    METRICS_SOURCE_UP: gauge "weft_metrics_source_up" [source];
}

type Source = Box<dyn Fn() -> BoxFuture<'static, Option<Snapshot>> + Send>;
type Reading = Box<dyn Fn(&mut Snapshot) + Send>;

/// Everything that `/metrics` shows. It is cheap to clone.
#[derive(Clone, Default)]
pub struct Metrics {
    registry: Registry,
    sources: Arc<Mutex<Vec<(&'static str, Source)>>>,
    readings: Arc<Mutex<Vec<Reading>>>,
}

impl Metrics {
    pub fn counter(&self, metric: Metric<f64, 0>) -> prometheus::Result<IntCounter> {
        self.register(IntCounter::with_opts(options(metric.0))?)
    }

    pub fn gauge(&self, metric: Metric<f64, 0>) -> prometheus::Result<IntGauge> {
        self.register(IntGauge::with_opts(options(metric.0))?)
    }

    /// The `expected` series start at 0, so that their first count shows as an increase.
    pub fn counters<const N: usize>(
        &self,
        metric: Metric<f64, N>,
        expected: impl IntoIterator<Item = [&'static str; N]>,
    ) -> prometheus::Result<IntCounterVec> {
        let all = IntCounterVec::new(options(metric.0), metric.0.labels)?;
        expected.into_iter().for_each(|labels| drop(all.with_label_values(&labels)));
        self.register(all)
    }

    /// Uses the same buckets as [`Histogram`].
    pub fn histograms<const N: usize>(
        &self,
        metric: Metric<Histogram, N>,
        expected: impl IntoIterator<Item = [&'static str; N]>,
    ) -> prometheus::Result<HistogramVec> {
        let buckets =
            Histogram::default().cumulative().map(|(bound, _)| bound.as_secs_f64()).collect();
        let all = HistogramVec::new(
            HistogramOpts::from(options(metric.0)).buckets(buckets),
            metric.0.labels,
        )?;
        expected.into_iter().for_each(|labels| drop(all.with_label_values(&labels)));
        self.register(all)
    }

    fn register<C: Collector + Clone + 'static>(&self, metric: C) -> prometheus::Result<C> {
        self.registry.register(Box::new(metric.clone())).map(|()| metric)
    }

    /// Calls `read`, which cannot fail or wait, at each scrape.
    pub fn add_reading(&self, read: impl Fn(&mut Snapshot) + Send + 'static) {
        self.readings.lock().push(Box::new(read));
    }

    /// Calls `read` at each scrape. When it gives `None` or is late, its series are left out and
    /// `weft_metrics_source_up` is 0 for `name`.
    pub fn add_source<F>(&self, name: &'static str, read: impl Fn() -> F + Send + 'static)
    where
        F: Future<Output = Option<Snapshot>> + Send + 'static,
    {
        self.sources.lock().push((name, Box::new(move || read().boxed())));
    }

    /// As [`Metrics::add_source`], for a `read` that can block.
    pub fn add_blocking_source(
        &self,
        name: &'static str,
        read: impl Fn() -> Option<Snapshot> + Send + Sync + 'static,
    ) {
        let sampler = Sampler::new(read);
        self.add_source(name, move || {
            let sampler = sampler.clone();
            async move { sampler.fresh(BLOCKING_TIMEOUT).await?.value.clone() }
        });
    }

    /// Every metric, in Prometheus's text format.
    pub async fn scrape(&self) -> prometheus::Result<String> {
        let (names, reads): (Vec<_>, Vec<_>) = {
            let sources = self.sources.lock();
            sources.iter().map(|(name, read)| (*name, timeout(SOURCE_TIMEOUT, read()))).unzip()
        };
        let snapshots = join_all(reads).await;
        let (mut families, mut own) = (self.registry.gather(), Snapshot::default());
        own.add(BUILD_INFO, [VERSION], true);
        self.readings.lock().iter().for_each(|read| read(&mut own));
        for (name, snapshot) in names.into_iter().zip(snapshots) {
            let snapshot = snapshot.ok().flatten();
            own.add(METRICS_SOURCE_UP, [name], snapshot.is_some());
            families.extend(snapshot.unwrap_or_default().0.into_values());
        }
        families.extend(own.0.into_values());
        families.sort_by(|a, b| a.name().cmp(b.name()));
        TextEncoder::new().encode_to_string(&families)
    }
}

fn options(metric: MetricDefinition) -> Opts {
    Opts::new(metric.name, metric.help.trim())
}

/// The value of a counter or a gauge.
pub trait Number {
    fn float(self) -> f64;
}

macro_rules! numbers {
    ($($type:ty)+) => {$(
        impl Number for $type {
            fn float(self) -> f64 {
                self as f64
            }
        }
    )+};
}

numbers!(u32 u64 usize f64);

impl Number for bool {
    fn float(self) -> f64 {
        self.into()
    }
}

/// One source's series at one moment.
#[derive(Clone, Default)]
pub struct Snapshot(BTreeMap<&'static str, MetricFamily>);

impl Snapshot {
    pub fn add<const N: usize>(
        &mut self,
        metric: Metric<f64, N>,
        labels: [&str; N],
        value: impl Number,
    ) {
        if metric.0.kind == "counter" {
            let mut counter = proto::Counter::default();
            counter.set_value(value.float());
            self.push(metric.0, MetricType::COUNTER, &labels, |series| series.set_counter(counter));
        } else {
            let mut gauge = proto::Gauge::default();
            gauge.set_value(value.float());
            self.push(metric.0, MetricType::GAUGE, &labels, |series| series.set_gauge(gauge));
        }
    }

    /// Leaves the series out if there is no value.
    pub fn add_known<const N: usize>(
        &mut self,
        metric: Metric<f64, N>,
        labels: [&str; N],
        value: Option<impl Number>,
    ) {
        if let Some(value) = value {
            self.add(metric, labels, value);
        }
    }

    pub fn add_histogram<const N: usize>(
        &mut self,
        metric: Metric<Histogram, N>,
        labels: [&str; N],
        durations: &Histogram,
    ) {
        let buckets = durations.cumulative().map(|(bound, count)| {
            let mut bucket = proto::Bucket::default();
            bucket.set_upper_bound(bound.as_secs_f64());
            bucket.set_cumulative_count(count);
            bucket
        });
        let mut histogram = proto::Histogram::default();
        histogram.set_bucket(buckets.collect());
        histogram.set_sample_count(durations.count());
        histogram.set_sample_sum(durations.sum().as_secs_f64());
        self.push(metric.0, MetricType::HISTOGRAM, &labels, |series| {
            series.set_histogram(histogram)
        });
    }

    fn push(
        &mut self,
        metric: MetricDefinition,
        kind: MetricType,
        labels: &[&str],
        set_value: impl FnOnce(&mut proto::Metric),
    ) {
        let labels = metric.labels.iter().zip(labels).map(|(&name, &value)| {
            let mut label = LabelPair::default();
            label.set_name(name.into());
            label.set_value(value.into());
            label
        });
        let mut series = proto::Metric::from_label(labels.collect());
        set_value(&mut series);
        let family = self.0.entry(metric.name).or_insert_with(|| {
            let mut family = MetricFamily::default();
            family.set_name(metric.name.into());
            family.set_help(metric.help.trim().into());
            family.set_field_type(kind);
            family
        });
        family.mut_metric().push(series);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    metrics! {
        /// A.
        A: counter "weft_a_total" [name];
        /// B.
        B: histogram "weft_b_seconds" [];
    }

    #[tokio::test]
    async fn a_source_that_fails_costs_only_its_own_series() {
        let metrics = Metrics::default();
        metrics.add_source("dead", || async { None });
        metrics.add_source("alive", || async {
            let mut snapshot = Snapshot::default();
            snapshot.add(A, ["x"], 1_u64);
            snapshot.add(A, ["\"y\"\n"], 2_u64);
            snapshot.add_histogram(B, [], &Histogram::default());
            Some(snapshot)
        });
        let text = metrics.scrape().await.unwrap();
        assert!(
            METRICS.iter().all(|it| text.contains(&format!("# HELP {}{}\n", it.name, it.help)))
        );
        for line in [
            "# TYPE weft_a_total counter",
            r#"weft_a_total{name="x"} 1"#,
            r#"weft_a_total{name="\"y\"\n"} 2"#,
            r#"weft_b_seconds_bucket{le="0.001"} 0"#,
            r#"weft_b_seconds_bucket{le="+Inf"} 0"#,
            r#"weft_metrics_source_up{source="alive"} 1"#,
            r#"weft_metrics_source_up{source="dead"} 0"#,
        ] {
            assert_eq!(text.lines().filter(|&found| found == line).count(), 1, "{line} in {text}");
        }
    }
}
