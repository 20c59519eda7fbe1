use super::*;

#[test]
fn old_paths_are_checked_at_the_set_rate_and_a_moved_one_is_corrected_in_time() {
    let mut bench = Bench::new(|settings| settings.max_age = Some(100 * SECOND));
    bench.warm(2..=51);
    bench.hosts.insert(51, 5000);
    bench.wait(74 * SECOND);
    assert!(bench.asked.is_empty());

    // The age limit, and then 50 paths at 10 a second.
    bench.wait(31 * SECOND);
    assert_eq!(bench.asked_lids(), (2..=51).collect::<Vec<_>>());
    assert!(bench.asked.windows(2).all(|pair| pair[1].0 - pair[0].0 == SECOND / 10));
    assert_eq!(bench.ends(by_lid(51)), (51, 5000, Answer::Cache));
    let CacheStatus { due, counters, .. } = bench.cache.status();
    assert_eq!((due, counters.refreshes, counters.corrected), (0, 50, 1));
}

#[test]
fn ports_do_not_reach_the_age_limit_together() {
    let now = Instant::now();
    let path = PathRecord {
        source_lid: Lid(1),
        source_gid: gid(1),
        pkey: PKey::DEFAULT,
        ..PathRecord::default()
    };
    let minutes = (0..200).map(|seed| {
        let mut cache = Cache::<()>::new(now, CacheSettings::default(), seed);
        cache.set_local(&local(1, &[0xffff]));
        assert!(cache.preload(now, path));
        (cache.poll_timeout().unwrap() - now).as_secs() / 60
    });
    assert_eq!(minutes.collect::<std::collections::BTreeSet<_>>(), (45..60).collect());
}

#[test]
fn without_an_age_limit_an_idle_cache_never_wakes() {
    for max_age in [None, Some(Duration::MAX)] {
        let mut bench = Bench::new(|settings| settings.max_age = max_age);
        bench.warm([2]);
        assert_eq!(bench.cache.poll_timeout(), None);
    }
}

#[test]
fn after_an_sm_change_paths_are_served_and_those_in_use_are_checked_first() {
    let mut bench = Bench::new(|_| {});
    bench.warm(2..=6);
    bench.cache.handle_sm_change(bench.now);
    assert_eq!(bench.cache.status().due, 5);
    assert_eq!(bench.ends(by_lid(5)), (5, 5, Answer::Cache));
    bench.wait(SECOND * 9 / 10);
    assert!(bench.asked.is_empty());
    bench.wait(2 * SECOND);
    assert_eq!((bench.asked_lids(), bench.cache.status().due), (vec![5, 2, 3, 4, 6], 0));
}

#[test]
fn checks_that_fail_keep_their_paths_and_take_turns() {
    let mut bench = Bench::new(|_| {});
    bench.warm(2..=3);
    bench.mood = Mood::Silent;
    bench.cache.handle_sm_change(bench.now);
    bench.wait(20 * SECOND);
    let mut asked = bench.asked_lids();
    asked.dedup();
    assert_eq!(asked, [2, 3, 2]);
    assert_eq!((bench.cache.status().paths, bench.engine.peak_in_flight()), (2, 1));

    bench.mood = Mood::Answering;
    bench.wait(20 * SECOND);
    assert_eq!(bench.cache.status().due, 0);
}

#[test]
fn a_snapshot_is_served_at_once_and_checked_in_its_turn() {
    let mut before = Bench::new(|_| {});
    before.warm(2..=4);
    before.wait(30 * SECOND);
    let (snapshot, _) = before.cache.paths(before.now, 0, 100);

    let mut bench = Bench::new(|_| {});
    bench.hosts.remove(&4);
    assert!(snapshot.iter().all(|saved| bench.cache.restore(bench.now, saved)));
    assert!(!bench.cache.restore(bench.now, &snapshot[0]));
    assert_eq!(bench.cache.paths(bench.now, 0, 1).0[0].age, 30 * SECOND);
    assert!(bench.cache.lookup(bench.now, &by_guid(4)).unwrap().result.is_ok());
    bench.wait(SECOND);
    assert_eq!((bench.asked_lids(), bench.cache.status().paths), (vec![4, 2, 3], 2));

    for other_port in [local(9, &[0xffff]), local(1, &[0x8123])] {
        let mut bench = Bench::new(|_| {});
        bench.cache.set_local(&other_port);
        assert!(!bench.cache.restore(bench.now, &snapshot[0]));
    }
}

#[test]
fn a_preloaded_path_costs_no_query() {
    let path = Bench::new(|_| {}).resolve(by_lid(12)).result.unwrap();
    let mut bench = Bench::new(|_| {});
    assert!(bench.cache.preload(bench.now, path));
    bench.wait(600 * SECOND);
    assert_eq!((bench.ends(by_guid(12)), bench.asked.len()), ((12, 12, Answer::Cache), 0));
}

#[test]
fn a_preloaded_path_that_the_snapshot_contradicts_is_checked_before_it_is_served() {
    let mut before = Bench::new(|_| {});
    before.warm(2..=4);
    let (snapshot, _) = before.cache.paths(before.now, 0, 100);
    let [mut moved, mut changed, mut same] = [0, 1, 2].map(|index| snapshot[index].path);
    moved.destination_lid.0 = 900;
    changed.service_level += 1;
    same.packet_lifetime += 1;

    let mut bench = Bench::new(|_| {});
    for path in [moved, changed, same] {
        assert!(bench.cache.preload(bench.now, path));
    }
    for saved in &snapshot {
        bench.cache.restore(bench.now, saved);
    }
    assert_eq!(bench.ends(by_guid(4)), (4, 4, Answer::Cache));
    assert_eq!(bench.resolve(by_lid(3)).result.unwrap().service_level, 0);
    assert_eq!(bench.ends(by_guid(2)).0, 2);
}

#[test]
fn a_check_that_is_under_way_does_not_undo_a_flush() {
    let mut bench = Bench::new(|_| {});
    bench.warm([2]);
    bench.cache.doubt(&by_lid(2));
    bench.cache.handle_timeout(bench.now, &mut bench.engine);
    assert_eq!(bench.cache.flush(bench.now, |_| true), 1);
    bench.wait(SECOND);
    assert_eq!((bench.asked_lids(), bench.cache.status().paths), (vec![2], 0));
}
