//! The loop: asks the nodes, follows the incidents, marks nodes, and stores what has changed.

use std::{
    collections::BTreeMap,
    convert::Infallible,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use parking_lot::Mutex;
use tokio::{sync::watch, time::sleep};
use weft_base::{settings::Live, store::StoreError, text::Escaped};
use weft_client::text::subject;

use crate::{
    discovery::Directory,
    heat_map::HeatMap,
    jobs::{self, Verdicts},
    nodes::Nodes,
    policy::{Marks, Policy},
    round::{Round, subject_of},
    settings::Settings,
    table::Table,
    tracker::{Record, Tracker},
};

/// A longer time between two rounds, in intervals, was a pause, in which no node was seen to be well.
const MAX_GAP: u32 = 3;
/// While the database takes no writes, only the latest incidents wait for it.
const MAX_UNSAVED: usize = 10_000;

pub(crate) type Shared = Arc<Mutex<State>>;

/// What the last round has left.
pub(crate) struct State {
    pub(crate) round: Round,
    pub(crate) tracker: Tracker,
    pub(crate) policy: Policy,
    /// What the database has refused. The API shows no other incident that a kill would lose.
    pub(crate) unsaved: BTreeMap<u64, Record>,
    pub(crate) heat_map: HeatMap,
    pub(crate) budget: usize,
    pub(crate) rounds: u64,
    pub(crate) round_time: Duration,
    pub(crate) round_end: Instant,
}

pub(crate) struct Watcher {
    pub(crate) state: Shared,
    table: Table,
    saved_marks: Marks,
    last_logged: u64,
}

impl Watcher {
    pub(crate) async fn load(table: Table) -> Result<Self, StoreError> {
        let ((open, last_id, marks), mut policy) = (table.load().await?, Policy::default());
        policy.restore(marks.clone());
        let state = State {
            round: Round::default(),
            tracker: Tracker::new(open, last_id, SystemTime::now()),
            policy,
            unsaved: BTreeMap::new(),
            heat_map: HeatMap::default(),
            budget: 0,
            rounds: 0,
            round_time: Duration::ZERO,
            round_end: Instant::now(),
        };
        let state = Arc::new(Mutex::new(state));
        Ok(Self { state, table, saved_marks: marks, last_logged: last_id })
    }

    pub(crate) async fn run(
        mut self,
        live: Live<Settings>,
        mut directory: watch::Receiver<Directory>,
    ) -> Infallible {
        let (mut nodes, mut verdicts) = (Nodes::new(), Verdicts::default());
        let mut watched = Duration::ZERO;
        let _ = directory.changed().await;
        loop {
            let (settings, start, listed) =
                (live.get(), Instant::now(), directory.borrow().clone());
            let (mesh, missed) = nodes.ask(&listed).await;
            let mut round = Round::of(&mesh, missed);
            let heat_map = HeatMap::of(mesh, &round, &nodes.all);
            jobs::add_hit(&mut round.sightings, &nodes.all);
            round.sightings.extend(verdicts.review(&nodes.all).await);

            let (changes, marks) = {
                let (state, limits) = (&mut *self.state.lock(), settings.limits());
                let before = state.policy.marks().clone();
                watched += state.round_end.elapsed().min(MAX_GAP * settings.nodes_interval.value);
                state.tracker.review(&round, settings.timing(), SystemTime::now());
                state.policy.review(&round, state.tracker.open_mut(), limits, watched);
                log_marks(&before, state.policy.marks());
                state.budget = limits.budget_for(round.listed);
                (state.round, state.heat_map) = (round, heat_map);
                (state.round_time, state.round_end) = (start.elapsed(), Instant::now());
                state.rounds += 1;
                (state.tracker.take_changes(), state.policy.marks().clone())
            };
            self.save(changes, marks, settings.history_max_incidents.value).await;
            sleep(settings.nodes_interval.value.saturating_sub(start.elapsed())).await;
        }
    }

    /// What cannot be stored is tried again after the next round.
    async fn save(&mut self, changes: Vec<Record>, marks: Marks, keep: u32) {
        let (logged, mut unsaved) = (self.last_logged, self.state.lock().unsaved.clone());
        for record in changes {
            let (id, has_ended) = (record.incident.id, record.incident.end_time.is_some());
            if let Some(it) =
                record.incident.diagnosis.as_ref().filter(|_| has_ended || id > logged)
            {
                let what = if has_ended { "ended" } else { "opened" };
                tracing::info!(
                    "incident {id} {what}: {} {}",
                    it.id,
                    Escaped(&subject(&subject_of(it)))
                );
            }
            self.last_logged = self.last_logged.max(id);
            unsaved.insert(id, record);
        }
        if unsaved.is_empty() && marks == self.saved_marks {
            return;
        }
        match self.table.save(unsaved.values(), &marks, keep).await {
            Ok(()) => (unsaved, self.saved_marks) = (BTreeMap::new(), marks),
            Err(error) => tracing::error!("incidents could not be stored: {error}"),
        }
        while unsaved.len() > MAX_UNSAVED {
            unsaved.pop_first();
        }
        self.state.lock().unsaved = unsaved;
    }
}

fn log_marks(before: &Marks, after: &Marks) {
    for node in before.keys().filter(|it| !after.contains_key(*it)) {
        tracing::info!("{} is no longer marked", Escaped(node));
    }
    for (node, reason) in after.iter().filter(|it| !before.contains_key(it.0)) {
        tracing::warn!("{} is marked: {reason}", Escaped(node));
    }
}
