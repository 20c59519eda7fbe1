//! VerifyPaths: compares cached paths with the SA's answers.

use std::sync::Arc;

use futures_util::{FutureExt, Stream, StreamExt, stream};
use tokio::{sync::watch, task::yield_now};
use weft::sa::{CachedPath, Destination, PathError, Port, Requester, Resolution};
use weft_base::{
    error::{Result, failure},
    grpc::stream::{Responses, until_stopping},
    telemetry::context,
};
use weft_proto::v1::{
    PathCheck, PathVerdict, VerifyPathsRequest, VerifyPathsResponse, path_check::Outcome,
};

use super::{
    PathApi, convert,
    span::Spans,
    window::{Started, batches},
};
use crate::features::paths::{PathReason, filter::Filter, layers::Layers};

/// More calls would only share the same depth, and load the SA.
///
/// Limit (Paths): Concurrent verifications.
/// Past it: `TOO_MANY_VERIFICATIONS`
pub(super) const MAX_CALLS: usize = 4;
/// How many paths are copied in one hold of a port's lock, and about how many a call holds.
const CHUNK: usize = 1024;

impl PathApi {
    /// Checks every port's paths at once.
    pub(super) async fn verify_paths(
        &self,
        request: VerifyPathsRequest,
    ) -> Result<Responses<VerifyPathsResponse>> {
        let (trace, requester) = (context::current(), self.namer.requester());
        let filter = self.filter(request.filter.unwrap_or_default()).await?;
        let permit = self.verifications.clone().try_acquire_owned().map_err(|_| {
            let message = format!("{MAX_CALLS} verifications are running already");
            failure(PathReason::TooManyVerifications, message, &[])
        })?;
        let (filter, mut expected, mut streams) = (Arc::new(filter), 0, Vec::new());
        for port in filter.ports(&self.control.engines) {
            let chunks = || matching(port.clone(), filter.clone());
            expected += chunks().fold(0, async |count, paths| count + paths.len()).await;
            let (chunks, layers) = (chunks(), self.control.layers());
            let spans = Spans::new(&self.context.tracer, trace, &port, requester);
            let check =
                move |paths| check(layers.clone(), spans.clone(), port.clone(), requester, paths);
            streams.push(chunks.flat_map(check).boxed());
        }
        // Paths may come and go meanwhile, so the total is exact only in the last response (`None`).
        let batches = stream::iter([Vec::new()]).chain(stream::select_all(streams));
        let mut given = 0;
        let responses = batches.map(Some).chain(stream::iter([None])).map(move |checks| {
            let _held = &permit;
            given += checks.as_ref().map_or(0, Vec::len);
            let total_size =
                convert::count(if checks.is_some() { expected.max(given) } else { given });
            Ok(VerifyPathsResponse { checks: checks.unwrap_or_default(), total_size })
        });
        Ok(until_stopping(&self.context.stopping, responses))
    }
}

/// Reads the cache lazily, in chunks. A corrected path keeps its position, so it appears once.
fn matching(port: Port, filter: Arc<Filter>) -> impl Stream<Item = Vec<CachedPath>> {
    stream::unfold((port, filter, Some(0)), |(port, filter, mut next)| async move {
        let mut found = Vec::new();
        while let Some(start) = next.filter(|_| found.len() < CHUNK) {
            let paths;
            (paths, next) = port.cached_paths(start, CHUNK);
            found.extend(paths.into_iter().filter(|path| filter.matches(path)));
            yield_now().await;
        }
        (!found.is_empty()).then_some((found, (port, filter, next)))
    })
}

fn check(
    layers: watch::Receiver<Layers>,
    spans: Option<Arc<Spans>>,
    port: Port,
    requester: Requester,
    paths: Vec<CachedPath>,
) -> impl Stream<Item = Vec<PathCheck>> + use<> {
    let source = port.clone();
    let work = paths.into_iter().map(move |cached| {
        let span = spans.as_ref().map(|spans| spans.begin(cached.query.destination));
        let (port, answer) = (source.clone(), source.ask_sa(requester, cached.query));
        let check = async move {
            let mut resolution = answer.await;
            // The host may have moved to another LID, so ask again by GID.
            if let (Err(PathError::NoPath), Destination::Lid(_)) =
                (&resolution.result, cached.query.destination)
            {
                let mut by_gid = cached.query;
                by_gid.destination = Destination::Gid(cached.path.destination_gid);
                resolution = port.ask_sa(requester, by_gid).await;
            }
            if let Some(span) = span {
                span.end(&resolution);
            }
            compare(&port, &cached, &resolution)
        };
        Started::Waiting(check.boxed())
    });
    batches(port, layers, work).filter(|checks| std::future::ready(!checks.is_empty()))
}

fn compare(port: &Port, cached: &CachedPath, resolution: &Resolution) -> PathCheck {
    let verdict = match &resolution.result {
        Ok(path) if *path == cached.path => PathVerdict::Confirmed,
        Ok(_) => PathVerdict::Changed,
        Err(PathError::NoPath) => PathVerdict::Gone,
        Err(_) => PathVerdict::Unchecked,
    };
    PathCheck {
        cached: Some(convert::cached(port, cached)),
        verdict: verdict.into(),
        outcome: Some(match &resolution.result {
            Ok(path) => Outcome::Path(convert::path(path)),
            Err(error) => Outcome::Failure(convert::failure(error)),
        }),
    }
}
