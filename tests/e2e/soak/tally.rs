//! What the soak has done and seen, by name.

use std::{cell::RefCell, collections::BTreeMap};

use tonic::Status;

use super::node::{Generation, Node};
use crate::harness::{error_reason, eventually};

/// The reasons that the faults, or the work itself, can give. Any other is weftd's own fault.
const EXPECTED: [&str; 18] = [
    "ABORTED",
    "DEVICE_REMOVED",
    "MESSAGE_TIMED_OUT",
    "NOBODY_LISTENING",
    "NO_DEVICE",
    "PEER_CLOSED",
    "PEER_LEFT",
    "PEER_LOST",
    "PEER_RESET",
    "PEER_RESTARTED",
    "PEER_SILENT",
    "PEER_UNREACHABLE",
    "PING_TIMED_OUT",
    "REFUSED",
    "REJECTED",
    "REQUEST_ENDED",
    "TIMED_OUT",
    "UNREACHABLE",
];

#[derive(Default)]
pub(super) struct Tally(pub(super) RefCell<BTreeMap<String, u64>>);

impl Tally {
    pub(super) fn add(&self, name: &str, count: u64) {
        *self.0.borrow_mut().entry(name.into()).or_default() += count;
    }

    pub(super) fn count(&self, name: &str) {
        self.add(name, 1);
    }

    pub(super) fn get(&self, name: &str) -> u64 {
        self.0.borrow().get(name).copied().unwrap_or(0)
    }

    /// Waits until any of these has risen from what it was at this call.
    pub(super) fn until_more(&self, names: &[&str]) -> impl Future<Output = ()> {
        let sum = move || names.iter().map(|name| self.get(name)).sum::<u64>();
        let before = sum();
        async move { eventually(&names.join(" or "), async || (sum() > before).then_some(())).await }
    }

    /// Requires a typed error, unless the daemon that was called has stopped since it had `generation`.
    #[track_caller]
    pub(super) fn failure(&self, node: &Node, generation: Generation, status: &Status) {
        if !node.is_still(generation) {
            return self.count("failed: its own daemon stopped");
        }
        let reason = error_reason(status);
        assert!(EXPECTED.contains(&&*reason), "{}: {status:?}", node.name);
        self.count(&format!("failed: {reason}"));
    }
}
