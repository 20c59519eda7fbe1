//! A daemon with one of its threads stopped.

use std::{fs, process::Stdio};

use tokio::{io::AsyncReadExt, process::Child};
use tonic_health::pb::{
    HealthCheckRequest,
    health_check_response::ServingStatus::{NotServing, Serving},
    health_client::HealthClient,
};
use weft_proto::v1::{GetNodeRequest, Listener};

use super::Watchdog;
use crate::{
    doctor::{diagnose, found},
    harness::{Daemon, command, error_reason, eventually, in_time, run},
    sa::client::Port,
};

const HOLD_THREAD: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/lab/hold_thread.c");

/// Stops the oldest thread with that name, until the result is dropped.
async fn hold(daemon: &Daemon, name: &str) -> Child {
    let program = daemon.folder().join("hold_thread");
    run(command("cc").args(["-Wall", "-Werror", HOLD_THREAD, "-o"]).arg(&program))
        .await
        .succeeded();
    let mut threads = fs::read_dir(format!("/proc/{}/task", daemon.pid())).unwrap().flatten();
    let is_wanted = |thread: &fs::DirEntry| {
        fs::read_to_string(thread.path().join("comm")).is_ok_and(|comm| comm.trim_end() == name)
    };
    let mut holder = command(program);
    holder.arg(threads.find(is_wanted).expect(name).file_name());
    let mut holder = holder.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    in_time("the thread to stop", holder.stdout.as_mut().unwrap().read_u8()).await.unwrap();
    holder
}

async fn fails_every_check(thread: &str, part: &str, meanwhile: impl AsyncFnOnce(&Daemon)) {
    let watchdog = Watchdog::new();
    let daemon = watchdog.serve(Daemon::builder()).start().await;
    let mut health = HealthClient::new(daemon.channel());
    let mut changes = health.watch(HealthCheckRequest::default()).await.unwrap().into_inner();
    let mut next = async || in_time("a change", changes.message()).await.unwrap().unwrap().status();
    assert_eq!(next().await, Serving);

    let (held, fault) = (hold(&daemon, thread).await, format!("{part} does not answer"));
    let checks = async {
        assert_eq!(next().await, NotServing);
        let (http, grpc, told, diagnosis) = tokio::join!(
            daemon.get("/healthz"),
            health.check(HealthCheckRequest::default()),
            watchdog.next(&fault),
            diagnose(&daemon),
        );
        assert_eq!(http, (503, format!("{fault}\n")));
        assert_eq!(grpc.unwrap().get_ref().status(), NotServing);
        assert!(!told.contains("WATCHDOG=1"), "{told}");
        let finding = diagnosis.findings.iter().find(|finding| finding.id == "daemon.stuck");
        assert_eq!(finding.unwrap().message, fault);
    };
    tokio::join!(checks, meanwhile(&daemon));

    drop(held);
    assert_eq!(next().await, Serving);
    watchdog.next("WATCHDOG=1").await;
}

#[tokio::test]
#[ignore = "needs ptrace"]
async fn a_stuck_thread_fails_every_health_check_until_it_goes_on() {
    tokio::join!(
        fails_every_check("weft-worker", "the worker", async |daemon| {
            let refused = daemon.node().get_node(GetNodeRequest {}).await.unwrap_err();
            assert_eq!(error_reason(&refused), "WORKER_STUCK");
        }),
        fails_every_check("weft-sa", "the SA thread", async |daemon| drop(daemon.describe().await)),
        fails_every_check("sqlx-sqlite-wor", "the database's writer", async |daemon| {
            let (name, address) = ("a".into(), "127.0.0.1:0".into());
            let (api, listener) = (daemon.api(), Listener { name, address, ..Default::default() });
            tokio::spawn(async move { api.listen(listener).await });
        }),
    );
}

#[tokio::test]
#[ignore = "needs ptrace"]
async fn an_sa_whose_queue_is_full_is_busy_and_the_daemon_is_healthy() {
    let daemon = Daemon::builder().args(["--simulate-subnet", "4"]).set("sa.queue_limit", "1");
    let daemon = daemon.set("sa.depth", "1").set("sa.timeout", "60s").start().await;
    let (port, held) = (Port(&daemon, "sim0:1"), hold(&daemon, "weft-sa-sim").await);
    let _in_flight = port.begin([2]).await;
    port.until("a query in flight", |port| port.in_flight == 1).await;
    let _waiting = port.begin([3]).await;
    port.until("a full queue", |port| port.queue_length == 1).await;
    let findings = async || found(&diagnose(&daemon).await, &["sa.", "daemon."]);
    assert_eq!(findings().await, ["sa.busy sim0:1 (simulated)"]);
    drop(held);
    eventually("the SA to answer", async || findings().await.is_empty().then_some(())).await;
}
