//! Random fleets, with up to three random faults beside what is no fault.
//!
//! `FLEETS` sets how many, in place of 100. With 400, one fleet gets a wrong answer: a node's first
//! second of loss is put down to one pair.

use fastrand::Rng;

use crate::{
    fleet::{Fault, Fleet, Kind, Scope},
    named,
};

/// Most are small, since those are quick and have the least evidence.
fn fleets() -> impl Iterator<Item = (u64, Fleet)> {
    let count = std::env::var("FLEETS").map_or(100, |count| count.parse().expect("a number"));
    (0..count).map(|seed| {
        let mut rng = Rng::with_seed(seed);
        let (nodes, rails) = match seed % 100 {
            0 => (4000, 1 + rng.usize(..2)),
            1..4 => (rng.usize(256..=1000), 2),
            4..30 => (rng.usize(32..=128), 1 << rng.usize(..3)),
            _ => (rng.usize(16..32), 1 << rng.usize(..4)),
        };
        (seed, Fleet::new(nodes, rails, rng.bool(), seed))
    })
}

/// Adds faults that have no node in common, each of which began at a time within `ages`.
fn add_faults(fleet: &mut Fleet, ages: std::ops::Range<f64>) {
    let (nodes, rails, mut rng) = (fleet.turns.len(), fleet.rails, fleet.rng.fork());
    let mut free = Vec::from_iter(0..nodes);
    rng.shuffle(&mut free);
    let mut boundary = None;
    // A pair is seen only while one of the two probes the other.
    let partner = |node: usize, free: &[usize]| {
        let mut turns = fleet.turns[node].iter();
        turns
            .find(|it| it.time.end == 0.0 && it.time.start < -15.0 && free.contains(&it.peer))
            .map(|it| it.peer)
    };
    let mut faults = Vec::<Fault>::new();
    for _ in 0..rng.usize(..=3) {
        let Some(node) = free.pop() else { break };
        let (whole, port) = (Scope::Node(node), Scope::Port((node, rng.usize(..rails))));
        let symptom =
            [Kind::Loss(0.1 + 0.3 * rng.f64()), Kind::Slow, Kind::DropsLarge][rng.usize(..3)];
        let (kind, scope) = match (rng.usize(..14), partner(node, &free)) {
            (0, _) => (Kind::Dead, whole),
            (1, _) => (Kind::Killed, whole),
            (2, _) => (Kind::WrongKey, whole),
            (3, _) => (Kind::LinkDown, port),
            (4, _) => (Kind::Firewall, port),
            (5, _) => (Kind::Blackhole, port),
            (6, _) if faults.iter().all(|it| it.kind != Kind::Cut) => (Kind::Cut, whole),
            (7, _) if faults.is_empty() => {
                (Kind::Cut, Scope::Below(*boundary.insert(rng.usize(nodes * 3 / 8..=nodes / 2))))
            }
            (8 | 9, Some(peer))
                if boundary.is_none_or(|first| (node < first) == (peer < first)) =>
            {
                free.retain(|&it| it != peer);
                let kind = if let Kind::Loss(_) = symptom { Kind::Loss(0.4) } else { symptom };
                (kind, Scope::Pair(node, peer))
            }
            (10 | 11, _) => (symptom, whole),
            _ => (symptom, port),
        };
        let age = ages.start + (ages.end - ages.start) * rng.f64();
        faults.push(Fault { kind, scope, time: -age..0.0 });
    }
    if let Some(node) = free.pop().filter(|_| rng.bool()) {
        // A starved host, a planned reboot, or a restart that is over.
        let (kind, end) =
            [(Kind::Starved, 0.0), (Kind::Left, 0.0), (Kind::Left, -20.0 * rng.f64())]
                [rng.usize(..3)];
        faults.push(Fault {
            kind,
            scope: Scope::Node(node),
            time: end - 3.0 - 40.0 * rng.f64()..end,
        });
    }
    fleet.faults = faults;
}

/// What should be said of each fault.
fn expected(fleet: &Fleet) -> Vec<String> {
    let expected = |&Fault { kind, scope, .. }: &Fault| {
        let id = match (kind, scope) {
            (Kind::Left | Kind::Starved | Kind::Frozen, _) => return None,
            (Kind::Cut, Scope::Below(_)) => return Some("fabric.split Fabric".into()),
            (Kind::Loss(_) | Kind::Blackhole, _) => "path.loss",
            (Kind::Slow, _) => "path.slow",
            (Kind::DropsLarge, _) => "path.mtu",
            (Kind::Firewall, _) => "path.roce_blocked",
            (Kind::Cut | Kind::Dead, _) => "peer.unreachable",
            (Kind::LinkDown, _) => "link.down",
            (Kind::Killed, _) => "peer.not_listening",
            (Kind::WrongKey, _) => "peer.wrong_key",
            (Kind::DeadSa, _) => "sa.unreachable",
        };
        Some(match scope {
            Scope::Node(node) if matches!(kind, Kind::Killed | Kind::WrongKey) => {
                format!("{id} Program n{node}")
            }
            Scope::Port((node, rail)) if fleet.rails > 1 || kind == Kind::LinkDown => {
                format!("{id} Port n{node} mlx5_{rail}:1")
            }
            Scope::Node(node) | Scope::Port((node, _)) => format!("{id} Node n{node}"),
            Scope::Pair(a, b) => {
                let (a, b) = (format!("n{a}"), format!("n{b}"));
                format!("{id} Path {} {}", (&a).min(&b), (&a).max(&b))
            }
            _ => unreachable!("no such fault is drawn"),
        })
    };
    let mut expected = Vec::from_iter(fleet.faults.iter().filter_map(expected));
    expected.sort();
    expected
}

