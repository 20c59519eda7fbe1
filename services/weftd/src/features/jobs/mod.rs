//! Follows the other programs that use RDMA on this node, and keeps their history.
//!
//! `poller` and `tracer` feed the `tracker`, and `recorder` carries out what follows from it.

mod api;
mod owners;
mod pace;
mod page;
mod poller;
mod recorder;
mod table;
mod telemetry;
mod tracer;
mod tracker;

use std::{
    path::PathBuf,
    sync::{Arc, atomic::AtomicU64, mpsc},
    time::{Duration, Instant, SystemTime},
};

use parking_lot::Mutex;
use tokio::sync::Notify;
use weft_base::{
    feature::{Context, Feature, hook},
    lookups::Lookups,
    page::section,
    reasons,
    reference::Reference,
    settings::{Live, parse},
};
use weft_host::{owner::Processes, sysfs::Sysfs};

use self::{
    poller::{Poller, Refresh},
    table::JobTable,
    telemetry::JobEvent,
    tracer::Tracer,
    tracker::Tracker,
};
use crate::features::diagnose::Diagnoser;

/// Calls that wait for new readings. Any more make do with the last.
const MAX_REFRESHES: usize = 64;
/// Several rounds, and the longest dump.
const MAX_READING_AGE: Duration = Duration::from_secs(30);

pub(crate) const REFERENCE: Reference = Reference {
    title: "Jobs",
    calls: Jobs::rules,
    metrics: &[telemetry::METRICS],
    reasons: JobReason::ALL,
    events: JobEvent::ALL,
    ..Reference::EMPTY
};

weft_base::settings! {
    pub(crate) struct Settings {
        /// How many ended [jobs](../jobs.md) the database keeps, besides some older failures.
        /// It keeps a tenth as many of those.
        "history.max_jobs" => history_max_jobs: u32 = "5000", parse::integer(1..=100_000), OnReload;
        /// Where weft-tracer's stream is.
        "jobs.tracer_socket" => jobs_tracer_socket: PathBuf = "/run/weft-tracer/events.sock", parse::path, OnRestart;
    }
}

reasons! {
    enum JobReason {
        /// No job has the id or the name, and no process does.
        NotFound = "JOB_NOT_FOUND", NotFound;
    }
}

/// It is cheap to clone.
#[derive(Clone)]
struct Jobs {
    context: Context,
    settings: Live<Settings>,
    node: Arc<str>,
    sees_host: bool,
    /// It is never held during I/O.
    tracker: Arc<Mutex<Tracker>>,
    table: JobTable,
    diagnoser: Diagnoser,
    tracer: Tracer,
    refreshes: mpsc::SyncSender<Refresh>,
    /// When the last round of readings ended, and what it could not read.
    last_round: Arc<Mutex<(Instant, Vec<String>)>>,
    /// The queue pairs that are newer than their device's last dump.
    unread: Arc<AtomicU64>,
    /// Wakes the recorder.
    ticked: Arc<Notify>,
    lookups: Arc<Lookups>,
}

pub(crate) async fn start(
    context: &Context,
    settings: Live<Settings>,
    node: &str,
    sysfs: Sysfs,
    diagnoser: Diagnoser,
) -> anyhow::Result<Feature> {
    let (tracer, events) = tracer::start(settings.get().jobs_tracer_socket.value.clone());
    let (refreshes, requests) = mpsc::sync_channel(MAX_REFRESHES);
    let jobs = Jobs {
        context: context.clone(),
        settings,
        node: node.into(),
        sees_host: Processes::default().sees_host(),
        tracker: Arc::new(Mutex::new(Tracker::new(node, fastrand::u64(..)))),
        diagnoser,
        unread: Arc::default(),
        table: JobTable::new(context.store.clone(), Processes::default().boot_id()),
        tracer,
        refreshes,
        last_round: Arc::new(Mutex::new((Instant::now(), Vec::new()))),
        ticked: Arc::default(),
        lookups: Arc::new(Lookups::new(2)),
    };
    jobs.restore().await;
    let doctor = Some(hook(&(jobs.tracer.clone(), sysfs.clone()), tracer::check));
    let poller = Poller::new(jobs.clone(), sysfs.clone());
    std::thread::Builder::new().name("weftd-jobs".into()).spawn(move || poller.run(requests))?;
    tokio::spawn(
        context
            .stopping
            .clone()
            .run_until_cancelled_owned(jobs.clone().follow_tracer(events, sysfs)),
    );
    context.tasks.spawn(jobs.clone().record());
    let source = jobs.clone();
    context.metrics.add_reading(move |snapshot| source.add_metrics(snapshot));
    Ok(Feature {
        api: Some(jobs.into_api()),
        section: section(page::read),
        doctor,
        ..Feature::default()
    })
}

impl Jobs {
    fn end_round(&self, problems: Vec<String>) {
        *self.last_round.lock() = (Instant::now(), problems);
        let mut tracker = self.tracker.lock();
        if !tracker.is_empty() {
            let changes = tracker.tick(SystemTime::now());
            drop(tracker);
            changes.into_iter().for_each(|change| self.announce(change));
            self.ticked.notify_one();
        }
    }

    fn problems(&self) -> Vec<String> {
        let (ended, mut problems) = self.last_round.lock().clone();
        if ended.elapsed() > MAX_READING_AGE {
            problems.push(format!("a device has not answered for {} s", ended.elapsed().as_secs()));
        }
        problems
    }
}
