//! What a daemon holds while it is at rest.

use weft_proto::v1::Transport;

use super::{
    footprint::{Footprint, database_sizes, over, select},
    heap,
};
use crate::{
    harness::{Daemon, Metrics},
    roce::here,
};

#[derive(Clone)]
pub(super) struct Usage {
    pub(super) footprint: Footprint,
    pub(super) rows: Rows,
    pub(super) metrics: Metrics,
}

#[derive(Clone, Copy)]
pub(super) struct Rows {
    pub(super) connections: u64,
    pub(super) connections_ever: u64,
    pub(super) events: u64,
    /// Of the permission that has the most.
    pub(super) audit: u64,
}

impl Usage {
    pub(super) async fn read(daemon: &Daemon, transport: Transport) -> Self {
        let metrics = daemon.metrics().await;
        let mut footprint = Footprint::read(daemon.pid(), Some(&metrics));
        if transport == Transport::Verbs {
            footprint.counts.extend(kernel_objects().await);
        }
        let [database, log] = database_sizes(&daemon.state_dir()).await;
        footprint.sizes.extend([
            ("heap in use", heap::bytes_in_use(daemon.folder()).await >> 10),
            ("database", database),
            ("database's log", log),
        ]);
        Self { footprint, rows: rows(daemon).await, metrics }
    }

    pub(super) fn excess(&self, first: &Self, peers: u64) -> Vec<String> {
        // A peer keeps the stream that it has once needed.
        let streams = self.metrics.value("weft_streams", &[("lifetime", "persistent")]).unwrap();
        let mut problems = self.footprint.excess(&first.footprint, streams as u64);
        problems.extend(over("persistent streams", streams as u64, peers));
        problems
    }
}

/// The kernel's own count of the daemon's RDMA objects.
async fn kernel_objects() -> Vec<(&'static str, u64)> {
    let kinds = [
        ("queue pairs", "qp"),
        ("memory regions", "mr"),
        ("protection domains", "pd"),
        ("completion queues", "cq"),
        ("rdma_cm ids", "cm_id"),
    ];
    let script = kinds.map(|(_, kind)| format!("rdma resource show {kind}")).join("; echo ==; ");
    // The kernel names the thread that made each, and the host has no other weftd.
    let (shown, owner) = (here(&script).await, " comm weft");
    let count = |((name, _), list): ((&'static str, &str), &str)| {
        assert!(list.contains(owner), "no {name} in {shown}");
        (name, list.matches(owner).count() as u64)
    };
    kinds.into_iter().zip(shown.split("==")).map(count).collect()
}

async fn rows(daemon: &Daemon) -> Rows {
    let sql = "SELECT (SELECT count(*) FROM connections),
                      (SELECT coalesce(max(position), 0) FROM connections),
                      (SELECT count(*) FROM events),
                      (SELECT max(n) FROM (SELECT count(*) AS n FROM audit GROUP BY class))";
    let (connections, connections_ever, events, audit) = select(&daemon.state_dir(), sql).await;
    Rows { connections, connections_ever, events, audit }
}
