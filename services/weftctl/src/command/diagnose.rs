//! `diagnose`.

use clap::builder::NonEmptyStringValueParser;
use weft_client::{Daemon, rpc::answer};
use weft_diagnosis::Id;
use weft_proto::v1;

use crate::{
    error::{Error, Result},
    output::Output,
    render,
};

/// Test each rail to a peer, and say what is wrong
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  weftctl diagnose gpu002
  weftctl diagnose 192.0.2.2:7461 --port mlx5_0:1

Exit status is 0 if the path is clear, 1 if it has a fault, and 3 if the tests do not decide.")]
pub(super) struct Diagnose {
    /// A peer's name, or the HOST[:PORT] of its messaging
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    peer: String,
    /// Test only this RDMA port, or this one of mesh.interfaces
    #[arg(long, value_name = "DEVICE:N")]
    port: Option<String>,
}

impl Diagnose {
    pub(super) async fn run(self, daemon: &Daemon, output: Output) -> Result<()> {
        let request =
            v1::DiagnosePathRequest { peer: self.peer, port: self.port.unwrap_or_default() };
        let response = answer(daemon.diagnosis().diagnose_path(request)).await?;
        let shown = output.show(&response, render::diagnose::response);
        match response.diagnosis.unwrap_or_default() {
            found if Id::Healthy.is(&found) => shown,
            found if Id::Unknown.is(&found) => Err(Error::NoVerdict(Error::NoCause.into())),
            found => Err(Error::PathFault(found.id)),
        }
    }
}
