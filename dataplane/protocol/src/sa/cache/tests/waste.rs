//! A user cannot load the SA with misses that no job makes.

use super::*;
use crate::sa::cache::waste::{USUAL_PATHS, WASTE_BURST, WASTE_RATE};

/// How long user 1 is delayed over these queries. It waits for none of the answers.
fn total_delay(bench: &mut Bench, queries: impl Iterator<Item = PathQuery>) -> Duration {
    let start = bench.now;
    for query in queries {
        bench.now += bench.cache.miss_delay(bench.now, Some(1), &query);
        bench.cache.prefetch(bench.now, &mut bench.engine, USER, &query);
        bench.cache.charge_to(Some(1), &query);
        bench.settle();
    }
    bench.now - start
}

#[test]
fn absent_hosts_and_endless_classes_are_limited_for_their_user_alone() {
    let count = (WASTE_BURST + WASTE_RATE) as u16;
    let absent: Vec<_> = (2000..2000 + count).map(by_lid).collect();
    let classes =
        (1..count + USUAL_PATHS as u16).map(|qos_class| PathQuery { qos_class, ..by_lid(12) });
    for queries in [absent, classes.collect()] {
        let mut bench = Bench::warmed([12]);
        assert_eq!(total_delay(&mut bench, queries.into_iter()), SECOND);
        let waits = |user, lid| !bench.cache.miss_delay(bench.now, user, &by_lid(lid)).is_zero();
        assert_eq!(
            [waits(Some(1), 13), waits(Some(1), 12), waits(Some(2), 13)],
            [true, false, false]
        );
    }
}

#[test]
fn a_cold_launch_in_a_few_classes_with_some_dead_hosts_is_not_held_up() {
    let class = |qos_class| (2..1200).map(move |lid| PathQuery { qos_class, ..by_lid(lid) });
    assert_eq!(total_delay(&mut Bench::new(|_| {}), (0..3).flat_map(class)), Duration::ZERO);
}
