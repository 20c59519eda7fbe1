//! The port and the fabric change under the cache.

use fastrand::Rng;

use super::*;

fn in_partition(pkey: u16) -> PathQuery {
    PathQuery { pkey: Some(PKey(pkey)), ..by_lid(12) }
}

#[test]
fn a_new_local_lid_or_gid_drops_every_path_and_a_port_without_a_lid_drops_none() {
    for moved in [local(9, &[0xffff]), LocalPort { gid: gid(9), ..local(1, &[0xffff]) }] {
        let mut bench = Bench::warmed(2..=4);
        bench.cache.set_local(&LocalPort::default());
        bench.cache.set_local(&local(1, &[0xffff]));
        assert_eq!(bench.cache.status().paths, 3);
        bench.cache.set_local(&moved);
        assert_eq!((bench.cache.status().paths, bench.cache.status().counters.invalidated), (0, 3));
    }
}

#[test]
fn a_pkey_change_drops_its_own_partition_and_a_reorder_drops_none() {
    let mut bench = Bench::new(|_| {});
    let mut with_table = |pkeys: &[u16]| {
        bench.cache.set_local(&local(1, pkeys));
        [0xffff, 0x0123, 0x0456].map(|pkey| bench.resolve(in_partition(pkey)).answer)
    };
    assert_eq!(with_table(&[0x7fff, 0x0123, 0x0456]), [Answer::Sa; 3]);
    assert_eq!(with_table(&[0x0456, 0, 0x7fff, 0x0123]), [Answer::Cache; 3]);
    assert_eq!(with_table(&[0x0456, 0x7fff, 0x8123]), [Answer::Cache, Answer::Sa, Answer::Cache]);
    assert_eq!(with_table(&[0x7fff, 0x8123]), [Answer::Cache, Answer::Cache, Answer::Sa]);
}

#[test]
fn an_answer_from_before_a_local_change_is_asked_for_again() {
    let mut bench = Bench::new(|_| {});
    let (caller, _) = bench.begin(USER, by_lid(12));
    bench.send();
    let request = bench.backlog.pop_front().unwrap();
    let reply = bench.reply(&request).unwrap();
    bench.source_lid = 9;
    bench.cache.set_local(&local(9, &[0xffff]));
    bench.engine.handle_reply(bench.now, &reply);
    assert_eq!(bench.finish(caller).result.unwrap().source_lid, Lid(9));
    assert_eq!(bench.resolve(by_lid(12)).result.unwrap().source_lid, Lid(9));
}

#[test]
fn a_host_seen_at_a_new_lid_is_no_longer_served_at_its_old_one() {
    let mut bench = Bench::warmed([12]);
    bench.hosts.remove(&12);
    bench.hosts.insert(2000, 12);
    assert_eq!(bench.ends(by_lid(2000)), (2000, 12, Answer::Sa));
    assert_eq!(bench.ends(by_guid(12)), (2000, 12, Answer::Sa));
    assert_eq!(bench.resolve(by_lid(12)).result, Err(PathError::NoPath));
}

#[test]
fn a_host_that_has_moved_ends_up_with_one_path_for_both_its_addresses() {
    let mut bench = Bench::new(|_| {});
    bench.resolve(by_guid(12));
    bench.hosts.remove(&12);
    bench.hosts.insert(2000, 12);
    bench.resolve(by_lid(2000));
    assert_eq!(bench.ends(by_guid(12)), (2000, 12, Answer::Sa));
    assert_eq!((bench.cache.status().paths, bench.asked.len()), (1, 3));
    for query in [by_guid(12), by_lid(2000)] {
        assert_eq!(bench.ends(query), (2000, 12, Answer::Cache));
    }
}

#[test]
fn a_port_with_two_lids_has_both_cached() {
    let mut bench = Bench::new(|_| {});
    bench.hosts.insert(13, 12);
    let queries = [by_lid(13), by_lid(12), by_guid(12)];
    for query in queries.repeat(3) {
        bench.resolve(query).result.unwrap();
    }
    let answers = queries.map(|query| bench.ends(query));
    assert_eq!(answers, [13, 12, 12].map(|lid| (lid, 12, Answer::Cache)));
    assert_eq!(bench.cache.status().due, 0);
}

#[test]
fn a_doubted_path_is_checked_before_it_is_served_again() {
    let mut bench = Bench::new(|_| {});
    bench.ends(by_guid(12));
    bench.hosts.remove(&12);
    bench.hosts.insert(2000, 12);
    assert_eq!(bench.ends(by_guid(12)), (12, 12, Answer::Cache));
    bench.cache.doubt(&by_guid(12));
    assert_eq!(bench.ends(by_guid(12)), (2000, 12, Answer::Sa));
}

