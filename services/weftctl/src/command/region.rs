//! `region`.

use std::num::NonZeroUsize;

use bytes::Bytes;
use clap::builder::NonEmptyStringValueParser;
use weft_client::{
    Daemon,
    rpc::{answer, pages, request_id},
};
use weft_proto::v1::{self, grant};

use super::{
    Dialling,
    payload::{self, Source},
    remote::Target,
};
use crate::{error::Result, output::Output, parse, render::region as render};

/// Create memory regions, and grant peers access to them
#[derive(Debug, clap::Subcommand)]
#[command(after_help = "\
Examples:
  weftctl region create weights 64MiB
  weftctl region write weights --file weights.bin
  weftctl region grant weights --listener storage --rights read")]
pub(super) enum Command {
    /// Create a region of zeros, which lasts until it is released or weftd stops
    #[command(after_help = "\
Examples:
  weftctl region create weights 64MiB
  weftctl region create counters 4KiB --atomics mlx5_3")]
    Create {
        /// What peers call it
        name: String,
        /// Its length
        #[arg(value_name = "SIZE", value_parser = parse::size)]
        length: u64,
        /// What executes atomics on it: an RDMA device, or cpu for peers on sockets [default: the
        /// node's default device, or else cpu]
        #[arg(long, value_name = "DEVICE|cpu", value_parser = NonEmptyStringValueParser::new())]
        atomics: Option<String>,
    },
    /// List this node's regions
    #[command(after_help = "Examples:\n  weftctl region list")]
    List {
        /// Only the first N
        #[arg(long, value_name = "N")]
        limit: Option<NonZeroUsize>,
    },
    /// Show a region and its grants
    #[command(after_help = "Examples:\n  weftctl region get weights")]
    Get {
        /// The region's name
        name: String,
    },
    /// Set what a listener's clients, or an outgoing connection's peer, may do to a region
    #[command(after_help = "\
Examples:
  weftctl region grant weights --listener storage --rights read
  weftctl region grant notices --listener storage --rights read --public
  weftctl region grant counters --connection 3-17 --rights read,write,atomic")]
    Grant {
        /// The region's name
        name: String,
        #[command(flatten)]
        grantee: Grantee,
        /// The complete list of rights, with commas between them
        #[arg(long, value_name = "RIGHT", value_delimiter = ',', required = true)]
        rights: Vec<Right>,
        /// Include clients without the cluster key, which means anyone who can connect
        #[arg(long, conflicts_with = "connection_id")]
        public: bool,
    },
    /// Take a grant back
    #[command(after_help = "Examples:\n  weftctl region revoke weights --listener storage")]
    Revoke {
        /// The region's name
        name: String,
        #[command(flatten)]
        grantee: Grantee,
    },
    /// Revoke a region's grants, and free it
    #[command(after_help = "Examples:\n  weftctl region release weights")]
    Release {
        /// The region's name
        name: String,
    },
    /// Write bytes of one of this node's regions to standard output
    #[command(after_help = "Examples:\n  weftctl region read results --offset 4KiB --length 16")]
    Read {
        /// The region's name
        name: String,
        /// Where to begin
        #[arg(long, value_parser = parse::size, default_value = "0")]
        offset: u64,
        /// How many bytes, up to 64 MiB [default: to the end]
        #[arg(long, value_name = "SIZE", value_parser = parse::size)]
        length: Option<u64>,
    },
    /// Change bytes of one of this node's regions
    #[command(after_help = "Examples:\n  weftctl region write weights --file weights.bin")]
    Write {
        /// The region's name
        name: String,
        #[command(flatten)]
        source: Source,
        /// Where to begin
        #[arg(long, value_parser = parse::size, default_value = "0")]
        offset: u64,
    },
    /// Ask a connection's peer for the length of one of its regions, and this connection's rights
    #[command(after_help = "Examples:\n  weftctl region describe 3-17 weights")]
    Describe(Target),
}

#[derive(Debug, clap::Args)]
#[group(required = true, multiple = false)]
pub(super) struct Grantee {
    /// Every client of this listener that proves the cluster key, now and later
    #[arg(long, value_name = "NAME")]
    listener: Option<String>,
    /// The peer of this outgoing connection
    #[arg(long = "connection", value_name = "ID")]
    connection_id: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub(super) enum Right {
    Read,
    Write,
    Atomic,
}

impl Command {
    pub(super) async fn run(self, daemon: Dialling<'_>, output: Output) -> Result<()> {
        let input = match &self {
            Self::Write { source, .. } => source.read()?,
            _ => Bytes::new(),
        };
        let daemon = daemon.await?;
        let mut client = daemon.transfers();
        match self {
            Self::Create { name, length, atomics } => {
                let atomics = atomics.unwrap_or_default();
                let region = Some(v1::Region { name, length, atomics, ..Default::default() });
                let request = v1::CreateRegionRequest { region, request_id: request_id() };
                let response = answer(client.create_region(request)).await?;
                output.show(&response, |response| render::details(response.region.as_ref()))
            }
            Self::List { limit } => {
                let fetch = async |page_size, page_token| {
                    client.list_regions(v1::ListRegionsRequest { page_size, page_token }).await
                };
                let all = pages(limit, fetch, |it| (&mut it.regions, &mut it.next_page_token));
                output.show(&all.await?, render::list)
            }
            Self::Get { name } => {
                let response = answer(client.get_region(v1::GetRegionRequest { name })).await?;
                output.show(&response, |response| render::details(response.region.as_ref()))
            }
            Self::Grant { name, grantee, rights, public } => {
                set_grant(name, grantee.with(&rights, public), &daemon, output).await
            }
            Self::Revoke { name, grantee } => {
                set_grant(name, grantee.with(&[], false), &daemon, output).await
            }
            Self::Release { name } => {
                let request = v1::ReleaseRegionRequest { name };
                output.show(&answer(client.release_region(request)).await?, render::released)
            }
            Self::Read { name, offset, length } => {
                let request = v1::ReadRegionRequest { name, offset, length };
                let items = answer(client.read_region(request)).await?;
                payload::show(items, |item| item.length, |item| &mut item.data, output).await
            }
            Self::Write { name, offset, .. } => {
                let length = Some(input.len() as u64);
                let first = v1::WriteRegionRequest { name, offset, length, data: Bytes::new() };
                let items = tokio_stream::iter(payload::items(&input, first, |it| &mut it.data));
                let response = answer(client.write_region(items)).await?;
                output.show(&response, |response| render::wrote(response.length))
            }
            Self::Describe(target) => target.describe(&daemon, output).await,
        }
    }
}

impl Grantee {
    fn with(self, rights: &[Right], public: bool) -> v1::Grant {
        let grantee = (self.listener.map(grant::Grantee::Listener))
            .or(self.connection_id.map(grant::Grantee::ConnectionId));
        let rights = Some(v1::Rights {
            read: rights.contains(&Right::Read),
            write: rights.contains(&Right::Write),
            atomic: rights.contains(&Right::Atomic),
        });
        v1::Grant { grantee, rights, public }
    }
}

async fn set_grant(name: String, grant: v1::Grant, daemon: &Daemon, output: Output) -> Result<()> {
    let request = v1::GrantRegionRequest { name, grant: Some(grant) };
    let response = answer(daemon.transfers().grant_region(request)).await?;
    output.show(&response, |response| render::details(response.region.as_ref()))
}
