//! A thread for the calls that wait for a device's firmware.

use std::{
    env,
    sync::{
        OnceLock,
        mpsc::{self, SendError, SyncSender},
    },
    thread,
};

/// Beyond this many jobs the caller waits, so it cannot outrun the device.
pub(super) const MAX_JOBS: usize = 4096;

type Job = Box<dyn FnOnce() + Send>;

/// Runs jobs in order, on a thread that starts with the first. The default has no thread, and runs each
/// job at once, as does one whose thread cannot start.
///
/// Dropping it does not wait: the thread ends after its last job.
#[derive(Default)]
pub struct Background {
    name: Option<&'static str>,
    jobs: OnceLock<Option<SyncSender<Job>>>,
}

impl Background {
    pub fn named(name: &'static str) -> Self {
        Self { name: Some(name), jobs: OnceLock::new() }
    }

    pub fn run(&self, job: impl FnOnce() + Send + 'static) {
        let Some(jobs) = self.jobs() else { return job() };
        if let Err(SendError(job)) = jobs.send(Box::new(job)) {
            job();
        }
    }

    pub(super) fn has_thread(&self) -> bool {
        self.jobs().is_some()
    }

    fn jobs(&self) -> Option<&SyncSender<Job>> {
        self.jobs.get_or_init(|| self.name.and_then(start)).as_ref()
    }
}

fn start(name: &str) -> Option<SyncSender<Job>> {
    // MLX5_SINGLE_THREADED and its like make a provider do without its locks.
    if env::vars_os().any(|(name, _)| name.as_encoded_bytes().ends_with(b"_SINGLE_THREADED")) {
        return None;
    }
    let (jobs, queue) = mpsc::sync_channel::<Job>(MAX_JOBS);
    let work = move || queue.into_iter().for_each(|job| job());
    thread::Builder::new().name(name.into()).spawn(work).ok().map(|_| jobs)
}
