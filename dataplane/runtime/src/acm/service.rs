//! Answers requests.

use std::{
    net::IpAddr,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::FutureExt;
use tokio::{
    sync::{Semaphore, watch},
    time::{Instant, timeout, timeout_at},
};
use weft_protocol::acm::{
    Address, Counter, Mode, PathRequest, PerfScope, Reply, Request, Status, Target,
};

use super::{
    Limits, Names,
    endpoints::{Endpoint, Node, Ports},
    lock,
    stats::{Ledger, Trace},
    wakefulness::Wakefulness,
};
use crate::sa::{Answer, Destination, Lid, PathQuery, PathRecord, Port, Requester};

/// How many address lookups may go on for clients that would not wait for them.
const MAX_UNATTENDED: usize = 4096;
/// Reading the node's interfaces takes a millisecond, unless a driver holds the kernel's lock.
const WARM_UP_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) struct Service {
    ports: Box<dyn Fn() -> Vec<Port> + Send + Sync>,
    names: Names,
    unattended: Arc<Semaphore>,
    pub closing: watch::Sender<bool>,
    pub limits: Mutex<Limits>,
    pub ledger: Mutex<Ledger>,
    pub wakefulness: Wakefulness,
}

/// What to ask of which port's cache.
struct Plan {
    endpoint: Endpoint,
    query: PathQuery,
    /// The source address, if the client left it to the server.
    chosen_source: Option<Address>,
}

impl Plan {
    fn new(endpoint: Endpoint, destination: Destination, chosen_source: Option<Address>) -> Self {
        let mut query = PathQuery::new(destination);
        query.pkey = Some(endpoint.pkey);
        Self { endpoint, query, chosen_source }
    }
}

impl Service {
    pub(super) fn new(
        ports: impl Fn() -> Vec<Port> + Send + Sync + 'static,
        names: Names,
        limits: Limits,
    ) -> Self {
        Self {
            ports: Box::new(ports),
            names,
            unattended: Arc::new(Semaphore::new(MAX_UNATTENDED)),
            closing: watch::Sender::new(false),
            limits: Mutex::new(limits),
            ledger: Mutex::default(),
            wakefulness: Wakefulness::default(),
        }
    }

    /// Ready once the server is closing.
    pub(super) async fn closing(&self) {
        let _ = self.closing.subscribe().wait_for(|&closing| closing).await;
    }

    /// Spares the first client that will not wait a failure.
    pub(super) async fn warm_up(&self) {
        let _ = timeout(WARM_UP_TIMEOUT, self.names.interfaces()).await;
    }

    /// It is ready at once if the answer is at hand, and always by the deadline.
    pub(super) async fn answer(self: &Arc<Self>, requester: Requester, request: Request) -> Reply {
        let start = Instant::now();
        let deadline = start + lock(&self.limits).timeout;
        let reply = match request {
            Request::Resolve(request) => {
                lock(&self.ledger).stats.resolves += 1;
                let mut trace = Trace::default();
                let reply = by(deadline, async {
                    let (target, mode) = request?;
                    self.resolve(requester, target, mode, &mut trace).await
                })
                .await;
                let failure = reply.as_ref().err().copied();
                lock(&self.ledger).count_resolve(&trace, failure, start.elapsed());
                reply
            }
            Request::Counters(scope) => {
                lock(&self.ledger).stats.perf_queries += 1;
                by(deadline, self.counters(scope)).await
            }
            Request::Endpoint { index, port_number } => {
                lock(&self.ledger).stats.endpoint_queries += 1;
                by(deadline, self.describe_endpoint(index, port_number)).await
            }
            Request::Invalid => {
                lock(&self.ledger).stats.invalid_requests += 1;
                Err(Status::Invalid)
            }
        };
        reply.unwrap_or_else(Reply::Failure)
    }

    async fn resolve(
        self: &Arc<Self>,
        requester: Requester,
        target: Target,
        mode: Mode,
        trace: &mut Trace,
    ) -> Result<Reply, Status> {
        let (plan, to_confirm) = match target {
            Target::Path(request) => {
                (self.plan_path(&request).await?, Some(request).filter(|_| mode == Mode::QuerySa))
            }
            Target::Address { source, destination } => {
                let mut planning = Box::pin(self.clone().plan_address(source, destination));
                if let Some(plan) = planning.as_mut().now_or_never() {
                    trace.address = plan.is_ok().then_some(Counter::AddressCache);
                    (plan?, None)
                } else {
                    trace.address = Some(Counter::AddressQuery);
                    if mode == Mode::NoDelay {
                        self.finish_unattended(requester, planning);
                        return Err(Status::NoData);
                    }
                    (planning.await?, None)
                }
            }
        };
        trace.endpoint = Some(plan.endpoint.clone());
        let path = find_path(&plan, requester, mode, trace).await?;
        if to_confirm.is_some_and(|request| !request.is_confirmed_by(&path)) {
            return Err(Status::NoData);
        }
        Ok(Reply::Path { path, source: plan.chosen_source })
    }

    /// Goes on with a lookup, so that the client's next try finds the path cached.
    fn finish_unattended(
        &self,
        requester: Requester,
        planning: impl Future<Output = Result<Plan, Status>> + Send + 'static,
    ) {
        let Ok(room) = self.unattended.clone().try_acquire_owned() else { return };
        let deadline = Instant::now() + lock(&self.limits).timeout;
        tokio::spawn(async move {
            if let Ok(plan) = by(deadline, planning).await {
                plan.endpoint.port.try_resolve(requester, plan.query);
            }
            drop(room);
        });
    }

