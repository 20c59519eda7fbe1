use fastrand::Rng;

use super::*;

#[test]
fn one_reply_serves_lookups_by_lid_and_by_gid() {
    let mut bench = Bench::new(|_| {});
    assert_eq!(bench.ends(by_lid(12)), (12, 12, Answer::Sa));
    assert_eq!(bench.ends(by_guid(12)), (12, 12, Answer::Cache));
    assert_eq!(bench.ends(by_guid(13)), (13, 13, Answer::Sa));
    assert_eq!(bench.ends(by_lid(13)), (13, 13, Answer::Cache));
    let CacheStatus { paths, counters, .. } = bench.cache.status();
    assert_eq!((paths, counters.hits, counters.misses, bench.asked.len()), (2, 2, 2, 2));
}

#[test]
fn the_key_has_the_partition_the_source_and_the_classes_but_no_membership_bit() {
    let mut bench = Bench::new(|_| {});
    bench.cache.set_local(&LocalPort { lmc: 1, ..local(2, &[0x7fff, 0x0123]) });
    let mut answer = |edit: fn(&mut PathQuery)| {
        let mut query = by_lid(12);
        edit(&mut query);
        bench.resolve(query).answer
    };
    assert_eq!(answer(|_| {}), Answer::Sa);
    assert_eq!(answer(|query| query.pkey = Some(PKey(0xffff))), Answer::Cache);
    assert_eq!(answer(|query| query.source_lid = Some(Lid(2))), Answer::Cache);
    assert_eq!(answer(|query| query.service_id = 9), Answer::Cache);
    assert_eq!(answer(|query| query.pkey = Some(PKey(0x8123))), Answer::Sa);
    assert_eq!(answer(|query| query.pkey = Some(PKey(0x0123))), Answer::Cache);
    assert_eq!(answer(|query| query.source_lid = Some(Lid(3))), Answer::Sa);
    assert_eq!(answer(|query| query.qos_class = 1), Answer::Sa);
    assert_eq!(answer(|query| query.traffic_class = 1), Answer::Sa);
    // The SA is asked with the key that the port has.
    assert_eq!((bench.asked[0].pkey, bench.asked[1].pkey), (PKey(0x7fff), PKey(0x0123)));
}

#[test]
fn the_service_id_joins_the_key_and_the_query_only_by_a_setting() {
    for (by_service_id, asked) in [(false, vec![0]), (true, vec![5, 6])] {
        let mut bench = Bench::new(|settings| settings.by_service_id = by_service_id);
        for service_id in [5, 6, 5] {
            bench.resolve(PathQuery { service_id, ..by_lid(12) }).result.unwrap();
        }
        assert_eq!(bench.asked.iter().map(|path| path.service_id).collect::<Vec<_>>(), asked);
    }
}

#[test]
fn no_such_path_is_remembered_briefly() {
    let mut bench = Bench::new(|_| {});
    assert_eq!(bench.resolve(by_lid(2000)).result, Err(PathError::NoPath));
    bench.hosts.insert(2000, 2000);
    bench.wait(4 * SECOND);
    let again = bench.resolve(by_lid(2000));
    assert_eq!((again.result, again.answer), (Err(PathError::NoPath), Answer::Cache));
    bench.wait(SECOND);
    assert_eq!(bench.cache.status().negative, 0);
    assert_eq!(bench.ends(by_lid(2000)), (2000, 2000, Answer::Sa));
}

#[test]
fn a_query_goes_on_until_its_last_caller_leaves() {
    let mut bench = Bench::new(|_| {});
    let mut begin = |lid| bench.begin(USER, by_lid(lid));
    let (first, second, alone) = (begin(12), begin(12), begin(13));
    for (_, waiter) in [first, alone] {
        bench.cache.cancel(bench.now, &mut bench.engine, waiter.unwrap());
    }
    assert_eq!(bench.finish(second.0).answer, Answer::Shared);
    let asked: Vec<_> = bench.asked.iter().map(|path| path.destination_lid.0).collect();
    assert_eq!((asked, bench.resolved.len()), (vec![12], 0));
}

#[test]
fn nobody_joins_a_query_that_was_abandoned_in_flight() {
    let mut bench = Bench::new(|_| {});
    let (_, waiter) = bench.begin(USER, by_lid(12));
    bench.send();
    bench.backlog.clear();
    bench.cache.cancel(bench.now, &mut bench.engine, waiter.unwrap());
    assert_eq!(bench.ends(by_lid(12)), (12, 12, Answer::Sa));
}

#[test]
fn a_prefetch_fills_the_cache_with_nobody_waiting() {
    let mut bench = Bench::new(|_| {});
    let (_, waiter) = bench.begin(USER, by_lid(12));
    bench.cache.prefetch(bench.now, &mut bench.engine, USER, &by_lid(12));
    bench.cache.cancel(bench.now, &mut bench.engine, waiter.unwrap());
    bench.settle();
    assert_eq!(bench.ends(by_lid(12)), (12, 12, Answer::Cache));
}

