//! Tests of the way to a peer, on request and after a failure. This gathers the facts, and
//! `weft_diagnosis::path` draws the conclusion.

mod automatic;
mod datagrams;
mod directory;
mod inquiry;
mod network;
mod outages;
mod rail;
mod reliable;
mod responder;
mod run;
mod table;

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use prometheus::IntCounterVec;
use tokio::sync::Semaphore;
use weft::{Address, sa::Sa};
use weft_base::{
    calls,
    error::{Result, failure, invalid, required},
    feature::{Context, Feature},
    metrics, reasons,
    reference::Reference,
};
use weft_client::host::Host;
use weft_diagnosis::{Id, path};
use weft_host::sysfs::Sysfs;
use weft_proto::v1::{
    DiagnosePathRequest, DiagnosePathResponse, Diagnosis, GetNetworkRequest, GetNetworkResponse,
    NetworkFacts,
};

use self::{
    automatic::Schedule,
    directory::Directory,
    inquiry::Inquiries,
    network::Network,
    outages::Outages,
    run::{Peer, Test},
};
use crate::{
    dataplane::{Dataplane, address},
    features::messaging::{Messaging, errors::call_error},
};

pub(crate) use self::network::{PortHistory, hardware_address, routable};

pub(crate) use self::table::Known;

/// Each takes a few sockets and a thread, on both nodes.
///
/// Limit (Tests of a path): Concurrent `diagnose` calls.
/// Past it: `TOO_MANY_DIAGNOSES`
const MAX_RUNNING: usize = 4;

pub(crate) const REFERENCE: Reference = Reference {
    title: "Tests of a path",
    calls: Diagnoser::rules,
    metrics: &[METRICS],
    reasons: DiagnoseReason::ALL,
    ..Reference::EMPTY
};

reasons! {
    enum DiagnoseReason {
        /// Four tests of a path are running already.
        TooManyDiagnoses = "TOO_MANY_DIAGNOSES", ResourceExhausted;
        /// The node's RDMA devices did not answer in time.
        DevicesUnread = "DEVICES_UNREAD", Unavailable;
    }
}

metrics! {
    /// Tests of a path that weftd ran by itself, by the id of their diagnosis. It is `skipped` for
    /// one that found no room.
    PATH_TESTS: counter "weft_path_tests_total" [diagnosis];
}

/// What the feature is given.
pub(crate) struct Parts {
    pub(crate) dataplane: Dataplane,
    pub(crate) messaging: Messaging,
    pub(crate) sa: Sa,
    pub(crate) sysfs: Sysfs,
    /// Whether a port has worked, in this run or an earlier one.
    pub(crate) history: Arc<dyn PortHistory>,
}

/// Cheap to clone.
#[derive(Clone)]
pub(crate) struct Diagnoser(Arc<Shared>);

struct Shared {
    context: Context,
    dataplane: Dataplane,
    messaging: Messaging,
    sa: Sa,
    network: Network,
    outages: Outages,
    directory: Directory,
    inquiries: Inquiries,
    schedule: Schedule,
    requested: Semaphore,
    tests: IntCounterVec,
}

impl Diagnoser {
    pub(crate) fn start(context: &Context, parts: Parts) -> anyhow::Result<(Self, Feature)> {
        let Parts { dataplane, messaging, sa, sysfs, history } = parts;
        let ids = Id::ALL.iter().map(|it| it.name()).filter(|it| !it.starts_with("job."));
        let outcomes = ids.chain(["skipped"]);
        let outages = Outages::new(messaging.probe_interfaces());
        let this = Self(Arc::new(Shared {
            context: context.clone(),
            network: Network::start(&messaging, outages.clone(), sysfs, history),
            outages,
            directory: Directory::default(),
            inquiries: Inquiries::new(messaging.clone()),
            schedule: Schedule::default(),
            requested: Semaphore::new(MAX_RUNNING),
            tests: context.metrics.counters(PATH_TESTS, outcomes.map(|it| [it]))?,
            dataplane,
            messaging,
            sa,
        }));
        table::expect_writes(&context.store);
        if this.0.messaging.require().is_ok() {
            tokio::spawn(this.0.directory.clone().follow(this.0.messaging.clone()));
            tokio::spawn(responder::serve(this.clone()));
        }
        Ok((this.clone(), Feature { api: Some(this.into_api()), ..Feature::default() }))
    }

