//! The tracker's work that waits: storing jobs, examining paths, naming users and reading the tracer.

use std::time::SystemTime;

use tokio::{
    sync::mpsc,
    task::{JoinSet, spawn_blocking},
};
use weft_base::store::MAX_BATCH;
use weft_host::{owner::Processes, sysfs::Sysfs};
use weft_proto::v1::{Job, TraceEvent};

use super::{JobEvent, Jobs, owners::Owners};

/// Limit (Jobs): Paths that are being examined for jobs at once.
/// Past it: The rest wait.
const MAX_EXAMINATIONS: usize = 16;

impl Jobs {
    pub(super) async fn restore(&self) {
        match self.table.left_live().await {
            Ok(left) => {
                let (live, ended): (Vec<_>, Vec<_>) =
                    left.into_iter().partition(|it| it.0.end_time.is_none());
                live.into_iter().for_each(|(job, saved)| self.tracker.lock().restore(job, saved));
                self.save(ended.into_iter().map(|(job, _)| job).collect()).await;
            }
            Err(error) => {
                let message =
                    format!("the jobs that were live at the last stop begin anew: {error}");
                self.context.events.record(JobEvent::HistoryDropped, "", message);
            }
        }
    }

    /// Runs until weftd stops, and then stores every live job.
    pub(super) async fn record(self) {
        let (mut examinations, mut lookups) = (JoinSet::new(), JoinSet::new());
        while self.context.stopping.run_until_cancelled(self.ticked.notified()).await.is_some() {
            while examinations.try_join_next().or_else(|| lookups.try_join_next()).is_some() {}
            let (now, room) = (SystemTime::now(), MAX_EXAMINATIONS - examinations.len());
            let (unsaved, due, uids, setups) = {
                let mut tracker = self.tracker.lock();
                let due = tracker.take_examinations(room, now);
                (
                    tracker.take_unsaved(now, false),
                    due,
                    tracker.take_unnamed(),
                    tracker.take_setups(),
                )
            };
            for path in due {
                let jobs = self.clone();
                examinations.spawn(async move {
                    let found = jobs.diagnoser.examine(path.peer, &path.port).await;
                    jobs.tracker.lock().examined(path, found, SystemTime::now());
                });
            }
            for uid in uids {
                let jobs = self.clone();
                lookups.spawn(async move {
                    if let Some(name) =
                        jobs.lookups.run(move || Processes::user_name(uid)).await.flatten()
                    {
                        jobs.tracker.lock().name_user(uid, name);
                    }
                });
            }
            if self.context.tracer.is_on() {
                setups.into_iter().for_each(|setup| self.emit_span(setup));
            }
            self.save(unsaved).await;
        }
        self.end_round(Vec::new());
        let all = self.tracker.lock().take_unsaved(SystemTime::now(), true);
        self.save(all).await;
    }

    async fn save(&self, jobs: Vec<Job>) {
        let limit = self.settings.get().history_max_jobs.value;
        for batch in jobs.chunks(MAX_BATCH) {
            if let Err(error) = self.table.save(batch, limit, SystemTime::now()).await {
                let message = format!("{} jobs could not be stored: {error}", batch.len());
                self.context.events.record(JobEvent::HistoryDropped, "", message);
            }
        }
    }

    pub(super) async fn follow_tracer(
        self,
        mut events: mpsc::Receiver<TraceEvent>,
        sysfs: Sysfs,
    ) -> Option<()> {
        let mut owners = Owners::new(sysfs);
        loop {
            let mut batch = Vec::new();
            (events.recv_many(&mut batch, MAX_BATCH).await > 0).then_some(())?;
            // Its process ids are the host's, which mean something else in another namespace.
            if !self.sees_host {
                continue;
            }
            let tracker = self.tracker.clone();
            let apply = move || {
                owners.expire();
                let traced: Vec<_> =
                    batch.into_iter().filter_map(|it| owners.of_event(it)).collect();
                let mut tracker = tracker.lock();
                traced.iter().for_each(|traced| _ = tracker.see_event(traced));
                owners
            };
            owners = spawn_blocking(apply).await.ok()?;
        }
    }
}
