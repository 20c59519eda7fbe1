//! NodeService: the daemon itself, and its events.

mod backup;
mod events;

use std::{
    net::SocketAddr,
    ops::RangeInclusive,
    time::{Duration, SystemTime},
};

use weft_base::{
    VERSION, calls,
    error::Result,
    feature::Context,
    grpc::pagination::Page,
    reference::Reference,
    time::{duration_from_proto, time_from_proto, timestamp},
};
use weft_proto::v1::{
    self, BackUpDatabaseRequest, BackUpDatabaseResponse, DiagnoseRequest, DiagnoseResponse,
    GetNodeRequest, GetNodeResponse, ListAuditRecordsRequest, ListAuditRecordsResponse,
    ListEventsRequest, ListEventsResponse, WatchEventsRequest, WatchEventsResponse,
};

use self::events::event_to_proto;
use crate::{
    dataplane::{Dataplane, fields::text},
    features::{
        doctor::{self, Doctor},
        messaging::Messaging,
        ports::{Description, Ports},
    },
};

const DIAGNOSE_TIMEOUT: RangeInclusive<Duration> =
    Duration::from_millis(100)..=Duration::from_secs(60);

pub(crate) const REFERENCE: Reference =
    Reference { title: "The node", calls: NodeApi::rules, ..Reference::EMPTY };

pub(crate) struct NodeApi {
    pub(crate) context: Context,
    pub(crate) dataplane: Dataplane,
    pub(crate) messaging: Messaging,
    pub(crate) ports: Ports,
    pub(crate) doctor: Doctor,
    pub(crate) start_time: SystemTime,
    pub(crate) grpc_addresses: Vec<String>,
    pub(crate) http_address: Option<SocketAddr>,
}

calls! {
    impl node_service_server::{NodeService, NodeServiceServer} for NodeApi;

    get_node(GetNodeRequest) -> GetNodeResponse: View;
    diagnose(DiagnoseRequest) -> DiagnoseResponse: View;
    list_events(ListEventsRequest) -> ListEventsResponse: View;
    watch_events(WatchEventsRequest) -> WatchEventsResponse as WatchEventsStream: View;
    list_audit_records(ListAuditRecordsRequest) -> ListAuditRecordsResponse: Admin;
    // Audited, since a backup exposes the whole database.
    back_up_database(BackUpDatabaseRequest) -> BackUpDatabaseResponse as BackUpDatabaseStream: Admin, audit |_| None;
}

impl NodeApi {
    async fn get_node(&self, _: GetNodeRequest) -> Result<GetNodeResponse> {
        let (listeners, stats) =
            self.dataplane.call(|node| Ok((node.listeners(), node.stats()))).await?;
        let live =
            weft::Transport::ALL.into_iter().flat_map(|it| stats.on(it).connections.values());
        let Description { opened, unopened, problem } = self.ports.describe().await;
        let node = v1::Node {
            transports: availability(problem.unwrap_or_default()),
            ports: opened,
            unopened_ports: unopened,
            listener_count: listeners.len() as u32,
            connection_count: live.sum::<u64>() as u32,
            pending_request_count: listeners.iter().map(|it| it.counters.pending as u32).sum(),
            messaging: self.messaging.describe().await?,
            name: self.messaging.name.to_string(),
            version: VERSION.into(),
            start_time: Some(timestamp(self.start_time)),
            grpc_addresses: self.grpc_addresses.clone(),
            http_address: text(self.http_address),
        };
        Ok(GetNodeResponse { node: Some(node) })
    }

    async fn diagnose(&self, request: DiagnoseRequest) -> Result<DiagnoseResponse> {
        let timeout = match request.timeout {
            Some(timeout) => duration_from_proto("timeout", timeout, DIAGNOSE_TIMEOUT)?,
            None => doctor::DEFAULT_TIMEOUT,
        };
        Ok(self.doctor.diagnose(timeout).await)
    }

    async fn list_events(&self, request: ListEventsRequest) -> Result<ListEventsResponse> {
        let ListEventsRequest { page_size, page_token, subject, since_time } = request;
        let since = since_time.map(|time| time_from_proto("since_time", time)).transpose()?;
        let page = Page::new(page_size, &page_token, ("events", &subject, since))?;
        let mut events =
            self.context.store.events_before(page.after, &subject, since, page.limit()).await?;
        let next_page_token = page.finish(&mut events, |event| event.sequence);
        let events = events.into_iter().map(event_to_proto).collect();
        Ok(ListEventsResponse { events, next_page_token })
    }

    async fn list_audit_records(
        &self,
        request: ListAuditRecordsRequest,
    ) -> Result<ListAuditRecordsResponse> {
        let ListAuditRecordsRequest { page_size, page_token, caller } = request;
        let page = Page::new(page_size, &page_token, ("audit", &caller))?;
        let mut records =
            self.context.store.audit_before(page.after, &caller, page.limit()).await?;
        let next_page_token = page.finish(&mut records, |record| record.sequence);
        Ok(ListAuditRecordsResponse { records, next_page_token })
    }
}

fn availability(verbs_problem: String) -> Vec<v1::TransportAvailability> {
    let describe = |transport: v1::Transport, detail: String| v1::TransportAvailability {
        transport: transport.into(),
        available: detail.is_empty(),
        detail,
    };
    vec![
        describe(v1::Transport::Verbs, verbs_problem),
        describe(v1::Transport::Sockets, String::new()),
    ]
}
