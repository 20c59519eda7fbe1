//! `put`, `get` and `atomic`.

use std::time::Duration;

use bytes::Bytes;
use weft_client::{Daemon, rpc::with_deadline};
use weft_proto::v1;

use super::payload::{self, Source};
use crate::{
    error::Result,
    output::Output,
    parse::{self, Operation},
    render::region as render,
};

// One of a peer's regions.
#[derive(Clone, Debug, clap::Args)]
pub(super) struct Target {
    /// The connection's id
    #[arg(value_name = "ID")]
    connection_id: String,
    /// The name of the peer's region
    region: String,
    /// How long to wait for the peer
    #[arg(long, value_name = "DURATION", value_parser = parse::duration, default_value = "30s")]
    timeout: Duration,
}

/// Write to a region of a connection's peer
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  weftctl put 3-17 results --text done
  weftctl put 3-17 results --offset 1MiB --file part-1.bin --no-wait")]
pub(super) struct Put {
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    pub(super) source: Source,
    /// Where to begin
    #[arg(long, value_parser = parse::size, default_value = "0")]
    offset: u64,
    /// Return once it is queued, and leave a failure to `connection flush`
    #[arg(long)]
    no_wait: bool,
}

/// Read from a region of a connection's peer, to standard output
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  weftctl get 3-17 weights > weights.bin
  weftctl get 3-17 counters --offset 8 --length 8")]
pub(super) struct Get {
    #[command(flatten)]
    target: Target,
    /// Where to begin
    #[arg(long, value_parser = parse::size, default_value = "0")]
    offset: u64,
    /// How many bytes, up to 64 MiB [default: to the end]
    #[arg(long, value_name = "SIZE", value_parser = parse::size)]
    length: Option<u64>,
}

/// Change a word in a region of a connection's peer, and print what it held before
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  weftctl atomic 3-17 counters add 1
  weftctl atomic 3-17 counters or 0x80 --offset 12 --width 32 --no-wait
  weftctl atomic 3-17 locks compare-swap 7 --expected 0")]
pub(super) struct Atomic {
    #[command(flatten)]
    target: Target,
    /// The change
    operation: Operation,
    /// What to add, combine or store
    #[arg(value_parser = parse::number::<u64>)]
    operand: u64,
    /// What the word must hold, for compare-swap
    #[arg(long, value_name = "N", value_parser = parse::number::<u64>)]
    #[arg(required_if_eq("operation", "compare-swap"))]
    expected: Option<u64>,
    /// Where the little-endian word is: a multiple of its size
    #[arg(long, value_parser = parse::size, default_value = "0")]
    offset: u64,
    /// The word's bits: 32 or 64
    #[arg(long, value_name = "BITS", default_value = "64")]
    width: u32,
    /// Return once it is queued, print nothing, and leave a failure to `connection flush`
    #[arg(long)]
    no_wait: bool,
}

impl Target {
    pub(super) async fn describe(self, daemon: &Daemon, output: Output) -> Result<()> {
        let Self { connection_id, region, timeout } = self;
        let request = v1::DescribeRemoteRegionRequest {
            connection_id,
            region,
            timeout: Some(timeout.into()),
        };
        let response =
            with_deadline(timeout, daemon.transfers().describe_remote_region(request)).await?;
        output.show(response.get_ref(), render::remote)
    }
}

impl Put {
    pub(super) async fn run(&self, payload: Bytes, daemon: &Daemon, output: Output) -> Result<()> {
        let Target { connection_id, region, timeout } = self.target.clone();
        let first = v1::PutRequest {
            connection_id,
            region,
            offset: self.offset,
            length: Some(payload.len() as u64),
            data: Bytes::new(),
            timeout: Some(timeout.into()),
            no_wait: self.no_wait,
        };
        let items = tokio_stream::iter(payload::items(&payload, first, |item| &mut item.data));
        let response = with_deadline(timeout, daemon.transfers().put(items)).await?;
        let render = if self.no_wait { render::queued } else { render::wrote };
        output.show(response.get_ref(), |response| render(response.length))
    }
}

impl Get {
    pub(super) async fn run(self, daemon: &Daemon, output: Output) -> Result<()> {
        let Self { target: Target { connection_id, region, timeout }, offset, length } = self;
        let request =
            v1::GetRequest { connection_id, region, offset, length, timeout: Some(timeout.into()) };
        let items = with_deadline(timeout, daemon.transfers().get(request)).await?.into_inner();
        payload::show(items, |item| item.length, |item| &mut item.data, output).await
    }
}

impl Atomic {
    pub(super) async fn run(self, daemon: &Daemon, output: Output) -> Result<()> {
        let Target { connection_id, region, timeout } = self.target;
        let request = v1::AtomicRequest {
            connection_id,
            region,
            offset: self.offset,
            width: self.width,
            operation: self.operation.into(),
            operand: self.operand,
            expected: self.expected,
            timeout: Some(timeout.into()),
            no_wait: self.no_wait,
        };
        let response = with_deadline(timeout, daemon.transfers().atomic(request)).await?;
        output.show(response.get_ref(), render::previous)
    }
}
