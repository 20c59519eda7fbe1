//! What only the Soft-RoCE lab can show. These run on its first host.

mod container;
mod devices;
mod faults;
mod ibacm;
mod messaging;
mod node;
mod stock;
mod systemd;

use crate::harness::{command, peer, run};

/// Runs a shell command on this host, which must be the lab's.
pub(crate) async fn here(line: &str) -> String {
    peer::require_host("host1");
    run(command("bash").args(["-ec", line])).await.succeeded()
}
