//! Looks at the mesh's results at an interval, to note when things change.

use std::{
    collections::BTreeMap,
    time::{Duration, SystemTime},
};

use tokio::{
    task::spawn_blocking,
    time::{sleep, timeout},
};
use weft::{
    messaging::{MeshReport, RailName},
    sa,
};
use weft_base::error::ApiError;
use weft_diagnosis::own::{Episodes, Judge, Outage};

use super::{
    Mesh, MeshEvent,
    host::{self, Addresses, Outages, ProblemTimes},
    neighbours::Neighbours,
    sa::SaAnswers,
};

const INTERVAL: Duration = Duration::from_secs(2);
/// The results are of use without the host's part, which can wait for an adapter's firmware.
const HOST_TIMEOUT: Duration = Duration::from_secs(1);

/// What is kept from one look to the next.
#[derive(Default)]
pub(super) struct Memory {
    pub judge: Judge,
    pub problem_times: ProblemTimes,
    pub addresses: Addresses,
    pub neighbours: Neighbours,
    /// When each rail was last seen without a link, if that was within the window.
    pub link_losses: BTreeMap<RailName, SystemTime>,
    episodes: Episodes,
    sa: SaAnswers,
}

impl Memory {
    pub(super) fn sa_answers(&self, report: &MeshReport, rail: &RailName) -> Option<bool> {
        self.sa.of(rail, report.window, report.time)
    }
}

impl Mesh {
    pub(super) async fn watch(self) -> Result<(), ApiError> {
        let mut settings = self.settings.clone();
        loop {
            if !settings.latest().has_mesh() {
                *self.memory.lock() = Memory::default();
                settings.reloaded().await;
                continue;
            }
            if let Some(status) = self.status().await?
                && let Some(down) = self.outages(&status.report).await?
            {
                self.review(&status.report, down);
                let read = self.memory.lock().neighbours.reader(&status.report);
                let sightings = async { self.ask_host(read?).await }.await.unwrap_or_default();
                self.memory.lock().neighbours.update(&status.report, sightings);
            }
            sleep(INTERVAL).await;
        }
    }

    fn review(&self, report: &MeshReport, mut down: Outages) {
        let counts = |port: sa::Port| {
            let counters = port.status().counters;
            (RailName::Verbs(port.name().clone()), [counters.answered, counters.timed_out])
        };
        let counts = self.sa.ports().into_iter().map(counts).collect();
        let memory = &mut *self.memory.lock();
        memory.sa.update(counts, report.time);
        memory.judge.review(report);
        // A port that has never worked may have no cable.
        down.retain(|rail, _| memory.problem_times.of(rail).is_some());
        for change in memory.episodes.review(report, &down) {
            let kind = if change.has_ended { MeshEvent::Recovered } else { MeshEvent::Trouble };
            self.events.record(
                kind,
                change.subject,
                format!("{}: {}", change.id.name(), change.text),
            );
        }
    }

    /// Asks the host about the rails that are silent, and notes when each problem began.
    pub(super) async fn outages(&self, report: &MeshReport) -> Result<Option<Outages>, ApiError> {
        self.memory.lock().addresses.update(report);
        let rails = report.rails.iter().filter(|rail| rail.is_silent);
        let rails: Vec<_> = rails.cloned().collect();
        let down = match rails.is_empty() {
            true => Some(Outages::new()),
            false => {
                let listen = self.messaging.call(|it| it.address().ip()).await?;
                self.ask_host(move || host::outages(&rails, listen)).await
            }
        };
        if let Some(down) = &down {
            let Memory { problem_times, link_losses, .. } = &mut *self.memory.lock();
            problem_times.update(&report.rails, down);
            link_losses.retain(|_, time| time.elapsed().is_ok_and(|age| age < report.window));
            let unlinked = down.iter().filter(|(_, outage)| **outage == Outage::NoLink);
            link_losses.extend(unlinked.map(|(rail, _)| (rail.clone(), SystemTime::now())));
        }
        Ok(down)
    }

    /// One question at a time, so that a host that hangs ties up one thread. `None` if it is late.
    pub(super) async fn ask_host<T: Send + 'static>(
        &self,
        question: impl FnOnce() -> T + Send + 'static,
    ) -> Option<T> {
        let ask = async {
            let turn = self.host_turn.clone().lock_owned().await;
            spawn_blocking(move || (question(), drop(turn)).0).await.ok()
        };
        timeout(HOST_TIMEOUT, ask).await.ok().flatten()
    }
}
