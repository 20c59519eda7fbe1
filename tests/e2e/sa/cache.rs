//! The path cache: what it answers, and how it is listed, verified and flushed.

use futures_util::future::join_all;

use super::*;

fn answers(results: &[PathResult]) -> Vec<PathAnswer> {
    results.iter().map(PathResult::answer).collect()
}

#[tokio::test]
async fn one_reply_serves_the_lid_and_the_gid_unless_the_cache_is_refused() {
    let daemon = simulating(16).start().await;
    let port = Port(&daemon, SIM);
    let first = port.resolve([12]).await;
    let again = port.resolve(["12", "fe80::200:0:0:c"]).await;
    let bypass = port.ask_sa([12]).await;
    let all = [first, again, bypass].concat();
    let (sa, cache) = (PathAnswer::Sa, PathAnswer::Cache);
    assert_eq!(answers(&all), [sa, cache, cache, sa]);
    assert!(all.iter().all(|result| outcome(result).unwrap() == outcome(&all[0]).unwrap()));
    assert_eq!((all[1].flight_duration, port.settled().await.mads_sent), (None, 2));
}

#[tokio::test]
async fn callers_who_want_the_same_paths_cost_one_query_for_each() {
    let daemon = simulating(200).start().await;
    let port = Port(&daemon, SIM);
    let calls = join_all((0..16).map(|_| port.resolve(["[1-200]"]))).await;
    for results in &calls {
        assert!(results.iter().map(|result| outcome(result).unwrap().destination_lid).eq(1..=200));
    }
    let count = |answer| calls.iter().flatten().filter(|r| r.answer() == answer).count() as u64;
    let (_, counters) = port.cache().await;
    assert_eq!(
        [PathAnswer::Sa, PathAnswer::Shared, PathAnswer::Cache].map(count),
        [200, counters.shared, counters.hits]
    );
    assert_eq!(port.settled().await.mads_sent, 200);
}

#[tokio::test]
async fn a_host_list_is_answered_in_place_up_to_the_limit() {
    let daemon = simulating(64).start().await;
    let port = Port(&daemon, SIM);
    let results = port.resolve(["9", "[02-03,64],fe80::200:0:0:[10-11]"]).await;
    let found = results.iter().map(|r| (&*r.destination, outcome(r).unwrap().destination_lid));
    assert_eq!(
        found.collect::<Vec<_>>(),
        [
            ("9", 9),
            ("02", 2),
            ("03", 3),
            ("64", 64),
            ("fe80::200:0:0:10", 16),
            ("fe80::200:0:0:11", 17)
        ]
    );

    port.resolve(["[1-50]"]).await;
    let results = port.resolve(vec!["[1-50]"; 2000]).await;
    assert_eq!(answers(&results), vec![PathAnswer::Cache; 100_000]);
}

#[tokio::test]
async fn no_such_path_is_remembered_until_it_ages_or_is_flushed() {
    let daemon = simulating(16).config("path_cache.negative_age = '1h'").start().await;
    let port = Port(&daemon, SIM);
    let answer = async || {
        let results = port.resolve([17]).await;
        assert_eq!(outcome(&results[0]), Err(PathFailureCause::NoPath));
        results[0].answer()
    };
    assert_eq!([answer().await, answer().await], [PathAnswer::Sa, PathAnswer::Cache]);
    assert_eq!((port.cache().await.0.negative_count, port.cached_lids().await), (1, vec![]));
    assert_eq!(port.flush(port.filter(&[])).await, 0);
    assert_eq!([answer().await, answer().await], [PathAnswer::Sa, PathAnswer::Cache]);

    daemon.reload("path_cache.negative_age = '10ms'").await;
    eventually("the entry to age", async || (answer().await == PathAnswer::Sa).then_some(())).await;
}

#[tokio::test]
async fn an_old_path_is_checked_when_it_is_asked_for_whatever_the_refresh_rate() {
    let settings = "[path_cache]\nmax_age = '1s'\nrefresh_rate = 1000";
    let daemon = simulating(16).config(settings).start().await;
    let port = Port(&daemon, SIM);
    port.resolve(["[1-16]"]).await;
    port.until("every path to be due", |port| port.cache.unwrap().due_count == 16).await;
    assert_eq!(port.settled().await.queries, 16);
    assert_ne!(port.resolve([2]).await[0].answer(), PathAnswer::Cache);
    assert_eq!(port.settled().await.queries, 17);
    daemon.logged("path_cache.refresh_rate has no effect").await;
}

