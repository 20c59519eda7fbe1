//! One request, from its arrival to its reply. A cached path needs no allocated future and no
//! timer.

use std::{
    cell::OnceCell,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Waker, ready},
    time::Duration,
};

use futures_util::{
    FutureExt,
    future::{BoxFuture, Either},
};
use tokio::time::{Instant, sleep};
use weft_protocol::acm::{Address, Counter, Mode, PathRequest, Reply, Request, Status, Target};

use super::{
    accept::user,
    endpoints::Ports,
    lock,
    service::{Bypass, Plan, Service},
    stats::ResolveRecord,
};
use crate::sa::{Answer, PathQuery, Port, Requester, Resolution, Resolve};

/// The ports, read once for all requests that arrive together.
#[derive(Default)]
pub(super) struct PortSnapshot(OnceCell<Ports>);

/// A request in progress. It has no deadline of its own: its owner calls [`Job::give_up`].
pub(super) struct Job {
    service: Arc<Service>,
    pub started: Instant,
    /// Only a RESOLVE request has one.
    record: Option<ResolveRecord>,
    stage: Stage,
}

enum Stage {
    /// Waiting for the node's interfaces, or for an address lookup.
    Planning {
        plan: BoxFuture<'static, Result<Plan, Status>>,
        requester: Requester,
        mode: Mode,
    },
    /// Waiting for the path.
    Finding {
        path: Either<Resolve, BoxFuture<'static, Resolution>>,
        source: Option<Address>,
        to_confirm: Option<Box<PathRequest>>,
    },
    /// Serving a PERF_QUERY or an EP_QUERY.
    Reporting(BoxFuture<'static, Result<Reply, Status>>),
    Ended(Result<Reply, Status>),
}

impl Job {
    pub(super) fn start(
        service: &Arc<Service>,
        snapshot: &PortSnapshot,
        requester: Requester,
        request: Request,
    ) -> Self {
        let (started, mut record) = (Instant::now(), None);
        let stage = match request {
            Request::Resolve(request) => {
                lock(&service.accounting).stats.resolves += 1;
                let record = record.insert(ResolveRecord::default());
                request
                    .and_then(|(target, mode)| {
                        resolve(service, snapshot, requester, target, mode, record)
                    })
                    .unwrap_or_else(|status| Stage::Ended(Err(status)))
            }
            Request::Counters(scope) => {
                lock(&service.accounting).stats.perf_queries += 1;
                Stage::Reporting(service.clone().counters(scope).boxed())
            }
            Request::Endpoint { index, port_number } => {
                lock(&service.accounting).stats.endpoint_queries += 1;
                Stage::Reporting(service.clone().describe_endpoint(index, port_number).boxed())
            }
            Request::Invalid => {
                lock(&service.accounting).stats.invalid_requests += 1;
                Stage::Ended(Err(Status::Invalid))
            }
        };
        Self { service: service.clone(), started, record, stage }
    }

    pub(super) fn give_up(self, status: Status) -> Reply {
        self.end(Err(status))
    }

    fn advance(&mut self, context: &mut Context<'_>) -> Poll<Result<Reply, Status>> {
        loop {
            match &mut self.stage {
                Stage::Planning { plan, requester, mode } => {
                    let plan = ready!(plan.poll_unpin(context))?;
                    let record = self.record.get_or_insert_default();
                    self.stage = find(&self.service, plan, *requester, *mode, record);
                }
                Stage::Finding { path, source, to_confirm } => {
                    let resolution = ready!(path.poll_unpin(context));
                    self.record.get_or_insert_default().route = match resolution.answer {
                        Answer::Cache | Answer::Stale => Some(Counter::RouteCache),
                        Answer::Shared => None,
                        _ => Some(Counter::RouteQuery),
                    };
                    let path = resolution.result?;
                    if to_confirm.as_ref().is_some_and(|request| !request.is_confirmed_by(&path)) {
                        return Poll::Ready(Err(Status::NoData));
                    }
                    return Poll::Ready(Ok(Reply::Path { path, source: source.take() }));
                }
                Stage::Reporting(report) => return report.poll_unpin(context),
                Stage::Ended(result) => return Poll::Ready(result.clone()),
            }
        }
    }

