//! One ResolvePaths call.

use std::{sync::Arc, time::Duration};

use futures_util::{FutureExt, StreamExt};
use tokio::time::{Instant, timeout_at};
use weft::{
    acm::Names,
    sa::{Answer, Destination, PKey, PathQuery, Port, Requester, Resolution, Resolve, Sa},
};
use weft_base::{
    error::{Result, failure, invalid},
    grpc::stream::{Responses, until_stopping},
    telemetry::context,
    time::duration_to_proto,
};
use weft_proto::v1::{
    PathFailure, PathFailureCause, PathResult, ResolvePathsRequest, ResolvePathsResponse,
    path_result::Outcome,
};

use super::{
    PathApi, convert,
    destination::{self, Target},
    span::Spans,
    window::{Started, batches},
};
use crate::{dataplane::fields, features::paths::PathReason};

/// A short host list expands to megabytes, which a client can hold by not reading.
///
/// Limit (Paths): Destinations in all open calls.
/// Past it: `TOO_MANY_DESTINATIONS`
pub(super) const MAX_OPEN_DESTINATIONS: usize = 5 * destination::MAX_DESTINATIONS;
/// The field has 12 bits.
const MAX_QOS_CLASS: u16 = 0xfff;
/// Enough for the largest call at an SA that gives this node 30 answers a second.
///
/// Limit (Paths): Duration of a call that sets no timeout.
/// Past it: Its remaining destinations fail as timed out.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(3600);
/// Limit (Paths): A call's timeout.
/// Past it: `INVALID_ARGUMENT`
const MAX_TIMEOUT: Duration = Duration::from_secs(86_400);

/// What a request asks of each of its paths.
#[derive(Clone, Copy)]
struct Options {
    pkey: Option<PKey>,
    qos_class: u16,
    traffic_class: u8,
    service_id: u64,
    no_cache: bool,
    deadline: Instant,
}

fn read(request: &ResolvePathsRequest) -> Result<(Vec<Target>, Options)> {
    let qos_class = u16::try_from(request.qos_class).ok().filter(|&class| class <= MAX_QOS_CLASS);
    let traffic_class = u8::try_from(request.traffic_class).ok();
    let timeout = fields::duration("timeout", request.timeout, DEFAULT_TIMEOUT, MAX_TIMEOUT)?;
    let options = Options {
        pkey: request.pkey.map(PKey::try_from).transpose().map_err(|e| invalid("pkey", e))?,
        qos_class: qos_class.ok_or_else(|| invalid("qos_class", "must be from 0 to 4095"))?,
        traffic_class: traffic_class
            .ok_or_else(|| invalid("traffic_class", "must be from 0 to 255"))?,
        service_id: request.service_id,
        no_cache: request.no_cache,
        deadline: Instant::now() + timeout,
    };
    if request.destinations.is_empty() {
        return Err(invalid("destinations", "give at least one"));
    }
    Ok((destination::read("destinations", &request.destinations)?, options))
}

impl PathApi {
    pub(super) async fn resolve_paths(
        &self,
        request: ResolvePathsRequest,
    ) -> Result<Responses<ResolvePathsResponse>> {
        let (trace, requester) = (context::current(), self.namer.requester());
        let (targets, options) = read(&request)?;
        let port = self.source_port(&request.port, request.no_cache)?;
        let total_size = convert::count(targets.len());
        let room = self.destinations.clone().try_acquire_many_owned(total_size).map_err(|_| {
    let message = format!(
        "the calls under way would have over {MAX_OPEN_DESTINATIONS} destinations with this one"
    );
    failure(PathReason::TooManyDestinations, message, &[])
})?;
        let spans = Spans::new(&self.context.tracer, trace, &port, requester);
        let (names, engines) = (self.names.clone(), self.control.engines.clone());
        let (name, simulated) = (port.name().to_string(), port.is_simulated());
        let call = Arc::new(Call { port: port.clone(), requester, options, names, engines, spans });
        let work = (0..).zip(targets).map(move |(index, target)| call.start(index, target));
        let responses = batches(port, self.control.layers(), work).map(move |results| {
            let _held = &room;
            Ok(ResolvePathsResponse { results, port: name.clone(), simulated, total_size })
        });
        Ok(until_stopping(&self.context.stopping, responses))
    }
}

struct Call {
    port: Port,
    requester: Requester,
    options: Options,
    names: Names,
    engines: Sa,
    spans: Option<Arc<Spans>>,
}

impl Call {
    fn start(self: &Arc<Self>, index: u32, target: Target) -> Started<PathResult> {
        if self.options.deadline <= Instant::now() {
            return Started::Done(too_late(index, target.text));
        }
        if let Some(address) = target.address {
            return self.ask(index, target.text, address);
        }
        let mut result = self.clone().look_up(index, target).boxed();
        (&mut result).now_or_never().map_or(Started::Waiting(result), Started::Done)
    }

    async fn look_up(self: Arc<Self>, index: u32, target: Target) -> PathResult {
        let lookup = self.names.gid(&self.engines, target.name());
        match timeout_at(self.options.deadline, lookup).await {
            Ok(Ok(gid)) => match self.ask(index, target.text, Destination::Gid(gid)) {
                Started::Done(result) => result,
                Started::Waiting(result) => result.await,
            },
            Ok(Err(error)) => {
                failed(index, target.text, PathFailureCause::UnknownName, error.to_string())
            }
            Err(_) => too_late(index, target.text),
        }
    }

    fn ask(&self, index: u32, text: String, destination: Destination) -> Started<PathResult> {
        let span = self.spans.as_ref().map(|spans| spans.begin(destination));
        let finish = move |resolution: Option<Resolution>| {
            let Some(resolution) = resolution else { return too_late(index, text) };
            if let Some(span) = span {
                span.end(&resolution);
            }
            result(index, text, &resolution)
        };
        let mut resolve = self.submit(destination);
        match (&mut resolve).now_or_never() {
            Some(resolution) => Started::Done(finish(Some(resolution))),
            None => {
                let in_time = timeout_at(self.options.deadline, resolve).map(Result::ok);
                Started::Waiting(in_time.map(finish).boxed())
            }
        }
    }

    fn submit(&self, destination: Destination) -> Resolve {
        let Options { pkey, qos_class, traffic_class, service_id, no_cache, .. } = self.options;
        let mut query = PathQuery::new(destination);
        (query.pkey, query.service_id) = (pkey, service_id);
        (query.qos_class, query.traffic_class) = (qos_class, traffic_class);
        if no_cache {
            self.port.ask_sa(self.requester, query)
        } else {
            self.port.resolve_for(self.requester, query)
        }
    }
}

fn result(index: u32, destination: String, resolution: &Resolution) -> PathResult {
    let timed = |time| (resolution.answer != Answer::Cache).then(|| duration_to_proto(time));
    PathResult {
        index,
        destination,
        outcome: Some(match &resolution.result {
            Ok(path) => Outcome::Path(convert::path(path)),
            Err(error) => Outcome::Failure(convert::failure(error)),
        }),
        queue_duration: timed(resolution.queued),
        flight_duration: timed(resolution.flight),
        answer: convert::answer(resolution.answer).into(),
    }
}

fn too_late(index: u32, destination: String) -> PathResult {
    failed(index, destination, PathFailureCause::TimedOut, "the call's timeout passed".into())
}

fn failed(index: u32, destination: String, cause: PathFailureCause, message: String) -> PathResult {
    let outcome = Some(Outcome::Failure(PathFailure { cause: cause.into(), message }));
    PathResult { index, destination, outcome, ..PathResult::default() }
}
