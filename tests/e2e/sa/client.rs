//! SaService, as the tests of the simulated subnet and of the fabric use it.

use std::time::Duration;

use tonic::Streaming;
use weft_proto::v1::{path_result::Outcome, sa_depth::Choice, *};

use crate::harness::{Daemon, eventually, in_time};

pub(crate) fn depth(depth: u32) -> SaSettings {
    SaSettings { depth: Some(SaDepth { choice: Some(Choice::Fixed(depth)) }), ..Default::default() }
}

pub(crate) fn auto_depth() -> SaSettings {
    let depth = Some(SaDepth { choice: Some(Choice::Auto(AutoSaDepth {})) });
    SaSettings { depth, ..Default::default() }
}

pub(crate) fn timeout(milliseconds: u64) -> SaSettings {
    SaSettings { timeout: Some(Duration::from_millis(milliseconds).into()), ..Default::default() }
}

/// The path of a result, or why there is none.
pub(crate) fn outcome(result: &PathResult) -> Result<&Path, PathFailureCause> {
    match result.outcome.as_ref().unwrap() {
        Outcome::Path(path) => Ok(path),
        Outcome::Failure(failure) => Err(failure.cause()),
    }
}

/// One port of a daemon.
#[derive(Clone, Copy)]
pub(crate) struct Port<'a>(pub(crate) &'a Daemon, pub(crate) &'a str);

