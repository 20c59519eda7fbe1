//! A path is checked when it is asked for.

use super::*;
use crate::sa::cache::checks::{CHECK_TIMEOUT, SILENCE_HOLD};

const MINUTE: Duration = Duration::from_secs(60);
const INSTANT: Duration = Duration::from_nanos(1);

#[test]
fn a_path_that_has_changed_is_served_for_less_than_a_minute() {
    let mut bench = Bench::warmed([12, 13]);
    bench.hosts.extend([(12, 13), (13, 12)]);
    bench.now += MINUTE - INSTANT;
    assert_eq!(bench.ends(by_guid(12)), (12, 12, Answer::Cache));
    bench.now += INSTANT;
    assert_eq!(bench.ends(by_guid(12)), (13, 12, Answer::Sa));
    assert_eq!(bench.ends(by_lid(12)), (12, 13, Answer::Sa));
    assert_eq!(bench.ends(by_lid(13)).1, 12);
}

#[test]
fn a_paths_age_counts_from_its_query_and_not_from_a_late_reply() {
    let mut bench = Bench::new(|_| {});
    let (caller, _) = bench.begin(USER, by_lid(12));
    bench.send();
    bench.now += SECOND;
    bench.finish(caller).result.unwrap();
    bench.now += MINUTE - SECOND;
    assert_eq!(bench.ends(by_lid(12)).2, Answer::Sa);
}

#[test]
fn an_idle_cache_asks_nothing_whatever_happens() {
    let mut bench = Bench::warmed(2..=51);
    bench.cache.doubt(&by_lid(2));
    bench.wait(60 * MINUTE);
    assert_eq!(bench.cache.status().due, 50);
    bench.cache.handle_sm_change(bench.now);
    bench.wait(60 * MINUTE);
    assert_eq!((bench.asked.len(), bench.cache.poll_timeout()), (0, None));
}

#[test]
fn callers_share_one_check() {
    let mut bench = Bench::warmed([12]);
    bench.wait(MINUTE);
    let callers: Vec<_> = (0..64).map(|_| bench.begin(USER, by_lid(12)).0).collect();
    assert!(callers.into_iter().all(|caller| bench.finish(caller).answer != Answer::Stale));
    assert_eq!((bench.asked.len(), bench.cache.status().counters.refreshes), (1, 1));
}

#[test]
fn without_an_age_limit_a_path_is_served_until_the_subnet_manager_changes() {
    for max_age in [None, Some(Duration::MAX)] {
        let mut bench = Bench::new(|settings| settings.max_age = max_age);
        bench.warm([12]);
        bench.hosts.insert(12, 5000);
        bench.wait(600 * MINUTE);
        assert_eq!(bench.ends(by_lid(12)), (12, 12, Answer::Cache));
        bench.cache.handle_sm_change(bench.now);
        assert_eq!(bench.ends(by_lid(12)), (12, 5000, Answer::Sa));
    }
}

#[test]
fn an_answer_that_crosses_an_sm_change_is_checked_again() {
    let mut bench = Bench::new(|_| {});
    let (caller, _) = bench.begin(USER, by_lid(12));
    bench.send();
    bench.now += INSTANT;
    bench.cache.handle_sm_change(bench.now);
    bench.finish(caller).result.unwrap();
    assert_eq!([(); 2].map(|()| bench.ends(by_lid(12)).2), [Answer::Sa, Answer::Cache]);
}

#[test]
fn a_silent_sa_costs_a_caller_half_a_second_for_all_of_its_paths() {
    let mut bench = Bench::warmed(2..=51);
    bench.hosts.insert(2, 5000);
    bench.wait(MINUTE);
    bench.behaviour = SaBehaviour::Silent;
    let start = bench.now;
    for lid in 2..=51 {
        assert_eq!(bench.ends(by_lid(lid)), (lid, lid, Answer::Stale));
    }
    assert_eq!((bench.now - start, bench.cache.status().counters.stale), (CHECK_TIMEOUT, 50));

    // The first check goes on, and its retry finds the SA again.
    bench.behaviour = SaBehaviour::Answering;
    bench.wait(SILENCE_HOLD - CHECK_TIMEOUT);
    assert_eq!(bench.ends(by_lid(2)), (2, 5000, Answer::Cache));
    assert_eq!(bench.ends(by_lid(3)), (3, 3, Answer::Sa));
}

#[test]
fn a_flushed_path_is_not_served_as_stale() {
    let mut bench = Bench::warmed([2]);
    bench.wait(MINUTE);
    bench.behaviour = SaBehaviour::Silent;
    let (caller, _) = bench.begin(USER, by_lid(2));
    bench.cache.flush(bench.now, |_| true);
    assert_eq!(bench.finish(caller).result, Err(PathError::TimedOut));
}

#[test]
fn a_snapshot_is_checked_before_it_is_served_however_young() {
    let mut before = Bench::warmed(2..=4);
    before.wait(30 * SECOND);
    let (snapshot, _) = before.cache.paths(before.now, 0, 100);

    let mut bench = Bench::new(|_| {});
    bench.hosts.remove(&4);
    assert!(snapshot.iter().all(|saved| bench.cache.restore(bench.now, saved)));
    assert!(!bench.cache.restore(bench.now, &snapshot[0]));
    assert_eq!(bench.cache.paths(bench.now, 0, 1).0[0].age, 30 * SECOND);
    assert_eq!(bench.resolve(by_guid(4)).result, Err(PathError::NoPath));
    bench.behaviour = SaBehaviour::Silent;
    assert_eq!(bench.ends(by_guid(3)), (3, 3, Answer::Stale));

    for other_port in [local(9, &[0xffff]), local(1, &[0x8123])] {
        let mut bench = Bench::new(|_| {});
        bench.cache.set_local(&other_port);
        assert!(!bench.cache.restore(bench.now, &snapshot[0]));
    }
}

