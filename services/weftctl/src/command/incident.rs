//! `incident`.

use std::{num::NonZeroUsize, time::Duration};

use tonic::Code;
use weft_client::{
    Daemon,
    Error::Refused,
    rpc::{answer, pages},
    time::duration_to_proto,
};
use weft_proto::v1;

use super::Dialling;
use crate::{
    error::{Error, Result},
    output::Output,
    parse,
    render::incident as render,
};

/// Ask weft-fleet about the cluster's faults, past and present
#[derive(Debug, clap::Subcommand)]
#[command(after_help = "\
Examples:
  weftctl -s head1:7462 incident list --since 12h
  weftctl -s head1:7462 incident get 17")]
pub(super) enum Command {
    /// List incidents, newest first
    #[command(after_help = "Examples:\n  weftctl -s head1:7462 incident list --since 12h")]
    List {
        /// Only incidents that are open, or that ended within this time, such as 12h
        #[arg(long, value_name = "DURATION", value_parser = parse::duration)]
        since: Option<Duration>,
        /// The most incidents to show
        #[arg(long, value_name = "N", default_value = "100")]
        limit: NonZeroUsize,
    },
    /// Show an incident, with its evidence and the jobs that it hit
    #[command(after_help = "Examples:\n  weftctl -s head1:7462 incident get 17")]
    Get {
        /// The incident's number
        id: u64,
    },
    /// Print why a node is marked, if it is
    #[command(after_help = "\
Examples:
  weftctl -s head1:7462 incident mark gpu007

Exit status is 0 if the node is not marked, 1 if it is, and 3 if weft-fleet cannot tell or cannot be asked.")]
    Mark {
        /// The name of the node's weftd
        node: String,
    },
}

impl Command {
    pub(super) async fn run(self, fleet: Dialling<'_>, output: Output) -> Result<()> {
        match self {
            Self::List { since, limit } => {
                let (fleet, since) = (fleet.await?, since.map(duration_to_proto));
                let fetch = async |page_size, page_token| {
                    let request = v1::ListIncidentsRequest { page_size, page_token, since };
                    fleet.incidents().list_incidents(request).await
                };
                let all =
                    pages(Some(limit), fetch, |it| (&mut it.incidents, &mut it.next_page_token));
                output.show(&all.await.map_err(explained)?, render::list)
            }
            Self::Get { id } => {
                let mut client = fleet.await?.incidents();
                let found = answer(client.get_incident(v1::GetIncidentRequest { id })).await;
                output.show(&found.map_err(explained)?, render::details)
            }
            Self::Mark { node } => {
                // Only a mark may have exit status 1.
                let without_verdict = |error: Error| Error::NoVerdict(error.into());
                let asked = async { mark(&fleet.await?, node).await };
                let mark = asked.await.map_err(explained).map_err(without_verdict)?;
                let shown = output.show(&mark, render::mark).map_err(without_verdict);
                if mark.reason.is_empty() { shown } else { Err(Error::Marked) }
            }
        }
    }
}

async fn mark(fleet: &Daemon, node: String) -> weft_client::Result<v1::GetMarkResponse> {
    answer(fleet.incidents().get_mark(v1::GetMarkRequest { node })).await
}

fn explained(error: weft_client::Error) -> Error {
    match error {
        Refused(status) if status.code() == Code::Unimplemented => Error::NotFleet,
        error => error.into(),
    }
}
