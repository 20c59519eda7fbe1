//! ConnectionService.

use std::collections::BTreeMap;

use weft::{ConnectionFilter, ConnectionInfo};
use weft_base::{
    calls,
    error::Result,
    grpc::{mask::fields_to_update, pagination::Page},
    telemetry::context,
};
use weft_proto::v1::*;

use super::{
    ConnectionEvent, Connections, Found, convert,
    create::digest,
    errors::{connect_error, transfer_error},
    spans,
};
use crate::dataplane::{errors::library_error, fields};

calls! {
    impl connection_service_server::{ConnectionService, ConnectionServiceServer} for Connections;

    // Needs `data`: a connection uses the cluster key, and carries the caller's bytes.
    create_connection(CreateConnectionRequest) -> CreateConnectionResponse: Data, audit |it| {
        // Private data may hold a token for the listener's owner.
        it.private_data.clear();
        Some(it.address.clone())
    };
    get_connection(GetConnectionRequest) -> GetConnectionResponse: View;
    explain_connection(ExplainConnectionRequest) -> ExplainConnectionResponse: View;
    list_connections(ListConnectionsRequest) -> ListConnectionsResponse: View;
    update_connection(UpdateConnectionRequest) -> UpdateConnectionResponse: Admin, audit |it| {
        let Connection { id, timing, .. } = it.connection.take()?;
        Some(it.connection.insert(Connection { id, timing, ..Connection::default() }).id.clone())
    };
    close_connection(CloseConnectionRequest) -> CloseConnectionResponse: Data, audit |it| Some(it.id.clone());
    discard_unread_messages(DiscardUnreadMessagesRequest) -> DiscardUnreadMessagesResponse: Data, audit |it| {
        use discard_unread_messages_request::Connections::{Id, Listener};
        let (Id(subject) | Listener(subject)) = it.connections.clone()? else { return None };
        Some(subject)
    };
}

impl Connections {
    async fn create_connection(
        &self,
        request: CreateConnectionRequest,
    ) -> Result<CreateConnectionResponse> {
        let trace = context::current();
        let mut options = self.connect_options(&request).await?;
        options.trace = spans::for_connect(&self.context.tracer, trace);
        let (arguments, created) = (digest(&request), self.created.clone());
        let request_id = fields::request_id(request.request_id)?;
        let create = self.dataplane.run(async move |node| {
            created.lock().once(request_id, arguments, || Ok(node.connect(options)?.id()))
        });
        let id = create.await?;
        let found = self.with_connection(id, async move |connection| {
            if !request.no_wait {
                // The outcome is read from the record below, which a retry may find in the history.
                let _ = connection.established().await;
            }
            Ok(connection.info())
        });
        let connection = describe(found.await?);
        let has_failed = !request.no_wait && connection.establish_time.is_none();
        if has_failed && let Some(end) = &connection.end {
            return Err(connect_error(&connection, end));
        }
        Ok(CreateConnectionResponse { connection: Some(connection) })
    }

    async fn get_connection(&self, request: GetConnectionRequest) -> Result<GetConnectionResponse> {
        let connection = self.describe(fields::id("id", &request.id)?).await?;
        Ok(GetConnectionResponse { connection: Some(connection) })
    }

    pub(super) async fn describe(&self, id: weft::Id) -> Result<Connection> {
        Ok(describe(self.with_connection(id, async |connection| Ok(connection.info())).await?))
    }

    async fn explain_connection(
        &self,
        request: ExplainConnectionRequest,
    ) -> Result<ExplainConnectionResponse> {
        self.explain(fields::id("id", &request.id)?).await
    }

    async fn list_connections(
        &self,
        request: ListConnectionsRequest,
    ) -> Result<ListConnectionsResponse> {
        let ListConnectionsRequest { states, listener, transport, direction, peer_ip, .. } =
            &request;
        let scope =
            ("connections", states, listener, transport, direction, peer_ip, request.has_unread);
        let page = Page::new(request.page_size, &request.page_token, scope)?;
        let mut filter = ConnectionFilter::default();
        filter.states = fields::choices("states", states)?;
        filter.states.sort_unstable();
        filter.states.dedup();
        filter.listener = Some(listener.clone()).filter(|name| !name.is_empty());
        filter.transport = fields::choice("transport", *transport)?;
        filter.direction = fields::choice("direction", *direction)?;
        filter.has_unread = request.has_unread;
        filter.peer_ip = fields::ip("peer_ip", peer_ip)?;

        // Ask the worker first: it forgets a connection only long after it is stored, so none is missed.
        let (peer_ip, before, limit) = (filter.peer_ip, page.after, page.limit());
        let recent =
            self.dataplane.call(move |node| Ok(node.connections(&filter, before, limit))).await?;
        let mut merged =
            BTreeMap::from_iter(self.table.connections(&request, peer_ip, before, limit).await?);
        merged.extend(recent.iter().map(|info| (info.id, convert::connection(info))));
        let mut newest: Vec<_> = merged.into_iter().rev().collect();
        let next_page_token = page.finish(&mut newest, |(id, _)| *id);
        let connections = newest.into_iter().map(|(_, connection)| connection).collect();
        Ok(ListConnectionsResponse { connections, next_page_token })
    }

    async fn update_connection(
        &self,
        request: UpdateConnectionRequest,
    ) -> Result<UpdateConnectionResponse> {
        let UpdateConnectionRequest { connection, update_mask } = request;
        let Connection { id, timing, .. } = connection.unwrap_or_default();
        let id = fields::id("connection.id", &id)?;
        fields_to_update(update_mask.as_ref(), &[("timing", timing)])?;
        let events = self.context.events.clone();
        let found = self.with_connection(id, async move |connection| {
            let before = connection.info();
            if let Some(end) = before.end {
                return Err(transfer_error(id, weft::TransferError::Ended(end)));
            }
            connection.set_timing(timing).map_err(library_error)?;
            if timing != before.is_timed {
                let message = format!("timing was turned {}", if timing { "on" } else { "off" });
                events.record_decision(ConnectionEvent::Updated, &id.to_string(), message);
            }
            Ok(connection.info())
        });
        let connection = convert::connection(&found.await?.live()?);
        Ok(UpdateConnectionResponse { connection: Some(connection) })
    }

    async fn close_connection(
        &self,
        request: CloseConnectionRequest,
    ) -> Result<CloseConnectionResponse> {
        let CloseConnectionRequest { id, force } = request;
        let found = self.with_connection(fields::id("id", &id)?, async move |connection| {
            if force {
                connection.abort();
            }
            connection.close().await;
            Ok(connection.info())
        });
        Ok(CloseConnectionResponse { connection: Some(describe(found.await?)) })
    }
}

fn describe(found: Found<ConnectionInfo>) -> Connection {
    match found {
        Found::Live(info) => convert::connection(&info),
        Found::History(record) => *record,
    }
}
