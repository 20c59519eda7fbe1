//! Listing and watching events.

use tonic::Streaming;
use weft_proto::v1::{
    ListEventsRequest, ListEventsResponse, WatchEventsRequest, WatchEventsResponse,
};

use crate::{
    fleet::Fleet,
    harness::{Daemon, bad_field, in_time},
};

async fn watch(daemon: &Daemon, after_sequence: Option<u64>) -> Streaming<WatchEventsResponse> {
    let request = WatchEventsRequest { after_sequence, ..Default::default() };
    daemon.node().watch_events(request).await.unwrap().into_inner()
}

/// The next event's sequence number, and how many were missed before it.
async fn next(watch: &mut Streaming<WatchEventsResponse>) -> (u64, u64) {
    let response = in_time("an event", watch.message()).await.unwrap().unwrap();
    (response.event.unwrap().sequence, response.missed_count)
}

#[tokio::test]
async fn events_outlive_a_stop_and_a_kill_and_come_in_pages() {
    let mut daemon = Daemon::start().await;
    daemon.terminate().await;
    daemon.restart().await;
    let third = daemon.event(|event| event.kind == "daemon.stopped").await.sequence + 1;
    daemon.event(|event| event.sequence >= third && event.kind == "daemon.started").await;
    let before = daemon.events().await;
    daemon.kill().await;
    daemon.restart().await;
    let latest = before.last().unwrap().sequence;
    daemon.event(|event| event.sequence > latest && event.kind == "daemon.started").await;

    let mut request = ListEventsRequest { page_size: 3, ..Default::default() };
    let mut listed = Vec::new();
    loop {
        let page = daemon.node().list_events(request.clone()).await.unwrap().into_inner();
        assert!((1..=3).contains(&page.events.len()));
        listed.extend(page.events);
        request.page_token = page.next_page_token;
        if request.page_token.is_empty() {
            break;
        }
    }
    listed.reverse();
    assert!(listed.starts_with(&before));
    assert!(listed.iter().map(|event| event.sequence).eq(1..=listed.len() as u64));
    let kinds: Vec<&str> =
        listed.iter().filter_map(|event| event.kind.strip_prefix("daemon.")).collect();
    assert_eq!(kinds, ["started", "stopped", "started", "unclean_stop", "started"]);
}

#[tokio::test]
async fn a_watch_starts_now_or_resumes_across_a_restart() {
    let mut daemon = Daemon::builder().config("").start().await;
    let first = daemon.reload("").await.sequence;
    let mut from_now = watch(&daemon, None).await;
    let second = daemon.reload("").await.sequence;
    assert_eq!(next(&mut from_now).await, (first + 1, 0));

    daemon.terminate().await;
    daemon.restart().await;
    let mut resumed = watch(&daemon, Some(second)).await;
    for sequence in second + 1..=daemon.reload("").await.sequence {
        assert_eq!(next(&mut resumed).await, (sequence, 0));
    }
}

#[tokio::test]
async fn a_watcher_is_told_how_many_events_were_pruned() {
    let daemon = Daemon::builder().config("").start().await;
    daemon.reload("").await;
    daemon.reload("").await;
    let latest = daemon.reload("history.max_events = 2").await.sequence;
    let mut from_the_start = watch(&daemon, Some(0)).await;
    assert_eq!(next(&mut from_the_start).await, (latest - 1, latest - 2));
    assert_eq!(next(&mut from_the_start).await, (latest, 0));
}

#[tokio::test]
async fn since_leaves_out_earlier_events_on_one_node_and_on_many() {
    let daemon = Daemon::builder().config("").start().await;
    let (early, late) = (daemon.reload("").await, daemon.reload("").await);
    let time = serde_json::to_value(late.time).unwrap();
    let fleet = Fleet::new(vec![daemon]);
    let listed = async |since: &str| {
        let line = fleet.weftctl(&format!("-o json events --since {since}")).await.succeeded();
        let mut line: serde_json::Value = line.parse().unwrap();
        let response: ListEventsResponse = serde_json::from_value(line["response"].take()).unwrap();
        [&early, &late].map(|event| response.events.contains(event))
    };
    assert_eq!(listed("1h").await, [true, true]);
    assert_eq!(listed(time.as_str().unwrap()).await, [false, true]);
    assert_eq!(listed("9999-01-01T00:00:00Z").await, [false, false]);
    let daemon = &fleet.daemons[0];
    assert_eq!(daemon.weftctl(&["events", "--since", "0s"]).await.succeeded(), "No events.\n");
    daemon.weftctl(&["events", "--since", "03:00"]).await.failed(2, "a time with its zone");
}

#[tokio::test]
async fn bad_requests_name_their_field() {
    let daemon = Daemon::builder().config("").start().await;
    daemon.reload("").await;
    let list = async |page_size, page_token: &str, subject: &str| {
        let request = ListEventsRequest {
            page_size,
            page_token: page_token.into(),
            subject: subject.into(),
            since_time: None,
        };
        daemon.node().list_events(request).await.map(tonic::Response::into_inner)
    };
    let token = list(1, "", "").await.unwrap().next_page_token;
    assert_eq!(bad_field(&list(-1, "", "").await.unwrap_err()), "page_size");
    assert_eq!(bad_field(&list(1, "nonsense", "").await.unwrap_err()), "page_token");
    assert_eq!(bad_field(&list(1, &token, "other").await.unwrap_err()), "page_token");
    assert_eq!(list(1, "", "' OR 1 = 1 --").await.unwrap().events, []);

    let since_time = Some(pbjson_types::Timestamp { seconds: i64::MAX, nanos: 0 });
    let refused =
        daemon.node().list_events(ListEventsRequest { since_time, ..Default::default() }).await;
    assert_eq!(bad_field(&refused.unwrap_err()), "since_time");

    let future = WatchEventsRequest { after_sequence: Some(u64::MAX), ..Default::default() };
    assert_eq!(bad_field(&daemon.node().watch_events(future).await.unwrap_err()), "after_sequence");
}
