//! Destroys queue pairs on a thread of its own. On an adapter that is a command to the firmware, and
//! Soft-RoCE waits, for seconds, for packets that are queued for a neighbour that does not answer.

use std::{
    collections::VecDeque,
    env,
    ptr::NonNull,
    sync::mpsc::{self, Receiver, SyncSender},
    thread::{self, JoinHandle},
};

use rdma_sys as sys;

use super::QueuePair;
use crate::{
    cm::KeptId,
    error::{Error, Result, is_destroyed},
};

/// This keeps the caller from outrunning the device.
///
/// Limit (Listeners and connections): Queue pairs that wait to be destroyed in the background, per
/// device.
/// Past it: The worker thread destroys the next one itself.
const MAX_WAITING: usize = 4096;
/// Those buffers are locked memory.
///
/// Limit (Listeners and connections): Queue pairs that wait to be destroyed, when the next one has
/// its own receive buffers.
/// Past it: The worker thread destroys the next one itself.
const MAX_WAITING_WITH_BUFFERS: usize = 32;

type Job = (RawQueuePair, Option<KeptId>);

struct RawQueuePair(NonNull<sys::ibv_qp>);

// SAFETY: libibverbs lets any thread destroy a queue pair, while another polls its completion queue.
// `Disposal::start` makes no thread where the providers' locks are off.
unsafe impl Send for RawQueuePair {}

impl RawQueuePair {
    fn destroy(self) -> bool {
        // SAFETY: its owner waits in a `Disposal`, where nothing uses it or destroys it again, and holds
        // all that it refers to until the result comes. Its events are acknowledged as they are read.
        is_destroyed(unsafe { sys::ibv_destroy_qp(self.0.as_ptr()) })
    }
}

/// Destroys queue pairs in the background. Dropping it waits for all of them.
pub struct Disposal {
    thread: Option<(SyncSender<Job>, JoinHandle<()>)>,
    results: Receiver<bool>,
    /// In the order of their results.
    waiting: VecDeque<QueuePair>,
}

impl Disposal {
    pub fn start() -> Result<Self> {
        let (jobs, queue) = mpsc::sync_channel::<Job>(MAX_WAITING);
        let (report, results) = mpsc::sync_channel(MAX_WAITING);
        // MLX5_SINGLE_THREADED and its like make a provider do without its locks.
        if env::vars_os().any(|(name, _)| name.as_encoded_bytes().ends_with(b"_SINGLE_THREADED")) {
            return Ok(Self { thread: None, results, waiting: VecDeque::new() });
        }
        let work = move || queue.iter().for_each(|(pair, _id)| _ = report.send(pair.destroy()));
        let thread = thread::Builder::new().name("weft-disposal".into()).spawn(work);
        let thread = thread.map_err(|source| Error::Call { call: "pthread_create", source })?;
        Ok(Self { thread: Some((jobs, thread)), results, waiting: VecDeque::new() })
    }

    /// Destroys `pair`, and then drops `id`.
    pub fn destroy(&mut self, mut pair: QueuePair, id: Option<KeptId>) {
        let room = if pair.has_own_receives() { MAX_WAITING_WITH_BUFFERS } else { MAX_WAITING };
        if let Some((jobs, _)) = &self.thread
            && self.waiting.len() < room
            && jobs.try_send((RawQueuePair(pair.raw), id)).is_ok()
        {
            pair.was_destroyed = Some(false);
            self.waiting.push_back(pair);
        }
    }

    pub fn is_busy(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// Frees the resources of destroyed queue pairs, and returns whether there were any.
    pub fn collect(&mut self) -> bool {
        let before = self.waiting.len();
        while let Some(pair) = self.waiting.front_mut()
            && let Ok(result) = self.results.try_recv()
        {
            pair.was_destroyed = Some(result);
            self.waiting.pop_front();
        }
        self.waiting.len() < before
    }
}

impl Drop for Disposal {
    fn drop(&mut self) {
        if let Some((jobs, thread)) = self.thread.take() {
            drop(jobs);
            // After a panic, those without a result count as not destroyed.
            let _ = thread.join();
        }
        self.collect();
    }
}
