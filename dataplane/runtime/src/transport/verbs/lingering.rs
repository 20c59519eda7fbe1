//! Delays the disconnect of accepted connections that ended before the client's confirmation
//! arrived.
//!
//! The kernel sends no disconnect until it has that confirmation, which may be lost. `rdma_notify` takes
//! its place, but stops the kernel's resending of the accept only later, in a work queue. If a disconnect
//! from either side comes first, the resending is never stopped, and destroying the id blocks for
//! minutes. So each step here waits for the one before it.

use std::{
    cell::RefCell,
    collections::VecDeque,
    time::{Duration, Instant},
};

use weft_rdma::cm::CmId;

const STEP: Duration = Duration::from_millis(200);

#[derive(Default)]
pub(super) struct Lingering(RefCell<VecDeque<(Instant, CmId)>>);

impl Lingering {
    pub(super) fn add(&self, id: &CmId) {
        self.0.borrow_mut().push_back((Instant::now() + STEP, id.share()));
    }

    pub(super) fn poll(&self, now: Instant) {
        let mut ids = self.0.borrow_mut();
        while let Some((_, id)) = ids.pop_front_if(|(due, _)| *due <= now) {
            // It fails once the kernel knows that the connection is established, or has ended it.
            if id.notify_established().is_ok() {
                ids.push_back((Instant::now() + STEP, id));
            } else {
                // It fails only if the peer has already gone.
                let _ = id.disconnect();
            }
        }
    }

    pub(super) fn poll_timeout(&self) -> Option<Instant> {
        self.0.borrow().front().map(|(due, _)| *due)
    }

    /// Drops the ids that hold this port, which a new listener wants to bind.
    pub(super) fn free_port(&self, port: u16) {
        let has_port = |id: &CmId| id.local_address().is_some_and(|local| local.port() == port);
        self.0.borrow_mut().retain(|(_, id)| !has_port(id));
    }
}
