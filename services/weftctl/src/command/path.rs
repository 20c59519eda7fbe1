//! `path`.

use std::time::{Duration, Instant};

use weft_proto::v1;

use crate::{
    daemon::{Daemon, after},
    error::{Error, Result},
    output::Output,
    parse::{self, Destinations},
    render::path as render,
};

/// The API's limit, which also bounds what ranges expand to.
const MAX_DESTINATIONS: usize = 100_000;
/// The longest that one query can take under any settings: 16 tries of a minute.
const RESULT_WAIT: Duration = Duration::from_secs(16 * 60);

/// Ask for InfiniBand paths
#[derive(Debug, clap::Subcommand)]
#[command(after_help = "Examples:\n  weftctl path resolve 12")]
pub(super) enum Command {
    Resolve(Resolve),
}

/// Ask the subnet administrator for the path to each destination; fails if any has none
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  weftctl path resolve 12 fe80::10:5
  weftctl path resolve 2-1024 --summary
  weftctl path resolve 12 --port mlx5_1:1 --pkey 0x8001")]
pub(super) struct Resolve {
    /// LIDs, ranges of LIDs such as 2-1024, and GIDs
    #[arg(value_name = "LID|GID", required = true, value_parser = parse::destinations)]
    destinations: Vec<Destinations>,
    /// The source port [default: the first usable one]
    #[arg(long, value_name = "DEVICE:N")]
    port: Option<String>,
    /// The partition [default: the SA's choice]
    #[arg(long, value_name = "P_KEY", value_parser = parse::number::<u16>)]
    pkey: Option<u16>,
    /// Print only the count, the failures, the time and the rate
    #[arg(long)]
    summary: bool,
}

impl Resolve {
    pub(super) fn request(&self, output: Output) -> Result<v1::ResolvePathsRequest> {
        if self.summary && output == Output::Json {
            return Err(Error::Usage("--summary has no JSON form".to_owned()));
        }
        let mut destinations = Vec::new();
        for argument in self.destinations.iter().cloned() {
            match argument {
                Destinations::Lids(lids) => destinations.extend(lids.map(|lid| lid.to_string())),
                Destinations::One(text) => destinations.push(text),
            }
            if destinations.len() > MAX_DESTINATIONS {
                let limit = format!("one command takes at most {MAX_DESTINATIONS} destinations");
                return Err(Error::Usage(limit));
            }
        }
        Ok(v1::ResolvePathsRequest {
            destinations,
            port: self.port.clone().unwrap_or_default(),
            pkey: self.pkey.map(Into::into),
        })
    }

    pub(super) async fn run(
        &self,
        request: v1::ResolvePathsRequest,
        daemon: &Daemon,
        output: Output,
    ) -> Result<()> {
        let start = Instant::now();
        let response = resolve(daemon, request).await?;
        let elapsed = start.elapsed();
        let shown = output.show(&response, |response| {
            let summary = render::summary(response, elapsed);
            if self.summary { summary } else { render::results(response) + "\n" + &summary }
        });
        let has_path = |result: &&v1::PathResult| {
            matches!(result.outcome, Some(v1::path_result::Outcome::Path(_)))
        };
        let total = response.results.len();
        match total - response.results.iter().filter(has_path).count() {
            0 => shown,
            failed => Err(Error::Unresolved { failed, total }),
        }
    }
}

/// Gathers the stream into one response, in the order of the request.
async fn resolve(
    daemon: &Daemon,
    request: v1::ResolvePathsRequest,
) -> Result<v1::ResolvePathsResponse> {
    let asked = request.destinations.len();
    let mut items = after(RESULT_WAIT, daemon.sa().resolve_paths(request)).await?.into_inner();
    let mut merged = v1::ResolvePathsResponse::default();
    while let Some(item) = after(RESULT_WAIT, items.message()).await? {
        merged.results.extend(item.results);
        (merged.port, merged.simulated) = (item.port, item.simulated);
    }
    if merged.results.len() != asked {
        let got = merged.results.len();
        return Err(Error::Incomplete(format!("{got} results came for {asked} destinations")));
    }
    merged.results.sort_by_key(|result| result.index);
    Ok(merged)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn request(arguments: &[&str]) -> Result<v1::ResolvePathsRequest> {
        let destinations = arguments.iter().map(|a| parse::destinations(a).unwrap()).collect();
        Resolve { destinations, port: None, pkey: None, summary: false }.request(Output::Table)
    }

    #[test]
    fn ranges_expand_in_place_up_to_the_limit() {
        let expanded = request(&["9", "2-4", "fe80::1"]).unwrap().destinations;
        assert_eq!(expanded, ["9", "2", "3", "4", "fe80::1"]);
        assert!(request(&["1-50000", "1-50000"]).is_ok());
        assert!(matches!(request(&["1-50000", "1-50000", "1"]), Err(Error::Usage(_))));
    }
}
