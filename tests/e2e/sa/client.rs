//! SaService, as the tests of the simulated subnet and of the fabric use it.

use std::time::Duration;

use tonic::Streaming;
use weft_proto::v1::{
    EffectiveSaSettings, ListSaPortsRequest, Path, PathFailureCause, PathResult,
    ResolvePathsRequest, ResolvePathsResponse, SaCounters, SaDepth, SaPort, SaSettings,
    UpdateSaSettingsRequest, path_result::Outcome, sa_depth::Choice,
};

use crate::harness::{Daemon, eventually, in_time};

pub(crate) fn depth(depth: u32) -> SaSettings {
    SaSettings { depth: Some(SaDepth { choice: Some(Choice::Fixed(depth)) }), ..Default::default() }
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
        ResolvePathsRequest { destinations, port: self.1.into(), pkey: None }
    }

    pub(crate) async fn begin(
        self,
        to: impl IntoIterator<Item: ToString>,
    ) -> Streaming<ResolvePathsResponse> {
        self.0.sa().resolve_paths(self.request(to)).await.unwrap().into_inner()
    }

    pub(crate) async fn resolve(self, to: impl IntoIterator<Item: ToString>) -> Vec<PathResult> {
        self.call(self.request(to)).await
    }

    /// Requires exactly one result for each destination, and gives them in the request's order.
    pub(crate) async fn call(self, request: ResolvePathsRequest) -> Vec<PathResult> {
        let mut stream = self.0.sa().resolve_paths(request.clone()).await.unwrap().into_inner();
        let mut results = Vec::new();
        while let Some(response) = in_time("paths", stream.message()).await.unwrap() {
            assert_eq!((&*response.port, response.simulated), (self.1, self.1 == "sim0:1"));
            results.extend(response.results);
        }
        results.sort_by_key(|result| result.index);
        let answered = results.iter().map(|result| (result.index, &result.destination));
        assert!(answered.eq((0..).zip(&request.destinations)), "a result is missing or repeated");
        results
    }
}
