//! Metrics, spans, and who is named as the requester.

use std::{fs, process};

use nix::unistd::{User, geteuid};

use super::*;
use crate::harness::{Collector, attribute, binary, command, run};

#[tokio::test]
async fn metrics_count_each_query_and_mark_the_port_as_simulated() {
    let daemon = simulating(16).set("path_cache.negative_age", "1h").start().await;
    let port = Port(&daemon, SIM);
    port.set(depth(4)).await;
    port.resolve(1..=20).await;
    port.resolve([1, 2, 3, 20]).await;
    port.flush(port.filter(&["4", "5"])).await;

    let metrics = daemon.metrics().await;
    let labels = [("device", "sim0"), ("port", "1"), ("simulated", "true")];
    for (name, value) in [
        ("weft_sa_port_up", 1.0),
        ("weft_sa_depth", 4.0),
        ("weft_sa_in_flight", 0.0),
        ("weft_sa_queue_length", 0.0),
        ("weft_sa_mads_sent_total", 20.0),
        ("weft_sa_retries_total", 0.0),
        ("weft_sa_stray_replies_total", 0.0),
        ("weft_sa_busy_replies_total", 0.0),
        ("weft_sa_sm_changes_total", 0.0),
        ("weft_path_cache_paths", 14.0),
        ("weft_path_cache_hits_total", 3.0),
        ("weft_path_cache_negative_hits_total", 1.0),
        ("weft_path_cache_misses_total", 20.0),
        ("weft_path_cache_invalidations_total", 2.0),
        ("weft_sa_queries_total", 20.0),
        ("weft_sa_query_seconds_count", 20.0),
        ("weft_sa_queue_seconds_count", 20.0),
    ] {
        assert_eq!(metrics.value(name, &labels), Some(value), "{name}");
    }
    assert_eq!(metrics.value("weft_sa_queries_total", &[("outcome", "answered")]), Some(20.0));
}

#[tokio::test]
async fn each_query_has_a_span_under_its_call() {
    let collector = Collector::start().await;
    let daemon = simulating(16).set("sa.depth", "1").args(["--otlp", &collector.url]).start().await;
    Port(&daemon, SIM).resolve(1..=17).await;

    let call = collector.span(|span| span.name.ends_with("ResolvePaths")).await;
    let mut queries = collector.spans();
    queries.retain(|span| span.name == "sa.query");
    assert_eq!(queries.len(), 17);
    queries.sort_by_key(|span| {
        attribute(&span.attributes, "weft.sa.destination")?.parse::<u16>().ok()
    });
    for (lid, span) in (1..).zip(&queries) {
        assert_eq!((&span.trace_id, &span.parent_span_id), (&call.trace_id, &call.span_id));
        assert!(span.start_time_unix_nano < span.end_time_unix_nano);
        let value = |key| attribute(&span.attributes, key).unwrap();
        assert_eq!(value("weft.sa.destination"), lid.to_string());
        assert_eq!(
            ["weft.port", "weft.simulated", "weft.sa.attempts"].map(value),
            [SIM, "true", "1"]
        );
        assert_eq!(value("weft.sa.requester.pid"), process::id().to_string());
        assert_eq!(value("weft.sa.requester.uid"), geteuid().to_string());
        let error = span.status.clone().unwrap_or_default().message;
        assert_eq!(error.contains("no such path"), lid == 17, "{error}");
    }

    let port = Port(&daemon, SIM);
    // A call's window can be empty just as it is cancelled, when the daemon is short of time.
    eventually("a call to be cancelled while its queries wait", async || {
        let mut call = port.begin(vec![2; 10_000]).await;
        in_time("the call to begin", call.message()).await.unwrap();
        drop(call);
        (port.settled().await.cancelled > 0).then_some(())
    })
    .await;
    let spans = || collector.spans().iter().filter(|span| span.name == "sa.query").count();
    eventually("a span for each cancelled query", async || {
        (port.settled().await.queries == spans() as u64).then_some(())
    })
    .await;
}

#[tokio::test]
async fn a_span_tells_how_it_was_answered_and_hits_do_not_flood() {
    let collector = Collector::start().await;
    let daemon = simulating(16).args(["--otlp", &collector.url]).start().await;
    let port = Port(&daemon, SIM);
    port.resolve([2]).await;
    port.resolve(vec![2; 500]).await;
    port.resolve([3]).await;

    collector
        .span(|span| attribute(&span.attributes, "weft.sa.destination").is_some_and(|to| to == "3"))
        .await;
    let spans = collector.spans();
    let answers: Vec<_> =
        spans.iter().filter_map(|span| attribute(&span.attributes, "weft.sa.answer")).collect();
    let count = |wanted| answers.iter().filter(|&answer| answer == wanted).count();
    assert_eq!(["sa", "cache"].map(count), [2, 100]);
}

#[tokio::test]
async fn load_is_put_down_to_the_process_that_caused_it() {
    let daemon = simulating(64).args(["--grpc", "127.0.0.1:0"]).start().await;
    let port = Port(&daemon, SIM);
    port.resolve(1..=30).await;
    let mut weftctl = daemon.weftctl_command(&["path", "resolve", "1-50", "--port", SIM]);
    let mut child = weftctl.stdout(process::Stdio::null()).spawn().unwrap();
    let child_pid = child.id().unwrap();
    assert!(child.wait().await.unwrap().success());
    let tcp = daemon.describe().await.grpc_addresses.pop().unwrap();
    run(command(binary("weftctl")).args(["-s", &tcp, "path", "resolve", "51-60", "--port", SIM]))
        .await
        .succeeded();

    let (uid, user) = (Some(geteuid().as_raw()), User::from_uid(geteuid()).unwrap());
    let user = user.map(|user| user.name).unwrap_or_default();
    let own_name = fs::read_to_string("/proc/self/comm").unwrap();
    // Names are left out while they are slow to read.
    let status = port.until("the names", |port| port.requesters[0].user == user).await;
    let rows = status.requesters.iter().map(|row| {
        (row.kind(), row.uid, &*row.user, row.pid, &*row.command, row.queries, row.mads_sent)
    });
    assert_eq!(
        rows.collect::<Vec<_>>(),
        [
            (SaRequesterKind::Process, uid, &*user, process::id(), own_name.trim_end(), 30, 30),
            (SaRequesterKind::Process, uid, &*user, child_pid, "weftctl", 20, 20),
            (SaRequesterKind::Process, uid, &*user, 0, "", 10, 10),
        ]
    );
    let user = format!("uid:{}", geteuid());
    let queries = daemon.metrics().await.value("weft_sa_user_queries_total", &[("user", &user)]);
    assert_eq!(queries, Some(60.0));
}
