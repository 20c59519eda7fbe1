//! Runs the real binaries, each test in its own folder and on its own ports.

mod api;
mod browser;
mod collector;
pub(crate) mod container;
mod daemon;
mod explain;
mod guest;
pub(crate) mod http;
mod memory;
mod messaging;
mod namespace;
pub(crate) mod peer;
mod pki;
mod program;
mod status;
mod sysfs;
mod watcher;

use std::time::{Duration, Instant};

use nix::sys::resource::{Resource, getrlimit, setrlimit};

pub(crate) use api::{Api, Lease, millis};
pub(crate) use browser::Browser;
pub(crate) use collector::{Collector, attribute, traced};
pub(crate) use daemon::{Builder, Daemon};
pub(crate) use explain::attempt_id;
pub(crate) use guest::Guest;
pub(crate) use http::Metrics;
pub(crate) use memory::ALL_RIGHTS;
pub(crate) use messaging::noise;
pub(crate) use namespace::Namespace;
pub(crate) use pki::{Authority, Issued, YEAR};
pub(crate) use program::{Finished, anonymous_memory, binary, command, compile, run};
pub(crate) use status::{bad_field, error_metadata, error_reason};
pub(crate) use sysfs::{Adapter, Sysfs};
pub(crate) use watcher::Watcher;

/// Only a failing test waits this long, so it can suit an emulated guest on a busy machine.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(120);

/// Asks `probe` again and again until it gives a value. `what` completes "waiting for ...".
pub(crate) async fn eventually<T>(what: &str, mut probe: impl AsyncFnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = in_time(what, probe()).await {
            return value;
        }
        assert!(start.elapsed() < TIMEOUT, "gave up waiting for {what}");
        let pause =
            (start.elapsed() / 4).clamp(Duration::from_millis(5), Duration::from_millis(250));
        tokio::time::sleep(pause).await;
    }
}

/// Awaits `future`, and fails the test rather than hang. `what` completes "waiting for ...".
pub(crate) async fn in_time<T>(what: &str, future: impl Future<Output = T>) -> T {
    let outcome = tokio::time::timeout(TIMEOUT, future).await;
    outcome.unwrap_or_else(|_| panic!("gave up waiting for {what}"))
}

/// Raises this process's limit on open files as far as it may, and gives that limit.
pub(crate) fn raise_file_limit() -> u64 {
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, hard, hard).unwrap();
    hard
}

/// Keeps a loopback port from other tests. A program that sets `SO_REUSEADDR` can still listen on it.
pub(crate) fn reserve_port() -> tokio::net::TcpSocket {
    let reserved = tokio::net::TcpSocket::new_v4().unwrap();
    reserved.set_reuseaddr(true).unwrap();
    reserved.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    reserved
}
