//! Explains the jobs that their own nodes find stalled or failed, and finds the jobs that a fault hit.

use std::{
    collections::{BTreeMap, HashMap},
    time::{Duration, Instant},
};

use weft_client::{Daemon, FanOut, facts};
use weft_proto::v1::{Diagnosis, Job, JobState, SubjectKind};

use crate::{
    nodes::{FAN_OUT, Node},
    round::{Sighting, is_trouble, subject_of},
};

/// Each explanation asks every node that has jobs, so a round makes only a few.
const MAX_PER_ROUND: usize = 4;
/// No explanation starts later than this into its round, since the mesh waits meanwhile.
const TIME_PER_ROUND: Duration = Duration::from_secs(2);
const FRESH: Duration = Duration::from_secs(15);
/// A daemon may take 5 s to read a job's queue pairs again.
const PATIENT: FanOut = FanOut { timeout: Duration::from_secs(8), ..FAN_OUT };

/// When each troubled job was last explained, and the verdict if the nodes gave one.
#[derive(Default)]
pub(crate) struct Verdicts(HashMap<String, (Instant, Option<Diagnosis>)>);

/// Only Slurm's and Kubernetes's names mean the same on every node.
fn full_name(node: &Node, job: &Job) -> String {
    match job.name.split_once(':') {
        Some(("slurm" | "pod", _)) => job.name.clone(),
        _ => format!("{} on {}", job.name, node.name),
    }
}

impl Verdicts {
    pub(crate) async fn review(&mut self, nodes: &[Node]) -> Vec<Sighting> {
        let mut jobs = BTreeMap::<String, Vec<(&Node, &Job)>>::new();
        for node in nodes.iter().filter(|it| it.daemon.is_some()) {
            for job in &node.jobs {
                let parts = jobs.entry(full_name(node, job)).or_default();
                // A name means its latest job, which a node lists first.
                if parts.last().is_none_or(|it| it.0.address != node.address) {
                    parts.push((node, job));
                }
            }
        }
        let is_troubled = |job: &Job| matches!(job.state(), JobState::Stalled | JobState::Failed);
        jobs.retain(|_, parts| parts.iter().any(|it| is_troubled(it.1)));
        self.0.retain(|name, _| jobs.contains_key(name));

        let explained_at = |name: &String| self.0.get(name).map(|it| it.0);
        let is_due = |name| explained_at(name).is_none_or(|time| time.elapsed() >= FRESH);
        let mut due = Vec::from_iter(jobs.iter().filter(|it| is_due(it.0)));
        due.sort_by_key(|it| explained_at(it.0));
        let start = Instant::now();
        let due = due.into_iter().take(MAX_PER_ROUND);
        for (name, parts) in due.take_while(|_| start.elapsed() < TIME_PER_ROUND) {
            let verdict = explain(parts, nodes).await;
            self.0.insert(name.clone(), (Instant::now(), verdict));
        }
        let sighting = |name: String| {
            let diagnosis = self.0.get(&name)?.1.clone().filter(is_trouble)?;
            Some(Sighting { diagnosis, is_from_mesh: false, jobs: vec![name] })
        };
        jobs.into_keys().filter_map(sighting).collect()
    }
}

async fn explain(parts: &[(&Node, &Job)], nodes: &[Node]) -> Option<Diagnosis> {
    fn connected(node: &Node) -> Option<(&str, &Daemon)> {
        Some((&node.name, node.daemon.as_ref()?))
    }
    let holders = Vec::from_iter(parts.iter().filter_map(|it| connected(it.0)));
    let busy = || nodes.iter().filter(|it| !it.jobs.is_empty());
    let peers = Vec::from_iter(busy().filter_map(connected));
    let connect = async |&daemon: &&Daemon| Ok(daemon.clone());
    let found = facts::job(&parts.first()?.1.name, [&holders, &peers], connect, PATIENT, |_, _| {});
    let facts::Job { reports, mut silent, .. } = found.await.ok()?;
    silent.extend(busy().filter(|it| it.daemon.is_none()).map(|it| it.name.clone()));
    Some(weft_diagnosis::job::explain(&reports, &silent))
}

/// Gives each fault of a node or a port the live jobs that have queue pairs there.
pub(crate) fn add_hit(sightings: &mut [Sighting], nodes: &[Node]) {
    let by_name = HashMap::<&str, _>::from_iter(nodes.iter().map(|it| (&*it.name, it)));
    for sighting in sightings {
        let subject = subject_of(&sighting.diagnosis);
        let is_own = matches!(subject.kind(), SubjectKind::Node | SubjectKind::Port);
        let Some(node) = by_name.get(&*subject.node).filter(|_| is_own) else { continue };
        // An interface's name does not tell its device.
        let device = subject.port.split_once(':').map(|it| it.0);
        let is_hit = |job: &&Job| {
            job.end_time.is_none()
                && job.open_queue_pairs > 0
                && device.is_none_or(|device| job.devices.iter().any(|it| it.name == device))
        };
        sighting.jobs.extend(node.jobs.iter().filter(is_hit).map(|job| full_name(node, job)));
    }
}
