//! The subcommands of `connection` that act on a live connection's operations.

use std::time::Duration;

use weft_client::{
    Daemon,
    rpc::{answer, with_deadline},
};
use weft_proto::v1;

use super::mask;
use crate::{
    error::Result,
    output::Output,
    parse,
    render::{connection::details, flow as render},
};

#[derive(Debug, clap::Subcommand)]
pub(super) enum Command {
    /// Turn the timing of a connection's operations on or off
    #[command(after_help = "\
`weftctl connection get` shows the times.

Examples:
  weftctl connection update 3-17 --timing on")]
    Update {
        /// The connection's id
        id: String,
        /// `on` resets the timings, and `off` keeps the last ones
        #[arg(long)]
        timing: Switch,
    },
    /// Wait until earlier operations have reached the peer; fails if one with --no-wait failed
    #[command(after_help = "Examples:\n  weftctl connection flush 3-17")]
    Flush(Wait),
    /// Check that the peer responds, without waiting for queued operations
    #[command(after_help = "Examples:\n  weftctl connection check 3-17 --timeout 1s")]
    Check(Wait),
    /// Hold later operations back until the earlier ones have completed
    #[command(after_help = "Examples:\n  weftctl connection fence 3-17")]
    Fence {
        /// The connection's id
        #[arg(value_name = "ID")]
        connection_id: String,
    },
    /// Cancel the operations that have not begun, and keep the connection
    #[command(after_help = "Examples:\n  weftctl connection purge 3-17")]
    Purge {
        /// The connection's id
        #[arg(value_name = "ID")]
        connection_id: String,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub(super) enum Switch {
    On,
    Off,
}

#[derive(Debug, clap::Args)]
pub(super) struct Wait {
    /// The connection's id
    #[arg(value_name = "ID")]
    connection_id: String,
    /// How long to wait for the peer
    #[arg(long, value_name = "DURATION", value_parser = parse::duration, default_value = "30s")]
    timeout: Duration,
}

impl Command {
    pub(super) async fn run(self, daemon: &Daemon, output: Output) -> Result<()> {
        let mut client = daemon.transfers();
        match self {
            Self::Update { id, timing } => {
                let timing = timing == Switch::On;
                let request = v1::UpdateConnectionRequest {
                    connection: Some(v1::Connection { id, timing, ..Default::default() }),
                    update_mask: mask([("timing", true)]),
                };
                let response = answer(daemon.connections().update_connection(request)).await?;
                output.show(&response, |response| details(response.connection.as_ref()))
            }
            Self::Flush(Wait { connection_id, timeout }) => {
                let request = v1::FlushRequest { connection_id, timeout: Some(timeout.into()) };
                let response = with_deadline(timeout, client.flush(request)).await?;
                output.show(response.get_ref(), render::flushed)
            }
            Self::Check(Wait { connection_id, timeout }) => {
                let request = v1::CheckRequest { connection_id, timeout: Some(timeout.into()) };
                let response = with_deadline(timeout, client.check(request)).await?;
                output.show(response.get_ref(), render::checked)
            }
            Self::Fence { connection_id } => {
                let request = v1::FenceRequest { connection_id };
                output.show(&answer(client.fence(request)).await?, render::fenced)
            }
            Self::Purge { connection_id } => {
                let request = v1::PurgeRequest { connection_id };
                output.show(&answer(client.purge(request)).await?, render::purged)
            }
        }
    }
}
