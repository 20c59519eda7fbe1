//! Returns freed memory to the system after a burst. glibc itself trims only the top of the heap.

use std::time::Duration;

use tokio::time::sleep;
use weft_host::process::cpu_time;

const INTERVAL: Duration = Duration::from_secs(1);
/// An interval with less CPU time than this is quiet.
const BUSY: Duration = Duration::from_millis(100);
/// The CPU time since the last release that makes another worthwhile.
const WORK: Duration = Duration::from_millis(10);

/// A release blocks allocations, so it waits for a quiet interval after some work.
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
