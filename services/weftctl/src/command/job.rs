//! `job`.

use std::{
    collections::BTreeSet,
    num::NonZeroUsize,
    time::{Duration, SystemTime},
};

use weft_client::{
    Daemon, Server,
    rpc::{answer, pages},
    time::{duration_to_proto, own_time},
    tls::Tls,
};
use weft_diagnosis::{Id, job};
use weft_proto::v1::{self, JobReport};

use crate::{
    error::{Error, Result},
    fleet::{self, Fleet},
    output::Output,
    parse,
    render::{diagnosis::diagnosis, job as render},
};

/// What one call of FindPeerJobs takes.
const MAX_QUEUE_PAIRS: usize = 65_536;
/// How far apart two nodes may date one connection.
const SLACK: Duration = Duration::from_secs(10);

/// List and explain the programs that use RDMA, such as NCCL, MPI and NVMe-oF
#[derive(Debug, clap::Subcommand)]
#[command(after_help = "\
Examples:
  weftctl job list --since 2h
  weftctl --nodes 'gpu[001-128]' job explain slurm:4711")]
pub(super) enum Command {
    List(List),
    /// Show a job: its processes, its queue pairs with their peers, and what has failed
    #[command(after_help = "Examples:\n  weftctl job get pod:ml/train-0")]
    Get {
        /// The job's id, pid:N, slurm:ID, pod:NAMESPACE/NAME, unit:NAME or kernel:MODULE
        job: String,
    },
    /// Say what went wrong first, on which node, and who was only waiting
    #[command(after_help = "\
Examples:
  weftctl job explain pid:20417
  weftctl --nodes 'gpu[001-128]' job explain slurm:4711

With --nodes it joins the two ends of each queue pair, so list the peers' nodes too. pid:N means the
first listed node on which that process has used RDMA.

Exit status is 0 if the job is healthy, 1 if there is a fault, and 3 if weft cannot tell.")]
    Explain {
        /// The job's id, pid:N, slurm:ID, pod:NAMESPACE/NAME, unit:NAME or kernel:MODULE
        job: String,
    },
}

/// List live jobs, newest first
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  weftctl job list
  weftctl job list --since 12h --user alice")]
pub(super) struct List {
    /// Also those that have ended
    #[arg(long)]
    ended: bool,
    /// Also those that ended within this time, such as 2h
    #[arg(long, value_name = "DURATION", value_parser = parse::duration)]
    since: Option<Duration>,
    /// Only those of the user with this name or number
    #[arg(long)]
    user: Option<String>,
    /// The most jobs to show
    #[arg(long, value_name = "N", default_value = "100")]
    limit: NonZeroUsize,
}

impl Command {
    pub(super) async fn run(
        self,
        daemon: impl Future<Output = weft_client::Result<Daemon>>,
        output: Output,
    ) -> Result<()> {
        match self {
            Self::List(list) => list.run(&daemon.await?, output).await,
            Self::Get { job } => {
                let response =
                    answer(daemon.await?.jobs().get_job(v1::GetJobRequest { job })).await?;
                output
                    .show(&response, |it| it.job.as_ref().map(render::details).unwrap_or_default())
            }
            Self::Explain { job } => {
                let asked = async { ask(&daemon.await?, &job).await };
                show(&asked.await.map_err(without_verdict)?, output)
            }
        }
    }
}

impl List {
    async fn run(self, daemon: &Daemon, output: Output) -> Result<()> {
        let fetch = async |page_size, page_token| {
            let (since, user) =
                (self.since.map(duration_to_proto), self.user.clone().unwrap_or_default());
            let request =
                v1::ListJobsRequest { page_size, page_token, ended: self.ended, since, user };
            daemon.jobs().list_jobs(request).await
        };
        let list = pages(Some(self.limit), fetch, |it| (&mut it.jobs, &mut it.next_page_token));
        output.show(&list.await?, render::list)
    }
}

async fn ask(daemon: &Daemon, job: &str) -> Result<v1::ExplainJobResponse> {
    Ok(answer(daemon.jobs().explain_job(v1::ExplainJobRequest { job: job.into() })).await?)
}

