//! Prometheus metrics: those counted here, and those read from the engines at each scrape.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures_util::{
    FutureExt,
    future::{BoxFuture, join_all},
};
use parking_lot::Mutex;
use prometheus::{
    HistogramOpts, IntCounterVec, IntGauge, Opts, Registry, TextEncoder,
    core::Collector,
    proto::{self, LabelPair, Metric, MetricFamily, MetricType},
};
use tokio::time::timeout;

use crate::{VERSION, sampler::Sampler};

/// Half of Prometheus's default timeout, so that a stuck engine costs only its own series.
const SOURCE_TIMEOUT: Duration = Duration::from_secs(5);
/// A disk that is slower than this costs only its own series.
const BLOCKING_TIMEOUT: Duration = Duration::from_secs(1);

type Source = Box<dyn Fn() -> BoxFuture<'static, Option<Snapshot>> + Send>;
pub(crate) type Labels<'a> = &'a [(&'a str, &'a str)];

/// Everything that `/metrics` shows. It is cheap to clone.
#[derive(Clone)]
pub(crate) struct Metrics {
    registry: Registry,
    sources: Arc<Mutex<Vec<(&'static str, Source)>>>,
    events: IntCounterVec,
}

impl Metrics {
    pub(crate) fn new() -> prometheus::Result<Self> {
        let events = Opts::new("weft_events_total", "Events, whether or not they were recorded.");
        let events = IntCounterVec::new(events, &["kind"])?;
        let metrics = Self { registry: Registry::new(), sources: Arc::default(), events };
        metrics.register(metrics.events.clone())?;
        let build = Opts::new("weft_build_info", "Always 1, labelled with weftd's version.");
        metrics.register(IntGauge::with_opts(build.const_label("version", VERSION))?)?.set(1);
        Ok(metrics)
    }

    /// Exports a metric that the caller updates, and hands it back.
    pub(crate) fn register<C: Collector + Clone + 'static>(
        &self,
        metric: C,
    ) -> prometheus::Result<C> {
        self.registry.register(Box::new(metric.clone()))?;
        Ok(metric)
    }

    /// Calls `read` at each scrape. When it gives `None` or is late, its series are left out and
    /// `weft_metrics_source_up` is 0 for `name`.
    pub(crate) fn add_source<F>(&self, name: &'static str, read: impl Fn() -> F + Send + 'static)
    where
        F: Future<Output = Option<Snapshot>> + Send + 'static,
    {
        self.sources.lock().push((name, Box::new(move || read().boxed())));
    }

    /// As [`Metrics::add_source`], for a `read` that can block.
    pub(crate) fn add_blocking_source(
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

    pub(crate) fn count_event(&self, kind: &str) {
        self.events.with_label_values(&[kind]).inc();
    }

    /// Every metric, in Prometheus's text format.
    pub(crate) async fn scrape(&self) -> prometheus::Result<String> {
        let (names, reads): (Vec<_>, Vec<_>) = {
            let sources = self.sources.lock();
            sources.iter().map(|(name, read)| (*name, timeout(SOURCE_TIMEOUT, read()))).unzip()
        };
        let snapshots = join_all(reads).await;
        let mut families = self.registry.gather();
        let mut up = Snapshot::default();
        for (name, snapshot) in names.into_iter().zip(snapshots) {
            let snapshot = snapshot.ok().flatten();
            let help = "Whether a part of weftd gave its metrics for this scrape.";
            up.gauge(
                "weft_metrics_source_up",
                help,
                &[("source", name)],
                snapshot.is_some().into(),
            );
            families.extend(snapshot.unwrap_or_default().0.into_values());
        }
        families.extend(up.0.into_values());
        families.sort_by(|a, b| a.name().cmp(b.name()));
        TextEncoder::new().encode_to_string(&families)
    }
}

/// A histogram in seconds, with the buckets that the engines' have.
pub(crate) fn durations(name: &str, help: &str) -> HistogramOpts {
    let none = weft::Histogram::default();
    let bounds = none.cumulative().map(|(bound, _)| bound.as_secs_f64());
    HistogramOpts::new(name, help).buckets(bounds.collect())
}

/// One source's series at one moment. Calls with the same name add series to the same metric.
#[derive(Clone, Default)]
pub(crate) struct Snapshot(BTreeMap<&'static str, MetricFamily>);

impl Snapshot {
    pub(crate) fn counter(
        &mut self,
        name: &'static str,
        help: &str,
        labels: Labels<'_>,
        value: u64,
    ) {
        self.seconds(name, help, labels, value as f64);
    }

    /// Adds a counter that is not whole, as one of time is.
    pub(crate) fn seconds(
        &mut self,
        name: &'static str,
        help: &str,
        labels: Labels<'_>,
        value: f64,
    ) {
        let mut counter = proto::Counter::default();
        counter.set_value(value);
        self.add(name, help, MetricType::COUNTER, labels, |series| series.set_counter(counter));
    }

    pub(crate) fn gauge(&mut self, name: &'static str, help: &str, labels: Labels<'_>, value: f64) {
        let mut gauge = proto::Gauge::default();
        gauge.set_value(value);
        self.add(name, help, MetricType::GAUGE, labels, |series| series.set_gauge(gauge));
    }

    /// Adds a histogram in seconds.
    pub(crate) fn histogram(
        &mut self,
        name: &'static str,
        help: &str,
        labels: Labels<'_>,
        durations: &weft::Histogram,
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
        self.add(name, help, MetricType::HISTOGRAM, labels, |series| {
            series.set_histogram(histogram)
        });
    }

    fn add(
        &mut self,
        name: &'static str,
        help: &str,
        kind: MetricType,
        labels: Labels<'_>,
        set_value: impl FnOnce(&mut Metric),
    ) {
        let labels = labels.iter().map(|&(name, value)| {
            let mut label = LabelPair::default();
            label.set_name(name.into());
            label.set_value(value.into());
            label
        });
        let mut series = Metric::from_label(labels.collect());
        set_value(&mut series);
        let family = self.0.entry(name).or_insert_with(|| {
            let mut family = MetricFamily::default();
            family.set_name(name.into());
            family.set_help(help.into());
            family.set_field_type(kind);
            family
        });
        family.mut_metric().push(series);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_source_that_fails_costs_only_its_own_series() {
        let metrics = Metrics::new().unwrap();
        metrics.add_source("dead", || async { None });
        metrics.add_source("alive", || async {
            let mut snapshot = Snapshot::default();
            snapshot.counter("weft_a_total", "A.", &[("name", "x")], 1);
            snapshot.counter("weft_a_total", "A.", &[("name", "\"y\"\n")], 2);
            snapshot.histogram("weft_b_seconds", "B.", &[], &weft::Histogram::default());
            Some(snapshot)
        });
        let text = metrics.scrape().await.unwrap();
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
