//! `doctor`.

use std::time::Duration;

use weft_client::{Daemon, Error::Timeout, rpc::with_deadline, tls::Tls};
use weft_diagnosis::outliers;
use weft_proto::v1;

use crate::{
    error::{Error, Result},
    fleet::{self, Fleet, Reply},
    output::{Capture, Output},
    parse, render,
};

/// Added to `--timeout`, for dialling and for the response. A health check must end even when weftd
/// is frozen.
const TIMEOUT_MARGIN: Duration = Duration::from_secs(2);

/// Examine the node, and say how to fix what is wrong
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  weftctl doctor --verbose
  weftctl --nodes 'gpu[001-128]' doctor
  weftctl -o json doctor --timeout 2s

Exit status is 0 if the node is fit for jobs, 1 if it is at fault, and 3 if the doctor cannot tell.")]
pub(super) struct Doctor {
    /// How long the checks may take
    #[arg(long, default_value = "5s", value_parser = parse::duration)]
    timeout: Duration,
    /// Also show the checks that passed
    #[arg(short, long)]
    verbose: bool,
}

impl Doctor {
    pub(super) async fn run(
        &self,
        daemon: impl Future<Output = weft_client::Result<Daemon>>,
        output: Output,
    ) -> Result<()> {
        let outcome = self.ask(daemon).await.and_then(|diagnosis| self.show(&diagnosis, output));
        let is_at_fault = matches!(outcome, Err(Error::Unhealthy { .. }));
        outcome.map_err(|error| unless_at_fault(error, is_at_fault))
    }

    pub(super) async fn run_on(
        &self,
        fleet: &Fleet,
        tls: Option<&Tls>,
        output: Output,
    ) -> Result<()> {
        let mut answers = fleet.gather(|server| self.ask(Daemon::connect(Some(server), tls))).await;
        let mut nodes: Vec<_> = answers.iter_mut().flat_map(|it| &mut it.result).collect();
        for (node, finding) in outliers::find(&Vec::from_iter(nodes.iter().map(|it| &**it))) {
            let findings = &mut nodes[node].findings;
            findings
                .insert(findings.partition_point(|it| it.severity >= finding.severity), finding);
        }
        let mut replies = Vec::new();
        for Reply { node, result, .. } in answers {
            let capture = Capture::default();
            let result = capture.run(async { self.show(&result?, output) }).await;
            replies.push(Reply { node, printed: capture.printed(), result });
        }
        let is_at_fault =
            replies.iter().any(|it| matches!(it.result, Err(Error::Unhealthy { .. })));
        fleet::show(output, &replies).map_err(|error| unless_at_fault(error, is_at_fault))
    }

    async fn ask(
        &self,
        daemon: impl Future<Output = weft_client::Result<Daemon>>,
    ) -> Result<v1::DiagnoseResponse> {
        let request = v1::DiagnoseRequest { timeout: Some(self.timeout.into()) };
        let call =
            async { with_deadline(self.timeout, daemon.await?.node().diagnose(request)).await };
        let deadline = self.timeout.saturating_add(TIMEOUT_MARGIN);
        let answered = tokio::time::timeout(deadline, call).await.or(Err(Timeout(deadline)));
        Ok(answered??.into_inner())
    }

    fn show(&self, diagnosis: &v1::DiagnoseResponse, output: Output) -> Result<()> {
        let render = if self.verbose { render::doctor::in_full } else { render::doctor::findings };
        let shown = output.show(diagnosis, render);
        // The verdict stands even if the output could not be written.
        let is_fault = |it: &&v1::Finding| it.severity() == v1::Severity::Error && !it.undecided;
        let errors = diagnosis.findings.iter().filter(is_fault).count() as u64;
        match diagnosis.findings.iter().find(|it| it.undecided) {
            _ if errors > 0 => Err(Error::Unhealthy { errors }),
            Some(finding) => Err(Error::Undecided(finding.id.clone())),
            None => shown,
        }
    }
}

/// A scheduler drains on exit status 1, so no other failure may have it.
fn unless_at_fault(error: Error, is_at_fault: bool) -> Error {
    if is_at_fault || error.is_closed_pipe() { error } else { Error::NoVerdict(error.into()) }
}