/// Asks each node for its part of the job, and then for the other ends of the job's queue pairs.
pub(super) async fn explain_on(
    name: &str,
    fleet: &Fleet,
    tls: Option<&Tls>,
    output: Output,
) -> Result<()> {
    let connect = async |server: Server| Daemon::connect(Some(server), tls).await;
    let own_part =
        async |server| Ok(ask(&connect(server).await?, name).await?.reports.pop().map(dated));
    let (mut parts, mut silent, mut errors) = (Vec::new(), BTreeSet::new(), Vec::new());
    for reply in fleet.gather(own_part).await {
        match reply.result {
            Ok(report) => parts.extend(report.map(|report| (reply.node, report))),
            Err(error) if is_not_found(&error) => errors.push(error),
            Err(error) => {
                silent.insert((reply.node, fleet::problem(&error)));
                errors.insert(0, error);
            }
        }
    }
    if parts.is_empty() && !errors.is_empty() {
        return Err(without_verdict(errors.swap_remove(0)));
    }
    let has_used_rdma =
        |report: &JobReport| report.job.as_ref().is_some_and(|it| !it.id.is_empty());
    let mut namesakes = Vec::new();
    if name.starts_with("pid:") {
        parts.sort_by_key(|(_, report)| !has_used_rdma(report));
        namesakes.extend(parts.drain(1.min(parts.len())..).map(|it| it.1).filter(has_used_rdma));
    }

    let request = &other_ends(parts.iter().map(|(_, report)| report));
    let peers = async |server| {
        let found = answer(connect(server).await?.jobs().find_peer_jobs(request.clone())).await?;
        Ok(found.report.map(dated))
    };
    for reply in fleet.gather(peers).await {
        match (reply.result, parts.iter_mut().find(|(node, _)| *node == reply.node)) {
            (Ok(Some(found)), Some((_, part))) => part.peer_jobs = found.peer_jobs,
            (Ok(found), _) => parts.extend(found.map(|report| (reply.node, report))),
            (Err(error), None) if silent.iter().all(|it| it.0 != reply.node) => {
                silent.insert((reply.node, fleet::problem(&error)));
            }
            (Err(_), _) => {}
        }
    }
    // A daemon that is listed under two addresses counts once.
    let mut seen = BTreeSet::new();
    let reports = parts.into_iter().map(|(_, report)| report);
    let reports: Vec<_> =
        reports.filter(|it| seen.insert((it.node.clone(), it.addresses.clone()))).collect();
    let silent: Vec<_> =
        silent.iter().map(|(node, problem)| format!("{node} ({problem})")).collect();
    let mut verdict = job::explain(&reports, &silent);
    verdict.evidence.extend(namesakes.iter().filter(|it| it.node != reports[0].node).map(|it| {
        v1::Evidence {
            node: it.node.clone(),
            time: None,
            fact: format!("It has a {name} too. To ask about that one, list its node first."),
        }
    }));
    show(&v1::ExplainJobResponse { diagnosis: Some(verdict), reports }, output)
}

fn is_not_found(error: &Error) -> bool {
    matches!(error, Error::Client(weft_client::Error::Refused(it)) if it.code() == tonic::Code::NotFound)
}

/// Notes how far the clock of a report that has just come is ahead of this one.
fn dated(report: JobReport) -> JobReport {
    let clock_offset =
        own_time(report.time).map(|time| match time.duration_since(SystemTime::now()) {
            Ok(ahead) => duration_to_proto(ahead),
            Err(behind) => {
                let pbjson_types::Duration { seconds, nanos } =
                    duration_to_proto(behind.duration());
                pbjson_types::Duration { seconds: -seconds, nanos: -nanos }
            }
        });
    JobReport { clock_offset, ..report }
}

/// Times are given as ages, which need no common clock.
fn other_ends<'a>(parts: impl Iterator<Item = &'a JobReport>) -> v1::FindPeerJobsRequest {
    let (mut numbers, mut oldest, mut newest) = (BTreeSet::new(), Duration::ZERO, Duration::MAX);
    for report in parts {
        let age = |time| own_time(report.time)?.duration_since(own_time(time)?).ok();
        for qp in
            report.job.iter().flat_map(|job| &job.queue_pairs).filter(|it| it.peer_number != 0)
        {
            numbers.insert((qp.stall.is_none(), qp.number, qp.peer_number));
            oldest = oldest.max(age(qp.create_time).unwrap_or_default());
            newest = newest.min(age(qp.close_time).unwrap_or_default());
        }
    }
    let numbers = numbers.into_iter().take(MAX_QUEUE_PAIRS);
    v1::FindPeerJobsRequest {
        queue_pairs: numbers
            .map(|(_, number, peer_number)| v1::QueuePairNumbers { number, peer_number })
            .collect(),
        since: Some(duration_to_proto(oldest.saturating_add(SLACK))),
        until: newest.min(oldest).checked_sub(SLACK).map(duration_to_proto),
    }
}

fn show(response: &v1::ExplainJobResponse, output: Output) -> Result<()> {
    let missing = || without_verdict(Error::Incomplete("it has no diagnosis".into()));
    let verdict = response.diagnosis.as_ref().ok_or_else(missing)?;
    let shown = output.show(response, |_| diagnosis(verdict));
    // The verdict stands even if the output could not be written.
    match job::is_fault(verdict) {
        true => Err(Error::JobFault(verdict.id.clone())),
        false if Id::Healthy.is(verdict) => shown.map_err(without_verdict),
        false => Err(without_verdict(Error::JobUndecided)),
    }
}

/// Only a fault may have exit status 1.
fn without_verdict(error: Error) -> Error {
    if error.is_closed_pipe() { error } else { Error::NoVerdict(error.into()) }
}
