//! `path`.

use std::{
    num::NonZeroUsize,
    time::{Duration, Instant},
};

use clap::builder::NonEmptyStringValueParser;
use weft_client::{
    Daemon,
    rpc::{answer, pages, with_deadline},
};
use weft_proto::v1::{self, PathFailureCause, path_result::Outcome};

use crate::{
    error::{Error, Result},
    output::{JsonList, Output, print},
    parse,
    progress::Progress,
    render::path as render,
    verification::Verification,
};

/// The longest that one query can take under any settings: 16 tries of a minute.
///
/// Limit (weftctl): Extra time that weftctl waits for each batch of `path resolve` or `path
/// verify`.
/// Past it: The command fails.
const RESULT_TIMEOUT: Duration = Duration::from_secs(16 * 60);

/// Ask for InfiniBand paths, and manage their cache
#[derive(Debug, clap::Subcommand)]
#[command(after_help = "\
Examples:
  weftctl path resolve 'gpu[001-512]' --summary
  weftctl path verify")]
pub(super) enum Command {
    Resolve(Resolve),
    /// List cached paths
    #[command(after_help = "\
Examples:
  weftctl path list --limit 20
  weftctl path list gpu007 --port mlx5_0:1")]
    List {
        #[command(flatten)]
        filter: Filter,
        /// Print at most this many
        #[arg(long, value_name = "N")]
        limit: Option<NonZeroUsize>,
    },
    /// Compare cached paths with the SA's answers and correct them; fails unless all are confirmed
    #[command(after_help = "\
Examples:
  weftctl path verify
  weftctl path verify 'gpu[001-016]'")]
    Verify(Filter),
    /// Drop cached paths, on disk too, so that the SA is asked again
    #[command(after_help = "\
Examples:
  weftctl path flush
  weftctl path flush gpu007 12
  weftctl path flush --port mlx5_1:1 --pkey 0x8001")]
    Flush(Filter),
}

/// Find the path to each destination, in the cache or from the SA; fails if any has none
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  weftctl path resolve 12 fe80::10:5 gpu007 10.0.0.7
  weftctl path resolve 'gpu[001-512]' --summary      # warms the cache, as in a job prolog
  weftctl path resolve 2-1024 --no-cache
  weftctl path resolve 12 --port mlx5_1:1 --pkey 0x8001")]
pub(super) struct Resolve {
    /// LIDs, ranges of them such as 2-1024, GIDs, host names, IPv4 addresses, IPv6 addresses after
    /// `ip:`, and host lists such as gpu[001-512]
    #[arg(value_name = "LID|GID|NAME", required = true, value_parser = parse::destination)]
    destinations: Vec<String>,
    /// The source port [default: a usable one of the node's commonest adapter]
    #[arg(long, value_name = "DEVICE:N", value_parser = NonEmptyStringValueParser::new())]
    port: Option<String>,
    /// The partition [default: that of the port's first P_Key]
    #[arg(long, value_name = "P_KEY", value_parser = parse::pkey)]
    pkey: Option<u16>,
    /// The QoS class to ask for: up to 4095
    #[arg(long, value_name = "N", value_parser = parse::number::<u16>)]
    qos_class: Option<u16>,
    /// The traffic class to ask for
    #[arg(long, value_name = "N", value_parser = parse::number::<u8>)]
    traffic_class: Option<u8>,
    /// The service id to ask for, where weftd has path_cache.by_service_id on
    #[arg(long, value_name = "N", value_parser = parse::number::<u64>)]
    service_id: Option<u64>,
    /// Ask the SA even for cached paths, and correct the cache with its answers
    #[arg(long)]
    no_cache: bool,
    /// Give up on the destinations that have no result after this long [default: 1h]
    #[arg(long, value_name = "DURATION", value_parser = parse::duration)]
    timeout: Option<Duration>,
    /// Print only one line: the counts, the time and the rate
    #[arg(long)]
    summary: bool,
}

#[derive(Debug, clap::Args)]
pub(super) struct Filter {
    /// Only paths to these, written as for `path resolve` [default: all]
    #[arg(value_name = "LID|GID|NAME", value_parser = parse::destination)]
    destinations: Vec<String>,
    /// Only paths from this port
    #[arg(long, value_name = "DEVICE:N", value_parser = NonEmptyStringValueParser::new())]
    port: Option<String>,
    /// Only paths in this partition
    #[arg(long, value_name = "P_KEY", value_parser = parse::pkey)]
    pkey: Option<u16>,
}

impl Command {
    pub(super) fn check(&self, output: Output) -> Result<()> {
        match self {
            Self::Resolve(Resolve { summary: true, .. }) if output == Output::Json => {
                Err(Error::Usage("--summary has no JSON form".to_owned()))
            }
            _ => Ok(()),
        }
    }

