//! `bench`.

use std::time::Duration;

use clap::builder::NonEmptyStringValueParser;
use tokio_stream::StreamExt;
use weft_client::{
    Daemon,
    rpc::{answer, with_deadline},
    time::own_duration,
};
use weft_proto::v1::{self, run_benchmark_response::Item};

use super::connection::Origin;
use crate::{
    error::{Error, Result},
    output::Output,
    parse::{self, Benchmark, Transport},
    progress::Progress,
    render,
};

/// Measure latency or bandwidth to a listener or a peer that echoes
#[derive(Debug, clap::Args)]
#[command(after_help = "\
The other node needs a listener: `weftctl listener create echo 0.0.0.0:7471 --echo`.
For --peer it needs the setting `messaging.echo = true` instead.

Examples:
  weftctl bench latency gpu001:7471
  weftctl bench latency --peer gpu001
  weftctl -s gpu002 bench bandwidth gpu001:7471 --port mlx5_3:1 --size 4MiB --duration 10s
  weftctl -o json bench connect gpu001:7471 --window 64 --count 5000")]
pub(super) struct Bench {
    /// What to measure
    kind: Benchmark,
    /// The listener: HOST:PORT or [IPV6%SCOPE]:PORT
    #[arg(required_unless_present = "peer")]
    address: Option<String>,
    /// Measure messaging to this peer, in place of a connection
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    #[arg(conflicts_with_all = ["address", "port", "source_ip", "traffic_class", "one_way"])]
    peer: Option<String>,
    /// The transport to measure [default: verbs on a node with an RDMA device, and otherwise sockets]
    #[arg(long)]
    transport: Option<Transport>,
    #[command(flatten)]
    origin: Origin,
    /// For rate and bandwidth: have the listener drop each message, and echo none
    #[arg(long)]
    one_way: bool,
    /// The size of each message [default: 8, but 64 for rate and 1MiB for bandwidth]
    #[arg(long, value_parser = parse::size)]
    size: Option<u64>,
    /// How many operations are in flight at once [default: 1, but 256 for rate and 16 for bandwidth]
    #[arg(long, value_name = "N")]
    window: Option<u32>,
    /// How long to measure, after a warm-up of a tenth as much
    #[arg(long, value_parser = parse::duration, default_value = "3s")]
    duration: Duration,
    /// End sooner, after this many messages or connections [default: 1000 for connect]
    #[arg(long, value_name = "N")]
    count: Option<u64>,
    /// How long to wait for a connection, or for an echo
    #[arg(long, value_name = "DURATION", value_parser = parse::duration, default_value = "10s")]
    timeout: Duration,
}

impl Bench {
    pub(super) async fn run(&self, daemon: &Daemon, output: Output) -> Result<()> {
        output.show(&self.call(daemon).await?, render::bench::result)
    }

    async fn call(&self, daemon: &Daemon) -> Result<v1::RunBenchmarkResponse> {
        let request = v1::RunBenchmarkRequest {
            kind: self.kind.into(),
            address: self.address.clone().unwrap_or_default(),
            peer: self.peer.clone().unwrap_or_default(),
            transport: parse::code(self.transport),
            source_ip: self.origin.source_ip.clone().unwrap_or_default(),
            port: self.origin.port.clone().unwrap_or_default(),
            traffic_class: self.origin.traffic_class.map(Into::into),
            one_way: self.one_way,
            size: self.size,
            window: self.window,
            duration: Some(self.duration.into()),
            count: self.count,
            timeout: Some(self.timeout.into()),
        };
        let bar = Progress::new("Measuring");
        let result = measure(daemon, request, |percent| bar.set(percent as usize, 100)).await?;
        Ok(v1::RunBenchmarkResponse { item: Some(Item::Result(result)) })
    }
}

/// `progress` gets a percentage.
pub(crate) async fn measure(
    daemon: &Daemon,
    request: v1::RunBenchmarkRequest,
    progress: impl Fn(u32),
) -> Result<v1::BenchmarkResult> {
    let wait = own_duration(request.timeout);
    let mut items = answer(daemon.benchmarks().run_benchmark(request)).await?;
    while let Some(response) = with_deadline(wait, items.try_next()).await? {
        match response.item {
            Some(Item::Progress(it)) => progress(it.percent),
            Some(Item::Result(result)) => return Ok(result),
            None => {}
        }
    }
    Err(Error::Incomplete("it holds no result".to_owned()))
}
