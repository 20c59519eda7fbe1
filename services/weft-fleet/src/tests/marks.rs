use std::collections::HashMap;

use fastrand::Rng;
use weft_client::facts;
use weft_proto::v1::{Marking, SilentDaemon};

use super::{
    fleet::{Fleet, Kind, Scope},
    *,
};
use crate::round::subject_of;

const NONE: [&str; 0] = [];

#[test]
fn a_node_is_marked_once_its_fault_has_lasted_and_released_once_it_has_been_well() {
    let (mut run, bad, good) = (Run::new(), round(8, [link_down(1)]), round(8, []));
    assert_eq!(run.spend(130, &bad).marked(), NONE);
    assert_eq!(run.spend(5, &bad).policy.marks()["n1"], "link.down on mlx5_0:1 (incident 1)");
    assert_eq!(run.spend(390, &good).marked(), ["n1"]);
    assert_eq!(run.spend(5, &good).marked(), NONE);
    assert_eq!(run.stored[&1].marking(), Marking::Marked);
}

#[test]
fn a_burst_a_slow_port_and_a_jobs_verdict_mark_nothing() {
    let port = || subject::port("n1", "mlx5_0:1");
    for (seconds, fault) in [
        (100, sighting(Id::PathLoss, port())),
        (900, sighting(Id::PathSlow, port())),
        (900, verdict(Id::LinkDown, port(), "slurm:1")),
    ] {
        let mut run = Run::new();
        assert_eq!(run.spend(seconds, &round(8, [fault])).spend(80, &round(8, [])).marked(), NONE);
        assert_eq!(run.stored.len(), 1);
    }
}

#[test]
fn the_port_that_stays_down_after_its_switch_is_back_is_marked_later() {
    let mut run = Run::new();
    assert_eq!(run.spend(900, &round(64, (0..8).map(link_down))).marked(), NONE);
    assert!(run.stored.values().all(|it| it.marking() == Marking::Shared));
    let last = round(64, [link_down(3)]);
    assert_eq!(run.spend(200, &last).marked(), NONE);
    assert_eq!(run.spend(20, &last).marked(), ["n3"]);
}

#[test]
fn old_loss_in_the_fabric_holds_back_a_mark_for_loss_and_not_one_for_a_lost_link() {
    let fabric = || sighting(Id::PathLoss, subject::fabric(Vec::new()));
    for (id, marked) in [(Id::PathLoss, &NONE[..]), (Id::LinkDown, &["n1"])] {
        let (mut run, own) = (Run::new(), sighting(id, subject::port("n1", "mlx5_0:1")));
        run.spend(600, &round(8, [fabric()]));
        assert_eq!(run.spend(600, &round(8, [fabric(), own])).marked(), marked);
    }
}

#[test]
fn only_the_time_for_which_a_fault_shows_counts_towards_its_mark() {
    let (bad, good) = (round(8, [sighting(Id::PathLoss, subject::port("n1", "p"))]), round(8, []));
    let mut run = Run::new();
    assert_eq!(run.spend(60, &bad).spend(50, &good).spend(60, &bad).marked(), NONE);
    assert_eq!(run.spend(50, &good).spend(60, &bad).marked(), ["n1"]);
}

#[test]
fn a_silent_node_still_shows_a_fault_to_be_shared_after_a_restart() {
    let mut run = Run::new();
    run.spend(60, &round(8, [link_down(1), link_down(2)]));
    let open = run.tracker.open().map(|it| it.record.clone()).collect();
    run.tracker = Tracker::new(open, 2, UNIX_EPOCH + Duration::from_secs(run.now));
    let mut nameless = round(8, [link_down(1)]);
    nameless.missed.has_nameless = nameless.seen.remove("n2");
    assert_eq!(run.spend(900, &nameless).marked(), NONE);
}

#[test]
fn the_mark_of_a_name_that_is_no_longer_listed_takes_none_of_the_budget() {
    let (mut run, mut renamed) = (Run::new(), round(8, [link_down(5)]));
    assert_eq!(run.spend(150, &round(8, [link_down(1)])).marked(), ["n1"]);
    assert_eq!(run.spend(300, &without(round(8, [link_down(5)]), [1])).marked(), ["n1"]);
    renamed.seen.remove("n1");
    assert_eq!(run.spend(5, &renamed).marked(), ["n1", "n5"]);
}

#[test]
fn ten_bad_nodes_stop_at_the_budget_and_a_release_makes_room() {
    for (nodes, budget) in [(12, 1), (32, 1), (100, 5)] {
        let mut run = Run::new();
        for count in 1..=10 {
            run.spend(150, &round(nodes, (0..count).map(link_down)));
        }
        assert_eq!(run.marked(), Vec::from_iter((0..budget).map(|it| format!("n{it}"))));
        assert_eq!(run.stored[&10].marking(), Marking::OverBudget);
        run.spend(400, &round(nodes, (1..10).map(link_down)));
        assert_eq!(run.marked(), Vec::from_iter((1..=budget).map(|it| format!("n{it}"))));
    }
}

#[test]
fn a_mark_stays_while_its_node_cannot_be_asked_for_up_to_a_week() {
    let (mut run, away) = (Run::new(), without(round(3, []), [1]));
    assert_eq!(run.spend(150, &round(3, [link_down(1)])).spend(604_700, &away).marked(), ["n1"]);
    assert_eq!(run.spend(200, &away).marked(), NONE);
}

