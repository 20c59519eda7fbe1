//! `mesh`.

use std::time::{Duration, Instant};

use weft_client::{Daemon, facts, rpc::answer, targets::Target, tls::Tls};
use weft_diagnosis::mesh::{self, Facts, Findings};
use weft_proto::v1;

use crate::{
    error::{Error, Result},
    fleet::Fleet,
    output::Output,
    progress::Progress,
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
    /// Ignore packet loss below this percentage
    #[arg(long, value_name = "PERCENT", default_value = "0.5", value_parser = percentage)]
    threshold: f64,
}

fn percentage(text: &str) -> std::result::Result<f64, &'static str> {
    let number = text.trim_end_matches('%').parse().ok();
    number.filter(|number| (0.0..=100.0).contains(number)).ok_or("expected a number from 0 to 100")
}

type Results = weft_client::Result<v1::GetProbeResultsResponse>;

async fn results(daemon: &Daemon) -> Results {
    answer(daemon.probes().get_probe_results(v1::GetProbeResultsRequest {})).await
}

/// A dead host holds up the gathering until its dial times out. The daemons that answered are then
/// asked again, so that their results are recent and of about one moment.
async fn gather(fleet: &Fleet, tls: Option<&Tls>) -> facts::Mesh {
    let ask = async |targets: &[&Target]| -> Vec<Results> {
        let progress = Progress::new("Asking");
        let one = async |it: &Target| {
            results(&Daemon::connect(Some(it.server.clone()), tls).await?).await
        };
        let asked = targets.iter().map(|it| one(it));
        fleet.fan_out().run(asked, |ended| progress.set(ended, targets.len() as u32)).await
    };
    let (start, targets) = (Instant::now(), Vec::from_iter(fleet.targets()));
    let mut replies = ask(&targets).await;
    if start.elapsed() >= STALE_AFTER && replies.iter().any(|it| it.is_err()) {
        let answered = targets.iter().zip(&mut replies).filter(|it| it.1.is_ok());
        let (answered, stale): (Vec<&Target>, Vec<_>) = answered.unzip();
        stale.into_iter().zip(ask(&answered).await).for_each(|(reply, again)| *reply = again);
    }
    targets.iter().map(|it| &*it.name).zip(replies).collect()
}

impl Mesh {
    pub(super) async fn run(&self, daemon: &Daemon, output: Output) -> Result<()> {
        let nodes = vec![results(daemon).await?];
        self.diagnose(facts::Mesh { nodes, ..Default::default() }, output)
    }

    pub(super) async fn run_on(
        &self,
        fleet: &Fleet,
        tls: Option<&Tls>,
        output: Output,
    ) -> Result<()> {
        self.diagnose(gather(fleet, tls).await, output)
    }

    fn diagnose(&self, gathered: facts::Mesh, output: Output) -> Result<()> {
        let facts::Mesh { nodes, ref addresses, ref silent, failed: silent_daemons } = gathered;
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
