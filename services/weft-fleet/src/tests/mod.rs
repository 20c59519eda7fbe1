//! The tracker and the policy together, on a simulated clock.

#[expect(dead_code, reason = "the diagnosis's own tests use more of it")]
#[path = "../../../diagnosis/tests/fleets/fleet.rs"]
mod fleet;
mod incidents;
mod marks;

use std::{
    collections::BTreeMap,
    time::{Duration, UNIX_EPOCH},
};

use weft_base::settings::Group;
use weft_diagnosis::{Conclusion, Id, subject};
use weft_proto::v1::{Incident, Subject};

use crate::{
    policy::Policy,
    round::{Round, Sighting},
    settings::Settings,
    tracker::Tracker,
};

const ROUND: u64 = 5;

/// It has the default settings.
struct Run {
    settings: Settings,
    tracker: Tracker,
    policy: Policy,
    now: u64,
    /// What the database would hold.
    stored: BTreeMap<u64, Incident>,
}

impl Run {
    fn new() -> Self {
        let (settings, tracker) =
            (Settings::defaults().unwrap(), Tracker::new(Vec::new(), 0, UNIX_EPOCH));
        Self { settings, tracker, policy: Policy::default(), now: 0, stored: BTreeMap::new() }
    }

    /// Repeats a round for that many seconds.
    fn spend(&mut self, seconds: u64, round: &Round) -> &mut Self {
        for _ in 0..seconds / ROUND {
            let now = Duration::from_secs(self.now);
            self.tracker.review(round, self.settings.timing(), UNIX_EPOCH + now);
            self.policy.review(round, self.tracker.open_mut(), self.settings.limits(), now);
            let changes = self.tracker.take_changes().into_iter();
            self.stored.extend(changes.map(|it| (it.incident.id, it.incident)));
            self.now += ROUND;
        }
        self
    }

    fn marked(&self) -> Vec<&str> {
        self.policy.marks().keys().map(String::as_str).collect()
    }

    /// Each incident's id, start and end.
    fn history(&self) -> Vec<(&str, i64, Option<i64>)> {
        let all = self.stored.values();
        all.map(|it| {
            let id = &*it.diagnosis.as_ref().unwrap().id;
            (id, it.start_time.unwrap().seconds, it.end_time.map(|it| it.seconds))
        })
        .collect()
    }
}

fn sighting(id: Id, subject: Subject) -> Sighting {
    let diagnosis = Conclusion::observed(id, subject, "").next("");
    Sighting { diagnosis, is_from_mesh: true, jobs: Vec::new() }
}

fn link_down(node: usize) -> Sighting {
    sighting(Id::LinkDown, subject::port(&format!("n{node}"), "mlx5_0:1"))
}

fn verdict(id: Id, subject: Subject, job: &str) -> Sighting {
    let subject = Subject { job: job.into(), ..subject };
    Sighting { is_from_mesh: false, jobs: vec![job.into()], ..sighting(id, subject) }
}

fn round(nodes: usize, sightings: impl IntoIterator<Item = Sighting>) -> Round {
    let seen = (0..nodes).map(|it| format!("n{it}")).collect();
    Round { listed: nodes, seen, sightings: sightings.into_iter().collect(), ..Round::default() }
}

fn without(mut round: Round, nodes: impl IntoIterator<Item = usize>) -> Round {
    round
        .missed
        .names
        .extend(nodes.into_iter().filter_map(|it| round.seen.take(&format!("n{it}"))));
    Round { is_blind: 2 * round.seen.len() < round.listed, ..round }
}

#[test]
fn the_manual_has_every_setting_metric_and_call() {
    let manual = include_str!("../../../../docs/fleet.md");
    let shared = include_str!("../../../../docs/reference/settings.md");
    for it in Settings::definitions() {
        let row = format!("| `{}` | {} |", it.key, it.default);
        assert!(manual.contains(&row) || shared.contains(&row), "{row}");
    }
    let metrics =
        crate::metrics::METRICS.iter().map(|it| format!("| `{}` | {} |", it.name, it.kind));
    let calls = crate::api::Incidents::rules().into_iter();
    for row in metrics.chain(calls.map(|it| format!("| `{}` | `{}` |", it.method, it.permission))) {
        assert!(manual.contains(&row), "{row}");
    }
}
