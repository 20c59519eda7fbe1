//! The state that all clients share, and the mapping from requests to path queries.

use std::{
    net::IpAddr,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use tokio::{
    sync::{Semaphore, watch},
    time::timeout,
};
use weft_protocol::acm::{Address, BypassLimiter, Mode, PathRequest, PerfScope, Reply, Status};

use super::{
    Limits, Names,
    accept::user,
    endpoints::{Endpoint, NodeAddresses, Ports},
    lock,
    stats::Accounting,
};
use crate::sa::{Destination, Lid, PathQuery, Port, Requester};

/// Limit (ibacm): Background address lookups for NODELAY requests.
/// Past it: No more are started.
const MAX_BACKGROUND_LOOKUPS: usize = 4096;
/// Reading the node's interfaces takes a millisecond, unless a driver holds the kernel's lock.
const WARM_UP_TIMEOUT: Duration = Duration::from_secs(1);
/// For a user over its bypass limit, a cached answer this recent is served instead. `ib_acme -v`
/// verifies each path just after it has asked for it.
const RECENT_ANSWER: Duration = Duration::from_secs(1);

/// How to serve a request to bypass the cache.
pub(super) enum Bypass {
    After(Duration),
    /// The cache has a recent answer, which is served instead.
    Needless,
    /// The rate limit would delay it past its timeout.
    Refused,
}

pub(super) struct Service {
    ports: Box<dyn Fn() -> Vec<Port> + Send + Sync>,
    names: Names,
    background_lookups: Arc<Semaphore>,
    bypasses: Mutex<BypassLimiter>,
    pub closing: watch::Sender<bool>,
    pub limits: Mutex<Limits>,
    pub accounting: Mutex<Accounting>,
}

/// A path query, and the endpoint whose cache it goes to.
pub(super) struct Plan {
    pub endpoint: Endpoint,
    pub query: PathQuery,
    /// The source address, if the client left it to the server.
    pub chosen_source: Option<Address>,
    /// For a request to verify a path: the fields that the client knows.
    pub to_confirm: Option<Box<PathRequest>>,
}

impl Plan {
    fn new(endpoint: Endpoint, destination: Destination, chosen_source: Option<Address>) -> Self {
        let mut query = PathQuery::new(destination);
        query.pkey = Some(endpoint.pkey);
        Self { endpoint, query, chosen_source, to_confirm: None }
    }

    pub(super) fn for_path(endpoint: Endpoint, request: &PathRequest, mode: Mode) -> Self {
        let (known, base_lid) = (&request.known, endpoint.local.lid);
        let mut plan = Self::new(endpoint, request.destination, None);
        plan.query.source_lid =
            Some(known.source_lid).filter(|&lid| lid != Lid(0) && lid != base_lid);
        plan.query.qos_class = known.qos_class;
        plan.query.traffic_class = known.traffic_class;
        plan.query.service_id = known.service_id;
        plan.to_confirm = (mode == Mode::QuerySa).then(|| Box::new(*request));
        plan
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
            background_lookups: Arc::new(Semaphore::new(MAX_BACKGROUND_LOOKUPS)),
            bypasses: Mutex::default(),
            closing: watch::Sender::new(false),
            limits: Mutex::new(limits),
            accounting: Mutex::default(),
        }
    }

    /// Ready once the server is closing.
    pub(super) async fn closing(&self) {
        let _ = self.closing.subscribe().wait_for(|&closing| closing).await;
    }

    /// How long a request may wait for its answer, and how long a client may leave an answer
    /// unread.
    pub(super) fn request_timeout(&self) -> Duration {
        lock(&self.limits).timeout
    }

    pub(super) fn admit_bypass(&self, requester: Requester, plan: &Plan) -> Bypass {
        let (now, mut limiter) = (Instant::now(), lock(&self.bypasses));
        let delay = limiter.delay(now, user(requester));
        if !delay.is_zero() {
            lock(&self.accounting).stats.bypasses_limited += 1;
            let cached = plan.endpoint.port.peek(&plan.query);
            if cached.is_some_and(|cached| !cached.due && cached.age < RECENT_ANSWER) {
                return Bypass::Needless;
            } else if delay >= self.request_timeout() {
                return Bypass::Refused;
            }
        }
        limiter.take(now, user(requester));
        Bypass::After(delay)
    }

    /// Reads the interfaces in advance, so that the first NODELAY request does not fail.
    pub(super) async fn warm_up(&self) {
        let _ = timeout(WARM_UP_TIMEOUT, self.names.interfaces()).await;
    }

    /// Continues a lookup in the background, so that the client's next try finds the path cached.
    pub(super) fn finish_in_background(
        &self,
        requester: Requester,
        planning: impl Future<Output = Result<Plan, Status>> + Send + 'static,
    ) {
        let Ok(room) = self.background_lookups.clone().try_acquire_owned() else { return };
        let planning = timeout(self.request_timeout(), planning);
        tokio::spawn(async move {
            if let Ok(Ok(plan)) = planning.await {
                let _ = plan.endpoint.port.try_resolve(requester, user(requester), plan.query);
            }
            drop(room);
        });
    }

    /// Chooses the partition for a path request that names none, on a port that has several.
    pub(super) async fn usual_partition(self: Arc<Self>, endpoint: Endpoint) -> Endpoint {
        self.node().await.and_then(|node| node.last_named_partition(&endpoint)).unwrap_or(endpoint)
    }

    pub(super) async fn plan_address(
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

    /// Chooses a source for `to`. It must be of the same address family, because librdmacm reads
    /// one from the reply without checking that it is there.
    async fn source_towards(
        &self,
        node: &NodeAddresses,
        to: IpAddr,
    ) -> Option<(Endpoint, Option<Address>)> {
        let source = match self.names.route_source(to).await {
            Some(ip) => Address::Ip(ip),
            None => {
                // The address file's addresses have no routes, and can reach whatever the hosts
                // file lists.
                node.tables.hosts.gid(&Address::Ip(to))?;
                let alike =
                    |own: &Address| matches!(own, Address::Ip(ip) if ip.is_ipv4() == to.is_ipv4());
                node.addresses(alike).next()?.0
            }
        };
        Some((node.endpoint_at(&source)?, Some(source)))
    }

    pub(super) async fn counters(self: Arc<Self>, scope: PerfScope) -> Result<Reply, Status> {
        let endpoint = match scope {
            PerfScope::Server => return Ok(Reply::Counters(lock(&self.accounting).server)),
            PerfScope::Index(index) => self.node().await.and_then(|n| nth(n.endpoints(), index)),
            PerfScope::Address(own) => self.node().await.and_then(|node| node.endpoint_at(&own)),
        };
        Ok(Reply::Counters(*lock(&self.accounting).of(&endpoint.ok_or(Status::SourceAddress)?)))
    }

    pub(super) async fn describe_endpoint(
        self: Arc<Self>,
        index: u8,
        port_number: Option<u8>,
    ) -> Result<Reply, Status> {
        let node = self.node().await.ok_or(Status::Invalid)?;
        let mut endpoints = node.endpoints();
        endpoints.retain(|own| port_number.is_none_or(|number| own.port.name().number == number));
        Ok(Reply::Endpoint(node.describe(&nth(endpoints, index).ok_or(Status::Invalid)?)))
    }

    pub(super) fn ports(&self) -> Ports {
        Ports::new((self.ports)())
    }

    async fn node(&self) -> Option<NodeAddresses> {
        self.names.node((self.ports)()).await
    }
}

/// Clients count endpoints from 1.
fn nth(endpoints: Vec<Endpoint>, index: u8) -> Option<Endpoint> {
    endpoints.into_iter().nth(usize::from(index).checked_sub(1)?)
}
