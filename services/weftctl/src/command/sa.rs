//! `sa`.

use std::time::Duration;

use clap::builder::NonEmptyStringValueParser;
use weft_client::{Daemon, rpc::answer};
use weft_proto::v1;

use super::mask;
use crate::{error::Result, output::Output, parse, render::sa as render};

/// Watch and pace queries to the InfiniBand subnet administrator (SA)
#[derive(Debug, clap::Subcommand)]
#[command(after_help = "\
Examples:
  weftctl sa status
  weftctl sa set --depth 1 --for 10m")]
pub(super) enum Command {
    /// Show each port's load, settings and cache, and who asks the most
    #[command(after_help = "Examples:\n  weftctl sa status")]
    Status,
    Set(Set),
    /// Remove the overrides of the node, or of one port
    #[command(after_help = "Examples:\n  weftctl sa reset\n  weftctl sa reset --port mlx5_0:1")]
    Reset {
        /// The port whose overrides to remove [default: the node's, leaving each port's own]
        #[arg(long, value_name = "DEVICE:N", value_parser = NonEmptyStringValueParser::new())]
        port: Option<String>,
    },
}

/// Override the configured settings, at once and across restarts
#[derive(Debug, clap::Args)]
#[command(group(clap::ArgGroup::new("values").required(true).multiple(true)), after_help = "\
Examples:
  weftctl sa set --depth 16
  weftctl sa set --depth auto
  weftctl sa set --port mlx5_0:1 --depth 1 --timeout 5s --retries 4 --for 30m")]
pub(super) struct Set {
    /// The port to change; its override has priority over the node's [default: the whole node]
    #[arg(long, value_name = "DEVICE:N", value_parser = NonEmptyStringValueParser::new())]
    port: Option<String>,
    /// The most queries in flight on a port: 1 to 1024, or auto to follow the SA's speed
    #[arg(long, value_name = "N|auto", value_parser = parse::depth, group = "values")]
    depth: Option<v1::SaDepth>,
    /// How long to wait for each reply: 1ms to 60s
    #[arg(long, value_name = "DURATION", value_parser = parse::duration, group = "values")]
    timeout: Option<Duration>,
    /// How many times to resend an unanswered query: 0 to 15
    #[arg(long, value_name = "N", group = "values")]
    retries: Option<u32>,
    /// How long the override lasts [default: until `weftctl sa reset`]
    #[arg(long = "for", value_name = "DURATION", value_parser = parse::duration)]
    ttl: Option<Duration>,
}

impl Command {
    pub(super) async fn run(self, daemon: &Daemon, output: Output) -> Result<()> {
        let request = match self {
            Self::Status => {
                let response = answer(daemon.sa().list_sa_ports(v1::ListSaPortsRequest {})).await?;
                return output.show(&response, render::status);
            }
            Self::Set(Set { port, depth, timeout, retries, ttl }) => v1::UpdateSaSettingsRequest {
                port: port.unwrap_or_default(),
                settings: Some(v1::SaSettings { depth, timeout: timeout.map(Into::into), retries }),
                update_mask: None,
                ttl: ttl.map(Into::into),
            },
            Self::Reset { port } => v1::UpdateSaSettingsRequest {
                port: port.unwrap_or_default(),
                settings: Some(v1::SaSettings::default()),
                update_mask: mask([("depth", true), ("timeout", true), ("retries", true)]),
                ttl: None,
            },
        };
        let response = answer(daemon.sa().update_sa_settings(request)).await?;
        output.show(&response, render::updated)
    }
}
