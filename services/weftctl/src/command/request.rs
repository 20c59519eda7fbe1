//! `request`.

use std::num::NonZeroUsize;

use weft_client::{
    Daemon,
    rpc::{answer, pages},
};
use weft_proto::v1;

use crate::{error::Result, output::Output, render::request as render};

/// List, accept and reject the requests that manual listeners hold
#[derive(Debug, clap::Subcommand)]
#[command(after_help = "\
Examples:
  weftctl request list --follow
  weftctl request accept 3-17")]
pub(super) enum Command {
    List(List),
    /// Turn a request into a connection with the same id
    #[command(after_help = "Examples:\n  weftctl request accept 3-17")]
    Accept {
        /// The request's id
        id: String,
    },
    /// Refuse a request
    #[command(after_help = "Examples:\n  weftctl request reject 3-17 --reason 'not in this job'")]
    Reject {
        /// The request's id
        id: String,
        /// What to tell the client, in up to 128 bytes
        #[arg(long, value_name = "TEXT")]
        reason: Option<String>,
    },
}

/// List the requests that wait for a decision, oldest first
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  weftctl request list --listener storage
  weftctl -o json request list --follow")]
pub(super) struct List {
    /// Keep printing requests as they start and stop waiting
    #[arg(short, long)]
    follow: bool,
    /// Only this listener's requests
    #[arg(long, value_name = "NAME")]
    listener: Option<String>,
    /// Only the oldest N
    #[arg(long, value_name = "N", conflicts_with = "follow")]
    limit: Option<NonZeroUsize>,
}

impl Command {
    pub(super) async fn run(self, daemon: &Daemon, output: Output) -> Result<()> {
        let mut client = daemon.listeners();
        match self {
            Self::List(List { follow: true, listener, .. }) => {
                let listener = listener.unwrap_or_default();
                let request = v1::WatchConnectionRequestsRequest { listener };
                let items = answer(client.watch_connection_requests(request)).await?;
                output.show_watch(items, render::watch_heading(), render::watch_item).await
            }
            Self::List(List { listener, limit, .. }) => {
                let fetch = async |page_size, page_token| {
                    let listener = listener.clone().unwrap_or_default();
                    let request =
                        v1::ListConnectionRequestsRequest { listener, page_size, page_token };
                    client.list_connection_requests(request).await
                };
                let all = pages(limit, fetch, |it| (&mut it.requests, &mut it.next_page_token));
                output.show(&all.await?, render::list)
            }
            Self::Accept { id } => {
                let request = v1::AcceptConnectionRequestRequest { id };
                let response = answer(client.accept_connection_request(request)).await?;
                output.show(&response, render::accepted)
            }
            Self::Reject { id, reason } => {
                let reason = reason.unwrap_or_default();
                let request = v1::RejectConnectionRequestRequest { id: id.clone(), reason };
                let response = answer(client.reject_connection_request(request)).await?;
                output.show(&response, |_| render::rejected(&id))
            }
        }
    }
}
