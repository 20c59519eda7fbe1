//! `mesh`.

use std::{
    cell::RefCell,
    collections::{BTreeSet, HashSet},
    time::{Duration, Instant},
};

use weft_client::{Daemon, Server, rpc::answer, tls::Tls};
use weft_diagnosis::mesh::{self, Facts, Findings};
use weft_proto::v1;

use crate::{
    error::{Error, Result},
    fleet::{self, Fleet, Reply},
    output::Output,
    render,
};

/// Results that were gathered over a longer time may disagree about a fault that began meanwhile.
const STALE_AFTER: Duration = Duration::from_secs(2);

/// Name the faults that the probe mesh shows, and where they are
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  weftctl --nodes 'gpu[001-128]' mesh
  weftctl mesh --paths

Exit status is 1 if there is a suspect, or if a daemon gave no results.")]
pub(super) struct Mesh {
    /// Also list every path that has been probed
    #[arg(long)]
    paths: bool,
    /// Blame nothing that loses less than this
    #[arg(long, value_name = "PERCENT", default_value = "0.5", value_parser = percentage)]
    threshold: f64,
}

fn percentage(text: &str) -> std::result::Result<f64, &'static str> {
    let number = text.trim_end_matches('%').parse().ok();
    number.filter(|number| (0.0..=100.0).contains(number)).ok_or("expected a number from 0 to 100")
}

async fn results(daemon: &Daemon) -> Result<v1::GetProbeResultsResponse> {
    Ok(answer(daemon.probes().get_probe_results(v1::GetProbeResultsRequest {})).await?)
}

/// A dead host holds up the gathering until its dial times out. The daemons that answered are then
/// asked again, so that their results are recent and of about one moment.
async fn gather<'a>(
    fleet: &'a Fleet,
    tls: Option<&Tls>,
) -> Vec<Reply<'a, v1::GetProbeResultsResponse>> {
    let (start, answered) = (Instant::now(), RefCell::new(HashSet::new()));
    let ask = async |server: Server| -> Result<v1::GetProbeResultsResponse> {
        let results = results(&Daemon::connect(Some(server.clone()), tls).await?).await?;
        answered.borrow_mut().insert(server);
        Ok(results)
    };
    let mut replies = fleet.gather(&ask).await;
    if start.elapsed() < STALE_AFTER || replies.iter().all(|it| it.result.is_ok()) {
        return replies;
    }
    let ask_again = async |server: Server| -> Result<Option<v1::GetProbeResultsResponse>> {
        let has_answered = answered.borrow().contains(&server);
        if has_answered { ask(server).await.map(Some) } else { Ok(None) }
    };
    for (reply, again) in replies.iter_mut().zip(fleet.gather(ask_again).await) {
        if let Some(result) = again.result.transpose() {
            reply.result = result;
        }
    }
    replies
}

impl Mesh {
    pub(super) async fn run(&self, daemon: &Daemon, output: Output) -> Result<()> {
        self.diagnose(vec![results(daemon).await?], &[], &[], Vec::new(), output)
    }

    pub(super) async fn run_on(
        &self,
        fleet: &Fleet,
        tls: Option<&Tls>,
        output: Output,
    ) -> Result<()> {
        let (mut nodes, mut silent, mut names) = (Vec::new(), Vec::new(), BTreeSet::new());
        let (mut addresses, mut unanswered) = (Vec::new(), Vec::new());
        for reply in gather(fleet, tls).await {
            match reply.result {
                // A daemon that is listed under two addresses counts once.
                Ok(node) if !names.insert((node.node.clone(), node.epoch)) => {}
                Ok(node) => {
                    addresses.push(reply.node.into());
                    nodes.push(node);
                }
                Err(error) => {
                    // A daemon that refuses the call is running.
                    if !matches!(error, Error::Client(weft_client::Error::Refused(_))) {
                        unanswered.push(reply.node.into());
                    }
                    let (address, problem) = (reply.node.into(), fleet::problem(&error));
                    silent.push(v1::SilentDaemon { address, problem });
                }
            }
        }
        self.diagnose(nodes, &addresses, &unanswered, silent, output)
    }

    fn diagnose(
        &self,
        nodes: Vec<v1::GetProbeResultsResponse>,
        addresses: &[String],
        silent: &[String],
        silent_daemons: Vec<v1::SilentDaemon>,
        output: Output,
    ) -> Result<()> {
        let facts = Facts { nodes: &nodes, addresses, silent, threshold: self.threshold / 100.0 };
        let Findings { diagnoses, suspects, .. } = mesh::diagnose(facts);
        let diagnosis = v1::MeshDiagnosis { suspects, nodes, silent_daemons, diagnoses };
        let shown = output.show(&diagnosis, |diagnosis| match self.paths {
            true => render::mesh::with_paths(diagnosis),
            false => render::mesh::diagnosis(diagnosis),
        });
        match (diagnosis.suspects.len(), diagnosis.silent_daemons.len()) {
            (0, 0) => shown,
            (suspects, silent) => Err(Error::UnhealthyMesh { suspects, silent }),
        }
    }
}
