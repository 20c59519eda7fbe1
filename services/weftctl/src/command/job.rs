//! `job`.

use std::{num::NonZeroUsize, time::Duration};

use weft_client::{
    Daemon, Server, facts,
    rpc::{answer, pages},
    time::duration_to_proto,
    tls::Tls,
};
use weft_diagnosis::{Id, job};
use weft_proto::v1;

use crate::{
    error::{Error, Result},
    fleet::{self, Fleet, Reply},
    output::Output,
    parse,
    progress::Progress,
    render::{diagnosis::diagnosis, job as render},
};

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
    /// Also list jobs that have ended
    #[arg(long)]
    ended: bool,
    /// Also list jobs that ended within this time, such as 2h
    #[arg(long, value_name = "DURATION", value_parser = parse::duration)]
    since: Option<Duration>,
    /// Only the jobs of the user with this name or number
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

pub(super) async fn explain_on(
    name: &str,
    fleet: &Fleet,
    tls: Option<&Tls>,
    output: Output,
) -> Result<()> {
    let nodes = Vec::from_iter(fleet.targets().iter().map(|it| (&*it.name, &it.server)));
    let connect = async |&server: &&Server| Daemon::connect(Some(server.clone()), tls).await;
    let progress = Progress::new("Asking");
    let asked = move |ended, all| progress.set(ended, all as u32);
    let found = facts::job(name, [&nodes; 2], connect, fleet.fan_out(), asked).await;
    let facts::Job { reports, silent, namesakes } =
        found.map_err(|error| without_verdict(error.into()))?;
    let mut verdict = job::explain(&reports, &silent);
    verdict.evidence.extend(namesakes.into_iter().map(|node| v1::Evidence {
        node,
        time: None,
        fact: format!("It has a {name} too. To ask about that one, list its node first."),
    }));
    show(&v1::ExplainJobResponse { diagnosis: Some(verdict), reports }, output)
}

/// A job is on only some of the nodes, so the others have not failed.
pub(super) fn show_parts(mut replies: Vec<Reply<'_, ()>>, output: Output) -> Result<()> {
    if replies.iter().any(|it| it.result.is_ok()) {
        replies.retain(
            |it| !matches!(&it.result, Err(Error::Client(error)) if facts::is_not_found(error)),
        );
    }
    fleet::show(output, &replies)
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