impl Port<'_> {
    pub(crate) async fn status(self) -> SaPort {
        let listed = self.0.sa().list_sa_ports(ListSaPortsRequest {}).await.unwrap().into_inner();
        listed.ports.into_iter().find(|port| port.name == self.1).expect("the port is listed")
    }

    /// Waits for a status that `wanted` accepts.
    pub(crate) async fn until(self, what: &str, wanted: impl Fn(&SaPort) -> bool) -> SaPort {
        eventually(what, async || Some(self.status().await).filter(&wanted)).await
    }

    /// Waits until every credit is back, and checks that every query has had one outcome.
    pub(crate) async fn settled(self) -> SaCounters {
        let idle = |port: &SaPort| (port.in_flight, port.queue_length) == (0, 0);
        let counters = self.until("the port to be idle", idle).await.counters.unwrap();
        let SaCounters { answered, timed_out, send_failed, queue_full, cancelled, .. } = counters;
        assert_eq!(answered + timed_out + send_failed + queue_full + cancelled, counters.queries);
        counters
    }

    pub(crate) async fn set(self, settings: SaSettings) -> EffectiveSaSettings {
        let (port, settings) = (self.1.into(), Some(settings));
        let request = UpdateSaSettingsRequest { port, settings, ..Default::default() };
        self.0.sa().update_sa_settings(request).await.unwrap().into_inner().effective.unwrap()
    }

    pub(crate) fn request(self, to: impl IntoIterator<Item: ToString>) -> ResolvePathsRequest {
        let destinations = to.into_iter().map(|destination| destination.to_string()).collect();
        ResolvePathsRequest { destinations, port: self.1.into(), ..Default::default() }
    }

    /// A request whose every destination is a query to the SA.
    pub(crate) fn uncached(self, to: impl IntoIterator<Item: ToString>) -> ResolvePathsRequest {
        ResolvePathsRequest { no_cache: true, ..self.request(to) }
    }

    /// Begins a call that does not use the cache.
    pub(crate) async fn begin(
        self,
        to: impl IntoIterator<Item: ToString>,
    ) -> Streaming<ResolvePathsResponse> {
        self.0.sa().resolve_paths(self.uncached(to)).await.unwrap().into_inner()
    }

    pub(crate) async fn resolve(self, to: impl IntoIterator<Item: ToString>) -> Vec<PathResult> {
        self.call(self.request(to)).await
    }

    /// Asks again if a result is stale, as it can be on a busy machine.
    pub(crate) async fn resolve_checked(self, to: &[String]) -> Vec<PathResult> {
        eventually("answers that are not stale", async || {
            let results = self.resolve(to).await;
            results.iter().all(|result| result.answer() != PathAnswer::Stale).then_some(results)
        })
        .await
    }

    pub(crate) async fn ask_sa(self, to: impl IntoIterator<Item: ToString>) -> Vec<PathResult> {
        self.call(self.uncached(to)).await
    }

    /// Requires exactly one result for each destination, and gives them in the request's order.
    pub(crate) async fn call(self, request: ResolvePathsRequest) -> Vec<PathResult> {
        let asked = request.destinations.clone();
        let mut stream = self.0.sa().resolve_paths(request).await.unwrap().into_inner();
        let (mut results, mut total) = (Vec::new(), None);
        while let Some(response) = in_time("paths", stream.message()).await.unwrap() {
            assert_eq!((&*response.port, response.simulated), (self.1, self.1 == "sim0:1"));
            assert_eq!(*total.get_or_insert(response.total_size), response.total_size);
            results.extend(response.results);
        }
        results.sort_by_key(|result| result.index);
        let indexes = results.iter().map(|result| result.index);
        assert!(indexes.eq(0..total.unwrap()), "a result is missing or repeated");
        if !asked.iter().any(|destination| destination.contains(['[', ','])) {
            assert!(results.iter().map(|result| &result.destination).eq(&asked));
        }
        results
    }

    pub(crate) async fn cache(self) -> (PathCache, PathCacheCounters) {
        let cache = self.status().await.cache.unwrap();
        (cache, cache.counters.unwrap())
    }

    /// Chooses the port's paths to these destinations, or with none, all of them.
    pub(crate) fn filter(self, to: &[&str]) -> PathFilter {
        let destinations = to.iter().map(|&destination| destination.into()).collect();
        PathFilter { port: self.1.into(), destinations, pkey: None }
    }

    /// Every page of the cached paths that match.
    pub(crate) async fn list(self, filter: PathFilter, page_size: i32) -> Vec<CachedPath> {
        let mut request =
            ListPathsRequest { filter: Some(filter), page_size, ..Default::default() };
        let mut paths = Vec::new();
        loop {
            let page = self.0.sa().list_paths(request.clone()).await.unwrap().into_inner();
            assert!(request.page_token.is_empty() || !page.paths.is_empty(), "an empty last page");
            assert!(page.paths.len() <= page_size as usize);
            paths.extend(page.paths);
            request.page_token = page.next_page_token;
            if request.page_token.is_empty() {
                return paths;
            }
        }
    }

    /// The destination LID of each cached path, in rising order.
    pub(crate) async fn cached_lids(self) -> Vec<u32> {
        lids(&self.list(self.filter(&[]), 1000).await)
    }

    pub(crate) async fn verify(self, filter: PathFilter) -> Vec<PathCheck> {
        let request = VerifyPathsRequest { filter: Some(filter) };
        let mut stream = self.0.sa().verify_paths(request).await.unwrap().into_inner();
        let (mut checks, mut total) = (Vec::new(), None);
        while let Some(response) = in_time("checks", stream.message()).await.unwrap() {
            assert_eq!(*total.get_or_insert(response.total_size), response.total_size);
            checks.extend(response.checks);
        }
        assert_eq!(total, Some(checks.len() as u32));
        checks
    }

    pub(crate) async fn flush(self, filter: PathFilter) -> u64 {
        let request = FlushPathsRequest { filter: Some(filter) };
        self.0.sa().flush_paths(request).await.unwrap().into_inner().flushed_count
    }

    /// Waits until the snapshot on disk has this many paths.
    pub(crate) async fn saved(self, paths: u32) {
        let device = [("device", self.1.split_once(':').unwrap().0)];
        eventually("the snapshot", async || {
            let saved = self.0.metrics().await.value("weft_path_cache_saved_paths", &device);
            (saved == Some(paths.into())).then_some(())
        })
        .await;
    }

    /// Waits until the cache has this many paths.
    pub(crate) async fn holds(self, paths: u32) {
        self.until("the cache's paths", |port| port.cache.unwrap().path_count == paths).await;
    }
}

/// The paths' destination LIDs, in rising order.
pub(crate) fn lids<'a>(paths: impl IntoIterator<Item = &'a CachedPath>) -> Vec<u32> {
    let lid = |cached: &CachedPath| cached.path.as_ref().unwrap().destination_lid;
    let mut lids: Vec<_> = paths.into_iter().map(lid).collect();
    lids.sort_unstable();
    lids
}