/// Runs `check` on every fleet, and lists all that fail.
fn for_all(mut check: impl FnMut(&mut Fleet) -> Result<(), Vec<String>>) {
    let mut failures = Vec::new();
    for (seed, mut fleet) in fleets() {
        if let Err(named) = check(&mut fleet) {
            let (nodes, Fleet { rails, faults, .. }) = (fleet.turns.len(), &fleet);
            failures.push(format!(
                "seed {seed}, {nodes} nodes, {rails} rails: {faults:.1?}\n  gave {named:?}"
            ));
        }
    }
    assert!(failures.is_empty(), "{} failed:\n{}", failures.len(), failures.join("\n"));
}

#[test]
fn up_to_three_faults_are_named_and_nothing_else() {
    for_all(|fleet| {
        add_faults(fleet, 15.0..90.0);
        let (findings, mut expected) = (fleet.gather().diagnose(), expected(fleet));
        let has_suspects = findings.suspects.len() == expected.len();
        expected.extend(expected.is_empty().then(|| "healthy Fabric".into()));
        let named = named(&findings);
        if named == expected && has_suspects { Ok(()) } else { Err(named) }
    });
}

/// Whether `named` is one of `expected`, or its id on another part of the same node.
fn is_about(named: &str, expected: &[String]) -> bool {
    let id_and_node = |text: &str| text.split(' ').step_by(2).take(2).collect::<Vec<_>>().join(" ");
    expected.iter().any(|it| id_and_node(it) == id_and_node(named))
}

fn drains(named: &&String) -> bool {
    named.contains(" Node ") || named.contains(" Port ")
}

#[test]
fn faults_that_have_only_just_begun_get_no_wrong_cause_and_blame_no_other_node() {
    for_all(|fleet| {
        add_faults(fleet, 0.0..15.0);
        let (named, expected) = (named(&fleet.gather().diagnose()), expected(fleet));
        let is_right = |it: &String| {
            let is_open = it.starts_with("unknown") || it.starts_with("healthy");
            is_about(it, &expected) || is_open && !drains(&it)
        };
        if named.iter().all(is_right) { Ok(()) } else { Err(named) }
    });
}

#[test]
fn faults_that_are_over_blame_no_other_node() {
    for_all(|fleet| {
        add_faults(fleet, 15.0..90.0);
        for fault in &mut fleet.faults {
            let since = 60.0 * fleet.rng.f64();
            fault.time = fault.time.start - since..fault.time.end - since;
        }
        let (named, expected) = (named(&fleet.gather().diagnose()), expected(fleet));
        let node = |text: &String| text.split(' ').nth(2).map(str::to_owned);
        let was_at_fault =
            |named| expected.iter().any(|it| !it.contains(" Path ") && node(it) == node(named));
        if named.iter().filter(drains).all(was_at_fault) { Ok(()) } else { Err(named.clone()) }
    });
}

#[test]
fn a_bad_link_inside_the_fabric_is_blamed_on_no_node() {
    for_all(|fleet| {
        let rng = &mut fleet.rng;
        let kind =
            [Kind::Loss(0.05 + 0.4 * rng.f64()), Kind::Slow, Kind::DropsLarge, Kind::Blackhole];
        let (kind, scope) = (kind[rng.usize(..4)], Scope::OneIn([1, 8, 16, 32][rng.usize(..4)]));
        fleet.faults.push(Fault { kind, scope, time: -90.0 * rng.f64()..0.0 });
        let named = named(&fleet.gather().diagnose());
        if named.iter().any(|it| drains(&it)) || named.len() > 4 { Err(named) } else { Ok(()) }
    });
}

#[test]
fn the_nodes_behind_a_switch_with_a_bad_uplink_are_not_blamed() {
    for_all(|fleet| {
        let (most, rng) = ((fleet.turns.len() / 2).min(32), &mut fleet.rng);
        let (behind, rail) = (rng.usize(8..=most), rng.usize(..fleet.rails));
        let loss = Kind::Loss([0.01, 0.05, 0.3][rng.usize(..3)]);
        let kind =
            [loss, loss, loss, Kind::Slow, Kind::DropsLarge, Kind::Blackhole][rng.usize(..6)];
        let scope = if rng.bool() { Scope::Below(behind) } else { Scope::BelowOn(behind, rail) };
        fleet.faults.push(Fault { kind, scope, time: -90.0 * rng.f64()..0.0 });
        let named = named(&fleet.gather().diagnose());
        if named.iter().any(|it| drains(&it)) { Err(named) } else { Ok(()) }
    });
}
