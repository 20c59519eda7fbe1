//! The ids of accepted connections that have just ended.
//!
//! Destroying one whose disconnect is still in flight waits for the kernel to cancel that, and on
//! Linux 6.12 with Soft-RoCE can wait for ever. A moment later the peer has answered.

use std::{
    cell::RefCell,
    collections::VecDeque,
    time::{Duration, Instant},
};

use weft_rdma::cm::{CmId, KeptId};

const LINGER: Duration = Duration::from_millis(200);

#[derive(Default)]
pub(super) struct Lingering(RefCell<VecDeque<(Instant, u16, KeptId)>>);

impl Lingering {
    pub(super) fn add(&self, id: &CmId) {
        let port = id.local_address().map_or(0, |address| address.port());
        self.0.borrow_mut().push_back((Instant::now() + LINGER, port, id.keep()));
    }

    pub(super) fn poll(&self, now: Instant) {
        while self.0.borrow_mut().pop_front_if(|(until, ..)| *until <= now).is_some() {}
    }

    pub(super) fn poll_timeout(&self) -> Option<Instant> {
        self.0.borrow().front().map(|(until, ..)| *until)
    }

    /// Each holds its listener's port, which a new listener may want at once.
    pub(super) fn free_port(&self, port: u16) {
        self.0.borrow_mut().retain(|(_, held, _)| *held != port);
    }
}
