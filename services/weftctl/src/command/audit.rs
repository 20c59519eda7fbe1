//! `audit`.

use std::num::NonZeroUsize;

use weft_client::{Daemon, rpc::pages};
use weft_proto::v1;

use crate::{error::Result, output::Output, render};

/// Show the audit log of changes and denied calls, oldest first
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  weftctl audit --limit 20
  weftctl -o json audit --caller uid:1000")]
pub(super) struct Audit {
    /// Only the records of this caller, such as uid:1000 or cert:ops
    #[arg(long)]
    caller: Option<String>,
    /// Only the newest N
    #[arg(long, value_name = "N")]
    limit: Option<NonZeroUsize>,
}

impl Audit {
    pub(super) async fn run(&self, daemon: &Daemon, output: Output) -> Result<()> {
        let fetch = async |page_size, page_token| {
            let caller = self.caller.clone().unwrap_or_default();
            let request = v1::ListAuditRecordsRequest { page_size, page_token, caller };
            daemon.node().list_audit_records(request).await
        };
        let all = pages(self.limit, fetch, |it| (&mut it.records, &mut it.next_page_token)).await?;
        output.show(&all, render::node::audit)
    }
}
