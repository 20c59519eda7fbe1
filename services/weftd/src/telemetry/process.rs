//! The series of the process itself, and of the limits that its settings give it.

use std::time::{SystemTime, UNIX_EPOCH};

use nix::sys::resource::Resource;

use super::{Metrics, metrics::Snapshot};
use crate::{
    config::Settings,
    process::{self, Status},
};

/// The limits change only with a restart.
pub(crate) fn export(metrics: &Metrics, settings: &Settings) {
    let started = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64();
    let fixed = [
        ("weft_process_start_time_seconds", "When weftd started, since the Unix epoch.", started),
        ("weft_connections_limit", "connections.max.", settings.connections_max.value as f64),
        (
            "weft_connection_receive_budget_limit_bytes",
            "connections.receive_budget.",
            settings.connections_receive_budget.value as f64,
        ),
        ("weft_sa_queue_limit", "sa.queue_limit.", settings.sa_queue_limit.value as f64),
        ("weft_inbox_limit_bytes", "messaging.inbox.", settings.messaging_inbox.value as f64),
        ("weft_outbox_limit_bytes", "messaging.outbox.", settings.messaging_outbox.value as f64),
    ];
    metrics.add_blocking_source("process", move || {
        let mut snapshot = read();
        fixed.iter().for_each(|&(name, help, value)| snapshot.gauge(name, help, &[], value));
        Some(snapshot)
    });
}

fn read() -> Snapshot {
    let mut snapshot = Snapshot::default();
    if let Some(seconds) = process::cpu_time().map(|time| time.as_secs_f64()) {
        snapshot.seconds("weft_process_cpu_seconds_total", "User and system time.", &[], seconds);
    }
    let status = Status::read();
    let limit = |resource| Some(process::limit(resource).map_or(f64::INFINITY, |n| n as f64));
    let float = |number: Option<u64>| number.map(|number| number as f64);
    for (name, help, value) in [
        ("weft_process_resident_memory_bytes", "Resident memory.", float(status.bytes("VmRSS"))),
        (
            "weft_process_locked_memory_bytes",
            "Memory that is pinned for RDMA devices.",
            float(status.bytes("VmPin")),
        ),
        (
            "weft_process_locked_memory_limit_bytes",
            "The most that may be pinned.",
            if status.may_lock_any_memory() {
                Some(f64::INFINITY)
            } else {
                limit(Resource::RLIMIT_MEMLOCK)
            },
        ),
        ("weft_process_threads", "Threads.", float(status.number("Threads"))),
        ("weft_process_open_fds", "Open file descriptors.", float(process::open_files())),
        ("weft_process_max_fds", "The most that may be open.", limit(Resource::RLIMIT_NOFILE)),
    ] {
        if let Some(value) = value {
            snapshot.gauge(name, help, &[], value);
        }
    }
    snapshot
}