#[test]
fn a_doubted_path_is_served_only_once_its_check_has_failed() {
    let mut bench = Bench::warmed([12]);
    bench.behaviour = SaBehaviour::Silent;
    bench.cache.doubt(&by_lid(12));
    let end = bench.resolve(by_lid(12));
    assert_eq!((end.answer, end.attempts, bench.cache.status().due), (Answer::Stale, 3, 1));
}

#[test]
fn a_path_whose_lid_has_another_gid_is_never_served_in_any_class() {
    for qos_class in [0, 5] {
        let (mut bench, old) = (Bench::new(|_| {}), PathQuery { qos_class, ..by_guid(12) });
        let path = bench.resolve(old).result.unwrap();
        bench.wait(SECOND);
        bench.hosts.extend([(12, 13), (13, 12)]);
        assert_eq!(bench.ends(by_guid(13)), (12, 13, Answer::Sa));
        assert_eq!(bench.cache.validity(bench.now, &old, &path), Validity::Revoked);
        bench.behaviour = SaBehaviour::Silent;
        assert_eq!(bench.resolve(old).result, Err(PathError::TimedOut));
        bench.behaviour = SaBehaviour::Answering;
        assert_eq!(bench.ends(old), (13, 12, Answer::Sa));
    }
}

#[test]
fn whatever_happens_every_caller_is_answered_and_the_cache_ends_up_right() {
    for seed in 0..50 {
        let mut rng = Rng::with_seed(seed);
        let mut bench = Bench::new(|settings| {
            (settings.max_paths, settings.max_age) = (12, Some(20 * SECOND));
        });
        let mut callers = Vec::new();
        for _ in 0..300 {
            let (a, b) = (rng.u16(2..20), rng.u16(2..20));
            let query = if rng.bool() { by_lid(a) } else { by_guid(a) };
            match rng.u8(0..16) {
                0 => drop(bench.hosts.insert(a, b)),
                1 => drop(bench.hosts.remove(&a)),
                2 => bench.cache.doubt(&query),
                3 => bench.cache.handle_sm_change(bench.now),
                4 => drop(bench.cache.flush(bench.now, |c| c.path.destination_lid.0 == a)),
                5 => {
                    bench.behaviour =
                        [SaBehaviour::Answering, SaBehaviour::Silent, SaBehaviour::Busy]
                            [rng.usize(..3)]
                }
                6 => {
                    bench.source_lid = 100 + a % 2;
                    bench.cache.set_local(&local(bench.source_lid, &[0xffff]));
                }
                7 => {
                    if let (_, Some(waiter)) = bench.begin(USER, query) {
                        bench.send();
                        bench.cache.cancel(bench.now, &mut bench.engine, waiter);
                    }
                }
                8 | 9 => bench.wait(SECOND.mul_f64(rng.f64() * 3.0)),
                _ => callers.push(bench.begin(USER, query).0),
            }
        }
        bench.behaviour = SaBehaviour::Answering;
        bench.wait(60 * SECOND);
        assert!(callers.iter().all(|caller| bench.resolved.contains_key(caller)), "seed {seed}");
        for query in (2..20).flat_map(|host| [by_lid(host), by_guid(host)]) {
            let Ok(path) = bench.resolve(query).result else { continue };
            let guid = bench.hosts.get(&path.destination_lid.0).copied();
            assert_eq!(guid.map(gid), Some(path.destination_gid), "seed {seed}");
            assert_eq!(path.source_lid.0, bench.source_lid, "seed {seed}");
        }
    }
}

#[test]
fn a_sign_that_a_host_has_moved_applies_to_every_class() {
    let class = |qos_class| PathQuery { qos_class, ..by_guid(12) };
    for is_doubted in [false, true] {
        let mut bench = Bench::new(|_| {});
        for query in [class(0), class(1), class(2), by_guid(13)] {
            bench.resolve(query).result.unwrap();
        }
        bench.hosts.remove(&12);
        bench.hosts.insert(2000, 12);
        if is_doubted {
            bench.cache.doubt(&by_lid(12));
        } else {
            bench.resolve(class(3)).result.unwrap();
        }
        assert_eq!(bench.cache.status().due, 3);
        for answer in [Answer::Sa, Answer::Cache] {
            assert_eq!([0, 1, 2].map(|qos| bench.ends(class(qos))), [(2000, 12, answer); 3]);
        }
        assert_eq!(bench.ends(by_guid(13)).2, Answer::Cache);
    }
}
