//! `status` and `events`.

use std::num::NonZeroUsize;

use pbjson_types::Timestamp;
use weft_client::{
    Daemon,
    rpc::{answer, pages},
};
use weft_proto::v1;

use crate::{error::Result, output::Output, parse, render};

/// How many past events a watch starts with: as many as `tail -f` shows.
const RECENT: NonZeroUsize = NonZeroUsize::new(10).unwrap();

pub(super) async fn status(daemon: &Daemon, output: Output) -> Result<()> {
    let response = answer(daemon.node().get_node(v1::GetNodeRequest {})).await?;
    output.show(&response, render::node::status)
}

/// Show what changed or went wrong, oldest first
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  weftctl events --limit 20
  weftctl --nodes 'gpu[001-128]' events --since 10m
  weftctl events --follow --subject storage")]
pub(super) struct Events {
    /// Keep printing events as they happen
    #[arg(short, long)]
    follow: bool,
    /// Only events about this listener, connection, peer or port
    #[arg(long)]
    subject: Option<String>,
    /// Only events since this long ago, or since a time such as 2026-03-01T03:00:00Z
    #[arg(long = "since", value_name = "WHEN", value_parser = parse::since)]
    since_time: Option<Timestamp>,
    /// Only the newest N [default: all, or 10 before following without --since]
    #[arg(long, value_name = "N")]
    limit: Option<NonZeroUsize>,
}

impl Events {
    pub(super) async fn run(&self, daemon: &Daemon, output: Output) -> Result<()> {
        let subject = self.subject.as_deref().unwrap_or_default();
        if !self.follow {
            let events = list(daemon, subject, self.since_time, self.limit).await?;
            return output.show(&events, render::node::events);
        }
        // Watch from the oldest event shown, so that none is missed between the list and the watch.
        let newest = list(daemon, "", None, Some(NonZeroUsize::MIN)).await?;
        let limit = self.limit.or(self.since_time.is_none().then_some(RECENT));
        let after = match list(daemon, subject, self.since_time, limit).await?.events.last() {
            Some(oldest) => oldest.sequence.saturating_sub(1),
            None => newest.events.first().map_or(0, |event| event.sequence),
        };
        let request =
            v1::WatchEventsRequest { after_sequence: Some(after), subject: subject.to_owned() };
        let items = answer(daemon.node().watch_events(request)).await?;
        output.show_watch(items, render::node::watch_heading(), render::node::watch_item).await
    }
}

async fn list(
    daemon: &Daemon,
    subject: &str,
    since_time: Option<Timestamp>,
    limit: Option<NonZeroUsize>,
) -> Result<v1::ListEventsResponse> {
    let fetch = async |page_size, page_token| {
        let request = v1::ListEventsRequest {
            page_size,
            page_token,
            subject: subject.to_owned(),
            since_time,
        };
        daemon.node().list_events(request).await
    };
    Ok(pages(limit, fetch, |it| (&mut it.events, &mut it.next_page_token)).await?)
}