    async fn plan_path(&self, request: &PathRequest) -> Result<Plan, Status> {
        let mut endpoint = self.ports().endpoint_for(request).ok_or(Status::SourceAddress)?;
        if request.pkey().is_none() && !endpoint.is_only_partition() {
            let named = self.node().await.and_then(|node| node.last_named_partition(&endpoint));
            endpoint = named.unwrap_or(endpoint);
        }
        let (known, base_lid) = (&request.known, endpoint.local.lid);
        let mut plan = Plan::new(endpoint, request.destination, None);
        plan.query.source_lid =
            Some(known.source_lid).filter(|&lid| lid != Lid(0) && lid != base_lid);
        plan.query.qos_class = known.qos_class;
        plan.query.traffic_class = known.traffic_class;
        plan.query.service_id = known.service_id;
        Ok(plan)
    }

    async fn plan_address(
        self: Arc<Self>,
        source: Option<Address>,
        destination: Address,
    ) -> Result<Plan, Status> {
        let node = self.node().await.ok_or(Status::SourceAddress)?;
        let own = node.endpoint_at(&destination);
        let (endpoint, chosen_source) = match (&source, &own, &destination) {
            (Some(source), ..) => node.endpoint_at(source).map(|endpoint| (endpoint, None)),
            (None, Some(own), _) => Some((own.clone(), Some(destination.clone()))),
            (None, None, Address::Ip(ip)) => self.source_towards(&node, *ip).await,
            (None, None, Address::Name(_)) => node.default_source(),
        }
        .ok_or(Status::SourceAddress)?;
        let source_ip = match source {
            Some(Address::Ip(ip)) => Some(ip),
            _ => None,
        };
        let gid = match own {
            Some(own) => own.local.gid,
            None => self.names.remote(&destination, source_ip).await.or(Err(Status::NoData))?,
        };
        Ok(Plan::new(endpoint, Destination::Gid(gid), chosen_source))
    }

    /// The source must be an address of the destination's family: librdmacm reads one from a reply
    /// without checking that it is there.
    async fn source_towards(&self, node: &Node, to: IpAddr) -> Option<(Endpoint, Option<Address>)> {
        let source = match self.names.route_source(to).await {
            Some(ip) => Address::Ip(ip),
            None => {
                // The address file's addresses have no routes, and reach what the hosts file lists.
                node.tables.hosts.gid(&Address::Ip(to))?;
                let alike =
                    |own: &Address| matches!(own, Address::Ip(ip) if ip.is_ipv4() == to.is_ipv4());
                node.addresses(alike).next()?.0
            }
        };
        Some((node.endpoint_at(&source)?, Some(source)))
    }

    async fn counters(&self, scope: PerfScope) -> Result<Reply, Status> {
        let endpoint = match scope {
            PerfScope::Server => return Ok(Reply::Counters(lock(&self.ledger).server)),
            PerfScope::Index(index) => self.node().await.and_then(|n| nth(n.endpoints(), index)),
            PerfScope::Address(own) => self.node().await.and_then(|node| node.endpoint_at(&own)),
        };
        Ok(Reply::Counters(*lock(&self.ledger).of(&endpoint.ok_or(Status::SourceAddress)?)))
    }

    async fn describe_endpoint(&self, index: u8, port_number: Option<u8>) -> Result<Reply, Status> {
        let node = self.node().await.ok_or(Status::Invalid)?;
        let mut endpoints = node.endpoints();
        endpoints.retain(|own| port_number.is_none_or(|number| own.port.name().number == number));
        Ok(Reply::Endpoint(node.describe(&nth(endpoints, index).ok_or(Status::Invalid)?)))
    }

    fn ports(&self) -> Ports {
        Ports::new((self.ports)())
    }

    async fn node(&self) -> Option<Node> {
        self.names.node((self.ports)()).await
    }
}

async fn find_path(
    Plan { endpoint: Endpoint { port, .. }, query, .. }: &Plan,
    requester: Requester,
    mode: Mode,
    trace: &mut Trace,
) -> Result<PathRecord, Status> {
    trace.route = Some(Counter::RouteQuery);
    let (result, answer) = if mode == Mode::NoDelay {
        (port.try_resolve(requester, *query).ok_or(Status::NoData)?, Answer::Cache)
    } else {
        let lookup = if mode == Mode::QuerySa { Port::ask_sa } else { Port::resolve_for };
        let resolution = lookup(port, requester, *query).await;
        (resolution.result, resolution.answer)
    };
    match answer {
        Answer::Cache => trace.route = Some(Counter::RouteCache),
        Answer::Shared => trace.route = None,
        _ => {}
    }
    Ok(result?)
}

async fn by<T>(
    deadline: Instant,
    work: impl Future<Output = Result<T, Status>>,
) -> Result<T, Status> {
    timeout_at(deadline, work).await.unwrap_or(Err(Status::TimedOut))
}

/// Clients count endpoints from 1.
fn nth(endpoints: Vec<Endpoint>, index: u8) -> Option<Endpoint> {
    endpoints.into_iter().nth(usize::from(index).checked_sub(1)?)
}
