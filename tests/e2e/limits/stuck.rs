//! A daemon with one of its threads stopped.

use std::{fs, process::Stdio};

use futures_util::future::select_all;
use nix::sys::signal::Signal;
use tokio::{io::AsyncReadExt, process::Child};
use tonic_health::pb::{
    HealthCheckRequest,
    health_check_response::ServingStatus::{NotServing, Serving},
    health_client::HealthClient,
};
use weft_proto::v1::*;

use super::Watchdog;
use crate::{
    cli::table,
    doctor::{diagnose, found},
    harness::{Daemon, command, compile, error_reason, eventually, in_time, millis},
    messaging::{node_at, private_address},
    sa::client::Port,
    store::health_says,
};

/// Stops the oldest thread with that name, until the result is dropped.
pub(crate) async fn hold(daemon: &Daemon, name: &str) -> Child {
    let program = daemon.folder().join("hold_thread");
    compile("hold_thread.c", &program, &[]).await;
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
        let (page, http, grpc, told, diagnosis) = tokio::join!(
            daemon.get("/"),
            daemon.get("/healthz"),
            health.check(HealthCheckRequest::default()),
            watchdog.next(&fault),
            diagnose(&daemon),
        );
        assert_eq!(http, (503, format!("{fault}\n")));
        assert!(page.1.contains(&format!("weftd is not ready: {fault}")), "{page:?}");
        assert_eq!(grpc.unwrap().get_ref().status(), NotServing);
        assert!(!told.contains("WATCHDOG=1"), "{told}");
        let finding = diagnosis.findings.iter().find(|finding| finding.id == "daemon.stuck");
        assert_eq!((&finding.unwrap().message, finding.unwrap().undecided), (&fault, true));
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
    );
}

#[tokio::test]
#[ignore = "needs ptrace"]
async fn a_hung_disk_or_scan_of_ports_is_a_warning_and_connections_go_on() {
    let watchdog = Watchdog::new();
    let daemon = watchdog.serve(node_at("a", &private_address())).args(["--simulate-subnet", "4"]);
    let daemon = daemon.set("messaging.ports", "absent0:1");
    let daemon = daemon.set("messaging.allow_unauthenticated", "true").start().await;
    let api = daemon.api();
    let named = |name: &str| Listener {
        name: name.into(),
        address: "127.0.0.1:0".into(),
        ..Default::default()
    };
    let address = api.listen(Listener { echo: true, ..named("echo") }).await.unwrap().address;
    let settings = async || Port(&daemon, "sim0:1").status().await.effective;
    let usual = settings().await;
    table(&daemon, "sa set --depth 3 --for 3s").await;
    table(&daemon, "sa set --retries 5 --for 4s").await;

    let held = (hold(&daemon, "sqlx-sqlite-wor").await, hold(&daemon, "weft-rails").await);
    // An event is the first to wait for the disk, and must not keep later ones from the log.
    daemon.signal(Signal::SIGHUP);
    // Whichever gets the disk waits for it.
    let changes = ["one", "other"].map(|name| Box::pin(api.listen(named(name))));
    let ((refused, ..), _) = tokio::join!(select_all(changes), daemon.logged("store.stalled"));
    assert_eq!(error_reason(&refused.unwrap_err()), "DATABASE_BUSY");
    assert_eq!(settings().await, usual, "both overrides ran out long ago");
    health_says(&daemon, Some("warning: the disk of the state folder does not answer")).await;
    health_says(&daemon, Some("warning: the scan of messaging's ports has stalled")).await;
    watchdog.next("WATCHDOG=1").await;
    let stalls =
        async || found(&diagnose(&daemon).await, &["device.stalled", "state.stalled", "daemon."]);
    let state = format!("state.stalled {}", daemon.state_dir().display());
    assert_eq!(stalls().await, [&*state, "device.stalled"]);
    let id =
        api.connect(CreateConnectionRequest { address, ..Default::default() }).await.unwrap().id;
    api.send(&id, 1, "ping").await.unwrap();
    assert_eq!(api.receive(&id).await.unwrap(), (1, "ping".into()));

    drop(held);
    health_says(&daemon, None).await;
    daemon.event(|event| event.kind == "store.resumed").await;
    assert!(stalls().await.is_empty());
    api.listen(named("later")).await.unwrap();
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

#[tokio::test]
#[ignore = "needs ptrace"]
async fn a_call_to_a_silent_sa_ends_at_its_timeout_with_what_it_has() {
    let daemon = Daemon::builder().args(["--simulate-subnet", "300"]).set("sa.timeout", "60s");
    let daemon = daemon.set("sa.retries", "15").start().await;
    let port = Port(&daemon, "sim0:1");
    port.resolve([2]).await;
    let _held = hold(&daemon, "weft-sa-sim").await;
    let request = ResolvePathsRequest { timeout: millis(2000), ..port.request(2..300) };
    let causes = port.call(request).await.into_iter().map(|result| match result.outcome.unwrap() {
        path_result::Outcome::Path(_) => None,
        path_result::Outcome::Failure(failure) => Some(failure.cause()),
    });
    let expected = [vec![None], vec![Some(PathFailureCause::TimedOut); 297]].concat();
    assert_eq!(causes.collect::<Vec<_>>(), expected);
    let resolve = ["path", "resolve", "300", "--timeout", "100ms"];
    daemon.weftctl(&resolve).await.failed(1, "the call's timeout passed");
}
