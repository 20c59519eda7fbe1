//! `doctor`.

use std::time::Duration;

use weft_client::{Daemon, Error::Timeout, rpc::with_deadline};
use weft_proto::v1;

use crate::{
    error::{Error, Result},
    output::Output,
    parse, render,
};

/// Added to `--timeout`, for dialling and for the response. A health check must end even when weftd
/// is frozen.
const TIMEOUT_MARGIN: Duration = Duration::from_secs(2);

/// Examine the node, and say how to mend what is wrong; only errors exit 1
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  weftctl doctor --verbose
  weftctl --nodes 'gpu[001-128]' doctor
  weftctl -o json doctor --timeout 2s")]
pub(super) struct Doctor {
    /// How long the checks may take; one that takes longer is an error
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
        let request = v1::DiagnoseRequest { timeout: Some(self.timeout.into()) };
        let call =
            async { with_deadline(self.timeout, daemon.await?.node().diagnose(request)).await };
        let deadline = self.timeout.saturating_add(TIMEOUT_MARGIN);
        let answered = tokio::time::timeout(deadline, call).await.or(Err(Timeout(deadline)));
        let diagnosis = answered??.into_inner();
        let render = if self.verbose { render::doctor::in_full } else { render::doctor::findings };
        let shown = output.show(&diagnosis, render);
        // An unhealthy node exits 1 even if the output could not be written.
        match diagnosis.findings.iter().filter(|it| it.severity() == v1::Severity::Error).count() {
            0 => shown,
            errors => Err(Error::Unhealthy { errors: errors as u64 }),
        }
    }
}