    pub(crate) fn node(&self) -> &str {
        &self.0.messaging.name
    }

    /// The links and addresses that have been lost `within` this time. It can block.
    pub(crate) fn losses(&self, within: Duration) -> outages::Losses {
        self.0.outages.losses(within)
    }

    /// The name of the peer that has an address.
    pub(crate) fn name_at(&self, ip: std::net::IpAddr) -> Option<Arc<str>> {
        self.0.directory.name_at(ip).filter(|_| !ip.is_loopback())
    }

    /// This node's ports and interfaces. `None` if a device does not answer.
    pub(crate) async fn network(&self) -> Option<NetworkFacts> {
        self.0.network.facts(&[]).await
    }

    async fn get_network(&self, _: GetNetworkRequest) -> Result<GetNetworkResponse> {
        let late =
            || failure(DiagnoseReason::DevicesUnread, "a device did not answer in time", &[]);
        Ok(GetNetworkResponse { network: Some(self.network().await.ok_or_else(late)?) })
    }

    /// Why a peer's messages get no answer, if a test shows that.
    pub(crate) async fn cause_of_silence(&self, peer: &str) -> Option<Diagnosis> {
        let request = DiagnosePathRequest { peer: peer.into(), ..Default::default() };
        path::cause_of_silence(&self.diagnose_path(request).await.ok()?.report?)
    }

    /// A name that is no peer's is a host's.
    async fn find(&self, text: String) -> Result<Peer> {
        let (messaging, name) = (&self.0.messaging, text.clone());
        messaging.look_up_declared(&text).await?;
        let (known, own) = messaging.call(move |it| (it.peer(&name), it.address())).await?;
        if let Some(peer) = known {
            return Ok(Peer { name: Some(peer.name), address: peer.address });
        }
        if text == self.node() {
            return Err(invalid("peer", "is this node itself"));
        }
        let mut host = Host::parse(&text).map_err(|problem| invalid("peer", problem))?;
        host.port.get_or_insert(own.port());
        let address = address::resolve("peer", &host.to_string()).await?;
        let checked = messaging.call(move |it| it.check_peer_address(&address)).await?;
        let address = checked.map_err(|error| call_error(&text, error))?;
        let is_wildcard = own.ip().is_unspecified() && own.port() == address.port();
        if Address::from(address) == own || is_wildcard && network::is_own(address.ip()).await {
            return Err(invalid("peer", "is this node itself"));
        }
        Ok(Peer { name: self.0.directory.at(messaging, address).await, address })
    }
}

calls! {
    impl diagnosis_service_server::{DiagnosisService, DiagnosisServiceServer} for Diagnoser;

    // Needs `data`: it sends packets to any address, under the cluster key.
    diagnose_path(DiagnosePathRequest) -> DiagnosePathResponse: Data, audit |it| Some(it.peer.clone());
    get_network(GetNetworkRequest) -> GetNetworkResponse: View;
}

impl Diagnoser {
    async fn diagnose_path(&self, request: DiagnosePathRequest) -> Result<DiagnosePathResponse> {
        self.0.messaging.require()?;
        let peer = required("peer", request.peer.trim().into())?;
        let _permit = self.0.requested.try_acquire().map_err(|_| {
            let message = format!("this node is already running {MAX_RUNNING} tests of a path");
            failure(DiagnoseReason::TooManyDiagnoses, message, &[])
        })?;
        let port = request.port.trim();
        if !port.is_empty() {
            network::check_rail(&self.network().await.unwrap_or_default(), port)?;
        }
        let peer = self.find(peer).await?;
        let test = Test { diagnoser: self, address: None, port, start_time: SystemTime::now() };
        let report = test.run(Some(peer)).await;
        let (diagnosis, steps) = (path::diagnose(&report), path::steps(&report));
        Ok(DiagnosePathResponse { diagnosis: Some(diagnosis), steps, report: Some(report) })
    }
}
