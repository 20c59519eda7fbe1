//! VerifyPaths: compares cached paths with the SA's answers.

use std::sync::Arc;

use futures_util::{FutureExt, Stream, StreamExt, stream};
use tokio::{sync::OwnedSemaphorePermit, task::yield_now};
use tonic::Status;
use weft::sa::{CachedPath, PathError, Port, Requester, Resolution};
use weft_proto::v1::{PathCheck, PathVerdict, VerifyPathsResponse, path_check::Outcome};

use super::{
    convert,
    span::Spans,
    window::{Started, batches},
};
use crate::sa::{Filter, SaControl};

/// Each call holds a copy of the paths that it has yet to check.
pub(super) const MAX_CALLS: usize = 4;
/// How many paths are copied in one hold of a port's lock.
const CHUNK: usize = 1024;

/// Checks every port's paths at once. `place` is given back when the call ends.
pub(super) async fn run(
    control: &SaControl,
    filter: &Filter,
    requester: Requester,
    spans: impl Fn(&Port) -> Option<Arc<Spans>>,
    place: OwnedSemaphorePermit,
) -> stream::BoxStream<'static, Result<VerifyPathsResponse, Status>> {
    let (mut total, mut streams) = (0, Vec::new());
    for port in filter.ports(&control.engines) {
        let paths = matching(&port, filter).await;
        total += paths.len();
        streams.push(check(control, spans(&port), port, requester, paths).boxed());
    }
    let total_size = convert::count(total);
    let responses =
        stream::iter([Vec::new()]).chain(stream::select_all(streams)).map(move |checks| {
            let _held = &place;
            Ok(VerifyPathsResponse { checks, total_size })
        });
    responses.boxed()
}

/// A copy, since corrections move paths about in the cache.
async fn matching(port: &Port, filter: &Filter) -> Vec<CachedPath> {
    let (mut found, mut next) = (Vec::new(), Some(0));
    while let Some(start) = next {
        let paths;
        (paths, next) = port.cached_paths(start, CHUNK);
        found.extend(paths.into_iter().filter(|path| filter.matches(path)));
        yield_now().await;
    }
    found
}

fn check(
    control: &SaControl,
    spans: Option<Arc<Spans>>,
    port: Port,
    requester: Requester,
    paths: Vec<CachedPath>,
) -> impl Stream<Item = Vec<PathCheck>> + use<> {
    let source = port.clone();
    let work = paths.into_iter().map(move |cached| {
        let span = spans.as_ref().map(|spans| spans.begin(cached.query.destination));
        let (port, answer) = (source.clone(), source.ask_sa(requester, cached.query));
        let check = answer.map(move |resolution| {
            if let Some(span) = span {
                span.end(&resolution);
            }
            compare(&port, &cached, &resolution)
        });
        Started::Waiting(check.boxed())
    });
    batches(port, control.layers(), work).filter(|checks| std::future::ready(!checks.is_empty()))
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
