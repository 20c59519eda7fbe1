//! What the page shows, read through the daemon's own API.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use tokio::sync::Mutex;
use tonic::{Code, Status, service::Routes};
use weft::Id;
use weft_proto::v1::{
    connection_service_client::ConnectionServiceClient,
    listener_service_client::ListenerServiceClient,
    messaging_service_client::MessagingServiceClient, node_service_client::NodeServiceClient,
    probe_service_client::ProbeServiceClient, sa_service_client::SaServiceClient, *,
};

use super::load::{Load, Recorder};
use crate::explain::explain;

/// Readers within this time share a report, so a crowd of them costs the worker no more than one.
const FRESH: Duration = Duration::from_secs(1);
const MAX_ROWS: i32 = 50;
const NEWEST_CONNECTIONS: i32 = 10;
/// These are shown too, so that traffic that goes well does not bury them.
const NEWEST_FAILURES: i32 = 5;

pub(super) struct Report {
    pub(super) time: SystemTime,
    pub(super) node: Node,
    pub(super) listeners: Vec<Listener>,
    /// Newest first.
    pub(super) connections: Vec<ExplainConnectionResponse>,
    pub(super) sa_ports: Vec<SaPort>,
    /// By port, oldest first.
    pub(super) sa_loads: BTreeMap<String, Vec<Load>>,
    pub(super) peers: Vec<Peer>,
    pub(super) mesh: Option<GetProbeResultsResponse>,
}

impl Report {
    /// The newest connection that failed, or else the newest.
    pub(super) fn most_telling(&self) -> Option<&ExplainConnectionResponse> {
        let failed = |explained: &&ExplainConnectionResponse| {
            explained.connection.as_ref().is_some_and(|it| it.state() == ConnectionState::Failed)
        };
        self.connections.iter().find(failed).or(self.connections.first())
    }
}

pub(super) struct Reporter {
    api: Routes,
    recorder: Recorder,
    last: Mutex<Option<(Instant, Arc<Report>)>>,
}

impl Reporter {
    pub(super) fn new(api: Routes, recorder: Recorder) -> Self {
        Self { api, recorder, last: Mutex::default() }
    }

    pub(super) async fn report(&self) -> Result<Arc<Report>, Status> {
        let mut last = self.last.lock().await;
        if let Some((_, report)) = last.as_ref().filter(|(made, _)| made.elapsed() < FRESH) {
            return Ok(report.clone());
        }
        let report = Arc::new(self.read().await?);
        *last = Some((Instant::now(), report.clone()));
        Ok(report)
    }

    pub(super) async fn explain(&self, id: Id) -> Result<ExplainConnectionResponse, Status> {
        let request = ExplainConnectionRequest { id: id.to_string() };
        Ok(ConnectionServiceClient::new(self.api()).explain_connection(request).await?.into_inner())
    }

    async fn read(&self) -> Result<Report, Status> {
        let node = NodeServiceClient::new(self.api()).get_node(GetNodeRequest {}).await?;
        let node = node.into_inner().node.unwrap_or_default();
        let request = ListListenersRequest { page_size: MAX_ROWS, ..Default::default() };
        let listeners = ListenerServiceClient::new(self.api()).list_listeners(request).await?;
        let sa = SaServiceClient::new(self.api()).list_sa_ports(ListSaPortsRequest {}).await?;
        let mut peers = Vec::new();
        if node.messaging.is_some() {
            let request = ListPeersRequest { page_size: MAX_ROWS, ..Default::default() };
            let page = MessagingServiceClient::new(self.api()).list_peers(request).await?;
            peers = page.into_inner().peers;
        }
        let mesh = match ProbeServiceClient::new(self.api())
            .get_probe_results(GetProbeResultsRequest {})
            .await
        {
            Err(off) if off.code() == Code::FailedPrecondition => None,
            results => Some(results?.into_inner()),
        };
        let failed = self.connections(NEWEST_FAILURES, &[ConnectionState::Failed]).await?;
        let newest = self.connections(NEWEST_CONNECTIONS, &[]).await?;
        let by_id: BTreeMap<Option<Id>, _> =
            failed.into_iter().chain(newest).map(|it| (it.id.parse().ok(), it)).collect();
        let time = SystemTime::now();
        Ok(Report {
            time,
            node,
            listeners: listeners.into_inner().listeners,
            connections: by_id.into_values().rev().map(|it| explain(it, time)).collect(),
            sa_ports: sa.into_inner().ports,
            sa_loads: self.recorder.loads(),
            peers,
            mesh,
        })
    }

    async fn connections(
        &self,
        page_size: i32,
        states: &[ConnectionState],
    ) -> Result<Vec<Connection>, Status> {
        let states = states.iter().map(|&state| state.into()).collect();
        let request = ListConnectionsRequest { page_size, states, ..Default::default() };
        let page = ConnectionServiceClient::new(self.api()).list_connections(request).await?;
        Ok(page.into_inner().connections)
    }

    fn api(&self) -> Routes {
        self.api.clone()
    }
}
