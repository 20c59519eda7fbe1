//! Destroys queue pairs on their device's disposal thread. On an adapter that is a command to the
//! firmware, and Soft-RoCE waits, for seconds, for packets that are queued for a neighbour that does
//! not answer.

use std::{
    collections::VecDeque,
    sync::mpsc::{self, Receiver},
};

use rdma_sys as sys;

use super::{QueuePair, background::MAX_JOBS};
use crate::{cm::KeptId, error::is_destroyed};

/// This keeps the caller from outrunning the device, and leaves the thread room for other jobs.
///
/// Limit (Listeners and connections): Queue pairs that wait to be destroyed in the background, per
/// device.
/// Past it: The worker thread destroys the next one itself.
const MAX_WAITING: usize = 2048;
const _: () = assert!(MAX_WAITING < MAX_JOBS);
/// Those buffers are locked memory.
///
/// Limit (Listeners and connections): Queue pairs that wait to be destroyed, when the next one has
/// its own receive buffers.
/// Past it: The worker thread destroys the next one itself.
const MAX_WAITING_WITH_BUFFERS: usize = 32;

/// The queue pairs that are being destroyed, each with the channel for its result. Dropping this
/// waits for all of them.
#[derive(Default)]
pub struct Disposal(VecDeque<(QueuePair, Receiver<bool>)>);

impl Disposal {
    /// Destroys `pair`, and then drops `id`. Returns false if that was done on this thread.
    pub fn destroy(&mut self, mut pair: QueuePair, id: Option<KeptId>) -> bool {
        let room = if pair.has_own_receives() { MAX_WAITING_WITH_BUFFERS } else { MAX_WAITING };
        let device = &pair.domain.device;
        if !device.disposal.has_thread() || self.0.len() >= room {
            drop(pair);
            return false;
        }
        let (report, result) = mpsc::sync_channel(1);
        device.dispose(pair.raw, move |raw| {
            // SAFETY: its owner waits here, where nothing uses it or destroys it again, and holds all
            // that it refers to until the result comes. Its events are acknowledged as they are read.
            // libibverbs lets another thread poll its completion queue meanwhile.
            let _ = report.send(is_destroyed(unsafe { sys::ibv_destroy_qp(raw) }));
            drop(id);
        });
        pair.was_destroyed = Some(false);
        self.0.push_back((pair, result));
        true
    }

    pub fn is_busy(&self) -> bool {
        !self.0.is_empty()
    }

    /// Frees the resources of destroyed queue pairs, and returns whether there were any.
    pub fn collect(&mut self) -> bool {
        let before = self.0.len();
        while let Some((pair, result)) = self.0.front_mut()
            && let Ok(was_destroyed) = result.try_recv()
        {
            pair.was_destroyed = Some(was_destroyed);
            self.0.pop_front();
        }
        self.0.len() < before
    }
}

impl Drop for Disposal {
    fn drop(&mut self) {
        for (pair, result) in &mut self.0 {
            // After a panic, those without a result count as not destroyed.
            pair.was_destroyed = Some(result.recv().unwrap_or(false));
        }
    }
}
