//! The process's own metrics.

use std::time::{SystemTime, UNIX_EPOCH};

use nix::sys::resource::Resource;
use weft_host::process::{self, Status};

use super::{Metrics, metrics::Snapshot};
use crate::metrics;

metrics! {
    /// When weftd started, since the Unix epoch.
    PROCESS_START_TIME_SECONDS: gauge "weft_process_start_time_seconds" [];
    /// User and system time.
    PROCESS_CPU_SECONDS: counter "weft_process_cpu_seconds_total" [];
    /// Resident memory.
    PROCESS_RESIDENT_MEMORY_BYTES: gauge "weft_process_resident_memory_bytes" [];
    /// Threads.
    PROCESS_THREADS: gauge "weft_process_threads" [];
    /// Memory that is pinned for RDMA devices.
    PROCESS_LOCKED_MEMORY_BYTES: gauge "weft_process_locked_memory_bytes" [];
    /// The most memory that may be pinned, which may be infinite.
    PROCESS_LOCKED_MEMORY_LIMIT_BYTES: gauge "weft_process_locked_memory_limit_bytes" [];
    /// Open file descriptors.
    PROCESS_OPEN_FDS: gauge "weft_process_open_fds" [];
    /// The most file descriptors that may be open.
    PROCESS_MAX_FDS: gauge "weft_process_max_fds" [];
}

pub fn export(metrics: &Metrics) {
    let started = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    metrics.add_blocking_source("process", move || {
        let (mut snapshot, status) = (Snapshot::default(), Status::read());
        let unlimited = |limit: Option<u64>| limit.map_or(f64::INFINITY, |limit| limit as f64);
        let memlock =
            process::limit(Resource::RLIMIT_MEMLOCK).filter(|_| !status.may_lock_any_memory());
        snapshot.add(PROCESS_START_TIME_SECONDS, [], started.as_secs_f64());
        snapshot.add_known(PROCESS_CPU_SECONDS, [], process::cpu_time().map(|it| it.as_secs_f64()));
        snapshot.add_known(PROCESS_RESIDENT_MEMORY_BYTES, [], status.bytes("VmRSS"));
        snapshot.add_known(PROCESS_LOCKED_MEMORY_BYTES, [], status.bytes("VmPin"));
        snapshot.add(PROCESS_LOCKED_MEMORY_LIMIT_BYTES, [], unlimited(memlock));
        snapshot.add_known(PROCESS_THREADS, [], status.number("Threads"));
        snapshot.add_known(PROCESS_OPEN_FDS, [], process::open_files());
        snapshot.add(PROCESS_MAX_FDS, [], unlimited(process::limit(Resource::RLIMIT_NOFILE)));
        Some(snapshot)
    });
}