#[test]
fn a_bypass_asks_the_sa_and_corrects_the_cache() {
    let mut bench = Bench::warmed([12]);
    bench.hosts.insert(12, 5000);
    assert_eq!(bench.bypass(by_lid(12)).result.unwrap().destination_gid, gid(5000));
    assert_eq!(bench.ends(by_lid(12)), (12, 5000, Answer::Cache));
    assert_eq!(bench.resolve(by_guid(12)).result, Err(PathError::NoPath));

    bench.behaviour = SaBehaviour::Silent;
    assert_eq!(bench.bypass(by_lid(12)).result, Err(PathError::TimedOut));
}

#[test]
fn the_cache_keeps_its_bound_and_the_paths_in_use() {
    let mut bench = Bench::new(|settings| settings.max_paths = 10);
    bench.warm([1000]);
    for lid in 2..100 {
        assert_eq!(bench.ends(by_lid(1000)).2, Answer::Cache);
        bench.warm([lid]);
    }
    let status = bench.cache.status();
    assert_eq!((status.paths, status.counters.evicted), (10, 89));

    bench.cache.set_settings(CacheSettings { max_paths: 0, ..CacheSettings::default() });
    assert_eq!([bench.ends(by_lid(5)).2, bench.ends(by_lid(5)).2], [Answer::Sa; 2]);
    assert_eq!(bench.cache.status().paths, 0);
}

#[test]
fn paths_are_listed_in_pages_and_flushed_by_a_condition() {
    let mut bench = Bench::warmed(2..=8);
    bench.resolve(by_lid(2000));
    let version = bench.cache.status().version;
    assert_eq!(bench.cache.flush(bench.now, |cached| cached.path.destination_lid.0 % 3 == 0), 2);
    assert_ne!(bench.cache.status().version, version);
    assert_eq!(bench.cache.status().negative, 0);

    let lids =
        |page: &[CachedPath]| page.iter().map(|c| c.path.destination_lid.0).collect::<Vec<_>>();
    let (first, next) = bench.cache.paths(bench.now, 0, 3);
    let (second, end) = bench.cache.paths(bench.now, next.unwrap(), 3);
    assert_eq!((lids(&first), lids(&second), end), (vec![2, 4, 5], vec![7, 8], None));
    assert_eq!(bench.cache.flush(bench.now, |_| true), 5);
    assert_eq!(bench.ends(by_guid(2)).2, Answer::Sa);
}

#[test]
fn thousands_of_requesters_and_a_slow_lossy_sa_cost_one_query_for_each_path() {
    let (mut bench, mut rng) = (Bench::new(|_| {}), Rng::with_seed(10));
    let patient = bench.engine.settings().with_retries(15).unwrap();
    bench.engine.set_settings(patient);
    let mut wanted = BTreeMap::new();
    while bench.resolved.len() < 2048 {
        for _ in 0..(2048 - wanted.len()).min(16) {
            let (lid, pid) = (rng.u16(2..=257), wanted.len() as u32);
            let (caller, _) = bench.begin(Requester::Process { uid: pid % 8, pid }, by_lid(lid));
            wanted.insert(caller, Lid(lid));
        }
        bench.send();
        assert!(bench.engine.in_flight() <= 4);
        bench.now += SECOND / 20;
        if let Some(request) = bench.backlog.pop_front().filter(|_| rng.f64() >= 0.3) {
            bench.engine.handle_reply(bench.now, &bench.reply(&request).unwrap());
        }
        bench.engine.handle_timeout(bench.now);
    }
    for (caller, lid) in &wanted {
        assert_eq!(bench.resolved[caller].result.as_ref().unwrap().destination_lid, *lid);
    }
    let distinct = wanted.values().collect::<std::collections::BTreeSet<_>>().len();
    assert_eq!(bench.engine.counters().queries, distinct as u64);
    assert!(bench.engine.counters().retries > 0);
}

#[test]
fn a_silent_or_busy_sa_gives_typed_errors_and_nothing_is_cached() {
    for (behaviour, error) in
        [(SaBehaviour::Silent, PathError::TimedOut), (SaBehaviour::Busy, PathError::Busy)]
    {
        let mut bench = Bench::new(|_| {});
        bench.behaviour = behaviour;
        let callers: Vec<_> = (0..8).map(|n| bench.begin(USER, by_lid(12 + n % 4)).0).collect();
        bench.wait(10 * SECOND);
        for caller in callers {
            assert_eq!(bench.resolved[&caller].result, Err(error.clone()));
        }
        let status = bench.cache.status();
        assert_eq!((status.paths, status.negative, bench.engine.in_flight()), (0, 0, 0));

        bench.behaviour = SaBehaviour::Answering;
        assert_eq!(bench.ends(by_lid(12)), (12, 12, Answer::Sa));
    }
}