#[tokio::test]
async fn classes_have_paths_of_their_own_and_service_ids_do_after_sighup() {
    let daemon = simulating(16).config("").start().await;
    let port = Port(&daemon, SIM);
    let answer = async |qos_class, traffic_class, service_id| {
        let request =
            ResolvePathsRequest { qos_class, traffic_class, service_id, ..port.request([2]) };
        port.call(request).await[0].answer()
    };
    for expected in [PathAnswer::Sa, PathAnswer::Cache] {
        let answers = [answer(0, 0, 0).await, answer(5, 0, 0).await, answer(0, 5, 0).await];
        assert_eq!(answers, [expected; 3]);
    }
    assert_eq!(answer(0, 0, 7).await, PathAnswer::Cache);

    daemon.reload("[path_cache]\nby_service_id = true\nmax_paths = 2").await;
    port.holds(2).await;
    assert_eq!(answer(0, 0, 7).await, PathAnswer::Sa);
    assert_eq!(port.cache().await.1.evicted, 2);
}

#[tokio::test]
async fn a_list_gives_each_path_once_in_pages_and_obeys_its_filter() {
    let daemon = simulating(30).start().await;
    let port = Port(&daemon, SIM);
    port.resolve(["[1-31]"]).await;
    for page_size in [1, 7, 30] {
        let all = port.list(PathFilter::default(), page_size).await;
        assert!(lids(&all).into_iter().eq(1..=30));
        assert!(
            all.iter().all(|path| (&*path.port, path.simulated, path.due) == (SIM, true, false))
        );
    }
    let some = port.filter(&["[3-5]", "fe80::200:0:0:10", "99"]);
    assert_eq!(lids(&port.list(some.clone(), 2).await), [3, 4, 5, 16]);
    for (pkey, count) in [(0x7fff, 4), (0x8123, 0)] {
        let filter = PathFilter { pkey: Some(pkey), ..some.clone() };
        assert_eq!(port.list(filter, 9).await.len(), count);
    }

    let mut request = ListPathsRequest { page_size: 1, ..Default::default() };
    let page = daemon.sa().list_paths(request.clone()).await.unwrap().into_inner();
    (request.page_token, request.filter) = (page.next_page_token, Some(some));
    assert_eq!(bad_field(&daemon.sa().list_paths(request).await.unwrap_err()), "page_token");
    assert_eq!(port.settled().await.queries, 31);
}

#[tokio::test]
async fn verifying_asks_the_sa_once_for_each_path_that_matches() {
    let daemon = simulating(100).start().await;
    let port = Port(&daemon, SIM);
    assert_eq!(port.verify(PathFilter::default()).await, []);
    port.resolve(["[1-100]"]).await;
    let checks = port.verify(port.filter(&["[11-100]"])).await;
    assert!(lids(checks.iter().flat_map(|check| &check.cached)).into_iter().eq(11..=100));
    assert!(checks.iter().all(|check| check.verdict() == PathVerdict::Confirmed));
    assert_eq!(port.settled().await.mads_sent, 190);
}

#[tokio::test]
async fn verifying_reads_the_cache_as_it_goes_and_ends_with_the_true_total() {
    let daemon = simulating(30_000).set("sa.depth", "64").start().await;
    let port = Port(&daemon, SIM);
    port.resolve(["[1-30000]"]).await;
    port.set(depth(1)).await;
    let call = daemon.sa().verify_paths(VerifyPathsRequest::default()).await;
    let mut stream = call.unwrap().into_inner();
    let mut total = in_time("the total", stream.message()).await.unwrap().unwrap().total_size;
    assert_eq!(total, 30_000);

    assert_eq!(port.flush(port.filter(&["[28001-30000]"])).await, 2000);
    port.set(depth(64)).await;
    let mut checks = Vec::new();
    while let Some(response) = in_time("checks", stream.message()).await.unwrap() {
        checks.extend(response.checks);
        total = response.total_size;
    }
    assert!(lids(checks.iter().flat_map(|check| &check.cached)).into_iter().eq(1..=28_000));
    assert_eq!(total, 28_000);
}