    pub(super) async fn run(self, daemon: &Daemon, output: Output) -> Result<()> {
        match self {
            Self::Resolve(resolve) => resolve.run(daemon, output).await,
            Self::List { filter, limit } => {
                let filter = Some(v1::PathFilter::from(filter));
                let fetch = async |page_size, page_token| {
                    let request =
                        v1::ListPathsRequest { page_size, page_token, filter: filter.clone() };
                    daemon.sa().list_paths(request).await
                };
                let all = pages(limit, fetch, |it| (&mut it.paths, &mut it.next_page_token));
                output.show(&all.await?, render::list)
            }
            Self::Verify(filter) => verify(daemon, filter.into(), output).await,
            Self::Flush(filter) => {
                let request = v1::FlushPathsRequest { filter: Some(filter.into()) };
                output.show(&answer(daemon.sa().flush_paths(request)).await?, render::flushed)
            }
        }
    }
}

impl Resolve {
    /// Gathers the stream into one response, in the order of the request.
    async fn run(self, daemon: &Daemon, output: Output) -> Result<()> {
        let request = v1::ResolvePathsRequest {
            destinations: self.destinations,
            port: self.port.unwrap_or_default(),
            pkey: self.pkey.map(Into::into),
            no_cache: self.no_cache,
            qos_class: self.qos_class.unwrap_or(0).into(),
            traffic_class: self.traffic_class.unwrap_or(0).into(),
            service_id: self.service_id.unwrap_or(0),
            timeout: self.timeout.map(Into::into),
        };
        let wait = self.timeout.unwrap_or(RESULT_TIMEOUT).min(RESULT_TIMEOUT);
        let start = Instant::now();
        let mut items = answer(daemon.sa().resolve_paths(request)).await?;
        let (mut merged, progress) =
            (v1::ResolvePathsResponse::default(), Progress::new("Resolving"));
        while let Some(item) = with_deadline(wait, items.message()).await? {
            merged.results.extend(item.results);
            (merged.port, merged.simulated) = (item.port, item.simulated);
            merged.total_size = item.total_size;
            progress.set(merged.results.len(), merged.total_size);
        }
        drop(progress);
        require_complete(merged.results.len(), merged.total_size)?;
        merged.results.sort_by_key(|result| result.index);
        let elapsed = start.elapsed();
        let shown = output.show(&merged, |response| {
            let summary = render::summary(response, elapsed);
            if self.summary { summary } else { render::results(response) + "\n" + &summary }
        });
        all_resolved(&merged.results).and(shown)
    }
}

impl From<Filter> for v1::PathFilter {
    fn from(Filter { destinations, port, pkey }: Filter) -> Self {
        Self { destinations, port: port.unwrap_or_default(), pkey: pkey.map(Into::into) }
    }
}

async fn verify(daemon: &Daemon, filter: v1::PathFilter, output: Output) -> Result<()> {
    let request = v1::VerifyPathsRequest { filter: Some(filter) };
    let mut items = answer(daemon.sa().verify_paths(request)).await?;
    let (mut seen, progress) = (Verification::default(), Progress::new("Verifying"));
    let (mut json, mut total) = (JsonList::new("checks"), 0);
    while let Some(item) = with_deadline(RESULT_TIMEOUT, items.message()).await? {
        if output == Output::Json {
            progress.suspend(|| json.print(&item.checks));
        }
        seen.extend(item.checks);
        total = item.total_size;
        progress.set(seen.total(), total);
    }
    drop(progress);
    require_complete(seen.total(), total)?;
    let shown = match output {
        Output::Table => print(render::checks(&seen)),
        Output::Json => json.finish("totalSize", total),
    };
    seen.verdict().and(shown)
}

fn require_complete(got: usize, total: u32) -> Result<()> {
    if got == total as usize {
        return Ok(());
    }
    Err(Error::Incomplete(format!("{got} of {total} results came")))
}

fn all_resolved(results: &[v1::PathResult]) -> Result<()> {
    let mut failures = results.iter().filter_map(|result| match &result.outcome {
        Some(Outcome::Path(_)) => None,
        Some(Outcome::Failure(failure)) => Some((result, failure.cause(), &*failure.message)),
        None => Some((result, PathFailureCause::Unspecified, "weftd gave no cause")),
    });
    let Some((result, cause, message)) = failures.next() else { return Ok(()) };
    let first = match cause {
        // Its message names the host.
        PathFailureCause::UnknownName => message.to_owned(),
        _ => format!("for {}, {message}", result.destination),
    };
    Err(Error::Unresolved { failed: 1 + failures.count(), total: results.len(), first, cause })
}