    fn end(&self, result: Result<Reply, Status>) -> Reply {
        if let Some(record) = &self.record {
            let (failure, took) = (result.as_ref().err().copied(), self.started.elapsed());
            lock(&self.service.accounting).count_resolve(record, failure, took);
        }
        result.unwrap_or_else(Reply::Failure)
    }
}

impl Future for Job {
    type Output = Reply;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Reply> {
        self.advance(context).map(|result| self.end(result))
    }
}

fn resolve(
    service: &Arc<Service>,
    snapshot: &PortSnapshot,
    requester: Requester,
    target: Target,
    mode: Mode,
    record: &mut ResolveRecord,
) -> Result<Stage, Status> {
    let plan = match target {
        Target::Path(request) => {
            let ports = snapshot.0.get_or_init(|| service.ports());
            let endpoint = ports.endpoint_for(&request).ok_or(Status::SourceAddress)?;
            if request.pkey().is_some() || endpoint.is_only_partition() {
                let plan = Plan::for_path(endpoint, &request, mode);
                return Ok(find(service, plan, requester, mode, record));
            }
            let endpoint = service.clone().usual_partition(endpoint);
            async move { Ok(Plan::for_path(endpoint.await, &request, mode)) }.boxed()
        }
        Target::Address { source, destination } => {
            let mut plan = service.clone().plan_address(source, destination).boxed();
            if let Poll::Ready(plan) = plan.poll_unpin(&mut Context::from_waker(Waker::noop())) {
                record.address = plan.is_ok().then_some(Counter::AddressCache);
                return Ok(find(service, plan?, requester, mode, record));
            }
            record.address = Some(Counter::AddressQuery);
            if mode == Mode::NoDelay {
                service.finish_in_background(requester, plan);
                return Err(Status::NoData);
            }
            plan
        }
    };
    Ok(Stage::Planning { plan, requester, mode })
}

fn find(
    service: &Service,
    plan: Plan,
    requester: Requester,
    mode: Mode,
    record: &mut ResolveRecord,
) -> Stage {
    let bypass = (mode == Mode::QuerySa).then(|| service.admit_bypass(requester, &plan));
    let Plan { endpoint, query, chosen_source: source, to_confirm } = plan;
    let port = &record.endpoint.insert(endpoint).port;
    record.route = Some(Counter::RouteQuery);
    if mode != Mode::NoDelay {
        let path = match bypass {
            None => match port.resolve_limited(requester, user(requester), query) {
                Ok(path) => Either::Left(path),
                Err(delay) => {
                    lock(&service.accounting).stats.bypasses_limited += 1;
                    if delay >= service.request_timeout() {
                        return Stage::Ended(Err(Status::TimedOut));
                    }
                    Either::Right(resolve_after(delay, port.clone(), requester, query).boxed())
                }
            },
            Some(Bypass::Needless) => Either::Left(port.resolve_for(requester, query)),
            Some(Bypass::Refused) => return Stage::Ended(Err(Status::TimedOut)),
            Some(Bypass::After(delay)) if delay.is_zero() => {
                Either::Left(port.ask_sa(requester, query))
            }
            Some(Bypass::After(delay)) => {
                let port = port.clone();
                Either::Right(sleep(delay).then(move |()| port.ask_sa(requester, query)).boxed())
            }
        };
        return Stage::Finding { path, source, to_confirm };
    }
    let cached = port.try_resolve(requester, user(requester), query);
    if cached.is_err() {
        lock(&service.accounting).stats.bypasses_limited += 1;
    }
    let Ok(Some(Resolution { result: cached, .. })) = cached else {
        return Stage::Ended(Err(Status::NoData));
    };
    record.route = Some(Counter::RouteCache);
    Stage::Ended(cached.map(|path| Reply::Path { path, source }).map_err(Status::from))
}

/// Resolves after `delay`, for a user that is over its limit of wasted queries.
async fn resolve_after(
    mut delay: Duration,
    port: Port,
    requester: Requester,
    query: PathQuery,
) -> Resolution {
    loop {
        sleep(delay).await;
        match port.resolve_limited(requester, user(requester), query) {
            Ok(path) => return path.await,
            Err(longer) => delay = longer,
        }
    }
}
