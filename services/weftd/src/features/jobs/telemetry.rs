//! The events, metrics and spans of jobs.

use std::{cmp::Reverse, collections::BTreeSet};

use opentelemetry::trace::SpanKind;
use weft_base::{
    event_kinds, metrics,
    telemetry::{Span, metrics::Snapshot},
    time::own_time,
};
use weft_proto::v1::{JobState, TraceCmKind};

use super::{
    Jobs,
    tracker::{Change, Setup},
};

/// Limit (Jobs): Jobs with metric series of their own.
/// Past it: The rest are only counted in `weft_jobs`.
const MAX_LABELLED: usize = 64;

event_kinds! {
    pub(super) enum JobEvent {
        /// Something holds a live job up.
        Stalled = "job.stalled", Warning;
        /// A stalled job goes on.
        Recovered = "job.recovered", Info;
        /// A job has ended after a fault.
        Failed = "job.failed", Warning;
        /// Jobs could not be stored, or read back.
        HistoryDropped = "job.history_dropped", Warning;
    }
}

metrics! {
    /// Live jobs that are `running` or `stalled`.
    JOBS: gauge "weft_jobs" [state];
    /// 1 while something holds the job up. Only 64 jobs have [series of their own](../jobs.md#telemetry).
    JOB_STALLED: gauge "weft_job_stalled" [name, user];
    /// The job's open queue pairs.
    JOB_QUEUE_PAIRS: gauge "weft_job_queue_pairs" [name, user];
    /// The length of the job's registered regions.
    JOB_REGISTERED_BYTES: gauge "weft_job_registered_bytes" [name, user];
    /// When one of the job's queue pairs was last seen to move.
    JOB_PROGRESS_TIME: gauge "weft_job_progress_time_seconds" [name, user];
    /// 1 while weft-tracer is connected.
    TRACER_UP: gauge "weft_tracer_up" [];
    /// Events that weft-tracer has lost since it started.
    TRACER_DROPPED: counter "weft_tracer_dropped_events_total" [];
}

impl Jobs {
    pub(super) fn announce(&self, Change { name, from, to, diagnosis }: Change) {
        let cause = format!("{}: {}", diagnosis.id, diagnosis.summary);
        let (kind, message) = match (from, to) {
            (_, JobState::Stalled) => (JobEvent::Stalled, cause),
            (_, JobState::Failed) => (JobEvent::Failed, cause),
            (JobState::Stalled, _) => (JobEvent::Recovered, format!("{name} is no longer held up")),
            _ => return,
        };
        self.context.events.record(kind, name, message);
    }

    pub(super) fn add_metrics(&self, snapshot: &mut Snapshot) {
        let mut live: Vec<_> =
            self.tracker.lock().summaries().filter(|it| it.end_time.is_none()).collect();
        for (state, label) in [(JobState::Running, "running"), (JobState::Stalled, "stalled")] {
            snapshot.add(JOBS, [label], live.iter().filter(|job| job.state() == state).count());
        }
        live.sort_by_key(|job| Reverse((job.state() == JobState::Stalled, job.open_queue_pairs)));
        let mut names = BTreeSet::new();
        for job in live.iter().filter(|job| names.insert(&job.name)).take(MAX_LABELLED) {
            let labels = [&*job.name, &*job.user];
            let bytes = job.devices.iter().map(|it| it.region_bytes as f64).sum::<f64>();
            let moved = own_time(job.progress_time)
                .and_then(|it| it.duration_since(std::time::UNIX_EPOCH).ok());
            snapshot.add(JOB_STALLED, labels, job.state() == JobState::Stalled);
            snapshot.add(JOB_QUEUE_PAIRS, labels, job.open_queue_pairs);
            snapshot.add(JOB_REGISTERED_BYTES, labels, bytes);
            snapshot.add_known(JOB_PROGRESS_TIME, labels, moved.map(|it| it.as_secs()));
        }
        let status = self.tracer.status();
        snapshot.add(TRACER_UP, [], status.is_some());
        snapshot.add_known(TRACER_DROPPED, [], status.map(|it| it.dropped_event_count));
    }

    /// Each child ends with the step after which it is named.
    pub(super) fn emit_span(&self, Setup { job, peer, steps, has_failed }: Setup) {
        let (Some(&(first, start)), Some(&(last, end))) = (steps.first(), steps.last()) else {
            return;
        };
        let name = |step: TraceCmKind| {
            step.as_str_name().trim_start_matches("TRACE_CM_KIND_").to_lowercase()
        };
        let children =
            steps.windows(2).map(|it| Span::new(name(it[1].0), it[0].1, it[1].1)).collect();
        let (kind, title) = match first {
            TraceCmKind::ConnectRequest | TraceCmKind::AcceptCalled => {
                (SpanKind::Server, "weft.job.accept")
            }
            _ => (SpanKind::Client, "weft.job.connect"),
        };
        let span = Span {
            kind,
            children,
            error: has_failed.then(|| name(last)),
            ..Span::new(title, start, end)
        }
        .with("weft.job", job)
        .with("network.peer.address", peer.ip().to_string())
        .with("network.peer.port", i64::from(peer.port()));
        self.context.tracer.emit(None, span);
    }
}