#[tokio::test]
async fn only_four_verifications_run_at_once() {
    let daemon = simulating(5000).set("sa.depth", "64").start().await;
    let port = Port(&daemon, SIM);
    port.resolve(["[1-5000]"]).await;
    port.set(depth(1)).await;
    let begin = async || daemon.sa().verify_paths(VerifyPathsRequest::default()).await;
    let (running, refused): (Vec<_>, Vec<_>) =
        join_all((0..5).map(|_| begin())).await.into_iter().partition(Result::is_ok);
    let reasons: Vec<_> = refused.into_iter().map(|r| error_reason(&r.unwrap_err())).collect();
    assert_eq!(reasons, ["TOO_MANY_VERIFICATIONS"]);
    drop(running);
    eventually("a place to be free", async || begin().await.ok()).await;
}

#[tokio::test]
async fn a_flush_drops_what_it_names_and_is_recorded() {
    let daemon = simulating(8).start().await;
    let port = Port(&daemon, SIM);
    port.resolve(["[1-8]"]).await;
    assert_eq!(port.flush(PathFilter { pkey: Some(0x8123), ..port.filter(&["2"]) }).await, 0);
    assert_eq!(port.flush(port.filter(&["[2-3]", "fe80::200:0:0:8"])).await, 3);
    assert_eq!(port.cached_lids().await, [1, 4, 5, 6, 7]);
    assert_eq!(answers(&port.resolve([8, 7]).await), [PathAnswer::Sa, PathAnswer::Cache]);
    assert_eq!(port.flush(PathFilter::default()).await, 6);

    let events = daemon.events().await.into_iter();
    let flushes = events.filter(|event| event.kind == "path_cache.flushed");
    assert_eq!(
        flushes.map(|event| event.message).collect::<Vec<_>>(),
        [
            "flushed 0 paths from sim0:1 to 2 in partition 0x8123",
            "flushed 3 paths from sim0:1 to 3 destinations",
            "flushed 6 paths from any port",
        ]
    );
}

#[tokio::test]
async fn a_bad_filter_flushes_nothing() {
    let daemon = simulating(4).start().await;
    let port = Port(&daemon, SIM);
    port.resolve(["[1-4]"]).await;
    let refusal = async |filter| {
        daemon.sa().flush_paths(FlushPathsRequest { filter: Some(filter) }).await.unwrap_err()
    };
    for (filter, field) in [
        (port.filter(&[""]), "filter.destinations[0]"),
        (port.filter(&["2", "[3"]), "filter.destinations[1]"),
        (PathFilter { pkey: Some(0), ..port.filter(&[]) }, "filter.pkey"),
        (Port(&daemon, "sim0").filter(&[]), "filter.port"),
    ] {
        assert_eq!(bad_field(&refusal(filter).await), field);
    }
    for (filter, reason) in [
        (Port(&daemon, "sim0:2").filter(&[]), "PORT_NOT_FOUND"),
        (port.filter(&["2", "nowhere"]), "NAME_NOT_FOUND"),
    ] {
        let status = refusal(filter).await;
        assert_fails(&status, Code::NotFound, reason);
    }
    assert_eq!(port.cached_lids().await, [1, 2, 3, 4]);
}

#[tokio::test]
async fn names_and_addresses_come_from_the_hosts_file() {
    let hosts = tempfile::NamedTempFile::new().unwrap();
    let lines = ["gpu01", "gpu02", "10.0.0.4", "fd00::5"].into_iter().zip(2..);
    let lines = lines.map(|(name, lid)| format!("{name} fe80::200:0:0:{lid}\n"));
    std::fs::write(&hosts, lines.collect::<String>()).unwrap();
    let daemon = simulating(8).set("acm.hosts", hosts.path().to_str().unwrap()).start().await;
    let port = Port(&daemon, SIM);

    let results = port.resolve(["gpu[01-03]", "10.0.0.4", "ip:fd00::5"]).await;
    let found = results.iter().map(|result| outcome(result).map(|path| path.destination_lid));
    let unknown = Err(PathFailureCause::UnknownName);
    assert_eq!(found.collect::<Vec<_>>(), [Ok(2), Ok(3), unknown, Ok(4), Ok(5)]);
    assert_eq!(port.flush(port.filter(&["gpu02", "10.0.0.4"])).await, 2);
    assert_eq!(port.cached_lids().await, [2, 5]);
}