#[test]
fn a_contradicted_path_is_not_served_as_stale_after_a_restart() {
    let mut before = Bench::new(|_| {});
    before.resolve(by_guid(12));
    before.wait(SECOND);
    before.hosts.extend([(12, 13), (13, 12)]);
    before.resolve(by_guid(13));

    let mut bench = Bench::new(|_| {});
    for saved in before.cache.paths(before.now, 0, 100).0 {
        assert!(bench.cache.restore(bench.now, &saved));
    }
    bench.behaviour = SaBehaviour::Silent;
    assert_eq!(bench.ends(by_guid(13)), (12, 13, Answer::Stale));
    assert_eq!(bench.resolve(by_guid(12)).result, Err(PathError::TimedOut));
}

#[test]
fn a_preloaded_path_is_as_old_as_its_file() {
    let path = Bench::new(|_| {}).resolve(by_lid(12)).result.unwrap();
    for (max_age, age, answer) in [
        (Some(MINUTE), SECOND, Answer::Cache),
        (Some(MINUTE), MINUTE, Answer::Sa),
        (None, 600 * MINUTE, Answer::Cache),
        (None, Duration::MAX, Answer::Sa),
    ] {
        let mut bench = Bench::new(|settings| settings.max_age = max_age);
        assert!(bench.cache.preload(bench.now, path, age));
        assert_eq!(bench.ends(by_guid(12)), (12, 12, answer));
    }
}

#[test]
fn a_holder_of_a_path_learns_when_it_is_due_and_when_it_is_revoked() {
    let mut bench = Bench::new(|_| {});
    let path = bench.resolve(by_guid(12)).result.unwrap();
    let validity = |bench: &Bench| bench.cache.validity(bench.now, &by_guid(12), &path);
    assert_eq!(validity(&bench), Validity::Fresh);
    bench.wait(MINUTE);
    assert_eq!(validity(&bench), Validity::Due);
    bench.hosts.extend([(12, 13), (13, 12)]);
    bench.resolve(by_guid(12));
    assert_eq!(validity(&bench), Validity::Revoked);
}

#[test]
fn a_preloaded_path_that_the_snapshot_contradicts_is_checked_before_it_is_served() {
    let before = Bench::warmed(2..=4);
    let (snapshot, _) = before.cache.paths(before.now, 0, 100);
    let [mut moved, mut changed, mut same] = [0, 1, 2].map(|index| snapshot[index].path);
    moved.destination_lid.0 = 900;
    changed.service_level += 1;
    same.packet_lifetime += 1;

    let mut bench = Bench::new(|_| {});
    for path in [moved, changed, same] {
        assert!(bench.cache.preload(bench.now, path, Duration::ZERO));
    }
    for saved in &snapshot {
        bench.cache.restore(bench.now, saved);
    }
    assert_eq!(bench.ends(by_guid(4)), (4, 4, Answer::Cache));
    assert_eq!(bench.resolve(by_lid(3)).result.unwrap().service_level, 0);
    assert_eq!(bench.ends(by_guid(2)).0, 2);
}

/// The SA answers one query every 100 ms, and never one for `lost`. Returns the LIDs served as stale.
fn stale_behind_a_long_queue(lost: Option<u16>) -> Vec<u16> {
    let mut bench = Bench::warmed(2..=41);
    bench.wait(MINUTE);
    let callers: Vec<_> = (2..=41).map(|lid| (lid, bench.begin(USER, by_lid(lid)).0)).collect();
    bench.send();
    if let Some(lid) = lost {
        bench.backlog.remove(usize::from(lid - 2));
    }
    while let Some(request) = bench.backlog.pop_front() {
        bench.now += SECOND / 10;
        bench.engine.handle_reply(bench.now, &bench.reply(&request).unwrap());
        bench.send();
        bench.cache.handle_timeout(bench.now, &bench.engine);
        bench.send();
    }
    let stale = callers.iter().filter(|(_, caller)| bench.resolved[caller].answer == Answer::Stale);
    stale.map(|&(lid, _)| lid).collect()
}

#[test]
fn while_the_sa_answers_only_a_check_that_it_leaves_unanswered_is_stale() {
    assert_eq!(stale_behind_a_long_queue(None), [0_u16; 0]);
    assert_eq!(stale_behind_a_long_queue(Some(3)), [3]);
}

#[test]
fn a_full_queue_is_not_taken_for_a_silent_sa() {
    let mut bench = Bench::warmed([12]);
    let path = bench.resolve(by_lid(13)).result.unwrap();
    bench.wait(MINUTE);
    bench.cache.doubt(&by_lid(13));
    bench.engine = Engine::new(Settings::default(), 1);
    for lid in [12, 13] {
        bench.begin(USER, by_lid(100 + lid));
        assert_eq!(bench.resolve(by_lid(lid)).result, Err(PathError::QueueFull));
    }
    assert_eq!(bench.cache.validity(bench.now, &by_lid(13), &path), Validity::Revoked);
}
