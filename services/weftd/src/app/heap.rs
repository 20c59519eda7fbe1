//! Gives the memory of a burst back to the node's jobs, which glibc does only for the heap's end.

use std::time::Duration;

use tokio::time::sleep;
use weft_host::process::cpu_time;

const INTERVAL: Duration = Duration::from_secs(1);
/// An interval that took less processor time is quiet.
const BUSY: Duration = Duration::from_millis(100);
/// Less than this since the last release has freed little.
const WORK: Duration = Duration::from_millis(10);

/// A release holds up whoever allocates, so it waits for a quiet moment after some work.
pub(crate) async fn release_when_quiet() {
    let mut at_release = Duration::ZERO;
    loop {
        let before = cpu_time().unwrap_or_default();
        sleep(INTERVAL).await;
        let now = cpu_time().unwrap_or_default();
        if now < before + BUSY && now >= at_release + WORK {
            weft_rdma::heap::release_free_pages();
            at_release = now;
        }
    }
}