#[test]
fn a_flapping_node_changes_its_mark_only_a_few_times_a_day() {
    let (bad, good) = (round(3, [link_down(1)]), round(3, []));
    for (down, up) in [(20, 20), (150, 150), (150, 420), (300, 900), (150, 3600)] {
        let (mut run, mut releases) = (Run::new(), 0);
        while run.now < 86_400 {
            let was_marked = !run.spend(down, &bad).marked().is_empty();
            releases += usize::from(run.spend(up, &good).marked().is_empty() && was_marked);
        }
        assert!(releases <= 4 && run.marked() == ["n1"], "{down} {up}: {releases}");
    }
}

#[test]
fn whatever_happens_each_mark_is_for_a_lasting_fault_of_its_own_and_within_the_budget() {
    let mut total = 0;
    for seed in 0..100 {
        let (mut rng, mut run) = (Rng::with_seed(seed), Run::new());
        let (nodes, mut faults) = (rng.usize(2..70), Vec::<(u64, Sighting)>::new());
        let (mut missed, mut first_blamed) = (0..0, HashMap::new());
        for _ in 0..400 {
            faults.retain(|it| it.0 > run.now);
            let name = format!("n{}", rng.usize(..nodes));
            let new = match rng.u8(..250) {
                0..6 => sighting(*rng.choice(Id::ALL).unwrap(), subject::port(&name, "p")),
                6..9 => sighting(Id::PathLoss, subject::node(&name)),
                9 => sighting(Id::FabricSplit, subject::fabric(Vec::new())),
                10 => sighting(Id::PathLoss, subject::path((&name, ""), ("n0", ""))),
                11 => verdict(Id::LinkDown, subject::port(&name, "q"), "slurm:1"),
                12..16 => {
                    missed = 0..rng.usize(..=nodes) * rng.usize(..2);
                    continue;
                }
                _ => sighting(Id::Healthy, subject::fabric(Vec::new())),
            };
            if !Id::Healthy.is(&new.diagnosis) {
                first_blamed.entry(subject_of(&new.diagnosis).node).or_insert(run.now);
                faults.push((run.now + rng.u64(..600), new));
            }
            let round = without(round(nodes, faults.iter().map(|it| it.1.clone())), missed.clone());
            let (before, now) = (run.policy.marks().clone(), run.now);
            let after = run.spend(ROUND, &round).policy.marks().clone();
            assert!(after.len() <= (nodes / 20).max(1), "seed {seed}");
            let changed = before.keys().chain(after.keys());
            for node in changed.filter(|it| before.contains_key(*it) != after.contains_key(*it)) {
                assert!(round.seen.contains(node) && 2 * round.seen.len() > nodes, "seed {seed}");
                if after.contains_key(node) {
                    let is_own = |it: &Sighting| {
                        let Subject { node: blamed, peer, .. } = subject_of(&it.diagnosis);
                        it.is_from_mesh
                            && blamed == *node
                            && peer.is_empty()
                            && !Id::Unknown.is(&it.diagnosis)
                    };
                    assert!(round.sightings.iter().any(is_own), "seed {seed}");
                    assert!(now >= first_blamed[node] + 120, "seed {seed}");
                    let is_split = run.tracker.open().any(|it| it.subject.node.is_empty());
                    assert!(!is_split, "seed {seed}");
                    total += 1;
                }
            }
        }
        assert_eq!(run.spend(3000, &round(nodes, [])).marked(), NONE, "seed {seed}");
        assert_eq!(run.tracker.open().count(), 0, "seed {seed}");
    }
    assert!(total > 50, "only {total} marks were put to the test");
}

/// Who is marked after ten minutes of what the real diagnosis makes of a simulated fleet.
fn marked_for(seed: u64, faults: impl IntoIterator<Item = (Kind, Scope)>) -> Vec<String> {
    let with = |fleet: Fleet, (kind, scope)| fleet.with(kind, scope, 90.0);
    let gathered = faults.into_iter().fold(Fleet::new(128, 2, true, seed), with).gather();
    let fleet::Gathered { nodes, addresses, silent } = gathered;
    let failed = silent.iter().map(|it| SilentDaemon { address: it.clone(), ..Default::default() });
    let mesh = facts::Mesh { nodes, addresses, failed: failed.collect(), silent };
    Run::new()
        .spend(600, &Round::of(&mesh, Default::default()))
        .policy
        .marks()
        .keys()
        .cloned()
        .collect()
}

#[test]
fn of_a_simulated_fleets_faults_only_a_ports_own_marks_its_node() {
    let kinds =
        [Kind::LinkDown, Kind::Loss(0.05), Kind::DropsLarge, Kind::Blackhole, Kind::Firewall];
    for seed in 0..3 {
        for kind in kinds {
            assert_eq!(marked_for(seed, [(kind, Scope::Port((5, 1)))]), ["n5"], "{kind:?}");
            let switch = (0..8).map(|node| (kind, Scope::Port((node, 1))));
            assert_eq!(marked_for(seed, switch), NONE, "{kind:?} at a switch");
            assert_eq!(marked_for(seed, [(kind, Scope::Rail(1))]), NONE, "{kind:?} on a rail");
        }
        for kind in [Kind::Loss(0.05), Kind::DropsLarge, Kind::Cut] {
            for scope in [Scope::Below(4), Scope::Below(40), Scope::BelowOn(8, 1), Scope::OneIn(8)]
            {
                assert_eq!(marked_for(seed, [(kind, scope)]), NONE, "{kind:?} {scope:?}");
            }
        }
        for kind in [
            Kind::DeadSa,
            Kind::Dead,
            Kind::Killed,
            Kind::Left,
            Kind::Frozen,
            Kind::Starved,
            Kind::WrongKey,
        ] {
            assert_eq!(marked_for(seed, [(kind, Scope::Node(5))]), NONE, "{kind:?}");
        }
    }
}
